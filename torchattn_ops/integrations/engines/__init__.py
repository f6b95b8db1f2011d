"""The plugins for vLLM and SGLang. Their entry points are in `torchattn_ops_engines.py`."""
