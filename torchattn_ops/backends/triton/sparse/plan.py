"""Plan and launch sol, sol_blocks and block_sparse: prepare, list the blocks, attend."""

from __future__ import annotations

import math
from typing import Any

import torch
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
from ....imports import load
from ....target import Target
from ...blocks import paired_means, rotation
from ...masks import key_bias
from ..arithmetic import cdiv, even_parts
from ..attention import attention_launch
from ..content.plan import Content
from ..launch import Values
from ..limits import limits
from ..prepare.plan import BlockMeans, Preparation
from ..problem import Pattern, Problem, Variant, broadcast_strides
from .portable import sol_kernel
from .program import BlockList
from .selection import Selection, list_rows, list_width, new_list, new_scores
from .weights import KeyWeights, Weighing

_NO_WEIGHTS = KeyWeights()
_NO_NEIGHBOURS = -(2**24)


class _Kernels:
    """The launches for one variant."""

    def __init__(self, variant: Variant) -> None:
        assert variant.pattern is not None
        self.pattern = pattern = variant.pattern
        kernel = (
            load("backends.triton.sparse.sm90").sol_hopper_kernel if variant.sm90 else sol_kernel
        )
        self.attend, self.form = attention_launch(variant, kernel, {}, shared_queries=SOL_BLOCK)
        self.is_given = is_given = pattern.rule == "given"
        self.prepare = Preparation(
            variant, self.form, q_means=not is_given, kv_means=pattern.summaries or not is_given,
            mean_tiles=pattern.summaries,
        )  # fmt: skip
        self.select, self.weigh = Selection(variant, self.form.pad), Weighing(variant.target)
        self.content = Content(variant, self.form) if pattern.by_content else None
        self.pairs_means = pattern.summaries and pattern.block_size[1] > SOL_BLOCK
        self.hides_unlisted = is_given and not pattern.summaries and self.form.quantised


class _Pass:
    """What is found about the KV heads of one pass, and the lists that are made from it."""

    def __init__(
        self, kernels: _Kernels, scalars: Values, q: Tensor, k: Tensor, v: Tensor | None,
        mask: Tensor | None, given: tuple[Tensor, Tensor | None] | None,
    ) -> None:  # fmt: skip
        self._kernels, self._q, self._given = kernels, q, given
        content, self.orders, self.spread, self.moments = kernels.content, None, None, None
        self.q_order = self.k_order = None
        if content:
            self.orders = content.orders(scalars, q, k, mask)
            self.q_order, self.k_order, _ = self.orders
        seen = kernels.select.seen(scalars, *given) if given and kernels.hides_unlisted else None
        weights = _NO_WEIGHTS
        if mask is not None or seen is not None or kernels.pairs_means:
            weights = kernels.weigh(scalars, q, mask=mask, k_order=self.k_order, seen=seen)
        self.operands = kernels.prepare(
            scalars, q, k, v, q_order=self.q_order, k_order=self.k_order, shares=weights.shares,
            sources=weights.sources, kinds=weights.kinds,
            adjust_means=(lambda x: _pair(scalars, x, weights)) if kernels.pairs_means else None,
        )  # fmt: skip
        self.weights = weights = _NO_WEIGHTS if mask is None else weights
        if means := self.operands.means:
            self.moments = kernels.select.moments(scalars, means, weights.kinds)
            if content and self.orders:
                self.spread = content.spread(scalars, k, v, self.orders, weights, means)

    def list_blocks(
        self, scalars: Values, into: BlockList | None = None, mean_spreads: Tensor | None = None
    ) -> BlockList:
        """Of the query blocks [first_row, first_row + row_count)."""
        kernels, q, weights, spread = self._kernels, self._q, self.weights, self.spread
        summaries = kernels.pattern.summaries
        if self._given:
            into = new_list(scalars, q, new_scores(scalars, q) if summaries else None)
            kernels.select.convert(
                scalars, into, given_indices=self._given[0], given_counts=self._given[1],
                kinds=weights.kinds, summary_logs=weights.log_lengths,
            )  # fmt: skip
            return into
        means, moments, scores = self.operands.means, self.moments, new_scores(scalars, q)
        assert means and moments
        if kernels.pattern.by_rows:
            assert kernels.content and self.orders and spread
            kernels.content.rank(scalars, q, self.orders, spread, scores)
        else:
            kernels.select.score(scalars, means, moments, scores)
        into = into or new_list(scalars, q, scores if summaries else None)
        kernels.select.select(
            scalars, into, q_means=means.q, variance=moments.variance, scores=scores,
            kinds=weights.kinds, mean_spreads=mean_spreads,
            summary_logs=spread.summary_logs if spread else weights.log_lengths,
            logit_spreads=spread.logits if spread else None,
            value_spreads=spread.values if spread else None,
        )  # fmt: skip
        return into

    def attend(self, parts: list[Values], out: Tensor) -> None:
        kernels, q, operands = self._kernels, self._q, self.operands
        k_means = v_means = centre = mean_spreads = summary_shares = None
        if kernels.pattern.summaries and not kernels.form.quantised:
            assert operands.means and self.moments
            centre = self.moments.centre  # or 16 bits would not hold K's means
            k_means = operands.means.k.view(len(centre), -1, centre.shape[1]) - centre[:, None]
            k_means, v_means = k_means.to(q.dtype), operands.means.v.to(q.dtype)
        tilts = kernels.content and kernels.pattern.summaries
        for scalars in parts:
            if tilts:
                mean_spreads = q.new_empty(2 * list_rows(scalars), dtype=torch.float32)
                summary_shares = mean_spreads.new_empty(SOL_BLOCK * list_rows(scalars))
            blocks = self.list_blocks(scalars, mean_spreads=mean_spreads)
            kernels.attend(
                _programs, scalars, q=q, k=operands.k, v=operands.v,
                tile_scales=operands.tile_scales, calibration=operands.calibration,
                k_means=k_means, v_means=v_means, means_centre=centre, q_order=self.q_order,
                k_order=self.k_order, key_bias=self.weights.bias, shares=self.weights.shares,
                indices=blocks.indices, counts=blocks.counts,
                weighted_counts=blocks.weighted_counts, summary_bias=blocks.summary_bias,
                summary_shares=summary_shares, out=out,
            )  # fmt: skip
            del blocks  # the next part takes its memory
            if tilts:
                assert kernels.content and self.orders and self.spread
                kernels.content.tilt(
                    scalars, self.orders, self.spread, q=q, mean_spreads=mean_spreads,
                    summary_shares=summary_shares, out=out,
                )  # fmt: skip


