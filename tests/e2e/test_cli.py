"""The bench and doctor commands."""

import itertools
import json
import math
import sys
import types
from statistics import median

import pytest
import torch
from support import DEVICE
from support.stand_ins import install_sageattention, put_on_path, replace_triton, run_in_torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchattn_ops import call_counts, ops, reference
from torchattn_ops.cli import main
from torchattn_ops.measure import contenders, timer
from torchattn_ops.measure.cases import Case, Sparsity, make_inputs
from torchattn_ops.measure.doctor.checks import CHECKS, ROUTE, Outcome, perform
from torchattn_ops.measure.validator import Validator
from torchattn_ops.reference import TOLERANCE
from torchattn_ops.testing import assume_target

CPU = torch.device("cpu")
QUICK = "bench --budget-ms 1 --device cpu"


@pytest.fixture(autouse=True)
def no_peers(monkeypatch):
    for name in ("sageattention", "comfy_kitchen", "sol_attn", "freetoken", "flash_mla"):
        monkeypatch.setitem(sys.modules, name, None)
    for name in ("fa3_fwd_interface", "flash_attn_interface"):
        monkeypatch.setitem(sys.modules, name, None)


@pytest.fixture
def bench(capsys):
    def run(options, status=0):
        assert main(f"{QUICK} {options} --json".split()) == status
        return json.loads(capsys.readouterr().out)["results"]

    return run


def test_bench_measures_every_op_beside_its_baseline(bench):
    rows = bench("--shape 2,600,64 --dsv4-shape 2,1 1,3 --tau 1")
    assert [(row["op"], row["name"], row["backend"]) for row in rows] == [
        ("sage", "SDPA", None),
        ("sage", "torchattn-ops", "torch"),
        ("sol", "SDPA", None),
        ("sol", "torchattn-ops", "torch"),
        *[("sparse_dsv4", "torch gather", None), ("sparse_dsv4", "torchattn-ops", "torch")] * 2,
    ]
    for base, ours in zip(rows[::2], rows[1::2], strict=True):
        assert base["error"] < 1e-5
        assert ours["error"] < (TOLERANCE["int8"] if ours["op"] == "sage" else 1e-5)
        ratios = [a / b for a, b in zip(base["rounds_ms"], ours["rounds_ms"], strict=True)]
        assert (ours["speedup"], ours["ms"]) == (median(ratios), median(ours["rounds_ms"]))
        assert ours["extra_bytes"] > 0
    assert [row["sdpa_kernel"] for row in rows] == ["flash", None] * 2 + [None] * 4
    assert rows[1]["error"] > 1e-3  # Sage quantises
    assert rows[3]["dense_error"] > 0.1  # Sol is lossy
    assert rows[0]["tops"] * rows[0]["ms"] == pytest.approx(4 * 2 * 600**2 * 64 / 1e9)


@pytest.mark.parametrize("options", ["--ops sage", "--ops sage --causal", "--ops sol --tau 1"])
def test_a_quadratic_baseline_is_timed_in_pieces(bench, monkeypatch, options):
    monkeypatch.setattr(contenders, "MOST_LOGITS", 700 * 64)
    with sdpa_kernel(SDPBackend.MATH):
        base, _ = bench(f"--shape 2,700,16 {options}")
    assert base["sdpa_kernel"] == "math, in pieces" and base["error"] < 1e-5
    assert base["extra_bytes"] < 700 * 700 * 4  # one head's logits


@pytest.mark.parametrize("value", [None, "1"])
def test_the_commands_name_sdpa_s_kernel_and_amd_s_variable(monkeypatch, capsys, value):
    name = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
    monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("torchattn_ops.measure.doctor.command.outcomes", lambda *_: [])
    for command, kernel in [
        (f"{QUICK} --ops sage --shape 1,64,32 --backend torch", "SDPA: math"),
        ("doctor --device cpu", "bf16, masked math"),
    ]:
        with assume_target("gfx1101"), sdpa_kernel(SDPBackend.MATH):
            main(command.split())
        report = " ".join(capsys.readouterr().out.replace(f"{name}:", name).split())
        assert kernel in report and f"{name} {value or 'not set'}" in report
        assert (f"only with {name}=1" in report) == (value is None)


