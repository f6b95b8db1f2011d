"""The names and conventions of SGLang's DeepSeek-V4 on ROCm."""

from __future__ import annotations

import importlib

from torch import Tensor

RELEASES = ("0.5.22", "0.5.23", "1.0.1")
ATTENTION = "sglang.srt.layers.attention.hip_flash_mla"
INDEXER = "sglang.srt.layers.attention.dsv4.indexer"
SCORES = "_aiter_fp8_paged_mqa_logits"
MENTIONED = {
    ATTENTION: ("_apply_inverse_rope",),
    INDEXER: ("aiter_can_use_preshuffle_paged_mqa", "is_fp8_fnuz"),
    "sglang.srt.layers.attention.deepseek_v4_backend_hip_radix": (
        "flash_mla_with_kvcache_entrypoint",
        "extra_indices_in_kvcache",
        "extra_topk_length",
    ),
}


def fp8_format() -> str:
    """The format of all its pages, whatever their dtype."""
    return "fnuz" if importlib.import_module(INDEXER).is_fp8_fnuz() else "ocp"


def is_interleaved() -> bool:
    """Whether V4.1's rows have their scales beside them. Before 1.0 they never do."""
    asks = getattr(importlib.import_module(ATTENTION), "hip_kv_layout_interleaved", None)
    return asks is not None and asks()


def is_deterministic() -> bool:
    """Whether it pins its kernels' splits, so that a query's bits do not depend on its batch."""
    asks = getattr(importlib.import_module(ATTENTION), "hip_attn_kv_splits", None)
    return asks is not None and asks() > 0


def is_shuffled() -> bool:
    """Whether the indexer's pages were written in 16x16 tiles."""
    return importlib.import_module(INDEXER).aiter_can_use_preshuffle_paged_mqa()


def undo_rope(out: Tensor, table_and_positions: tuple[Tensor, Tensor]) -> None:
    """Apply the inverse RoPE to [tokens, h, d] in place."""
    importlib.import_module(ATTENTION)._apply_inverse_rope(out, table_and_positions)
