"""Kernels that measure Q, K and V: the calibration for quantising, and Sol's block means.

docs/numerics.md gives the reason for each. The order of every sum is fixed by the
sequence alone, so a result has the same bits in any batch or pack.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import NEG_INF, TINY, finite
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.common.device.rows import (
    Rows,
    Strides,
    head_rows,
    in_order,
    live_rows,
    load_rows,
    moved,
)
from torchattn_ops.common.device.sequences import Span, first_slot, owner_of, spans
from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.common.quantise.calibration import (
    GAIN,
    K_CENTRE,
    K_FACTOR,
    OVERFLOW,
    STEP,
    V_CENTRE,
    V_FACTOR,
    V_SCALE,
    calibration_of,
    is_sampled,
    range_log,
    sampled_rows,
    trusted_size,
    usual_size,
    with_room,
)
from torchattn_ops.core.launch import kernel

CHUNK = tl.constexpr(256)  # tokens that one program measures
_BLOCK = tl.constexpr(SOL_BLOCK)  # tokens that it takes at a time
SAMPLED_CHUNK = tl.constexpr(SOL_BLOCK * STEP.value)
_Q_SAMPLE = tl.constexpr(32)  # rows of a head of Q that are looked at for each chunk
_Q_HEADS = tl.constexpr(4)  # of a group, that are looked at for each chunk
_MOST_SAMPLES = tl.constexpr(64)  # that a chunk takes in search of rows that are not zero

# The rows of a chunk's partial results.
PARTIAL_ROWS = tl.constexpr(10)
_K_SUM, _K_LOW, _K_HIGH, _K_WEIGHT, _V_SUM, _V_LOW, _V_HIGH, _Q_SIZE = map(tl.constexpr, range(8))
_K_USUAL, _Q_USUAL = tl.constexpr(8), tl.constexpr(9)  # these and the weight: one for all channels


class Extent(NamedTuple):
    """Of each channel over a chunk."""

    total: tl.tensor  # the weighted sum
    low: tl.tensor
    high: tl.tensor
    weight: tl.tensor  # the sum of the weights, one for all channels


@triton.jit
def _chunk_size(length: tl.tensor, SAMPLES: tl.constexpr) -> tl.tensor:
    return tl.where(is_sampled(length), SAMPLED_CHUNK, CHUNK) if SAMPLES else CHUNK


@triton.jit
def _by_size(weight: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Large keys weigh less, so that those which a query cannot see do not move the centre."""
    weight = tl.where(size > 0, weight, 0.0)  # or a key of zeros would outweigh them all
    size = tl.minimum(tl.maximum(size, 1e-12), 1e12)
    return weight / (size * size)


