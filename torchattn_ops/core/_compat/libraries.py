"""The private names of diffusers and transformers."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import Any

from torch import Tensor

from torchattn_ops.core._compat.names import find, require

# On a diffusers processor; None means SDPA. If it is renamed, a processor with a backend of its
# own never reaches our function, and `enable_diffusers` warns of that.
ATTENTION_BACKEND = "_attention_backend"
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"  # of a module of diffusers that checkpoints
# What Dynamo asks of a tensor that enters a graph. If one is renamed, such a lazy mask is built.
VIEW_READERS = (find(Tensor, "_is_view"), find(Tensor, "_base.__get__"))
# The models that lack SDPA only because of a cap or a sink, by their package in transformers.
_CAPPED_OR_WITH_SINKS = (
    "flint", "gemma2", "gpt_oss", "granite_swa", "granitemoe_swa", "mimo_v2_flash",
    "openai_privacy_filter", "t5gemma", "vaultgemma",
)  # fmt: skip


def may_be_cached(attention: Any) -> bool:
    """Whether diffusers has hooks on this module, such as a cache that may skip its attention.

    If diffusers renames the attribute, a cached step gives a warning.
    """
    return len(getattr(getattr(attention, "_diffusers_hook", None), "hooks", ())) > 0


def is_context_parallel(attention: Any) -> bool:
    config = getattr(attention.processor, "_parallel_config", None)
    return getattr(config, "context_parallel_config", None) is not None


def modular_blocks(pipeline: Any) -> Iterator[Any]:
    """Yield every block of a modular pipeline. If none is found, steps come from timesteps."""
    # The public `blocks` is a copy, or in older releases a plain attribute.
    waiting = [vars(pipeline).get("_blocks", vars(pipeline).get("blocks"))]
    while waiting:
        if (block := waiting.pop()) is not None:
            yield block
            waiting += (getattr(block, "sub_blocks", None) or {}).values()


def registry_of(interface: type) -> MutableMapping[str, Any]:
    """Return the dict behind a transformers interface's `register`, which has no `unregister`."""
    return require(interface, "_global_mapping", to="register an attention implementation")


def takes_registered_attention(model: Any) -> bool:
    """Whether a transformers model calls SDPA, or what Sage adds to it, by `AttentionInterface`."""
    purpose = "tell whether a model can use its attention"
    packages = tuple(f"transformers.models.{name}." for name in _CAPPED_OR_WITH_SINKS)
    is_known = any(base.__module__.startswith(packages) for base in type(model).__mro__)
    is_served = is_known or require(model, "_supports_sdpa", to=purpose)
    return is_served and require(model, "_can_set_attn_implementation", to=purpose)()


def with_diffusers_backend(backend: Any, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
    """Run SDPA's positional arguments on one of diffusers' attention backends."""
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    tokens_first = (x.transpose(1, 2) for x in (q, k, v))
    return dispatch_attention_fn(*tokens_first, *others, backend=backend).transpose(1, 2)
