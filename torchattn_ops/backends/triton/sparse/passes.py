"""One pass of a sparse op: order, weigh and prepare its keys; then list blocks and attend."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ....calls import SOL_BLOCK
from ....imports import load
from ...blocks import paired_means
from ..attention import attention_launch
from ..content.plan import Content
from ..launch import Values
from ..prepare.plan import BlockMeans, Operands, Preparation
from ..problem import Variant
from .portable import sol_kernel
from .program import BlockList
from .selection import Selection, list_rows, new_list, new_scores
from .weights import KeyWeights, Weighing

_NO_WEIGHTS = KeyWeights()
_promoted_kernel = sol_kernel.renamed("promoted_sol_kernel")


class Kernels:
    """The launches for one variant."""

    def __init__(self, variant: Variant) -> None:
        assert variant.pattern is not None
        self.pattern = pattern = variant.pattern
        kernel = _promoted_kernel if variant.is_for_promoted else sol_kernel
        if variant.sm90:
            kernel = load("backends.triton.sparse.sm90.kernel").sol_hopper_kernel
        self.attend, self.form = attention_launch(variant, kernel, {})
        self.attend_promoted = None
        if variant.promotes and self.form.quantised:
            self.attend_promoted, _ = attention_launch(variant.for_promoted(), _promoted_kernel, {})
        self.is_given = is_given = pattern.rule == "given"
        self.prepare = Preparation(
            variant, self.form, q_means=not is_given, kv_means=pattern.summaries or not is_given,
            mean_tiles=pattern.summaries,
        )  # fmt: skip
        self.select, self.weigh = Selection(variant, self.form), Weighing(variant.target)
        self.content = Content(variant, self.form) if pattern.by_content else None
        self.pairs_means = pattern.summaries and pattern.block_size[1] > SOL_BLOCK
        self.hides_unlisted = is_given and not pattern.summaries and self.form.quantised


class Pass:
    """What is found about the KV heads of one pass, and the lists that are made from it."""

    def __init__(
        self, kernels: Kernels, scalars: Values, q: Tensor, k: Tensor, v: Tensor | None,
        mask: Tensor | None = None, given: tuple[Tensor, Tensor | None] | None = None,
        marks: Tensor | None = None, needed: Tensor | None = None,
    ) -> None:  # fmt: skip
        self._kernels, self._q, self._k, self._v, self._given = kernels, q, k, v, given
        self._marks = marks
        content, self.orders, self.spread, self.moments = kernels.content, None, None, None
        self.q_order = self.k_order = None
        if content:
            self.orders = content.orders(scalars, q, k, mask)
            self.q_order, self.k_order, _ = self.orders
        seen = kernels.select.seen(scalars, *given) if given and kernels.hides_unlisted else None
        weights = _NO_WEIGHTS
        if mask is not None or seen is not None or kernels.pairs_means:
            weights = kernels.weigh(scalars, q, mask=mask, k_order=self.k_order, seen=seen)
        self.operands = kernels.prepare(
            scalars, q, k, v, q_order=self.q_order, k_order=self.k_order, shares=weights.shares,
            sources=weights.sources, kinds=weights.kinds, marks=marks, needed=needed,
            adjust_means=(lambda x: _pair(scalars, x, weights)) if kernels.pairs_means else None,
        )  # fmt: skip
        self.weights = weights = _NO_WEIGHTS if mask is None else weights
        if means := self.operands.means:
            self.moments = kernels.select.moments(scalars, means, weights.kinds)
            if content and self.orders:
                self.spread = content.spread(scalars, k, v, self.orders, weights, means)

    def list_blocks(
        self, scalars: Values, into: BlockList | None = None, mean_spreads: Tensor | None = None
    ) -> BlockList:
        """Of the query blocks [first_row, first_row + row_count)."""
        kernels, q, weights, spread = self._kernels, self._q, self.weights, self.spread
        summaries = kernels.pattern.summaries
        if self._given:
            into = new_list(scalars, q, new_scores(scalars, q) if summaries else None)
            kernels.select.convert(
                scalars, into, given_indices=self._given[0], given_counts=self._given[1],
                kinds=weights.kinds, summary_logs=weights.log_lengths,
            )  # fmt: skip
            return into
        means, moments, scores = self.operands.means, self.moments, new_scores(scalars, q)
        assert means and moments
        if kernels.pattern.by_rows:
            assert kernels.content and self.orders and spread
            kernels.content.rank(scalars, q, self.orders, spread, scores)
        else:
            kernels.select.score(scalars, means, moments, scores)
        into = into or new_list(scalars, q, scores if summaries else None)
        kernels.select.select(
            scalars, into, q_means=means.q, variance=moments.variance, scores=scores,
            kinds=weights.kinds, mean_spreads=mean_spreads,
            summary_logs=spread.summary_logs if spread else weights.log_lengths,
            logit_spreads=spread.logits if spread else None,
            value_spreads=spread.values if spread else None,
        )  # fmt: skip
        return into

    def attend(self, parts: Sequence[Values], out: Tensor) -> None:
        kernels, q, operands = self._kernels, self._q, self.operands
        k_means = v_means = centre = mean_spreads = summary_shares = None
        if self.moments and self.moments.plain_k is not None:
            centre, _, k_means, v_means = self.moments
        tilts = kernels.content and kernels.pattern.summaries
        for scalars in parts:
            if tilts:
                mean_spreads = q.new_empty(2 * list_rows(scalars), dtype=torch.float32)
                summary_shares = mean_spreads.new_empty(SOL_BLOCK * list_rows(scalars))
            blocks = self.list_blocks(scalars, mean_spreads=mean_spreads)
            shared = {
                "q": q, "k_means": k_means, "v_means": v_means, "means_centre": centre,
                "q_order": self.q_order, "k_order": self.k_order, "key_bias": self.weights.bias,
                "shares": self.weights.shares, **blocks._asdict(), "summary_shares": summary_shares,
                "promoted": self._marks, "out": out,
            }  # fmt: skip
            kernels.attend(_programs, scalars, **shared, **operands._asdict())
            if kernels.attend_promoted:
                plain = Operands(self._k, self._v)
                kernels.attend_promoted(_programs, scalars, **shared, **plain._asdict())
            del blocks, shared  # the next part takes their memory
            if tilts:
                assert kernels.content and self.orders and self.spread
                kernels.content.tilt(
                    scalars, self.orders, self.spread, q=q, mean_spreads=mean_spreads,
                    summary_shares=summary_shares, out=out,
                )  # fmt: skip


def _pair(scalars: Values, means: BlockMeans, weights: KeyWeights) -> None:
    assert weights.log_lengths is not None
    lengths = weights.log_lengths.view(-1, scalars["blocks"]) * math.log(2)
    for flat in (means.k, means.v):
        rows = flat.view(*lengths.shape, -1)
        rows.copy_(paired_means(rows, lengths))


def _programs(scalars: Values, rows: int) -> int:
    return list_rows(scalars) * SOL_BLOCK // rows
