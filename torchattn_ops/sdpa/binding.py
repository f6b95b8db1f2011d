"""The one place that binds `F.scaled_dot_product_attention` to our function, and undoes that."""

from __future__ import annotations

import weakref

import torch.nn.functional as F

from .._compat.context_parallel import FALLBACK
from .function import Host, Rules, Sdpa, default_rules, make_sdpa, rebinding
from .multihead import follow
from .policy import Policy

_bindings: list[Binding] = []  # those in force, outermost first
# Bindings that follow one another share a function, so their order does not matter. One that comes
# after someone else's wrapper gets another, so that the wrapper keeps its place between them.
_rules: weakref.WeakKeyDictionary[Sdpa, Rules] = weakref.WeakKeyDictionary()


def _is_ours(function: Sdpa) -> bool:
    return any(function is ours for ours in _rules)  # someone else's may be unhashable


def _innermost_policy(bindings: list[Binding]) -> Policy | None:
    return next((each.policy for each in reversed(bindings) if each.policy is not None), None)


def _update_rules() -> None:
    """A function without bindings passes calls through, for whoever has kept or wrapped it."""
    for function, rules in _rules.items():
        own = [each for each in _bindings if each.function is function]
        hosts = dict.fromkeys(each.host for each in own if each.host is not None)
        rules.set(_innermost_policy(own), tuple(hosts))
    policy = _innermost_policy(_bindings)
    default_rules.set(policy or Policy(), ())
    follow(policy)


class Binding:
    """Puts a policy, or a host's function, in force until `undo`. The innermost policy decides."""

    def __init__(self, *, policy: Policy | None = None, host: Host | None = None) -> None:
        self.policy, self.host = policy, host
        with rebinding:
            function: Sdpa = F.scaled_dot_product_attention
            if not _is_ours(function):
                previous, rules = function, Rules(None)
                function = make_sdpa(rules, previous)
                setattr(function, FALLBACK, previous)
                _rules[function] = rules
                F.scaled_dot_product_attention = function
            self.function = function
            _bindings.append(self)
            _update_rules()

    @property
    def active(self) -> bool:
        return self in _bindings

    def undo(self) -> None:
        """Bindings may end in any order, and ending one twice does nothing."""
        with rebinding:
            if not self.active:
                return
            _bindings.remove(self)
            while _is_ours(top := F.scaled_dot_product_attention):
                if any(each.function is top for each in _bindings):
                    break
                F.scaled_dot_product_attention = getattr(top, FALLBACK)
            _update_rules()
