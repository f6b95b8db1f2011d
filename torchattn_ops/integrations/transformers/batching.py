"""transformers' continuous batching, on `paged_attention`.

transformers accepts only its own implementations there, and for most steps copies every request's
keys out of the cache. So its manager is told to keep this one, and the cache's `update` is put off
until the attention function, which writes the new keys and reads the others where they lie.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchattn_ops.core._compat import continuous_batching as host
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.reports import warn_once
from torchattn_ops.integrations.handle import Handle
from torchattn_ops.integrations.transformers.choice import has_kernel, log_slower, own_backend
from torchattn_ops.integrations.transformers.dense import NAME, check_keywords, refuse_dropout
from torchattn_ops.ops import append_to_cache, paged_attention
from torchattn_ops.sdpa.policy import Policy

KEYWORD = "rocmattn_update"


class Update(NamedTuple):
    """A layer's call of the cache's `update`."""

    layer: host.Layer
    new: tuple[Tensor, Tensor] | None  # K and V, yet to be stored; None if transformers has done it


class _Keys(NamedTuple):
    """Where each request's keys lie, as arguments of `paged_attention`."""

    k_cache: Tensor
    v_cache: Tensor
    cache_lengths: Tensor
    block_table: Tensor | None = None
    cache_starts: Tensor | None = None


def _is_ours(config: Any) -> bool:
    return host.implementation_of(config) == NAME


def _choose_graphs(
    policy: Policy,
    manager: Any,
    model: Any,
    generation_config: Any,
    continuous_batching_config: Any,
    *others: Any,
    **named: Any,
) -> None:
    """Turn CUDA graphs on by default, if the kernel serves: the `torch` backend reads lengths."""
    if model.device.type != "cuda":
        return
    if has_kernel("paged_attention", model.device, model.dtype, (64, 64), own_backend(policy)):
        host.decide_as_without_masks(manager, continuous_batching_config)
    else:
        warn_once(
            "continuous batching runs on the torch backend, which is slow and cannot be captured "
            'in a CUDA graph; see `torchattn-ops doctor`, or use attn_implementation="sdpa"'
        )


def admit(handle: Handle, policy: Callable[[], Policy]) -> None:
    """Let continuous batching use this implementation, or on an unknown release, say why not."""
    managers, caches, error = host.manager_class(), host.cache_class(), host.refusal()
    if managers is None:
        return
    start = managers.__init__

    @functools.wraps(start)
    def start_ours(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        is_ours = _is_ours(model.config.get_text_config())
        if is_ours and error:
            raise error
        start(manager, model, *args, **kwargs)
        if is_ours:
            _choose_graphs(policy(), manager, model, *args, **kwargs)

    handle.set_attribute(managers, "__init__", start_ours)
    if error:
        return
    namespace, name = host.table_check()
    switch, check_table = getattr(managers, host.CHOICE_OF_ATTENTION), namespace[name]
    update = caches.update

    def keep_ours(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if not _is_ours(model.config.get_text_config()):
            switch(manager, model, *args, **kwargs)

    def keep_table(config: Any, *args: Any, **kwargs: Any) -> None:
        if not _is_ours(config) or host.changes_cached_keys(config):
            check_table(config, *args, **kwargs)

    def put_off(
        cache: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        new = key_states, value_states
        if _is_ours(cache.config):
            is_needed_now = host.changes_cached_keys(cache.config)
            kwargs[KEYWORD] = Update(
                host.Layer.of(cache, layer_idx), None if is_needed_now else new
            )
            if not is_needed_now:
                return new
        return update(cache, *new, layer_idx, kwargs)

    handle.set_attribute(managers, host.CHOICE_OF_ATTENTION, keep_ours)
    handle.set_item(namespace, name, keep_table)
    handle.set_attribute(caches, "update", put_off)


def _packed(k: Tensor, v: Tensor, bounds: Tensor) -> _Keys:
    """Give every request all the rows, and its own range of them."""
    k, v = (x.expand(len(bounds) - 1, -1, -1, -1) for x in (k, v))
    return _Keys(k, v, bounds[1:], cache_starts=bounds[:-1])


def _store(layer: host.Layer, k: Tensor, v: Tensor, step: dict[str, Any], backend: str) -> _Keys:
    """Write a step's new rows to the cache, and find all the keys that its requests see."""
    bounds = layer.own(step["cu_seq_lens_k"])
    if step["block_table"] is not None:  # every request has one new token
        pages, table, lengths = layer.pages(), layer.own(step["block_table"]), bounds.diff()
        earlier = lengths - 1
        for cache, rows in zip(pages, (k, v), strict=True):
            append_to_cache(cache, rows[:, None], earlier, table, backend=backend)
        return _Keys(*pages, lengths, table)

    read, write = layer.own(step["read_index"]), layer.own(step["write_index"])
    if len(read) == 0:  # nothing is cached yet
        return _packed(*layer.update(k, v, read, write), bounds)
    if layer.window() is not None:
        if step["max_length_q"] > 1:
            log_slower(
                "a step with prompt tokens copies the windows of the sliding layers, because "
                "transformers keeps each in a ring, where new keys overwrite some that are needed"
            )
            return _packed(*layer.update(k, v, read, write), bounds)
        read = layer.with_new_slots(read, write)
    layer.update(k, v, read[:0], write)
    return _Keys(*layer.slots(), bounds[1:], read.expand(len(bounds) - 1, -1), bounds[:-1])


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    rocmattn_update: Update,
    rocmattn_policy: Policy,
    **step: Any,
) -> tuple[Tensor, None]:
    """Run a layer of one step. The requests' tokens are packed: `query` is [1, H, total, D]."""
    refuse_dropout(dropout)
    check_keywords(module, attention_mask, step)
    (layer, new), backend = rocmattn_update, own_backend(rocmattn_policy)
    is_changed = new is not None and (key is not new[0] or value is not new[1])
    if is_changed or attention_mask is not None or step.get("position_bias") is not None:
        raise ArgumentError(
            f"{NAME} attention cannot batch {type(module).__name__} continuously, because it "
            f"{'changes its keys or values after caching them' if is_changed else 'has a mask'}; "
            'use generate(), or load the model with attn_implementation="sdpa"'
        )
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    if new is None:
        log_slower("each step copies the cache, because the model computes its keys from it")
        keys = _packed(k, v, step["cu_seq_lens_k"])
    else:
        keys = _store(layer, k, v, step, backend)

    bounds, window = step["cu_seq_lens_q"], layer.window()
    if step["max_length_q"] == 1 and len(bounds) - 1 == len(q):
        q, bounds = q[:, None], None
    out = paged_attention(
        q,
        **keys._asdict(),
        attn_sink=step.get("s_aux"),
        cu_seqlens_q=bounds,
        window=None if window is None else (window - 1, 0),
        softcap=step.get("softcap"),
        scale=scaling,
        backend=backend,
    )
    return out.reshape(1, -1, *out.shape[-2:]).contiguous(), None
