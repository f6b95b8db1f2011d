"""The kernels that project each query and key to a few features, in which similar tokens are near.

A KV head has two *sides*, its queries and its keys. Each side has a table of moments, with a row of
the covariance for each channel and then the mean, and a basis of [channels, FEATURES].
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import (
    NEG_INF,
    dot,
    finite_or_zero,
    round_to,
    row_absmax_bits,
)
from torchattn_ops.common.device.rows import Matrix, Strides, head_matrix, load_rows, offset_by
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.sparse import blocks
from torchattn_ops.ops.sparse.program import BLOCK

FEATURES = tl.constexpr(blocks.FEATURES)
Q_SIDE, K_SIDE = tl.constexpr(0), tl.constexpr(1)  # the sides
STRIP = tl.constexpr(32)  # rows of a covariance that one program computes
_OUTLIER_BITS = tl.constexpr(blocks.OUTLIER_BITS)
_SAMPLE, _GOLDEN = tl.constexpr(blocks.SAMPLE), tl.constexpr(blocks.GOLDEN)


@triton.jit
def moments_of(
    ptr: tl.tensor, head: tl.tensor, side: tl.tensor, BLOCK_D: tl.constexpr
) -> tl.tensor:
    """Point at the [BLOCK_D + 1, BLOCK_D] table of moments of one side of a KV head."""
    return ptr + (tl.cast(head, tl.int64) * 2 + side) * ((BLOCK_D + 1) * BLOCK_D)


@triton.jit
def scattered(index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Map the indices 0, 1, 2... to numbers that spread evenly over [0, count)."""
    return ((index.to(tl.int64) * _GOLDEN & 0xFFFFFFFF) * count >> 32).to(tl.int32)


class Side(NamedTuple):
    """The tokens of one side of a KV head: the query heads of its GQA group, or its keys."""

    matrix: Matrix  # the first head
    head_stride: tl.tensor
    heads: tl.tensor
    tokens: tl.tensor
    mask_ptr: tl.tensor  # each token's bias, or None


