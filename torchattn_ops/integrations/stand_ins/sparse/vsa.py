"""The `vsa` package 0.0.4, which became `fastvideo_kernel`."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from torchattn_ops.integrations.stand_ins.sparse import fastvideo_kernel
from torchattn_ops.integrations.stand_ins.sparse.fastvideo_kernel import block_sparse_attn

__all__ = ["BLOCK_M", "BLOCK_N", "block_sparse_attn", "video_sparse_attn"]

BLOCK_M = BLOCK_N = 64


def video_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int],
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    """`fastvideo_kernel.video_sparse_attn`, with the same cubes for queries and keys."""
    sizes = variable_block_sizes, variable_block_sizes
    return fastvideo_kernel.video_sparse_attn(
        q, k, v, *sizes, topk, block_size, compress_attn_weight
    )
