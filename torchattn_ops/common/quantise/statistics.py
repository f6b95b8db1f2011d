"""Kernels that measure Q, K and V: the calibration for quantising, and Sol's block means.

docs/numerics.md gives the reason for each step. The order of every sum is fixed by the sequence
alone, so a result has the same bits in any batch or pack.
"""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import (
    NEG_INF,
    TINY,
    finite_or_zero,
    row_absmax_bits,
    to_fp32,
)
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.common.device.promotion import is_too_many
from torchattn_ops.common.device.rows import (
    Matrix,
    Strides,
    head_matrix,
    live_rows,
    load_rows,
    offset_by,
    tokens_at,
)
from torchattn_ops.common.device.sequences import (
    Sequence,
    first_slot,
    sequence_bounds,
    sequence_of_slot,
)
from torchattn_ops.common.formats import OUTLIER_FACTOR, ROTATED
from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.common.quantise.calibration import (
    GAIN,
    K_CENTRE,
    K_FACTOR,
    STEP,
    V_CENTRE,
    V_FACTOR,
    V_LEAST,
    V_SCALE,
    calibration_of,
    float_range,
    has_dominant_channel,
    is_sampled,
    range_log,
    sampled_rows,
    trusted_size,
    usual_size,
)
from torchattn_ops.common.quantise.rotation import rotation_signs
from torchattn_ops.core.launch import kernel

CHUNK = tl.constexpr(256)  # tokens that one program measures
_BLOCK = tl.constexpr(SOL_BLOCK)  # tokens in one iteration
SAMPLED_CHUNK = tl.constexpr(SOL_BLOCK * STEP.value)
_Q_SAMPLE = tl.constexpr(32)  # rows in one sample of Q
_Q_HEADS = tl.constexpr(4)  # heads of a GQA group that each chunk samples
_MOST_SAMPLES = tl.constexpr(64)  # the most samples that a chunk takes to find nonzero rows
_OUTLIER_FACTOR, _ROTATED = tl.constexpr(OUTLIER_FACTOR), tl.constexpr(ROTATED)

# The rows of a chunk's partial statistics.
PARTIAL_ROWS = tl.constexpr(10)
_K_SUM, _K_LOW, _K_HIGH, _V_LOW, _V_HIGH, _Q_SIZE = map(tl.constexpr, range(6))
# These hold one number for all channels.
_K_COUNT, _K_USUAL, _Q_USUAL, _V_DOMINATED = map(tl.constexpr, range(6, 10))


@triton.jit
def _chunk_size(length: tl.tensor, SAMPLES: tl.constexpr) -> tl.tensor:
    return tl.where(is_sampled(length), SAMPLED_CHUNK, CHUNK) if SAMPLES else CHUNK


