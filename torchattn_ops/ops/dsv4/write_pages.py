"""The kernel of write_fp8_pages. It rounds by integer arithmetic, so every GPU gives one result."""

import triton
import triton.language as tl

from torchattn_ops.common.device.minifloats import from_e4m3
from torchattn_ops.common.device.numbers import NEG_INF, round_to, row_absmax_bits
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.dsv4 import pages
from torchattn_ops.ops.dsv4.fp8 import DIM
from torchattn_ops.ops.dsv4.pools import Pool, PoolStrides, is_live, locate_rows

_E2M1_SIZES = tl.constexpr(pages.E2M1_SIZES)


@triton.jit
def _e4m3_size(size: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Round a magnitude to e4m3, ties to even, and return its seven bits."""
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (127 - FP8.bias) * 8
    steps = size * (4 << FP8.bias)  # in units of the least subnormal value
    return tl.where(steps < 8, (steps + 8388608.0 - 8388608.0).to(tl.int32), normal)


@triton.jit
def _to_e4m3(values: tl.tensor, POOL: tl.constexpr, FP8: tl.constexpr) -> tl.tuple:
    """Return the bytes of [groups, channels], and the least e8m0 scales that fit them."""
    is_finite = tl.abs(values) < -NEG_INF
    sizes = tl.where(is_finite, tl.abs(values), 0.0)
    largest = tl.full([], FP8.largest, tl.float32).to(tl.int32, bitcast=True)
    above = (tl.max(sizes, 1).to(tl.int32, bitcast=True) - largest + 0x7FFFFF) >> 23
    scale_byte = tl.maximum(above + 127, POOL.row.least_scale)
    inverse = ((254 - scale_byte) << 23).to(tl.float32, bitcast=True)
    byte = _e4m3_size(sizes * inverse[:, None], FP8)
    sign = values.to(tl.int32, bitcast=True) >> 24 & 0x80
    if POOL.fp8 == "ocp":
        byte = tl.where(is_finite, byte | sign, 0x7F)
    else:  # FNUZ's NaN is where the negative zero would be
        byte = tl.where(is_finite, tl.where(byte == 0, 0, byte | sign), 0x80)
    return byte, scale_byte


@triton.jit
def _to_e2m1(values: tl.tensor, POOL: tl.constexpr, FP8: tl.constexpr) -> tl.tuple:
    """Return the bytes of [groups, channels], and their e4m3 scales, which also carry any NaN."""
    sizes, largest = tl.abs(values), row_absmax_bits(values)
    is_finite = largest < 0x7F800000
    scale = tl.where(is_finite, largest, 0).to(tl.float32, bitcast=True) * (1 / _E2M1_SIZES[7])
    scale_byte = tl.maximum(_e4m3_size(tl.minimum(scale, FP8.largest), FP8), POOL.row.least_scale)
    scale = from_e4m3(scale_byte, tl.constexpr(POOL.fp8))[:, None]
    codes = values.to(tl.int32, bitcast=True) >> 28 & 8
    for code in tl.static_range(7):  # exact, as a division would not be; ties go to the even code
        middle = scale * ((_E2M1_SIZES[code] + _E2M1_SIZES[code + 1]) / 2)
        codes += (sizes >= middle if code % 2 else sizes > middle).to(tl.int32)
    codes = tl.where(is_finite[:, None], codes, 0)
    even, odd = codes.reshape(values.shape[0], values.shape[1] // 2, 2).split()
    return even | odd << 4, tl.where(is_finite, scale_byte, 0x7F)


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
    """Quantise rows, and write each to its slot of a quantised pool.

    Grid: one program for each row. rows is [count, 512], slots is [count], and pages is bytes in
    the format `POOL.row`. A slot that is out of range is skipped.
    """
    ROW: tl.constexpr = POOL.row
    row = first_row + tl.program_id(0).to(tl.int64)
    pool = Pool(pages_ptr, page_strides, size, page_size)
    slot = tl.load(slots_ptr + row * slot_stride)
    offsets, group = locate_rows(pool, slot, POOL), tl.arange(0, ROW.scale_bytes)
    # A vector, because Triton 3.9's interpreter takes no scalar mask.
    live = is_live(pool, slot + tl.zeros_like(group))
    channel = group[:, None] * ROW.group + tl.arange(0, ROW.group)[None, :]
    at = rows_ptr + row * row_stride + channel.to(tl.int64) * channel_stride
    values, is_small = tl.load(at).to(tl.float32), channel < ROW.channels

    start = pages_ptr + offsets.row
    if ROW.bits == 8:
        byte, scale_byte = _to_e4m3(values, POOL, FP8)
        tl.store(start + channel, byte.to(tl.uint8), live[:, None] & is_small)
    else:
        byte, scale_byte = _to_e2m1(values, POOL, FP8)
        pair = group[:, None] * byte.shape[1] + tl.arange(0, byte.shape[1])[None, :]
        tl.store(start + pair, byte.to(tl.uint8), live[:, None])
    scale_byte = tl.where(group * ROW.group < ROW.channels, scale_byte, 0)
    tl.store(pages_ptr + offsets.scales + group, scale_byte.to(tl.uint8), live)

    if ROW.channels < DIM:
        bits = round_to(values, tl.bfloat16).to(tl.float32).to(tl.uint32, bitcast=True)
        at = start + (2 * channel - ROW.channels)  # byte by byte: a page may start at any address
        tl.store(at, (bits >> 16).to(tl.uint8), live[:, None] & ~is_small)
        tl.store(at + 1, (bits >> 24).to(tl.uint8), live[:, None] & ~is_small)
