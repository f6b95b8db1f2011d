"""A tuning profile and its form as JSON. People edit the file, so every value is checked."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

_T = TypeVar("_T")

FORMAT = 3
ROUTES = ("aiter", "sageattention", "sm90", "portable")
# The comparisons behind a profile's thresholds for replacing SDPA:
#   OP       the op at its own precision, against whatever else would serve the call
#   FULL     Sage at precision "full", against torch's fused kernel
#   UNFUSED  quantised Sage against "full", where torch has no fused kernel
OP, FULL, UNFUSED = COMPARISONS = ("op", "full", "unfused")
FEWEST_TOKENS = 256  # nothing shorter is measured
_KIND = re.compile(r"[a-z0-9_]+( [a-z0-9_]+)*")


class Unusable(ValueError):
    """A profile cannot be used. The message completes the sentence "The profile ..."."""


class Setup(NamedTuple):
    """The chip and the software that a profile was measured with."""

    chip: str
    torch: str
    triton: str
    torchattn_ops: str
    kernels: str | None  # a digest of their source; None in a profile of format 1


class Step(NamedTuple):
    """A route that is the fastest from this much work on, up to the next step."""

    work: float
    use: str


class Crossing(NamedTuple):
    """A call wins when it has this much work, and `queries / Tq + keys / Tk` is at most 1.

    The passes over K and V are repaid by enough queries, and that over Q by enough keys.
    """

    queries: float
    keys: float
    work: float


class Gains(NamedTuple):
    """Where one kind of SDPA call gains, for each of the `COMPARISONS` that was measured."""

    route: str  # the route that a long call took when it was timed
    crossings: Mapping[str, Crossing | None]  # None: it gains nowhere


@dataclass(eq=False)
class Profile:
    """Each table is by kind of call. Profiles compare by identity, as the caches' keys need."""

    tiles: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    routes: dict[str, tuple[Step, ...]] = field(default_factory=dict)
    sdpa: dict[str, Gains] = field(default_factory=dict)
    path: str | None = None

    def route_at(self, kind: str, work: int) -> str | None:
        reached = [step.use for step in self.routes.get(kind, ()) if work >= step.work]
        return reached[-1] if reached else None


def to_json(profile: Profile, setup: Setup, record: Mapping[str, Any]) -> str:
    """Write a profile in the present format. `record` is for people, and is never read back."""
    sdpa = {
        kind: {"route": route, **{name: at and at._asdict() for name, at in crossings.items()}}
        for kind, (route, crossings) in profile.sdpa.items()
    }
    routes = {kind: [step._asdict() for step in steps] for kind, steps in profile.routes.items()}
    tables = {"tiles": profile.tiles, "routes": routes, "sdpa": sdpa}
    whole = {"format": FORMAT, "made_for": setup._asdict(), **tables, "record": record}
    return json.dumps(whole, indent=1, allow_nan=False) + "\n"


def _damaged(where: str, wanted: str, value: object) -> Unusable:
    return Unusable(f"is damaged: {where} must be {wanted}, not {json.dumps(value)[:80]}")


def _object(where: str, value: Any, needs: tuple[str, ...], may: tuple[str, ...] = ()) -> Any:
    if not isinstance(value, dict):
        raise _damaged(where, "an object", value)
    for name in value.keys() - {*needs, *may}:
        raise _damaged(f"each key of {where}", f"one of {(*needs, *may)}", name)
    for name in needs:
        if name not in value:
            raise Unusable(f"is damaged: {where} has no {name!r}")
    return value


def _amount(where: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value < 1e18:
        raise _damaged(where, "a number from 0 to 1e18", value)
    return value


def _route(where: str, value: Any) -> str:
    if value not in ROUTES:
        raise _damaged(where, f"one of {ROUTES}", value)
    return value


def _tiles(where: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, dict):
        raise _damaged(where, "an object", value)
    return value  # it is only ever compared with the tiles that the code offers


def _steps(where: str, value: Any) -> tuple[Step, ...]:
    if not isinstance(value, list):
        raise _damaged(where, "a list", value)
    steps = [_object(f"a step of {where}", step, Step._fields) for step in value]
    return tuple(
        sorted(
            Step(_amount(f"{where}.work", step["work"]), _route(f"{where}.use", step["use"]))
            for step in steps
        )
    )


def _crossing(where: str, value: Any) -> Crossing | None:
    if value is None:
        return None
    _object(where, value, Crossing._fields)
    return Crossing(*(_amount(f"{where}.{name}", value[name]) for name in Crossing._fields))


def _gains(where: str, value: Any) -> Gains:
    _object(where, value, ("route",), COMPARISONS)
    found = {
        name: _crossing(f"{where}.{name}", value[name]) for name in COMPARISONS if name in value
    }
    return Gains(_route(f"{where}.route", value["route"]), found)


def _table(whole: Any, name: str, read: Callable[[str, Any], _T]) -> dict[str, _T]:
    if not isinstance(whole[name], dict):
        raise _damaged(name, "an object", whole[name])
    for kind in whole[name]:
        if not _KIND.fullmatch(kind):
            raise _damaged(f"each key of {name}", "lower-case words, as `tune` wrote them", kind)
    return {kind: read(f"{name}[{kind!r}]", value) for kind, value in whole[name].items()}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    for name in {name for name in names if names.count(name) > 1}:
        raise ValueError(f"{name!r} is given twice")
    return dict(pairs)


def _migrate(whole: dict[str, Any], version: int) -> None:
    """Bring an older file to the present format, in place. What is damaged is left to be found."""
    if version < 2 and isinstance(whole["made_for"], dict):
        whole["made_for"].setdefault("kernels", None)
    if version < 3 and isinstance(whole["sdpa"], dict):
        for gains in whole["sdpa"].values():
            if isinstance(gains, dict):
                gains.pop("timings", None)  # a fitted model of each kernel's time


def from_json(text: bytes, setup: Setup) -> Profile:
    """Read a profile of any format. Raises `Unusable` if it is damaged or for another setup."""
    try:
        whole = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise Unusable(f"is damaged: {error}") from None
    version = whole.get("format") if isinstance(whole, dict) else None
    if type(version) is int and version > FORMAT:
        raise Unusable(f"is newer than this release: its format is {version}, not {FORMAT}")
    if type(version) is not int or version < 1:
        raise _damaged("format", f"from 1 to {FORMAT}", version)
    _object("the file", whole, ("format", "made_for", "tiles", "routes", "sdpa"), ("record",))
    _migrate(whole, version)
    made_for = _object("made_for", whole["made_for"], Setup._fields)
    for name, present in setup._asdict().items():
        if made_for[name] != present:
            raise Unusable(f"is stale: it is for {name} {made_for[name]!r}, not {present!r}")
    return Profile(
        _table(whole, "tiles", _tiles),
        _table(whole, "routes", _steps),
        _table(whole, "sdpa", _gains),
    )
