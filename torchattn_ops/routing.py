"""Choose a backend for a call, run it, and keep count."""

from __future__ import annotations

import functools
import importlib
import logging
import os
import threading
import warnings
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol, cast

import torch

from .calls import Call, Result, empty_result
from .errors import ArgumentError, BackendError, FallbackWarning
from .target import Target, target_of

BACKENDS = ("aiter", "sageattention", "triton", "torch")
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
        """None if the backend can serve the call, else why not. Raises if it is broken."""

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
_failures: dict[Hashable, str] = {}


def call_counts() -> Counter[tuple[str, str]]:
    """How often each (op, backend) has run in this process. Graph replays are not counted."""
    with _lock:
        return _counts.copy()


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
    name = os.environ.get(BACKEND_VARIABLE) or "auto"
    if name != "auto" and name not in BACKENDS:
        raise ArgumentError(f"{BACKEND_VARIABLE} must be 'auto' or one of {BACKENDS}, got {name!r}")
    return None if name == "auto" else name


def _is_fatal(error: Exception) -> bool:
    """Whether the device or its memory failed, rather than one backend."""
    fatal = (torch.OutOfMemoryError, MemoryError, torch.AcceleratorError)
    text = str(error).lower()
    return isinstance(error, fatal) or "out of memory" in text or "can't allocate memory" in text


def _describe(error: Exception) -> str:
    return f"failed with {type(error).__name__}: {str(error).strip()[-500:]}"


def _set_aside(name: str, call: Call, target: Target, error: Exception) -> None:
    """Stop offering calls of this kind to a backend that broke."""
    reason = _failures[name, target, call.op, call.variant()] = _describe(error)
    if _first_time((name, reason)):
        message = f"backend {name!r} {reason}. Going on with the next backend."
        warnings.warn(message, FallbackWarning, stacklevel=2)


def _choose(call: Call, target: Target, named: str | None) -> tuple[str | None, dict[str, str]]:
    orders = _ORDER[call.op]
    refused: dict[str, str] = {}
    for name in (named,) if named else orders.get(target.vendor) or orders[None]:
        reason = None
        if _failures and not named:
            reason = _failures.get((name, target, call.op, call.variant()))
        try:
            reason = reason or _backend(name).refusal(call, target, named is not None)
        except Exception as error:
            if _is_fatal(error):
                raise
            if not named:
                _set_aside(name, call, target, error)
            reason = _describe(error)
        if reason is None:
            return name, refused
        refused[name] = reason
    return None, refused


def route(call: Call, backend: str) -> Route:
    """Where `run` would send the call."""
    target = target_of(call.q.device)
    return Route(*_choose(call, target, _named_backend(backend)), target.arch)


def _report(op: str, name: str, target: Target, refused: dict[str, str]) -> None:
    if _first_time((op, name, target.arch)):
        reasons = "".join(f"; {other}: {reason}" for other, reason in refused.items())
        logger.info("%s runs on backend %r on %s%s", op, name, target.arch, reasons)
    reason = refused.get("triton")
    if reason and target.vendor and _first_time(("triton", reason)):
        message = f"{op} runs on the slower 'torch' backend on {target.arch}; triton: {reason}"
        warnings.warn(message, FallbackWarning, stacklevel=2)


def run(call: Call, backend: str) -> Result:
    """Serve the call with the named backend, or with the first one that can."""
    target, named = target_of(call.q.device), _named_backend(backend)
    while True:
        name, refused = _choose(call, target, named)
        if name is None:
            source = f" (from {BACKEND_VARIABLE})" if backend == "auto" else ""
            raise BackendError(
                f"{call.op}: backend {named!r}{source} cannot serve this call on {target.arch}: "
                f"{'; '.join(refused.values())}. Use 'auto' to let another backend serve it."
            )
        try:
            result = empty_result(call) if call.is_empty() else _backend(name).run(call, target)
            break
        except Exception as error:
            if named or name == "torch" or _is_fatal(error):
                raise
            _set_aside(name, call, target, error)
    with _lock:
        _counts[call.op, name] += 1
    _report(call.op, name, target, refused)
    return result
