"""Each question that a profile answers: which tiles, which route, and from when to replace SDPA."""

from __future__ import annotations

import abc
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping

import torch

from torchattn_ops.cli.tuner.cases import Case, Size
from torchattn_ops.cli.tuner.contenders import DENSE, REPLACED, SDPA, Contender, sdpa_kind
from torchattn_ops.cli.tuner.fitting import fit, scattered_sizes
from torchattn_ops.cli.tuner.races import FAULTS, OK, Race, Result
from torchattn_ops.cli.tuner.scale import Scale
from torchattn_ops.cli.tuner.steward import Steward
from torchattn_ops.cli.tuner.verdicts import crossing, halvings, steps, winner
from torchattn_ops.common.tiles import Offer
from torchattn_ops.core.arithmetic import power_of_two
from torchattn_ops.core.backends import SM90, TORCH, candidates
from torchattn_ops.core.registry import specs
from torchattn_ops.core.target import Target
from torchattn_ops.core.tuning.profile import FULL, OP, ROUTES, UNFUSED, Crossing, Gains, Profile
from torchattn_ops.core.tuning.timing import Timing
from torchattn_ops.sdpa.speed import KEY_MASKED, QUERY_MASKED

_DIMS = (128, 64)
# Other calls that the sm90 kernels serve. A call with a key mask takes the route of one without.
_ROUTED_ON_HOPPER = (
    (Case("dense", 128), "int8"),
    (Case("dense", 128), "int8_int8"),
    (Case("dense", 128), "full"),
    (Case("dense", 256), "auto"),
)
_DSV4 = (Case("rows", 512), Case("fp8", 512))
_DSV4_PREFILL = 2048
_MODEL_HEADS = 16
_REFINEMENTS = 2
_FAR_BEHIND = 1.15  # on the longest call, so that shorter ones need not be timed
_HOPELESS = 1.5  # likewise, so that no waves can make up for it


class Contest(abc.ABC):
    title: str
    contenders: tuple[Contender, ...]

    def __init__(self, case: Case, scale: Scale) -> None:
        self.case, self.scale = case, scale

    def checked_sizes(self) -> list[Size]:
        """They compile all that the races will launch."""
        return [self.scale.checked()]

    def checks(self, profile: Profile) -> list[Race]:
        sizes = self.checked_sizes()
        return [Race(self.case, size, (c,), profile) for c in self.contenders for size in sizes]

    def race(self, steward: Steward, profile: Profile, size: Size) -> dict[str, Result]:
        race = Race(self.case, size, self.contenders, profile, self.scale.turn)
        return steward.race(self.title, race)

    @abc.abstractmethod
    def decide(self, steward: Steward, profile: Profile) -> str | None:
        """Race, and enter the answer in the profile. Gives it in words; None is the default."""


class TilesContest(Contest):
    def __init__(self, case: Case, scale: Scale, size: Size, precision: str, offer: Offer) -> None:
        super().__init__(case, scale)
        self._size, self._kind, self.title = size, offer.kind, f"tiles of {offer.kind}"
        self.contenders = tuple(
            Contender(
                _in_words(tiles._asdict()), "portable", precision, (offer.kind, tiles._asdict())
            )
            for tiles in offer.choices
        )

    def checked_sizes(self) -> list[Size]:
        return [self._size] if self.case.op == "sparse_dsv4" else super().checked_sizes()

    def decide(self, steward: Steward, profile: Profile) -> str | None:
        results = self.race(steward, profile, self._size)
        best, default = winner(results), self.contenders[0].name
        if best is None or best == default:
            return None
        profile.tiles.update(c.tiles for c in self.contenders if c.name == best and c.tiles)
        if results[default].status != OK:
            return f"{best}, in place of the default, which is at fault"
        return f"{best}, {results[default].time / results[best].time:.2f} times as fast"


def _in_words(tiles: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in tiles.items() if value)


