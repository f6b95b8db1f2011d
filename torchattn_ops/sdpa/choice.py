"""Decide who serves an SDPA call: Sol, Sage or torch. Eager calls and graphs both ask here."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.core._compat.tracing import certainly
from torchattn_ops.core.errors import BackendError
from torchattn_ops.ops.sparse import from_sdpa
from torchattn_ops.sdpa.call import Broadcast, SdpaCall, is_dtensor
from torchattn_ops.sdpa.native import has_fused_kernel
from torchattn_ops.sdpa.policy import Policy, policy_as_json
from torchattn_ops.sdpa.refusal import CallContext, sizes_or_refusal
from torchattn_ops.sdpa.speed import expected_gain
from torchattn_ops.sdpa.tracing import (
    cannot_guard,
    decide,
    log_native,
    log_no_sol,
    noting_guesses,
    trusts_strides,
)

TRAINING_IS_EXACT = (
    "it may be in training, which is exact unless train=True; to infer, use torch.no_grad(), or "
    "torch.inference_mode() inside a checkpoint or an autograd Function"
)


class Decision(NamedTuple):
    """Who serves a call."""

    op: Callable[..., Tensor] | None = None  # takes the 4-D tensors; None leaves the call to torch
    sizes: Broadcast | None = None  # None if no op could serve the call
    reason: str = ""  # why it is left to torch


def choose_op(policy: Policy, call: SdpaCall, context: CallContext) -> Decision:
    """Choose Sol if it is wanted, suits the call and gains; else Sage if it gains; else torch."""
    sizes = sizes_or_refusal(call, context)
    if isinstance(sizes, str):
        return Decision(reason=sizes)
    if context.training and not policy.train:
        return _train_exactly(policy, call, sizes, context)
    if not cannot_guard() or is_dtensor(call.query):
        sol = _try_sol(policy, call, sizes, context)
        return _try_sage(policy, call, sizes, context) if sol is None else sol

    # An exported program must also serve lengths at which the example's answer is wrong.
    with noting_guesses() as guesses:
        sol = _try_sol(policy, call, sizes, context)
        sol_was_guessed = bool(guesses)
        decision = _try_sage(policy, call, sizes, context) if sol is None else sol
    # Sage may stand in for torch at any length. Sol may not, and torch would forgo the gain.
    if not sol_was_guessed and not (guesses and decision.op is None):
        return decision
    options = {"policy": policy_as_json(policy), "is_causal": call.is_causal, "scale": call.scale}
    return Decision(functools.partial(torch.ops.rocmattn._sdpa.default, **options), sizes)


def _train_exactly(
    policy: Policy, call: SdpaCall, sizes: Broadcast, context: CallContext
) -> Decision:
    """Choose torch's fused kernel; or where there is none, Sage at "full" for its linear memory."""
    if not has_fused_kernel(call, context):
        backend = policy.backend if policy.backend in ("triton", "torch") else "auto"
        exact = Policy(policy.min_tokens, precision="full", backend=backend)
        decision = _try_sage(exact, call, sizes, context)
        if decision.op is not None:
            return decision
    return Decision(None, sizes, TRAINING_IS_EXACT)


def _shared_options(policy: Policy, precision: str, call: SdpaCall) -> dict[str, Any]:
    """Keywords that both ops take. Defaults are left out, so that a graph names no backend."""
    options: dict[str, Any] = {} if call.scale is None else {"scale": call.scale}
    if precision != "auto":
        options["precision"] = precision
    if policy.backend != "auto":
        options["backend"] = policy.backend
    return options


def _try_sage(policy: Policy, call: SdpaCall, sizes: Broadcast, context: CallContext) -> Decision:
    precision, reason = expected_gain("sage", policy, call, sizes, context)
    if precision is None:
        return Decision(None, sizes, reason)
    options = _shared_options(policy, precision, call)
    if call.is_causal:
        options["is_causal"] = True
    if not policy.smooth_k:
        options["smooth_k"] = False
    return Decision(functools.partial(torch.ops.rocmattn.sage.default, **options), sizes)


def _try_sol(
    policy: Policy, call: SdpaCall, sizes: Broadcast, context: CallContext
) -> Decision | None:
    """Return the decision for Sol, or log why the call does not use it and return None."""
    if policy.sol is None:
        return None
    if obstacle := _mask_obstacle(call, sizes):
        log_no_sol(obstacle)
        return None
    precision, reason = expected_gain("sol", policy, call, sizes, context)
    if precision is None:
        log_no_sol(f"such a call: {reason}")
        return None
    if obstacle := _length_obstacle(policy, call.query.shape[-2], call.key.shape[-2]):
        log_no_sol(obstacle)
        return None
    options = _shared_options(policy, precision, call)
    options.update(dict(policy.sol), tensor_layout="HND")
    sol = torch.ops.rocmattn.sol.default if call.attn_mask is None else _masked_sol
    return Decision(functools.partial(sol, **options), sizes)


def _mask_obstacle(call: SdpaCall, sizes: Broadcast) -> str | None:
    """Why Sol cannot apply the call's mask or causality, or None if it can."""
    if call.is_causal:
        return "a call with is_causal"
    if call.attn_mask is None:
        return None
    by_head = certainly(sizes.heads == sizes.kv_heads) and not is_dtensor(call.query)
    if from_sdpa.is_key_mask(call.attn_mask, call.key.shape[-2], trusts_strides(), by_head):
        return None
    return from_sdpa.NO_KEY_MASK


def _length_obstacle(policy: Policy, queries: int, keys: int) -> str | None:
    """Why Sol does not suit these lengths, or None if it does."""
    if cannot_guard() and not certainly(queries <= keys):  # it may hold only in the example
        return "an export whose ranges allow more queries than keys"
    if not decide(queries <= keys):
        return "more queries than keys"
    if not decide(from_sdpa.has_enough_queries(queries, keys)):
        return from_sdpa.TOO_FEW_QUERIES
    if not decide(queries >= policy.sol_min_tokens):
        return "fewer queries than sol_min_tokens"
    options = dict(policy.sol or ())
    sink_end = (options.get("sink_start") or 0) + options.get("sink_tokens", 0)
    return None if decide(keys >= sink_end) else "too few keys for the sink"


def _masked_sol(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **options: Any) -> Tensor:
    mask = from_sdpa.as_key_mask(mask, trusts_strides())
    return from_sdpa.with_key_mask(torch.ops.rocmattn.sol.default, q, k, v, mask, **options)


def refuse(policy: Policy, reason: str) -> None:
    """Log that no op can serve a call, or raise if the policy is strict."""
    if policy.strict:
        raise BackendError(
            f"this scaled_dot_product_attention call cannot be replaced: {reason}. "
            "With strict=False it is left to torch."
        )
    log_native(reason)


def report_left_to_torch(policy: Policy, decision: Decision) -> None:
    """Log why a call is left to torch. Under `strict`, raise unless it would merely not gain."""
    if decision.sizes is None:
        refuse(policy, decision.reason)
    else:
        log_native(decision.reason)
