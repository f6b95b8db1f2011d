"""Import late: our modules when a call needs them, and torch's when the program does."""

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
    """Runs a module with its own loader, and then its callback."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        if callback := _waiting.get(self._spec.name):
            callback()  # if it raises, so does the import, and the next try meets it again
            stop_waiting(self._spec.name)


class _Finder:
    """Finds nothing itself, and ignores every module that no callback waits for."""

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


class AbsentAiter:
    """Last on `sys.meta_path`, it finds an empty aiter where none is installed."""

    @classmethod
    def find_spec(cls, name: str, *where: object) -> ModuleSpec | None:
        # xDiT takes a successful import for the whole of aiter, and then imports its kernels.
        is_wanted = name == "aiter" and "xfuser" not in sys.modules
        return ModuleSpec(name, cls, is_package=True) if is_wanted else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        vars(module)["__torchattn_ops_stand_in__"] = True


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
    """Take back `after_import`, if the module is still to come."""
    _waiting.pop(module, None)


@functools.cache
def load(name: str) -> Any:
    """One of this package's modules. Unlike an import statement, it is quick the second time."""
    return importlib.import_module(f"torchattn_ops.{name}")