class RouteContest(Contest):
    def __init__(self, case: Case, scale: Scale, target: Target, precision: str = "auto") -> None:
        super().__init__(case, scale)
        if case.op == "sparse_dsv4":
            self._sizes = list(dict.fromkeys(map(scale.dsv4, (_DSV4_PREFILL, 32, 4))))
        else:
            self._sizes = list(map(self._size, halvings(scale.most_tokens, scale.fewest_tokens)))
        found = case.call(self._sizes[0], precision).tuning_key(target)
        assert found is not None
        self._kind, self.title = found[0], f"route of {found[0]}"
        order = candidates(specs[case.op].packages, target, None)
        self.contenders = tuple(Contender(x.name, x.name, precision) for x in order if x != TORCH)

    def _size(self, tokens: int) -> Size:
        size = self.scale.full(self.case, tokens, tokens)
        return size._replace(heads=min(size.heads, _MODEL_HEADS))

    def checked_sizes(self) -> list[Size]:
        return self._sizes if self.case.op == "sparse_dsv4" else super().checked_sizes()

    def _between_winners(self, raced: Mapping[Size, Mapping[str, Result]]) -> list[Size]:
        """A size between each two that different routes won. A lead can change abruptly there."""
        if self.case.op == "sparse_dsv4":  # another size could be another kernel
            return []
        unit, found = self.scale.fewest_tokens // 2, []
        for low, high in itertools.pairwise(sorted(raced, key=lambda size: size.queries)):
            middle = round(math.sqrt(low.queries * high.queries) / unit) * unit
            if low.queries < middle < high.queries and winner(raced[low]) != winner(raced[high]):
                found.append(self._size(middle))
        return found

    def decide(self, steward: Steward, profile: Profile) -> str | None:
        def barred() -> dict[str, Result]:
            found = {c.name: steward.barred(self.title, c.name) for c in self.contenders}
            return {name: result for name, result in found.items() if result}

        left = [c.name for c in self.contenders if c.name not in barred()]
        if len(left) < 2 and not any(x.status in FAULTS for x in barred().values()):
            return None
        sizes = self._sizes if len(left) > 1 else self._sizes[:1]
        raced: dict[Size, dict[str, Result]] = {}
        for _ in range(1 + _REFINEMENTS):
            raced |= {size: self.race(steward, profile, size) for size in sizes}
            sizes = self._between_winners(raced)
        rungs = {self.case.work(size): results for size, results in raced.items()}
        # A fault at one size counts at all.
        found = steps({work: results | barred() for work, results in rungs.items()})
        first = next(iter(rungs.values())) | barred()
        defaults = [name for name, x in first.items() if x.status in (OK, *FAULTS)]
        if not found or [step.use for step in found] == defaults[:1]:
            return None
        profile.routes[self._kind] = found
        return ", ".join(use + f" from work {work:.1e}" * (work > 0) for work, use in found)


