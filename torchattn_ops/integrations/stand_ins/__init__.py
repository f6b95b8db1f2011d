"""Stand-ins for `sageattention`, `sol_attn`, `flash_mla`, and parts of aiter and FreeToken."""
