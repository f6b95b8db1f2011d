"""Choose a backend for a call and run it there, going on to the next if it breaks."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchattn_ops.core import variables
from torchattn_ops.core.backends import (
    BACKENDS,
    PACKAGES,
    PORTABLE,
    SM90,
    TORCH,
    Candidate,
    candidates,
)
from torchattn_ops.core.errors import ArgumentError, BackendError, Broken, describe, is_fatal
from torchattn_ops.core.reports import first_time, logger, warn_once
from torchattn_ops.core.spec import Call, Result
from torchattn_ops.core.target import Target, is_capturing, target_of
from torchattn_ops.core.tuning.store import profile_for

Refusals = dict[Candidate, str]  # of the candidates that were asked before the chosen one

failures: dict[Hashable, Broken] = {}  # the kinds of call that a candidate has broken on


@dataclass(frozen=True)
class Route:
    """Where a call goes."""

    backend: str | None  # None when a named backend refuses
    refused: dict[str, str]  # the backends asked before it, each with its reason
    arch: str
    kernels: str | None = None  # of `triton`: "sm90" or "portable"
    why_portable: str | None = None  # on Hopper: why not "sm90"
    profile: str | None = None  # the path of the tuning profile in use
    tiles: dict[str, Any] | None = None  # if that profile chose them; a backward's, by kernel
    backward: Route | None = None  # where its backward goes, if it has one


class Served(NamedTuple):
    result: Result
    backend: str
    plan: Callable[..., Result] | None  # for the call's repeats; None if they must be routed again


def _named_backend(call: Call) -> str | None:
    """The backend that the argument or the environment names, or None for "auto"."""
    if call.backend != "auto":
        return call.backend
    name = variables.value(variables.BACKEND) or "auto"
    if name != "auto" and name not in BACKENDS:
        raise ArgumentError(
            f"{variables.BACKEND} must be 'auto' or one of {BACKENDS}, got {name!r}"
        )
    return None if name == "auto" else name


def must_propagate(error: Exception) -> bool:
    """Whether the error is the caller's or the device's, which another backend cannot cure."""
    return isinstance(error, (ArgumentError, Warning)) or is_fatal(error)


def _has_successor(candidate: Candidate, named: str | None) -> bool:
    """Whether a call may go on when this candidate breaks."""
    return candidate is SM90 or (named is None and candidate is not TORCH)


def _kind(candidate: Candidate, call: Call, target: Target) -> Hashable:
    return candidate, target, call.op, call.kind()


def _set_aside(candidate: Candidate, call: Call, target: Target, error: Exception) -> Broken:
    """Stop offering calls of this kind to a candidate that broke."""
    reason = failures[_kind(candidate, call, target)] = Broken(describe(error))
    logger.debug("%s broke on %s", candidate, call.op, exc_info=error)
    return reason


def _refusal(candidate: Candidate, call: Call, target: Target, named: str | None) -> str | None:
    remembered = failures and _has_successor(candidate, named)
    if remembered and (reason := failures.get(_kind(candidate, call, target))):
        return reason
    try:
        return candidate.refusal(call, target, named is not None)
    except Exception as error:
        if must_propagate(error):
            raise
        if _has_successor(candidate, named):
            return _set_aside(candidate, call, target, error)
        return Broken(describe(error))


def _fastest(call: Call, target: Target) -> str | None:
    """The `Candidate.name` that the tuning profile measured to be the fastest, if there is one."""
    profile = profile_for(target)
    key = call.tuning_key(target) if profile and profile.routes else None
    return profile.route_at(*key) if profile and key else None


def _choose(call: Call, target: Target, named: str | None) -> tuple[Candidate | None, Refusals]:
    order = candidates(call.spec.packages, target, named)
    if fastest := _fastest(call, target):
        for at, candidate in enumerate(order):
            if candidate.name == fastest and not _refusal(candidate, call, target, named):
                why = f"the profile of this GPU chose {fastest!r} for such a call"
                return candidate, dict.fromkeys(order[:at], why)
    refusals: Refusals = {}
    for candidate in order:
        reason = _refusal(candidate, call, target, named)
        if reason is None:
            return candidate, refusals
        refusals[candidate] = reason
    return None, refusals


def _warn_of_broken(chosen: Candidate, refusals: Refusals, target: Target) -> None:
    for candidate, reason in refusals.items():
        if type(reason) is not Broken:
            continue
        name = candidate.backend
        if candidate is not SM90:
            # One fault in a package shows in many messages; each of our kernels can fail by itself.
            warn_once(
                f"backend {name!r} on {target.arch}: {reason}. Going on with the next backend.",
                key=(candidate, target, None if name in PACKAGES else reason),
            )
        elif chosen is PORTABLE:  # if the portable kernels are broken too, theirs is the warning
            warn_once(
                f"the sm90 kernels: {reason}. The slower portable kernels serve instead.",
                key=(candidate, target, reason),
            )


def _report_route(op: str, chosen: Candidate, refusals: Refusals, target: Target) -> None:
    """Log where an op runs, once, and warn if a GPU's call has fallen back to plain torch."""
    if first_time((op, chosen, target if target.assumed else target.arch)):
        reasons = "".join(
            f"; {'the sm90 kernels' if other is SM90 else other.backend}: {reason}"
            for other, reason in refusals.items()
            if other is not SM90 or chosen is PORTABLE
        )
        logger.info("%s runs on backend %r on %s%s", op, chosen.backend, target.arch, reasons)
    reason = refusals.get(PORTABLE)
    if chosen is TORCH and reason and target.vendor and type(reason) is not Broken:
        warn_once(
            f"{op} runs on the slower 'torch' backend on {target.arch}; triton: {reason}",
            key=("slower", target, re.sub(r"\d+", "", reason)),  # one reason, whatever the sizes
        )


