"""The `flash_attn` package, with the names and signatures of flash-attention 2.8."""
