"""Serve a call that repeats an earlier one's signature by replaying that one's plan.

A model makes the same few calls over and over, and for a small one the checks, the routing and
the planning would take longer than the kernels.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchattn_ops.core import cache, routing, variables
from torchattn_ops.core.backends import PACKAGES
from torchattn_ops.core.counts import count, promotion_counters
from torchattn_ops.core.spec import OpSpec, Result
from torchattn_ops.core.target import assumed_targets, is_capturing
from torchattn_ops.core.tuning.store import imposed

_T = TypeVar("_T")


class Replay(NamedTuple):
    """What the cache holds under a signature."""

    plan: Callable[..., Result]
    op: str
    backend: str

    def run(self, tensors: Iterable[Tensor]) -> Result | None:
        """Run and count the call. None if it must be routed again, as a first call would be."""
        # A package may be unfit for a graph capture, which a signature does not show.
        if self.backend in PACKAGES and is_capturing(next(iter(tensors)).device):
            return None
        try:
            result = self.plan(*tensors)
        except Exception as error:
            if routing.must_propagate(error):
                raise
            return None
        count(self.op, self.backend)
        return result


def circumstances() -> list[Any]:
    """All that a route or a plan depends on, but for the call itself and a graph capture."""
    facts = [len(routing.failures), not promotion_counters, *variables.snapshot()]
    facts += assumed_targets
    facts += imposed
    for name in PACKAGES:
        facts.append(id(sys.modules.get(name)))
    return facts


def add_arguments(facts: list[Any], args: Iterable[Any]) -> list[Tensor]:
    """Append positional arguments' part of a signature to `facts`, and return their tensors."""
    tensors = []
    for arg in args:
        if isinstance(arg, Tensor):
            tensors.append(arg)
            facts += arg.shape, arg.stride(), arg.dtype, arg.device, arg.data_ptr() & 15
        else:
            facts.append(arg)
    return tensors


def route_and_run(
    spec: OpSpec, args: tuple[Any, ...], kwargs: dict[str, Any], signature: Hashable
) -> Result:
    """Check, route, plan and run a call, and keep a `Replay` of it under `signature`."""
    call = spec.prepare(*args, **kwargs)
    result, backend, plan = routing.run(call)
    count(call.op, backend)
    if plan is not None:
        cache.keep(signature, Replay(plan, call.op, backend))
    return result


def serve(spec: OpSpec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Result:
    """Run an op on real tensors. This is every op's kernel in torch's dispatcher."""
    facts = circumstances()
    facts.append(spec)
    for name, value in kwargs.items():
        facts += name, (tuple(value) if type(value) is list else value)
    tensors = add_arguments(facts, args)
    signature = tuple(facts)
    if (replay := cache.find(signature)) and (result := replay.run(tensors)) is not None:
        return result
    return route_and_run(spec, args, kwargs, signature)


def remembered(decide: Callable[..., _T], facts: Hashable, device: torch.device, *args: Any) -> _T:
    """Cache `decide(*args)`, which depends only on `facts` and on the routes, and is not None."""
    key = (decide, facts, *circumstances())
    decision = cache.find(key)
    if decision is None:
        decision = decide(*args)
        if not is_capturing(device):  # a backend may refuse for that reason alone
            cache.keep(key, decision)
    return decision
