"""How the operands of Sage and Sol are stored and multiplied on each target."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from torchattn_ops.core._compat.triton import interpreting
from torchattn_ops.core.arithmetic import padded
from torchattn_ops.core.target import Target

ROTATED = 16  # Q and K are rotated within each run of so many channels
STRETCH = 2.0**-8  # the rotated channel i of a run is multiplied by 1 + i * STRETCH in Q
# A lone key so many times larger than the rest sets neither K's centre nor the gain. Its tile is
# promoted instead.
OUTLIER_FACTOR = 4
# A row of V is too small for its format at about this share of the usual range. In 8 bits, that
# also keeps an attention sink with a tiny value from rounding its neighbours' weights away.
V_FLOOR_8BIT, V_FLOOR_16BIT = 2.0**-9, 2.0**-17
CENTRING_SLACK = 1.6  # a row of V does not fit if centring makes it this much larger
# With more of V's variance in one channel, a row's error is that of a single number. No other
# channel evens it out, so in FP8 some rows would be a fifth off.
DOMINANT_SHARE = 0.5


class Format(NamedTuple):
    """The kernels' constant FMT: head dimensions, storage formats and arithmetic choices."""

    dim: int  # the head dimension of Q and K
    dim_v: int  # the head dimension of V
    block_d: int  # `dim`, rounded up to a power of two that a dot takes
    block_dv: int  # likewise for `dim_v`
    width: int  # max(block_d, block_dv)
    quantised: bool  # false at precision "full"
    tile: int  # keys in one tile of the quantised K and V
    use_int64: bool  # offsets within one tile of the caller's tensors need 64 bits
    aligned: bool  # q and the output can be read and written in aligned runs of 8 channels
    v_max: float  # what a channel's largest value is scaled to
    v_floor: float  # V_FLOOR_8BIT or V_FLOOR_16BIT
    p_offset: float  # log2 of the weight of a logit that equals the softmax's reference
    headroom: float  # in a lazy loop, how far a tile's highest logit may be above the reference
    footroom: float | None  # how far below the reference it may be; None for any distance
    narrow_weights: bool  # P is 8-bit or fp16, so the reference follows each tile's maximum
    fixed_reference: bool  # a weight is 2^logit and V is bf16; see dense/sm90/mainloop_16bit.py
    rdna: bool  # use the arithmetic of device/rdna.py
    fp8_by_bits: bool  # convert to FP8 without Triton's cast
    # V's keys are stored in the order of `to_operand_order` (8-bit V on NVIDIA).
    operand_order: bool
    weights_8bit: bool  # P and V are FP8 or INT8
    fp8: bool  # they are FP8
    narrow_accumulator: bool  # the PV dot keeps only about 14 bits of a sum (FP8 on NVIDIA)
    # In INT8, values that are far smaller than their channel's largest need a scale for each key.
    scaled_values: bool  # V has such scales, because a query may see only the small values
    scaled_means: bool  # V's block means have such scales
    # On sm90, ptxas before 13.1 can miscompile a loop in which K and V take turns in one buffer of
    # shared memory. Loading V before the QK^T dot gives each its own.
    values_first: bool


def value_dtype(target: Target, precision: str) -> torch.dtype:
    """Return the dtype that quantised V is stored in. The interpreter knows only OCP's FP8."""
    if precision == "int8_int8":
        return torch.int8
    if precision != "int8_fp8" or target.fp8 is None:
        return torch.float16
    return torch.float8_e4m3fn if interpreting() else target.fp8


class _Ranges(NamedTuple):
    """The scales that keep values and weights inside their dtype. `Format` describes the fields."""

    v_max: float = 32768.0
    p_offset: float = 0.0
    headroom: float = 0.0
    footroom: float | None = None


_RANGES = {
    torch.int8: _Ranges(v_max=127.0, p_offset=math.log2(127)),
    torch.float8_e4m3fn: _Ranges(v_max=448.0, p_offset=8.0),
    torch.float8_e4m3fnuz: _Ranges(v_max=224.0, p_offset=7.0),
}
_RDNA_RANGES = {
    **_RANGES,
    torch.float16: _Ranges(p_offset=12.0, headroom=3.5, footroom=16.0),
    torch.bfloat16: _Ranges(p_offset=-8.0, headroom=8.0),  # no weight passes 1, as in SDPA
}


def format_for(
    target: Target,
    precision: str,
    dtype: torch.dtype,
    *,
    dim: int,
    dim_v: int,
    tile: int,
    use_int64: bool,
    aligned: bool,
    some_keys_hidden: bool,
    may_fix_reference: bool,
) -> Format:
    """Choose the `Format`. `some_keys_hidden`: a query may see only some of the live keys."""
    fp8, rdna = precision == "int8_fp8", target.family in ("rdna3", "rdna4")
    # Triton casts to FP8 in slow software on RDNA4, and wrongly in its interpreter.
    by_bits = fp8 and (target.family == "rdna4" or interpreting())
    values = dtype if precision == "full" else value_dtype(target, precision)
    fixed_reference = may_fix_reference and precision == "int8"
    ranges = (_RDNA_RANGES if rdna else _RANGES).get(values, _Ranges())
    if fixed_reference:
        ranges = _Ranges(v_max=1.0)
    block_d, block_dv = padded(dim), padded(dim_v)
    return Format(
        dim=dim,
        dim_v=dim_v,
        block_d=block_d,
        block_dv=block_dv,
        width=max(block_d, block_dv),
        quantised=precision != "full",
        tile=tile,
        use_int64=use_int64,
        aligned=aligned,
        **ranges._asdict(),
        v_floor=V_FLOOR_8BIT if values.itemsize == 1 else V_FLOOR_16BIT,
        narrow_weights=values.itemsize == 1 or values == torch.float16,
        fixed_reference=fixed_reference,
        rdna=rdna,
        fp8=fp8,
        fp8_by_bits=by_bits,
        weights_8bit=values.itemsize == 1,
        operand_order=values.itemsize == 1 and target.vendor == "nvidia",
        narrow_accumulator=fp8 and target.vendor == "nvidia",
        scaled_values=values == torch.int8 and some_keys_hidden,
        scaled_means=values == torch.int8,
        values_first=target.family == "hopper",
    )
