"""Sol for a diffusion model: dense in the early steps and in chosen layers, sparse elsewhere."""

from torchattn_ops.schedule import steps  # noqa: F401 (an exported program may hold its op)
from torchattn_ops.schedule.attention import SolAttention

__all__ = ["SolAttention"]
