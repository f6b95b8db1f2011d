"""The DSV4 kernel for every GPU. A program has one task."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import LOG2E, TINY, dot, narrowed
from torchattn_ops.common.device.rows import Rows, load_rows, moved, store_rows
from torchattn_ops.common.device.softmax import Scores, Softmax, empty_softmax, only_where, weigh
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.dsv4.mainloop_amd import attend_in_shares
from torchattn_ops.ops.dsv4.pages import PoolStrides
from torchattn_ops.ops.dsv4.pools import (
    GROUP,
    Pool,
    is_live,
    load_channels,
    load_groups,
    locate_rows,
    side_by_side,
)
from torchattn_ops.ops.dsv4.program import (
    Columns,
    CountStrides,
    Grid,
    HeadStrides,
    Results,
    SlotList,
    SlotStrides,
    conclude_task,
    heads_of,
    live_columns,
    load_slots,
    locate_task,
)


class Query(NamedTuple):
    matrix: Rows
    head: tl.tensor  # the program's rows of it
    wanted: tl.tensor
    loaded: tl.tensor  # those rows; None if each trip reads them again, piece by piece
    scale: tl.tensor


@triton.jit
def _add_piece(
    raw: tl.tensor, q: Query, some: tl.tensor, piece: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    return dot(load_rows(q.matrix, q.head, q.wanted, some, SHAPE.dim, SHAPE.wide), piece.T, raw)


@triton.jit
def _score_tile(
    q: Query,
    pool: Pool,
    slot: tl.tensor,
    channels: tl.tensor,
    SHAPE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Q times the rows at these slots, and those rows' `channels`."""
    live, offsets = is_live(pool, slot), locate_rows(pool, slot, FORM)
    raw = tl.zeros([q.head.shape[0], slot.shape[0]], tl.float32)
    if FORM.fp8 is not None:
        groups = load_groups(pool, offsets, live, q.matrix.ptr.dtype.element_ty, SHAPE, FORM)
        rows = side_by_side(groups)
        if q.loaded is None:
            for group in tl.static_range(len(groups)):
                raw = _add_piece(raw, q, tl.arange(0, GROUP) + group * GROUP, groups[group], SHAPE)
    else:
        if q.loaded is None:
            for first in range(0, SHAPE.dim, SHAPE.piece):
                some = first + tl.arange(0, SHAPE.piece)
                piece = load_channels(pool, offsets, live, some, SHAPE.dim)
                raw = _add_piece(raw, q, some, piece, SHAPE)
        rows = load_channels(pool, offsets, live, channels, SHAPE.dim)
    if q.loaded is not None:
        raw = dot(q.loaded, rows.T, None)
    return raw, rows


@triton.jit
def _attend_pool(
    acc: tl.tensor,
    softmax: Softmax,
    q: Query,
    pool: Pool,
    columns: Columns,
    channels: tl.tensor,
    SHAPE: tl.constexpr,
    SHARES: tl.constexpr,
    FORM: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Attend to the columns that name rows of one pool."""
    if SHARES is not None:
        acc, softmax = attend_in_shares(
            acc, softmax, q.loaded, q.scale, pool, columns, SHAPE, SHARES, FORM, BLOCK_N
        )
    else:
        for at in range(columns.first, tl.where(pool.size > 0, columns.end, 0), BLOCK_N):
            slot = load_slots(columns, at + tl.arange(0, BLOCK_N))
            raw, rows = _score_tile(q, pool, slot, channels, SHAPE, FORM)
            scores = Scores(raw=-raw if SHAPE.negative else raw, scale=q.scale)
            scores = only_where(scores, is_live(pool, slot)[None, :])
            weights, decay, softmax = weigh(softmax, scores, rows.dtype.is_fp16(), 0.0)
            acc = dot(narrowed(weights, rows.dtype), rows, acc * decay[:, None])
    return acc, softmax


@kernel(triton.jit)
def dsv4_kernel(
    q_ptr: tl.tensor,
    window_ptr: tl.tensor,
    cmp_ptr: tl.tensor,
    sink_ptr: tl.tensor,
    window_slots_ptr: tl.tensor,
    cmp_slots_ptr: tl.tensor,
    window_counts_ptr: tl.tensor,
    cmp_counts_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    states_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    peak_ptr: tl.tensor,
    q_strides: HeadStrides,
    window_strides: PoolStrides,
    cmp_strides: PoolStrides,
    sink_stride: tl.tensor,
    window_slot_strides: SlotStrides,
    cmp_slot_strides: SlotStrides,
    window_count_strides: CountStrides,
    cmp_count_strides: CountStrides,
    sum_strides: HeadStrides,
    split_stride: tl.tensor,
    scale: tl.tensor,
    first_query: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    n_window: tl.tensor,
    n_cmp: tl.tensor,
    first_cmp: tl.tensor,
    window_size: tl.tensor,
    cmp_size: tl.tensor,
    window_page_size: tl.tensor,
    cmp_page_size: tl.tensor,
    SHAPE: tl.constexpr,
    SHARES: tl.constexpr,
    WINDOW: tl.constexpr,
    CMP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`sums_ptr` is the output or, with `states_ptr`, the parts for `merge_kernel`."""
    grid = Grid(first_query=first_query, length=length, heads=heads, splits=splits)
    place = locate_task(tl.program_id(0), grid, SHAPE, BLOCK_M)
    channels = place.first_channel + tl.arange(0, SHAPE.pad)
    head = place.first_head + tl.arange(0, BLOCK_M)
    wanted = head < heads
    window_list = SlotList(
        window_slots_ptr, window_slot_strides, window_counts_ptr, window_count_strides, 0, n_window
    )
    cmp_list = SlotList(
        cmp_slots_ptr, cmp_slot_strides, cmp_counts_ptr, cmp_count_strides, first_cmp, n_cmp
    )
    in_window, in_cmp = live_columns(window_list, cmp_list, place, splits, BLOCK_N)
    matrix = heads_of(q_ptr, q_strides, place)
    one_piece: tl.constexpr = SHARES is not None or SHAPE.piece >= SHAPE.dim
    zeros = tl.zeros([BLOCK_M], tl.float32)
    q = Query(
        matrix=matrix,
        head=head,
        wanted=wanted,
        loaded=load_rows(matrix, head, wanted, channels, SHAPE.dim) if one_piece else None,
        scale=zeros + (tl.abs(scale) * LOG2E + TINY),
    )
    acc, softmax = tl.zeros([BLOCK_M, channels.shape[0]], tl.float32), empty_softmax(zeros)

    # A loop for each pool: choosing between two base pointers crashes Triton's AMD compiler.
    window = Pool(window_ptr, window_strides, window_size, window_page_size)
    acc, softmax = _attend_pool(
        acc, softmax, q, window, in_window, channels, SHAPE, SHARES, WINDOW, BLOCK_N
    )
    cmp = Pool(cmp_ptr, cmp_strides, cmp_size, cmp_page_size)
    acc, softmax = _attend_pool(acc, softmax, q, cmp, in_cmp, channels, SHAPE, SHARES, CMP, BLOCK_N)

    results = Results(sink_ptr, sink_stride, lse_ptr, peak_ptr, states_ptr)
    factor = conclude_task(softmax, results, place, grid, head)
    sums = narrowed(acc * factor[:, None], sums_ptr.dtype.element_ty)
    part = moved(heads_of(sums_ptr, sum_strides, place), place.split * split_stride)
    store_rows(part, head, wanted, channels, SHAPE.dim, sums)
