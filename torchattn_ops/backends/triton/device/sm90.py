"""What Sage's and Sol's Gluon kernels share, at the quantised precisions.

A program attends for 64 queries with each of its warpgroups, and keeps its own ring of K and V
tiles filled by bulk copies. Registers are capped so that three or four warpgroups share a
multiprocessor: one's softmax then overlaps another's dots.

On each trip a kernel calls `start_scores`, fills the ring ahead while that dot runs, and then
calls `await_scores` and `accumulate`.
"""

from typing import NamedTuple

from ...._compat.gluon import barrier, bulk_load, gl, gluon, hopper, mbarrier
from .calibration import K_CENTRE, load_calibration
from .numbers import to_operand_order
from .promotion import SCALES_AT_ONCE, Marks, promote, typical_key_scale
from .queries import Place, Queries, finish_rows, prepare_queries, value_range
from .rows import Strides, head_rows, in_order, load_rows, store_rows
from .softmax import Scores, Softmax, empty_softmax, weigh


class Ring(NamedTuple):
    """Trip t reads stage `t % stages`."""

    k_desc: gl.tensor
    v_desc: gl.tensor
    k: gl.tensor  # [stages, keys, channels], in shared memory
    v: gl.tensor  # [stages, channels, keys]
    filled: gl.tensor  # a barrier for each stage


@gluon.constexpr_function
def mma_layout(warps: int, columns: int, bits: int = 8) -> gl.NVMMADistributedLayout:
    """Of a dot's result. `bits` are its operands'."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 256 // bits])


@gluon.constexpr_function
def plain_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def score_rows(FORM: gl.constexpr) -> gl.tensor:
    """The numbers of a tile's rows, laid out as its scores are."""
    warps: gl.constexpr = gl.num_warps()
    return gl.arange(0, 16 * warps, gl.SliceLayout(1, mma_layout(warps, FORM.tile)))


@gluon.jit
def score_columns(FORM: gl.constexpr) -> gl.tensor:
    return gl.arange(0, FORM.tile, gl.SliceLayout(0, mma_layout(gl.num_warps(), FORM.tile)))


@gluon.jit
def _channels(count: gl.constexpr) -> gl.tensor:
    return gl.arange(0, count, gl.SliceLayout(0, plain_layout(gl.num_warps())))


@gluon.jit
def make_ring(k_desc: gl.tensor, v_desc: gl.tensor, STAGES: gl.constexpr) -> Ring:
    k_shape: gl.constexpr = k_desc.block_type.shape
    v_shape: gl.constexpr = v_desc.block_type.shape
    k = gl.allocate_shared_memory(k_desc.dtype, [STAGES, k_shape[0], k_shape[1]], k_desc.layout)
    v = gl.allocate_shared_memory(v_desc.dtype, [STAGES, v_shape[0], v_shape[1]], v_desc.layout)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
    hopper.fence_async_shared()
    return Ring(k_desc=k_desc, v_desc=v_desc, k=k, v=v, filled=filled)


@gluon.jit
def fill(
    ring: Ring, trip: gl.tensor, k_tile: gl.tensor, v_tile: gl.tensor, wanted: gl.tensor
) -> None:
    """Start copying the tiles that a trip will read."""
    stage = trip % ring.k.shape[0]
    filled = ring.filled.index(stage)
    k_at, v_at = k_tile * ring.k.shape[1], v_tile * ring.v.shape[1]
    mbarrier.expect(filled, ring.k_desc.block_type.nbytes + ring.v_desc.block_type.nbytes, wanted)
    bulk_load(ring.k_desc, [k_at, 0], filled, ring.k.index(stage), wanted)
    bulk_load(ring.v_desc, [v_at, 0], filled, ring.v.index(stage), wanted)


@gluon.jit
def _tokens(place: Place, order_ptr: gl.tensor) -> gl.tuple:
    """The program's queries within their head, and which of them exist."""
    warps: gl.constexpr = gl.num_warps()
    tokens = place.token + gl.arange(0, 16 * warps, gl.SliceLayout(1, plain_layout(warps)))
    end = place.token + place.remaining
    return in_order(order_ptr, tokens, end), tokens < end


@gluon.jit
def read_queries(
    q_ptr: gl.tensor,
    strides: Strides,
    place: Place,
    FORM: gl.constexpr,
    order_ptr: gl.tensor = None,
) -> gl.tensor:
    matrix = head_rows(q_ptr, strides, place.head, place.heads)
    tokens, exist = _tokens(place, order_ptr)
    return load_rows(matrix, tokens, exist, _channels(FORM.pad), FORM.dim)


@gluon.jit
def share_queries(
    q: gl.tensor, scale: gl.tensor, calibration_ptr: gl.tensor, ring: Ring, FORM: gl.constexpr
) -> Queries:
    """Quantise what `read_queries` gave, into shared memory."""
    channels = _channels(FORM.pad)
    k_centre = load_calibration(calibration_ptr, K_CENTRE, channels, FORM)
    queries = prepare_queries(q, scale, k_centre, calibration_ptr, channels, FORM)
    operand = gl.allocate_shared_memory(gl.int8, q.shape, ring.k_desc.layout, queries.operand)
    hopper.fence_async_shared()
    barrier()
    layout: gl.constexpr = gl.SliceLayout(1, mma_layout(gl.num_warps(), FORM.tile))
    return Queries(
        operand=operand,
        scale=gl.convert_layout(queries.scale, layout),
        centre_logit=gl.convert_layout(queries.centre_logit, layout),
        noise=queries.noise,
    )


