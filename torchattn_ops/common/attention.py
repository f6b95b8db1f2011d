"""Plan the attention launches of Sage and Sol; device/promotion.py says why there are three."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torchattn_ops.common.formats import Format, format_for
from torchattn_ops.common.problem import Variant
from torchattn_ops.common.tiles import (
    attention_offer,
    promoted_query_tiles,
    promoted_tiles,
    sm90_dense_tiles,
    sm90_restart_tiles,
    sm90_sparse_tiles,
)
from torchattn_ops.common.visibility import ALL_KEYS
from torchattn_ops.core.arithmetic import padded
from torchattn_ops.core.launch import Kernel, Values, tiled_launch
from torchattn_ops.core.plan import Buffer, Plan

WorkTiles = Callable[[int], int]  # counts a launch's work tiles, given the queries in each


def _tma_tiles(form: Format) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shapes of one TMA copy from K and from V."""
    if form.quantised:
        return (form.tile, form.block_d), (form.block_dv, form.tile)
    return (1, 1, form.tile, form.block_d), (1, 1, form.tile, form.block_dv)


class _Launch:
    """One attention kernel, with its tiles and its operands' format."""

    def __init__(self, variant: Variant, kernel: Kernel, stored_tile: int | None = None) -> None:
        """`stored_tile` is the quantised launch's `Format.tile`, for the promoted tiles."""
        target, width = variant.target, padded(max(variant.dim, variant.dim_v))
        has_edges = variant.visibility != ALL_KEYS
        if variant.promoted == "tiles":
            tiles = promoted_tiles(target, variant.dtype, width=width)
        elif variant.sm90 and variant.pattern:
            tiles = sm90_sparse_tiles(width)
        elif variant.sm90:
            tiles = sm90_dense_tiles(variant.precision, width=width)
        else:
            tiles = attention_offer(
                "sparse" if variant.pattern else "sage",
                target,
                variant.precision,
                variant.dtype,
                width=width,
                causal=has_edges,
                masked=variant.masks_every_tile,
                packed=variant.op.startswith("sage_varlen"),
                capped=variant.capped,
            ).tiles(variant.profile)
            tiles = promoted_query_tiles(tiles) if variant.promoted else tiles
        skips_blocks = variant.pattern is not None and not variant.pattern.summaries
        form_of = functools.partial(
            format_for,
            target,
            dtype=variant.dtype,
            dim=variant.dim,
            dim_v=variant.dim_v,
            use_int64=variant.use_int64,
            aligned=variant.aligned,
            some_keys_hidden=has_edges or variant.masked or skips_blocks,
            may_fix_reference=variant.sm90 and not variant.pattern,
        )
        self.form = form = form_of(variant.precision, tile=stored_tile or max(64, tiles.keys))
        restart = sm90_restart_tiles(tiles, width=width)
        plain = form_of("full", tile=restart.keys) if variant.restarts else None
        shapes = *_tma_tiles(form), *_tma_tiles(plain or form)
        tma_tiles = dict(zip(("k", "v", "plain_k", "plain_v"), shapes, strict=True))
        # See device/promotion.py. A persistent launch fills the GPU once or twice.
        is_short = variant.promoted == "tiles" or bool(variant.promoted and variant.pattern)
        is_persistent = is_short and target.vendor == "nvidia"
        self._most_programs = target.compute_units * 16 // tiles.warps if is_persistent else None
        constants = {"FMT": form, "VISIBILITY": variant.visibility, "PERSISTENT": is_persistent}
        constants.update(PLAIN_FMT=plain, PLAIN_STAGES=restart.stages)
        self._block_m = tiles.rows
        self._launch = tiled_launch(kernel, target, constants, tiles, tma_tiles)

    def add_to(self, plan: Plan, work_tiles: WorkTiles, scalars: Values, buffers: Values) -> None:
        programs = work_tiles(self._block_m)
        if self._most_programs:
            scalars = {**scalars, "programs": programs}
            programs = min(programs, self._most_programs)
        plan.launch(self._launch, programs, scalars, buffers)


class Attention:
    """A variant's attention launch and, if it is quantised, those for what it promotes."""

    def __init__(
        self, variant: Variant, kernel: Kernel, *, for_tiles: Kernel, for_queries: Kernel
    ) -> None:
        self._first = _Launch(variant, for_queries if variant.promoted else kernel)
        self.form = form = self._first.form
        self._tiles = self._queries = None
        if form.quantised:
            self._tiles = _Launch(variant.for_promoted("tiles"), for_tiles, form.tile)
        if form.quantised and not variant.restarts:
            self._queries = _Launch(variant.for_promoted("queries"), for_queries)

    def add_to(
        self,
        plan: Plan,
        work_tiles: WorkTiles,
        scalars: Values,
        buffers: Values,
        k: Buffer,
        v: Buffer | None,
        merges: bool = True,
    ) -> None:
        """Add the launches to a plan. The later ones are at "full", on the caller's `k` and `v`.

        `merges=False` leaves out the launch for promoted tiles. The first kernel must then promote
        its queries whole or not at all.
        """
        self._first.add_to(plan, work_tiles, scalars, buffers)
        plain = {**buffers, "k": k, "v": v, "value_scales": None}
        for launch in filter(None, (self._tiles if merges else None, self._queries)):
            launch.add_to(plan, work_tiles, scalars, plain)
