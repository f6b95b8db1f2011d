"""Compare sizes and log reasons in the same code eagerly, under torch.compile and under export."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from torchattn_ops.core._compat.torch import is_exporting
from torchattn_ops.core._compat.tracing import certainly, holds, in_the_example, run_while_tracing
from torchattn_ops.core.reports import first_time, logger, reported

_by_example = ContextVar("by_example", default=False)
_guesses: ContextVar[list[Any] | None] = ContextVar("guesses", default=None)


@run_while_tracing
def log_native(reason: str) -> bool:
    """Log, once for each reason, that a call is left to torch."""
    key = ("left to torch", reason)
    if key not in reported and first_time(key):
        logger.info("scaled_dot_product_attention is left to torch: %s", reason)
    return True


@run_while_tracing
def log_no_sol(obstacle: str) -> bool:
    """Log, once for each obstacle, that Sol was asked for and is not used."""
    if first_time(("no Sol", obstacle)):
        logger.info("scaled_dot_product_attention does not use Sol for %s", obstacle)
    return True


@contextlib.contextmanager
def deciding_by_example() -> Iterator[None]:
    """Decide as under export, for a graph that has already been traced."""
    token = _by_example.set(True)
    try:
        yield
    finally:
        _by_example.reset(token)


@contextlib.contextmanager
def noting_guesses() -> Iterator[list[Any]]:
    """Collect the conditions that `decide` took from the example and other inputs could reverse."""
    guesses: list[Any] = []
    token = _guesses.set(guesses)
    try:
        yield guesses
    finally:
        _guesses.reset(token)


def cannot_guard() -> bool:
    """Whether the graph must serve every size that it was declared for, with no recompiling."""
    return not is_dynamo_compiling() and (_by_example.get() or torch.compiler.is_exporting())


def trusts_strides() -> bool:
    """Whether later inputs will have the same strides. An exported program checks none."""
    return not (cannot_guard() or is_exporting())


def decide(condition: Any) -> bool:
    """Decide a condition on sizes. One that depends on a tensor's values counts as false.

    torch.compile guards on the answer. An exported program cannot recompile, so there the
    example inputs decide; the ops check sizes again when they run.
    """
    if not is_dynamo_compiling():
        if isinstance(condition, bool):
            return condition
        if cannot_guard():
            if certainly(condition):
                return True
            guesses = _guesses.get()
            if guesses is not None and not certainly(torch.sym_not(condition)):
                guesses.append(condition)
            return bool(in_the_example(condition))
    return holds(condition)


def constant(size: Any) -> int:
    """Turn a size into a plain int: with a guard, or in an export by the example inputs."""
    if not is_dynamo_compiling() and not isinstance(size, int) and cannot_guard():
        return int(in_the_example(size) or 0)
    return operator.index(size)
