"""Which of a host's calls are worth taking. The thresholds are `patch_sdpa`'s, in sdpa/speed.py."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor

from torchattn_ops.core._compat.sdpa import kernel_settings
from torchattn_ops.core.target import target_of
from torchattn_ops.ops.dense.op import sage
from torchattn_ops.schedule import SolAttention
from torchattn_ops.schedule.config import SAGE_DENSE_BACKENDS
from torchattn_ops.sdpa.call import Broadcast, SdpaCall
from torchattn_ops.sdpa.native import has_fused_kernel
from torchattn_ops.sdpa.policy import make_policy
from torchattn_ops.sdpa.refusal import CallContext
from torchattn_ops.sdpa.speed import expected_gain

UNFUSED = "exact, as torch has no fused kernel"


class Dense(NamedTuple):
    """How to run a dense call."""

    precision: str | None  # Sage's; None leaves the call to the host
    reason: str = ""  # for the report, if the call is not run as the setting says


class Rule:
    """Decides for one setting. With `min_tokens`, lengths alone decide, on any device.

    Without, a GPU's call must be expected to gain, and every call on a CPU is taken: nothing gains
    there, so whoever asks wants to see what the setting does.
    """

    def __init__(self, setting: SolAttention, min_tokens: int | None) -> None:
        options: dict[str, Any] = {"precision": setting.precision, "backend": setting.backend}
        self._policy = make_policy(min_tokens, sol={"grouping": setting.grouping}, **options)
        self._exact = make_policy(precision="full")
        self._quantises = setting.dense_backend in SAGE_DENSE_BACKENDS

    def _gain(
        self, op: str, call: SdpaCall, sizes: Broadcast, context: CallContext
    ) -> tuple[str | None, str]:
        policy = self._policy
        if policy.min_tokens is None and _is_on_cpu(call):
            return policy.precision, ""
        precision, reason = expected_gain(op, policy, call, sizes, context)
        return precision, "the call is shorter than min_tokens" if policy.min_tokens else reason

    def why_not_sparse(self, call: SdpaCall, sizes: Broadcast, context: CallContext) -> str | None:
        """Why Sol should not take a call that it could serve, or None if it should."""
        precision, reason = self._gain("sol", SdpaCall(*call[:3]), sizes, context)
        return reason if precision is None else None

    def dense(self, call: SdpaCall, sizes: Broadcast, context: CallContext) -> Dense:
        """Choose for dense self-attention."""
        reason = ""
        if self._quantises:
            precision, reason = self._gain("sage", call, sizes, context)
            if precision == self._policy.precision:
                return Dense(precision)
        return self.exact(call, sizes, context, reason)

    def exact(self, call: SdpaCall, sizes: Broadcast, context: CallContext, reason: str) -> Dense:
        """Choose for a call that is not to be quantised. `reason` says why it is not."""
        is_taken = not has_fused_kernel(call, context.autocast) and (
            _is_on_cpu(call) or expected_gain("sage", self._exact, call, sizes, context)[0]
        )
        return Dense("full", UNFUSED) if is_taken else Dense(None, reason)

    def sage(self, dense: Dense, call: SdpaCall) -> Callable[..., Tensor]:
        """Return the function that runs such a call on [B, H, T, D] tensors and its mask."""
        assert dense.precision is not None
        backend = "auto" if dense.reason else self._policy.backend  # a named one may lack "full"
        options: dict[str, Any] = {"is_causal": call.is_causal, "scale": call.scale}
        return functools.partial(sage, **options, precision=dense.precision, backend=backend)


def outline(q: Tensor, k: Tensor, mask: Tensor | None) -> Hashable:
    """A key under which to remember that calls like this one are left to the host.

    A model that is too small to gain waits for the CPU, so deciding again would slow it down.
    """
    masked = None if mask is None else (mask.shape, mask.dtype)
    return q.shape, k.shape, q.dtype, q.is_cpu, masked, kernel_settings()


def _is_on_cpu(call: SdpaCall) -> bool:
    device = call.query.device
    return device.type in ("cpu", "meta") and not target_of(device).vendor
