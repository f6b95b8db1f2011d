"""The DSV4 Gluon kernel, for 16-bit rows of 512 aligned channels.

Two warpgroups share `_ROWS` heads. Each takes half of a tile's columns in the first dot and half
of the channels in the second, while the next tile is gathered.
"""

from typing import NamedTuple

from ...._compat.gluon import async_copy, async_load, barrier, gl, gluon, hopper
from ..device.numbers import LOG2E, TINY
from ..device.rows import Rows, moved, store_rows
from ..device.softmax import Scores, only_where, weigh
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

_ROWS, _KEYS, _DIM = gl.constexpr(64), gl.constexpr(64), gl.constexpr(512)
_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
_ACC = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))
_SHARED = gl.constexpr(gl.NVMMASharedLayout(128, 16))


class Walk(NamedTuple):
    columns: Columns
    window: Pool
    cmp: Pool


class Slots(NamedTuple):
    """One tile's."""

    rows: gl.tensor
    pool_size: gl.tensor


@gluon.jit
def _load_slots(walk: Walk, tile: gl.tensor, layout: gl.constexpr) -> Slots:
    columns = walk.columns
    past = tile - columns.window_tiles
    first = gl.where(past < 0, tile * _KEYS, columns.window_end + past * _KEYS)
    column = first + gl.arange(0, _KEYS, layout)
    wanted = column < gl.where(past < 0, columns.window_end, columns.end)
    rows = gl.load(columns.slots_ptr + column.to(gl.int64) * columns.stride, wanted, -1)
    return Slots(rows=rows, pool_size=gl.where(past < 0, walk.window.size, walk.cmp.size))


@gluon.jit
def _is_live(slots: Slots) -> gl.tensor:
    return (slots.rows >= 0) & (slots.rows < slots.pool_size)


@gluon.jit
def _copy_rows(to: gl.tensor, matrix: Rows, rows: gl.tensor, wanted: gl.tensor) -> None:
    """Start copying rows to shared memory. Those that are not wanted become zeros."""
    channels = gl.arange(0, _DIM, gl.SliceLayout(0, _COPY))
    at = matrix.ptr + (rows.to(gl.int64) * matrix.row_stride)[:, None] + channels[None, :]
    async_load(to, at, wanted[:, None])


@gluon.jit
def _gather(to: gl.tensor, walk: Walk, tile: gl.tensor, slots: Slots) -> None:
    live = _is_live(slots)
    if tile < walk.columns.window_tiles:
        _copy_rows(to, walk.window.matrix, slots.rows, live)
    else:
        _copy_rows(to, walk.cmp.matrix, slots.rows, live)


@kernel(gluon.jit)
def dsv4_hopper_kernel(
    q_ptr: gl.tensor,
    window_ptr: gl.tensor,
    cmp_ptr: gl.tensor,
    sink_ptr: gl.tensor,
    slots_ptr: gl.tensor,
    counts_ptr: gl.tensor,
    out_ptr: gl.tensor,
    weights_ptr: gl.tensor,
    q_strides: HeadStrides,
    window_strides: PoolStrides,
    cmp_strides: PoolStrides,
    sink_stride: gl.tensor,
    slot_strides: SlotStrides,
    count_strides: CountStrides,
    out_strides: HeadStrides,
    split_stride: gl.tensor,
    scale: gl.tensor,
    first_query: gl.tensor,
    length: gl.tensor,
    heads: gl.tensor,
    topk: gl.tensor,
    n_window: gl.tensor,
    window_rows: gl.tensor,
    cmp_rows: gl.tensor,
    splits: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    dtype: gl.constexpr = q_ptr.dtype.element_ty
    copy_rows: gl.constexpr = gl.SliceLayout(1, _COPY)
    place = locate_program(first_query, length, heads, splits, SHAPE, _ROWS)
    q = gl.allocate_shared_memory(dtype, [_ROWS, _DIM], _SHARED)
    ring = gl.allocate_shared_memory(dtype, [2, _KEYS, _DIM], _SHARED)
    head = place.first_head + gl.arange(0, _ROWS, copy_rows)
    _copy_rows(q, heads_of(q_ptr, q_strides, place), head, head < heads)

    columns = live_columns(
        slots_ptr, slot_strides, counts_ptr, count_strides, place, n_window, topk, splits, _KEYS
    )
    walk = Walk(
        columns=columns,
        window=pool_at(window_ptr, window_strides, window_rows),
        cmp=pool_at(cmp_ptr, cmp_strides, cmp_rows),
    )
    first_slots = _load_slots(walk, columns.first_tile, copy_rows)
    next_slots = _load_slots(walk, columns.first_tile + 1, copy_rows)
    _gather(ring.index(columns.first_tile % 2), walk, columns.first_tile, first_slots)
    async_copy.commit_group()

    score_head = place.first_head + gl.arange(0, _ROWS, gl.SliceLayout(1, _SCORES))
    softmax = softmax_of_sink(sink_ptr, sink_stride, score_head, score_head < heads, place)
    row_scale = gl.zeros_like(softmax.total) + (gl.abs(scale) * LOG2E + TINY)
    acc = gl.zeros([_ROWS, _DIM], gl.float32, _ACC)
    for tile in range(columns.first_tile, columns.end_tile):
        rows = ring.index(tile % 2)
        async_copy.wait_group(0)
        hopper.fence_async_shared()
        barrier()
        pending = hopper.warpgroup_mma(
            q, rows.permute((1, 0)), gl.zeros([_ROWS, _KEYS], gl.float32, _SCORES),
            use_acc=False, is_async=True,
        )  # fmt: skip
        if tile + 1 < columns.end_tile:
            _gather(ring.index(1 - tile % 2), walk, tile + 1, next_slots)
        async_copy.commit_group()
        next_slots = _load_slots(walk, tile + 2, copy_rows)
        slots = _load_slots(walk, tile, gl.SliceLayout(0, _SCORES))
        raw = hopper.warpgroup_mma_wait(0, deps=[pending])
        live = _is_live(slots)
        scores = Scores(raw=-raw if SHAPE.negative else raw, scale=row_scale)
        scores = only_where(scores, live[None, :])
        weights, decay, softmax = weigh(softmax, scores, dtype.is_fp16(), 0.0)
        p = gl.convert_layout(weights.to(dtype), gl.DotOperandLayout(0, _ACC, 2))
        acc *= gl.convert_layout(decay, gl.SliceLayout(1, _ACC))[:, None]
        acc = hopper.warpgroup_mma(p, rows, acc, is_async=True)
        acc, _ = hopper.warpgroup_mma_wait(0, deps=[acc, p])
    async_copy.wait_group(0)
    barrier()

    total = gl.convert_layout(softmax.total, gl.SliceLayout(1, _ACC))
    out = gl.convert_layout((acc * (1 / total)[:, None]).to(dtype), _COPY)
    part = moved(heads_of(out_ptr, out_strides, place), place.split * split_stride)
    store_rows(part, head, head < heads, gl.arange(0, _DIM, gl.SliceLayout(0, _COPY)), _DIM, out)
    store_weight(weights_ptr, softmax, place, score_head, heads, splits)
