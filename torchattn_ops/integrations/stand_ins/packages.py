"""Write a row of the table as a package with metadata, and fill its modules as they are imported.

Each module is a file of two statements, so every tool that looks for modules finds it.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from torchattn_ops.core.errors import describe
from torchattn_ops.core.reports import warn_once
from torchattn_ops.integrations.stand_ins.table import LEFT_OUT, TABLE, StandIn

# Begins the name of every folder of stand-ins. Python's "cannot import name" error shows it.
FOLDER_PREFIX = "torchattn-ops-stand-in-"
ROOT = str(Path(__file__).parents[3])
_SOURCE = f"""\
import sys
sys.path += [path for path in [{ROOT!a}] if path not in sys.path]  # a child may lack a checkout
__import__({__name__!r}, fromlist=["fill"]).fill(__name__)
"""


def _servers(row: StandIn) -> dict[str, str | None]:
    """For the full name of each of the row's modules, our module that serves it, if one does."""
    found: dict[str, str | None] = {}
    for submodule, ours in sorted(row.modules.items()):
        name = f"{row.name}.{submodule}".rstrip(".")
        found[name] = ours
        folder = Path(__file__).parent.joinpath(*ours.split("."))
        for file in sorted(folder.rglob("*.py")):
            parts = file.relative_to(folder).with_suffix("").parts
            below = "".join(f".{part}" for part in parts if part != "__init__")
            found[name + below] = ours + below
    for name in list(found):
        while name := name.rpartition(".")[0]:
            found.setdefault(name, None)
    return found


def write(root: Path, row: StandIn) -> None:
    """Write the row's modules into a folder, and its metadata unless the real package's holds."""
    for name in _servers(row):
        folder = root.joinpath(*name.split("."))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "__init__.py").write_text(_SOURCE)
    if row.distributions and row.if_installed == "patched" and find_real(row.name):
        return
    for name in row.distributions:
        metadata = root / f"{name.replace('-', '_')}-{row.version}.dist-info"
        metadata.mkdir()
        (metadata / "top_level.txt").write_text(f"{row.name}\n")
        (metadata / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {row.version}\n"
            "Summary: A stand-in served by torchattn-ops\n"
        )


def fill(name: str) -> None:
    """Give a module that `write` wrote, and that is being imported, its submodules and names."""
    row = TABLE[name.partition(".")[0]]
    if name == row.name and row.if_installed == "patched" and _load_real(row):
        return

    def missing(attribute: str) -> NoReturn:
        raise AttributeError(
            f"torchattn-ops' stand-in for {name} has no {attribute!r}. To do without the "
            f"stand-in, set {LEFT_OUT}={row.name}"
        )

    names, servers = vars(sys.modules[name]), _servers(row)
    del names["sys"]
    names.update(__torchattn_ops_stand_in__=True, __version__=row.version, __getattr__=missing)
    for child in servers:  # first, so that a function wins over a submodule of the same name
        if child.rpartition(".")[0] == name:
            importlib.import_module(child)
    if servers[name] is not None:
        ours = importlib.import_module(f"{__package__}.{servers[name]}")
        public = [key for key in vars(ours) if not key.startswith("_")]
        for key in vars(ours).get("__all__", public):
            value = getattr(ours, key)
            if not (isinstance(value, ModuleType) and key in names):
                names[key] = value


def _holds_stand_ins(folder: str) -> bool:
    return os.path.basename(folder).startswith(FOLDER_PREFIX)


def find_real(name: str) -> ModuleSpec | None:
    """Find the package that would be imported without the stand-in."""
    path = [entry for entry in sys.path if not _holds_stand_ins(str(entry))]
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, path if finder is PathFinder else None)
            folder = os.path.dirname(os.path.dirname(spec.origin)) if spec and spec.origin else None
            if folder is not None and not _holds_stand_ins(folder):
                return spec
    return None


def _load_real(row: StandIn) -> bool:
    """Import and patch the real package in the stand-in's place, and return whether that worked."""
    spec = find_real(row.name)
    if spec is None or spec.loader is None:
        return False
    stand_in = sys.modules[row.name]
    package = sys.modules[row.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(package)
    except (ImportError, OSError) as error:  # such as a build for another GPU
        for name in [name for name in sys.modules if name.startswith(f"{row.name}.")]:
            del sys.modules[name]
        sys.modules[row.name] = stand_in
        warn_once(f"the installed {row.name} is replaced by the stand-in: import {describe(error)}")
        return False
    if patch := row.patches.get(row.name):
        patch()
    return True
