"""The host side of choosing Sol's blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....calls import SOL_BLOCK, SolCall
from ..arithmetic import cdiv
from ..launch import Launch, Scalars
from ..prepare.plan import BlockMeans
from ..prepare.statistics import SLICE
from ..problem import Problem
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
    """The launches that list the exact blocks of some KV heads, for each part of the query blocks.

    The parts take turns in one `BlockList`.
    """

    def __init__(
        self, call: SolCall, problem: Problem, scalars: Scalars, heads: int, parts: Sequence[range]
    ) -> None:
        target, pad, q_heads = problem.target, problem.form.pad, heads * problem.group
        width, tile = list_width(problem.keys), SCORE_TILE.value
        self._moments_shape = (heads, pad)
        self._rows = q_heads * len(parts[0])
        self._entries = self._rows * width
        sink_first, sink_end = call.sink_blocks()
        warps, piece = (8, 16) if target.vendor == "amd" else (4, 32)
        scalars = {
            **scalars,
            "tau": call.tau,
            "sink_first": sink_first,
            "sink_end": sink_end,
            "sink_queries": int(call.exact_sink_queries),
            "PAD": pad,
            "PIECE": piece,
            "EXACT_VARIANCE": call.thresh_type == "exact",
        }
        self._take_moments = Launch(
            moments_kernel, target, scalars, programs=heads * pad // SLICE.value, warps=4
        )
        self._parts = []
        for part in parts:
            scalars.update(first_row=part.start, row_count=len(part))
            tiles = q_heads * cdiv(len(part), tile) * width // tile
            score = Launch(score_kernel, target, scalars, programs=tiles, warps=warps)
            select = Launch(select_kernel, target, scalars, programs=q_heads * len(part), warps=1)
            self._parts.append((score, select))

    def moments(self, means: BlockMeans) -> Moments:
        centre, variance = (means.k.new_empty(self._moments_shape) for _ in range(2))
        self._take_moments(k_means=means.k, centre=centre, variance=variance)
        return Moments(centre, variance)

    def lists(self, means: BlockMeans, moments: Moments) -> Iterator[BlockList]:
        """Each part's list, which holds until the next is asked for."""
        indices = means.q.new_empty(self._entries, dtype=torch.int32)
        whole_counts, counts = indices.new_empty(self._rows), indices.new_empty(self._rows)
        scores = means.q.new_empty(self._entries)
        for score, select in self._parts:
            score(q_means=means.q, k_means=means.k, centre=moments.centre, scores=scores)
            select(
                q_means=means.q, variance=moments.variance, scores=scores, indices=indices,
                whole_counts=whole_counts, counts=counts,
            )  # fmt: skip
            yield BlockList(indices, whole_counts, counts, summary_bias=scores)
