"""The ops sage, sage_with_lse and sage_varlen."""

from __future__ import annotations

import dataclasses
import functools

import torch
from torch import Tensor

from .._compat.shapes import certainly
from ..calls import SageCall
from ..errors import ArgumentError
from ..scalars import plain
from .checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    MAX_TOKENS,
    check_choice,
    check_qkv,
    check_tensor,
    checked_scale,
)
from .library import define_op
from .spec import OpSpec, Splits, batch_and_heads

MAX_SEQUENCES = 2**18


def _check_mask(mask: Tensor, q: Tensor, k: Tensor, layout: str) -> None:
    batch, first, second, _ = q.shape
    full = (
        (batch, first, second, k.shape[2])
        if layout == "HND"
        else (batch, second, first, k.shape[1])
    )
    misfit = mask.ndim > 4
    for size, wanted in zip(reversed(mask.shape), reversed(full), strict=False):
        misfit = misfit or certainly((size != 1) & (size != wanted))
    if misfit:
        raise ArgumentError(
            f"attn_mask must broadcast to [B, H, Tq, Tk] = {full}, got shape {tuple(mask.shape)}"
        )
    check_tensor("attn_mask", mask, "", mask.ndim, (torch.bool, *FLOAT_DTYPES), q)


def _prepare(
    op: str,
    with_lse: bool,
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
) -> SageCall:
    check_choice("tensor_layout", tensor_layout, ("HND", "NHD"))
    check_qkv(q, k, v, tensor_layout, precision, backend)
    if attn_mask is not None:
        _check_mask(attn_mask, q, k, tensor_layout)
    scale = checked_scale("scale", scale, q.shape[-1])
    return SageCall(
        op, q, k, v, layout=tensor_layout, scale=scale, precision=precision, is_causal=is_causal,
        smooth_k=smooth_k, mask=attn_mask, with_lse=with_lse,
    )  # fmt: skip


def _prepare_varlen(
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
) -> SageCall:
    check_qkv(q, k, v, "THD", precision, backend)
    check_tensor("cu_seqlens_q", cu_seqlens_q, "[sequences + 1]", 1, INDEX_DTYPES, q)
    check_tensor("cu_seqlens_k", cu_seqlens_k, "[sequences + 1]", 1, INDEX_DTYPES, q)
    count, count_k = cu_seqlens_q.shape[0], cu_seqlens_k.shape[0]
    if certainly((count != count_k) | (count < 1) | (count > MAX_SEQUENCES + 1)):
        raise ArgumentError(
            "cu_seqlens_q and cu_seqlens_k must both have one entry more than there are "
            f"sequences (at most {MAX_SEQUENCES}), got {count} and {count_k} entries"
        )
    for name, value in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        if certainly((value < 0) | (value > MAX_TOKENS)):
            raise ArgumentError(f"{name} must be between 0 and {MAX_TOKENS}, got {value}")
    scale = checked_scale("scale", scale, q.shape[-1])
    return SageCall(
        "sage_varlen", q, k, v, layout="THD", scale=scale, precision=precision, is_causal=is_causal,
        smooth_k=smooth_k, cu_seqlens=(cu_seqlens_q, cu_seqlens_k),
    )  # fmt: skip


def _varlen_splits(name: str, tensor: Tensor, layout: str) -> Splits:
    return {} if name.startswith("cu_seqlens") or tensor.shape[1] == 1 else {"heads": 1}


SAGE = define_op(
    OpSpec(
        name="sage",
        arguments="Tensor q, Tensor k, Tensor v, Tensor? attn_mask=None, *, bool is_causal=False, "
        'float? scale=None, str tensor_layout="HND", bool smooth_k=True, str precision="auto", '
        'str backend="auto"',
        prepare=functools.partial(_prepare, "sage", False),
        splits=batch_and_heads,
        packages=("aiter", "sageattention"),
    )
)
define_op(
    dataclasses.replace(
        SAGE,
        name="sage_with_lse",
        results=("out", "lse"),
        prepare=functools.partial(_prepare, "sage_with_lse", True),
    )
)
define_op(
    dataclasses.replace(
        SAGE,
        name="sage_varlen",
        arguments="Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
        "SymInt max_seqlen_q, SymInt max_seqlen_k, *, bool is_causal=False, float? scale=None, "
        'bool smooth_k=True, str precision="auto", str backend="auto"',
        prepare=_prepare_varlen,
        splits=_varlen_splits,
    )
)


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
    return torch.ops.rocmattn.sage.default(
        q, k, v, attn_mask, is_causal=is_causal, scale=plain(scale), tensor_layout=tensor_layout,
        smooth_k=smooth_k, precision=precision, backend=backend,
    )  # fmt: skip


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
    result = torch.ops.rocmattn.sage_with_lse.default(
        q, k, v, attn_mask, is_causal=is_causal, scale=plain(scale), tensor_layout=tensor_layout,
        smooth_k=smooth_k, precision=precision, backend=backend,
    )  # fmt: skip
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
    return torch.ops.rocmattn.sage_varlen.default(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, is_causal=is_causal,
        scale=plain(scale), smooth_k=smooth_k, precision=precision, backend=backend,
    )  # fmt: skip
