"""An installed FlashMLA is not hidden: it loses only the calls that the op can serve."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from torchattn_ops.core.errors import ArgumentError, describe
from torchattn_ops.core.reports import warn_once
from torchattn_ops.integrations.stand_ins import flash_mla
from torchattn_ops.integrations.stand_ins.replaced import replace

NAME = "flash_mla"
FOLDER_PREFIX = "torchattn-ops-"


def find() -> ModuleSpec | None:
    """The package that would be imported if there were no stand-in."""
    path = [entry for entry in sys.path if not _holds_stand_ins(str(entry))]
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec"):
            spec = finder.find_spec(NAME, path if finder is PathFinder else None)
            folder = os.path.dirname(os.path.dirname(spec.origin)) if spec and spec.origin else None
            if folder is not None and not _holds_stand_ins(folder):
                return spec
    return None


def _holds_stand_ins(folder: str) -> bool:
    name = os.path.basename(folder)  # such a folder has a module of its own name
    return name.startswith(FOLDER_PREFIX) and os.path.isfile(os.path.join(folder, f"{name}.py"))


def _ours_or(real: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def either(*args: Any, **kwargs: Any) -> Any:
        try:
            return ours(*args, **kwargs)
        except (ArgumentError, TypeError) as error:  # another release may take more than we do
            reason = error.args[0].partition(". ")[0]
        warn_once(f"{ours.__name__} goes to the installed flash_mla, and not the op: {reason}")
        return real(*args, **kwargs)

    return either


def share() -> None:
    """Take DeepSeek-V4's calls of the package that has been imported, wherever it came from."""
    package = sys.modules[NAME]
    if hasattr(package, "__torchattn_ops_stand_in__"):
        return
    functions = (flash_mla.flash_mla_with_kvcache, flash_mla.flash_mla_sparse_fwd)
    for module in filter(None, [package, sys.modules.get(f"{NAME}.flash_mla_interface")]):
        real = {ours: vars(module).get(ours.__name__) for ours in functions}
        replace(module, {f.__name__: _ours_or(other, f) for f, other in real.items() if other})


def load() -> bool:
    """While the stand-in is being imported, put the real package in its place, if there is one."""
    spec = find()
    if spec is None or spec.loader is None:
        return False
    stand_in = sys.modules[NAME]
    package = sys.modules[NAME] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(package)
    except (ImportError, OSError) as error:  # such as a build for another GPU
        for name in [name for name in sys.modules if name.startswith(f"{NAME}.")]:
            del sys.modules[name]
        sys.modules[NAME] = stand_in
        warn_once(f"the installed flash_mla is replaced by the stand-in: import {describe(error)}")
        return False
    share()
    return True
