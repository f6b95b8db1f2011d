"""The indexer's first kernel, which scores the keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import NEG_INF, dot, round_to
from torchattn_ops.common.device.paging import load_channels
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.indexer import keys
from torchattn_ops.ops.indexer.program import Ranges, load_range

_MXFP4_GROUP, _SHUFFLE = tl.constexpr(keys.MXFP4_GROUP), tl.constexpr(keys.SHUFFLE)


class Shape(NamedTuple):
    """The kernel's constant SHAPE."""

    heads: int
    block_h: int  # a power of two that covers the heads
    dim: int
    block_d: int  # likewise
    q_format: str | None  # "ocp" or "fnuz" for bytes that must be decoded; None for numbers
    key_format: str | None  # the same, or "mxfp4"
    word_bytes: int  # MXFP4 is loaded so many bytes at a time
    page_size: int | None  # None without a block table
    shuffled: bool


class QueryStrides(NamedTuple):
    query: int
    head: int
    channel: int


class KeyStrides(NamedTuple):
    page: int
    row: int
    channel: int


class Strides(NamedTuple):
    row: int
    column: int


@triton.jit
def _e4m3(byte: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Decode FP8 bytes to fp32 with no FP8 instruction, by way of the middle bits of an fp16."""
    byte = byte.to(tl.uint16)
    half = ((byte + (byte & 0x80)) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
    is_nan = byte & 0x7F == 0x7F if FORMAT == "ocp" else byte == 0x80
    return tl.where(is_nan, float("nan"), half.to(tl.float32) * (256 if FORMAT == "ocp" else 128))


@triton.jit
def _in_dtype(loaded: tl.tensor, FORMAT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert to the dot's dtype, which holds every value exactly."""
    return loaded.to(DTYPE) if FORMAT is None else round_to(_e4m3(loaded, FORMAT), DTYPE)


@triton.jit
def _load_mxfp4(row_ptr: tl.tensor, live: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Load and dequantise rows, as fp32 [rows, block_d]."""
    start, wanted = row_ptr[:, None], live[:, None]
    per_word: tl.constexpr = 2 * SHAPE.word_bytes
    word, group = (
        tl.arange(0, SHAPE.block_d // per_word),
        tl.arange(0, SHAPE.block_d // _MXFP4_GROUP),
    )
    words_ptr = start.to(tl.pointer_type(tl.uint32 if SHAPE.word_bytes == 4 else tl.uint8))
    codes = tl.load(
        words_ptr + word[None, :], wanted & (word * per_word < SHAPE.dim)[None, :], 0
    ).to(tl.uint32)
    byte = tl.load(
        start + SHAPE.dim // 2 + group[None, :],
        wanted & (group * _MXFP4_GROUP < SHAPE.dim)[None, :],
        0,
    )
    for step in tl.static_range(2 if SHAPE.word_bytes == 4 else 0, -1, -1):
        codes = tl.interleave(codes, codes >> (4 << step))
    half = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True)
    values = (half * 16384).to(tl.float32).reshape(live.shape[0], group.shape[0], _MXFP4_GROUP)
    scale = tl.where(byte == 255, 0x7FC00000, tl.maximum(byte.to(tl.int32) << 23, 1 << 22)).to(
        tl.float32, bitcast=True
    )
    return (values * scale[:, :, None]).reshape(live.shape[0], SHAPE.block_d)


@triton.jit
def _load_keys(
    page_ptr: tl.tensor,
    strides: KeyStrides,
    row: tl.tensor,
    live: tl.tensor,
    SHAPE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Load a tile of keys, [BLOCK_N, block_d], with zeros where they are not `live`."""
    if SHAPE.key_format == "mxfp4":
        tile = round_to(_load_mxfp4(page_ptr + row * strides.row, live, SHAPE), DTYPE)
    else:
        channel = tl.arange(0, SHAPE.block_d)[None, :]
        wanted = live[:, None] & (channel < SHAPE.dim)
        if SHAPE.shuffled:
            offset = row // _SHUFFLE * (_SHUFFLE * SHAPE.dim) + row % _SHUFFLE * _SHUFFLE
            within = channel // _SHUFFLE * (_SHUFFLE * _SHUFFLE) + channel % _SHUFFLE
        else:
            offset, within = row * strides.row, channel.to(tl.int64) * strides.channel
        tile = _in_dtype(
            tl.load((page_ptr + offset)[:, None] + within, wanted, 0.0),
            tl.constexpr(SHAPE.key_format),
            DTYPE,
        )
    return tile


@kernel(triton.jit, pdl=True)
def indexer_score_kernel(
    q_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    table_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    q_strides: QueryStrides,
    key_strides: KeyStrides,
    weight_strides: Strides,
    start_stride: tl.tensor,
    end_stride: tl.tensor,
    scale_strides: Strides,
    table_strides: Strides,
    score_stride: tl.tensor,
    last_tile: tl.tensor,
    first_query: tl.tensor,
    length: tl.tensor,
    splits: tl.tensor,
    width: tl.tensor,
    pages: tl.tensor,
    SHAPE: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute `scores[i, j] = scales[j] * sum_h weights[i, h] * relu(q[i, h] . keys[j])`.

    Grid: `splits` programs for each tile of queries, which divide its tiles of keys among them. The
    tiles count down from `last_tile`, as a prompt's last queries have the most keys. A tile's
    BLOCK_M rows are the heads of a few of a sequence's `length` queries.

    - q: [m, heads, dim]; weights: [m, heads]; starts (or None) and ends: [m].
    - keys: [pages, page_size, dim]; scales: [pages, page_size] or None; table: [sequences, n] or
      None, and then there is one page.
    - scores: fp32 [queries from `first_query` on, width]. Only each query's range is written.
    """
    pdl_wait()
    queries: tl.constexpr = BLOCK_M // SHAPE.block_h
    tile, split = last_tile - tl.program_id(0) // splits, tl.program_id(0) % splits
    tiles = tl.cdiv(length, queries)
    sequence, first = (tile // tiles).to(tl.int64), tile % tiles * queries
    # A position past the sequence's last query repeats that one.
    position = first + tl.arange(0, queries)
    query = sequence * length + tl.minimum(position, length - 1)
    start, end = load_range(Ranges(starts_ptr, ends_ptr, start_stride, end_stride, width), query)
    end = tl.where(position < length, end, start)
    lowest = tl.min(tl.where(start < end, start, width)) // BLOCK_N
    highest = tl.max(tl.where(start < end, end, 0))
    share = tl.cdiv(tl.maximum(tl.cdiv(highest, BLOCK_N) - lowest, 0), splits)
    begin = (lowest + split * share) * BLOCK_N
    stop = tl.minimum(begin + share * BLOCK_N, highest)
    if begin < stop:
        row = tl.arange(0, BLOCK_M)
        row_query = sequence * length + tl.minimum(first + row // SHAPE.block_h, length - 1)
        head = (row % SHAPE.block_h).to(tl.int64)
        is_head = head < SHAPE.heads
        offsets = row_query * q_strides.query + head * q_strides.head
        channels = tl.arange(0, SHAPE.block_d)
        q = load_channels(q_ptr, q_strides.channel, offsets, is_head, channels, SHAPE.dim)
        q = _in_dtype(q, tl.constexpr(SHAPE.q_format), DTYPE)
        at = weights_ptr + row_query * weight_strides.row + head * weight_strides.column
        half_weights = tl.load(at, is_head, 0.0).to(tl.float32) * 0.5
        row_ptr = scores_ptr + (query - first_query) * score_stride

        for first_column in range(begin, stop, BLOCK_N):
            column = first_column + tl.arange(0, BLOCK_N)
            live, page, in_page = column < stop, 0, column.to(tl.int64)
            if table_ptr is not None:
                listed = (column // SHAPE.page_size).to(tl.int64) * table_strides.column
                page = tl.load(table_ptr + sequence * table_strides.row + listed, live, -1)
                live = (page >= 0) & (page < pages)
                page, in_page = page.to(tl.int64), (column % SHAPE.page_size).to(tl.int64)
            k = _load_keys(
                keys_ptr + page * key_strides.page, key_strides, in_page, live, SHAPE, DTYPE
            )
            # With the keys as rows, a thread holds many heads of one key, and sums them by itself.
            raw = dot(k, q.T, None)
            # x + |x| is twice the ReLU in one instruction, and unlike a maximum it keeps a NaN.
            by_head = (raw + tl.abs(raw)) * half_weights[None, :]
            scores = tl.sum(by_head.reshape(BLOCK_N, queries, SHAPE.block_h), 2)
            if scales_ptr is not None:
                scale_at = scales_ptr + page * scale_strides.row + in_page * scale_strides.column
                scores *= tl.load(scale_at, live, 0.0).to(tl.float32)[:, None]
            scores = tl.where(live[:, None], scores, NEG_INF)
            in_range = (column[:, None] >= start[None, :]) & (column[:, None] < end[None, :])
            tl.store(row_ptr[None, :] + column[:, None], scores, in_range)
