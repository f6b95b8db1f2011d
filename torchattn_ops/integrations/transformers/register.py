"""`register_transformers`, which registers the attention implementation "rocmattn"."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchattn_ops.core._compat import deepseek_v4
from torchattn_ops.core._compat.libraries import registry_of, takes_registered_attention
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.handle import Handle
from torchattn_ops.integrations.transformers import batching, deepseek, dense, masks
from torchattn_ops.integrations.transformers.dense import NAME
from torchattn_ops.sdpa.policy import Policy, make_policy

_registered: list[functools.partial[Any]] = []  # the attention functions in force, the latest last
_shared = Handle()  # the mask function and the wrappers, which stay until the last undo


def _policy() -> Policy:
    return _registered[-1].keywords["rocmattn_policy"]


def _attention(sdpa_attention: Any, batched: Any, *args: Any, **kwargs: Any) -> Any:
    if deepseek.KEYWORD in kwargs:
        return deepseek.attend(*args, **kwargs)
    if batching.KEYWORD in kwargs:
        return batched(*args, **kwargs)
    return dense.attend(sdpa_attention, *args, **kwargs)


def _mask(known: masks.Known, deepseek_configs: tuple[type, ...], **kwargs: Any) -> Any:
    if isinstance(kwargs.get("config"), deepseek_configs):
        return deepseek.window(**kwargs)
    return masks.mask(known, **kwargs)


def _refuse_unsuitable_models(handle: Handle, base: Any) -> None:
    """Make a model with attention code of its own raise if it is loaded with "rocmattn".

    transformers lets any model take a registered name, and then gives it that name's masks. Such a
    model would misread them, and could lose its causality.
    """
    check = base.get_correct_attn_implementation

    def checked(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
        if requested_attention == NAME and deepseek_v4.is_model(model):
            deepseek_v4.check_release()
        elif requested_attention == NAME and not takes_registered_attention(model):
            raise ArgumentError(
                f'{type(model).__name__} cannot use attn_implementation="{NAME}", which needs a '
                "model that supports SDPA through AttentionInterface. Load it without that "
                "argument; if it calls SDPA itself, torchattn_ops.patch_sdpa() serves it."
            )
        return check(model, requested_attention, *args, **kwargs)

    base.get_correct_attn_implementation = checked
    handle.on_undo(lambda: setattr(base, "get_correct_attn_implementation", check))


def register_transformers(
    *,
    precision: str = "auto",
    backend: str = "auto",
    min_tokens: int | None = None,
    train: bool = False,
) -> Handle:
    """Make `attn_implementation="rocmattn"` run a model's attention on the ops.

    DeepSeek-V4 runs on `dsv4_indexer` and `sparse_dsv4`, which have no `precision`, and other
    models on Sage. `paged_attention`, which has none either, serves continuous batching, and
    decoding where torch has no fused kernel.
    A later call replaces the options, until it is undone. Switch models back to another
    implementation before the last undo.

    Args:
        precision, backend: as for `sage`.
        min_tokens: Sage takes calls with at least this many queries and keys; with 0, all. None
            leaves to torch the calls that would not gain on a GPU, such as those of decoding.
            No call with capped logits or sinks goes to torch: the others of those run unquantised.
        train: apply `precision` in training too. By default training is exact.
    """
    policy = make_policy(min_tokens, precision=precision, backend=backend, train=train)
    try:
        from transformers import (
            AttentionInterface,
            AttentionMaskInterface,
            PreTrainedModel,
            masking_utils,
        )
        from transformers.integrations.sdpa_attention import sdpa_attention_forward
        from transformers.masking_utils import (
            bidirectional_mask_function,
            causal_mask_function,
            is_tracing,
            sdpa_mask,
        )
    except ImportError as error:
        raise ImportError(
            "register_transformers needs transformers: pip install 'torchattn-ops[transformers]'"
        ) from error

    # A graph cannot write to the layers' caches, which are overlapping views of one byte tensor.
    batched = torch.compiler.disable(batching.attend)
    attention = functools.partial(
        _attention, sdpa_attention_forward, batched, rocmattn_policy=policy
    )
    if not _registered:
        # Without a mask function of the same name, transformers drops padding silently.
        known = masks.Known(
            sdpa_mask, causal_mask_function, bidirectional_mask_function, is_tracing
        )
        mask = functools.partial(_mask, known, deepseek_v4.config_classes())
        _shared.set_item(registry_of(AttentionMaskInterface), NAME, mask)
        masks.label_windows(_shared, masking_utils)
        _refuse_unsuitable_models(_shared, PreTrainedModel)
        deepseek.watch_layers(_shared, _policy)
        batching.admit(_shared, _policy)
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
