"""What Triton needs from the system, and how to get each piece.

Before its first launch, Triton builds a Python extension in C. Each `_*_fault` function looks for
one piece where Triton would, and returns what is wrong with its remedy, or None.
"""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path

import torch

from torchattn_ops.core._compat.names import find

_BUILD_TOOLS = 'install Visual Studio Build Tools with "Desktop development with C++"'


class ToolchainError(RuntimeError):
    """Triton could not build its launcher, and the message names what it lacked."""


def _on_windows() -> bool:
    return sys.platform == "win32"


def how_to_get_triton() -> str:
    if _on_windows():
        return "run `pip install -U triton-windows`"
    if torch.version.hip:
        return "install the Triton wheel that comes with your ROCm torch (see docs/amd.md)"
    return "install the build that matches your torch"


def _windows_compiler_fault() -> str | None:
    """Check the compiler's headers too: the clang-cl in AMD's wheels has no C library."""
    choose = find("triton.runtime.build", "get_cc")  # before 3.8
    if by_language := find("triton.runtime.build", "_find_compiler"):
        choose = functools.partial(by_language, "c")
    search = find("triton.windows_utils", "find_msvc_winsdk")
    if choose is None or search is None:
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it warns of each part that it does not find
        try:
            name = Path(choose()).stem.lower()
        except RuntimeError:
            return f"there is no C compiler; {_BUILD_TOOLS}"
        if name not in ("cl", "clang-cl"):
            return None
        folders = [*search()[1], *os.environ.get("INCLUDE", "").split(";")]
    for header, owner in (("vcruntime.h", "MSVC"), ("stdlib.h", "the Windows SDK")):
        if not any(Path(folder, header).is_file() for folder in folders):
            return f"the C compiler, {name}, lacks the headers of {owner}; {_BUILD_TOOLS}"
    return None


def _compiler_fault() -> str | None:
    named = os.environ.get("CC")
    if named is not None and not shutil.which(named):
        return f"CC is {named!r}, which is no program; set it to a C compiler, or unset it"
    if _on_windows():
        return _windows_compiler_fault()
    if named or shutil.which("gcc") or shutil.which("clang"):
        return None
    return "there is no C compiler; install one (`apt install build-essential`), or set CC"


def _header_fault() -> str | None:
    # Debian's default scheme has a folder under /usr/local, which Triton passes over too.
    folder = Path(sysconfig.get_paths("nt" if _on_windows() else "posix_prefix")["include"])
    if (folder / "Python.h").is_file():
        return None
    version = sysconfig.get_python_version()
    remedy = f"install Python's headers (`apt install python{version}-dev`)"
    if _on_windows():  # an embedded Python, such as ComfyUI's
        remedy = (
            f"copy the folders `include` and `libs` of a full Python {version} to {folder.parent}"
        )
    return f"Python.h is not in {folder}; {remedy}"


def _library_fault() -> str | None:
    """Check for Python's import library, which Windows needs and an embedded Python lacks."""
    search = find("triton.windows_utils", "find_python") if _on_windows() else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if search is None or search():
            return None
    return (
        "Python's import library is missing; copy the folder `libs` of a full Python "
        f"{sysconfig.get_python_version()} to {sys.exec_prefix}"
    )


def missing_pieces() -> list[str]:
    """List what Triton lacks to build its launcher, each with its remedy."""
    return [fault for fault in (_compiler_fault(), _header_fault() or _library_fault()) if fault]


def explain_build_failure(error: Exception) -> None:
    """Replace a compiler's cryptic error with a ToolchainError, if a piece is missing."""
    in_build = isinstance(error, (OSError, subprocess.CalledProcessError))
    if (in_build or "C compiler" in str(error)) and (pieces := missing_pieces()):
        raise ToolchainError(
            f"Triton cannot build its launcher: {'. And '.join(pieces)}"
        ) from error
