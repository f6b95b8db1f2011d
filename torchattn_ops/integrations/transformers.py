"""`attn_implementation="rocmattn"` for transformers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.hosts import registry_of, takes_registered_attention
from ..dispatch.reports import warn_once
from ..errors import ArgumentError
from ..ops import sage
from ..ops.checks import BACKEND_CHOICES, PRECISIONS, check_choice
from .handle import Handle

NAME = "rocmattn"
_UNSUPPORTED = {
    "softcap": "capped logits",
    "s_aux": "attention sinks",
    "block_indices": "block-sparse attention",
    "cache": "a paged cache",
}
_registered: list[Callable[..., Any]] = []  # the attention functions in force, the latest last
_shared = Handle()  # what they all need


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias


def _attention(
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
    if dropout:
        raise ArgumentError(f"{NAME} attention has no dropout, got {dropout}; call model.eval()")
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
        else:  # the model has dropped its first queries: see `_mask`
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


def _mask(sdpa_mask: Any, **kwargs: Any) -> Tensor | None:
    """SDPA's mask, but spelt out for a cache that has room after the queries.

    So without a mask, the last query always belongs to the last key.
    """
    queries = kwargs["q_length"] if "q_length" in kwargs else kwargs["cache_position"].shape[0]
    if queries > 1 and queries != kwargs["kv_length"]:
        kwargs["allow_is_causal_skip"] = False
    return sdpa_mask(**kwargs)


def _refuse_unsuitable_models(handle: Handle, base: Any) -> None:
    """transformers lets any model take a registered name, and then gives it that name's masks.

    A model with attention code of its own would misread them, and could lose its causality.
    """
    check = base.get_correct_attn_implementation

    def checked(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
        if requested_attention == NAME and not takes_registered_attention(model):
            raise ArgumentError(
                f'{type(model).__name__} cannot use attn_implementation="{NAME}", which needs a '
                "model that supports SDPA through AttentionInterface. Load it without that "
                "argument; if it calls SDPA itself, torchattn_ops.patch_sdpa() serves it."
            )
        return check(model, requested_attention, *args, **kwargs)

    base.get_correct_attn_implementation = checked
    handle.on_undo(lambda: setattr(base, "get_correct_attn_implementation", check))


def register_transformers(*, precision: str = "auto", backend: str = "auto") -> Handle:
    """Make `attn_implementation="rocmattn"` run every attention call of a model on Sage.

    A later call replaces the options, until it is undone. Switch models back to another
    implementation before the last undo.

    Args:
        precision, backend: as for `sage`.
    """
    check_choice("precision", precision, PRECISIONS)
    check_choice("backend", backend, BACKEND_CHOICES)
    try:
        from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
        from transformers.masking_utils import sdpa_mask
    except ImportError as error:
        raise ImportError(
            "register_transformers needs transformers: pip install 'torchattn-ops[transformers]'"
        ) from error

    attention = functools.partial(
        _attention, rocmattn_options={"precision": precision, "backend": backend}
    )
    if not _registered:
        # Without a mask function of the same name, transformers drops padding silently.
        mask = functools.partial(_mask, sdpa_mask)
        _shared.set_item(registry_of(AttentionMaskInterface), NAME, mask)
        _refuse_unsuitable_models(_shared, PreTrainedModel)
    _registered.append(attention)
    AttentionInterface.register(NAME, attention)

    def unregister() -> None:
        _registered.remove(attention)
        if _registered:
            AttentionInterface.register(NAME, _registered[-1])
        else:
            del registry_of(AttentionInterface)[NAME]
            _shared.undo()

    handle = Handle()
    handle.on_undo(unregister)
    return handle
