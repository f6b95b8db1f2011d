"""The tiles that the portable kernels offer for a kind of call, and a profile's choice of them."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ...calls import SOL_BLOCK, Call, Dsv4Call, SageCall, SolBlocksCall, WritePagesCall
from ...pages import is_fp8
from ...target import Target
from ...tuning.profile import Profile
from ...tuning.store import REMEDY, warn_once
from ..masks import masks_every_tile
from .arithmetic import padded, power_of_two
from .dsv4.layout import has_standard_rows
from .dsv4.tiles import dsv4_has_few_queries, dsv4_tiles
from .tiles import Tiles, attention_tiles

SHARED_QUERIES = {"sage": 128, "sparse": SOL_BLOCK}  # the most that attend to the same keys


class Offer(NamedTuple):
    kind: str  # its name in a profile. Calls of one kind have the same choices.
    choices: tuple[Tiles, ...]  # the default is first

    def chosen_by(self, profile: Profile | None) -> Tiles | None:
        """A profile only picks from the choices, so no file can bring tiles of its own."""
        if profile is None or (wanted := profile.tiles.get(self.kind)) is None:
            return None
        for tiles in self.choices:
            if tiles._asdict() == wanted:
                return tiles
        warn_once(
            f"the tiles of {profile.path}",
            f"The profile {profile.path} has tiles for {self.kind!r} that the kernels do not "
            f"offer, so the default ones are used. {REMEDY}",
        )
        return None

    def in_order(self, profile: Profile | None, autotune: bool) -> tuple[Tiles, ...]:
        """The tiles to launch with; for Triton's autotuner, then the others."""
        first = self.chosen_by(profile) or self.choices[0]
        return tuple(dict.fromkeys((first, *self.choices))) if autotune else (first,)


def attention_offer(
    loop: str,
    target: Target,
    precision: str,
    dtype: torch.dtype,
    *,
    width: int,
    causal: bool,
    masked: bool,
    packed: bool = False,
) -> Offer:
    """`loop` is "sage" or "sparse", and `width` the larger padded head dimension."""
    kind = f"{loop} {precision} d{width}"
    kind += " fp32" * (dtype == torch.float32) + " causal" * causal + " masked" * masked
    choices = attention_tiles(
        target, precision, dtype, width=width, masked=masked, rows=SHARED_QUERIES[loop],
        causal_or_packed=causal or packed,
    )  # fmt: skip
    return Offer(kind, tuple(choices))


def dsv4_offer(call: Dsv4Call, target: Target) -> Offer:
    batch, length, heads, dim = call.q.shape
    dtype, queries = call.q.dtype, batch * length
    standard = target.family == "hopper" and has_standard_rows(call)
    few = dsv4_has_few_queries(target, queries)
    fp8 = is_fp8(call.window_pool) or is_fp8(call.cmp_pool)
    choices = dsv4_tiles(
        target, dtype, dim=dim, heads=heads, few_queries=few, standard=standard, fp8=fp8
    )
    phase = "few" if few else "decode" if queries <= target.compute_units else "prefill"
    kind = f"sparse_dsv4 d{dim} h{min(power_of_two(heads), 64)} {phase}"
    kind += " fp32" * (dtype == torch.float32) + " fp8" * fp8
    return Offer(kind + " strided" * (target.family == "hopper" and not standard), choices)


def offer_for(call: Call, target: Target) -> Offer | None:
    """None for an op that does not attend."""
    if isinstance(call, (WritePagesCall, SolBlocksCall)):
        return None
    if isinstance(call, Dsv4Call):
        return dsv4_offer(call, target)
    dense = call if isinstance(call, SageCall) else None
    return attention_offer(
        "sage" if dense else "sparse", target, call.precision_on(target), call.q.dtype,
        width=padded(max(call.q.shape[-1], call.v.shape[-1])),
        causal=bool(dense and dense.is_causal), masked=bool(dense and masks_every_tile(dense.mask)),
    )  # fmt: skip
