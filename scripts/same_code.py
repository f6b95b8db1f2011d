"""Show whether the kernels compile to the same machine code as at another commit.

    .venv/bin/python scripts/same_code.py HEAD
    .venv/bin/python scripts/same_code.py main --arch gfx1201 --case "sol-*-d128-*"

It runs `torchattn-ops compile` on that commit and on the working tree, so it needs Triton but no
GPU. Instructions are compared; names and line numbers are not. The exit status is 1 if any differ.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
ARCHITECTURES = ["gfx1201", "gfx1101", "sm90"]
# Between them, these launch every kernel and take every main loop.
CASES = [
    "sage-int8_fp8-d128-plain", "sage-int8_fp8-d64-varlen", "sage-int8-d128-causal",
    "sage-int8-d128-keymask", "sage-int8_int8-d128-lse", "sage-full-d64-boolmask",
    "sage-full-d128-causal", "sol-int8_fp8-d128-plain", "sol-int8-d128-content",
    "block-int8-d64-summarymask", "block-int8_int8-d64-plain", "dsv4-prefill-plain",
    "dsv4-batch-ocp-large", "pages-ocp", "guards-d128-lse", "sage-int8-d128-short",
]  # fmt: skip

Kernel = dict[str, Any]


def compile_tree(tree: Path, args: argparse.Namespace) -> dict[str, list[Kernel]]:
    """Compile the package in `tree`. Returns the kernels of each "<arch> <case>"."""
    command = [sys.executable, "-m", "torchattn_ops", "compile", "--json", "--arch", *args.arch]
    done = subprocess.run(
        [*command, "--case", *args.case],
        cwd=tree,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(tree), *sys.path[1:]])},
        stdout=subprocess.PIPE,
        text=True,
    )
    if not done.stdout:
        sys.exit(done.returncode)
    kernels = {}
    for outcome in json.loads(done.stdout):
        case = f"{outcome['arch']} {outcome['case']}"
        if outcome["error"]:
            sys.exit(f"{case} does not compile in {tree}: {outcome['error']}")
        if any("digest" not in kernel["code"] for kernel in outcome["kernels"]):
            sys.exit(f"{args.commit} is older than this script; name a later commit")
        kernels[case] = outcome["kernels"]
    return kernels


def compile_commit(args: argparse.Namespace) -> dict[str, list[Kernel]]:
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "tree.tar")
        if subprocess.call(["git", "archive", "-o", archive, args.commit], cwd=ROOT):
            sys.exit(2)
        shutil.unpack_archive(archive, folder)
        return compile_tree(Path(folder), args)


def unmatched(kernels: list[Kernel], others: list[Kernel]) -> list[str]:
    """Describe each kernel whose code and launch settings are not among the `others`."""

    def identity(kernel: Kernel) -> tuple[Any, ...]:
        return kernel["code"]["digest"], kernel["warps"], kernel["shared_memory"]

    known = set(map(identity, others))
    return [describe(kernel) for kernel in kernels if identity(kernel) not in known]


def describe(kernel: Kernel) -> str:
    code = kernel["code"]
    text = f"{kernel['name']}: {code['registers']} registers, {code['spills']} spills"
    for loop in code["loops"][:1]:
        text += f", main loop {loop['matrix']} matrix and {loop['vector']} vector instructions"
    return text


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("commit", nargs="?", default="HEAD")
    parser.add_argument("--arch", nargs="+", default=ARCHITECTURES)
    parser.add_argument("--case", nargs="+", default=CASES, help="as for `torchattn-ops compile`")
    args = parser.parse_args()
    before, after = compile_commit(args), compile_tree(ROOT, args)
    counts: Counter[str] = Counter()
    for case in sorted(before.keys() | after.keys()):
        old, new = before.get(case, []), after.get(case, [])
        gone, added = unmatched(old, new), unmatched(new, old)
        counts.update(same=len(new) - len(added), gone=len(gone), added=len(added))
        if gone or added:
            print(case, *(f"  - {x}" for x in gone), *(f"  + {x}" for x in added), sep="\n")
    print(
        f"{counts['same']} kernels are the same as at {args.commit}; {counts['gone']} are only "
        f"there (-), and {counts['added']} only in the working tree (+)."
    )
    return 1 if counts["gone"] or counts["added"] else 0


if __name__ == "__main__":
    sys.exit(main())
