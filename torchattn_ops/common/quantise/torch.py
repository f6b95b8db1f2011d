"""Sage's quantisation, as fp32 tensors that hold the rounded values.

Tensors are [B, KV heads, rows, D]; the query heads of a group are stacked along the rows.
docs/numerics.md gives the reason for each step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchattn_ops.common import promotion

_TINY = 1e-30
_LARGEST_VALUE = {"int8_int8": 127.0, "int8_fp8": 448.0}
_TILE = 64


class Balance(NamedTuple):
    """The centre and gain with which Q and K are rounded to INT8.

    q . k = (q * gain) . ((k - centre) / gain) + q . centre, and softmax ignores the last term.
    """

    centre: Tensor
    gain: Tensor
    promoted: Tensor  # boolean [B, KV heads, 1, 1]: the heads that are not rounded

    def queries(self, q: Tensor) -> Tensor:
        return torch.where(self.promoted, q, _round_int8(q * self.gain))

    def keys(self, k: Tensor) -> Tensor:
        k = k - self.centre
        return torch.where(self.promoted, k, _round_int8(k / self.gain))


def _round_int8(x: Tensor) -> Tensor:
    step = x.abs().amax(-1, keepdim=True).clamp_min(_TINY) / 127
    return (x / step).round_().mul_(step)


def _round_fp8(x: Tensor) -> Tensor:
    return x.to(torch.float8_e4m3fn).float()


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0.0, 0.0, 0.0)


def trusted_sizes(q_size: Tensor, k_size: Tensor, k_usual: Tensor) -> Tensor:
    """Raise the sizes of Q's small channels, unless a large channel of K needs them small.

    A channel of Q counts as small only as far as its gain brings K's down to the usual size. Going
    further would gain nothing, and would coarsen any query that is unlike the others.
    """
    floor = q_size.mean(-1, keepdim=True) * (k_usual / k_size).clamp(1 / 64, 1)
    return torch.maximum(q_size, floor)


def usual_size(sizes: Tensor) -> Tensor:
    """The geometric mean over the channels, which a few outliers hardly move."""
    return _finite(sizes).clamp_min(_TINY).log().mean(-1, keepdim=True).exp()


def _in_tiles(x: Tensor) -> Tensor:
    return F.pad(x, (0, -x.shape[-1] % _TILE)).unflatten(-1, (-1, _TILE))


def _round_by_tile(weights: Tensor, top: int, rounded: Callable[[Tensor], Tensor]) -> Tensor:
    tiles = _in_tiles(weights)
    step = tiles.amax(-1, keepdim=True).clamp_min(_TINY) / top
    return rounded(tiles / step).mul_(step).flatten(-2)[..., : weights.shape[-1]]


def logit_errors(q: Tensor, key_amax: Tensor, by_tile: bool = False) -> Tensor:
    """Predict the standard deviation of INT8's error in q . k, for each 64 rows of q.

    `q` already has its gain. `key_amax`, [B, KV heads, keys], is the largest magnitude in each key
    as it will be rounded. Rounding adds step^2 / 12 to the variance of each entry of either
    operand. The means over rows and over tiles of keys are weighted by size, so that padding does
    not dilute them. `by_tile` says that the 64 rows share one scale.
    """
    row_amax = q.abs().amax(-1) + _TINY
    norms = _in_tiles(row_amax * (q / row_amax[..., None]).norm(dim=-1))
    row_amax = (
        _in_tiles(row_amax).amax(-1, keepdim=True) * (norms > 0) if by_tile else _in_tiles(row_amax)
    )
    noise = norms.hypot(row_amax * q.shape[-1] ** 0.5 / promotion.PEAK_TO_RMS) / 12**0.5
    noise = noise.square().sum(-1) / (noise.sum(-1) + _TINY)
    steps = _in_tiles(key_amax).amax(-1) / 127
    weights = (steps / (steps.amax(-1, keepdim=True) + _TINY)).square()
    return noise * ((steps * weights).sum(-1) / (weights.sum(-1) + _TINY))[..., None]


def balance(
    q: Tensor,
    k: Tensor,
    live: Tensor | None,
    scale: float,
    precision: str,
    *,
    smooth: bool,
    some_keys_hidden: bool,
) -> Balance:
    """Centre K, even out each channel's size between Q and K, and decide what to promote.

    `live` is true for the keys that count. With `some_keys_hidden`, a query may see only some:
    large keys then weigh less in the centre, so that they cannot swamp the small ones.
    """
    k = _finite(k)
    weight = torch.ones_like(k[..., :1])
    if some_keys_hidden:
        size = k.abs().amax(-1, keepdim=True)
        weight = size.clamp(1e-12, 1e12) ** -2 * (size > 0)  # zeros would outweigh all the rest
    if live is not None:
        weight = weight * live
    weight = weight / weight.sum(2, keepdim=True).clamp_min(_TINY)
    centre = (k * weight).sum(2, keepdim=True) * smooth
    distance = (k - centre).abs_()
    distance = distance if live is None else distance * live
    k_range = distance.amax(2, keepdim=True) + _TINY
    k_range += centre.abs() * 2**-20  # rounding can take Sol's block means past a constant
    q = _finite(q).abs_()
    row_amax = q.amax(-1, keepdim=True)
    q_size = (q / (row_amax + _TINY)).sum(2, keepdim=True)
    q_size /= (row_amax > 0).sum(2, keepdim=True).clamp_min(1)
    gain = k_range.sqrt() / (trusted_sizes(q_size, k_range, usual_size(k_range)) + 1e-6).sqrt()

    errors = logit_errors(q.mul_(gain), distance.div_(gain).amax(-1)) * abs(scale)
    promoted = (errors.nan_to_num(torch.inf) > promotion.limit_for(precision)).any(2)
    promotion.record(promoted[..., None].expand(q.shape[:3]))
    return Balance(centre, gain, promoted[..., None, None])


class ValueRange(NamedTuple):
    """V's quantisation: v = centre + step * (an 8-bit number), for each channel."""

    centre: Tensor
    step: Tensor
    precision: str

    def values(self, v: Tensor, by_key: bool) -> tuple[Tensor, Tensor]:
        """Return the rounded `v - centre`, and each key's own scale, or zero if it has none.

        INT8 would lose values that are far smaller than their channel's largest. `by_key` says that
        a query's output may consist of such values, so that each key needs a scale.
        """
        largest = _LARGEST_VALUE[self.precision]
        steps = ((v - self.centre) / self.step).clamp(-largest, largest)
        scales = torch.zeros_like(steps[..., :1])
        if self.precision == "int8_fp8":
            return _round_fp8(steps) * self.step, scales
        if not by_key:
            return steps.round_() * self.step, scales
        scales = _finite(steps).abs_().amax(-1, keepdim=True).clamp_min(_TINY) / largest
        return (steps / scales).round_() * scales * self.step, scales

    def weights(self, weights: Tensor, scales: Tensor) -> Tensor:
        """Round softmax weights relative to the largest in each tile of keys.

        `scales` is what `values` gave, as a row. A key's scale goes into its weight for the
        rounding. INT8 weights are then divided by their sum, in which such a key counts unrounded.
        """
        if self.precision == "int8_fp8":
            return _round_by_tile(weights, 256, _round_fp8)
        has_scale = scales > 0
        scales = scales.where(has_scale, 1)
        rounded = _round_by_tile(weights * scales, 127, torch.round).div_(scales)
        return rounded / weights.where(has_scale, rounded).sum(-1, keepdim=True)

    def restored(self, mixed: Tensor) -> Tensor:
        """Add the centre to a weighted mean of `values`, clamped in case the weights overshoot."""
        largest = _LARGEST_VALUE[self.precision] * self.step
        return mixed.clamp(-largest, largest) + self.centre


def value_range(v: Tensor, live: Tensor | None, precision: str) -> ValueRange | None:
    """Measure V's range, or return None if the precision keeps V in 16 bits or more."""
    if precision not in _LARGEST_VALUE:
        return None
    if live is None:
        low, high = v.aminmax(dim=2, keepdim=True)
    else:
        low = v.masked_fill(~live, torch.inf).amin(2, keepdim=True)
        high = v.masked_fill(~live, -torch.inf).amax(2, keepdim=True)
        low, high = (x.masked_fill(low > high, 0) for x in (low, high))
    # The middle of the range, as far as moving there makes no value larger.
    centre = (low / 2 + high / 2).clamp(2 * high.clamp_max(0), 2 * low.clamp_min(0))
    reach = torch.maximum(high - centre, centre - low).clamp_min(_TINY)
    if precision == "int8_int8":
        # Otherwise the rounding error in a constant channel's block means would set their scales.
        reach += centre.abs() * 2**-18
    return ValueRange(centre, reach / _LARGEST_VALUE[precision], precision)
