"""Decide, under a policy, which op takes an SDPA call, and call it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.core._compat.tracing import certainly
from torchattn_ops.core.errors import BackendError
from torchattn_ops.ops.sparse import from_sdpa
from torchattn_ops.sdpa.call import Broadcast, SdpaCall, is_dtensor
from torchattn_ops.sdpa.fused import has_fused_kernel
from torchattn_ops.sdpa.policy import Policy, policy_as_json
from torchattn_ops.sdpa.refusal import Surroundings, sizes_or_refusal
from torchattn_ops.sdpa.speed import KEY_MASKED, QUERY_MASKED, Offer, Work, offers_for
from torchattn_ops.sdpa.tracing import (
    cannot_guard,
    decide,
    log_native,
    log_no_sol,
    noting_guesses,
    trusts_strides,
)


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
    mask = from_sdpa.as_key_mask(mask, trusts_strides())
    return from_sdpa.with_key_mask(torch.ops.rocmattn.sol.default, q, k, v, mask, **options)


def _with_options(op: str, policy: Policy, precision: str, call: SdpaCall) -> Callable[..., Tensor]:
    """Defaults are left out, so a graph names a backend only if its author did."""
    options: dict[str, Any] = {} if call.scale is None else {"scale": call.scale}
    if precision != "auto":
        options["precision"] = precision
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
    sage: tuple[tuple[Offer, Decision], ...] = ()
    sol: tuple[tuple[Offer, Decision], ...] = ()
    sol_min_queries: int = 0
    sink_end: int = 0  # a call with fewer keys cannot hold the sink
    autocast: torch.dtype | None = None

    def at_lengths_of(self, call: SdpaCall) -> Decision:
        if not (self.sage or self.sol):
            return self.otherwise
        queries, keys = call.query.shape[-2], call.key.shape[-2]
        for offer, decision in self.sol:
            if obstacle := self._obstacle_to_sol(queries, keys):
                log_no_sol(obstacle)
            elif offer.least.is_reached(queries, keys):
                return decision
        for offer, decision in self.sage:
            # Asked first, so that with a fused kernel a graph gets no guard on these lengths.
            if offer.fused is not None and offer.fused != has_fused_kernel(call, self.autocast):
                continue
            if offer.least.is_reached(queries, keys):
                return decision
        return self.otherwise

    def _obstacle_to_sol(self, queries: int, keys: int) -> str | None:
        if cannot_guard() and not certainly(queries <= keys):  # it may fit only in the example
            return "an export whose ranges allow more queries than keys"
        if not decide(queries <= keys):
            return "more queries than keys"
        if not decide(from_sdpa.has_enough_queries(queries, keys)):
            return from_sdpa.TOO_FEW_QUERIES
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
        if from_sdpa.is_key_mask(call.attn_mask, call.key.shape[-2], trusts_strides(), by_head):
            return True
        log_no_sol(from_sdpa.NO_KEY_MASK)
    return False


def _kind_of(mask: Tensor | None) -> str | None:
    if mask is None:
        return None
    return KEY_MASKED if from_sdpa.has_one_row(mask, trusts_strides()) else QUERY_MASKED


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
        mask=_kind_of(call.attn_mask),
    )
    with_sol = policy.sol is not None and _suits_sol(call, sizes)
    found: dict[str, tuple[tuple[Offer, Decision], ...]] = {"sol": ()}
    for op in ("sol", "sage") if with_sol else ("sage",):
        offers, reason = offers_for(op, policy, work)
        if op == "sol" and not offers:
            log_no_sol(f"such a call: {reason}")
        found[op] = tuple(
            (offer, Decision(_with_options(op, policy, offer.precision, call), sizes))
            for offer in offers
            if not (offer.fused is False and surroundings.fused)
        )
    otherwise = Decision(sizes=sizes, reason=reason)
    of_sol = dict(policy.sol or ())
    sink_end = (of_sol.get("sink_start") or 0) + of_sol.get("sink_tokens", 0)
    return Choice(
        otherwise, found["sage"], found["sol"], policy.sol_min_tokens, sink_end,
        surroundings.autocast,
    )  # fmt: skip


def choose_op(policy: Policy, call: SdpaCall, surroundings: Surroundings) -> Decision:
    choice = choice_for(policy, call, surroundings)
    if not cannot_guard() or is_dtensor(call.query):
        return choice.at_lengths_of(call)
    with noting_guesses() as guesses:
        decision = choice.at_lengths_of(call)
    # Sage may stand in for torch at any length. Sol may not, and torch would forgo the gain.
    if not guesses or (decision.op is not None and not choice.sol):
        return decision
    options = {"is_causal": call.is_causal, "scale": call.scale}
    text = policy_as_json(policy)
    return Decision(
        functools.partial(torch.ops.rocmattn._sdpa.default, policy=text, **options), decision.sizes
    )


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
