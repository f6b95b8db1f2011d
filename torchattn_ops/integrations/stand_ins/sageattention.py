"""The functions of the `sageattention` package, with the signatures of its version 2.2.

Arguments that choose among that package's kernels are accepted and have no effect. Results are
contiguous, as they are there. `attn_mask` is a named parameter because ComfyUI looks for one.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor

from ..._compat.torch import run_while_tracing
from ...dispatch.reports import warn_once
from ...errors import ArgumentError
from ...ops import sage, sage_varlen, sage_with_lse
from ...scalars import plain
from ...target import target_of

__all__ = [
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]
__torchattn_ops_stand_in__ = True

Output = Tensor | tuple[Tensor, Tensor]
_WITHOUT_EFFECT = (
    "quantization_backend", "qk_quant_gran", "pv_accum_dtype", "smooth_v", "enable_gqa",
)  # fmt: skip
# Words in the names of other attention functions' options that would change the result, each with
# the values that do not. The first that is found counts.
_OFF, _UNLIMITED = (0,), (-1, (-1, -1), [-1, -1], (None, None))
_CHANGE_THE_RESULT: dict[str, tuple[Any, ...]] = {
    "sliding": (0, *_UNLIMITED), "window": _UNLIMITED, "softmax_scale": (), "scal": (1,),
    "tensor_layout": ("NHD",), "layout": (), "cap$|capping": _OFF, "attention_chunk": _OFF,
    "dropout": _OFF, "causal": _OFF, "^return_": _OFF, "alibi|sink|mask|bias|rope|rotary": _OFF,
    "lens$|lengths$|seqused|temperature": (),
}  # fmt: skip


@run_while_tracing
def _harmless_values(name: str) -> tuple[Any, ...] | None:
    """None if nothing is known of the option."""
    return next((fine for word, fine in _CHANGE_THE_RESULT.items() if re.search(word, name)), None)


def _scale(sm_scale: float | None, others: dict[str, Any]) -> float | None:
    """Check the other keywords. Programs put these functions in SDPA's place, so they pass its."""
    scale, sm_scale = plain(others.get("scale")), plain(sm_scale)
    if scale is not None and sm_scale is not None and scale != sm_scale:
        raise ArgumentError(f"scale={scale} and sm_scale={sm_scale} disagree; pass only one")
    for name, value in others.items():
        if value is None or name in (*_WITHOUT_EFFECT, "scale"):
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
    return sm_scale if scale is None else scale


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
    options: dict[str, Any] = {
        "is_causal": bool(is_causal), "scale": _scale(sm_scale, others), "precision": precision,
        "tensor_layout": tensor_layout, "smooth_k": bool(smooth_k),
    }  # fmt: skip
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
    """`sage` at the GPU's fastest precision."""
    return _attend(
        "auto", (q, k, v), tensor_layout, is_causal, attn_mask, sm_scale, smooth_k, return_lse,
        kwargs,
    )  # fmt: skip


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
    return _attend(
        "auto" if _is_rdna4(q.device) else "int8", (q, k, v), tensor_layout, is_causal, attn_mask,
        sm_scale, smooth_k, return_lse, kwargs,
    )  # fmt: skip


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
    return _attend(
        "int8", (q, k, v), tensor_layout, is_causal, attn_mask, sm_scale, smooth_k, return_lse,
        kwargs,
    )  # fmt: skip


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
    return _attend(
        "auto", (q, k, v), tensor_layout, is_causal, attn_mask, sm_scale, smooth_k, return_lse,
        kwargs,
    )  # fmt: skip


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
    return _attend(
        "auto", (q, k, v), tensor_layout, is_causal, attn_mask, sm_scale, smooth_k, return_lse,
        kwargs,
    )  # fmt: skip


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
    return sage_varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k),
        is_causal=bool(is_causal), scale=_scale(sm_scale, kwargs), smooth_k=bool(smooth_k),
        precision="int8",
    ).contiguous()  # fmt: skip
