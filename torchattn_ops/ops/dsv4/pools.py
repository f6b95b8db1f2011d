"""Find and load the rows of a pool, floating or quantised. The constant POOL is its `PoolForm`."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.paging import load_channels, page_and_row
from torchattn_ops.ops.dsv4.fp8 import GROUP, load_fp8_groups


class PoolStrides(NamedTuple):
    page: int
    row: int
    channel: int


class Pool(NamedTuple):
    """A cache of KV rows, which are addressed by slot."""

    ptr: tl.tensor
    strides: PoolStrides
    size: tl.tensor  # the number of slots
    page_size: tl.tensor


class Offsets(NamedTuple):
    """The offsets of some rows from the start of their pool."""

    row: tl.tensor
    scales: tl.tensor  # of quantised rows only


@triton.jit
def is_live(pool: Pool, slot: tl.tensor) -> tl.tensor:
    return (slot >= 0) & (slot < pool.size)


@triton.jit
def locate_rows(pool: Pool, slot: tl.tensor, POOL: tl.constexpr) -> Offsets:
    """Return the offsets of the rows at `slot`. Where `is_live` is false they must not be used."""
    if POOL.paged:
        page, row = page_and_row(slot, pool.page_size, pool.size.dtype != tl.int32)
        start, row = page.to(tl.int64) * pool.strides.page, row.to(tl.int64)
    else:
        start, row = 0, slot.to(tl.int64)
    if POOL.fp8 is None:
        values = start + row * pool.strides.row
        scales = values
    else:
        ROW: tl.constexpr = POOL.row
        if POOL.interleaved:
            values = tl.multiple_of(start + row * pool.strides.row, tl.constexpr(POOL.alignment))
            scales = values + ROW.value_bytes
        else:
            start = tl.multiple_of(start, tl.constexpr(POOL.alignment))
            values = start + row * ROW.value_bytes
            scales = start + pool.page_size.to(tl.int64) * ROW.value_bytes + row * ROW.scale_bytes
    return Offsets(row=values, scales=scales)


@triton.jit
def load_groups(
    pool: Pool,
    rows: Offsets,
    live: tl.tensor,
    dtype: tl.constexpr,
    SHAPE: tl.constexpr,
    POOL: tl.constexpr,
) -> tl.tuple:
    """Load whole rows of any pool, as a [rows, GROUP] tensor in `dtype` for each group of channels.

    Loaded like this, all that a thread holds is of one row, so it computes only one address.
    """
    if POOL.fp8 is None:
        groups: tl.tuple = ()
        for first in tl.static_range(0, tl.constexpr(SHAPE.block_d), GROUP):
            groups += (
                load_channels(
                    pool.ptr,
                    pool.strides.channel,
                    rows.row,
                    live,
                    first + tl.arange(0, GROUP),
                    SHAPE.dim,
                ),
            )
    else:
        groups = load_fp8_groups(pool.ptr + rows.row, pool.ptr + rows.scales, live, dtype, POOL)
    return groups


@triton.jit
def concat_groups(groups: tl.tuple) -> tl.tensor:
    """Concatenate the groups along their channels. Nothing moves between threads."""
    if len(groups) == 1:
        joined = groups[0]
    else:
        left = concat_groups(groups[: len(groups) // 2])
        right = concat_groups(groups[len(groups) // 2 :])
        joined = tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])
    return joined
