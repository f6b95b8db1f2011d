"""The shared memory and barriers through which the warpgroups of the kernel work together.

Rows go round a ring: gathered, scored, summed, and their place filled again. A tile enters it as
two halves of the channels. Each half is two pieces, which are freed one by one, so that the first
is being refilled while the second is still summed.

With floating pools, the first half of Q goes through the ring too, and is then held in registers.
That makes room for a fifth half. With FP8 pages, dequantising needs those registers.
"""

from typing import NamedTuple

from torchattn_ops.core._compat.gluon import barrier, gl, gluon, mbarrier

HEADS, BLOCK_N, PIECE = gl.constexpr(64), gl.constexpr(64), gl.constexpr(128)
_TILE = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
IN_EACH_WARP = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0])))
_COPIES = gl.constexpr(128)  # arrivals, one for each thread that gathers


class Ring(NamedTuple):
    """What there is one of for each trip is kept for the last two trips, or four."""

    rows: gl.tensor  # [pieces, BLOCK_N, PIECE]
    filled: gl.tensor  # a barrier for each half,
    freed: gl.tensor  # and one for each piece
    q: gl.tensor  # [pieces, HEADS, PIECE], those that are not held in registers
    q_filled: gl.tensor
    q_freed: gl.tensor
    flags: gl.tensor  # [4, BLOCK_N]; see `describe`
    described: gl.tensor
    weights: gl.tensor  # [2, HEADS, BLOCK_N]
    decay: gl.tensor  # [2, HEADS], the factor for the sums so far
    softmax: gl.tensor  # [2 * 3, HEADS], on a task's last trip
    scored: gl.tensor  # those three are written,
    summed: gl.tensor  # and have been read
    turn: gl.tensor  # [2 * 2]: the matrix units are ready for a half's sum


class Cursor(NamedTuple):
    """How far a warpgroup has come. Each counts through all of its program's work."""

    task: gl.tensor  # counts from 1
    trip: gl.tensor
    half: gl.tensor


class Seat(NamedTuple):
    """A half's place in the ring."""

    half: gl.tensor
    piece: gl.tensor  # its first
    phase: gl.tensor  # of its barriers


@gluon.jit
def _barriers(count: gl.constexpr, arrivals: gl.constexpr = 1) -> gl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(count):
        mbarrier.init(barriers.index(at), count=arrivals)
    return barriers


@gluon.jit
def make_ring(dtype: gl.constexpr, fp8: gl.constexpr) -> Ring:
    held: gl.constexpr = 0 if fp8 else 2
    return Ring(
        rows=gl.allocate_shared_memory(dtype, [8 + held, BLOCK_N, PIECE], _TILE),
        filled=_barriers(4 + held // 2, _COPIES + 1 if fp8 else _COPIES),
        freed=_barriers(8 + held),
        q=gl.allocate_shared_memory(dtype, [4 - held, HEADS, PIECE], _TILE),
        q_filled=_barriers(1, _COPIES),
        q_freed=_barriers(1),
        flags=gl.allocate_shared_memory(gl.int16, [4, BLOCK_N], _VECTOR),
        described=_barriers(4),
        weights=gl.allocate_shared_memory(dtype, [2, HEADS, BLOCK_N], _TILE),
        decay=gl.allocate_shared_memory(gl.float32, [2, HEADS], _VECTOR),
        softmax=gl.allocate_shared_memory(gl.float32, [2 * 3, HEADS], _VECTOR),
        scored=_barriers(2),
        summed=_barriers(2, arrivals=2),
        turn=_barriers(2 * 2),
    )


@gluon.jit
def channels(first: gl.constexpr, count: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return gl.arange(first, first + count, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def start() -> Cursor:
    return Cursor(task=gl.to_tensor(0), trip=gl.to_tensor(0), half=gl.to_tensor(0))


@gluon.jit
def start_task(ring: Ring, at: Cursor) -> Cursor:
    """Steps over Q's half, if that is in the ring."""
    return Cursor(task=at.task + 1, trip=at.trip, half=at.half + (4 - ring.q.shape[0]) // 2)


@gluon.jit
def next_trip(at: Cursor) -> Cursor:
    return Cursor(task=at.task, trip=at.trip + 1, half=at.half + 2)


@gluon.jit
def seat(ring: Ring, at: Cursor, ahead: gl.constexpr) -> Seat:
    """Of the half that is so far ahead of the trip's first. Q's, if any, is just before a task."""
    half = at.half + ahead
    halves: gl.constexpr = ring.rows.shape[0] // 2
    laps = (half.to(gl.uint32) // halves).to(gl.int32)
    return Seat(half=half - laps * halves, piece=(half - laps * halves) * 2, phase=laps & 1)


@gluon.jit
def opaque_zero(at: Cursor) -> gl.tensor:
    """The compilers cannot see through it, and must take it to change from trip to trip."""
    return at.trip >> 31


@gluon.jit
def q_piece(ring: Ring, at: Cursor, piece: gl.constexpr) -> gl.tensor:
    """One that is not held. With a constant index, all its addresses would be kept in registers."""
    return ring.q.index(piece - 4 + ring.q.shape[0] + opaque_zero(at))


@gluon.jit
def signal(to: gl.tensor) -> None:
    """Arrive once all of the warpgroup is here."""
    barrier()
    mbarrier.arrive(to)


@gluon.jit
def describe(ring: Ring, trip: gl.tensor, live: gl.tensor, is_last: gl.tensor) -> None:
    """Only the warpgroup that gathers reads the slots and counts. The others learn them here."""
    ring.flags.index(trip & 3).store((live.to(gl.int32) + 2 * is_last.to(gl.int32)).to(gl.int16))
    signal(ring.described.index(trip & 3))


@gluon.jit
def read_flags(ring: Ring, trip: gl.tensor) -> gl.tensor:
    return ring.flags.index(trip & 3).load(IN_EACH_WARP)


@gluon.jit
def is_whole_and_last(flags: gl.tensor) -> gl.tuple:
    """Whether all of the trip's columns are live, and whether it ends its task."""
    least = gl.min(flags.to(gl.int32), 0)
    return least & 1 != 0, least >= 2


@gluon.jit
def read_live(ring: Ring, trip: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    return ring.flags.index(trip & 3).load(layout) & 1 != 0
