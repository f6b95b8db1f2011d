"""Call another package's quantised attention on inputs that it computes well.

The package sees only fresh, contiguous copies, a few heads at a time. That bounds its scratch
memory, its grids and its 32-bit offsets, and keeps it away from the caller's tensors. The copies
are shifted, and scaled by powers of two, in ways that leave attention unchanged. Nothing here
waits for the device.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..calls import Result, SageCall, SolCall

Kernel = Callable[[Tensor, Tensor, Tensor], Result]

_WHOLE_ELEMENTS = 2**26  # a call up to this size is not cut
_PIECE_ELEMENTS = 2**25
_HEAD_ELEMENTS = 2**29  # one KV head with its query heads cannot be cut
_SAMPLED_VALUES = 64
_TINY = 1e-30


def _head_cost(call: SageCall | SolCall) -> int:
    """Elements in the largest tensor that a package makes for one KV head, with its padding."""
    head, token = (1, 2) if call.layout == "HND" else (2, 1)
    q, k = call.q.shape, call.k.shape
    queries, keys = (-(-shape[token] // 128) * 128 for shape in (q, k))
    return max(q[head] // max(k[head], 1) * queries, keys) * (64 if q[3] <= 64 else 128)


def size_refusal(call: SageCall | SolCall) -> str | None:
    if _head_cost(call) >= _HEAD_ELEMENTS:
        return "a KV head with its query heads is too large for its 32-bit offsets"
    return None


def _even_spans(count: int, most: int) -> list[slice]:
    parts = -(-count // max(most, 1))
    return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def _pieces(batch: int, kv_heads: int, cost: int) -> Iterator[tuple[slice, slice]]:
    limit = _WHOLE_ELEMENTS if batch * kv_heads * cost <= _WHOLE_ELEMENTS else _PIECE_ELEMENTS
    return itertools.product(
        _even_spans(batch, limit // (kv_heads * cost)), _even_spans(kv_heads, limit // cost)
    )


def _power_of_two_below(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)


class _Affine(NamedTuple):
    """`shift + factor * x`, with fp32 coefficients [B, H, 1, D] that bf16 holds exactly."""

    shift: Tensor
    factor: Tensor

    def for_group(self, group: int) -> _Affine:
        return self if group == 1 else _Affine(*(x.repeat_interleave(group, 1) for x in self))

    def apply(self, x: Tensor, out: Tensor) -> Tensor:
        # Operands of one dtype take torch's faster kernel, but fp16 lacks the range.
        dtype = torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float32
        return torch.addcmul(self.shift.to(dtype), x, self.factor.to(dtype), out=out)


def _gain(q: Tensor, k_size: Tensor) -> Tensor:
    """`q * gain` and `k / gain` have like sizes, so that no channel takes all of INT8's steps.

    A size is a channel's RMS. Its maximum would let one token coarsen the steps of all others.
    """
    norm = torch.linalg.vector_norm(q, dim=2, keepdim=True, dtype=torch.float32)
    q_size = norm.unflatten(1, (k_size.shape[1], -1)).amax(2) * q.shape[2] ** -0.5
    q_size = q_size.nan_to_num(1.0, 1.0)
    q_size = torch.maximum(q_size, q_size.mean(3, keepdim=True) / 64).clamp_min(_TINY)
    ideal = k_size.clamp_min(_TINY).sqrt() * q_size.rsqrt()
    # Rounded relative to the median, channels that are alike get one gain rather than two.
    median = ideal.sort(3).values[..., ideal.shape[3] // 2, None]
    return _power_of_two_below(median) * _power_of_two_below(ideal / median * 2**0.5)


def _value_maps(v: Tensor, is_causal: bool) -> tuple[_Affine, _Affine]:
    """The map that centres each channel of V and brings it into (-2, 2), and the map back.

    The packages round small softmax weights to zero in the sum of values, but not in the
    denominator. With V centred, that lost weight goes to the centre rather than to zero.
    """
    low, high = (x.float() for x in v.aminmax(dim=2, keepdim=True))
    # Outliers must not drag the mean beyond the quartiles of tokens that most queries see.
    stride = 1 if is_causal else max(1, v.shape[2] // _SAMPLED_VALUES)
    sample = v[:, :, ::stride][:, :, :_SAMPLED_VALUES].sort(2).values
    quarter = sample.shape[2] // 4
    centre = v.mean(2, keepdim=True)
    centre = centre.clamp(sample[:, :, quarter, None], sample[:, :, -1 - quarter, None]).float()
    # A centre finer than V's own steps would be rounded the same way for every token: a bias.
    grid = _power_of_two_below(torch.maximum(high - low, centre.abs() / 1024).clamp_min(_TINY)) / 64
    centre = (centre / grid).round() * grid
    step = _power_of_two_below(torch.maximum(high - centre, centre - low))
    # A channel of zeros makes the packages divide by zero, so a constant one is sent as ones.
    constant = step < _TINY
    inverse = step.reciprocal().masked_fill(constant, 0)
    return _Affine(constant.float() - centre * inverse, inverse), _Affine(centre, step)


def attend(call: SageCall | SolCall, kernel: Kernel, layout: str, result: Result) -> Result:
    """Fill `result` for an unmasked call. `kernel` takes and returns tensors in `layout`."""
    out, lse = result if isinstance(result, tuple) else (result, None)
    q, k, v, out = map(call.heads_first, (call.q, call.k, call.v, out))
    group = q.shape[1] // k.shape[1]
    with torch.cuda.device(q.device if q.is_cuda else -1):
        for batch, heads in _pieces(k.shape[0], k.shape[1], _head_cost(call)):
            at = batch, slice(heads.start * group, heads.stop * group)
            inputs = q[at], k[batch, heads], v[batch, heads]
            _attend_piece(call, kernel, layout, inputs, out[at], None if lse is None else lse[at])
    return result


def _attend_piece(
    call: SageCall | SolCall,
    kernel: Kernel,
    layout: str,
    inputs: tuple[Tensor, Tensor, Tensor],
    out: Tensor,
    lse: Tensor | None,
) -> None:
    def swap(x: Tensor) -> Tensor:  # between [B, H, T, D] and the kernel's layout
        return x if layout == "HND" else x.transpose(1, 2)

    def mapped(x: Tensor, affine: _Affine) -> Tensor:
        copy = x.new_empty(swap(x).shape)
        affine.apply(x, swap(copy))
        return copy

    q, k, v = inputs
    group = q.shape[1] // k.shape[1]
    is_causal, smooth_k = (
        (call.is_causal, call.smooth_k) if isinstance(call, SageCall) else (False, True)
    )
    deviation, mean = (x.float() for x in torch.std_mean(k, 2, correction=0, keepdim=True))
    zero = torch.zeros_like(mean)
    centre, k_size = (mean, deviation) if smooth_k else (zero, deviation.hypot(mean))
    gain = _gain(q, k_size)
    into, back = _value_maps(v, is_causal)
    # Rounding to INT8 turns a NaN into a number, so a key that is not finite is flagged here.
    flag = (k_size * 0).sum(3, keepdim=True)
    result = kernel(
        mapped(q, _Affine(zero, gain).for_group(group)),
        mapped(k, _Affine(-centre / gain, gain.reciprocal())),
        mapped(v, into),
    )
    values = result[0] if isinstance(result, tuple) else result
    _Affine(back.shift + flag, back.factor).for_group(group).apply(swap(values), out)
    if lse is not None:
        shift = (q * (centre + flag).repeat_interleave(group, 1)).sum(3)
        torch.add(result[1], shift, alpha=call.scale, out=lse)
