"""Choose a backend for a call and run it there, going on to the next if it breaks."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import variables
from ..backends.failures import Broken, describe, is_fatal
from ..calls import Call, Plan, Result, empty_result
from ..errors import ArgumentError, BackendError
from ..imports import load
from ..target import Target, is_capturing, target_of
from ..tuning import profile_for
from .candidates import BACKENDS, PACKAGES, PORTABLE, SM90, TORCH, Candidate, candidates
from .counts import count
from .reports import logger, report_route, warn_of_broken
from .tuned import fastest_route

failures: dict[Hashable, Broken] = {}  # the kinds of call that a candidate has broken on


@dataclass(frozen=True)
class Route:
    """Where a call goes."""

    backend: str | None  # None when a named backend refuses
    refused: dict[str, str]  # the backends asked before it, each with its reason
    arch: str
    kernels: str | None = field(default=None, compare=False)  # of `triton`: "sm90" or "portable"
    why_portable: str | None = field(default=None, compare=False)  # on Hopper: why not "sm90"
    profile: str | None = field(default=None, compare=False)  # the path of the one in use
    tiles: dict[str, Any] | None = field(default=None, compare=False)  # if that chose them


class Request(NamedTuple):
    call: Call
    packages: tuple[str, ...]  # the optional packages that have its op
    backend: str  # the op's argument


def _named_backend(requested: str) -> str | None:
    if requested != "auto":
        return requested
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
    return candidate == SM90 or (named is None and candidate != TORCH)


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
        return candidate.module.refusal(call, target, named is not None)
    except Exception as error:
        if must_propagate(error):
            raise
        if _has_successor(candidate, named):
            return _set_aside(candidate, call, target, error)
        return Broken(describe(error))


def _choose(
    request: Request, target: Target, named: str | None
) -> tuple[Candidate | None, dict[Candidate, str]]:
    order = candidates(request.packages, target, named)
    if fastest := fastest_route(request.call, target):
        for at, candidate in enumerate(order):
            if candidate.name == fastest and not _refusal(candidate, request.call, target, named):
                why = f"the profile of this GPU chose {fastest!r} for such a call"
                return candidate, dict.fromkeys(order[:at], why)
    refusals: dict[Candidate, str] = {}
    for candidate in order:
        reason = _refusal(candidate, request.call, target, named)
        if reason is None:
            return candidate, refusals
        refusals[candidate] = reason
    return None, refusals


def route(request: Request) -> Route:
    """Where `run` would send the call."""
    target = target_of(request.call.device)
    chosen, refusals = _choose(request, target, _named_backend(request.backend))
    refused = {other.backend: reason for other, reason in refusals.items() if other != SM90}
    profile = profile_for(target)
    path = profile.path if profile else None
    if chosen is None:
        return Route(None, refused, target.arch, profile=path)
    warn_of_broken(chosen, refusals, target)
    why_portable = refusals.get(SM90) if chosen == PORTABLE else None
    tiles = None
    if profile and chosen == PORTABLE:
        offer = load("backends.triton.offers").offer_for(request.call, target)
        tiles = offer and offer.chosen_by(profile)
    return Route(
        chosen.backend, refused, target.arch, chosen.kernels, why_portable, path,
        tiles._asdict() if tiles else None,
    )  # fmt: skip


def _cannot_serve(request: Request, target: Target, reason: str) -> BackendError:
    source = f" (from {variables.BACKEND})" if request.backend == "auto" else ""
    fix = f"Unset {variables.BACKEND}" if source else "Use backend='auto'"
    return BackendError(
        f"{request.call.op}: backend {_named_backend(request.backend)!r}{source} cannot serve this "
        f"call on {target.arch}: {reason}. {fix} to let another backend serve it."
    )


def _run_on(candidate: Candidate, call: Call, target: Target) -> tuple[Result, Plan | None]:
    if call.is_empty():
        return empty_result(call), None
    if candidate.kernels is None:
        return candidate.module.run(call, target), None
    plan = candidate.module.plan(call, target)
    return plan(*call.tensors()), plan


def run(request: Request) -> tuple[Result, Plan | None]:
    """Serve the call with the named backend or the first that can.

    Our kernels leave a plan for its repeats, unless a graph capture may have changed the route.
    """
    call = request.call
    target, named = target_of(call.device), _named_backend(request.backend)
    while True:
        chosen, refusals = _choose(request, target, named)
        if chosen is None:
            raise _cannot_serve(request, target, [*refusals.values()][-1])
        try:
            result, plan = _run_on(chosen, call, target)
            break
        except Exception as error:
            if must_propagate(error):
                raise
            if _has_successor(chosen, named):
                _set_aside(chosen, call, target, error)
            elif chosen.backend in PACKAGES:
                raise _cannot_serve(request, target, describe(error)) from error
            else:
                raise
    if refusals:
        warn_of_broken(chosen, refusals, target)
        plan = None if is_capturing(call.device) else plan
    count(call.op, chosen.backend)
    report_route(call.op, chosen, refusals, target)
    return result, plan
