"""Sol for a diffusion model: dense in the early steps and in chosen layers, sparse elsewhere."""

from . import scheduled, steps  # noqa: F401 (a saved program may hold their ops)
from .attention import SolAttention

__all__ = ["SolAttention"]
