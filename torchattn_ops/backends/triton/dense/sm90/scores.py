"""The first dot, and the scores that its result stands for."""

from ....._compat.gluon import gl, gluon, hopper
from ...device import sm90
from ...device.numbers import TINY
from ...device.queries import Queries
from ...device.softmax import Scores, only_where, with_bias
from ..program import visible
from .walk import Feed, Walk, fill_ahead


@gluon.jit
def raw_scores(
    queries: Queries, feed: Feed, walk: Walk, trip: gl.tensor, FORM: gl.constexpr
) -> gl.tensor:
    """The first dot with nothing beside it, once the trip's stage has arrived."""
    pending = sm90.start_scores(queries, feed.ring, trip)
    fill_ahead(feed, walk, trip, FORM)
    return hopper.warpgroup_mma_wait(0, deps=[pending])


@gluon.jit
def tile_scale(walk: Walk, tile: gl.tensor) -> gl.tensor:
    return 1.0 if walk.tile_scales_ptr is None else gl.load(walk.tile_scales_ptr + tile)


@gluon.jit
def scores_of(
    raw: gl.tensor,
    queries: Queries,
    walk: Walk,
    tile: gl.tensor,
    scale: gl.tensor,
    FORM: gl.constexpr,
    CAUSAL: gl.constexpr,
    WHOLE: gl.constexpr,
) -> Scores:
    """`scale` is the tile's."""
    places = sm90.score_columns(FORM)
    if not WHOLE and walk.key_scales_ptr is not None:
        by_key = gl.load(walk.key_scales_ptr + tile * FORM.tile + places)
        scores = Scores(raw=raw.to(gl.float32) * by_key[None, :], scale=queries.scale + TINY)
    else:
        scores = Scores(raw=raw, scale=queries.scale * scale + TINY)
    if not WHOLE and walk.spans is not None:
        scores = with_bias(scores, gl.load(walk.key_bias_ptr + tile * FORM.tile + places)[None, :])
    if not WHOLE and (CAUSAL or walk.spans is None):
        columns = tile * FORM.tile + places
        scores = only_where(scores, visible(walk.seen, sm90.score_rows(FORM), columns, CAUSAL))
    return scores
