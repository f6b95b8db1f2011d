"""The names and conventions of vLLM's DeepSeek-V4 on ROCm."""

from __future__ import annotations

import importlib
from typing import Any

import torch

RELEASES = ("0.34.0", "0.35.0", "0.36.0")
KERNELS = "vllm.v1.attention.ops.rocm_aiter_mla_sparse"
LAYER = "vllm.models.deepseek_v4.amd.rocm"  # V4.1's imports it too
_INDEXER_LAYER = "vllm.model_executor.layers.sparse_attn_indexer"
_INDEXER_OP = "rocm_aiter_sparse_attn_indexer"
MENTIONED = {
    KERNELS: (_INDEXER_OP, f"{_INDEXER_OP}_fake", "_indexer_k_is_c4a_block_flat"),
    LAYER: ("rocm_sparse_attn_prefill", "rocm_sparse_attn_decode", "rocm_inverse_rope_rows_"),
    _INDEXER_LAYER: (_INDEXER_OP, "rocm_aiter_ops", "is_rdna_aiter_enabled"),
}


def fp8_format() -> str:
    """The format of the window's and the indexer's pages. Compressed rows are always OCP."""
    platform = importlib.import_module("vllm.platforms").current_platform
    return "fnuz" if platform.is_fp8_fnuz() else "ocp"


def is_shuffled(page_size: int, compress_ratio: int, cache_layout: str | None) -> bool:
    """Whether the indexer's pages were written in 16x16 tiles. This is its prefill's rule."""
    if cache_layout is not None:
        return cache_layout == "SHUFFLE"
    is_flat = importlib.import_module(KERNELS)._indexer_k_is_c4a_block_flat
    return page_size > 1 and not is_flat(compress_ratio)


def allow_indexer_without_aiter() -> None:
    """Let the indexer's layer call its op, as on gfx950. Only the op's scores need aiter."""
    layer: Any = importlib.import_module(_INDEXER_LAYER)
    # The layer asks this of nothing else, and the rest of vLLM keeps the true answer.
    answer = {"is_rdna_aiter_enabled": staticmethod(lambda: True)}
    layer.rocm_aiter_ops = type("rocm_aiter_ops", (layer.rocm_aiter_ops,), answer)
    if not hasattr(torch.ops.vllm, _INDEXER_OP):
        kernels = importlib.import_module(KERNELS)
        importlib.import_module("vllm.utils.torch_utils").direct_register_custom_op(
            _INDEXER_OP,
            getattr(kernels, _INDEXER_OP),
            mutates_args=["topk_indices_buffer", "candidate_blocks"],
            fake_impl=getattr(kernels, f"{_INDEXER_OP}_fake"),
        )
