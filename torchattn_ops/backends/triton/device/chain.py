"""From sm90 on, a launch can start while the one before ends, which spares about 2 us.

`Launch` allows that for a kernel that calls `await_earlier_launch`.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from .numbers import INTERPRETED


@triton.jit
def await_earlier_launch() -> None:
    """Before any use of memory, and in every program."""
    if not INTERPRETED and cuda_capability_geq(9, 0):
        chains: tl.constexpr = "griddepcontrol.launch_dependents; griddepcontrol.wait;"
        tl.inline_asm_elementwise(chains, "=r", [], tl.int32, False, 1)
