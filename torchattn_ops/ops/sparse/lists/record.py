"""Device functions that write a row of a `BlockList`, BLOCKS_AT_ONCE key blocks at a time."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import NEG_INF
from torchattn_ops.common.masks import ABSORBING
from torchattn_ops.ops.sparse.program import BLOCK, FULL, HIDDEN, WEIGHTED, BlockList, list_width

BLOCKS_AT_ONCE = tl.constexpr(256)  # key blocks in one iteration
_ABSORBED = tl.constexpr(ABSORBING / 2)


class KeyBlocks(NamedTuple):
    """The key blocks of one KV head. If a table is None, its entries follow from `keys`."""

    keys: tl.tensor
    first: tl.tensor  # the head's first entry in the tables
    kinds_ptr: tl.tensor
    summary_logs_ptr: tl.tensor


class Counts(NamedTuple):
    """How many blocks of each kind a row has listed so far."""

    full: tl.tensor
    weighted: tl.tensor


@triton.jit
def kinds_of(key_blocks: KeyBlocks, columns: tl.tensor) -> tl.tensor:
    """Return HIDDEN, FULL or WEIGHTED for the key blocks at `columns`."""
    length = key_blocks.keys - columns * BLOCK
    if key_blocks.kinds_ptr is None:
        kinds = tl.where(length >= BLOCK, FULL, tl.where(length > 0, WEIGHTED, HIDDEN))
    else:
        kinds = tl.load(key_blocks.kinds_ptr + key_blocks.first + columns, length > 0, HIDDEN)
    return kinds


@triton.jit
def summary_logs(key_blocks: KeyBlocks, columns: tl.tensor) -> tl.tensor:
    """Return log2 of the number of keys that each block's summary stands for."""
    length = tl.minimum(key_blocks.keys - columns * BLOCK, BLOCK)
    if key_blocks.summary_logs_ptr is None:
        logs = tl.where(length > 0, tl.log2(tl.maximum(length, 1).to(tl.float32)), NEG_INF)
    else:
        at = key_blocks.summary_logs_ptr + key_blocks.first + columns
        logs = tl.load(at, length > 0, NEG_INF)
    return logs


@triton.jit
def init_counts() -> Counts:
    return Counts(full=tl.zeros([], tl.int32), weighted=tl.zeros([], tl.int32))


@triton.jit
def record(
    row: BlockList,
    counts: Counts,
    key_blocks: KeyBlocks,
    columns: tl.tensor,
    exact: tl.tensor,
    ACROSS: tl.constexpr = 1,
) -> Counts:
    """Append the `exact` blocks among `columns` to a row, and write the others' summary bias.

    Without `row.weighted_counts`, full and weighted blocks are listed together, and numbered in
    units of ACROSS blocks.
    """
    kinds, width = kinds_of(key_blocks, columns), list_width(tl.cdiv(key_blocks.keys, BLOCK))
    if row.summary_bias is not None:
        logs = summary_logs(key_blocks, columns)
        if key_blocks.kinds_ptr is not None:  # an ABSORBING mask would absorb a summary's length
            exact |= logs < _ABSORBED
        bias = tl.where(exact, NEG_INF, logs)
        tl.store(row.summary_bias + columns, bias, columns < width)
    apart: tl.constexpr = row.weighted_counts is not None
    full = (exact & (kinds == FULL if apart else kinds != HIDDEN)).to(tl.int32)
    weighted = (exact & (kinds == WEIGHTED)).to(tl.int32)
    numbers = columns if apart else columns // ACROSS
    tl.store(row.indices + counts.full + tl.cumsum(full, 0) - 1, numbers, full != 0)
    if apart and key_blocks.kinds_ptr is not None:
        back = width - counts.weighted - tl.cumsum(weighted, 0)
        tl.store(row.indices + back, columns, weighted != 0)
    return Counts(counts.full + tl.sum(full, 0), counts.weighted + tl.sum(weighted, 0))


@triton.jit
def store_counts(row: BlockList, counts: Counts) -> None:
    tl.store(row.counts, counts.full)
    if row.weighted_counts is not None:
        tl.store(row.weighted_counts, counts.weighted)
