"""The loop for FP8 values: two tiles in a trip, which share a reference and one rescaling."""

from typing import NamedTuple

from torchattn_ops.common.device import sm90
from torchattn_ops.common.device import sm90_8bit as sm90_bytes
from torchattn_ops.common.device.numbers import TINY
from torchattn_ops.common.device.queries import Queries
from torchattn_ops.common.device.softmax import Scores, Softmax, with_bias
from torchattn_ops.core._compat.gluon import barrier, gl, gluon, hopper, tma_load
from torchattn_ops.ops.sparse.program import BLOCK
from torchattn_ops.ops.sparse.sm90.pipeline import (
    Walk,
    bias_of,
    is_of_means,
    prefetch_bias,
    tile_of,
)


class _Sums(NamedTuple):
    pieces: gl.tuple  # of the accumulator
    totals: gl.tensor
    softmax: Softmax  # but for its total


class _Ahead(NamedTuple):
    """What has been loaded for later trips, two of each."""

    scales: gl.tuple  # of this trip's tiles
    tiles: gl.tuple  # of the next trip


@gluon.jit
def tiles_of(walk: Walk, pair: gl.tensor) -> gl.tuple:
    return tile_of(walk, 2 * pair), tile_of(walk, 2 * pair + 1)


@gluon.jit
def _scales_of(walk: Walk, tiles: gl.tuple) -> gl.tuple:
    return gl.load(walk.tile_scales_ptr + tiles[0]), gl.load(walk.tile_scales_ptr + tiles[1])


@gluon.jit
def fill(ring: sm90.Ring, walk: Walk, pair: gl.tensor, tiles: gl.tuple, wanted: gl.tensor) -> None:
    stage, filled = sm90.expect(ring, pair, wanted)
    for half in gl.static_range(2):
        tile = walk.first_tile + tiles[half]
        k, v = ring.k.index(stage).slice(half * BLOCK, BLOCK), ring.v.index(2 * stage + half)
        tma_load(ring.k_desc, [tile * BLOCK, 0], filled, k, wanted)
        tma_load(ring.v_desc, [tile * ring.v.shape[1], 0], filled, v, wanted)


@gluon.jit
def _score(
    queries: Queries,
    ring: sm90.Ring,
    walk: Walk,
    ahead: _Ahead,
    pair: gl.tensor,
    has_next: gl.tensor,
) -> gl.tuple:
    sm90.await_stage(ring, pair)
    pending = sm90.start_scores(queries, ring, pair)
    barrier()  # every warp is done with the other stage
    fill(ring, walk, pair + 1, ahead.tiles, has_next)
    scales = queries.scale * ahead.scales[0] + TINY, queries.scale * ahead.scales[1] + TINY
    ahead = _Ahead(scales=_scales_of(walk, ahead.tiles), tiles=tiles_of(walk, pair + 2))
    both = hopper.warpgroup_mma_wait(0, deps=[pending])
    first, second = gl.split(both.reshape(64, 2, BLOCK).permute(0, 2, 1))
    first = gl.convert_layout(first, sm90.mma_layout(BLOCK), assert_trivial=True)
    second = gl.convert_layout(second, sm90.mma_layout(BLOCK), assert_trivial=True)
    return Scores(raw=first, scale=scales[0]), Scores(raw=second, scale=scales[1]), ahead


@gluon.jit
def _start_dots(p: gl.tensor, v: gl.tensor, other_p: gl.tensor, other_v: gl.tensor) -> gl.tensor:
    return sm90_bytes.start_dot(other_p, other_v, sm90_bytes.start_dot(p, v))


@gluon.jit
def _add(
    sums: _Sums,
    first: Scores,
    second: Scores,
    ring: sm90.Ring,
    ones: gl.tensor,
    pair: gl.tensor,
) -> gl.tuple:
    """Second come the factor for what came before, and the two tiles' weights."""
    p, other_p, softmax = sm90_bytes.weigh_pair(sums.softmax, first, second)
    decay = gl.exp2(sums.softmax.reference - softmax.reference)
    stage = pair % ring.k.shape[0]
    v, other_v = ring.v.index(2 * stage), ring.v.index(2 * stage + 1)
    width: gl.constexpr = sums.pieces[0].shape[1]
    totals = _start_dots(p, ones, other_p, ones)
    added = _start_dots(p, v.slice(0, width), other_p, other_v.slice(0, width))
    added, totals = hopper.warpgroup_mma_wait(0, deps=[added, totals])
    totals = sm90_bytes.decayed(sums.totals, decay, totals)
    acc = sm90_bytes.decayed(sums.pieces[0], decay, added)
    if len(sums.pieces) == 1:
        pieces: gl.tuple = (acc,)
    else:
        acc = sm90_bytes.worked_out(acc)
        added = _start_dots(p, v.slice(width, width), other_p, other_v.slice(width, width))
        added = hopper.warpgroup_mma_wait(0, deps=[added])
        pieces = acc, sm90_bytes.decayed(sums.pieces[1], decay, added)
    return _Sums(pieces, totals, softmax), decay, p, other_p


@gluon.jit
def _only_of_means(p: gl.tensor, walk: Walk, tile: gl.tensor) -> gl.tensor:
    kept = p.to(gl.int8, bitcast=True) * is_of_means(walk, tile).to(gl.int8)
    return kept.to(p.dtype, bitcast=True)


@gluon.jit
def attend(
    queries: Queries, ring: sm90.Ring, walk: Walk, FORM: gl.constexpr, SHARE: gl.constexpr
) -> gl.tuple:
    """As `singles.attend`. The share is zero unless SHARE."""
    zero = gl.to_tensor(0)
    ahead = _Ahead(scales=_scales_of(walk, tiles_of(walk, zero)), tiles=tiles_of(walk, zero + 1))
    ones = sm90_bytes.make_ones(ring)
    sums = _Sums(sm90_bytes.no_pieces(FORM, 64), sm90_bytes.no_totals(), sm90.no_softmax(FORM))
    for pair in range(walk.whole // 2):
        has_next = 2 * pair + 2 < walk.trips if walk.summary_bias_ptr is None else True
        first, second, ahead = _score(queries, ring, walk, ahead, pair, has_next)
        sums = _add(sums, first, second, ring, ones, pair)[0]

    of_means = sm90_bytes.no_totals()
    for pair in range(walk.whole // 2, gl.cdiv(walk.trips, 2)):
        tile, other_tile = tiles_of(walk, pair)
        prefetch_bias(walk, tile)
        prefetch_bias(walk, other_tile)
        first, second, ahead = _score(queries, ring, walk, ahead, pair, 2 * pair + 2 < walk.trips)
        first = with_bias(first, bias_of(walk, tile, 2 * pair < walk.trips, FORM)[None, :])
        other_bias = bias_of(walk, other_tile, 2 * pair + 1 < walk.trips, FORM)
        second = with_bias(second, other_bias[None, :])
        sums, decay, p, other_p = _add(sums, first, second, ring, ones, pair)
        if SHARE:
            p, other_p = _only_of_means(p, walk, tile), _only_of_means(other_p, walk, other_tile)
            added = hopper.warpgroup_mma_wait(0, deps=[_start_dots(p, ones, other_p, ones)])
            of_means = sm90_bytes.decayed(of_means, decay, added)
    total = sm90_bytes.row_totals(sums.totals, sums.softmax)
    return sums.pieces, total, sm90_bytes.row_totals(of_means, sums.softmax) / (total + TINY)
