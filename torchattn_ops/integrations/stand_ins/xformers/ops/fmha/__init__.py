"""`memory_efficient_attention`. Each call is one call of an op, which the bias chooses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchattn_ops.core._compat.tracing import certainly
from torchattn_ops.core.checks import plain
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.registry import autocast_dtype
from torchattn_ops.integrations.stand_ins.precision import precision_for
from torchattn_ops.integrations.stand_ins.xformers.ops.fmha.attn_bias import (
    SERVED,
    AttentionBias,
    BlockDiagonalMask,
    BlockDiagonalPaddedKeysMask,
    LowerTriangularMask,
    LowerTriangularMaskWithTensorBias,
)
from torchattn_ops.integrations.stand_ins.xformers.ops.fmha.common import (
    AttentionOp,
    AttentionOpBase,
    BwOp,
    FwOp,
)
from torchattn_ops.ops import paged_attention, sage, sage_varlen

__all__ = [
    "AttentionBias",
    "AttentionOp",
    "AttentionOpBase",
    "BlockDiagonalMask",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCkOp",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "MemoryEfficientAttentionSplitKCkOp",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
]

MemoryEfficientAttentionCkOp = (FwOp, BwOp)
MemoryEfficientAttentionCutlassFwdFlashBwOp = (FwOp, BwOp)
MemoryEfficientAttentionCutlassOp = (FwOp, BwOp)
MemoryEfficientAttentionFlashAttentionOp = (FwOp, BwOp)
MemoryEfficientAttentionSplitKCkOp = (FwOp, BwOp)


def _check(q: Tensor, k: Tensor, v: Tensor, bias: object, p: float) -> None:
    if plain(p) != 0:
        raise ArgumentError(
            f"the xformers stand-in has no dropout, got p={p}; pass 0, or set the model's "
            "attention dropout to 0"
        )
    fits = q.ndim in (3, 4, 5) and q.ndim == k.ndim == v.ndim
    if not (fits and q.shape[2:-1] == k.shape[2:-1] == v.shape[2:-1]):
        raise ArgumentError(
            "query, key and value must all be [B, M, K], [B, M, H, K] or [B, M, G, H, K], with the "
            f"same heads; expand shared ones. Got {tuple(q.shape)}, {tuple(k.shape)} and "
            f"{tuple(v.shape)}"
        )
    if not (bias is None or isinstance(bias, Tensor) or type(bias) in SERVED):
        raise ArgumentError(
            f"the xformers stand-in does not serve an attn_bias of type {type(bias).__name__}; "
            "pass the tensor that its materialize() returns"
        )


def _with_one_head_dim(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """View the inputs as [B, M, H, K]. Heads that `expand` repeats become grouped heads."""
    if q.ndim == 3:
        return q.unsqueeze(2), k.unsqueeze(2), v.unsqueeze(2)
    needs_grad = torch.is_grad_enabled() and (k.requires_grad or v.requires_grad)
    if not needs_grad and certainly(k.stride(-2) + v.stride(-2) == 0):  # else each gets its own
        k, v = k[..., :1, :], v[..., :1, :]
    return (q, k, v) if q.ndim == 4 else (q.flatten(2, 3), k.flatten(2, 3), v.flatten(2, 3))


def _as_mask(bias: object, query: Tensor) -> Tensor | None:
    """The bias's tensor as [B, H, Mq, Mk], if it has one."""
    tensor = bias._bias if isinstance(bias, LowerTriangularMaskWithTensorBias) else bias
    if not isinstance(tensor, Tensor):
        return None
    if tensor.ndim != query.ndim or not tensor.is_floating_point():
        leading = ("B", "B, H", "B, G, H")[query.ndim - 3]
        raise ArgumentError(
            f"attn_bias must be a floating-point [{leading}, Mq, Mk] for this query, got "
            f"{tensor.dtype} {tuple(tensor.shape)}"
        )
    if query.ndim == 5:
        return tensor.expand(-1, *query.shape[2:4], -1, -1).flatten(1, 2)
    return tensor.unsqueeze(1) if query.ndim == 3 else tensor


def _attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: BlockDiagonalMask | BlockDiagonalPaddedKeysMask,
    scale: float | None,
) -> Tensor:
    queries, keys = bias.sequences_on(q.device)
    for name, x, sequences in (("query", q, queries), ("key", k, keys), ("value", v, keys)):
        if x.shape[0] != 1 or x.shape[1] < sequences.seqstart_py[-1]:
            raise ArgumentError(
                f"with this attn_bias, {name} must be a batch of 1 with "
                f"{sequences.seqstart_py[-1]} tokens, got {x.shape[0]} with {x.shape[1]}"
            )
    q, k, v = q.squeeze(0), k.squeeze(0), v.squeeze(0)
    seen: dict[str, Any] = {"is_causal": bias.is_causal, "window": bias.window}
    if isinstance(bias, BlockDiagonalPaddedKeysMask):
        k, v = [x[: keys.seqstart_py[-1]].unflatten(0, (-1, keys.padding)) for x in (k, v)]
        starts = queries.seqstart
        return paged_attention(q, k, v, keys.seqlen, cu_seqlens_q=starts, scale=scale, **seen)
    longest = queries.max_seqlen, keys.max_seqlen
    precision = precision_for(q, k, v, longest=longest, **seen)
    seen.update(align=bias.align, scale=scale, precision=precision)
    return sage_varlen(q, k, v, queries.seqstart, keys.seqstart, *longest, **seen)


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Any, scale: float | None) -> Tensor:
    q, k, v = _with_one_head_dim(query, key, value)
    if isinstance(bias, (BlockDiagonalMask, BlockDiagonalPaddedKeysMask)):
        return _attend_packed(q, k, v, bias, scale)
    mask = _as_mask(bias, query)
    pattern = bias if isinstance(bias, AttentionBias) else AttentionBias
    seen: dict[str, Any] = {"is_causal": pattern.is_causal, "window": pattern.window}
    precision = precision_for(q, k, v, mask, **seen)
    seen.update(align=pattern.align, scale=scale, precision=precision)
    return sage(q, k, v, mask, tensor_layout="NHD", **seen)


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Attention on [B, M, K], [B, M, H, K] or [B, M, G, H, K], with a contiguous result.

    `op` has no effect. The result is rounded to the query's dtype, and then cast to
    `output_dtype`. As in xformers, autocast does not apply.
    """
    _check(query, key, value, attn_bias, p)
    if autocast_dtype(query) is None:
        out = _attend(query, key, value, attn_bias, scale)
    else:
        with torch.autocast(query.device.type, enabled=False):
            out = _attend(query, key, value, attn_bias, scale)
    out = out.contiguous()
    if out.ndim != 4 or query.ndim != 4:
        out = out.view(*query.shape[:-1], value.shape[-1])
    return out if output_dtype is None else out.to(output_dtype)


def memory_efficient_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: type[FwOp] | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """`memory_efficient_attention` outside autograd."""
    with torch.no_grad():
        return memory_efficient_attention(
            query, key, value, attn_bias, p, scale, output_dtype=output_dtype
        )
