"""Plan the backward of Sol and block_sparse: list the blocks as the forward did, then both ways."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from torchattn_ops.common.backward.plan import BackwardPlan
from torchattn_ops.common.problem import Problem
from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.core.arithmetic import cdiv
from torchattn_ops.core.cache import built
from torchattn_ops.core.launch import Values
from torchattn_ops.core.limits import limits
from torchattn_ops.core.plan import Buffer, Plan
from torchattn_ops.ops.sparse.blocks import key_shares
from torchattn_ops.ops.sparse.passes import Kernels, Pass
from torchattn_ops.ops.sparse.plan import add_inputs, passes
from torchattn_ops.ops.sparse.spec import BlockSparseBackwardCall, SolBackwardCall


def plan_backward(call: SolBackwardCall | BlockSparseBackwardCall, problem: Problem) -> Plan:
    if call.attn_mask is not None:  # as `add_inputs` leaves it
        problem.scalars["mask_strides"] = problem.keys, 0, 0, 1
    backward, kernels = BackwardPlan(call, problem), built(Kernels, problem.variant)
    plan, buffers = backward.plan, backward.buffers
    inputs = add_inputs(plan, call, problem, kernels)
    if inputs.mask:
        live = plan.scratch(torch.uint8, problem.batch, problem.kv_heads, problem.keys)
        plan.call(_find_live_keys, live, inputs.mask)
        buffers.update(mask=inputs.mask, live=live)
    if call.summaries:
        buffers["shares"] = plan.scratch(torch.float32, problem.batch, problem.keys)
        plan.call(_find_shares, buffers["shares"], inputs.mask, call.block_size[1])
    rows = cdiv(problem.queries, SOL_BLOCK)
    # The transposed lists, their marks, and the statistics.
    more_bytes = problem.group * min(rows, limits.list_rows) * (problem.keys // 12 + 16 * SOL_BLOCK)
    if rows > limits.list_rows:  # each group's gradients of k and v, and their total
        more_bytes += 8 * problem.keys * sum(backward.widths)
    for groups in passes(problem, kernels, more_bytes):
        with plan.scope():
            prepared, totals = Pass(plan, kernels, groups[0], inputs), []
            for width in backward.widths if groups[1:] else ():
                shape = 1, groups[0]["head_count"], problem.keys, width
                totals.append(plan.scratch(torch.float32, *shape))
                plan.call(Tensor.zero_, totals[-1])
            for scalars in groups:
                with plan.scope():
                    _add_group(backward, kernels, prepared, scalars, totals)
            if totals:
                backward.store(groups[0], totals)
    return plan


def _add_group(
    backward: BackwardPlan, kernels: Kernels, prepared: Pass, scalars: Values, totals: list[Buffer]
) -> None:
    """Add the launches for `row_count` query blocks from `first_row`."""
    plan, first = backward.plan, scalars["first_row"] * SOL_BLOCK
    count = min(scalars["row_count"] * SOL_BLOCK, scalars["queries"] - first)
    scalars = {**scalars, "first_query": first, "query_count": count}
    listed, means, of_means = prepared.list_blocks(scalars), {}, {}
    if moments := kernels.pattern.summaries and prepared.moments:
        means = {"k_means": moments.plain_k, "v_means": moments.plain_v}
        means["means_centre"] = moments.centre
    statistics = backward.add_grad_q(scalars, **listed._asdict(), **means)
    if means:
        parts = backward.add_grad_means(
            scalars,
            k=means["k_means"],
            v=means["v_means"],
            summary_bias=listed.summary_bias,
            statistics=statistics,
            shares=None,
        )
        for name, part in zip(("grad_k_means", "grad_v_means"), parts, strict=True):
            of_means[name] = plan.scratch(torch.float32, *part.layout()[0][1:])
            plan.call(_sum_over_means, of_means[name], part, kernels.pairs_means)
    transposed = kernels.selection.transpose(plan, scalars, listed)
    backward.add_grad_kv(scalars, totals, statistics=statistics, **transposed._asdict(), **of_means)


def _find_live_keys(live: Tensor, bias: Tensor) -> None:
    live.copy_(bias[:, None] != -torch.inf)


def _find_shares(shares: Tensor, bias: Tensor | None, size: int) -> None:
    bias = shares.zero_() if bias is None else bias
    shares.copy_(key_shares(bias, size).flatten(1)[:, : shares.shape[1]])


def _sum_over_means(total: Tensor, parts: Tensor, is_paired: bool) -> None:
    """Add up the splits. Two paired blocks have one mean, so each gets the gradient of both."""
    torch.sum(parts, 0, out=total)
    if is_paired:
        pairs = F.pad(total, (0, 0, 0, total.shape[1] % 2)).unflatten(1, (-1, 2)).sum(2)
        total.copy_(pairs.repeat_interleave(2, 1)[:, : total.shape[1]])
