"""The kernel of paged attention, which runs on every GPU.

The rows of a dot are a few queries times the heads that share a KV head, so GQA reads each key
once. A *task* is such a tile of rows. Its keys may be *split* among several programs.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.merge import HeadStrides, Results, split_epilogue
from torchattn_ops.common.device.numbers import LOG2E, TINY, dot, round_to
from torchattn_ops.common.device.paging import load_channels
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.common.device.rows import Matrix, load_rows, store_rows
from torchattn_ops.common.device.sequences import Sequence, read_sequence, sequence_of_slot
from torchattn_ops.common.device.softmax import (
    Scores,
    empty_softmax,
    softmax_step,
    with_cap,
    with_mask,
)
from torchattn_ops.common.device.visibility import key_range, visible
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.paged.table import CacheStrides, Table, TableStrides, locate, read_position


class Shape(NamedTuple):
    """The kernels' constant SHAPE. The first three fields are those of V and of the merge."""

    dim: int
    block_d: int
    slabs: int
    dim_k: int
    block_k: int  # channels in one dot of Q with K; if they are not all, each tile loads Q again
    values_first: bool  # V is loaded before that dot; see `Format.values_first`
    heads: int  # of a task; it has BLOCK_M // heads queries
    short_page: int  # the page size if a tile of keys may reach into a second page, else 0
    negative: bool  # the softmax scale is negative
    capped: bool


@triton.jit
def _load_tile(
    ptr: tl.tensor,
    strides: CacheStrides,
    place: tl.tuple,
    live: tl.tensor,
    channels: tl.tensor,
    dim: tl.constexpr,
) -> tl.tensor:
    """Load a KV head's [keys, channels], given the keys' pages and rows."""
    offsets = place[0] * strides.page + place[1] * strides.row
    return load_channels(ptr, strides.channel, offsets, live, channels, dim)


@triton.jit
def _offsets(
    strides: HeadStrides, batch: tl.tensor, query: tl.tensor, head: tl.tensor
) -> tl.tensor:
    return batch * strides.batch + query * strides.query + head.to(tl.int64) * strides.head


