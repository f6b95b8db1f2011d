"""The one place that binds `F.scaled_dot_product_attention` to our function, and undoes that."""

from __future__ import annotations

import weakref

from torchattn_ops.core._compat.context_parallel import FALLBACK
from torchattn_ops.core._compat.torch import native_sdpa
from torchattn_ops.sdpa import slot
from torchattn_ops.sdpa.function import Host, Rules, default_rules, make_sdpa
from torchattn_ops.sdpa.multihead import follow
from torchattn_ops.sdpa.policy import Policy
from torchattn_ops.sdpa.slot import Sdpa

_bindings: list[Binding] = []  # those in force, outermost first
# Bindings that follow one another share a function, so their order does not matter. One that comes
# after someone else's wrapper gets another, so that the wrapper keeps its place between them.
_rules: weakref.WeakKeyDictionary[Sdpa, Rules] = weakref.WeakKeyDictionary()


def _in_front_of(previous: Sdpa) -> Sdpa:
    function = make_sdpa(rules := Rules(None), previous)
    setattr(function, FALLBACK, previous)
    function.__doc__ = native_sdpa.__doc__
    _rules[function] = rules
    return function


# The one in front of torch's own. Under this name, whoever has kept it can still pickle it.
scaled_dot_product_attention = _in_front_of(native_sdpa)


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
        # It pickles as torch's name while it has that, and so loads without this package.
        function.__module__ = "torch.nn.functional" if function is slot.bound() else __name__
    policy = _innermost_policy(_bindings)
    default_rules.set(policy or Policy(), ())
    follow(policy)


class Binding:
    """Puts a policy, or a host's function, in force until `undo`. The innermost policy decides."""

    def __init__(self, *, policy: Policy | None = None, host: Host | None = None) -> None:
        self.policy, self.host = policy, host
        with slot.lock:
            function = slot.bound()
            if function is native_sdpa:
                function = scaled_dot_product_attention
            elif not _is_ours(function):
                function = _in_front_of(function)
            slot.bind(function)
            self.function = function
            _bindings.append(self)
            _update_rules()

    @property
    def active(self) -> bool:
        return self in _bindings

    def undo(self) -> None:
        """Bindings may end in any order, and ending one twice does nothing."""
        with slot.lock:
            if not self.active:
                return
            _bindings.remove(self)
            while _is_ours(top := slot.bound()):
                if any(each.function is top for each in _bindings):
                    break
                slot.bind(getattr(top, FALLBACK))
            _update_rules()
