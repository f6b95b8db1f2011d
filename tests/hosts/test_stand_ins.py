"""The stand-ins for sageattention, sol_attn and aiter take what real programs pass to them."""

import importlib
import importlib.metadata
import inspect
import os
import sys
import types

import pytest
import torch
from support import DEVICE, assert_close, bounds, qkv, randn, run_python
from support.hosts import ops_run

import torchattn_ops
from torchattn_ops import ArgumentError, FallbackWarning, reference
from torchattn_ops.integrations import install_stand_ins
from torchattn_ops.testing import assume_target

pytestmark = pytest.mark.usefixtures("quiet_inference")

SOL = "gfx1201_sol_attention"
FROM_YUNCHANG = {
    "dropout_p": 0.0, "softmax_scale": 0.2, "window_size": (-1, -1), "softcap": 0.0,
    "alibi_slopes": None, "return_softmax": False, "return_lse": True, "tensor_layout": "NHD",
}  # fmt: skip
# What SageAttention 2.2 takes by position, after q, k and v.
POSITIONAL = {
    "sageattn": "tensor_layout is_causal sm_scale return_lse",
    "sageattn_qk_int8_pv_fp16_triton": "tensor_layout quantization_backend is_causal attn_mask "
    "sm_scale smooth_k return_lse",
    "sageattn_qk_int8_pv_fp16_cuda": "tensor_layout is_causal qk_quant_gran sm_scale "
    "pv_accum_dtype smooth_k smooth_v return_lse",
    "sageattn_qk_int8_pv_fp8_cuda": "tensor_layout is_causal qk_quant_gran sm_scale "
    "pv_accum_dtype smooth_k smooth_v return_lse",
    "sageattn_qk_int8_pv_fp8_cuda_sm90": "tensor_layout is_causal qk_quant_gran sm_scale "
    "pv_accum_dtype smooth_k return_lse",
    "sageattn_qk_int8_pv_gfx12_native": "tensor_layout is_causal qk_quant_gran sm_scale "
    "pv_accum_dtype value_dtype smooth_k smooth_v return_lse",
}


@pytest.fixture
def imported():
    with install_stand_ins():
        yield importlib.import_module


@pytest.fixture
def sageattention(imported):
    return imported("sageattention")


@pytest.fixture
def tensors():
    """[B, T, H, D] views of tensors that are not contiguous in that order."""
    return [randn(2, 3, 200, 64).transpose(1, 2) for _ in range(3)]


