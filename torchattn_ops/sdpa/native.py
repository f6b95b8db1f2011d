"""What torch's own SDPA would do with a call: which kernel it runs, and its result's strides.

Without a fused kernel, it holds every logit at once. The answer depends on `sdpa_kernel`.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchattn_ops.core._compat.sdpa import FUSED, ask_outside_tracing, sdpa_kernel_name
from torchattn_ops.core._compat.torch import is_view
from torchattn_ops.core._compat.tracing import certainly, run_while_tracing
from torchattn_ops.sdpa.call import SdpaCall
from torchattn_ops.sdpa.refusal import CallContext
from torchattn_ops.sdpa.tracing import constant, decide

_ANY = 64  # stands for any size but 1

_Outline = tuple[tuple[int, ...], bool, torch.dtype]  # a shape, whether rows are dense, a dtype


def _outline(tensor: Tensor, shape: list[int], dtype: torch.dtype) -> _Outline:
    return tuple(shape), decide(tensor.stride(-1) == 1), dtype


def _small(size: Any) -> int:
    return 1 if certainly(size == 1) else _ANY


def _outlines(call: SdpaCall, dtype: torch.dtype) -> tuple[_Outline, ...]:
    """Describe small tensors whose sizes relate as the call's do, with no guard on a length."""
    q, k, mask = call.query, call.key, call.attn_mask
    queries, keys = _small(q.shape[-2]), _small(k.shape[-2])
    if call.is_causal and not certainly(q.shape[-2] == k.shape[-2]):
        queries = queries if decide(q.shape[-2] == k.shape[-2]) else 2 * _ANY
    found = []
    for tensor, tokens in ((q, queries), (k, keys), (call.value, keys)):
        leading = [_small(size) for size in tensor.shape[:-2]]
        if tensor.ndim == q.ndim > 2 and leading[-1] > 1:  # fewer heads than q are grouped
            leading[-1] = _ANY if decide(tensor.shape[-3] == q.shape[-3]) else _ANY // 2
        found.append(_outline(tensor, [*leading, tokens, constant(tensor.shape[-1])], dtype))
    if mask is not None:
        is_cast = q.dtype != dtype or mask.dtype != torch.float32
        mask_dtype = dtype if is_cast and mask.dtype != torch.bool else mask.dtype
        found.append(_outline(mask, [_small(size) for size in mask.shape], mask_dtype))
    return tuple(found)


@run_while_tracing
def _kernel_name(
    outlines: tuple[_Outline, ...],
    device: torch.device,
    is_causal: bool,
    enable_gqa: bool,
    training: bool,
) -> str:
    """Ask torch about real tensors that have these outlines."""
    if device.type == "meta":  # nothing is known of the device that will run it
        return "flash"

    def ask() -> str:
        tensors = [
            torch.empty(2 * shape[-1], dtype=dtype, device=device).as_strided(
                shape, [0] * (len(shape) - 1) + [1 if is_dense else 2]
            )
            for shape, is_dense, dtype in outlines
        ]
        for tensor in tensors[:3]:
            tensor.requires_grad_(training)
        with torch.set_grad_enabled(training):
            return sdpa_kernel_name(*tensors, is_causal=is_causal, enable_gqa=enable_gqa)

    return ask_outside_tracing(ask)


def kernel_for(call: SdpaCall, context: CallContext) -> str:
    """Name torch's kernel for a call that an op could serve. Its tensors may be fake or sharded.

    Some kernels have a backward for fewer shapes. In training the answer is always that for inputs
    which require grad, although none does in a reentrant checkpoint's first run.
    """
    q, k, v, mask = call[:4]
    autocast, training = context.autocast, context.training
    dtype = q.dtype if autocast is None else autocast
    if (
        not (is_dynamo_compiling() or training)
        and type(q) is type(k) is type(v) is Tensor
        and (mask is None or type(mask) is Tensor)
        and (autocast is None or q.dtype == k.dtype == v.dtype == dtype)
        and (autocast is None or mask is None or mask.dtype in (torch.bool, dtype))
        and not q.is_meta
    ):
        with torch.no_grad():
            return sdpa_kernel_name(*call[:4], is_causal=call.is_causal, enable_gqa=call.enable_gqa)
    return _kernel_name(_outlines(call, dtype), q.device, call.is_causal, call.enable_gqa, training)


def has_fused_kernel(call: SdpaCall, context: CallContext) -> bool:
    return context.fused or kernel_for(call, context) in FUSED


def _with_strides_of(kernel: str, out: Tensor, q: Tensor) -> Tensor:
    """Copy `out` if the kernel's result has other strides. A 4-D `out` has q's order in memory."""
    if kernel == "efficient":
        return out.transpose(-3, -2).contiguous().transpose(-3, -2)
    pads_q = kernel == "flash" and out.is_cuda and decide(out.shape[-1] % 8 != 0)
    if kernel not in FUSED or pads_q:
        return out.contiguous()
    is_expanded = certainly(math.prod(q.stride()) == 0)
    if is_expanded and certainly(q.shape[-1] == out.shape[-1]) and q.ndim == out.ndim:
        return torch.empty_like(q, dtype=out.dtype).copy_(out)  # q has no one order in memory
    return out


def laid_out_like(kernel: str, out: Tensor, q: Tensor) -> Tensor:
    """Give `attend_in_4d`'s result the strides of that kernel's, so that the same views work."""
    is_real = not is_dynamo_compiling() and type(out) is Tensor
    if not (is_real and kernel == "efficient" and _is_tokens_first(out)):
        out = _with_strides_of(kernel, out, q)
    if is_real and is_view(out) and not out.requires_grad:
        return out.detach()  # autograd would refuse some changes in place to a view
    return out


def _is_tokens_first(out: Tensor) -> bool:
    """Whether `out` is a [B, H, T, D] view of a contiguous [B, T, H, D]. It makes no new view."""
    if out.ndim != 4:
        return False
    _, heads, tokens, dim = out.shape
    return out.stride() == (tokens * heads * dim, dim, heads * dim, 1)


def laid_out_like_torchs(out: Tensor, call: SdpaCall, context: CallContext) -> Tensor:
    """`laid_out_like` the kernel that torch would run for this call."""
    return laid_out_like(kernel_for(call, context), out, call.query)
