"""The attention and mask functions of a model that supports SDPA, on Sage."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ...dispatch.reports import warn_once
from ...errors import ArgumentError
from ...ops import sage

NAME = "rocmattn"
_UNSUPPORTED = {
    "softcap": "capped logits",
    "s_aux": "attention sinks",
    "block_indices": "block-sparse attention",
    "cache": "a paged cache",
}


def refuse_dropout(dropout: float) -> None:
    if dropout:
        raise ArgumentError(f"{NAME} attention has no dropout, got {dropout}; call model.eval()")


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    *,
    rocmattn_options: dict[str, str],
    **kwargs: Any,
) -> tuple[Tensor, None]:
    refuse_dropout(dropout)
    for name, feature in _UNSUPPORTED.items():
        if kwargs.get(name) is not None:
            raise ArgumentError(
                f"{NAME} attention does not support {name} ({feature}), which "
                f'{type(module).__name__} uses; load the model with attn_implementation="eager"'
            )
    if kwargs.get("indices") is not None and attention_mask is None:
        raise ArgumentError(
            f"{NAME} attention needs the selected keys of {type(module).__name__} as a mask, not "
            'as indices; load the model with attn_implementation="sdpa"'
        )
    if kwargs.get("output_attentions"):
        warn_once(f'{NAME} attention returns no weights; use attn_implementation="eager" for them')

    queries, keys = query.shape[2], key.shape[2]
    wants_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = False
    if attention_mask is not None:  # it includes causality
        attention_mask = attention_mask[..., :keys]
    elif wants_causal and queries > 1:
        if queries == keys:
            causal = True
        else:  # the model has dropped its first queries: see `mask`
            visible = query.new_ones(queries, keys, dtype=torch.bool)
            attention_mask = visible.tril(keys - queries)
    if query.shape[0] == 1:  # learned queries, shared by the batch
        query = query.expand(key.shape[0], -1, -1, -1)
    out = sage(
        query, key, value, _with_bias(attention_mask, kwargs.get("position_bias")),
        is_causal=causal, scale=scaling, precision=rocmattn_options["precision"],
        backend=rocmattn_options["backend"],
    )  # fmt: skip
    return out.transpose(1, 2).contiguous(), None


def mask(sdpa_mask: Any, **kwargs: Any) -> Tensor | None:
    """SDPA's mask, but spelt out for a cache that has room after the queries.

    So without a mask, the last query always belongs to the last key.
    """
    queries = kwargs["q_length"] if "q_length" in kwargs else kwargs["cache_position"].shape[0]
    if queries > 1 and queries != kwargs["kv_length"]:
        kwargs["allow_is_causal_skip"] = False
    return sdpa_mask(**kwargs)
