"""The loop for FP8 values: two tiles in a trip, which share a reference and one rescaling."""

from typing import NamedTuple

from ....._compat.gluon import barrier, bulk_load, gl, gluon, hopper
from ...device import sm90, sm90_bytes
from ...device.numbers import NEG_INF, TINY
from ...device.queries import Queries
from ...device.softmax import Scores, Softmax, with_bias
from ..program import BLOCK
from .walk import Walk, bias_of, is_of_means, tile_of


class _Sums(NamedTuple):
    acc: gl.tensor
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
def fill(ring: sm90.Ring, walk: Walk, pair: gl.tensor, tiles: gl.tuple) -> None:
    wanted = 2 * pair < walk.trips
    stage, filled = sm90.expect(ring, pair, wanted)
    for half in gl.static_range(2):
        tile = walk.first_tile + tiles[half]
        k, v = ring.k.index(stage).slice(half * BLOCK, BLOCK), ring.v.index(2 * stage + half)
        bulk_load(ring.k_desc, [tile * BLOCK, 0], filled, k, wanted)
        bulk_load(ring.v_desc, [tile * ring.v.shape[1], 0], filled, v, wanted)


@gluon.jit
def _score(
    queries: Queries, ring: sm90.Ring, walk: Walk, ahead: _Ahead, pair: gl.tensor
) -> gl.tuple:
    sm90.await_stage(ring, pair)
    pending = sm90.start_scores(queries, ring, pair)
    fill(ring, walk, pair + 1, ahead.tiles)
    scales = queries.scale * ahead.scales[0] + TINY, queries.scale * ahead.scales[1] + TINY
    ahead = _Ahead(scales=_scales_of(walk, ahead.tiles), tiles=tiles_of(walk, pair + 2))
    both = hopper.warpgroup_mma_wait(0, deps=[pending])
    first, second = gl.split(both.reshape(64, 2, BLOCK).permute(0, 2, 1))
    first = gl.convert_layout(first, sm90.mma_layout(4, BLOCK), assert_trivial=True)
    second = gl.convert_layout(second, sm90.mma_layout(4, BLOCK), assert_trivial=True)
    return Scores(raw=first, scale=scales[0]), Scores(raw=second, scale=scales[1]), ahead


@gluon.jit
def _dots(p: gl.tensor, v: gl.tensor, other_p: gl.tensor, other_v: gl.tensor) -> gl.tensor:
    pending = sm90_bytes.start_dot(other_p, other_v, sm90_bytes.start_dot(p, v))
    return hopper.warpgroup_mma_wait(0, deps=[pending])


@gluon.jit
def _add(
    sums: _Sums,
    first: Scores,
    second: Scores,
    ring: sm90.Ring,
    ones: gl.tensor,
    pair: gl.tensor,
    FORM: gl.constexpr,
) -> gl.tuple:
    """Second come the factor for what came before, and the two tiles' weights."""
    p, softmax = sm90_bytes.weigh(sums.softmax, first, ring.v.dtype, FORM, second)
    other_p, _ = sm90_bytes.weigh(sums.softmax, second, ring.v.dtype, FORM, first)
    decay = gl.exp2(sums.softmax.reference - softmax.reference)
    totals = sm90_bytes.decayed(sums.totals, decay, _dots(p, ones, other_p, ones))
    stage = pair % ring.k.shape[0]
    added = _dots(p, ring.v.index(2 * stage), other_p, ring.v.index(2 * stage + 1))
    barrier()  # every warp is done with this stage before the next trip refills it
    return _Sums(sm90_bytes.decayed(sums.acc, decay, added), totals, softmax), decay, p, other_p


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
    sums = _Sums(sm90.no_sums(FORM), sm90_bytes.no_totals(), sm90.no_softmax(FORM))
    for pair in range(walk.whole // 2):
        first, second, ahead = _score(queries, ring, walk, ahead, pair)
        sums = _add(sums, first, second, ring, ones, pair, FORM)[0]

    of_means = sm90_bytes.no_totals()
    for pair in range(walk.whole // 2, gl.cdiv(walk.trips, 2)):
        tile, other_tile = tiles_of(walk, pair)
        first, second, ahead = _score(queries, ring, walk, ahead, pair)
        first = with_bias(first, bias_of(walk, tile, FORM)[None, :])
        other_bias = gl.where(2 * pair + 1 < walk.trips, bias_of(walk, other_tile, FORM), NEG_INF)
        second = with_bias(second, other_bias[None, :])
        sums, decay, p, other_p = _add(sums, first, second, ring, ones, pair, FORM)
        if SHARE:
            p, other_p = _only_of_means(p, walk, tile), _only_of_means(other_p, walk, other_tile)
            of_means = sm90_bytes.decayed(of_means, decay, _dots(p, ones, other_p, ones))
    total = sm90_bytes.row_totals(sums.totals, sums.softmax)
    return sums.acc, total, sm90_bytes.row_totals(of_means, sums.softmax) / (total + TINY)
