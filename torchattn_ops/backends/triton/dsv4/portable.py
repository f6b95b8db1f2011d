"""The DSV4 kernel for every GPU."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..device.numbers import LOG2E, TINY, dot, narrowed
from ..device.rows import Rows, load_rows, moved, store_rows
from ..device.softmax import Scores, Softmax, only_where, weigh
from ..launch import kernel
from .program import (
    Columns,
    CountStrides,
    HeadStrides,
    Pool,
    PoolStrides,
    SlotStrides,
    heads_of,
    live_columns,
    locate_program,
    pool_at,
    softmax_of_sink,
    store_weight,
)


class Query(NamedTuple):
    matrix: Rows
    head: tl.tensor  # the program's rows of it
    wanted: tl.tensor
    loaded: tl.tensor  # those rows; None if each trip reads them again, piece by piece
    scale: tl.tensor


@triton.jit
def _attend_pool(
    acc: tl.tensor,
    softmax: Softmax,
    q: Query,
    pool: Pool,
    columns: Columns,
    first: tl.tensor,
    end: tl.tensor,
    channels: tl.tensor,
    SHAPE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Attend to the columns [first, end), all of which name rows of one pool."""
    for at in range(first, tl.where(pool.size > 0, end, 0), KEYS):
        column = at + tl.arange(0, KEYS)
        slot = tl.load(columns.slots_ptr + column.to(tl.int64) * columns.stride, column < end, -1)
        live = (slot >= 0) & (slot < pool.size)
        if q.loaded is not None:
            rows = load_rows(pool.matrix, slot, live, channels, SHAPE.dim)
            raw = dot(q.loaded, rows.T, None)
        else:
            # Dead columns read row 0: on AMD, each masked load from a large pool is a branch.
            slot = tl.where(live, slot, 0)
            raw = tl.zeros([acc.shape[0], KEYS], tl.float32)
            for piece in range(0, SHAPE.dim, SHAPE.piece):
                some = piece + tl.arange(0, SHAPE.piece)
                q_piece = load_rows(q.matrix, q.head, q.wanted, some, SHAPE.dim, SHAPE.wide)
                k_piece = load_rows(pool.matrix, slot, None, some, SHAPE.dim)
                raw = dot(q_piece, k_piece.T, raw)
            rows = load_rows(pool.matrix, slot, None, channels, SHAPE.dim)
            rows = tl.where(live[:, None], rows, tl.zeros_like(rows))
        scores = Scores(raw=-raw if SHAPE.negative else raw, scale=q.scale)
        scores = only_where(scores, live[None, :])
        weights, decay, softmax = weigh(softmax, scores, rows.dtype.is_fp16(), 0.0)
        acc = dot(narrowed(weights, rows.dtype), rows, acc * decay[:, None])
    return acc, softmax


@kernel(triton.jit)
def dsv4_kernel(
    q_ptr: tl.tensor,
    window_ptr: tl.tensor,
    cmp_ptr: tl.tensor,
    sink_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    q_strides: HeadStrides,
    window_strides: PoolStrides,
    cmp_strides: PoolStrides,
    sink_stride: tl.tensor,
    slot_strides: SlotStrides,
    count_strides: CountStrides,
    out_strides: HeadStrides,
    split_stride: tl.tensor,
    scale: tl.tensor,
    first_query: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    topk: tl.tensor,
    n_window: tl.tensor,
    window_rows: tl.tensor,
    cmp_rows: tl.tensor,
    splits: tl.tensor,
    size_class: tl.tensor,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """With `weights_ptr`, each split writes its own normalised result for `merge_kernel`."""
    place = locate_program(first_query, length, heads, splits, SHAPE, ROWS)
    channels = place.first_channel + tl.arange(0, SHAPE.pad)
    head = place.first_head + tl.arange(0, ROWS)
    wanted = head < heads
    columns = live_columns(
        slots_ptr, slot_strides, counts_ptr, count_strides, place, n_window, topk, splits, KEYS
    )
    matrix = heads_of(q_ptr, q_strides, place)
    one_piece: tl.constexpr = SHAPE.piece >= SHAPE.dim
    q = Query(
        matrix=matrix,
        head=head,
        wanted=wanted,
        loaded=load_rows(matrix, head, wanted, channels, SHAPE.dim) if one_piece else None,
        scale=tl.zeros([ROWS], tl.float32) + (tl.abs(scale) * LOG2E + TINY),
    )
    softmax = softmax_of_sink(sink_ptr, sink_stride, head, wanted, place)
    acc = tl.zeros([ROWS, channels.shape[0]], tl.float32)

    # A loop for each pool: choosing between two base pointers crashes Triton's AMD compiler.
    first, end = columns.first_tile * KEYS, columns.end_tile * KEYS
    acc, softmax = _attend_pool(
        acc, softmax, q, pool_at(window_ptr, window_strides, window_rows), columns,
        first, tl.minimum(end, columns.window_end), channels, SHAPE, KEYS,
    )  # fmt: skip
    gap = columns.window_tiles * KEYS - columns.window_end  # what the window's last tile lacks
    acc, softmax = _attend_pool(
        acc, softmax, q, pool_at(cmp_ptr, cmp_strides, cmp_rows), columns,
        tl.maximum(first - gap, columns.window_end), tl.minimum(end - gap, columns.end),
        channels, SHAPE, KEYS,
    )  # fmt: skip

    out = narrowed(acc * (1 / softmax.total)[:, None], out_ptr.dtype.element_ty)
    part = moved(heads_of(out_ptr, out_strides, place), place.split * split_stride)
    store_rows(part, head, wanted, channels, SHAPE.dim, out)
    store_weight(weights_ptr, softmax, place, head, heads, splits)
