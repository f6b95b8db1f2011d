"""The shared memory and the full/empty barriers between the warpgroups of DSV4's Gluon kernel.

A tile of rows is gathered by the producer, scored by the QK consumer, and accumulated by the PV
consumers. It takes two KV stages, one for each *half* of its 512 channels. A stage is two *chunks*
of 128 channels, which are released one by one, so that the first is being refilled while the second
is still read.

With floating pools, the first half of Q goes through a KV stage too, and is then held in registers.
That makes room for a fifth stage. With FP8 pages, dequantising needs those registers.
"""

from typing import NamedTuple

from torchattn_ops.core._compat.gluon import barrier, gl, gluon, mbarrier

BLOCK_M, BLOCK_N, CHUNK = gl.constexpr(64), gl.constexpr(64), gl.constexpr(128)
_TILE = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
IN_EACH_WARP = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0])))
_COPIES = gl.constexpr(128)  # arrivals, one for each thread of the producer


class Pipeline(NamedTuple):
    """All of shared memory.

    What changes with each iteration has two buffers, and `flags` has four.
    """

    rows: gl.tensor  # [chunks, BLOCK_N, CHUNK]
    kv_full: gl.tensor  # a barrier for each KV stage
    kv_empty: gl.tensor  # a barrier for each chunk
    q: gl.tensor  # [chunks, BLOCK_M, CHUNK], the chunks that are not held in registers
    q_full: gl.tensor
    q_empty: gl.tensor
    flags: gl.tensor  # [4, BLOCK_N]; see `publish_flags`
    flags_full: gl.tensor
    weights: gl.tensor  # [2, BLOCK_M, BLOCK_N]: P
    rescale: gl.tensor  # [2, BLOCK_M]: the accumulator's factor
    softmax: gl.tensor  # [2 * 3, BLOCK_M]: the `Softmax`, written on a task's last iteration
    p_full: gl.tensor  # signals that those three are written
    p_empty: gl.tensor  # signals that both PV consumers have read them
    pv_turn: gl.tensor  # [2 * 2]: signals that a PV consumer may issue its wgmmas


class PipelineState(NamedTuple):
    """How far a warpgroup has come. Each field counts through all of the program's tasks."""

    task: gl.tensor  # counts from 1
    iteration: gl.tensor
    half: gl.tensor  # KV stages so far


class KVStage(NamedTuple):
    """Where one half of a tile lies in the pipeline."""

    half: gl.tensor  # the stage's index
    chunk: gl.tensor  # the index of its first chunk
    phase: gl.tensor  # the phase of its barriers


@gluon.jit
def _barriers(count: gl.constexpr, arrivals: gl.constexpr = 1) -> gl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(barriers.index(index), count=arrivals)
    return barriers


@gluon.jit
def make_pipeline(dtype: gl.constexpr, fp8: gl.constexpr) -> Pipeline:
    """Allocate the shared memory, and initialise the barriers."""
    held: gl.constexpr = 0 if fp8 else 2
    return Pipeline(
        rows=gl.allocate_shared_memory(dtype, [8 + held, BLOCK_N, CHUNK], _TILE),
        kv_full=_barriers(4 + held // 2, _COPIES + 1 if fp8 else _COPIES),
        kv_empty=_barriers(8 + held),
        q=gl.allocate_shared_memory(dtype, [4 - held, BLOCK_M, CHUNK], _TILE),
        q_full=_barriers(1, _COPIES),
        q_empty=_barriers(1),
        flags=gl.allocate_shared_memory(gl.int16, [4, BLOCK_N], _VECTOR),
        flags_full=_barriers(4),
        weights=gl.allocate_shared_memory(dtype, [2, BLOCK_M, BLOCK_N], _TILE),
        rescale=gl.allocate_shared_memory(gl.float32, [2, BLOCK_M], _VECTOR),
        softmax=gl.allocate_shared_memory(gl.float32, [2 * 3, BLOCK_M], _VECTOR),
        p_full=_barriers(2),
        p_empty=_barriers(2, arrivals=2),
        pv_turn=_barriers(2 * 2),
    )


@gluon.jit
def channels(first: gl.constexpr, count: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """Return the channel indices [first, first + count), as a row in `layout`."""
    return gl.arange(first, first + count, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def initial_state() -> PipelineState:
    return PipelineState(task=gl.to_tensor(0), iteration=gl.to_tensor(0), half=gl.to_tensor(0))


@gluon.jit
def start_task(pipe: Pipeline, state: PipelineState) -> PipelineState:
    """Advance to the next task, past the KV stage that its Q takes, if it takes one."""
    return PipelineState(
        task=state.task + 1, iteration=state.iteration, half=state.half + (4 - pipe.q.shape[0]) // 2
    )


@gluon.jit
def next_iteration(state: PipelineState) -> PipelineState:
    return PipelineState(task=state.task, iteration=state.iteration + 1, half=state.half + 2)


@gluon.jit
def kv_stage(pipe: Pipeline, state: PipelineState, ahead: gl.constexpr) -> KVStage:
    """Return the stage that is `ahead` halves after the iteration's first.

    Q's, if any, is at -1.
    """
    half = state.half + ahead
    halves: gl.constexpr = pipe.rows.shape[0] // 2
    laps = (half.to(gl.uint32) // halves).to(gl.int32)
    return KVStage(half=half - laps * halves, chunk=(half - laps * halves) * 2, phase=laps & 1)


@gluon.jit
def opaque_zero(state: PipelineState) -> gl.tensor:
    """Return a zero that the compilers cannot fold, and must take to change with each iteration."""
    return state.iteration >> 31


@gluon.jit
def q_chunk(pipe: Pipeline, state: PipelineState, chunk: gl.constexpr) -> gl.tensor:
    """Return a chunk of Q in shared memory.

    A constant index would keep its addresses in registers.
    """
    return pipe.q.index(chunk - 4 + pipe.q.shape[0] + opaque_zero(state))


@gluon.jit
def signal(to: gl.tensor) -> None:
    """Arrive at a barrier once the whole warpgroup has reached this point."""
    barrier()
    mbarrier.arrive(to)


@gluon.jit
def publish_flags(
    pipe: Pipeline, iteration: gl.tensor, live: gl.tensor, is_last: gl.tensor
) -> None:
    """Tell the consumers which columns are live (bit 0) and whether the task ends (bit 1).

    Only the producer reads the slots and the counts.
    """
    flags = pipe.flags.index(iteration & 3)
    flags.store((live.to(gl.int32) + 2 * is_last.to(gl.int32)).to(gl.int16))
    signal(pipe.flags_full.index(iteration & 3))


@gluon.jit
def read_flags(pipe: Pipeline, iteration: gl.tensor) -> gl.tensor:
    return pipe.flags.index(iteration & 3).load(IN_EACH_WARP)


@gluon.jit
def is_full_and_last(flags: gl.tensor) -> gl.tuple:
    """Return whether all of an iteration's columns are live, and whether it ends its task."""
    least = gl.min(flags.to(gl.int32), 0)
    return least & 1 != 0, least >= 2


@gluon.jit
def read_live(pipe: Pipeline, iteration: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    return pipe.flags.index(iteration & 3).load(layout) & 1 != 0
