"""The plugin for SGLang. Each function has the signature of the one that it replaces.

SGLang's `HookRegistry` is not used: it imports a hook's module at once, and only logs a failure.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.core import imports
from torchattn_ops.core._compat import sglang
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.engines.release import Engine, is_served
from torchattn_ops.integrations.engines.replace import replace
from torchattn_ops.ops import dsv4_indexer_scores, sparse_dsv4

_WITHOUT_EFFECT = ("block_table", "cache_seqlens", "tile_scheduler_metadata", "csr_cache")


def _attend(
    q: Tensor,
    k_cache: Tensor,
    head_dim_v: int,
    softmax_scale: float,
    indices: Tensor,
    is_fp8_kvcache: bool = True,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    inv_rope: tuple[Tensor, Tensor] | None = None,
    **others: Any,
) -> Tensor:
    for name, value in others.items():
        if value is not None and name not in _WITHOUT_EFFECT:
            raise ArgumentError(f"the plugin does not serve the argument {name}")
    if not is_fp8_kvcache or head_dim_v != q.shape[-1]:
        raise ArgumentError("the plugin serves FP8 caches whose rows are both keys and values")

    def pages(cache: Tensor) -> Tensor:
        return cache.squeeze(2).view(torch.uint8)

    def counts(lengths: Tensor | None) -> Tensor | None:
        return None if lengths is None else lengths.reshape(-1, 1).expand(-1, q.shape[1])

    out = sparse_dsv4(
        q,
        pages(k_cache),
        pages(k_cache if extra_k_cache is None else extra_k_cache),
        None if attn_sink is None else attn_sink[: q.shape[2]],  # it may be padded
        indices,
        indices.shape[-1],
        softmax_scale,
        cmp_counts=counts(extra_topk_length),
        cmp_idxs=extra_indices_in_kvcache,
        window_counts=counts(topk_length),
        fp8_format=sglang.fp8_format(),
        interleaved=sglang.is_interleaved(),
    ).contiguous()
    if inv_rope is not None:
        sglang.undo_rope(out.flatten(0, 1), inv_rope)
    return out


def _refuse_deterministic_inference() -> None:
    if sglang.is_deterministic():
        raise ArgumentError("deterministic inference is on, and the op's bits depend on the batch")


def attention(backend: str, **kwargs: Any) -> tuple[Tensor, None]:
    """Attend in prefill or decode, with FlashMLA's keywords. SGLang does not read the LSE."""
    _refuse_deterministic_inference()
    return _attend(**kwargs), None


def needs_padded_heads() -> bool:
    """The op takes any number of heads, so a tensor-parallel rank need not pad its own to 64."""
    _refuse_deterministic_inference()  # SGLang's own kernel will attend
    return False


def scores(
    q_fp8: Tensor,
    kvcache_fp8: Tensor,
    weight: Tensor,
    seq_lens: Tensor,
    page_table: Tensor,
    deep_gemm_metadata: Any,
    max_seq_len: int,
    clean_logits: bool = False,
) -> Tensor:
    """Score the pages [pages, 64, 1, d + 4] for q_fp8 [tokens, 1, h, d], in prefill or decode."""
    return dsv4_indexer_scores(
        q_fp8.flatten(0, 1),
        kvcache_fp8.squeeze(2).view(torch.uint8),
        weight,
        None,
        seq_lens.flatten(),
        block_table=page_table,
        columns=max_seq_len,
        fill=clean_logits,
        fp8_format=sglang.fp8_format(),
        shuffled=sglang.is_shuffled(),
    )


_FUNCTIONS: dict[str, dict[str, Any]] = {
    sglang.ATTENTION: {
        "flash_mla_with_kvcache_entrypoint": attention,
        "hip_attention_needs_head_pad": needs_padded_heads,
    },
    sglang.INDEXER: {sglang.SCORES: scores},
}
ENGINE = Engine("sglang", sglang.RELEASES, _FUNCTIONS, sglang.MENTIONED)


def install() -> None:
    """Arrange to replace each module's functions once it is imported."""
    if is_served(ENGINE):
        for module, functions in _FUNCTIONS.items():
            imports.after_import(module, functools.partial(replace, module, functions))
