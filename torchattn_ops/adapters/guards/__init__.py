"""The adapters' guards, which change q, k and v so that another package computes them well.

torch.py defines them, and plan.py launches them as Triton kernels. Both have three steps:
`condition` makes the package's inputs, `restore` maps its output back, and `attend_promoted`
overwrites the rows that 8 bits are too coarse for. A package cannot leave out a tile, so a query
that would promote any is promoted whole. This module has what the two share.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from torchattn_ops.common.formats import ROTATED

SAMPLED_VALUES = 64  # tokens whose quartiles bound V's centre
# A channel of V whose size is within these powers of two is safe in fp16, so it is not scaled.
LEAST_PLAIN_SIZE, GREATEST_PLAIN_SIZE = 2.0**-4, 2.0**5


class Options(NamedTuple):
    """What the guards need to know about a call and its package."""

    tokens_first: bool  # the copies are [B, T, H, D] in memory
    is_causal: bool = False
    smooth_k: bool = True
    with_lse: bool = False
    may_rotate: bool = False  # Sol may not: the package chooses blocks from single channels
    promote_above: float = math.inf  # the promotion limit, divided by abs(softmax scale)

    def copy_strides(self, x: Tensor) -> tuple[int, ...]:
        """The strides of the package's copy of `x`, which is [B, H, T, D]."""
        _, heads, tokens, dim = x.shape
        inner = (dim, heads * dim) if self.tokens_first else (tokens * dim, dim)
        return heads * tokens * dim, *inner, 1

    def rotates(self, dim: int) -> bool:
        """Whether Q's and K's copies are rotated, which needs whole runs of channels."""
        return self.may_rotate and dim % ROTATED == 0

    def sample_step(self, keys: int) -> int:
        """The distance between V's sampled tokens, chosen so that most queries see them all."""
        return 1 if self.is_causal else max(1, keys // SAMPLED_VALUES)


class Conditioned(NamedTuple):
    """A package's inputs, as [B, H, T, D], and what is needed to correct its results."""

    q: Tensor
    k: Tensor
    v: Tensor
    # fp32 [B, KV heads, 2 or more, D or more]: the true output is row 0 + row 1 * the package's.
    maps: Tensor
    logit_shift: Tensor | None  # fp32 [B, H, Tq]: what centring K took from each query's products
    flags: Tensor  # int32 [B, H, Tq]: the promotion flags, 0 or ALL_TILES
