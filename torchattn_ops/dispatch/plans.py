"""Serve a call that repeats an earlier one's signature without checking or routing it again.

A model makes the same few calls over and over, and for a small one the checks, the routing and
the planning take longer than the kernels.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import cache, variables
from ..calls import Result
from ..target import assumed_targets, is_capturing
from ..tuning.store import imposed
from . import routing
from .candidates import PACKAGES
from .counts import count

_T = TypeVar("_T")


def _circumstances() -> list[Any]:
    """All that a route depends on, but for the call itself and a graph capture."""
    facts = [len(routing.failures), *variables.snapshot(), *assumed_targets, *imposed]
    for name in PACKAGES:
        facts.append(id(sys.modules.get(name)))
    return facts


def remembered(decide: Callable[..., _T], facts: Hashable, device: torch.device, *args: Any) -> _T:
    """`decide(*args)`, which depends only on `facts` and on the routes, and is not None."""
    key = (decide, facts, *_circumstances())
    decision = cache.find(key)
    if decision is None:
        decision = decide(*args)
        if not is_capturing(device):  # see `routing.run`
            cache.keep(key, decision)
    return decision


def serve(
    op: str,
    counted_as: str,
    request: Callable[..., routing.Request],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Result:
    """Run an op. `request` checks its arguments, if they are not those of an earlier call."""
    facts = _circumstances()
    facts.append(op)
    for name, value in kwargs.items():
        facts += name, (tuple(value) if type(value) is list else value)
    tensors = []
    for arg in args:
        if isinstance(arg, Tensor):
            tensors.append(arg)
            facts += arg.shape, arg.stride(), arg.dtype, arg.device, arg.data_ptr() & 15
        else:
            facts.append(arg)
    signature = tuple(facts)
    if plan := cache.find(signature):
        try:
            result = plan(*tensors)
        except Exception as error:
            if routing.must_propagate(error):
                raise
            cache.drop(signature)  # routing meets the failure again, as a first call would
        else:
            count(counted_as, "triton")
            return result

    result, plan = routing.run(request(*args, **kwargs))
    if plan is not None:
        cache.keep(signature, plan)
    return result
