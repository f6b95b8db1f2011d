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
from torchattn_ops.common.formats import (
    CENTRING_SLACK,
    DOMINANT_SHARE,
    OUTLIER_FACTOR,
    ROTATED,
    STRETCH,
    V_FLOOR_8BIT,
    V_FLOOR_16BIT,
)

_TINY = 1e-30
_LARGEST_VALUE = {"int8_int8": 127.0, "int8_fp8": 448.0}
_TILE = 64


class Balance(NamedTuple):
    """How Q and K are transformed and rounded to INT8.

    q . k = rotate(q * gain) . rotate((k - centre) / gain) + q . centre, and softmax ignores the
    last term. In place of each promoted pair, this backend leaves its queries and keys unrounded.
    """

    centre: Tensor
    gain: Tensor
    promoted: Tensor  # boolean [B, KV heads, 1, 1]: the heads that are left as they are
    exact_queries: Tensor  # boolean [B, KV heads, rows, 1]
    exact_keys: Tensor  # boolean [B, KV heads, keys, 1]

    def queries(self, q: Tensor) -> Tensor:
        rotated = rotate(q * self.gain)
        return _padded(q).where(
            self.promoted, rotated.where(self.exact_queries, _round_int8(rotated))
        )

    def keys(self, k: Tensor, are_means: bool = False) -> Tensor:
        rotated = rotate((k - self.centre) / self.gain, keys=True)
        exact = self.exact_keys.any(2, keepdim=True) if are_means else self.exact_keys
        return _padded(k).where(self.promoted, rotated.where(exact, _round_int8(rotated)))


def _padded(x: Tensor) -> Tensor:
    return F.pad(x, (0, -x.shape[-1] % ROTATED))


def rotate(x: Tensor, keys: bool = False) -> Tensor:
    """Rotate each run of 16 channels by signs and a Hadamard transform, padding the last run.

    Real activations have a few large channels in each token, which would take all of INT8's steps.
    Rotated, they give about a quarter less error. A lone channel would come out as 16
    equal entries, whose rounding errors add up, so each is stretched a little in Q and shrunk in K.
    """
    index = torch.arange(ROTATED, device=x.device)
    signs, matrix = 1 - 2 * _parity(index & index >> 2 & 3), 1 - 2 * _parity(index[:, None] & index)
    runs = _padded(x).unflatten(-1, (-1, ROTATED))
    stretch = (1 + STRETCH * index) ** (-1 if keys else 1)
    return (runs @ (signs[:, None] * matrix * ROTATED**-0.5) * stretch).flatten(-2)


def _parity(x: Tensor) -> Tensor:
    return (x ^ x >> 1 ^ x >> 2 ^ x >> 3) & 1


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


def _each_row(of_tiles: Tensor, rows: int) -> Tensor:
    return of_tiles.repeat_interleave(_TILE, -1)[..., :rows]


