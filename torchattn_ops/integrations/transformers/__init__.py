"""`attn_implementation="rocmattn"` for transformers."""

from .dense import NAME
from .register import register_transformers

__all__ = ["NAME", "register_transformers"]
