"""`torchattn-ops tune`: how it decides from times, and what it does with a faulty candidate."""

import collections
import json
import math
import sys
import time
from typing import NamedTuple

import pytest
import torch
from support import DEVICE, qkv
from support.stand_ins import put_on_path, replace_triton

from torchattn_ops import call_counts, explain
from torchattn_ops.cli import main
from torchattn_ops.common.masks import masks_every_tile
from torchattn_ops.common.visibility import CAUSAL
from torchattn_ops.core.target import parse_target, target_of
from torchattn_ops.core.tuning import store
from torchattn_ops.core.tuning.profile import Profile
from torchattn_ops.measure import timer
from torchattn_ops.measure.cases import make_inputs
from torchattn_ops.measure.contenders import BASELINE, OURS, Contender
from torchattn_ops.measure.runner import HUNG, JobContext, Runner
from torchattn_ops.measure.tune import command, tasks
from torchattn_ops.measure.tune.measurement import OK, WRONG, Measurement, Result
from torchattn_ops.measure.tune.selection import GAIN, crossing, halvings, steps, winner
from torchattn_ops.measure.tune.session import Session
from torchattn_ops.measure.tune.sizes import Scale, case_of, checked_call, resized
from torchattn_ops.measure.validator import Validator
from torchattn_ops.sdpa import native_sdpa
from torchattn_ops.testing import assume_target

pytest.importorskip("triton")


def timed(*rounds_ms):
    return Result(OK, rounds_ms=rounds_ms)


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
    by_work = {x: {"aiter": timed(x**0.5 * 20), "portable": timed(x)} for x in (10, 100, 1000)}
    assert steps(by_work) == ((0, "portable"), (400, "aiter"))


def test_a_threshold_is_where_the_gain_begins():
    sizes = halvings(32768, 256)
    assert crossing(lambda x: GAIN * (x / 3000) ** 0.3, sizes, 128) == pytest.approx(3000)
    assert crossing(lambda x: 1.0, sizes) is None
    assert crossing(lambda x: 2.0, sizes) == 256
    assert crossing(lambda x: 1.0 if x == 8192 else 2.0, sizes) == 256


class Model(Session):
    """Its contenders take `times[name]((heads, queries, keys))`. One that is absent is refused."""

    def __init__(self, **times):
        super().__init__(None, print)
        self.time_of = times

    def measure(self, task, measurement):
        return {
            each.name: Result(
                OK, "portable", (self.time_of[each.name](measurement.case.sizes[:3]),)
            )
            if each.name in self.time_of
            else Result("refused")
            for each in measurement.contenders
        }


@pytest.mark.parametrize("rival", ["sdpa", "full"])
def test_a_threshold_has_the_costs_of_queries_keys_and_the_host(rival):
    def ours(size):  # each key costs as much as 900 queries gain, and each query as 300 keys
        heads, queries, keys = size
        return max(heads * (queries * keys + 900 * keys + 300 * queries) / GAIN, 1e8)

    times = {"op": ours, "full": lambda size: 3 * math.prod(size)}
    model, profile = Model(**times | {rival: lambda size: 2 * math.prod(size)}), Profile()
    tasks.ThresholdTask(Scale(1e12, 2**26, 32768), "dense", 64).select(model, profile)
    found = profile.sdpa["dense d64"].crossings
    at = found.pop("op" if rival == "sdpa" else "unfused")
    assert at == pytest.approx((900, 300, 64 * GAIN * 1e8 / 2), rel=0.05)
    assert not any(found.values())


def test_a_lead_that_changes_abruptly_is_narrowed_down():
    def taking(host, rate):
        return lambda size: max(host, math.prod(size) * rate)

    case, target, profile = case_of("sol", 128), parse_target("sm90"), Profile()
    model = Model(sm90=taking(3.3e8, 1), portable=taking(2.8e8, 1.1))
    tasks.RouteTask(Scale(1e12, 2**26, 32768), case, target).select(model, profile)
    [(first, second)] = profile.routes.values()
    assert (first.use, second.use) == ("portable", "sm90")
    assert second.work == pytest.approx(3e8 * 128, rel=0.1)


