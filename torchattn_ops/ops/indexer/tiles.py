"""The tile sizes of the indexer's kernels."""

from __future__ import annotations

MAX_HEADS, MAX_DIM, MAX_TOPK = 128, 256, 4096
