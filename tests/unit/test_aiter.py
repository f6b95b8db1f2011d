"""The aiter adapter, against a mock that follows aiter's source."""

import sys
import types

import pytest
import torch
from support import Backend, assert_close
from support.package_cases import CASES
from support.stand_ins import assert_refused, install_aiter, replace_triton

import torchattn_ops
from torchattn_ops import reference
from torchattn_ops.testing import assume_target

pytestmark = pytest.mark.filterwarnings("error::torchattn_ops.FallbackWarning")
on_aiter = Backend("aiter")


@pytest.fixture
def aiter(monkeypatch):
    replace_triton(monkeypatch)
    with assume_target("gfx1201"):
        yield install_aiter(monkeypatch)


def qkv(*shape, dtype=torch.bfloat16):
    return [torch.randn(shape).to(dtype) for _ in range(3)]


def test_auto_prefers_it(aiter):
    inputs = qkv(1, 2, 2, 128)
    torchattn_ops.sage(*inputs)
    torchattn_ops.sol(*inputs)
    assert torchattn_ops.call_counts() == {("sage", "aiter"): 1, ("sol", "aiter"): 1}


@pytest.mark.parametrize("op", ["sage", "sol"])
@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_views_of_a_fused_tensor_that_requires_grad(aiter, op, layout):
    fused = torch.randn(2, 333, 3, 2, 128).bfloat16().requires_grad_()
    before = fused.detach().clone()
    inputs = [x if layout == "NHD" else x.transpose(1, 2) for x in fused.unbind(2)]
    out = on_aiter.check(op, *inputs, tensor_layout=layout, scale=0.07, precision="int8_fp8")
    assert (out if layout == "NHD" else out.transpose(1, 2)).is_contiguous()
    assert torch.equal(fused, before)


@pytest.mark.parametrize("sink_start", [None, 70])
def test_sol_passes_its_options_and_ignores_kv_splits(aiter, sink_start):
    inputs = qkv(1, 700, 1, 128)
    options = {"tau": 0.5, "sink_tokens": 100, "sink_start": sink_start}
    out = on_aiter("sol", *inputs, kv_splits=4, **options)
    assert_close(out, reference.sol(*inputs, **options))


@pytest.mark.parametrize("case", CASES)
def test_hard_inputs(aiter, case):
    inputs = qkv(1, 2, 256, 128)
    case(*inputs)
    on_aiter.check("sage", *inputs, precision="int8_fp8")


@pytest.mark.parametrize("smooth_k", [True, False])
def test_k_is_centred_only_on_request(aiter, smooth_k):
    q, k, v = qkv(1, 1, 128, 128)
    on_aiter("sage", q, k + 3, v, smooth_k=smooth_k)
    assert (aiter.calls[0]["key"].float().mean().abs() < 0.05) == smooth_k


@pytest.mark.parametrize(
    ("op", "options", "reason"),
    [
        ("sage", {"is_causal": True}, "causal"),
        ("sage", {"attn_mask": torch.ones(8, 8, dtype=torch.bool)}, "attn_mask"),
        ("sage", {"precision": "int8"}, "precision"),
        ("sage", {"precision": "int8_int8"}, "precision"),
        ("sage_with_lse", {}, "not sage_with_lse"),
        ("sol", {"precision": "full"}, "precision"),
        ("sol", {"thresh_type": "exact"}, "thresh_type"),
        ("sol", {"exact_sink_queries": True, "sink_tokens": 1}, "exact_sink_queries"),
        ("sol", {"attn_mask": torch.ones(1, 1, 1, 8, dtype=torch.bool)}, "no attn_mask"),
        ("sol", {"keep": 0.5}, "no keep"),
        ("sol", {"grouping": "content"}, "only grouping 'position'"),
        ("sol", {"neighbours": False}, "always has neighbours"),
        ("sol", {"summaries": False}, "and summaries"),
        ("block_sparse", {"block_indices": torch.zeros(1, 1, 1, 1).long()}, "not block_sparse"),
    ],
)
def test_refuses_options(aiter, op, options, reason):
    inputs = qkv(1, 8, 8, 128)
    assert_refused("aiter", reason, op, *inputs, **options)
    getattr(torchattn_ops, op)(*inputs, **options)
    assert torchattn_ops.call_counts() == {(op, "triton"): 1}


def test_refuses_sol_during_a_graph_capture(aiter, monkeypatch):
    inputs = qkv(1, 8, 8, 128)
    torchattn_ops.sol(*inputs)  # as a warm-up would
    torchattn_ops.reset_call_counts()
    for module in ("adapters.aiter", "core.dispatch", "core.routing"):
        monkeypatch.setattr(f"torchattn_ops.{module}.is_capturing", lambda device: True)
    assert_refused("aiter", "cannot capture", "sol", *inputs)
    torchattn_ops.sol(*inputs)
    torchattn_ops.sage(*inputs)
    assert torchattn_ops.call_counts() == {("sol", "triton"): 1, ("sage", "aiter"): 1}


def test_refuses_tensors(aiter):
    q, k, v = qkv(1, 2, 8, 128)
    assert_refused("aiter", "bfloat16", "sage", q.half(), k.half(), v.half())
    assert_refused("aiter", "head dimension", "sage", *qkv(1, 2, 8, 64))
    assert_refused("aiter", "one shape", "sage", q, k[:, :1], v[:, :1])
    assert_refused("aiter", "one shape", "sage", q[:, :, :4], k, v)
    assert_refused("aiter", "one shape", "sage", q, k, v[..., :64])
    assert_refused("aiter", "Tq != Tk", "sol", q[:, :1], k, v)
    long = q[:, :1, :1].expand(1, 2**22, 1, 128)
    assert_refused("aiter", "32-bit", "sage", long, long, long, tensor_layout="NHD")
    assert_refused("aiter", "262144", "sol", *[long[:, :262_145]] * 3)
    assert torchattn_ops.explain("sol", *[long[:, :262_144]] * 3).backend == "aiter"


@pytest.mark.parametrize("arch", ["gfx1200", "gfx1101", "gfx942", "sm90", "cpu"])
def test_refuses_other_chips(aiter, arch):
    with assume_target(arch):
        assert_refused("aiter", "gfx1201 only", "sol", *qkv(1, 8, 1, 128))


def test_an_early_build_serves_sage_at_the_default_scale(aiter, monkeypatch):
    install_aiter(monkeypatch, early=True)
    inputs = qkv(1, 2, 128, 128)
    assert_refused("aiter", "softmax_scale", "sage", *inputs, scale=0.1)
    assert_refused("aiter", "no gfx1201_sol_attention", "sol", *inputs)
    on_aiter.check("sage", *inputs, scale=1 / 128**0.5, precision="int8_fp8")


def test_an_unrelated_package_of_that_name_is_passed_over(aiter, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiter", types.ModuleType("aiter"))
    assert_refused("aiter", "ROCm/aiter", "sage", *qkv(1, 2, 8, 128))


def test_a_build_that_exits_does_not_end_the_program(aiter):
    aiter.gfx1201_sol_attention = lambda *args, **kwargs: sys.exit("build failed")
    with pytest.warns(torchattn_ops.FallbackWarning, match="build failed"):
        torchattn_ops.sol(*qkv(1, 8, 1, 128))
    assert torchattn_ops.call_counts() == {("sol", "triton"): 1}
