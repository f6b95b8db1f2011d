"""`probe`, under plain SDPA and each integration."""

import contextlib
import gc
import json
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, qkv, randn
from support.hosts import ops_run
from torch import nn

import torchattn_ops
from torchattn_ops import ArgumentError, SolAttention, reference
from torchattn_ops.core import watch
from torchattn_ops.integrations import enable_diffusers, install_stand_ins
from torchattn_ops.measure.probe.candidates import SDPA, Candidate, Figures
from torchattn_ops.measure.probe.findings import Findings, Sample
from torchattn_ops.reference import relative_error

pytestmark = pytest.mark.usefixtures("quiet_inference")
TAU, KEEP = Candidate("position", 1.0), Candidate("content", 0.5)


def probe(**options):
    return torchattn_ops.probe(**{"taus": [1.0], "keeps": [0.5], "progress": False} | options)


class Layer(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.project = attend, nn.Linear(32, 96)

    def forward(self, x):
        q, k, v = (3 * self.project(x)).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return x + self.attend(q, k, v).transpose(1, 2).flatten(2) / 3


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def stand_in(q, k, v):
    from sageattention import sageattn

    return sageattn(q, k, v)


WAYS = {
    "plain SDPA": (sdpa, contextlib.nullcontext),
    "patch_sdpa": (sdpa, lambda: torchattn_ops.patch_sdpa(min_tokens=0, sol=True)),
    "the op": (torchattn_ops.sage, contextlib.nullcontext),
    "a stand-in": (stand_in, install_stand_ins),
    "a schedule": (lambda *x: SolAttention()(*x, tensor_layout="HND"), contextlib.nullcontext),
}


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_it_sees_each_call_once_and_changes_nothing(way, is_inside):
    attend, context = WAYS[way]
    model = nn.Sequential(Layer(attend), Layer(attend)).to(DEVICE)
    x = randn(1, 400, 32, dtype=torch.float32)
    with context():
        expected = model(x)
    counts, random_state, call = ops_run(), torch.get_rng_state(), nn.Module.__call__
    found = probe()
    with contextlib.ExitStack() as stack:
        for enter in (context, lambda: found)[:: 1 if is_inside else -1]:
            stack.enter_context(enter())
        assert all(torch.equal(model(x), expected) for _ in range(3))
    assert found._main().visits == {0: 3, 1: 3} and len(found._main().samples) == 6
    assert ops_run() == {op: 4 * count for op, count in counts.items()}
    assert torch.equal(torch.get_rng_state(), random_state)
    assert nn.Module.__call__ is call and not watch.watchers


@pytest.mark.parametrize("kind", ["plain", "padded", "grouped"])
def test_its_figures_are_those_of_the_ops(kind):
    q, k, v = qkv(2, 4, 500, 32)
    mask = (torch.arange(500, device=DEVICE) < 400).view(1, 1, 1, -1) if kind == "padded" else None
    k, v = (k[:, :2], v[:, :2]) if kind == "grouped" else (k, v)
    with probe() as found:
        F.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=kind == "grouped")
    exact, figures = reference.sage(q, k, v, mask, scale=0.3), found.layers[0]
    options = {"scale": 0.3, "tensor_layout": "HND"}
    for candidate, choice in ((TAU, {"tau": 1.0}), (KEEP, {"keep": 0.5, "grouping": "content"})):
        error = relative_error(torchattn_ops.sol(q, k, v, mask, **options, **choice), exact)
        share = torchattn_ops.sol_blocks(q, k, mask, **options, **choice).counts.float().mean() / 8
        assert figures[candidate][:2] == pytest.approx((error, share.item()), rel=1e-3)
    error = relative_error(torchattn_ops.sage(q, k, v, mask, scale=0.3, precision="int8"), exact)
    assert figures[Candidate("sage", "int8")].error == pytest.approx(error, rel=1e-3)
    assert figures[SDPA].error < 0.005 and all(each.ms > 0 for each in figures.values())


def test_a_causal_model_gets_precisions_only():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    with torchattn_ops.integrations.register_transformers():
        model = transformers.AutoModel.from_config(config, attn_implementation="rocmattn")
        with probe(queries=50) as found:
            model.to(DEVICE)(torch.randint(50, (1, 200), device=DEVICE))
    assert list(found.layers) == [0, 1] and TAU not in found.layers[1]
    assert 0 < found.layers[1][Candidate("sage", "int8")].error < 0.02
    assert found.recommend()["method"] == "sage"


@pytest.mark.parametrize("setting", [None, False, {"dense_layers": [0]}], ids=str)
@pytest.mark.parametrize("name", ["z_image", "hunyuan_video_1_5"])
def test_diffusers_layers_and_text_are_those_of_the_table(name, setting, sol_calls):
    pytest.importorskip("diffusers")
    from support import tiny_models

    tiny = getattr(tiny_models, name)()
    with enable_diffusers(tiny.model, {}):
        tiny_models.run(tiny)
    sink = sol_calls[0].sink_start, sol_calls[0].sink_tokens
    sol_calls.clear()
    enabled = contextlib.nullcontext() if setting is None else enable_diffusers(tiny.model, setting)
    with enabled, probe(min_tokens=0) as found:
        tiny_models.run(tiny)
    assert found._main().visits == {0: 1, 1: 1} and KEEP in found.layers[1]
    assert {(call.sink_start, call.sink_tokens) for call in sol_calls} == {sink}


def test_calls_outside_modules_are_numbered_in_turn(capsys):
    with probe(num_layers=3, progress=True) as found:
        for _ in range(6):
            sdpa(*qkv(1, 1, 200, 16))
        sdpa(*qkv(1, 1, 20, 16))
    assert found._main().visits == {0: 2, 1: 2, 2: 2}
    assert "layer 2, call 2; 6 measured" in capsys.readouterr().err
    assert "fewer than min_tokens=128 tokens (1)" in str(found)


