"""Lazy imports, and callbacks that run when the program imports a module.

integrations/stand_ins/startup.py loads this file by its path, so it must not import torch.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, Callable[[], object]] = {}


class _Loader:
    """Wraps a module's own loader, to call the waiting callback after the module has run."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        if callback := _waiting.get(self._spec.name):
            callback()  # if it raises, the import fails, and the next import calls it again
            stop_waiting(self._spec.name)


class _Finder:
    """Gives a `_Loader` to each module that a callback waits for, and ignores all others."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None and spec.loader is not None:
                spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


def after_import(module: str, callback: Callable[[], object]) -> None:
    """Call `callback` as soon as `module` has been imported, which may be now."""
    if module in sys.modules:
        if sys.modules[module] is not None:
            callback()
        return
    _waiting[module] = callback
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def stop_waiting(module: str) -> None:
    """Cancel `after_import` for a module that has not been imported yet."""
    _waiting.pop(module, None)


@functools.cache
def load(name: str) -> Any:
    """Import one of this package's modules. A repeated call is faster than an import statement."""
    return importlib.import_module(f"torchattn_ops.{name}")
