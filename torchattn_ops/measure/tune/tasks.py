"""The tuning tasks: which tiles, which route, and from what size to replace SDPA."""

from __future__ import annotations

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping

from torchattn_ops.common.tiles import Offer
from torchattn_ops.core.arithmetic import power_of_two
from torchattn_ops.core.backends import PACKAGES, SM90, TORCH, candidates
from torchattn_ops.core.registry import specs
from torchattn_ops.core.target import Target
from torchattn_ops.core.tuning.profile import FULL, OP, ROUTES, UNFUSED, Crossing, Gains, Profile
from torchattn_ops.measure.cases import Case
from torchattn_ops.measure.contenders import BASELINE, DEFAULT_PATCH, OURS, PATCHED, Contender
from torchattn_ops.measure.tune.measurement import FAULTS, OK, Measurement, Result
from torchattn_ops.measure.tune.selection import crossing, halvings, steps, winner
from torchattn_ops.measure.tune.session import Session
from torchattn_ops.measure.tune.sizes import Scale, case_of, checked_call, resized

_DIMS = (128, 64)
# Other dense calls that the sm90 kernels serve. A key mask does not change a call's route.
_ROUTED_ON_HOPPER = ((128, "int8"), (128, "int8_int8"), (128, "full"), (256, "auto"))
_DSV4_POOLS, _DSV4_PREFILL = ("normal", "fp8"), 2048
_DIFFERENTIATED = ("dense", "query-masked", "listed")  # causal calls have the tiles of dense ones
_MODEL_HEADS = 16
_REFINEMENTS = 2
_FAR_BEHIND = 1.15  # on the longest call, so that shorter ones need not be timed
_SDPA, _DENSE = "sdpa", "dense"  # the names of the contenders that an op would replace


class Task(abc.ABC):
    """One question that a profile answers."""

    title: str
    contenders: tuple[Contender, ...]

    def __init__(self, scale: Scale, cases: list[Case]) -> None:
        self.scale, self.cases = scale, cases

    def checks(self, profile: Profile) -> list[Measurement]:
        """Untimed measurements, which compile every kernel that the timed ones will launch."""
        # Another size of DSV4 could be another kernel.
        cases = self.cases if self.cases[0].is_dsv4 else [self.scale.small(self.cases[0])]
        checked = [each for each in self.contenders if each.role != DEFAULT_PATCH]
        return [Measurement(case, (each,), profile) for each in checked for case in cases]

    def measure(self, session: Session, profile: Profile, case: Case) -> dict[str, Result]:
        return session.measure(
            self.title, Measurement(case, self.contenders, profile, self.scale.budget_ms)
        )

    @abc.abstractmethod
    def select(self, session: Session, profile: Profile) -> str | None:
        """Measure, enter the answer in the profile, and return it in words. None: the default."""


class TilesTask(Task):
    """Which of a portable kernel's tile settings is the fastest."""

    def __init__(self, scale: Scale, case: Case, precision: str, offer: Offer) -> None:
        super().__init__(scale, [case])
        self.title = f"tiles of {offer.kind}"
        self.contenders = tuple(
            Contender(_in_words(x), OURS, precision, "triton", "portable", (offer.kind, x))
            for x in (tiles._asdict() for tiles in offer.choices)
        )

    def select(self, session: Session, profile: Profile) -> str | None:
        results = self.measure(session, profile, self.cases[0])
        best, default = winner(results), self.contenders[0].name
        if best is None or best == default:
            return None
        profile.tiles.update(c.tiles for c in self.contenders if c.name == best and c.tiles)
        if results[default].status != OK:
            return f"{best}, in place of the default, which is at fault"
        return f"{best}, {results[default].ms / results[best].ms:.2f} times as fast"


def _in_words(tiles: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in tiles.items() if value)


def _like_a_model(scale: Scale, case: Case, tokens: int) -> Case:
    heads = scale.full(case, tokens, tokens).shape[0]
    return resized(case, min(heads, _MODEL_HEADS), tokens, tokens)


