"""Decide, under a policy, which op takes an SDPA call, and call it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.shapes import certainly
from ..errors import BackendError
from .call import Broadcast, SdpaCall, is_dtensor
from .policy import Policy
from .refusal import Surroundings, sizes_or_refusal
from .speed import Work, why_slower
from .tracing import cannot_guard, decide, log_native


class Decision(NamedTuple):
    op: Callable[..., Tensor] | None = None  # with its options; None leaves the call to torch
    sizes: Broadcast | None = None  # None if no op could serve it
    reason: str = ""  # why it is left to torch


def _ranks_sharing(q: Any) -> int:
    """Among how many ranks the work is split."""
    if not is_dtensor(q):
        return 1
    return math.prod([q.device_mesh.size(i) for i, p in enumerate(q.placements) if p.is_shard()])


def _with_options(op: str, policy: Policy, call: SdpaCall) -> Callable[..., Tensor]:
    """Defaults are left out, so a graph names a backend or a precision only if its author did."""
    options: dict[str, Any] = {} if call.scale is None else {"scale": call.scale}
    if policy.precision != "auto":
        options["precision"] = policy.precision
    if policy.backend != "auto":
        options["backend"] = policy.backend
    if op == "sol":
        options.update(dict(policy.sol or ()), tensor_layout="HND")
        return functools.partial(torch.ops.rocmattn.sol.default, **options)
    if call.is_causal:
        options["is_causal"] = True
    if not policy.smooth_k:
        options["smooth_k"] = False
    return functools.partial(torch.ops.rocmattn.sage.default, **options)


def choose_op(policy: Policy, call: SdpaCall, surroundings: Surroundings) -> Decision:
    q, sizes = call.query, sizes_or_refusal(call, surroundings)
    if isinstance(sizes, str):
        return Decision(reason=sizes)
    work = Work(
        device=q.device,
        dtype=q.dtype if surroundings.autocast is None else surroundings.autocast,
        heads=math.prod(sizes.batch) * sizes.heads // _ranks_sharing(q),
        queries=q.shape[-2],
        keys=call.key.shape[-2],
        dim=q.shape[-1],
        dim_v=call.value.shape[-1],
        causal=call.is_causal,
        masked=call.attn_mask is not None,
    )
    ops = ["sage"]
    if policy.sol is not None and not work.masked and not work.causal:
        # Lengths that merely agree in an exported example are not self-attention.
        same = certainly if cannot_guard() else decide
        if same(work.queries == work.keys) and decide(work.queries >= policy.sol_min_tokens):
            ops = ["sol", "sage"]
    for op in ops:
        reason = why_slower(op, policy, work)
        if reason is None:
            return Decision(_with_options(op, policy, call), sizes)
    return Decision(sizes=sizes, reason=str(reason))


def refuse(policy: Policy, reason: str) -> None:
    """Account for a call that no op can serve."""
    if policy.strict:
        raise BackendError(
            f"this scaled_dot_product_attention call cannot be replaced: {reason}. "
            "With strict=False it is left to torch."
        )
    log_native(reason)


def account_for(policy: Policy, decision: Decision) -> None:
    """Account for a call that is left to torch. One that would merely not gain never raises."""
    if decision.sizes is None:
        refuse(policy, decision.reason)
    else:
        log_native(decision.reason)
