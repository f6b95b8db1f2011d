"""Put the nodes into a ComfyUI's `custom_nodes` folder, or take them out."""

from __future__ import annotations

import importlib.resources
import shutil
from pathlib import Path

NAME = "torchattn-ops-nodes"
_MARK = '"""Written by `torchattn-ops comfyui install`.'
# Users' ComfyUI folders hold copies of this file, so the module that it imports must not move.
_LOADER = f'''{_MARK} The nodes themselves are in that package."""

import importlib.util
import sys

if importlib.util.find_spec("torchattn_ops") is None:
    raise ImportError(f"install torchattn-ops with ComfyUI's own Python, {{sys.executable}}")

from torchattn_ops.integrations.comfyui import *
'''


def _custom_nodes(folder: Path) -> Path | None:
    """Find `custom_nodes`. The portable build keeps it in a subfolder named ComfyUI."""
    candidates = [folder / "custom_nodes", folder / "ComfyUI" / "custom_nodes", folder]
    return next(
        (each for each in candidates if each.name == "custom_nodes" and each.is_dir()), None
    )


def _is_ours(target: Path) -> bool:
    loader = target / "__init__.py"
    return loader.is_file() and loader.read_bytes().startswith(_MARK.encode())


def _examples() -> dict[str, bytes]:
    folder = importlib.resources.files("torchattn_ops.integrations.comfyui") / "example_workflows"
    return {each.name: each.read_bytes() for each in folder.iterdir()}


def _target(folder: str) -> Path:
    """Return the nodes' folder in this ComfyUI. Raise OSError if something else is in the way."""
    root = Path(folder).expanduser().resolve()
    custom_nodes = _custom_nodes(root)
    if custom_nodes is None:
        raise FileNotFoundError(f"{root} has no custom_nodes; name ComfyUI's own folder")
    target = custom_nodes / NAME
    if (target / "__init__.py").exists() and not _is_ours(target):
        raise FileExistsError(f"{target} holds something else; move it away first")
    return target


def install(folder: str) -> str:
    """Write the file that loads the nodes, and the example workflows. Return a message."""
    target = _target(folder)
    (target / "example_workflows").mkdir(parents=True, exist_ok=True)
    (target / "__init__.py").write_text(_LOADER, encoding="utf-8")
    for name, workflow in _examples().items():
        (target / "example_workflows" / name).write_bytes(workflow)
    return f"Installed in {target}. Restart ComfyUI, and search its nodes for torchattn-ops."


def remove(folder: str) -> str:
    """Delete what `install` wrote, but no file that the user has added. Return a message."""
    target = _target(folder)
    if not _is_ours(target):
        return f"The nodes are not installed in {target.parent}."
    (target / "__init__.py").unlink()
    shutil.rmtree(target / "__pycache__", ignore_errors=True)
    for name in _examples():
        (target / "example_workflows" / name).unlink(missing_ok=True)
    for each in (target / "example_workflows", target):
        if each.is_dir() and not any(each.iterdir()):
            each.rmdir()
    return (
        f"Removed the nodes. Other files are left in {target}." if target.exists() else "Removed."
    )
