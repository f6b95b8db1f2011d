"""Which of its kernels torch's SDPA would run for a call."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from .names import require

MATH = "math"  # it holds every logit at once, in fp32
NO_KERNEL = "none"  # SDPA would raise, because `sdpa_kernel` rules out all that could serve
FUSED = {
    int(SDPBackend.FLASH_ATTENTION): "flash",
    int(SDPBackend.EFFICIENT_ATTENTION): "efficient",
    int(SDPBackend.CUDNN_ATTENTION): "cudnn",
    int(SDPBackend.OVERRIDEABLE): "overrideable",
}
_NAMES = {**FUSED, int(SDPBackend.MATH): MATH}


def sdpa_kernel_name(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    enable_gqa: bool = False,
) -> str:
    """One of `FUSED`'s names, `MATH` or `NO_KERNEL`, under the present `sdpa_kernel`.

    It launches nothing and reads no values, so an expanded row can stand for a large tensor.
    Autocast is not applied.
    """
    choose = require(torch, "_fused_sdp_choice", to="ask which kernel SDPA would run")
    arguments = query, key, value, attn_mask, 0.0, is_causal
    try:
        if torch.backends.cuda.math_sdp_enabled():
            return _NAMES.get(choose(*arguments, enable_gqa=enable_gqa), NO_KERNEL)
        with warnings.catch_warnings():  # before it raises, torch warns of each kernel's reason
            warnings.simplefilter("ignore")
            return _NAMES.get(choose(*arguments, enable_gqa=enable_gqa), NO_KERNEL)
    except NotImplementedError:  # a device type that has no choice
        return MATH
    except RuntimeError:
        if torch.backends.cuda.math_sdp_enabled():
            raise
        return NO_KERNEL
