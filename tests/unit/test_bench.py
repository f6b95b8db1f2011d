"""bench's turns, its masks and batches, how it calls the peers, and what it records."""

import json
import runpy
import shutil
import sys
import types
import weakref
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import ROOT
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from torchattn_ops.cli import main
from torchattn_ops.core.checks import PRECISIONS
from torchattn_ops.measure import contenders, timer
from torchattn_ops.measure.bench import peer_calls, record
from torchattn_ops.measure.bench.measurement import BoundCalls, Entry, Row
from torchattn_ops.measure.cases import Case, Padding, Sparsity, make_inputs
from torchattn_ops.measure.contenders import Contender
from torchattn_ops.measure.validator import Validator
from torchattn_ops.testing import assume_target

QUICK = "bench --budget-ms 1 --device cpu"


@pytest.fixture
def bench(capsys):
    def run(options):
        assert main(f"{QUICK} {options} --json".split()) == 0
        return json.loads(capsys.readouterr().out)["results"]

    return run


def of_role(rows, role):
    return [row for row in rows if row["role"] == role]


def play(costs, budget_ms):
    """The times and the turns of contenders whose calls take `costs` milliseconds."""
    log = []

    def turn(who, calls):
        log.append((who, calls))
        return costs[who]

    return timer.take_turns(list(costs), turn, budget_ms), log[len(costs) :]


def test_each_round_has_everyone_once_in_an_order_that_varies_and_repeats():
    costs = {"a": 1.0, "b": 2.0, "c": 0.1, "d": 5.0}
    times, log = play(costs, 100)
    assert times == {who: [ms] * timer.MOST_ROUNDS for who, ms in costs.items()}
    orders = ["".join(who for who, _ in log[i : i + 4]) for i in range(0, len(log), 4)]
    assert all(sorted(order) == list(costs) for order in orders) and len(set(orders)) > 4
    assert play(costs, 100)[1] == log
    for who, ms in costs.items():
        assert 80 <= sum(calls * ms for each, calls in log if each == who) <= 100


def test_a_long_call_is_made_a_few_times():
    _, log = play({"long": 150.0, "short": 10.0}, 100)
    assert Counter(log) == {("long", 1): 3, ("short", 3): 3}


def test_a_ratio_is_taken_within_each_round():
    assert timer.speed_over([1, 2, 4], [2, 100, 8]) == 2  # the medians' ratio is 4
    assert timer.speed_over([1], []) is None


@pytest.mark.parametrize(("room", "binds"), [(3, 3), (2, 10)])
def test_contenders_are_bound_together_only_if_they_fit(room, binds):
    alive, bound = weakref.WeakSet(), []

    def bind(case, inputs):
        bound.append(None)
        if len(alive) >= room:
            raise torch.OutOfMemoryError
        alive.add(scratch := torch.zeros(1))
        return lambda: scratch

    calls, case = BoundCalls(lambda _: (), graph_replay=False), Case("sage", (1, 1, 1))
    for who in [Entry(Contender(name, "peer", bind_peer=bind), case) for name in "abc"] * 3:
        assert calls.use(who, lambda call: call.attend()) == 0
    assert (len(bound), len(alive)) == (binds, 3 if room == 3 else 1)


def test_every_precision_and_mask_takes_the_same_turns(bench):
    options = f"--precision {' '.join(PRECISIONS)} --padding 40 --padding-at end middle"
    rows = bench(f"--ops sage --shape 2,1,100,256 1,100,32,causal {options} --no-peers")
    assert [(row["batch"], row["causal"], row["padding_at"], row["precision"]) for row in rows] == [
        (*case, at, precision)
        for case in [(2, False), (1, True)]
        for at in (None, "end", "middle")
        for precision in (None, *PRECISIONS)
    ]
    for row in rows:
        assert row["error"] < (1e-5 if row["precision"] in (None, "full") else 0.1)
        assert (row["over_unmasked"] is None) == (row["padding"] is None)
    plain, sdpa, masked = (
        rows[i]["rounds_ms"] for i in (1, *(len(PRECISIONS) + j for j in (1, 2)))
    )
    assert rows[len(PRECISIONS) + 2]["speedup"] == timer.speed_over(masked, sdpa)
    assert rows[len(PRECISIONS) + 2]["over_unmasked"] == timer.speed_over(masked, plain)
    assert rows[0]["tops"] * rows[0]["ms"] == pytest.approx(4 * 2 * 100**2 * 256 / 1e9)