def _steps_and_norms(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's INT8 step and its L2 norm, as [..., tiles, 64]."""
    amax = x.abs().amax(-1) + _TINY
    return _in_tiles(amax / 127), _in_tiles(amax * (x / amax[..., None]).norm(dim=-1))


def query_noises(q: Tensor, by_tile: bool = False) -> Tensor:
    """Return the noise of each 64 transformed queries. With `by_tile` they share one scale.

    Rounding adds step^2 / 12 to the variance of each entry of either operand. So against keys with
    a step of 1, and the RMS that is usual for that, q . k is off by a row's noise. A block has its
    rows' mean, unless one of them is far above that.
    """
    steps, norms = _steps_and_norms(q)
    steps = steps.amax(-1, keepdim=True) * (norms > 0) if by_tile else steps
    noise = norms.hypot(steps * (q.shape[-1] ** 0.5 * 127 / promotion.PEAK_TO_RMS)) / 12**0.5
    mean = noise.sum(-1) / _in_tiles(q.new_ones(q.shape[-2])).sum(-1)
    return torch.maximum(mean, noise.amax(-1) / promotion.ROW_SLACK)


def tile_noises(k: Tensor) -> Tensor:
    """Return the noise of each 64 transformed keys: about their step, unless a norm is large."""
    step, norm = (x.amax(-1) for x in _steps_and_norms(k))
    usual_step = norm * (promotion.PEAK_TO_RMS / 127 / k.shape[-1] ** 0.5)
    share = promotion.NORM_SHARE
    return torch.hypot(step * (1 - share) ** 0.5, usual_step * share**0.5)


def balance(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    live: Tensor | None,
    scale: float,
    precision: str,
    *,
    smooth: bool,
    sinks: bool,
) -> Balance:
    """Centre K, even out each channel's size between Q and K, and decide what to promote.

    `live` is true for the keys that count. With `sinks`, the first tile counts as noisier.
    """
    size = k.abs().amax(-1, keepdim=True)
    counted = size.isfinite() & (True if live is None else live)
    is_large = counted & (size * OUTLIER_FACTOR > size.where(counted, 0).amax(2, keepdim=True))
    large, others = (x.sum(2, keepdim=True) for x in (is_large, counted & ~is_large))
    counted &= ~is_large | ((large - 1) * promotion.ONE_TILE_IN * _TILE >= others)  # they are many
    count = counted.sum(2, keepdim=True).clamp_min(1)
    centre = (k.where(counted, 0) / count).sum(2, keepdim=True) * smooth
    k_range = (k - centre).abs_().where(counted, 0).amax(2, keepdim=True) + _TINY
    k_range += centre.abs() * 2**-20  # rounding can take Sol's block means past a constant
    sizes = _finite(q).abs_()
    row_amax = sizes.amax(-1, keepdim=True)
    q_size = (sizes / (row_amax + _TINY)).sum(2, keepdim=True)
    q_size /= (row_amax > 0).sum(2, keepdim=True).clamp_min(1)
    gain = k_range.sqrt() / (trusted_sizes(q_size, k_range, usual_size(k_range)) + 1e-6).sqrt()

    centred = (k - centre) / gain
    of_tiles = tile_noises(rotate(centred if live is None else centred.where(live, 0), keys=True))
    if sinks:
        first = torch.zeros_like(count[..., 0]) if live is None else live.byte().argmax(2) // _TILE
        of_tiles.scatter_(2, first, of_tiles.gather(2, first) * promotion.SINK_FACTOR)
    of_tiles = of_tiles.nan_to_num(torch.inf, torch.inf)
    of_blocks = query_noises(rotate(_finite(q) * gain)).nan_to_num(torch.inf) * abs(scale)
    cutoffs = promotion.limit_for(precision) / (of_blocks + _TINY)
    tiles = of_tiles.shape[2]
    counts = tiles - torch.searchsorted(of_tiles.sort().values, cutoffs, right=True)
    is_too_many = ((counts - 1) * promotion.ONE_TILE_IN > tiles) | (counts == tiles)
    promoted = is_too_many.any(2, keepdim=True)
    exact_queries = _each_row(counts > 0, q.shape[2])
    exact_keys = _each_row(of_tiles > cutoffs.amin(2, keepdim=True), k.shape[2])
    promotion.record(
        torch.where(
            promoted, promotion.ALL_TILES, exact_queries.int() * (promotion.LEAST_CUTOFF + 1)
        )
    )
    promoted = promoted[..., None]
    # The kernels also promote the tile of a value that is next to zero, such as a sink's.
    unfit = ~values_fit(v, v.new_zeros(()), v.abs().mean(2, keepdim=True) * V_FLOOR_16BIT)[..., 0]
    unfit = unfit if live is None else unfit & live[..., 0]
    exact_queries, exact_keys = exact_queries | unfit.any(2, keepdim=True), exact_keys | unfit
    return Balance(
        centre.masked_fill(promoted, 0),
        gain,
        promoted,
        exact_queries[..., None],
        exact_keys[..., None],
    )


def values_fit(v: Tensor, centre: Tensor, least: Tensor) -> Tensor:
    """Return for each row of V whether 8 bits can hold it: [B, KV heads, keys, 1].

    A row does not fit if it is far smaller than the centre, or than `least`, a floor for each
    channel. A query could see, or attend to, such rows alone.
    """
    return (v.abs() - (v - centre).abs() / CENTRING_SLACK - least).sum(-1, keepdim=True) >= 0


def has_dominant_channel(sizes: Tensor) -> Tensor:
    """Return whether one channel of V has most of the variance, given each channel's size."""
    shares = sizes / sizes.amax(-1, keepdim=True)
    return shares.square().sum(-1, keepdim=True) * DOMINANT_SHARE < 1


class ValueRange(NamedTuple):
    """V's quantisation: v = centre + step * (an 8-bit number), for each channel."""

    centre: Tensor
    step: Tensor
    precision: str

    def values(self, v: Tensor, by_key: bool) -> tuple[Tensor, Tensor]:
        """Return the rounded `v - centre`, and each key's own scale, or zero if it has none.

        INT8 would lose values that are far smaller than their channel's largest. `by_key` says that
        a query's output may consist of such values, so that each key needs a scale. A row that does
        not fit is left unrounded, and its scale is -1.
        """
        largest = _LARGEST_VALUE[self.precision]
        steps = ((v - self.centre) / self.step).clamp(-largest, largest)
        scales = torch.zeros_like(steps[..., :1])
        if self.precision == "int8_fp8":
            steps = _round_fp8(steps)
        elif by_key:
            scales = _finite(steps).abs_().amax(-1, keepdim=True).clamp_min(_TINY) / largest
            steps = (steps / scales).round_() * scales
        else:
            steps = steps.round_()
        fits = values_fit(v, self.centre, self.step * (largest * V_FLOOR_8BIT / 2))
        if self.precision == "int8_fp8":
            fits &= ~has_dominant_channel(self.step)
        return (steps * self.step).where(fits, v - self.centre), scales.where(fits, -1)

    def weights(self, weights: Tensor, scales: Tensor) -> Tensor:
        """Round softmax weights relative to the largest in each tile of keys.

        `scales` is what `values` gave, as a row. A key's scale goes into its weight for the
        rounding. INT8 weights are then divided by their sum, in which such a key counts unrounded.
        """
        fits, factors = scales >= 0, scales.where(scales > 0, 1)
        if self.precision == "int8_fp8":
            return _round_by_tile(weights * fits, 256, _round_fp8).where(fits, weights)
        rounded = _round_by_tile(weights * (factors * fits), 127, torch.round).div_(factors)
        rounded = rounded.where(fits, weights)
        return rounded / weights.where(scales > 0, rounded).sum(-1, keepdim=True)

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
