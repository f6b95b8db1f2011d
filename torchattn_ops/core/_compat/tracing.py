"""Helpers for code that torch traces, in which sizes are symbolic. Dynamo can trace them all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import SymBool, Tensor
from torch.compiler import is_dynamo_compiling

_F = TypeVar("_F", bound=Callable[..., Any])


def run_while_tracing(function: _F) -> _F:
    """Act as `torch.compiler.assume_constant_result`, without importing torch._dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def certainly(condition: Any) -> bool:
    """Whether a condition holds for every size that the graph accepts. It adds no Dynamo guard."""
    if not is_dynamo_compiling() and type(condition) is not SymBool:  # it may be a NumPy bool
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)


def holds(condition: Any) -> bool:
    """Whether a condition holds for the current sizes. It adds a Dynamo guard.

    A condition that depends on a tensor's values counts as false.
    """
    if not is_dynamo_compiling() and type(condition) is not SymBool:
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def is_fixed(size: Any) -> bool:
    """Whether a size has one value for all the inputs that the graph accepts."""
    if not is_dynamo_compiling() and type(size) is int:
        return True
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(size)


def overlaps(tensor: Tensor) -> bool:
    """Whether the tensor certainly repeats elements in memory. It adds no Dynamo guard."""
    dims = [dim for dim in range(tensor.ndim) if not certainly(tensor.shape[dim] <= 1)]
    strides = [tensor.stride(dim) for dim in dims]
    extent = 1 + sum([(tensor.shape[dim] - 1) * tensor.stride(dim) for dim in dims])
    return certainly(extent < tensor.numel()) or any(
        certainly(stride == other)
        for at, stride in enumerate(strides)
        for other in [0, *strides[:at]]
    )


def in_the_example(symbol: Any) -> Any:
    """The value of a symbolic size or condition for the example inputs, or None if unknown."""
    return symbol.node.hint
