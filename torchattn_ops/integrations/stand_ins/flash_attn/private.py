"""flash-attention's private entry points, on which ring attention is built.

A ring attends to one block of keys at a time and merges the results by their LSEs. It then calls
the backward for each block, with the merged output and LSE. Two results differ from those of
flash-attention's CUDA kernels:

- The LSE is -inf where no key is visible, not +inf: in a ring's merge, +inf would replace the other
  blocks' results with zeros. The backward takes either.
- The backward returns None, not `softmax_d`, which would cost another pass and no ring reads.

These are plain functions, because ring-flash-attn reads their parameters.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.core._compat.tracing import certainly
from torchattn_ops.core.checks import check_tensor
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.registry import autocast_dtype
from torchattn_ops.integrations.stand_ins.flash_attn import routes
from torchattn_ops.integrations.stand_ins.flash_attn.options import longest_length, op_keywords

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
]

_Results = tuple[Tensor, Tensor, Tensor, Tensor]  # out, softmax_lse, S_dmask and rng_state


def _attend(route: Any, args: Sequence[Any], return_softmax: bool, **more: Any) -> _Results:
    """Run a function of `routes` in q's own dtype, in which the backward takes the logits again."""
    if return_softmax:
        raise ArgumentError(
            "the flash_attn stand-in never forms the attention probabilities; pass "
            "return_softmax=False"
        )
    q = args[0]
    is_cast = autocast_dtype(q) is not None
    with torch.autocast(q.device.type, enabled=False) if is_cast else contextlib.nullcontext():
        out, lse = route(*args, with_lse=True, **more)
    return out, lse.contiguous(), q.new_empty(0), q.new_empty(2, dtype=torch.int64)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> _Results:
    """Attention over [B, T, H, D]. The LSE is [B, H, Tq]."""
    window = window_size_left, window_size_right
    options = op_keywords(
        dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, keys=k.shape[1]
    )
    return _attend(routes.batched, (q, k, v, options), return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> _Results:
    """Attention over sequences packed as [total, H, D], whose keys may be cut short or paged.

    The LSE is [H, total]. Rows outside every sequence are zero, whatever `zero_tensors` says.
    """
    keys = k.shape[0] if block_table is None else k.shape[1] * block_table.shape[-1]
    longest = longest_length(max_seqlen_q, q.shape[0]), longest_length(max_seqlen_k, keys)
    window = window_size_left, window_size_right
    options = op_keywords(
        dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, keys=longest[1]
    )
    args = q, k, v, cu_seqlens_q, cu_seqlens_k, longest, block_table, options
    return _attend(routes.packed, args, return_softmax, leftpad_k=leftpad_k, seqused_k=seqused_k)


def _differentiate(
    op: Any, args: Sequence[Any], options: dict[str, Any], into: Sequence[Tensor | None]
) -> None:
    """Run a backward op, and copy its results into those of dq, dk and dv that are given."""
    q, k, v = args[3:6]
    if q.dtype not in (torch.float16, torch.bfloat16):
        # Rings add up in `dq.to(torch.float32)`, which would be the very buffer that we overwrite.
        raise ArgumentError(
            f"flash-attention's backward takes only fp16 and bf16, got {q.dtype}; cast q, k and v"
        )
    for name, buffer, like in zip(("dq", "dk", "dv"), into, (q, k, v), strict=True):
        if buffer is not None:
            check_tensor(name, buffer, f"as {name[1]} is", like.ndim, (q.dtype,), q)
            if any(certainly(a != b) for a, b in zip(buffer.shape, like.shape, strict=True)):
                raise ArgumentError(
                    f"{name} must have shape {tuple(like.shape)}, got {tuple(buffer.shape)}"
                )
    grads = op.default(*args, **options, align="lower_right", precision="full")
    for buffer, grad in zip(into, grads[:3], strict=True):
        if buffer is not None:
            buffer.copy_(grad)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:
    """Write these keys' terms of the gradients. `out` and `softmax_lse` may be over more keys."""
    window = window_size_left, window_size_right
    options = op_keywords(
        dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, keys=k.shape[1]
    )
    options["tensor_layout"] = "NHD"
    args = dout, None, out, q, k, v, None, None, softmax_lse
    _differentiate(torch.ops.rocmattn._sage_with_lse_backward, args, options, (dq, dk, dv))


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> None:
    """`_flash_attn_backward` for packed sequences."""
    window = window_size_left, window_size_right
    options = op_keywords(
        dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, keys=max_seqlen_k
    )
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    args = dout, None, out, q, k, v, *packing, None, softmax_lse
    _differentiate(torch.ops.rocmattn._sage_varlen_with_lse_backward, args, options, (dq, dk, dv))


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
