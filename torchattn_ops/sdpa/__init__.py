"""Serve calls of `F.scaled_dot_product_attention` with the ops."""

from .._compat.torch import native_sdpa
from . import deferred  # noqa: F401 (it registers an op)
from .function import scaled_dot_product_attention
from .patch import Patch, patch_sdpa
from .policy import Policy

__all__ = ["Patch", "Policy", "native_sdpa", "patch_sdpa", "scaled_dot_product_attention"]
