"""Stand-ins for `sageattention`, `sol_attn`, `flash_mla`, and parts of aiter and FreeToken."""

from __future__ import annotations

import importlib
import os
import sys
import tempfile
from collections.abc import Collection
from types import ModuleType
from typing import Any

from torchattn_ops.core import imports
from torchattn_ops.core._compat.hosts import FREETOKEN_KERNEL
from torchattn_ops.integrations.handle import Handle
from torchattn_ops.integrations.stand_ins import aiter, freetoken, real_flash_mla, replaced
from torchattn_ops.integrations.stand_ins.folder import chosen, write_packages
from torchattn_ops.integrations.stand_ins.real_flash_mla import FOLDER_PREFIX

__all__ = ["FOLDER_PREFIX", "install_stand_ins", "write_packages"]

_HIDDEN = ("sageattention", "sol_attn")
_handles: list[Handle] = []  # the stand-ins stay until each of these is undone
_shared = Handle()


def _unload(packages: Collection[str]) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def _is_stand_in(name: str) -> bool:
    return hasattr(sys.modules.get(name), "__torchattn_ops_stand_in__")


def _install(names: list[str]) -> None:
    folder = tempfile.TemporaryDirectory(prefix=FOLDER_PREFIX)
    _shared.on_undo(folder.cleanup)
    path = write_packages(folder.name)
    hidden = [name for name in _HIDDEN if name in names]
    real = _unload(hidden)
    sys.path.insert(0, folder.name)

    def restore() -> None:
        sys.path[:] = [entry for entry in sys.path if entry != folder.name]
        _unload([*hidden, *filter(_is_stand_in, (real_flash_mla.NAME, "aiter"))])
        sys.modules.update(real)

    _shared.on_undo(restore)
    _shared.on_undo(replaced.undo_point())
    _shared.set_item(os.environ, "PYTHONPATH", path)
    for name in hidden:
        importlib.import_module(name)
    if real_flash_mla.NAME in names:
        _shared.on_undo(lambda: imports.stop_waiting(real_flash_mla.NAME))
        imports.after_import(real_flash_mla.NAME, real_flash_mla.share)
    if "aiter" in names:
        finder: Any = imports.AbsentAiter
        sys.meta_path.append(finder)
        _shared.on_undo(lambda: sys.meta_path.remove(finder))
        _shared.on_undo(lambda: imports.stop_waiting("aiter"))
        imports.after_import("aiter", aiter.serve)
    if "freetoken" in names:
        _shared.on_undo(lambda: imports.stop_waiting(FREETOKEN_KERNEL))
        imports.after_import(FREETOKEN_KERNEL, freetoken.serve)


def install_stand_ins() -> Handle:
    """Serve other packages' attention with the ops, in this process and its children.

    Call it before importing the program that uses them. Until the undo, it hides `sageattention`
    and `sol_attn`, provides `flash_mla` or takes DeepSeek-V4's calls of an installed one, adds the
    gfx1201 functions that aiter lacks, and replaces FreeToken's DeepSeek-V4 kernel.
    TORCHATTN_OPS_NO_STAND_IN lists any to leave alone.
    """
    if not _handles:
        try:
            _install(chosen())
        except BaseException:
            _shared.undo()
            raise
    handle = Handle()
    _handles.append(handle)

    def release() -> None:
        _handles.remove(handle)
        if not _handles:
            _shared.undo()

    handle.on_undo(release)
    return handle
