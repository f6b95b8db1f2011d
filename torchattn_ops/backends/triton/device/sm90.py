"""What Sage's and Sol's Gluon kernels share, at precision "int8_fp8".

A program is one warpgroup, which attends for `ROWS` queries and keeps its own ring of K and V
tiles filled by bulk copies. Registers are capped so that three or four programs share a
multiprocessor: one's softmax then overlaps another's dots.

On each trip a kernel calls `start_scores`, fills the ring ahead while that dot runs, and then
calls `await_scores` and `accumulate`.
"""

from typing import NamedTuple

from ...._compat.gluon import barrier, bulk_load, gl, gluon, hopper, mbarrier
from .calibration import K_CENTRE, load_calibration
from .numbers import to_operand_order
from .queries import Place, Queries, finish_rows, prepare_queries, value_range
from .rows import Strides, head_rows, load_rows, store_rows
from .softmax import Scores, Softmax, empty_softmax, weigh

ROWS = gl.constexpr(64)
_PLAIN = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Ring(NamedTuple):
    """Trip t reads stage `t % stages`."""

    k_desc: gl.tensor
    v_desc: gl.tensor
    k: gl.tensor  # [stages, keys, channels], in shared memory
    v: gl.tensor  # [stages, channels, keys]
    filled: gl.tensor  # a barrier for each stage


@gluon.constexpr_function
def _mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.jit
def score_rows(FORM: gl.constexpr) -> gl.tensor:
    """The numbers of a tile's rows, laid out as its scores are."""
    return gl.arange(0, ROWS, gl.SliceLayout(1, _mma_layout(FORM.tile)))


@gluon.jit
def score_columns(FORM: gl.constexpr) -> gl.tensor:
    return gl.arange(0, FORM.tile, gl.SliceLayout(0, _mma_layout(FORM.tile)))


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
def _tokens(place: Place) -> gl.tuple:
    """The program's queries within their head, and which of them exist."""
    tokens = place.token + gl.arange(0, ROWS, gl.SliceLayout(1, _PLAIN))
    return tokens, tokens < place.token + place.remaining


@gluon.jit
def read_queries(q_ptr: gl.tensor, strides: Strides, place: Place, FORM: gl.constexpr) -> gl.tensor:
    matrix = head_rows(q_ptr, strides, place.head, place.heads)
    tokens, exist = _tokens(place)
    channels = gl.arange(0, FORM.pad, gl.SliceLayout(0, _PLAIN))
    return load_rows(matrix, tokens, exist, channels, FORM.dim)


@gluon.jit
def share_queries(
    q: gl.tensor, scale: gl.tensor, calibration_ptr: gl.tensor, ring: Ring, FORM: gl.constexpr
) -> Queries:
    """Quantise what `read_queries` gave, into shared memory."""
    channels = gl.arange(0, FORM.pad, gl.SliceLayout(0, _PLAIN))
    k_centre = load_calibration(calibration_ptr, K_CENTRE, channels, FORM)
    queries = prepare_queries(q, scale, k_centre, calibration_ptr, channels, FORM)
    operand = gl.allocate_shared_memory(gl.int8, q.shape, ring.k_desc.layout, queries.operand)
    hopper.fence_async_shared()
    barrier()
    layout: gl.constexpr = gl.SliceLayout(1, _mma_layout(FORM.tile))
    return Queries(
        operand=operand,
        scale=gl.convert_layout(queries.scale, layout),
        centre_logit=gl.convert_layout(queries.centre_logit, layout),
    )


@gluon.jit
def empty_sums(FORM: gl.constexpr) -> gl.tuple:
    """The softmax and the accumulator before the first trip."""
    pad_v: gl.constexpr = FORM.pad_v
    softmax = empty_softmax(gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, _mma_layout(FORM.tile))))
    return softmax, gl.zeros([ROWS, pad_v], gl.float32, _mma_layout(pad_v))


@gluon.jit
def start_scores(queries: Queries, ring: Ring, trip: gl.tensor) -> gl.tensor:
    stages: gl.constexpr = ring.k.shape[0]
    keys: gl.constexpr = ring.k.shape[1]
    mbarrier.wait(ring.filled.index(trip % stages), trip // stages & 1)
    k = ring.k.index(trip % stages).permute((1, 0))
    zeros = gl.zeros([ROWS, keys], gl.int32, _mma_layout(keys))
    return hopper.warpgroup_mma(queries.operand, k, zeros, use_acc=False, is_async=True)


@gluon.jit
def await_scores(pending: gl.tensor, scale: gl.tensor) -> Scores:
    return Scores(raw=hopper.warpgroup_mma_wait(0, deps=[pending]), scale=scale)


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
    p = to_operand_order(weights.to(gl.float8e4nv))
    p = gl.convert_layout(p, gl.DotOperandLayout(0, layout, 4), assert_trivial=True)
    # These matrix units keep about 14 bits of a sum, so each tile starts from zero.
    v = ring.v.index(trip % ring.v.shape[0]).permute((1, 0))
    added = hopper.warpgroup_mma(p, v, gl.zeros_like(acc), use_acc=False)
    barrier()  # every warp is done with this stage before the next trip refills it
    decay = gl.convert_layout(decay, gl.SliceLayout(1, layout), assert_trivial=True)
    return gl.fma(acc, decay[:, None], added), softmax


@gluon.jit
def store_output(
    out_ptr: gl.tensor,
    strides: Strides,
    place: Place,
    acc: gl.tensor,
    total: gl.tensor,
    calibration_ptr: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    layout: gl.constexpr = acc.type.layout
    total = gl.convert_layout(total, gl.SliceLayout(1, layout))
    acc_channels = gl.arange(0, FORM.pad_v, gl.SliceLayout(0, layout))
    v_scale, v_centre = value_range(calibration_ptr, acc_channels, FORM)
    out = finish_rows(acc, total, v_scale, v_centre, out_ptr.dtype.element_ty)
    matrix = head_rows(out_ptr, strides, place.head, place.heads)
    tokens, exist = _tokens(place)
    channels = gl.arange(0, FORM.pad_v, gl.SliceLayout(0, _PLAIN))
    store_rows(matrix, tokens, exist, channels, FORM.dim_v, gl.convert_layout(out, _PLAIN))
