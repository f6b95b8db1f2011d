"""Kernels that measure Q, K and V: the scales for quantisation, and Sol's block means.

docs/numerics.md gives the reason for each step. The order of every sum is fixed by the
sequence alone, so a result has the same bits in any batch or pack.
"""

import triton
import triton.language as tl

from .softmax import NEG_INF, TINY
from .tiles import extents, head_start, load_rows, locate

CHUNK = tl.constexpr(256)  # tokens that one program measures
SLICE = tl.constexpr(16)  # channels that one program finishes
_Q_SAMPLE = tl.constexpr(32)  # rows of Q that are looked at for each chunk

# The rows of a chunk's partial results, and of a sequence's scales.
PARTIAL_ROWS = tl.constexpr(8)
_K_SUM, _K_WEIGHT, _K_LOW, _K_HIGH, _V_SUM, _V_LOW, _V_HIGH, _Q_RANGE = map(tl.constexpr, range(8))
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
    # Eight rows stay apart until the end, so that threads exchange nothing inside the loop.
    total = tl.zeros([8, pad], tl.float32)
    low = tl.full([8, pad], -NEG_INF, tl.float32)
    high = tl.full([8, pad], NEG_INF, tl.float32)
    weights = tl.zeros([64], tl.float32)
    for block in range(first, end, 64):
        rows = block + tl.arange(0, 64)
        wanted = rows < end
        if live_ptr is not None:
            wanted &= tl.load(live_ptr + rows, mask=wanted, other=0) != 0
        x = load_rows(ptr, strides, start + rows, wanted, tl.arange(0, pad), dim).to(tl.float32)
        weight = wanted.to(tl.float32)
        if weighted:
            x = _finite(x)
            size = tl.minimum(tl.maximum(tl.max(tl.abs(x), 1), 1e-12), 1e12)
            weight /= size * size
            block_sum = tl.sum((x * weight[:, None]).reshape(8, 8, pad), 0)
        else:
            block_sum = tl.sum(x.reshape(8, 8, pad), 0)
        total += block_sum
        weights += weight
        low = tl.minimum(low, tl.min(tl.where(wanted[:, None], x, -NEG_INF).reshape(8, 8, pad), 0))
        high = tl.maximum(high, tl.max(tl.where(wanted[:, None], x, NEG_INF).reshape(8, 8, pad), 0))
        if means_ptr is not None:
            mean = tl.sum(block_sum, 0) / tl.minimum(end - block, 64)
            tl.store(means_ptr + block // 64 * pad + tl.arange(0, pad), mean)
    return tl.sum(total, 0), tl.min(low, 0), tl.max(high, 0), tl.sum(weights, 0)


@triton.jit
def _query_range(
    q_ptr: tl.tensor,
    strides: tl.tuple,
    heads: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    chunk: tl.tensor,
    chunks: tl.tensor,
    F: tl.constexpr,
) -> tl.tensor:
    """Each channel's largest magnitude in a sample of the rows of `heads` query heads."""
    sample = chunk * _Q_SAMPLE + tl.arange(0, _Q_SAMPLE)
    rows = start + (sample.to(tl.float32) / (chunks * _Q_SAMPLE) * (length - 1)).to(tl.int32)
    q_ptr += (sample % heads).to(tl.int64)[:, None] * strides[1]
    q = load_rows(q_ptr, strides, rows, rows < start + length, tl.arange(0, F.pad), F.dim)
    size = tl.max(tl.abs(_finite(q.to(tl.float32))), 0)
    return tl.maximum(size, tl.sum(size, 0) / (64 * F.dim))  # a sample can miss a rare channel


@triton.jit(do_not_specialize=["first_head", "kv_heads", "group", "sequences", "queries", "keys", "chunks"])  # fmt: skip
def measure_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    live_ptr: tl.tensor,
    cu_q_ptr: tl.tensor,
    cu_k_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    q_means_ptr: tl.tensor,
    k_means_ptr: tl.tensor,
    v_means_ptr: tl.tensor,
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
    """One program for each chunk of each KV head."""
    local_head = tl.program_id(0) // chunks
    head = first_head + local_head
    sequence, first = locate(cu_k_ptr, tl.program_id(0) % chunks, sequences, keys, CHUNK)
    q_start, q_length, start, length = extents(cu_q_ptr, cu_k_ptr, sequence, queries, keys, CAUSAL)
    if first >= length:
        return
    end = tl.minimum(first + CHUNK, length)
    q_ptr = head_start(q_ptr, q_strides, head * group, kv_heads * group)
    if live_ptr is not None:
        live_ptr += head.to(tl.int64) * keys
    if q_means_ptr is not None:
        blocks = tl.cdiv(keys, 64).to(tl.int64)
        k_means_ptr += local_head * blocks * F.pad
        v_means_ptr += local_head * blocks * F.pad_v
        for member in range(group):
            q_means = q_means_ptr + (local_head * group + member) * blocks * F.pad
            q_head = q_ptr + tl.cast(member, tl.int64) * q_strides[1]
            _scan(q_head, q_strides, start, first, end, None, q_means, F.dim, F.pad, False)

    k_ptr = head_start(k_ptr, k_strides, head, kv_heads)
    k_sum, k_low, k_high, k_weight = _scan(
        k_ptr, k_strides, start, first, end, live_ptr, k_means_ptr, F.dim, F.pad, F.key_steps
    )
    v_ptr = head_start(v_ptr, v_strides, head, kv_heads)
    v_sum, v_low, v_high, _ = _scan(
        v_ptr, v_strides, start, first, end, live_ptr, v_means_ptr, F.dim_v, F.pad_v, False
    )
    if F.quantised:
        q_range = _query_range(
            q_ptr, q_strides, group, q_start, q_length, first // CHUNK, tl.cdiv(length, CHUNK), F
        )
        partials_ptr += tl.program_id(0).to(tl.int64) * (PARTIAL_ROWS * F.width)
        at = partials_ptr + tl.arange(0, F.pad)
        tl.store(at + _K_SUM * F.width, k_sum)
        tl.store(at + _K_WEIGHT * F.width, k_weight)
        tl.store(at + _K_LOW * F.width, k_low)
        tl.store(at + _K_HIGH * F.width, k_high)
        tl.store(at + _Q_RANGE * F.width, q_range)
        at_v = partials_ptr + tl.arange(0, F.pad_v)
        tl.store(at_v + _V_SUM * F.width, v_sum)
        tl.store(at_v + _V_LOW * F.width, v_low)
        tl.store(at_v + _V_HIGH * F.width, v_high)


@triton.jit(do_not_specialize=["sequences", "queries", "keys", "chunks", "smooth_k"])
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

    zeros = tl.zeros([32, SLICE], tl.float32)
    k_sum, k_weight, v_sum, q_range = zeros, zeros, zeros, zeros
    k_low, v_low = zeros - NEG_INF, zeros - NEG_INF
    k_high, v_high = zeros + NEG_INF, zeros + NEG_INF
    for first in range(0, tl.cdiv(length, CHUNK), 32):
        rows = first + tl.arange(0, 32)[:, None]
        at = partials_ptr + rows * (PARTIAL_ROWS * F.width) + channels[None, :]
        in_k = (rows * CHUNK < length) & (channels < F.pad)[None, :]
        in_v = (rows * CHUNK < length) & (channels < F.pad_v)[None, :]
        k_sum += tl.load(at + _K_SUM * F.width, in_k, 0.0)
        k_weight += tl.load(at + _K_WEIGHT * F.width, in_k, 0.0)
        k_low = tl.minimum(k_low, tl.load(at + _K_LOW * F.width, in_k, -NEG_INF))
        k_high = tl.maximum(k_high, tl.load(at + _K_HIGH * F.width, in_k, NEG_INF))
        q_range = tl.maximum(q_range, tl.load(at + _Q_RANGE * F.width, in_k, 0.0))
        v_sum += tl.load(at + _V_SUM * F.width, in_v, 0.0)
        v_low = tl.minimum(v_low, tl.load(at + _V_LOW * F.width, in_v, -NEG_INF))
        v_high = tl.maximum(v_high, tl.load(at + _V_HIGH * F.width, in_v, NEG_INF))

    centre = tl.where(smooth_k != 0, tl.sum(k_sum, 0) / (tl.sum(k_weight, 0) + TINY), 0.0)
    k_range = tl.maximum(tl.max(k_high, 0) - centre, centre - tl.min(k_low, 0))
    gain = tl.sqrt(tl.maximum(k_range, TINY)) / tl.sqrt(tl.max(q_range, 0) + TINY)

    low, high = tl.min(v_low, 0), tl.max(v_high, 0)
    low, high = tl.where(low > high, 0.0, low), tl.where(low > high, 0.0, high)
    # The middle of V's range, as far as moving there makes no value larger.
    v_centre = tl.maximum(0.5 * low + 0.5 * high, 2 * tl.minimum(high, 0.0))
    v_centre = tl.minimum(v_centre, 2 * tl.maximum(low, 0.0))
    v_step = (tl.maximum(high - v_centre, v_centre - low) + TINY) / F.v_max
    poison = tl.sum(v_sum, 0)  # minimum and maximum skip a NaN; the sum does not

    at = scales_ptr + problem * (SCALE_ROWS * F.width) + channels
    tl.store(at + K_CENTRE * F.width, centre)
    tl.store(at + GAIN * F.width, gain)
    tl.store(at + V_CENTRE * F.width, v_centre)
    tl.store(at + V_STEP * F.width, tl.where(poison != poison, poison, v_step))
