"""The attention function of every model but DeepSeek-V4."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchattn_ops.core.checks import plain
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.reports import warn_once
from torchattn_ops.integrations.transformers.choice import (
    choose,
    choose_paged,
    is_decoding,
    log_slower,
    with_some_key_mask,
)
from torchattn_ops.integrations.transformers.lazy_mask import Pattern, Span, built, pattern_of
from torchattn_ops.sdpa.call import SdpaCall
from torchattn_ops.sdpa.policy import Policy
from torchattn_ops.sdpa.tracing import decide, log_native

NAME = "rocmattn"


def refuse_dropout(dropout: float) -> None:
    if dropout:
        raise ArgumentError(
            f"{NAME} attention has no dropout for this model, got {dropout}; call model.eval(), "
            'set its attention dropout to 0, or use attn_implementation="eager"'
        )


def check_keywords(module: nn.Module, mask: Tensor | None, kwargs: dict[str, Any]) -> None:
    if kwargs.get("block_indices") is not None:
        raise ArgumentError(
            f"{NAME} attention does not support block_indices (block-sparse attention), which "
            f'{type(module).__name__} uses; load the model with attn_implementation="eager"'
        )
    if kwargs.get("indices") is not None and mask is None:
        raise ArgumentError(
            f"{NAME} attention needs the selected keys of {type(module).__name__} as a mask, not "
            'as indices; load the model with attn_implementation="sdpa"'
        )
    if kwargs.get("output_attentions"):
        warn_once(f'{NAME} attention returns no weights; use attn_implementation="eager" for them')


def _beyond_sdpa(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the cap and the sink that a layer passes, as keywords of `sage`."""
    given = {"softcap": plain(kwargs.get("softcap")), "attn_sink": kwargs.get("s_aux")}
    return {name: value for name, value in given.items() if value is not None}


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias


def _pattern(
    layer: nn.Module, mask: Tensor | None, is_causal: bool, queries: int, keys: int
) -> Pattern | None:
    """Return the call's pattern, if it has one that fits its lengths."""
    if mask is None:  # with fewer queries than keys, the model has dropped its first: see `mask`
        return Pattern(1, queries, keys, keys, -1, 0, None) if is_causal and queries > 1 else None
    found = pattern_of(mask, layer)
    fits = found is not None and decide(found.queries == queries) and decide(found.keys == keys)
    return found if fits else None


def _band(pattern: Pattern) -> dict[str, Any]:
    """Return the keywords with which `sage` follows a pattern, apart from its padding."""
    band: dict[str, Any] = {"is_causal": True} if pattern.right == 0 else {}
    if pattern.left >= 0:
        band["window"] = [pattern.left, pattern.right]
    return {**band, "align": "lower_right"} if band else {}


def _decode(
    policy: Policy, call: SdpaCall, pattern: Pattern | None, beyond_sdpa: dict[str, Any]
) -> Tensor | None:
    """Run a few queries on `paged_attention`, if it is chosen. `call` has the layer's own mask."""
    q, k, v, mask = call[:4]
    if mask is not None or pattern is not None:  # SDPA would get a mask, and this stands for it
        call = with_some_key_mask(call)
    op = choose_paged(policy, call, beyond_sdpa)
    if op is None:
        return None
    if mask is None:
        span: Span | None = Span.of_first(k.shape[2], q.shape[0], q.device)
    else:
        span = None if pattern is None else pattern.span
    if span is None or not decide(span.ends.shape[0] == q.shape[0]):
        log_slower(
            "decoding cannot use paged_attention, because its mask is not known to be one range of "
            "keys for each sequence: it has gaps, as after right padding, or the model has read "
            "it, or it was made inside a graph"
        )
        return None
    starts = None if span.starts is None else span.starts.to(q.device)
    window = None if pattern is None or pattern.left < 0 else [pattern.left, 0]
    tokens_first = (x.transpose(1, 2) for x in (q, k, v))
    return op(*tokens_first, span.ends.to(q.device), cache_starts=starts, window=window)


def attend(
    sdpa_attention: Callable[..., tuple[Tensor, None]],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    *,
    rocmattn_policy: Policy,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Attend as transformers' `AttentionInterface` expects: [B, H, T, D] in, [B, T, H, D] out."""
    check_keywords(module, attention_mask, kwargs)
    if kwargs.get("write_index") is not None:  # nothing else would keep the requests apart
        raise ArgumentError(
            f"{NAME} attention cannot batch {type(module).__name__} continuously, because it got "
            "write_index and did not update the paged cache; use generate()"
        )
    if beyond_sdpa := _beyond_sdpa(kwargs):
        refuse_dropout(dropout)
    if query.shape[0] == 1:  # learned queries, shared by the batch
        query = query.expand(key.shape[0], -1, -1, -1)
    queries, keys, bias = query.shape[2], key.shape[2], kwargs.get("position_bias")
    wants_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    pattern = _pattern(module, attention_mask, wants_causal, queries, keys)
    if bias is None and (wants_causal or decide(queries == 1)) and is_decoding(queries, keys):
        call = SdpaCall(query, key, value, attention_mask, dropout, False, scaling)
        if (out := _decode(rocmattn_policy, call, pattern, beyond_sdpa)) is not None:
            return out.contiguous(), None

    causal, band = False, {}
    if pattern is None:
        if attention_mask is not None:  # it includes causality
            attention_mask = built(attention_mask)[..., :keys]
        tensors = key, value, _with_bias(attention_mask, bias)
    else:
        k, v, used = key, value, pattern.used
        if not decide(used == keys):
            k, v = key[:, :, :used], value[:, :, :used]
            bias = None if bias is None else bias[..., :used]
        padding = None if pattern.padding is None else pattern.padding.to(query.device)
        tensors = k, v, _with_bias(padding, bias)
        causal = tensors[2] is None and pattern.is_triangle()
        band = {} if causal else _band(pattern)
    call = SdpaCall(query, *tensors, dropout, causal, scaling)
    op = choose(rocmattn_policy, call, band, beyond_sdpa)
    if not isinstance(op, str):
        return op(*call.tensors()).transpose(1, 2).contiguous(), None

    log_native(op)
    if causal:
        attention_mask = None
    elif pattern is not None:
        attention_mask = (
            pattern.build(query.device) if attention_mask is None else built(attention_mask)
        )
    options = {"dropout": dropout, "scaling": scaling, "is_causal": causal, **kwargs}
    return sdpa_attention(module, query, key, value, attention_mask, **options)
