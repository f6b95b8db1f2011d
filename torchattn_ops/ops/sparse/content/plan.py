"""The host side of Sol by content."""

from __future__ import annotations

from typing import NamedTuple

import torch

from torchattn_ops.common.formats import Format
from torchattn_ops.common.problem import Variant
from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.common.quantise.plan import BlockMeans
from torchattn_ops.common.tiles import Tiles, content_tiles, halving_tiles
from torchattn_ops.core.arithmetic import cdiv
from torchattn_ops.core.launch import Launch, Values
from torchattn_ops.core.plan import Buffer, Plan
from torchattn_ops.ops.sparse import blocks as method
from torchattn_ops.ops.sparse.content.features import (
    STRIP,
    basis_kernel,
    covariance_kernel,
    features_kernel,
)
from torchattn_ops.ops.sparse.content.halve import halve_kernel
from torchattn_ops.ops.sparse.content.summaries import (
    POOLED,
    pool_kernel,
    rank_kernel,
    spread_kernel,
    tilt_kernel,
)
from torchattn_ops.ops.sparse.key_mask import KeyWeights

_MOST_LANES = 32


class Orders(NamedTuple):
    """int32, with a row for each head of the pass that is padded to whole blocks."""

    q: Buffer
    k: Buffer
    moments: Buffer  # see features.py


class Spread(NamedTuple):
    """All but `slope` have an entry for each block of each KV head of the pass."""

    summary_logs: Buffer  # log2 of the keys that a summary stands for, its lift included
    logits: Buffer
    values: Buffer | None
    slope: Buffer | None
    centred: Buffer | None  # K's means in bf16, if each query scores the blocks


