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
from torchattn_ops.integrations.stand_ins.flash_attn.options import op_keywords
from torchattn_ops.integrations.stand_ins.precision import precision_for
from torchattn_ops.ops import paged_attention_with_lse, sage_varlen_with_lse, sage_with_lse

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


def _attend(
    op: Any, args: Sequence[Any], options: dict[str, Any], return_softmax: bool
) -> _Results:
    """Run a forward op in q's own dtype, in which the backward will take the logits again."""
    if return_softmax:
        raise ArgumentError(
            "the flash_attn stand-in never forms the attention probabilities; pass "
            "return_softmax=False"
        )
    q = args[0]
    is_cast = autocast_dtype(q) is not None
    with torch.autocast(q.device.type, enabled=False) if is_cast else contextlib.nullcontext():
        out, lse = op(*args, **options)
    return out, lse, q.new_empty(0), q.new_empty(2, dtype=torch.int64)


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
    """`sage_with_lse` on [B, T, H, D]. The LSE is [B, H, Tq]."""
    window = window_size_left, window_size_right
    options = op_keywords(
        dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, keys=k.shape[1]
    )
    precision = precision_for(q, k, v, is_causal=options["is_causal"], window=options["window"])
    options.update(align="lower_right", tensor_layout="NHD", precision=precision)
    return _attend(sage_with_lse, (q, k, v), options, return_softmax)


def _cached_keys(
    k: Tensor,
    v: Tensor,
    cu_seqlens_k: Tensor,
    block_table: Tensor | None,
    leftpad_k: Tensor | None,
    seqused_k: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return `paged_attention`'s caches, lengths and starts, for pages or for packed keys."""
    sequences = cu_seqlens_k.shape[0] - 1
    for name, given in (("leftpad_k", leftpad_k), ("seqused_k", seqused_k)):
        if given is not None and (given.ndim != 1 or certainly(given.shape[0] != sequences)):
            raise ArgumentError(
                f"{name} must have one entry for each of the {sequences} sequences, got shape "
                f"{tuple(given.shape)}"
            )
    lengths = cu_seqlens_k.diff() if seqused_k is None else seqused_k
    if block_table is not None:
        return k, v, lengths, leftpad_k
    firsts = cu_seqlens_k[:-1]
    k, v = k.expand(sequences, *k.shape), v.expand(sequences, *v.shape)
    return k, v, firsts + lengths, firsts if leftpad_k is None else firsts + leftpad_k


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
    """`sage_varlen_with_lse`, or `paged_attention_with_lse` if the keys are not simply packed.

    The LSE is [H, total]. Rows outside every sequence are zero, whatever `zero_tensors` says.
    """
    window, longest = (window_size_left, window_size_right), (max_seqlen_q, max_seqlen_k)
    options = op_keywords(
        dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, keys=max_seqlen_k
    )
    if block_table is None and leftpad_k is None and seqused_k is None:
        precision = precision_for(
            q, k, v, is_causal=options["is_causal"], window=options["window"], longest=longest
        )
        options.update(align="lower_right", precision=precision)
        packed = q, k, v, cu_seqlens_q, cu_seqlens_k, *longest
        return _attend(sage_varlen_with_lse, packed, options, return_softmax)
    k, v, lengths, starts = _cached_keys(k, v, cu_seqlens_k, block_table, leftpad_k, seqused_k)
    paged = q, k, v, lengths, block_table, None, cu_seqlens_q, starts
    out, lse, probabilities, state = _attend(
        paged_attention_with_lse, paged, options, return_softmax
    )
    return out, lse.T.contiguous(), probabilities, state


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
