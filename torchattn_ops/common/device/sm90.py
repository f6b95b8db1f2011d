"""What Sage's and Sol's Gluon kernels share: the TMA pipeline, the QK^T wgmma, Q and the output.

A consumer warpgroup attends for 64 queries, to K and V tiles that TMA loads into the stages of a
shared-memory pipeline. Two to four warpgroups share an SM, so that one's softmax overlaps another's
wgmmas.
"""

from typing import NamedTuple

from torchattn_ops.common.device.numbers import LOG2E
from torchattn_ops.common.device.queries import (
    Queries,
    WorkTile,
    normalise_rows,
    prepare_queries,
    query_rows,
    value_range,
)
from torchattn_ops.common.device.rows import Strides, head_matrix, tokens_at
from torchattn_ops.common.device.softmax import Softmax, empty_softmax
from torchattn_ops.common.formats import ROTATED, Format
from torchattn_ops.common.quantise.calibration import K_CENTRE, load_calibration
from torchattn_ops.core._compat.gluon import barrier, gl, gluon, hopper, mbarrier, tma_load

_Q_RUN, _OUT_RUN = gl.constexpr(ROTATED), gl.constexpr(4)


class Pipeline(NamedTuple):
    """The shared-memory stages of K and V. Iteration i reads stage `i % stages`."""

    k_desc: gl.tensor  # TMA descriptors
    v_desc: gl.tensor
    k: gl.tensor  # [stages, keys, channels], in shared memory
    v: gl.tensor  # [stages, channels, keys]; at "full" both are [stages, 1, 1, keys, channels]
    full_barriers: gl.tensor  # one for each stage; it completes when the stage's TMA loads land


@gluon.constexpr_function
def mma_layout(columns: int, bits: int = 8) -> gl.NVMMADistributedLayout:
    """Return the layout of a wgmma's [64, columns] result, for operands of `bits` bits."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.constexpr_function
def _memory_layout(channels: int, run: int) -> gl.DistributedLinearLayout:
    """Return a layout in which a thread has the rows that it has in a wgmma, in runs of channels.

    Q is loaded in runs of ROTATED, so that rotating it exchanges nothing. The output is stored in
    runs of 4: a row's four threads then cover 32 bytes, and its change of layout needs no shared
    memory.
    """
    run = min(run, channels // 4)
    steps = [1 << bit for bit in range(channels.bit_length() - 1)]
    return gl.DistributedLinearLayout(
        reg_bases=[*([0, step] for step in steps if step not in (run, 2 * run)), [8, 0]],
        lane_bases=[[0, run], [0, 2 * run], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, channels],
    )


@gluon.constexpr_function
def _score_layout(form: Format) -> gl.NVMMADistributedLayout:
    return mma_layout(form.tile, 8 if form.quantised else 16)


@gluon.jit
def score_rows(FMT: gl.constexpr) -> gl.tensor:
    """Return the row indices 0..63, in the layout of a tile's scores."""
    return gl.arange(0, 64, gl.SliceLayout(1, _score_layout(FMT)))


@gluon.jit
def score_columns(FMT: gl.constexpr) -> gl.tensor:
    """Return a tile's key indices, in the layout of its scores."""
    return gl.arange(0, FMT.tile, gl.SliceLayout(0, _score_layout(FMT)))


