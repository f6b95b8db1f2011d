"""What Sage's and Sol's Gluon kernels share.

A warpgroup attends for 64 queries, to a ring of K and V tiles that bulk copies keep filled. Two to
four warpgroups share a multiprocessor, so that one's softmax overlaps another's dots.
"""

from typing import NamedTuple

from torchattn_ops.common.device.numbers import LOG2E
from torchattn_ops.common.device.promotion import typical_key_scale
from torchattn_ops.common.device.queries import (
    Place,
    Queries,
    finish_rows,
    prepare_queries,
    rows_at,
    value_range,
)
from torchattn_ops.common.device.rows import Strides, head_rows, in_order
from torchattn_ops.common.device.softmax import Softmax, empty_softmax
from torchattn_ops.common.formats import Format
from torchattn_ops.common.quantise.calibration import K_CENTRE, load_calibration
from torchattn_ops.core._compat.gluon import barrier, gl, gluon, hopper, mbarrier, tma_load


class Ring(NamedTuple):
    """Trip t reads stage `t % stages`."""

    k_desc: gl.tensor
    v_desc: gl.tensor
    k: gl.tensor  # [stages, keys, channels], in shared memory
    v: gl.tensor  # [stages, channels, keys]; at "full" both are [stages, 1, 1, keys, channels]
    filled: gl.tensor  # a barrier for each stage


@gluon.constexpr_function
def mma_layout(columns: int, bits: int = 8) -> gl.NVMMADistributedLayout:
    """Of a dot's result. `bits` are its operands'."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.constexpr_function
def _memory_layout(channels: int) -> gl.DistributedLinearLayout:
    """Of Q and the output. Threads have the rows that they have in a dot, and runs of 4 channels.

    So a row's four threads cover 32 bytes, and a change of layout needs no shared memory.
    """
    runs = [[0, 1 << bit] for bit in range(4, channels.bit_length() - 1)]
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], *runs, [8, 0]],
        lane_bases=[[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, channels],
    )


@gluon.constexpr_function
def _score_layout(form: Format) -> gl.NVMMADistributedLayout:
    return mma_layout(form.tile, 8 if form.quantised else 16)


@gluon.jit
def score_rows(FORM: gl.constexpr) -> gl.tensor:
    """The numbers of a tile's rows, laid out as its scores are."""
    return gl.arange(0, 64, gl.SliceLayout(1, _score_layout(FORM)))


@gluon.jit
def score_columns(FORM: gl.constexpr) -> gl.tensor:
    return gl.arange(0, FORM.tile, gl.SliceLayout(0, _score_layout(FORM)))


