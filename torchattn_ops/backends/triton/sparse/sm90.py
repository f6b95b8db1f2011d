"""Sol's Gluon kernel. It walks the list's whole blocks, the block means, then a cut block."""

from typing import NamedTuple

from ...._compat.gluon import gl, gluon
from ..device import sm90
from ..device.calibration import calibration_of
from ..device.numbers import NEG_INF, TINY
from ..device.queries import Queries
from ..device.rows import Strides
from ..device.softmax import Softmax, with_bias
from ..launch import kernel
from .program import BLOCK, BlockList, locate_program


class Walk(NamedTuple):
    """Tiles count from the head's first. A block is a tile, and the means' tiles follow them."""

    blocks: BlockList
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
    return gl.load(walk.blocks.indices + trip, mask=trip < walk.whole, other=unlisted)


@gluon.jit
def _fill(ring: sm90.Ring, walk: Walk, trip: gl.tensor) -> None:
    tile = walk.first_tile + _tile_of(walk, trip)
    sm90.fill(ring, trip, tile, tile, trip < walk.trips)


@gluon.jit
def _attend_tile(
    acc: gl.tensor,
    softmax: Softmax,
    queries: Queries,
    ring: sm90.Ring,
    walk: Walk,
    trip: gl.tensor,
    FORM: gl.constexpr,
    WHOLE: gl.constexpr,
) -> gl.tuple:
    tile = gl.load(walk.blocks.indices + trip) if WHOLE else _tile_of(walk, trip)
    pending = sm90.start_scores(queries, ring, trip)
    scale = queries.scale * gl.load(walk.tile_scales_ptr + tile)
    scale += TINY
    if not WHOLE:
        columns, is_mean = tile * BLOCK + sm90.score_columns(FORM), tile >= walk.key_blocks
        bias_ptr = walk.blocks.summary_bias - walk.key_blocks * BLOCK
        bias = gl.load(bias_ptr + columns, mask=is_mean, other=0.0)
    _fill(ring, walk, trip + ring.k.shape[0] - 1)
    scores = sm90.await_scores(pending, scale)
    if not WHOLE:
        bias = gl.where(is_mean | (columns < walk.keys), bias, NEG_INF)
        scores = with_bias(scores, bias[None, :])
    return sm90.accumulate(acc, softmax, scores, ring, trip, FORM)


@kernel(gluon.jit)
def sol_hopper_kernel(
    q_ptr: gl.tensor,
    tile_scales_ptr: gl.tensor,
    calibration_ptr: gl.tensor,
    indices_ptr: gl.tensor,
    counts_ptr: gl.tensor,
    cut_counts_ptr: gl.tensor,
    summary_bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    k_desc: gl.tensor,
    v_desc: gl.tensor,
    q_strides: Strides,
    out_strides: Strides,
    scale: gl.tensor,
    first_head: gl.tensor,
    kv_heads: gl.tensor,
    group: gl.tensor,
    keys: gl.tensor,
    first_row: gl.tensor,
    row_count: gl.tensor,
    head_tiles: gl.tensor,
    FORM: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    place, blocks = locate_program(
        BlockList(indices_ptr, counts_ptr, cut_counts_ptr, summary_bias_ptr),
        first_head, kv_heads, group, keys, first_row, row_count, head_tiles, BLOCK,
    )  # fmt: skip
    key_blocks, whole = gl.cdiv(keys, BLOCK), gl.load(blocks.counts)
    walk = Walk(
        blocks=blocks,
        whole=whole,
        keys=keys,
        key_blocks=key_blocks,
        mean_tiles=gl.cdiv(key_blocks, BLOCK),
        trips=whole + gl.cdiv(key_blocks, BLOCK) + gl.load(blocks.cut_counts),
        first_tile=place.first_tile,
        tile_scales_ptr=tile_scales_ptr + place.first_tile,
    )
    calibration_ptr = calibration_of(calibration_ptr, place.calibration, FORM)

    ring = sm90.make_ring(k_desc, v_desc, STAGES)
    rows = sm90.read_queries(q_ptr, q_strides, place, FORM)
    for ahead in gl.static_range(STAGES - 1):
        _fill(ring, walk, gl.to_tensor(ahead))
    q = sm90.share_queries(rows, scale, calibration_ptr, ring, FORM)
    softmax, acc = sm90.empty_sums(FORM)
    for trip in range(whole):
        acc, softmax = _attend_tile(acc, softmax, q, ring, walk, trip, FORM, WHOLE=True)
    for trip in range(whole, walk.trips):
        acc, softmax = _attend_tile(acc, softmax, q, ring, walk, trip, FORM, WHOLE=False)
    sm90.store_output(out_ptr, out_strides, place, acc, softmax.total, calibration_ptr, FORM)
