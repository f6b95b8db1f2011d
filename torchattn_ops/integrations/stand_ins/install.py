"""Put the stand-ins in force, in this process or in a program that `torchattn-ops run` starts.

They are written to a temporary folder on PYTHONPATH. So child processes get them too, version
checks find their metadata, and nothing is installed that could shadow the real packages later.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import Any

from torchattn_ops.core import imports
from torchattn_ops.core._compat.libraries import FREETOKEN_KERNEL
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.handle import Handle
from torchattn_ops.integrations.stand_ins import patches
from torchattn_ops.integrations.stand_ins.startup import AbsentAiter

# Each package's version, and the submodule that programs also import its functions from.
_PACKAGES = {
    "sageattention": ("2.2.0", "core"),
    "sol_attn": ("0.1.0", "interface"),
    "flash_mla": ("1.0.0", "flash_mla_interface"),
}
# For a package that is patched, the module whose import is awaited, and the patch.
_PATCHES = {
    "flash_mla": ("flash_mla", patches.patch_flash_mla),
    "aiter": ("aiter", patches.patch_aiter),
    "freetoken": (FREETOKEN_KERNEL, patches.patch_freetoken),
}
_HIDDEN = ("sageattention", "sol_attn")  # the stand-in wins even if the real package is installed
_VARIABLE = "TORCHATTN_OPS_NO_STAND_IN"
_ROOT = str(Path(__file__).parents[3])
_FIND_US = (  # a child process may not find a checkout by itself
    f"import sys\nsys.path += [path for path in [{_ROOT!a}] if path not in sys.path]\n"
)
# Every Python that the program starts runs this, so it must parse on old ones. It runs startup.py,
# and then the sitecustomize that it shadows.
_SITECUSTOMIZE = """\
import os, sys

folder = os.path.dirname(__file__)
if sys.version_info >= (3, 10):
    __import__(os.path.basename(folder))
place, this = sys.path.index(folder), sys.modules.pop(__name__)
del sys.path[place]
try:
    import sitecustomize
except ImportError as error:
    if "sitecustomize" not in str(error):
        raise
finally:
    sys.path.insert(place, folder)
    sys.modules.setdefault(__name__, this)
