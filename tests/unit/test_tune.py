"""`torchattn-ops tune`: how it decides from times, and what it does with a faulty candidate."""

import collections
import itertools
import json
import math
import time
from typing import NamedTuple

import pytest
import torch
from support import DEVICE, qkv
from support.stand_ins import put_on_path

from torchattn_ops import explain
from torchattn_ops.cli import main, tune
from torchattn_ops.cli.tuner import contests, races
from torchattn_ops.cli.tuner.cases import Case, Size
from torchattn_ops.cli.tuner.contenders import Contender
from torchattn_ops.cli.tuner.fitting import fit, scattered_sizes
from torchattn_ops.cli.tuner.races import HUNG, OK, WRONG, Result
from torchattn_ops.cli.tuner.scale import Scale
from torchattn_ops.cli.tuner.steward import Steward
from torchattn_ops.cli.tuner.values import Judge
from torchattn_ops.cli.tuner.verdicts import GAIN, crossing, halvings, steps, winner
from torchattn_ops.cli.tuner.workers import Workers
from torchattn_ops.common.masks import masks_every_tile
from torchattn_ops.core.target import parse_target
from torchattn_ops.core.tuning import store
from torchattn_ops.core.tuning.profile import Profile
from torchattn_ops.core.tuning.timing import first_wins
from torchattn_ops.sdpa import native_sdpa
from torchattn_ops.testing import assume_target

pytest.importorskip("triton")


def timed(*seconds):
    return Result(OK, seconds=seconds)


@pytest.mark.parametrize(
    ("default", "other", "best"),
    [
        (timed(10, 10, 10), timed(9, 9, 9), "other"),
        (timed(10, 10, 10), timed(9.9, 9.9, 9.9), "default"),
        (timed(10, 10, 10, 10, 10), timed(9, 11, 9, 11, 9), "default"),
        (Result(WRONG), timed(50), "other"),
        (Result(WRONG), Result(HUNG), None),
    ],
)
def test_only_a_clear_and_steady_lead_displaces_the_default(default, other, best):
    assert winner({"default": default, "other": other}) == best


def test_the_route_changes_where_the_times_cross():
    rungs = {x: {"aiter": timed(x**0.5 * 20), "portable": timed(x)} for x in (10, 100, 1000)}
    assert steps(rungs) == ((0, "portable"), (400, "aiter"))


def test_a_threshold_is_where_the_gain_begins():
    sizes = halvings(32768, 256)
    assert crossing(lambda x: GAIN * (x / 3000) ** 0.3, sizes, 128) == pytest.approx(3000)
    assert crossing(lambda x: 1.0, sizes) is None
    assert crossing(lambda x: 2.0, sizes) == 256
    assert crossing(lambda x: 1.0 if x == 8192 else 2.0, sizes) == 256


class Model(Steward):
    """Its contenders take `microseconds[name](size)`. One that is absent is refused."""

    def __init__(self, **microseconds):
        super().__init__(None, print)
        self.microseconds = microseconds

    def race(self, contest, race):
        return {
            name: Result(OK, "portable", (self.microseconds[name](race.size),))
            if name in self.microseconds
            else Result("refused")
            for name, *_ in race.contenders
        }


@pytest.mark.parametrize("rival", ["sdpa", "full"])
def test_a_threshold_has_the_costs_of_queries_keys_and_the_host(rival):
    def ours(size):  # each key costs as much as 900 queries gain, and each query as 300 keys
        heads, queries, keys = size
        return max(heads * (queries * keys + 900 * keys + 300 * queries) / GAIN, 1e8)

    times = {"op": ours, "full": lambda size: 3 * math.prod(size)}
    model, profile = Model(**times | {rival: lambda size: 2 * math.prod(size)}), Profile()
    contests.SdpaContest(Case("dense", 64), Scale(1e12, 2**26, 32768), parse_target("sm90")).decide(
        model, profile
    )
    found = profile.sdpa["dense d64"].crossings
    at = found.pop("op" if rival == "sdpa" else "unfused")
    assert at == pytest.approx((900, 300, 64 * GAIN * 1e8 / 2), rel=0.05)
    assert not any(found.values())


