"""The kernels that measure how keys and values spread within their blocks.

For each block, that is the deviation of a usual query's logits and that of the values. For each
head, it is the slope of the values against the keys, each in units of its block's deviation.
"""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import LOG2E, LOWEST, NEG_INF, dot, finite, narrowed
from torchattn_ops.common.device.rows import Strides, head_rows, load_rows, store_rows
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.sparse import blocks
from torchattn_ops.ops.sparse.content.features import BLOCK_N, QUERIES, moments_of
from torchattn_ops.ops.sparse.program import BLOCK, list_width, order_of

LEAST_SPREAD = tl.constexpr(blocks.LEAST_SPREAD)
POOLED = tl.constexpr(512)  # entries of a slope that one program adds up
_MOST_LIFT, _MOST_SPREAD = tl.constexpr(blocks.MOST_LIFT), tl.constexpr(blocks.MOST_SPREAD)


@triton.jit
def _deviations(x: tl.tensor, shares: tl.tensor, mean: tl.tensor) -> tl.tensor:
    return tl.where((shares > 0)[:, None], x.to(tl.float32) - mean[None, :], 0.0)


@triton.jit
def _deviation(squares: tl.tensor, shares: tl.tensor) -> tl.tensor:
    deviation = tl.sqrt(tl.sum(tl.sum(squares, 1) * shares, 0))
    return tl.where(deviation < _MOST_SPREAD, deviation, 0.0)


