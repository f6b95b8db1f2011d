"""Every private or version-dependent use of torch, Triton and the host libraries.

When one of these names goes away, the call must raise a clear error or take a slower route.
It must never give a wrong result.
"""
