"""Serve calls of `F.scaled_dot_product_attention` (SDPA) with the ops.

A call enters at function.py, which patch.py binds to torch's name, or as a graph's node in
rewrite.py. `choice.choose_op` decides who serves it: refusal.py says whether an op can, and
speed.py whether that is faster. eager.py remembers the answer for a call's repeats.
"""

from torchattn_ops.core._compat.torch import native_sdpa
from torchattn_ops.sdpa.function import scaled_dot_product_attention
from torchattn_ops.sdpa.patch import Patch, patch_sdpa
from torchattn_ops.sdpa.policy import Policy

__all__ = ["Patch", "Policy", "native_sdpa", "patch_sdpa", "scaled_dot_product_attention"]
