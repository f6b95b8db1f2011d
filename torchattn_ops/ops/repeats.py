"""Serve a call that repeats an earlier one's signature without checking or routing it again.

A model makes the same few calls over and over, and for a small one the checks, the routing and
the planning take longer than the kernels.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .. import routing
from ..backends import triton
from ..calls import Call, Result
from ..target import assumed_targets, target_of

_MOST = 1024
_served: dict[Hashable, Callable[..., Result]] = {}

# os.environ raises and catches KeyError for an unset name, which takes microseconds.
_environment: Any = getattr(os.environ, "_data", os.environ)
_BACKEND, _AUTOTUNE = (
    name if _environment is os.environ else os.environ.encodekey(name)
    for name in (routing.BACKEND_VARIABLE, triton.AUTOTUNE_VARIABLE)
)


def forget() -> None:
    _served.clear()


def serve(
    op: str, prepare: Callable[..., Call], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Result:
    # All that the checks, the route and the plan depend on.
    facts: list[Any] = [op, *kwargs.items(), *assumed_targets]
    facts += _environment.get(_BACKEND), _environment.get(_AUTOTUNE)
    facts += id(sys.modules.get("aiter")), id(sys.modules.get("sageattention"))
    tensors = []
    for arg in args:
        if isinstance(arg, Tensor):
            tensors.append(arg)
            facts += arg.shape, arg.stride(), arg.dtype, arg.get_device(), arg.data_ptr() % 16
        else:
            facts.append(arg)
    signature = tuple(facts)
    if bound := _served.get(signature):
        result = bound(*tensors)
        routing.count((op, "triton"))
        return result

    call = prepare(*args, **kwargs)
    result, backend = routing.run(call, kwargs.get("backend", "auto"))
    if backend == "triton" and not call.is_empty() and not _capturing(call):
        if len(_served) >= _MOST:
            forget()
        _served[signature] = triton.bind(call, target_of(call.q.device))
    return result


def _capturing(call: Call) -> bool:
    """A backend may refuse a call only because it is captured, so that route is not kept."""
    return call.q.is_cuda and torch.cuda.is_current_stream_capturing()
