"""The host side of Sol by content."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ....calls import SOL_BLOCK
from ... import blocks as method
from ..arithmetic import cdiv
from ..formats import Format
from ..launch import Launch, Values
from ..prepare.plan import BlockMeans
from ..problem import Variant
from ..sparse.weights import KeyWeights
from ..tiles import Tiles, content_tiles, halving_tiles
from .features import STRIP, basis_kernel, covariance_kernel, features_kernel
from .halve import halve_kernel
from .rank import rank_kernel
from .spread import POOLED, pool_kernel, spread_kernel
from .tilt import tilt_kernel

_MOST_LANES = 32


class Orders(NamedTuple):
    """int32, with a row for each head of the pass that is padded to whole blocks."""

    q: Tensor
    k: Tensor
    moments: Tensor  # see features.py


class Spread(NamedTuple):
    """All but `slope` have an entry for each block of each KV head of the pass."""

    summary_logs: Tensor  # log2 of the keys that a summary stands for, its lift included
    logits: Tensor
    values: Tensor | None
    slope: Tensor | None
    centred: Tensor | None  # K's means in bf16, if each query scores the blocks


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
        of_rank = {**constants, "ROWS": rank.rows, "KEYS": rank.keys}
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

    def orders(self, scalars: Values, q: Tensor, k: Tensor, mask: Tensor | None) -> Orders:
        heads, group, pad = scalars["head_count"], scalars["group"], self._form.pad
        moments = q.new_empty(2 * heads * (pad + 1) * pad, dtype=torch.float32)
        inputs = {"q": q, "k": k, "mask": mask, "moments": moments}
        self._covariance(2 * heads * pad // STRIP.value, scalars, **inputs)
        bases = q.new_empty(2 * heads * pad * method.FEATURES, dtype=torch.bfloat16)
        self._basis(2 * heads, scalars, moments=moments, bases=bases)

        q_blocks, k_blocks = cdiv(scalars["queries"], SOL_BLOCK), scalars["blocks"]
        sizes = [heads * group * q_blocks * SOL_BLOCK, heads * k_blocks * SOL_BLOCK]
        features = bases.new_empty(sum(sizes) * method.FEATURES)
        order = q.new_empty(sum(sizes), dtype=torch.int32)
        spare, bins = torch.empty_like(order), torch.empty_like(order, dtype=torch.int16)
        self._features(
            sum(sizes) // SOL_BLOCK, scalars,
            **inputs, bases=bases, features=features, order=order, spare_order=spare,
        )  # fmt: skip
        free = max(q_blocks - scalars["sink_rows_end"], k_blocks - scalars["sink_end"], 1)
        for level in range((free - 1).bit_length()):
            self._halve(cdiv(free, 2**level) * SOL_BLOCK)(
                heads * (group + 1) * 2**level, {**scalars, "level": level},
                features=features, order=order, new_order=spare, bins=bins,
            )  # fmt: skip
            order, spare = spare, order
        q_order, k_order = order.split_with_sizes(sizes)
        return Orders(q_order, k_order, moments)

    def spread(
        self,
        scalars: Values,
        k: Tensor,
        v: Tensor | None,
        orders: Orders,
        weights: KeyWeights,
        means: BlockMeans,
    ) -> Spread:
        form, heads, blocks = self._form, scalars["head_count"], scalars["blocks"]
        lanes, size = self._lanes(blocks), form.pad * form.pad_v
        scalars, programs = {**scalars, "lanes": lanes}, heads * lanes
        logs, logits = means.k.new_empty(heads * blocks), means.k.new_empty(heads * blocks)
        values = slopes = slope = None
        centred = torch.empty_like(means.k, dtype=torch.bfloat16) if self._by_rows else None
        if self._with_values:
            values, slopes = torch.empty_like(logs), logs.new_empty(programs * size)
            programs *= form.pad_v // self._tiles.slope_columns
        spreads = {"logit_spreads": logits, "value_spreads": values, "slopes": slopes}
        self._spread(
            programs, scalars, k=k, v=v if self._with_values else None, k_order=orders.k,
            shares=weights.shares, log_lengths=weights.log_lengths, k_means=means.k,
            v_means=means.v, moments=orders.moments, centred=centred, summary_logs=logs, **spreads,
        )  # fmt: skip
        if self._with_values:
            slope = logs.new_empty(heads * size, dtype=torch.bfloat16)
            self._pool(heads * size // POOLED.value, scalars, **spreads, slope=slope)
        return Spread(logs, logits, values, slope, centred)

    def rank(
        self, scalars: Values, q: Tensor, orders: Orders, spread: Spread, scores: Tensor
    ) -> None:
        """Write the scores of the query blocks [first_row, first_row + row_count)."""
        programs = cdiv(scalars["row_count"] * SOL_BLOCK, self._tiles.rank.rows)
        self._rank(
            scalars["head_count"] * scalars["group"] * programs, scalars, q=q, q_order=orders.q,
            centred=spread.centred, summary_logs=spread.summary_logs, scores=scores,
        )  # fmt: skip

    def tilt(
        self, scalars: Values, orders: Orders, spread: Spread, **tensors: Tensor | None
    ) -> None:
        rows = scalars["head_count"] * scalars["group"] * scalars["row_count"]
        self._tilt(rows, scalars, q_order=orders.q, slope=spread.slope, **tensors)
