"""Call another package's quantised attention on inputs that it computes well.

The package sees only fresh, contiguous copies, in passes of a few heads. That bounds its scratch
memory, its grids and its 32-bit offsets, and keeps it away from the caller's tensors. The guards
(`guards/`) make the copies, map the output back, and attend again for the promoted queries.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.adapters.guards import Options
from torchattn_ops.adapters.guards import torch as plain
from torchattn_ops.common import promotion
from torchattn_ops.core._compat import triton as compat
from torchattn_ops.core.arithmetic import cdiv
from torchattn_ops.core.errors import describe, is_fatal
from torchattn_ops.core.imports import load
from torchattn_ops.core.reports import warn_once
from torchattn_ops.core.spec import Result
from torchattn_ops.core.strides import output_strides
from torchattn_ops.core.target import Target, has_several_gpus
from torchattn_ops.ops.dense.spec import SageCall
from torchattn_ops.ops.sparse.spec import SolCall

Kernel = Callable[[Tensor, Tensor, Tensor], Result]

_ONE_PASS_ELEMENTS = 2**26  # a call up to this size runs in one pass
_PASS_ELEMENTS = 2**25  # the size of each pass of a larger call
_HEAD_ELEMENTS = 2**29  # the limit for one KV head with its query heads, which cannot be split

_without_kernels: set[Target] = set()  # where the guards run in plain torch


def _head_cost(call: SageCall | SolCall) -> int:
    """Elements in the largest tensor that a package makes for one KV head, with its padding."""
    head, token = (1, 2) if call.tensor_layout == "HND" else (2, 1)
    q, k = call.q.shape, call.k.shape
    queries, keys = cdiv(q[token], 128) * 128, cdiv(k[token], 128) * 128
    return max(q[head] // max(k[head], 1) * queries, keys) * (64 if q[3] <= 64 else 128)


def size_refusal(call: SageCall | SolCall) -> str | None:
    if _head_cost(call) >= _HEAD_ELEMENTS:
        return "a KV head with its query heads is too large for its 32-bit offsets"
    return None


def _even_slices(count: int, most: int) -> list[slice]:
    parts = cdiv(count, max(most, 1))
    return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def _as_output(call: SageCall | SolCall, values: Tensor) -> Tensor | None:
    """View a package's output as the op's, or return None if its layout calls for a copy."""
    values, shape = call.heads_first(values), call.q.shape
    strides = output_strides(shape, call.q.stride(), shape[3])
    if values.shape != shape or values.dtype != call.q.dtype or values.storage_offset():
        return None
    for size, stride, wanted in zip(shape, values.stride(), strides, strict=True):
        if stride != wanted and size != 1:
            return None
    return values.as_strided(shape, strides).detach()  # autograd must not take it for a view


class GuardedPlan:
    """An adapter's plan for an unmasked call: the guards around the package's `kernel`."""

    def __init__(
        self,
        call: SageCall | SolCall,
        kernel: Kernel,
        options: Options,
        precision: str,
        target: Target,
    ) -> None:
        """`kernel` takes q, k and v as `options` lays them out, and computes in `precision`."""
        limit = promotion.limit_for(precision) / abs(call.scale) if call.scale else math.inf
        self._options = options._replace(promote_above=limit, may_rotate=isinstance(call, SageCall))
        self._call_with, self._kernel, self._target = call.with_other_tensors(), kernel, target
        heads = call.k.shape[0] * call.k.shape[1 if call.tensor_layout == "HND" else 2]
        self._is_one_pass = heads == 1 or heads * _head_cost(call) <= _ONE_PASS_ELEMENTS
        self._kernel_guards: Any = None

    def __call__(self, *tensors: Tensor) -> Result:
        call = self._call_with(*tensors)
        switch = call.q.is_cuda and has_several_gpus()
        with torch.cuda.device(call.device) if switch else contextlib.nullcontext():
            result, flags = (
                self._attend_in_one_pass(call)
                if self._is_one_pass
                else self._attend_in_passes(call)
            )
            self._guard("attend_promoted", call, flags, result)
            promotion.record(flags)
        return result

    def _guard(self, step: str, *args: Any) -> Any:
        """Run a step of the guards: by the kernels, or in plain torch once those have failed."""
        if self._target not in _without_kernels:
            try:
                reason = compat.unavailable()
                if reason is None:
                    if self._kernel_guards is None:
                        self._kernel_guards = load("adapters.guards.plan").KernelGuards(
                            self._target
                        )
                    return getattr(self._kernel_guards, step)(*args)
            except Exception as error:
                if isinstance(error, Warning) or is_fatal(error):
                    raise
                reason = f"their kernels {describe(error)}"
            _without_kernels.add(self._target)
            warn_once(
                f"the guards around a package run in slower plain torch on {self._target.arch}: "
                f"{reason}",
                key=("plain guards", self._target),
            )
        return getattr(plain, step)(*args)

    def _run_package(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """Run the package on guarded copies of one pass's heads.

        Returns its output as [B, H, T, D], the maps that restore it, the LSE and the promotion
        flags.
        """
        tokens_first = self._options.tokens_first
        q, k, v, maps, logit_shift, flags = self._guard("condition", q, k, v, self._options)
        if tokens_first:
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        result = self._kernel(q, k, v)
        values, lse = result if isinstance(result, tuple) else (result, None)
        if lse is not None:
            lse = torch.add(lse, logit_shift, alpha=scale, out=logit_shift)
        return values.transpose(1, 2) if tokens_first else values, maps, lse, flags

    def _attend_in_one_pass(self, call: SageCall | SolCall) -> tuple[Result, Tensor]:
        q, k, v = map(call.heads_first, (call.q, call.k, call.v))
        values, maps, lse, flags = self._run_package(q, k, v, call.scale)
        out = _as_output(call, values)
        if out is None:
            out = call.new_output()
            self._guard("restore", values, maps, call.heads_first(out))
        else:
            self._guard("restore", values, maps, values)
        return out if lse is None else (out, lse), flags

    def _attend_in_passes(self, call: SageCall | SolCall) -> tuple[Result, Tensor]:
        result = call.new_result()
        out, lse = result if isinstance(result, tuple) else (result, None)
        q, k, v, out = map(call.heads_first, (call.q, call.k, call.v, out))
        (batch, kv_heads, _, _), cost = k.shape, _head_cost(call)
        group, flags = q.shape[1] // kv_heads, q.new_empty(q.shape[:3], dtype=torch.int32)
        for samples, heads in itertools.product(
            _even_slices(batch, _PASS_ELEMENTS // (kv_heads * cost)),
            _even_slices(kv_heads, _PASS_ELEMENTS // cost),
        ):
            at = samples, slice(heads.start * group, heads.stop * group)
            inputs = q[at], k[samples, heads], v[samples, heads]
            values, maps, part_lse, part_flags = self._run_package(*inputs, call.scale)
            self._guard("restore", values, maps, out[at])
            if lse is not None and part_lse is not None:
                lse[at] = part_lse
            flags[at] = part_flags
            del values  # before the next pass's copies are made
        return result, flags