def test_doctor_names_a_missing_piece(monkeypatch, capsys):
    monkeypatch.setattr("torchattn_ops.measure.doctor.command.outcomes", lambda *_: [])
    monkeypatch.setenv("CC", "no-such-compiler")
    with assume_target("gfx1201"):
        main(["doctor", "--device", "cpu"])
    missing = capsys.readouterr().out.partition("Missing for the GPU kernels")[2]
    assert "CC is 'no-such-compiler', which is no program; set it" in missing


@pytest.mark.parametrize(("arch", "minor"), [("gfx1101", 5), ("gfx1101", 6), ("gfx942", 5)])
def test_doctor_names_a_triton_that_is_slow_on_radeon(monkeypatch, capsys, arch, minor):
    pytest.importorskip("triton")
    monkeypatch.setattr("torchattn_ops.measure.doctor.command.outcomes", lambda *_: [])
    monkeypatch.setattr("torchattn_ops.core._compat.triton.release", lambda: (3, minor))
    with assume_target(arch):
        main(["doctor", "--device", "cpu"])
    assert ("Triton 3.6 or later" in capsys.readouterr().out) == ((arch, minor) == ("gfx1101", 5))


def test_bench_times_keep_content_masks_and_block_sparse(bench):
    options = "--keep 0.3 --grouping position content --padding 0 70"
    rows = bench(f"--ops sol block_sparse --shape 1,600,32 {options}")
    ours = [row for row in rows if row["role"] == "ours"]
    assert [(row["op"], row["grouping"], row["padding"]) for row in ours] == [
        *[("sol", way, padding) for way in ("position", "content") for padding in (0, 70)],
        *[("block_sparse", "position", padding) for padding in (0, 70)],
    ]
    for row in ours:
        assert row["keep"] == 0.3 and row["dense_error"] > 0.1
        assert row["error"] is None if row["grouping"] == "content" else row["error"] < 1e-5


def test_bench_prints_a_table_and_writes_json(tmp_path, capsys):
    options = "--ops sage --shape 1,300,32 --causal --precision full int8 --dtype bf16 --json"
    assert main([*f"{QUICK} {options}".split(), str(tmp_path / "out.json")]) == 0
    table = capsys.readouterr().out
    assert "1,300,32 causal" in table and "ours: torch int8" in table and "extra MiB" in table
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["environment"]["dtype"] == "bfloat16"
    assert all(row["error"] < TOLERANCE[row["precision"] or "full"] for row in report["results"])


@pytest.mark.parametrize("tau", [None, 0.5])
def test_sampled_errors_agree_with_the_whole_reference(tau):
    case = Case(
        "sol",
        (2, 1000, 32),
        inputs="clustered",
        dtype=torch.float32,
        sparsity=tau and Sparsity(tau),
    )
    inputs = make_inputs(case, CPU)
    whole = reference.sol(*inputs, tau=-1e9 if tau is None else tau)
    validator = Validator(inputs)
    assert validator.error(case, whole) < 1e-12
    assert validator.error(case, whole * 1.1) == pytest.approx(0.1)


def test_extra_memory_is_the_peak_beyond_the_output():
    def call():
        out = torch.empty(2**16, dtype=torch.uint8, device=DEVICE)
        for size in (2**18, 2**17):
            torch.empty(size, dtype=torch.uint8, device=DEVICE)
        return out

    assert timer.with_extra_bytes(call, DEVICE)[1] == 2**18


def test_peers_are_measured_and_their_failures_only_reported(bench, monkeypatch, tmp_path):
    install_sageattention(monkeypatch, 1)
    put_on_path(
        monkeypatch, tmp_path, "comfy_kitchen", "print('noise'); raise OSError('no libcuda')"
    )
    sol_attn = types.SimpleNamespace(sol_attn=lambda q, k, v, tau: q * torch.nan)
    monkeypatch.setitem(sys.modules, "sol_attn", sol_attn)
    rows = [row for row in bench("--shape 1,128,64 --tau 1") if row["role"] == "peer"]
    names = [row["name"].split()[0] for row in rows]
    assert names == ["sageattention", "comfy_kitchen", "comfy_kitchen", "sol_attn"]
    assert rows[0]["error"] < TOLERANCE["int8"]
    assert "no libcuda" in rows[1]["failure"] and "not finite" in rows[3]["failure"]
    assert all(row["role"] != "peer" for row in bench("--shape 1,128,64 --no-peers"))


