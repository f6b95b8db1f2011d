"""Compile in a child process, because some compiler faults abort the process."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from torchattn_ops.core.errors import FallbackWarning

if TYPE_CHECKING:
    from torchattn_ops.offline.driver import Kernel


@dataclass
class Outcome:
    arch: str
    case: str
    kernels: list[Kernel] = field(default_factory=list)
    error: str | None = None


def _serve(arch: str, cases: bytes, log: str, pipe: Connection) -> None:
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)  # the compiler writes to stderr directly
    os.environ.pop("TRITON_INTERPRET", None)
    warnings.simplefilter("error", FallbackWarning)  # or a portable kernel would hide a failure
    from torchattn_ops.offline.driver import compiling_for

    for name, case in pickle.loads(cases):  # only now, because that may import Triton
        os.truncate(log, 0)
        outcome = Outcome(arch, name)
        try:
            with compiling_for(arch) as outcome.kernels:
                case()
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__ is not None:  # Triton wraps an error once for each call level
                cause = cause.__cause__
            outcome.error = f"{type(cause).__name__}: {str(cause)[-400:]}{_diagnostics(log)}"
        pipe.send(outcome)


def _diagnostics(log: str) -> str:
    lines = Path(log).read_text(errors="replace").splitlines()
    telling = [line for line in lines if re.search(r"error|Assertion", line, re.IGNORECASE)]
    return "".join(f"\n{line[:400]}" for line in (telling or lines)[:3])


def compile_cases(arch: str, cases: Mapping[str, Callable[[], object]]) -> Iterator[Outcome]:
    """Make each call, which must be picklable, with its Triton launches compiled for `arch`."""
    context, pending = multiprocessing.get_context("spawn"), list(cases.items())
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "stderr")
        log.touch()
        while pending:
            ours, theirs = context.Pipe(duplex=False)
            child = context.Process(
                target=_serve, args=(arch, pickle.dumps(pending), str(log), theirs), daemon=True
            )
            child.start()
            theirs.close()
            try:
                while pending:
                    yield ours.recv()
                    pending = pending[1:]
            except EOFError:
                child.join()
                error = f"the compiler aborted (exit code {child.exitcode}){_diagnostics(str(log))}"
                yield Outcome(arch, pending[0][0], error=error)
                pending = pending[1:]
            finally:
                child.kill()
                child.join()
