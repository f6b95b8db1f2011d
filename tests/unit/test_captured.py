"""Capturing a model's activations, and the benchmark on them and on sharp inputs."""

import json
import runpy
import shutil
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from support import ROOT
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchattn_ops import ArgumentError, capture_activations, reference
from torchattn_ops.cli import main
from torchattn_ops.core import cache
from torchattn_ops.measure import activations, contenders
from torchattn_ops.measure.bench import host, record
from torchattn_ops.measure.bench.measurement import Row
from torchattn_ops.measure.cases import Case, make_inputs
from torchattn_ops.sdpa import native_sdpa

QUICK = "bench --budget-ms 1 --device cpu"
CPU = torch.device("cpu")


def qkv(tokens=40, heads=4, kv_heads=4):
    return [torch.randn(2, n, tokens, 16).bfloat16() for n in (heads, kv_heads, kv_heads)]


def saved(path, tokens=40, **changes):
    torch.save(dict(zip("qkv", qkv(tokens, 2, 1), strict=True)) | changes, path)
    return path


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.pt"


@pytest.fixture
def ours(capsys):
    def run(options):
        assert main(f"{QUICK} {options} --json".split()) == 0
        run.rows = json.loads(capsys.readouterr().out)["results"]
        return [row for row in run.rows if row["role"] == "ours"]

    return run


def test_each_call_gives_the_next_head_with_its_own_keys(file):
    layers, options = [qkv(kv_heads=2) for _ in range(5)], {"is_causal": True, "scale": 0.1}
    with capture_activations(file):
        for layer in layers:
            out = F.scaled_dot_product_attention(*layer, enable_gqa=True, **options)
    assert F.scaled_dot_product_attention is native_sdpa and list(file.parent.iterdir()) == [file]
    assert out.equal(native_sdpa(*layer, enable_gqa=True, **options))
    found = torch.load(file, weights_only=True)
    assert (found["format"], found["is_causal"], found["scale"]) == (1, True, 0.1)
    out = reference.sage(*(found[name] for name in "qkv"), **options)
    for number, layer in enumerate(layers):
        torch.testing.assert_close(out[0, number], reference.sage(*layer, **options)[0, number % 4])


def test_a_few_heads_are_drawn_from_the_whole_run(file):
    with capture_activations(file, heads=8):
        for number in range(100):
            F.scaled_dot_product_attention(*[torch.full((3, 16), float(number))] * 3)
    numbers = torch.load(file, weights_only=True)["q"][0, :, 0, 0].tolist()
    assert numbers == sorted(set(numbers)) and len(numbers) == 8 and numbers[0] < 50 < numbers[-1]


def test_only_the_main_self_attention_is_saved(file):
    (q, k, v), causal = qkv(), torch.ones(40, 40, dtype=torch.bool).tril()
    with pytest.warns(UserWarning, match="leaves out 1 others"), capture_activations(file):
        F.scaled_dot_product_attention(*qkv(8))
        F.scaled_dot_product_attention(q[:, :, :1], k, v)
        F.scaled_dot_product_attention(q, k, v, causal[20:21])
        F.scaled_dot_product_attention(q, k, v, causal)
        F.scaled_dot_product_attention(q, k, v, causal.bfloat16().log())
    found = torch.load(file, weights_only=True)
    assert found["is_causal"] and found["q"].equal(q[:1, :2])


def test_a_failed_capture_leaves_the_old_file(file):
    old = saved(file).read_bytes()
    with pytest.raises(RuntimeError, match="saw no call"), capture_activations(file):
        pass
    with pytest.raises(RuntimeError, match="1 with padding"), capture_activations(file):
        F.scaled_dot_product_attention(*qkv(), torch.arange(40)[None] < 30)
    with pytest.raises(ZeroDivisionError), capture_activations(file):
        F.scaled_dot_product_attention(*qkv()).sum().item() / 0
    for path, heads in ((file / "x.pt", 1), (file.parent, 1), (file, 0)):
        with pytest.raises(ArgumentError), capture_activations(path, heads):
            pass
    assert file.read_bytes() == old and F.scaled_dot_product_attention is native_sdpa


