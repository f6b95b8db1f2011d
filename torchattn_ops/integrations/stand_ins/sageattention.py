"""The functions of the `sageattention` package, with the signatures of its version 2.2.

Arguments that choose among that package's kernels are accepted and have no effect. Results are
contiguous, as they are there. `attn_mask` is a named parameter because ComfyUI looks for one.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.core._compat.tracing import run_while_tracing
from torchattn_ops.core.checks import check_choice, plain
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.reports import warn_once
from torchattn_ops.core.target import target_of
from torchattn_ops.ops import sage, sage_varlen, sage_with_lse

__all__ = [
    "GFX12_NATIVE_ENABLED",
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_qk_int8_pv_gfx12_native",
    "sageattn_varlen",
]
__torchattn_ops_stand_in__ = True

GFX12_NATIVE_ENABLED = True  # programs check it before calling sageattn_qk_int8_pv_gfx12_native

Output = Tensor | tuple[Tensor, Tensor]
_WITHOUT_EFFECT = (
    "quantization_backend", "qk_quant_gran", "pv_accum_dtype", "smooth_v", "enable_gqa",
    "deterministic",
)  # fmt: skip
_SCALES = ("scale", "softmax_scale")
# Patterns for the names of other attention functions' options that would change the result, each
# with the values that turn such an option off. The first pattern that matches counts.
_OFF, _UNLIMITED = (0,), (-1, (-1, -1), [-1, -1], (None, None))
_CHANGE_THE_RESULT: dict[str, tuple[Any, ...]] = {
    "sliding": (0, *_UNLIMITED), "window": _UNLIMITED, "scal": (1,),
    "tensor_layout": ("NHD",), "layout": (), "cap$|capping": _OFF, "attention_chunk": _OFF,
    "dropout": _OFF, "causal": _OFF, "^return_": _OFF, "alibi|sink|mask|bias|rope|rotary": _OFF,
    "lens$|lengths$|seqused|temperature": (),
}  # fmt: skip
_CAUSAL_IS_UNCLEAR = (
    "causal is flash-attention's word for a mask that is aligned to the last key, which the "
    "sageattention stand-in honours only with as many queries as keys; pass is_causal for one "
    "that is aligned to the first, or an attn_mask"
)


@run_while_tracing
def _harmless_values(name: str) -> tuple[Any, ...] | None:
    """Return the values that turn this option off, or None if the option is unknown."""
    return next((fine for word, fine in _CHANGE_THE_RESULT.items() if re.search(word, name)), None)


def _causal_and_scale(
    is_causal: bool, sm_scale: float | None, others: dict[str, Any]
) -> dict[str, Any]:
    """Return `is_causal` and `scale` for the op, and check the call's other keywords.

    Programs also pass the keywords of SDPA and of flash-attention.
    """
    named = {"sm_scale": sm_scale, **{name: others.get(name) for name in _SCALES}}
    scales = {name: plain(value) for name, value in named.items() if value is not None}
    scale = next(iter(scales.values()), None)
    if any(other != scale for other in scales.values()):
        raise ArgumentError(f"the scales {scales} disagree; pass only one")
    for name, value in others.items():
        if value is None or name in (*_WITHOUT_EFFECT, *_SCALES, "causal"):
            continue
        value, harmless = plain(value), _harmless_values(name)
        is_data = hasattr(value, "shape") or callable(value)  # such as a bias, or a score_mod
        if is_data or (harmless is not None and value not in harmless):
            raise ArgumentError(
                f"{name} would change the result, and the sageattention stand-in cannot honour it; "
                "leave it out, or pass its effect as attn_mask, is_causal or sm_scale of sageattn"
            )
        if harmless is None:
            warn_once(f"the sageattention stand-in ignores the unknown argument {name!r}")
    return {"is_causal": bool(is_causal or others.get("causal")), "scale": scale}


@run_while_tracing
def _is_rdna4(device: torch.device) -> bool:
    return target_of(device).family == "rdna4"


def _attend(
    precision: str,
    qkv: tuple[Tensor, Tensor, Tensor],
    tensor_layout: str,
    is_causal: bool,
    attn_mask: Tensor | None,
    sm_scale: float | None,
    smooth_k: bool,
    return_lse: bool,
    others: dict[str, Any],
) -> Output:
    if not isinstance(tensor_layout, str):
        raise ArgumentError(
            "tensor_layout, the fourth argument, must be 'HND' or 'NHD', got "
            f"{type(tensor_layout).__name__}; pass attn_mask by name"
        )
    tokens = 1 if tensor_layout == "NHD" else 2
    if others.get("causal") and qkv[0].shape[tokens] != qkv[1].shape[tokens]:
        raise ArgumentError(_CAUSAL_IS_UNCLEAR)
    options = _causal_and_scale(is_causal, sm_scale, others)
    options.update(precision=precision, tensor_layout=tensor_layout, smooth_k=bool(smooth_k))
    if not return_lse:
        return sage(*qkv, attn_mask, **options).contiguous()
    out, lse = sage_with_lse(*qkv, attn_mask, **options)
    return out.contiguous(), lse


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Output:
    """`sage` at the GPU's fastest precision.

    As in SageAttention 2.2, K is smoothed whatever `smooth_k` says. ComfyUI always passes False.
    """
    return _attend(
        "auto", (q, k, v), tensor_layout, is_causal, attn_mask, sm_scale, True, return_lse, kwargs
    )


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Output:
    """`sage` with INT8 QK and 16-bit PV, but on RDNA4 at the fastest precision.

    LightX2V picks this function for NVIDIA's capability 12.0, which RDNA4 reports too.
    """
    qkv, precision = (q, k, v), "auto" if _is_rdna4(q.device) else "int8"
    return _attend(
        precision, qkv, tensor_layout, is_causal, attn_mask, sm_scale, smooth_k, return_lse, kwargs
    )


def sageattn_qk_int8_pv_fp16_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **kwargs: Any,
) -> Output:
    """`sage` with INT8 QK and 16-bit PV."""
    qkv = q, k, v
    return _attend(
        "int8", qkv, tensor_layout, is_causal, attn_mask, sm_scale, smooth_k, return_lse, kwargs
    )


def sageattn_qk_int8_pv_fp8_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp16",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **kwargs: Any,
) -> Output:
    """`sage` at the GPU's fastest precision, so FP8 only where the GPU has it."""
    qkv = q, k, v
    return _attend(
        "auto", qkv, tensor_layout, is_causal, attn_mask, sm_scale, smooth_k, return_lse, kwargs
    )


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **kwargs: Any,
) -> Output:
    """`sage` at the GPU's fastest precision, so FP8 only where the GPU has it."""
    qkv = q, k, v
    return _attend(
        "auto", qkv, tensor_layout, is_causal, attn_mask, sm_scale, smooth_k, return_lse, kwargs
    )


