"""The kernels that give each query and key a few features, in which like tokens are near.

A KV head has two sides, its queries' and its keys'. Each has a table of moments, with a row of
the covariance for each channel and then the mean, and a basis of [channels, FEATURES].
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import NEG_INF, dot, finite, narrowed, row_size_bits
from torchattn_ops.common.device.rows import Rows, Strides, head_rows, load_rows, moved
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.sparse import blocks
from torchattn_ops.ops.sparse.program import BLOCK

FEATURES = tl.constexpr(blocks.FEATURES)
QUERIES, BLOCK_N = tl.constexpr(0), tl.constexpr(1)  # the sides
STRIP = tl.constexpr(32)  # rows of a covariance that one program computes
_OUTLIER_BITS = tl.constexpr(blocks.OUTLIER_BITS)
_SAMPLE, _GOLDEN = tl.constexpr(blocks.SAMPLE), tl.constexpr(blocks.GOLDEN)


@triton.jit
def moments_of(ptr: tl.tensor, head: tl.tensor, side: tl.tensor, PAD: tl.constexpr) -> tl.tensor:
    return ptr + (tl.cast(head, tl.int64) * 2 + side) * ((PAD + 1) * PAD)


@triton.jit
def scattered(index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Numbers in [0, count) that spread evenly, for indices from 0 on."""
    return ((index.to(tl.int64) * _GOLDEN & 0xFFFFFFFF) * count >> 32).to(tl.int32)


class Side(NamedTuple):
    matrix: Rows  # of its first head
    head_stride: tl.tensor
    heads: tl.tensor
    tokens: tl.tensor
    mask_ptr: tl.tensor  # each token's bias, or None