def route(call: Call) -> Route:
    """Where `run` would send the call."""
    target = target_of(call.device)
    chosen, refusals = _choose(call, target, _named_backend(call))
    refused = {other.backend: reason for other, reason in refusals.items() if other is not SM90}
    profile = profile_for(target)
    path = profile.path if profile else None
    if chosen is None:
        return Route(None, refused, target.arch, profile=path)
    _warn_of_broken(chosen, refusals, target)
    offers = call.tuned_offers(target) if profile and chosen is PORTABLE else ()
    tiles = {x.kind: found._asdict() for x in offers if (found := x.chosen_by(profile))}
    return Route(
        backend=chosen.backend,
        refused=refused,
        arch=target.arch,
        kernels=chosen.kernels,
        why_portable=refusals.get(SM90) if chosen is PORTABLE else None,
        profile=path,
        tiles=tiles.get(offers[0].kind) if len(offers) == 1 else tiles or None,
    )


def _cannot_serve(call: Call, target: Target, reason: str) -> BackendError:
    source = f" (from {variables.BACKEND})" if call.backend == "auto" else ""
    fix = f"Unset {variables.BACKEND}" if source else "Use backend='auto'"
    return BackendError(
        f"{call.op}: backend {_named_backend(call)!r}{source} cannot serve this call on "
        f"{target.arch}: {reason}. {fix} to let another backend serve it."
    )


def run(call: Call) -> Served:
    """Plan and run the call on the named backend, or on the first that can serve it."""
    target, named = target_of(call.device), _named_backend(call)
    while True:
        chosen, refusals = _choose(call, target, named)
        if chosen is None:
            raise _cannot_serve(call, target, [*refusals.values()][-1])
        try:
            plan = None if call.is_empty() else chosen.plan(call, target)
            result = call.empty_result() if plan is None else plan(*call.tensors())
            break
        except Exception as error:
            if must_propagate(error):
                raise
            if _has_successor(chosen, named):
                _set_aside(chosen, call, target, error)
            elif chosen.backend in PACKAGES:
                raise _cannot_serve(call, target, describe(error)) from error
            else:
                raise
    if refusals:
        _warn_of_broken(chosen, refusals, target)
        if is_capturing(call.device):  # a backend may have refused for that reason alone
            plan = None
    _report_route(call.op, chosen, refusals, target)
    return Served(result, chosen.backend, plan)
