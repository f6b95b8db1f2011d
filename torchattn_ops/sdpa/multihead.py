"""Make `nn.MultiheadAttention`, which hides its SDPA call, follow a patch."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from .._compat import recompute
from .policy import Policy

_OFF: Any = 0  # unlike a program's own False, so that a change of its own is never undone
_saved: list[tuple[Callable[..., Any], Callable[..., Any], str]] = []  # what `follow` changed


@functools.cache
def _marked(forward: Callable[..., Any], policy: Policy) -> Callable[..., Any]:
    """`forward` behind a code object that only this policy has, for torch.compile to guard on."""

    def multi_head_attention_forward(*args: Any, **kwargs: Any) -> Any:
        out, weights = forward(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling() and recompute.is_on:
            out = out.view_as(out)  # so that the caches tell this graph from one for inference
        return out, weights

    multi_head_attention_forward.__code__ = multi_head_attention_forward.__code__.replace()
    functools.update_wrapper(multi_head_attention_forward, forward)
    vars(multi_head_attention_forward)["__prepare_scriptable__"] = lambda: forward
    return multi_head_attention_forward


def follow(policy: Policy | None) -> None:
    """Follow the innermost patch's policy, or none.

    torch.compile does not look inside `F.multi_head_attention_forward`, so neither its guards nor
    Inductor's disk cache see the SDPA call there. The module's fused fast path makes no such call.
    """
    config, mha = torch.compiler.config, torch.backends.mha
    if _saved:
        forward, marked, tag = _saved.pop()
        if F.multi_head_attention_forward is marked:
            F.multi_head_attention_forward = forward
        config.cache_key_tag = config.cache_key_tag.replace(tag, "")
    if mha.get_fastpath_enabled() is _OFF:
        mha.set_fastpath_enabled(True)
    if policy is None:
        return
    forward = F.multi_head_attention_forward
    tag = "rocmattn-" + hashlib.sha256(repr(policy).encode()).hexdigest()[:16]
    F.multi_head_attention_forward = marked = _marked(forward, policy)
    _saved.append((forward, marked, tag))
    config.cache_key_tag += tag
    wants_every_call = policy.min_tokens is not None or policy.sol is not None or policy.strict
    if wants_every_call and mha.get_fastpath_enabled():
        mha.set_fastpath_enabled(_OFF)
