"""DSV4's portable Triton kernel, which runs on every GPU. program.py defines a *task*."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.merge import HeadStrides, Results
from torchattn_ops.common.device.numbers import LOG2E, TINY, dot, round_to
from torchattn_ops.common.device.paging import load_channels
from torchattn_ops.common.device.rows import Matrix, load_rows, offset_by, store_rows
from torchattn_ops.common.device.softmax import (
    Scores,
    Softmax,
    empty_softmax,
    softmax_step,
    with_mask,
)
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.dsv4.fp8 import GROUP
from torchattn_ops.ops.dsv4.mainloop_amd import attend_warp_split
from torchattn_ops.ops.dsv4.pools import (
    Pool,
    PoolStrides,
    concat_groups,
    is_live,
    load_groups,
    locate_rows,
)
from torchattn_ops.ops.dsv4.program import (
    Columns,
    CountStrides,
    Grid,
    SlotList,
    SlotStrides,
    heads_of,
    live_columns,
    load_slots,
    locate_task,
    task_epilogue,
)


class Query(NamedTuple):
    """One query's [heads, channels]. Its heads are the rows of the dots, as they share K and V."""

    matrix: Matrix
    head: tl.tensor  # the program's BLOCK_M heads
    wanted: tl.tensor  # which of them exist
    loaded: tl.tensor  # those heads' values; None if each iteration reloads them chunk by chunk
    scale: tl.tensor


@triton.jit
def _add_chunk(
    raw: tl.tensor, q: Query, chunk_channels: tl.tensor, chunk: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    return dot(
        load_rows(q.matrix, q.head, q.wanted, chunk_channels, SHAPE.dim, SHAPE.use_int64),
        chunk.T,
        raw,
    )


@triton.jit
def _score_tile(
    q: Query,
    pool: Pool,
    slot: tl.tensor,
    channels: tl.tensor,
    SHAPE: tl.constexpr,
    POOL: tl.constexpr,
) -> tl.tuple:
    """Gather the pool's rows at `slot`. Returns Q @ rows.T, and the rows' `channels`."""
    live, offsets = is_live(pool, slot), locate_rows(pool, slot, POOL)
    raw = tl.zeros([q.head.shape[0], slot.shape[0]], tl.float32)
    if POOL.fp8 is not None:
        groups = load_groups(pool, offsets, live, q.matrix.ptr.dtype.element_ty, SHAPE, POOL)
        rows = concat_groups(groups)
        if q.loaded is None:
            for group in tl.static_range(len(groups)):
                raw = _add_chunk(raw, q, tl.arange(0, GROUP) + group * GROUP, groups[group], SHAPE)
    else:
        if q.loaded is None:
            for first in range(0, SHAPE.dim, SHAPE.chunk):
                chunk_channels = first + tl.arange(0, SHAPE.chunk)
                chunk = load_channels(
                    pool.ptr, pool.strides.channel, offsets.row, live, chunk_channels, SHAPE.dim
                )
                raw = _add_chunk(raw, q, chunk_channels, chunk, SHAPE)
        rows = load_channels(pool.ptr, pool.strides.channel, offsets.row, live, channels, SHAPE.dim)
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
    WARP_SPLIT: tl.constexpr,
    POOL: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Run the main loop over a task's columns in one pool."""
    if WARP_SPLIT is not None:
        acc, softmax = attend_warp_split(
            acc, softmax, q.loaded, q.scale, pool, columns, SHAPE, WARP_SPLIT, POOL, BLOCK_N
        )
    else:
        for at in range(columns.first, tl.where(pool.size > 0, columns.end, 0), BLOCK_N):
            slot = load_slots(columns, at + tl.arange(0, BLOCK_N))
            raw, rows = _score_tile(q, pool, slot, channels, SHAPE, POOL)
            scores = Scores(raw=-raw if SHAPE.negative else raw, scale=q.scale)
            scores = with_mask(scores, is_live(pool, slot)[None, :])
            weights, rescale, softmax = softmax_step(softmax, scores, rows.dtype.is_fp16(), 0.0)
            acc = dot(round_to(weights, rows.dtype), rows, acc * rescale[:, None])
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
    WARP_SPLIT: tl.constexpr,
    WINDOW: tl.constexpr,
    CMP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute `out = softmax(scale * q @ rows.T) @ rows`, with a sink in the denominator.

    Each query gathers its own `rows` from two pools, the sliding window's and the compressed one
    (cmp). A row is both key and value, for all heads. Grid: one program for each task.

    - q: [B, length, heads, dim]; sink: [heads] or None.
    - window, cmp: pools of rows, flat or paged, floating or quantised; WINDOW and CMP say which.
    - window_slots, cmp_slots: [B, length, columns], the slots of each query's rows. Their counts,
      [B, length] or None, say how many columns are live. A ragged list is 1-D, and has its
      offsets, [B * length + 1], in place of counts.
    - sums: the output, shaped like q. lse and peak (the highest logit): fp32 [B, length, heads] or
      None.
    - With `states_ptr` the columns are split, and sums and states get the partial results that
      `merge_kernel` takes.
    """
    grid = Grid(first_query=first_query, length=length, heads=heads, splits=splits)
    work = locate_task(tl.program_id(0), grid, SHAPE, BLOCK_M)
    channels = work.first_channel + tl.arange(0, SHAPE.block_d)
    head = work.first_head + tl.arange(0, BLOCK_M)
    wanted = head < heads
    window_list = SlotList(
        window_slots_ptr, window_slot_strides, window_counts_ptr, window_count_strides, 0, n_window
    )
    cmp_list = SlotList(
        cmp_slots_ptr, cmp_slot_strides, cmp_counts_ptr, cmp_count_strides, first_cmp, n_cmp
    )
    in_window, in_cmp = live_columns(window_list, cmp_list, work, splits, SHAPE, BLOCK_N)
    matrix = heads_of(q_ptr, q_strides, work)
    one_chunk: tl.constexpr = WARP_SPLIT is not None or SHAPE.chunk >= SHAPE.dim
    zeros = tl.zeros([BLOCK_M], tl.float32)
    q = Query(
        matrix=matrix,
        head=head,
        wanted=wanted,
        loaded=load_rows(matrix, head, wanted, channels, SHAPE.dim) if one_chunk else None,
        scale=zeros + (tl.abs(scale) * LOG2E + TINY),
    )
    acc, softmax = tl.zeros([BLOCK_M, channels.shape[0]], tl.float32), empty_softmax(zeros)

    # A loop for each pool: choosing between two base pointers crashes Triton's AMD compiler.
    window = Pool(window_ptr, window_strides, window_size, window_page_size)
    acc, softmax = _attend_pool(
        acc, softmax, q, window, in_window, channels, SHAPE, WARP_SPLIT, WINDOW, BLOCK_N
    )
    cmp = Pool(cmp_ptr, cmp_strides, cmp_size, cmp_page_size)
    acc, softmax = _attend_pool(
        acc, softmax, q, cmp, in_cmp, channels, SHAPE, WARP_SPLIT, CMP, BLOCK_N
    )

    results = Results(sink_ptr, sink_stride, lse_ptr, peak_ptr, states_ptr)
    factor = task_epilogue(softmax, results, work, grid, head)
    sums = round_to(acc * factor[:, None], sums_ptr.dtype.element_ty)
    part = offset_by(heads_of(sums_ptr, sum_strides, work), work.split * split_stride)
    store_rows(part, head, wanted, channels, SHAPE.dim, sums)
