"""`attn_implementation="rocmattn"` for transformers."""

from torchattn_ops.integrations.transformers.register import register_transformers

__all__ = ["register_transformers"]
