"""Plan the launches of sol, sol_blocks and block_sparse: prepare, list the blocks, attend."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.common import promotion
from torchattn_ops.common.masks import key_bias
from torchattn_ops.common.problem import Pattern, Problem, broadcast_strides, count_flags
from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.core.arithmetic import cdiv, even_parts
from torchattn_ops.core.cache import built
from torchattn_ops.core.launch import Values
from torchattn_ops.core.limits import limits
from torchattn_ops.core.plan import Buffer, Plan
from torchattn_ops.core.target import Target
from torchattn_ops.ops.sparse.blocks import rotation
from torchattn_ops.ops.sparse.lists.plan import list_width
from torchattn_ops.ops.sparse.passes import Inputs, Kernels, Pass
from torchattn_ops.ops.sparse.program import BlockList
from torchattn_ops.ops.sparse.spec import BlockSparseCall, SolBlocksCall, SolCall, SparseCall

_NO_NEIGHBOURS = -(2**24)
_pattern = functools.cache(Pattern)  # cached, because every new length makes a plan


class _Sinks(NamedTuple):
    """The scalars that describe Sol's sinks: ranges of blocks, and by content `blocks.rotation`."""

    sink_first: int = 0  # key blocks that every query attends to exactly
    sink_end: int = 0
    sink_rows_first: int = 0  # query blocks that attend exactly to every key
    sink_rows_end: int = 0
    query_rotation: int = 0
    key_rotation: int = 0


_NO_SINKS = _Sinks()._asdict()


def _sinks(call: SolCall) -> Values:
    (queries, keys), key_sink, query_sink = call.lengths(), call.key_sink(), call.query_sink()
    blocks = *call.sink_blocks(), *call.sink_rows()
    return _Sinks(*blocks, rotation(query_sink, queries), rotation(key_sink, keys))._asdict()


def sol_problem(call: SolCall, target: Target, sm90: bool) -> Problem:
    rule = "keep" if call.keep is not None else "exact" if call.by_content else call.thresh_type
    masked, by_rows = call.attn_mask is not None, call.scores_by_rows()
    pattern = _pattern(rule, masked, call.summaries, call.by_content, by_rows, call.block_size)
    problem = Problem(call, target, sm90, pattern=pattern)
    scalars: dict[str, Any] = problem.scalars
    scalars.update(_sinks(call) if call.sink_tokens else _NO_SINKS)
    scalars["tau"], scalars["kept"] = call.tau, 0 if call.keep is None else call.kept_blocks()
    scalars["reach"] = 1 if call.neighbours else _NO_NEIGHBOURS
    return problem


def given_problem(call: BlockSparseCall, target: Target, sm90: bool) -> Problem:
    sides = call.block_size[0], call.block_size[1]
    pattern = Pattern("given", call.attn_mask is not None, call.summaries, block_size=sides)
    index_strides = broadcast_strides(call.block_indices)
    count_strides = (
        (0,) * 4 if call.block_counts is None else broadcast_strides(call.block_counts[..., None])
    )
    problem = Problem(
        call, target, sm90, pattern=pattern, more_strides=(index_strides, count_strides)
    )
    _, _, rows, entries = call.block_indices.shape
    problem.scalars.update(
        index_strides=index_strides, count_strides=count_strides, given_rows=rows, entries=entries
    )
    return problem


def passes(problem: Problem, kernels: Kernels, more_bytes: int = 0) -> list[list[Values]]:
    """Return the scalars of each pass over KV heads and, within it, of each group of query blocks.

    A block list is quadratic in the length, so only one group's list exists at a time. The
    caller needs `more_bytes` of scratch for each KV head.
    """
    rows, blocks = cdiv(problem.queries, SOL_BLOCK), cdiv(problem.keys, SOL_BLOCK)
    width, groups = list_width(problem.keys), even_parts(rows, limits.list_rows)
    extra = ((rows * problem.group + 3 * blocks) * 4 + width * 3) * kernels.form.width
    list_bytes = problem.group * len(groups[0]) * width * (9 if kernels.is_given else 8)
    if kernels.pattern.masked or kernels.is_given:
        extra += 12 * problem.keys
    if kernels.content:
        queries = problem.group * problem.queries
        extra += kernels.content.scratch_bytes(queries, problem.keys, list_bytes)
    problem.scalars["smooth_k"] = 1
    return [
        [{**scalars, "first_row": group.start, "row_count": len(group)} for group in groups]
        for scalars in kernels.preparation.passes(problem, extra + list_bytes + more_bytes)
    ]


