"""Between the passes: turn a head's partial statistics into the maps of its channels.

`backends/torch/guards.py` gives the reason for each step.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.adapters.guards import GREATEST_PLAIN_SIZE, LEAST_PLAIN_SIZE, SAMPLED_VALUES
from torchattn_ops.adapters.guards.measure import (
    K_HIGH,
    K_LOW,
    K_MEAN,
    K_SQUARES,
    PARTIAL_ROWS,
    Q_SQUARES,
    V_HIGH,
    V_LOW,
    V_SHARE,
)
from torchattn_ops.common.device.numbers import NEG_INF, TINY, finite, narrowed
from torchattn_ops.common.device.rows import Strides, head_rows, load_rows
from torchattn_ops.common.quantise.calibration import trusted_size, usual_size
from torchattn_ops.core.launch import kernel

MOST_CHUNKS = tl.constexpr(64)  # of one head
_SAMPLED = tl.constexpr(SAMPLED_VALUES)
_LEAST_PLAIN, _GREATEST_PLAIN = tl.constexpr(LEAST_PLAIN_SIZE), tl.constexpr(GREATEST_PLAIN_SIZE)

# The rows of a KV head's maps. Each shift has its factor in the next row.
MAP_ROWS = tl.constexpr(10)
OUT_MAP, Q_MAP, K_MAP, V_MAP, K_CENTRE = map(tl.constexpr, range(0, 9, 2))
K_STEP = tl.constexpr(9)  # the typical INT8 scale of K's copy, in every channel


class Chunks(NamedTuple):
    """The partial results of one head of one tensor."""

    at: tl.tensor  # [MOST_CHUNKS, pad] pointers to their first rows
    tokens: tl.tensor  # [MOST_CHUNKS, 1]; zero past the last chunk


@triton.jit
def _chunks(
    ptr: tl.tensor,
    first: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    chunk: tl.tensor,
    FORM: tl.constexpr,
) -> Chunks:
    """`first` is the program that measured the head's first chunk. The last chunk repeats."""
    index = tl.arange(0, MOST_CHUNKS)[:, None]
    programs = first + tl.minimum(index, (length - 1) // chunk) * heads
    at = ptr + programs.to(tl.int64) * (PARTIAL_ROWS * FORM.pad) + tl.arange(0, FORM.pad)[None, :]
    return Chunks(at=at, tokens=tl.minimum(tl.maximum(length - index * chunk, 0), chunk))


@triton.jit
def _total(chunks: Chunks, row: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.load(chunks.at + row * FORM.pad, chunks.tokens > 0, 0.0), 0)


@triton.jit
def _power_of_two_below(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _rounded_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return narrowed(x, dtype).to(tl.float32)


@triton.jit
def _key_moments(chunks: Chunks, keys: tl.tensor, FORM: tl.constexpr) -> tuple:
    """Each channel's mean and deviation."""
    means, shares = tl.load(chunks.at + K_MEAN * FORM.pad), chunks.tokens / keys
    pivot = tl.max(means, 0)  # so that a constant channel's mean is exact
    mean = pivot + tl.sum((means - pivot[None, :]) * shares, 0)
    apart = means - mean[None, :]
    variance = _total(chunks, K_SQUARES, FORM) / keys + tl.sum(apart * shares * apart, 0)
    return mean, tl.sqrt(variance)


@triton.jit
def _gain(q_size: tl.tensor, k_size: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    real = tl.arange(0, FORM.pad) < FORM.dim
    k_size = tl.maximum(k_size, TINY)
    q_size = trusted_size(
        q_size, tl.sum(q_size, 0) / FORM.dim, usual_size(k_size, FORM.dim) / k_size
    )
    ideal = tl.sqrt(k_size) / tl.sqrt(tl.maximum(q_size, TINY))
    ranked = tl.where(real, ideal, -NEG_INF)
    at_or_below = tl.sum((ranked[None, :] <= ranked[:, None]).to(tl.int32), 1)
    median = tl.min(tl.where(at_or_below > FORM.dim // 2, ranked, -NEG_INF), 0)
    return _power_of_two_below(median) * _power_of_two_below(ideal / median * 2**0.5)


@triton.jit
def _key_step(chunks: Chunks, centre: tl.tensor, gain: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """A mean over the chunks, weighted as in `logit_errors`."""
    above = tl.load(chunks.at + K_HIGH * FORM.pad) - centre[None, :]
    below = centre[None, :] - tl.load(chunks.at + K_LOW * FORM.pad)
    real = (chunks.tokens > 0) & (tl.arange(0, FORM.pad) < FORM.dim)[None, :]
    steps = tl.max(tl.where(real, tl.maximum(above, below) / gain[None, :], 0.0), 1) / 127
    shares = steps / (tl.max(steps, 0) + TINY)
    return tl.sum(steps * shares * shares, 0) / (tl.sum(shares * shares, 0) + TINY)


@triton.jit
def _at_most_upper_quartile(
    centre: tl.tensor, sample: tl.tensor, real: tl.tensor, quarter: tl.tensor
) -> tl.tensor:
    """Step down from value to value until over a quarter of them lie at or above the centre.

    A mean is seldom outside the quartiles, so this is far less work than a sort.
    """
    sample = tl.where(real[:, None], sample, NEG_INF)
    too_high = tl.sum((sample >= centre[None, :]).to(tl.int32), 0) <= quarter
    steps = 0
    while (tl.max(too_high.to(tl.int32), 0) > 0) & (steps <= quarter):
        below = tl.max(tl.where(sample < centre[None, :], sample, NEG_INF), 0)
        centre = tl.where(too_high, below, centre)
        too_high = tl.sum((sample >= centre[None, :]).to(tl.int32), 0) <= quarter
        steps += 1
    return centre


@triton.jit
def _value_map(chunks: Chunks, sample: tl.tensor, real: tl.tensor, FORM: tl.constexpr) -> tuple:
    """Each channel's centre and size. The centre is NaN if any value is not finite."""
    mean = _total(chunks, V_SHARE, FORM)
    low = tl.min(tl.load(chunks.at + V_LOW * FORM.pad), 0)
    high = tl.max(tl.load(chunks.at + V_HIGH * FORM.pad), 0)
    centre, sample = finite(_rounded_to(mean, sample.dtype)), finite(sample.to(tl.float32))
    quarter = tl.sum(real.to(tl.int32), 0) // 4
    centre = _at_most_upper_quartile(centre, sample, real, quarter)
    centre = -_at_most_upper_quartile(-centre, -sample, real, quarter)
    grid = _power_of_two_below(tl.maximum(tl.maximum(high - low, tl.abs(centre) / 1024), TINY)) / 64
    centre = (centre / grid + 12582912.0 - 12582912.0) * grid  # 1.5 * 2^23 rounds to an integer
    size = _power_of_two_below(tl.maximum(high - centre, centre - low))
    size = tl.where((size >= _LEAST_PLAIN) & (size <= _GREATEST_PLAIN), 1.0, size)
    return centre + mean * 0.0, size  # minimum and maximum skip a NaN; the sum does not


@triton.jit
def _store_map(
    at: tl.tensor, row: tl.constexpr, shift: tl.tensor, factor: tl.tensor, FORM: tl.constexpr
) -> None:
    """Channels of padding get the map that changes nothing."""
    real = tl.arange(0, FORM.pad) < FORM.dim
    tl.store(at + row * FORM.pad, tl.where(real, shift, 0.0))
    tl.store(at + (row + 1) * FORM.pad, tl.where(real, factor, 1.0))


@kernel(triton.jit)
def guard_maps_kernel(
    v_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    maps_ptr: tl.tensor,
    v_strides: Strides,
    kv_heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    q_chunk: tl.tensor,
    k_chunk: tl.tensor,
    sample_step: tl.tensor,
    smooth_k: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """One program for each KV head."""
    head, heads, channels = tl.program_id(0), tl.num_programs(0), tl.arange(0, FORM.pad)
    of_q, of_k = heads * group * tl.cdiv(queries, q_chunk), heads * tl.cdiv(keys, k_chunk)

    q_size = tl.zeros(channels.shape, tl.float32)
    for member in range(group):
        chunks = _chunks(partials_ptr, head * group + member, heads * group, queries, q_chunk, FORM)
        size = tl.sqrt(_total(chunks, Q_SQUARES, FORM) / queries)
        q_size = tl.maximum(q_size, tl.where(size == size, size, -NEG_INF))
    q_size = tl.where(q_size < -NEG_INF, q_size, 1.0)

    k_chunks = _chunks(partials_ptr, of_q + head, heads, keys, k_chunk, FORM)
    mean, deviation = _key_moments(k_chunks, keys, FORM)
    dtype: tl.constexpr = v_ptr.dtype.element_ty
    mean, deviation = _rounded_to(mean, dtype), _rounded_to(deviation, dtype)
    k_centre = tl.where(smooth_k != 0, mean, 0.0)
    k_size = tl.where(smooth_k != 0, deviation, tl.sqrt(deviation * deviation + mean * mean))
    gain, flag = _gain(q_size, k_size, FORM), tl.sum(k_size * 0.0, 0)
    k_step = _key_step(k_chunks, k_centre, gain, FORM)

    rows = tl.arange(0, _SAMPLED) * sample_step
    v = head_rows(v_ptr, v_strides, head, kv_heads)
    v_centre, v_size = _value_map(
        _chunks(partials_ptr, of_q + of_k + head, heads, keys, k_chunk, FORM),
        load_rows(v, rows, rows < keys, channels, FORM.dim), rows < keys, FORM,
    )  # fmt: skip
    constant = v_size < TINY
    inverse = tl.where(constant, 0.0, 1.0 / v_size)

    at = maps_ptr + head.to(tl.int64) * (MAP_ROWS * FORM.pad) + channels
    _store_map(at, OUT_MAP, v_centre + flag, v_size, FORM)
    _store_map(at, Q_MAP, 0.0, gain, FORM)
    _store_map(at, K_MAP, -k_centre / gain, 1.0 / gain, FORM)
    _store_map(at, V_MAP, constant.to(tl.float32) - v_centre * inverse, inverse, FORM)
    tl.store(at + K_CENTRE * FORM.pad, k_centre + flag)
    tl.store(at + K_STEP * FORM.pad, k_step)
