"""A program walks its list's whole blocks, the means, and then its weighted blocks."""

from typing import NamedTuple

from torchattn_ops.common.device import sm90
from torchattn_ops.common.device.numbers import NEG_INF
from torchattn_ops.core._compat.gluon import gl, gluon
from torchattn_ops.ops.sparse.program import BLOCK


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
def tile_of(walk: Walk, trip: gl.tensor) -> gl.tensor:
    """Past the walk's end, the last block."""
    past = trip - walk.whole
    unlisted = walk.key_blocks + gl.where(past < walk.mean_tiles, past, -1)  # -1: the cut block
    entry, is_listed = trip, past < 0
    if walk.key_bias_ptr is not None:
        entry = gl.where(is_listed, trip, walk.last - (past - walk.mean_tiles))
        is_listed |= (past >= walk.mean_tiles) & (trip < walk.trips)
    return gl.load(walk.indices_ptr + entry, mask=is_listed, other=unlisted)


@gluon.jit
def is_of_means(walk: Walk, tile: gl.tensor) -> gl.tensor:
    return tile >= walk.key_blocks


@gluon.jit
def bias_of(walk: Walk, tile: gl.tensor, wanted: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    """For each key of a tile that need not be whole. One that is not `wanted` is hidden."""
    places = sm90.score_columns(FORM)
    if walk.summary_bias_ptr is not None and wanted & is_of_means(walk, tile):
        bias = gl.load(walk.summary_bias_ptr + (tile - walk.key_blocks) * BLOCK + places)
    elif walk.key_bias_ptr is not None and wanted:
        bias = gl.load(walk.key_bias_ptr + tile * BLOCK + places)
    else:
        # `places < count`, so that all but a thread's own part is constant and takes no register.
        own, count = places % 8 // 2 * 2, gl.where(wanted, walk.keys - tile * BLOCK, 0)
        bias = gl.where(own < count - (places // 8 * 8 + places % 2), 0.0, NEG_INF)
    return bias


@gluon.jit
def prefetch_bias(walk: Walk, tile: gl.tensor) -> None:
    """If it is a tile of means. There are no registers to load it into before the scores are in."""
    if walk.summary_bias_ptr is not None:
        places = gl.arange(0, BLOCK, gl.BlockedLayout([1], [32], [4], [0]))
        at = walk.summary_bias_ptr + gl.maximum(tile - walk.key_blocks, 0) * BLOCK + places
        gl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [at], gl.int32, False, 1)
