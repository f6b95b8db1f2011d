"""The tile sizes on each GPU family. In a list, the default comes first; `tune` tries the rest.

The NVIDIA tiles come from timing an H100. The AMD tiles come from the compiled code: no spills,
and the fewest vector and LDS instructions for each matrix instruction. On AMD there is always
one stage, because the software pipeliner of Triton 3.6 crashes on these loops.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.core._compat.triton import release
from torchattn_ops.core.reports import warn_once
from torchattn_ops.core.target import Target
from torchattn_ops.core.tuning.profile import Profile
from torchattn_ops.core.tuning.store import REMEDY

_SM90_TILE_BYTES = 224 * 1024  # of shared memory, for Q, K and V


class Tiles(NamedTuple):
    rows: int  # queries, or for DSV4 heads, in one program
    keys: int  # keys in one trip of its loop
    warps: int
    stages: int = 1
    registers: int | None = None  # a cap that lets one more program share a multiprocessor
    lazy: bool = False  # the loop rescales its accumulator only when the softmax's reference moves


def sm90_sparse_tiles(width: int) -> Tiles:
    """For the Gluon kernel. Three or four programs share a multiprocessor."""
    return Tiles(rows=64, keys=64, warps=4, stages=2, registers=168 if width > 64 else 128)


def sm90_dense_tiles(precision: str, *, width: int) -> Tiles:
    """For the Gluon kernel. With 128 rows it adds a second warpgroup to these warps, and a warp."""
    if precision == "int8_int8" and width > 64:
        return Tiles(rows=64, keys=128, warps=4, stages=2, registers=168)
    if precision == "int8" and width <= 64:
        return Tiles(rows=64, keys=64, warps=4, stages=3, registers=96)
    if precision != "full" and width <= 64:
        return Tiles(rows=64, keys=128, warps=4, stages=3, registers=128)
    keys = 64 if width > 128 and precision != "int8_fp8" else 128
    q_bytes, v_bytes = 2 if precision == "full" else 1, 1 if precision == "int8_fp8" else 2
    room = _SM90_TILE_BYTES - 128 * width * q_bytes
    stages = min(room // (keys * width * (q_bytes + v_bytes)), 4)
    return Tiles(rows=128, keys=keys, warps=4, stages=stages)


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
    # The most keys that fit the registers, because each trip has work that does not grow with them.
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
    if lazy_spills and precision == "int8" and causal_or_packed and release() == (3, 8):
        return [other_keys, other_loop, default, fewer_rows]  # with 64 keys, both loops spill
    return [default, other_loop, other_keys, fewer_rows]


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
        return [square, capped, small] if precision == "full" else [capped, square, small]
    if family == "hopper" and precision == "full" and width <= 64 and not masked:
        small = small._replace(registers=168)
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
    """For the portable kernels of Sage and Sol.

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


def measure_warps(target: Target, *, width: int, block_means: bool) -> int:
    """Few threads, because Sol's block means are summed across all of them."""
    threads = (64 if block_means and target.vendor == "nvidia" else 128) * (2 if width > 128 else 1)
    return threads // (64 if target.family == "cdna" else 32)


def calibrated_channels(target: Target) -> int:
    """By one program. Few make its code short, which spares Hopper 5 us of a call."""
    return 2 if target.family == "hopper" else 8


def quantise_tiles(target: Target, *, keys: int, width: int) -> Tiles:
    """The cap keeps enough programs on a multiprocessor for their loads to fill the bus."""
    if target.vendor == "amd":
        return Tiles(rows=keys, keys=keys, warps=8)
    return Tiles(rows=keys, keys=keys, warps=max(keys * width // 2048, 2), registers=128)


class ContentTiles(NamedTuple):
    warps: int  # of the kernels that hold a block of tokens in fp32
    piece: int  # channels in one dot with a basis or a slope
    slope_columns: int  # that one program sums
    rank: Tiles
    spread_stages: int = 1


def content_tiles(target: Target, pad: int, pad_v: int) -> ContentTiles:
    """For the kernels of Sol by content."""
    columns = min(pad_v, 128 * 128 // pad)
    if target.vendor == "amd":
        keys = 16 if target.family == "rdna3" else 32
        if target.family == "rdna3" and pad > 64 and release() == (3, 8):  # more would spill
            columns = min(columns, 64)
        return ContentTiles(8, 32, columns, Tiles(rows=64, keys=keys, warps=4))
    if max(pad, pad_v) > 128:
        return ContentTiles(8, min(pad, 64), columns, Tiles(rows=64, keys=64, warps=4))
    return ContentTiles(4, pad, columns, Tiles(rows=128, keys=64, warps=4, stages=2), 3)


def halving_tiles(target: Target, tokens: int) -> Tiles:
    """For parts of so many tokens. `rows` is the sample, and `keys` what one trip projects."""
    sample = 128 if tokens <= 128 else 256 if tokens <= 4096 else 512
    keys = sample if tokens <= 2048 else 2 * sample
    threads = keys // (2 if target.vendor == "amd" else 4)
    return Tiles(rows=sample, keys=keys, warps=threads // (64 if target.family == "cdna" else 32))


SHARED_QUERIES = {"sage": 128, "sparse": SOL_BLOCK}  # the most that attend to the same keys


class Offer(NamedTuple):
    """The tiles that a portable attention kernel can run a kind of call with."""

    kind: str  # its name in a profile. Calls of one kind have the same choices.
    choices: tuple[Tiles, ...]  # the default is first

    def chosen_by(self, profile: Profile | None) -> Tiles | None:
        """The profile's choice, if it has one. No file can bring tiles that are not offered."""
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
        """The tiles to launch with."""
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
) -> Offer:
    """`loop` is "sage" or "sparse", and `width` the larger padded head dimension."""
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
