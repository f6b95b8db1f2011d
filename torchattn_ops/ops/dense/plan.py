"""Plan the launches of the Sage ops, and of their backward."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.common.attention import Attention, WorkTiles
from torchattn_ops.common.backward.plan import BackwardPlan
from torchattn_ops.common.masks import live_keys
from torchattn_ops.common.problem import Problem, Variant, broadcast_strides, count_flags
from torchattn_ops.common.quantise.plan import Operands, Preparation
from torchattn_ops.common.sequences import add_bounds, clear_results
from torchattn_ops.common.visibility import Visibility
from torchattn_ops.core.arithmetic import cdiv
from torchattn_ops.core.cache import built
from torchattn_ops.core.launch import Launch, Values
from torchattn_ops.core.plan import Buffer, Plan
from torchattn_ops.core.target import Target
from torchattn_ops.ops.dense.forward import sage_kernel
from torchattn_ops.ops.dense.key_mask import MASK_BLOCK, TABLE_ROWS, sort_mask_blocks_kernel
from torchattn_ops.ops.dense.promoted_tiles import promoted_sage_tiles_kernel
from torchattn_ops.ops.dense.spec import SageBackwardCall, SageCall
from torchattn_ops.ops.dense.torch import scale_by_sink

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
        softcap=call.softcap,
    )
    problem.scalars["smooth_k"] = int(call.smooth_k)
    if sm90 and problem.variant.precision != "full" and not call.sm90_refusal_at_full():
        problem.variant = problem.variant._replace(restarts=True)
    return problem


def plan_sage(call: SageCall, target: Target, sm90: bool) -> Plan:
    """Plan a call. Each pass prepares K and V, attends, and then attends for what it promoted."""
    problem, plan = _problem(call, target, sm90), Plan(call.op, call.tensors(), target)
    named = dict(zip(call.named_tensors(), plan.inputs, strict=True))
    variant, (q, k, v), sink = problem.variant, plan.inputs[:3], named.get("attn_sink")
    kernels = built(_Kernels, variant)
    out = problem.add_output(plan)
    flags = problem.add_flags(plan)
    shared = {**_OPTIONAL, "q": q, "out": out, "promoted": flags}
    rows = problem.batch, problem.heads, problem.queries
    if call.with_lse:
        shared["lse"] = plan.output(torch.float32, call.lse_shape())
    elif sink:
        shared["lse"] = plan.scratch(torch.float32, *rows)
    if variant.masked:
        shared.update(_add_mask(plan, problem, kernels, named["attn_mask"], call.visibility))
    elif problem.packed:
        shared.update(_add_bounds(plan, problem, named))
    # No kernel writes the rows outside every sequence, nor the sm90 one those before the first key.
    if problem.packed or (sm90 and call.visibility.lower_right and problem.queries > problem.keys):
        plan.call(clear_results, out, shared["lse"])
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
    if sink:
        view = out._replace(shape=(*rows, variant.dim_v), strides=problem.scalars["out_strides"])
        plan.call(scale_by_sink, view, shared["lse"], sink)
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


def plan_sage_backward(call: SageBackwardCall, target: Target) -> Plan:
    problem = _problem(call, target, sm90=False)
    backward = BackwardPlan(call, problem)
    plan, named = backward.plan, backward.named
    if problem.variant.masked:
        backward.buffers.update(_add_live_keys(plan, problem, named["attn_mask"], call.visibility))
    elif problem.packed:
        backward.buffers.update(_add_bounds(plan, problem, named))
    for scalars in backward.passes():
        with plan.scope():
            backward.add_grad_kv(scalars, statistics=backward.add_grad_q(scalars))
    backward.add_grad_sink()
    return plan


def _work_tiles(problem: Problem, scalars: Values) -> WorkTiles:
    heads = scalars["head_count"] * problem.group
    return lambda block_m: heads * problem.slots(problem.queries, block_m)


def _add_live_keys(plan: Plan, problem: Problem, mask: Buffer, visibility: Visibility) -> _Buffers:
    """Find the keys that some query sees. Returns them and the mask, as the kernels read both."""
    live = plan.scratch(torch.uint8, problem.batch, problem.kv_heads, problem.keys)
    plan.call(_find_live_keys, live, mask, problem.queries, visibility)
    mask = mask._replace(dtype=torch.uint8) if mask.dtype == torch.bool else mask
    return {"mask": mask, "live": live}


def _add_mask(
    plan: Plan, problem: Problem, kernels: _Kernels, mask: Buffer, visibility: Visibility
) -> _Buffers:
    """Find the live keys, and for a key mask sort its key-mask blocks."""
    variant = problem.variant
    buffers = {**_add_live_keys(plan, problem, mask, visibility), "key_bias": None}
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


def _add_bounds(plan: Plan, problem: Problem, named: Mapping[str, Buffer]) -> _Buffers:
    return {f"cu_{x}": add_bounds(plan, named[f"cu_seqlens_{x}"], problem.sequences) for x in "qk"}
