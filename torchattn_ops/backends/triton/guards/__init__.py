"""The adapters' guards as kernels. `backends/torch/guards.py` defines them."""
