"""Gluon versions of the three attention loops, for sm90. They read what the portable kernels read.

Gluon is experimental and changes with each Triton release, so `has_hopper_kernels` admits
only the release that these kernels have been run on.
"""
