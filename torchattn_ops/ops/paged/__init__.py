"""Attention over a KV cache, for decoding and for prefill on a cached prefix."""
