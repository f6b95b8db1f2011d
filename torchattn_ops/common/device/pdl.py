"""Programmatic dependent launch (PDL): on sm90, a kernel starts while the one before is ending.

That saves about 2 us a launch. A kernel opts in with `@kernel(..., pdl=True)`.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from torchattn_ops.common.device.numbers import INTERPRETED


@triton.jit
def pdl_wait() -> None:
    """Wait for the previous kernel's writes. Every program calls it before it touches memory."""
    if not INTERPRETED and cuda_capability_geq(9, 0):
        ptx: tl.constexpr = "griddepcontrol.launch_dependents; griddepcontrol.wait;"
        tl.inline_asm_elementwise(ptx, "=r", [], tl.int32, False, 1)
