"""The temporary folder from which a program and its child processes import the stand-ins.

So nothing is installed that could shadow the real packages, and version checks find metadata.
"""

from __future__ import annotations

import os
from pathlib import Path

from torchattn_ops.core._compat.hosts import FREETOKEN_KERNEL
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.stand_ins import real_flash_mla

# Each package's version, and the submodule that programs also import its functions from.
PACKAGES = {
    "sageattention": ("2.2.0", "core"),
    "sol_attn": ("0.1.0", "interface"),
    "flash_mla": ("1.0.0", "flash_mla_interface"),
}
_VARIABLE = "TORCHATTN_OPS_NO_STAND_IN"
_ROOT = str(Path(__file__).parents[3])
_FIND_US = (  # a child process may not find a checkout by itself
    f"import sys\nsys.path += [path for path in [{_ROOT!a}] if path not in sys.path]\n"
)
# Any Python that the program starts reads this, however old. It also runs the one that it hides.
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


def chosen() -> list[str]:
    """The names that get a stand-in."""
    names = [*PACKAGES, "aiter", "freetoken"]
    left_out = os.environ.get(_VARIABLE, "").replace(",", " ").split()
    if unknown := [name for name in left_out if name not in names]:
        raise ArgumentError(f"{_VARIABLE} must list some of {', '.join(names)}; got {unknown[0]!r}")
    return [name for name in names if name not in left_out]


def _write_package(root: Path, name: str) -> None:
    version, submodule = PACKAGES[name]
    lines = [
        f"from {__package__}.{name} import *",
        "__torchattn_ops_stand_in__ = True",
        f"__version__ = {version!r}",
    ]
    first = [*lines, f"from . import {submodule}"]
    if name == real_flash_mla.NAME:
        load = f"from {real_flash_mla.__name__} import load as _load_real"
        first = [load, "if not _load_real():", *(f"    {line}" for line in first)]
    (root / name).mkdir()
    for module, source in (("__init__", first), (submodule, lines)):
        (root / name / f"{module}.py").write_text(_FIND_US + "\n".join(source) + "\n")


def _write_metadata(root: Path, name: str) -> None:
    version, _ = PACKAGES[name]
    metadata = root / f"{name}-{version}.dist-info"
    metadata.mkdir()
    (metadata / "top_level.txt").write_text(f"{name}\n")
    (metadata / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        "Summary: A stand-in served by torchattn-ops\n"
    )


def write_packages(folder: str) -> str:
    """Gives the PYTHONPATH with which a process finds them.

    The module that is named after the folder starts a process off. If the folder gets a
    subfolder `counts`, every process counts its calls there.
    """
    root, names = Path(folder), chosen()
    for name in PACKAGES.keys() & names:
        if name != real_flash_mla.NAME or real_flash_mla.find() is None:
            _write_metadata(root, name)
        _write_package(root, name)
    freetoken = FREETOKEN_KERNEL if "freetoken" in names else None
    arguments = (_ROOT, str(root / "counts"), freetoken, names)
    startup = Path(__file__).with_name("startup.py").read_text()
    (root / f"{root.name}.py").write_text(f"{startup}\n\nstart(*{arguments!a})\n")
    (root / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    return os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
