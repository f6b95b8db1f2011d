"""Modules named `sageattention` and `sol_attn`, for programs that import those packages.

They are written to a temporary folder on `sys.path`. So nothing is installed that could shadow
the real packages, version checks find metadata, and spawned processes find the modules too.
"""

from __future__ import annotations

import importlib
import os
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from ..handle import Handle

# Each package's version, and the submodule that programs also import its functions from.
_PACKAGES = {"sageattention": ("2.2.0", "core"), "sol_attn": ("0.1.0", "interface")}
_ROOT = str(Path(__file__).parents[3])  # a child process may not find a checkout by itself


def _write_package(root: Path, name: str, version: str, submodule: str) -> None:
    source = (
        "import sys\n"
        f"sys.path += [path for path in [{_ROOT!a}] if path not in sys.path]\n"
        f"from {__name__}.{name} import *\n"
        "__torchattn_ops_stand_in__ = True\n"
        f"__version__ = {version!r}\n"
    )
    metadata = root / f"{name}-{version}.dist-info"
    (root / name).mkdir()
    metadata.mkdir()
    (root / name / "__init__.py").write_text(f"{source}from . import {submodule}\n")
    (root / name / f"{submodule}.py").write_text(source)
    (metadata / "top_level.txt").write_text(f"{name}\n")
    (metadata / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        "Summary: A stand-in served by torchattn-ops\n"
    )


def write_packages(folder: str) -> str:
    """Gives the PYTHONPATH with which a process finds them."""
    for name, (version, submodule) in _PACKAGES.items():
        _write_package(Path(folder), name, version, submodule)
    return os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))


def _unload() -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in _PACKAGES]
    return {name: sys.modules.pop(name) for name in names}


_handles: list[Handle] = []  # the stand-ins stay until each of these is undone
_shared = Handle()


def _install() -> None:
    folder = tempfile.TemporaryDirectory(prefix="torchattn-ops-")
    _shared.on_undo(folder.cleanup)
    path = write_packages(folder.name)
    real = _unload()
    sys.path.insert(0, folder.name)

    def restore() -> None:
        sys.path[:] = [entry for entry in sys.path if entry != folder.name]
        _unload()
        sys.modules.update(real)

    _shared.on_undo(restore)
    _shared.set_item(os.environ, "PYTHONPATH", path)
    for name in _PACKAGES:
        importlib.import_module(name)


def install_stand_ins() -> Handle:
    """Serve `sageattention` and `sol_attn` with the ops, in this process and its children.

    Call it before importing the program that uses them. It hides the real packages, if they are
    installed, until the undo.
    """
    if not _handles:
        _install()
    handle = Handle()
    _handles.append(handle)

    def release() -> None:
        _handles.remove(handle)
        if not _handles:
            _shared.undo()

    handle.on_undo(release)
    return handle
