"""Make `nn.MultiheadAttention`, which hides its SDPA call, follow a patch."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torchattn_ops.core._compat import recompute
from torchattn_ops.sdpa.policy import Policy

_OFF: Any = 0  # unlike a program's own False, so that a change of its own is never undone
_saved: list[tuple[Callable[..., Any], Callable[..., Any]]] = []  # what `follow` changed


def _digest(policy: Policy) -> str:
    return hashlib.sha256(repr(policy).encode()).hexdigest()[:12]


@functools.cache
def _marked(forward: Callable[..., Any], policy: Policy) -> Callable[..., Any]:
    """`forward` behind a code object that only this policy has, for torch.compile to guard on."""
    mark = 2 * int(_digest(policy), 16)

    def multi_head_attention_forward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # Dead code, by which the disk caches tell policies apart, and training from inference.
            torch.full((), mark + recompute.is_on, dtype=torch.int64, device="cpu")
        return forward(*args, **kwargs)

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
        forward, marked = _saved.pop()
        if F.multi_head_attention_forward is marked:
            F.multi_head_attention_forward = forward
        config.cache_key_tag = re.sub(r"rocmattn-\w{12}", "", config.cache_key_tag)
    if mha.get_fastpath_enabled() is _OFF:
        mha.set_fastpath_enabled(True)
    if policy is None:
        return
    forward = F.multi_head_attention_forward
    F.multi_head_attention_forward = marked = _marked(forward, policy)
    _saved.append((forward, marked))
    # For code that imported `forward` by name. Newer torch keeps this setting for each thread.
    config.cache_key_tag += f"rocmattn-{_digest(policy)}"
    wants_every_call = policy.min_tokens is not None or policy.sol is not None or policy.strict
    if wants_every_call and mha.get_fastpath_enabled():
        mha.set_fastpath_enabled(_OFF)
