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
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from torchattn_ops.core import imports
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.handle import Handle
from torchattn_ops.integrations.stand_ins import packages, patches, precision
from torchattn_ops.integrations.stand_ins.startup import AbsentAiter
from torchattn_ops.integrations.stand_ins.table import StandIn, chosen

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


# The default stand-ins (key "") share a folder, and each other has its own. One stays in force
# until every call that asked for it is undone.
_in_force: dict[str, Handle] = {}
_askers: Counter[str] = Counter()
_quantise: dict[Handle | None, bool] = {None: precision.quantises}  # the last entry decides


def _write_folder(folder: str, rows: list[StandIn]) -> str:
    """Fill the folder with the stand-ins, and return the PYTHONPATH that finds them.

    A copy of startup.py, named after the folder, runs first in each process. If the folder is given
    a subfolder `counts`, every process counts its calls there.
    """
    root = Path(folder)
    for row in rows:
        packages.write(root, row)
    awaited = {module: patch.__name__ for row in rows for module, patch in row.patches.items()}
    arguments = (packages.ROOT, str(root / "counts"), awaited)
    startup = Path(__file__).with_name("startup.py").read_text()
    (root / f"{root.name}.py").write_text(f"{startup}\n\nstart(*{arguments!a})\n")
    (root / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    return os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))


def _unload(tops: Collection[str]) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in tops]
    return {name: sys.modules.pop(name) for name in names}


def _is_stand_in(name: str) -> bool:
    return hasattr(sys.modules.get(name), "__torchattn_ops_stand_in__")


def _leave_paths(folder: str) -> None:
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    entries = os.environ.pop("PYTHONPATH", folder).split(os.pathsep)
    if others := [entry for entry in entries if entry != folder]:
        os.environ["PYTHONPATH"] = os.pathsep.join(others)


def _install(rows: list[StandIn], changes: Handle) -> None:
    folder = tempfile.TemporaryDirectory(prefix=packages.FOLDER_PREFIX)
    changes.on_undo(folder.cleanup)
    os.environ["PYTHONPATH"] = _write_folder(folder.name, rows)
    sys.path.insert(0, folder.name)
    hidden = [row.name for row in rows if row.if_installed == "hidden"]
    real = _unload(hidden)

    def restore() -> None:
        _leave_paths(folder.name)
        _unload([*hidden, *(row.name for row in rows if _is_stand_in(row.name))])
        sys.modules.update(real)

    changes.on_undo(restore)
    for name in hidden:
        importlib.import_module(name)
    awaited = {module: patch for row in rows for module, patch in row.patches.items()}
    if awaited:
        changes.on_undo(patches.undo_point(awaited))
    if "aiter" in awaited:
        finder: Any = AbsentAiter
        sys.meta_path.append(finder)
        changes.on_undo(lambda: sys.meta_path.remove(finder))
    for module, patch in awaited.items():
        changes.on_undo(functools.partial(imports.stop_waiting, module))
        imports.after_import(module, patch)


def _hold(key: str, rows: list[StandIn], handle: Handle) -> None:
    """Keep these rows in force until the handle is undone."""

    def release() -> None:
        _askers[key] -= 1
        if not _askers[key]:
            _in_force.pop(key).undo()

    _askers[key] += 1
    handle.on_undo(release)
    if key not in _in_force:
        _install(rows, _in_force.setdefault(key, Handle()))


def _apply_quantise() -> None:
    precision.quantises = list(_quantise.values())[-1]
    os.environ.pop(precision.INHERITED, None)
    if precision.quantises:
        os.environ[precision.INHERITED] = "1"


def install_stand_ins(*, also: Iterable[str] = (), quantise: bool = False) -> Handle:
    """Serve other packages' attention with the ops, in this process and its children.

    Call it before importing the program that uses them. Until the undo, it hides `sageattention`
    and `sol_attn`, provides `flash_mla` or takes DeepSeek-V4's calls of an installed one, adds the
    gfx1201 functions that aiter lacks, and replaces FreeToken's DeepSeek-V4 kernels.
    TORCHATTN_OPS_NO_STAND_IN lists any to leave alone.

    Args:
        also: further stand-ins, such as "flash_attn" and "xformers". Each hides the real package
            until every call that named it is undone.
        quantise: let those use Sage on long calls outside training; else they are exact. Of the
            calls in force that name any, the latest decides for all.
    """
    rows, handle = chosen(also, quantise), Handle()
    named = [row for row in rows if not row.is_default]
    try:
        _hold("", [row for row in rows if row.is_default], handle)
        for row in named:
            _hold(row.name, [row], handle)
    except BaseException:
        handle.undo()
        raise
    if named:
        _quantise[handle] = bool(quantise)
        _apply_quantise()
        handle.on_undo(_apply_quantise)
        handle.on_undo(lambda: _quantise.pop(handle))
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


def run_program(
    program: list[str], *, is_module: bool, counts: bool, also: Iterable[str], quantise: bool
) -> int:
    """Run a script or module with the stand-ins, in a fresh Python, and return its exit status.

    `program` is its name and arguments. With `counts`, the ops' calls are printed at its end.
    `also` and `quantise` are those of `install_stand_ins`.
    Called by `torchattn-ops run` on POSIX, this replaces the process and does not return.
    """
    if not program:
        raise ArgumentError("name a script, or a module after -m")
    if not _exists(program[0], is_module):
        raise ArgumentError(f"cannot find the {'module' if is_module else 'script'} {program[0]!r}")
    rows = chosen(also, quantise)
    # A fresh Python is needed: torch is loaded here, so a program could no longer configure it.
    folder = tempfile.mkdtemp(prefix=packages.FOLDER_PREFIX)
    environment = {**os.environ, "PYTHONPATH": _write_folder(folder, rows)}
    if not all(row.is_default for row in rows):
        environment[precision.INHERITED] = str(int(quantise))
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