def _add_key_bias(plan: Plan, problem: Problem, kernels: Kernels) -> Buffer | None:
    """Convert the mask, which is the call's last tensor if it has one."""
    if not kernels.pattern.masked:
        return None
    bias = plan.scratch(torch.float32, problem.batch, problem.keys)
    plan.call(lambda out, mask: out.copy_(key_bias(mask, len(out))), bias, plan.inputs[-1])
    return bias


def _add_passes(
    plan: Plan, problem: Problem, kernels: Kernels, inputs: Inputs, out: Buffer
) -> None:
    for groups in passes(problem, kernels):
        with plan.scope():
            prepared = Pass(plan, kernels, groups[0], inputs)
            for scalars in groups:
                with plan.scope():
                    prepared.attend(scalars, out)


def add_inputs(plan: Plan, call: SparseCall, problem: Problem, kernels: Kernels) -> Inputs:
    named = dict(zip(call.named_tensors(), plan.inputs, strict=True))
    return Inputs(
        q=named["q"],
        k=named["k"],
        v=named["v"],
        mask=_add_key_bias(plan, problem, kernels),
        given_indices=named.get("block_indices"),
        given_counts=named.get("block_counts"),
        flags=problem.add_flags(plan),
    )


def _plan_attention(call: SparseCall, problem: Problem) -> Plan:
    kernels = built(Kernels, problem.variant)
    plan = Plan(call.op, call.tensors(), problem.variant.target)
    inputs = add_inputs(plan, call, problem, kernels)
    _add_passes(plan, problem, kernels, inputs, problem.add_output(plan))
    count_flags(plan, inputs.flags)
    return plan


def plan_sol(call: SolCall, target: Target, sm90: bool) -> Plan:
    return _plan_attention(call, sol_problem(call, target, sm90))


def plan_block_sparse(call: BlockSparseCall, target: Target, sm90: bool) -> Plan:
    return _plan_attention(call, given_problem(call, target, sm90))


def plan_promoted_sol(call: SolCall, target: Target, *tensors: Tensor) -> Plan:
    """Plan the launches that overwrite the promoted rows of an unmasked Sol by position.

    `call` has precision "full". The plan takes q, k, v and then `tensors`: the promotion flags and
    the output.
    """
    problem = sol_problem(call, target, sm90=False)
    plan = Plan(call.op, (*call.tensors(), *tensors), target)
    q, k, v, flags, out = plan.inputs
    needed = plan.scratch(torch.int32, problem.batch * problem.kv_heads)
    plan.call(_find_promoted_heads, flags, needed)
    kernels = built(Kernels, problem.variant.for_promoted("queries"))
    _add_passes(plan, problem, kernels, Inputs(q, k, v, flags=flags, needed=needed), out)
    return plan


def _find_promoted_heads(flags: Tensor, needed: Tensor) -> None:
    torch.amin(flags[promotion.FIRST_FLAG :].view(len(needed), -1), 1, out=needed)


def plan_sol_blocks(call: SolBlocksCall, target: Target) -> Plan:
    """Plan Sol's choice of blocks alone, with no attention kernel."""
    problem, plan = sol_problem(call, target, sm90=False), Plan(call.op, call.tensors(), target)
    kernels, (q, k) = built(Kernels, problem.variant), plan.inputs[:2]
    inputs = Inputs(q, k, None, _add_key_bias(plan, problem, kernels))
    indices, counts, *orders = (plan.output(dtype, shape) for shape, dtype in call.result_shapes())
    plan.call(Tensor.fill_, indices, -1)
    for groups in passes(problem, kernels):
        with plan.scope():
            prepared = Pass(plan, kernels, groups[0], inputs)
            for scalars in groups:
                with plan.scope():
                    prepared.list_blocks(scalars, BlockList(indices, counts, None, None))
            if prepared.orders:
                first, count = groups[0]["first_head"], groups[0]["head_count"]
                for result, padded, n in zip(
                    orders, prepared.orders, (problem.group, 1), strict=False
                ):
                    plan.call(_copy_order, result, padded, slice(first * n, (first + count) * n))
    return plan


def _copy_order(result: Tensor, padded: Tensor, heads: slice) -> None:
    """Copy a pass's order, whose rows are padded to whole blocks, to its heads of the result."""
    rows = result.flatten(0, 1)[heads]
    rows.copy_(padded.view(len(rows), -1)[:, : rows.shape[1]])
