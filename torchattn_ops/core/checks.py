"""Argument checks that several ops share.

They run in the fake kernel and in the real one. A condition on a symbolic size that cannot be
decided while tracing adds no Dynamo guard: the real kernel raises the error when the graph runs.
"""

from __future__ import annotations

import math
import numbers
import sys
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchattn_ops.core._compat.tracing import certainly
from torchattn_ops.core.backends import BACKENDS
from torchattn_ops.core.errors import ArgumentError

MAX_TOKENS = 2**24
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)
PRECISIONS = ("auto", "full", "int8", "int8_int8", "int8_fp8")
BACKEND_CHOICES = ("auto", *BACKENDS)


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ArgumentError(f"{name} must be one of {choices}, got {value!r}")


def check_finite(name: str, value: float) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ArgumentError(f"{name} must be a finite number, got {value}")


def check_tensor(
    name: str, tensor: Tensor, form: str, rank: int, dtypes: tuple[torch.dtype, ...], q: Tensor
) -> None:
    """Check a tensor's rank and dtype, and that it is on q's device."""
    if tensor.ndim != rank:
        raise ArgumentError(f"{name} must be {rank}-D, {form}, got shape {tuple(tensor.shape)}")
    if tensor.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes)) + (", as q has" if dtypes == (q.dtype,) else "")
        raise ArgumentError(f"{name} must have dtype {wanted}, got {tensor.dtype}; cast it")
    if tensor is not q and tensor.device != q.device:
        raise ArgumentError(
            f"{name} is on device {tensor.device} but q is on {q.device}; move them to one device"
        )


def checked_scale(name: str, scale: float | None, head_dim: int) -> float:
    """Check the softmax scale and return it, with None replaced by 1 / sqrt(head_dim)."""
    if certainly(head_dim == 0):
        raise ArgumentError("the head dimension of q must be at least 1, got 0")
    if scale is None:
        return head_dim**-0.5 if isinstance(head_dim, int) else 1.0  # a fake kernel needs none
    check_finite(name, scale)
    return scale


def is_array_of_one(value: Any) -> bool:
    """Whether the value is a 0-D tensor that torch would accept as a number.

    Dynamo presents NumPy's scalars as 0-D arrays, so those count too while it traces.
    """
    if isinstance(value, Tensor):
        return value.ndim == 0 and not (value.requires_grad or value.is_meta or value.is_complex())
    numpy = sys.modules.get("numpy") if is_dynamo_compiling() else None
    return numpy is not None and isinstance(value, numpy.ndarray) and value.ndim == 0


def plain(value: Any) -> Any:
    """Convert a NumPy number or a 0-D tensor to a Python number; leave anything else alone."""
    if value is None or type(value) in (float, int, bool):
        return value
    if is_array_of_one(value):
        return value.item()
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value
