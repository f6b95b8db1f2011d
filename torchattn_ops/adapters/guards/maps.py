"""The guards' kernel that turns a head's partial statistics into an affine map for each channel.

torch.py, beside this file, is the same computation and gives the reason for each step.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.adapters.guards import GREATEST_PLAIN_SIZE, LEAST_PLAIN_SIZE, SAMPLED_VALUES
from torchattn_ops.adapters.guards.measure import (
    K_MEAN,
    K_SQUARES,
    PARTIAL_ROWS,
    Q_SQUARES,
    V_HIGH,
    V_LOW,
    V_SHARE,
)
from torchattn_ops.common.device.numbers import NEG_INF, TINY, finite_or_zero, round_to
from torchattn_ops.common.device.rows import Strides, head_matrix, load_rows
from torchattn_ops.common.formats import V_FLOOR_8BIT
from torchattn_ops.common.quantise.calibration import has_dominant_channel, trusted_size, usual_size
from torchattn_ops.core.launch import kernel

MOST_CHUNKS = tl.constexpr(64)  # the most chunks that one head is measured in
_SAMPLED = tl.constexpr(SAMPLED_VALUES)
_LEAST_PLAIN, _GREATEST_PLAIN = tl.constexpr(LEAST_PLAIN_SIZE), tl.constexpr(GREATEST_PLAIN_SIZE)

# The rows of a KV head's maps. Each shift has its factor in the next row.
MAP_ROWS = tl.constexpr(11)
OUT_MAP, Q_MAP, K_MAP, V_MAP, K_CENTRE = map(tl.constexpr, range(0, 9, 2))
V_LEAST = tl.constexpr(9)  # as in quantise/calibration.py
K_NOISE = tl.constexpr(10)  # its first entry: the noisiest tile's, or infinity if one does not fit
_V_FLOOR = tl.constexpr(V_FLOOR_8BIT / 2)


class Chunks(NamedTuple):
    """The partial statistics of one head of Q, K or V."""

    at: tl.tensor  # [MOST_CHUNKS, block_d] pointers to each chunk's first row
    tokens: tl.tensor  # [MOST_CHUNKS, 1] tokens in each chunk; zero past the last


@triton.jit
def _chunks(
    ptr: tl.tensor,
    first: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    chunk: tl.tensor,
    DIMS: tl.constexpr,
) -> Chunks:
    """Locate a head's chunks, given the program `first` that measured its first one.

    Entries past the last chunk repeat it.
    """
    index = tl.arange(0, MOST_CHUNKS)[:, None]
    programs = first + tl.minimum(index, (length - 1) // chunk) * heads
    at = (
        ptr
        + programs.to(tl.int64) * (PARTIAL_ROWS * DIMS.block_d)
        + tl.arange(0, DIMS.block_d)[None, :]
    )
    return Chunks(at=at, tokens=tl.minimum(tl.maximum(length - index * chunk, 0), chunk))


@triton.jit
def _total(chunks: Chunks, row: tl.constexpr, DIMS: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.load(chunks.at + row * DIMS.block_d, chunks.tokens > 0, 0.0), 0)


@triton.jit
def _power_of_two_below(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _rounded_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return round_to(x, dtype).to(tl.float32)


@triton.jit
def _key_moments(chunks: Chunks, keys: tl.tensor, DIMS: tl.constexpr) -> tuple:
    """Return each channel's mean and standard deviation over all the keys."""
    means, shares = tl.load(chunks.at + K_MEAN * DIMS.block_d), chunks.tokens / keys
    pivot = tl.max(means, 0)  # so that a constant channel's mean is exact
    mean = pivot + tl.sum((means - pivot[None, :]) * shares, 0)
    apart = means - mean[None, :]
    variance = _total(chunks, K_SQUARES, DIMS) / keys + tl.sum(apart * shares * apart, 0)
    return mean, tl.sqrt(variance)