@gluon.jit
def flag_rows() -> gl.tensor:
    """Return the row indices 0..63, in a layout for storing promotion flags."""
    return gl.arange(0, 64, gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def as_column(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Turn one value for each row into a [rows, 1] column that broadcasts against `like`."""
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def split_by_thread(x: gl.tensor) -> gl.tensor:
    """View a wgmma's result as [rows, the four threads of a row, each thread's columns]."""
    runs = x.reshape(64, x.shape[1] // 8, 4, 2)
    return runs.permute(0, 2, 1, 3).reshape(64, 4, x.shape[1] // 4)


@gluon.jit
def _channels(count: gl.constexpr, run: gl.constexpr) -> gl.tensor:
    return gl.arange(0, count, gl.SliceLayout(0, _memory_layout(count, run)))


@gluon.constexpr_function
def _stacked(stages: int, shape: list[int], tiles: int = 1) -> list[int]:
    return [stages, tiles * shape[0], *shape[1:]]


@gluon.jit
def make_pipeline(
    k_desc: gl.tensor, v_desc: gl.tensor, STAGES: gl.constexpr, TILES: gl.constexpr = 1
) -> Pipeline:
    """Allocate the stages and their full barriers.

    With several TILES in a stage, K's form one longer tile, and V's stay separate.
    """
    k_shape: gl.constexpr = _stacked(STAGES, k_desc.block_type.shape, TILES)
    v_shape: gl.constexpr = _stacked(STAGES * TILES, v_desc.block_type.shape)
    k = gl.allocate_shared_memory(k_desc.dtype, k_shape, k_desc.layout)
    v = gl.allocate_shared_memory(v_desc.dtype, v_shape, v_desc.layout)
    full_barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full_barriers.index(stage), count=1)
    hopper.fence_async_shared()
    return Pipeline(k_desc=k_desc, v_desc=v_desc, k=k, v=v, full_barriers=full_barriers)


@gluon.jit
def expect_tma(pipe: Pipeline, iteration: gl.tensor, wanted: gl.tensor) -> gl.tuple:
    """Arm an iteration's full barrier with its TMA byte count.

    Returns the stage and the barrier.
    """
    stage = iteration % pipe.k.shape[0]
    full_barrier = pipe.full_barriers.index(stage)
    tile_bytes: gl.constexpr = pipe.k_desc.block_type.nbytes + pipe.v_desc.block_type.nbytes
    mbarrier.expect(full_barrier, tile_bytes * (pipe.v.shape[0] // pipe.k.shape[0]), wanted)
    return stage, full_barrier


@gluon.jit
def load_stage(
    pipe: Pipeline, iteration: gl.tensor, k_tile: gl.tensor, v_tile: gl.tensor, wanted: gl.tensor
) -> None:
    """Issue the TMA loads of the quantised K and V tiles that an iteration will read."""
    stage, full_barrier = expect_tma(pipe, iteration, wanted)
    tma_load(pipe.k_desc, [k_tile * pipe.k.shape[1], 0], full_barrier, pipe.k.index(stage), wanted)
    tma_load(pipe.v_desc, [v_tile * pipe.v.shape[1], 0], full_barrier, pipe.v.index(stage), wanted)


@gluon.jit
def wait_full(pipe: Pipeline, iteration: gl.tensor) -> None:
    """Wait until an iteration's stage has been loaded."""
    stages: gl.constexpr = pipe.k.shape[0]
    mbarrier.wait(pipe.full_barriers.index(iteration % stages), iteration // stages & 1)


@gluon.jit
def _elements(
    ptr: gl.tensor,
    strides: Strides,
    work: WorkTile,
    order_ptr: gl.tensor,
    channels: gl.tensor,
    dim: gl.constexpr,
    run: gl.constexpr,
    FMT: gl.constexpr,
) -> gl.tuple:
    """Return the addresses of the warpgroup's rows of q or of the output, and their mask."""
    layout: gl.constexpr = _memory_layout(channels.shape[0], run)
    tokens = work.token + gl.arange(0, 64, gl.SliceLayout(1, layout))
    end, matrix = work.token + work.remaining, head_matrix(ptr, strides, work.head, work.heads)
    rows = tokens_at(order_ptr, tokens, end).to(gl.int64)[:, None] * matrix.row_stride
    at = matrix.ptr + (rows + channels.to(gl.int64)[None, :] * matrix.channel_stride)
    exist = (tokens < end)[:, None] & (channels < dim)[None, :]
    if FMT.aligned:  # Triton can lose the alignment in warp-specialised partitions
        at = gl.max_contiguous(gl.multiple_of(at, [16, 16]), [1, 8])
        exist = gl.max_constancy(exist, [1, 8])
    return at, exist


@gluon.jit
def prefetch_queries(q_ptr: gl.tensor, strides: Strides, work: WorkTile, FMT: gl.constexpr) -> None:
    """Prefetch both consumers' rows of Q into L2, one per thread, while barriers are set up."""
    rows = gl.minimum(gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])), work.remaining - 1)
    matrix = query_rows(q_ptr, strides, work)
    for channel in gl.static_range(0, gl.constexpr(FMT.dim), 64):
        at = matrix.ptr + (rows.to(gl.int64) * matrix.row_stride + channel * matrix.channel_stride)
        gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [at], gl.int32, False, 1)