def in_waves(rows, slots, cost, host):
    def seconds(size):
        heads, queries, keys = size
        waves = math.ceil(heads * math.ceil(queries / rows) / slots)
        return max(host, waves * keys * cost + heads * keys * 3e-10)

    return seconds


def test_timings_follow_the_waves_where_no_threshold_can():
    target, profile = parse_target("sm90"), Profile()
    ours = in_waves(64, 3 * target.compute_units, 15e-9, 180e-6)
    theirs = in_waves(128, target.compute_units, 13e-9, 10e-6)

    def heated(seconds):  # some races find the card hot
        return lambda size: seconds(size) * (1.15 if seconds(size) > 3e-4 and size.keys % 2 else 1)

    model = Model(op=heated(ours), sdpa=heated(theirs), full=lambda size: 2 * theirs(size))
    contests.SdpaContest(Case("dense", 128), Scale(7e11, 2**26, 32768), target).decide(
        model, profile
    )
    timings = profile.sdpa["dense d128"].timings_of("op")
    sizes = [Size(heads, 2048, 32760) for heads in range(1, 40)]
    wins = [GAIN * ours(size) <= theirs(size) for size in sizes]
    assert [first_wins(timings, *size) for size in sizes] == wins
    assert sum(a != b for a, b in itertools.pairwise(wins)) > 1


def test_times_that_follow_no_model_give_no_timing():
    sizes = scattered_sizes(Case("dense", 128), Scale(7e11, 2**26, 32768))
    times = {size: math.prod(size) * (1 + index % 2) for index, size in enumerate(sizes)}
    assert fit({"op": times, "sdpa": {size: math.prod(size) for size in sizes}}, 132) == {}


def test_a_lead_that_changes_abruptly_is_narrowed_down():
    def taking(host, rate):
        return lambda size: max(host, math.prod(size) * rate)

    case, target, profile = Case("sol", 128), parse_target("sm90"), Profile()
    model = Model(sm90=taking(3.3e8, 1), portable=taking(2.8e8, 1.1))
    contests.RouteContest(case, Scale(1e12, 2**26, 32768), target).decide(model, profile)
    [(first, second)] = profile.routes.values()
    assert (first.use, second.use) == ("portable", "sm90")
    assert second.work == pytest.approx(3e8 * 128, rel=0.1)


def test_a_burst_on_the_host_gets_more_turns_and_decides_nothing(monkeypatch):
    calls = collections.Counter()

    def seconds(call, repeats, device):
        calls[call] += 1
        is_default = call is next(iter(calls))
        return 120e-6 if is_default else 200e-6 if 4 <= calls[call] <= 6 else 100e-6

    monkeypatch.setattr(races, "_seconds", seconds)
    entries = Contender("default", "sdpa"), Contender("other", "sdpa")
    race = races.Race(Case("dense", 64), Size(1, 8, 8), entries, Profile(), turn=0.01)
    assert winner(race.run(DEVICE, lambda name: None)) == "other"


def test_every_loop_is_raced_on_a_radeon():
    first, _ = contests.rounds(parse_target("gfx1201"), Scale(1e11, 2**26, 32768))
    names = {each.title: [c.name for c in each.contenders] for each in first}
    assert names["route of sol int8_fp8 d128"] == ["aiter", "portable"]
    assert {"lazy" in name for name in names["tiles of sage int8 d128"]} == {True, False}
    assert {title.split()[2] for title in names} == {"sage", "sparse", "sol", "sparse_dsv4"}


def test_hopper_races_the_routes_of_each_precision():
    first, second = contests.rounds(parse_target("sm90"), Scale(1e11, 2**26, 32768))
    held = {each.title: each for each in first}
    assert len(held) == len(first) and "route of sage int8_fp8 d256" in held
    for precision in ("int8", "int8_int8", "full"):
        ours = held[f"route of sage {precision} d128"].contenders[:2]
        assert ours == tuple(Contender(way, way, precision) for way in ("sm90", "portable"))
    masks = {each.title: each.case.mask for each in second if each.case.mask}
    assert masks == {f"replacing SDPA, masked d{dim}": "key-masked" for dim in (64, 128)}


