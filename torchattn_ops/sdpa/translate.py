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
from ..ops import fitting
from .call import Broadcast, SdpaCall, is_dtensor
from .policy import Policy
from .refusal import Surroundings, sizes_or_refusal
from .speed import TOO_SHORT, Least, Work, least_to_gain
from .tracing import cannot_guard, decide, log_native, log_no_sol, trusts_strides


class Decision(NamedTuple):
    op: Callable[..., Tensor] | None = None  # with its options; None leaves the call to torch
    sizes: Broadcast | None = None  # None if no op could serve it
    reason: str = ""  # why it is left to torch


def _ranks_sharing(q: Any) -> int:
    """Among how many ranks the work is split."""
    if not is_dtensor(q):
        return 1
    return math.prod([q.device_mesh.size(i) for i, p in enumerate(q.placements) if p.is_shard()])


def _masked_sol(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **options: Any) -> Tensor:
    mask = fitting.as_key_mask(mask, trusts_strides())
    return fitting.with_key_mask(torch.ops.rocmattn.sol.default, q, k, v, mask, **options)


def _with_options(op: str, policy: Policy, call: SdpaCall) -> Callable[..., Tensor]:
    """Defaults are left out, so a graph names a backend or a precision only if its author did."""
    options: dict[str, Any] = {} if call.scale is None else {"scale": call.scale}
    if policy.precision != "auto":
        options["precision"] = policy.precision
    if policy.backend != "auto":
        options["backend"] = policy.backend
    if op == "sol":
        options.update(dict(policy.sol or ()), tensor_layout="HND")
        sol = torch.ops.rocmattn.sol.default if call.attn_mask is None else _masked_sol
        return functools.partial(sol, **options)
    if call.is_causal:
        options["is_causal"] = True
    if not policy.smooth_k:
        options["smooth_k"] = False
    return functools.partial(torch.ops.rocmattn.sage.default, **options)


class Choice(NamedTuple):
    """The decisions about a kind of call, among which its lengths choose."""

    otherwise: Decision
    sage: tuple[Least, Decision] | None = None
    sol: tuple[Least, Decision] | None = None
    sol_min_queries: int = 0
    sink_end: int = 0  # a call with fewer keys cannot hold the sink

    def at_lengths_of(self, call: SdpaCall) -> Decision:
        if self.sage is None and self.sol is None:
            return self.otherwise
        queries, keys = call.query.shape[-2], call.key.shape[-2]
        if self.sol is not None:
            if obstacle := self._obstacle_to_sol(queries, keys):
                log_no_sol(obstacle)
            elif self.sol[0].is_reached(queries, keys):
                return self.sol[1]
        if self.sage is not None and self.sage[0].is_reached(queries, keys):
            return self.sage[1]
        return self.otherwise

    def _obstacle_to_sol(self, queries: int, keys: int) -> str | None:
        if cannot_guard() and not certainly(queries <= keys):  # it may fit only in the example
            return "an export whose ranges allow more queries than keys"
        if not decide(queries <= keys):
            return "more queries than keys"
        if not decide(fitting.has_enough_queries(queries, keys)):
            return fitting.TOO_FEW_QUERIES
        if not decide(queries >= self.sol_min_queries):
            return "fewer queries than sol_min_tokens"
        return None if decide(keys >= self.sink_end) else "too few keys for the sink"


def _suits_sol(call: SdpaCall, sizes: Broadcast) -> bool:
    """Its lengths aside."""
    if call.is_causal:
        log_no_sol("a call with is_causal")
    elif call.attn_mask is None:
        return True
    else:
        by_head = certainly(sizes.heads == sizes.kv_heads) and not is_dtensor(call.query)
        if fitting.is_key_mask(call.attn_mask, call.key.shape[-2], trusts_strides(), by_head):
            return True
        log_no_sol(fitting.NO_KEY_MASK)
    return False


def choice_for(policy: Policy, call: SdpaCall, surroundings: Surroundings) -> Choice:
    """It holds for every call whose lengths differ, but fit together in the same way."""
    q, sizes = call.query, sizes_or_refusal(call, surroundings)
    if isinstance(sizes, str):
        return Choice(Decision(reason=sizes))
    work = Work(
        device=q.device,
        dtype=q.dtype if surroundings.autocast is None else surroundings.autocast,
        heads=math.prod(sizes.batch) * sizes.heads // _ranks_sharing(q),
        dim=q.shape[-1],
        dim_v=call.value.shape[-1],
        causal=call.is_causal,
        masked=call.attn_mask is not None,
    )
    with_sol = policy.sol is not None and _suits_sol(call, sizes)
    offers, reason = {}, TOO_SHORT
    for op in ("sol", "sage") if with_sol else ("sage",):
        least = least_to_gain(op, policy, work)
        if isinstance(least, str):
            reason = least
            if op == "sol":
                log_no_sol(f"such a call: {least}")
        else:
            reason = TOO_SHORT
            offers[op] = least, Decision(_with_options(op, policy, call), sizes)
    otherwise = Decision(sizes=sizes, reason=reason)
    of_sol = dict(policy.sol or ())
    sink_end = (of_sol.get("sink_start") or 0) + of_sol.get("sink_tokens", 0)
    return Choice(otherwise, offers.get("sage"), offers.get("sol"), policy.sol_min_tokens, sink_end)


def choose_op(policy: Policy, call: SdpaCall, surroundings: Surroundings) -> Decision:
    return choice_for(policy, call, surroundings).at_lengths_of(call)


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
