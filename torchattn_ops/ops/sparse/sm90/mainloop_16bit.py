"""The loop for fp16 values: one tile in a trip."""

from torchattn_ops.common.device import sm90
from torchattn_ops.common.device.numbers import TINY
from torchattn_ops.common.device.queries import Queries
from torchattn_ops.common.device.softmax import Scores, Softmax, earlier_share, weigh, with_bias
from torchattn_ops.core._compat.gluon import barrier, gl, gluon, hopper
from torchattn_ops.ops.sparse.sm90.pipeline import Walk, bias_of, tile_of


@gluon.jit
def fill(ring: sm90.Ring, walk: Walk, trip: gl.tensor) -> None:
    tile = walk.first_tile + tile_of(walk, trip)
    sm90.fill(ring, trip, tile, tile, trip < walk.trips)


@gluon.jit
def _trip(
    acc: gl.tensor,
    softmax: Softmax,
    queries: Queries,
    ring: sm90.Ring,
    walk: Walk,
    trip: gl.tensor,
    FORM: gl.constexpr,
    WHOLE: gl.constexpr,
) -> gl.tuple:
    tile = gl.load(walk.indices_ptr + trip) if WHOLE else tile_of(walk, trip)
    sm90.await_stage(ring, trip)
    pending = sm90.start_scores(queries, ring, trip)
    scale = queries.scale * gl.load(walk.tile_scales_ptr + tile) + TINY
    if not WHOLE:
        bias = bias_of(walk, tile, trip < walk.trips, FORM)
    fill(ring, walk, trip + ring.k.shape[0] - 1)
    scores = Scores(raw=hopper.warpgroup_mma_wait(0, deps=[pending]), scale=scale)
    if not WHOLE:
        scores = with_bias(scores, bias[None, :])
    weights, decay, softmax = weigh(softmax, scores, True, FORM.p_offset)
    operand: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    p = gl.convert_layout(weights.to(ring.v.dtype), operand, assert_trivial=True)
    acc = hopper.warpgroup_mma(p, sm90.values(ring, trip), acc * sm90.by_row(decay, acc))
    barrier()  # every warp is done with this stage before the next trip refills it
    return acc, softmax


@gluon.jit
def attend(queries: Queries, ring: sm90.Ring, walk: Walk, FORM: gl.constexpr) -> gl.tuple:
    """The accumulator in pieces, and for each row its total and the means' share of that."""
    softmax, acc = sm90.no_softmax(FORM), sm90.no_sums(FORM)
    for trip in range(walk.whole):
        acc, softmax = _trip(acc, softmax, queries, ring, walk, trip, FORM, WHOLE=True)
    share = gl.zeros_like(softmax.total)
    for trip in range(walk.whole, walk.trips):
        before = softmax
        acc, softmax = _trip(acc, softmax, queries, ring, walk, trip, FORM, WHOLE=False)
        earlier = earlier_share(before, softmax)
        share = share * earlier + gl.where(trip < walk.whole + walk.mean_tiles, 1 - earlier, 0.0)
    return (acc,), softmax.total, share
