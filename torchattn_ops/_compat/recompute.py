"""Notice checkpointed training, in which a call that needs no gradient is part of one all the same.

A checkpoint runs its function twice, and differentiates the second run. Both must be torch's: else
the gradient is taken at other activations than those which made the loss.

The attribute `is_on` is `applies()`, found anew at each read. So Dynamo guards on it.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch

from .names import find, require

_PURPOSE = "notice checkpointing"
_forward_grad_enabled = require(torch, "_C._is_fwd_grad_enabled", to=_PURPOSE)
_backward_pass = require(torch, "_C._current_graph_task_id", to=_PURPOSE)
_saved_tensor_hooks = require(torch, "_C._autograd._top_saved_tensors_default_hooks", to=_PURPOSE)
_APPLY = require(torch.autograd.Function, "apply.__func__.__code__", to=_PURPOSE)


def _has_backward(apply: FrameType, forward: FrameType) -> bool:
    """Of the frames of an autograd Function."""
    names = forward.f_code.co_varnames
    context = forward.f_locals.get(names[0]) if names else None
    if isinstance(context, tuple) and context:  # a decorator's `*args`
        context = context[0]
    if isinstance(context, torch.autograd.function.FunctionCtx):
        return bool(getattr(context, "next_functions", True))
    arguments = apply.f_locals.get("args")  # one with `setup_context` has no context yet
    return arguments is None or any(getattr(each, "requires_grad", False) for each in arguments)


def _is_in_recorded_function() -> bool:
    frame = sys._getframe()
    while caller := frame.f_back:
        if caller.f_code is _APPLY and _has_backward(caller, frame):
            return True
        frame = caller
    return False


def applies() -> bool:
    """Whether this is either run of a reentrant checkpoint, or of one that works by hooks."""
    if torch.is_inference_mode_enabled():
        return False
    if _backward_pass() != -1:
        return True
    hooks = _saved_tensor_hooks(True)
    if hooks and (torch.is_grad_enabled() or "checkpoint" in getattr(hooks[0], "__module__", "")):
        return True
    return not _forward_grad_enabled() and _is_in_recorded_function()  # a Function turns that off


def __getattr__(name: str) -> Any:
    if name != "is_on":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return applies()


def guard_compiled_graph() -> None:
    """For a compile backend: have Dynamo compile again when `applies()` changes."""
    if find(torch, "_guards.TracingContext.try_get")() is None:
        return
    dynamo, to = "torch._dynamo", "compile safely under checkpointing"
    tracer = require(dynamo, "symbolic_convert.InstructionTranslator.current_tx", to=to)()
    source = require(dynamo, "source.AttrSource", to=to)(tracer.import_source(__name__), "is_on")
    guard = source.make_guard(require(dynamo, "guards.GuardBuilder.CONSTANT_MATCH", to=to))
    require(dynamo, "guards.install_guard", to=to)(guard)
