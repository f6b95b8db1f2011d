"""Plan the launches of Sol by content."""

from __future__ import annotations

from typing import NamedTuple

import torch

from torchattn_ops.common.formats import Format
from torchattn_ops.common.problem import Variant
from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.common.quantise.plan import BlockMeans
from torchattn_ops.common.tiles import (
    HALVING_PIECE,
    MOST_HALVED,
    Tiles,
    content_tiles,
    halving_tiles,
)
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
from torchattn_ops.ops.sparse.content.halve import (
    BINS,
    PROJECTION,
    bin_kernel,
    direction_kernel,
    halve_kernel,
    split_kernel,
)
from torchattn_ops.ops.sparse.content.summaries import (
    POOLED,
    pool_kernel,
    rank_kernel,
    spread_kernel,
    tilt_kernel,
)
from torchattn_ops.ops.sparse.key_mask import KeyWeights

_MOST_LANES = 32
_SHORT_ROUNDS = 2  # for parts that one program halves: they are many, and gain little from more


class Orders(NamedTuple):
    """The token at each position: int32 [heads of the pass, tokens padded to whole blocks]."""

    q: Buffer
    k: Buffer
    moments: Buffer  # see features.py


class Spread(NamedTuple):
    """The results of `spread_kernel`.

    All but `slope` have an entry for each block of each KV head.
    """

    summary_logs: Buffer  # log2 of the number of keys that a summary stands for, with its lift
    logits: Buffer  # the deviation of a usual query's logits
    values: Buffer | None  # the deviation of the values
    slope: Buffer | None  # bf16 [heads, block_d, block_dv]
    centred: Buffer | None  # K's centred means in bf16, if each query scores the blocks


