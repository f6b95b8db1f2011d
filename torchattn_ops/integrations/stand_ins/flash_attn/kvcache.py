"""`flash_attn_with_kvcache`: rotate the new tokens, append them to a cache, and attend over it."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchattn_ops.core._compat.tracing import certainly
from torchattn_ops.core.checks import FLOAT_DTYPES, INDEX_DTYPES, check_tensor
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.registry import specs
from torchattn_ops.integrations.stand_ins.flash_attn import routes
from torchattn_ops.integrations.stand_ins.flash_attn.options import flash_lse, op_keywords
from torchattn_ops.integrations.stand_ins.flash_attn.rotation import check_tables, rotate, rows_at
from torchattn_ops.ops import append_to_cache


def _table(q: Tensor, block_table: Tensor | None, cache_batch_idx: Tensor | None) -> Tensor | None:
    """The ops' block table. A row of a plain cache counts as one page."""
    if cache_batch_idx is None:
        if block_table is not None:
            check_tensor("block_table", block_table, "[B, n]", 2, INDEX_DTYPES, q)
        return block_table
    if block_table is not None:
        raise ArgumentError(
            "cache_batch_idx does not combine with block_table; pass block_table[cache_batch_idx]"
        )
    _check_by_sequence("cache_batch_idx", cache_batch_idx, q)
    return cache_batch_idx[:, None]


def _check_by_sequence(name: str, tensor: Tensor, q: Tensor) -> None:
    check_tensor(name, tensor, "[B]", 1, INDEX_DTYPES, q)
    if certainly(tensor.shape[0] != q.shape[0]):
        raise ArgumentError(
            f"{name} must have an entry for each of q's {q.shape[0]} sequences, got "
            f"{tensor.shape[0]}"
        )


def _lengths(cache_seqlens: int | Tensor | None, q: Tensor, capacity: int, new: int) -> Tensor:
    """Each sequence's length before `new` keys are appended."""
    if isinstance(cache_seqlens, Tensor):
        _check_by_sequence("cache_seqlens", cache_seqlens, q)
        return cache_seqlens
    length = capacity if cache_seqlens is None else cache_seqlens
    if not isinstance(length, (int, torch.SymInt)) or not 0 <= length <= capacity - new:
        raise ArgumentError(
            f"cache_seqlens must be a tensor, or an int from 0 to {capacity - new}, since the "
            f"cache holds {capacity} keys and {new} are appended; got {cache_seqlens!r}"
        )
    return torch.full(q.shape[:1], length, dtype=torch.int32, device=q.device)


def _check_new(q: Tensor, k: Tensor | None, v: Tensor | None) -> None:
    if k is None or v is None:
        raise ArgumentError("appending and rotary embedding need both k and v, the new tokens")
    for name, x in (("k", k), ("v", v)):
        check_tensor(name, x, "[B, new tokens, KV heads, D]", 4, (q.dtype,), q)
    if certainly(k.shape[1] != v.shape[1]):
        raise ArgumentError(f"k has {k.shape[1]} new tokens but v has {v.shape[1]}")


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`append_to_cache` for k and v, if they are given, and then `paged_attention`.

    A call that raises has written nothing. `num_splits` has no effect.
    """
    check_tensor("q", q, "[B, Tq, H, D]", 4, FLOAT_DTYPES, q)
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        check_tensor(name, cache, "[B or pages, tokens, KV heads, D]", 4, (q.dtype,), q)
    table = _table(q, block_table, cache_batch_idx)
    if table is None and k_cache.shape[0] > q.shape[0]:
        k_cache, v_cache = k_cache[: q.shape[0]], v_cache[: q.shape[0]]
    capacity = k_cache.shape[1] * (1 if table is None else table.shape[1])
    keywords = op_keywords(
        0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, keys=capacity
    )
    if cache_leftpad is not None:
        _check_by_sequence("cache_leftpad", cache_leftpad, q)
    tensors = {"block_table": table, "cache_starts": cache_leftpad}
    is_rotated = rotary_cos is not None or rotary_sin is not None
    if k is not None or v is not None or is_rotated:
        _check_new(q, k, v)
    lengths = _lengths(cache_seqlens, q, capacity, 0 if k is None else k.shape[1])

    if k is not None and v is not None:
        if not is_dynamo_compiling():  # there, each op checks its call before the graph runs
            specs["paged_attention"].prepare(q, k_cache, v_cache, lengths, **tensors, **keywords)
            specs["append_to_cache"].prepare(k_cache, k, lengths, table)
            specs["append_to_cache"].prepare(v_cache, v, lengths, table)
        if is_rotated:
            cos, sin = check_tables(rotary_cos, rotary_sin, q, capacity, prefix="rotary_")
            # Queries that see every key all stand at the first new position.
            queries = q.shape[1] if causal or keywords["window"] is not None else 1
            steps = torch.arange(max(queries, k.shape[1]), device=q.device)
            cos, sin = rows_at(cos, sin, lengths[:, None] + steps)
            q = rotate(q, cos[:, :queries], sin[:, :queries], rotary_interleaved)
            k = rotate(k, cos[:, : k.shape[1]], sin[:, : k.shape[1]], rotary_interleaved)
        append_to_cache(k_cache, k, lengths, table)
        append_to_cache(v_cache, v, lengths, table)
        lengths = lengths + k.shape[1]

    out, lse = routes.cached(q, k_cache, v_cache, lengths, keywords, return_softmax_lse, **tensors)
    return out if lse is None else (out, flash_lse(lse))
