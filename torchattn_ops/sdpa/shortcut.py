"""Find in a microsecond or two that an eager call stays with torch, which needs little more."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.backends.cuda import cudnn_sdp_enabled, flash_sdp_enabled, mem_efficient_sdp_enabled

from torchattn_ops.core._compat.sdpa import FUSED, sdpa_kernel_name
from torchattn_ops.core.dispatch import remembered
from torchattn_ops.core.registry import autocast_dtype
from torchattn_ops.core.target import target_of
from torchattn_ops.sdpa.call import SdpaCall
from torchattn_ops.sdpa.policy import Policy
from torchattn_ops.sdpa.refusal import Surroundings
from torchattn_ops.sdpa.tracing import log_native
from torchattn_ops.sdpa.translate import choose_op


def may_have_no_fused_kernel() -> bool:
    """A quick look. If not, torch's efficient kernel serves all but oddly shaped calls."""
    return torch.version.hip is not None or not mem_efficient_sdp_enabled()


def slight_call_stays(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, grouped: bool
) -> bool:
    """With so little work, only the lack of a fused kernel is a reason to replace it."""
    if not target_of(q.device).vendor:
        return True
    is_fused = sdpa_kernel_name(q, k, v, mask, is_causal=causal, enable_gqa=grouped) in FUSED
    return is_fused and autocast_dtype(q) in (None, q.dtype)  # else torch was asked about another


def _gains_nothing(
    policy: Policy,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    grouped: bool,
) -> bool:
    call = SdpaCall(q, k, v, mask, is_causal=causal, enable_gqa=grouped)
    decision = choose_op(policy, call, Surroundings(autocast=autocast_dtype(q)))
    if decision.op is not None or decision.sizes is None:
        return False
    return log_native(decision.reason)


def call_stays(
    policy: Policy,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    grouped: bool,
) -> bool:
    """Whether no op would gain on the call, as found for the first call of these very sizes."""
    facts = (
        policy, q.shape, k.shape, v.shape, q.dtype, device := q.device, causal, grouped,
        q.stride(-1), k.stride(-1), v.stride(-1), autocast_dtype(q),
        mask is None or (mask.shape, mask.stride(), mask.dtype),
        flash_sdp_enabled(), mem_efficient_sdp_enabled(), cudnn_sdp_enabled(),
    )  # fmt: skip
    return remembered(_gains_nothing, facts, device, policy, q, k, v, mask, causal, grouped)
