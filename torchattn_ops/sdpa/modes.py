"""Which function the TorchFunctionModes take for SDPA."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

from torchattn_ops.core._compat.torch import foreign_modes


def _is_or_holds(value: Any, function: Any) -> bool:
    if isinstance(value, (dict, set, frozenset, list, tuple)):
        return any(each is function for each in value)
    return value is function


def _names(mode: Any, function: Any) -> bool:
    """Whether the mode's method reads the function, or a collection with it, from a variable."""
    method = inspect.unwrap(type(mode).__torch_function__)
    if not inspect.isfunction(method):
        return False
    values: list[Any] = []
    for name in method.__code__.co_names:
        values += method.__globals__.get(name), inspect.getattr_static(mode, name, None)
    for cell in method.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            values.append(cell.cell_contents)
    return any(_is_or_holds(value, function) for value in values)


def look_for(function: Any) -> bool:
    """A mode that was defined during a patch may have kept our function, taking it for torch's."""
    return any(_names(mode, function) for mode in foreign_modes())