@kernel(triton.jit, pdl=True)
def paged_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    table_ptr: tl.tensor,
    sink_ptr: tl.tensor,
    cu_q_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    states_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    q_strides: HeadStrides,
    k_strides: CacheStrides,
    v_strides: CacheStrides,
    length_stride: tl.tensor,
    table_strides: TableStrides,
    sink_stride: tl.tensor,
    start_stride: tl.tensor,
    sum_strides: HeadStrides,
    split_stride: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    first_program: tl.tensor,
    slots: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    dim_k: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    columns: tl.tensor,
    capacity: tl.tensor,
    splits: tl.tensor,
    least_splits: tl.tensor,
    most_tiles: tl.tensor,
    SHAPE: tl.constexpr,
    VISIBILITY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute `out = softmax(scale * q @ k.T) @ v` over each sequence's cached keys.

    Grid, from fastest to slowest: tiles of heads, splits, and `slots`, which are tiles of queries.

    - q: [B, length, heads, dim_k]; with cu_q [sequences + 1], B is 1 and the sequences are packed.
    - k, v: [pages, page_size, KV heads, dim]; table: [sequences, columns], or None.
    - lengths, starts: [sequences]; a sequence's keys lie between them. starts may be None.
    - sums: the output, shaped like q. With `states_ptr`, both get what `merge_kernel` takes.

    A task uses `least_splits` of its splits, or more if each would get over `most_tiles` of keys.
    """
    pdl_wait()
    QUERIES: tl.constexpr = BLOCK_M // SHAPE.heads
    program, group_tiles = first_program + tl.program_id(0), tl.cdiv(group, SHAPE.heads)
    head_tiles = heads // group * group_tiles
    kv_head, group_tile = program % head_tiles // group_tiles, program % group_tiles
    split = program // head_tiles % splits
    slot = slots - 1 - program // head_tiles // splits  # the tiles with the most keys start first
    if cu_q_ptr is None:
        sequence, first = (
            slot // tl.cdiv(length, QUERIES),
            slot % tl.cdiv(length, QUERIES) * QUERIES,
        )
        batch = sequence.to(tl.int64)
    else:
        sequence, first = sequence_of_slot(slot, cu_q_ptr, sequences, length, QUERIES)
        batch = tl.cast(0, tl.int64)
    q_seq = read_sequence(cu_q_ptr, sequence, length)
    if first >= q_seq.length:
        return

    rows = tl.arange(0, BLOCK_M)
    token, in_group = rows // SHAPE.heads, group_tile * SHAPE.heads + rows % SHAPE.heads
    wanted = (token < tl.minimum(q_seq.length - first, QUERIES)) & (in_group < group)
    query, head = (q_seq.start + first + token).to(tl.int64), kv_head * group + in_group
    of_q, at = Matrix(q_ptr, 1, q_strides.channel), _offsets(q_strides, batch, query, head)
    k_channels, v_channels = tl.arange(0, SHAPE.block_k), tl.arange(0, SHAPE.block_d)
    if SHAPE.block_k >= SHAPE.dim_k:
        q = load_rows(of_q, at, wanted, k_channels, SHAPE.dim_k)

    k_seq = Sequence(0, read_position(lengths_ptr, length_stride, sequence, 0, capacity))
    seen = key_range(q_seq, k_seq, first, left, right, VISIBILITY, QUERIES, BLOCK_N)
    begin = tl.maximum(seen.lowest, 0)
    if starts_ptr is not None:
        begin = read_position(starts_ptr, start_stride, sequence, begin, capacity)
    tiles = tl.maximum(tl.cdiv(seen.end, BLOCK_N) - begin // BLOCK_N, 0)
    used = tl.minimum(tl.maximum(tl.cdiv(tiles, most_tiles), least_splits), splits)
    share = tl.cdiv(tiles, used)
    first_tile = begin // BLOCK_N + split * share
    end_tile = begin // BLOCK_N + tl.minimum((split + 1) * share, tiles)

    table = Table(
        table_ptr,
        table_strides,
        sequence,
        pages,
        SHAPE.short_page if SHAPE.short_page else page_size,
        columns,
    )
    k_ptr += kv_head.to(tl.int64) * k_strides.head
    v_ptr += kv_head.to(tl.int64) * v_strides.head
    zeros = tl.zeros([BLOCK_M], tl.float32)
    acc, softmax = (
        tl.zeros([BLOCK_M, tl.constexpr(SHAPE.block_d)], tl.float32),
        empty_softmax(zeros),
    )
    factors = zeros + (tl.abs(scale) * LOG2E + TINY)
    # With few rows the loads take the time, and a second loop would only wait for them once more.
    TWO_LOOPS: tl.constexpr = BLOCK_M >= 64  # the first is over the full tiles
    first_full = tl.maximum(tl.maximum(seen.first_full_tile, tl.cdiv(begin, BLOCK_N)), first_tile)
    full = tl.minimum(seen.end_of_full_tiles, end_tile) - first_full
    full = tl.maximum(full, 0) if TWO_LOOPS else 0
    for PARTIAL in tl.static_range(0 if TWO_LOOPS else 1, 2):
        for step in range(end_tile - first_tile - full if PARTIAL else full):
            tile = step + (first_tile if PARTIAL else first_full)
            if PARTIAL:
                tile += tl.where(tile < first_full, 0, full)
            keys = tile * BLOCK_N + tl.arange(0, BLOCK_N)
            if SHAPE.short_page == 0:
                page, row, exists = locate(table, tile * BLOCK_N)
                row += tl.arange(0, BLOCK_N)
            else:
                page, row, exists = locate(table, keys)
            live = keys < tl.where(exists, seen.end, 0)
            if PARTIAL:
                live &= keys >= begin
            if SHAPE.block_k >= SHAPE.dim_k:
                k = _load_tile(k_ptr, k_strides, (page, row), live, k_channels, SHAPE.dim_k)
            if SHAPE.values_first:
                v = _load_tile(v_ptr, v_strides, (page, row), live, v_channels, SHAPE.dim)
            if SHAPE.block_k >= SHAPE.dim_k:
                raw = dot(q, k.T, None)
            else:
                raw = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
                # With a constant bound, LLVM would unroll this loop and hold all of Q after all.
                for channel in range(0, dim_k, SHAPE.block_k):
                    chunk = channel + k_channels
                    k = _load_tile(k_ptr, k_strides, (page, row), live, chunk, SHAPE.dim_k)
                    raw = dot(load_rows(of_q, at, wanted, chunk, SHAPE.dim_k), k.T, raw)
            scores = Scores(raw=-raw if SHAPE.negative else raw, scale=factors)
            if SHAPE.capped:
                scores = with_cap(scores, None, softcap)
            if PARTIAL or table_ptr is not None:
                scores = with_mask(scores, live[None, :])
            if PARTIAL:
                # On AMD, only a branch between the dots lets warps share the same few rows.
                raw = scores.raw
                if TWO_LOOPS or (tile < seen.first_full_tile) | (tile >= seen.end_of_full_tiles):
                    raw = with_mask(scores, visible(seen, token, keys, VISIBILITY)).raw
                scores = Scores(raw=raw, scale=scores.scale)
            weights, rescale, softmax = softmax_step(
                softmax, scores, q_ptr.dtype.element_ty.is_fp16(), 0.0
            )
            if not SHAPE.values_first:
                v = _load_tile(v_ptr, v_strides, (page, row), live, v_channels, SHAPE.dim)
            acc = dot(round_to(weights, v.dtype), v, acc * rescale[:, None])

    results = Results(sink_ptr, sink_stride, lse_ptr, None, states_ptr)
    number = (batch * length + query) * heads + head
    factor = split_epilogue(softmax, results, head, number, wanted, split, splits)
    if states_ptr is not None:
        wanted &= softmax.row_sum != 0
    of_sums = Matrix(sums_ptr + split * split_stride, 1, sum_strides.channel)
    sums = round_to(acc * factor[:, None], sums_ptr.dtype.element_ty)
    at = _offsets(sum_strides, batch, query, head)
    store_rows(of_sums, at, wanted, v_channels, SHAPE.dim, sums)
