"""The stand-ins take what real programs pass to sageattention, sol_attn and aiter."""

import importlib
import sys
import types

import pytest
import torch
from support import DEVICE, assert_close, bounds, qkv, run_python
from support.hosts import ops_run

import torchattn_ops
from torchattn_ops import ArgumentError, reference
from torchattn_ops.integrations import install_stand_ins
from torchattn_ops.testing import assume_target

pytestmark = pytest.mark.usefixtures("quiet_inference")

SAGE, SOL = "gfx1201_sage_attention", "gfx1201_sol_attention"
FROM_YUNCHANG = {
    "dropout_p": 0.0, "softmax_scale": 0.2, "window_size": (-1, -1), "softcap": 0.0,
    "alibi_slopes": None, "return_softmax": False, "return_lse": True, "tensor_layout": "NHD",
}  # fmt: skip


@pytest.fixture
def imported():
    with install_stand_ins():
        yield importlib.import_module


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
    with pytest.raises(ArgumentError, match="disagree"):
        package.sageattn(q, k, v, sm_scale=0.1, softmax_scale=0.2)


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


def test_options_of_flash_mlas_forks_that_are_off(imported):
    prefill, q = imported("flash_mla").flash_mla_sparse_fwd, qkv(2, 1, 512)[0]
    args = q, q, torch.zeros(2, 1, 3, dtype=torch.int32, device=DEVICE), 0.1
    assert torch.equal(prefill(*args, indexer_topk=0, use_legacy=False)[0], prefill(*args)[0])
    with pytest.raises(ArgumentError, match="indexer_topk"):
        prefill(*args, indexer_topk=512)


def refusals(tensors):
    """Why routing passes aiter over, for each op. None if it does not."""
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


@pytest.mark.parametrize("is_installed", [False, True])
def test_aiter_under_the_run_command(tmp_path, is_installed):
    if is_installed:
        (tmp_path / "aiter.py").write_text("rms_norm = 1")
    (tmp_path / "main.py").write_text(
        "import aiter, torch\n"
        f"for name in {SAGE, SOL}:\n"
        "    getattr(aiter, name)(*torch.randn(3, 1, 200, 2, 128).bfloat16())\n"
        "print(hasattr(aiter, 'rms_norm'))"
    )
    done = run_python("-m", "torchattn_ops", "run", "--counts", tmp_path / "main.py")
    assert done.stdout == f"{is_installed}\n"
    assert "sage on torch: 1, sol on torch: 1" in done.stderr
