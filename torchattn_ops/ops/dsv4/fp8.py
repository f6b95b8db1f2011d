"""Read quantised rows, four bytes at a time and without FP8 instructions.

The constant POOL is the pool's `PoolForm`, and `POOL.row` its `RowFormat`.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from torchattn_ops.common.device.minifloats import (
    E2M1_FACTOR,
    e4m3_nan_bits,
    from_e4m3,
    unpack_e2m1,
    unpack_e4m3,
)
from torchattn_ops.common.device.numbers import INTERPRETED, exactly_as
from torchattn_ops.ops.dsv4 import pages

DIM = tl.constexpr(pages.DIM)
GROUP = tl.constexpr(64)  # channels that are loaded together; they have one scale or several


@triton.jit
def _load_words(ptr: tl.tensor, index: tl.tensor, live: tl.tensor, POOL: tl.constexpr) -> tl.tensor:
    """Load the four bytes at `ptr + 4 * index` as one uint32."""
    if POOL.alignment >= 4:
        words = tl.load(ptr.to(tl.pointer_type(tl.uint32)) + index, live, 0)
    else:
        at = ptr + 4 * index
        words = tl.zeros(at.shape, tl.uint32)
        for byte in range(4):
            words = words << 8 | tl.load(at + 3 - byte, live, 0).to(tl.uint32)
    return words


@triton.jit
def scale_bytes(
    word: tl.tensor, first: tl.constexpr, channel: tl.tensor, ROW: tl.constexpr
) -> tl.tensor:
    """Pick the scales of a group's channels [1, n] from each row's word, from byte `first` on."""
    if ROW.group == GROUP:
        byte = (word >> first % 4 * 8 & 0xFF)[:, None]
    else:
        byte = (word >> first % 4 * 8)[:, None] >> (channel // ROW.group * 8).to(tl.uint32) & 0xFF
    return byte


@triton.jit
def _factors(scale_byte: tl.tensor, POOL: tl.constexpr) -> tl.tuple:
    """Return an e8m0 scale, times the 2^8 or 2^7 that `unpack_e4m3` lacks, as two factors.

    A single factor could leave fp32's range.
    """
    lacking: tl.constexpr = 8 if POOL.fp8 == "ocp" else 7
    first = ((scale_byte >> 1) + 64) << 23
    second = ((scale_byte + 127 + lacking) << 23) - first
    return first.to(tl.float32, bitcast=True), second.to(tl.float32, bitcast=True)


@triton.jit
def _dequantise(words: tl.tensor, scale_byte: tl.tensor, POOL: tl.constexpr) -> tl.tensor:
    """Return a group's values in fp32, given its [rows, n] scales.

    As a multiply-add, AMD converts and scales in one instruction.
    """
    values = (unpack_e4m3(words) if POOL.row.bits == 8 else unpack_e2m1(words)).to(tl.float32)
    if POOL.row.group < GROUP:
        values = values.reshape(words.shape[0], scale_byte.shape[1], GROUP // scale_byte.shape[1])
        scale_byte = scale_byte[:, :, None]
    if POOL.row.scale == "e8m0":
        first, second = _factors(scale_byte, POOL)
        values = tl.fma(values, first, 0.0) * second
    else:
        values = tl.fma(values, from_e4m3(scale_byte, "ocp") * E2M1_FACTOR, 0.0)
    return values.reshape(words.shape[0], GROUP)


@triton.jit
def _in_dtype(values: tl.tensor, dtype: tl.constexpr, ROW: tl.constexpr) -> tl.tensor:
    """Convert dequantised values, which bf16 holds exactly, to the dtype of the dots."""
    result = exactly_as(values, dtype)
    if not INTERPRETED and is_hip() and ROW.channels == DIM and dtype != tl.float32:
        # Without this empty assembly, LLVM keeps the values in fp32, packs them anew for each use,
        # and spills.
        bits = result.to(tl.int16, bitcast=True)
        bits = tl.inline_asm_elementwise("", "=v,0", [bits], tl.int16, True, 2)
        result = bits.to(dtype, bitcast=True)
    return result


@triton.jit
def load_fp8_groups(
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    live: tl.tensor,
    dtype: tl.constexpr,
    POOL: tl.constexpr,
) -> tl.tuple:
    """Load and dequantise rows: a [rows, GROUP] tensor for each group, zero where not `live`.

    A NaN byte puts NaN in some channel of its row. It does not matter which, as it makes the row's
    logits NaN, and through them the whole output.
    """
    ROW: tl.constexpr = POOL.row
    words: tl.constexpr = GROUP * ROW.bits // 32  # in a group
    scales: tl.tuple = ()  # all loads come before any use, so that they are in flight together
    for word in tl.static_range(ROW.scale_bytes // 4):
        scales += (_load_words(scales_ptr, word, live, POOL),)
    start, wanted = values_ptr[:, None], live[:, None]
    loaded: tl.tuple = ()
    for group in tl.static_range(ROW.channels // GROUP):
        loaded += (_load_words(start, group * words + tl.arange(0, words)[None, :], wanted, POOL),)
    if ROW.channels < DIM:
        last = _load_words(start + ROW.channels, tl.arange(0, GROUP // 2)[None, :], wanted, POOL)

    groups: tl.tuple = ()
    nan_bits, channel = 0, tl.arange(0, GROUP // ROW.group)[None, :] * ROW.group
    for group in tl.static_range(len(loaded)):
        byte = scale_bytes(
            scales[group * GROUP // ROW.group // 4], group * GROUP // ROW.group, channel, ROW
        )
        values = _dequantise(loaded[group], byte, POOL)
        if group < DIM // GROUP - 1:
            groups += (_in_dtype(values, dtype, ROW),)
        if ROW.bits == 8:
            nan_bits |= e4m3_nan_bits(loaded[group], tl.constexpr(POOL.fp8))
    if ROW.bits == 8:
        # Without `wanted` here, the rows would depend on loads alone, and Triton would decode them
        # again for each dot.
        nan = tl.where(wanted & (nan_bits & 0x80808080 != 0), 0x7FFFFFFF, 0)
        nan = tl.interleave(nan, nan)
        if ROW.channels < DIM:
            last |= nan
            bits = tl.interleave(last << 16, last & 0xFFFF0000)
        else:
            bits = values.to(tl.int32, bitcast=True) | tl.interleave(nan, nan)
        values = bits.to(tl.float32, bitcast=True)
    groups += (_in_dtype(values, dtype, ROW),)
    return groups
