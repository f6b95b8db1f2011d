"""Plan and launch the guards' kernels. All tensors are [B, H, T, D], with any strides."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .... import cache
from ....calls import Result, SageCall, SolCall
from ....imports import load
from ....target import Target
from ....tuning import profile_for
from ...guards import Conditioned, Options
from ...promotion import FIRST_MARK
from ..arithmetic import cdiv, padded
from ..launch import Kernel, Launch, assumptions
from .apply import guard_copy_kernel, guard_restore_kernel
from .maps import MAP_ROWS, MOST_CHUNKS, guard_maps_kernel
from .measure import PARTIAL_ROWS, TILE, guard_measure_kernel

_LEAST_CHUNK = 256  # tokens; partial results then take under 4% of a 16-bit tensor's bytes


class _Form(NamedTuple):
    """What the kernels are compiled for."""

    dim: int
    pad: int
    kept: int  # rows of a tile that four warps hold side by side


class _Variant(NamedTuple):
    kernel: Kernel
    target: Target
    dim: int
    assumptions: Hashable


def _build(variant: _Variant) -> Launch:
    pad = padded(variant.dim)
    constants = {"FORM": _Form(variant.dim, pad, kept=1024 // pad)}
    warps = 4 if variant.kernel is guard_measure_kernel else 8
    return Launch(variant.kernel, variant.target, constants, warps=warps)


def _chunk(tokens: int) -> int:
    """The tokens that one program measures."""
    return max(_LEAST_CHUNK, cdiv(tokens, MOST_CHUNKS.value * TILE.value) * TILE.value)


class _Condition:
    def __init__(self, q: Tensor, k: Tensor, v: Tensor, options: Options, target: Target) -> None:
        (batch, heads, queries, dim), (_, kv_heads, keys, _) = q.shape, k.shape
        strides = {
            "q_strides": q.stride(),
            "k_strides": k.stride(),
            "v_strides": v.stride(),
            "q_copy_strides": options.copy_strides(q),
            "kv_copy_strides": options.copy_strides(k),
        }
        self._scalars: dict[str, Any] = {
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
        }

        def programs(of_q: int, of_k: int) -> int:
            return batch * (heads * cdiv(queries, of_q) + 2 * kv_heads * cdiv(keys, of_k))

        self._chunks = programs(_chunk(queries), _chunk(keys))
        self._tiles = programs(TILE.value, TILE.value)
        self._kv_heads = batch * kv_heads
        self._partials_size = self._chunks * PARTIAL_ROWS.value * padded(dim)
        self._maps_shape = batch, kv_heads, MAP_ROWS.value, padded(dim)
        self._rows, self._with_lse = (batch, heads, queries), options.with_lse
        self._promotes = options.promote_above < math.inf
        assumed = assumptions((q, k, v), strides.values()), self._with_lse, self._promotes
        self._measure, self._find_maps, self._copy = (
            cache.built(_build, _Variant(kernel, target, dim, assumed))
            for kernel in (guard_measure_kernel, guard_maps_kernel, guard_copy_kernel)
        )

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Conditioned:
        scalars = self._scalars
        partials = q.new_empty(self._partials_size, dtype=torch.float32)
        self._measure(self._chunks, scalars, q=q, k=k, v=v, partials=partials)
        maps = partials.new_empty(self._maps_shape)
        self._find_maps(self._kv_heads, scalars, v=v, partials=partials, maps=maps)
        q_copy = q.new_empty_strided(q.shape, scalars["q_copy_strides"])
        k_copy = k.new_empty_strided(k.shape, scalars["kv_copy_strides"])
        v_copy = torch.empty_like(k_copy)
        shift = partials.new_empty(self._rows) if self._with_lse else None
        marks = q.new_empty(self._rows, dtype=torch.int8) if self._promotes else None
        self._copy(
            self._tiles, scalars, q=q, k=k, v=v, maps=maps, q_copy=q_copy, k_copy=k_copy,
            v_copy=v_copy, logit_shift=shift, marks=marks,
        )  # fmt: skip
        return Conditioned(q_copy, k_copy, v_copy, maps, shift, marks)


class _Restore:
    def __init__(
        self, values: Tensor, out: Tensor, kv_heads: int, in_place: bool, target: Target
    ) -> None:
        batch, heads, queries, dim = values.shape
        strides = {"values_strides": values.stride(), "out_strides": out.stride()}
        sizes = {"batch": batch, "heads": heads, "group": heads // kv_heads, "queries": queries}
        self._scalars = {**strides, **sizes}
        self._tiles = batch * heads * cdiv(queries, TILE.value)
        assumed = assumptions((values, out), strides.values()), in_place
        self._launch = cache.built(_build, _Variant(guard_restore_kernel, target, dim, assumed))

    def __call__(self, values: Tensor, maps: Tensor, out: Tensor | None) -> None:
        self._launch(self._tiles, self._scalars, values=values, maps=maps, out=out)


def _planned(plan: Any, tensors: tuple[Tensor, ...], *more: Hashable, key: Hashable = None) -> Any:
    """`plan(*tensors, *more)`, or that of an earlier call with tensors like these, and this key."""
    facts = [key or plan, *more]
    for x in tensors:
        facts += x.shape, x.stride(), x.dtype, x.data_ptr() & 15
    key = tuple(facts)
    found = cache.find(key)
    if found is None:
        cache.keep(key, found := plan(*tensors, *more))
    return found


def condition(q: Tensor, k: Tensor, v: Tensor, options: Options, target: Target) -> Conditioned:
    return _planned(_Condition, (q, k, v), options, target)(q, k, v)


def restore(values: Tensor, maps: Tensor, out: Tensor, target: Target) -> None:
    """`maps` are those of this module's `condition`."""
    in_place = out is values
    plan = _planned(_Restore, (values, out), maps.shape[1], in_place, target)
    plan(values, maps, None if in_place else out)


def attend_promoted(
    call: SageCall | SolCall, marks: Tensor, result: Result, target: Target
) -> None:
    def plan(*_: object) -> Any:
        full = dataclasses.replace(call, precision="full")
        return load(f"backends.triton.{call.kernels}.plan").Plan(full, target, False, True)

    # The kernels look at no mark unless the first byte says so.
    marks = F.pad(marks.view(-1), (FIRST_MARK, 0), value=1)
    fields = (getattr(call, field.name) for field in dataclasses.fields(call))
    options = [value for value in fields if not isinstance(value, Tensor)]
    key = attend_promoted, *options, target, profile_for(target)
    _planned(plan, call.tensors(), key=key).attend_promoted(marks, result, *call.tensors())
