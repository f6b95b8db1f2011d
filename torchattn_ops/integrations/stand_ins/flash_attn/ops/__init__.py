"""The parent of `flash_attn.ops.triton`."""
