"""The private parts of transformers' continuous batching, as they are from release 5.24 on.

The layers of one kind share an *allocator*. A step addresses the cache either by a block table, or
by `read_index` and `write_index`, which list the slot of every key, request after request.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from torchattn_ops.core._compat.names import find, require
from torchattn_ops.core._compat.oldest import release_of
from torchattn_ops.core.errors import ArgumentError

_PACKAGE = "transformers.generation.continuous_batching"
_SETUP = f"{_PACKAGE}.initialization"
_OLDEST = (5, 24)
_PURPOSE = "serve continuous batching"
_TABLE_CHECKS = ("ensure_block_table_is_available", "ensure_decode_fast_path_is_available")
_CHANGING_KEYS = ("diffllama", "jetmoe")  # they repeat heads between the cache and attention
CHOICE_OF_ATTENTION = "switch_to_cb_friendly_attn"  # the manager's; it refuses a registered name


def manager_class() -> Any:
    return find(f"{_PACKAGE}.continuous_api", "ContinuousBatchingManager")


def cache_class() -> Any:
    return find(f"{_PACKAGE}.cache", "PagedAttentionCache")


def table_check() -> tuple[dict[str, Any], str]:
    """Return the namespace and name of the function that denies a block table to all but flash."""
    check = require(_SETUP, *_TABLE_CHECKS, to=_PURPOSE)
    return check.__globals__, check.__name__


def refusal() -> ArgumentError | None:
    """Return the error for a release whose continuous batching is not the one known here."""
    release = require("transformers", "__version__", to=_PURPOSE)
    if release_of(release) < _OLDEST:
        remedy = "pip install 'transformers>=5.24'"
    elif not (
        find(manager_class(), CHOICE_OF_ATTENTION)
        and find(cache_class(), "update")
        and find(_SETUP, *_TABLE_CHECKS)
    ):
        remedy = "upgrade torchattn-ops"
    else:
        return None
    return ArgumentError(
        f"torchattn-ops does not know the continuous batching of transformers {release}; {remedy}, "
        'or load the model with attn_implementation="sdpa"'
    )


def implementation_of(config: Any) -> str | None:
    return config._attn_implementation


def changes_cached_keys(config: Any) -> bool:
    """Whether a model's layers compute their keys from what the cache returns, as MLA does."""
    return getattr(config, "kv_lora_rank", None) is not None or config.model_type in _CHANGING_KEYS


def decide_as_without_masks(manager: Any, asked: Any) -> None:
    """Have the manager choose again what `asked` leaves open, as it would for flash attention."""
    config = manager.continuous_batching_config
    config.use_cuda_graph = asked.use_cuda_graph
    config.use_async_batching = asked.use_async_batching
    wants_graphs = bool(asked.q_padding_interval_size or asked.kv_padding_interval_size)
    require(_SETUP, "decide_use_cuda_graphs", to=_PURPOSE)(config, False, wants_graphs)
    require(_SETUP, "decide_use_async_batching", to=_PURPOSE)(config, False)


class Layer(NamedTuple):
    """A layer's part of the cache. Its rows are [tokens, KV heads, D]."""

    allocator: Any
    number: int

    @staticmethod
    def of(cache: Any, number: int) -> Layer:
        return Layer(cache.layer_to_allocator[number], number)

    def window(self) -> int | None:
        """The size of the sliding window, and of the ring in which such a layer keeps its keys."""
        is_sliding = self.allocator.layer_type == "sliding_attention"
        return self.allocator.sliding_window if is_sliding else None

    def own(self, given: Any) -> Any:
        """Pick the layer's from a step's argument that has an entry for each allocator."""
        return given[self.allocator.layer_type if isinstance(given, dict) else self.allocator.index]

    def pages(self) -> tuple[Tensor, Tensor]:
        """View K and V as the pages that a block table lists."""
        return self.allocator.get_cache_for_block_table(self.number)

    def slots(self) -> tuple[Tensor, Tensor]:
        """View K and V as pages of one token, which `read_index` lists."""
        k, v = require(self.allocator, "_kv_token_views", to=_PURPOSE)[self.number]
        return k[: len(v), None], v[:, None]

    def update(self, k: Tensor, v: Tensor, read: Tensor, write: Tensor) -> tuple[Tensor, Tensor]:
        """Store the rows. Return a copy of those that `read` lists, or if it is empty, these."""
        return self.allocator.update(k, v, self.number, read, write)

    def with_new_slots(self, read: Tensor, write: Tensor) -> Tensor:
        """Fill in the slots of the new keys, which a sliding layer's `read_index` only marks."""
        return read.masked_scatter(read == self.allocator.sentinel_index, write)
