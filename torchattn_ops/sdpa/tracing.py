"""What lets one piece of Python decide a call eagerly, under torch.compile and under export."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from ..routing import logger

_F = TypeVar("_F", bound=Callable[..., Any])

logged: set[str] = set()


def run_while_tracing(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, which would import torch._dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def log_native(reason: str) -> bool:
    """Log, once for each reason, that a call is left to torch."""
    if reason not in logged:
        logged.add(reason)
        logger.info("scaled_dot_product_attention is left to torch: %s", reason)
    return True


def holds(condition: Any) -> bool:
    """Decide a condition on sizes. One that depends on a tensor's values counts as false.

    torch.compile guards on the answer. An exported program cannot recompile, so there the
    example inputs decide; the ops check sizes again when they run.
    """
    if not is_dynamo_compiling():
        if isinstance(condition, bool):
            return condition
        if torch.compiler.is_exporting():
            return bool(condition.node.hint)
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    return guard_or_false(condition)


def certainly(condition: Any) -> bool:
    """Whether a condition holds for every size that the graph accepts. Adds no guard."""
    if not is_dynamo_compiling() and isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def constant(size: Any) -> int:
    """A size as a plain number, decided as in `holds`."""
    if not is_dynamo_compiling() and not isinstance(size, int) and torch.compiler.is_exporting():
        return int(size.node.hint)
    return operator.index(size)
