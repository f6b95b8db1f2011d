"""Find and load the rows of a pool, floating or FP8. `FORM` is its PoolForm."""

from typing import NamedTuple

import triton
import triton.language as tl

from .... import pages
from ..device.numbers import narrowed
from .layout import PoolStrides

FP8_CHANNELS = tl.constexpr(pages.FP8_CHANNELS)
GROUP = tl.constexpr(pages.GROUP)
VALUE_BYTES = tl.constexpr(pages.VALUE_BYTES)
SCALE_BYTES = tl.constexpr(pages.SCALE_BYTES)


class Pool(NamedTuple):
    ptr: tl.tensor
    strides: PoolStrides
    size: tl.tensor  # its slots
    page_size: tl.tensor


class Offsets(NamedTuple):
    """Of some rows, from the start of their pool."""

    row: tl.tensor
    scales: tl.tensor  # in FP8 pages only


@triton.jit
def is_live(pool: Pool, slot: tl.tensor) -> tl.tensor:
    return (slot >= 0) & (slot < pool.size)


@triton.jit
def locate_rows(pool: Pool, slot: tl.tensor, FORM: tl.constexpr) -> Offsets:
    """A slot that is out of range gives an offset that must not be used."""
    if FORM.paged:
        unsigned: tl.constexpr = tl.uint32 if pool.size.dtype == tl.int32 else tl.uint64
        slot, page_size = slot.to(unsigned), pool.page_size.to(unsigned)
        page = slot // page_size
        start, row = page.to(tl.int64) * pool.strides.page, (slot - page * page_size).to(tl.int64)
    else:
        start, row = 0, slot.to(tl.int64)
    if FORM.fp8 is None:
        values = start + row * pool.strides.row
        scales = values
    else:
        start = tl.multiple_of(start, tl.constexpr(FORM.alignment))
        values = start + row * VALUE_BYTES
        scales = start + pool.page_size.to(tl.int64) * VALUE_BYTES + row * SCALE_BYTES
    return Offsets(row=values, scales=scales)


@triton.jit
def _e4m3(byte: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """In fp32, on any GPU: as the middle of an fp16, the bits are the value times 2^-8 or 2^-7."""
    byte = byte.to(tl.uint16)
    half = ((byte & 0x7F) << 7 | (byte & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    is_ocp: tl.constexpr = FORM.fp8 == "ocp"
    is_nan = (byte & 0x7F) == 0x7F if is_ocp else byte == 0x80
    return tl.where(is_nan, float("nan"), half.to(tl.float32) * (256 if is_ocp else 128))


@triton.jit
def _load_bf16(at: tl.tensor, wanted: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    if FORM.alignment > 1:
        bits = tl.load(at.to(tl.pointer_type(tl.uint16)), wanted, 0)
    else:
        bits = tl.load(at, wanted, 0).to(tl.uint16) | tl.load(at + 1, wanted, 0).to(tl.uint16) << 8
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def load_channels(
    pool: Pool,
    rows: Offsets,
    live: tl.tensor,
    channels: tl.tensor,
    dim: tl.constexpr,
    dtype: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """[rows, channels] in `dtype`; zero past `dim` and in rows that are not live."""
    start, channel = pool.ptr + rows.row[:, None], channels[None, :]
    if FORM.fp8 is None:
        wanted = live[:, None]
        size: tl.constexpr = tl.constexpr(dim)
        if size % channels.shape[0] != 0 or size & (size - 1) != 0:  # a piece may pass the end
            wanted &= channel < dim
        values = tl.load(start + channel.to(tl.int64) * pool.strides.channel, wanted, 0.0)
    else:
        is_small = channel < FP8_CHANNELS
        small = _e4m3(tl.load(start + channel, live[:, None] & is_small, 0), FORM)
        byte = tl.load(pool.ptr + rows.scales[:, None] + channel // GROUP, live[:, None], 0)
        scale = tl.maximum(byte.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
        large = _load_bf16(start + (2 * channel - FP8_CHANNELS), live[:, None] & ~is_small, FORM)
        values = narrowed(tl.where(is_small, small * scale, large), dtype)
    return values
