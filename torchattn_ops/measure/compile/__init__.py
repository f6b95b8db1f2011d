"""Compile the kernels for a GPU that is not present, and read the machine code."""
