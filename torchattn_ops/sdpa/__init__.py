"""Serve calls of `F.scaled_dot_product_attention` with the ops."""

from .function import native_sdpa, scaled_dot_product_attention
from .patch import Patch, patch_sdpa
from .policy import Policy

__all__ = ["Patch", "Policy", "native_sdpa", "patch_sdpa", "scaled_dot_product_attention"]
