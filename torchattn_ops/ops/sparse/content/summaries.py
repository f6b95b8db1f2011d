"""The kernels that measure how keys and values spread within their blocks, and that use it.

A block's *summary* is its mean key and value, which stand in for it where it is not attended to
exactly. For each block, the *spreads* are the deviation of a usual query's logits and that of the
values. For each head, the *slope* is the regression of the values on the keys, each in units of its
block's spread. `rank_kernel` scores the blocks, and `tilt_kernel` corrects the output.
"""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import (
    LOG2E,
    LOWEST,
    NEG_INF,
    dot,
    finite_or_zero,
    round_to,
)
from torchattn_ops.common.device.rows import Strides, head_matrix, load_rows, store_rows
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.sparse import blocks
from torchattn_ops.ops.sparse.content.features import K_SIDE, Q_SIDE, moments_of
from torchattn_ops.ops.sparse.program import BLOCK, list_width, order_of

LEAST_SPREAD = tl.constexpr(blocks.LEAST_SPREAD)
POOLED = tl.constexpr(512)  # entries of a slope that one program adds up
_MOST_LIFT, _MOST_SPREAD = tl.constexpr(blocks.MOST_LIFT), tl.constexpr(blocks.MOST_SPREAD)


@triton.jit
def _rows_at(
    table_ptr: tl.tensor, at: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Point at some columns of a table that has a row of WIDTH entries for each block."""
    return table_ptr + at[:, None] * WIDTH + columns[None, :]


@triton.jit
def _deviations(rows: tl.tensor, roots: tl.tensor, means: tl.tensor) -> tl.tensor:
    """Return [blocks, BLOCK, channels]: each row less its mean, times the root of its weight."""
    x = rows.reshape(means.shape[0], BLOCK, means.shape[1]).to(tl.float32)
    return (x - means[:, None, :]) * roots[:, :, None]


@triton.jit
def _deviation(squares: tl.tensor) -> tl.tensor:
    """Return the root of each block's sum of squares, or 0 if it is huge or NaN."""
    deviation = tl.sqrt(tl.sum(squares.reshape(squares.shape[0], BLOCK * squares.shape[2]), 1))
    return tl.where(deviation < _MOST_SPREAD, deviation, 0.0)


@triton.jit
def _operand(x: tl.tensor, counted: tl.tensor) -> tl.tensor:
    """Return the blocks' rows in bf16, one block after another, or zeros unless `counted`."""
    x = round_to(tl.where(counted[:, None, None], x, 0.0), tl.bfloat16)
    return x.reshape(x.shape[0] * BLOCK, x.shape[2])


@kernel(triton.jit)
def spread_kernel(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    k_order_ptr: tl.tensor,
    rel_weights_ptr: tl.tensor,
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
    FMT: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> None:
    """Measure each block's spreads, and sum the slope over the blocks.

    Grid: for each KV head, `lanes` programs for each CHUNK of the slope's columns. The lanes take
    turns at TOGETHER blocks. With dk and dv a block's keys and values less their means, they write:

    - logit_spreads = scale * sqrt(mean(dk^2) . mean(q^2)), and value_spreads = sqrt(mean(|dv|^2)).
    - summary_logs = log2(keys in the block) + the lift, which is about logit_spread^2 / 2 nats,
      because a block's mean weight is above the weight of its mean. All three are fp32
      [heads, blocks].
    - slopes: bf16 [heads, lanes, block_d, block_dv], the sum of mean(dk.T @ dv) over both spreads.
    - centred: bf16 [heads, blocks, block_d], K's block means less the head's mean; or None.

    Without `v_ptr`, only the keys are measured.
    """
    block_d: tl.constexpr = FMT.block_d
    chunks: tl.constexpr = 1 if v_ptr is None else FMT.block_dv // CHUNK
    program, chunk = tl.program_id(0) // chunks, tl.program_id(0) % chunks
    local_head, blocks = program // lanes, tl.cdiv(keys, BLOCK)
    channels, columns = tl.arange(0, block_d), chunk * CHUNK + tl.arange(0, CHUNK)
    q_moments = moments_of(moments_ptr, local_head, Q_SIDE, block_d)
    q_mean = tl.load(q_moments + block_d * block_d + channels)
    power = (tl.load(q_moments + channels * (block_d + 1)) + q_mean * q_mean) * (scale * scale)
    k = head_matrix(k_ptr, k_strides, first_head + local_head, kv_heads)
    order_ptr = order_of(k_order_ptr, local_head, keys)
    slope = tl.zeros([block_d, CHUNK], tl.float32)
    for first in tl.range(program % lanes * TOGETHER, blocks, lanes * TOGETHER, num_stages=STAGES):
        block, offsets = first + tl.arange(0, TOGETHER), tl.arange(0, BLOCK)
        exists, block = block < blocks, tl.minimum(block, blocks - 1)
        at = local_head.to(tl.int64) * blocks + block
        positions = first * BLOCK + tl.arange(0, TOGETHER * BLOCK)
        tokens = tl.load(order_ptr + tl.minimum(positions, keys - 1))
        if rel_weights_ptr is None:
            length = tl.minimum(keys - block * BLOCK, BLOCK).to(tl.float32)
            roots = tl.where(offsets[None, :] < length[:, None], tl.rsqrt(length)[:, None], 0.0)
            log_length = tl.log2(length)
            seen = None  # the rows past the end repeat the last key
        else:
            rel_weights = tl.load(_rows_at(rel_weights_ptr, at, offsets, BLOCK))
            roots = tl.sqrt(rel_weights / tl.maximum(tl.sum(rel_weights, 1), 1.0)[:, None])
            log_length = tl.load(log_lengths_ptr + at)
            seen = (rel_weights > 0).reshape(TOGETHER * BLOCK)
        k_rows = load_rows(k, tokens, seen, channels, FMT.dim)
        k_mean = tl.load(_rows_at(k_means_ptr, at, channels, block_d))
        if v_ptr is not None:
            v = head_matrix(v_ptr, v_strides, first_head + local_head, kv_heads)
            v_rows = load_rows(v, tokens, seen, tl.arange(0, FMT.block_dv), FMT.dim_v)
            v_mean = tl.load(_rows_at(v_means_ptr, at, tl.arange(0, FMT.block_dv), FMT.block_dv))
        dk = _deviations(k_rows, roots, k_mean)
        logit_spread = _deviation(dk * dk * power[None, None, :])
        dk = _operand(dk, logit_spread > LEAST_SPREAD)
        half = logit_spread * logit_spread / 2
        tl.store(summary_logs_ptr + at, log_length + half / (1 + half / _MOST_LIFT) * LOG2E, exists)
        tl.store(logit_spreads_ptr + at, logit_spread, exists)
        if centred_ptr is not None:
            centre = tl.load(
                moments_of(moments_ptr, local_head, K_SIDE, block_d) + block_d * block_d + channels
            )
            centred = round_to(k_mean - centre[None, :], tl.bfloat16)
            tl.store(_rows_at(centred_ptr, at, channels, block_d), centred, exists[:, None])
        if v_ptr is not None:
            dv = _deviations(v_rows, roots, v_mean)
            value_spread = _deviation(dv * dv)
            tl.store(value_spreads_ptr + at, value_spread, exists)
            if chunks > 1:
                v_piece = load_rows(v, tokens, seen, columns, FMT.dim_v)
                piece_mean = tl.load(_rows_at(v_means_ptr, at, columns, FMT.block_dv))
                dv = _deviations(v_piece, roots, piece_mean)
            counted = exists & (logit_spread > LEAST_SPREAD) & (value_spread > LEAST_SPREAD)
            dv *= (1 / (logit_spread * value_spread))[:, None, None]
            slope = dot(dk.T, _operand(dv, counted), slope)
    if v_ptr is not None:
        slopes_ptr += program.to(tl.int64) * (block_d * FMT.block_dv)
        tl.store(
            slopes_ptr + channels[:, None] * FMT.block_dv + columns[None, :],
            round_to(slope, tl.bfloat16),
        )


@kernel(triton.jit)
def pool_kernel(
    slopes_ptr: tl.tensor,
    logit_spreads_ptr: tl.tensor,
    value_spreads_ptr: tl.tensor,
    slope_ptr: tl.tensor,
    blocks: tl.tensor,
    lanes: tl.tensor,
    FMT: tl.constexpr,
) -> None:
    """Compute `slope = sum(slopes over lanes) / blocks that have a spread`, for each KV head.

    Grid: one program for each POOLED entries of slope, which is bf16 [heads, block_d, block_dv].
    The order of the sum does not depend on the other heads.
    """
    size: tl.constexpr = FMT.block_d * FMT.block_dv
    head = (tl.program_id(0) // (size // POOLED)).to(tl.int64)
    index = tl.arange(0, POOLED)
    counted = tl.zeros([POOLED], tl.float32)
    for first in range(0, blocks, POOLED):
        at, exists = head * blocks + first + index, first + index < blocks
        logit_spread = tl.load(logit_spreads_ptr + at, exists, 0.0)
        value_spread = tl.load(value_spreads_ptr + at, exists, 0.0)
        counted += (tl.minimum(logit_spread, value_spread) > LEAST_SPREAD).to(tl.float32)
    entries = tl.program_id(0) % (size // POOLED) * POOLED + index
    total = tl.zeros([POOLED], tl.float32)
    for first in range(0, lanes, 8):
        some = first + tl.arange(0, 8)[:, None]
        total += tl.sum(
            tl.load(slopes_ptr + (head * lanes + some) * size + entries, some < lanes, 0.0).to(
                tl.float32
            ),
            0,
        )
    mean = total / tl.maximum(tl.sum(counted, 0), 1.0)
    tl.store(slope_ptr + head * size + entries, round_to(mean, tl.bfloat16))


@triton.jit
def _load_means(
    centred_ptr: tl.tensor,
    logs_ptr: tl.tensor,
    columns: tl.tensor,
    blocks: tl.tensor,
    BLOCK_D: tl.constexpr,
) -> tl.tuple:
    """Load some blocks' centred mean keys, and their `summary_logs`: -inf past the end."""
    at = tl.minimum(columns, blocks - 1)[:, None] * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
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
    FMT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Score key blocks by the weight that each single query would give their summaries.

    With p = softmax(scale * q @ centred.T + summary_logs) over the key blocks, a score is log2 of
    the L2 norm of p over a query block. Grid: one program for each BLOCK_M queries of each head's
    `row_count` query blocks. scores is fp32 [heads * row_count, list_width].
    """
    together: tl.constexpr = BLOCK_M // BLOCK
    programs, blocks = tl.cdiv(row_count, together), tl.cdiv(keys, BLOCK)
    local_head, row = tl.program_id(0) // programs, tl.program_id(0) % programs * together
    start = (local_head // group).to(tl.int64) * blocks
    centred_ptr, logs_ptr = centred_ptr + start * FMT.block_d, summary_logs_ptr + start
    positions = (first_row + row) * BLOCK + tl.arange(0, BLOCK_M)
    tokens = tl.load(
        order_of(q_order_ptr, local_head, queries) + tl.minimum(positions, queries - 1)
    )
    matrix = head_matrix(q_ptr, q_strides, first_head * group + local_head, kv_heads * group)
    q = load_rows(matrix, tokens, None, tl.arange(0, FMT.block_d), FMT.dim)
    if q.dtype != tl.bfloat16:
        q = round_to(q.to(tl.float32), tl.bfloat16)
    scale *= LOG2E

    top, total = tl.full([BLOCK_M], LOWEST, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    for first in range(0, blocks, BLOCK_N):
        means, logs = _load_means(
            centred_ptr, logs_ptr, first + tl.arange(0, BLOCK_N), blocks, FMT.block_d
        )
        logits = dot(q, means.T, None) * scale + logs[None, :]
        new_top = tl.maximum(top, tl.max(logits, 1))
        added = tl.sum(tl.exp2(tl.minimum(logits - new_top[:, None], 0.0, tl.PropagateNan.ALL)), 1)
        top, total = new_top, total * tl.exp2(top - new_top) + added
    normaliser = tl.where(positions < queries, 2 * (top + tl.log2(total)), -NEG_INF)

    # Transposed, so that each thread adds up the queries that it holds.
    rows = row + tl.arange(0, together)[None, :]
    scores_ptr += (local_head * row_count + rows).to(tl.int64) * list_width(blocks)
    for first in range(0, blocks, BLOCK_N):
        columns = first + tl.arange(0, BLOCK_N)
        means, logs = _load_means(centred_ptr, logs_ptr, columns, blocks, FMT.block_d)
        doubled = dot(means, q.T, None) * (2 * scale) + 2 * logs[:, None]
        squares = tl.exp2(tl.minimum(doubled - normaliser[None, :], 0.0, tl.PropagateNan.ALL))
        scores = tl.log2(tl.sum(squares.reshape(BLOCK_N, together, BLOCK), 2) + 1e-37) / 2
        tl.store(
            scores_ptr + columns[:, None], scores, (columns < blocks)[:, None] & (rows < row_count)
        )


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
    FMT: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Correct the output, since a query favours some keys of a summarised block over others.

    With shift = scale * logit_spread * (q @ slope), it adds `share * value_spread * shift / sqrt(1
    + |shift|^2)`. Grid: one program for each row of the block list.

    - summary_shares: fp32 [rows, BLOCK], the share of each query's weight that summaries took.
    - mean_spreads: fp32 [rows, 2], the mean logit spread and value spread of those summaries.
    - q, out: [B, H, queries, D], read through q_order.
    """
    row, local_head = tl.program_id(0).to(tl.int64), tl.program_id(0) // row_count
    head, heads = first_head * group + local_head, kv_heads * group
    positions = (first_row + tl.program_id(0) % row_count) * BLOCK + tl.arange(0, BLOCK)
    tokens = tl.load(
        order_of(q_order_ptr, local_head, queries) + tl.minimum(positions, queries - 1)
    )
    shares = tl.load(summary_shares_ptr + row * BLOCK + tl.arange(0, BLOCK))
    logit_spread = tl.load(mean_spreads_ptr + 2 * row)
    value_spread = tl.load(mean_spreads_ptr + 2 * row + 1)
    slope_ptr += (local_head // group).to(tl.int64) * (FMT.block_d * FMT.block_dv)
    columns, matrix = tl.arange(0, FMT.block_dv), head_matrix(q_ptr, q_strides, head, heads)
    block_dv: tl.constexpr = FMT.block_dv
    shift = tl.zeros([BLOCK, block_dv], tl.float32)
    for chunk in range(0, FMT.block_d, CHUNK):
        channels = chunk + tl.arange(0, CHUNK)
        q = load_rows(matrix, tokens, None, channels, FMT.dim)
        if q.dtype != tl.bfloat16:
            q = round_to(q.to(tl.float32), tl.bfloat16)
        shift = dot(q, tl.load(slope_ptr + channels[:, None] * block_dv + columns[None, :]), shift)
    shift *= logit_spread * scale
    size = shares * value_spread * tl.rsqrt(1 + tl.sum(shift * shift, 1))

    matrix = head_matrix(out_ptr, out_strides, head, heads)
    out = load_rows(matrix, tokens, positions < queries, columns, FMT.dim_v).to(tl.float32)
    out += finite_or_zero(shift * size[:, None])
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    if dtype.is_fp16():
        out = tl.clamp(out, -65504.0, 65504.0, tl.PropagateNan.ALL)
    store_rows(matrix, tokens, positions < queries, columns, FMT.dim_v, round_to(out, dtype))