def test_a_burst_on_the_host_gets_more_turns_and_decides_nothing(monkeypatch):
    calls = collections.Counter()

    def time_ms(call, count, device, clock):
        calls[call] += 1
        is_default = call is next(iter(calls))
        return 0.12 if is_default else 0.2 if 3 <= calls[call] <= 5 else 0.1

    monkeypatch.setattr(timer, "time_ms", time_ms)
    entries = Contender("default", BASELINE), Contender("other", BASELINE)
    measurement = Measurement(resized(case_of("dense", 64), 1, 8, 8), entries, Profile(), 60.0)
    assert winner(measurement.run(JobContext(DEVICE))) == "other"


def test_every_loop_is_timed_on_a_radeon():
    first, _ = tasks.stages(parse_target("gfx1201"), Scale(1e11, 2**26, 32768))
    names = {each.title: [c.name for c in each.contenders] for each in first}
    assert names["route of sol int8_fp8 d128"] == ["aiter", "portable"]
    assert {"lazy" in name for name in names["tiles of sage int8 d128"]} == {True, False}
    assert {title.split()[2] for title in names} == {"sage", "sparse", "sol", "sparse_dsv4"}


def test_hopper_times_the_routes_of_each_precision():
    first, second = tasks.stages(parse_target("sm90"), Scale(1e11, 2**26, 32768))
    held = {each.title: each for each in first}
    assert len(held) == len(first) and "route of sage int8_fp8 d256" in held
    for precision in ("int8", "int8_int8", "full"):
        ours = held[f"route of sage {precision} d128"].contenders[:2]
        assert ours == tuple(
            Contender(way, OURS, precision, "triton", way) for way in ("sm90", "portable")
        )
    masks = {each.title: each.scale.small(each.cases[0]).mask(DEVICE) for each in second}
    rows = {title: mask.shape[2] for title, mask in masks.items() if mask is not None}
    assert rows == {f"replacing SDPA, masked d{dim}": 1 for dim in (64, 128)}


@pytest.mark.parametrize("elements", [2**26, 2**23])
def test_masked_tiles_are_timed_with_a_row_for_each_query(elements):
    class Noting(Model):
        def measure(self, task, measurement):
            masks.append(checked_call(measurement.case).attn_mask)
            return super().measure(task, measurement)

    masks = []
    first, _ = tasks.stages(parse_target("gfx1201"), Scale(1e11, elements, 32768))
    for each in first:
        if each.title.endswith("masked"):
            each.select(Noting(), Profile())
    assert [masks_every_tile(mask) and mask.numel() <= elements for mask in masks] == [True] * 2


@pytest.mark.parametrize("kind", ["masked", "query-masked"])
def test_a_sample_of_a_masked_call_is_checked(kind):
    case = resized(case_of(kind, 64), 3, 300, 400)
    inputs = make_inputs(case, DEVICE)
    validator = Validator(inputs, most_heads=2)
    assert validator.fault(case, native_sdpa(*inputs, case.mask(DEVICE)), "full") is None
    assert "error" in validator.fault(case, native_sdpa(*inputs), "full")


@pytest.mark.parametrize(("kind", "whole"), [("sol", False), ("sol", True), ("content", True)])
def test_sol_is_checked_against_its_own_blocks(kind, whole):
    case = resized(case_of(kind, 32), 3, 700, 700)
    inputs = make_inputs(case, DEVICE)
    out, validator = (
        Contender("ours", OURS, "full").bind(case, inputs)(),
        Validator(inputs, 2, whole),
    )
    assert validator.fault(case, out, "full") is None
    assert "error" in validator.fault(case, native_sdpa(*inputs), "full")


@pytest.mark.parametrize("kind", ["causal", "masked", "sol"])
def test_thresholds_are_timed_through_the_patch(kind, monkeypatch):
    replace_triton(monkeypatch)
    monkeypatch.setitem(sys.modules, "aiter", None)
    scale = Scale(1, 2**20, 128, 128, 128, budget_ms=1e-3)
    task = tasks.ThresholdTask(scale, kind, 64)
    with assume_target("gfx1201"), torch.no_grad():
        timed = Measurement(scale.small(task.cases[0]), task.contenders, Profile(), 1e-3)
        results = timed.run(JobContext(DEVICE))
    assert all(x.status == OK and len(x.rounds_ms) == 3 for x in results.values()), results
    assert results["op"].detail == "portable" and (timed.case.op, "triton") in call_counts()


