"""Give a result the strides that torch's would have had, so that the same views of it work."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchattn_ops.core._compat.sdpa import FUSED
from torchattn_ops.core._compat.torch import is_view
from torchattn_ops.core._compat.tracing import certainly
from torchattn_ops.sdpa.call import SdpaCall
from torchattn_ops.sdpa.fused import kernel_for
from torchattn_ops.sdpa.tracing import decide


def _with_torchs_strides(out: Tensor, call: SdpaCall, autocast: torch.dtype | None) -> Tensor:
    """`out` is what `attend_in_4d` gave, so if it is 4-D it follows q's order in memory."""
    kernel = kernel_for(call, autocast)
    if kernel == "efficient":
        return out.transpose(-3, -2).contiguous().transpose(-3, -2)
    pads_q = kernel == "flash" and out.is_cuda and decide(out.shape[-1] % 8 != 0)
    if kernel not in FUSED or pads_q:
        return out.contiguous()
    q = call.query
    is_expanded = certainly(math.prod(q.stride()) == 0)
    if is_expanded and certainly(q.shape[-1] == out.shape[-1]) and q.ndim == out.ndim:
        return torch.empty_like(q, dtype=out.dtype).copy_(out)  # it has no one order in memory
    return out


def laid_out_like_torchs(out: Tensor, call: SdpaCall, autocast: torch.dtype | None) -> Tensor:
    out = _with_torchs_strides(out, call, autocast)
    if is_dynamo_compiling() or type(out) is not Tensor or not is_view(out) or out.requires_grad:
        return out
    return out.detach()  # autograd would refuse some changes in place to a view
