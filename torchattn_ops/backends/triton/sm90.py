"""Which calls the Gluon kernels serve. Routing asks here before it asks the portable kernels."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ... import variables
from ..._compat.triton import interpreting, without_gluon
from ...calls import AttentionCall, Call, Dsv4Call, Plan, SageCall, WritePagesCall
from ...pages import is_fp8
from ...target import Target, is_capturing
from .. import triton as portable
from ..failures import Broken
from ..masks import masks_every_tile
from . import trial
from .arithmetic import alignment
from .dsv4.layout import has_standard_rows
from .dsv4.tiles import dsv4_has_few_queries
from .limits import triton_is_tested


def _suits_bulk_copies(x: Tensor) -> bool:
    strides = [stride for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size > 1]
    is_aligned = alignment(x) == 16 and all(n > 0 and n % 8 == 0 for n in strides)
    return x.dtype.itemsize == 2 and x.stride(-1) == 1 and is_aligned


def _dense_refusal(call: SageCall, precision: str, width: int) -> str | None:
    if masks_every_tile(call.mask):
        return "they take an attn_mask only if all queries share its one row"
    if precision == "int8_int8" and (call.is_causal or call.mask is not None or width > 128):
        return "at 'int8_int8' they take no mask, no is_causal, and a head dimension of up to 128"
    if precision != "full":
        return None
    if call.mask is not None or call.cu_seqlens is not None:  # they would read NaN in the padding
        return "at 'full' they take no attn_mask and no packed sequences"
    if not (_suits_bulk_copies(call.k) and _suits_bulk_copies(call.v)):
        return (
            "at 'full' they need 16-bit k and v whose rows are contiguous and aligned to 16 bytes"
        )
    return None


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
    precision, width = call.precision_on(target), max(call.q.shape[-1], call.v.shape[-1])
    if isinstance(call, SageCall):
        return _dense_refusal(call, precision, width)
    if precision not in ("int8", "int8_fp8"):
        return f"the sparse ones compute only 'int8' and 'int8_fp8', not {precision!r}"
    return "the sparse ones take a head dimension of at most 128" if width > 128 else None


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
