"""Decode e4m3 and e2m1 with integer instructions, on GPUs with or without FP8 units.

A value's bits are moved into an fp16, which then holds it exactly, times a power of two. The
constant FP8 is "ocp" or "fnuz". A *word* is four bytes as a uint32.
"""

import triton
import triton.language as tl

E2M1_FACTOR = tl.constexpr(2.0**14)  # what `unpack_e2m1` lacks


@triton.jit
def _to_fp16(pairs: tl.tensor) -> tl.tensor:
    """Turn [rows, words, n] pairs of fp16 into [rows, values]: a word's low ones, then its high."""
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).permute(0, 1, 3, 2)
    rows: tl.constexpr = pairs.shape[0]
    return halves.reshape(rows, halves.numel // rows).to(tl.float16, bitcast=True)


@triton.jit
def unpack_e4m3(words: tl.tensor) -> tl.tensor:
    """Decode [rows, n] words to fp16 [rows, 4 * n]: each value times 2^-8 in OCP, 2^-7 in FNUZ.

    A NaN comes out as a number; see `e4m3_nan_bits`.
    """
    pairs = tl.join(words, words >> 8)  # bytes 0 and 2, and bytes 1 and 3
    return _to_fp16(((pairs & 0x00FF00FF) + (pairs & 0x00800080)) << 7)  # adding moves the sign up


@triton.jit
def e4m3_nan_bits(words: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Set the top bit of each byte that is a NaN. The other bits mean nothing."""
    sizes = words & 0x7F7F7F7F
    # OCP's NaN has the largest magnitude, and FNUZ's is the negative zero.
    return sizes + 0x01010101 if FP8 == "ocp" else words & (0x80808080 - sizes)


@triton.jit
def from_e4m3(byte: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Decode e4m3 bytes, in any unsigned type and shape, to fp32. A NaN stays one."""
    byte = byte.to(tl.uint32)
    is_nan = (byte & 0x7F) == 0x7F if FP8 == "ocp" else byte == 0x80
    bits = tl.where(is_nan, 0x7FFF, (byte + (byte & 0x80)) << 7)
    factor: tl.constexpr = 256.0 if FP8 == "ocp" else 128.0
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * factor


@triton.jit
def unpack_e2m1(words: tl.tensor) -> tl.tensor:
    """Decode [rows, n] words to fp16 [rows, 8 * n], low bits first: each value / E2M1_FACTOR."""
    pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
    pairs = pairs.reshape(words.shape[0], words.shape[1], 4)  # values 0 and 4, 1 and 5, and so on
    return _to_fp16((pairs & 0x00070007) << 9 | (pairs & 0x00080008) << 12)
