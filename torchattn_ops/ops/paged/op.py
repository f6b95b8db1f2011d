"""The ops paged_attention, paged_attention_with_lse and append_to_cache.

Each function's signature is its op's schema.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.core.checks import FLOAT_DTYPES, plain
from torchattn_ops.core.registry import define_op, non_default_options
from torchattn_ops.core.spec import Dtypes, OpSpec, Splits, cast_nothing
from torchattn_ops.ops.paged.spec import AppendCall, PagedCall


def paged_attention(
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
    window: Sequence[int] | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """Unquantised attention of each sequence's last tokens over its KV cache, read in place.

    Args:
        q: [B, Tq, H, D], or with `cu_seqlens_q` packed as [total, H, D].
        k_cache, v_cache: [B, capacity, KV heads, D], or with `block_table`
            [pages, page_size, KV heads, D]. Any strides will do.
        cache_lengths: [B], the keys of each sequence, with those of the queries. It is read on the
            device, and clamped to the capacity. Query i stands at position `i + length - Tq`.
        block_table: [B, n], each sequence's pages. The keys of a page out of range are skipped.
        attn_sink: [H], the logit of one more key, whose value is zero.
        cu_seqlens_q: [B + 1]; sequence i has the rows from entry i up to entry i + 1.
        cache_starts: [B]; the keys before these positions are hidden, as left padding is.
        is_causal, window, softcap, scale, backend: as for `sage`.

    Returns:
        A tensor with q's dtype and order in memory. A row with no visible key is zero.
    """
    args = q, k_cache, v_cache, cache_lengths, block_table, attn_sink, cu_seqlens_q, cache_starts
    options = non_default_options(
        "paged_attention",
        is_causal=is_causal,
        window=window,
        softcap=plain(softcap),
        scale=plain(scale),
        backend=backend,
    )
    return torch.ops.rocmattn.paged_attention.default(*args, **options)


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
    window: Sequence[int] | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`paged_attention`, and each row's log-sum-exp, as fp32 [B, Tq, H] or [total, H].

    It leaves `attn_sink` out, and is -inf where no key is visible.
    """
    args = q, k_cache, v_cache, cache_lengths, block_table, attn_sink, cu_seqlens_q, cache_starts
    options = non_default_options(
        "paged_attention_with_lse",
        is_causal=is_causal,
        window=window,
        softcap=plain(softcap),
        scale=plain(scale),
        backend=backend,
    )
    return torch.ops.rocmattn.paged_attention_with_lse.default(*args, **options)


def append_to_cache(
    cache: Tensor,
    rows: Tensor,
    cache_lengths: Tensor,
    block_table: Tensor | None = None,
    *,
    backend: str = "auto",
) -> None:
    """Write new keys or values behind those that a cache of `paged_attention` holds, in place.

    Args:
        cache, block_table: as for `paged_attention`.
        rows: [B, T, KV heads, D], in the cache's dtype.
        cache_lengths: [B], the lengths before the call, which does not change them. Row t goes to
            position `length + t`. One that has no place in the cache is skipped.
        backend: as for `sage`.
    """
    options = non_default_options("append_to_cache", backend=backend)
    torch.ops.rocmattn.append_to_cache.default(cache, rows, cache_lengths, block_table, **options)


def _autocast(args: Sequence[Any], dtype: torch.dtype) -> Dtypes:
    """Casting a cache would copy it, so compute in its dtype. Only the result is cast.

    Caches of two dtypes are cast as SDPA's inputs are. A model that ran under autocast has such a
    pair, because its rotary embedding makes the keys fp32.
    """
    q, k, v, *others = args
    if not all(x.dtype in FLOAT_DTYPES for x in (q, k, v)):
        return cast_nothing(args, dtype)
    return [k.dtype if k.dtype == v.dtype else dtype] * 3 + [None] * len(others)


def _layout(arguments: Mapping[str, Any]) -> str:
    if arguments.get("cu_seqlens_q") is not None:
        return "packed"
    return "plain" if arguments.get("block_table") is None else "paged"


def _splits(name: str, tensor: Tensor, layout: str) -> Splits:
    """Any sequence may have any page, so the batch does not split a paged cache."""
    is_shared = name == "attn_sink" or (layout == "paged" and name.endswith("cache"))
    batch = {} if is_shared or layout == "packed" else {"batch": 0}
    if name in ("cache_lengths", "block_table", "cu_seqlens_q", "cache_starts"):
        return batch
    dim = tensor.ndim - (1 if name in ("attn_sink", "lse") else 2)
    return batch | ({"heads": dim} if tensor.shape[dim] > 1 else {})


_PAGED = define_op(
    OpSpec(
        name="paged_attention",
        function=paged_attention,
        call=PagedCall,
        splits=_splits,
        layout_of=_layout,
        autocast=_autocast,
    )
)
define_op(
    dataclasses.replace(
        _PAGED,
        name="paged_attention_with_lse",
        function=paged_attention_with_lse,
        results=("out", "lse"),
    )
)
define_op(
    OpSpec(
        name="append_to_cache",
        function=append_to_cache,
        call=AppendCall,
        results=(),
        schema_types={"cache": "Tensor(a!)"},
        splits=_splits,
        layout_of=_layout,
        autocast=cast_nothing,
        attends_over_tokens=False,
    )
)
