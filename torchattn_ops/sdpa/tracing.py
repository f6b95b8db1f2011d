"""What lets one piece of Python decide a call eagerly, under torch.compile and under export."""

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
from torchattn_ops.core.reports import logger

logged: set[str] = set()
_by_example = ContextVar("by_example", default=False)
_guesses: ContextVar[list[Any] | None] = ContextVar("guesses", default=None)


def _log_once(what: str, reason: str) -> bool:
    if reason not in logged:
        logged.add(reason)
        logger.info("scaled_dot_product_attention %s %s", what, reason)
    return True


@run_while_tracing
def log_native(reason: str) -> bool:
    """Log, once for each reason, that a call is left to torch."""
    return _log_once("is left to torch:", reason)


@run_while_tracing
def log_no_sol(obstacle: str) -> bool:
    """Log, once for each obstacle, that Sol was asked for and is not used."""
    return _log_once("does not use Sol for", obstacle)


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
    """The conditions that the example decided, and that other inputs could decide otherwise."""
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
    """Whether later inputs will have the strides of these."""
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
    """A size as a plain number, found as in `decide`."""
    if not is_dynamo_compiling() and not isinstance(size, int) and cannot_guard():
        return int(in_the_example(size) or 0)
    return operator.index(size)
