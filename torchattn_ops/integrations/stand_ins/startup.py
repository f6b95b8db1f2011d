"""What every process of a program does first, from the folder of the stand-ins.

A copy of this file is imported there, before the program. So it imports neither torch nor our
package: it only arranges for what happens when the program imports certain modules.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from typing import Any


def _by_path(root: str) -> Any:
    """Our `imports` module, without the package around it."""
    path = os.path.join(root, "torchattn_ops", "core", "imports.py")
    spec: Any = importlib.util.spec_from_file_location("torchattn_ops_imports", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def start(root: str, counts_folder: str, freetoken_kernel: str | None, names: list[str]) -> None:
    """`root` holds our package. Calls are counted if `counts_folder` exists."""
    imports = _by_path(root)
    after_import = imports.after_import

    def ours(name: str) -> Any:
        if root not in sys.path:  # a child process may not find a checkout by itself
            sys.path.append(root)
        return importlib.import_module(f"torchattn_ops.{name}")

    if freetoken_kernel:
        after_import(freetoken_kernel, lambda: ours("integrations.stand_ins.freetoken").serve())
    if "aiter" in names:
        sys.meta_path.append(imports.AbsentAiter)
        after_import("aiter", lambda: ours("integrations.stand_ins.aiter").serve())
    if "flash_mla" in names:
        after_import("flash_mla", lambda: ours("integrations.stand_ins.real_flash_mla").share())
    if os.path.isdir(counts_folder):
        after_import("torchattn_ops", lambda: ours("core.counts").copy_to(counts_folder))
