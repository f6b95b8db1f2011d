"""Serve calls of `F.scaled_dot_product_attention` with the ops."""

from torchattn_ops.core._compat.torch import native_sdpa
from torchattn_ops.sdpa import deferred  # noqa: F401 (it registers an op)
from torchattn_ops.sdpa.function import scaled_dot_product_attention
from torchattn_ops.sdpa.patch import Patch, patch_sdpa
from torchattn_ops.sdpa.policy import Policy

__all__ = ["Patch", "Policy", "native_sdpa", "patch_sdpa", "scaled_dot_product_attention"]
