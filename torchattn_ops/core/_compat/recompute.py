"""Notice checkpointed training, in which a call that needs no gradient is part of one all the same.

A checkpoint runs its function twice, and differentiates the second run. Both must take one route:
else the gradient is taken at other activations than those which made the loss.

Reading the module's attribute `is_on` calls `applies()`. Dynamo can guard on an attribute.
"""

from __future__ import annotations

from typing import Any

import torch

from torchattn_ops.core._compat.names import find, warn_missing

_NAMES = (
    "_C._is_fwd_grad_enabled",
    "_C._current_graph_task_id",
    "_C._autograd._top_saved_tensors_default_hooks",
)
_forward_grad_enabled, _backward_pass, _saved_tensor_hooks = (find(torch, name) for name in _NAMES)
_MISSING = " or ".join(f"torch.{name}" for name in _NAMES if find(torch, name) is None)


def applies() -> bool:
    """Whether this may be either run of a reentrant checkpoint, or of one that works by hooks.

    A reentrant checkpoint is an autograd Function, and torch turns forward-mode differentiation
    off inside those. Nothing tells whether its backward will run, so every Function counts.
    """
    if torch.is_inference_mode_enabled():
        return False
    if _MISSING:
        warn_missing(_MISSING, "SDPA calls outside torch.inference_mode() count as training")
        return True
    if _backward_pass() != -1 or not _forward_grad_enabled():
        return True
    hooks = _saved_tensor_hooks(True)
    return bool(hooks) and (
        torch.is_grad_enabled() or "checkpoint" in getattr(hooks[0], "__module__", "")
    )


def is_in_backward() -> bool:
    """Whether autograd's engine is the caller, as in a checkpoint's second run. True if unknown."""
    return bool(_MISSING) or _backward_pass() != -1


def __getattr__(name: str) -> Any:
    if name != "is_on":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return applies()


def guard_compiled_graph() -> bool:
    """Have Dynamo recompile when `applies()` changes. Returns False if that cannot be arranged."""
    try:
        from torch._dynamo.guards import GuardBuilder, install_guard
        from torch._dynamo.source import AttrSource
        from torch._dynamo.symbolic_convert import InstructionTranslator

        if torch._guards.TracingContext.try_get() is not None:  # else Dynamo is not the caller
            source = AttrSource(InstructionTranslator.current_tx().import_source(__name__), "is_on")
            install_guard(source.make_guard(GuardBuilder.CONSTANT_MATCH))
    except (ImportError, AttributeError) as error:
        warn_missing(f"way to guard a graph ({error})", "the rocmattn backend leaves SDPA to torch")
        return False
    return True
