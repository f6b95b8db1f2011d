"""Constants and helpers that the sparse ops' backends share. torch/content.py has the reasons."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from torchattn_ops.common.qkv import SOL_BLOCK, count_blocks

# Grouping by content.
FEATURES = 16  # dimensions in which tokens are compared
SAMPLE = 256  # tokens from which the features are found
OUTLIER_BITS = 3  # the sample omits tokens this many powers of two above the median size
GOLDEN = 2654435761  # 2^32 over the golden ratio: sampling by it aligns with no video grid
ROUNDS = 4  # iterations that find the direction of a halving
MOST_LIFT = 8.0  # the most that the spread of a block's keys adds to its summary's logit
LEAST_SPREAD, MOST_SPREAD = 1e-9, 1e18  # outside this range, a block counts as having no spread


def rotation(sink: tuple[int, int], tokens: int) -> int:
    """The token at which an order by content starts, so that its first blocks hold the sink."""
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


def key_shares(bias: Tensor, size: int) -> Tensor:
    """Each key's share in its block's mean: [..., keys] to [..., blocks, size, 1]."""
    blocks = F.pad(bias, (0, -bias.shape[-1] % size), value=-torch.inf).unflatten(-1, (-1, size))
    return blocks.softmax(-1).nan_to_num_(0.0)[..., None]
