"""The tile sizes on each GPU family. In a list, the default comes first; `tune` tries the rest.

The NVIDIA tiles come from timing an H100. The AMD tiles come from the compiled code: no spills, and
the fewest vector and LDS instructions for each WMMA or MFMA. On AMD there is always one stage,
because the software pipeliner of Triton 3.6 crashes on these loops.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.core._compat.triton import release
from torchattn_ops.core.arithmetic import power_of_two
from torchattn_ops.core.reports import warn_once
from torchattn_ops.core.target import Target
from torchattn_ops.core.tuning.profile import Profile
from torchattn_ops.core.tuning.store import REMEDY

_SM90_TILE_BYTES = 224 * 1024  # shared memory for Q, K and V


class Tiles(NamedTuple):
    """A kernel's tile sizes and launch settings. Tuning profiles store these field names."""

    rows: int  # BLOCK_M: a program's queries; in the ops on a cache, its queries times their heads
    keys: int  # BLOCK_N: keys in one iteration
    warps: int
    stages: int = 1
    registers: int | None = None  # a cap that lets one more program share an SM
    lazy: bool = False  # the loop rescales its accumulator only when the softmax's reference moves


_HOPPER_FULL_D64 = Tiles(rows=64, keys=64, warps=4, stages=3, registers=128)


def sm90_sparse_tiles(width: int) -> Tiles:
    """Return the tiles of Sol's Gluon kernel. Three or four programs share an SM."""
    return Tiles(rows=64, keys=64, warps=4, stages=2, registers=168 if width > 64 else 128)