@triton.jit
def _scan(
    matrix: Matrix,
    start: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    live_ptr: tl.tensor,
    order_ptr: tl.tensor,
    means_ptr: tl.tensor,
    dim: tl.constexpr,
    block_d: tl.constexpr,
    sampled: tl.tensor = None,
) -> tl.tuple:
    """Store the block means of the tokens [first, end) of the sequence at `start`.

    Returns each channel's minimum and maximum. If both `live_ptr` and `order_ptr` are given, they
    are the `rel_weights` and the `sources` of `KeyWeights`. If `sampled`, it reads _BLOCK rows.
    """
    # Rows that different threads hold stay apart until the end, so the loop exchanges nothing.
    thread_rows: tl.constexpr = 1024 // block_d if block_d < 128 else 8
    low = tl.full([thread_rows, block_d], -NEG_INF, tl.float32)
    high = -low
    has_rel_weights: tl.constexpr = live_ptr is not None and order_ptr is not None
    positions, stop = tl.arange(0, _BLOCK), end
    if sampled is not None:
        tl.static_assert(means_ptr is None)
        positions = tl.where(sampled, sampled_rows(positions, STEP), positions)
        stop = tl.where(sampled, first + _BLOCK, end)
    for block in range(first, stop, _BLOCK):
        rows = block + positions
        wanted = live_rows(rows, end, live_ptr)
        # Repeating the last row spares the minimum and the maximum a mask.
        tokens = start + tokens_at(order_ptr, tl.minimum(rows, end - 1), end)
        x = to_fp32(load_rows(matrix, tokens, None, tl.arange(0, block_d), dim))
        weight = tl.load(live_ptr + rows, rows < end, 0.0) if has_rel_weights else wanted
        length = tl.sum(weight, 0) if has_rel_weights else tl.minimum(end - block, _BLOCK)
        lows, highs = x, x
        if live_ptr is not None and not has_rel_weights:
            lows = tl.where(wanted[:, None], x, -NEG_INF)
            highs = tl.where(wanted[:, None], x, NEG_INF)
        lows = tl.min(lows.reshape(_BLOCK // thread_rows, thread_rows, block_d), 0)
        highs = tl.max(highs.reshape(_BLOCK // thread_rows, thread_rows, block_d), 0)
        # A hidden block has no live key to stand in for the others.
        low = tl.where(length == 0, low, tl.minimum(low, lows))
        high = tl.where(length == 0, high, tl.maximum(high, highs))
        if means_ptr is not None:
            mean = tl.where(length == 0, 0.0, tl.sum(x * weight[:, None], 0) / length)
            tl.store(means_ptr + block // _BLOCK * block_d + tl.arange(0, block_d), mean)
    return tl.min(low, 0), tl.max(high, 0)


@triton.jit
def _sample_keys(
    matrix: Matrix,
    start: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    live_ptr: tl.tensor,
    order_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    FMT: tl.constexpr,
) -> None:
    """Store the partial statistics of _BLOCK of the keys [first, end), less a lone outlier."""
    rows = first + sampled_rows(tl.arange(0, _BLOCK), tl.cdiv(end - first, _BLOCK))
    wanted = live_rows(rows, end, live_ptr)
    tokens = start + tokens_at(order_ptr, tl.minimum(rows, end - 1), end)
    k = load_rows(matrix, tokens, None, tl.arange(0, FMT.block_d), FMT.dim).to(tl.float32)
    sizes = row_absmax_bits(k).to(tl.float32, bitcast=True)
    wanted &= sizes < -NEG_INF
    is_large = wanted & (sizes * _OUTLIER_FACTOR > tl.max(tl.where(wanted, sizes, 0.0), 0))
    counts = tl.sum(wanted.to(tl.int32) + (is_large.to(tl.int32) << 8), 0)  # both in one sum
    is_lone = (counts >> 8 == 1) & (counts & 0xFF > 1)
    wanted &= ~(is_large & is_lone)
    low = tl.min(tl.where(wanted[:, None], k, -NEG_INF), 0)
    high = tl.max(tl.where(wanted[:, None], k, NEG_INF), 0)
    _store_partial(partials_ptr, _K_SUM, tl.sum(tl.where(wanted[:, None], k, 0.0), 0), FMT)
    _store_partial(partials_ptr, _K_LOW, low, FMT)
    _store_partial(partials_ptr, _K_HIGH, high, FMT)
    _store_partial(partials_ptr, _K_COUNT, ((counts & 0xFF) - is_lone).to(tl.float32), FMT)
    _store_partial(partials_ptr, _K_USUAL, usual_size(0.5 * high - 0.5 * low, FMT.dim), FMT)


@triton.jit
def _query_sizes(
    matrix: Matrix,
    head_stride: tl.tensor,
    heads: tl.tensor,
    seq: Sequence,
    chunk: tl.tensor,
    chunks: tl.tensor,
    FMT: tl.constexpr,
) -> tl.tensor:
    """Return each channel's mean of |q| / max |row|, over a sample of the chunk's queries.

    An iteration samples one of the `heads` heads of a GQA group. If too many rows are zero, further
    iterations try the rows between them.
    """
    block_d: tl.constexpr = FMT.block_d
    stride = tl.cdiv(seq.length, chunks * _Q_SAMPLE)
    sample = (chunk * _Q_SAMPLE + tl.arange(0, _Q_SAMPLE)) * stride
    most = tl.minimum(heads.to(tl.int64) * stride, _MOST_SAMPLES)
    most = tl.where(chunk * _Q_SAMPLE * stride < seq.length, most, 0)
    total, found, step = tl.zeros([block_d], tl.float32), 0, 0
    while ((found < _Q_SAMPLE // 2) | (step < tl.minimum(heads, _Q_HEADS))) & (step < most):
        sampled = offset_by(matrix, ((chunk * _Q_HEADS + step) % heads).to(tl.int64) * head_stride)
        rows = sample + step // heads
        q = load_rows(sampled, seq.start + rows, rows < seq.length, tl.arange(0, block_d), FMT.dim)
        q = tl.abs(finite_or_zero(q.to(tl.float32)))
        absmax = tl.max(q, 1)
        total += tl.sum(q * (1 / (absmax + TINY))[:, None], 0)
        found += tl.sum((absmax > 0).to(tl.int32), 0)
        step += 1
    return total / tl.maximum(found, 1)


@triton.jit
def _store_partial(ptr: tl.tensor, row: tl.constexpr, x: tl.tensor, FMT: tl.constexpr) -> None:
    size: tl.constexpr = x.shape[0] if len(x.shape) else FMT.width
    tl.store(ptr + row * FMT.width + tl.arange(0, size), x)


@kernel(triton.jit, pdl=True)
def measure_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    live_ptr: tl.tensor,
    rel_weights_ptr: tl.tensor,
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
    FMT: tl.constexpr,
    STOPS: tl.constexpr,
    Q_MEANS: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    """Store each chunk's partial statistics and, for a sparse op, its block means.

    Grid: three programs for each chunk of each KV head of the pass, one each for Q, K and V.

    - q, k, v: [B, H, T, D]. v may be None.
    - live (Sage): [B * kv_heads, keys], zero for a hidden key; rel_weights (sparse ops) likewise.
    - q_order, k_order: the token at each position, by content; or None.
    - partials: fp32 [heads * chunks, PARTIAL_ROWS, width] gets sums, minima and maxima by channel.
    - means: fp32, the block means of Q, then of K, then of V. With SAMPLES, those of K and V are
      left to `quantise_kernel`.
    """
    pdl_wait()
    each = tl.num_programs(0) // 3
    # Q comes first, so that K and V stay in the cache. If they are sampled it comes last, so that
    # its reads hide their latency.
    index = tl.num_programs(0) - 1 - tl.program_id(0) if SAMPLES else tl.program_id(0)
    later = index - each
    program = tl.where(later < 0, index, later // 2)
    role = tl.where(later < 0, 0, 1 + later % 2)
    local_head = program // chunks
    head = first_head + local_head
    sequence, first = sequence_of_slot(program % chunks, cu_k_ptr, sequences, keys, CHUNK)
    q_seq, k_seq = sequence_bounds(cu_q_ptr, cu_k_ptr, sequence, queries, keys, STOPS)
    chunk, size = first // CHUNK, _chunk_size(k_seq.length, SAMPLES)
    count = tl.cdiv(k_seq.length, size)
    # Q's block means cover every token, so they keep the smaller chunks even with SAMPLES.
    if chunk >= count and not (Q_MEANS and role == 0):
        return
    if needed_ptr is not None and tl.load(needed_ptr + head) == 0:
        return
    q_first, first = first, chunk * size
    start, end = k_seq.start, tl.minimum(first + size, k_seq.length)
    blocks = tl.cdiv(keys, _BLOCK).to(tl.int64)
    q = head_matrix(q_ptr, q_strides, head * group, kv_heads * group)
    k = head_matrix(k_ptr, k_strides, head, kv_heads)
    if v_ptr is not None:
        v = head_matrix(v_ptr, v_strides, head, kv_heads)
    q_blocks = tl.cdiv(queries, _BLOCK).to(tl.int64) if Q_MEANS else 0
    if live_ptr is not None:
        live_ptr += head.to(tl.int64) * keys
    if rel_weights_ptr is not None:
        live_ptr = rel_weights_ptr + local_head * blocks * _BLOCK
    if k_order_ptr is not None:
        k_order_ptr += local_head * blocks * _BLOCK
    if means_ptr is not None:  # the means of all Q's heads come first, then K's, then V's
        heads = each // chunks
        k_means_at = (heads * group * q_blocks + local_head * blocks) * FMT.block_d
        v_means_at = (
            heads * (group * q_blocks + blocks) * FMT.block_d + local_head * blocks * FMT.block_dv
        )
    if partials_ptr is not None:
        partials_ptr += program.to(tl.int64) * (PARTIAL_ROWS * FMT.width)
    if SAMPLES:
        sampled = is_sampled(k_seq.length)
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
                    offset_by(q, tl.cast(member, tl.int64) * q_strides.head), start, q_first,
                    tl.minimum(q_first + CHUNK, queries), None,
                    None if q_order_ptr is None else q_order_ptr + row * _BLOCK,
                    means_ptr + row * FMT.block_d, FMT.dim, FMT.block_d,
                )  # fmt: skip
        if partials_ptr is not None and chunk < count:
            q_size = _query_sizes(q, q_strides.head, group, q_seq, chunk, count, FMT)
            _store_partial(partials_ptr, _Q_SIZE, q_size, FMT)
            _store_partial(partials_ptr, _Q_USUAL, tl.sum(q_size, 0) / FMT.dim, FMT)
    elif role == 1:
        k_chunk = k, start, first, end, live_ptr, k_order_ptr
        if means_ptr is not None and not SAMPLES:
            _scan(*k_chunk, means_ptr + k_means_at, FMT.dim, FMT.block_d)
        if partials_ptr is not None:
            _sample_keys(*k_chunk, partials_ptr, FMT)
    elif v_ptr is not None:
        v_means_ptr = None if means_ptr is None or SAMPLES else means_ptr + v_means_at
        v_chunk = v, start, first, end, live_ptr, k_order_ptr
        low, high = _scan(*v_chunk, v_means_ptr, FMT.dim_v, FMT.block_dv, sampled)
        if partials_ptr is not None:
            _store_partial(partials_ptr, _V_LOW, low, FMT)
            _store_partial(partials_ptr, _V_HIGH, high, FMT)
            if FMT.fp8:
                dominated = has_dominant_channel(tl.maximum(0.5 * high - 0.5 * low, 0.0))
                _store_partial(partials_ptr, _V_DOMINATED, tl.where(dominated, 1.0, 0.0), FMT)


@triton.jit
def calibrate(
    partials_ptr: tl.tensor,
    calibration_ptr: tl.tensor,
    promoted_ptr: tl.tensor,
    problem: tl.tensor,
    channels: tl.tensor,
    seq: Sequence,
    sequences: tl.tensor,
    chunks: tl.tensor,
    smooth_k: tl.tensor,
    FMT: tl.constexpr,
    SAMPLES: tl.constexpr,
    CHUNKS_AT_ONCE: tl.constexpr,
) -> None:
    """Reduce partial statistics to these channels of one calibration table.

    `problem` counts through the sequences of each KV head, and `seq` is that sequence's keys.

    - K's centre = mean(K) if `smooth_k`, else 0
    - gain = sqrt(K's range / Q's size), which balances the two
    - V's centre is near the middle of its range, and V's scale = max |V - centre| / v_max
    """
    sequence = problem % sequences
    slot = problem // sequences * chunks + first_slot(seq, sequence, CHUNK)
    partials_ptr += slot * (PARTIAL_ROWS * FMT.width)

    zeros = tl.zeros([CHUNKS_AT_ONCE, channels.shape[0]], tl.float32)
    k_sum, k_count, q_size = zeros, zeros, zeros
    k_usual, q_usual, v_logs, v_chunks, v_dominated = zeros, zeros, zeros, zeros, zeros
    k_low, v_low = zeros - NEG_INF, zeros - NEG_INF
    k_high, v_high = zeros + NEG_INF, zeros + NEG_INF
    count = tl.cdiv(seq.length, _chunk_size(seq.length, SAMPLES))
    for first in range(0, count, CHUNKS_AT_ONCE):
        rows = first + tl.arange(0, CHUNKS_AT_ONCE)[:, None]
        at = partials_ptr + rows * (PARTIAL_ROWS * FMT.width) + channels[None, :]
        in_k = (rows < count) & (channels < FMT.block_d)[None, :]
        in_v = (rows < count) & (channels < FMT.block_dv)[None, :]
        k_sum += tl.load(at + _K_SUM * FMT.width, in_k, 0.0)
        k_count += tl.load(at + _K_COUNT * FMT.width, in_k, 0.0)
        k_low = tl.minimum(k_low, tl.load(at + _K_LOW * FMT.width, in_k, -NEG_INF))
        k_high = tl.maximum(k_high, tl.load(at + _K_HIGH * FMT.width, in_k, NEG_INF))
        q_size = tl.maximum(q_size, tl.load(at + _Q_SIZE * FMT.width, in_k, 0.0))
        k_usual = tl.maximum(k_usual, tl.load(at + _K_USUAL * FMT.width, in_k, 0.0))
        q_usual = tl.maximum(q_usual, tl.load(at + _Q_USUAL * FMT.width, in_k, 0.0))
        lows = tl.load(at + _V_LOW * FMT.width, in_v, -NEG_INF)
        highs = tl.load(at + _V_HIGH * FMT.width, in_v, NEG_INF)
        v_low, v_high = tl.minimum(v_low, lows), tl.maximum(v_high, highs)
        v_logs += tl.where(lows < highs, range_log(lows, highs), 0.0)
        v_chunks += tl.where(lows < highs, 1.0, 0.0)
        if FMT.fp8:
            v_dominated += tl.load(at + _V_DOMINATED * FMT.width, in_v, 0.0)

    centre = tl.where(smooth_k != 0, tl.sum(k_sum, 0) / (tl.sum(k_count, 0) + TINY), 0.0)
    k_range = tl.maximum(tl.max(k_high, 0) - centre, centre - tl.min(k_low, 0))
    # Both ranges leave room for what rounding adds to a constant, in its centre or block means.
    k_range += tl.abs(centre) * 2.0**-20
    k_range = tl.maximum(k_range, TINY)
    q_size = trusted_size(tl.max(q_size, 0), tl.max(q_usual, 0), tl.max(k_usual, 0) / k_range)
    gain = tl.sqrt(k_range) / tl.sqrt(q_size + 1e-6) * rotation_signs(channels)

    low, high = tl.min(v_low, 0), tl.max(v_high, 0)
    low, high = tl.where(low > high, 0.0, low), tl.where(low > high, 0.0, high)
    # The middle of V's range, as far as moving there makes no value larger.
    v_centre = tl.maximum(0.5 * low + 0.5 * high, 2 * tl.minimum(high, 0.0))
    v_centre = tl.minimum(v_centre, 2 * tl.maximum(low, 0.0))
    v_range = tl.maximum(high - v_centre, v_centre - low) + tl.abs(v_centre) * 2.0**-18
    varied = tl.sum(v_chunks, 0)
    v_usual = tl.where(varied > 0, tl.exp2(tl.sum(v_logs, 0) / varied), 0.0)
    if not FMT.scaled_means:  # INT8 has no range to spare
        v_range = float_range(v_range, v_usual, is_sampled(seq.length) & SAMPLES)
    v_scale = (v_range + TINY) / FMT.v_max
    if FMT.fixed_reference:  # a power of two, so that bf16 is stored as it came
        v_scale = (v_scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    v_least = tl.maximum(v_usual, v_range / 64) * FMT.v_floor
    if FMT.fp8:  # no row fits if one channel dominates more than a few of the live chunks
        is_dominated = is_too_many(tl.sum(v_dominated, 0), tl.where(varied > 0, varied, count))
        v_least = tl.where(is_dominated, -NEG_INF, v_least)

    at = calibration_of(calibration_ptr, problem, FMT) + channels
    tl.store(at + K_CENTRE * FMT.width, centre)
    tl.store(at + GAIN * FMT.width, gain)
    tl.store(at + V_CENTRE * FMT.width, v_centre)
    tl.store(at + V_SCALE * FMT.width, v_scale)
    tl.store(at + K_FACTOR * FMT.width, 1 / (gain * _ROTATED))
    tl.store(at + V_FACTOR * FMT.width, 1 / v_scale)
    tl.store(at + V_LEAST * FMT.width, v_least)
    if promoted_ptr is not None:  # clear the words before the flags; see device/promotion.py
        tl.store(promoted_ptr + tl.arange(0, 2), 0, tl.full([2], tl.program_id(0), tl.int32) == 0)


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
    FMT: tl.constexpr,
    STOPS: tl.constexpr,
    SAMPLES: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    """Write a calibration table for each sequence of each KV head; `calibrate` has the formulas.

    Grid: one program for each SLICE channels of each table. calibration is fp32
    [heads * sequences, CALIBRATION_ROWS, width].
    """
    pdl_wait()
    problem = (tl.program_id(0) // (FMT.width // SLICE)).to(tl.int64)
    channels = tl.program_id(0) % (FMT.width // SLICE) * SLICE + tl.arange(0, SLICE)
    _, seq = sequence_bounds(cu_q_ptr, cu_k_ptr, problem % sequences, queries, keys, STOPS)
    buffers = partials_ptr, calibration_ptr, promoted_ptr
    calibrate(*buffers, problem, channels, seq, sequences, chunks, smooth_k, FMT, SAMPLES, 32)