def backward_tasks(arch, scale):
    first, _ = tasks.stages(parse_target(arch), scale, backward=True)
    return {each.title[len("tiles of ") :]: each for each in first if each.cases[0].backward}


def test_the_backward_is_tuned_only_on_request():
    scale = Scale(1e11, 2**26, 32768)
    found = backward_tasks("gfx1201", scale)
    assert len(found) == 12 and {"sage grad_q d64 masked", "sparse grad_kv d128"} < set(found)
    assert not any("grad" in x.title for x in tasks.stages(parse_target("gfx1201"), scale)[0])


@pytest.mark.parametrize("kind", ["sage grad_q d64", "sparse grad_kv d64"])
def test_backward_tiles_are_launched_and_a_wrong_one_loses(triton_backend, monkeypatch, kind):
    from torchattn_ops.common.backward import plan

    def spoiling(kernel, target, constants, tiles):
        if kind.split()[1] in kernel.name and tiles._asdict() == wrong.tiles[1]:
            constants = {**constants, "VISIBILITY": CAUSAL, "SEEN_BY": CAUSAL.transposed()}
        return launch(kernel, target, constants, tiles)

    scale = Scale(1, 2**20, 200, 64, 100, budget_ms=1e-3)
    task = backward_tasks(target_of(DEVICE).arch, scale)[kind]
    (wrong, sound), launch = task.contenders[:2], plan.tiled_launch
    monkeypatch.setattr(plan, "tiled_launch", spoiling)
    monkeypatch.setattr(timer, "time_ms", lambda call, *_: call() and 1.0)
    monkeypatch.setattr(timer, "LEAST_ROUNDS", 1)
    case = resized(task.cases[0], 1, 100, 100)
    results = Measurement(case, (wrong, sound), Profile(), 1e-3).run(JobContext(DEVICE))
    assert [x.status for x in results.values()] == [WRONG, OK], results
    args, options = case.arguments(make_inputs(case, DEVICE))
    with store.imposing(Profile(dict([sound.tiles]))):
        assert explain(case.op, *args, **options).backward.tiles == dict([sound.tiles])


class Sleeper(NamedTuple):
    contenders: tuple
    case: object = case_of("dense", 64)
    budget_ms: float = 1.0

    def run(self, job):
        for each in self.contenders:
            job.announce(each.name)
            time.sleep(1e3 if each.name == "stuck" else 0)
        return {each.name: timed(1.0) for each in self.contenders}


@pytest.mark.slow
def test_a_measurement_goes_on_without_a_contender_that_hangs():
    with Runner(torch.device("cpu"), tuple, timeout=2) as runner:
        entries = tuple(Contender(name, OURS) for name in ("a", "stuck", "b"))
        results = Session(runner, print).measure("sleep", Sleeper(entries))
    assert [each.status for each in results.values()] == [OK, HUNG, OK]


RIVAL = """
import os, torch
__version__ = "2.2.0"

def sageattn(q, k, v, tensor_layout, is_causal, **others):
    if q.shape[3] == 64:
        os.abort()
    return torch.nn.functional.scaled_dot_product_attention(q, k, v if q.shape[3] == 128 else -v)
"""


@pytest.mark.slow
def test_the_command_saves_a_profile_that_avoids_faulty_routes(tmp_path, monkeypatch, capsys):
    def stages(target, scale, backward):
        cases = case_of("dense", 128), case_of("dense", 32), case_of("dense", 64)
        return [[tasks.RouteTask(scale, case, target) for case in cases]]

    put_on_path(monkeypatch, tmp_path, "sageattention", RIVAL)
    monkeypatch.setenv("TORCHATTN_OPS_PROFILES", str(tmp_path / "new"))
    monkeypatch.setattr(command, "stages", stages)
    monkeypatch.setattr(command, "scale_for", lambda *_: Scale(1, 1, 8, 8, 8, budget_ms=1e-3))
    with assume_target("sm89"):
        assert main(["tune", "--jobs", "1"]) == 0
        [path] = (tmp_path / "new").iterdir()
        wrong, crashed = (explain("sage", *qkv(1, 1, 8, dim)) for dim in (32, 64))
    store.forget()
    assert (wrong.backend, crashed.backend, crashed.profile) == ("triton", "triton", str(path))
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
