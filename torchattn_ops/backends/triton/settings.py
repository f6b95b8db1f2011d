"""What the kernels are compiled for, and their tile sizes on each GPU family.

The NVIDIA tiles come from timing an H100. The AMD tiles come from the compiled code: no spills,
and the fewest vector and LDS instructions for each matrix instruction. On AMD there is always
one stage, because the software pipeliner of Triton 3.6 crashes on these loops.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton

from ...target import Target
from . import has_hopper_kernels

INTERPRETED: bool = triton.knobs.runtime.interpret


class Tiles(NamedTuple):
    rows: int  # queries, or for DSV4 heads, in one program
    keys: int  # keys in one step of its loop
    warps: int
    stages: int = 1
    registers: int | None = None  # a cap that lets one more program share a multiprocessor
    gluon: bool = False  # the kernel in hopper/ runs in place of the portable one


class Format(NamedTuple):
    """How the operands of Sage and Sol are stored and multiplied. A compile-time constant."""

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


def padded(dim: int) -> int:
    return max(32, triton.next_power_of_2(dim))


def value_dtype(target: Target, precision: str) -> torch.dtype:
    """What quantised V is stored as. The interpreter knows only OCP's FP8."""
    if precision != "int8_fp8" or target.fp8 is None:
        return torch.float16
    return torch.float8_e4m3fn if INTERPRETED else target.fp8


def format_for(
    target: Target,
    precision: str,
    dim: int,
    dim_v: int,
    tile: int,
    strides: Sequence[int],
) -> Format:
    fp8 = precision == "int8_fp8"
    fnuz = target.fp8 == torch.float8_e4m3fnuz
    # Triton casts to FP8 in slow software on RDNA4, and wrongly in its interpreter.
    by_bits = fp8 and (target.family == "rdna4" or INTERPRETED)
    if by_bits:
        v_max, p_offset, pv_gain = 448.0, 0.0, 1 / 256
    elif fp8:
        v_max, p_offset, pv_gain = (224.0, 7.0, 1.0) if fnuz else (448.0, 8.0, 1.0)
    else:
        v_max, p_offset, pv_gain = 32768.0, 0.0, 1.0
    return Format(
        dim, dim_v, padded(dim), padded(dim_v), padded(max(dim, dim_v)),
        precision != "full", tile, max(strides) >= 2**20,
        v_max, p_offset, pv_gain, by_bits, fp8 and target.vendor == "nvidia",
        target.family == "hopper",
    )  # fmt: skip


def hopper_kernels(target: Target) -> bool:
    return target.family == "hopper" and has_hopper_kernels() and not INTERPRETED


def _amd_tiles(
    family: str | None, precision: str, width: int, masked: bool, rows: int
) -> list[Tiles]:
    if family == "cdna":
        keys = 32 if masked or width > 128 else 64
        return [Tiles(rows, keys, 4), Tiles(rows, 32, rows // 16), Tiles(64, keys, 4)]
    # The most keys that fit the registers; each step rescales the whole accumulator.
    keys = 64 if family == "rdna4" else 32
    if masked or precision == "full" or width > 128 or (rows == 64 and precision == "int8"):
        keys //= 2
    return [
        Tiles(rows, keys, rows // 16),
        Tiles(rows, max(16, keys // 2), rows // 16),
        Tiles(64, keys, 4),
    ]


def _nvidia_tiles(
    target: Target, precision: str, width: int, masked: bool, rows: int
) -> list[Tiles]:
    if width > 128:
        return [Tiles(64, 32 if precision == "full" else 64, 4, 2), Tiles(64, 32, 4, 2)]
    if target.family == "hopper" and precision == "int8_fp8" and not masked:
        if hopper_kernels(target):
            keys, stages = (128, 2 if width > 64 else 3) if rows > 64 else (64, 3)
            return [Tiles(64, keys, 4, stages, 168 if width > 64 else 128, gluon=True)]
        first = Tiles(64, 64, 4, 3, 168)
        if rows > 64:
            first = Tiles(64, 128, 4, 2, 168 if width <= 64 else None)
        return [first, Tiles(64, 64, 4, 2, 168), Tiles(64, 64, 4, 3)]
    if target.family == "hopper" and rows > 64 and not masked:
        large = [Tiles(128, 64, 8, 3, 128), Tiles(128, 128, 8, 2)]
        return [*(large[::-1] if precision == "full" else large), Tiles(64, 64, 4, 2)]
    return [Tiles(64, 64, 4, 2), Tiles(rows, 64, rows // 16, 2), Tiles(rows, 32, 4, 3)]


def attention_tiles(
    target: Target, precision: str, dtype: torch.dtype, width: int, masked: bool, rows: int
) -> list[Tiles]:
    """Tiles for Sage and Sol: the default first, then the others that autotuning may try.

    `width` is the larger padded head dimension, and `rows` the most queries that can share keys.
    """
    if precision == "full" and dtype == torch.float32:
        if target.vendor == "amd":
            return [Tiles(32 if width > 128 else 64, 16, 4)]
        return [Tiles(32, 32, 4 if width > 128 else 2)]  # small: see Format.values_first
    if target.vendor == "amd":
        return list(dict.fromkeys(_amd_tiles(target.family, precision, width, masked, rows)))
    return list(dict.fromkeys(_nvidia_tiles(target, precision, width, masked, rows)))


def measure_warps(target: Target, width: int, pooled: bool) -> int:
    """Few threads, because Sol's block means are summed across all of them."""
    threads = (64 if pooled and target.vendor == "nvidia" else 128) * (2 if width > 128 else 1)
    return threads // (64 if target.family == "cdna" else 32)


def dsv4_tiles(
    target: Target, dtype: torch.dtype, heads: int, queries: int, standard: bool
) -> list[Tiles]:
    """Tiles for DSV4: the default first, then the others that autotuning may try.

    `standard` says that q and the pools have 512 contiguous, aligned channels.
    """
    if dtype == torch.float32:
        choices = [Tiles(16, 16, 8)]
    elif queries * 64 <= target.compute_units:  # small programs, so that there are enough
        choices = [Tiles(16, 32, 8), Tiles(16, 16, 8), Tiles(32, 32, 8)]
    elif target.family == "cdna":
        choices = [Tiles(64, 32, 8), Tiles(64, 16, 8), Tiles(32, 32, 8)]
    elif target.vendor == "amd":
        choices = [Tiles(64, 32, 16), Tiles(32, 32, 8), Tiles(64, 16, 8)]
    elif hopper_kernels(target) and standard:
        return [Tiles(64, 64, 8, gluon=True)]
    elif target.family == "hopper" and standard:  # only pipelined: see Format.values_first
        choices = [Tiles(64, 64, 8, 2), Tiles(64, 32, 8, 3)]
    else:
        choices = [Tiles(32, 32, 8, 2), Tiles(16, 32, 4, 2)]
    rows = max(16, triton.next_power_of_2(heads))
    return list(dict.fromkeys(c._replace(rows=min(c.rows, rows)) for c in choices))


def dsv4_piece(target: Target, dtype: torch.dtype, pad: int) -> int:
    """Channels in one dot of Q with the gathered rows. Fewer than all relieves the registers."""
    if target.family == "rdna3":
        return 32
    return min(pad, 64 if target.vendor == "amd" or dtype == torch.float32 else 512)