@triton.jit
def _scan(
    matrix: Rows,
    start: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    live_ptr: tl.tensor,
    order_ptr: tl.tensor,
    means_ptr: tl.tensor,
    dim: tl.constexpr,
    pad: tl.constexpr,
    weighted: tl.constexpr,
    sampled: tl.tensor = None,
) -> Extent:
    """Measure the tokens [first, end) of the sequence at `start`, and store their block means.

    With both a `live_ptr` and an `order_ptr`, those are the shares and the sources of `KeyWeights`.
    If `sampled`, one block's worth of them is read.
    """
    # Rows that different threads hold stay apart until the end, so the loop exchanges nothing.
    kept: tl.constexpr = 1024 // pad if pad < 128 else 8
    total = tl.zeros([kept, pad], tl.float32)
    low, high = total - NEG_INF, total + NEG_INF
    weights = tl.zeros([_BLOCK], tl.float32)
    has_shares: tl.constexpr = live_ptr is not None and order_ptr is not None
    places, stop = tl.arange(0, _BLOCK), end
    if sampled is not None:
        tl.static_assert(means_ptr is None)
        places = tl.where(sampled, sampled_rows(places), places)
        stop = tl.where(sampled, first + _BLOCK, end)
    for block in range(first, stop, _BLOCK):
        rows = block + places
        wanted = live_rows(rows, end, live_ptr)
        # Repeating the last row spares the low and the high a mask.
        tokens = start + in_order(order_ptr, tl.minimum(rows, end - 1), end)
        x = load_rows(matrix, tokens, None, tl.arange(0, pad), dim).to(tl.float32)
        weight, lows, highs = wanted.to(tl.float32), x, x
        if has_shares:
            weight = tl.load(live_ptr + rows, rows < end, 0.0)
            length = tl.sum(weight, 0)
        else:
            length = tl.minimum(end - block, _BLOCK)
        if weighted:
            x = finite(x)
            lows, highs = x, x
            if not has_shares:
                weight = _by_size(weight, tl.max(tl.abs(x), 1))
        if live_ptr is not None and not has_shares:
            lows, highs = (
                tl.where(wanted[:, None], x, -NEG_INF),
                tl.where(wanted[:, None], x, NEG_INF),
            )
            x = tl.where(wanted[:, None], x, 0.0)
        block_sum = tl.sum((x * weight[:, None]).reshape(_BLOCK // kept, kept, pad), 0)
        lows = lows.reshape(_BLOCK // kept, kept, pad)
        highs = highs.reshape(_BLOCK // kept, kept, pad)
        if has_shares and weighted:  # queries see whole blocks, so a block's keys weigh alike
            factor = _by_size(1.0, tl.max(tl.max(tl.abs(highs), 0)))
            block_sum, weight = block_sum * factor, weight * factor
        if has_shares:  # a hidden block has no live key to stand in for the others
            block_sum = tl.where(length == 0, 0.0, block_sum)
            low = tl.where(length == 0, low, tl.minimum(low, tl.min(lows, 0)))
            high = tl.where(length == 0, high, tl.maximum(high, tl.max(highs, 0)))
            length = tl.maximum(length, 1.0)
        total += block_sum
        weights += weight
        if not has_shares:
            low = tl.minimum(low, tl.min(lows, 0))
            high = tl.maximum(high, tl.max(highs, 0))
        if means_ptr is not None:
            mean = tl.sum(block_sum, 0) / length
            tl.store(means_ptr + block // _BLOCK * pad + tl.arange(0, pad), mean)
    return Extent(
        total=tl.sum(total, 0), low=tl.min(low, 0), high=tl.max(high, 0), weight=tl.sum(weights, 0)
    )


@triton.jit
def _query_sizes(
    matrix: Rows,
    head_stride: tl.tensor,
    heads: tl.tensor,
    span: Span,
    chunk: tl.tensor,
    chunks: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Each channel's mean size within its row, in a sample of the chunk's share of the queries.

    A trip samples one of `heads` heads. Rows of zeros are made up for by those between them.
    """
    pad: tl.constexpr = FORM.pad
    stride = tl.cdiv(span.length, chunks * _Q_SAMPLE)
    sample = (chunk * _Q_SAMPLE + tl.arange(0, _Q_SAMPLE)) * stride
    most = tl.minimum(heads.to(tl.int64) * stride, _MOST_SAMPLES)
    most = tl.where(chunk * _Q_SAMPLE * stride < span.length, most, 0)
    total, found, trip = tl.zeros([pad], tl.float32), 0, 0
    while ((found < _Q_SAMPLE // 2) | (trip < tl.minimum(heads, _Q_HEADS))) & (trip < most):
        sampled = moved(matrix, ((chunk * _Q_HEADS + trip) % heads).to(tl.int64) * head_stride)
        rows = sample + trip // heads
        q = load_rows(sampled, span.start + rows, rows < span.length, tl.arange(0, pad), FORM.dim)
        q = tl.abs(finite(q.to(tl.float32)))
        peaks = tl.max(q, 1)
        total += tl.sum(q * (1 / (peaks + TINY))[:, None], 0)
        found += tl.sum((peaks > 0).to(tl.int32), 0)
        trip += 1
    return total / tl.maximum(found, 1)


@triton.jit
def _store_partial(ptr: tl.tensor, row: tl.constexpr, x: tl.tensor, FORM: tl.constexpr) -> None:
    size: tl.constexpr = x.shape[0] if len(x.shape) else FORM.pad
    tl.store(ptr + row * FORM.width + tl.arange(0, size), x)


@kernel(triton.jit, pdl=True)
def measure_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    live_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    q_order_ptr: tl.tensor,
    k_order_ptr: tl.tensor,
    cu_q_ptr: tl.tensor,
    cu_k_ptr: tl.tensor,
    needed_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    means_ptr: tl.tensor,
    q_strides: Strides,
    k_strides: Strides,
    v_strides: Strides,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    chunks: tl.tensor,
    fused_program: tl.tensor,
    fused_role: tl.tensor,
    FORM: tl.constexpr,
    VISIBILITY: tl.constexpr,
    Q_MEANS: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    """Three programs for each chunk of each KV head: one each for Q, K and V.

    Sage hides keys by `live_ptr`, and the sparse ops by `shares_ptr`. `v_ptr` may be None.
    With SAMPLES, the block means of K and V are left to the kernel that quantises them.
    `fused_program` and `fused_role` are None in a launch; fused.py gives them in place of a grid.
    """
    if fused_program is None:
        pdl_wait()
        each = tl.num_programs(0) // 3
        later = tl.program_id(0) - each  # Q comes first, so that K and V stay in the cache
        program = tl.where(later < 0, tl.program_id(0), later // 2)
        role = tl.where(later < 0, 0, 1 + later % 2)
    else:
        each, program, role = tl.num_programs(0) * chunks, fused_program, fused_role
    local_head = program // chunks
    head = first_head + local_head
    sequence, first = owner_of(program % chunks, cu_k_ptr, sequences, keys, CHUNK)
    q_span, k_span = spans(cu_q_ptr, cu_k_ptr, sequence, queries, keys, VISIBILITY)
    chunk, size = first // CHUNK, _chunk_size(k_span.length, SAMPLES)
    count = tl.cdiv(k_span.length, size)
    # Q's block means are of every token, so they keep the smaller chunks.
    if fused_program is None and chunk >= count and not (Q_MEANS and role == 0):
        return
    if needed_ptr is not None and tl.load(needed_ptr + head) == 0:
        return
    q_first, first = first, chunk * size
    start, end = k_span.start, tl.minimum(first + size, k_span.length)
    blocks = tl.cdiv(keys, _BLOCK).to(tl.int64)
    q = head_rows(q_ptr, q_strides, head * group, kv_heads * group)
    k = head_rows(k_ptr, k_strides, head, kv_heads)
    if v_ptr is not None:
        v = head_rows(v_ptr, v_strides, head, kv_heads)
    q_blocks = tl.cdiv(queries, _BLOCK).to(tl.int64) if Q_MEANS else 0
    if live_ptr is not None:
        live_ptr += head.to(tl.int64) * keys
    if shares_ptr is not None:
        live_ptr = shares_ptr + local_head * blocks * _BLOCK
    if k_order_ptr is not None:
        k_order_ptr += local_head * blocks * _BLOCK
    if means_ptr is not None:  # those of all the heads of Q, then of K, then of V
        heads = each // chunks
        k_means_at = (heads * group * q_blocks + local_head * blocks) * FORM.pad
        v_means_at = (
            heads * (group * q_blocks + blocks) * FORM.pad + local_head * blocks * FORM.pad_v
        )
    if partials_ptr is not None:
        partials_ptr += program.to(tl.int64) * (PARTIAL_ROWS * FORM.width)
    if SAMPLES:
        sampled = is_sampled(k_span.length)
        if live_ptr is not None:  # a sample could miss all the keys that are not hidden
            rows = first + tl.arange(0, SAMPLED_CHUNK)
            live = tl.sum(live_rows(rows, end, live_ptr).to(tl.int32), 0)
            sampled &= (live == 0) | (live == end - first)
    else:
        sampled: tl.constexpr = None  # type: ignore[no-redef]

    if role == 0:
        if Q_MEANS:
            for member in range(group):
                row = (local_head * group + member) * q_blocks
                _scan(
                    moved(q, tl.cast(member, tl.int64) * q_strides.head), start, q_first,
                    tl.minimum(q_first + CHUNK, queries), None,
                    None if q_order_ptr is None else q_order_ptr + row * _BLOCK,
                    means_ptr + row * FORM.pad, FORM.dim, FORM.pad, weighted=False,
                )  # fmt: skip
        if partials_ptr is not None and chunk < count:
            q_size = _query_sizes(q, q_strides.head, group, q_span, chunk, count, FORM)
            _store_partial(partials_ptr, _Q_SIZE, q_size, FORM)
            _store_partial(partials_ptr, _Q_USUAL, tl.sum(q_size, 0) / FORM.dim, FORM)
    elif role == 1:
        has_edges: tl.constexpr = VISIBILITY.left is not None or VISIBILITY.right is not None
        some_hidden: tl.constexpr = has_edges or (live_ptr is not None and means_ptr is None)
        of_k = _scan(
            k, start, first, end, live_ptr, k_order_ptr,
            None if means_ptr is None or SAMPLES else means_ptr + k_means_at,
            FORM.dim, FORM.pad, weighted=some_hidden, sampled=sampled,
        )  # fmt: skip
        if partials_ptr is not None:
            _store_partial(partials_ptr, _K_SUM, of_k.total, FORM)
            _store_partial(partials_ptr, _K_LOW, of_k.low, FORM)
            _store_partial(partials_ptr, _K_HIGH, of_k.high, FORM)
            _store_partial(partials_ptr, _K_WEIGHT, of_k.weight, FORM)
            k_usual = usual_size(0.5 * of_k.high - 0.5 * of_k.low, FORM.dim)
            _store_partial(partials_ptr, _K_USUAL, k_usual, FORM)
    elif v_ptr is not None:
        of_v = _scan(
            v, start, first, end, live_ptr, k_order_ptr,
            None if means_ptr is None or SAMPLES else means_ptr + v_means_at,
            FORM.dim_v, FORM.pad_v, weighted=False, sampled=sampled,
        )  # fmt: skip
        if partials_ptr is not None:
            _store_partial(partials_ptr, _V_SUM, of_v.total, FORM)
            _store_partial(partials_ptr, _V_LOW, of_v.low, FORM)
            _store_partial(partials_ptr, _V_HIGH, of_v.high, FORM)


@kernel(triton.jit, pdl=True)
def calibrate_kernel(
    partials_ptr: tl.tensor,
    cu_q_ptr: tl.tensor,
    cu_k_ptr: tl.tensor,
    calibration_ptr: tl.tensor,
    promoted_ptr: tl.tensor,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    chunks: tl.tensor,
    smooth_k: tl.tensor,
    FORM: tl.constexpr,
    VISIBILITY: tl.constexpr,
    SAMPLES: tl.constexpr,
    SLICE: tl.constexpr,
    CHUNKS_AT_ONCE: tl.constexpr,
) -> None:
    """One program for each SLICE channels of each sequence of each KV head."""
    pdl_wait()
    problem = (tl.program_id(0) // (FORM.width // SLICE)).to(tl.int64)
    channels = tl.program_id(0) % (FORM.width // SLICE) * SLICE + tl.arange(0, SLICE)
    sequence = problem % sequences
    _, span = spans(cu_q_ptr, cu_k_ptr, sequence, queries, keys, VISIBILITY)
    slot = problem // sequences * chunks + first_slot(span, sequence, CHUNK)
    partials_ptr += slot * (PARTIAL_ROWS * FORM.width)

    zeros = tl.zeros([CHUNKS_AT_ONCE, SLICE], tl.float32)
    k_sum, k_weight, v_sum, q_size = zeros, zeros, zeros, zeros
    k_usual, q_usual, v_logs, v_chunks = zeros, zeros, zeros, zeros
    k_low, v_low = zeros - NEG_INF, zeros - NEG_INF
    k_high, v_high = zeros + NEG_INF, zeros + NEG_INF
    count = tl.cdiv(span.length, _chunk_size(span.length, SAMPLES))
    for first in range(0, count, CHUNKS_AT_ONCE):
        rows = first + tl.arange(0, CHUNKS_AT_ONCE)[:, None]
        at = partials_ptr + rows * (PARTIAL_ROWS * FORM.width) + channels[None, :]
        in_k = (rows < count) & (channels < FORM.pad)[None, :]
        in_v = (rows < count) & (channels < FORM.pad_v)[None, :]
        k_sum += tl.load(at + _K_SUM * FORM.width, in_k, 0.0)
        k_weight += tl.load(at + _K_WEIGHT * FORM.width, in_k, 0.0)
        k_low = tl.minimum(k_low, tl.load(at + _K_LOW * FORM.width, in_k, -NEG_INF))
        k_high = tl.maximum(k_high, tl.load(at + _K_HIGH * FORM.width, in_k, NEG_INF))
        q_size = tl.maximum(q_size, tl.load(at + _Q_SIZE * FORM.width, in_k, 0.0))
        k_usual = tl.maximum(k_usual, tl.load(at + _K_USUAL * FORM.width, in_k, 0.0))
        q_usual = tl.maximum(q_usual, tl.load(at + _Q_USUAL * FORM.width, in_k, 0.0))
        v_sum += tl.load(at + _V_SUM * FORM.width, in_v, 0.0)
        lows = tl.load(at + _V_LOW * FORM.width, in_v, -NEG_INF)
        highs = tl.load(at + _V_HIGH * FORM.width, in_v, NEG_INF)
        v_low, v_high = tl.minimum(v_low, lows), tl.maximum(v_high, highs)
        v_logs += tl.where(lows < highs, range_log(lows, highs), 0.0)
        v_chunks += tl.where(lows < highs, 1.0, 0.0)

    centre = tl.where(smooth_k != 0, tl.sum(k_sum, 0) / (tl.sum(k_weight, 0) + TINY), 0.0)
    k_range = tl.maximum(tl.max(k_high, 0) - centre, centre - tl.min(k_low, 0))
    # Both ranges leave room for Sol's block means, which rounding can take past a constant.
    k_range += tl.abs(centre) * 2.0**-20
    k_range = tl.maximum(k_range, TINY)
    q_size = trusted_size(tl.max(q_size, 0), tl.max(q_usual, 0), tl.max(k_usual, 0) / k_range)
    gain = tl.sqrt(k_range) / tl.sqrt(q_size + 1e-6)

    low, high = tl.min(v_low, 0), tl.max(v_high, 0)
    low, high = tl.where(low > high, 0.0, low), tl.where(low > high, 0.0, high)
    # The middle of V's range, as far as moving there makes no value larger.
    v_centre = tl.maximum(0.5 * low + 0.5 * high, 2 * tl.minimum(high, 0.0))
    v_centre = tl.minimum(v_centre, 2 * tl.maximum(low, 0.0))
    v_range = tl.maximum(high - v_centre, v_centre - low) + tl.abs(v_centre) * 2.0**-18
    if SAMPLES and is_sampled(span.length):
        varied = tl.sum(v_chunks, 0)
        v_range = with_room(v_range, tl.where(varied > 0, tl.sum(v_logs, 0) / varied, NEG_INF))
    v_scale = (v_range + TINY) / FORM.v_max
    if FORM.fixed_reference:  # a power of two, so that bf16 is stored as it came
        v_scale = (v_scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    poison = tl.sum(v_sum, 0)  # minimum and maximum skip a NaN; the sum does not
    v_scale = tl.where(poison != poison, poison, v_scale)

    at = calibration_of(calibration_ptr, problem, FORM) + channels
    tl.store(at + K_CENTRE * FORM.width, centre)
    tl.store(at + GAIN * FORM.width, gain)
    tl.store(at + V_CENTRE * FORM.width, v_centre)
    tl.store(at + V_SCALE * FORM.width, v_scale)
    tl.store(at + K_FACTOR * FORM.width, 1 / gain)
    tl.store(at + V_FACTOR * FORM.width, 1 / v_scale)
    tl.store(at + OVERFLOW * FORM.width, 0.0)
    if promoted_ptr is not None:  # see device/promotion.py
        tl.store(promoted_ptr, 0, tl.program_id(0) == 0)
