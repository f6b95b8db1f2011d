"""The ops as Triton kernels, one source for AMD and NVIDIA. Triton is imported on first use."""

from __future__ import annotations

import functools
import importlib
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from ...calls import Call, Dsv4Call, Result
from ...target import Target

AUTOTUNE_VARIABLE = "TORCHATTN_OPS_AUTOTUNE"
MAX_HEAD_DIM = 256
_MODULES = {"sol": "sol", "sparse_dsv4": "dsv4"}  # the other ops are forms of sage


@functools.cache
def _unavailable() -> str | None:
    try:
        import triton
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        return "Triton is not installed; install the build that matches your torch"
    if [int(part) for part in re.findall(r"\d+", triton.__version__)[:2]] < [3, 6]:
        return f"Triton 3.6 or later is needed, and {triton.__version__} is installed"
    return None


def has_hopper_kernels() -> bool:
    """Whether the installed Triton is the release that the Gluon kernels have been run on."""
    triton = sys.modules.get("triton") if _unavailable() is None else None
    return triton is not None and triton.__version__.startswith("3.6.")


def refusal(call: Call, target: Target, named: bool) -> str | None:
    if target.vendor is None:
        return f"the kernels need an AMD or NVIDIA GPU, and the tensors are on {target.arch}"
    if target.family is None:
        return f"{target.arch} has no matrix units that the kernels are known to be able to use"
    if not isinstance(call, Dsv4Call):
        if call.q.shape[-1] > MAX_HEAD_DIM or call.v.shape[-1] > MAX_HEAD_DIM:
            return f"the kernels take a head dimension of at most {MAX_HEAD_DIM}"
        if call.precision == "int8_fp8" and target.fp8 is None:
            return f"{target.arch} has no FP8 matrix units; use precision 'int8' or 'auto'"
    return _unavailable()


@functools.cache
def _planner(op: str) -> Callable[[Any, Target], Callable[..., Result]]:
    return importlib.import_module(f"{__name__}.{_MODULES.get(op, 'sage')}").plan


def bind(call: Call, target: Target) -> Callable[..., Result]:
    """A function of `call.tensors()` that serves every call which differs only in their values."""
    plan, index = _planner(call.op)(call, target), call.q.get_device()
    if index < 0 or torch.cuda.device_count() == 1:
        return plan

    def on_its_device(*tensors: torch.Tensor) -> Result:
        with torch.cuda.device(index):  # Triton launches on the current device
            return plan(*tensors)

    return on_its_device


def run(call: Call, target: Target) -> Result:
    return bind(call, target)(*call.tensors())
