"""The code that runs first in each process of a program that has the stand-ins.

A copy of this file is imported from the stand-ins' folder, before the program. So it imports
neither torch nor this package: it only sets callbacks on the import of certain modules.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AbsentAiter:
    """An import finder that provides an empty `aiter` if none is installed. It is tried last."""

    @classmethod
    def find_spec(cls, name: str, *where: object) -> ModuleSpec | None:
        if name != "aiter":
            return None
        # xDiT and the engines take a successful import for the whole of aiter, and then import its
        # kernels. LightX2V needs this one, and only borrows other kernels from an engine.
        loaded = sys.modules.keys()
        is_engine = loaded & {"vllm", "sglang"} and not loaded & {"lightx2v", "lightx2v_platform"}
        if "xfuser" in loaded or is_engine:
            return None
        return ModuleSpec(name, cls, is_package=True)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        vars(module)["__torchattn_ops_stand_in__"] = True


def _load_imports(root: str) -> Any:
    """Load core/imports.py by its path, so that neither the package nor torch is imported."""
    path = os.path.join(root, "torchattn_ops", "core", "imports.py")
    spec: Any = importlib.util.spec_from_file_location("torchattn_ops_imports", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def start(root: str, counts_folder: str, patches: dict[str, str]) -> None:
    """Arrange for the patches and the counting, each to start when its module is imported.

    Args:
        root: the folder that holds this package.
        counts_folder: if it exists, the ops' calls are counted in it.
        patches: for a module's name, the function of patches.py to call once it is imported.
    """
    after_import = _load_imports(root).after_import

    def call(module: str, function: str, *args: str) -> None:
        if root not in sys.path:  # a child process may not find a checkout by itself
            sys.path.append(root)
        getattr(importlib.import_module(f"torchattn_ops.{module}"), function)(*args)

    if "aiter" in patches:
        sys.meta_path.append(AbsentAiter)  # type: ignore[arg-type]
    for module, function in patches.items():
        after_import(module, functools.partial(call, "integrations.stand_ins.patches", function))
    if os.path.isdir(counts_folder):
        after_import("torchattn_ops", lambda: call("core.counts", "copy_to", counts_folder))