def sm90_dense_tiles(precision: str, *, width: int) -> Tiles:
    """Return the tiles of Sage's Gluon kernel.

    With 128 rows, the kernel adds a second consumer warpgroup and a producer warp to `warps`.
    """
    if precision == "int8_int8" and width > 64:
        return Tiles(rows=64, keys=128, warps=4, stages=2, registers=168)
    if precision != "full" and width <= 64:
        stages = 2 if precision == "int8" else 3  # so that four programs share an SM
        return Tiles(rows=64, keys=128, warps=4, stages=stages, registers=128)
    keys = 64 if width > 128 and precision != "int8_fp8" else 128
    q_bytes, v_bytes = 2 if precision == "full" else 1, 1 if precision == "int8_fp8" else 2
    room = _SM90_TILE_BYTES - 128 * width * q_bytes
    stages = min(room // (keys * width * (q_bytes + v_bytes)), 4)
    return Tiles(rows=128, keys=keys, warps=4, stages=stages)


def sm90_restart_tiles(quantised: Tiles, *, width: int) -> Tiles:
    """Return the tiles with which a program of Sage's Gluon kernel starts again at "full".

    Where programs share an SM, they leave room for as many as the `quantised` ones do.
    """
    if quantised.rows == 128:
        return sm90_dense_tiles("full", width=width)
    return quantised._replace(keys=64 if width <= 64 else 32, stages=2)


def _lazy_loop_spills(precision: str, keys: int, rows: int) -> bool:
    """Whether this Triton spills in the lazy-rescale loop, on RDNA3 at head dimension 128."""
    if precision == "full":
        return release() >= ((3, 8) if rows == 64 else (3, 9))
    return keys == 64 and release() in ((3, 7), (3, 8))


def _amd_tiles(
    family: str | None, precision: str, width: int, masked: bool, rows: int, causal_or_packed: bool
) -> list[Tiles]:
    if family == "cdna":
        keys = 32 if masked or width > 128 else 64
        return [
            Tiles(rows=rows, keys=keys, warps=4),
            Tiles(rows=rows, keys=32, warps=rows // 16),
            Tiles(rows=64, keys=keys, warps=4),
        ]
    # Take the most keys that fit the registers, because each iteration has a fixed overhead.
    if masked or precision == "full" or width > 128:
        keys = 32 if family == "rdna4" else 16
    elif precision == "int8":
        is_tight = family == "rdna4" and width > 64 and release() >= (3, 9)
        keys = 32 if rows == 64 or is_tight else 64
    elif precision == "int8_int8" and family == "rdna3" and width > 64 and rows == 64:
        keys = 32
    else:
        keys = 64
    # A lazy loop rounds a tile's largest weight like any other, which 8 bits are too coarse for.
    may_be_lazy = precision in ("full", "int8")
    is_rdna3_d128 = family == "rdna3" and 64 < width <= 128
    lazy_spills = is_rdna3_d128 and _lazy_loop_spills(precision, keys, rows)
    default = Tiles(rows=rows, keys=keys, warps=rows // 16, lazy=may_be_lazy and not lazy_spills)
    other_keys = default._replace(keys=32 if keys == 64 else 2 * keys)
    other_loop = default._replace(lazy=may_be_lazy and lazy_spills)
    fewer_rows = default._replace(rows=64, warps=4)
    if is_rdna3_d128 and precision == "int8" and causal_or_packed and release() >= (3, 9):
        return [other_keys, other_loop, default, fewer_rows]  # 64 keys would cost two waves
    if lazy_spills and precision == "int8" and causal_or_packed and release() == (3, 8):
        return [other_keys, other_loop, default, fewer_rows]  # with 64 keys, both loops spill
    choices = [default, other_loop, other_keys, fewer_rows]
    if (
        family == "rdna4"
        and width <= 64
        and rows == 128
        and not masked
        and precision in ("int8", "int8_fp8")
    ):
        # Each wave uses a fragment of K for two groups of 16 queries. Elsewhere that spills.
        choices.append(Tiles(rows=128, keys=64, warps=4))
    return choices


def _nvidia_tiles(
    family: str | None, precision: str, width: int, masked: bool, rows: int
) -> list[Tiles]:
    small = Tiles(rows=64, keys=64, warps=4, stages=2)
    if width > 128:
        narrow = small._replace(keys=32)
        return [narrow] if precision == "full" else [small, narrow]
    if family == "hopper" and precision in ("int8_fp8", "int8_int8") and not masked:
        if rows > 64 and precision == "int8_fp8":  # INT8 weights are too coarse for 128 keys
            first = small._replace(keys=128, registers=168 if width <= 64 else None)
        else:
            first = small._replace(stages=3, registers=168)
        return [first, small._replace(registers=168), small._replace(stages=3)]
    if family == "hopper" and rows > 64 and not masked:
        capped = Tiles(rows=128, keys=64, warps=8, stages=3, registers=128)
        square = Tiles(rows=128, keys=128, warps=8, stages=2)
        if width == 128 and (precision == "full" or release() >= (3, 9)):  # there `capped` spills
            return [square._replace(stages=3), capped._replace(registers=None), small]
        if precision == "full":
            return [_HOPPER_FULL_D64, square, capped, small]
        return [capped, square, small]
    if family == "hopper" and precision == "full" and not masked:
        # A list's entry takes a stage of its own, so five stages load two tiles ahead.
        small = small._replace(stages=5, registers=168 if width <= 64 else None)
    return [
        small,
        Tiles(rows=rows, keys=64, warps=rows // 16, stages=2),
        Tiles(rows=rows, keys=32, warps=4, stages=3),
    ]


def attention_tiles(
    target: Target,
    precision: str,
    dtype: torch.dtype,
    *,
    width: int,
    masked: bool,
    rows: int,
    causal_or_packed: bool = False,
) -> list[Tiles]:
    """List the tiles of the portable Sage and Sol kernels, the default first.

    `width` is the larger padded head dimension, and `rows` the most queries that can share keys.
    """
    if precision == "full" and dtype == torch.float32:
        if target.vendor == "amd":
            return [Tiles(rows=32 if width > 128 else 64, keys=16, warps=4)]
        return [Tiles(rows=32, keys=32, warps=4 if width > 128 else 2)]  # see Format.values_first
    if target.vendor == "amd":
        choices = _amd_tiles(target.family, precision, width, masked, rows, causal_or_packed)
    else:
        choices = _nvidia_tiles(target.family, precision, width, masked, rows)
    return list(dict.fromkeys(choices))


def promoted_query_tiles(full: Tiles) -> Tiles:
    """Return the tiles for promoted queries, given those of "full".

    They are usually few, so a lone program's time counts. On Hopper at D = 64, twice the keys end
    it 1.6 times sooner, and cost a full launch 5%.
    """
    return full._replace(keys=128, registers=None) if full == _HOPPER_FULL_D64 else full


def promoted_tiles(target: Target, dtype: torch.dtype, *, width: int) -> Tiles:
    """Return the tiles of the promoted-tiles kernels, whose programs mostly wait for memory."""
    tiles = attention_tiles(target, "full", dtype, width=width, masked=True, rows=64)[0]
    if target.vendor == "amd":
        # Twice the waves halve the accumulator of each, which RDNA has no registers for.
        is_tight = target.family != "cdna" and width > 64
        return tiles._replace(keys=16, warps=8 if is_tight else 4, lazy=False)
    return tiles._replace(stages=1, registers=128 if width <= 64 and tiles.rows == 64 else None)


def measure_tiles(target: Target, *, width: int, block_means: bool) -> Tiles:
    """Return `measure_kernel`'s tiles: few warps, because a block mean is summed across them."""
    is_nvidia = target.vendor == "nvidia"
    threads = (64 if block_means and is_nvidia else 128) * (2 if width > 128 else 1)
    warps = threads // (64 if target.family == "cdna" else 32)
    return Tiles(rows=64, keys=64, warps=warps, registers=168 if is_nvidia else None)


def calibrated_channels(target: Target) -> int:
    """Return the channels of one `calibrate_kernel` program. Short code spares Hopper 5 us."""
    return 2 if target.family == "hopper" else 8


def quantise_tiles(target: Target, *, keys: int, width: int) -> Tiles:
    """Return `quantise_kernel`'s tiles. The register cap keeps enough loads in flight on an SM."""
    if target.vendor == "amd":
        return Tiles(rows=keys, keys=keys, warps=8)
    return Tiles(rows=keys, keys=keys, warps=max(keys * width // 2048, 2), registers=128)


class ContentTiles(NamedTuple):
    """The tiles of the kernels in ops/sparse/content."""

    warps: int  # for the kernels that hold a block of tokens in fp32
    chunk: int  # channels in one dot with a basis or a slope
    slope_columns: int  # columns of the slope that one program sums
    rank: Tiles  # for `rank_kernel`
    spread: Tiles = Tiles(rows=SOL_BLOCK, keys=SOL_BLOCK, warps=8)  # for `spread_kernel`
    sample: Tiles = Tiles(rows=64, keys=64, warps=8)  # for `covariance_kernel`


def content_tiles(target: Target, block_d: int, block_dv: int, itemsize: int) -> ContentTiles:
    """Return the tiles for Sol by content, on inputs of `itemsize` bytes."""
    columns = min(block_dv, 128 * 128 // block_d)
    if target.vendor == "amd":
        keys = 16 if target.family == "rdna3" else 32
        if target.family == "rdna3" and block_d > 64 and release() == (3, 8):  # more would spill
            columns = min(columns, 64)
        warps = 16 if max(block_d, block_dv) > 128 and target.family != "cdna" else 8
        spread = Tiles(rows=SOL_BLOCK, keys=SOL_BLOCK, warps=warps)
        return ContentTiles(8, 32, columns, Tiles(rows=64, keys=keys, warps=4), spread)
    if max(block_d, block_dv) > 128:
        return ContentTiles(8, min(block_d, 64), columns, Tiles(rows=64, keys=64, warps=4))
    # Keys are loaded through their order, so it takes five stages to load one iteration ahead.
    keys, stages = (128, 5) if target.family == "hopper" and itemsize == 2 else (64, 3)
    return ContentTiles(
        warps=4,
        chunk=block_d,
        slope_columns=columns,
        rank=Tiles(rows=128, keys=64, warps=4, stages=2),
        spread=Tiles(rows=keys, keys=keys, warps=8, stages=stages),
        sample=Tiles(rows=256, keys=256, warps=16),
    )


MOST_HALVED = 4096  # the longest part of an order that one program halves
HALVING_PIECE = 1024  # the tokens of a longer part that one program bins or moves


def halving_tiles(target: Target, tokens: int) -> Tiles:
    """Return the tiles that halve parts of at most `tokens` tokens.

    `rows` is the sample that gives the direction, and `keys` the tokens that give the median.
    """
    lanes = 64 if target.family == "cdna" else 32
    if tokens > MOST_HALVED:
        return Tiles(rows=256, keys=512, warps=512 // (2 * lanes))
    keys = power_of_two(tokens)
    warps = max(keys // (lanes * (4 if target.vendor == "amd" else 8)), 1)
    # Programs mostly wait, so more of them should fit on a multiprocessor.
    registers = {2: 168, 4: 168, 8: 128}.get(warps) if target.vendor == "nvidia" else None
    return Tiles(rows=min(keys, 256), keys=keys, warps=warps, registers=registers)


SHARED_QUERIES = {"sage": 128, "sparse": SOL_BLOCK}  # the most queries that attend to the same keys


class Offer(NamedTuple):
    """The tiles that a portable attention kernel offers for one kind of call."""

    kind: str  # its name in a profile; calls of one kind have the same choices
    choices: tuple[Tiles, ...]  # the default is first

    def chosen_by(self, profile: Profile | None) -> Tiles | None:
        """Return the profile's choice, if it has one.

        A file cannot bring tiles that are not offered.
        """
        if profile is None or (wanted := profile.tiles.get(self.kind)) is None:
            return None
        for tiles in self.choices:
            if tiles._asdict() == wanted:
                return tiles
        warn_once(
            f"The profile {profile.path} has tiles for {self.kind!r} that the kernels do not "
            f"offer, so the default ones are used. {REMEDY}",
            key=f"the tiles of {profile.path}",
        )
        return None

    def tiles(self, profile: Profile | None) -> Tiles:
        """Return the tiles to launch with: the profile's, or the default."""
        return self.chosen_by(profile) or self.choices[0]


def attention_offer(
    loop: str,
    target: Target,
    precision: str,
    dtype: torch.dtype,
    *,
    width: int,
    causal: bool = False,
    masked: bool = False,
    packed: bool = False,
    capped: bool = False,
) -> Offer:
    """Return the `Offer` for a call. `loop` is "sage" or "sparse"; `width` is as in `Format`."""
    masked = masked or (capped and target.vendor == "amd")  # a softcap takes as many registers
    choices_for = functools.partial(
        attention_tiles,
        target,
        precision,
        dtype,
        width=width,
        masked=masked,
        rows=SHARED_QUERIES[loop],
    )
    choices = choices_for(causal_or_packed=causal or packed)
    kind = f"{loop} {precision} d{width}"
    kind += " fp32" * (dtype == torch.float32) + " causal" * causal + " masked" * masked
    # Packed sequences follow the plain call's tuning, unless they need other tiles.
    kind += " packed" * (choices != choices_for(causal_or_packed=causal))
    return Offer(kind, tuple(choices))