def test_our_own_stand_in_is_no_peer(bench, monkeypatch):
    install_sageattention(monkeypatch, 2).__torchattn_ops_stand_in__ = True
    assert [row["role"] for row in bench("--ops sage --shape 1,64,64")] == ["baseline", "ours"]


def test_triton_is_measured_too_when_auto_takes_a_package(bench, monkeypatch):
    install_sageattention(monkeypatch, 2)
    replace_triton(monkeypatch)
    with assume_target("sm89"):
        rows = bench("--ops sage --shape 1,64,64 --dtype bf16 --no-peers")
    assert [row["backend"] for row in rows] == [None, "sageattention", "triton"]


def test_bench_fails_when_our_call_does(bench):
    _, row = bench("--ops sage --shape 1,64,64 --backend aiter", status=1)
    assert "gfx1201 only" in row["failure"] and row["ms"] is None


@pytest.mark.parametrize(
    "arguments",
    [
        "bench --shape 2,64",
        "bench --shape 2,64,64,casual",
        "bench --block-size 32",
        "bench --dsv4-shape 0,1",
        "bench --tau nan",
        "bench --keep 20",
        "bench --json no/such/folder.json",
        "bench --device cuda:99",
        "doctor --device tpu",
        "doctor --timeout 0",
    ],
)
def test_a_bad_option_is_named(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert f"argument {arguments.split()[1]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments", ["--shape 64,16000000,128", f"--shape 1,{10**30},1", "--dsv4-shape 100000,100000"]
)
def test_a_shape_that_cannot_fit_gets_one_line(arguments, capsys):
    assert main(["bench", *arguments.split()]) == 2
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and arguments in err and "smaller shape" in err


def test_the_shapes_that_fit_are_still_measured(bench, monkeypatch):
    for memory in (2**34, None):  # without an answer, it is the allocator that refuses
        monkeypatch.setattr(
            "torchattn_ops.measure.bench.command.memory_of", lambda _, memory=memory: memory
        )
        large, _, ours = bench("--ops sage --shape 6400,16000000,128 1,64,64", status=1)
        assert "do not fit" in large["failure"] and ours["ms"] > 0


