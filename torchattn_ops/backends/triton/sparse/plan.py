"""Plan and launch sol, sol_blocks and block_sparse: prepare, list the blocks, attend."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from torch import Tensor

from ....cache import built
from ....calls import (
    SOL_BLOCK,
    BlockSparseCall,
    Result,
    SolBlocksCall,
    SolCall,
    SparseCall,
    new_lists,
)
from ....target import Target
from ... import promotion
from ...blocks import rotation
from ...masks import key_bias
from ..arithmetic import cdiv, even_parts
from ..launch import Values
from ..limits import limits
from ..problem import Pattern, Problem, broadcast_strides
from .passes import Kernels, Pass
from .program import BlockList
from .selection import list_width

_NO_NEIGHBOURS = -(2**24)
_pattern = functools.cache(Pattern)  # a new length makes a plan, and that should take little time


class _Sinks(NamedTuple):
    sink_first: int = 0  # the blocks of keys
    sink_end: int = 0
    sink_rows_first: int = 0  # those of queries
    sink_rows_end: int = 0
    query_rotation: int = 0
    key_rotation: int = 0


_NO_SINKS = _Sinks()._asdict()


def _sinks(call: SolCall) -> Values:
    (queries, keys), of_keys, of_queries = call.lengths(), call.key_sink(), call.query_sink()
    blocks = *call.blocks_of(of_keys), *call.blocks_of(of_queries)
    return _Sinks(*blocks, rotation(of_queries, queries), rotation(of_keys, keys))._asdict()


def _sol_problem(call: SolCall, target: Target, sm90: bool) -> Problem:
    rule = "keep" if call.keep is not None else "exact" if call.by_content else call.thresh_type
    pattern = _pattern(
        rule, call.mask is not None, call.summaries, call.by_content, call.scores_by_rows()
    )
    problem = Problem(call, target, sm90, pattern=pattern)
    scalars: dict[str, Any] = problem.scalars
    scalars.update(_sinks(call) if call.sink_tokens else _NO_SINKS)
    scalars["tau"], scalars["kept"] = call.tau, 0 if call.keep is None else call.kept_blocks()
    scalars["reach"] = 1 if call.neighbours else _NO_NEIGHBOURS
    return problem


def _given_problem(call: BlockSparseCall, target: Target, sm90: bool) -> Problem:
    pattern = Pattern("given", call.mask is not None, call.summaries, block_size=call.block_size)
    of_indices = broadcast_strides(call.indices)
    of_counts = (0,) * 4 if call.counts is None else broadcast_strides(call.counts[..., None])
    problem = Problem(call, target, sm90, pattern=pattern, more_strides=(of_indices, of_counts))
    _, _, rows, entries = call.indices.shape
    problem.scalars.update(
        index_strides=of_indices, count_strides=of_counts, given_rows=rows, entries=entries
    )
    return problem


class Plan:
    """Those launches, and the scalars that calls of one signature give them."""

    def __init__(
        self, call: SparseCall, target: Target, sm90: bool, for_promoted: bool = False
    ) -> None:
        if isinstance(call, SolCall):
            problem, self._has_counts = _sol_problem(call, target, sm90), False
        else:
            problem, self._has_counts = _given_problem(call, target, sm90), call.counts is not None
        problem.scalars["smooth_k"] = 1
        self._problem, self._lists_only = problem, isinstance(call, SolBlocksCall)
        variant = problem.variant.for_promoted() if for_promoted else problem.variant
        self._kernels = kernels = built(Kernels, variant)
        rows, blocks = cdiv(problem.queries, SOL_BLOCK), cdiv(problem.keys, SOL_BLOCK)
        width, parts = list_width(problem.keys), even_parts(rows, limits.list_rows)
        extra = ((rows * problem.group + 3 * blocks) * 4 + width * 3) * kernels.form.width
        list_bytes = problem.group * len(parts[0]) * width * (9 if kernels.is_given else 8)
        if call.mask is not None or kernels.is_given:
            extra += 12 * problem.keys
        if kernels.content:
            extra += kernels.content.scratch_bytes(
                problem.group * problem.queries, problem.keys, list_bytes
            )
        self._passes = []
        for scalars in kernels.prepare.passes(problem, extra + list_bytes):
            scalars["first_row"], scalars["row_count"] = 0, len(parts[0])
            self._passes.append(in_turn := [scalars])  # each part has a list in its turn
            for part in parts[1:]:
                in_turn.append({**scalars, "first_row": part.start, "row_count": len(part)})

    def __call__(self, *tensors: Tensor) -> Result:
        kernels, problem, out = self._kernels, self._problem, None
        mask = key_bias(tensors[-1], problem.batch) if kernels.pattern.masked else None
        if self._lists_only:
            return self._list_blocks(tensors[0], tensors[1], mask)
        (q, k, v), marks = tensors[:3], problem.new_marks(tensors[0])
        given = (tensors[3], tensors[4] if self._has_counts else None) if kernels.is_given else None
        for parts in self._passes:
            found = Pass(kernels, parts[0], q, k, v, mask, given, marks)
            if out is None:  # allocated while the GPU is already busy
                out = problem.new_output(q)
            found.attend(parts, out)
            del found  # the next pass takes its memory
        if marks is not None:
            promotion.record(marks, promotion.FIRST_MARK)
        assert out is not None
        return out

    def attend_promoted(self, marks: Tensor, out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Of a plan `for_promoted`: overwrite the marked rows of an unmasked Sol by position."""
        needed = (
            marks[promotion.FIRST_MARK :]
            .view(self._problem.batch * self._problem.kv_heads, -1)
            .amax(1)
        )
        for parts in self._passes:
            Pass(self._kernels, parts[0], q, k, v, marks=marks, needed=needed).attend(parts, out)

    def _list_blocks(self, q: Tensor, k: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        problem = self._problem
        indices, counts, query_order, key_order = result = new_lists(
            q, (problem.batch, problem.heads, problem.queries),
            (problem.batch, problem.kv_heads, problem.keys), self._kernels.pattern.by_content,
        )  # fmt: skip
        indices.fill_(-1)
        for parts in self._passes:
            found = Pass(self._kernels, parts[0], q, k, None, mask)
            for scalars in parts:
                found.list_blocks(scalars, BlockList(indices, counts, None, None))
            if found.orders:
                first, count = parts[0]["first_head"], parts[0]["head_count"]
                for whole, own in ((query_order, found.orders.q), (key_order, found.orders.k)):
                    group = whole.shape[1] // problem.kv_heads
                    rows = whole.flatten(0, 1)[first * group : (first + count) * group]
                    rows.copy_(own.view(len(rows), -1)[:, : rows.shape[1]])
        return result
