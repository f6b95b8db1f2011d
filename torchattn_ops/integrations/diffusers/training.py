"""Notice a denoiser's training calls, and show a checkpoint's second run what the first one saw.

The second run comes during backward: outside the model's call, perhaps in another thread, and
perhaps after further calls with other prompts and grids.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torchattn_ops.core._compat import recompute
from torchattn_ops.core._compat.libraries import CHECKPOINT_FUNCTION
from torchattn_ops.integrations.diffusers.modules import thread


def _requires_grad(value: Any) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return any(map(_requires_grad, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor) and value.requires_grad


def is_training(model: nn.Module, arguments: dict[str, Any]) -> bool:
    """Whether a call of the model may be differentiated, if only through its later layers."""
    if recompute.is_on if torch.compiler.is_dynamo_compiling() else recompute.applies():
        return True
    return torch.is_grad_enabled() and (
        any(each.requires_grad for each in model.parameters()) or _requires_grad(arguments)
    )


class _CheckpointWithSequence:
    """Wraps a module's checkpoint function, so that both runs see the first's text and grid."""

    def __init__(self, checkpoint: Callable[..., Any]) -> None:
        self.checkpoint = checkpoint

    def __call__(self, block: Any, *args: Any, **kwargs: Any) -> Any:
        return self.checkpoint(_Block(block), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the original function, so that a copy of the model is a plain one."""
        return functools.partial, (self.checkpoint,)


class _Block:
    """Stands for a block in a checkpoint, and calls it within the present call's sequence."""

    def __init__(self, block: Any) -> None:
        self._block, self._sequence = block, thread.running.sequence

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        running = thread.running
        outer, running.sequence = running.sequence, self._sequence
        try:
            return self._block(*args, **kwargs)
        finally:
            running.sequence = outer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)  # a user's checkpoint function may choose by the block


def wrap_checkpoints(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        function = vars(module).get(CHECKPOINT_FUNCTION)
        if function is not None and not isinstance(function, _CheckpointWithSequence):
            vars(module)[CHECKPOINT_FUNCTION] = _CheckpointWithSequence(function)


def unwrap_checkpoints(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if isinstance(function := vars(module).get(CHECKPOINT_FUNCTION), _CheckpointWithSequence):
            vars(module)[CHECKPOINT_FUNCTION] = function.checkpoint
