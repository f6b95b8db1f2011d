"""The ops sage, sage_with_lse and sage_varlen. Each function's signature is its op's schema."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from torchattn_ops.common.qkv import batch_and_heads
from torchattn_ops.core.checks import plain
from torchattn_ops.core.registry import define_op, non_default_options
from torchattn_ops.core.spec import OpSpec, Splits
from torchattn_ops.ops.dense.spec import SageCall


def sage(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    tensor_layout: str = "HND",
    smooth_k: bool = True,
    precision: str = "auto",
    backend: str = "auto",
) -> Tensor:
    """SageAttention: the result of `F.scaled_dot_product_attention`, up to quantisation.

    Args:
        q, k, v: fp16, bf16 or fp32, with any strides. The heads of k and v must divide q's.
        attn_mask: boolean (True is visible) or additive; broadcasts to [B, H, Tq, Tk].
        is_causal: query i sees keys 0 to i. It combines with `attn_mask`.
        scale: multiplies the logits; the default is `D ** -0.5`.
        tensor_layout: "HND" for [B, H, T, D], "NHD" for [B, T, H, D].
        smooth_k: subtract K's mean over tokens before quantising it.
        precision: "full", "int8", "int8_int8", "int8_fp8", or "auto" for the target's fastest.
        backend: "auto", or a backend's name; that one raises if it cannot serve the call.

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
    )
    return torch.ops.rocmattn.sage.default(q, k, v, attn_mask, **options)


def sage_with_lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    tensor_layout: str = "HND",
    smooth_k: bool = True,
    precision: str = "auto",
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`sage`, and each row's log-sum-exp: fp32 [B, H, Tq], -inf where no key is visible."""
    options = non_default_options(
        "sage_with_lse",
        is_causal=is_causal,
        scale=plain(scale),
        tensor_layout=tensor_layout,
        smooth_k=smooth_k,
        precision=precision,
        backend=backend,
    )
    result = torch.ops.rocmattn.sage_with_lse.default(q, k, v, attn_mask, **options)
    return result[0], result[1]


def sage_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    smooth_k: bool = True,
    precision: str = "auto",
    backend: str = "auto",
) -> Tensor:
    """`sage` over sequences packed as [total, H, D].

    Sequence i owns rows `cu_seqlens[i]` up to `cu_seqlens[i + 1]`. Output rows that belong to
    no sequence are zero. The result does not depend on `max_seqlen_q` and `max_seqlen_k`.
    """
    args = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = non_default_options(
        "sage_varlen",
        is_causal=is_causal,
        scale=plain(scale),
        smooth_k=smooth_k,
        precision=precision,
        backend=backend,
    )
    return torch.ops.rocmattn.sage_varlen.default(*args, **options)


def _varlen_splits(name: str, tensor: Tensor, layout: str) -> Splits:
    return {} if name.startswith("cu_seqlens") or tensor.shape[1] == 1 else {"heads": 1}


SAGE = define_op(
    OpSpec(
        name="sage",
        function=sage,
        call=SageCall,
        splits=batch_and_heads,
        packages=("aiter", "sageattention"),
        stands_for_sdpa=True,
    )
)
define_op(
    dataclasses.replace(SAGE, name="sage_with_lse", function=sage_with_lse, results=("out", "lse"))
)
define_op(
    OpSpec(
        name="sage_varlen",
        function=sage_varlen,
        call=SageCall,
        fixed={"tensor_layout": "THD"},
        splits=_varlen_splits,
        packages=SAGE.packages,
    )
)
