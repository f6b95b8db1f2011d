"""Kernels that measure Q, K and V: the scales for quantisation, and Sol's block means.

docs/numerics.md gives the reason for each step. The order of every sum is fixed by the
sequence alone, so a result has the same bits in any batch or pack.
"""

import triton
import triton.language as tl

from .softmax import NEG_INF, TINY
from .tiles import SIZES, extents, head_start, live_rows, load_rows, locate

CHUNK = tl.constexpr(256)  # tokens that one program measures
SLICE = tl.constexpr(8)  # channels that one program finishes
_Q_SAMPLE = tl.constexpr(32)  # rows of Q that are looked at for each chunk

# The rows of a chunk's partial results, and of a sequence's scales.
PARTIAL_ROWS = tl.constexpr(8)
_K_SUM, _K_LOW, _K_HIGH, _K_WEIGHT, _V_SUM, _V_LOW, _V_HIGH, _Q_SIZE = map(tl.constexpr, range(8))
SCALE_ROWS = tl.constexpr(4)
K_CENTRE, GAIN, V_CENTRE, V_STEP = map(tl.constexpr, range(4))


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < -NEG_INF, x, 0.0)


@triton.jit
def _scan(
    ptr: tl.tensor,
    strides: tl.tuple,
    start: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    live_ptr: tl.tensor,
    means_ptr: tl.tensor,
    dim: tl.constexpr,
    pad: tl.constexpr,
    weighted: tl.constexpr,
) -> tl.tuple:
    """Each channel's weighted sum, low and high over a chunk, and the sum of the weights."""
    # Rows that different threads hold stay apart until the end, so the loop exchanges nothing.
    kept: tl.constexpr = max(8, 1024 // pad)
    total = tl.zeros([kept, pad], tl.float32)
    low, high = total - NEG_INF, total + NEG_INF
    weights = tl.zeros([64], tl.float32)
    for block in range(first, end, 64):
        rows = block + tl.arange(0, 64)
        wanted = live_rows(rows, end, live_ptr)
        # Repeating the last row spares the low and the high a mask.
        rows = start + tl.minimum(rows, end - 1)
        x = load_rows(ptr, strides, rows, None, tl.arange(0, pad), dim).to(tl.float32)
        weight, lows, highs = wanted.to(tl.float32), x, x
        if weighted:
            x = _finite(x)
            size = tl.max(tl.abs(x), 1)
            weight = tl.where(size > 0, weight, 0.0)  # or a key of zeros would outweigh them all
            size = tl.minimum(tl.maximum(size, 1e-12), 1e12)
            weight, lows, highs = weight / (size * size), x, x
        if live_ptr is not None:
            lows, highs = (
                tl.where(wanted[:, None], x, -NEG_INF),
                tl.where(wanted[:, None], x, NEG_INF),
            )
            x = tl.where(wanted[:, None], x, 0.0)
        block_sum = tl.sum((x * weight[:, None]).reshape(64 // kept, kept, pad), 0)
        total += block_sum
        weights += weight
        low = tl.minimum(low, tl.min(lows.reshape(64 // kept, kept, pad), 0))
        high = tl.maximum(high, tl.max(highs.reshape(64 // kept, kept, pad), 0))
        if means_ptr is not None:
            mean = tl.sum(block_sum, 0) / tl.minimum(end - block, 64)
            tl.store(means_ptr + block // 64 * pad + tl.arange(0, pad), mean)
    return tl.sum(total, 0), tl.min(low, 0), tl.max(high, 0), tl.sum(weights, 0)


@triton.jit
def _query_sizes(
    q_ptr: tl.tensor,
    strides: tl.tuple,
    heads: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    chunk: tl.tensor,
    chunks: tl.tensor,
    F: tl.constexpr,
) -> tl.tensor:
    """Each channel's mean size within its row, in a sample of the rows of `heads` heads."""
    sample = chunk * _Q_SAMPLE + tl.arange(0, _Q_SAMPLE)
    rows = start + (sample.to(tl.float32) / (chunks * _Q_SAMPLE) * (length - 1)).to(tl.int32)
    q_ptr += (sample % heads).to(tl.int64)[:, None] * strides[1]
    q = load_rows(q_ptr, strides, rows, rows < start + length, tl.arange(0, F.pad), F.dim)
    q = tl.abs(_finite(q.to(tl.float32)))
    size = tl.sum(q * (1 / (tl.max(q, 1) + TINY))[:, None], 0) / _Q_SAMPLE
    return tl.maximum(size, tl.sum(size, 0) / (64 * F.dim))  # a sample can miss a rare channel


@triton.jit
def _store_partials(
    ptr: tl.tensor, first_row: tl.constexpr, rows: tl.tuple, F: tl.constexpr
) -> None:
    if ptr is not None:
        for row in tl.static_range(len(rows)):
            tl.store(ptr + (first_row + row) * F.width + tl.arange(0, rows[0].shape[0]), rows[row])


@triton.jit(do_not_specialize=SIZES)
def measure_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    live_ptr: tl.tensor,
    cu_q_ptr: tl.tensor,
    cu_k_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    means_ptr: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    chunks: tl.tensor,
    F: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    """Three programs for each chunk of each KV head: one each for Q, K and V."""
    program, role = tl.program_id(0) // 3, tl.program_id(0) % 3
    local_head = program // chunks
    head = first_head + local_head
    sequence, first = locate(cu_k_ptr, program % chunks, sequences, keys, CHUNK)
    q_start, q_length, start, length = extents(cu_q_ptr, cu_k_ptr, sequence, queries, keys, CAUSAL)
    if first >= length:
        return
    end, blocks = tl.minimum(first + CHUNK, length), tl.cdiv(keys, 64).to(tl.int64)
    q_ptr = head_start(q_ptr, q_strides, head * group, kv_heads * group)
    k_ptr = head_start(k_ptr, k_strides, head, kv_heads)
    v_ptr = head_start(v_ptr, v_strides, head, kv_heads)
    if live_ptr is not None:
        live_ptr += head.to(tl.int64) * keys
    if means_ptr is not None:  # those of all the heads of Q, then of K, then of V
        heads = tl.num_programs(0) // 3 // chunks
        k_means_at = (heads * group + local_head) * blocks * F.pad
        v_means_at = (heads * (group + 1) * blocks) * F.pad + local_head * blocks * F.pad_v
    if partials_ptr is not None:
        partials_ptr += program.to(tl.int64) * (PARTIAL_ROWS * F.width)

    if role == 0:
        if means_ptr is not None:
            for member in range(group):
                q_means = means_ptr + (local_head * group + member) * blocks * F.pad
                q_head = q_ptr + tl.cast(member, tl.int64) * q_strides[1]
                _scan(q_head, q_strides, start, first, end, None, q_means, F.dim, F.pad, False)
        if partials_ptr is not None:
            chunk, count = first // CHUNK, tl.cdiv(length, CHUNK)
            q_size = _query_sizes(q_ptr, q_strides, group, q_start, q_length, chunk, count, F)
            _store_partials(partials_ptr, _Q_SIZE, (q_size,), F)
    elif role == 1:
        partly: tl.constexpr = CAUSAL or live_ptr is not None
        of_k = _scan(
            k_ptr, k_strides, start, first, end, live_ptr,
            None if means_ptr is None else means_ptr + k_means_at, F.dim, F.pad, partly,
        )  # fmt: skip
        _store_partials(partials_ptr, _K_SUM, of_k, F)
    else:
        of_v = _scan(
            v_ptr, v_strides, start, first, end, live_ptr,
            None if means_ptr is None else means_ptr + v_means_at, F.dim_v, F.pad_v, False,
        )  # fmt: skip
        _store_partials(partials_ptr, _V_SUM, (of_v[0], of_v[1], of_v[2]), F)


@triton.jit(do_not_specialize=SIZES)
def scales_kernel(
    partials_ptr: tl.tensor,
    cu_q_ptr: tl.tensor,
    cu_k_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    chunks: tl.tensor,
    smooth_k: tl.tensor,
    F: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    """One program for each slice of the channels of each sequence of each KV head."""
    problem = (tl.program_id(0) // (F.width // SLICE)).to(tl.int64)
    channels = tl.program_id(0) % (F.width // SLICE) * SLICE + tl.arange(0, SLICE)
    sequence = problem % sequences
    _, _, start, length = extents(cu_q_ptr, cu_k_ptr, sequence, queries, keys, CAUSAL)
    slot = problem // sequences * chunks + start // CHUNK + sequence
    partials_ptr += slot * (PARTIAL_ROWS * F.width)

    zeros = tl.zeros([64, SLICE], tl.float32)
    k_sum, k_weight, v_sum, q_size = zeros, zeros, zeros, zeros
    k_low, v_low = zeros - NEG_INF, zeros - NEG_INF
    k_high, v_high = zeros + NEG_INF, zeros + NEG_INF
    for first in range(0, tl.cdiv(length, CHUNK), 64):
        rows = first + tl.arange(0, 64)[:, None]
        at = partials_ptr + rows * (PARTIAL_ROWS * F.width) + channels[None, :]
        in_k = (rows * CHUNK < length) & (channels < F.pad)[None, :]
        in_v = (rows * CHUNK < length) & (channels < F.pad_v)[None, :]
        k_sum += tl.load(at + _K_SUM * F.width, in_k, 0.0)
        k_weight += tl.load(at + _K_WEIGHT * F.width, in_k, 0.0)
        k_low = tl.minimum(k_low, tl.load(at + _K_LOW * F.width, in_k, -NEG_INF))
        k_high = tl.maximum(k_high, tl.load(at + _K_HIGH * F.width, in_k, NEG_INF))
        q_size = tl.maximum(q_size, tl.load(at + _Q_SIZE * F.width, in_k, 0.0))
        v_sum += tl.load(at + _V_SUM * F.width, in_v, 0.0)
        v_low = tl.minimum(v_low, tl.load(at + _V_LOW * F.width, in_v, -NEG_INF))
        v_high = tl.maximum(v_high, tl.load(at + _V_HIGH * F.width, in_v, NEG_INF))

    centre = tl.where(smooth_k != 0, tl.sum(k_sum, 0) / (tl.sum(k_weight, 0) + TINY), 0.0)
    k_range = tl.maximum(tl.max(k_high, 0) - centre, centre - tl.min(k_low, 0))
    # Both ranges leave room for Sol's block means, which rounding can take past a constant.
    k_range += tl.abs(centre) * 2.0**-20
    gain = tl.sqrt(tl.maximum(k_range, TINY)) / tl.sqrt(tl.max(q_size, 0) + 1e-6)

    low, high = tl.min(v_low, 0), tl.max(v_high, 0)
    low, high = tl.where(low > high, 0.0, low), tl.where(low > high, 0.0, high)
    # The middle of V's range, as far as moving there makes no value larger.
    v_centre = tl.maximum(0.5 * low + 0.5 * high, 2 * tl.minimum(high, 0.0))
    v_centre = tl.minimum(v_centre, 2 * tl.maximum(low, 0.0))
    v_range = tl.maximum(high - v_centre, v_centre - low) + tl.abs(v_centre) * 2.0**-18
    v_step = (v_range + TINY) / F.v_max
    poison = tl.sum(v_sum, 0)  # minimum and maximum skip a NaN; the sum does not

    at = scales_ptr + problem * (SCALE_ROWS * F.width) + channels
    tl.store(at + K_CENTRE * F.width, centre)
    tl.store(at + GAIN * F.width, gain)
    tl.store(at + V_CENTRE * F.width, v_centre)
    tl.store(at + V_STEP * F.width, tl.where(poison != poison, poison, v_step))
