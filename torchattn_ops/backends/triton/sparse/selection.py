"""The host side of making a `BlockList`: from Sol's scores, or from the caller's lists."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ....calls import SOL_BLOCK
from ..arithmetic import cdiv
from ..formats import Format
from ..launch import Launch, Values
from ..prepare.plan import BlockMeans
from ..problem import Variant
from .given import convert_kernel, seen_kernel
from .program import BlockList
from .score import SCORE_TILE, SLICE, moments_kernel, score_kernel
from .select import select_kernel


class Moments(NamedTuple):
    """Of each channel of K's block means: fp32 [KV heads of the pass, padded channels]."""

    centre: Tensor
    variance: Tensor
    # The means in q's dtype, for precision "full". K's are centred, or 16 bits would not hold them.
    plain_k: Tensor | None
    plain_v: Tensor | None


def list_width(keys: int) -> int:
    """As `program.list_width`, for a number of keys."""
    return cdiv(keys, SOL_BLOCK * SOL_BLOCK) * SOL_BLOCK


def list_rows(scalars: Values) -> int:
    """A list has the query blocks [first_row, first_row + row_count) of each head of a pass."""
    return scalars["head_count"] * scalars["group"] * scalars["row_count"]


def new_list(scalars: Values, like: Tensor, summary_bias: Tensor | None) -> BlockList:
    rows = list_rows(scalars)
    indices = like.new_empty(rows * list_width(scalars["keys"]), dtype=torch.int32)
    return BlockList(indices, indices.new_empty(rows), indices.new_empty(rows), summary_bias)


def new_scores(scalars: Values, like: Tensor) -> Tensor:
    return like.new_empty(list_rows(scalars) * list_width(scalars["keys"]), dtype=torch.float32)


class Selection:
    """The launches for one variant."""

    def __init__(self, variant: Variant, form: Format) -> None:
        assert variant.pattern is not None
        target, pattern, self._pad = variant.target, variant.pattern, form.pad
        is_plain = variant.op != "sol_blocks" and (variant.promotes or not form.quantised)
        self._plain_dtype = variant.dtype if pattern.summaries and is_plain else None
        warps, piece = (8, 16) if target.vendor == "amd" else (4, 32)
        constants = {
            "PAD": form.pad,
            "PAD_V": form.pad_v,
            "PIECE": piece,
            "RULE": pattern.rule,
            "BY_ROWS": pattern.by_rows,
            "SUMMARIES": pattern.summaries,
            "DOWN": pattern.block_size[0] // SOL_BLOCK,
            "ACROSS": pattern.block_size[1] // SOL_BLOCK,
        }
        self._take_moments = Launch(moments_kernel, target, constants, warps=4)
        self._score = Launch(score_kernel, target, constants, warps=warps)
        self._select = Launch(select_kernel, target, constants, warps=1)
        self._mark_seen = Launch(seen_kernel, target, constants, warps=1)
        self._convert = Launch(convert_kernel, target, constants, warps=1)

    def moments(self, scalars: Values, means: BlockMeans, kinds: Tensor | None) -> Moments:
        centre = means.k.new_empty((scalars["head_count"], self._pad))
        plain_k = plain_v = None
        if dtype := self._plain_dtype:
            plain_k, plain_v = (torch.empty_like(x, dtype=dtype) for x in (means.k, means.v))
        moments = Moments(centre, torch.empty_like(centre), plain_k, plain_v)
        self._take_moments(
            centre.numel() // SLICE.value, scalars,
            k_means=means.k, v_means=means.v, kinds=kinds, **moments._asdict(),
        )  # fmt: skip
        return moments

    def score(self, scalars: Values, means: BlockMeans, moments: Moments, scores: Tensor) -> None:
        heads, tile = scalars["head_count"] * scalars["group"], SCORE_TILE.value
        self._score(
            heads * cdiv(scalars["row_count"], tile) * list_width(scalars["keys"]) // tile, scalars,
            q_means=means.q, k_means=means.k, centre=moments.centre, scores=scores,
        )  # fmt: skip

    def select(self, scalars: Values, into: BlockList, **tensors: Tensor | None) -> None:
        self._select(list_rows(scalars), scalars, **tensors, **into._asdict())

    def seen(self, scalars: Values, indices: Tensor, counts: Tensor | None) -> Tensor:
        """For each block of each KV head of a pass, whether any of the caller's rows lists it."""
        heads = scalars["head_count"]
        seen = indices.new_zeros(heads * scalars["blocks"], dtype=torch.int32)
        programs = heads * scalars["group"] * scalars["given_rows"]
        self._mark_seen(programs, scalars, given_indices=indices, given_counts=counts, seen=seen)
        return seen

    def convert(self, scalars: Values, into: BlockList, **tensors: Tensor | None) -> None:
        marks = torch.zeros_like(into.indices, dtype=torch.int8)
        self._convert(list_rows(scalars), scalars, **tensors, marks=marks, **into._asdict())