@pytest.mark.parametrize(
    ("padding", "shown"),
    [(Padding(2), "111100"), (Padding(2, "middle"), "110011"), (Padding(9, "middle"), "100000")],
)
def test_where_the_padding_lies(padding, shown):
    assert padding.mask(6, "cpu").flatten().tolist() == [digit == "1" for digit in shown]


def test_a_baseline_in_pieces_takes_the_mask(bench, monkeypatch):
    monkeypatch.setattr(contenders, "MOST_LOGITS", 100 * 64)
    with sdpa_kernel(SDPBackend.MATH):
        rows = bench("--ops sage --shape 2,2,100,16 2,100,16,causal --padding 30 --no-peers")
    for row in of_role(rows, "baseline"):
        assert row["sdpa_kernel"] == "math, in pieces" and row["error"] < 1e-5


def test_the_sparse_ops_take_a_batch_and_padding_in_the_middle(bench):
    options = "--keep 0.5 --block-size 64 128 --padding 70 --padding-at middle --no-peers"
    rows = of_role(bench(f"--ops sol block_sparse --shape 2,2,500,16 {options}"), "ours")
    assert [row["block_size"] for row in rows] == [64, 64, 128]
    assert all(row["error"] < 1e-5 < row["dense_error"] and row["speedup"] for row in rows)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--padding-at middle", "--padding 440"),
        ("--peers fa3 --no-peers", "--no-peers"),
        ("--ops sol --shape 1,64,64,causal", "--ops sage"),
    ],
)
def test_options_that_conflict_get_one_line(arguments, named, capsys):
    assert main(f"{QUICK} {arguments}".split()) == 2
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and named in err


def flash_attn_func(q, k, v, *, causal, q_descale=None, k_descale=None, v_descale=None):
    """FlashAttention 3's contract: [B, T, H, D], and for FP8 a factor for each batch and head."""

    def restored(x, descale):
        assert x.stride(3) == 1 and (x.dtype == torch.float8_e4m3fn) == (descale is not None)
        if descale is not None:
            assert descale.dtype == torch.float32 and descale.shape == (len(x), x.shape[2])
            x = x.float() * descale[:, None, :, None]
        return x.transpose(1, 2)

    assert not causal or q.shape == k.shape
    q, k, v = restored(q, q_descale), restored(k, k_descale), restored(v, v_descale)
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2)


@pytest.fixture
def install_fa3(monkeypatch):
    def install(function, name="fa3_fwd_interface"):
        for each in ("fa3_fwd_interface", "flash_attn_interface"):
            module = types.SimpleNamespace(flash_attn_func=function) if each == name else None
            monkeypatch.setitem(sys.modules, each, module)

    monkeypatch.setattr(peer_calls, "compiled", lambda function: function)
    return install


@pytest.mark.parametrize("module", ["fa3_fwd_interface", "flash_attn_interface"])
def test_flash_attention_3_is_exact_and_fp8_or_says_why_not(bench, install_fa3, module):
    install_fa3(flash_attn_func, module)
    options = "--padding 9 --padding-at end middle --peers fa3"
    rows = bench(f"--ops sage --shape 2,3,50,16 3,50,16,causal {options}")
    peers = of_role(rows, "peer")
    for ours, exact, fp8 in zip(of_role(rows, "ours"), peers[::2], peers[1::2], strict=True):
        if ours["padding_at"] == "middle" or (ours["causal"] and ours["padding"]):
            assert exact["refused"] and "no mask" in fp8["failure"] and not ours["over_peers"]
            continue
        assert exact["error"] < 1e-5 < fp8["error"] < 0.07 and fp8["name"].endswith("FP8")
        assert ours["over_peers"] == {
            peer["name"]: timer.speed_over(ours["rounds_ms"], peer["rounds_ms"])
            for peer in (exact, fp8)
        }


@pytest.mark.parametrize(("arch", "refused"), [("sm80", [False, True]), ("sm120", [True, True])])
def test_flash_attention_3_is_not_launched_without_a_kernel(bench, install_fa3, arch, refused):
    install_fa3(flash_attn_func)
    with assume_target(arch):
        rows = bench("--ops sage --shape 1,50,16 --backend torch --peers fa3")
    assert [row["refused"] for row in of_role(rows, "peer")] == refused