def test_bench_times_the_host(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("torchattn_ops.measure.bench.host._WARM_UP", [130])
    monkeypatch.setattr("torchattn_ops.measure.bench.host._MEASURED", [131, 132])
    assert (
        main([*QUICK.split(), "--budget-ms", "0", "--host", "--json", str(tmp_path / "host.json")])
        == 0
    )
    report = json.loads((tmp_path / "host.json").read_text())
    rows, wall = report["results"], report["wall"]
    assert [(row["op"], row["shape"]) for row in wall] == [
        (op, [1, 2, 256, 128]) for op in ("sage", "sol")
    ]
    assert all(row["sdpa_us"] > 0 and row["patched_us"] > 0 and row["speedup"] > 0 for row in wall)
    assert all(row["repeated_us"] > 0 and row["new_length_us"] > 0 for row in rows)
    assert "through patch_sdpa" in capsys.readouterr().out
    in_a_row = 2 * 2 * (1 + timer.LEAST_ROUNDS)  # direct and patched, each turn after a warm-up
    ops = {"sage": 10 + in_a_row, "sol": 5 + in_a_row, "sparse_dsv4": 5}
    assert call_counts() == {(op, "torch"): count for op, count in ops.items()}


def test_bench_on_fp8_pages(bench):
    rows = bench("--dsv4-shape 2,1,3,40 --dsv4-pools floating fp8")
    assert [row["inputs"] for row in rows] == ["normal"] * 2 + ["fp8"] * 2
    assert all(row["error"] < 1e-5 for row in rows)
    assert rows[1]["tops"] == pytest.approx(4 * 2 * 3 * 168 * 512 / rows[1]["ms"] / 1e9)


def test_doctor_without_triton(monkeypatch, tmp_path, capsys):
    (tmp_path / "triton.py").write_text("raise ModuleNotFoundError(name='triton')")
    (tmp_path / "aiter.py").write_text("raise RuntimeError('no ROCm here')")
    monkeypatch.syspath_prepend(tmp_path)
    with assume_target("gfx1201"):
        assert main(["doctor", "--device", "cpu"]) == 0
    report = capsys.readouterr().out
    assert torch.__version__ in report and "gfx1201 (family: rdna4" in report
    assert "triton: Triton is not installed" in report
    assert "broken" in report and "no ROCm here" in report
    assert f"{len(CHECKS)} passed, 0 failed" in report


def test_doctor_aligns_its_columns(monkeypatch, capsys):
    results = [(name, x, Outcome("ok", "DETAIL")) for name in (ROUTE, "torch") for x in CHECKS]
    monkeypatch.setattr("torchattn_ops.measure.doctor.command.outcomes", lambda *_: results)
    main(["doctor", "--device", "cpu"])
    for section in capsys.readouterr().out.split("Self-test of torch"):
        assert len({x.index("DETAIL") for x in section.splitlines() if "DETAIL" in x}) == 1


def test_doctor_goes_on_after_an_abort(monkeypatch, tmp_path, capsys):
    source = """
import os, resource, torch
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def gfx1201_sage_attention(query, key, value):
    os.write(2, b"Assertion failed in the compiler")
    os.abort()
def gfx1201_sol_attention(query, key, value, **options):
    heads_first = (x.float().transpose(1, 2) for x in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first).transpose(1, 2).bfloat16()
"""
    pytest.importorskip("resource")
    (tmp_path / "aiter.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with assume_target("gfx1201"):
        assert main(["doctor", "--device", "cpu", "--backend", "aiter"]) == 1
    report = capsys.readouterr().out
    assert "SIGABRT" in report and "Assertion failed in the compiler" in report
    assert "ok      sol, uniform blocks" in report and "1 passed, 1 failed" in report


@pytest.mark.parametrize(("factor", "status"), [(1, "ok"), (1.02, "FAILED"), (torch.nan, "FAILED")])
def test_a_wrong_result_fails_its_check(monkeypatch, factor, status):
    replace_triton(monkeypatch, run=lambda *args: run_in_torch(*args) * factor)
    assert perform("triton", CHECKS[0], CPU).status == status


def test_a_race_that_spoils_one_call_in_fifty_fails_its_check(monkeypatch):
    calls, sage = itertools.count(1), ops.sage

    def racy(*args, **kwargs):
        out = sage(*args, **kwargs)
        out.view(torch.int16)[0, 0, 0, 0] ^= next(calls) % 50 == 0  # far within the tolerance
        return out

    monkeypatch.setattr("torchattn_ops.measure.doctor.checks._REPEAT_SECONDS", math.inf)
    monkeypatch.setattr("torchattn_ops.measure.doctor.checks._MOST_REPEATS", 99)
    status, detail = perform("torch", CHECKS[0], DEVICE)
    assert status == "ok" and "100 calls alike" in detail
    monkeypatch.setattr(ops, "sage", racy)
    status, detail = perform("torch", CHECKS[0], DEVICE)
    assert status == "FAILED" and "2 of 99 repeats gave other bits" in detail


@pytest.mark.parametrize("spoilt", ["q", "k", "v", "attn_sink"])
def test_a_wrong_gradient_fails_its_check(monkeypatch, spoilt):
    def faulty(*args, **kwargs):
        args, at = list(args), {"q": 0, "k": 1, "v": 2, "attn_sink": 4}[spoilt]
        (x := args[at].clone()).register_hook(lambda grad: grad * (1.1 if at == 4 else 1.02))
        return sage(*args[:at], x, *args[at + 1 :], **kwargs)

    [check], sage = [x for x in CHECKS if x.title == "gradients, window, sink"], ops.sage
    monkeypatch.setattr(ops, "sage", faulty)
    status, detail = perform("torch", check, DEVICE)
    assert status == "FAILED" and detail.startswith(f"{spoilt}'s gradient")