@triton.jit
def _gain(q_size: tl.tensor, k_size: tl.tensor, DIMS: tl.constexpr) -> tl.tensor:
    """Return each channel's power of two that multiplies Q and divides K to balance them."""
    real = tl.arange(0, DIMS.block_d) < DIMS.dim
    k_size = tl.maximum(k_size, TINY)
    q_size = trusted_size(
        q_size, tl.sum(q_size, 0) / DIMS.dim, usual_size(k_size, DIMS.dim) / k_size
    )
    ideal = tl.sqrt(k_size) / tl.sqrt(tl.maximum(q_size, TINY))
    ranked = tl.where(real, ideal, -NEG_INF)
    at_or_below = tl.sum((ranked[None, :] <= ranked[:, None]).to(tl.int32), 1)
    median = tl.min(tl.where(at_or_below > DIMS.dim // 2, ranked, -NEG_INF), 0)
    return _power_of_two_below(median) * _power_of_two_below(ideal / median * 2**0.5)


@triton.jit
def _at_most_upper_quartile(
    centre: tl.tensor, sample: tl.tensor, real: tl.tensor, quarter: tl.tensor
) -> tl.tensor:
    """Lower `centre` from value to value, until over a quarter of the sample is at or above it.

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
def _value_map(chunks: Chunks, sample: tl.tensor, real: tl.tensor, DIMS: tl.constexpr) -> tuple:
    """Return each channel's centre, size and reach in V. A value that is not finite gives NaN."""
    mean = _total(chunks, V_SHARE, DIMS)
    low = tl.min(tl.load(chunks.at + V_LOW * DIMS.block_d), 0)
    high = tl.max(tl.load(chunks.at + V_HIGH * DIMS.block_d), 0)
    centre, sample = (
        finite_or_zero(_rounded_to(mean, sample.dtype)),
        finite_or_zero(sample.to(tl.float32)),
    )
    quarter = tl.sum(real.to(tl.int32), 0) // 4
    centre = _at_most_upper_quartile(centre, sample, real, quarter)
    centre = -_at_most_upper_quartile(-centre, -sample, real, quarter)
    grid = _power_of_two_below(tl.maximum(tl.maximum(high - low, tl.abs(centre) / 1024), TINY)) / 64
    centre = (centre / grid + 12582912.0 - 12582912.0) * grid  # 1.5 * 2^23 rounds to an integer
    reach = tl.maximum(high - centre, centre - low)
    size = _power_of_two_below(reach)
    size = tl.where((size >= _LEAST_PLAIN) & (size <= _GREATEST_PLAIN), 1.0, size)
    return centre + mean * 0.0, size, reach  # minimum and maximum skip a NaN; the sum does not


@triton.jit
def _store_map(
    at: tl.tensor, row: tl.constexpr, shift: tl.tensor, factor: tl.tensor, DIMS: tl.constexpr
) -> None:
    """Store a shift and its factor. Channels of padding get the identity."""
    real = tl.arange(0, DIMS.block_d) < DIMS.dim
    tl.store(at + row * DIMS.block_d, tl.where(real, shift, 0.0))
    tl.store(at + (row + 1) * DIMS.block_d, tl.where(real, factor, 1.0))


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
    DIMS: tl.constexpr,
) -> None:
    """Reduce the partial statistics to the maps of each KV head.

    Grid: one program for each KV head. It reads partials, as `guard_measure_kernel` wrote them, and
    a sample of v [B, kv_heads, T, D]. It writes maps, fp32 [B, kv_heads, MAP_ROWS, block_d]:

    - Q' = Q * gain
    - K' = (K - k_centre) / gain
    - V' = (V - v_centre) / v_size
    - out = out' * v_size + v_centre
    """
    head, heads, channels = tl.program_id(0), tl.num_programs(0), tl.arange(0, DIMS.block_d)
    q_programs = heads * group * tl.cdiv(queries, q_chunk)
    k_programs = heads * tl.cdiv(keys, k_chunk)

    q_size = tl.zeros(channels.shape, tl.float32)
    for member in range(group):
        chunks = _chunks(partials_ptr, head * group + member, heads * group, queries, q_chunk, DIMS)
        size = tl.sqrt(_total(chunks, Q_SQUARES, DIMS) / queries)
        q_size = tl.maximum(q_size, tl.where(size == size, size, -NEG_INF))
    q_size = tl.where(q_size < -NEG_INF, q_size, 1.0)

    k_chunks = _chunks(partials_ptr, q_programs + head, heads, keys, k_chunk, DIMS)
    mean, deviation = _key_moments(k_chunks, keys, DIMS)
    dtype: tl.constexpr = v_ptr.dtype.element_ty
    mean, deviation = _rounded_to(mean, dtype), _rounded_to(deviation, dtype)
    k_centre = tl.where(smooth_k != 0, mean, 0.0)
    k_size = tl.where(smooth_k != 0, deviation, tl.sqrt(deviation * deviation + mean * mean))
    gain, flag = _gain(q_size, k_size, DIMS), tl.sum(k_size * 0.0, 0)

    rows = tl.arange(0, _SAMPLED) * sample_step
    v = head_matrix(v_ptr, v_strides, head, kv_heads)
    v_centre, v_size, v_reach = _value_map(
        _chunks(partials_ptr, q_programs + k_programs + head, heads, keys, k_chunk, DIMS),
        load_rows(v, rows, rows < keys, channels, DIMS.dim),
        rows < keys,
        DIMS,
    )
    constant = v_size < TINY
    inverse = tl.where(constant, 0.0, 1.0 / v_size)

    at = maps_ptr + head.to(tl.int64) * (MAP_ROWS * DIMS.block_d) + channels
    _store_map(at, OUT_MAP, v_centre + flag, v_size, DIMS)
    _store_map(at, Q_MAP, 0.0, gain, DIMS)
    _store_map(at, K_MAP, -k_centre / gain, 1.0 / gain, DIMS)
    _store_map(at, V_MAP, constant.to(tl.float32) - v_centre * inverse, inverse, DIMS)
    tl.store(at + K_CENTRE * DIMS.block_d, k_centre + flag)
    tl.store(at + V_LEAST * DIMS.block_d, v_reach * _V_FLOOR)
    tl.store(at + K_NOISE * DIMS.block_d, tl.where(has_dominant_channel(v_reach), -NEG_INF, 0.0))
