"""The sparse Gluon kernel. It walks a list's whole blocks, the means, then its weighted blocks."""

from typing import NamedTuple

from ...._compat.gluon import gl, gluon
from ..device import sm90, sm90_pairs
from ..device.calibration import calibration_of
from ..device.numbers import NEG_INF, TINY
from ..device.promotion import marks_of
from ..device.queries import Queries
from ..device.rows import Strides
from ..device.softmax import Softmax, earlier_share, with_bias
from ..launch import kernel
from .program import BLOCK, locate_program, order_of


class Walk(NamedTuple):
    """Tiles count from the head's first. A block is a tile, and the means' tiles follow them."""

    indices_ptr: gl.tensor  # of its row of the list
    summary_bias_ptr: gl.tensor  # None without summaries
    key_bias_ptr: gl.tensor  # None without a mask
    last: gl.tensor  # the last entry of that row
    whole: gl.tensor  # the trips over whole blocks
    keys: gl.tensor
    key_blocks: gl.tensor
    mean_tiles: gl.tensor
    trips: gl.tensor
    first_tile: gl.tensor
    tile_scales_ptr: gl.tensor  # from the first tile on


@gluon.jit
def _tile_of(walk: Walk, trip: gl.tensor) -> gl.tensor:
    past = trip - walk.whole
    unlisted = walk.key_blocks + gl.where(past < walk.mean_tiles, past, -1)  # -1: the cut block
    entry, is_listed = trip, past < 0
    if walk.key_bias_ptr is not None:
        entry = gl.where(is_listed, trip, walk.last - (past - walk.mean_tiles))
        is_listed |= (past >= walk.mean_tiles) & (trip < walk.trips)
    return gl.load(walk.indices_ptr + entry, mask=is_listed, other=unlisted)


@gluon.jit
def _fill_with(ring: sm90.Ring, walk: Walk, trip: gl.tensor, tile: gl.tensor) -> None:
    sm90.fill(ring, trip, walk.first_tile + tile, walk.first_tile + tile, trip < walk.trips)


@gluon.jit
def _fill(ring: sm90.Ring, walk: Walk, trip: gl.tensor) -> None:
    _fill_with(ring, walk, trip, _tile_of(walk, trip))


@gluon.jit
def _attend_tile(
    acc: gl.tensor,
    softmax: Softmax,
    queries: Queries,
    ring: sm90.Ring,
    walk: Walk,
    trip: gl.tensor,
    FORM: gl.constexpr,
    AHEAD: gl.constexpr,
    WHOLE: gl.constexpr,
) -> gl.tuple:
    tile = gl.load(walk.indices_ptr + trip) if WHOLE else _tile_of(walk, trip)
    pending = sm90.start_scores(queries, ring, trip)
    scale = queries.scale * gl.load(walk.tile_scales_ptr + tile)
    scale += TINY
    if not WHOLE:
        columns, is_mean = tile * BLOCK + sm90.score_columns(FORM), tile >= walk.key_blocks
        bias = gl.zeros_like(columns).to(gl.float32)
        if walk.summary_bias_ptr is not None:
            bias_ptr = walk.summary_bias_ptr - walk.key_blocks * BLOCK
            bias = gl.load(bias_ptr + columns, mask=is_mean, other=0.0)
        if walk.key_bias_ptr is not None:
            bias = gl.load(walk.key_bias_ptr + columns, mask=~is_mean, other=bias)
    _fill(ring, walk, trip + AHEAD)
    scores = sm90.await_scores(pending, scale)
    if not WHOLE:
        bias = gl.where(is_mean | (columns < walk.keys), bias, NEG_INF)
        scores = with_bias(scores, bias[None, :])
    return sm90.accumulate(acc, softmax, scores, ring, trip, FORM)


@gluon.jit
def _scale_of(walk: Walk, tile: gl.tensor, trip: gl.tensor) -> gl.tensor:
    return gl.load(walk.tile_scales_ptr + tile, mask=trip < walk.whole, other=0.0)


@gluon.jit
def _attend_in_twos(
    acc: gl.tensor,
    softmax: Softmax,
    queries: Queries,
    ring: sm90.Ring,
    walk: Walk,
    FORM: gl.constexpr,
) -> gl.tuple:
    """All pairs of whole blocks, from empty sums. Tiles' numbers and scales are loaded ahead."""
    zero = gl.to_tensor(0)
    scale = _scale_of(walk, _tile_of(walk, zero), zero)
    next_scale = _scale_of(walk, _tile_of(walk, zero + 1), zero + 1)
    tile, next_tile = _tile_of(walk, zero + 2), _tile_of(walk, zero + 3)
    sums, ones = sm90_pairs.start(acc, ring)
    for trip in range(0, walk.whole - 1, 2):
        pending = sm90.start_scores(queries, ring, trip)
        next_pending = sm90.start_scores(queries, ring, trip + 1)
        _fill_with(ring, walk, trip + 2, tile)
        _fill_with(ring, walk, trip + 3, next_tile)
        factor, next_factor = queries.scale * scale + TINY, queries.scale * next_scale + TINY
        scale, next_scale = _scale_of(walk, tile, trip + 2), _scale_of(walk, next_tile, trip + 3)
        tile, next_tile = _tile_of(walk, trip + 4), _tile_of(walk, trip + 5)
        first = sm90.await_scores(pending, factor)
        second = sm90.await_scores(next_pending, next_factor)
        sums, softmax = sm90_pairs.accumulate(sums, softmax, first, second, ring, ones, trip)
    return sm90_pairs.finish(sums, softmax, FORM)


