"""Plan one pass of a sparse op: order, mask and quantise its keys; then list blocks and attend."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchattn_ops.common.attention import Attention
from torchattn_ops.common.problem import Variant
from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.common.quantise.plan import BlockMeans, Preparation
from torchattn_ops.core.launch import Values
from torchattn_ops.core.plan import Buffer, Plan
from torchattn_ops.ops.sparse.blocks import paired_means
from torchattn_ops.ops.sparse.content.plan import Content
from torchattn_ops.ops.sparse.forward import sol_kernel
from torchattn_ops.ops.sparse.key_mask import KeyWeighting, KeyWeights
from torchattn_ops.ops.sparse.lists.plan import Selection, list_rows, new_list, new_scores
from torchattn_ops.ops.sparse.program import FEW_KEYS, BlockList
from torchattn_ops.ops.sparse.promoted_tiles import promoted_sol_tiles_kernel

_NO_WEIGHTS = KeyWeights()
_promoted_kernel = sol_kernel.renamed("promoted_sol_kernel")


class Kernels:
    """The kernels of one variant, which calls of every length share."""

    def __init__(self, variant: Variant) -> None:
        assert variant.pattern is not None
        self.pattern = pattern = variant.pattern
        kernel = sol_kernel
        if variant.sm90:
            from torchattn_ops.ops.sparse.forward_sm90 import sol_hopper_kernel as kernel
        self.attention = Attention(
            variant, kernel, for_tiles=promoted_sol_tiles_kernel, for_queries=_promoted_kernel
        )
        self.form = self.attention.form
        self.is_given = is_given = pattern.rule == "given"
        has_means = pattern.summaries or not is_given
        self.preparation = Preparation(
            variant,
            self.form,
            q_means=not is_given,
            kv_means=has_means,
            mean_tiles=pattern.summaries,
        )
        self.selection, self.weighting = Selection(variant, self.form), KeyWeighting(variant.target)
        self.content = Content(variant, self.form) if pattern.by_content else None
        self.pairs_means = has_means and pattern.block_size[1] > SOL_BLOCK
        self.hides_unlisted = is_given and not pattern.summaries and self.form.quantised


class Inputs(NamedTuple):
    """The buffers that every pass of a call reads."""

    q: Buffer
    k: Buffer
    v: Buffer | None  # None for sol_blocks
    mask: Buffer | None = None  # as `masks.key_bias` gives it
    given_indices: Buffer | None = None  # block_sparse's lists
    given_counts: Buffer | None = None
    flags: Buffer | None = None  # the promotion flags
    needed: Buffer | None = None  # see `Preparation.add_to`


class Pass:
    """Adds one pass to a plan. Creating it adds the launches that come before any block list."""

    def __init__(self, plan: Plan, kernels: Kernels, scalars: Values, inputs: Inputs) -> None:
        self._plan, self._kernels, self._inputs = plan, kernels, inputs
        self._lists = {"given_indices": inputs.given_indices, "given_counts": inputs.given_counts}
        (q, k, v, mask), content = inputs[:4], kernels.content
        self.orders = self.spread = self.moments = self.q_order = self.k_order = seen = None
        if content:
            self.orders = content.orders(plan, scalars, q, k, mask)
            self.q_order, self.k_order, _ = self.orders
        if kernels.hides_unlisted:
            seen = kernels.selection.seen(plan, scalars, **self._lists)
        weights = _NO_WEIGHTS
        if mask or seen or kernels.pairs_means:
            weights = kernels.weighting.add_to(
                plan, scalars, mask=mask, k_order=self.k_order, seen=seen
            )

        def pair(means: BlockMeans) -> None:
            used = (means.k, means.v) if kernels.pattern.summaries else (means.k,)
            plan.call(_pair_means, scalars["blocks"], weights.log_lengths, *used)

        self.operands = kernels.preparation.add_to(
            plan,
            scalars,
            q,
            k,
            v,
            q_order=self.q_order,
            k_order=self.k_order,
            rel_weights=weights.rel_weights,
            sources=weights.sources,
            kinds=weights.kinds,
            flags=inputs.flags,
            needed=inputs.needed,
            adjust_means=pair if kernels.pairs_means else None,
        )
        self.weights = weights if mask else _NO_WEIGHTS
        if means := self.operands.means:
            self.moments = kernels.selection.moments(plan, scalars, means, self.weights.kinds)
            if content and self.orders:
                self.spread = content.spread(plan, scalars, k, v, self.orders, self.weights, means)

    def list_blocks(
        self, scalars: Values, into: BlockList | None = None, mean_spreads: Buffer | None = None
    ) -> BlockList:
        """Add the launches that list key blocks for `row_count` query blocks from `first_row`."""
        plan, kernels, weights, spread = self._plan, self._kernels, self.weights, self.spread
        summaries, selection = kernels.pattern.summaries, kernels.selection
        if kernels.is_given:
            into = new_list(plan, scalars, new_scores(plan, scalars) if summaries else None)
            key_tables = {"kinds": weights.kinds, "summary_logs": weights.log_lengths}
            selection.convert(plan, scalars, into, **self._lists, **key_tables)
            return into
        means, moments, scores = self.operands.means, self.moments, new_scores(plan, scalars)
        assert means and moments
        if kernels.pattern.by_rows:
            assert kernels.content and spread
            q = self._inputs.q
            kernels.content.rank(plan, scalars, spread, q=q, q_order=self.q_order, scores=scores)
        else:
            selection.score(plan, scalars, means, moments, scores)
        into = into or new_list(plan, scalars, scores if summaries else None)
        selection.select(
            plan,
            scalars,
            into,
            q_means=means.q,
            variance=moments.variance,
            scores=scores,
            kinds=weights.kinds,
            mean_spreads=mean_spreads,
            summary_logs=spread.summary_logs if spread else weights.log_lengths,
            logit_spreads=spread.logits if spread else None,
            value_spreads=spread.values if spread else None,
        )
        return into

    def attend(self, scalars: Values, out: Buffer) -> None:
        """Add the launches that list and attend for `row_count` query blocks from `first_row`."""
        plan, kernels, inputs, rows = self._plan, self._kernels, self._inputs, list_rows(scalars)
        k_means = v_means = centre = mean_spreads = summary_shares = None
        if self.moments and self.moments.plain_k:
            centre, _, k_means, v_means = self.moments
        if kernels.content and kernels.pattern.summaries:
            mean_spreads = plan.scratch(torch.float32, 2 * rows)
            summary_shares = plan.scratch(torch.float32, SOL_BLOCK * rows)
        shared = {
            **self.list_blocks(scalars, mean_spreads=mean_spreads)._asdict(),
            "q": inputs.q,
            "k_means": k_means,
            "v_means": v_means,
            "means_centre": centre,
            "q_order": self.q_order,
            "k_order": self.k_order,
            "key_bias": self.weights.bias,
            "rel_weights": self.weights.rel_weights,
            "summary_shares": summary_shares,
            "promoted": inputs.flags,
            "out": out,
        }
        buffers = {**shared, **self.operands._asdict()}
        merges = scalars["keys"] > FEW_KEYS.value
        kernels.attention.add_to(
            plan,
            lambda block_m: rows * SOL_BLOCK // block_m,
            scalars,
            buffers,
            inputs.k,
            inputs.v,
            merges,
        )
        if mean_spreads:
            assert kernels.content and self.spread
            kernels.content.correct_output(
                plan, scalars, self.spread, **shared, mean_spreads=mean_spreads
            )


def _pair_means(blocks: int, log_lengths: Tensor, *means: Tensor) -> None:
    """Make two blocks of 64 keys share one mean, for key blocks of 128."""
    lengths = log_lengths.view(-1, blocks) * math.log(2)
    for flat in means:
        rows = flat.view(*lengths.shape, -1)
        rows.copy_(paired_means(rows, lengths))
