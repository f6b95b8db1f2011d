"""`patch_sdpa`, and the one place that rebinds torch's names to our functions and undoes that."""

from __future__ import annotations

import functools
import hashlib
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from torchattn_ops.core._compat import recompute
from torchattn_ops.core._compat.context_parallel import FALLBACK
from torchattn_ops.core._compat.torch import native_sdpa
from torchattn_ops.core.locks import new_lock
from torchattn_ops.sdpa import second_runs
from torchattn_ops.sdpa.function import Interceptor, Rules, Sdpa, default_rules, make_sdpa
from torchattn_ops.sdpa.policy import Policy, make_policy


class Patch:
    """A patch that is in force until `undo`, or until its `with` block ends."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._binding = Binding(policy=policy)

    def undo(self) -> None:
        """End this patch. Patches may end in any order, and ending one twice does nothing."""
        self._binding.undo()
        if all(each.policy != self.policy for each in _bindings):
            second_runs.warn_if_awaited(self.policy)

    def __enter__(self) -> Patch:
        if not self._binding.active:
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
    train: bool = False,
) -> Patch:
    """Send `F.scaled_dot_product_attention` to the ops, from now on and in every thread.

    Use the result in a `with` statement, or call its `undo`. The innermost patch decides.

    Args:
        min_tokens: replace calls with at least this many queries and keys. None replaces a call
            only where that is expected to be faster, or torch has no fused kernel; never on a CPU.
        strict: raise BackendError for a call that no op can serve (dropout, float64, ...)
            instead of leaving it to torch. A call that would merely not gain never raises.
        precision, backend, smooth_k: as for `sage`.
        sol: True, or keywords of `sol` such as `{"tau": 1.5}`, to use Sol for calls that are not
            causal, have no more queries than keys, and no mask or one over keys. Sol is lossy.
        sol_min_tokens: calls with fewer queries use Sage instead of Sol.
        train: let `precision` and `sol` apply in training too. Otherwise training is exact: on
            torch's fused kernel, or where it has none on Sage at "full", in linear memory.
    """
    policy = make_policy(
        min_tokens,
        strict,
        precision=precision,
        backend=backend,
        smooth_k=smooth_k,
        sol=sol,
        sol_min_tokens=sol_min_tokens,
        train=train,
    )
    return Patch(policy)


class Binding:
    """Puts a policy or an interceptor in force until `undo`. The innermost policy decides."""

    def __init__(
        self, *, policy: Policy | None = None, interceptor: Interceptor | None = None
    ) -> None:
        self.policy, self.interceptor = policy, interceptor
        with _lock:
            function: Sdpa = F.scaled_dot_product_attention
            if function is native_sdpa:
                function = scaled_dot_product_attention
            elif not _is_ours(function):
                function = _in_front_of(function)
            F.scaled_dot_product_attention = self.function = function
            _bindings.append(self)
            _update_rules()

    @property
    def active(self) -> bool:
        return self in _bindings

    def undo(self) -> None:
        """End this binding. Bindings may end in any order, and ending one twice does nothing."""
        with _lock:
            if not self.active:
                return
            _bindings.remove(self)
            while _is_ours(top := F.scaled_dot_product_attention):
                if any(each.function is top for each in _bindings):
                    break
                F.scaled_dot_product_attention = getattr(top, FALLBACK)
            _update_rules()


_lock = new_lock()
_bindings: list[Binding] = []  # those in force, outermost first
# Bindings that follow one another share a function, so their order does not matter. One that comes
# after someone else's wrapper gets a new function, so the wrapper keeps its place between them.
_rules: weakref.WeakKeyDictionary[Sdpa, Rules] = weakref.WeakKeyDictionary()


def _in_front_of(fallback: Sdpa) -> Sdpa:
    function = make_sdpa(rules := Rules(None), fallback)
    setattr(function, FALLBACK, fallback)
    function.__module__ = __name__
    _rules[function] = rules
    return function


# The usual patched function. It has this name so that an object which keeps it can be pickled.
scaled_dot_product_attention = _in_front_of(native_sdpa)


def _is_ours(function: Sdpa) -> bool:
    return any(function is ours for ours in _rules)  # someone else's may be unhashable


def _innermost_policy(bindings: list[Binding]) -> Policy | None:
    return next((each.policy for each in reversed(bindings) if each.policy is not None), None)


def _update_rules() -> None:
    """Give each function its bindings' rules. One that has none left passes its calls through."""
    for function, rules in _rules.items():
        own = [each for each in _bindings if each.function is function]
        interceptors = [each.interceptor for each in own if each.interceptor is not None]
        rules.set(_innermost_policy(own), tuple(dict.fromkeys(interceptors)))
    policy = _innermost_policy(_bindings)
    default_rules.set(policy or Policy(), ())
    _restore_multihead_attention()
    if policy is not None:
        _patch_multihead_attention(policy)


# nn.MultiheadAttention hides its SDPA call. torch.compile does not look inside
# `F.multi_head_attention_forward`, so neither its guards nor Inductor's disk cache would notice a
# patch, and the module's fused fast path makes no SDPA call at all.

_FAST_PATH_OFF: Any = 0  # differs from a program's own False, which must not be undone
_wrapped_forward: list[Callable[..., Any]] = []  # the function that is wrapped now, if any
_policy_digest = "0"  # in hexadecimal, because Dynamo could turn an int that changes into a symbol


@functools.cache
def _with_policy_in_graph(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `F.multi_head_attention_forward`, so that a graph of it holds for one policy only."""

    @functools.wraps(forward)
    def multi_head_attention_forward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # Dead code. Dynamo guards on what it reads, and the disk caches see the number.
            number = 2 * int(_policy_digest, 16) + recompute.is_on
            torch.full((), number, dtype=torch.int64, device="cpu")
        return forward(*args, **kwargs)

    vars(multi_head_attention_forward)["__prepare_scriptable__"] = lambda: forward
    return multi_head_attention_forward


def _patch_multihead_attention(policy: Policy) -> None:
    global _policy_digest
    _policy_digest = hashlib.sha256(repr(policy).encode()).hexdigest()[:12]
    _wrapped_forward.append(forward := F.multi_head_attention_forward)
    F.multi_head_attention_forward = _with_policy_in_graph(forward)
    # For code that imported `forward` by name. Newer torch keeps this setting for each thread.
    torch.compiler.config.cache_key_tag += f"rocmattn-{_policy_digest}"
    wants_every_call = policy.min_tokens is not None or policy.sol is not None or policy.strict
    if wants_every_call and torch.backends.mha.get_fastpath_enabled():
        torch.backends.mha.set_fastpath_enabled(_FAST_PATH_OFF)


def _restore_multihead_attention() -> None:
    """Undo `_patch_multihead_attention`, but keep what the program has changed since."""
    if _wrapped_forward:
        forward, config = _wrapped_forward.pop(), torch.compiler.config
        if F.multi_head_attention_forward is _with_policy_in_graph(forward):
            F.multi_head_attention_forward = forward
        config.cache_key_tag = re.sub(r"rocmattn-\w{12}", "", config.cache_key_tag)
    if torch.backends.mha.get_fastpath_enabled() is _FAST_PATH_OFF:
        torch.backends.mha.set_fastpath_enabled(True)
