"""Plan the launches of sage, sage_with_lse and sage_varlen: quantise K and V, then attend."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchattn_ops.common.attention import Attention, WorkTiles
from torchattn_ops.common.masks import live_keys
from torchattn_ops.common.problem import Problem, Variant, broadcast_strides, count_flags
from torchattn_ops.common.quantise.plan import Operands, Preparation
from torchattn_ops.common.visibility import Visibility
from torchattn_ops.core.arithmetic import cdiv
from torchattn_ops.core.cache import built
from torchattn_ops.core.launch import Launch, Values
from torchattn_ops.core.plan import Buffer, Plan
from torchattn_ops.core.target import Target
from torchattn_ops.ops.dense.forward import sage_kernel
from torchattn_ops.ops.dense.key_mask import MASK_BLOCK, TABLE_ROWS, sort_mask_blocks_kernel
from torchattn_ops.ops.dense.promoted_tiles import promoted_sage_tiles_kernel
from torchattn_ops.ops.dense.spec import SageCall

_promoted_kernel = sage_kernel.renamed("promoted_sage_kernel")
_Buffers = dict[str, Buffer | None]
_OPTIONAL: _Buffers = dict.fromkeys(
    ("mask", "live", "mask_table", "key_bias", "cu_q", "cu_k", "lse")
)


class _Kernels:
    """The kernels of one variant, which calls of every length share."""

    def __init__(self, variant: Variant) -> None:
        kernel = sage_kernel
        if variant.sm90:
            from torchattn_ops.ops.dense.forward_sm90 import sage_hopper_kernel as kernel
        self.attention = Attention(
            variant, kernel, for_tiles=promoted_sage_tiles_kernel, for_queries=_promoted_kernel
        )
        self.preparation = Preparation(variant, self.attention.form)
        self.sort_mask_blocks = Launch(sort_mask_blocks_kernel, variant.target, {}, warps=4)


def _problem(call: SageCall, target: Target, sm90: bool) -> Problem:
    problem = Problem(
        call,
        target,
        sm90,
        sequences=None if call.cu_seqlens_q is None else call.cu_seqlens_q.shape[0] - 1,
        mask_strides=None if call.attn_mask is None else broadcast_strides(call.attn_mask),
        key_mask=call.attn_mask is not None and not call.masks_every_tile(),
        visibility=call.visibility,
    )
    problem.scalars["smooth_k"] = int(call.smooth_k)
    if sm90 and problem.variant.precision != "full" and not call.sm90_refusal_at_full():
        problem.variant = problem.variant._replace(restarts=True)
    return problem


def plan_sage(call: SageCall, target: Target, sm90: bool) -> Plan:
    """Plan a call. Each pass prepares K and V, attends, and then attends for what it promoted."""
    problem, plan = _problem(call, target, sm90), Plan(call.op, call.tensors(), target)
    variant, (q, k, v, *others) = problem.variant, plan.inputs
    kernels = built(_Kernels, variant)
    out = problem.add_output(plan)
    flags = problem.add_flags(plan)
    shared = {**_OPTIONAL, "q": q, "out": out, "promoted": flags}
    if call.with_lse:
        shared["lse"] = plan.output(torch.float32, (problem.batch, problem.heads, problem.queries))
    if variant.masked:
        shared.update(_add_mask(plan, problem, kernels, *others))
    elif problem.packed:
        shared["cu_q"], shared["cu_k"] = (_add_bounds(plan, problem, bounds) for bounds in others)
        plan.call(Tensor.zero_, out)  # some rows may belong to no sequence
    if sm90 and (variant.restarts or variant.precision == "full"):
        k = problem.for_tma(k, "k_strides", variant.dim)
        v = problem.for_tma(v, "v_strides", variant.dim_v)
    which_keys: dict[str, Any] = {name: shared[name] for name in ("live", "cu_q", "cu_k")}
    for scalars in kernels.preparation.passes(problem):
        with plan.scope():
            operands = kernels.preparation.add_to(plan, scalars, q, k, v, flags=flags, **which_keys)
            # A descriptor cannot be None, so one that is not used repeats another.
            plain_k, plain_v = (k, v) if variant.restarts else operands[:2]
            buffers = {**shared, **operands._asdict(), "plain_k": plain_k, "plain_v": plain_v}
            kernels.attention.add_to(plan, _work_tiles(problem, scalars), scalars, buffers, k, v)
    count_flags(plan, flags)
    return plan


def plan_promoted_sage(call: SageCall, target: Target, *tensors: Tensor) -> Plan:
    """Plan a launch that overwrites the promoted rows of an unmasked call's result.

    `call` has precision "full". The plan takes q, k, v and then `tensors`: the promotion flags, the
    output, and the LSE if there is one.
    """
    problem = _problem(call, target, sm90=False)
    kernels = built(_Kernels, problem.variant.for_promoted("queries"))
    plan = Plan(call.op, (*call.tensors(), *tensors), target)
    q, k, v, flags, out, *lse = plan.inputs
    shared = {**_OPTIONAL, "q": q, "out": out, "promoted": flags, "lse": lse[0] if lse else None}
    buffers = {**shared, **Operands(k, v)._asdict()}
    for scalars in kernels.preparation.passes(problem):
        kernels.attention.add_to(plan, _work_tiles(problem, scalars), scalars, buffers, k, v)
    return plan


def _work_tiles(problem: Problem, scalars: Values) -> WorkTiles:
    heads = scalars["head_count"] * problem.group
    return lambda block_m: heads * problem.slots(problem.queries, block_m)


def _add_mask(plan: Plan, problem: Problem, kernels: _Kernels, mask: Buffer) -> _Buffers:
    """Find the keys that some query sees. For a key mask, also sort its key-mask blocks."""
    variant = problem.variant
    live = plan.scratch(torch.uint8, problem.batch, problem.kv_heads, problem.keys)
    plan.call(_find_live_keys, live, mask, problem.queries, variant.visibility)
    mask = mask._replace(dtype=torch.uint8) if mask.dtype == torch.bool else mask
    buffers: _Buffers = {"mask": mask, "live": live, "mask_table": None, "key_bias": None}
    if variant.key_mask:
        heads = problem.batch * problem.heads
        entries = heads * cdiv(problem.keys, MASK_BLOCK.value)
        buffers["mask_table"] = plan.scratch(torch.int32, entries * TABLE_ROWS.value)
        if variant.sm90:
            buffers["key_bias"] = plan.scratch(torch.float32, entries * MASK_BLOCK.value)
        plan.launch(kernels.sort_mask_blocks, heads, problem.scalars, buffers)
    return buffers


def _find_live_keys(live: Tensor, mask: Tensor, queries: int, visibility: Visibility) -> None:
    batch, kv_heads, keys = live.shape
    live.copy_(live_keys(mask, batch, kv_heads, queries, keys, visibility))


def _add_bounds(plan: Plan, problem: Problem, given: Buffer) -> Buffer:
    """Make `cu_seqlens` non-decreasing, because the kernels search it by bisection."""
    bounds = plan.scratch(given.dtype, problem.sequences + 1)
    plan.call(_running_maximum, given, bounds, plan.scratch(torch.int64, problem.sequences + 1))
    return bounds


def _running_maximum(given: Tensor, values: Tensor, indices: Tensor) -> None:
    torch.cummax(given, 0, out=(values, indices))
