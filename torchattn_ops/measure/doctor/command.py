"""Print the environment, the routes and the self-test, as plain text to paste into a bug report."""

from __future__ import annotations

import collections
import functools
import itertools
import os
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence

import torch

from torchattn_ops.core import variables
from torchattn_ops.core._compat.sdpa import MATH, sdpa_kernel_name
from torchattn_ops.core._compat.toolchain import missing_pieces
from torchattn_ops.core._compat.triton import slow_on_rdna, unavailable
from torchattn_ops.core.errors import FallbackWarning, describe, is_fatal
from torchattn_ops.core.target import target_of
from torchattn_ops.core.tuning import store
from torchattn_ops.measure.doctor.checks import CHECKS, ROUTE, Check, Outcome, jobs, perform
from torchattn_ops.measure.environment import (
    describe_environment,
    installed_version,
    list_gpus,
    math_note,
    why_no_gpu,
)
from torchattn_ops.measure.runner import JobContext, Runner, WorkerCrash

_PACKAGES = ("aiter", "sageattention", "diffusers", "transformers")
_VARIABLES = (
    *variables.NAMES,
    "TRITON_INTERPRET",
    "HSA_OVERRIDE_GFX_VERSION",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
)
_OP_WIDTH = max(len(check.op) for check in CHECKS)
_CHECK_WIDTH = 8 + max(len(f"{check.op}, {check.title}") for check in CHECKS)  # after a status


def _set_up_worker() -> None:
    warnings.simplefilter("ignore", FallbackWarning)  # the outcomes give the same reasons


def _perform_job(backends: list[str], index: int, job: JobContext) -> Outcome:
    """Checks cannot be pickled, so a worker finds its own by its index."""
    backend, check = jobs(backends)[index]
    job.announce(backend)
    try:
        return perform(backend, check, job.device)
    except Exception as error:
        if is_fatal(error):  # the device may be lost, so the next check needs a new worker
            raise
        return Outcome("FAILED", describe(error))


def outcomes(
    device: torch.device, backends: list[str], timeout: float
) -> Iterator[tuple[str, Check, Outcome]]:
    """Run the self-test in a worker, and yield each backend, check and outcome in order."""
    todo = jobs(backends)
    calls = [functools.partial(_perform_job, backends, index) for index in range(len(todo))]
    with Runner(device, _set_up_worker, timeout) as runner:
        for index, answer in runner.each(calls):
            crashed = isinstance(answer, WorkerCrash)
            yield *todo[index], Outcome("FAILED", answer.detail) if crashed else answer


def _typical_kernels(device: torch.device) -> dict[str, str]:
    """Name SDPA's kernel for some kinds of call. Nothing is launched."""

    def kernel(dtype: torch.dtype, masked: bool = False, is_causal: bool = False) -> str:
        x = torch.empty(1, 2, 1024, 128, dtype=dtype, device=device)
        mask = x.new_empty(1, 1, 1, 1024) if masked else None
        return sdpa_kernel_name(x, x, x, mask, is_causal=is_causal)

    return {
        "bf16": kernel(torch.bfloat16),
        "fp16, causal": kernel(torch.float16, is_causal=True),
        "bf16, masked": kernel(torch.bfloat16, masked=True),
        "fp32": kernel(torch.float32),
    }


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
    """Print what keeps the kernels from a GPU that seems to be present, or slows them there."""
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
        kernels = _typical_kernels(device)
    except RuntimeError as error:
        kernels = {"asking torch": describe(error)}
    for call, kernel in kernels.items():
        _line(call, kernel, 14)
    if MATH in kernels.values():
        print(" ", math_note(describe_environment(device)), flush=True)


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
            _line(check.op, "FAILED: " * (outcome.status != "ok") + outcome.detail, _OP_WIDTH)
        elif outcome.status in ("refused", "broken"):
            unserved.setdefault(outcome, []).append(check)
        else:
            _line(f"{outcome.status:<8}{check.op}, {check.title}", outcome.detail, _CHECK_WIDTH)
    for outcome, checks in unserved.items():
        what = f"{len(checks)} checks" if len(checks) > 1 else f"{checks[0].op}, {checks[0].title}"
        _line(f"{outcome.status:<8}{what}", outcome.detail, _CHECK_WIDTH)
    return statuses


def doctor(device: torch.device, backends: Sequence[str], timeout: float) -> bool:
    """Print the whole report. Returns whether some check ran and none failed."""
    _print_environment(device)
    _print_missing(device)
    _print_sdpa(device)
    results = outcomes(device, list(dict.fromkeys(backends)), timeout)
    passed = failed = 0
    for backend, section in itertools.groupby(results, key=lambda result: result[0]):
        statuses = collections.Counter(_print_section(backend, section))
        failed += statuses["FAILED"]
        passed += statuses["ok"] if backend != ROUTE else 0
    print(f"\n{passed} passed, {failed} failed. Errors are relative L2 against float64.")
    return passed > 0 and not failed