def test_the_report_has_our_speed_over_a_peer_and_why_others_have_none(
    install_fa3, monkeypatch, capsys
):
    calls = Counter()

    def fails_late_in_fp8(q, k, v, **options):
        calls[q.dtype] += 1
        if calls[q.dtype] > 4 and q.dtype == torch.float8_e4m3fn:
            raise RuntimeError("worn out")
        return flash_attn_func(q, k, v, **options), "the LSE, as in early releases"

    install_fa3(fails_late_in_fp8)
    monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
    assert main(f"{QUICK} --ops sage --shape 1,50,16 --peers fa3 comfy_kitchen".split()) == 0
    compared, _, notes = capsys.readouterr().out.partition("each peer's")[2].partition("Shapes")
    assert "fa3_fwd" in compared and "FP8" not in compared
    assert "FP8: failed with RuntimeError: worn out" in notes and "is not installed" in notes


def test_comfy_kitchen_gets_the_calls_that_it_has(bench, monkeypatch):
    seen = []

    def sol_attn(q, k, v, **options):
        seen.append(options)
        return v

    kitchen = types.SimpleNamespace(
        int8_attention=F.scaled_dot_product_attention,
        sol_attn=sol_attn,
        sol_attn_is_available=lambda device, head_dim: head_dim == 32,
    )
    monkeypatch.setitem(sys.modules, "comfy_kitchen", kitchen)
    options = "--dtype bf16 --peers comfy_kitchen"
    rows = bench(f"--ops sage --shape 1,70,16 1,70,16,causal --padding 30 {options}")
    assert [row["refused"] or row["error"] for row in of_role(rows, "peer")] == pytest.approx(
        [0, 0, True, True], abs=0.01
    )
    options += " --tau 1 --keep 0.5 --grouping position content"
    rows = bench(f"--ops sol --shape 1,130,32 1,130,16 {options}")
    assert [row["refused"] for row in of_role(rows, "peer")] == [False, True, False, False] + [
        True
    ] * 4
    assert seen[:6:2] == [{"tau": 1}, {"topk_ratio": 0.5}, {"topk_ratio": 0.5, "key_order_from": 0}]


@pytest.mark.parametrize("padding", [Padding(), Padding(150), Padding(300, "middle")])
@pytest.mark.parametrize(
    ("causal", "sparsity"),
    [(False, None), (True, None), *[(False, Sparsity(keep=0.4, block_size=n)) for n in (64, 128)]],
)
def test_flex_attention_is_given_the_same_keys(padding, causal, sparsity):
    tokens = 600
    case = Case(
        "block_sparse" if sparsity else "sage",
        (2, tokens, 16),
        causal,
        sparsity=sparsity,
        padding=padding,
    )
    q, _, _ = make_inputs(case, torch.device("cpu"))
    mask = peer_calls._block_mask(flex_attention, case, q)
    token = torch.arange(tokens)
    block = token // mask.BLOCK_SIZE[0]

    def listed(indices, counts):
        counted = torch.arange(indices.shape[3]) < counts[..., None]
        return ((indices[..., None] == block) & counted[..., None]).any(3)[:, :, block]

    given = listed(mask.kv_indices, mask.kv_num_blocks) & mask.mask_mod(
        token[0], token[0], token[:, None], token
    )
    given ^= listed(mask.full_kv_indices, mask.full_kv_num_blocks)
    expected = (token[:, None] >= token) | (not causal)
    if padding.keys:
        expected = expected & padding.mask(tokens, q.device)
    if sparsity:
        expected = expected & listed(sparsity.block_indices(q), torch.tensor(tokens))
    assert (given == expected).all()


def test_a_function_is_compiled_for_any_number_of_shapes():
    def is_compiled(x):
        return x + torch.compiler.is_compiling()

    with torch.compiler.set_stance(force_backend="eager"):
        assert all(peer_calls.compiled(is_compiled)(torch.zeros(n)).all() for n in range(1, 12))


def test_the_backward_is_checked_against_float64_and_timed(bench, monkeypatch):
    monkeypatch.setattr("torchattn_ops.measure.validator._DIFFERENTIATED_LOGITS", 2**14)
    ops = "--ops sage sol block_sparse --keep 0.4 --sla --padding 0 70"
    rows = bench(f"--backward {ops} --shape 3,300,32")
    assert {(row["op"], row["name"]) for row in of_role(rows, "peer")} == {("sage", "SDPA flash")}
    assert all(row["error"] < 1e-5 for row in rows if not row["refused"])
    for row in of_role(rows, "ours"):
        assert (row["precision"], row["backward_backend"]) == ("full", "torch")
        assert row["speedup"] and row["extra_bytes"] and row["sla"] in (None, row["op"] == "sol")
    assert "SDPA flash" in of_role(rows, "ours")[0]["over_peers"]


