"""Which calls the Gluon kernels serve. Routing asks here before it asks the portable kernels."""

from __future__ import annotations

import math

import torch

from ... import variables
from ..._compat.triton import interpreting, without_gluon
from ...calls import AttentionCall, Call, Dsv4Call, Plan, SageCall, WritePagesCall
from ...pages import is_fp8
from ...target import Target, is_capturing
from .. import triton as portable
from ..failures import Broken
from . import trial
from .dsv4.layout import has_standard_rows
from .dsv4.tiles import dsv4_has_few_queries
from .limits import triton_is_tested


def _call_refusal(call: AttentionCall, target: Target) -> str | None:
    if isinstance(call, Dsv4Call):
        if call.q.dtype == torch.float32 or not has_standard_rows(call):
            return "they need 16-bit q, and 512 contiguous channels at strides aligned to 16"
        if is_fp8(call.window_pool) != is_fp8(call.cmp_pool):
            return "they need both pools to be FP8 pages, or neither"
        if is_fp8(call.window_pool) and {call.window_format, call.cmp_format} != {"ocp"}:
            return "they read FP8 pages only in the format 'ocp'"
        if dsv4_has_few_queries(target, math.prod(call.q.shape[:2])):
            return "so few queries are faster on the portable kernel"
        return None
    if call.precision_on(target) == "full":
        return "they compute only the precisions 'int8' and 'int8_fp8', not 'full'"
    if call.precision == "int8_int8":
        return "they compute only the precisions 'int8' and 'int8_fp8', not 'int8_int8'"
    if call.q.shape[-1] > 128 or call.v.shape[-1] > 128:
        return "they take a head dimension of at most 128"
    return (
        "they take no attn_mask in sage"
        if isinstance(call, SageCall) and call.mask is not None
        else None
    )


def _needs_trial(call: AttentionCall, target: Target) -> bool:
    """Gluon is experimental: on a later release, the same source may mean something else."""
    if triton_is_tested() or call.device.type == "cpu":  # there it is only compiled, not run
        return False
    return not trial.has_passed(call, target)


def refusal(call: Call, target: Target, named: bool) -> str | None:
    if isinstance(call, WritePagesCall) or call.op == "sol_blocks":
        return f"they only attend, and {call.op} does not"
    if reason := _call_refusal(call, target) or portable.refusal(call, target, named):
        return reason
    if variables.is_on(variables.PORTABLE):
        return f"{variables.PORTABLE} is set"
    if interpreting():
        return "Triton's interpreter cannot run Gluon"
    if reason := without_gluon():
        return reason
    if _needs_trial(call, target) and is_capturing(call.device):
        return Broken(
            "on this untested Triton release they must first be checked, which a graph capture "
            "does not allow; make one such call before capturing"
        )
    return None


def plan(call: AttentionCall, target: Target) -> Plan:
    if _needs_trial(call, target):
        trial.compare(call, target)
    return portable.plan(call, target, sm90=True)
