"""Say, once, where calls go and why that is not the fastest route."""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Hashable, Mapping

from .._compat.names import run_while_tracing
from ..backends.failures import Broken
from ..errors import FallbackWarning
from ..locks import new_lock
from ..target import Target
from .candidates import PACKAGES, PORTABLE, SM90, TORCH, Candidate

logger = logging.getLogger("torchattn_ops")
Refusals = Mapping[Candidate, str]

_lock = new_lock()
_reported: set[Hashable] = set()


def _first_time(*key: Hashable) -> bool:
    if key in _reported:
        return False
    with _lock:
        new = key not in _reported
        _reported.add(key)
    return new


def _warn(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)


@run_while_tracing
def warn_once(message: str) -> None:
    """Give a FallbackWarning once a process; under torch.compile, while tracing."""
    if _first_time(message):
        _warn(message)


def forget() -> None:
    """Report everything again."""
    _reported.clear()


def warn_of_broken(chosen: Candidate, refusals: Refusals, target: Target) -> None:
    for candidate, reason in refusals.items():
        if type(reason) is not Broken:
            continue
        name = candidate.backend
        if candidate == SM90:  # if the portable kernels are broken too, theirs is the warning
            if chosen == PORTABLE and _first_time(candidate, target, reason):
                message = f"the sm90 kernels: {reason}. The slower portable kernels serve instead."
                _warn(message)
        # One fault in a package shows in many messages; each of our kernels can fail by itself.
        elif _first_time(candidate, target, None if name in PACKAGES else reason):
            message = (
                f"backend {name!r} on {target.arch}: {reason}. Going on with the next backend."
            )
            _warn(message)


def report_route(op: str, chosen: Candidate, refusals: Refusals, target: Target) -> None:
    if _first_time(op, chosen, target if target.assumed else target.arch):
        reasons = "".join(
            f"; {'the sm90 kernels' if other == SM90 else other.backend}: {reason}"
            for other, reason in refusals.items()
            if other != SM90 or chosen == PORTABLE
        )
        logger.info("%s runs on backend %r on %s%s", op, chosen.backend, target.arch, reasons)
    reason = refusals.get(PORTABLE)
    if chosen != TORCH or not reason or not target.vendor or type(reason) is Broken:
        return
    # Reasons that differ only in a size are one reason.
    if _first_time("slower", target, re.sub(r"\d+", "", reason)):
        message = f"{op} runs on the slower 'torch' backend on {target.arch}; triton: {reason}"
        _warn(message)
