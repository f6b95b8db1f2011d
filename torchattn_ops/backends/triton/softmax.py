"""The online-softmax step that every attention kernel shares.

A row's state is (sum, reference, peak): its weights are 2^(logit - reference), and `peak` is its
highest logit so far. Logits are in log2 units.

FP8 and fp16 weights have little range, so for them the reference follows each tile's own
maximum, down to 2^-40 of the peak. A long run of small weights then keeps its full precision.
"""

import triton
import triton.language as tl

from .settings import INTERPRETED

LOG2E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.0e38)
NEG_INF = tl.constexpr(float("-inf"))
TINY = tl.constexpr(1e-30)
_INTERPRETED = tl.constexpr(INTERPRETED)
# Six bf16 products keep all the bits of fp32 operands, and run on every GPU's matrix units.
_FP32_DOT = tl.constexpr("ieee" if INTERPRETED else "bf16x6")


@triton.jit
def softmax_step(
    scores: tl.tensor,
    scale: tl.tensor,
    state: tl.tuple,
    narrow: tl.constexpr,
    offset: tl.constexpr,
) -> tl.tuple:
    """Weigh a tile whose logits are `scores * scale`, with a positive scale for each row.

    Returns the weights times 2^offset, the factor for what was accumulated before, and the state.
    """
    total, reference, peak = state
    top = tl.max(scores, 1).to(tl.float32)
    top_logit = top * scale
    # The fused multiply-add below cancels `top * slope` only up to its rounding error, which
    # overflows the exponential once logits reach 2^30. Logits past 2^20 give one key all the
    # weight whatever the slope, so the slope is capped there. Integer scores stay under 2^22.
    if scores.dtype.is_int():
        slope = tl.minimum(scale, 0.25)
    else:
        top = tl.maximum(top, -1e37)
        root = tl.rsqrt(tl.abs(top) + TINY) * 1024.0
        slope = tl.minimum(scale, root * root)
    peak = tl.maximum(peak, top_logit)
    moved = tl.maximum(top_logit, peak - 40.0) if narrow else peak
    # Compared first, or the compiler would fuse the product in `top_logit` into the difference.
    shift = tl.where(top_logit == moved, 0.0, top_logit - moved) + offset - top * slope
    weights = tl.exp2(tl.fma(scores.to(tl.float32), slope[:, None], shift[:, None]))
    decay = tl.exp2(reference - moved)
    return weights, decay, (total * decay + tl.sum(weights, 1), moved, peak)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """`acc + a @ b` in fp32."""
    if _INTERPRETED and a.dtype == tl.bfloat16:  # the interpreter would multiply the raw bits
        acc = tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision="ieee")
    elif a.dtype == tl.float32:
        acc = tl.dot(a, b, acc, input_precision=_FP32_DOT)
    else:
        acc = tl.dot(a, b, acc)
    return acc


@triton.jit
def narrowed(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest value of `dtype`."""
    if _INTERPRETED and dtype == tl.bfloat16 and x.dtype == tl.float32:  # it would truncate
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, bits + 0x8000, 0x7FC00000) >> 16
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def fp8_byte(x: tl.tensor) -> tl.tensor:
    """The OCP e4m3 byte of 256 * x, for x in [0, 1.75]: it is the middle of x's fp16 bits."""
    # Truncation converts two values in one instruction, and the addition rounds anyway.
    half = x.to(tl.float16) if _INTERPRETED else x.to(tl.float16, fp_downcast_rounding="rtz")
    return ((half.to(tl.uint16, bitcast=True) + 64) >> 7).to(tl.uint8)