@kernel(triton.jit)
def spread_kernel(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    k_order_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    log_lengths_ptr: tl.tensor,
    k_means_ptr: tl.tensor,
    v_means_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    centred_ptr: tl.tensor,
    summary_logs_ptr: tl.tensor,
    logit_spreads_ptr: tl.tensor,
    value_spreads_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    k_strides: Strides,
    v_strides: Strides,
    scale: tl.tensor,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    keys: tl.tensor,
    lanes: tl.tensor,
    FORM: tl.constexpr,
    PIECE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program takes every `lanes`-th block of a KV head, for PIECE of the slope's columns.

    Without `v_ptr`, only the keys are measured. `centred_ptr` gets K's means less a centre.
    """
    pad: tl.constexpr = FORM.pad
    pieces: tl.constexpr = 1 if v_ptr is None else FORM.pad_v // PIECE
    program, piece = tl.program_id(0) // pieces, tl.program_id(0) % pieces
    local_head, blocks = program // lanes, tl.cdiv(keys, BLOCK)
    channels, columns = tl.arange(0, pad), piece * PIECE + tl.arange(0, PIECE)
    of_q = moments_of(moments_ptr, local_head, QUERIES, pad)
    q_mean = tl.load(of_q + pad * pad + channels)
    power = (tl.load(of_q + channels * (pad + 1)) + q_mean * q_mean) * (scale * scale)
    k = head_rows(k_ptr, k_strides, first_head + local_head, kv_heads)
    order_ptr = order_of(k_order_ptr, local_head, keys)
    slope = tl.zeros([pad, PIECE], tl.float32)
    for block in tl.range(program % lanes, blocks, lanes, num_stages=STAGES):
        at, places = local_head.to(tl.int64) * blocks + block, tl.arange(0, BLOCK) + block * BLOCK
        tokens = tl.load(order_ptr + tl.minimum(places, keys - 1))
        k_rows = load_rows(k, tokens, None, channels, FORM.dim)
        k_mean = tl.load(k_means_ptr + at * pad + channels)
        if v_ptr is not None:
            v = head_rows(v_ptr, v_strides, first_head + local_head, kv_heads)
            v_rows = load_rows(v, tokens, None, tl.arange(0, FORM.pad_v), FORM.dim_v)
            v_mean = tl.load(v_means_ptr + at * FORM.pad_v + tl.arange(0, FORM.pad_v))
        if shares_ptr is None:
            length = tl.minimum(keys - block * BLOCK, BLOCK).to(tl.float32)
            shares, log_length = tl.where(places < keys, 1 / length, 0.0), tl.log2(length)
        else:
            shares = tl.load(shares_ptr + at * BLOCK + tl.arange(0, BLOCK))
            shares *= 1 / tl.maximum(tl.sum(shares, 0), 1.0)
            log_length = tl.load(log_lengths_ptr + at)
        dk = _deviations(k_rows, shares, k_mean)
        of_logits = _deviation(dk * dk * power[None, :], shares)
        half = of_logits * of_logits / 2
        tl.store(summary_logs_ptr + at, log_length + half / (1 + half / _MOST_LIFT) * LOG2E)
        tl.store(logit_spreads_ptr + at, of_logits)
        if centred_ptr is not None:
            centre = tl.load(
                moments_of(moments_ptr, local_head, BLOCK_N, pad) + pad * pad + channels
            )
            tl.store(centred_ptr + at * pad + channels, narrowed(k_mean - centre, tl.bfloat16))
        if v_ptr is not None:
            dv = _deviations(v_rows, shares, v_mean)
            of_values = _deviation(dv * dv, shares)
            tl.store(value_spreads_ptr + at, of_values)
            if pieces > 1:
                v_piece = load_rows(v, tokens, None, columns, FORM.dim_v)
                dv = _deviations(v_piece, shares, tl.load(v_means_ptr + at * FORM.pad_v + columns))
            counted = (of_logits > LEAST_SPREAD) & (of_values > LEAST_SPREAD)
            dk = tl.where(counted, dk * (shares / of_logits)[:, None], 0.0)
            dv = tl.where(counted, dv * (1 / of_values), 0.0)
            slope = dot(narrowed(dk, tl.bfloat16).T, narrowed(dv, tl.bfloat16), slope)
    if v_ptr is not None:
        slopes_ptr += program.to(tl.int64) * (pad * FORM.pad_v)
        tl.store(slopes_ptr + channels[:, None] * FORM.pad_v + columns[None, :], slope)


@kernel(triton.jit)
def pool_kernel(
    slopes_ptr: tl.tensor,
    logit_spreads_ptr: tl.tensor,
    value_spreads_ptr: tl.tensor,
    slope_ptr: tl.tensor,
    blocks: tl.tensor,
    lanes: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """Turn the lanes' sums into each head's mean, in an order that no other head affects."""
    size: tl.constexpr = FORM.pad * FORM.pad_v
    head = (tl.program_id(0) // (size // POOLED)).to(tl.int64)
    index = tl.arange(0, POOLED)
    counted = tl.zeros([POOLED], tl.float32)
    for first in range(0, blocks, POOLED):
        at, exists = head * blocks + first + index, first + index < blocks
        of_logits = tl.load(logit_spreads_ptr + at, exists, 0.0)
        of_values = tl.load(value_spreads_ptr + at, exists, 0.0)
        counted += (tl.minimum(of_logits, of_values) > LEAST_SPREAD).to(tl.float32)
    entries = tl.program_id(0) % (size // POOLED) * POOLED + index
    total = tl.zeros([POOLED], tl.float32)
    for first in range(0, lanes, 8):
        some = first + tl.arange(0, 8)[:, None]
        total += tl.sum(
            tl.load(slopes_ptr + (head * lanes + some) * size + entries, some < lanes, 0.0), 0
        )
    mean = total / tl.maximum(tl.sum(counted, 0), 1.0)
    tl.store(slope_ptr + head * size + entries, narrowed(mean, tl.bfloat16))


# The kernel that scores key blocks by the share that each query would give their summaries.


@triton.jit
def _load_means(
    centred_ptr: tl.tensor, logs_ptr: tl.tensor, columns: tl.tensor, blocks: tl.tensor,
    PAD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    at = tl.minimum(columns, blocks - 1)[:, None] * PAD + tl.arange(0, PAD)[None, :]
    return tl.load(centred_ptr + at), tl.load(logs_ptr + columns, columns < blocks, NEG_INF)


@kernel(triton.jit)
def rank_kernel(
    q_ptr: tl.tensor,
    q_order_ptr: tl.tensor,
    centred_ptr: tl.tensor,
    summary_logs_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    q_strides: Strides,
    scale: tl.tensor,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    FORM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A score is log2 of the L2 norm of those shares. A program has BLOCK_M queries."""
    together: tl.constexpr = BLOCK_M // BLOCK
    programs, blocks = tl.cdiv(row_count, together), tl.cdiv(keys, BLOCK)
    local_head, row = tl.program_id(0) // programs, tl.program_id(0) % programs * together
    start = (local_head // group).to(tl.int64) * blocks
    centred_ptr, logs_ptr = centred_ptr + start * FORM.pad, summary_logs_ptr + start
    places = (first_row + row) * BLOCK + tl.arange(0, BLOCK_M)
    tokens = tl.load(order_of(q_order_ptr, local_head, queries) + tl.minimum(places, queries - 1))
    matrix = head_rows(q_ptr, q_strides, first_head * group + local_head, kv_heads * group)
    q = load_rows(matrix, tokens, None, tl.arange(0, FORM.pad), FORM.dim)
    if q.dtype != tl.bfloat16:
        q = narrowed(q.to(tl.float32), tl.bfloat16)
    scale *= LOG2E

    top, total = tl.full([BLOCK_M], LOWEST, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    for first in range(0, blocks, BLOCK_N):
        means, logs = _load_means(
            centred_ptr, logs_ptr, first + tl.arange(0, BLOCK_N), blocks, FORM.pad
        )
        logits = dot(q, means.T, None) * scale + logs[None, :]
        new_top = tl.maximum(top, tl.max(logits, 1))
        added = tl.sum(tl.exp2(tl.minimum(logits - new_top[:, None], 0.0, tl.PropagateNan.ALL)), 1)
        top, total = new_top, total * tl.exp2(top - new_top) + added
    normaliser = tl.where(places < queries, 2 * (top + tl.log2(total)), -NEG_INF)

    # Transposed, so that each thread adds up the queries that it holds.
    rows = row + tl.arange(0, together)[None, :]
    scores_ptr += (local_head * row_count + rows).to(tl.int64) * list_width(blocks)
    for first in range(0, blocks, BLOCK_N):
        columns = first + tl.arange(0, BLOCK_N)
        means, logs = _load_means(centred_ptr, logs_ptr, columns, blocks, FORM.pad)
        doubled = dot(means, q.T, None) * (2 * scale) + 2 * logs[:, None]
        squares = tl.exp2(tl.minimum(doubled - normaliser[None, :], 0.0, tl.PropagateNan.ALL))
        scores = tl.log2(tl.sum(squares.reshape(BLOCK_N, together, BLOCK), 2) + 1e-37) / 2
        tl.store(
            scores_ptr + columns[:, None], scores, (columns < blocks)[:, None] & (rows < row_count)
        )


# The kernel that adds to the output how far each query draws its summaries' values.


@kernel(triton.jit)
def tilt_kernel(
    q_ptr: tl.tensor,
    q_order_ptr: tl.tensor,
    slope_ptr: tl.tensor,
    mean_spreads_ptr: tl.tensor,
    summary_shares_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_strides: Strides,
    out_strides: Strides,
    scale: tl.tensor,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    FORM: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """One program for each row of the block list. A dot takes PIECE channels of q."""
    row, local_head = tl.program_id(0).to(tl.int64), tl.program_id(0) // row_count
    head, heads = first_head * group + local_head, kv_heads * group
    places = (first_row + tl.program_id(0) % row_count) * BLOCK + tl.arange(0, BLOCK)
    tokens = tl.load(order_of(q_order_ptr, local_head, queries) + tl.minimum(places, queries - 1))
    shares = tl.load(summary_shares_ptr + row * BLOCK + tl.arange(0, BLOCK))
    of_logits, of_values = (
        tl.load(mean_spreads_ptr + 2 * row),
        tl.load(mean_spreads_ptr + 2 * row + 1),
    )
    slope_ptr += (local_head // group).to(tl.int64) * (FORM.pad * FORM.pad_v)
    columns, matrix = tl.arange(0, FORM.pad_v), head_rows(q_ptr, q_strides, head, heads)
    pad_v: tl.constexpr = FORM.pad_v
    pull = tl.zeros([BLOCK, pad_v], tl.float32)
    for piece in range(0, FORM.pad, PIECE):
        channels = piece + tl.arange(0, PIECE)
        q = load_rows(matrix, tokens, None, channels, FORM.dim)
        if q.dtype != tl.bfloat16:
            q = narrowed(q.to(tl.float32), tl.bfloat16)
        pull = dot(q, tl.load(slope_ptr + channels[:, None] * pad_v + columns[None, :]), pull)
    pull *= of_logits * scale
    size = shares * of_values * tl.rsqrt(1 + tl.sum(pull * pull, 1))

    matrix = head_rows(out_ptr, out_strides, head, heads)
    out = load_rows(matrix, tokens, places < queries, columns, FORM.dim_v).to(tl.float32)
    out += finite(pull * size[:, None])
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    if dtype.is_fp16():
        out = tl.clamp(out, -65504.0, 65504.0, tl.PropagateNan.ALL)
    store_rows(matrix, tokens, places < queries, columns, FORM.dim_v, narrowed(out, dtype))