@gluon.jit
def read_queries(
    q_ptr: gl.tensor,
    strides: Strides,
    work: WorkTile,
    FMT: gl.constexpr,
    order_ptr: gl.tensor = None,
) -> gl.tensor:
    """Load the warpgroup's [64, block_d] tile of Q into registers."""
    channels = _channels(FMT.block_d, _Q_RUN)
    at, exist = _elements(q_ptr, strides, work, order_ptr, channels, FMT.dim, _Q_RUN, FMT)
    return gl.load(at, exist, 0.0)


@gluon.jit
def queries_to_shared(
    q: gl.tensor, scale: gl.tensor, calibration_ptr: gl.tensor, FMT: gl.constexpr
) -> Queries:
    """Quantise the tile from `read_queries`, and put it in shared memory as a wgmma operand."""
    if FMT.quantised:
        channels = _channels(FMT.block_d, _Q_RUN)
        k_centre = load_calibration(calibration_ptr, K_CENTRE, channels, FMT)
        queries = prepare_queries(q, scale, k_centre, calibration_ptr, channels, FMT)
    else:
        zeros = init_softmax(FMT).row_sum
        signed = (gl.where(scale < 0, -1.0, 1.0) * q.to(gl.float32)).to(q.dtype)
        queries = Queries(signed, zeros + gl.abs(scale) * LOG2E, centre_logit=zeros, noise=zeros)
    dtype: gl.constexpr = queries.operand.dtype
    shared: gl.constexpr = gl.NVMMASharedLayout.get_default_for(q.shape, dtype)
    operand = gl.allocate_shared_memory(dtype, q.shape, shared, queries.operand)
    hopper.fence_async_shared()
    barrier()
    layout: gl.constexpr = gl.SliceLayout(1, _score_layout(FMT))
    return Queries(
        operand=operand,
        scale=gl.convert_layout(queries.scale, layout),
        centre_logit=gl.convert_layout(queries.centre_logit, layout),
        noise=queries.noise,
    )


