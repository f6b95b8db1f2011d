"""Sol for a diffusion model: dense in the early steps and in chosen layers, sparse elsewhere."""

from torchattn_ops.schedule import scheduled, steps  # noqa: F401 (a saved program may hold their ops)
from torchattn_ops.schedule.attention import SolAttention

__all__ = ["SolAttention"]
