"""Bind `F.scaled_dot_product_attention` to our function, and undo that."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from .function import Settings, default_settings, make_sdpa, rebinding, scaled_dot_product_attention
from .policy import Policy, make_policy

_patches: list[Patch] = []  # those in force, outermost first
_saved: list[tuple[Callable[..., Any], bool, str]] = []  # what `_follow` changed


@functools.cache
def _marked(forward: Callable[..., Any], policy: Policy) -> Callable[..., Any]:
    """`forward` behind a code object that only this policy has, for torch.compile to guard on."""

    def multi_head_attention_forward(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    multi_head_attention_forward.__code__ = multi_head_attention_forward.__code__.replace()
    return functools.update_wrapper(multi_head_attention_forward, forward)


def _follow(policy: Policy | None) -> None:
    """Make nn.MultiheadAttention follow the innermost patch, or no patch.

    torch.compile does not look inside `F.multi_head_attention_forward`, so neither its guards nor
    Inductor's disk cache see the SDPA call there. The module's fused fast path makes no such call.
    """
    config = torch.compiler.config
    default_settings.set(policy or Policy())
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


def _patch_behind(function: Callable[..., Any]) -> Patch | None:
    patch = getattr(function, "_rocmattn_patch", None)
    # functools.wraps copies the attribute to other people's wrappers.
    return patch if isinstance(patch, Patch) and patch._function is function else None


class Patch:
    """A patch that is in force until `undo`, or until its `with` block ends."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        with rebinding:
            self._previous: Callable[..., Any] = F.scaled_dot_product_attention
            outer = _patch_behind(self._previous)
            fallback = self._previous if outer is None else outer._settings.fallback
            if fallback is scaled_dot_product_attention:
                fallback = default_settings.fallback
            self._settings: Settings = Settings(self.policy, fallback)
            self._function = make_sdpa(self._settings)
            vars(self._function)["_rocmattn_patch"] = self
            F.scaled_dot_product_attention = self._function
            _patches.append(self)
            _follow(self.policy)

    def undo(self) -> None:
        """End this patch. Patches may end in any order, and ending one twice does nothing."""
        with rebinding:
            if self not in _patches:
                return
            _patches.remove(self)
            self._settings.set(None)  # for whoever kept the function, or has wrapped it
            while (top := _patch_behind(F.scaled_dot_product_attention)) and top not in _patches:
                F.scaled_dot_product_attention = top._previous
            _follow(_patches[-1].policy if _patches else None)

    def __enter__(self) -> Patch:
        if self not in _patches:
            raise RuntimeError("this patch has been undone; call patch_sdpa() again for a new one")
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_sdpa(
    min_tokens: int | None = None,
    strict: bool = False,
    *,
    precision: str = "auto",
    backend: str = "auto",
    smooth_k: bool = True,
    sol: bool | Mapping[str, Any] = False,
    sol_min_tokens: int = 0,
) -> Patch:
    """Send `F.scaled_dot_product_attention` to the ops, from now on and in every thread.

    Use the result in a `with` statement, or call its `undo`. The innermost patch decides.

    Args:
        min_tokens: replace calls with at least this many queries and keys. None replaces a call
            only where that is expected to be faster, so never on a CPU.
        strict: raise BackendError for a call that no op can serve (dropout, training, float64,
            ...) instead of leaving it to torch. A call that would merely not gain never raises.
        precision, backend, smooth_k: as for `sage`.
        sol: True, or keywords of `sol` such as `{"tau": 1.5}`, to use Sol for calls that are
            unmasked, not causal and have as many keys as queries. Sol is lossy.
        sol_min_tokens: shorter calls use Sage instead of Sol.
    """
    policy = make_policy(
        min_tokens, strict, precision=precision, backend=backend, smooth_k=smooth_k, sol=sol,
        sol_min_tokens=sol_min_tokens,
    )  # fmt: skip
    return Patch(policy)
