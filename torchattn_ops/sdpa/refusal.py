"""Whether an op can stand in for an SDPA call. The patch, graphs and integrations ask here."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchattn_ops.core._compat import autograd, context_parallel, recompute
from torchattn_ops.core._compat.torch import has_foreign_mode
from torchattn_ops.core._compat.tracing import certainly
from torchattn_ops.core.checks import FLOAT_DTYPES, MAX_TOKENS
from torchattn_ops.core.registry import autocast_dtype
from torchattn_ops.sdpa.call import Broadcast, SdpaCall, broadcast, is_dtensor, is_ordinary
from torchattn_ops.sdpa.tracing import decide


class CallContext(NamedTuple):
    """torch's state around a call. A graph's node records it; `present` reads it for any other."""

    autocast: torch.dtype | None = None
    needs_grad: bool = False
    recomputed: bool = False  # it may be either run of a checkpoint
    transformed: bool = False
    context_parallel: bool = False
    script_tracing: bool = False
    foreign_mode: bool = False  # a TorchFunctionMode that is not torch's own has yet to see it
    fused: bool = False  # the graph's node is one of torch's fused kernels

    @property
    def training(self) -> bool:
        """Whether the call may be part of training. Both runs of a checkpoint agree on this."""
        return self.needs_grad or self.recomputed

    def refusal(self) -> str | None:
        """Why no op may serve a call in this context, or None if one may."""
        if self.context_parallel:
            return "it is inside context_parallel, where each rank holds only some of the keys"
        if self.transformed:
            return "it is inside forward-mode differentiation or a torch.func transform"
        if self.foreign_mode:
            return "a TorchFunctionMode may change it, as perturbed attention guidance does"
        return "TorchScript is tracing it" if self.script_tracing else None


_INFERENCE = CallContext()  # the usual context; making a new one takes a microsecond


def present(call: SdpaCall) -> CallContext:
    """Read the context of a call that is being made now."""
    tensors, needs_grad = call[:4], False
    if torch.is_grad_enabled():
        for tensor in tensors:
            needs_grad = needs_grad or (isinstance(tensor, Tensor) and tensor.requires_grad)
    autocast = autocast_dtype(call.query) if isinstance(call.query, Tensor) else None
    transformed, in_ring = autograd.is_transformed(tensors), context_parallel.hides_keys()
    tracing, has_mode = torch.jit.is_tracing(), has_foreign_mode()
    recomputed = recompute.is_on if is_dynamo_compiling() else recompute.applies()
    if autocast is None and not (
        needs_grad or recomputed or transformed or in_ring or tracing or has_mode
    ):
        return _INFERENCE
    return CallContext(
        autocast=autocast,
        needs_grad=needs_grad,
        recomputed=recomputed,
        transformed=transformed,
        context_parallel=in_ring,
        script_tracing=tracing,
        foreign_mode=has_mode,
    )


def _has_whole_heads(tensor: Any) -> bool:
    """Whether this is a [B, H, T, D] DTensor that no rank must exchange to attend to."""
    return (
        is_dtensor(tensor)
        and tensor.ndim == 4
        and all(p.is_replicate() or p.is_shard(0) or p.is_shard(1) for p in tensor.placements)
    )


def _type_refusal(call: SdpaCall) -> str | None:
    """Why the arguments are not ordinary tensors and numbers, if they are not."""
    tensors = call.tensors()
    sharded = is_dtensor(call.query) and all(_has_whole_heads(tensor) for tensor in tensors)
    for tensor in tensors:
        is_plain = type(tensor) is Tensor  # quick to ask
        if not is_plain and not isinstance(tensor, Tensor):
            return "query, key, value or attn_mask is not a tensor"
        if tensor.is_nested:
            return "an input is a nested tensor"
        if not (is_plain or sharded or is_ordinary(tensor)):
            return f"an input is a {type(tensor).__name__}, which has its own attention"
        if tensor.layout != torch.strided:
            return "an input is not a dense tensor"
        if tensor is not call.query and tensor.device != call.query.device:
            return "the inputs are on different devices"
    if not isinstance(call.is_causal, bool) or not isinstance(call.enable_gqa, bool):
        return "is_causal or enable_gqa is not a bool"
    if not isinstance(call.dropout_p, (int, float, torch.SymFloat)) or not decide(
        call.dropout_p == 0
    ):
        return "dropout_p is not 0, and the ops have no dropout"
    if call.scale is not None and (
        not isinstance(call.scale, (int, float, torch.SymFloat))
        or certainly(call.scale != call.scale)
        or certainly(abs(call.scale) > 3e38)
    ):
        return "scale is not a finite number"
    return None


def _dtype_refusal(call: SdpaCall, autocast: torch.dtype | None) -> str | None:
    dtype = call.query.dtype
    for tensor in (call.query, call.key, call.value):
        if tensor.dtype not in FLOAT_DTYPES:
            return f"the ops take float16, bfloat16 and float32, not {tensor.dtype}"
        if autocast is None and tensor.dtype != dtype:
            return "query, key and value differ in dtype"
    additive = (torch.float32, dtype) if autocast is None else FLOAT_DTYPES
    if call.attn_mask is not None and call.attn_mask.dtype not in (torch.bool, *additive):
        return f"attn_mask is {call.attn_mask.dtype} but query is {dtype}"
    return None


def _mask_refusal(mask: Tensor | None, context: CallContext) -> str | None:
    """Why the mask may need a gradient, which the ops do not give."""
    if mask is None or mask.dtype == torch.bool:
        return None
    if context.recomputed:  # in a reentrant checkpoint's first run, a learned bias requires none
        return (
            "inside a checkpoint an additive attn_mask may need a gradient, and the ops give none; "
            "use a boolean mask, or torch.inference_mode() to infer"
        )
    if context.needs_grad and mask.requires_grad:
        return "attn_mask requires grad, and the ops give it none"
    return None


def _size_refusal(call: SdpaCall) -> str | None:
    q, k, v = call.query, call.key, call.value
    if certainly((q.numel() == 0) | (k.numel() == 0) | (v.numel() == 0)):
        return "an input is empty"
    if (
        q.ndim >= 2
        and k.ndim >= 2
        and certainly((q.shape[-2] > MAX_TOKENS) | (k.shape[-2] > MAX_TOKENS))
    ):
        return f"the ops take at most {MAX_TOKENS} tokens"
    if call.is_causal and call.attn_mask is not None:
        return "attn_mask and is_causal are both given, which only some of torch's kernels allow"
    return None


def sizes_or_refusal(call: SdpaCall, context: CallContext) -> Broadcast | str:
    """The sizes at which an op can serve the call, or why none can. It says nothing about speed."""
    return (
        _type_refusal(call)
        or context.refusal()
        or _dtype_refusal(call, context.autocast)
        or _mask_refusal(call.attn_mask, context)
        or _size_refusal(call)
        or broadcast(call)
        or "the shapes of query, key, value and attn_mask do not fit together"
    )
