"""The ops in plain PyTorch, in memory linear in the length. This backend serves every call."""

from __future__ import annotations

from ...calls import Call, Result, SageCall, SolCall
from ...target import Target
from .dsv4 import sparse_dsv4
from .sage import sage
from .sol import sol


def refusal(call: Call, target: Target, named: bool) -> str | None:
    return None


def run(call: Call, target: Target) -> Result:
    if isinstance(call, SageCall):
        return sage(call, call.precision_on(target))
    if isinstance(call, SolCall):
        return sol(call, call.precision_on(target))
    return sparse_dsv4(call)
