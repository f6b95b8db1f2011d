"""Sage's quantisation, as fp32 tensors that hold the rounded values.

Tensors are [B, KV heads, rows, D]; the query heads of a group are stacked along the rows.
docs/numerics.md gives the reason for each step.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_TINY = 1e-30
_FP8_MAX = 448.0
_FP8_TILE = 64


class Balance(NamedTuple):
    """q . k = (q * gain) . ((k - centre) / gain) + q . centre, and softmax ignores the last."""

    centre: Tensor
    gain: Tensor

    def queries(self, q: Tensor) -> Tensor:
        return _round_int8(q * self.gain)

    def keys(self, k: Tensor) -> Tensor:
        return _round_int8((k - self.centre) / self.gain)


def _round_int8(x: Tensor) -> Tensor:
    step = x.abs().amax(-1, keepdim=True).clamp_min(_TINY) / 127
    return (x / step).round_().mul_(step)


def _round_fp8(x: Tensor) -> Tensor:
    return x.to(torch.float8_e4m3fn).float()


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0.0, 0.0, 0.0)


def balance(q: Tensor, k: Tensor, live: Tensor | None, smooth: bool, partial: bool) -> Balance:
    """Centre K, and share out each channel's size evenly between Q and K.

    `live` marks the keys that count. `partial` says that a query may see only some of them:
    large keys then weigh less in the centre, so that they cannot swamp the small ones.
    """
    k = _finite(k)
    weight = torch.ones_like(k[..., :1])
    if partial:
        size = k.abs().amax(-1, keepdim=True)
        weight = size.clamp(1e-12, 1e12) ** -2 * (size > 0)  # zeros would outweigh all the rest
    if live is not None:
        weight = weight * live
    weight = weight / weight.sum(2, keepdim=True).clamp_min(_TINY)
    centre = (k * weight).sum(2, keepdim=True) * smooth
    distance = (k - centre).abs_()
    k_range = (distance if live is None else distance * live).amax(2, keepdim=True)
    k_range += centre.abs() * 2**-20  # rounding can take Sol's block means past a constant
    q = _finite(q).abs_()
    q_size = (q / (q.amax(-1, keepdim=True) + _TINY)).mean(2, keepdim=True)
    q_size = torch.maximum(q_size, q_size.mean(-1, keepdim=True) / 64)
    return Balance(centre, k_range.clamp_min(_TINY).sqrt() / (q_size + 1e-6).sqrt())


class ValueRange(NamedTuple):
    """v = centre + step * (an FP8 number), for each channel."""

    centre: Tensor
    step: Tensor

    def values(self, v: Tensor) -> Tensor:
        """The rounded `v - centre`."""
        return _round_fp8(((v - self.centre) / self.step).clamp(-_FP8_MAX, _FP8_MAX)) * self.step

    def restored(self, mixed: Tensor) -> Tensor:
        """A weighted mean of `values` plus the centre. Rounded weights may not overshoot."""
        return mixed.clamp(-_FP8_MAX * self.step, _FP8_MAX * self.step) + self.centre


def value_range(v: Tensor, live: Tensor | None) -> ValueRange:
    if live is None:
        low, high = v.aminmax(dim=2, keepdim=True)
    else:
        low = v.masked_fill(~live, torch.inf).amin(2, keepdim=True)
        high = v.masked_fill(~live, -torch.inf).amax(2, keepdim=True)
        low, high = (x.masked_fill(low > high, 0) for x in (low, high))
    # The middle of the range, as far as moving there makes no value larger.
    centre = (low / 2 + high / 2).clamp(2 * high.clamp_max(0), 2 * low.clamp_min(0))
    step = torch.maximum(high - centre, centre - low).clamp_min(_TINY) / _FP8_MAX
    return ValueRange(centre, step)


def round_weights(weights: Tensor) -> Tensor:
    """Round softmax weights to FP8, relative to the largest in each tile of keys."""
    keys = weights.shape[-1]
    tiles = F.pad(weights, (0, -keys % _FP8_TILE)).unflatten(-1, (-1, _FP8_TILE))
    step = tiles.amax(-1, keepdim=True).clamp_min(_TINY) / 256
    return _round_fp8(tiles / step).mul_(step).flatten(-2)[..., :keys]
