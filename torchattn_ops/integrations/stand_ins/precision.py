"""The precision of the stand-ins that are given by name: exact, unless the user allows Sage."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.core.registry import autocast_dtype
from torchattn_ops.sdpa.call import Broadcast, SdpaCall
from torchattn_ops.sdpa.policy import Policy
from torchattn_ops.sdpa.refusal import present
from torchattn_ops.sdpa.speed import expected_gain

INHERITED = "_TORCHATTN_OPS_QUANTISE"  # carries `quantises` to child processes
quantises = os.environ.get(INHERITED) == "1"  # a compiled graph is guarded on it
_POLICY = Policy()


def run_op(op: Callable[..., Any], q: Tensor, /, *args: Any, **keywords: Any) -> Any:
    """Call the op. As in the real packages, autocast leaves a 16-bit call its dtype."""
    if autocast_dtype(q) in (None, q.dtype) or q.dtype.itemsize != 2:
        return op(q, *args, **keywords)
    with torch.autocast(q.device.type, enabled=False):
        return op(q, *args, **keywords)


def precision_for(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    window: Sequence[int] | None = None,
    longest: tuple[int, int] | None = None,
    tensor_layout: str = "NHD",
) -> str:
    """Return "auto" if quantising is on, the call is not training, and it gains; else "full".

    The arguments are the op's. For packed [total, H, D] tensors, `longest` is
    `(max_seqlen_q, max_seqlen_k)`. The thresholds are `patch_sdpa`'s.
    """
    if not quantises or not q.ndim == k.ndim == v.ndim == (4 if longest is None else 3):
        return "full"
    context = present(SdpaCall(q, k, v, attn_mask))
    if context.training:
        return "full"
    if longest is not None:
        (queries, keys), batch = longest, q.shape[0] // max(longest[0], 1)
    else:
        tokens = 1 if tensor_layout == "NHD" else 2
        queries, keys, batch = q.shape[tokens], k.shape[tokens], q.shape[0]
    if window is not None and window[0] >= 0 and (is_causal or window[1] >= 0):
        keys = min(keys, window[0] + 1 + (0 if is_causal else window[1]))
    heads = q.shape[1 if longest is None and tensor_layout == "HND" else -2]
    q, k, v = [  # the rule reads only their lengths, head dimensions, dtype and device
        x.new_empty(()).expand(length, x.shape[-1])
        for x, length in ((q, queries), (k, keys), (v, keys))
    ]
    call, sizes = SdpaCall(q, k, v, attn_mask, 0.0, is_causal), Broadcast([batch], heads, heads)
    # The rival here is our own exact kernel, so never torch's unfused one.
    precision, _ = expected_gain("sage", _POLICY, call, sizes, context._replace(fused=True))
    return precision or "full"
