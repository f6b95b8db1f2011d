"""The one place that binds `F.scaled_dot_product_attention` to our function, and undoes that."""

from __future__ import annotations

import weakref

import torch.nn.functional as F

from .._compat.context_parallel import FALLBACK
from .function import Host, Rules, Sdpa, default_rules, make_sdpa, rebinding
from .multihead import follow
from .policy import Policy

# Every function that we bind follows these, so the order of binding does not matter, and a
# function that someone has kept or wrapped passes calls through once every binding has ended.
_rules = Rules(None)
_bindings: list[Binding] = []  # those in force, outermost first
_ours: weakref.WeakSet[Sdpa] = weakref.WeakSet()


def _is_ours(function: Sdpa) -> bool:
    return any(function is ours for ours in _ours)  # someone else's may be unhashable


def _update_rules() -> None:
    policies = [each.policy for each in _bindings if each.policy is not None]
    policy = policies[-1] if policies else None
    hosts = tuple(dict.fromkeys(each.host for each in _bindings if each.host is not None))
    _rules.set(policy, hosts)
    default_rules.set(policy or Policy(), ())
    follow(policy)


class Binding:
    """Puts a policy, or a host's function, in force until `undo`. The innermost policy decides."""

    def __init__(self, *, policy: Policy | None = None, host: Host | None = None) -> None:
        self.policy, self.host = policy, host
        with rebinding:
            function: Sdpa = F.scaled_dot_product_attention
            if not _is_ours(function):
                function, previous = make_sdpa(_rules, function), function
                setattr(function, FALLBACK, previous)
                _ours.add(function)
                F.scaled_dot_product_attention = function
            self._function = function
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
                if any(each._function is top for each in _bindings):
                    break
                F.scaled_dot_product_attention = getattr(top, FALLBACK)
            _update_rules()
