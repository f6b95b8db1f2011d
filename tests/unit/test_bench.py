"""bench's turns, its masks and batches, and how it calls the peers."""

import json
import sys
import types
import weakref
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from torchattn_ops.cli import baseline, main
from torchattn_ops.cli.benchmark import turns
from torchattn_ops.cli.benchmark.cases import Case, Padding, Sparsity, Variant, make_inputs
from torchattn_ops.cli.benchmark.contenders import Contender
from torchattn_ops.cli.benchmark.peers import compiling, dense, flex
from torchattn_ops.cli.benchmark.residents import Residents
from torchattn_ops.core.checks import PRECISIONS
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
    """The times and the turns of entrants whose calls take `costs` milliseconds."""
    log = []

    def turn(who, calls):
        log.append((who, calls))
        return costs[who]

    return turns.take_turns(list(costs), turn, budget_ms), log[len(costs) :]


def test_each_round_has_everyone_once_in_an_order_that_varies_and_repeats():
    costs = {"a": 1.0, "b": 2.0, "c": 0.1, "d": 5.0}
    times, log = play(costs, 100)
    assert times == {who: [ms] * turns.MOST_ROUNDS for who, ms in costs.items()}
    orders = ["".join(who for who, _ in log[i : i + 4]) for i in range(0, len(log), 4)]
    assert all(sorted(order) == list(costs) for order in orders) and len(set(orders)) > 4
    assert play(costs, 100)[1] == log
    for who, ms in costs.items():
        assert 80 <= sum(calls * ms for each, calls in log if each == who) <= 100


def test_a_long_call_is_made_a_few_times():
    _, log = play({"long": 150.0, "short": 10.0}, 100)
    assert Counter(log) == {("long", 1): 3, ("short", 3): 3}


def test_a_ratio_is_taken_within_each_round():
    assert turns.speed_over([1, 2, 4], [2, 100, 8]) == 2  # the medians' ratio is 4
    assert turns.speed_over([1], []) is None


@pytest.mark.parametrize(("room", "binds"), [(3, 3), (2, 10)])
def test_contenders_are_resident_together_only_if_they_fit(room, binds):
    alive, bound = weakref.WeakSet(), []

    def bind():
        bound.append(None)
        if len(alive) >= room:
            raise torch.OutOfMemoryError
        alive.add(scratch := torch.zeros(1))
        return lambda: scratch

    residents = Residents(graph_replay=False)
    for who in [Contender(name, "peer", bind, Variant()) for name in "abc"] * 3:
        assert residents.use(who, lambda resident: resident.attend()) == 0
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
    assert rows[len(PRECISIONS) + 2]["speedup"] == turns.speed_over(masked, sdpa)
    assert rows[len(PRECISIONS) + 2]["over_unmasked"] == turns.speed_over(masked, plain)
    assert rows[0]["tops"] * rows[0]["ms"] == pytest.approx(4 * 2 * 100**2 * 256 / 1e9)


@pytest.mark.parametrize(
    ("padding", "shown"),
    [(Padding(2), "111100"), (Padding(2, "middle"), "110011"), (Padding(9, "middle"), "100000")],
)
def test_where_the_padding_lies(padding, shown):
    assert padding.mask(6, "cpu").flatten().tolist() == [digit == "1" for digit in shown]


def test_a_baseline_in_pieces_takes_the_mask(bench, monkeypatch):
    monkeypatch.setattr(baseline, "MOST_LOGITS", 100 * 64)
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

    monkeypatch.setattr(dense, "compiled", lambda function, purpose: function)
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
            peer["name"]: turns.speed_over(ours["rounds_ms"], peer["rounds_ms"])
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
    case = Case("block_sparse" if sparsity else "sage", (2, tokens, 16), causal)
    q, _, _ = make_inputs(case, torch.device("cpu"), torch.float32)
    mask = flex._block_mask(flex_attention, case, q, Variant(sparsity, padding))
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
        assert all(compiling.compiled(is_compiled, n)(torch.zeros(n)).all() for n in range(1, 12))