class RouteTask(Task):
    """Which route is the fastest for one kind of call, at each amount of work."""

    def __init__(self, scale: Scale, case: Case, target: Target, precision: str = "auto") -> None:
        if case.is_dsv4:
            cases = [scale.dsv4(case.inputs, queries) for queries in (_DSV4_PREFILL, 32, 4)]
        else:
            lengths = halvings(scale.most_tokens, scale.fewest_tokens)
            cases = [_like_a_model(scale, case, tokens) for tokens in lengths]
        super().__init__(scale, list(dict.fromkeys(cases)))
        key = checked_call(cases[0], precision).tuning_key(target)
        assert key is not None
        self._kind, self.title = key[0], f"route of {key[0]}"
        packages = () if case.causal else specs[case.op].packages  # "auto" gives them no such call
        names = [x.name for x in candidates(packages, target, None) if x != TORCH]
        self.contenders = tuple(
            Contender(name, OURS, precision, name if name in PACKAGES else "triton", route=name)
            for name in names
        )

    def _between_winners(self, measured: Mapping[Case, Mapping[str, Result]]) -> list[Case]:
        """Add a length between each two that different routes won. A lead can change abruptly."""
        if self.cases[0].is_dsv4:  # another size could be a kernel that was not checked
            return []
        unit, found = self.scale.fewest_tokens // 2, []
        for low, high in itertools.pairwise(sorted(measured, key=lambda case: case.shape[1])):
            middle = round(math.sqrt(low.shape[1] * high.shape[1]) / unit) * unit
            if low.shape[1] < middle < high.shape[1] and winner(measured[low]) != winner(
                measured[high]
            ):
                found.append(_like_a_model(self.scale, low, middle))
        return found

    def select(self, session: Session, profile: Profile) -> str | None:
        def barred() -> dict[str, Result]:
            found = {c.name: session.barred(self.title, c.name) for c in self.contenders}
            return {name: result for name, result in found.items() if result}

        left = [c.name for c in self.contenders if c.name not in barred()]
        if len(left) < 2 and not any(x.status in FAULTS for x in barred().values()):
            return None
        cases = self.cases if len(left) > 1 else self.cases[:1]
        measured: dict[Case, dict[str, Result]] = {}
        for _ in range(1 + _REFINEMENTS):
            measured |= {case: self.measure(session, profile, case) for case in cases}
            cases = self._between_winners(measured)
        # A fault at one size counts at all.
        by_work = {case.work: results | barred() for case, results in measured.items()}
        found, first = steps(by_work), next(iter(by_work.values()))
        defaults = [name for name, x in first.items() if x.status in (OK, *FAULTS)]
        if not found or [step.use for step in found] == defaults[:1]:
            return None
        profile.routes[self._kind] = found
        return ", ".join(use + f" from work {work:.1e}" * (work > 0) for work, use in found)


