"""Call another package's quantised attention on inputs that it computes well.

The package sees only fresh, contiguous copies, a few heads at a time. That bounds its scratch
memory, its grids and its 32-bit offsets, and keeps it away from the caller's tensors. The guards
(`guards.py`) make the copies, map the output back, and attend again for the promoted queries.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat import triton as compat
from ..calls import Result, SageCall, SolCall, new_result, output_strides
from ..errors import FallbackWarning
from ..imports import load
from ..target import Target, has_several_gpus
from . import promotion
from .failures import describe, is_fatal
from .guards import Options
from .torch import guards as plain

Kernel = Callable[[Tensor, Tensor, Tensor], Result]

_WHOLE_ELEMENTS = 2**26  # a call up to this size is not cut
_PIECE_ELEMENTS = 2**25
_HEAD_ELEMENTS = 2**29  # one KV head with its query heads cannot be cut

_without_kernels: set[Target] = set()  # where the guards run in plain torch


def _head_cost(call: SageCall | SolCall) -> int:
    """Elements in the largest tensor that a package makes for one KV head, with its padding."""
    head, token = (1, 2) if call.layout == "HND" else (2, 1)
    q, k = call.q.shape, call.k.shape
    queries, keys = -(-q[token] // 128) * 128, -(-k[token] // 128) * 128
    return max(q[head] // max(k[head], 1) * queries, keys) * (64 if q[3] <= 64 else 128)


def size_refusal(call: SageCall | SolCall) -> str | None:
    if _head_cost(call) >= _HEAD_ELEMENTS:
        return "a KV head with its query heads is too large for its 32-bit offsets"
    return None


def _even_spans(count: int, most: int) -> list[slice]:
    parts = -(-count // max(most, 1))
    return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def _guard(step: str, target: Target, *args: Any) -> Any:
    """A step of the guards: by the kernels, or in plain torch once they have failed."""
    if target not in _without_kernels:
        try:
            reason = compat.unavailable()
            if reason is None:
                return getattr(load("backends.triton.guards.plan"), step)(*args, target)
        except Exception as error:
            if isinstance(error, Warning) or is_fatal(error):
                raise
            reason = f"their kernels {describe(error)}"
        _without_kernels.add(target)
        message = f"the guards around a package run in slower plain torch on {target.arch}"
        warnings.warn(f"{message}: {reason}", FallbackWarning, stacklevel=2)
    return getattr(plain, step)(*args)


def _attend_piece(
    kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, options: Options, scale: float, target: Target
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The package's output as [B, H, T, D], the maps that restore it, the LSE and the marks."""
    q, k, v, maps, logit_shift, marks = _guard("condition", target, q, k, v, options)
    if options.tokens_first:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    result = kernel(q, k, v)
    values, lse = result if isinstance(result, tuple) else (result, None)
    if lse is not None:
        lse = torch.add(lse, logit_shift, alpha=scale, out=logit_shift)
    return values.transpose(1, 2) if options.tokens_first else values, maps, lse, marks


def _as_output(call: SageCall | SolCall, values: Tensor) -> Tensor | None:
    """A package's output as the call's own, if its elements lie where those of that must."""
    values, shape = call.heads_first(values), call.q.shape
    strides = output_strides(shape, call.q.stride(), shape[3])
    if values.shape != shape or values.dtype != call.q.dtype or values.storage_offset():
        return None
    for size, stride, wanted in zip(shape, values.stride(), strides, strict=True):
        if stride != wanted and size != 1:
            return None
    return values.as_strided(shape, strides).detach()  # autograd must not take it for a view


def _attend_whole(
    call: SageCall | SolCall, kernel: Kernel, options: Options, target: Target
) -> tuple[Result, Tensor | None]:
    q, k, v = map(call.heads_first, (call.q, call.k, call.v))
    values, maps, lse, marks = _attend_piece(kernel, q, k, v, options, call.scale, target)
    out = _as_output(call, values)
    if out is None:
        out = call.new_output()
        _guard("restore", target, values, maps, call.heads_first(out))
    else:
        _guard("restore", target, values, maps, values)
    return out if lse is None else (out, lse), marks


def _attend_in_pieces(
    call: SageCall | SolCall, kernel: Kernel, options: Options, target: Target
) -> tuple[Result, Tensor | None]:
    result = new_result(call)
    out, lse = result if isinstance(result, tuple) else (result, None)
    q, k, v, out = map(call.heads_first, (call.q, call.k, call.v, out))
    (batch, kv_heads, _, _), cost = k.shape, _head_cost(call)
    group = q.shape[1] // kv_heads
    marks = q.new_empty(q.shape[:3], dtype=torch.int8) if options.promote_above < math.inf else None
    for samples, heads in itertools.product(
        _even_spans(batch, _PIECE_ELEMENTS // (kv_heads * cost)),
        _even_spans(kv_heads, _PIECE_ELEMENTS // cost),
    ):
        at = samples, slice(heads.start * group, heads.stop * group)
        inputs = q[at], k[samples, heads], v[samples, heads]
        values, maps, part, marked = _attend_piece(kernel, *inputs, options, call.scale, target)
        _guard("restore", target, values, maps, out[at])
        if lse is not None and part is not None:
            lse[at] = part
        if marks is not None and marked is not None:
            marks[at] = marked
        del values  # before the next piece's copies are made
    return result, marks


def attend(
    call: SageCall | SolCall, kernel: Kernel, layout: str, precision: str, target: Target
) -> Result:
    """Serve an unmasked call. `kernel` takes tensors in `layout`, and returns new ones in it."""
    limit = promotion.limit_for(precision) / abs(call.scale) if call.scale else math.inf
    if isinstance(call, SageCall):
        options = Options(layout == "NHD", call.is_causal, call.smooth_k, call.with_lse, limit)
    else:
        options = Options(
            layout == "NHD", is_causal=False, smooth_k=True, with_lse=False, promote_above=limit
        )
    heads = call.k.shape[0] * call.k.shape[1 if call.layout == "HND" else 2]
    is_whole = heads == 1 or heads * _head_cost(call) <= _WHOLE_ELEMENTS
    switch = call.q.is_cuda and has_several_gpus()
    with torch.cuda.device(call.device) if switch else contextlib.nullcontext():
        attend_all = _attend_whole if is_whole else _attend_in_pieces
        result, marks = attend_all(call, kernel, options, target)
        if marks is not None:
            _guard("attend_promoted", target, call, marks, result)
            promotion.record(marks)
    return result
