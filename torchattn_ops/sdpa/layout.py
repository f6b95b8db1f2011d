"""Give a result the strides that torch's would have had, so that the same views of it work."""

from __future__ import annotations

from torch import Tensor

from .._compat.sdpa import FUSED
from ..ops.library import autocast_dtype
from .call import SdpaCall
from .fused import kernel_for
from .tracing import decide


def laid_out_like_torchs(out: Tensor, call: SdpaCall) -> Tensor:
    """`out` is what `attend_in_4d` gave, so if it is 4-D it follows q's order in memory."""
    kernel = kernel_for(call, autocast_dtype(call.query))
    if kernel == "efficient":
        return out.transpose(-3, -2).contiguous().transpose(-3, -2)
    pads_q = kernel == "flash" and out.is_cuda and decide(out.shape[-1] % 8 != 0)
    return out if kernel in FUSED and not pads_q else out.contiguous()
