"""The ops as Triton kernels, one source for AMD and NVIDIA. Triton is imported on first use."""

from __future__ import annotations

import torch

from ..._compat.triton import unavailable
from ...calls import Call, Dsv4Call, Plan, Result, WritePagesCall
from ...imports import load
from ...target import Target, has_several_gpus, why_no_family

MAX_HEAD_DIM = 256


def refusal(call: Call, target: Target, named: bool) -> str | None:
    if target.vendor is None:
        return f"the kernels need an AMD or NVIDIA GPU, and the tensors are on {target.arch}"
    if target.family is None:
        return why_no_family(target)
    if not isinstance(call, (Dsv4Call, WritePagesCall)):
        if call.q.shape[-1] > MAX_HEAD_DIM or call.v.shape[-1] > MAX_HEAD_DIM:
            return f"the kernels take a head dimension of at most {MAX_HEAD_DIM}"
        if call.precision == "int8_fp8" and target.fp8 is None:
            return (
                f"{target.arch} has no FP8 matrix units; use precision 'int8' or 'auto', or "
                "'int8_int8' for 8-bit values"
            )
    return unavailable()


def plan(call: Call, target: Target, sm90: bool = False) -> Plan:
    launches = load(f"backends.triton.{call.kernels}.plan").Plan(call, target, sm90)
    if call.device.type != "cuda" or not has_several_gpus():
        return launches
    index = call.device.index

    def on_its_device(*tensors: torch.Tensor) -> Result:
        with torch.cuda.device(index):  # Triton launches on the current device
            return launches(*tensors)

    return on_its_device