class SdpaContest(Contest):
    def __init__(self, case: Case, scale: Scale, target: Target) -> None:
        super().__init__(case, scale)
        self._units = target.compute_units
        self._kind = sdpa_kind(case, torch.device("meta")).name_in_profile
        self.title = f"replacing SDPA, {self._kind}"
        others = [Contender(SDPA, SDPA), Contender(FULL, REPLACED, "full")]
        if case.op == "sol":
            others = [Contender(DENSE, DENSE)]
        self.contenders = (Contender(OP, REPLACED), *others)

    def checks(self, profile: Profile) -> list[Race]:
        return [race for race in super().checks(profile) if race.contenders[0].way != DENSE]

    def _crossing(self, speedup: Callable[[Size], float]) -> Crossing | None:
        case, scale, longest = self.case, self.scale, self.scale.most_tokens

        def along(size_at: Callable[[int], Size], most: int) -> float | None:
            lengths = halvings(min(most, longest), scale.fewest_tokens)
            return crossing(lambda x: speedup(size_at(x)), lengths, scale.fewest_tokens // 2)

        tokens = along(lambda x: scale.full(case, x, x), longest)
        if tokens is None:
            return None
        above = power_of_two(math.ceil(tokens))
        share = 1.0 if case.op == "sol" else 0.5  # of the overhead, that queries repay
        if case.op == "sage" and case.kind != "causal" and scale.fewest_tokens < above < longest:
            queries = along(lambda x: scale.full(case, x, longest), above) or above
            keys = along(lambda x: scale.full(case, longest, x), above) or above
            share = queries / (queries + keys)
        size = scale.full(case, *[min(2 * above, longest)] * 2)
        heads = crossing(lambda x: speedup(size._replace(heads=x)), halvings(size.heads, 1))
        work = case.work(size) * (heads or size.heads) / size.heads
        return Crossing(round(tokens * share), round(tokens * (1 - share)), round(work))

    def _timings(self, race: Callable[[Size], Mapping[str, Result]]) -> dict[str, Timing]:
        fewest = self.scale.fewest_tokens
        sizes = [Size(1, fewest, fewest), *scattered_sizes(self.case, self.scale)]
        names = [c.name for c in self.contenders if all(_is_ok(race(x), c.name) for x in sizes)]
        return fit(
            {name: {x: race(x)[name].time * 1e6 for x in sizes} for name in names}, self._units
        )

    def decide(self, steward: Steward, profile: Profile) -> str | None:
        race = functools.cache(functools.partial(self.race, steward, profile))

        def speedup(name: str, *over: str) -> Callable[[Size], float]:
            def at(size: Size) -> float:
                results = race(size)
                ours, theirs = results[name].time, min(results[other].time for other in over)
                return theirs / ours if ours < math.inf else 0.0

            return at

        longest = race(self.scale.full(self.case, *[self.scale.most_tokens] * 2))
        route = next((longest[x].detail for x in (OP, FULL, DENSE) if _is_ok(longest, x)), None)
        if self.case.op == "sol":
            found = {OP: self._crossing(speedup(OP, DENSE))}
        elif _is_ok(longest, SDPA):
            if longest[FULL].time > _FAR_BEHIND * longest[SDPA].time:
                self.contenders = self.contenders[:2]
                found = {OP: self._crossing(speedup(OP, SDPA)), FULL: None}
            else:
                found = {OP: self._crossing(speedup(OP, SDPA, FULL))}
                found[FULL] = self._crossing(speedup(FULL, SDPA))
        else:
            found = {UNFUSED: self._crossing(speedup(OP, FULL))}
        if route is None or route not in ROUTES:
            return None
        # Sol's time follows its inputs.
        rival = min(x.time for name, x in longest.items() if name != OP)
        is_close = self.case.op == "sage" and longest[OP].time < _HOPELESS * rival
        timings = self._timings(race) if is_close else {}
        profile.sdpa[self._kind] = Gains(route, found, timings)
        return _gains_in_words(found) + "; at fixed sizes, as the waves fall" * bool(timings)


def _is_ok(results: Mapping[str, Result], name: str) -> bool:
    return name in results and results[name].status == OK


def _gains_in_words(found: Mapping[str, Crossing | None]) -> str:
    labels = {OP: "pays", FULL: "pays without quantising", UNFUSED: "quantising pays"}
    parts = [
        f"{labels[name]} from {at.queries + at.keys:,.0f} tokens and work {at.work:.1e}"
        for name, at in found.items()
        if at
    ]
    return "; ".join(parts) or ("quantising does not pay" if UNFUSED in found else "does not pay")


def _tiles_contests(target: Target, scale: Scale) -> Iterator[TilesContest]:
    kinds = [("dense", "auto"), ("causal", "auto"), (QUERY_MASKED, "auto"), ("dense", "full")]
    calls = [(Case(kind, dim), precision) for kind, precision in kinds for dim in _DIMS]
    calls += [(Case("dense", 128), precision) for precision in ("int8", "int8_int8")]
    calls += [(Case("sol", dim), "auto") for dim in _DIMS]
    sized = []
    for case, precision in calls:
        tokens = scale.most_tokens // (1 if case.op == "sol" else 2)
        while case.mask and tokens**2 > scale.elements:  # the mask is one more tensor
            tokens //= 2
        sized.append((case, scale.full(case, tokens, tokens), precision))
    for case in _DSV4:
        counts = _DSV4_PREFILL, max(1, target.compute_units // 4), 1
        sized += [(case, scale.dsv4(queries), "auto") for queries in counts]
    seen = set()
    for case, size, precision in sized:
        offer = case.call(size, precision).tile_offer(target)
        if offer and len(offer.choices) > 1 and offer.kind not in seen:
            seen.add(offer.kind)
            yield TilesContest(case, scale, size, precision, offer)


def rounds(target: Target, scale: Scale) -> list[list[Contest]]:
    """Each contest is held with the earlier answers in force. A round is compiled all at once."""
    routed = [Case(kind, dim) for kind in ("dense", "causal", "sol") for dim in _DIMS]
    routes = [RouteContest(case, scale, target) for case in (*routed, *_DSV4)]
    if SM90 in candidates((), target, None):
        routes += [RouteContest(case, scale, target, at) for case, at in _ROUTED_ON_HOPPER]
    kinds = "dense", "causal", KEY_MASKED, "fp32", "sol"
    replaced = [*(Case(kind, dim) for kind in kinds for dim in _DIMS), Case("content", 128)]
    return [
        [*_tiles_contests(target, scale), *(each for each in routes if len(each.contenders) > 1)],
        [SdpaContest(case, scale, target) for case in replaced],
    ]
