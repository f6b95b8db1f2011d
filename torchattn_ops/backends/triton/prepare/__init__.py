"""Measure K and V and quantise them, for the dense and the sparse kernels."""
