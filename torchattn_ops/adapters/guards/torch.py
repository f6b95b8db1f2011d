"""The adapters' guards in plain PyTorch: their definition, and the route without Triton.

The copies are shifted, scaled by powers of two and rotated, in ways that leave attention unchanged.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from torchattn_ops.adapters.guards import (
    GREATEST_PLAIN_SIZE,
    LEAST_PLAIN_SIZE,
    SAMPLED_VALUES,
    Conditioned,
    Options,
)
from torchattn_ops.common.formats import V_FLOOR_8BIT
from torchattn_ops.common.promotion import ALL_TILES, SINK_FACTOR
from torchattn_ops.common.quantise.torch import (
    has_dominant_channel,
    query_noises,
    rotate,
    tile_noises,
    trusted_sizes,
    usual_size,
    values_fit,
)
from torchattn_ops.core.spec import Result
from torchattn_ops.core.target import is_capturing, target_of
from torchattn_ops.ops.dense.spec import SageCall
from torchattn_ops.ops.sparse.spec import SolCall

_TINY = 1e-30


def _power_of_two_below(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)


class _Affine(NamedTuple):
    """`shift + factor * x`, with fp32 coefficients [B, KV heads, 1, D] that bf16 holds exactly."""

    shift: Tensor
    factor: Tensor

    def apply(self, x: Tensor, out: Tensor) -> Tensor:
        group = x.shape[1] // self.shift.shape[1]
        # Operands of one dtype take torch's faster kernel, but fp16 lacks the range.
        dtype = torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float32
        shift, factor = (each.to(dtype).repeat_interleave(group, 1) for each in self)
        return torch.addcmul(shift, x, factor, out=out)


def _gain(q: Tensor, k_size: Tensor) -> Tensor:
    """A power of two for each channel, such that `q * gain` and `k / gain` have like sizes.

    Then no channel takes all of INT8's steps. A size is a channel's RMS: its maximum would let one
    token coarsen the steps of all others.
    """
    norm = torch.linalg.vector_norm(q, dim=2, keepdim=True, dtype=torch.float32)
    q_size = norm.unflatten(1, (k_size.shape[1], -1)).amax(2) * q.shape[2] ** -0.5
    q_size = q_size.nan_to_num(1.0, 1.0)
    k_size = k_size.clamp_min(_TINY)
    ideal = (
        k_size.sqrt() * trusted_sizes(q_size, k_size, usual_size(k_size)).clamp_min(_TINY).rsqrt()
    )
    # Rounded relative to the median, channels that are alike get one gain rather than two.
    median = ideal.sort(3).values[..., ideal.shape[3] // 2, None]
    return _power_of_two_below(median) * _power_of_two_below(ideal / median * 2**0.5)


def _value_maps(v: Tensor, options: Options) -> tuple[_Affine, _Affine, Tensor]:
    """The map that centres each channel of V and brings it into a safe range, and the map back.

    The packages round small softmax weights to zero in the sum of values, but not in the
    denominator. With V centred, that lost weight goes to the centre rather than to zero. Also
    returns whether every row of a head fits.
    """
    low, high = (x.float() for x in v.aminmax(dim=2, keepdim=True))
    # Outliers must not drag the mean beyond the quartiles of tokens that most queries see.
    sample = v[:, :, :: options.sample_step(v.shape[2])][:, :, :SAMPLED_VALUES].sort(2).values
    quarter = sample.shape[2] // 4
    centre = v.mean(2, keepdim=True)
    centre = centre.clamp(sample[:, :, quarter, None], sample[:, :, -1 - quarter, None]).float()
    # A centre finer than V's own steps would be rounded the same way for every token: a bias.
    grid = _power_of_two_below(torch.maximum(high - low, centre.abs() / 1024).clamp_min(_TINY)) / 64
    centre = (centre / grid).round() * grid
    reach = torch.maximum(high - centre, centre - low)
    fits = (values_fit(v, centre, reach * (V_FLOOR_8BIT / 2)) & ~has_dominant_channel(reach)).all(2)
    size = _power_of_two_below(reach)
    size = size.masked_fill((size >= LEAST_PLAIN_SIZE) & (size <= GREATEST_PLAIN_SIZE), 1)
    # A channel of zeros makes the packages divide by zero, so a constant one is sent as ones.
    constant = size < _TINY
    inverse = size.reciprocal().masked_fill(constant, 0)
    return _Affine(constant.float() - centre * inverse, inverse), _Affine(centre, size), fits


def _promotion_flags(q: Tensor, k: Tensor, values_fit: Tensor, options: Options) -> Tensor:
    """Flag the queries to promote, given the copies. A package may share a scale in a tile."""
    noises = tile_noises(k.float())
    noises[..., 0] *= SINK_FACTOR if options.is_causal else 1
    noisiest = noises.amax(2, keepdim=True).where(values_fit, torch.nan)
    errors = query_noises(q.float(), by_tile=True) * noisiest.repeat_interleave(
        q.shape[1] // k.shape[1], 1
    )
    promoted = ~(errors <= options.promote_above)
    return promoted.repeat_interleave(64, 2)[:, :, : q.shape[2]].int() * ALL_TILES


def condition(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Conditioned:
    """Make a package's inputs from q, k and v, which are [B, H, T, D]."""

    def mapped(x: Tensor, affine: _Affine, rotates: bool = False, keys: bool = False) -> Tensor:
        copy = x.new_empty_strided(x.shape, options.copy_strides(x))
        if not rotates:
            return affine.apply(x, copy)
        return copy.copy_(
            rotate(affine.apply(x.float(), torch.empty_like(x, dtype=torch.float32)), keys)
        )

    deviation, mean = (x.float() for x in torch.std_mean(k, 2, correction=0, keepdim=True))
    zero = torch.zeros_like(mean)
    centre, k_size = (mean, deviation) if options.smooth_k else (zero, deviation.hypot(mean))
    gain = _gain(q, k_size)
    into, back, fits = _value_maps(v, options)
    # Rounding to INT8 turns a NaN into a number, so a non-finite key must make the output NaN here.
    nan_if_bad = (k_size * 0).sum(3, keepdim=True)
    logit_shift = None
    if options.with_lse:
        logit_shift = (
            q * (centre + nan_if_bad).repeat_interleave(q.shape[1] // k.shape[1], 1)
        ).sum(3)
    rotates = options.rotates(q.shape[3])
    q = mapped(q, _Affine(zero, gain), rotates)
    k = mapped(k, _Affine(-centre / gain, gain.reciprocal()), rotates, keys=True)
    return Conditioned(
        q=q,
        k=k,
        v=mapped(v, into),
        maps=torch.cat([back.shift + nan_if_bad, back.factor], 2),
        logit_shift=logit_shift,
        flags=_promotion_flags(q, k, fits, options),
    )


def restore(values: Tensor, maps: Tensor, out: Tensor) -> None:
    """Map a package's output back into `out`, which may be `values`. Both are [B, H, T, D]."""
    _Affine(*maps[:, :, :2, : values.shape[3]].split(1, 2)).apply(values, out)


def attend_promoted(call: SageCall | SolCall, flags: Tensor, result: Result) -> None:
    """Recompute the flagged rows at "full". It waits for the device to see if there are any."""
    if not is_capturing(call.device) and not flags.any():
        return
    full = dataclasses.replace(call, precision="full").run_in_torch(target_of(call.device))
    if isinstance(result, tuple):
        result[1].copy_(torch.where(flags != 0, full[1], result[1]))
        result, full = result[0], full[0]
    assert isinstance(full, Tensor)
    out = call.heads_first(result)
    out.copy_(torch.where(flags[..., None] != 0, call.heads_first(full), out))
