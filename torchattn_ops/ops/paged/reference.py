"""The definition of paged attention: gather each sequence's keys, and attend in float64."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.ops.dense.reference import sage_with_lse


def paged_attention_with_lse(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_lengths: Tensor,
    block_table: Tensor | None = None,
    attn_sink: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cache_starts: Tensor | None = None,
    *,
    is_causal: bool = True,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Exact attention and its log-sum-exp. The options are `window`, `softcap` and `scale`."""
    out = q.new_zeros(*q.shape[:-1], v_cache.shape[3], dtype=torch.float64)
    lse = q.new_full(q.shape[:-1], -math.inf, dtype=torch.float64)
    options.update(is_causal=is_causal, tensor_layout="NHD", align="lower_right")
    for b, length in enumerate(cache_lengths.tolist()):
        pages = cache_lengths.new_tensor([b]) if block_table is None else block_table[b]
        exists = (pages >= 0) & (pages < len(k_cache))
        live = exists.repeat_interleave(k_cache.shape[1])[: max(length, 0)]
        live[: 0 if cache_starts is None else max(int(cache_starts[b]), 0)] = False
        k, v = (
            cache[pages * exists].flatten(0, 1)[None, : len(live)].where(live[:, None, None], 0)
            for cache in (k_cache, v_cache)
        )
        rows = b if cu_seqlens_q is None else slice(*cu_seqlens_q[b : b + 2].tolist())
        one, its_lse = sage_with_lse(q[rows][None], k, v, live, attn_sink, **options)
        out[rows], lse[rows] = one[0], its_lse[0].T
    return out, lse


def paged_attention(*args: Any, **kwargs: Any) -> Tensor:
    """The output of `paged_attention_with_lse`."""
    return paged_attention_with_lse(*args, **kwargs)[0]
