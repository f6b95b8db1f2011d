"""Which of a host's calls are worth taking. The thresholds are `patch_sdpa`'s, in sdpa/speed.py."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torchattn_ops.core._compat import recompute
from torchattn_ops.core._compat.sdpa import fused_settings
from torchattn_ops.core.dispatch import remembered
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
TRAINING = "exact in training"


class Dense(NamedTuple):
    """How to run a dense call."""

    precision: str | None  # Sage's; None leaves the call to the host
    reason: str = ""  # for the report, if the call is not run as the setting says


class Verdict(NamedTuple):
    """What gains on a self-attention call, whatever its step and layer."""

    dense: Dense
    why_not_sparse: str | None  # None if Sol would gain, and "" if the setting has none


class Rule:
    """Decides for one setting. With `min_tokens`, lengths alone decide, on any device.

    Without, a GPU's call must be expected to gain, and every call on a CPU is taken: nothing gains
    there, so whoever asks wants to see what the setting does. Without `train`, the setting does
    not apply in training, which is exact.
    """

    def __init__(self, setting: SolAttention, min_tokens: int | None, train: bool = False) -> None:
        self.train = train
        options: dict[str, Any] = {"precision": setting.precision, "backend": setting.backend}
        self._policy = make_policy(min_tokens, sol={"grouping": setting.grouping}, **options)
        self._exact = make_policy(precision="full")
        self._is_sparse = setting.method != "sage"
        self._quantises = setting.dense_backend in SAGE_DENSE_BACKENDS

    def _gain(
        self, op: str, call: SdpaCall, sizes: Broadcast, context: CallContext
    ) -> tuple[str | None, str]:
        policy = self._policy
        if policy.min_tokens is None and _is_on_cpu(call):
            return policy.precision, ""
        precision, reason = expected_gain(op, policy, call, sizes, context)
        return precision, "the call is shorter than min_tokens" if policy.min_tokens else reason

    def judge(self, call: SdpaCall, sizes: Broadcast, context: CallContext) -> Verdict:
        """Decide for a self-attention call that the ops could serve."""
        q, k, v, mask = call[:4]
        if (key := outline(self, q, k, mask)) is None:
            return self._judge(call, sizes, context)
        strides = q.stride(), v.shape, None if mask is None else mask.stride()
        facts = key, q.device, strides, call.is_causal, context
        return remembered(Rule._judge, facts, q.device, self, call, sizes, context)

    def _judge(self, call: SdpaCall, sizes: Broadcast, context: CallContext) -> Verdict:
        if context.training and not self.train:
            why = TRAINING if self._is_sparse else ""
            return Verdict(self.exact(call, sizes, context, TRAINING), why)
        why_not_sparse: str | None = ""
        if self._is_sparse:
            unmasked = SdpaCall(call.query, call.key, call.value)
            precision, reason = self._gain("sol", unmasked, sizes, context)
            why_not_sparse = reason if precision is None else None
        reason = ""
        if self._quantises:
            precision, reason = self._gain("sage", call, sizes, context)
            if precision == self._policy.precision:
                return Verdict(Dense(precision), why_not_sparse)
        return Verdict(self.exact(call, sizes, context, reason), why_not_sparse)

    def exact(self, call: SdpaCall, sizes: Broadcast, context: CallContext, reason: str) -> Dense:
        """Choose for a call that is not to be quantised. `reason` says why it is not."""
        is_taken = not has_fused_kernel(call, context) and (
            _is_on_cpu(call) or expected_gain("sage", self._exact, call, sizes, context)[0]
        )
        return Dense("full", UNFUSED) if is_taken else Dense(None, reason)

    def sage(self, dense: Dense, call: SdpaCall) -> Callable[..., Tensor]:
        """Return the function that runs such a call on [B, H, T, D] tensors and its mask."""
        assert dense.precision is not None
        backend = "auto" if dense.reason else self._policy.backend  # a named one may lack "full"
        options: dict[str, Any] = {"is_causal": call.is_causal, "scale": call.scale}
        return functools.partial(sage, **options, precision=dense.precision, backend=backend)


def outline(owner: Hashable, q: Tensor, k: Tensor, mask: Tensor | None) -> Hashable | None:
    """A key under which `owner` can remember a decision about calls like this, or None.

    A model that is too small to gain waits for the CPU, so deciding again would slow it down. For
    the same reason, the key has only what tells one model's calls apart, and torch's kernels.
    There is none in a trace, nor for what may be training, whose decisions are not inference's.
    """
    is_plain = type(q) is type(k) is Tensor and (mask is None or type(mask) is Tensor)
    if not is_plain or is_compiling() or q.is_nested or k.is_nested:
        return None
    if torch.is_grad_enabled() or recompute.applies():
        return None
    return owner, q.shape, k.shape, q.dtype, q.is_cpu, mask is None or mask.shape, *fused_settings()


def _is_on_cpu(call: SdpaCall) -> bool:
    device = call.query.device
    return device.type in ("cpu", "meta") and not target_of(device).vendor