class Content:
    """The launches for one variant."""

    def __init__(self, variant: Variant, form: Format) -> None:
        assert variant.pattern is not None
        target, self._form = variant.target, form
        self._by_rows, self._with_values = variant.pattern.by_rows, variant.pattern.summaries
        self._tiles = tiles = content_tiles(target, form.pad, form.pad_v)
        constants, warps = {"FORM": form, "PAD": form.pad, "PIECE": tiles.piece}, tiles.warps
        self._covariance = Launch(covariance_kernel, target, constants, warps=warps)
        self._basis = Launch(basis_kernel, target, constants, warps=4)
        self._features = Launch(features_kernel, target, constants, warps=4)
        self._target, self._halves = target, dict[Tiles, Launch]()
        of_spread = {**constants, "PIECE": tiles.slope_columns, "STAGES": tiles.spread_stages}
        self._spread = Launch(spread_kernel, target, of_spread, warps=8)
        self._pool = Launch(pool_kernel, target, constants, warps=4)
        rank = tiles.rank
        of_rank = {**constants, "BLOCK_M": rank.rows, "BLOCK_N": rank.keys}
        self._rank = Launch(rank_kernel, target, of_rank, warps=rank.warps, stages=rank.stages)
        self._tilt = Launch(tilt_kernel, target, constants, warps=warps)

    def _halve(self, tokens: int) -> Launch:
        """For parts of at most so many tokens."""
        tiles = halving_tiles(self._target, tokens)
        if tiles not in self._halves:
            constants = {"SAMPLE": tiles.rows, "TILE": tiles.keys}
            self._halves[tiles] = Launch(halve_kernel, self._target, constants, warps=tiles.warps)
        return self._halves[tiles]

    def scratch_bytes(self, queries: int, keys: int, list_bytes: int) -> int:
        """What a KV head needs beside `list_bytes`, given the queries of all its heads.

        The features are gone before K and V are quantised, and the lanes' sums before any list.
        """
        form, blocks = self._form, cdiv(keys, SOL_BLOCK)
        quantised = keys * (form.pad + form.pad_v) * form.quantised
        features = (queries + keys) * (2 * method.FEATURES + 6) - quantised
        lanes = 4 * self._lanes(blocks) * form.pad * form.pad_v
        kept = 4 * (queries + keys) + 12 * form.width**2 + 2 * blocks * form.pad
        return kept + max(features, lanes, list_bytes) - list_bytes

    @staticmethod
    def _lanes(blocks: int) -> int:
        return min(cdiv(blocks, 4), _MOST_LANES)

    def orders(
        self, plan: Plan, scalars: Values, q: Buffer, k: Buffer, mask: Buffer | None
    ) -> Orders:
        heads, group, pad = scalars["head_count"], scalars["group"], self._form.pad
        q_blocks, k_blocks = cdiv(scalars["queries"], SOL_BLOCK), scalars["blocks"]
        sizes = heads * group * q_blocks * SOL_BLOCK, heads * k_blocks * SOL_BLOCK
        tokens = sum(sizes)
        free = max(q_blocks - scalars["sink_rows_end"], k_blocks - scalars["sink_end"], 1)
        levels = (free - 1).bit_length()
        moments = plan.scratch(torch.float32, 2 * heads * (pad + 1) * pad)
        final = plan.scratch(torch.int32, tokens)
        with plan.scope():
            bases = plan.scratch(torch.bfloat16, 2 * heads * pad * method.FEATURES)
            features = plan.scratch(torch.bfloat16, tokens * method.FEATURES)
            other, bins = plan.scratch(torch.int32, tokens), plan.scratch(torch.int16, tokens)
            # Each level writes the order to the other buffer, and the last must write to `final`.
            order, spare = (other, final) if levels % 2 else (final, other)
            given = {"q": q, "k": k, "mask": mask, "moments": moments, "bases": bases}
            given.update(features=features, bins=bins)
            plan.launch(self._covariance, 2 * heads * pad // STRIP.value, scalars, **given)
            plan.launch(self._basis, 2 * heads, scalars, **given)
            blocks = tokens // SOL_BLOCK
            plan.launch(self._features, blocks, scalars, **given, order=order, spare_order=spare)
            for level in range(levels):
                halve = self._halve(cdiv(free, 2**level) * SOL_BLOCK)
                parts, of_level = heads * (group + 1) * 2**level, {**scalars, "level": level}
                plan.launch(halve, parts, of_level, **given, order=order, new_order=spare)
                order, spare = spare, order
        q_order, k_order = final.split(*sizes)
        return Orders(q_order, k_order, moments)

    def spread(
        self,
        plan: Plan,
        scalars: Values,
        k: Buffer,
        v: Buffer | None,
        orders: Orders,
        weights: KeyWeights,
        means: BlockMeans,
    ) -> Spread:
        form, heads, blocks = self._form, scalars["head_count"], scalars["blocks"]
        lanes, size = self._lanes(blocks), form.pad * form.pad_v
        scalars, programs = {**scalars, "lanes": lanes}, heads * lanes
        logs, logits = (plan.scratch(torch.float32, heads * blocks) for _ in range(2))
        values = slopes = slope = centred = None
        if self._by_rows:
            centred = plan.scratch(torch.bfloat16, heads * blocks * form.pad)
        if self._with_values:
            values = plan.scratch(torch.float32, heads * blocks)
            slope = plan.scratch(torch.bfloat16, heads * size)
        with plan.scope():
            if self._with_values:
                slopes = plan.scratch(torch.float32, programs * size)
                programs *= form.pad_v // self._tiles.slope_columns
            spreads = {"logit_spreads": logits, "value_spreads": values, "slopes": slopes}
            plan.launch(
                self._spread,
                programs,
                scalars,
                k=k,
                v=v if self._with_values else None,
                k_order=orders.k,
                shares=weights.shares,
                log_lengths=weights.log_lengths,
                k_means=means.k,
                v_means=means.v,
                moments=orders.moments,
                centred=centred,
                summary_logs=logs,
                **spreads,
            )
            if self._with_values:
                programs = heads * size // POOLED.value
                plan.launch(self._pool, programs, scalars, **spreads, slope=slope)
        return Spread(logs, logits, values, slope, centred)

    def rank(self, plan: Plan, scalars: Values, spread: Spread, **given: Buffer | None) -> None:
        """Write the scores of the query blocks [first_row, first_row + row_count)."""
        heads = scalars["head_count"] * scalars["group"]
        programs = heads * cdiv(scalars["row_count"] * SOL_BLOCK, self._tiles.rank.rows)
        given.update(centred=spread.centred, summary_logs=spread.summary_logs)
        plan.launch(self._rank, programs, scalars, **given)

    def tilt(self, plan: Plan, scalars: Values, spread: Spread, **given: Buffer | None) -> None:
        rows = scalars["head_count"] * scalars["group"] * scalars["row_count"]
        plan.launch(self._tilt, rows, scalars, slope=spread.slope, **given)
