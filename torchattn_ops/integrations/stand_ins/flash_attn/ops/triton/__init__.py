"""Functions that flash-attention writes in Triton. Here they are torch's ops."""