@pytest.mark.parametrize("name", POSITIONAL)
def test_each_function_has_the_upstream_signature_and_honours_it(sageattention, tensors, name):
    function = getattr(sageattention, name)
    parameters = inspect.signature(function).parameters
    positional = [p.name for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == ["q", "k", "v", *POSITIONAL[name].split()]
    assert "attn_mask" in parameters

    mask = torch.rand(200, 200, device=DEVICE).fill_diagonal_(1) > 0.5
    options = {"tensor_layout": "NHD", "is_causal": True, "attn_mask": mask}
    out, lse = function(*tensors, **options, sm_scale=0.1, smooth_k=False, return_lse=True)
    expected, expected_lse = reference.sage_with_lse(*tensors, **options, scale=0.1)
    precision = "int8" if "fp16" in name else "int8_fp8"
    assert_close(out, expected, precision)
    assert_close(lse, expected_lse, precision)
    assert out.is_contiguous()
    assert_close(function(*tensors), reference.sage(*tensors), precision)
    assert ops_run() == {"sage": 1, "sage_with_lse": 1}


def test_varlen(sageattention):
    q, k, v = (randn(150, 2, 64) for _ in range(3))
    starts = torch.tensor([0, 20, 150], dtype=torch.int32, device=DEVICE)
    longest = starts.diff().max()
    out = sageattention.sageattn_varlen(q, k, v, starts, starts, longest, longest, True, 0.1)
    expected = reference.sage_varlen(q, k, v, starts, starts, 130, 130, is_causal=True, scale=0.1)
    assert_close(out, expected, "int8")
    assert ops_run() == {"sage_varlen": 1}


def test_sol_attn(sageattention):
    from sol_attn import get_sol_attn_backend, sol_attn

    q, k, v = (randn(1, 2, 500, 64).transpose(1, 2) for _ in range(3))
    options = {"scale": 0.2, "tau": 0.5, "thresh_type": "exact", "sink_tokens": 9, "sink_start": 0}
    out = sol_attn(q, k, v, kv_splits=2, **options)
    assert torchattn_ops.call_counts() == {("sol", get_sol_attn_backend()): 1}
    assert get_sol_attn_backend("cpu") == "torch"
    assert torch.equal(out, torchattn_ops.sol(q, k, v, kv_splits=2, **options))
    assert out.is_contiguous()


def test_sdpa_keywords_are_honoured_or_refused(sageattention, tensors):
    sageattn = torch.compile(sageattention.sageattn, backend="eager", fullgraph=True)
    out = sageattn(*tensors, scale=0.05, dropout_p=0.0, pv_accum_dtype="fp32")
    assert_close(out, reference.sage(*tensors, scale=0.05), "int8_fp8")
    with pytest.raises(ArgumentError, match="dropout_p"):
        sageattention.sageattn(*tensors, dropout_p=0.1)
    for name in ("scale", "softmax_scale"):
        with pytest.raises(ArgumentError, match="disagree"):
            sageattention.sageattn(*tensors, sm_scale=0.2, **{name: 0.1})
    with pytest.raises(ArgumentError, match="attn_mask by name"):
        sageattention.sageattn(*tensors, None)
    with pytest.warns(FallbackWarning, match="num_splits"):
        sageattention.sageattn(
            *tensors, num_splits=4, window_size=(-1, -1), softcap=0.0, causal=False
        )


@pytest.mark.parametrize(
    "option",
    [
        {"window_size": (4, 0)},
        {"softcap": 30.0},
        {"causal_offset": 3},
        {"bias": torch.zeros(1)},
        {"score_mod": abs},
        {"window_right": 0},
        {"attn_logit_softcapping": 30.0},
        {"q_descale": 2.0},
        {"k_lens": [5]},
        {"layout": "NHD"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_would_change_the_result_raises(sageattention, tensors, option):
    with pytest.raises(ArgumentError, match=f"{next(iter(option))} would change the result"):
        sageattention.sageattn(*tensors, **option)
    assert not ops_run()


@pytest.mark.parametrize(
    ("arch", "precision"), [("gfx1201", "auto"), ("gfx1100", "int8"), ("sm120", "int8")]
)
def test_the_function_that_lightx2v_picks_is_fast_on_rdna4(
    sageattention, monkeypatch, arch, precision
):
    asked = []
    monkeypatch.setattr(
        "torchattn_ops.integrations.stand_ins.sageattention.sage",
        lambda q, *_, **options: asked.append(options["precision"]) or q,
    )
    with torchattn_ops.testing.assume_target(arch):
        sageattention.sageattn_qk_int8_pv_fp16_triton(*[randn(1, 1, 8, 8)] * 3)
        sageattention.sageattn_qk_int8_pv_fp16_cuda(*[randn(1, 1, 8, 8)] * 3)
    assert asked == [precision, "int8"]


def test_our_backend_does_not_take_the_stand_in_for_the_real_package(sageattention, tensors):
    for name in ("sageattention", "sageattention.core", "sol_attn", "sol_attn.interface"):
        assert importlib.import_module(name).__torchattn_ops_stand_in__ is True
    with torchattn_ops.testing.assume_target("sm90"):
        route = torchattn_ops.explain(
            "sage", *tensors, tensor_layout="NHD", backend="sageattention"
        )
    assert route.backend is None
    assert "stand-in" in route.refused["sageattention"]


def test_the_real_package_is_hidden_only_until_the_last_undo(monkeypatch):
    real = {name: types.ModuleType(name) for name in ("sageattention", "sageattention.quant")}
    for name, module in real.items():
        monkeypatch.setitem(sys.modules, name, module)
    before = list(sys.path), os.environ.get("PYTHONPATH")
    first, second = install_stand_ins(), install_stand_ins()
    first.undo()
    folder = sys.path[0]
    assert importlib.metadata.version("sageattention") == "2.2.0"
    with pytest.raises(ImportError):
        importlib.import_module("sageattention.quant")
    second.undo()
    assert all(sys.modules[name] is module for name, module in real.items())
    assert not {"sageattention.core", "sol_attn"} & set(sys.modules)
    assert (sys.path, os.environ.get("PYTHONPATH")) == before
    assert not os.path.exists(folder)


@pytest.mark.slow
def test_diffusers_own_sage_backend_finds_the_stand_in():
    if importlib.util.find_spec("diffusers") is None:
        pytest.skip("needs diffusers")
    run_python(
        "-c",
        "import sys, torch, torchattn_ops.integrations\n"
        "assert not {'diffusers', 'transformers', 'sageattention'} & set(sys.modules)\n"
        "torchattn_ops.integrations.install_stand_ins()\n"
        "from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn\n"
        "with attention_backend('sage'): dispatch_attention_fn(*torch.randn(3, 1, 8, 1, 8))\n"
        "assert torchattn_ops.call_counts() == {('sage', 'torch'): 1}",
    )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "suffix",
    ["", *(f"_qk_int8_pv_{x}" for x in ("fp16_cuda", "fp16_triton", "fp8_cuda", "fp8_cuda_sm90"))],
)
def test_yunchangs_ring(imported, suffix, causal):
    tensors, function = qkv(2, 150, 2, 64), getattr(imported("sageattention"), f"sageattn{suffix}")
    out, lse = function(*tensors, causal=causal, **FROM_YUNCHANG)
    expected = reference.sage_with_lse(*tensors, is_causal=causal, scale=0.2, tensor_layout="NHD")
    assert_close(out, expected[0], "int8_fp8")
    assert_close(lse, expected[1], "int8_fp8")
    assert ops_run() == {"sage_with_lse": 1}


def test_causal_is_refused_where_its_alignment_matters(imported):
    package, (q, k, v) = imported("sageattention"), qkv(1, 2, 90, 64)
    with pytest.raises(ArgumentError, match="aligned to the last key"):
        package.sageattn(q[:, :, :10], k, v, causal=True)
    with pytest.raises(ArgumentError, match="aligned to the last key"):
        package.sageattn_varlen(*qkv(9, 2, 64), bounds(0, 2, 9), bounds(0, 5, 9), 7, 5, causal=True)


def test_comfyuis_smooth_k_changes_nothing(imported):
    sageattn, (q, k, v) = imported("sageattention").sageattn, qkv(1, 2, 300, 64)
    with torchattn_ops.count_promotions() as counted:
        out = sageattn(q, k + 10, v, smooth_k=False)
    assert torch.equal(out, sageattn(q, k + 10, v)) and counted.promoted == 0


def test_the_rdna4_port(imported):
    core, tensors = imported("sageattention.core"), qkv(1, 2, 100, 64)
    assert core.GFX12_NATIVE_ENABLED
    for value_dtype, precision in (("fp8", "auto"), ("fp16", "int8")):
        out = core.sageattn_qk_int8_pv_gfx12_native(*tensors, value_dtype=value_dtype)
        assert torch.equal(out, torchattn_ops.sage(*tensors, precision=precision))
    with pytest.raises(ArgumentError, match="value_dtype"):
        core.sageattn_qk_int8_pv_gfx12_native(*tensors, value_dtype="fp4")


def test_sol_attns_ways_of_compiling(imported):
    interface, tensors = imported("sol_attn.interface"), qkv(1, 300, 2, 64)
    out = interface.sol_attn(*tensors, compile_bucket_size=1024)
    assert torch.equal(out, torchattn_ops.sol(*tensors))
    with pytest.raises(AttributeError, match='set "compile_mode": "default"'):
        interface._validate_inputs(*tensors)


def refusals(tensors):
    """For each op, why routing passes aiter over, or None if it does not."""
    with assume_target("gfx1201"):
        routes = (
            torchattn_ops.explain(op, *tensors, tensor_layout="NHD", backend="aiter")
            for op in ("sage", "sol")
        )
        return [route.refused.get("aiter") for route in routes]


@pytest.mark.skipif(importlib.util.find_spec("aiter") is not None, reason="aiter is installed")
def test_without_aiter_its_two_functions_are_ours():
    tensors, sink = qkv(1, 500, 2, 128), {"tau": 0.5, "sink_tokens": 9, "sink_start": 0}
    with install_stand_ins():
        aiter = importlib.import_module("aiter")
        dense = aiter.gfx1201_sage_attention(*tensors, softmax_scale=0.1)
        sparse = aiter.gfx1201_sol_attention(*tensors, softmax_scale=0.1, **sink)
        assert ops_run() == {"sage": 1, "sol": 1} and dense.is_contiguous()
        assert all("own stand-in" in reason for reason in refusals(tensors))
        with pytest.raises(ArgumentError, match="cosine"):
            aiter.gfx1201_sage_attention(*tensors, cosine=tensors[0])
        with pytest.raises(AttributeError, match="TORCHATTN_OPS_NO_STAND_IN=aiter"):
            aiter.flash_attn_func()
    assert_close(dense, reference.sage(*tensors, scale=0.1, tensor_layout="NHD"), "int8_fp8")
    assert torch.equal(sparse, torchattn_ops.sol(*tensors, scale=0.1, **sink))
    assert importlib.util.find_spec("aiter") is None


@pytest.mark.skipif(importlib.util.find_spec("aiter") is not None, reason="aiter is installed")
def test_xdit_finds_no_aiter_where_there_is_none(imported, monkeypatch):
    monkeypatch.setitem(sys.modules, "xfuser", types.ModuleType("xfuser"))
    with pytest.raises(ModuleNotFoundError):
        imported("aiter")


def test_an_installed_aiter_gains_only_what_it_lacks(monkeypatch):
    aiter, tensors = types.ModuleType("aiter"), qkv(1, 500, 2, 128)
    aiter.gfx1201_sage_attention = real = lambda query, key, value: query
    monkeypatch.setitem(sys.modules, "aiter", aiter)
    with install_stand_ins():
        assert aiter.gfx1201_sage_attention is real
        assert torch.equal(aiter.gfx1201_sol_attention(*tensors), torchattn_ops.sol(*tensors))
        of_sage, of_sol = refusals(tensors)
        assert of_sage is None and f"this aiter has no {SOL}" in of_sol
    assert not hasattr(aiter, SOL) and sys.modules["aiter"] is aiter
