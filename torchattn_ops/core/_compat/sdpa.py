"""Which of its kernels torch's SDPA would run for a call."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable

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
# The public functions only wrap these, and take three times as long.
_flash, _efficient, _cudnn, _math = (
    find(torch, f"_C._get_{name}_sdp_enabled", f"backends.cuda.{name}_sdp_enabled")
    for name in ("flash", "mem_efficient", "cudnn", "math")
)
_deterministic = find(
    torch, "_C._get_deterministic_algorithms", "are_deterministic_algorithms_enabled"
)
_priority_order = find(torch, "_C._get_sdp_priority_order") or tuple


def fused_settings() -> tuple[bool, ...]:
    """Which of torch's fused kernels are enabled."""
    return _flash(), _efficient(), _cudnn()


def kernel_settings() -> Hashable:
    """The settings by which torch chooses SDPA's kernel, such as those that `sdpa_kernel` makes."""
    return _flash(), _efficient(), _cudnn(), _math(), _deterministic(), *_priority_order()


def sdpa_kernel_name(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    enable_gqa: bool = False,
) -> str:
    """Name the kernel that SDPA would run now: one of `FUSED`, `MATH` or `NO_KERNEL`.

    It launches nothing and reads no values, so an expanded row can stand for a large tensor.
    Autocast is not applied.
    """
    try:
        if _math():
            choice = _choose(query, key, value, attn_mask, 0.0, is_causal, enable_gqa=enable_gqa)
            return _NAMES.get(choice, NO_KERNEL)
        with warnings.catch_warnings():  # before it raises, torch warns of each kernel's reason
            warnings.simplefilter("ignore")
            choice = _choose(query, key, value, attn_mask, 0.0, is_causal, enable_gqa=enable_gqa)
            return _NAMES.get(choice, NO_KERNEL)
    except NotImplementedError:  # a device type that has no choice
        return MATH
    except RuntimeError:
        if _math():
            raise
        return NO_KERNEL


def ask_outside_tracing(ask: Callable[[], str]) -> str:
    """Run `ask` unrecorded and with real tensors. For fake ones, torch always chooses `MATH`."""
    without_functions = find(torch, "_C.DisableTorchFunction")
    without_modes = find("torch.utils._python_dispatch", "_disable_current_modes")
    if without_functions is None or without_modes is None:
        warn_missing("way to step out of a trace", _ASSUMED_FUSED)
        return "flash"
    with without_functions(), without_modes():
        return ask()
