"""`torchattn-ops doctor`: versions, routes and a self-test, as plain text to paste into a bug."""

from __future__ import annotations

import argparse
import collections
import itertools
import os
import textwrap
from collections.abc import Iterable

import torch

from torchattn_ops.cli.baseline import AMD_VARIABLE, amd_variable, math_note, typical_kernels
from torchattn_ops.cli.devices import add_device_option, list_gpus, why_no_gpu
from torchattn_ops.cli.environment import describe_environment, installed_version
from torchattn_ops.cli.selftest.checks import ROUTE, Check, Outcome
from torchattn_ops.cli.selftest.supervisor import outcomes
from torchattn_ops.core import variables
from torchattn_ops.core._compat.sdpa import MATH
from torchattn_ops.core._compat.toolchain import missing_pieces
from torchattn_ops.core._compat.triton import slow_on_rdna, unavailable
from torchattn_ops.core.backends import BACKENDS
from torchattn_ops.core.errors import describe
from torchattn_ops.core.target import target_of
from torchattn_ops.core.tuning import store

_PACKAGES = ("aiter", "sageattention", "diffusers", "transformers")
_VARIABLES = (
    *variables.NAMES,
    "TRITON_INTERPRET",
    "HSA_OVERRIDE_GFX_VERSION",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
)


def _seconds(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, got {text!r}")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    add_device_option(parser)
    parser.add_argument(
        "--backend", nargs="+", action="extend", choices=BACKENDS, help="test only these backends"
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=600,
        metavar="SECONDS",
        help="for one check, with its compilation (default: %(default)s)",
    )


def _line(label: str, text: str, width: int) -> None:
    first, _, rest = text.partition("\n")
    print(f"  {label:<{width}} {first}", flush=True)
    if rest:
        print(textwrap.indent(rest, " " * (width + 5)), flush=True)


def _print_environment(device: torch.device) -> None:
    facts = describe_environment(device)
    if (target := target_of(device)).vendor:
        fp8 = str(target.fp8).removeprefix("torch.")
        facts["arch"] += f" (family: {target.family}, FP8: {fp8})"
    facts["GPUs seen"] = str(len(list_gpus()))
    facts["profile"] = store.status(device)
    facts |= {name: installed_version(name) or "not installed" for name in _PACKAGES}
    facts |= {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    print("Environment")
    for name, value in facts.items():
        _line(name, value, max(map(len, facts)))


def _print_missing(device: torch.device) -> None:
    """What keeps the kernels from a GPU that this machine has or seems to have, or slows them."""
    if (target := target_of(device)).vendor:
        try:
            is_rdna = target.family in ("rdna3", "rdna4")
            pieces = [unavailable() or (slow_on_rdna() if is_rdna else None), *missing_pieces()]
        except Exception as error:
            pieces = [f"importing Triton {describe(error)}"]
    else:
        pieces = [why_no_gpu()]
    if any(pieces):
        print("\nMissing for the GPU kernels", *filter(None, pieces), sep="\n  ", flush=True)


def _print_sdpa(device: torch.device) -> None:
    print("\ntorch's SDPA kernel, which bench and patch_sdpa compare with", flush=True)
    try:
        kernels = typical_kernels(device)
    except RuntimeError as error:
        kernels = {"asking torch": describe(error)}
    for call, kernel in kernels.items():
        _line(call, kernel, 14)
    if MATH in kernels.values():
        print(" ", math_note(amd_variable(device).get(AMD_VARIABLE)), flush=True)


def _print_section(backend: str, results: Iterable[tuple[str, Check, Outcome]]) -> list[str]:
    """Print the routes, or one backend's checks, as they arrive. Returns their statuses."""
    is_route = backend == ROUTE
    print(
        "\nRoutes of an unmasked bf16 call" if is_route else f"\nSelf-test of {backend}", flush=True
    )
    statuses = []
    unserved: dict[Outcome, list[Check]] = {}
    for _, check, outcome in results:
        statuses.append(outcome.status)
        if is_route:
            _line(check.op, "FAILED: " * (outcome.status != "ok") + outcome.detail, 14)
        elif outcome.status in ("refused", "broken"):
            unserved.setdefault(outcome, []).append(check)
        else:
            _line(f"{outcome.status:<8}{check.op}, {check.title}", outcome.detail, 38)
    for outcome, checks in unserved.items():
        what = f"{len(checks)} checks" if len(checks) > 1 else f"{checks[0].op}, {checks[0].title}"
        _line(f"{outcome.status:<8}{what}", outcome.detail, 38)
    return statuses


def run(args: argparse.Namespace) -> int:
    """Exits with 1 if a check fails, or if none could run."""
    _print_environment(args.device)
    _print_missing(args.device)
    _print_sdpa(args.device)
    results = outcomes(args.device, list(dict.fromkeys(args.backend or BACKENDS)), args.timeout)
    passed = failed = 0
    for backend, section in itertools.groupby(results, key=lambda result: result[0]):
        statuses = collections.Counter(_print_section(backend, section))
        failed += statuses["FAILED"]
        passed += statuses["ok"] if backend != ROUTE else 0
    print(f"\n{passed} passed, {failed} failed. Errors are relative L2 against float64.")
    return int(failed > 0 or passed == 0)