@kernel(gluon.jit)
def sol_hopper_kernel(
    q_ptr: gl.tensor,
    tile_scales_ptr: gl.tensor,
    calibration_ptr: gl.tensor,
    q_order_ptr: gl.tensor,
    key_bias_ptr: gl.tensor,
    indices_ptr: gl.tensor,
    counts_ptr: gl.tensor,
    weighted_counts_ptr: gl.tensor,
    summary_bias_ptr: gl.tensor,
    summary_shares_ptr: gl.tensor,
    promoted_ptr: gl.tensor,
    out_ptr: gl.tensor,
    k_desc: gl.tensor,
    v_desc: gl.tensor,
    q_strides: Strides,
    out_strides: Strides,
    scale: gl.tensor,
    promote_above: gl.tensor,
    first_head: gl.tensor,
    kv_heads: gl.tensor,
    group: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    first_row: gl.tensor,
    row_count: gl.tensor,
    head_tiles: gl.tensor,
    FORM: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """The tensors are as for the portable kernel. With four stages, blocks go in twos."""
    gl.static_assert(STAGES < 4 or summary_shares_ptr is None)
    place, row = locate_program(
        gl.program_id(0), first_head, kv_heads, group, queries, keys, first_row, row_count,
        head_tiles, BLOCK,
    )  # fmt: skip
    key_blocks, whole = gl.cdiv(keys, BLOCK), gl.load(counts_ptr + row.index)
    mean_tiles = 0 if summary_bias_ptr is None else gl.cdiv(key_blocks, BLOCK)
    if key_bias_ptr is not None:
        key_bias_ptr = order_of(key_bias_ptr, place.calibration, keys)
    if q_order_ptr is not None:
        q_order_ptr = order_of(q_order_ptr, row.local_head, queries)
    walk = Walk(
        indices_ptr=indices_ptr + row.start,
        summary_bias_ptr=None if summary_bias_ptr is None else summary_bias_ptr + row.start,
        key_bias_ptr=key_bias_ptr,
        last=(row.last - row.start).to(gl.int32),
        whole=whole,
        keys=keys,
        key_blocks=key_blocks,
        mean_tiles=mean_tiles,
        trips=whole + mean_tiles + gl.load(weighted_counts_ptr + row.index),
        first_tile=place.first_tile,
        tile_scales_ptr=tile_scales_ptr + place.first_tile,
    )
    calibration_ptr = calibration_of(calibration_ptr, place.calibration, FORM)

    ring = sm90.make_ring(k_desc, v_desc, STAGES)
    rows = sm90.read_queries(q_ptr, q_strides, place, FORM, q_order_ptr)
    in_twos: gl.constexpr = STAGES == 4
    ahead: gl.constexpr = STAGES - 1 - in_twos
    for early in gl.static_range(ahead):
        _fill(ring, walk, gl.to_tensor(early))
    key_scale = sm90.key_scale(walk.tile_scales_ptr, key_blocks)  # while Q is on its way
    q = sm90.share_queries(rows, scale, calibration_ptr, ring, FORM)
    if promoted_ptr is not None:
        marks = marks_of(promoted_ptr, place, queries)
        promoted = sm90.promotes(marks, q.noise * key_scale, promote_above)
        if in_twos:
            sm90.leave_if(promoted, ring, walk.trips, ahead)
        elif promoted:
            sm90.drain(ring, walk.trips, ahead)
            return
    softmax, acc = sm90.empty_sums(FORM)
    done = whole // 2 * 2 if in_twos else whole
    if in_twos:
        acc, softmax = _attend_in_twos(acc, softmax, q, ring, walk, FORM)
    else:
        for trip in range(whole):
            acc, softmax = _attend_tile(acc, softmax, q, ring, walk, trip, FORM, ahead, WHOLE=True)
    share = gl.zeros_like(softmax.total)
    for trip in range(done, walk.trips):
        before = softmax
        acc, softmax = _attend_tile(acc, softmax, q, ring, walk, trip, FORM, ahead, WHOLE=False)
        if summary_shares_ptr is not None:
            earlier = earlier_share(before, softmax)
            share = share * earlier + gl.where(trip < whole + mean_tiles, 1 - earlier, 0.0)
    if summary_shares_ptr is not None:
        gl.store(summary_shares_ptr + row.index.to(gl.int64) * BLOCK + sm90.score_rows(FORM), share)
    sm90.store_output(
        out_ptr, out_strides, place, acc, softmax.total, calibration_ptr, FORM, q_order_ptr
    )
