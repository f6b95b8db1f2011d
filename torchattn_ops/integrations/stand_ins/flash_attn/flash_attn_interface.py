"""`flash_attn.flash_attn_interface`: flash-attention 2's attention functions.

They align causal masks and windows to the last key. `deterministic` has no effect, because the
ops' gradients always are. With `return_attn_probs`, they return the output, the LSE, and an object
that raises an error if it is used.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torchattn_ops.core.checks import FLOAT_DTYPES, check_tensor
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.stand_ins.flash_attn import routes
from torchattn_ops.integrations.stand_ins.flash_attn.kvcache import flash_attn_with_kvcache
from torchattn_ops.integrations.stand_ins.flash_attn.options import (
    flash_lse,
    longest_length,
    op_keywords,
)
from torchattn_ops.integrations.stand_ins.flash_attn.private import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
    _wrapped_flash_attn_backward,
    _wrapped_flash_attn_forward,
    _wrapped_flash_attn_varlen_backward,
    _wrapped_flash_attn_varlen_forward,
)
from torchattn_ops.integrations.stand_ins.flash_attn.probabilities import (
    NO_PROBABILITIES,
    refuse_probabilities,
)

__all__ = [
    "USE_TRITON_ROCM",
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_get_block_size_n",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

USE_TRITON_ROCM = False  # the stand-in follows the CUDA build, on every GPU
_get_block_size_n = refuse_probabilities  # its one use is to decode them

Output = Tensor | tuple[Tensor, Tensor, Any]


def _output(out: Tensor, lse: Tensor | None) -> Output:
    return out if lse is None else (out, flash_lse(lse), NO_PROBABILITIES)


def _unpack(name: str, x: Tensor, tokens: str, rank: int) -> tuple[Tensor, ...]:
    """Split "qkv" or "kv" into one tensor for each letter."""
    if x.ndim != rank or x.shape[-3] != len(name):
        raise ArgumentError(f"{name} must be [{tokens}, {len(name)}, H, D], got {list(x.shape)}")
    return x.unbind(-3)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Output:
    """Attention over [B, T, H, D]. The LSE is [B, H, Tq]."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, "[B, T, H, D]", 4, FLOAT_DTYPES, q)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    keywords = op_keywords(*options, keys=k.shape[1])
    return _output(*routes.batched(q, k, v, keywords, return_attn_probs))


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Output:
    """`flash_attn_func` on kv [B, T, 2, H, D]."""
    k, v = _unpack("kv", kv, "B, T", 5)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *options, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Output:
    """`flash_attn_func` on [B, T, 3, H, D]."""
    q, k, v = _unpack("qkv", qkv, "B, T", 5)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *options, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Output:
    """Attention over sequences packed as [total, H, D]. The LSE is [H, total].

    With `block_table`, k and v are [pages, page_size, KV heads, D], and there is no backward.
    """
    check_tensor("q", q, "[total, H, D]", 3, FLOAT_DTYPES, q)
    form, rank = ("[total, H, D]", 3) if block_table is None else ("[pages, page_size, H, D]", 4)
    for name, x in (("k", k), ("v", v)):
        check_tensor(name, x, form, rank, FLOAT_DTYPES, q)
    keys = k.shape[0] if block_table is None else k.shape[1] * block_table.shape[-1]
    longest = longest_length(max_seqlen_q, q.shape[0]), longest_length(max_seqlen_k, keys)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    keywords = op_keywords(*options, keys=longest[1])
    sequences = cu_seqlens_q, cu_seqlens_k, longest, block_table
    return _output(*routes.packed(q, k, v, *sequences, keywords, return_attn_probs))


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Output:
    """`flash_attn_varlen_func` on kv [total, 2, H, D]."""
    k, v = _unpack("kv", kv, "total", 4)
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    args = q, k, v, *sequences, *options, deterministic, return_attn_probs
    return flash_attn_varlen_func(*args)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Output:
    """`flash_attn_varlen_func` on [total, 3, H, D]."""
    q, k, v = _unpack("qkv", qkv, "total", 4)
    sequences = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    args = q, k, v, *sequences, *options, deterministic, return_attn_probs
    return flash_attn_varlen_func(*args)
