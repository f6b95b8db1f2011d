"""Backends that call another package's kernels, and the guards that keep their results right."""
