"""The ops under CUDA graphs and AOTInductor, and the SDPA patch's replay, on a GPU."""

import os
import shutil

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, needs_gpu, qkv, randn
from support.op_samples import OPS, Attention, sample
from torch.export import Dim, export
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchattn_ops
from torchattn_ops import patch_sdpa, replace_sdpa

pytestmark = needs_gpu
EXACTLY = {"rtol": 0, "atol": 0, "check_stride": True}
every_op = pytest.mark.parametrize("op", OPS)


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setenv("TORCHATTN_OPS_BACKEND", "triton")


@every_op
@pytest.mark.parametrize("how", ["capture", "reduce-overhead"])
def test_graph_replay_reads_the_new_inputs(op, how):
    model, static = Attention(op), sample(op)
    if how == "capture":
        model(static)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = model(static)
    else:
        compiled = torch.compile(model, fullgraph=True, mode=how)
    for _ in range(4):
        for x, new in zip(static, sample(op), strict=True):
            x.copy_(new)
        torchattn_ops.reset_call_counts()
        if how == "capture":
            graph.replay()
        else:
            out = compiled(static)
        replayed = not torchattn_ops.call_counts()
        torch.testing.assert_close(out, model(static), **EXACTLY)
    assert replayed and set(torchattn_ops.call_counts()) == {(op, "triton")}


@every_op
def test_nothing_waits_for_the_gpu(op):
    model, inputs = Attention(op), sample(op)
    model(inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torchattn_ops.call_counts() == {(op, "triton"): 2}


def test_the_first_length_s_kernels_serve_the_others(triton_backend, monkeypatch):
    import triton

    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **info: compiled.append(info["key"])
    )
    counts = []
    for length in range(1000, 1020):
        triton_backend("sage", *qkv(1, 2, length, 80))
        triton_backend("sol", *qkv(1, length, 2, 80))
        counts.append(len(compiled))
    assert counts[0] > 0 and set(counts) == {counts[0]}


class TwoCalls(torch.nn.Module):
    def forward(self, x):
        q = x.transpose(1, 2)
        out = F.scaled_dot_product_attention(q, q, q)
        return F.scaled_dot_product_attention(out, q, q, is_causal=True, scale=0.3).contiguous()


@torch.no_grad()
@pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "g++")), reason="needs a C++ compiler")
def test_an_aotinductor_package_runs_the_ops(tmp_path):
    model = TwoCalls()
    shapes = [{1: Dim("tokens", max=4096)}]
    original = export(model, (randn(2, 20, 2, 16, dtype=torch.float32),), dynamic_shapes=shapes)
    program = replace_sdpa(original, 0, sol=True, precision="full")
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    x = randn(2, 100, 2, 16, dtype=torch.float32)
    assert_close(torch._inductor.aoti_load_package(path)(x), model(x))
    assert sorted(op for op, _ in torchattn_ops.call_counts().elements()) == ["sage", "sol"]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kernel", [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
def test_the_patch_replays_the_ops_plan_with_torchs_strides(kernel, autocast, monkeypatch):
    with sdpa_kernel([kernel, SDPBackend.MATH]), torch.autocast("cuda", enabled=autocast):
        calls = [qkv(1, 2, 300, 64) for _ in range(3)]
        expected = [torchattn_ops.sage(*inputs) for inputs in calls]
        strides = F.scaled_dot_product_attention(*calls[0]).stride()
        monkeypatch.delattr("torchattn_ops.core.registry.serve")  # the op's kernel would raise
        with patch_sdpa(0):
            for inputs, wanted in zip(calls, expected, strict=True):
                out = F.scaled_dot_product_attention(*inputs)
                assert torch.equal(out, wanted) and out.stride()[1:] == strides[1:]
