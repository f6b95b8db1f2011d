"""The kernel of write_fp8_pages. It rounds by integer arithmetic, so every GPU gives one result."""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import NEG_INF, round_to
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.dsv4 import pages
from torchattn_ops.ops.dsv4.pools import (
    FP8_CHANNELS,
    GROUP,
    SCALE_BYTES,
    Pool,
    PoolStrides,
    is_live,
    locate_rows,
)

_LEAST_SCALE_BYTE = tl.constexpr(pages.ROW_FORMATS[584].least_scale)


@triton.jit
def _scale_byte(size: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Return the e8m0 byte of the least power of two that brings `size` within FP8's range."""
    largest = tl.full([], FP8.largest, tl.float32).to(tl.int32, bitcast=True)
    above = (size.to(tl.int32, bitcast=True) - largest + 0x7FFFFF) >> 23
    return tl.maximum(above + 127, _LEAST_SCALE_BYTE)


@triton.jit
def _e4m3_size(size: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Round a magnitude to e4m3, ties to even, and return its seven bits."""
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (127 - FP8.bias) * 8
    steps = size * (4 << FP8.bias)  # in units of the least subnormal value
    return tl.where(steps < 8, (steps + 8388608.0 - 8388608.0).to(tl.int32), normal)


@kernel(triton.jit)
def write_pages_kernel(
    pages_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    page_strides: PoolStrides,
    row_stride: tl.tensor,
    channel_stride: tl.tensor,
    slot_stride: tl.tensor,
    first_row: tl.tensor,
    size: tl.tensor,
    page_size: tl.tensor,
    POOL: tl.constexpr,
    FP8: tl.constexpr,
) -> None:
    """Quantise rows, and write each to its slot of the FP8 pages.

    Grid: one program for each row. rows is [count, 512], slots is [count], and pages is bytes in
    the format of pages.py. Each GROUP channels are stored as e4m3(x / scale), with a power of two
    as the scale, except that the last group is stored as bf16. A slot that is out of range is
    skipped.
    """
    row = first_row + tl.program_id(0).to(tl.int64)
    pool = Pool(pages_ptr, page_strides, size, page_size)
    slot = tl.load(slots_ptr + row * slot_stride)
    offsets, group = locate_rows(pool, slot, POOL), tl.arange(0, SCALE_BYTES)
    # A vector, because Triton 3.9's interpreter takes no scalar mask.
    live = is_live(pool, slot + tl.zeros_like(group))
    channel = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    at = rows_ptr + row * row_stride + channel.to(tl.int64) * channel_stride
    values, is_small = tl.load(at).to(tl.float32), channel < FP8_CHANNELS

    is_finite = tl.abs(values) < -NEG_INF
    sizes = tl.where(is_finite, tl.abs(values), 0.0)
    scale_byte = _scale_byte(tl.max(sizes, 1), FP8)
    inverse = ((254 - scale_byte) << 23).to(tl.float32, bitcast=True)
    byte = _e4m3_size(sizes * inverse[:, None], FP8)
    sign = values.to(tl.int32, bitcast=True) >> 24 & 0x80
    if POOL.fp8 == "ocp":
        byte = tl.where(is_finite, byte | sign, 0x7F)
    else:  # FNUZ's NaN is where the negative zero would be
        byte = tl.where(is_finite, tl.where(byte == 0, 0, byte | sign), 0x80)
    start = pages_ptr + offsets.row
    tl.store(start + channel, byte.to(tl.uint8), live[:, None] & is_small)
    scale_byte = tl.where(group * GROUP < FP8_CHANNELS, scale_byte, 0)
    tl.store(pages_ptr + offsets.scales + group, scale_byte.to(tl.uint8), live)

    bits = round_to(values, tl.bfloat16).to(tl.float32).to(tl.uint32, bitcast=True)
    at = start + (2 * channel - FP8_CHANNELS)  # byte by byte, as a page may start at any address
    tl.store(at, (bits >> 16).to(tl.uint8), live[:, None] & ~is_small)
    tl.store(at + 1, (bits >> 24).to(tl.uint8), live[:, None] & ~is_small)
