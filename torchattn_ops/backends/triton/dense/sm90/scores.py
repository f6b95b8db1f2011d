"""The first dot, and the scores that its result stands for."""

from typing import NamedTuple

from ....._compat.gluon import gl, gluon, hopper
from ...device import sm90
from ...device.numbers import TINY
from ...device.queries import Queries
from ...device.softmax import Scores, only_where, with_bias
from ..program import visible
from .walk import Feed, Walk, fill_ahead, tile_of


class Cursor(NamedTuple):
    """What a trip needs of the walk. It is loaded a trip early, so that none waits for it."""

    tile: gl.tensor
    scale: gl.tensor
    next_tile: gl.tensor


@gluon.jit
def raw_scores(
    queries: Queries, feed: Feed, walk: Walk, trip: gl.tensor, FORM: gl.constexpr
) -> gl.tensor:
    """The first dot with nothing beside it, once the trip's stage has arrived."""
    pending = sm90.start_scores(queries, feed.ring, trip)
    fill_ahead(feed, walk, trip, FORM)
    return hopper.warpgroup_mma_wait(0, deps=[pending])


@gluon.jit
def _tile_scale(walk: Walk, tile: gl.tensor) -> gl.tensor:
    return 1.0 if walk.tile_scales_ptr is None else gl.load(walk.tile_scales_ptr + tile)


@gluon.jit
def first_cursor(walk: Walk, FORM: gl.constexpr) -> Cursor:
    tile = tile_of(walk, gl.to_tensor(0), FORM)
    return Cursor(tile, _tile_scale(walk, tile), tile_of(walk, gl.to_tensor(1), FORM))


@gluon.jit
def cursor_after(cursor: Cursor, walk: Walk, trip: gl.tensor, FORM: gl.constexpr) -> Cursor:
    tile = cursor.next_tile
    return Cursor(tile, _tile_scale(walk, tile), tile_of(walk, trip + 2, FORM))


@gluon.jit
def scores_of(
    raw: gl.tensor,
    queries: Queries,
    walk: Walk,
    cursor: Cursor,
    FORM: gl.constexpr,
    CAUSAL: gl.constexpr,
    WHOLE: gl.constexpr,
) -> Scores:
    tile, places = cursor.tile, sm90.score_columns(FORM)
    if not WHOLE and walk.key_scales_ptr is not None:
        by_key = gl.load(walk.key_scales_ptr + tile * FORM.tile + places)
        scores = Scores(raw=raw.to(gl.float32) * by_key[None, :], scale=queries.scale + TINY)
    else:
        scores = Scores(raw=raw, scale=queries.scale * cursor.scale + TINY)
    if not WHOLE and walk.spans is not None:
        scores = with_bias(scores, gl.load(walk.key_bias_ptr + tile * FORM.tile + places)[None, :])
    if not WHOLE and (CAUSAL or walk.spans is None):
        columns = tile * FORM.tile + places
        scores = only_where(scores, visible(walk.seen, sm90.score_rows(FORM), columns, CAUSAL))
    return scores
