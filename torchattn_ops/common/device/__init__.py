"""Triton and Gluon functions that the kernels share. Everything here runs on the GPU."""
