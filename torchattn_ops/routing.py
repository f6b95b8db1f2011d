"""Choose a backend for a call, run it, and keep count."""

from __future__ import annotations

import functools
import importlib
import logging
import os
import re
import threading
import warnings
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol, cast

from .backends.failures import Broken, describe, is_fatal
from .calls import Call, Result, empty_result
from .errors import ArgumentError, BackendError, FallbackWarning
from .target import Target, target_of

_PACKAGES = ("aiter", "sageattention")
BACKENDS = (*_PACKAGES, "triton", "torch")
BACKEND_VARIABLE = "TORCHATTN_OPS_BACKEND"

# The order in which `auto` asks, by vendor. Each backend refuses the chips that it cannot use.
_SAGE_ORDER = {
    "amd": ("aiter", "triton", "torch"),
    "nvidia": ("sageattention", "triton", "torch"),
    None: ("triton", "torch"),
}
_ORDER: dict[str, dict[str | None, tuple[str, ...]]] = {
    "sage": _SAGE_ORDER,
    "sage_with_lse": _SAGE_ORDER,
    "sage_varlen": _SAGE_ORDER,
    "sol": {"amd": ("aiter", "triton", "torch"), None: ("triton", "torch")},
    "sparse_dsv4": {None: ("triton", "torch")},
}

logger = logging.getLogger("torchattn_ops")


class Backend(Protocol):
    """What each module in `backends` provides."""

    def refusal(self, call: Call, target: Target, named: bool) -> str | None:
        """None if the backend can serve the call, else why not.

        A backend that is installed but unusable raises, or returns a `Broken` reason.
        """

    def run(self, call: Call, target: Target) -> Result:
        """Serve a call that is not empty and that `refusal` accepted."""


@dataclass(frozen=True)
class Route:
    """Where a call goes."""

    backend: str | None  # None when a named backend refuses
    refused: dict[str, str]  # the backends asked before it, each with its reason
    arch: str


_lock = threading.Lock()
_counts: Counter[tuple[str, str]] = Counter()
_reported: set[Hashable] = set()
_failures: dict[Hashable, Broken] = {}


def call_counts() -> Counter[tuple[str, str]]:
    """How often each (op, backend) has run in this process. Graph replays are not counted."""
    with _lock:
        return _counts.copy()


def count(op_and_backend: tuple[str, str]) -> None:
    with _lock:
        _counts[op_and_backend] += 1


def reset_call_counts() -> None:
    """Set every count to zero."""
    with _lock:
        _counts.clear()


@functools.cache
def _backend(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__package__}.backends.{name}"))


def _first_time(key: Hashable) -> bool:
    if key in _reported:
        return False
    with _lock:
        new = key not in _reported
        _reported.add(key)
    return new


def _named_backend(requested: str) -> str | None:
    if requested != "auto":
        return requested
    name = os.environ.get(BACKEND_VARIABLE, "").strip() or "auto"
    if name != "auto" and name not in BACKENDS:
        raise ArgumentError(f"{BACKEND_VARIABLE} must be 'auto' or one of {BACKENDS}, got {name!r}")
    return None if name == "auto" else name


def _warn_broken(name: str, target: Target, reason: str) -> None:
    # One fault in a package shows in many messages; each of our own kernels can fail by itself.
    if _first_time((name, target, None if name in _PACKAGES else reason)):
        message = f"backend {name!r} on {target.arch}: {reason}. Going on with the next backend."
        warnings.warn(message, FallbackWarning, stacklevel=2)


def _set_aside(name: str, call: Call, target: Target, error: Exception) -> Broken:
    """Stop offering calls of this kind to a backend that broke."""
    reason = _failures[name, target, call.op, call.variant()] = Broken(describe(error))
    logger.debug("backend %r broke on %s", name, call.op, exc_info=error)
    return reason


def _must_propagate(error: Exception) -> bool:
    """Whether the error is the caller's or the device's, which another backend cannot cure."""
    return isinstance(error, (ArgumentError, Warning)) or is_fatal(error)


def _choose(call: Call, target: Target, named: str | None) -> tuple[str | None, dict[str, str]]:
    orders = _ORDER[call.op]
    refused: dict[str, str] = {}
    for name in (named,) if named else orders.get(target.vendor) or orders[None]:
        reason: str | None = None
        if _failures and not named:
            reason = _failures.get((name, target, call.op, call.variant()))
        try:
            reason = reason or _backend(name).refusal(call, target, named is not None)
        except Exception as error:
            if _must_propagate(error):
                raise
            reason = Broken(describe(error)) if named else _set_aside(name, call, target, error)
        if reason is None:
            return name, refused
        if type(reason) is Broken and not named:
            _warn_broken(name, target, reason)
        refused[name] = reason
    return None, refused


def route(call: Call, backend: str) -> Route:
    """Where `run` would send the call."""
    target = target_of(call.q.device)
    return Route(*_choose(call, target, _named_backend(backend)), target.arch)


def _report(op: str, name: str, target: Target, refused: dict[str, str]) -> None:
    if _first_time((op, name, target if target.assumed else target.arch)):
        reasons = "".join(f"; {other}: {reason}" for other, reason in refused.items())
        logger.info("%s runs on backend %r on %s%s", op, name, target.arch, reasons)
    reason = refused.get("triton")
    if not reason or not target.vendor or type(reason) is Broken:  # that has had its warning
        return
    # Reasons that differ only in a size are one reason.
    if _first_time(("slower", target, re.sub(r"\d+", "", reason))):
        message = f"{op} runs on the slower 'torch' backend on {target.arch}; triton: {reason}"
        warnings.warn(message, FallbackWarning, stacklevel=2)


def _cannot_serve(call: Call, target: Target, backend: str, reason: str) -> BackendError:
    source = f" (from {BACKEND_VARIABLE})" if backend == "auto" else ""
    fix = f"Unset {BACKEND_VARIABLE}" if source else "Use backend='auto'"
    return BackendError(
        f"{call.op}: backend {_named_backend(backend)!r}{source} cannot serve this call on "
        f"{target.arch}: {reason}. {fix} to let another backend serve it."
    )


def run(call: Call, backend: str) -> tuple[Result, str]:
    """Serve the call with the named backend or the first that can, and say which one did."""
    target, named = target_of(call.q.device), _named_backend(backend)
    while True:
        name, refused = _choose(call, target, named)
        if name is None:
            raise _cannot_serve(call, target, backend, "; ".join(refused.values()))
        try:
            result = empty_result(call) if call.is_empty() else _backend(name).run(call, target)
            break
        except Exception as error:
            if name == "torch" or _must_propagate(error) or (named and name not in _PACKAGES):
                raise
            if named:
                raise _cannot_serve(call, target, backend, describe(error)) from error
            _set_aside(name, call, target, error)
    count((call.op, name))
    _report(call.op, name, target, refused)
    return result, name