def test_the_most_work_counts_the_heads(file):
    with pytest.warns(UserWarning, match="with 40 tokens"), capture_activations(saved(file)):
        F.scaled_dot_product_attention(*qkv(40, 8, 8))
        F.scaled_dot_product_attention(*qkv(80, 1, 1))


def test_no_other_file_is_overwritten(file, capsys):
    torch.save({"weight": torch.ones(3)}, file)
    with pytest.raises(ArgumentError, match="no capture"), capture_activations(file):
        F.scaled_dot_product_attention(*qkv())
    assert "weight" in torch.load(file, weights_only=True)
    old = saved(file).read_bytes()
    for flag in ("--activations", "--record"):
        assert main(f"{QUICK} {flag} {file} --json {file.parent}/./{file.name}".split()) == 2
        assert "would overwrite" in capsys.readouterr().err
    assert file.read_bytes() == old


def test_heads_and_tokens_are_repeated(file):
    found = activations.load(saved(file), torch.float32)
    for op in ("sage", "sol"):
        case = Case(op, (3, 100, 16), inputs="captured", batch=2, activations=found)
        for made, own in zip(make_inputs(case, CPU), found.qkv, strict=True):
            expected = own.repeat(1, 2, 3, 1)[:, :3, :100]
            assert made.is_contiguous()
            assert made.equal(expected if op == "sage" else expected.transpose(1, 2))


def test_a_models_activations_are_timed_beside_random_ones(file, ours):
    layer = torch.nn.TransformerEncoderLayer(32, 2, 8, dropout=0, batch_first=True)
    with capture_activations(file):
        layer(layer(torch.randn(1, 70, 32)))
    rows = ours(f"--activations {file} --tau 1 --no-peers")
    assert [row["op"] for row in rows] == ["sage", "sol"] and len(ours.rows) == 4
    for row in rows:
        assert (row["shape"], row["activations"], row["scale"]) == ([2, 70, 16], "model.pt", None)
        assert min(row["speedup"], row["over_random"], row["random_speedup"]) > 0
        assert row["promoted"] == 0


def test_everyone_gets_the_files_scale_or_refuses(file, ours, monkeypatch):
    monkeypatch.setitem(sys.modules, "sageattention", types.SimpleNamespace())
    monkeypatch.setattr(contenders, "MOST_LOGITS", 100 * 64)
    options = "--ops sage sol block_sparse --tau 0 --precision full --peers sageattention"
    with sdpa_kernel(SDPBackend.MATH):
        ours(f"--activations {saved(file, 300, scale=0.6)} {options}")
    for row in ours.rows:
        assert row["scale"] == 0.6
        assert row["refused"] if row["role"] == "peer" else row["error"] < 1e-5