@gluon.jit
def key_scale(tile_scales_ptr: gl.tensor, tiles: gl.tensor) -> gl.tensor:
    """Each warp reads all the scales, so none waits for another."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0])
    run = gl.arange(0, SCALES_AT_ONCE, gl.SliceLayout(0, layout))
    return typical_key_scale(tile_scales_ptr, tiles, run)


@gluon.jit
def promotes(marks: Marks, errors: gl.tensor, limit: gl.tensor) -> gl.tensor:
    warps: gl.constexpr = gl.num_warps()
    rows = gl.arange(0, 16 * warps, gl.BlockedLayout([1], [32], [warps], [0]))
    return promote(marks, rows, errors, limit)


@gluon.jit
def drain(ring: Ring, trips: gl.tensor, FILLED: gl.constexpr) -> None:
    """Before the first trip: wait for the copies, which must not outlive the program."""
    for trip in gl.static_range(FILLED):
        mbarrier.wait(ring.filled.index(trip), 0, trip < trips)


@gluon.jit
def leave_if(leaves: gl.tensor, ring: Ring, trips: gl.tensor, FILLED: gl.constexpr) -> None:
    """`drain` and return, with no branch. After one, ptxas makes the loop over pairs 3% slower."""
    drain(ring, gl.where(leaves, trips, 0), FILLED)
    exits: gl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $1, 0; @p exit; }"
    gl.inline_asm_elementwise(exits, "=r,r", [leaves.to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def empty_sums(FORM: gl.constexpr) -> gl.tuple:
    """The softmax and the accumulator before the first trip."""
    pad_v: gl.constexpr = FORM.pad_v
    warps: gl.constexpr = gl.num_warps()
    zeros = gl.zeros([16 * warps], gl.float32, gl.SliceLayout(1, mma_layout(warps, FORM.tile)))
    layout: gl.constexpr = mma_layout(warps, pad_v, 8 if FORM.operand_order else 16)
    return empty_softmax(zeros), gl.zeros([16 * warps, pad_v], gl.float32, layout)


@gluon.jit
def start_scores(queries: Queries, ring: Ring, trip: gl.tensor) -> gl.tensor:
    stages: gl.constexpr = ring.k.shape[0]
    keys: gl.constexpr = ring.k.shape[1]
    mbarrier.wait(ring.filled.index(trip % stages), trip // stages & 1)
    k = ring.k.index(trip % stages).permute((1, 0))
    zeros = gl.zeros([16 * gl.num_warps(), keys], gl.int32, mma_layout(gl.num_warps(), keys))
    return hopper.warpgroup_mma(queries.operand, k, zeros, use_acc=False, is_async=True)


@gluon.jit
def await_scores(pending: gl.tensor, scale: gl.tensor) -> Scores:
    return Scores(raw=hopper.warpgroup_mma_wait(0, deps=[pending]), scale=scale)


@gluon.jit
def values(ring: Ring, trip: gl.tensor) -> gl.tensor:
    return ring.v.index(trip % ring.v.shape[0]).permute((1, 0))


@gluon.jit
def accumulate(
    acc: gl.tensor,
    softmax: Softmax,
    scores: Scores,
    ring: Ring,
    trip: gl.tensor,
    FORM: gl.constexpr,
) -> gl.tuple:
    layout: gl.constexpr = acc.type.layout
    weights, decay, softmax = weigh(softmax, scores, True, FORM.p_offset)
    decay = gl.convert_layout(decay, gl.SliceLayout(1, layout), assert_trivial=True)
    p = weights.to(ring.v.dtype)
    if p.dtype.is_fp8():
        p = to_operand_order(p)
    operand: gl.constexpr = gl.DotOperandLayout(0, layout, 32 // p.dtype.primitive_bitwidth)
    v = values(ring, trip)
    p = gl.convert_layout(p, operand, assert_trivial=True)
    if FORM.narrow_accumulator:  # so a tile starts from zero
        added = hopper.warpgroup_mma(p, v, gl.zeros_like(acc), use_acc=False)
    else:
        acc = hopper.warpgroup_mma(p, v, acc * decay[:, None])
    barrier()  # every warp is done with this stage before the next trip refills it
    if FORM.narrow_accumulator:
        acc = gl.fma(acc, decay[:, None], added)
    return acc, softmax


@gluon.jit
def store_output(
    out_ptr: gl.tensor,
    strides: Strides,
    place: Place,
    acc: gl.tensor,
    total: gl.tensor,
    calibration_ptr: gl.tensor,
    FORM: gl.constexpr,
    order_ptr: gl.tensor = None,
) -> None:
    layout: gl.constexpr = acc.type.layout
    total = gl.convert_layout(total, gl.SliceLayout(1, layout))
    acc_channels = gl.arange(0, FORM.pad_v, gl.SliceLayout(0, layout))
    v_scale, v_centre = value_range(calibration_ptr, acc_channels, FORM)
    out = finish_rows(acc, total, v_scale, v_centre, out_ptr.dtype.element_ty)
    matrix = head_rows(out_ptr, strides, place.head, place.heads)
    tokens, exist = _tokens(place, order_ptr)
    channels = _channels(FORM.pad_v)
    out = gl.convert_layout(out, plain_layout(gl.num_warps()))
    store_rows(matrix, tokens, exist, channels, FORM.dim_v, out)
