"""Where torch has no fused kernel, the default patch takes the call. No kernel runs here."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_close
from support.stand_ins import replace_triton, run_in_torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchattn_ops
from torchattn_ops import patch_sdpa
from torchattn_ops.core._compat.sdpa import FUSED, sdpa_kernel_name
from torchattn_ops.sdpa import function, native, native_sdpa, speed
from torchattn_ops.sdpa.call import SdpaCall
from torchattn_ops.testing import assume_target

SLIGHT = 2 * 32 * 32 * 64


@pytest.fixture
def served(monkeypatch):
    """The precisions of the calls that reach the kernels, on an RX 7800 XT."""
    precisions = []

    def run(call, target):
        precisions.append(call.precision)
        return run_in_torch(call, target)

    replace_triton(monkeypatch, run=run)
    for module in (speed, function):
        monkeypatch.setattr(module, "SLIGHT_WORK", SLIGHT)
    torch._dynamo.reset()
    with assume_target("gfx1101"):
        yield precisions


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def attend(*args, **kwargs):
    return F.scaled_dot_product_attention(*args, **kwargs)


class Attention(torch.nn.Module):
    def forward(self, q, k, v):
        return attend(q, k, v)


def only_math():
    return sdpa_kernel(SDPBackend.MATH)


def test_the_kernel_is_named():
    q = normal(1, 2, 9, 16)
    assert (sdpa_kernel_name(q, q, q), sdpa_kernel_name(q, q, q[..., :8])) == ("flash", "math")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert sdpa_kernel_name(q, q, q[..., :8]) == "none"


@pytest.mark.parametrize("tokens", [32, 2048], ids=["quick exit", "kept decision"])
def test_each_call_follows_sdpa_kernel(served, tokens):
    q = normal(1, 2 if tokens == 32 else 1, tokens, 64 if tokens == 32 else 8)
    with patch_sdpa():
        for calls in (1, 2):
            exact = attend(q, q, q)
            with only_math():
                assert_close(attend(q, q, q), exact)
            assert served == ["full"] * calls


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 70), (70, 3)])
def test_a_call_of_any_size_is_taken(served, queries, keys):
    q, k = normal(1, 2, queries, 64), normal(1, 2, keys, 64)
    with patch_sdpa(), only_math():
        assert_close(attend(q, k, k), native_sdpa(q, k, k))
    assert served == ["full"]


@pytest.mark.parametrize(
    ("of_q", "of_k", "hip", "is_taken"),
    [
        ((1, 2, 32), (1, 2, 32), None, True),
        ((1, 1, 4), (16, 1, 32), None, True),
        ((1, 2, 32), (1, 2, 31), None, False),
        ((1, 2, 3), (1, 2, 3), "7.2", True),
    ],
)
def test_a_call_that_the_fused_kernels_refuse(served, monkeypatch, of_q, of_k, hip, is_taken):
    monkeypatch.setattr(torch.version, "hip", hip)
    q, k = normal(*of_q, 64), normal(*of_k, 64)
    with patch_sdpa():
        assert_close(attend(q, k, k[..., :32]), native_sdpa(q, k, k[..., :32]))
    assert served == ["full"] * is_taken


def test_it_quantises_only_for_a_gain_or_when_asked(served, monkeypatch):
    q, longer = normal(1, 2, 32, 64), normal(1, 2, 64, 64)
    monkeypatch.setitem(speed.GAINS, "rdna3", {"dense": speed.Gain(64, 64, 0)})
    with only_math():
        for options, x in (({}, q), ({}, longer), ({"precision": "int8"}, q), ({"sol": True}, q)):
            with patch_sdpa(**options):
                attend(x, x, x)
    assert served == ["full", "auto", "int8", "full"]


def test_the_default_patch_trains_at_full_precision(served):
    q = normal(1, 2, 32, 64).requires_grad_()
    with only_math():
        expected = torch.autograd.grad(attend(q, q, q).sum(), q)
        with patch_sdpa(precision="int8"):
            assert_close(*torch.autograd.grad(attend(q, q, q).sum(), q), *expected)
    assert torchattn_ops.call_counts() == {("sage", "triton"): 1, ("sage_backward", "triton"): 1}
    assert set(served) == {"full"}


def test_what_stays_with_torch(served):
    q = normal(1, 2, 32, 64)
    with only_math():
        for options in ({"min_tokens": 33}, {"backend": "aiter"}):
            with patch_sdpa(**options):
                attend(q, q, q)
        with patch_sdpa():
            attend(q, q, q, normal(32, 32).requires_grad_())
            with assume_target("cpu"):
                attend(q, q, q)
            with pytest.raises(TypeError, match="scaled_dot_product_attention"):
                attend(q, q, q, is_causal="yes")
    assert not torchattn_ops.call_counts()


def test_a_gpu_without_matrix_units_gets_the_torch_backend(monkeypatch):
    q = normal(1, 1, 2048, 64)
    with assume_target("gfx1030"), patch_sdpa():
        exact = attend(q, q, q)
        with only_math(), pytest.warns(torchattn_ops.FallbackWarning, match="slower"):
            assert_close(attend(q, q, q), exact)
            attend(q[:, :, :64], q, q)  # there is no memory to save
    assert torchattn_ops.call_counts() == {("sage", "torch"): 1}


def test_autocast_decides_the_dtype_that_torch_is_asked_about(served):
    q = normal(1, 2, 32, 64)
    with patch_sdpa(), torch.autocast("cpu", torch.bfloat16):
        attend(q.float(), q, q)
        assert served == []
        with only_math():
            assert attend(q.float(), q, q).dtype == torch.bfloat16
    assert served == ["full"]


def test_stand_ins_for_traced_tensors_get_torchs_answer_for_the_real_ones():
    q, k, mask = normal(2, 4, 9, 16), normal(2, 4, 7, 16), torch.ones(9, 7, dtype=torch.bool)
    calls = [
        SdpaCall(q, k, k),
        SdpaCall(q, k, k, is_causal=True),
        SdpaCall(q, k, k[..., :8]),
        SdpaCall(q[0], k[0], k[0]),
        SdpaCall(q, k[:1], k[:1]),
        SdpaCall(q, k[:, :1], k[:, :1]),
        SdpaCall(q, k[:, :2], k[:, :2], enable_gqa=True),
        SdpaCall(q[..., ::2], k[..., ::2], k[..., ::2]),
        SdpaCall(q, k, k, mask),
        SdpaCall(q, k, k, mask.expand(4, 9, 7)),
        SdpaCall(q, k, k, mask[:1].expand(2, 1, 1, 7)),
    ]
    answers = []
    for call in calls:
        options = {"is_causal": call.is_causal, "enable_gqa": call.enable_gqa}
        answers.append((name := sdpa_kernel_name(*call[:4], **options)) in FUSED)
        outlines = native._outlines(call, q.dtype)
        assert native._kernel_name(outlines, q.device, *options.values(), False) == name
    assert len(set(answers)) == 2


def test_compiled_code_decides_while_it_is_traced(served):
    def both(q):
        with only_math():
            unfused = attend(q, q, q)
        return unfused, attend(q, q, q)

    compiled = torch.compile(both, backend="eager", fullgraph=True, dynamic=True)
    with patch_sdpa():
        assert_close(*compiled(normal(1, 2, 32, 64)))
        with torch.compiler.set_stance("fail_on_recompile"):
            compiled(normal(1, 2, 8, 64))
    assert served == ["full"] * 2


def test_graphs_follow_the_same_rule(served):
    inputs = tuple(normal(1, 2, 32, 64) for _ in range(3))
    program = torch.export.export(Attention(), inputs)
    of_the_fused_kernel = make_fx(Attention(), tracing_mode="fake")(*inputs)
    torchattn_ops.replace_sdpa(program).module()(*inputs)
    with patch_sdpa():
        torch.export.export(Attention(), inputs).module()(*inputs)
    with only_math():
        torchattn_ops.replace_sdpa(of_the_fused_kernel)(*inputs)
        assert served == []
        torchattn_ops.replace_sdpa(program).module()(*inputs)
        with patch_sdpa():
            exported = torch.export.export(Attention(), inputs)
    exported.module()(*inputs)
    assert served == ["full"] * 2
