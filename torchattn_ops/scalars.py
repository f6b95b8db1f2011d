"""Numbers that are not Python's: NumPy's, and tensors of no dimensions."""

from __future__ import annotations

import numbers
import sys
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling


def is_array_of_one(value: Any) -> bool:
    """Whether torch would take this tensor for a number. Dynamo has NumPy's numbers as arrays."""
    if isinstance(value, Tensor):
        return value.ndim == 0 and not (value.requires_grad or value.is_meta or value.is_complex())
    numpy = sys.modules.get("numpy") if is_dynamo_compiling() else None
    return numpy is not None and isinstance(value, numpy.ndarray) and value.ndim == 0


def plain(value: Any) -> Any:
    """Such a number as Python's, and anything else as it is."""
    if value is None or type(value) in (float, int, bool):
        return value
    if is_array_of_one(value):
        return value.item()
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value
