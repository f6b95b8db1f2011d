"""The private names of diffusers and transformers."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

from .names import require

# On a diffusers processor; None means SDPA. If it is renamed, a processor with a backend of its
# own never reaches our function, and `enable_diffusers` warns of that.
ATTENTION_BACKEND = "_attention_backend"


def registry_of(interface: type) -> MutableMapping[str, Any]:
    """What `register` of a transformers interface writes to. There is no `unregister`."""
    return require(interface, "_global_mapping", to="register an attention implementation")


def takes_registered_attention(model: Any) -> bool:
    """Whether a transformers model calls SDPA through `AttentionInterface`."""
    purpose = "tell whether a model can use its attention"
    supports_sdpa = require(model, "_supports_sdpa", to=purpose)
    return supports_sdpa and require(model, "_can_set_attn_implementation", to=purpose)()
