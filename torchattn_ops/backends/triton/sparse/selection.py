"""The host side of choosing Sol's blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....calls import SOL_BLOCK, SolCall
from ..arithmetic import cdiv
from ..launch import Launch, Values
from ..prepare.plan import BlockMeans
from ..prepare.statistics import SLICE
from ..problem import Problem, Variant
from .program import BlockList
from .select import SCORE_TILE, moments_kernel, score_kernel, select_kernel


class Moments(NamedTuple):
    """Of each channel of K's block means: fp32 [KV heads of the pass, padded channels]."""

    centre: Tensor
    variance: Tensor


def list_width(keys: int) -> int:
    """As `program.list_width`, for a number of keys."""
    return cdiv(keys, SOL_BLOCK * SOL_BLOCK) * SOL_BLOCK


class SelectKernels:
    """The launches that list the exact blocks, for one variant."""

    def __init__(self, variant: Variant, pad: int) -> None:
        target, self.pad = variant.target, pad
        warps, piece = (8, 16) if target.vendor == "amd" else (4, 32)
        constants = {"PAD": pad, "PIECE": piece, "EXACT_VARIANCE": variant.exact_variance}
        self.moments = Launch(moments_kernel, target, constants, warps=4)
        self.score = Launch(score_kernel, target, constants, warps=warps)
        self.select = Launch(select_kernel, target, constants, warps=1)


def rule_scalars(call: SolCall) -> Values:
    sink_first, sink_end = call.sink_blocks()
    return {
        "tau": call.tau,
        "sink_first": sink_first,
        "sink_end": sink_end,
        "sink_queries": int(call.exact_sink_queries),
    }


class Selection:
    """Those launches for some KV heads. Parts of the query blocks take turns in one `BlockList`."""

    def __init__(
        self, kernels: SelectKernels, problem: Problem, heads: int, parts: Sequence[Values]
    ) -> None:
        """`parts` has the scalars of each, the largest part's first."""
        q_heads, width, tile = heads * problem.group, list_width(problem.keys), SCORE_TILE.value
        self._moments_shape = (heads, kernels.pad)
        self._rows = q_heads * parts[0]["row_count"]
        self._entries = self._rows * width
        self._take_moments = kernels.moments.bind(parts[0], heads * kernels.pad // SLICE.value)
        self._parts = []
        for scalars in parts:
            rows = scalars["row_count"]
            score = kernels.score.bind(scalars, programs=q_heads * cdiv(rows, tile) * width // tile)
            self._parts.append((score, kernels.select.bind(scalars, programs=q_heads * rows)))

    def moments(self, means: BlockMeans) -> Moments:
        centre = means.k.new_empty(self._moments_shape)
        variance = torch.empty_like(centre)
        self._take_moments(k_means=means.k, centre=centre, variance=variance)
        return Moments(centre, variance)

    def lists(self, means: BlockMeans, moments: Moments) -> Iterator[BlockList]:
        """Each part's list, which holds until the next is asked for."""
        indices = means.q.new_empty(self._entries, dtype=torch.int32)
        whole_counts = indices.new_empty(self._rows)
        counts = torch.empty_like(whole_counts)
        scores = means.q.new_empty(self._entries)
        for score, select in self._parts:
            score(q_means=means.q, k_means=means.k, centre=moments.centre, scores=scores)
            select(
                q_means=means.q, variance=moments.variance, scores=scores, indices=indices,
                whole_counts=whole_counts, counts=counts,
            )  # fmt: skip
            yield BlockList(indices, whole_counts, counts, summary_bias=scores)
