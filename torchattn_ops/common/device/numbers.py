"""Constants, dots and rounding that are the same on every GPU and in the interpreter."""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from torchattn_ops.core._compat.triton import fp32_dot_precision, interpreting

LOG2E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.0e38)
NEG_INF = tl.constexpr(float("-inf"))
TINY = tl.constexpr(1e-30)
INTERPRETED = tl.constexpr(interpreting())
_FP32_DOT = tl.constexpr(fp32_dot_precision())
_LOW_BYTES = tl.constexpr(
    """{
    .reg .b32 low, high;
    prmt.b32 low, $1, $2, 0x40;
    prmt.b32 high, $3, $4, 0x40;
    prmt.b32 $0, low, high, 0x5410;
    }"""
)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Return `acc + a @ b` in fp32. `acc` may be None."""
    if INTERPRETED and a.dtype == tl.bfloat16:  # the interpreter would multiply the raw bits
        acc = tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision="ieee")
    elif a.dtype == tl.float32:
        acc = tl.dot(a, b, acc, input_precision=_FP32_DOT)
    else:
        acc = tl.dot(a, b, acc)
    return acc


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh(x) to six digits. Near zero the exponential form would cancel."""
    by_exp = 1 - 2 * tl.fdiv(1.0, tl.exp2(x * (2 * LOG2E)) + 1, ieee_rounding=False)
    return tl.where(tl.abs(x) < 0.0625, x * tl.fma(x * x, -1 / 3, 1.0), by_exp)


@triton.jit
def finite_or_zero(x: tl.tensor) -> tl.tensor:
    """Replace each NaN and infinity by zero."""
    return tl.where(tl.abs(x) < -NEG_INF, x, 0.0)


@triton.jit
def to_fp32(x: tl.tensor) -> tl.tensor:
    """Convert a loaded tile to fp32. ptxas would spend three instructions on two bf16, not two."""
    if not INTERPRETED and is_cuda() and x.dtype == tl.bfloat16:
        ptx: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        wide = tl.inline_asm_elementwise(ptx, "=&r,=r,r", [x], tl.float32, True, 2)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def round_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest value of `dtype`."""
    # The interpreter would truncate.
    if INTERPRETED and dtype == tl.bfloat16 and x.dtype == tl.float32:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, bits + 0x8000, 0x7FC00000) >> 16
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def exactly_as(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert values that `dtype` holds exactly. bf16 truncates: RDNA would round in software."""
    if dtype == tl.bfloat16 and x.dtype != dtype:
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        x = (bits >> 16).to(tl.uint16).to(dtype, bitcast=True)
    return x.to(dtype)


@triton.jit
def fp8_byte(x: tl.tensor) -> tl.tensor:
    """Return the OCP e4m3 byte of 256 * x, for x in [0, 1.75], from the middle of x's fp16 bits."""
    # Truncation converts two values in one instruction, and the addition rounds anyway.
    half = x.to(tl.float16) if INTERPRETED else x.to(tl.float16, fp_downcast_rounding="rtz")
    return ((half.to(tl.uint16, bitcast=True) + 64) >> 7).to(tl.uint8)


@triton.jit
def row_absmax_bits(x: tl.tensor) -> tl.tensor:
    """Return the bits of each row's largest |x|. Compared as integers, a NaN is the largest."""
    return tl.max(tl.abs(x).to(tl.int32, bitcast=True), 1)


@triton.jit
def int8_scale(absmax_bits: tl.tensor) -> tl.tensor:
    """Return `absmax / 127`, which is never zero. An infinite or NaN maximum gives NaN."""
    size = absmax_bits.to(tl.float32, bitcast=True)
    return (size + TINY) * (1 / 127) + size * 0.0


@triton.jit
def round_int8(x: tl.tensor) -> tl.tensor:
    """Round to the nearest int8. Adding 1.5 * 2^23 leaves that integer in the low byte."""
    biased = x + 12582912.0
    if not INTERPRETED and is_cuda():  # in assembly, or ptxas 12.8 stores a conversion instead
        byte = tl.inline_asm_elementwise(_LOW_BYTES, "=r,r,r,r,r", [biased], tl.int8, True, 4)
    else:
        byte = (biased - 12582912.0).to(tl.int8)
    return byte


@triton.jit
def to_operand_order(weights: tl.tensor) -> tl.tensor:
    """Reorder P's keys so that NVIDIA threads already hold their 8-bit MMA operands.

    In a dot's result a thread has keys 2t, 2t+1, 2t+8 and 2t+9 of every 16; as an 8-bit operand it
    must have 4t to 4t+3. With V stored in this order, no thread exchanges anything.
    """
    rows: tl.constexpr = weights.shape[0]
    keys: tl.constexpr = weights.shape[1]
    return weights.reshape(rows, keys // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(rows, keys)


@triton.jit
def key_at_operand_position(position: tl.tensor) -> tl.tensor:
    """Return the key that `to_operand_order` puts at `position`."""
    return (position & ~14) | (position & 2) << 2 | (position & 12) >> 1
