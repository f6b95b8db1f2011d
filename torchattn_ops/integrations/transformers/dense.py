"""The attention and mask functions of a model that supports SDPA, on Sage where it gains."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchattn_ops.core._compat.tracing import run_while_tracing
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.reports import warn_once
from torchattn_ops.core.target import target_of
from torchattn_ops.core.tuning.profile import FEWEST_TOKENS
from torchattn_ops.ops import sage
from torchattn_ops.sdpa.call import SdpaCall, with_plain_numbers
from torchattn_ops.sdpa.choice import choose_op
from torchattn_ops.sdpa.policy import Policy
from torchattn_ops.sdpa.refusal import present
from torchattn_ops.sdpa.speed import TOO_SHORT
from torchattn_ops.sdpa.tracing import decide, log_native

NAME = "rocmattn"
_UNSUPPORTED = {
    "softcap": "capped logits",
    "s_aux": "attn_sink logits",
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


@run_while_tracing
def _is_gpu(device: torch.device) -> bool:
    return target_of(device).vendor is not None


def _op_for(policy: Policy, call: SdpaCall) -> Callable[..., Tensor] | str:
    """Return the op as a function of the call's tensors, or why the call is left to torch."""
    q, k, v = call[:3]
    follows_gains = policy.min_tokens is None and _is_gpu(q.device)
    least = FEWEST_TOKENS if follows_gains else policy.min_tokens
    if least and not (decide(q.shape[2] >= least) and decide(k.shape[2] >= least)):
        return TOO_SHORT
    if not follows_gains:
        refuse_dropout(call.dropout_p)
        return functools.partial(
            sage,
            is_causal=call.is_causal,
            scale=call.scale,
            precision=policy.precision,
            backend=policy.backend,
        )
    if call.attn_mask is not None:  # transformers would repeat grouped heads, for a fused kernel
        k, v = (x[:, :1].expand(-1, q.shape[1], -1, -1) for x in (k, v))
    call = with_plain_numbers(SdpaCall(q, k, v, *call[3:7], decide(q.shape[1] != k.shape[1])))
    decision = choose_op(policy, call, present(call))
    return decision.reason if decision.op is None else decision.op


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
    biased = _with_bias(attention_mask, kwargs.get("position_bias"))
    call = SdpaCall(query, key, value, biased, dropout, causal, scaling)
    op = _op_for(rocmattn_policy, call)
    if isinstance(op, str):
        log_native(op)
        # The bias stays a keyword: transformers drops `is_causal` from a call that has a mask.
        options = {"dropout": dropout, "scaling": scaling, "is_causal": causal, **kwargs}
        return sdpa_attention(module, query, key, value, attention_mask, **options)
    return op(*call.tensors()).transpose(1, 2).contiguous(), None


def mask(sdpa_mask: Any, bidirectional: Any, **kwargs: Any) -> Tensor | None:
    """Build SDPA's mask, and never omit it for a cache that has room after the queries.

    So in a call without a mask, the last query always belongs to the last key. An encoder's
    padding, whose mask function is `bidirectional`, is one expanded row, so that it counts as a key
    mask.
    """
    queries = kwargs["q_length"] if "q_length" in kwargs else kwargs["cache_position"].shape[0]
    if queries > 1 and queries != kwargs["kv_length"]:
        kwargs["allow_is_causal_skip"] = False
    if kwargs.get("mask_function") is not bidirectional:
        return sdpa_mask(**kwargs)
    if "q_length" in kwargs:
        kwargs["q_length"] = 1
    else:
        kwargs["cache_position"] = kwargs["cache_position"][:1]
    row = sdpa_mask(**kwargs)
    return None if row is None else row.expand(-1, -1, queries, -1)
