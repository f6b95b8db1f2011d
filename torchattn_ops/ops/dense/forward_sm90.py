"""A program has one warpgroup for each 64 queries: one, or two that share K and V."""

from typing import NamedTuple

from torchattn_ops.common.device import sm90, sm90_8bit
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.common.device.promotion import mark, marks_of, too_large
from torchattn_ops.common.device.queries import Place
from torchattn_ops.common.device.rows import Strides
from torchattn_ops.common.device.softmax import log_sum_exp
from torchattn_ops.common.device.visibility import KeyRange
from torchattn_ops.common.quantise.calibration import calibration_of
from torchattn_ops.core._compat.gluon import gl, gluon, mbarrier
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.dense.key_mask import key_bias_of, spans_up_to
from torchattn_ops.ops.dense.program import locate_program
from torchattn_ops.ops.dense.sm90.mainloop_8bit import attend_in_bytes, overlaps_dots
from torchattn_ops.ops.dense.sm90.mainloop_16bit import attend_in_halves, is_out_of_range
from torchattn_ops.ops.dense.sm90.pipeline import Feed, Walk, count_trips, fill, keep_filled

_SCALES_AT_ONCE = gl.constexpr(128)  # more loads would hold up Q's, which a short call notices
# A barrier that Triton does not use, for two warpgroups and a warp.
_ANY = gl.constexpr(
    """{
    .reg .pred mine, any;
    setp.ne.u32 mine, $1, 0;
    bar.red.or.pred any, 15, 288, mine;
    selp.u32 $0, 1, 0, any;
    }"""
)


class _Given(NamedTuple):
    q_ptr: gl.tensor
    calibration_ptr: gl.tensor
    promoted_ptr: gl.tensor
    out_ptr: gl.tensor
    lse_ptr: gl.tensor
    q_strides: Strides
    out_strides: Strides
    scale: gl.tensor
    promote_above: gl.tensor
    queries: gl.tensor


