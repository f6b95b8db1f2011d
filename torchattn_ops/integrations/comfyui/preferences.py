"""Find the attention that a checkpoint names for the module that is running.

A module passes its `comfy_attention` to ComfyUI as `preferred_attention`, and ComfyUI drops that
before it calls an override. So hooks note which of those modules is running.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class _Running(threading.local):
    def __init__(self) -> None:
        self.modules: list[Any] = []


_running = _Running()


def _enter(module: nn.Module, args: Any) -> None:
    _running.modules.append(module)


def _leave(module: nn.Module, args: Any, result: Any) -> None:
    del _running.modules[-1:]


def preferred() -> Callable[..., Tensor] | None:
    return _running.modules[-1].comfy_attention.function if _running.modules else None


class Preferences:
    """The modules of a model that can name an attention. Their hooks last as long as this does."""

    def __init__(self, model: Any) -> None:
        modules = model.modules() if isinstance(model, nn.Module) else ()
        self._owners: list[Any] = [each for each in modules if hasattr(each, "comfy_attention")]
        self.are_followed = False

    def follow(self) -> None:
        """Add the hooks if any module names an attention, which it may do only once loaded."""
        if self.are_followed or not any(each.comfy_attention.function for each in self._owners):
            return
        self.are_followed = True
        for owner in self._owners:
            weakref.finalize(self, owner.register_forward_pre_hook(_enter).remove)
            weakref.finalize(self, owner.register_forward_hook(_leave, always_call=True).remove)
