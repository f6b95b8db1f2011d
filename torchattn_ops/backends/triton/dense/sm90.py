"""Sage's Gluon kernel. Trip t attends to the sequence's tile t."""

from typing import NamedTuple

from ...._compat.gluon import gl, gluon
from ..device import sm90
from ..device.calibration import calibration_of
from ..device.numbers import TINY
from ..device.promotion import marks_of
from ..device.queries import Queries
from ..device.rows import Strides
from ..device.softmax import Scores, Softmax, log_sum_exp, only_where
from ..launch import kernel
from .program import KeyRange, locate_program, visible


class Walk(NamedTuple):
    seen: KeyRange
    trips: gl.tensor
    first_tile: gl.tensor
    second_copy: gl.tensor  # how many tiles on the copy of K for the diagonal lies
    tile_scales_ptr: gl.tensor  # from the first tile on
    key_scales_ptr: gl.tensor  # None unless causal


@gluon.jit
def _fill(ring: sm90.Ring, walk: Walk, trip: gl.tensor) -> None:
    tile = walk.first_tile + trip
    k_tile = tile
    if walk.key_scales_ptr is not None:
        k_tile += gl.where(trip < walk.seen.whole_tiles, 0, walk.second_copy)
    sm90.fill(ring, trip, k_tile, tile, trip < walk.trips)


@gluon.jit
def _attend_tile(
    acc: gl.tensor,
    softmax: Softmax,
    queries: Queries,
    ring: sm90.Ring,
    walk: Walk,
    trip: gl.tensor,
    FORM: gl.constexpr,
    CAUSAL: gl.constexpr,
    WHOLE: gl.constexpr,
) -> gl.tuple:
    per_key: gl.constexpr = CAUSAL and not WHOLE
    pending = sm90.start_scores(queries, ring, trip)
    scale = queries.scale if per_key else queries.scale * gl.load(walk.tile_scales_ptr + trip)
    scale += TINY
    _fill(ring, walk, trip + ring.k.shape[0] - 1)
    scores = sm90.await_scores(pending, scale)
    if not WHOLE:
        columns = trip * FORM.tile + sm90.score_columns(FORM)
        if per_key:
            raw = scores.raw.to(gl.float32) * gl.load(walk.key_scales_ptr + columns)[None, :]
            scores = Scores(raw=raw, scale=scores.scale)
        scores = only_where(scores, visible(walk.seen, sm90.score_rows(FORM), columns, CAUSAL))
    return sm90.accumulate(acc, softmax, scores, ring, trip, FORM)


@kernel(gluon.jit)
def sage_hopper_kernel(
    q_ptr: gl.tensor,
    tile_scales_ptr: gl.tensor,
    key_scales_ptr: gl.tensor,
    calibration_ptr: gl.tensor,
    mask_ptr: gl.tensor,
    cu_q_ptr: gl.tensor,
    cu_k_ptr: gl.tensor,
    promoted_ptr: gl.tensor,
    out_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    k_desc: gl.tensor,
    v_desc: gl.tensor,
    q_strides: Strides,
    out_strides: Strides,
    scale: gl.tensor,
    promote_above: gl.tensor,
    first_head: gl.tensor,
    kv_heads: gl.tensor,
    group: gl.tensor,
    sequences: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    head_tiles: gl.tensor,
    second_copy: gl.tensor,
    FORM: gl.constexpr,
    CAUSAL: gl.constexpr,
    ROWS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    gl.static_assert(mask_ptr is None)  # a launch would drop a tensor that the kernel does not name
    place, seen = locate_program(
        gl.program_id(0), cu_q_ptr, cu_k_ptr, first_head, kv_heads, group, sequences, queries, keys,
        head_tiles, FORM, CAUSAL, ROWS, FORM.tile,
    )  # fmt: skip
    if place.remaining <= 0:
        return
    walk = Walk(
        seen=seen,
        trips=gl.cdiv(seen.end, FORM.tile),
        first_tile=place.first_tile.to(gl.int32),
        second_copy=second_copy,
        tile_scales_ptr=tile_scales_ptr + place.first_tile,
        key_scales_ptr=(key_scales_ptr + place.first_tile * FORM.tile if CAUSAL else None),
    )
    calibration_ptr = calibration_of(calibration_ptr, place.calibration, FORM)

    ring = sm90.make_ring(k_desc, v_desc, STAGES)
    rows = sm90.read_queries(q_ptr, q_strides, place, FORM)
    for ahead in gl.static_range(STAGES - 1):
        _fill(ring, walk, gl.to_tensor(ahead))
    key_scale = sm90.key_scale(walk.tile_scales_ptr, walk.trips)  # while Q is on its way
    q = sm90.share_queries(rows, scale, calibration_ptr, ring, FORM)
    if promoted_ptr is not None:
        marks = marks_of(promoted_ptr, place, queries)
        if sm90.promotes(marks, q.noise * key_scale, promote_above):
            sm90.drain(ring, walk.trips, STAGES - 1)
            return
    softmax, acc = sm90.empty_sums(FORM)
    for trip in range(seen.whole_tiles):
        acc, softmax = _attend_tile(acc, softmax, q, ring, walk, trip, FORM, CAUSAL, WHOLE=True)
    # Unrolled: a second loop would hold registers in the first.
    for cut in gl.static_range(max(ROWS // FORM.tile, 1) if CAUSAL else 1):
        if seen.whole_tiles + cut < walk.trips:
            acc, softmax = _attend_tile(
                acc, softmax, q, ring, walk, seen.whole_tiles + cut, FORM, CAUSAL, WHOLE=False
            )

    sm90.store_output(out_ptr, out_strides, place, acc, softmax.total, calibration_ptr, FORM)
    if lse_ptr is not None:
        lse_ptr += place.head.to(gl.int64) * queries + place.token
        lse = log_sum_exp(softmax, FORM.p_offset) + q.centre_logit
        gl.store(lse_ptr + sm90.score_rows(FORM), lse, sm90.score_rows(FORM) < place.remaining)
