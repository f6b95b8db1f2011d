"""DeepSeek-V4's attention on `sparse_dsv4`, and its indexer on `dsv4_indexer`.

transformers describes a query's keys by a mask over all of them. Here the mask function lists the
window's rows instead, and the compressed rows are chosen by the op or counted from positions.
The layer's modules run their own `forward`, inside wrappers. The compressor's cache keeps the
compressed rows from it, so the scores and masks that it builds over them have no columns.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchattn_ops.core._compat import deepseek_v4
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.reports import warn_once
from torchattn_ops.integrations.handle import Handle
from torchattn_ops.integrations.transformers.dense import NAME, refuse_dropout
from torchattn_ops.ops import dsv4_indexer, sparse_dsv4
from torchattn_ops.sdpa.policy import Policy

KEYWORD = "rocmattn_keys"
_USE_EAGER = 'or use attn_implementation="eager"'


class Window(NamedTuple):
    """Each query's sliding window, passed in place of a mask.

    It is a tuple so that accelerate moves it between devices.
    """

    rows: Tensor  # [b, m, width]: indices into a sequence's keys, or -1 for none
    keys: int  # the number of keys that precede the compressed rows


class Keys:
    """What one call of a layer attends to."""

    def __init__(self, layer: Any, window: Window, arguments: dict[str, Any], backend: str) -> None:
        self.layer = layer
        self.window = window
        self.arguments = arguments
        self.backend = backend
        self.uses_own_indexer = False
        self.index_queries: Tensor | None = None  # [b, m, h, d], from the scorer until the op
        self.selected: Tensor | None = None  # [b, m, topk], once the indexer has run


_running = threading.local()  # its `keys` belong to the layer that this thread is running


def window(
    *,
    config: Any,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None,
    device: torch.device,
    local_size: int | None = None,
    use_vmap: bool = False,
    **unused: Any,
) -> Window:
    """List each query's window, as the mask function. Only keys in the window are evaluated."""
    if use_vmap or local_size is None or not getattr(config, "is_causal", True):
        raise ArgumentError(
            f"{NAME} attention serves DeepSeek-V4's causal sliding window only; leave out "
            f"is_causal=False and mask functions of your own, {_USE_EAGER}"
        )
    sequence = torch.arange(batch_size, device=device).view(-1, 1, 1)
    query = (torch.arange(q_length, device=device) + q_offset).view(1, -1, 1)
    key = query + torch.arange(1 - local_size, 1, device=device)
    visible = (key >= kv_offset) & (key < kv_offset + kv_length)
    key = key.clamp(kv_offset, kv_offset + kv_length - 1)
    visible = visible & mask_function(sequence, sequence.new_zeros(()), query, key)
    if attention_mask is not None:
        given = attention_mask.shape[1]  # a static cache has room beyond it
        visible = visible & (key < given) & attention_mask[sequence, key.clamp_max(given - 1)]
    rows = torch.where(visible, (key - kv_offset).int(), -1)
    return Window(rows.expand(batch_size, -1, -1), kv_length)


