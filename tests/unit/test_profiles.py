"""What a saved profile changes, and what happens to one that cannot be used."""

import json
import os
import shutil
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, qkv
from support.stand_ins import install_aiter, replace_triton

import torchattn_ops
from torchattn_ops import FallbackWarning, call_counts, explain, patch_sdpa
from torchattn_ops.cli import main
from torchattn_ops.core.backends import SM90
from torchattn_ops.core.target import parse_target
from torchattn_ops.core.tuning import store
from torchattn_ops.core.tuning.profile import Setup, Unusable, from_json, to_json
from torchattn_ops.sdpa import function, speed
from torchattn_ops.sdpa.call import SdpaCall
from torchattn_ops.sdpa.choice import choose_op
from torchattn_ops.sdpa.policy import make_policy
from torchattn_ops.sdpa.refusal import CallContext
from torchattn_ops.testing import assume_target

pytestmark = pytest.mark.filterwarnings("error::torchattn_ops.FallbackWarning")
SAVED = ROOT / "tests" / "data" / "profile-1.json"  # by `tune`, on an H100
SAVED_2 = SAVED.with_name("profile-2.json")  # by release 0.2.0
DENSE = "sage int8_fp8 d128"
OURS_WHEN_LONG = {DENSE: [{"work": 0, "use": "aiter"}, {"work": 16 * 16 * 128, "use": "portable"}]}


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Writes a profile for gfx1201, which is assumed, and gives its path."""

    def write(change=lambda text: text, **entries):
        setup = store.setup_of(target)
        whole = {"format": 3, "made_for": setup._asdict(), "tiles": {}, "routes": {}, "sdpa": {}}
        path = tmp_path / store.file_name(setup)
        store.write(path, change(json.dumps(whole | entries)))
        return path

    monkeypatch.setenv("TORCHATTN_OPS_PROFILES", str(tmp_path))
    monkeypatch.setitem(sys.modules, "aiter", None)
    with assume_target("gfx1201") as target:
        yield write
    store.forget()


@pytest.fixture
def rivals(save, monkeypatch):
    replace_triton(monkeypatch)
    install_aiter(monkeypatch)


def backend_at(tokens, **options):
    inputs = qkv(1, 1, tokens, 128)
    torchattn_ops.reset_call_counts()
    torchattn_ops.sage(*inputs, **options)
    [(_, backend)] = call_counts()
    assert explain("sage", *inputs, **options).backend == backend
    return backend


def test_the_route_follows_the_work(save, rivals):
    assert (backend_at(15), backend_at(16)) == ("aiter", "aiter")
    path = save(routes=OURS_WHEN_LONG)
    assert (backend_at(15), backend_at(16)) == ("aiter", "triton")
    assert backend_at(16, backend="aiter") == "aiter"
    route = explain("sage", *qkv(1, 1, 16, 128))
    assert route.profile == str(path) and "the profile" in route.refused["aiter"]


def test_a_route_that_refuses_the_call_is_passed_over(save, rivals):
    save(routes={DENSE: [{"work": 0, "use": "aiter"}]})
    assert backend_at(16, attn_mask=torch.ones(16, 16, device=qkv(1)[0].device) > 0) == "triton"


def test_it_is_for_one_chip_and_can_be_turned_off(save, rivals, monkeypatch):
    save(routes=OURS_WHEN_LONG)
    with assume_target("gfx1200"):
        assert explain("sage", *qkv(1, 1, 16, 128)).profile is None
    monkeypatch.setenv("TORCHATTN_OPS_PROFILES", "0")
    assert backend_at(16) == "aiter"


def test_the_kernel_is_launched_with_its_tiles(triton_backend, save, monkeypatch):
    from torchattn_ops.common import attention
    from torchattn_ops.common.tiles import attention_offer

    offer = attention_offer(
        "sage", parse_target("gfx1201"), "int8", torch.bfloat16, width=64, causal=False,
        masked=False,
    )  # fmt: skip
    launch, launched = attention.tiled_launch, []

    def noting(kernel, target, constants, tiles, *rest, **named):
        if constants["FMT"].quantised:  # and not the launch for promoted queries
            launched.append(tiles)
        return launch(kernel, target, constants, tiles, *rest, **named)

    monkeypatch.setattr(attention, "tiled_launch", noting)
    inputs = qkv(1, 1, 100, 64)
    for tiles in offer.choices:
        save(tiles={offer.kind: tiles._asdict()})
        triton_backend.check("sage", *inputs, precision="int8")
        assert launched.pop() == tiles
        assert explain("sage", *inputs, precision="int8").tiles == tiles._asdict()
    save(tiles={offer.kind: tiles._replace(stages=4)._asdict()})  # it would crash the compiler
    with pytest.warns(FallbackWarning, match="do not offer"):
        torchattn_ops.sage(*inputs, precision="int8")
    assert launched == [offer.choices[0]]


def attend(q, k):
    return F.scaled_dot_product_attention(q, k, k)


def replaced(queries, keys, function=attend):
    q, k = qkv(1, 1, queries, 64)[0], qkv(1, 1, keys, 64)[0]
    torchattn_ops.reset_call_counts()
    with patch_sdpa():
        function(q, k)
    return call_counts() == {("sage", "triton"): 1}


def test_the_patch_follows_its_thresholds(save, rivals, monkeypatch):
    for module in (speed, function):
        monkeypatch.setattr(module, "SLIGHT_WORK", 1)
    monkeypatch.setitem(speed.GAINS, "rdna4", {"dense": speed.Gain(300, 300, 0)})
    gains = {"route": "portable", "op": {"queries": 300, "keys": 100, "work": 0}}
    save(sdpa={"dense d64": gains})
    assert replaced(400, 400) and replaced(600, 256)
    assert not replaced(399, 400) and not replaced(300, 900)
    save(sdpa={"dense d64": gains | {"op": None}})
    assert not replaced(400, 400)
    save(sdpa={"dense d64": {"route": "aiter", "op": None}})  # timed on a route that is gone
    assert replaced(400, 400)


def masked(rows):
    def function(q, k):
        mask = q.new_ones(rows, k.shape[2], dtype=torch.bool)
        return F.scaled_dot_product_attention(q, k, k, mask)

    return function


def test_its_masked_row_speaks_of_key_masks(save, rivals, monkeypatch):
    for module in (speed, function):
        monkeypatch.setattr(module, "SLIGHT_WORK", 1)
    monkeypatch.setitem(speed.GAINS, "rdna4", {"query-masked": speed.Gain(500, 500, 0)})
    gains = {"route": "portable", "op": {"queries": 150, "keys": 150, "work": 0}}
    save(sdpa={"masked d64": gains})
    assert replaced(400, 400, masked(1))
    assert not replaced(400, 400, masked(400)) and replaced(500, 500, masked(500))
    save(sdpa={"masked d64": gains | {"op": None}})
    assert not replaced(500, 500, masked(1)) and not replaced(500, 500, masked(500))


@pytest.mark.parametrize(("mask", "gains"), [("key-masked", True), ("query-masked", False)])
def test_a_hopper_profile_that_timed_masks_on_the_portable_kernel(monkeypatch, mask, gains):
    replace_triton(monkeypatch)
    monkeypatch.setattr(SM90, "refusal", lambda call, target, _: call.sm90_refusal(target))
    setup = Setup(**json.loads(SAVED.read_text())["made_for"], kernels=None)
    profile = from_json(SAVED.read_bytes(), setup)
    assert profile.sdpa["masked d128"][:2] == ("portable", {"op": None, "full": None})
    q = torch.empty(1, 12, 32760, 128, dtype=torch.bfloat16, device="meta")
    call = SdpaCall(q, q, q, q.new_empty(1 if mask == "key-masked" else 32760, 32760))
    # Its routes send short calls to the portable kernel, whose row must not decide for long ones.
    monkeypatch.setitem(speed.GAINS, "hopper, portable kernels", {})
    with assume_target("sm90"), store.imposing(profile):
        assert (choose_op(make_policy(), call, CallContext(fused=True)).op is not None) == gains


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_call_follows_its_thresholds_and_not_its_old_timings(
    save, rivals, monkeypatch, dynamic
):
    for module in (speed, function):
        monkeypatch.setattr(module, "SLIGHT_WORK", 1)
    crossing = {"queries": 300, "keys": 300, "work": 0}
    timings = json.loads(SAVED_2.read_text())["sdpa"]["dense d128"]["timings"]
    save(format=2, sdpa={"dense d64": {"route": "portable", "op": crossing, "timings": timings}})
    torch.compiler.reset()
    compiled = torch.compile(attend, backend="eager", fullgraph=True, dynamic=dynamic)
    assert [replaced(n, 700, compiled) for n in (390, 590)] == [False, True]


UNUSABLE = {
    "is stale: it is for torch": lambda text: text.replace(f'"{torch.__version__}"', '"2.9.0"'),
    "is stale: it is for triton": lambda text: text.replace('"triton": "', '"triton": "1'),
    "is newer": lambda text: text.replace('"format": 3', '"format": 4'),
    "is stale: it is for kernels": lambda text: text.replace(store.kernels_digest(), "0" * 12),
    "is damaged: Expecting": lambda text: text[:-1],
    "format must be from 1 to 3": lambda text: "[]",
    "use must be one of": lambda text: text.replace("portable", "torch"),
    "work must be a number": lambda text: text.replace('"work": 0', '"work": NaN'),
    "has no 'sdpa'": lambda text: text.replace(', "sdpa": {}', ""),
    "given twice": lambda text: text.replace('"sdpa"', '"tiles"'),
}


@pytest.mark.parametrize("reason", UNUSABLE)
def test_one_that_cannot_be_used_is_passed_over_with_one_warning(save, rivals, reason):
    path = save(UNUSABLE[reason], routes=OURS_WHEN_LONG)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert (backend_at(16), backend_at(17)) == ("aiter", "aiter")
    [message] = [str(each.message) for each in caught if each.category is FallbackWarning]
    assert str(path) in message and reason in message and "torchattn-ops tune" in message


def test_after_an_upgrade_the_old_file_is_reported(save, rivals, monkeypatch):
    save(routes=OURS_WHEN_LONG)
    monkeypatch.setattr(store, "_triton_version", lambda: "9.0.0")
    with pytest.warns(FallbackWarning, match="is stale"):
        assert backend_at(16) == "aiter"
    save(routes=OURS_WHEN_LONG)  # beside the old one, which another environment may still use
    assert backend_at(16) == "triton"


def test_doctor_shows_it(save, monkeypatch, capsys):
    def line():
        main(["doctor", "--device", "cpu"])
        return next(x for x in capsys.readouterr().out.splitlines() if x.startswith("  profile"))

    monkeypatch.setattr("torchattn_ops.measure.doctor.command.outcomes", lambda *_: [])
    assert "`torchattn-ops tune` makes one" in line()
    assert f"{save(routes=OURS_WHEN_LONG)} (tiles: 0, routes: 1" in line()
    save(UNUSABLE["is newer"])
    assert "passed over" in line()


def test_a_failed_write_leaves_the_old_file(save, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = save(routes=OURS_WHEN_LONG)
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        save()
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before


@pytest.mark.parametrize("path", [SAVED, SAVED_2], ids=lambda path: path.stem)
def test_an_older_format_opens_whole_but_for_its_timings(path):
    saved = json.loads(path.read_text())
    setup = Setup(**{"kernels": None} | saved["made_for"])
    profile = from_json(path.read_bytes(), setup)
    assert profile.tiles and profile.routes and profile.sdpa
    assert saved["sdpa"]["dense d128"].pop("timings")
    written = to_json(profile, setup, saved["record"])
    assert json.loads(written) == saved | {"format": 3, "made_for": setup._asdict()}
    assert vars(from_json(written.encode(), setup)) == vars(profile)
    with pytest.raises(Unusable, match=f"is stale: it is for kernels {setup.kernels!r}"):
        from_json(path.read_bytes(), setup._replace(kernels=store.kernels_digest()))


def test_every_pattern_of_the_digest_finds_source():
    assert all(any((ROOT / "torchattn_ops").glob(pattern)) for pattern in store._KERNEL_SOURCES)


@pytest.mark.parametrize(
    ("name", "edit", "is_stale"),
    [
        ("common/tiles.py", lambda text: text.replace(b"keys=64", b"keys=32"), True),
        ("common/device/softmax.py", lambda text: text.replace(b"exp2", b"exp"), True),
        ("common/tiles.py", lambda text: text.replace(b"\n", b"\r\n"), False),
        ("cli/doctor.py", lambda text: b"", False),
    ],
)
def test_only_other_kernels_change_the_digest(tmp_path, name, edit, is_stale):
    package = shutil.copytree(ROOT / "torchattn_ops", tmp_path / "copy")
    (package / name).write_bytes(edit((package / name).read_bytes()))
    assert (store.kernels_digest(package) != store.kernels_digest()) == is_stale
