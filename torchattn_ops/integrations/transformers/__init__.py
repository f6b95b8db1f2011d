"""`attn_implementation="rocmattn"` for transformers."""

from torchattn_ops.integrations.transformers.dense import NAME
from torchattn_ops.integrations.transformers.register import register_transformers

__all__ = ["NAME", "register_transformers"]
