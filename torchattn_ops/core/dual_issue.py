"""Work round a hardware hazard of RDNA3 and 3.5, in the machine code of our own kernels.

A dual-issue (VOPD) pair whose two first sources, or two second ones, are different registers of one
parity can lose the interlock on one of them, and read it before an earlier instruction has written
it. LLVM no longer forms such pairs since its pull request 220348, which no Triton up to 3.9 has.
Waiting for all earlier vector results, `va_vdst(0)`, makes such a pair safe.
"""

from __future__ import annotations

import re
from typing import Any

import triton

from torchattn_ops.core._compat.triton import edit_amd_assembly
from torchattn_ops.core.locks import new_lock

_editing = new_lock()
WAIT = "s_waitcnt_depctr 0xfff"
_PAIR = re.compile(
    r"(?m)^(\ts_waitcnt_depctr (?:0xfff|depctr_va_vdst\(0\))\n)?"
    r"\tv_dual_\w+ ([^:\n]*) :: v_dual_\w+ ([^;\n]*)"
)


def _sources(operands: str) -> list[int | None]:
    """Return the numbers of the two source registers, between which a constant may lie."""
    _, first, *others = operands.split(",")
    found = (re.search(r"\bv(\d+)\b", text) for text in (first, ",".join(others)))
    return [int(register[1]) if register else None for register in found]


def _is_exposed(pair: re.Match[str]) -> bool:
    """Return whether a dual-issue pair has the hazard and no wait before it."""
    has_wait, left, right = pair.groups()
    return not has_wait and any(
        x is not None and y is not None and x != y and x % 2 == y % 2
        for x, y in zip(_sources(left), _sources(right), strict=True)
    )


def with_waits(assembly: str) -> str:
    """Insert a wait before each exposed pair in AMDGCN assembly."""
    return _PAIR.sub(lambda pair: f"\t{WAIT}\n" * _is_exposed(pair) + pair[0], assembly)


class Interlocked(triton.KernelInterface):
    """A kernel whose assembly goes through `with_waits` between compilation and its first launch.

    It wraps one kernel, because a hook on the compiler would reach everyone's kernels, and Triton
    3.5 has none. Triton's disk cache keeps the code without the waits.
    """

    def __init__(self, fn: Any) -> None:
        self.fn, self.arg_names = fn, fn.arg_names

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        compiled = self.fn.run(*args, grid=grid, warmup=True, **kwargs)
        with _editing:  # two threads may have been given one compiled kernel
            edit_amd_assembly(compiled, with_waits)
        return compiled if warmup else self.fn.run(*args, grid=grid, warmup=False, **kwargs)