def test_the_table_and_the_record_have_the_three_figures(file, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TORCHATTN_OPS_PROMOTE_ABOVE", "0")
    options = f"--lengths 90 --heads 3 --precision int8 --no-peers --record {tmp_path / 'r.json'}"
    assert main(f"{QUICK} --activations {saved(file, is_causal=True)} {options}".split()) == 0
    table, whole = capsys.readouterr().out, record.read(tmp_path / "r.json")
    assert "vs random" in table and "100.0%" in table and str(tmp_path) not in json.dumps(whole)
    _, row = whole["rows"]
    assert row["case"] == "sage 2,3,90,16 causal model.pt float32"
    assert row["promoted"] == 1 and row["speedup"] and row["over_random"]


def test_sharp_inputs(ours):
    case = Case("sage", (1, 70, 16), inputs="sharp")
    pairs = zip(make_inputs(case, CPU), make_inputs(case.on_random(), CPU), (3, 3, 1), strict=True)
    assert all(sharp.equal(normal * factor) for sharp, normal, factor in pairs)
    [row] = ours("--ops sage --inputs sharp --shape 1,70,16 --precision int8 --no-peers")
    assert row["over_random"] > 0 and 0 <= row["promoted"] <= 1


@pytest.mark.kernel
def test_the_portable_kernels_are_recorded_apart(triton_backend, tmp_path, monkeypatch):
    path = tmp_path / "r.json"
    options = f"--ops sage --shape 1,64,64 --dtype bf16 --backend triton --no-peers --record {path}"
    for value in "01":
        monkeypatch.setenv("TORCHATTN_OPS_PORTABLE", value)
        assert main(f"bench --budget-ms 0 {options}".split()) == 0
    assert [x["contender"] for x in record.read(path)["rows"]] == ["SDPA", "ours", "ours portable"]


@pytest.mark.parametrize(
    ("spoil", "options", "fix"),
    [
        (lambda x: x.unlink(), "", "check the path"),
        (lambda x: x.write_bytes(x.read_bytes()[:-99]), "", "cut short"),
        (lambda x: x.write_text("q,k,v"), "", "capture_activations"),
        (lambda x: torch.save(torch.nn.ReLU(), x), "", "capture_activations"),
        (lambda x: torch.save(qkv(), x), "", "not a dict"),
        (lambda x: saved(x, format=2), "", "upgrade"),
        (lambda x: saved(x, format="pt"), "", "unknown format"),
        (lambda x: saved(x, v=None), "", "tensor 'v'"),
        (lambda x: saved(x, q=torch.zeros(2, 40, 16)), "", "[B, H, T, D]"),
        (lambda x: saved(x, q=torch.zeros(2, 2, 41, 16)), "", "[B, H, T, D]"),
        (lambda x: saved(x, 0), "", "not empty"),
        (lambda x: saved(x, 1), "", "more heads than tokens"),
        (lambda x: saved(x, q=torch.full((2, 2, 40, 16), 1e6)), "--dtype fp16", "not finite"),
        (lambda x: saved(x, is_causal="no"), "", "True or False"),
        (lambda x: saved(x, scale="0.1"), "", "finite number"),
        (lambda x: saved(x, is_causal=True), "--ops sol", "--ops sage"),
        (saved, "--shape 1,64,64", "drop --shape"),
        (saved, "--ops sparse_dsv4", "drop it"),
        (saved, "elsewhere/model.pt", "rename"),
    ],
)
def test_a_bad_file_gets_one_line(file, capsys, spoil, options, fix):
    spoil(saved(file))
    assert main(f"{QUICK} --activations {file} {options}".split()) == 2
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and "--activations" in err and fix in err


def test_recorded_rows_reach_both_pages(tmp_path):
    shutil.copy(ROOT / "README.md", tmp_path)
    (docs := tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "docs" / "performance.md", docs)
    found = activations.Activations("smollm2.pt", (), True, None)
    case = Case("sage", (24, 32768, 64), True, "captured", activations=found)
    figures = {"ms": 1.0, "random_speedup": 2.0, "over_random": 0.5, "promoted": 0.25}
    rows = [
        Row(case, "", "ours", precision="int8", portable=portable, speedup=speed, **figures)
        for portable, speed in ((False, 1.1), (True, 0.9))
    ]
    run = {"environment": {"device": "a GPU", "arch": "sm90", "torch": "2.11", "triton": "3.6.0"}}
    record.merge(docs / "measurements.json", run, list(record.from_rows(rows)))
    runpy.run_path(str(ROOT / "scripts" / "make_tables.py"))["main"](["--root", str(tmp_path)])
    page = (docs / "performance.md").read_text(encoding="utf-8")
    assert "causal | `int8` | 25.0% | 1.10 | 2.00 | 0.50 | 0.90 | 2.00 | 0.50 |" in page
    assert "| SmolLM2 |  |  | 1.10 | 2.00 |" in (tmp_path / "README.md").read_text(encoding="utf-8")


def test_the_hosts_new_lengths_are_new_in_every_run(monkeypatch):
    monkeypatch.setattr(host, "_WARM_UP", [])
    monkeypatch.setattr(host, "_MEASURED", [131])
    cache.keep("an earlier run's plan", True)
    host.host_rows(CPU, torch.float32)
    assert cache.find("an earlier run's plan") is None
