"""Plan and launch the guards' kernels. All tensors are [B, H, T, D], with any strides."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchattn_ops.adapters.guards import Conditioned, Options
from torchattn_ops.adapters.guards.apply import (
    guard_keys_kernel,
    guard_queries_kernel,
    guard_restore_kernel,
)
from torchattn_ops.adapters.guards.maps import MAP_ROWS, MOST_CHUNKS, guard_maps_kernel
from torchattn_ops.adapters.guards.measure import PARTIAL_ROWS, TILE, guard_measure_kernel
from torchattn_ops.common.promotion import FIRST_FLAG, SINK_FACTOR
from torchattn_ops.core.arithmetic import cdiv, padded
from torchattn_ops.core.cache import built
from torchattn_ops.core.launch import Kernel, Launch, assumptions
from torchattn_ops.core.plan import Plan
from torchattn_ops.core.spec import Result
from torchattn_ops.core.target import Target
from torchattn_ops.ops.dense.spec import SageCall
from torchattn_ops.ops.sparse.spec import SolCall

_LEAST_CHUNK = 256  # tokens; the partial statistics then take under 4% of a 16-bit tensor


class _Dims(NamedTuple):
    """The kernels' constant DIMS."""

    dim: int
    block_d: int  # `dim`, rounded up to a power of two
    thread_rows: int  # rows of a tile that four warps hold side by side
    rotates: bool  # Q's and K's copies are rotated


class _Variant(NamedTuple):
    kernel: Kernel
    target: Target
    dim: int
    rotates: bool
    assumptions: Hashable


def _build(variant: _Variant) -> Launch:
    block_d = padded(variant.dim)
    constants = {"DIMS": _Dims(variant.dim, block_d, 1024 // block_d, variant.rotates)}
    warps = 4 if variant.kernel is guard_measure_kernel else 8
    return Launch(variant.kernel, variant.target, constants, warps=warps)


def _chunk(tokens: int) -> int:
    """Return the number of tokens that one program measures."""
    return max(_LEAST_CHUNK, cdiv(tokens, MOST_CHUNKS.value * TILE.value) * TILE.value)


def _launch(
    kernel: Kernel, target: Target, dim: int, assumed: Hashable, rotates: bool = False
) -> Launch:
    return built(_build, _Variant(kernel, target, dim, rotates, assumed))


def _plan_condition(q: Tensor, k: Tensor, v: Tensor, options: Options, target: Target) -> Plan:
    """Plan the guarded copies. The outputs are the fields of `Conditioned` that `options` needs."""
    (batch, heads, queries, dim), (_, kv_heads, keys, _) = q.shape, k.shape
    strides = {
        "q_strides": q.stride(),
        "k_strides": k.stride(),
        "v_strides": v.stride(),
        "q_copy_strides": options.copy_strides(q),
        "kv_copy_strides": options.copy_strides(k),
    }
    scalars: dict[str, Any] = {
        **strides,
        "batch": batch,
        "kv_heads": kv_heads,
        "group": heads // kv_heads,
        "queries": queries,
        "keys": keys,
        "q_chunk": _chunk(queries),
        "k_chunk": _chunk(keys),
        "sample_step": options.sample_step(keys),
        "smooth_k": int(options.smooth_k),
        "promote_above": options.promote_above,
        "first_tile_factor": SINK_FACTOR if options.is_causal else 1.0,
    }
    plan, rows = Plan("an adapter's guards", (q, k, v), target), (batch, heads, queries)
    chunks = batch * (
        heads * cdiv(queries, _chunk(queries)) + 2 * kv_heads * cdiv(keys, _chunk(keys))
    )
    buffers = {
        **dict(zip("qkv", plan.inputs, strict=True)),
        "partials": plan.scratch(torch.float32, chunks * PARTIAL_ROWS.value * padded(dim)),
        "q_copy": plan.output(q.dtype, q.shape, strides["q_copy_strides"]),
        "k_copy": plan.output(q.dtype, k.shape, strides["kv_copy_strides"]),
        "v_copy": plan.output(q.dtype, k.shape, strides["kv_copy_strides"]),
        "maps": plan.output(torch.float32, (batch, kv_heads, MAP_ROWS.value, padded(dim))),
        "flags": plan.output(torch.int32, rows),
        "logit_shift": plan.output(torch.float32, rows) if options.with_lse else None,
    }
    assumed = assumptions((q, k, v), strides.values()), options.with_lse
    for kernel, count in (
        (guard_measure_kernel, chunks),
        (guard_maps_kernel, batch * kv_heads),
        (guard_keys_kernel, 2 * batch * kv_heads * cdiv(keys, TILE.value)),
        (guard_queries_kernel, batch * heads * cdiv(queries, TILE.value)),
    ):
        launch = _launch(kernel, target, dim, assumed, options.rotates(dim))
        plan.launch(launch, count, scalars, buffers)
    return plan


def _plan_restore(values: Tensor, maps: Tensor, out: Tensor, target: Target) -> Plan:
    batch, heads, queries, dim = values.shape
    strides = {"values_strides": values.stride(), "out_strides": out.stride()}
    sizes = {"batch": batch, "heads": heads, "group": heads // maps.shape[1], "queries": queries}
    plan = Plan("an adapter's guards", (values, maps, out), target)
    assumed = assumptions((values, out), strides.values()), out is values
    buffers = {
        "values": plan.inputs[0],
        "maps": plan.inputs[1],
        "out": None if out is values else plan.inputs[2],
    }
    plan.launch(
        _launch(guard_restore_kernel, target, dim, assumed),
        batch * heads * cdiv(queries, TILE.value),
        {**strides, **sizes},
        buffers,
    )
    return plan


class KernelGuards:
    """The functions of torch.py as kernels, for the calls of one signature.

    It keeps a plan for each step. The chunks of a large call can differ in size and alignment, and
    the adapted package chooses its output's strides, so those are in the plans' keys.
    """

    def __init__(self, target: Target) -> None:
        self._target, self._plans = target, dict[Hashable, Plan]()

    def condition(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Conditioned:
        key = k.shape, q.data_ptr() & 15, k.data_ptr() & 15, v.data_ptr() & 15
        if key not in self._plans:
            self._plans[key] = _plan_condition(q, k, v, options, self._target)
        q, k, v, maps, flags, *logit_shift = self._plans[key](q, k, v)
        return Conditioned(q, k, v, maps, logit_shift[0] if logit_shift else None, flags)

    def restore(self, values: Tensor, maps: Tensor, out: Tensor) -> None:
        alignments = values.data_ptr() & 15, out.data_ptr() & 15
        key = values.shape, values.stride(), values.dtype, out is values, alignments
        if key not in self._plans:
            self._plans[key] = _plan_restore(values, maps, out, self._target)
        self._plans[key](values, maps, out)

    def attend_promoted(self, call: SageCall | SolCall, flags: Tensor, result: Result) -> None:
        # A persistent kernel reads no promotion flag unless the words before them are set.
        flags = F.pad(flags.view(-1), (FIRST_FLAG, 0), value=1)
        tensors = flags, *(result if isinstance(result, tuple) else (result,))
        key = "promoted", tensors[1].data_ptr() & 15
        if key not in self._plans:
            unquantised = dataclasses.replace(call, precision="full")
            self._plans[key] = unquantised.promoted_plan(self._target, *tensors)
        self._plans[key](*call.tensors(), *tensors)
