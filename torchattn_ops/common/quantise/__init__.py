"""Quantisation of Q, K and V: its definition in torch, its kernels, and their plan."""
