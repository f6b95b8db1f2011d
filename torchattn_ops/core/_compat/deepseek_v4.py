"""The private parts of transformers' DeepSeek-V4, which release 5.26 rewrote.

Before that release a layer gets one mask, and positions say which compressed rows are complete.
From it on, a layer gets a dict, which also has running counts of the tokens that are not padding.
Release 5.10 moved the indexer's scores into a module of their own, the scorer.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchattn_ops.core._compat.names import find, require
from torchattn_ops.core._compat.oldest import release_of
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


def classes(role: str) -> list[type]:
    """List the release's classes of an "Attention", "Compressor", "Indexer" or "IndexerScorer"."""
    names = [role, f"HCA{role}", f"CSA{role}"]  # before 5.26, each layer type has a compressor
    return list(filter(None, (find(_MODELING, f"DeepseekV4{name}") for name in names)))


def check_release() -> None:
    release = require("transformers", "__version__", to=_PURPOSE)
    if release_of(release) < _OLDEST:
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


def is_observed(compressor: Any) -> bool:
    """Whether other code reads or changes the calls of the compressor, its indexer or the scorer.

    Expert parallelism does so from 5.10, to sum the scores of sharded heads. accelerate also
    replaces `forward`, but only moves tensors.
    """
    indexer = getattr(compressor, "indexer", None)
    for module in (compressor, indexer, getattr(indexer, "scorer", None)):
        if module is not None and (
            module._forward_hooks
            or module._forward_pre_hooks
            or ("forward" in module.__dict__ and not hasattr(module, "_hf_hook"))
        ):
            return True
    return False


class _Withholding:
    """A cache, or a layer of one, that stores compressed rows as usual but returns none of them.

    They are put in `rows`, under "compressor" or "indexer".
    """

    def __init__(self, cache: Any, rows: dict[str, Tensor]) -> None:
        self._cache, self._rows = cache, rows

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def _withhold(self, name: str, rows: Tensor) -> Tensor:
        self._rows[name] = rows
        return rows[:, :0]

    def update_compressed_states(self, *args: Any, name: str = "indexer", **kwargs: Any) -> Tensor:
        rows = self._cache.update_compressed_states(*args, name=name, **kwargs)
        return self._withhold(name, rows)

    # Before 5.26, a compressor updates its layer of the cache.
    @property
    def layers(self) -> list[_Withholding]:
        return [_Withholding(layer, self._rows) for layer in self._cache.layers]

    def update_compressor_states(self, name: str, states: Tensor) -> Tensor:
        return self._withhold(name, self._cache.update_compressor_states(name, states))


def withholding_rows(
    layer: Any, arguments: dict[str, Any], args: tuple[Any, ...], rows: dict[str, Tensor]
) -> tuple[Any, ...]:
    """Return a compressor's positional `args` with a cache that diverts its rows into `rows`.

    `arguments` are those of the layer. A call without a cache gets a new one.
    """
    place = 4 if isinstance(arguments["attention_mask"], dict) else 3
    cache = args[place]
    if cache is None:
        from transformers import DynamicCache

        cache = DynamicCache(config=layer.config)
    return (*args[:place], _Withholding(cache, rows), *args[place + 1 :])


def indexer_inputs(indexer: Any, args: tuple[Any, ...], q: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the indexer's queries [b, m, h, d], and their heads' fp32 weights [b, m, h].

    `args` are the compressor's. `q` is what the scorer was given, if the release has one.
    """
    hidden_states, q_residual, position_ids = args[:3]
    scorer = getattr(indexer, "scorer", indexer)
    if q is None:
        from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb

        cos, sin = indexer.rotary_emb(hidden_states, position_ids, indexer.rope_layer_type)
        flat = indexer.q_b_proj(q_residual).unflatten(2, (-1, indexer.head_dim))
        q = apply_rotary_pos_emb(flat, cos, sin, unsqueeze_dim=2)
    scale = scorer.softmax_scale * scorer.weights_scaling
    return q, scorer.weights_proj(hidden_states).float() * scale


def complete_rows(layer: Any, arguments: dict[str, Any], queries: int) -> Tensor | None:
    """Count the compressed rows that each query may see.

    The result is [b or 1, m], or None if a layer without an indexer lets every query see them all.
    """
    masks, rate = arguments["attention_mask"], layer.compressor.compress_rate
    if not isinstance(masks, dict):
        sees_all = queries == 1 and not has_indexer(layer)
        return None if sees_all else (arguments["position_ids"] + 1) // rate
    tokens = masks["compression"][:, -queries - 1 :]
    is_token = tokens[:, 1:] != tokens[:, :-1]
    return tokens[:, 1:] * is_token // rate
