"""The loop for 8-bit weights.

Where there are registers for it, a trip starts the next one's first dot behind its own second one.
"""

from typing import NamedTuple

from torchattn_ops.common.device import sm90
from torchattn_ops.common.device import sm90_8bit as sm90_bytes
from torchattn_ops.common.device.queries import Queries
from torchattn_ops.common.device.softmax import Softmax, weigh
from torchattn_ops.common.formats import Format
from torchattn_ops.core._compat.gluon import gl, gluon, hopper
from torchattn_ops.ops.dense.sm90.pipeline import (
    Cursor,
    Feed,
    Walk,
    cursor_after,
    first_cursor,
    free,
    raw_scores,
    scores_of,
)

_WIDEST = gl.constexpr(128)  # piece of the accumulator


class _State(NamedTuple):
    pieces: gl.tuple  # of the accumulator
    totals: gl.tensor
    softmax: Softmax  # its total is of unrounded weights, and is kept only for an LSE
    raw: gl.tensor  # this trip's scores, if the one before has made them; else a scalar
    cursor: Cursor


@gluon.constexpr_function
def overlaps_dots(form: Format, is_shared: bool) -> bool:
    return is_shared and form.pad_v <= _WIDEST.value


@gluon.jit
def _trip(
    state: _State,
    queries: Queries,
    feed: Feed,
    ones: gl.tensor,
    walk: Walk,
    trip: gl.tensor,
    FORM: gl.constexpr,
    VISIBILITY: gl.constexpr,
    LSE: gl.constexpr,
    WHOLE: gl.constexpr,
) -> _State:
    ring = feed.ring
    width: gl.constexpr = state.pieces[0].shape[1]
    overlaps: gl.constexpr = len(state.raw.shape) > 0
    cursor = cursor_after(state.cursor, walk, trip, FORM)
    turn = trip + 1 if overlaps else trip  # whose stage has this tile's V
    sm90.await_stage(ring, turn)
    raw = state.raw if overlaps else raw_scores(queries, feed, walk, trip, FORM)
    scores = scores_of(raw, queries, walk, state.cursor, FORM, VISIBILITY, WHOLE)
    p, softmax = sm90_bytes.weigh(state.softmax, scores, ring.v.dtype)
    decay = gl.exp2(state.softmax.reference - softmax.reference)
    if LSE:
        total = weigh(state.softmax, scores, True, FORM.p_offset)[2].total
        softmax = Softmax(total=total, reference=softmax.reference, peak=softmax.peak)

    v = ring.v.index(turn % ring.v.shape[0])
    totals = sm90_bytes.start_sum(p, ones)
    added = sm90_bytes.start_product(p, v if len(state.pieces) == 1 else v.slice(0, width))
    if overlaps:
        pending = sm90.start_scores(queries, ring, turn)
    added, totals = hopper.warpgroup_mma_wait(1 if overlaps else 0, deps=[added, totals])
    totals = sm90_bytes.decayed(state.totals, decay, totals)
    acc = sm90_bytes.decayed(state.pieces[0], decay, added)
    if len(state.pieces) == 1:
        pieces: gl.tuple = (acc,)
    else:
        acc = sm90_bytes.worked_out(acc)
        added = sm90_bytes.start_product(p, v.slice(width, width))
        added = hopper.warpgroup_mma_wait(0, deps=[added])
        pieces = (acc, sm90_bytes.decayed(state.pieces[1], decay, added))
    next_raw = state.raw
    if overlaps:
        next_raw = hopper.warpgroup_mma_wait(0, deps=[pending])
    free(feed, turn)
    return _State(pieces, totals, softmax, next_raw, cursor)


@gluon.jit
def attend_in_bytes(
    queries: Queries,
    feed: Feed,
    ones: gl.tensor,
    walk: Walk,
    FORM: gl.constexpr,
    VISIBILITY: gl.constexpr,
    LSE: gl.constexpr,
    MORE_CUTS: gl.constexpr,
) -> gl.tuple:
    """The accumulator's pieces, their total, and the softmax."""
    width: gl.constexpr = 64 if feed.freed is None else _WIDEST
    first, pieces = gl.to_tensor(0), sm90_bytes.no_pieces(FORM, width)
    cursor = first_cursor(walk, FORM)
    raw = first
    if overlaps_dots(FORM, feed.freed is not None):
        sm90.await_stage(feed.ring, first)
        raw = raw_scores(queries, feed, walk, first, FORM)
        free(feed, first)
    state = _State(
        pieces=pieces,
        totals=sm90_bytes.no_totals(),
        softmax=sm90.no_softmax(FORM),
        raw=raw,
        cursor=cursor,
    )
    if MORE_CUTS:
        for trip in range(walk.cuts):
            state = _trip(
                state, queries, feed, ones, walk, trip, FORM, VISIBILITY, LSE, WHOLE=False
            )
    elif walk.cuts > 0:
        state = _trip(state, queries, feed, ones, walk, first, FORM, VISIBILITY, LSE, WHOLE=False)
    for trip in range(walk.cuts, walk.trips):
        state = _trip(state, queries, feed, ones, walk, trip, FORM, VISIBILITY, LSE, WHOLE=True)
    return state.pieces, sm90_bytes.row_totals(state.totals, state.softmax), state.softmax