class ThresholdTask(Task):
    """From what size replacing one kind of SDPA call pays."""

    def __init__(self, scale: Scale, kind: str, dim: int) -> None:
        super().__init__(scale, [case_of(kind, dim)])
        self._kind, self.title = f"{kind} d{dim}", f"replacing SDPA, {kind} d{dim}"
        others = [Contender(_SDPA, BASELINE), Contender(FULL, PATCHED, "full")]
        if self.cases[0].op == "sol":
            others = [Contender(_DENSE, DEFAULT_PATCH)]
        self.contenders = (Contender(OP, PATCHED), *others)

    def _crossing(self, speedup: Callable[[Case], float]) -> Crossing | None:
        """Find the least length that gains, and then the least queries, keys and heads."""
        case, scale, longest = self.cases[0], self.scale, self.scale.most_tokens

        def along(case_at: Callable[[int], Case], most: int) -> float | None:
            lengths = halvings(min(most, longest), scale.fewest_tokens)
            return crossing(lambda x: speedup(case_at(x)), lengths, scale.fewest_tokens // 2)

        tokens = along(lambda x: scale.full(case, x, x), longest)
        if tokens is None:
            return None
        above = power_of_two(math.ceil(tokens))
        share = 1.0 if case.op == "sol" else 0.5  # the part of the overhead that queries repay
        if case.op == "sage" and not case.causal and scale.fewest_tokens < above < longest:
            queries = along(lambda x: scale.full(case, x, longest), above) or above
            keys = along(lambda x: scale.full(case, longest, x), above) or above
            share = queries / (queries + keys)
        length = min(2 * above, longest)
        filled = scale.full(case, length, length)
        most = filled.shape[0]
        heads = crossing(lambda x: speedup(resized(case, x, length, length)), halvings(most, 1))
        work = filled.work * (heads or most) / most
        return Crossing(round(tokens * share), round(tokens * (1 - share)), round(work))

    def select(self, session: Session, profile: Profile) -> str | None:
        measure = functools.cache(functools.partial(self.measure, session, profile))

        def speedup(name: str, *over: str) -> Callable[[Case], float]:
            def at(case: Case) -> float:
                results = measure(case)
                ours, theirs = results[name].ms, min(results[other].ms for other in over)
                return theirs / ours if ours < math.inf else 0.0

            return at

        longest = measure(self.scale.full(self.cases[0], *[self.scale.most_tokens] * 2))
        sound = [name for name, result in longest.items() if result.status == OK]
        route = next((longest[name].detail for name in sound if name != _SDPA), None)
        if route is None or route not in ROUTES:
            return None
        if _DENSE in longest:
            found = {OP: self._crossing(speedup(OP, _DENSE))}
        elif _SDPA not in sound:
            found = {UNFUSED: self._crossing(speedup(OP, FULL))}
        elif longest[FULL].ms > _FAR_BEHIND * longest[_SDPA].ms:
            self.contenders = self.contenders[:2]
            found = {OP: self._crossing(speedup(OP, _SDPA)), FULL: None}
        else:
            found = {OP: self._crossing(speedup(OP, _SDPA, FULL))}
            found[FULL] = self._crossing(speedup(FULL, _SDPA))
        profile.sdpa[self._kind] = Gains(route, found)
        return _gains_in_words(found)


def _gains_in_words(found: Mapping[str, Crossing | None]) -> str:
    labels = {OP: "pays", FULL: "pays without quantising", UNFUSED: "quantising pays"}
    parts = [
        f"{labels[name]} from {at.queries + at.keys:,.0f} tokens and work {at.work:.1e}"
        for name, at in found.items()
        if at
    ]
    return "; ".join(parts) or ("quantising does not pay" if UNFUSED in found else "does not pay")


def _tiles_tasks(target: Target, scale: Scale, backward: bool) -> Iterator[TilesTask]:
    kinds = [("dense", "auto"), ("causal", "auto"), ("query-masked", "auto"), ("dense", "full")]
    calls = [(case_of(kind, dim), precision) for kind, precision in kinds for dim in _DIMS]
    calls += [(case_of("dense", 128), precision) for precision in ("int8", "int8_int8")]
    calls += [(case_of("sol", dim), "auto") for dim in _DIMS]
    for kind, dim in itertools.product(_DIFFERENTIATED if backward else (), _DIMS):
        calls.append((dataclasses.replace(case_of(kind, dim), backward=True), "full"))
    sized = []
    for case, precision in calls:
        tokens = scale.most_tokens // (1 if case.op == "sol" else 2)
        while case.query_mask and tokens**2 > scale.elements:  # the mask is one more tensor
            tokens //= 2
        sized.append((scale.full(case, tokens, tokens), precision))
    for pools in _DSV4_POOLS:
        counts = _DSV4_PREFILL, max(1, target.compute_units // 4), 1
        sized += [(scale.dsv4(pools, queries), "auto") for queries in counts]
    seen = set()
    for case, precision in sized:
        for offer in checked_call(case, precision).tuned_offers(target):
            if len(offer.choices) > 1 and offer.kind not in seen:
                seen.add(offer.kind)
                yield TilesTask(scale, case, precision, offer)


def stages(target: Target, scale: Scale, backward: bool = False) -> list[list[Task]]:
    """List the tasks in order. Each is measured with the earlier answers in force.

    The kernels of one stage are compiled side by side, before any of its tasks is timed.
    """
    routed = [case_of(kind, dim) for kind in ("dense", "causal", "sol") for dim in _DIMS]
    routed += [scale.dsv4(pools, 1) for pools in _DSV4_POOLS]
    routes = [RouteTask(scale, case, target) for case in routed]
    if SM90 in candidates((), target, None):
        routes += [RouteTask(scale, case_of("dense", d), target, at) for d, at in _ROUTED_ON_HOPPER]
    kinds = itertools.product(("dense", "causal", "masked", "fp32", "sol"), _DIMS)
    tiles = _tiles_tasks(target, scale, backward)
    return [
        [*tiles, *(each for each in routes if len(each.contenders) > 1)],
        [ThresholdTask(scale, kind, dim) for kind, dim in (*kinds, ("content", 128))],
    ]