def sageattn_qk_int8_pv_gfx12_native(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_warp",
    sm_scale: float | None = None,
    pv_accum_dtype: str | None = None,
    value_dtype: str = "fp8",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **kwargs: Any,
) -> Output:
    """The RDNA4 port's function: `sage` with 16-bit PV for "fp16", or else at its fastest."""
    check_choice("value_dtype", value_dtype, ("fp8", "fp16", "auto"))
    qkv, precision = (q, k, v), "int8" if value_dtype == "fp16" else "auto"
    return _attend(
        precision, qkv, tensor_layout, is_causal, attn_mask, sm_scale, smooth_k, return_lse, kwargs
    )


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Tensor:
    """`sage_varlen` with INT8 QK and 16-bit PV."""
    if kwargs.get("attn_mask") is not None:
        raise ArgumentError("sageattn_varlen takes no attn_mask; use sageattn on padded sequences")
    if kwargs.get("causal") and cu_seqlens_q is not cu_seqlens_k:
        raise ArgumentError(_CAUSAL_IS_UNCLEAR)
    options = _causal_and_scale(is_causal, sm_scale, kwargs)
    options.update(precision="int8", smooth_k=bool(smooth_k))
    longest = int(max_seqlen_q), int(max_seqlen_k)
    return sage_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, *longest, **options).contiguous()
