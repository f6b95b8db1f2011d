"""The tiles that a program attends to, and how they reach shared memory.

It walks them backwards, so that the cut ones come first.
For trip t, `fill` copies K of tile t and V of tile `t - lag`. With a lag of one, those are what the
matrix units take while a warpgroup turns from the one tile to the other.

A program of one warpgroup fills its own ring. Two warpgroups share one, which a warp of its own
fills as they free its stages.
"""

from typing import NamedTuple

from torchattn_ops.common.device import sm90
from torchattn_ops.common.device.numbers import TINY
from torchattn_ops.common.device.queries import Queries
from torchattn_ops.common.device.softmax import Scores, only_where, with_bias
from torchattn_ops.common.device.visibility import KeyRange, visible
from torchattn_ops.core._compat.gluon import barrier, gl, gluon, hopper, mbarrier, tma_load
from torchattn_ops.ops.dense.key_mask import SPAN, Spans, span_at, walk_length


class Walk(NamedTuple):
    seen: KeyRange
    trips: gl.tensor
    cuts: gl.tensor  # the first so many trips are over tiles that are not whole
    lag: gl.tensor
    first_tile: gl.tensor  # in the quantised K and V
    second_copy: gl.tensor  # how many tiles on the copy of K with a scale for each key lies
    tile_scales_ptr: gl.tensor  # from the first tile on; None at "full"
    key_scales_ptr: gl.tensor  # None unless there is a second copy
    batch: gl.tensor  # where the keys are at "full"
    kv_head: gl.tensor
    key_bias_ptr: gl.tensor  # this and the spans are None without a mask
    spans: Spans


class Feed(NamedTuple):
    ring: sm90.Ring
    freed: gl.tensor  # a barrier for each stage; None unless the ring is shared


@gluon.jit
def count_trips(seen: KeyRange, spans: Spans, FORM: gl.constexpr) -> gl.tuple:
    """All of them, and the cut ones. The loop for 16-bit weights takes its first tile as cut."""
    if spans is None:
        trips = gl.cdiv(seen.end, FORM.tile)
        whole = seen.end_of_full_tiles
        if not FORM.operand_order:
            whole = gl.minimum(whole, trips - 1)
    else:
        trips = gl.cdiv(walk_length(spans, seen.end), FORM.tile)
        whole = spans.whole * (SPAN // FORM.tile)
    return trips, trips - whole


@gluon.jit
def tile_of(walk: Walk, trip: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    """Past the last trip, that trip's."""
    tile = gl.maximum(walk.trips - 1 - trip, 0)
    if walk.spans is not None:
        parts: gl.constexpr = SPAN // FORM.tile
        tile = span_at(walk.spans, tile * FORM.tile) * parts + tile % parts
    return tile


@gluon.jit
def fill(ring: sm90.Ring, walk: Walk, trip: gl.tensor, FORM: gl.constexpr) -> None:
    k_tile, v_tile = tile_of(walk, trip, FORM), tile_of(walk, gl.maximum(trip - walk.lag, 0), FORM)
    wanted = trip < walk.trips + walk.lag
    if FORM.quantised:
        if walk.key_scales_ptr is not None:
            k_tile += gl.where(trip < walk.cuts, walk.second_copy, 0)
        sm90.fill(ring, trip, walk.first_tile + k_tile, walk.first_tile + v_tile, wanted)
    else:  # what lies past the keys or the channels arrives as zeros
        stage, filled = sm90.expect(ring, trip, wanted)
        k_at, v_at = k_tile * FORM.tile, v_tile * FORM.tile
        batch, head = walk.batch, walk.kv_head
        tma_load(ring.k_desc, [batch, head, k_at, 0], filled, ring.k.index(stage), wanted)
        tma_load(ring.v_desc, [batch, head, v_at, 0], filled, ring.v.index(stage), wanted)


@gluon.jit
def fill_ahead(feed: Feed, walk: Walk, trip: gl.tensor, FORM: gl.constexpr) -> None:
    """During a trip, fill the stage of the one before, unless the ring is shared."""
    if feed.freed is None:
        fill(feed.ring, walk, trip + feed.ring.k.shape[0] - 1, FORM)


@gluon.jit
def free(feed: Feed, trip: gl.tensor) -> None:
    """After the dots that read this trip's stage."""
    barrier()
    if feed.freed is not None:
        mbarrier.arrive(feed.freed.index(trip % feed.ring.k.shape[0]))


@gluon.jit
def keep_filled(feed: Feed, walk: Walk, FORM: gl.constexpr) -> None:
    """A shared ring, from where each stage has been filled once."""
    stages: gl.constexpr = feed.ring.k.shape[0]
    for trip in range(stages, walk.trips + walk.lag):
        mbarrier.wait(feed.freed.index(trip % stages), (trip // stages - 1) & 1)
        fill(feed.ring, walk, trip, FORM)


# The first dot, and the scores that its result stands for.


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
    VISIBILITY: gl.constexpr,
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
    if not WHOLE and (VISIBILITY.right is not None or walk.spans is None):
        columns = tile * FORM.tile + places
        scores = only_where(scores, visible(walk.seen, sm90.score_rows(FORM), columns, VISIBILITY))
    return scores
