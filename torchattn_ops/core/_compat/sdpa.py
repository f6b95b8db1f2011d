"""Which of its kernels torch's SDPA would run for a call."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from torchattn_ops.core._compat.names import find, torch_query, warn_missing

MATH = "math"  # it holds every logit at once, in fp32
NO_KERNEL = "none"  # SDPA would raise, because `sdpa_kernel` rules out all that could serve
FUSED = frozenset({"flash", "efficient", "cudnn", "overrideable"})
_NAMES = {
    SDPBackend.FLASH_ATTENTION.value: "flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "efficient",
    SDPBackend.CUDNN_ATTENTION.value: "cudnn",
    SDPBackend.OVERRIDEABLE.value: "overrideable",
    SDPBackend.MATH.value: MATH,
}
_ASSUMED_FUSED = "SDPA is taken to have a fused kernel for every call"
_choose = torch_query("_fused_sdp_choice", SDPBackend.FLASH_ATTENTION.value, _ASSUMED_FUSED)
_may_use_math = torch.backends.cuda.math_sdp_enabled


def sdpa_kernel_name(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    enable_gqa: bool = False,
) -> str:
    """One of `FUSED`, `MATH` or `NO_KERNEL`, under the present `sdpa_kernel`.

    It launches nothing and reads no values, so an expanded row can stand for a large tensor.
    Autocast is not applied.
    """
    try:
        if _may_use_math():
            choice = _choose(query, key, value, attn_mask, 0.0, is_causal, enable_gqa=enable_gqa)
            return _NAMES.get(choice, NO_KERNEL)
        with warnings.catch_warnings():  # before it raises, torch warns of each kernel's reason
            warnings.simplefilter("ignore")
            choice = _choose(query, key, value, attn_mask, 0.0, is_causal, enable_gqa=enable_gqa)
            return _NAMES.get(choice, NO_KERNEL)
    except NotImplementedError:  # a device type that has no choice
        return MATH
    except RuntimeError:
        if _may_use_math():
            raise
        return NO_KERNEL


def ask_outside_tracing(ask: Callable[[], str]) -> str:
    """`ask` makes real tensors, and nothing records it. For fake ones torch chooses `MATH`."""
    without_functions = find(torch, "_C.DisableTorchFunction")
    without_modes = find("torch.utils._python_dispatch", "_disable_current_modes")
    if without_functions is None or without_modes is None:
        warn_missing("way to step out of a trace", _ASSUMED_FUSED)
        return "flash"
    with without_functions(), without_modes():
        return ask()
