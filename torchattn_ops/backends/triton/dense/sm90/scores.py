"""The first dot, and the scores that its result stands for."""

from ....._compat.gluon import gl, gluon, hopper
from ...device import sm90
from ...device.numbers import TINY
from ...device.queries import Queries
from ...device.softmax import Scores, only_where
from ..program import visible, with_mask
from .walk import Feed, Walk, fill_ahead, free


@gluon.jit
def raw_scores(
    queries: Queries, feed: Feed, walk: Walk, trip: gl.tensor, FORM: gl.constexpr
) -> gl.tensor:
    """The first dot with nothing beside it, once the trip's stage has arrived."""
    pending = sm90.start_scores(queries, feed.ring, trip)
    fill_ahead(feed, walk, trip, FORM)
    raw = hopper.warpgroup_mma_wait(0, deps=[pending])
    free(feed, trip)
    return raw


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
    columns = tile * FORM.tile + sm90.score_columns(FORM)
    if not WHOLE and walk.key_scales_ptr is not None:
        by_key = raw.to(gl.float32) * gl.load(walk.key_scales_ptr + columns)[None, :]
        scores = Scores(raw=by_key, scale=queries.scale + TINY)
    else:
        scores = Scores(raw=raw, scale=queries.scale * scale + TINY)
    if not WHOLE:
        if walk.mask is not None:
            existing = gl.minimum(columns, walk.seen.end - 1).to(gl.int64)
            entries = gl.load(walk.mask.ptr + existing * walk.mask.channel_stride)
            scores = with_mask(scores, entries[None, :])
        scores = only_where(scores, visible(walk.seen, sm90.score_rows(FORM), columns, CAUSAL))
    return scores