@pytest.mark.parametrize("spoilt", range(3))
def test_one_wrong_row_of_any_gradient_is_a_fault(spoilt):
    case = Case("sol", (2, 300, 32), sparsity=Sparsity(keep=0.4), backward=True)
    inputs = make_inputs(case, torch.device("cpu"))
    grads = Contender("ours", "ours", "full", "torch").bind(case, inputs)()
    validator = Validator(inputs, whole=True)
    assert validator.fault(case, grads, "full") is None
    grads[spoilt][0, 123, 1] = 0
    assert validator.fault(case, grads, "full").startswith("qkv"[spoilt] + "'s gradient")


@pytest.mark.parametrize("backward", ["", "--backward"])
def test_a_window_and_a_cap_take_turns_with_the_plain_call(bench, backward):
    options = f"--window 20 --softcap 1.5 --precision full --no-peers {backward}"
    rows = bench(f"--ops sage --shape 1,100,32 1,100,32,causal {options}")
    assert [(x["window"], x["softcap"]) for x in rows] == [*[(None, None)] * 2, (20, 1.5)] * 2
    assert all(row["error"] < 1e-5 for row in rows)
    sdpa, plain, ours = rows[3:]
    assert ours["over_unmasked"] == timer.speed_over(ours["rounds_ms"], plain["rounds_ms"])
    assert ours["speedup"] == timer.speed_over(ours["rounds_ms"], sdpa["rounds_ms"])


@pytest.mark.parametrize(
    "options",
    ["--backward --host", "--backward --grouping content", "--sla", "--window 9 --ops sol"],
)
def test_options_that_would_be_ignored_are_refused(options, capsys):
    assert main(f"{QUICK} {options}".split()) == 2
    assert options.split()[0] in capsys.readouterr().err


def make_tables(*arguments):
    return runpy.run_path(str(ROOT / "scripts" / "make_tables.py"))["main"](
        list(map(str, arguments))
    )


def test_the_tables_in_the_docs_are_those_of_the_data():
    assert make_tables("--check") == 0


@pytest.fixture
def data(tmp_path):
    """The file of measurements, in a copy of the docs."""
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path / "docs" / "measurements.json"


@pytest.fixture
def recording_on(monkeypatch):
    def pretend(arch, triton):
        facts = {"device": "a GPU", "arch": arch, "torch": "2.11", "triton": triton}
        monkeypatch.setattr(
            "torchattn_ops.measure.bench.command.describe_environment", lambda _: facts
        )

    return pretend


def test_a_run_replaces_only_rows_of_its_case_contender_chip_and_triton(
    bench, install_fa3, recording_on, tmp_path
):
    def record(options, arch="sm90", triton="3.6.0"):
        recording_on(arch, triton)
        rows = bench(f"--ops sage --shape 1,50,16 {options} --record {tmp_path / 'new.json'}")
        return rows, json.loads((tmp_path / "new.json").read_text())

    install_fa3(flash_attn_func)
    (_, ours, exact, _), first = record("--peers fa3")
    assert [row["contender"] for row in first["rows"]] == ["SDPA", "ours torch", "fa3", "fa3 FP8"]
    beside = first["rows"][2]["our_ms"]["ours torch"], first["rows"][2]["our_speed"]["ours torch"]
    assert beside == pytest.approx((ours["ms"], ours["over_peers"][exact["name"]]), rel=1e-3)
    assert str(tmp_path) not in json.dumps(first)
    _, second = record("--no-peers", triton="3.6.1")
    assert second["rows"][2:] == first["rows"][2:] and len(second["runs"]) == 2
    assert "--no-peers" in second["runs"][second["rows"][1]["run"]]["command"]
    assert len(record("--peers fa3")[1]["runs"]) == 1
    assert len(record("--no-peers", triton="3.9.0")[1]["rows"]) == 6
    assert len(record("--no-peers", arch="gfx1201")[1]["rows"]) == 8


