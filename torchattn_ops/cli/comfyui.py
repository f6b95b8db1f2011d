"""`torchattn-ops comfyui`: put the nodes into a ComfyUI, or take them out."""

from __future__ import annotations

import argparse
import sys

from torchattn_ops.integrations.comfyui.install import install, remove


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["install", "remove"])
    parser.add_argument(
        "folder", nargs="?", default=".", help="ComfyUI's folder (default: the current one)"
    )


def run(args: argparse.Namespace) -> int:
    try:
        print(install(args.folder) if args.action == "install" else remove(args.folder))
    except OSError as error:
        print(f"torchattn-ops comfyui: {error}", file=sys.stderr)
        return 2
    return 0
