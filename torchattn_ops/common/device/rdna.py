"""Arithmetic in the forms that take the fewest of RDNA's vector (VALU) instructions.

On RDNA a WMMA does not overlap vector instructions, so each one that a loop spares is time saved.
"In pairs" means dual issue (VOPD). In the interpreter, and on another vendor's GPU, these functions
give the same values in a plain way.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from torchattn_ops.common.device.numbers import INTERPRETED, fp8_byte
from torchattn_ops.core._compat.elementwise import cvt_pk_fp8_f32, map_packs, perm, readfirstlane
from torchattn_ops.core._compat.triton import release

# Both values are correct. This choice makes LLVM order the products so that more dual-issue.
_IS_PURE = tl.constexpr(release() < (3, 9))


@triton.jit
def _four_fp8_bytes(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    word = cvt_pk_fp8_f32(a, b, a.to(tl.int32, bitcast=True), False)
    word = cvt_pk_fp8_f32(c, d, word, True)
    return [(word >> bit).to(tl.uint8) for bit in (0, 8, 16, 24)]


@triton.jit
def fp8_weights(x: tl.tensor) -> tl.tensor:
    """Return the OCP e4m3 bytes of x in [0, 448]. Triton's own cast is in software on RDNA4."""
    if not INTERPRETED and is_hip():
        (byte,) = tl.map_elementwise(_four_fp8_bytes, x, pack=4)
    else:
        byte = fp8_byte(x * (1 / 256))
    return byte


@triton.jit
def _four_low_bytes(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    bytes_0_and_4, halves = tl.full([], 0x0400, tl.int32), tl.full([], 0x05040100, tl.int32)
    word = perm(perm(d, c, bytes_0_and_4), perm(b, a, bytes_0_and_4), halves)
    return [(word >> bit).to(tl.int8) for bit in (0, 8, 16, 24)]


@triton.jit
def low_bytes(x: tl.tensor) -> tl.tensor:
    """Return the low byte of each float's bits, as int8."""
    bits = x.to(tl.int32, bitcast=True)
    if not INTERPRETED and is_hip():
        (byte,) = tl.map_elementwise(_four_low_bytes, bits, pack=4)
    else:
        byte = bits.to(tl.int8)
    return byte


@triton.jit
def uniform(x: tl.tensor) -> tl.tensor:
    """Move a loaded int32 to a scalar register, so that the scalar unit computes its addresses."""
    return readfirstlane(x) if not INTERPRETED and is_hip() else x


@triton.jit
def materialise(x: tl.tensor) -> tl.tensor:
    """Force x to be computed here, before what follows, so that its inputs' registers are freed."""
    if not INTERPRETED and is_hip():
        x = tl.inline_asm_elementwise("", "=v,0", [x], tl.float32, False, 1)
    return x


@triton.jit
def sum_in_pairs(x: tl.tensor, run: tl.constexpr) -> tl.tensor:
    """Sum each row in runs of `run` columns, since only independent additions can dual-issue."""
    return tl.sum(tl.sum(x.reshape(x.shape[0], x.shape[1] // run, run), 1), 1)


@triton.jit
def in_pairs(factors: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Broadcast a factor for each row of x, with even and odd columns in different registers.

    Two products can dual-issue, but not if they share a register.
    """
    by_column = factors[:, None]
    if not INTERPRETED and is_hip():
        bits = by_column.to(tl.uint32, bitcast=True).to(tl.uint64)
        # Empty assembly hides from LLVM that the two registers hold one value.
        both = tl.inline_asm_elementwise("", "=v,0", [bits << 32 | bits], tl.uint64, _IS_PURE, 1)
        is_even = tl.arange(0, x.shape[1])[None, :] % 2 == 0
        by_column = tl.where(is_even, both, both >> 32).to(tl.uint32).to(tl.float32, bitcast=True)
    return by_column


@triton.jit
def scale_in_pairs(x: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Multiply each row by its factor, with dual-issued products."""
    return x * in_pairs(factors, x)


@map_packs
@triton.jit
def _scale_unless_by_one(scalars: tl.tuple) -> tl.tuple:
    count: tl.constexpr = len(scalars) // 2
    x, factors = scalars[:count], scalars[count:]
    changes = False
    for i in tl.static_range(count):  # a lane holds one row, so LLVM makes this one comparison
        changes |= factors[i] != 1.0
    if changes:
        scaled = ()
        for i in tl.static_range(count):
            scaled += (x[i] * factors[i],)  # type: ignore[assignment]
        x = scaled
    return x


@triton.jit
def scale_lazily(x: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Multiply each row by its factor, behind a branch that a wave skips if all its factors are 1.

    There must be 16 rows for each wave, so that each of its 32 lanes holds half a row.
    """
    if INTERPRETED:
        x *= factors[:, None]
    else:
        (x,) = _scale_unless_by_one(x, factors[:, None], pack=x.shape[1] // 2)
    return x
