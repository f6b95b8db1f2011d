"""The loop for 16-bit weights. A trip weighs its tile while the one before is being added.

With a fixed reference a weight is simply 2^logit, which spares the maximum and all rescaling.
bf16 has the range for any logits that INT8 is fine enough for; `is_out_of_range` tells if not.
"""

from typing import NamedTuple

from torchattn_ops.common.device import sm90
from torchattn_ops.common.device.numbers import NEG_INF
from torchattn_ops.common.device.queries import Queries
from torchattn_ops.common.device.softmax import Scores, Softmax, weight_logs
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

_LEAST_TOTAL, _MOST_TOTAL = gl.constexpr(2.0**-70), gl.constexpr(2.0**120)
_LEAST_LOG = gl.constexpr(-125.0)  # of a visible key's weight, so that it is not a hidden one's


class _Weighed(NamedTuple):
    """A tile that is yet to be added."""

    weights: gl.tensor
    decay: gl.tensor  # for what came before it
    softmax: Softmax  # but for its total
    parts: gl.tensor  # of the total: each of a row's four threads has its own


@gluon.jit
def _thread_sums(weights: gl.tensor) -> gl.tensor:
    return gl.sum(sm90.by_thread(weights), 2)


@gluon.jit
def _weigh(
    softmax: Softmax, parts: gl.tensor, scores: Scores, FORM: gl.constexpr, MASKED: gl.constexpr
) -> _Weighed:
    if FORM.fixed_reference:
        logs = scores.raw.to(gl.float32) * scores.scale[:, None]
        if MASKED:
            logs = gl.where((logs < _LEAST_LOG) & (scores.raw > NEG_INF), _LEAST_LOG, logs)
        weights, decay, after = gl.exp2(logs), softmax.reference, softmax
        parts += _thread_sums(weights)
    else:
        slope, shift, after = weight_logs(softmax, scores, FORM.narrow_weights, FORM.p_offset)
        weights = gl.exp2(gl.fma(scores.raw.to(gl.float32), slope[:, None], shift[:, None]))
        decay = gl.exp2(softmax.reference - after.reference)
        parts = gl.fma(parts, sm90.by_row(decay, parts), _thread_sums(weights))
    return _Weighed(weights=weights, decay=decay, softmax=after, parts=parts)


@gluon.jit
def _operands(acc: gl.tensor, last: _Weighed, ring: sm90.Ring, FORM: gl.constexpr) -> gl.tuple:
    layout: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    p = gl.convert_layout(last.weights.to(ring.v.dtype), layout, assert_trivial=True)
    return p, acc if FORM.fixed_reference else acc * sm90.by_row(last.decay, acc)


@gluon.jit
def _trip(
    acc: gl.tensor,
    last: _Weighed,
    cursor: Cursor,
    queries: Queries,
    feed: Feed,
    walk: Walk,
    trip: gl.tensor,
    FORM: gl.constexpr,
    VISIBILITY: gl.constexpr,
    WHOLE: gl.constexpr,
) -> gl.tuple:
    ring = feed.ring
    overlaps: gl.constexpr = feed.freed is not None
    p, acc = _operands(acc, last, ring, FORM)
    following = cursor_after(cursor, walk, trip, FORM)
    if overlaps:
        pending = sm90.start_scores(queries, ring, trip)
        adding = hopper.warpgroup_mma(p, sm90.values(ring, trip), acc, is_async=True)
        raw = hopper.warpgroup_mma_wait(1, deps=[pending])
    else:
        acc = hopper.warpgroup_mma(p, sm90.values(ring, trip), acc)
        raw = raw_scores(queries, feed, walk, trip, FORM)
        free(feed, trip)
    scores = scores_of(raw, queries, walk, cursor, FORM, VISIBILITY, WHOLE)
    weighed = _weigh(last.softmax, last.parts, scores, FORM, not WHOLE and walk.spans is not None)
    sm90.await_stage(ring, trip + 1)  # here, it keeps ptxas from waiting for the dot any earlier
    if overlaps:
        acc = hopper.warpgroup_mma_wait(0, deps=[adding])
        free(feed, trip)
    return acc, weighed, following


@gluon.jit
def attend_in_halves(
    queries: Queries,
    feed: Feed,
    walk: Walk,
    FORM: gl.constexpr,
    VISIBILITY: gl.constexpr,
    MORE_CUTS: gl.constexpr,
) -> gl.tuple:
    """As `attend_in_bytes`."""
    ring, softmax, first = feed.ring, sm90.no_softmax(FORM), gl.to_tensor(0)
    if FORM.fixed_reference:
        softmax = Softmax(total=softmax.total, reference=softmax.total, peak=softmax.peak)
    cursor = first_cursor(walk, FORM)
    sm90.await_stage(ring, first)
    raw = raw_scores(queries, feed, walk, first, FORM)
    free(feed, first)
    scores = scores_of(raw, queries, walk, cursor, FORM, VISIBILITY, WHOLE=False)
    no_parts = _thread_sums(gl.zeros_like(raw).to(gl.float32))
    last = _weigh(softmax, no_parts, scores, FORM, walk.spans is not None)
    acc, cursor = sm90.no_sums(FORM), cursor_after(cursor, walk, first, FORM)
    sm90.await_stage(ring, first + 1)
    if MORE_CUTS:
        for trip in range(1, walk.cuts):
            acc, last, cursor = _trip(
                acc, last, cursor, queries, feed, walk, trip, FORM, VISIBILITY, False
            )
    for trip in range(walk.cuts, walk.trips):
        acc, last, cursor = _trip(
            acc, last, cursor, queries, feed, walk, trip, FORM, VISIBILITY, True
        )
    p, acc = _operands(acc, last, ring, FORM)
    acc = hopper.warpgroup_mma(p, sm90.values(ring, walk.trips), acc)
    total = gl.convert_layout(gl.sum(last.parts, 1), softmax.total.type.layout, assert_trivial=True)
    return (acc,), total, Softmax(total, last.softmax.reference, last.softmax.peak)


@gluon.jit
def is_out_of_range(total: gl.tensor, walk: Walk) -> gl.tensor:
    """For each row, whether a fixed reference has lost its weights."""
    fits = (total >= _LEAST_TOTAL) & (total <= _MOST_TOTAL)
    if walk.spans is not None:  # it may see no key at all
        fits |= (total == 0) & (walk.cuts == walk.trips)
    return ~fits