"""


_handles: list[Handle] = []  # the stand-ins stay until each of these is undone
_shared = Handle()


def _chosen() -> list[str]:
    """List the packages that get a stand-in: all but those in TORCHATTN_OPS_NO_STAND_IN."""
    names = list({**_PACKAGES, **_PATCHES})
    left_out = os.environ.get(_VARIABLE, "").replace(",", " ").split()
    if unknown := [name for name in left_out if name not in names]:
        raise ArgumentError(f"{_VARIABLE} must list some of {', '.join(names)}; got {unknown[0]!r}")
    return [name for name in names if name not in left_out]


def _write_package(root: Path, name: str) -> None:
    version, submodule = _PACKAGES[name]
    lines = [
        f"from {__package__}.{name} import *",
        "__torchattn_ops_stand_in__ = True",
        f"__version__ = {version!r}",
    ]
    first = [*lines, f"from . import {submodule}"]
    if name == "flash_mla":
        load = f"from {patches.__name__} import load_flash_mla as _load_real"
        first = [load, "if not _load_real():", *(f"    {line}" for line in first)]
    (root / name).mkdir()
    for module, source in (("__init__", first), (submodule, lines)):
        (root / name / f"{module}.py").write_text(_FIND_US + "\n".join(source) + "\n")


def _write_metadata(root: Path, name: str) -> None:
    version, _ = _PACKAGES[name]
    metadata = root / f"{name}-{version}.dist-info"
    metadata.mkdir()
    (metadata / "top_level.txt").write_text(f"{name}\n")
    (metadata / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        "Summary: A stand-in served by torchattn-ops\n"
    )


def _write_folder(folder: str, names: list[str]) -> str:
    """Fill the folder with the stand-ins, and return the PYTHONPATH that finds them.

    A copy of startup.py, named after the folder, runs first in each process. If the folder is given
    a subfolder `counts`, every process counts its calls there.
    """
    root = Path(folder)
    for name in _PACKAGES.keys() & names:
        if name != "flash_mla" or patches.find_flash_mla() is None:
            _write_metadata(root, name)
        _write_package(root, name)
    awaited = {module: f.__name__ for name, (module, f) in _PATCHES.items() if name in names}
    arguments = (_ROOT, str(root / "counts"), awaited)
    startup = Path(__file__).with_name("startup.py").read_text()
    (root / f"{root.name}.py").write_text(f"{startup}\n\nstart(*{arguments!a})\n")
    (root / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    return os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))


def _unload(packages: Collection[str]) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def _is_stand_in(name: str) -> bool:
    return hasattr(sys.modules.get(name), "__torchattn_ops_stand_in__")


def _install(names: list[str]) -> None:
    folder = tempfile.TemporaryDirectory(prefix=patches.FOLDER_PREFIX)
    _shared.on_undo(folder.cleanup)
    path = _write_folder(folder.name, names)
    hidden = [name for name in _HIDDEN if name in names]
    real = _unload(hidden)
    sys.path.insert(0, folder.name)

    def restore() -> None:
        sys.path[:] = [entry for entry in sys.path if entry != folder.name]
        _unload([*hidden, *filter(_is_stand_in, ("flash_mla", "aiter"))])
        sys.modules.update(real)

    _shared.on_undo(restore)
    _shared.on_undo(patches.undo_point())
    _shared.set_item(os.environ, "PYTHONPATH", path)
    for name in hidden:
        importlib.import_module(name)
    if "aiter" in names:
        finder: Any = AbsentAiter
        sys.meta_path.append(finder)
        _shared.on_undo(lambda: sys.meta_path.remove(finder))
    for module, patch in (_PATCHES[name] for name in names if name in _PATCHES):
        _shared.on_undo(functools.partial(imports.stop_waiting, module))
        imports.after_import(module, patch)


def install_stand_ins() -> Handle:
    """Serve other packages' attention with the ops, in this process and its children.

    Call it before importing the program that uses them. Until the undo, it hides `sageattention`
    and `sol_attn`, provides `flash_mla` or takes DeepSeek-V4's calls of an installed one, adds the
    gfx1201 functions that aiter lacks, and replaces FreeToken's DeepSeek-V4 kernel.
    TORCHATTN_OPS_NO_STAND_IN lists any to leave alone.
    """
    if not _handles:
        try:
            _install(_chosen())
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


def _exists(name: str, is_module: bool) -> bool:
    if not is_module:
        return os.path.exists(os.path.join(name, "__main__.py") if os.path.isdir(name) else name)
    top = name.split(".")[0]  # looking up a submodule would import its package
    in_folder = importlib.machinery.PathFinder.find_spec
    return bool(top and (in_folder(top, [os.getcwd()]) or importlib.util.find_spec(top)))


def _interpreter_options() -> list[str]:
    """Return the options, such as -s or -u, that this Python was started with."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if options and (joined := re.fullmatch(r"-([^-WX]*)m", options[-1])):
        options[-1:] = [f"-{letter}" for letter in joined[1]]
    return options


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    with subprocess.Popen(command, env=environment) as child:
        while child.returncode is None:
            with contextlib.suppress(KeyboardInterrupt):  # the program gets it too, and decides
                child.wait()
    return child.returncode


def run_program(program: list[str], *, is_module: bool, counts: bool) -> int:
    """Run a script or module with the stand-ins, in a fresh Python, and return its exit status.

    `program` is its name and arguments. With `counts`, the ops' calls are printed at its end.
    Called by `torchattn-ops run` on POSIX, this replaces the process and does not return.
    """
    if not program:
        raise ArgumentError("name a script, or a module after -m")
    if not _exists(program[0], is_module):
        raise ArgumentError(f"cannot find the {'module' if is_module else 'script'} {program[0]!r}")
    names = _chosen()
    # A fresh Python is needed: torch is loaded here, so a program could no longer configure it.
    folder = tempfile.mkdtemp(prefix=patches.FOLDER_PREFIX)
    environment = {**os.environ, "PYTHONPATH": _write_folder(folder, names)}
    if counts:
        os.mkdir(os.path.join(folder, "counts"))
    flags = ",".join(["counts"] * counts + ["module"] * is_module)
    is_the_command = sys.argv[1:2] == ["run"]  # False if another program has called this function
    options = _interpreter_options() if is_the_command else []
    launcher = str(Path(__file__).with_name("launcher.py"))
    command = [sys.executable, *options, launcher, folder, flags or "none", *program]
    if is_the_command and os.name == "posix":
        os.execve(sys.executable, command, environment)
    return _wait_for(command, environment)