def _pair(scalars: Values, means: BlockMeans, weights: KeyWeights) -> None:
    assert weights.log_lengths is not None
    lengths = weights.log_lengths.view(-1, scalars["blocks"]) * math.log(2)
    for flat in (means.k, means.v):
        rows = flat.view(*lengths.shape, -1)
        rows.copy_(paired_means(rows, lengths))


def _programs(scalars: Values, rows: int) -> int:
    return list_rows(scalars) * SOL_BLOCK // rows


def _sol_problem(call: SolCall, target: Target, sm90: bool) -> Problem:
    rule = "keep" if call.keep is not None else "exact" if call.by_content else call.thresh_type
    pattern = Pattern(
        rule, call.mask is not None, call.summaries, call.by_content, call.scores_by_rows()
    )
    problem = Problem(call, target, sm90, pattern=pattern)
    key_sink, query_sink = call.key_sink(), call.query_sink()
    scalars: dict[str, Any] = problem.scalars
    scalars["sink_first"], scalars["sink_end"] = call.blocks_of(key_sink)
    scalars["sink_rows_first"], scalars["sink_rows_end"] = call.blocks_of(query_sink)
    scalars["tau"], scalars["kept"] = call.tau, 0 if call.keep is None else call.kept_blocks()
    scalars["reach"] = 1 if call.neighbours else _NO_NEIGHBOURS
    if call.by_content:
        scalars["query_rotation"] = rotation(query_sink, problem.queries)
        scalars["key_rotation"] = rotation(key_sink, problem.keys)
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

    def __init__(self, call: SparseCall, target: Target, sm90: bool) -> None:
        if isinstance(call, SolCall):
            problem, self._has_counts = _sol_problem(call, target, sm90), False
        else:
            problem, self._has_counts = _given_problem(call, target, sm90), call.counts is not None
        problem.scalars["smooth_k"] = 1
        self._problem, self._lists_only = problem, isinstance(call, SolBlocksCall)
        self._kernels = kernels = built(_Kernels, problem.variant)
        rows, blocks = cdiv(problem.queries, SOL_BLOCK), cdiv(problem.keys, SOL_BLOCK)
        width, parts = list_width(problem.keys), even_parts(rows, limits.list_rows)
        extra = ((rows * problem.group + 2 * blocks) * 4 + width * 3) * kernels.form.width
        list_bytes = problem.group * len(parts[0]) * width * (9 if kernels.is_given else 8)
        if call.mask is not None or kernels.is_given:
            extra += 12 * problem.keys
        if kernels.content:
            extra += kernels.content.scratch_bytes(
                problem.group * problem.queries, problem.keys, list_bytes
            )
        self._passes = [  # each part has a list in its turn
            [{**scalars, "first_row": part.start, "row_count": len(part)} for part in parts]
            for scalars in kernels.prepare.passes(problem, extra + list_bytes)
        ]

    def __call__(self, *tensors: Tensor) -> Result:
        kernels, problem, out = self._kernels, self._problem, None
        mask = key_bias(tensors[-1], problem.batch) if kernels.pattern.masked else None
        if self._lists_only:
            return self._list_blocks(tensors[0], tensors[1], mask)
        q, k, v = tensors[:3]
        given = (tensors[3], tensors[4] if self._has_counts else None) if kernels.is_given else None
        for parts in self._passes:
            found = _Pass(kernels, parts[0], q, k, v, mask, given)
            if out is None:  # allocated while the GPU is already busy
                out = problem.new_output(q)
            found.attend(parts, out)
            del found  # the next pass takes its memory
        assert out is not None
        return out

    def _list_blocks(self, q: Tensor, k: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        problem = self._problem
        indices, counts, query_order, key_order = result = new_lists(
            q, (problem.batch, problem.heads, problem.queries),
            (problem.batch, problem.kv_heads, problem.keys), self._kernels.pattern.by_content,
        )  # fmt: skip
        indices.fill_(-1)
        for parts in self._passes:
            found = _Pass(self._kernels, parts[0], q, k, None, mask, None)
            for scalars in parts:
                found.list_blocks(scalars, BlockList(indices, counts, None, None))
            if found.orders:
                first, count = parts[0]["first_head"], parts[0]["head_count"]
                for whole, own in ((query_order, found.orders.q), (key_order, found.orders.k)):
                    group = whole.shape[1] // problem.kv_heads
                    rows = whole.flatten(0, 1)[first * group : (first + count) * group]
                    rows.copy_(own.view(len(rows), -1)[:, : rows.shape[1]])
        return result
