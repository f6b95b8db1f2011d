"""The private parts of transformers' DeepSeek-V4, which release 5.26 rewrote.

Before that release a layer gets one mask, and positions say which compressed rows are complete.
From it on, a layer gets a dict, which also has running counts of the tokens that are not padding.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchattn_ops.core._compat.names import find, require
from torchattn_ops.core.errors import ArgumentError

_PACKAGE = "transformers.models.deepseek_v4"
_MODELING = f"{_PACKAGE}.modeling_deepseek_v4"
_OLDEST = (5, 9)
_PURPOSE = "run DeepSeek-V4's attention"
# A layer's arguments by position.
_ARGUMENTS = ("hidden_states", "position_embeddings", "position_ids", "attention_mask")


def config_classes() -> tuple[type, ...]:
    """Return the config's class in a tuple for `isinstance`; empty if transformers lacks it."""
    found = find(f"{_PACKAGE}.configuration_deepseek_v4", "DeepseekV4Config")
    return (found,) if found else ()


def is_model(model: Any) -> bool:
    base = find(_MODELING, "DeepseekV4PreTrainedModel")
    return base is not None and isinstance(model, base)


def layer_classes() -> tuple[type, type] | None:
    """Return the classes of the attention layer and its indexer; None if they are missing."""
    attention, indexer = (find(_MODELING, f"DeepseekV4{name}") for name in ("Attention", "Indexer"))
    return (attention, indexer) if attention and indexer else None


def check_release() -> None:
    release = require("transformers", "__version__", to=_PURPOSE)
    if tuple(map(int, release.split(".")[:2])) < _OLDEST:
        raise ArgumentError(
            f"in transformers {release}, DeepSeek-V4's queries see compressed rows of later "
            "tokens, which torchattn-ops does not reproduce; pip install 'transformers>=5.9'"
        )
    for name in ("DeepseekV4Attention", "DeepseekV4Indexer"):
        require(_MODELING, name, to=_PURPOSE)


def implementation_of(layer: Any) -> str | None:
    return layer.config._attn_implementation


def by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict]:
    """Turn a layer's positional arguments into keywords, except the first, which hooks expect."""
    if len(args) < 2:
        return args, kwargs
    if len(args) > len(_ARGUMENTS):
        raise ArgumentError("pass the cache of DeepseekV4Attention by name")
    return args[:1], {**dict(zip(_ARGUMENTS[1:], args[1:], strict=False)), **kwargs}


def window_mask_of(masks: Any) -> Any:
    return masks.get("sliding_attention") if isinstance(masks, dict) else masks


def without_window(masks: Any, like: Tensor) -> Any:
    """Return a mask argument with which the layer builds no mask over its sliding window.

    `like` is [b, m, ...], and gives the batch size, the number of queries and the device.
    """
    if not isinstance(masks, dict):
        return None
    no_keys = like.new_empty(like.shape[0], 1, like.shape[1], 0, dtype=torch.bool)
    return {**masks, "sliding_attention": no_keys}


def has_indexer(layer: Any) -> bool:
    return getattr(layer.compressor, "indexer", None) is not None


def complete_rows(layer: Any, arguments: dict[str, Any], queries: int) -> Tensor | None:
    """Count the compressed rows that each query sees in a layer without an indexer.

    The result is [b or 1, m], or None if every query sees them all.
    """
    masks, rate = arguments["attention_mask"], layer.compressor.compress_rate
    if not isinstance(masks, dict):
        return None if queries == 1 else (arguments["position_ids"] + 1) // rate
    tokens = masks["compression"][:, -queries - 1 :]
    is_token = tokens[:, 1:] != tokens[:, :-1]
    return tokens[:, 1:] * is_token // rate