def test_blocks_in_a_loop_of_the_users_are_layers():
    class Other(Layer):
        pass

    blocks = [kind(sdpa).to(DEVICE) for kind in (Layer, Layer, Other)]
    with probe() as found:
        for block in 2 * blocks:
            block(randn(1, 200, 32, dtype=torch.float32))
    assert found._main().visits == {0: 2, 1: 2, 2: 2}


def test_the_second_half_of_a_run_is_measured():
    with probe(num_layers=1, keeps=[]) as found:
        for _ in range(40):
            sdpa(*qkv(1, 1, 128, 16))
    assert [sample.visit for sample in found._main().samples] == [0, 1, 2, 5, 10, 21]
    with pytest.warns(UserWarning, match="no call after the first 60% of the run was measured"):
        found.recommend(dense_steps=0.6)


def test_a_compiled_model_is_seen_and_no_activation_is_kept():
    model = torch.compile(nn.Sequential(Layer(sdpa)).to(DEVICE), backend="eager", fullgraph=True)
    x = randn(1, 200, 32, dtype=torch.float32)
    expected, kept = model(x), weakref.ref(x)
    with probe() as found:
        assert torch.equal(model(x), expected)
        del x
        gc.collect()
        assert kept() is None and list(found.layers) == [0]


def test_it_prints_and_plots(tmp_path):
    with probe() as found:
        with pytest.raises(RuntimeError, match="one at a time"), probe():
            pass
        assert "no attention call" in str(found)
        sdpa(*qkv(1, 1, 300, 16))
    assert f"{found.layers[0][TAU].error:.3f}" in str(found).splitlines()[4]
    assert found.table("share").split()[-1] == "0.60"
    pytest.importorskip("matplotlib")
    found.plot(tmp_path / "errors.png")
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def found():
    """Made-up figures for layers 0 to 3 of 5. Layer 3 is hard only in its first call of ten."""
    candidates = {  # with its share, its time, and each layer's error
        SDPA: (1, 10, [0.002] * 4),
        Candidate("sage", "int8"): (1, 8, [0.01] * 4),
        Candidate("sage", "int8_fp8"): (1, 7, [0.04] * 4),
        Candidate("position", 1.0): (0.2, 1.5, [0.9, 0.3, 0.3, 0.3]),
        Candidate("content", 0.3): (0.3, 3, [0.5, 0.05, 0.02, 0.05]),
        Candidate("content", 0.1): (0.1, 2, [0.9, 0.15, 0.07, 0.15]),
    }
    findings = Findings("made up", 5, 1, "int8_fp8", dict.fromkeys(range(4), 10))
    for layer in range(4):
        for visit in (0, 4):
            factor = 2 if (layer, visit) == (3, 0) else 1
            figures = {
                candidate: Figures(errors[layer] * (factor if share < 1 else 1), share, ms)
                for candidate, (share, ms, errors) in candidates.items()
            }
            findings.samples.append(Sample(layer, visit, (1, 1, 1, 1), figures))
    result = probe()
    result._models["made up"] = findings
    return result


CONTENT = {"grouping": "content", "keep": {"2": 0.1, "default": 0.3}}


@pytest.mark.parametrize(
    ("options", "setting"),
    [
        ({"max_error": 0.1}, CONTENT | {"dense_layers": "0,3-4"}),
        ({"max_error": 0.1, "margin": 0}, CONTENT | {"dense_layers": "0,4"}),
        ({"dense_steps": 0.2}, CONTENT | {"dense_layers": "0,4", "dense_steps": 0.2}),
        ({"per_layer": False}, {"grouping": "content", "keep": 0.3, "dense_layers": "0,3-4"}),
        ({"max_error": 0.8}, CONTENT | {"keep": {"1-3": 0.1, "default": 0.3}, "dense_layers": "4"}),
        ({"max_error": 2}, {"grouping": "position", "tau": 1.0, "dense_layers": "4"}),
        ({"max_error": 2, "cost": "share"}, CONTENT | {"keep": 0.1, "dense_layers": "4"}),
        ({"grouping": "position"}, {"method": "sage", "precision": "int8_fp8"}),
        ({"max_error": 0.02}, {"method": "sage", "precision": "int8"}),
        ({"max_error": 0.005}, {"method": "sage", "dense_backend": "torch_sdpa"}),
    ],
    ids=str,
)
def test_it_recommends_the_cheapest_setting_within_the_budget(found, tmp_path, options, setting):
    assert found.recommend(**{"margin": 0.2} | options, path=tmp_path / "setting.json") == setting
    assert json.loads((tmp_path / "setting.json").read_text())["version"] == 2
    assert SolAttention.from_config(tmp_path / "setting.json") == SolAttention(**setting)


def test_half_of_the_budget_is_held_back(found):
    assert (
        found.recommend(0.12)
        == found.recommend(0.06, margin=0)
        != found.recommend(0.12, margin=0.2)
    )


def test_bad_arguments_are_named(found):
    for name, value in {"max_error": 0, "margin": 1, "cost": "money", "grouping": "cubes"}.items():
        with pytest.raises(ArgumentError, match=f"^{name} must"):
            found.recommend(**{name: value})
    with pytest.raises(ArgumentError, match="out of reach"):
        found.recommend(0.001)
    for name, value in {"taus": 1.0, "keeps": [2], "queries": 0, "num_layers": 0}.items():
        with pytest.raises(ArgumentError, match=f"^{name[:3]}"):
            probe(**{name: value})
    with pytest.raises(RuntimeError, match="no attention call"):
        probe().recommend()