@pytest.mark.parametrize("text", ["notes", "[]", '{"format": 2}', '{"format": 1, "rows": [{}]}'])
def test_another_kind_of_file_is_not_recorded_in(tmp_path, capsys, text):
    (path := tmp_path / "other.json").write_text(text)
    assert main([*QUICK.split(), "--record", str(path)]) == 2
    assert "not a file of measurements" in capsys.readouterr().err and path.read_text() == text


def test_the_documented_cases_are_recorded_under_the_names_that_the_tables_read(data):
    cases = [
        Case("sage", (24, 16384, 128), causal=True),
        Case("sage", (24, 16384, 128), batch=2, padding=Padding(440)),
        Case("sol", (12, 32760, 128), sparsity=Sparsity(tau=1.0)),
        Case("sol", (12, 32760, 128), sparsity=Sparsity(keep=0.2, grouping="content")),
        Case("block_sparse", (12, 32768, 128), sparsity=Sparsity(keep=0.15, block_size=128)),
        Case("sparse_dsv4", (1, 4096)),
        Case("sparse_dsv4", (128, 1), inputs="fp8"),
    ]
    rows = [
        Row(
            case,
            "torchattn-ops",
            "ours",
            precision="auto",
            backend="triton",
            ms=777.0,
            speedup=777.0,
        )
        for case in cases
    ]
    before = record.read(data)
    run = {"environment": {"device": "a GPU", "arch": "sm90", "torch": "2.11", "triton": "3.6.0"}}
    record.merge(data, run, list(record.from_rows(rows)))
    assert len(record.read(data)["rows"]) == len(before["rows"])
    root = data.parents[1]
    assert [make_tables(*x, "--root", root) for x in (["--check"], [], ["--check"])] == [1, 0, 0]
    page = (root / "docs" / "performance.md").read_text(encoding="utf-8")
    assert page.count(" 777") == len(cases) + 1  # Sage's table has both figures
    table = page.partition("<!--dsv4-->")[2].partition("<!--end-->")[0]
    [line] = [x for x in table.splitlines() if x.startswith("| 128,1 |")]
    flash_mla = next(x for x in before["rows"] if "our_speed" in x and "128,1," in x["case"])
    assert f"| 777000 | {flash_mla['our_speed']['ours']:g}" in line  # of FlashMLA's own run


def test_the_training_tables_read_what_the_benchmark_records(data):
    plain = Case("sage", (12, 32768, 128), backward=True)
    cases = [
        plain,
        replace(plain, causal=True, window=4096),
        replace(plain, op="sol", sparsity=Sparsity(keep=0.15, sla=True)),
        replace(plain, op="block_sparse", sparsity=Sparsity(keep=0.15)),
    ]
    rows = [Row(x, "", "ours", precision="full", ms=777.0) for x in cases]
    rows[0].over_peers["SDPA flash"] = 777.0
    rows.append(Row(plain, "SDPA flash", "peer", ms=1.0))
    facts = {"device": "a GPU", "arch": "sm90", "torch": "2.11", "triton": "3.6.0"}
    record.merge(data, {"environment": facts}, list(record.from_rows(rows)))
    (page := data.with_name("new.md")).write_text(
        "<!--training--><!--end--><!--window--><!--end-->"
    )
    assert make_tables("--root", data.parents[1]) == 0
    assert page.read_text().count(" 777") == len(cases) + 1


def test_a_sweep_and_the_host_reach_the_docs(bench, recording_on, data, monkeypatch):
    recording_on("sm90", "3.6.0")
    options = "--sweep --shape 1,1024,32 --lengths 128 256 --tau 0 1 --inputs normal --no-peers"
    rows = of_role(bench(f"{options} --record {data}"), "ours")
    assert [row["shape"][1] for row in rows if row["op"] == "sage"] == [128, 256]
    low, high = (row for row in rows if row["sweep"] == "tau")
    assert low["dense_error"] < high["dense_error"]
    monkeypatch.setattr("torchattn_ops.measure.bench.host._WARM_UP", [])
    monkeypatch.setattr("torchattn_ops.measure.bench.host._MEASURED", [131])
    bench(f"--host --dtype bf16 --record {data}")
    pytest.importorskip("matplotlib")
    (picture := data.with_name("performance.png")).unlink()
    assert make_tables("--plot", "--root", data.parents[1]) == 0
    assert picture.read_bytes().startswith(b"\x89PNG")
    page = data.with_name("performance.md").read_text(encoding="utf-8")
    assert "| 1,2,256,128 |" in page and "`patch_sdpa` adds" in page and "a GPU" in page
