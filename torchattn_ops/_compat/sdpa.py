"""Which of its kernels torch's SDPA would run for a call."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from .names import find, require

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
_choose = find(torch, "_fused_sdp_choice")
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
    choose = _choose or require(torch, "_fused_sdp_choice", to="ask which kernel SDPA would run")
    try:
        if _may_use_math():
            choice = choose(query, key, value, attn_mask, 0.0, is_causal, enable_gqa=enable_gqa)
            return _NAMES.get(choice, NO_KERNEL)
        with warnings.catch_warnings():  # before it raises, torch warns of each kernel's reason
            warnings.simplefilter("ignore")
            choice = choose(query, key, value, attn_mask, 0.0, is_causal, enable_gqa=enable_gqa)
            return _NAMES.get(choice, NO_KERNEL)
    except NotImplementedError:  # a device type that has no choice
        return MATH
    except RuntimeError:
        if _may_use_math():
            raise
        return NO_KERNEL


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Make real tensors, and record nothing. For fake ones, torch always chooses `MATH`."""
    purpose = "ask which kernel SDPA would run"
    without_modes = require("torch.utils._python_dispatch", "_disable_current_modes", to=purpose)
    with require(torch, "_C.DisableTorchFunction", to=purpose)(), without_modes():
        yield
