"""Packed (varlen) sequences on the host. device/sequences.py has the kernels' side."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchattn_ops.core.errors import ArgumentError

if TYPE_CHECKING:
    from torchattn_ops.core.plan import Buffer, Plan

MAX_SEQUENCES = 2**18


def sequence_rows(name: str, cu_seqlens: Tensor, total: int) -> list[slice]:
    """Check `cu_seqlens` on the host, and return each packed sequence's rows."""
    bounds = cu_seqlens.tolist()
    if any(a > b for a, b in itertools.pairwise([0, *bounds, total])):
        raise ArgumentError(f"{name} must never decrease and must lie between 0 and {total}")
    return [slice(a, b) for a, b in itertools.pairwise(bounds)]


def add_bounds(plan: Plan, cu_seqlens: Buffer, sequences: int) -> Buffer:
    """Make `cu_seqlens` non-decreasing, because the kernels search it by bisection."""
    bounds = plan.scratch(cu_seqlens.dtype, sequences + 1)
    plan.call(_running_maximum, cu_seqlens, bounds, plan.scratch(torch.int64, sequences + 1))
    return bounds


def _running_maximum(given: Tensor, values: Tensor, indices: Tensor) -> None:
    torch.cummax(given, 0, out=(values, indices))


def clear_results(out: Tensor, lse: Tensor | None) -> None:
    """Give every row the result of one that sees no key, as those outside all sequences keep."""
    out.zero_()
    if lse is not None:
        lse.fill_(-torch.inf)
