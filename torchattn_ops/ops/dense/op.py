"""The ops sage and sage_varlen, also with the LSE. A function's signature is its op's schema."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.common.qkv import batch_and_heads
from torchattn_ops.core.checks import plain
from torchattn_ops.core.registry import define_op, non_default_options
from torchattn_ops.core.spec import Dtypes, OpSpec, Splits, cast_like_sdpa
from torchattn_ops.ops.dense.spec import SageBackwardCall, SageCall


def sage(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    attn_sink: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    tensor_layout: str = "HND",
    smooth_k: bool = True,
    precision: str = "auto",
    backend: str = "auto",
    window: Sequence[int] | None = None,
    align: str = "upper_left",
    softcap: float | None = None,
) -> Tensor:
    """SageAttention: the result of `F.scaled_dot_product_attention`, up to quantisation.

    Args:
        q, k, v: fp16, bf16 or fp32, with any strides. The heads of k and v must divide q's.
        attn_mask: boolean (True is visible) or additive; broadcasts to [B, H, Tq, Tk].
        attn_sink: [H], the logit of one more key, whose value is zero.
        is_causal: a query sees the keys up to its position. It combines with `attn_mask`.
        scale: multiplies the logits; the default is `D ** -0.5`.
        tensor_layout: "HND" for [B, H, T, D], "NHD" for [B, T, H, D].
        smooth_k: subtract K's mean over tokens before quantising it.
        precision: "full", "int8", "int8_int8", "int8_fp8", or "auto" for the target's fastest.
        backend: "auto", or a backend's name; that one raises if it cannot serve the call.
        window: (left, right): a query sees the keys from `position - left` to `position + right`.
            -1 is no limit.
        align: query i stands at position i, or with "lower_right" at `i + Tk - Tq`.
        softcap: c turns a scaled logit x into `c * tanh(x / c)`, before the mask.

    Returns:
        A tensor with q's dtype and order in memory. A row with no visible key is zero.
    """
    options = non_default_options(
        "sage",
        is_causal=is_causal,
        scale=plain(scale),
        tensor_layout=tensor_layout,
        smooth_k=smooth_k,
        precision=precision,
        backend=backend,
        window=window,
        align=align,
        softcap=plain(softcap),
    )
    return torch.ops.rocmattn.sage.default(q, k, v, attn_mask, attn_sink, **options)


def sage_with_lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    attn_sink: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    tensor_layout: str = "HND",
    smooth_k: bool = True,
    precision: str = "auto",
    backend: str = "auto",
    window: Sequence[int] | None = None,
    align: str = "upper_left",
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`sage`, and each row's log-sum-exp: fp32 [B, H, Tq], -inf where no key is visible.

    It leaves `attn_sink` out.
    """
    options = non_default_options(
        "sage_with_lse",
        is_causal=is_causal,
        scale=plain(scale),
        tensor_layout=tensor_layout,
        smooth_k=smooth_k,
        precision=precision,
        backend=backend,
        window=window,
        align=align,
        softcap=plain(softcap),
    )
    result = torch.ops.rocmattn.sage_with_lse.default(q, k, v, attn_mask, attn_sink, **options)
    return result[0], result[1]


def sage_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    attn_sink: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    smooth_k: bool = True,
    precision: str = "auto",
    backend: str = "auto",
    window: Sequence[int] | None = None,
    align: str = "upper_left",
    softcap: float | None = None,
) -> Tensor:
    """`sage` over sequences packed as [total, H, D].

    Sequence i owns rows `cu_seqlens[i]` up to `cu_seqlens[i + 1]`. Output rows that belong to
    no sequence are zero. The result does not depend on `max_seqlen_q` and `max_seqlen_k`.
    """
    args = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, attn_sink
    options = non_default_options(
        "sage_varlen",
        is_causal=is_causal,
        scale=plain(scale),
        smooth_k=smooth_k,
        precision=precision,
        backend=backend,
        window=window,
        align=align,
        softcap=plain(softcap),
    )
    return torch.ops.rocmattn.sage_varlen.default(*args, **options)


def sage_varlen_with_lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    attn_sink: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    smooth_k: bool = True,
    precision: str = "auto",
    backend: str = "auto",
    window: Sequence[int] | None = None,
    align: str = "upper_left",
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`sage_varlen`, and each row's log-sum-exp: fp32 [H, total], -inf where no key is visible.

    It leaves `attn_sink` out.
    """
    args = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, attn_sink
    options = non_default_options(
        "sage_varlen_with_lse",
        is_causal=is_causal,
        scale=plain(scale),
        smooth_k=smooth_k,
        precision=precision,
        backend=backend,
        window=window,
        align=align,
        softcap=plain(softcap),
    )
    result = torch.ops.rocmattn.sage_varlen_with_lse.default(*args, **options)
    return result[0], result[1]


def _varlen_splits(name: str, tensor: Tensor, layout: str) -> Splits:
    dim = 0 if name in ("attn_sink", "lse") else 1
    return {} if name.startswith("cu_seqlens") or tensor.shape[dim] == 1 else {"heads": dim}


def _autocast(args: Sequence[Any], dtype: torch.dtype) -> Dtypes:
    """Cast as SDPA does, but leave `attn_sink` its digits."""
    return cast_like_sdpa(args[:4], dtype) + [None] * (len(args) - 4)


SAGE = define_op(
    OpSpec(
        name="sage",
        function=sage,
        call=SageCall,
        backward_call=SageBackwardCall,
        splits=batch_and_heads,
        autocast=_autocast,
        packages=("aiter", "sageattention"),
        stands_for_sdpa=True,
    )
)
define_op(
    dataclasses.replace(SAGE, name="sage_with_lse", function=sage_with_lse, results=("out", "lse"))
)
_VARLEN = define_op(
    dataclasses.replace(
        SAGE,
        name="sage_varlen",
        function=sage_varlen,
        fixed={"tensor_layout": "THD"},
        splits=_varlen_splits,
        stands_for_sdpa=False,
    )
)
define_op(
    dataclasses.replace(
        _VARLEN, name="sage_varlen_with_lse", function=sage_varlen_with_lse, results=("out", "lse")
    )
)
