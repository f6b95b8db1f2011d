"""The tiles that a program attends to, and how they reach shared memory.

It walks them backwards, so that the cut ones come first.
For trip t, `fill` copies K of tile t and V of tile `t - lag`. With a lag of one, those are what the
matrix units take while a warpgroup turns from the one tile to the other.

A program of one warpgroup fills its own ring. Two warpgroups share one, which a warp of its own
fills as they free its stages.
"""

from typing import NamedTuple

from ....._compat.gluon import barrier, bulk_load, gl, gluon, mbarrier
from ...device import sm90
from ..program import KeyRange
from ..spans import SPAN, Spans, span_at, walk_length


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
        whole = seen.whole_tiles if FORM.operand_order else gl.minimum(seen.whole_tiles, trips - 1)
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
        bulk_load(ring.k_desc, [batch, head, k_at, 0], filled, ring.k.index(stage), wanted)
        bulk_load(ring.v_desc, [batch, head, v_at, 0], filled, ring.v.index(stage), wanted)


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
