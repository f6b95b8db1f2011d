"""What the backends of the sparse ops share. docs/sparse.md gives the reasons for the constants."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from torchattn_ops.common.qkv import SOL_BLOCK, count_blocks

# Grouping by content.
FEATURES = 16  # dimensions in which tokens are compared
SAMPLE = 256  # tokens from which those are found
OUTLIER_BITS = 3  # a token whose size is more binades than this above the median is left out of it
GOLDEN = 2654435761  # 2^32 over the golden ratio: its multiples fall in step with no grid
PLAIN_ROUNDS, SIGN_ROUNDS = 4, 4  # of the search for the direction in which to halve
MOST_LIFT = 8.0  # that the spread of a block's keys adds to its summary's logit
LEAST_SPREAD, MOST_SPREAD = 1e-9, 1e18  # beyond these, a block is taken to have none


def rotation(sink: tuple[int, int], tokens: int) -> int:
    """The token that comes first by content. Whole blocks from it on hold the sink, and stay."""
    first, end = sink
    return max(0, min(first, tokens - count_blocks(end - first) * SOL_BLOCK)) if end > first else 0


def paired_means(means: Tensor, log_lengths: Tensor) -> Tensor:
    """Give blocks 2i and 2i + 1 their common mean: two such summaries are one of 128 keys.

    `means` is [..., blocks, D], and `log_lengths` [..., blocks], in natural units.
    """
    blocks = means.shape[-2]
    pairs = F.pad(means, (0, 0, 0, blocks % 2)).unflatten(-2, (-1, 2))
    lengths = F.pad(log_lengths, (0, blocks % 2), value=-torch.inf).unflatten(-1, (-1, 2))
    common = (pairs * lengths.softmax(-1).nan_to_num_(0.0)[..., None]).sum(-2, keepdim=True)
    return common.expand_as(pairs).flatten(-3, -2)[..., :blocks, :]
