"""The indexer's first kernel, which scores the keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import NEG_INF, dot
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.indexer.load import load_tile, row_offset
from torchattn_ops.ops.indexer.program import Ranges, load_range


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
def _dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Return `acc + a @ b`, in fp32 by multiply-adds: `dot` would split it, and spill."""
    return tl.dot(a, b, acc, input_precision="ieee") if a.dtype == tl.float32 else dot(a, b, acc)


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
    Q: tl.constexpr,
    KEYS: tl.constexpr,
    DTYPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute `scores[i, j] = scales[j] * sum_h weights[i, h] * relu(q[i, h] . keys[j])`.

    Grid: `splits` programs for each tile of queries, which divide its tiles of keys among them. The
    tiles count down from `last_tile`, as a prompt's last queries have the most keys. A tile's
    BLOCK_M rows are the heads of a few of a sequence's `length` queries.

    - q: [m, heads, dim]; weights: [m, heads]; starts (or None) and ends: [m].
    - keys: [pages, page_size, dim]; scales: [pages, page_size] or None; table: [sequences, n] or
      None, and then there is one page. Q and KEYS are the `Form`s of q and of the keys.
    - scores: fp32 [queries from `first_query` on, width]. Only each query's range is written.
    """
    pdl_wait()
    queries: tl.constexpr = BLOCK_M // BLOCK_H
    tile, split = last_tile - tl.program_id(0) // splits, tl.program_id(0) % splits
    tiles = tl.cdiv(length, queries)
    sequence, first = (tile // tiles).to(tl.int64), tile % tiles * queries
    # A position past the sequence's last query repeats that one.
    query = sequence * length + tl.minimum(first + tl.arange(0, queries), length - 1)
    start, end = load_range(Ranges(starts_ptr, ends_ptr, start_stride, end_stride, width), query)
    lowest = tl.min(tl.where(start < end, start, width)) // BLOCK_N
    highest = tl.max(tl.where(start < end, end, 0))
    share = tl.cdiv(tl.maximum(tl.cdiv(highest, BLOCK_N) - lowest, 0), splits)
    begin = (lowest + split * share) * BLOCK_N
    stop = tl.minimum(begin + share * BLOCK_N, highest)
    if begin < stop:
        row = tl.arange(0, BLOCK_M)
        row_query = sequence * length + tl.minimum(first + row // BLOCK_H, length - 1)
        head = (row % BLOCK_H).to(tl.int64)
        is_head = head < HEADS
        q_rows = q_ptr + (row_query * q_strides.query + head * q_strides.head)
        if Q.block_d >= Q.dim:
            q = load_tile(q_rows, q_strides.channel, is_head, 0, Q, DTYPE)
        at = weights_ptr + row_query * weight_strides.row + head * weight_strides.column
        half_weights = tl.load(at, is_head, 0.0).to(tl.float32) * 0.5
        row_ptr = scores_ptr + (query - first_query) * score_stride

        for first_column in range(begin, stop, BLOCK_N):
            column = first_column + tl.arange(0, BLOCK_N)
            live, page, in_page = column < stop, 0, column
            if table_ptr is not None:
                listed = (column // PAGE_SIZE).to(tl.int64) * table_strides.column
                page = tl.load(table_ptr + sequence * table_strides.row + listed, live, -1)
                live = (page >= 0) & (page < pages)
                page, in_page = page.to(tl.int64), column % PAGE_SIZE
            k_rows = keys_ptr + (
                page * key_strides.page + row_offset(in_page, key_strides.row, KEYS)
            )
            # With the keys as rows, a thread holds many heads of one key, and sums them by itself.
            if Q.block_d >= Q.dim:
                raw = _dot(load_tile(k_rows, key_strides.channel, live, 0, KEYS, DTYPE), q.T, None)
            else:  # Q does not fit the registers
                raw = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
                for channel in range(0, Q.dim, Q.block_d):
                    q_chunk = load_tile(q_rows, q_strides.channel, is_head, channel, Q, DTYPE)
                    k_chunk = load_tile(k_rows, key_strides.channel, live, channel, KEYS, DTYPE)
                    raw = _dot(k_chunk, q_chunk.T, raw)
            # x + |x| is twice the ReLU in one instruction, and unlike a maximum it keeps a NaN.
            by_head = (raw + tl.abs(raw)) * half_weights[None, :]
            scores = tl.sum(by_head.reshape(BLOCK_N, queries, BLOCK_H), 2)
            if scales_ptr is not None:
                scale_at = (
                    scales_ptr
                    + page * scale_strides.row
                    + in_page.to(tl.int64) * scale_strides.column
                )
                scores *= tl.load(scale_at, live, 0.0).to(tl.float32)[:, None]
            scores = tl.where(live[:, None], scores, NEG_INF)
            in_range = (column[:, None] >= start[None, :]) & (column[:, None] < end[None, :])
            tl.store(row_ptr[None, :] + column[:, None], scores, in_range)