@pytest.mark.parametrize("elements", [2**26, 2**23])
def test_masked_tiles_are_timed_with_a_row_for_each_query(elements):
    class Noting(Model):
        def race(self, contest, race):
            masks.append(race.case.call(race.size).mask)
            return super().race(contest, race)

    masks = []
    first, _ = contests.rounds(parse_target("gfx1201"), Scale(1e11, elements, 32768))
    for each in first:
        if each.title.endswith("masked"):
            each.decide(Noting(), Profile())
    assert [masks_every_tile(mask) and mask.numel() <= elements for mask in masks] == [True] * 2


@pytest.mark.parametrize("kind", ["key-masked", "query-masked"])
def test_a_sample_of_a_masked_call_is_judged(kind):
    case, entry = Case(kind, 64), Contender("sdpa", "sdpa")
    inputs = case.inputs(Size(3, 300, 400), DEVICE)
    judge = Judge(case, inputs, thorough=False)
    assert judge.fault(entry, native_sdpa(*inputs), by_aiter=False) is None
    assert "error" in judge.fault(entry, native_sdpa(*inputs[:3]), by_aiter=False)


class Sleeper(NamedTuple):
    contenders: tuple
    size: Size = Size(1, 1, 1)
    turn: float = 1.0

    def run(self, device, announce):
        for each in self.contenders:
            announce(each.name)
            time.sleep(1e3 if each.name == "stuck" else 0)
        return {each.name: timed(1.0) for each in self.contenders}


def test_the_race_goes_on_without_one_that_hangs():
    with Workers(torch.device("cpu"), timeout=2) as workers:
        entries = tuple(Contender(name, "portable") for name in ("a", "stuck", "b"))
        results = Steward(workers, print).race("sleep", Sleeper(entries))
    assert [each.status for each in results.values()] == [OK, HUNG, OK]


RIVAL = """
import os, torch
__version__ = "2.2.0"

def sageattn(q, k, v, tensor_layout, is_causal, **others):
    if q.shape[3] == 64:
        os.abort()
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)  # wrong if it is causal
"""


def test_the_command_saves_a_profile_that_avoids_faulty_routes(tmp_path, monkeypatch, capsys):
    def rounds(target, scale):
        cases = Case("dense", 128), Case("causal", 128), Case("dense", 64)
        return [[contests.RouteContest(case, scale, target) for case in cases]]

    put_on_path(monkeypatch, tmp_path, "sageattention", RIVAL)
    monkeypatch.setenv("TORCHATTN_OPS_PROFILES", str(tmp_path / "new"))
    monkeypatch.setattr(tune, "rounds", rounds)
    monkeypatch.setattr(tune, "scale_for", lambda *_: Scale(1, 1, 8, 8, 8, turn=1e-6))
    with assume_target("sm89"):
        assert main(["tune", "--jobs", "1"]) == 0
        [path] = (tmp_path / "new").iterdir()
        causal = explain("sage", *qkv(1, 1, 8, 128), is_causal=True)
        narrow = explain("sage", *qkv(1, 1, 8, 64))
    store.forget()
    assert (causal.backend, narrow.backend, narrow.profile) == ("triton", "triton", str(path))
    record = json.loads(path.read_text())["record"]
    assert [fault["what"].partition(":")[0] for fault in record["faults"]] == ["wrong", "crashed"]
    assert {"sageattention", "portable"} < set(
        record["microseconds"]["route of sage int8_fp8 d128"][0]
    )
    assert "/" not in path.read_text()
    assert f"Saved {path}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arch", "folder", "message"),
    [
        ("gfx1030", "new", "nothing to tune"),
        ("gfx1201", "0", "turns profiles off"),
        ("gfx1201", "file/new", "set TORCHATTN_OPS_PROFILES to another folder"),
    ],
)
def test_it_stops_at_once_if_it_cannot_finish(tmp_path, monkeypatch, capsys, arch, folder, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCHATTN_OPS_PROFILES", folder)
    with assume_target(arch):
        assert main(["tune", "--device", DEVICE.type]) == 1
    assert message in capsys.readouterr().err