@gluon.jit
def marked_rows() -> gl.tensor:
    return gl.arange(0, 64, gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def by_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """One value for each row, as a column beside `like`."""
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def by_thread(x: gl.tensor) -> gl.tensor:
    """A dot's result as [rows, the four threads that share a row, the columns that each has]."""
    runs = x.reshape(64, x.shape[1] // 8, 4, 2)
    return runs.permute(0, 2, 1, 3).reshape(64, 4, x.shape[1] // 4)


@gluon.jit
def _channels(count: gl.constexpr) -> gl.tensor:
    return gl.arange(0, count, gl.SliceLayout(0, _memory_layout(count)))


@gluon.constexpr_function
def _stacked(stages: int, shape: list[int], tiles: int = 1) -> list[int]:
    return [stages, tiles * shape[0], *shape[1:]]


@gluon.jit
def make_ring(
    k_desc: gl.tensor, v_desc: gl.tensor, STAGES: gl.constexpr, TILES: gl.constexpr = 1
) -> Ring:
    """With several TILES in a stage, K's make one longer tile, and V's stay apart."""
    k_shape: gl.constexpr = _stacked(STAGES, k_desc.block_type.shape, TILES)
    v_shape: gl.constexpr = _stacked(STAGES * TILES, v_desc.block_type.shape)
    k = gl.allocate_shared_memory(k_desc.dtype, k_shape, k_desc.layout)
    v = gl.allocate_shared_memory(v_desc.dtype, v_shape, v_desc.layout)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
    hopper.fence_async_shared()
    return Ring(k_desc=k_desc, v_desc=v_desc, k=k, v=v, filled=filled)


@gluon.jit
def expect(ring: Ring, trip: gl.tensor, wanted: gl.tensor) -> gl.tuple:
    """Announce the copies for a trip. Gives its stage, and the barrier that they signal."""
    stage = trip % ring.k.shape[0]
    filled = ring.filled.index(stage)
    tile_bytes: gl.constexpr = ring.k_desc.block_type.nbytes + ring.v_desc.block_type.nbytes
    mbarrier.expect(filled, tile_bytes * (ring.v.shape[0] // ring.k.shape[0]), wanted)
    return stage, filled


@gluon.jit
def fill(
    ring: Ring, trip: gl.tensor, k_tile: gl.tensor, v_tile: gl.tensor, wanted: gl.tensor
) -> None:
    """Start copying the quantised tiles that a trip will read."""
    stage, filled = expect(ring, trip, wanted)
    tma_load(ring.k_desc, [k_tile * ring.k.shape[1], 0], filled, ring.k.index(stage), wanted)
    tma_load(ring.v_desc, [v_tile * ring.v.shape[1], 0], filled, ring.v.index(stage), wanted)


@gluon.jit
def await_stage(ring: Ring, trip: gl.tensor) -> None:
    stages: gl.constexpr = ring.k.shape[0]
    mbarrier.wait(ring.filled.index(trip % stages), trip // stages & 1)


@gluon.jit
def _elements(
    ptr: gl.tensor,
    strides: Strides,
    place: Place,
    order_ptr: gl.tensor,
    channels: gl.tensor,
    dim: gl.constexpr,
    FORM: gl.constexpr,
) -> gl.tuple:
    """The addresses of the warpgroup's rows of q or of the output, and which of them exist."""
    layout: gl.constexpr = _memory_layout(channels.shape[0])
    tokens = place.token + gl.arange(0, 64, gl.SliceLayout(1, layout))
    end, matrix = place.token + place.remaining, head_rows(ptr, strides, place.head, place.heads)
    rows = in_order(order_ptr, tokens, end).to(gl.int64)[:, None] * matrix.row_stride
    at = matrix.ptr + (rows + channels.to(gl.int64)[None, :] * matrix.channel_stride)
    exist = (tokens < end)[:, None] & (channels < dim)[None, :]
    if FORM.aligned:  # in specialised warps, Triton can forget this
        at = gl.max_contiguous(gl.multiple_of(at, [8, 8]), [1, 4])
        exist = gl.max_constancy(exist, [1, 4])
    return at, exist


@gluon.jit
def prefetch_queries(q_ptr: gl.tensor, strides: Strides, place: Place, FORM: gl.constexpr) -> None:
    """Of two warpgroups, while their barriers are set up: a row for each thread of the first."""
    rows = gl.minimum(gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])), place.remaining - 1)
    matrix = rows_at(q_ptr, strides, place)
    for channel in gl.static_range(0, gl.constexpr(FORM.dim), 64):
        at = matrix.ptr + (rows.to(gl.int64) * matrix.row_stride + channel * matrix.channel_stride)
        gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [at], gl.int32, False, 1)


@gluon.jit
def read_queries(
    q_ptr: gl.tensor,
    strides: Strides,
    place: Place,
    FORM: gl.constexpr,
    order_ptr: gl.tensor = None,
) -> gl.tensor:
    at, exist = _elements(q_ptr, strides, place, order_ptr, _channels(FORM.pad), FORM.dim, FORM)
    return gl.load(at, exist, 0.0)


@gluon.jit
def share_queries(
    q: gl.tensor, scale: gl.tensor, calibration_ptr: gl.tensor, FORM: gl.constexpr
) -> Queries:
    """Prepare what `read_queries` gave, into shared memory."""
    if FORM.quantised:
        channels = _channels(FORM.pad)
        k_centre = load_calibration(calibration_ptr, K_CENTRE, channels, FORM)
        queries = prepare_queries(q, scale, k_centre, calibration_ptr, channels, FORM)
    else:
        zeros = no_softmax(FORM).total
        signed = (gl.where(scale < 0, -1.0, 1.0) * q.to(gl.float32)).to(q.dtype)
        queries = Queries(signed, zeros + gl.abs(scale) * LOG2E, centre_logit=zeros, noise=zeros)
    dtype: gl.constexpr = queries.operand.dtype
    shared: gl.constexpr = gl.NVMMASharedLayout.get_default_for(q.shape, dtype)
    operand = gl.allocate_shared_memory(dtype, q.shape, shared, queries.operand)
    hopper.fence_async_shared()
    barrier()
    layout: gl.constexpr = gl.SliceLayout(1, _score_layout(FORM))
    return Queries(
        operand=operand,
        scale=gl.convert_layout(queries.scale, layout),
        centre_logit=gl.convert_layout(queries.centre_logit, layout),
        noise=queries.noise,
    )


@gluon.jit
def key_scale(tile_scales_ptr: gl.tensor, tiles: gl.tensor, AT_ONCE: gl.constexpr) -> gl.tensor:
    """Each warp reads all the scales, so none waits for another."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
    run = gl.arange(0, AT_ONCE, gl.SliceLayout(0, layout))
    return typical_key_scale(tile_scales_ptr, tiles, run)


@gluon.jit
def drain(ring: Ring, trips: gl.tensor, FILLED: gl.constexpr) -> None:
    """Before the first trip: wait for the copies, which must not outlive the program."""
    for trip in gl.static_range(FILLED):
        mbarrier.wait(ring.filled.index(trip), 0, trip < trips)


@gluon.jit
def leave_if(leaves: gl.tensor, ring: Ring, trips: gl.tensor) -> None:
    """`drain` one stage and return. After a branch, ptxas makes the loop over pairs 3% slower."""
    drain(ring, gl.where(leaves, trips, 0), 1)
    exits: gl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $1, 0; @p exit; }"
    gl.inline_asm_elementwise(exits, "=r,r", [leaves.to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def no_softmax(FORM: gl.constexpr) -> Softmax:
    return empty_softmax(gl.zeros([64], gl.float32, gl.SliceLayout(1, _score_layout(FORM))))


@gluon.jit
def no_sums(FORM: gl.constexpr) -> gl.tensor:
    """The accumulator for 16-bit weights."""
    pad_v: gl.constexpr = FORM.pad_v
    return gl.zeros([64, pad_v], gl.float32, mma_layout(pad_v, 16))


@gluon.jit
def _keys_by_channels(tile: gl.tensor) -> gl.tensor:
    """Of one of the caller's tensors."""
    return tile.reshape([tile.shape[2], tile.shape[3]])


@gluon.jit
def start_scores(queries: Queries, ring: Ring, trip: gl.tensor) -> gl.tensor:
    """After `await_stage`."""
    stored = ring.k.index(trip % ring.k.shape[0])
    is_plain: gl.constexpr = len(stored.shape) > 2
    k = _keys_by_channels(stored) if is_plain else stored
    layout: gl.constexpr = mma_layout(k.shape[0], 16 if is_plain else 8)
    zeros = gl.full([64, k.shape[0]], 0, gl.float32 if is_plain else gl.int32, layout)
    return hopper.warpgroup_mma(
        queries.operand, k.permute((1, 0)), zeros, use_acc=False, is_async=True
    )


@gluon.jit
def values(ring: Ring, trip: gl.tensor) -> gl.tensor:
    """[keys, channels]."""
    stored = ring.v.index(trip % ring.v.shape[0])
    return _keys_by_channels(stored) if len(stored.shape) > 2 else stored.permute((1, 0))


@gluon.jit
def store_output(
    out_ptr: gl.tensor,
    strides: Strides,
    place: Place,
    pieces: gl.tuple,
    total: gl.tensor,
    calibration_ptr: gl.tensor,
    FORM: gl.constexpr,
    order_ptr: gl.tensor = None,
    BLIND: gl.constexpr = True,
) -> None:
    """`pieces` are the accumulator's, by channel. BLIND says that a row may have seen no key."""
    dtype: gl.constexpr = out_ptr.dtype.element_ty
    layout: gl.constexpr = pieces[0].type.layout
    width: gl.constexpr = pieces[0].shape[1]
    total = gl.convert_layout(total, gl.SliceLayout(1, layout))
    for piece in gl.static_range(len(pieces)):
        if FORM.quantised:
            of_piece = piece * width + gl.arange(0, width, gl.SliceLayout(0, layout))
            v_scale, v_centre = value_range(calibration_ptr, of_piece, FORM)
            out = finish_rows(pieces[piece], total, v_scale, v_centre, dtype, BLIND)
        else:
            out = finish_rows(pieces[piece], total, None, None, dtype, BLIND)
        channels = piece * width + _channels(width)
        at, exist = _elements(out_ptr, strides, place, order_ptr, channels, FORM.dim_v, FORM)
        gl.store(at, gl.convert_layout(out, _memory_layout(width)), exist)
