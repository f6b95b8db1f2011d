"""How the operands of Sage and Sol are stored and multiplied on each target."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..._compat.triton import interpreting
from ...target import Target
from .arithmetic import padded


class Format(NamedTuple):
    """The kernels' constant FORM."""

    dim: int
    dim_v: int
    pad: int  # the head dimensions, rounded up to what a dot takes
    pad_v: int
    width: int  # the larger of the two
    quantised: bool
    tile: int  # keys in one tile of the quantised K and V
    wide: bool  # offsets within one tile of the caller's tensors need 64 bits
    v_max: float  # what a channel's largest value is scaled to
    p_offset: float  # log2 of what a tile's largest weight is scaled to
    pv_gain: float  # undoes the factors that `fp8_by_bits` brings
    fp8_by_bits: bool
    nvidia_fp8: bool  # keys are in operand order, and the dot's accumulator is narrow
    # On sm90, ptxas before 13.1 can miscompile a loop in which K and V take turns at one place in
    # shared memory. Loading V before the first dot keeps them apart.
    values_first: bool


def value_dtype(target: Target, precision: str) -> torch.dtype:
    """What quantised V is stored as. The interpreter knows only OCP's FP8."""
    if precision != "int8_fp8" or target.fp8 is None:
        return torch.float16
    return torch.float8_e4m3fn if interpreting() else target.fp8


def format_for(
    target: Target, precision: str, *, dim: int, dim_v: int, tile: int, wide: bool
) -> Format:
    fp8 = precision == "int8_fp8"
    # Triton casts to FP8 in slow software on RDNA4, and wrongly in its interpreter.
    by_bits = fp8 and (target.family == "rdna4" or interpreting())
    if by_bits:
        v_max, p_offset, pv_gain = 448.0, 0.0, 1 / 256
    elif fp8 and target.fp8 == torch.float8_e4m3fnuz:
        v_max, p_offset, pv_gain = 224.0, 7.0, 1.0
    elif fp8:
        v_max, p_offset, pv_gain = 448.0, 8.0, 1.0
    else:
        v_max, p_offset, pv_gain = 32768.0, 0.0, 1.0
    pad, pad_v = padded(dim), padded(dim_v)
    return Format(
        dim=dim,
        dim_v=dim_v,
        pad=pad,
        pad_v=pad_v,
        width=max(pad, pad_v),
        quantised=precision != "full",
        tile=tile,
        wide=wide,
        v_max=v_max,
        p_offset=p_offset,
        pv_gain=pv_gain,
        fp8_by_bits=by_bits,
        nvidia_fp8=fp8 and target.vendor == "nvidia",
        values_first=target.family == "hopper",
    )
