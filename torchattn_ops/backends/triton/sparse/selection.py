"""The host side of choosing Sol's blocks."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ....calls import SOL_BLOCK
from ..arithmetic import cdiv
from ..launch import Launch, Values
from ..prepare.plan import BlockMeans
from ..prepare.statistics import SLICE
from ..problem import Variant
from .program import BlockList
from .select import SCORE_TILE, moments_kernel, score_kernel, select_kernel


class Moments(NamedTuple):
    """Of each channel of K's block means: fp32 [KV heads of the pass, padded channels]."""

    centre: Tensor
    variance: Tensor


def list_width(keys: int) -> int:
    """As `program.list_width`, for a number of keys."""
    return cdiv(keys, SOL_BLOCK * SOL_BLOCK) * SOL_BLOCK


class Selection:
    """Lists the exact blocks, for one variant."""

    def __init__(self, variant: Variant, pad: int) -> None:
        target, self._pad = variant.target, pad
        warps, piece = (8, 16) if target.vendor == "amd" else (4, 32)
        constants = {"PAD": pad, "PIECE": piece, "EXACT_VARIANCE": variant.exact_variance}
        self._take_moments = Launch(moments_kernel, target, constants, warps=4)
        self._score = Launch(score_kernel, target, constants, warps=warps)
        self._select = Launch(select_kernel, target, constants, warps=1)

    def moments(self, scalars: Values, means: BlockMeans) -> Moments:
        centre = means.k.new_empty((scalars["head_count"], self._pad))
        variance = torch.empty_like(centre)
        programs = centre.numel() // SLICE.value
        self._take_moments(programs, scalars, k_means=means.k, centre=centre, variance=variance)
        return Moments(centre, variance)

    def __call__(self, scalars: Values, means: BlockMeans, moments: Moments) -> BlockList:
        """The list of a pass's query blocks [first_row, first_row + row_count)."""
        heads, row_count = scalars["head_count"] * scalars["group"], scalars["row_count"]
        width, tile = list_width(scalars["keys"]), SCORE_TILE.value
        scores = means.q.new_empty(heads * row_count * width)
        self._score(
            heads * cdiv(row_count, tile) * width // tile, scalars,
            q_means=means.q, k_means=means.k, centre=moments.centre, scores=scores,
        )  # fmt: skip
        indices = torch.empty_like(scores, dtype=torch.int32)
        counts = indices.new_empty(heads * row_count)
        cut_counts = torch.empty_like(counts)
        self._select(
            heads * row_count, scalars, q_means=means.q, variance=moments.variance, scores=scores,
            indices=indices, counts=counts, cut_counts=cut_counts,
        )  # fmt: skip
        return BlockList(indices, counts, cut_counts, summary_bias=scores)
