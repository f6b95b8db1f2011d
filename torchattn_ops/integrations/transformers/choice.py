"""Decide who serves a layer's call: `paged_attention`, Sage or torch. It adds to SDPA's rules.

Decoding is `paged_attention`'s where torch has no fused kernel for it. Anything else that SDPA
cannot compute is Sage's. So is a long call that SDPA could only be told of by a mask with a row for
each query. Both run at "full" unless quantising gains.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.core._compat.tracing import run_while_tracing
from torchattn_ops.core.dispatch import remembered
from torchattn_ops.core.registry import specs
from torchattn_ops.core.reports import first_time, logger
from torchattn_ops.core.routing import route
from torchattn_ops.core.target import target_of
from torchattn_ops.core.tuning.profile import FEWEST_TOKENS
from torchattn_ops.sdpa.call import SdpaCall, with_plain_numbers
from torchattn_ops.sdpa.choice import Decision, choose_op
from torchattn_ops.sdpa.native import has_fused_kernel
from torchattn_ops.sdpa.policy import Policy
from torchattn_ops.sdpa.refusal import CallContext, present, sizes_or_refusal
from torchattn_ops.sdpa.speed import TOO_SHORT, Kind
from torchattn_ops.sdpa.tracing import cannot_guard, constant, decide

# The Tq * Tk from which skipping the hidden tiles beats a fused kernel with a mask. On an H200 the
# two are level at 2,048 tokens, and at 8,192 skipping is 2 to 7 times as fast.
FEWEST_LOGITS = 4096**2


@run_while_tracing
def _is_gpu(device: torch.device) -> bool:
    return target_of(device).vendor is not None


@run_while_tracing
def log_slower(reason: str) -> bool:
    """Log, once for each reason, that a call on a cache takes a slower way."""
    if first_time(("slower on a cache", reason)):
        logger.info("in transformers, %s", reason)
    return True


def own_backend(policy: Policy) -> str:
    """The backend for a call that no other package's kernel could serve."""
    return policy.backend if policy.backend in ("triton", "torch") else "auto"


def is_decoding(queries: int, keys: int) -> bool:
    """Whether a call has a few queries on a cache."""
    return decide(queries < keys) and decide(queries < FEWEST_TOKENS)


def _runs_on_triton(kind: Kind) -> bool:
    if kind.op == "sage":
        return kind.route().backend == "triton"
    q, v = (torch.empty(1, 1, 1, dim, dtype=kind.dtype, device=kind.device) for dim in kind.dims)
    lengths = q.new_empty(1, dtype=torch.int32)
    return route(specs[kind.op].prepare(q, q, v, lengths, backend=kind.backend)).backend == "triton"


@run_while_tracing
def has_kernel(
    op: str, device: torch.device, dtype: torch.dtype, dims: tuple[int, int], backend: str
) -> bool:
    """Whether our Triton kernel would serve "paged_attention", or "sage" at "full"."""
    kind = Kind(op, device, dtype, dims, True, None, "full", backend, None)
    return remembered(_runs_on_triton, kind, device, kind)


def _has_kernel_for(op: str, call: SdpaCall, backend: str) -> bool:
    q, v = call.query, call.value
    return has_kernel(op, q.device, v.dtype, (constant(q.shape[3]), constant(v.shape[3])), backend)


def _skipping_gains(call: SdpaCall, backend: str) -> bool:
    is_long = decide(call.query.shape[2] * call.key.shape[2] >= FEWEST_LOGITS)
    return is_long and _has_kernel_for("sage", call, backend)


def _as_torch_gets_it(call: SdpaCall, sink: Tensor | None) -> tuple[SdpaCall, CallContext]:
    q, k, v, mask = call[:4]
    if mask is not None:  # transformers would repeat grouped heads, for a fused kernel
        k, v = (x[:, :1].expand(-1, q.shape[1], -1, -1) for x in (k, v))
    call = with_plain_numbers(SdpaCall(q, k, v, mask, *call[4:7], decide(q.shape[1] != k.shape[1])))
    context = present(call)
    if sink is not None and sink.requires_grad and torch.is_grad_enabled():
        context = context._replace(needs_grad=True)
    return call, context


def _as_for_sdpa(policy: Policy, call: SdpaCall, sink: Tensor | None, has_band: bool) -> Decision:
    q, k = call[:2]
    if policy.min_tokens is None and not _is_gpu(q.device):
        policy = policy._replace(min_tokens=0)
    least = FEWEST_TOKENS if policy.min_tokens is None else policy.min_tokens
    if least and not (decide(q.shape[2] >= least) and decide(k.shape[2] >= least)):
        return Decision(reason=TOO_SHORT)
    if has_band and call.attn_mask is None:  # torch would get one; Sage does a key mask's work
        call = with_some_key_mask(call)
    return choose_op(policy, *_as_torch_gets_it(call, sink))


def with_some_key_mask(call: SdpaCall) -> SdpaCall:
    """Give the call an uninitialised mask, for asking about a call that would have one."""
    mask = call.query.new_empty(1, 1, 1, call.key.shape[2], dtype=torch.bool)
    return call._replace(attn_mask=mask)


def choose_paged(
    policy: Policy, call: SdpaCall, beyond_sdpa: dict[str, Any]
) -> Callable[..., Tensor] | None:
    """Return `paged_attention` with its options for a call that `is_decoding`, or None."""
    q, k = call[:2]
    if policy.min_tokens is not None and decide(q.shape[2] >= policy.min_tokens):
        return None  # Sage was asked for
    call, context = _as_torch_gets_it(call, beyond_sdpa.get("attn_sink"))
    if context.training or (not beyond_sdpa and has_fused_kernel(call, context)):
        return None
    if isinstance(sizes_or_refusal(call, context), str) or not decide(q.shape[0] == k.shape[0]):
        return None
    backend = own_backend(policy)
    needs_kernel = backend == "auto" and not beyond_sdpa and _is_gpu(q.device)
    if needs_kernel and not _has_kernel_for("paged_attention", call, backend):
        log_slower("decoding has no GPU kernel, torch's or ours; `torchattn-ops doctor` says why")
        return None  # the torch backend is no faster than torch's math kernel
    op = torch.ops.rocmattn.paged_attention.default
    return functools.partial(op, scale=call.scale, backend=backend, **beyond_sdpa)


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
    backend = own_backend(policy)
    may_spare_a_mask = len(band) > 0 and decision.sizes is not None
    if not (beyond_sdpa or (may_spare_a_mask and _skipping_gains(call, backend))):
        return decision.reason
    options = {"is_causal": call.is_causal, "scale": with_plain_numbers(call).scale, **options}
    return functools.partial(sage, precision="full", backend=backend, **options)
