"""What a summary by content takes from the spread within its block. See docs/sparse.md."""

from __future__ import annotations

import torch
from torch import Tensor

from torchattn_ops.ops.sparse.blocks import LEAST_SPREAD, MOST_LIFT, MOST_SPREAD
from torchattn_ops.ops.sparse.torch.grouping import Grouped
from torchattn_ops.ops.sparse.torch.tokens import in_blocks


class Spread:
    def __init__(self, grouped: Grouped, scale: float) -> None:
        self._tokens = tokens = grouped.tokens
        self._scale, shares = scale, tokens.shares()
        k, v = (in_blocks(x) - tokens.means(x)[..., None, :] for x in (tokens.k, tokens.v))
        power = grouped.q_power[:, :, None, None] * scale**2
        # For each block, the deviation of a usual query's logits, and that of the values.
        spreads = ((x * shares).sum((3, 4)).sqrt() for x in (k.square() * power, v.square()))
        self._logits, self._values = (x.where(x < MOST_SPREAD, 0) for x in spreads)
        counted = (self._logits > LEAST_SPREAD) & (self._values > LEAST_SPREAD)
        k, v = (
            (x / size[..., None, None]).masked_fill(~counted[..., None, None], 0).flatten(2, 3)
            for x, size in ((k * shares, self._logits), (v, self._values))
        )
        self._slope = k.mT @ v / counted.sum(2).clamp_min(1)[..., None, None]

    def lift(self) -> Tensor:
        """[B, KV heads, blocks]: by how much a block's keys outweigh as many of their mean."""
        half = self._logits.square() / 2
        return half / (1 + half / MOST_LIFT)

    def need(self) -> Tensor:
        """The log of the error that a block's summary makes for each unit of its weight."""
        return 2 * self._logits.clamp_min(LEAST_SPREAD).log()

    def tilt(self, q: Tensor, scores: Tensor) -> Tensor:
        """How far the queries [B, H, blocks, 64, D] draw their summaries' values from the means.

        `scores` are natural logs, [B, H, those blocks, key blocks]; -inf where there is no summary.
        """
        weights, of_head = scores.softmax(3).nan_to_num(0.0), self._tokens.for_each_head
        logits, values = (
            (weights @ of_head(x).clamp_min(LEAST_SPREAD).log()[..., None]).exp()[..., None]
            for x in (self._logits, self._values)
        )
        pull = q @ of_head(self._slope)[:, :, None] * (logits * self._scale)
        return pull * values * torch.rsqrt(1 + pull.square().sum(-1, keepdim=True))