class Content:
    """The launches of Sol by content, for one variant."""

    def __init__(self, variant: Variant, form: Format) -> None:
        assert variant.pattern is not None
        target, self._form = variant.target, form
        self._by_rows, self._with_values = variant.pattern.by_rows, variant.pattern.summaries
        self._tiles = tiles = content_tiles(
            target, form.block_d, form.block_dv, variant.dtype.itemsize
        )
        constants, warps = {"FMT": form, "BLOCK_D": form.block_d, "CHUNK": tiles.chunk}, tiles.warps
        sample_constants = {**constants, "ROWS": tiles.sample.rows}
        self._covariance = Launch(
            covariance_kernel, target, sample_constants, warps=tiles.sample.warps
        )
        self._basis = Launch(basis_kernel, target, constants, warps=4)
        self._features = Launch(features_kernel, target, constants, warps=4)
        self._target, self._masked = target, variant.pattern.masked
        self._bisections = dict[tuple[bool, Tiles], Launch]()
        self._bin = Launch(bin_kernel, target, {"TILE": HALVING_PIECE}, warps=8)
        self._split = Launch(split_kernel, target, {"TILE": HALVING_PIECE}, warps=4)
        spread_constants = {
            **constants,
            "CHUNK": tiles.slope_columns,
            "STAGES": tiles.spread.stages,
            "TOGETHER": tiles.spread.keys // SOL_BLOCK,
        }
        self._spread = Launch(spread_kernel, target, spread_constants, warps=tiles.spread.warps)
        self._pool = Launch(pool_kernel, target, constants, warps=4)
        rank = tiles.rank
        rank_constants = {**constants, "BLOCK_M": rank.rows, "BLOCK_N": rank.keys}
        self._rank = Launch(
            rank_kernel, target, rank_constants, warps=rank.warps, stages=rank.stages
        )
        self._correct_output = Launch(tilt_kernel, target, constants, warps=warps)

    def _bisection(self, tokens: int) -> Launch:
        """Return the launch that finds the directions of parts of at most `tokens` tokens."""
        is_long, tiles = key = tokens > MOST_HALVED, halving_tiles(self._target, tokens)
        if key not in self._bisections:
            kernel = direction_kernel if is_long else halve_kernel
            rounds = method.ROUNDS if is_long else _SHORT_ROUNDS
            constants = {
                "TILE": tiles.keys,
                "SAMPLE": tiles.rows,
                "ROUNDS": rounds,
                "MASKED": self._masked,
            }
            self._bisections[key] = Launch(
                kernel, self._target, constants, warps=tiles.warps, registers=tiles.registers
            )
        return self._bisections[key]

    def scratch_bytes(self, queries: int, keys: int, list_bytes: int) -> int:
        """Return the scratch that a KV head needs beside `list_bytes`, given its group's queries.

        The features are freed before K and V are quantised, and the lanes' sums before any list is
        made.
        """
        form, blocks = self._form, cdiv(keys, SOL_BLOCK)
        quantised = keys * (form.block_d + form.block_dv) * form.quantised
        # For each token also a spare order, a bin, and its share of the histograms and projections.
        features = (queries + keys) * (2 * method.FEATURES + 8) - quantised
        lanes = 2 * self._lanes(blocks) * form.block_d * form.block_dv
        kept = 4 * (queries + keys) + 12 * form.width**2 + 2 * blocks * form.block_d
        return kept + max(features, lanes, list_bytes) - list_bytes

    @staticmethod
    def _lanes(blocks: int) -> int:
        """Return how many programs of `spread_kernel` share the blocks of one head."""
        return min(cdiv(blocks, 4), _MOST_LANES)

    def orders(
        self, plan: Plan, scalars: Values, q: Buffer, k: Buffer, mask: Buffer | None
    ) -> Orders:
        """Add the launches that order the queries and the keys of a pass by content."""
        heads, group, block_d = scalars["head_count"], scalars["group"], self._form.block_d
        q_blocks, k_blocks = cdiv(scalars["queries"], SOL_BLOCK), scalars["blocks"]
        sizes = heads * group * q_blocks * SOL_BLOCK, heads * k_blocks * SOL_BLOCK
        tokens, blocks = sum(sizes), sum(sizes) // SOL_BLOCK
        free = max(q_blocks - scalars["sink_rows_end"], k_blocks - scalars["sink_end"], 1)
        levels = (free - 1).bit_length()
        moments = plan.scratch(torch.float32, 2 * heads * (block_d + 1) * block_d)
        final = plan.scratch(torch.int32, tokens)
        with plan.scope():
            bases = plan.scratch(torch.bfloat16, 2 * heads * block_d * method.FEATURES)
            features = plan.scratch(torch.bfloat16, tokens * method.FEATURES)
            other, bins = plan.scratch(torch.int32, tokens), plan.scratch(torch.int8, tokens)
            histograms = plan.scratch(torch.int16, blocks * BINS.value)
            projections = plan.scratch(torch.float32, blocks * PROJECTION.value)
            # Each level writes the order to the other buffer, and the last must write to `final`.
            order, spare = (other, final) if levels % 2 else (final, other)
            given = {"q": q, "k": k, "mask": mask, "moments": moments, "bases": bases}
            given.update(
                features=features, bins=bins, histograms=histograms, projections=projections
            )
            plan.launch(self._covariance, 2 * heads * block_d // STRIP.value, scalars, given)
            plan.launch(self._basis, 2 * heads, scalars, given)
            buffers = {**given, "order": order, "spare_order": spare}
            plan.launch(self._features, blocks, scalars, buffers)
            for level in range(levels):
                buffers = {**given, "order": order, "new_order": spare}
                self._add_level(plan, scalars, buffers, level, cdiv(free, 2**level) * SOL_BLOCK)
                order, spare = spare, order
        q_order, k_order = final.split(*sizes)
        return Orders(q_order, k_order, moments)

    def _add_level(
        self, plan: Plan, scalars: Values, buffers: Values, level: int, longest: int
    ) -> None:
        """Add the launches that halve a level's parts, which have at most `longest` tokens."""
        heads, pieces = scalars["head_count"], cdiv(longest, HALVING_PIECE)
        q_heads = heads * scalars["group"]
        scalars = {**scalars, "q_heads": q_heads, "level": level, "pieces": pieces}
        parts = (q_heads + heads) * 2**level
        plan.launch(self._bisection(longest), parts, scalars, buffers)
        if longest > MOST_HALVED:
            plan.launch(self._bin, parts * pieces, scalars, buffers)
            plan.launch(self._split, parts * pieces, scalars, buffers)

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
        """Add the launches that measure the spread of keys and values within each block."""
        form, heads, blocks = self._form, scalars["head_count"], scalars["blocks"]
        lanes, size = self._lanes(blocks), form.block_d * form.block_dv
        scalars, programs = {**scalars, "lanes": lanes}, heads * lanes
        logs, logits = (plan.scratch(torch.float32, heads * blocks) for _ in range(2))
        values = slopes = slope = centred = None
        if self._by_rows:
            centred = plan.scratch(torch.bfloat16, heads * blocks * form.block_d)
        if self._with_values:
            values = plan.scratch(torch.float32, heads * blocks)
            slope = plan.scratch(torch.bfloat16, heads * size)
        with plan.scope():
            if self._with_values:
                slopes = plan.scratch(torch.bfloat16, programs * size)
                programs *= form.block_dv // self._tiles.slope_columns
            spreads = {"logit_spreads": logits, "value_spreads": values, "slopes": slopes}
            buffers = {
                "k": k,
                "v": v if self._with_values else None,
                "k_order": orders.k,
                "rel_weights": weights.rel_weights,
                "log_lengths": weights.log_lengths,
                "k_means": means.k,
                "v_means": means.v,
                "moments": orders.moments,
                "centred": centred,
                "summary_logs": logs,
                **spreads,
            }
            plan.launch(self._spread, programs, scalars, buffers)
            if self._with_values:
                programs = heads * size // POOLED.value
                plan.launch(self._pool, programs, scalars, {**spreads, "slope": slope})
        return Spread(logs, logits, values, slope, centred)

    def rank(self, plan: Plan, scalars: Values, spread: Spread, **given: Buffer | None) -> None:
        """Add the launch that scores key blocks for `row_count` query blocks from `first_row`."""
        heads = scalars["head_count"] * scalars["group"]
        programs = heads * cdiv(scalars["row_count"] * SOL_BLOCK, self._tiles.rank.rows)
        given.update(centred=spread.centred, summary_logs=spread.summary_logs)
        plan.launch(self._rank, programs, scalars, given)

    def correct_output(
        self, plan: Plan, scalars: Values, spread: Spread, **given: Buffer | None
    ) -> None:
        """Add the launch of `tilt_kernel`, after the attention kernels."""
        rows = scalars["head_count"] * scalars["group"] * scalars["row_count"]
        plan.launch(self._correct_output, rows, scalars, {"slope": spread.slope, **given})
