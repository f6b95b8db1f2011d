"""Compile cases in worker processes, as some compiler faults abort, and print their kernels."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from torchattn_ops.core.errors import FallbackWarning
from torchattn_ops.measure.runner import JobContext, Runner, WorkerCrash

if TYPE_CHECKING:
    from torchattn_ops.measure.compile.driver import Kernel

Cases = Mapping[str, Callable[[], object]]  # calls that can be pickled, by their names
_ROW = "{:8} {:31} {:17} {:>5} {:>6} {:>6} {:>6} {:>6} {:>5}  {}"
_HEADER = _ROW.format(
    "arch", "case", "kernel", "regs", "spills", "LDS", "stages", "matrix", "waves",
    "main loop: matrix (useful) / vector (+ skippable) / LDS / memory / barriers / stalls",
)  # fmt: skip


@dataclass
class Outcome:
    """The kernels that one case launches on one architecture."""

    arch: str
    case: str
    kernels: list[Kernel] = field(default_factory=list)
    error: str | None = None


def _set_up_worker() -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    warnings.simplefilter("error", FallbackWarning)  # or a portable kernel would hide a failure


def _diagnostics(output: str) -> str:
    """Pick the lines of the compiler's output that tell most."""
    lines = output.splitlines()
    telling = [line for line in lines if re.search(r"error|Assertion", line, re.IGNORECASE)]
    return "".join(f"\n{line[:400]}" for line in (telling or lines)[:3])


def _compile(arch: str, name: str, call: Callable[[], object], job: JobContext) -> Outcome:
    from torchattn_ops.measure.compile.driver import compiling_for  # it imports Triton

    outcome = Outcome(arch, name)
    try:
        with compiling_for(arch) as outcome.kernels:
            call()
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:  # Triton wraps an error once for each call level
            cause = cause.__cause__
        outcome.error = f"{type(cause).__name__}: {str(cause)[-400:]}{_diagnostics(job.output())}"
    return outcome


def _compile_all(work: Mapping[str, Cases], at_once: int) -> Iterator[Outcome]:
    todo = [(arch, name, call) for arch, cases in work.items() for name, call in cases.items()]
    jobs = [functools.partial(_compile, *each) for each in todo]
    with Runner(torch.device("cpu"), _set_up_worker) as runner:
        # Triton remembers facts of its target, so a worker keeps to one architecture.
        for index, answer in runner.each(jobs, at_once, groups=[arch for arch, _, _ in todo]):
            if isinstance(answer, WorkerCrash):
                error = f"the compiler aborted ({answer.reason}){_diagnostics(answer.output)}"
                answer = Outcome(*todo[index][:2], error=error)
            yield answer


def compile_cases(arch: str, cases: Cases) -> Iterator[Outcome]:
    """Make each call in order, with its Triton launches compiled for `arch` and not run."""
    return _compile_all({arch: cases}, 1)


def _main_loop(kernel: Kernel) -> str:
    if not kernel.code.loops:
        return ""
    mix = kernel.code.loops[0]
    useful = "" if kernel.useful is None else f" ({kernel.useful})"
    skippable = f" (+ {mix.skippable})" if mix.skippable else ""
    counts = f"{mix.matrix}{useful}", f"{mix.vector}{skippable}", mix.lds, mix.memory, mix.barriers
    return " / ".join(map(str, (*counts, mix.stalls)))


def _rows(outcome: Outcome) -> list[str]:
    rows = []
    for kernel in outcome.kernels:
        code = kernel.code
        last = "-" if kernel.waves is None else f"{kernel.waves:g}", _main_loop(kernel)
        figures = (code.registers, code.spills, kernel.shared_memory, kernel.stages, code.matrix)
        rows.append(_ROW.format(outcome.arch, outcome.case, kernel.name, *figures, *last).rstrip())
    if outcome.error:
        rows.append(f"{outcome.arch:8} {outcome.case:31} FAILED: {outcome.error}")
    return rows


def compile_and_print(work: Mapping[str, Cases], at_once: int, as_json: bool) -> bool:
    """Compile each architecture's cases. Returns whether all of them compiled."""
    if not as_json:
        print(_HEADER)
    outcomes = []
    for outcome in _compile_all(work, at_once):
        outcomes.append(outcome)
        if not as_json:
            print("\n".join(_rows(outcome)), flush=True)
    failed = sum(outcome.error is not None for outcome in outcomes)
    if as_json:
        print(json.dumps([dataclasses.asdict(outcome) for outcome in outcomes], indent=1))
    else:
        print(f"{len(outcomes) - failed} of {len(outcomes)} cases compiled. Nothing was run.")
    return not failed