@triton.jit
def _sample(side: Side, first: tl.tensor, channels: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    """BLOCK tokens of the sample, and which of them are not hidden."""
    index = first + tl.arange(0, BLOCK)
    tokens = scattered(index, side.tokens)
    counted = tokens >= 0
    if side.mask_ptr is not None:
        counted = tl.load(side.mask_ptr + tokens) != NEG_INF
    matrix = moved(side.matrix, (index % side.heads).to(tl.int64)[:, None] * side.head_stride)
    return finite(load_rows(matrix, tokens, counted, channels, DIM).to(tl.float32)), counted


@triton.jit
def _largest_binade(side: Side, FORM: tl.constexpr) -> tl.tensor:
    """The highest exponent that a token of the sample may have, and count."""
    counts = tl.zeros([256], tl.int32)
    for first in range(0, _SAMPLE, BLOCK):
        binades = row_size_bits(_sample(side, first, tl.arange(0, FORM.pad), FORM.dim)[0]) >> 23
        counts += tl.histogram(binades, 256, binades > 0)
    return tl.sum((2 * tl.cumsum(counts, 0) < tl.sum(counts, 0)).to(tl.int32), 0) + _OUTLIER_BITS


@triton.jit
def _counted(
    side: Side, first: tl.tensor, own: tl.tensor, largest: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """BLOCK tokens of the sample, their `own` channels, and 1 for each that counts."""
    x, is_live = _sample(side, first, tl.arange(0, FORM.pad), FORM.dim)
    weight = (is_live & (row_size_bits(x) >> 23 <= largest)).to(tl.float32)
    return x, _sample(side, first, own, FORM.dim)[0], weight[:, None]


@triton.jit
def _store_strip(side: Side, strip: tl.tensor, table_ptr: tl.tensor, FORM: tl.constexpr) -> None:
    pad: tl.constexpr = FORM.pad
    channels, own = tl.arange(0, pad), strip * STRIP + tl.arange(0, STRIP)
    mean, own_mean = tl.zeros([pad], tl.float32), tl.zeros([STRIP], tl.float32)
    count, largest = tl.zeros([], tl.float32), _largest_binade(side, FORM)
    for first in range(0, _SAMPLE, BLOCK):
        x, y, weight = _counted(side, first, own, largest, FORM)
        mean += tl.sum(x * weight, 0)
        own_mean += tl.sum(y * weight, 0)
        count += tl.sum(weight)
    count = tl.maximum(count, 1.0)
    mean, own_mean = mean / count, own_mean / count
    covariance = tl.zeros([STRIP, pad], tl.float32)
    for first in range(0, _SAMPLE, BLOCK):
        x, y, weight = _counted(side, first, own, largest, FORM)
        x, y = (x - mean[None, :]) * weight, y - own_mean[None, :]
        covariance = dot(narrowed(y, tl.bfloat16).T, narrowed(x, tl.bfloat16), covariance)
    tl.store(table_ptr + own[:, None] * pad + channels[None, :], covariance / count)
    tl.store(table_ptr + pad * pad + own, own_mean)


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
    FORM: tl.constexpr,
) -> None:
    """One program for each strip of each side of each KV head."""
    strips: tl.constexpr = FORM.pad // STRIP
    local_head, side = tl.program_id(0) // strips // 2, tl.program_id(0) // strips % 2
    head, strip = first_head + local_head, tl.program_id(0) % strips
    table_ptr = moments_of(moments_ptr, local_head, side, FORM.pad)
    if side == QUERIES:
        q = head_rows(q_ptr, q_strides, head * group, kv_heads * group)
        _store_strip(Side(q, q_strides.head, group, queries, None), strip, table_ptr, FORM)
    else:
        k = head_rows(k_ptr, k_strides, head, kv_heads)
        row_ptr = None if mask_ptr is None else mask_ptr + (head // kv_heads).to(tl.int64) * keys
        _store_strip(Side(k, 0, 1, keys, row_ptr), strip, table_ptr, FORM)


@kernel(triton.jit)
def basis_kernel(moments_ptr: tl.tensor, bases_ptr: tl.tensor, PAD: tl.constexpr) -> None:
    """One program for each side of each KV head: a pivoted Cholesky factor of the other side's."""
    head, side = tl.program_id(0) // 2, tl.program_id(0) % 2
    metric_ptr, channels = moments_of(moments_ptr, head, 1 - side, PAD), tl.arange(0, PAD)
    variance = tl.load(moments_of(moments_ptr, head, side, PAD) + channels * (PAD + 1))
    # Softmax does not see the keys' mean, but it does see the queries'.
    mean = tl.load(
        metric_ptr + PAD * PAD + channels, channels < tl.where(side == BLOCK_N, PAD, 0), 0.0
    )
    whole = tl.load(metric_ptr + channels * (PAD + 1)) + mean * mean
    left, basis, columns = whole, tl.zeros([FEATURES, PAD], tl.float32), tl.arange(0, FEATURES)
    for column in range(FEATURES):
        left = tl.where(left > 1e-5 * whole, left, 0.0)
        pivot = tl.minimum(tl.argmax(finite(left * variance), 0), PAD - 1)
        row = tl.load(metric_ptr + pivot * PAD + channels)
        row += mean * tl.load(metric_ptr + PAD * PAD + pivot)
        found = tl.sum(tl.where((channels == pivot)[None, :], basis, 0.0), 1)
        row -= tl.sum(basis * found[:, None], 0)
        size = tl.sum(tl.where(channels == pivot, left, 0.0), 0)
        row = tl.where(size > 0, row * tl.rsqrt(size), 0.0)
        basis = tl.where((columns == column)[:, None], row[None, :], basis)
        left -= row * row
    bases_ptr += tl.program_id(0).to(tl.int64) * (PAD * FEATURES)
    at = channels[None, :] * FEATURES + columns[:, None]
    tl.store(bases_ptr + at, narrowed(basis, tl.bfloat16))


@triton.jit
def _features(
    matrix: Rows, rows: tl.tensor, tokens: tl.tensor, table_ptr: tl.tensor, basis_ptr: tl.tensor,
    FORM: tl.constexpr, PIECE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    features = tl.zeros([BLOCK, FEATURES], tl.float32)
    for piece in range(0, FORM.pad, PIECE):
        channels = piece + tl.arange(0, PIECE)
        x = load_rows(matrix, rows, rows < tokens, channels, FORM.dim).to(tl.float32)
        x -= tl.load(table_ptr + FORM.pad * FORM.pad + channels)[None, :]
        basis = tl.load(basis_ptr + channels[:, None] * FEATURES + tl.arange(0, FEATURES)[None, :])
        features = dot(narrowed(x, tl.bfloat16), basis, features)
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
    FORM: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """One program for each block of Q's heads, and then of K's. It also starts their orders.

    A hidden key's features are infinite.
    """
    program, places = tl.program_id(0), tl.arange(0, BLOCK)
    q_blocks, k_blocks = tl.cdiv(queries, BLOCK), tl.cdiv(keys, BLOCK)
    past = program - head_count * group * q_blocks
    side = (past >= 0).to(tl.int32)
    local_head = tl.where(past < 0, program // q_blocks // group, past // k_blocks)
    rows = tl.where(past < 0, program % q_blocks, past % k_blocks) * BLOCK + places
    table_ptr = moments_of(moments_ptr, local_head, side, FORM.pad)
    basis_ptr = bases_ptr + (local_head.to(tl.int64) * 2 + side) * (FORM.pad * FEATURES)
    if past < 0:
        q = head_rows(q_ptr, q_strides, first_head * group + program // q_blocks, kv_heads * group)
        features = _features(q, rows, queries, table_ptr, basis_ptr, FORM, PIECE)
        order = (rows + query_rotation) % queries
    else:
        k = head_rows(k_ptr, k_strides, first_head + local_head, kv_heads)
        features = _features(k, rows, keys, table_ptr, basis_ptr, FORM, PIECE)
        if mask_ptr is not None:
            start = ((first_head + local_head) // kv_heads).to(tl.int64) * keys
            bias = tl.load(mask_ptr + start + rows, rows < keys, 0.0)
            features = tl.where((bias == NEG_INF)[:, None], -NEG_INF, features)
        order = (rows + key_rotation) % keys
    first = program.to(tl.int64) * BLOCK
    at = places[:, None] * FEATURES + tl.arange(0, FEATURES)[None, :]
    tl.store(features_ptr + first * FEATURES + at, narrowed(features, tl.bfloat16))
    tl.store(order_ptr + first + places, order)
    tl.store(spare_order_ptr + first + places, order)
