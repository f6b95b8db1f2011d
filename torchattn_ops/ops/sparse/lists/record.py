"""Write a row of a `BlockList`, a run of key blocks at a time."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import NEG_INF
from torchattn_ops.ops.sparse.program import BLOCK, HIDDEN, WEIGHTED, WHOLE, BlockList, list_width

RUN = tl.constexpr(256)  # blocks that one trip of a loop takes


class KeyBlocks(NamedTuple):
    """Those of one KV head. Without a table, what it would hold follows from the length."""

    keys: tl.tensor
    first: tl.tensor  # its first entry in the tables
    kinds_ptr: tl.tensor
    summary_logs_ptr: tl.tensor


class Counts(NamedTuple):
    whole: tl.tensor
    weighted: tl.tensor


@triton.jit
def kinds_of(key_blocks: KeyBlocks, columns: tl.tensor) -> tl.tensor:
    length = key_blocks.keys - columns * BLOCK
    if key_blocks.kinds_ptr is None:
        kinds = tl.where(length >= BLOCK, WHOLE, tl.where(length > 0, WEIGHTED, HIDDEN))
    else:
        kinds = tl.load(key_blocks.kinds_ptr + key_blocks.first + columns, length > 0, HIDDEN)
    return kinds


@triton.jit
def summary_logs(key_blocks: KeyBlocks, columns: tl.tensor) -> tl.tensor:
    """log2 of the keys that each block's summary stands for."""
    length = tl.minimum(key_blocks.keys - columns * BLOCK, BLOCK)
    if key_blocks.summary_logs_ptr is None:
        logs = tl.where(length > 0, tl.log2(tl.maximum(length, 1).to(tl.float32)), NEG_INF)
    else:
        at = key_blocks.summary_logs_ptr + key_blocks.first + columns
        logs = tl.load(at, length > 0, NEG_INF)
    return logs


@triton.jit
def no_counts() -> Counts:
    return Counts(whole=tl.zeros([], tl.int32), weighted=tl.zeros([], tl.int32))


@triton.jit
def record(
    row: BlockList, counts: Counts, key_blocks: KeyBlocks, columns: tl.tensor, exact: tl.tensor
) -> Counts:
    """Without `row.weighted_counts`, all the exact blocks are listed together."""
    kinds, width = kinds_of(key_blocks, columns), list_width(tl.cdiv(key_blocks.keys, BLOCK))
    if row.summary_bias is not None:
        bias = tl.where(exact, NEG_INF, summary_logs(key_blocks, columns))
        tl.store(row.summary_bias + columns, bias, columns < width)
    apart: tl.constexpr = row.weighted_counts is not None
    whole = (exact & (kinds == WHOLE if apart else kinds != HIDDEN)).to(tl.int32)
    weighted = (exact & (kinds == WEIGHTED)).to(tl.int32)
    tl.store(row.indices + counts.whole + tl.cumsum(whole, 0) - 1, columns, whole != 0)
    if apart and key_blocks.kinds_ptr is not None:
        back = width - counts.weighted - tl.cumsum(weighted, 0)
        tl.store(row.indices + back, columns, weighted != 0)
    return Counts(counts.whole + tl.sum(whole, 0), counts.weighted + tl.sum(weighted, 0))


@triton.jit
def store_counts(row: BlockList, counts: Counts) -> None:
    tl.store(row.counts, counts.whole)
    if row.weighted_counts is not None:
        tl.store(row.weighted_counts, counts.weighted)
