"""Choose the op for a call in flash-attention's layouts, and return its output and LSE.

`keywords` is a result of `options.op_keywords`. The LSE is None unless it is asked for. It has
the op's values in flash-attention's shape: [B, H, Tq], or [H, total] for packed sequences.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchattn_ops.common.qkv import check_sizes
from torchattn_ops.core._compat.tracing import certainly, holds
from torchattn_ops.core.checks import INDEX_DTYPES, check_tensor
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.stand_ins.precision import precision_for, run_op
from torchattn_ops.ops import (
    paged_attention,
    paged_attention_with_lse,
    sage,
    sage_varlen,
    sage_varlen_with_lse,
    sage_with_lse,
)
from torchattn_ops.sdpa.call import SdpaCall
from torchattn_ops.sdpa.refusal import present

Attended = tuple[Tensor, Tensor | None]
_MOST_DECODED = 8  # queries in a sequence; so few cannot fill a GPU unless the keys are split


def _is_decoding(q: Tensor, k: Tensor, v: Tensor, queries: int, keys: int) -> bool:
    """Whether `paged_attention`, which splits the keys but has no backward, suits the call."""
    is_short = holds(queries <= _MOST_DECODED) and holds(queries < keys)
    return is_short and not present(SdpaCall(q, k, v, None)).training


def cached(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    keywords: dict[str, Any],
    with_lse: bool,
    **tensors: Tensor | None,
) -> Attended:
    """Attend over a cache. `tensors` are `paged_attention`'s optional ones."""
    args = q, k_cache, v_cache, lengths
    if not with_lse:
        return run_op(paged_attention, *args, **tensors, **keywords), None
    out, lse = run_op(paged_attention_with_lse, *args, **tensors, **keywords)
    return out, lse.transpose(-1, -2)


def batched(q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any], with_lse: bool) -> Attended:
    """Attend over [B, T, H, D]."""
    if _is_decoding(q, k, v, q.shape[1], k.shape[1]):
        check_sizes(q, k, v, "NHD")  # the op's own error would speak of caches
        lengths = torch.full(q.shape[:1], k.shape[1], dtype=torch.int32, device=q.device)
        return cached(q, k, v, lengths, keywords, with_lse)
    precision = precision_for(q, k, v, is_causal=keywords["is_causal"], window=keywords["window"])
    keywords = {**keywords, "precision": precision, "align": "lower_right", "tensor_layout": "NHD"}
    if not with_lse:
        return run_op(sage, q, k, v, **keywords), None
    return run_op(sage_with_lse, q, k, v, **keywords)


def _cached_keys(
    k: Tensor,
    v: Tensor,
    cu_seqlens_k: Tensor,
    block_table: Tensor | None,
    leftpad_k: Tensor | None,
    seqused_k: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return `paged_attention`'s caches, lengths and starts, for pages or for packed keys."""
    sequences = cu_seqlens_k.shape[0] - 1
    for name, given in (("leftpad_k", leftpad_k), ("seqused_k", seqused_k)):
        if given is not None and (given.ndim != 1 or certainly(given.shape[0] != sequences)):
            raise ArgumentError(
                f"{name} must have one entry for each of the {sequences} sequences, got shape "
                f"{tuple(given.shape)}"
            )
    if block_table is not None:
        return k, v, cu_seqlens_k.diff() if seqused_k is None else seqused_k, leftpad_k
    # Each sequence's cache is the whole pack, less its start.
    firsts = cu_seqlens_k[:-1]
    ends = cu_seqlens_k[1:] if seqused_k is None else firsts + seqused_k
    k, v = k.expand(sequences, *k.shape), v.expand(sequences, *v.shape)
    return k, v, ends, firsts if leftpad_k is None else firsts + leftpad_k


def packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    longest: tuple[int, int],
    block_table: Tensor | None,
    keywords: dict[str, Any],
    with_lse: bool,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> Attended:
    """Attend over [total, H, D]. With `block_table`, k and v are the pages of a cache."""
    check_tensor("cu_seqlens_k", cu_seqlens_k, "[sequences + 1]", 1, INDEX_DTYPES, q)
    is_cut = leftpad_k is not None or seqused_k is not None
    if block_table is not None or is_cut or _is_decoding(q, k, v, *longest):
        if block_table is None:
            check_sizes(q, k, v, "THD")
        k, v, lengths, starts = _cached_keys(k, v, cu_seqlens_k, block_table, leftpad_k, seqused_k)
        tensors = {"block_table": block_table, "cu_seqlens_q": cu_seqlens_q, "cache_starts": starts}
        return cached(q, k, v, lengths, keywords, with_lse, **tensors)
    precision = precision_for(
        q, k, v, is_causal=keywords["is_causal"], window=keywords["window"], longest=longest
    )
    args = q, k, v, cu_seqlens_q, cu_seqlens_k, *longest
    keywords = {**keywords, "precision": precision, "align": "lower_right"}
    if not with_lse:
        return run_op(sage_varlen, *args, **keywords), None
    return run_op(sage_varlen_with_lse, *args, **keywords)