@gluon.jit
def entry_offsets(AT_ONCE: gl.constexpr) -> gl.tensor:
    """Return the offsets of one load of entries. Each warp reads all, so none waits for another."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
    return gl.arange(0, AT_ONCE, gl.SliceLayout(0, layout))


@gluon.jit
def drain(pipe: Pipeline, iterations: gl.tensor, LOADED: gl.constexpr) -> None:
    """Wait for the first LOADED stages before an early exit: TMA must not outlive its program."""
    for iteration in gl.static_range(LOADED):
        mbarrier.wait(pipe.full_barriers.index(iteration), 0, iteration < iterations)


@gluon.jit
def exit_if(condition: gl.tensor, pipe: Pipeline, iterations: gl.tensor) -> None:
    """If `condition` holds, `drain` one stage and exit the program.

    It is a predicated exit because after a branch, ptxas makes Sol's FP8 loop 3% slower.
    """
    drain(pipe, gl.where(condition, iterations, 0), 1)
    ptx: gl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $1, 0; @p exit; }"
    gl.inline_asm_elementwise(ptx, "=r,r", [condition.to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def fresh_program_id() -> gl.tensor:
    """Return the program id in a way that the compiler does not recognise.

    A work tile that is located again from it has taken no registers in the loops before.
    """
    return gl.inline_asm_elementwise("mov.u32 $0, %ctaid.x;", "=r", [], gl.int32, False, 1)


@gluon.jit
def init_softmax(FMT: gl.constexpr) -> Softmax:
    return empty_softmax(gl.zeros([64], gl.float32, gl.SliceLayout(1, _score_layout(FMT))))


@gluon.jit
def init_acc(FMT: gl.constexpr) -> gl.tensor:
    """Return a zero accumulator for 16-bit weights."""
    block_dv: gl.constexpr = FMT.block_dv
    return gl.zeros([64, block_dv], gl.float32, mma_layout(block_dv, 16))


@gluon.jit
def _keys_by_channels(tile: gl.tensor) -> gl.tensor:
    """View a [1, 1, keys, channels] TMA tile of an unquantised tensor as [keys, channels]."""
    return tile.reshape([tile.shape[2], tile.shape[3]])


@gluon.jit
def issue_qk(queries: Queries, pipe: Pipeline, iteration: gl.tensor) -> gl.tensor:
    """Issue the asynchronous QK^T wgmma of an iteration. Call `wait_full` first."""
    stored = pipe.k.index(iteration % pipe.k.shape[0])
    is_plain: gl.constexpr = len(stored.shape) > 2
    k = _keys_by_channels(stored) if is_plain else stored
    layout: gl.constexpr = mma_layout(k.shape[0], 16 if is_plain else 8)
    zeros = gl.full([64, k.shape[0]], 0, gl.float32 if is_plain else gl.int32, layout)
    return hopper.warpgroup_mma(
        queries.operand, k.permute((1, 0)), zeros, use_acc=False, is_async=True
    )


@gluon.jit
def v_operand(pipe: Pipeline, iteration: gl.tensor) -> gl.tensor:
    """Return an iteration's tile of V in shared memory, as [keys, channels]."""
    stored = pipe.v.index(iteration % pipe.v.shape[0])
    return _keys_by_channels(stored) if len(stored.shape) > 2 else stored.permute((1, 0))


@gluon.jit
def store_output(
    out_ptr: gl.tensor,
    strides: Strides,
    work: WorkTile,
    chunks: gl.tuple,
    row_sum: gl.tensor,
    calibration_ptr: gl.tensor,
    FMT: gl.constexpr,
    order_ptr: gl.tensor = None,
    MAY_BE_EMPTY: gl.constexpr = True,
) -> None:
    """Normalise and store the accumulator, which comes as `chunks` of its channels.

    MAY_BE_EMPTY says that a row may have seen no key.
    """
    dtype: gl.constexpr = out_ptr.dtype.element_ty
    layout: gl.constexpr = chunks[0].type.layout
    width: gl.constexpr = chunks[0].shape[1]
    row_sum = gl.convert_layout(row_sum, gl.SliceLayout(1, layout))
    for chunk in gl.static_range(len(chunks)):
        if FMT.quantised:
            chunk_channels = chunk * width + gl.arange(0, width, gl.SliceLayout(0, layout))
            v_scale, v_centre = value_range(calibration_ptr, chunk_channels, FMT)
            out = normalise_rows(chunks[chunk], row_sum, v_scale, v_centre, dtype, MAY_BE_EMPTY)
        else:
            out = normalise_rows(chunks[chunk], row_sum, None, None, dtype, MAY_BE_EMPTY)
        channels = chunk * width + _channels(width, _OUT_RUN)
        at, exist = _elements(out_ptr, strides, work, order_ptr, channels, FMT.dim_v, _OUT_RUN, FMT)
        gl.store(at, gl.convert_layout(out, _memory_layout(width, _OUT_RUN)), exist)