def _call_layer(layer: nn.Module, backend: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    if deepseek_v4.implementation_of(layer) != NAME:
        return nn.Module.__call__(layer, *args, **kwargs)
    args, kwargs = deepseek_v4.by_name(args, kwargs)
    masks = kwargs.get("attention_mask")
    listed = deepseek_v4.window_mask_of(masks)
    if not isinstance(listed, Window):
        raise ArgumentError(
            f"{NAME} attention lists DeepSeek-V4's keys itself, so it takes no prepared "
            "attention_mask and no paged cache; pass a [batch, tokens] padding mask or none, "
            f"with a dynamic or static cache, {_USE_EAGER}"
        )
    keys = Keys(layer, listed, kwargs, backend)
    changed = {"attention_mask": deepseek_v4.without_window(masks, listed.rows), KEYWORD: keys}
    _running.keys = keys
    try:
        return nn.Module.__call__(layer, *args, **{**kwargs, **changed})
    finally:
        _running.keys = None


def _call_compressor(compressor: Any, *args: Any, **kwargs: Any) -> Any:
    keys = getattr(_running, "keys", None)
    if keys is None:
        return nn.Module.__call__(compressor, *args, **kwargs)
    if deepseek_v4.is_observed(compressor):
        warn_once(
            f"{NAME} attention leaves DeepSeek-V4's scores and masks to transformers, in quadratic "
            "memory, where a compressor or indexer has hooks or sharded heads"
        )
        keys.uses_own_indexer = True
        return nn.Module.__call__(compressor, *args, **kwargs)
    rows: dict[str, Tensor] = {}
    changed = deepseek_v4.withholding_rows(keys.layer, keys.arguments, args, rows)
    _, empty_mask = nn.Module.__call__(compressor, *changed, **kwargs)
    has_indexer = deepseek_v4.has_indexer(keys.layer)
    if len(rows) != 1 + has_indexer:
        raise _unknown("its compressor does not take its rows from the cache")
    if has_indexer:
        q, weights = deepseek_v4.indexer_inputs(compressor.indexer, args, keys.index_queries)
        keys.index_queries = None
        keys.selected = _select(keys, q, rows["indexer"], weights)
    return rows["compressor"].unsqueeze(1), empty_mask


def _call_indexer(indexer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    selected = nn.Module.__call__(indexer, *args, **kwargs)
    if (keys := getattr(_running, "keys", None)) is not None and keys.uses_own_indexer:
        keys.selected = selected
    return selected


def _call_scorer(scorer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if (keys := getattr(_running, "keys", None)) is None or keys.uses_own_indexer:
        return nn.Module.__call__(scorer, *args, **kwargs)
    q = keys.index_queries = args[0]
    return q.new_empty((*q.shape[:2], 0), dtype=torch.float32)


def watch_layers(handle: Handle, policy: Callable[[], Policy]) -> None:
    """Wrap `__call__` of the layer and its parts: accelerate keeps its own copy of `forward`."""

    def call_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _call_layer(layer, policy().backend, args, kwargs)

    wrappers = {
        "Attention": call_layer,
        "Compressor": _call_compressor,
        "Indexer": _call_indexer,
        "IndexerScorer": _call_scorer,
    }
    for role, wrapper in wrappers.items():
        for owner in deepseek_v4.classes(role):
            handle.set_attribute(owner, "__call__", wrapper)


def _unknown(how: str) -> ArgumentError:
    return ArgumentError(
        f"{NAME} attention does not know this layer of DeepSeek-V4 or its cache: {how}. "
        f"Upgrade torchattn-ops, {_USE_EAGER}"
    )


def _select(keys: Keys, q: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Choose each query's compressed rows, as [b, m, topk]. `rows` are the keys, [b, n, d]."""
    (batch, queries, heads, _), length = q.shape, rows.shape[1]
    indexer = keys.layer.compressor.indexer
    if heads != indexer.num_heads:
        raise _unknown(f"its indexer has {heads} of {indexer.num_heads} heads")
    counts: Any = deepseek_v4.complete_rows(keys.layer, keys.arguments, queries)
    ends = counts.to(q.device).expand(batch, -1)
    q, rows, weights, ends = [x.detach().flatten(0, 1) for x in (q, rows, weights, ends)]
    table = None
    if batch > 1:  # pages of one row: a sequence as a page would compile a kernel for each length
        rows = rows[:, None]
        table = torch.arange(batch * length, dtype=torch.int32, device=q.device).view(batch, length)
    options: dict[str, Any] = {"topk": indexer.index_topk, "backend": keys.backend}
    selected = dsv4_indexer(q, rows, weights, None, ends, None, table, **options)
    return selected.unflatten(0, (batch, queries))


def _slots(rows: Tensor, first: Tensor) -> Tensor:
    """Turn each sequence's row numbers into slots of the pool that holds the whole batch."""
    rows = rows.to(first.device)
    return torch.where(rows < 0, -1, rows + first)


def attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    s_aux: Tensor,
    rocmattn_keys: Keys,
    rocmattn_policy: Policy,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Run a layer on `sparse_dsv4`. `key` is [b, 1, window + compressed, d], and the value too."""
    refuse_dropout(dropout)
    if kwargs.get("output_attentions"):
        raise ArgumentError(
            f"{NAME} attention computes no weights; leave out output_attentions, {_USE_EAGER}"
        )
    (batch, _, queries, _), length = query.shape, key.shape[2]
    listed, selected = rocmattn_keys.window, rocmattn_keys.selected
    compressed = length - listed.keys
    is_as_known = (
        value is key
        and key.shape[1] == 1
        and (compressed == 0 if layer.compressor is None else compressed >= 0)
        and (selected is not None) == deepseek_v4.has_indexer(layer)
    )
    if not is_as_known:
        raise _unknown(f"it has keys {tuple(key.shape)} for a window over {listed.keys}")

    first = length * torch.arange(batch, dtype=torch.int32, device=key.device).view(-1, 1, 1)
    cmp_idxs = cmp_counts = None
    if selected is not None:
        cmp_idxs = _slots(selected.int(), first + listed.keys)
    elif layer.compressor is not None:  # the queries share one list, and each reads its start
        every_row = torch.arange(listed.keys, length, dtype=torch.int32, device=key.device)
        cmp_idxs = (first + every_row).expand(-1, queries, -1)
        counts = deepseek_v4.complete_rows(layer, rocmattn_keys.arguments, queries)
        cmp_counts = None if counts is None else counts.to(key.device).expand(batch, -1)
    pool = key.flatten(0, 2)
    slots, n_window = _slots(listed.rows, first), listed.rows.shape[2]
    arguments = (query.transpose(1, 2), pool, pool, s_aux, slots, n_window, scaling)
    out = sparse_dsv4(*arguments, cmp_counts, cmp_idxs, backend=rocmattn_policy.backend)
    return out, None