@triton.jit
def _sample(side: Side, index: tl.tensor, channels: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    """Load the tokens of the sample at `index`. Also returns which are not hidden."""
    tokens = scattered(index, side.tokens)
    counted = tokens >= 0
    if side.mask_ptr is not None:
        counted = tl.load(side.mask_ptr + tokens) != NEG_INF
    matrix = offset_by(side.matrix, (index % side.heads).to(tl.int64)[:, None] * side.head_stride)
    return finite_or_zero(load_rows(matrix, tokens, counted, channels, DIM).to(tl.float32)), counted


@triton.jit
def _largest_binade(side: Side, FMT: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """Return the highest exponent that a sampled token may have without being an outlier."""
    counts = tl.zeros([256], tl.int32)
    for first in range(0, _SAMPLE, ROWS):
        x, _ = _sample(side, first + tl.arange(0, ROWS), tl.arange(0, FMT.block_d), FMT.dim)
        binades = row_absmax_bits(x) >> 23
        counts += tl.histogram(binades, 256, binades > 0)
    return tl.sum((2 * tl.cumsum(counts, 0) < tl.sum(counts, 0)).to(tl.int32), 0) + _OUTLIER_BITS


@triton.jit
def _counted(
    side: Side, index: tl.tensor, own: tl.tensor, largest: tl.tensor, FMT: tl.constexpr
) -> tl.tuple:
    """Return some sampled tokens, their `own` channels, and 1 unless hidden or an outlier."""
    x, is_live = _sample(side, index, tl.arange(0, FMT.block_d), FMT.dim)
    weight = (is_live & (row_absmax_bits(x) >> 23 <= largest)).to(tl.float32)
    return x, _sample(side, index, own, FMT.dim)[0], weight[:, None]


@triton.jit
def _store_strip(
    side: Side, strip: tl.tensor, table_ptr: tl.tensor, FMT: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """Store STRIP rows of a side's covariance, and those channels' means."""
    block_d: tl.constexpr = FMT.block_d
    channels, own = tl.arange(0, block_d), strip * STRIP + tl.arange(0, STRIP)
    mean, own_mean = tl.zeros([block_d], tl.float32), tl.zeros([STRIP], tl.float32)
    count, largest = tl.zeros([], tl.float32), _largest_binade(side, FMT, ROWS)
    for first in range(0, _SAMPLE, ROWS):
        x, y, weight = _counted(side, first + tl.arange(0, ROWS), own, largest, FMT)
        mean += tl.sum(x * weight, 0)
        own_mean += tl.sum(y * weight, 0)
        count += tl.sum(weight)
    count = tl.maximum(count, 1.0)
    mean, own_mean = mean / count, own_mean / count
    covariance = tl.zeros([STRIP, block_d], tl.float32)
    for first in range(0, _SAMPLE, ROWS):
        x, y, weight = _counted(side, first + tl.arange(0, ROWS), own, largest, FMT)
        x, y = (x - mean[None, :]) * weight, y - own_mean[None, :]
        covariance = dot(round_to(y, tl.bfloat16).T, round_to(x, tl.bfloat16), covariance)
    tl.store(table_ptr + own[:, None] * block_d + channels[None, :], covariance / count)
    tl.store(table_ptr + block_d * block_d + own, own_mean)


@kernel(triton.jit)
def covariance_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    q_strides: Strides,
    k_strides: Strides,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    FMT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Estimate the mean and the covariance of Q and of K, from a sample of their tokens.

    Grid: one program for each STRIP channels of each side of each KV head of the pass. q and k are
    [B, H, T, D], mask is fp32 [B, keys] or None, and moments is fp32
    [heads, 2, block_d + 1, block_d]. An iteration takes ROWS tokens of the sample.
    """
    strips: tl.constexpr = FMT.block_d // STRIP
    local_head, side = tl.program_id(0) // strips // 2, tl.program_id(0) // strips % 2
    head, strip = first_head + local_head, tl.program_id(0) % strips
    table_ptr = moments_of(moments_ptr, local_head, side, FMT.block_d)
    if side == Q_SIDE:
        q = head_matrix(q_ptr, q_strides, head * group, kv_heads * group)
        _store_strip(Side(q, q_strides.head, group, queries, None), strip, table_ptr, FMT, ROWS)
    else:
        k = head_matrix(k_ptr, k_strides, head, kv_heads)
        row_ptr = None if mask_ptr is None else mask_ptr + (head // kv_heads).to(tl.int64) * keys
        _store_strip(Side(k, 0, 1, keys, row_ptr), strip, table_ptr, FMT, ROWS)


@kernel(triton.jit)
def basis_kernel(moments_ptr: tl.tensor, bases_ptr: tl.tensor, BLOCK_D: tl.constexpr) -> None:
    """Find each side's basis L, a pivoted Cholesky factor of the other side's second moments M.

    As L @ L.T approximates M, tokens are near in features if their logits are near. Grid: one
    program for each side of each KV head. bases is bf16 [heads, 2, BLOCK_D, FEATURES].
    """
    head, side = tl.program_id(0) // 2, tl.program_id(0) % 2
    metric_ptr, channels = moments_of(moments_ptr, head, 1 - side, BLOCK_D), tl.arange(0, BLOCK_D)
    variance = tl.load(moments_of(moments_ptr, head, side, BLOCK_D) + channels * (BLOCK_D + 1))
    # The softmax ignores the keys' mean but not the queries', so only the keys' metric has one.
    mean = tl.load(
        metric_ptr + BLOCK_D * BLOCK_D + channels,
        channels < tl.where(side == K_SIDE, BLOCK_D, 0),
        0.0,
    )
    diagonal = tl.load(metric_ptr + channels * (BLOCK_D + 1)) + mean * mean
    left = diagonal
    basis = tl.zeros([FEATURES, BLOCK_D], tl.float32)
    columns = tl.arange(0, FEATURES)
    for column in range(FEATURES):
        left = tl.where(left > 1e-5 * diagonal, left, 0.0)
        pivot = tl.minimum(tl.argmax(finite_or_zero(left * variance), 0), BLOCK_D - 1)
        row = tl.load(metric_ptr + pivot * BLOCK_D + channels)
        row += mean * tl.load(metric_ptr + BLOCK_D * BLOCK_D + pivot)
        found = tl.sum(tl.where((channels == pivot)[None, :], basis, 0.0), 1)
        row -= tl.sum(basis * found[:, None], 0)
        size = tl.sum(tl.where(channels == pivot, left, 0.0), 0)
        row = tl.where(size > 0, row * tl.rsqrt(size), 0.0)
        basis = tl.where((columns == column)[:, None], row[None, :], basis)
        left -= row * row
    bases_ptr += tl.program_id(0).to(tl.int64) * (BLOCK_D * FEATURES)
    at = channels[None, :] * FEATURES + columns[:, None]
    tl.store(bases_ptr + at, round_to(basis, tl.bfloat16))


@triton.jit
def _features(
    matrix: Matrix,
    rows: tl.tensor,
    tokens: tl.tensor,
    table_ptr: tl.tensor,
    basis_ptr: tl.tensor,
    FMT: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    features = tl.zeros([BLOCK, FEATURES], tl.float32)
    for chunk in range(0, FMT.block_d, CHUNK):
        channels = chunk + tl.arange(0, CHUNK)
        x = load_rows(matrix, rows, rows < tokens, channels, FMT.dim).to(tl.float32)
        x -= tl.load(table_ptr + FMT.block_d * FMT.block_d + channels)[None, :]
        basis = tl.load(basis_ptr + channels[:, None] * FEATURES + tl.arange(0, FEATURES)[None, :])
        features = dot(round_to(x, tl.bfloat16), basis, features)
    return tl.where(tl.abs(features) < 1e15, features, 0.0)  # so that no square overflows


@kernel(triton.jit)
def features_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    bases_ptr: tl.tensor,
    features_ptr: tl.tensor,
    order_ptr: tl.tensor,
    spare_order_ptr: tl.tensor,
    q_strides: Strides,
    k_strides: Strides,
    first_head: tl.tensor,
    head_count: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    query_rotation: tl.tensor,
    key_rotation: tl.tensor,
    FMT: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Compute `features = (x - mean) @ basis`, and write each head's initial order.

    Grid: one program for each block of Q's heads, and then of K's. In that order, features is bf16
    [blocks * BLOCK, FEATURES], and order and spare_order are int32 [blocks * BLOCK]. The initial
    order is the tokens rotated so that the sink comes first. A hidden key's features are infinite.
    """
    program, positions = tl.program_id(0), tl.arange(0, BLOCK)
    q_blocks, k_blocks = tl.cdiv(queries, BLOCK), tl.cdiv(keys, BLOCK)
    past = program - head_count * group * q_blocks
    side = (past >= 0).to(tl.int32)
    local_head = tl.where(past < 0, program // q_blocks // group, past // k_blocks)
    rows = tl.where(past < 0, program % q_blocks, past % k_blocks) * BLOCK + positions
    table_ptr = moments_of(moments_ptr, local_head, side, FMT.block_d)
    basis_ptr = bases_ptr + (local_head.to(tl.int64) * 2 + side) * (FMT.block_d * FEATURES)
    if past < 0:
        q = head_matrix(
            q_ptr, q_strides, first_head * group + program // q_blocks, kv_heads * group
        )
        features = _features(q, rows, queries, table_ptr, basis_ptr, FMT, CHUNK)
        order = (rows + query_rotation) % queries
    else:
        k = head_matrix(k_ptr, k_strides, first_head + local_head, kv_heads)
        features = _features(k, rows, keys, table_ptr, basis_ptr, FMT, CHUNK)
        if mask_ptr is not None:
            start = ((first_head + local_head) // kv_heads).to(tl.int64) * keys
            bias = tl.load(mask_ptr + start + rows, rows < keys, 0.0)
            features = tl.where((bias == NEG_INF)[:, None], -NEG_INF, features)
        order = (rows + key_rotation) % keys
    first = program.to(tl.int64) * BLOCK
    at = positions[:, None] * FEATURES + tl.arange(0, FEATURES)[None, :]
    tl.store(features_ptr + first * FEATURES + at, round_to(features, tl.bfloat16))
    tl.store(order_ptr + first + positions, order)
    tl.store(spare_order_ptr + first + positions, order)
