"""The plugin for vLLM. Each function has the signature of the one that it replaces."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchattn_ops.core import imports
from torchattn_ops.core._compat import vllm
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.engines.release import Engine, is_served
from torchattn_ops.integrations.engines.replace import replace
from torchattn_ops.ops import dsv4_indexer_scores, sparse_dsv4

# vLLM sizes its cache from a run that skips attention, so our own output must stay small.
QUERIES_AT_ONCE = 1024


def _sink(attn_sink: Tensor | None, q: Tensor) -> Tensor | None:
    return None if attn_sink is None else attn_sink[: q.shape[1]]  # it may be padded


def _lists(
    dense: Tensor | None, lengths: Tensor | None, ragged: Tensor | None, indptr: Tensor | None
) -> tuple[Any, Tensor | None, Tensor | None]:
    """Return one pool's slots, counts and offsets. Ragged lists prevail, as in vLLM."""
    if ragged is not None and indptr is not None:
        return ragged, None, indptr
    if dense is None:
        raise ArgumentError("a cache has neither dense nor ragged indices")
    return dense.flatten(1)[None], None if lengths is None else lengths.reshape(1, -1), None


def prefill(
    q: Tensor,
    kv: Tensor,
    indices: Tensor | None,
    topk_length: Tensor | None,
    scale: float,
    head_dim: int,
    nope_head_dim: int,
    rope_head_dim: int,
    attn_sink: Tensor | None,
    output: Tensor,
    ragged_indices: Tensor | None = None,
    ragged_indptr: Tensor | None = None,
    kv_cache_dtype: str = "auto",
) -> None:
    """Attend with q [tokens, h, d] to the gathered rows kv [n, 1, d]."""
    if ragged_indices is not None or output.shape != q.shape or kv.dtype != q.dtype:
        raise ArgumentError(
            "the plugin serves DeepSeek-V4's prefill, which has dense indices, kv in q's dtype and "
            "an output of q's shape"
        )
    rows, sink = kv.squeeze(1), _sink(attn_sink, q)
    slots, lengths, _ = _lists(indices, topk_length, None, None)
    for start in range(0, len(q), QUERIES_AT_ONCE):
        part = slice(start, start + QUERIES_AT_ONCE)
        counts = None if lengths is None else lengths[:, part]
        lists = slots[:, part], slots.shape[2], scale
        output[part] = sparse_dsv4(q[None, part], rows, rows, sink, *lists, window_counts=counts)[0]


def decode(
    q: Tensor,
    kv_cache: Tensor | None,
    swa_k_cache: Tensor,
    swa_only: bool,
    topk_indices: Tensor | None,
    topk_lens: Tensor | None,
    swa_indices: Tensor,
    swa_lens: Tensor,
    swa_ragged_indices: Tensor | None,
    swa_ragged_indptr: Tensor | None,
    topk_ragged_indices: Tensor | None,
    topk_ragged_indptr: Tensor | None,
    attn_sink: Tensor | None,
    scale: float,
    head_dim: int,
    nope_head_dim: int,
    rope_head_dim: int,
    output: Tensor | None,
    extra_cache_nan_free: bool = False,
    adaptive_splits: bool = False,
    inv_rope_positions: Tensor | None = None,
    inv_rope_cos_sin_cache: Tensor | None = None,
    output_mxfp8: tuple[Tensor, Tensor] | None = None,
) -> int:
    """Attend with q [tokens, h, d] to both caches in place.

    Returns:
        How many rows got the inverse RoPE, which is none. The layer applies it to the others.
    """
    if output is None or output_mxfp8 is not None:
        raise ArgumentError("the op has no MXFP8 output, which output_mxfp8 asks for")
    slots, counts, indptr = _lists(swa_indices, swa_lens, swa_ragged_indices, swa_ragged_indptr)
    options: dict[str, Any] = {"window_counts": counts, "window_indptr": indptr}
    pool, fp8_format = swa_k_cache, vllm.fp8_format()
    if kv_cache is not None and not swa_only:
        pool, fp8_format = kv_cache, "fnuz,ocp" if fp8_format == "fnuz" else "ocp"
        lists = _lists(topk_indices, topk_lens, topk_ragged_indices, topk_ragged_indptr)
        options.update(zip(("cmp_idxs", "cmp_counts", "cmp_indptr"), lists, strict=True))
    tensors = q[None], swa_k_cache, pool, _sink(attn_sink, q), slots
    output.copy_(sparse_dsv4(*tensors, slots.shape[-1], scale, fp8_format=fp8_format, **options)[0])
    return 0


def scores(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
) -> Tensor:
    """Score the gathered keys for prefill. vLLM reads no column outside a row's range."""
    keys, scales = kv
    return dsv4_indexer_scores(
        q, keys, weights, cu_seqlen_ks, cu_seqlen_ke, scales.flatten(), fill=False
    )


def paged_scores(
    q_fp8: Tensor,
    kv_cache_fp8: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_tables: Tensor,
    schedule_metadata: Tensor,
    max_model_len: int,
    *,
    compress_ratio: int = 1,
    cache_layout: str | None = None,
    dcp_world_size: int = 1,
) -> Tensor:
    """Score the pages [pages, page_size, 1, d + 4] for q_fp8 [requests, tokens, h, d]."""
    requests, tokens = q_fp8.shape[:2]
    ends = context_lens.flatten()
    # A length for each request is its last token's. vLLM may then read that far in all its rows.
    shares_lengths = len(ends) != requests * tokens
    if shares_lengths:
        ends = (ends[:, None] + torch.arange(1 - tokens, 1, device=ends.device)).flatten()
    shuffled = vllm.is_shuffled(kv_cache_fp8.shape[1], compress_ratio, cache_layout)
    try:
        return dsv4_indexer_scores(
            q_fp8.flatten(0, 1),
            kv_cache_fp8.squeeze(2),
            weights,
            None,
            ends,
            block_table=block_tables[:requests],
            columns=max_model_len,
            fill=shares_lengths,
            fp8_format=vllm.fp8_format(),
            shuffled=shuffled,
        )
    except ArgumentError as error:
        if shuffled:
            raise
        raise RuntimeError(
            f"the op cannot score these pages: {error}. vLLM's own function is not tried, because "
            "on a Radeon it would read them as shuffled"
        ) from error


_FUNCTIONS: dict[str, Any] = {
    "rocm_sparse_attn_prefill": prefill,
    "rocm_sparse_attn_decode": decode,
    "rocm_fp8_mqa_logits": scores,
    "rocm_fp8_paged_mqa_logits": paged_scores,
}
ENGINE = Engine("vllm", vllm.RELEASES, {vllm.KERNELS: _FUNCTIONS}, vllm.MENTIONED)


def _patch() -> None:
    replace(vllm.KERNELS, _FUNCTIONS)
    vllm.allow_indexer_without_aiter()


def install() -> None:
    """Arrange to replace the functions once DeepSeek-V4 is imported: other models use them too."""
    if is_served(ENGINE):
        imports.after_import(vllm.LAYER, _patch)
