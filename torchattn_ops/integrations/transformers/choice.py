"""Decide whether Sage or torch serves a layer's call. It adds two rules to those of SDPA.

What SDPA cannot compute is always Sage's. And a long call that SDPA could only be told of by a
mask with a row for each query is Sage's too. Both run at "full" unless quantising gains.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.core._compat.tracing import run_while_tracing
from torchattn_ops.core.dispatch import remembered
from torchattn_ops.core.target import target_of
from torchattn_ops.core.tuning.profile import FEWEST_TOKENS
from torchattn_ops.sdpa.call import SdpaCall, with_plain_numbers
from torchattn_ops.sdpa.choice import Decision, choose_op
from torchattn_ops.sdpa.policy import Policy
from torchattn_ops.sdpa.refusal import present
from torchattn_ops.sdpa.speed import TOO_SHORT, Kind
from torchattn_ops.sdpa.tracing import cannot_guard, constant, decide

# The Tq * Tk from which skipping the hidden tiles beats a fused kernel with a mask. On an H200 the
# two are level at 2,048 tokens, and at 8,192 skipping is 2 to 7 times as fast.
FEWEST_LOGITS = 4096**2


@run_while_tracing
def _is_gpu(device: torch.device) -> bool:
    return target_of(device).vendor is not None


def _runs_on_triton(kind: Kind) -> bool:
    return kind.route().backend == "triton"


@run_while_tracing
def _has_kernel(
    device: torch.device, dtype: torch.dtype, dims: tuple[int, int], backend: str
) -> bool:
    kind = Kind("sage", device, dtype, dims, True, None, "full", backend, None)
    return remembered(_runs_on_triton, kind, device, kind)


def _skipping_gains(call: SdpaCall, backend: str) -> bool:
    q, k, v = call[:3]
    if not decide(q.shape[2] * k.shape[2] >= FEWEST_LOGITS):
        return False
    return _has_kernel(q.device, v.dtype, (constant(q.shape[3]), constant(v.shape[3])), backend)


def _as_for_sdpa(policy: Policy, call: SdpaCall, sink: Tensor | None, has_band: bool) -> Decision:
    q, k, v, mask = call[:4]
    if policy.min_tokens is None and not _is_gpu(q.device):
        policy = policy._replace(min_tokens=0)
    least = FEWEST_TOKENS if policy.min_tokens is None else policy.min_tokens
    if least and not (decide(q.shape[2] >= least) and decide(k.shape[2] >= least)):
        return Decision(reason=TOO_SHORT)
    if has_band and mask is None:  # torch would get a mask, and Sage does at most a key mask's work
        mask = q.new_empty(1, 1, 1, k.shape[2], dtype=torch.bool)
    if mask is not None:  # transformers would repeat grouped heads, for a fused kernel
        k, v = (x[:, :1].expand(-1, q.shape[1], -1, -1) for x in (k, v))
    call = with_plain_numbers(SdpaCall(q, k, v, mask, *call[4:7], decide(q.shape[1] != k.shape[1])))
    context = present(call)
    if sink is not None and sink.requires_grad and torch.is_grad_enabled():
        context = context._replace(needs_grad=True)
    return choose_op(policy, call, context)


def choose(
    policy: Policy, call: SdpaCall, band: dict[str, Any], beyond_sdpa: dict[str, Any]
) -> Callable[..., Tensor] | str:
    """Return the op as a function of the call's tensors, or why the call is left to torch.

    Args:
        call: the call without the next two, which are keywords of `sage`.
        band: what SDPA would need a mask for: a window, or causality that `is_causal` cannot give.
        beyond_sdpa: a cap or a sink.
    """
    sage, options = torch.ops.rocmattn.sage.default, {**band, **beyond_sdpa}
    decision = _as_for_sdpa(policy, call, beyond_sdpa.get("attn_sink"), len(band) > 0)
    op: Any = decision.op
    if op is not None and not options:
        return op
    if op is not None and (not cannot_guard() or op.func is sage):  # an export may decide later
        return functools.partial(op, **options)
    backend = policy.backend if policy.backend in ("triton", "torch") else "auto"
    may_spare_a_mask = len(band) > 0 and decision.sizes is not None
    if not (beyond_sdpa or (may_spare_a_mask and _skipping_gains(call, backend))):
        return decision.reason
    options = {"is_causal": call.is_causal, "scale": with_plain_numbers(call).scale, **options}
    return functools.partial(sage, precision="full", backend=backend, **options)
