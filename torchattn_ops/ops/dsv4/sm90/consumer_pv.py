"""The two warpgroups of the kernel that sum the weighted rows, each for half of the channels."""

from typing import NamedTuple

from torchattn_ops.common.device.rows import Rows, moved
from torchattn_ops.common.device.softmax import Softmax
from torchattn_ops.core._compat.gluon import gl, gluon, hopper, mbarrier
from torchattn_ops.ops.dsv4.program import (
    Grid,
    HeadStrides,
    Place,
    Results,
    conclude_task,
    final_factor,
    heads_of,
    load_sink,
    locate_task,
)
from torchattn_ops.ops.dsv4.sm90.consumer_qk import SCORES
from torchattn_ops.ops.dsv4.sm90.pipeline import (
    HEADS,
    IN_EACH_WARP,
    PIECE,
    Cursor,
    Ring,
    channels,
    is_whole_and_last,
    next_trip,
    read_flags,
    seat,
    signal,
    start,
    start_task,
)

# One instruction for 256 channels would need more registers than 512 threads can start with.
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PIECE.value, 16]))
_BY_HEAD = gl.constexpr(gl.SliceLayout(1, _SUMS.value))
_OUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Sums(NamedTuple):
    """The output or, if the columns are split, the parts for `merge_kernel`."""

    ptr: gl.tensor
    strides: HeadStrides
    split_stride: gl.tensor
    units_ptr: gl.tensor  # of the parts


@gluon.jit
def _add_tile(
    ring: Ring, at: Cursor, left: gl.tensor, right: gl.tensor, fp8: gl.constexpr, half: gl.constexpr
) -> gl.tuple:
    """The sums of the half's two pieces, and whether this was the task's last trip."""
    stage, phase, piece = at.trip & 1, at.trip >> 1 & 1, seat(ring, at, half).piece
    mbarrier.wait(ring.scored.index(stage), phase)
    is_last = is_whole_and_last(read_flags(ring, at.trip))[1]
    if gl.max((ring.decay.index(stage).load(IN_EACH_WARP) != 1).to(gl.int32), 0) != 0:
        decay = ring.decay.index(stage).load(_BY_HEAD)[:, None]
        left, right = left * decay, right * decay
    if not fp8:
        mbarrier.wait(ring.turn.index(2 * stage + half), phase)
    weights = ring.weights.index(stage)
    first = hopper.warpgroup_mma(weights, ring.rows.index(piece), left, is_async=True)
    if not fp8 and half == 0:  # so pieces come free in the order in which they are refilled
        mbarrier.arrive(ring.turn.index(2 * stage + 1))
    second = hopper.warpgroup_mma(weights, ring.rows.index(piece + 1), right, is_async=True)
    left = hopper.warpgroup_mma_wait(1, deps=[first])
    if not fp8:
        signal(ring.freed.index(piece))
    right = hopper.warpgroup_mma_wait(0, deps=[second])
    if not fp8 or not is_last:  # see `_take_softmax`
        signal(ring.freed.index(piece + 1))
    if not fp8:
        mbarrier.arrive(ring.summed.index(stage), pred=not is_last)
    return left, right, is_last


@gluon.jit
def _take_softmax(ring: Ring, at: Cursor, fp8: gl.constexpr, half: gl.constexpr) -> Softmax:
    """That of the trip before. Only then does the signal go out that lets it be overwritten."""
    stage = at.trip - 1 & 1
    softmax = Softmax(
        total=ring.softmax.index(3 * stage).load(_BY_HEAD),
        reference=ring.softmax.index(3 * stage + 1).load(_BY_HEAD),
        peak=ring.softmax.index(3 * stage + 2).load(_BY_HEAD),
    )
    if fp8:
        signal(ring.freed.index(seat(ring, at, half - 2).piece + 1))
    else:
        signal(ring.summed.index(stage))
    return softmax


@gluon.jit
def _fp16_unit(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    """In fp32, the parts would take a fifth of a decode step; bf16 would add to the error."""
    size = gl.maximum(gl.max(gl.abs(left), 1), gl.max(gl.abs(right), 1))
    return gl.maximum(size * 2.0**-15, 2.0**-126)


@gluon.jit
def _store(
    to: Rows, place: Place, grid: Grid, sums: gl.tensor, factor: gl.tensor, first: gl.constexpr
) -> None:
    """From channel `first` on; 64 channels at a time, for lack of registers."""
    width: gl.constexpr = sums.shape[1]
    if width > 64:
        left, right = sums.reshape(HEADS, 2, width // 2).permute(0, 2, 1).split()
        _store(to, place, grid, left, factor, first)
        _store(to, place, grid, right, factor, first + width // 2)
    else:
        out = gl.convert_layout(sums, SCORES, assert_trivial=True)
        out *= gl.convert_layout(factor, gl.SliceLayout(1, SCORES), assert_trivial=True)[:, None]
        head = place.first_head + gl.arange(0, HEADS, gl.SliceLayout(1, _OUT))
        at = (to.ptr + head.to(gl.int64) * to.row_stride)[:, None] + channels(first, width, _OUT)
        out = gl.convert_layout(out.to(to.ptr.dtype.element_ty), _OUT)
        gl.store(at, out, (head < grid.heads)[:, None], eviction_policy="evict_first")


@gluon.jit
def sum_half(
    ring: Ring,
    tasks: gl.tensor,
    grid: Grid,
    sums: Sums,
    results: Results,
    SHAPE: gl.constexpr,
    fp8: gl.constexpr,
    half: gl.constexpr,
) -> None:
    at = start()
    for number in range(gl.program_id(0), tasks, gl.num_programs(0)):
        place, at, is_last = locate_task(number, grid, SHAPE, HEADS), start_task(ring, at), False
        head = place.first_head + gl.arange(0, HEADS, _BY_HEAD)
        sink = load_sink(results, head, head < grid.heads)
        left = gl.zeros([HEADS, PIECE], gl.float32, _SUMS)
        right = left
        while not is_last:
            left, right, is_last = _add_tile(ring, at, left, right, fp8, half)
            at = next_trip(at)

        softmax = _take_softmax(ring, at, fp8, half)
        if sums.units_ptr is None:
            factor = final_factor(softmax, sink)
        else:
            unit = _fp16_unit(left, right)
            number_of_part = (place.query * grid.heads + head) * grid.splits + place.split
            gl.store(sums.units_ptr + 2 * number_of_part + half, unit, head < grid.heads)
            factor = 1 / unit
        to = moved(heads_of(sums.ptr, sums.strides, place), place.split * sums.split_stride)
        _store(to, place, grid, left, factor, 2 * half * PIECE)
        _store(to, place, grid, right, factor, (2 * half + 1) * PIECE)
        if half == 0:
            conclude_task(softmax, results, place, grid, head)
