"""FreeToken's DeepSeek-V4 kernel. Its attention backend looks the function up at each call."""

from __future__ import annotations

import sys

from torch import Tensor

from torchattn_ops.core._compat.hosts import FREETOKEN_KERNEL, check_freetoken_kernel
from torchattn_ops.integrations.stand_ins.replaced import replace
from torchattn_ops.ops import sparse_dsv4


def sparse_attn_paged(
    q: Tensor,
    window_pool: Tensor,
    cmp_pool: Tensor,
    attn_sink: Tensor,
    topk_idxs: Tensor,
    n_window: int,
    softmax_scale: float,
    cmp_counts: Tensor | None = None,
) -> Tensor:
    """`sparse_dsv4`, with a contiguous result."""
    return sparse_dsv4(
        q, window_pool, cmp_pool, attn_sink, topk_idxs, n_window, softmax_scale, cmp_counts
    ).contiguous()


def serve() -> None:
    """Put ours in the place of the kernel, whose module has been imported."""
    module = sys.modules[FREETOKEN_KERNEL]
    check_freetoken_kernel(module, sparse_attn_paged)
    replace(module, {"sparse_attn_paged": sparse_attn_paged})
