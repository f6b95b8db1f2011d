"""`torchattn-ops comfyui`: put the nodes into a ComfyUI, or take them out."""

from __future__ import annotations

import argparse
import importlib.resources
import shutil
import sys
from pathlib import Path

NAME = "torchattn-ops-nodes"
_MARK = '"""Written by `torchattn-ops comfyui install`.'
_LOADER = f'''{_MARK} The nodes themselves are in that package."""

import importlib.util
import sys

if importlib.util.find_spec("torchattn_ops") is None:
    raise ImportError(f"install torchattn-ops with ComfyUI's own Python, {{sys.executable}}")

from torchattn_ops.integrations.comfyui import *
'''


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["install", "remove"])
    parser.add_argument(
        "folder", nargs="?", default=".", help="ComfyUI's folder (default: the current one)"
    )


def _custom_nodes(folder: Path) -> Path | None:
    """The portable build has ComfyUI in a folder of that name."""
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


def _install(target: Path) -> str:
    (target / "example_workflows").mkdir(parents=True, exist_ok=True)
    (target / "__init__.py").write_text(_LOADER, encoding="utf-8")
    for name, workflow in _examples().items():
        (target / "example_workflows" / name).write_bytes(workflow)
    return f"Installed in {target}. Restart ComfyUI, and search its nodes for torchattn-ops."


def _remove(target: Path) -> str:
    """What users have saved there stays."""
    if not _is_ours(target):
        return f"The nodes are not installed in {target.parent}."
    (target / "__init__.py").unlink()
    shutil.rmtree(target / "__pycache__", ignore_errors=True)
    for name in _examples():
        (target / "example_workflows" / name).unlink(missing_ok=True)
    for folder in (target / "example_workflows", target):
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
    return (
        f"Removed the nodes. Other files are left in {target}." if target.exists() else "Removed."
    )


def run(args: argparse.Namespace) -> int:
    folder = Path(args.folder).expanduser().resolve()
    custom_nodes = _custom_nodes(folder)
    try:
        if custom_nodes is None:
            raise FileNotFoundError(f"{folder} has no custom_nodes; name ComfyUI's own folder")
        target = custom_nodes / NAME
        if (target / "__init__.py").exists() and not _is_ours(target):
            raise FileExistsError(f"{target} holds something else; move it away first")
        print(_install(target) if args.action == "install" else _remove(target))
    except OSError as error:
        print(f"torchattn-ops comfyui: {error}", file=sys.stderr)
        return 2
    return 0
