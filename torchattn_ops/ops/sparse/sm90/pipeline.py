"""A sparse program's schedule on Hopper: its full blocks, the means, then its weighted blocks."""

from typing import NamedTuple

from torchattn_ops.common.device import sm90
from torchattn_ops.common.device.numbers import NEG_INF
from torchattn_ops.core._compat.gluon import gl, gluon
from torchattn_ops.ops.sparse.program import BLOCK


class Schedule(NamedTuple):
    """The tiles that a program visits. A key block is one tile, and the means' tiles follow them.

    Tiles count from the head's first. An iteration here is one tile; the FP8 loop takes two at
    once.
    """

    indices_ptr: gl.tensor  # the program's row of the list
    summary_bias_ptr: gl.tensor  # None without summaries
    key_bias_ptr: gl.tensor  # None without a mask
    last: gl.tensor  # the last entry of that row
    n_full: gl.tensor  # the number of full blocks
    keys: gl.tensor
    key_blocks: gl.tensor
    mean_tiles: gl.tensor
    iterations: gl.tensor
    storage_tile: gl.tensor
    entries_ptr: gl.tensor  # the tiles' entries, from the first on


@gluon.jit
def tile_of(schedule: Schedule, iteration: gl.tensor) -> gl.tensor:
    """Return an iteration's tile. Past the end of the schedule, it is the last key block."""
    past = iteration - schedule.n_full
    # -1 gives the ragged last block.
    unlisted = schedule.key_blocks + gl.where(past < schedule.mean_tiles, past, -1)
    entry, is_listed = iteration, past < 0
    if schedule.key_bias_ptr is not None:
        entry = gl.where(is_listed, iteration, schedule.last - (past - schedule.mean_tiles))
        is_listed |= (past >= schedule.mean_tiles) & (iteration < schedule.iterations)
    return gl.load(schedule.indices_ptr + entry, mask=is_listed, other=unlisted)


@gluon.jit
def is_mean_tile(schedule: Schedule, tile: gl.tensor) -> gl.tensor:
    return tile >= schedule.key_blocks


@gluon.jit
def bias_of(schedule: Schedule, tile: gl.tensor, wanted: gl.tensor, FMT: gl.constexpr) -> gl.tensor:
    """Return the bias of each key of any tile, in log2 units; all -inf if it is not `wanted`."""
    positions = sm90.score_columns(FMT)
    if schedule.summary_bias_ptr is not None and wanted & is_mean_tile(schedule, tile):
        bias = gl.load(schedule.summary_bias_ptr + (tile - schedule.key_blocks) * BLOCK + positions)
    elif schedule.key_bias_ptr is not None and wanted:
        bias = gl.load(schedule.key_bias_ptr + tile * BLOCK + positions)
    else:
        # This is `positions < count`, arranged so that all but a thread's own offset is constant
        # and takes no register.
        own, count = positions % 8 // 2 * 2, gl.where(wanted, schedule.keys - tile * BLOCK, 0)
        bias = gl.where(own < count - (positions // 8 * 8 + positions % 2), 0.0, NEG_INF)
    return bias


@gluon.jit
def prefetch_bias(schedule: Schedule, tile: gl.tensor) -> None:
    """Prefetch a tile of means' bias, which has no registers until the scores are in."""
    if schedule.summary_bias_ptr is not None:
        positions = gl.arange(0, BLOCK, gl.BlockedLayout([1], [32], [4], [0]))
        at = (
            schedule.summary_bias_ptr
            + gl.maximum(tile - schedule.key_blocks, 0) * BLOCK
            + positions
        )
        gl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [at], gl.int32, False, 1)