@gluon.jit
def _any_in_program(vote: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(_ANY, "=r,r", [vote.to(gl.int32)], gl.int32, False, 1) != 0


@gluon.jit
def _attend(
    given: _Given,
    feed: Feed,
    ones: gl.tensor,
    place: Place,
    walk: Walk,
    FORM: gl.constexpr,
    VISIBILITY: gl.constexpr,
    FIRST: gl.constexpr,
) -> None:
    """For the program's 64 queries from FIRST on."""
    ring = feed.ring
    is_shared: gl.constexpr = feed.freed is not None
    place = Place(
        place.head, place.heads, place.kv_head, place.token + FIRST, place.remaining - FIRST,
        place.first_tile, place.calibration,
    )  # fmt: skip
    seen = walk.seen
    walk = Walk(KeyRange(seen.start, seen.first_query + FIRST, *seen[2:]), *walk[1:])
    rows = sm90.read_queries(given.q_ptr, given.q_strides, place, FORM)
    if not is_shared:
        for trip in gl.static_range(gl.constexpr(ring.k.shape[0] - 1)):
            fill(ring, walk, gl.to_tensor(trip), FORM)
    if given.promoted_ptr is not None:  # while Q is on its way
        tiles = gl.cdiv(walk.seen.end, FORM.tile)
        key_scale = sm90.key_scale(walk.tile_scales_ptr, tiles, _SCALES_AT_ONCE)
    q = sm90.share_queries(rows, given.scale, given.calibration_ptr, FORM)
    if given.promoted_ptr is not None:
        promoted = too_large(q.noise * key_scale, given.promote_above)
        if is_shared:
            promoted = _any_in_program(promoted)
        marks = marks_of(given.promoted_ptr, place, given.queries)
        if mark(marks, sm90.marked_rows(), promoted):
            if not is_shared:
                sm90.drain(ring, walk.trips + walk.lag, ring.k.shape[0] - 1)
            return

    is_causal: gl.constexpr = VISIBILITY.right is not None
    more_cuts: gl.constexpr = walk.spans is not None or (
        is_causal and is_shared and FORM.tile < 128
    )
    if ones is None:
        pieces, total, softmax = attend_in_halves(q, feed, walk, FORM, VISIBILITY, more_cuts)
    else:
        pieces, total, softmax = attend_in_bytes(
            q, feed, ones, walk, FORM, VISIBILITY, given.lse_ptr is not None, more_cuts
        )

    sm90.store_output(
        given.out_ptr, given.out_strides, place, pieces, total, given.calibration_ptr, FORM,
        BLIND=walk.spans is not None or not FORM.quantised,
    )  # fmt: skip
    exist = sm90.score_rows(FORM) < place.remaining
    if given.lse_ptr is not None:
        lse_ptr = given.lse_ptr + place.head.to(gl.int64) * given.queries + place.token
        lse = log_sum_exp(softmax, FORM.p_offset) + q.centre_logit
        gl.store(lse_ptr + sm90.score_rows(FORM), lse, exist)
    if FORM.fixed_reference:
        is_lost = gl.max((is_out_of_range(total, walk) & exist).to(gl.int32), 0) != 0
        mark(marks, sm90.marked_rows(), is_lost)


@gluon.jit
def _fill_shared(feed: Feed, walk: Walk, FORM: gl.constexpr, PROMOTES: gl.constexpr) -> None:
    stages: gl.constexpr = feed.ring.k.shape[0]
    for trip in range(stages):
        fill(feed.ring, walk, trip, FORM)
    if PROMOTES and _any_in_program(gl.to_tensor(0)):
        sm90.drain(feed.ring, walk.trips + walk.lag, stages)
    else:
        keep_filled(feed, walk, FORM)


@kernel(gluon.jit, pdl=True)
def sage_hopper_kernel(
    q_ptr: gl.tensor,
    tile_scales_ptr: gl.tensor,
    key_scales_ptr: gl.tensor,
    calibration_ptr: gl.tensor,
    key_bias_ptr: gl.tensor,
    spans_ptr: gl.tensor,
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
    VISIBILITY: gl.constexpr,
    BLOCK_M: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    pdl_wait()
    place, seen = locate_program(
        gl.program_id(0), cu_q_ptr, cu_k_ptr, first_head, kv_heads, group, sequences, queries, keys,
        head_tiles, FORM, VISIBILITY, BLOCK_M, FORM.tile,
    )  # fmt: skip
    if (place.remaining <= 0) | (seen.end <= 0):  # a pack's output starts as zeros
        return
    if BLOCK_M > 64 and FORM.quantised:
        sm90.prefetch_queries(q_ptr, q_strides, place, FORM)
    if spans_ptr is None:
        spans: gl.constexpr = None
    else:
        spans = spans_up_to(spans_ptr, place.head, keys, seen.end)
    trips, cuts = count_trips(seen, spans, FORM)
    first_tile = place.first_tile
    walk = Walk(
        seen=seen,
        trips=trips,
        cuts=cuts,
        lag=0 if FORM.operand_order and not overlaps_dots(FORM, BLOCK_M > 64) else 1,
        first_tile=first_tile.to(gl.int32),
        second_copy=second_copy,
        tile_scales_ptr=None if tile_scales_ptr is None else tile_scales_ptr + first_tile,
        key_scales_ptr=None if key_scales_ptr is None else key_scales_ptr + first_tile * FORM.tile,
        batch=place.kv_head // kv_heads,
        kv_head=place.kv_head % kv_heads,
        key_bias_ptr=None if spans is None else key_bias_of(key_bias_ptr, place.head, keys),
        spans=spans,
    )
    if FORM.quantised:
        calibration_ptr = calibration_of(calibration_ptr, place.calibration, FORM)
    given = _Given(
        q_ptr, calibration_ptr, promoted_ptr, out_ptr, lse_ptr, q_strides, out_strides, scale,
        promote_above, queries,
    )  # fmt: skip
    ring = sm90.make_ring(k_desc, v_desc, STAGES)
    if FORM.operand_order:
        ones = sm90_8bit.make_ones(ring)
    else:
        ones: gl.constexpr = None  # type: ignore[no-redef]
    if BLOCK_M == 64:
        _attend(given, Feed(ring=ring, freed=None), ones, place, walk, FORM, VISIBILITY, 0)
    else:
        freed = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
        for stage in gl.static_range(STAGES):
            mbarrier.init(freed.index(stage), count=2)
        feed = Feed(ring=ring, freed=freed)
        gl.warp_specialize(
            [
                (_attend, (given, feed, ones, place, walk, FORM, VISIBILITY, 0)),
                (_attend, (given, feed, ones, place, walk, FORM, VISIBILITY, 64)),
                (_fill_shared, (feed, walk, FORM, promoted_ptr is not None)),
            ],
            [4, 1],
            [240, 24],  # registers, which leaves the first 240 too
        )
