"""Make `nn.MultiheadAttention`, which hides its SDPA call, follow a patch."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from .policy import Policy

_saved: list[tuple[Callable[..., Any], bool, str]] = []  # what `follow` changed


@functools.cache
def _marked(forward: Callable[..., Any], policy: Policy) -> Callable[..., Any]:
    """`forward` behind a code object that only this policy has, for torch.compile to guard on."""

    def multi_head_attention_forward(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    multi_head_attention_forward.__code__ = multi_head_attention_forward.__code__.replace()
    return functools.update_wrapper(multi_head_attention_forward, forward)


def follow(policy: Policy | None) -> None:
    """Follow the innermost patch's policy, or none.

    torch.compile does not look inside `F.multi_head_attention_forward`, so neither its guards nor
    Inductor's disk cache see the SDPA call there. The module's fused fast path makes no such call.
    """
    config = torch.compiler.config
    if _saved:
        F.multi_head_attention_forward, fast_path, config.cache_key_tag = _saved.pop()
        torch.backends.mha.set_fastpath_enabled(fast_path)
    if policy is None:
        return
    forward = F.multi_head_attention_forward
    _saved.append((forward, torch.backends.mha.get_fastpath_enabled(), config.cache_key_tag))
    F.multi_head_attention_forward = _marked(forward, policy)
    config.cache_key_tag += "rocmattn-" + hashlib.sha256(repr(policy).encode()).hexdigest()[:16]
    if policy.min_tokens is not None or policy.sol is not None or policy.strict:
        torch.backends.mha.set_fastpath_enabled(False)
