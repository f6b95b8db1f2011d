"""Training with SDPA replaced: exact by default, and alike in both runs of a checkpoint."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, randn
from support.hosts import ops_run
from support.replacing import LOSSY, quick_backend, replaced, served  # noqa: F401 (a fixture)
from torch.export import Dim, export
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torchattn_ops
from torchattn_ops import ArgumentError, BackendError, FallbackWarning, patch_sdpa, replace_sdpa
from torchattn_ops.sdpa import function as sdpa_function
from torchattn_ops.sdpa import native
from torchattn_ops.testing import assume_target

pytestmark = pytest.mark.filterwarnings("error::torchattn_ops.FallbackWarning")

WAYS = ["eager", "compiled", "backend", "symbolic_trace"]
assert_close = functools.partial(torch.testing.assert_close, atol=1e-3, rtol=1e-4)


class Block(torch.nn.Module):
    def __init__(self, frozen=False):
        super().__init__()
        self.qkv, self.out = torch.nn.Linear(16, 48), torch.nn.Linear(16, 16)
        self.frozen = frozen

    def forward(self, x):
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.frozen):
            q, k, v = self.qkv(x * 3).unflatten(-1, (3, 1, 16)).permute(2, 0, 3, 1, 4)
            attended = self.attend(q, k, v)
        return x + self.out(attended[:, 0])

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)


class OwnCheckpoint(torch.autograd.Function):
    """As the older diffusion code bases have it."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.function(x := ctx.x.detach().requires_grad_()).backward(grad)
        return None, x.grad


CHECKPOINTS = {
    "none": lambda function, x: function(x),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "by hooks": functools.partial(checkpoint, use_reentrant=False),
    "own": OwnCheckpoint.apply,
}


def gradients(module, function, wrap, x):
    module.zero_grad()
    wrap(function, x := x.clone().requires_grad_()).square().sum().backward()
    return x.grad, [each.grad for each in module.parameters()]


@pytest.mark.parametrize("wrap", CHECKPOINTS)
@pytest.mark.parametrize("way", ["eager", "compiled", "backend"])
@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
def test_training_gets_torchs_gradients_and_inference_the_ops(way, wrap, frozen):
    module, x = Block(frozen).to(DEVICE), randn(1, 320, 16, dtype=torch.float32)
    expected = gradients(module, module, CHECKPOINTS[wrap], x)
    with replaced(way, module) as function:
        for _ in range(2):  # so that each finds the other's graph in the caches
            with torch.no_grad():
                function(x.clone().requires_grad_())
            assert served() == 1
            actual = gradients(module, function, CHECKPOINTS[wrap], x)
            if frozen and wrap == "none":  # it is inference, whose result is then trained on
                assert served() == 1
            else:
                assert served() == 0
                assert_close(actual, expected)


@pytest.mark.parametrize("wrap", CHECKPOINTS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_through_a_checkpoint(mode, wrap):
    """Under no_grad an autograd Function looks just as it does in training."""
    module, x = Block(frozen=False).to(DEVICE), randn(1, 320, 16, dtype=torch.float32)
    with patch_sdpa(**LOSSY), mode():
        CHECKPOINTS[wrap](module, x.requires_grad_())
    assert served() == (mode is torch.inference_mode or wrap in ("none", "by hooks"))


@pytest.mark.parametrize("way", ["eager", "inductor"])  # Inductor has caches on disk
def test_checkpointed_multihead_attention(way):
    class Layer(torch.nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, x, need_weights=False)[0]

    module, x = Layer(16, 1, device=DEVICE), 3 * randn(320, 1, 16, dtype=torch.float32)
    expected = gradients(module, module, CHECKPOINTS["reentrant"], x)
    with replaced(way, module) as function:
        with torch.no_grad():
            function(x.clone().requires_grad_())
        actual = gradients(module, function, CHECKPOINTS["reentrant"], x)
    assert served() == 1
    assert_close(actual, expected)


class Attend(torch.nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x[:, None] * 2, x[:, None], x[:, None])


def runs_and_a_backward(op, wrap):
    return {op: 1 if wrap == "none" else 2, f"{op}_backward": 1}


@pytest.mark.parametrize("wrap", ["none", "reentrant", "by hooks"])
@pytest.mark.parametrize("way", WAYS)
@sdpa_kernel(SDPBackend.MATH)
def test_without_a_fused_kernel_training_is_ours_and_exact(way, wrap):
    module, x = Attend(), randn(1, 320, 16, dtype=torch.float32)
    expected = gradients(module, module, CHECKPOINTS[wrap], x)
    with replaced(way, module, precision="int8") as function:
        actual = gradients(module, function, CHECKPOINTS[wrap], x)
    assert ops_run() == runs_and_a_backward("sage", wrap)
    assert_close(actual, expected)


@pytest.mark.parametrize("wrap", ["none", "reentrant", "by hooks"])
@pytest.mark.parametrize("way", WAYS)
def test_with_train_the_options_apply(way, wrap):
    def by_hand(x):
        x = x[:, None]
        return torchattn_ops.sol(x * 2, x, x, tau=3.0, tensor_layout="HND", backend="torch")

    module, x = Attend(), randn(1, 320, 16, dtype=torch.float32)
    expected = gradients(module, by_hand, CHECKPOINTS["none"], x)
    served()
    with replaced(way, module, train=True) as function:
        actual = gradients(module, function, CHECKPOINTS[wrap], x)
    assert ops_run() == runs_and_a_backward("sol", wrap)
    assert_close(actual, expected)


@pytest.mark.parametrize("way", ["compiled", "backend"])
@pytest.mark.parametrize("train", [False, True])
@sdpa_kernel(SDPBackend.MATH)
def test_a_checkpoint_inside_the_graph(way, train):
    module, x = Attend(), randn(1, 320, 16, dtype=torch.float32)
    with replaced("eager", module, train=train):
        expected = gradients(module, module, CHECKPOINTS["none"], x)
    served()
    with replaced(way, lambda x: checkpoint(module, x, use_reentrant=False), train=train) as f:
        assert_close(gradients(module, f, CHECKPOINTS["none"], x), expected)
    assert set(ops_run()) == set(runs_and_a_backward("sol" if train else "sage", "none"))


class Biased(Block):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.randn(1, 320))

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, self.bias * 2)


@pytest.mark.parametrize("wrap", ["none", "reentrant", "by hooks"])
@pytest.mark.parametrize("way", ["eager", "compiled", "backend"])
def test_a_learned_bias_stays_with_torch_in_both_runs(way, wrap):
    module, x = Biased().to(DEVICE), randn(1, 320, 16, dtype=torch.float32)
    expected = gradients(module, module, CHECKPOINTS[wrap], x)
    with replaced(way, module, train=True) as function:
        assert_close(gradients(module, function, CHECKPOINTS[wrap], x), expected)
    assert not ops_run()


def test_a_constant_mask_is_served_and_dropout_is_not():
    q = randn(1, 2, 70, 16, dtype=torch.float32).requires_grad_()
    bias = randn(70, 70, dtype=torch.float32)

    def found():
        out = F.scaled_dot_product_attention(q, q, q, bias)
        out = checkpoint(F.scaled_dot_product_attention, out, q, q, bias > -1, use_reentrant=False)
        return torch.autograd.grad(out.square().sum(), q)

    expected = found()
    with patch_sdpa(0, strict=True), sdpa_kernel(SDPBackend.MATH):
        assert_close(found(), expected)
        with pytest.raises(BackendError, match="dropout"):
            F.scaled_dot_product_attention(q, q, q, dropout_p=0.1)
    assert ops_run() == {"sage": 3, "sage_backward": 2}


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_a_kernel_without_a_backward_is_no_kernel_in_either_run(monkeypatch, way):
    """As torch's flash kernel on some GPUs, for wide heads."""

    def kernel(q, *args, **kwargs):
        return "math" if q.requires_grad and torch.is_grad_enabled() else "flash"

    for owner in (native, sdpa_function):
        monkeypatch.setattr(owner, "sdpa_kernel_name", kernel)
    monkeypatch.setattr(sdpa_function, "mem_efficient_sdp_enabled", lambda: False)
    monkeypatch.setattr("torchattn_ops.sdpa.speed.SLIGHT_WORK", 0)
    module, x = Attend(), randn(1, 320, 16, dtype=torch.float32)
    with assume_target("gfx1101"), replaced(way, module, min_tokens=None, sol=False) as function:
        with torch.no_grad():
            function(x)
        gradients(module, function, CHECKPOINTS["reentrant"], x)
    assert ops_run() == {"sage": 2, "sage_backward": 1}


def test_a_function_is_inference_in_inference_mode_and_saved_tensor_hooks_under_no_grad():
    class Wrapping(torch.autograd.Function):
        forward = staticmethod(lambda q: F.scaled_dot_product_attention(q, q, q))
        setup_context = staticmethod(lambda ctx, inputs, output: None)

    q = randn(1, 1, 9, 16)
    with patch_sdpa(0, strict=True):
        with torch.inference_mode():
            Wrapping.apply(q)
        with torch.no_grad(), torch.autograd.graph.save_on_cpu():
            F.scaled_dot_product_attention(q, q, q)
        assert served() == 2
        for needs_gradient in (False, True):
            Wrapping.apply(q.requires_grad_(needs_gradient))
    assert served() == 0


def test_a_patch_that_ends_between_the_two_runs_warns():
    x = randn(1, 320, 16, dtype=torch.float32).requires_grad_()
    with pytest.warns(FallbackWarning, match="inside the `with`"), patch_sdpa(**LOSSY, train=True):
        checkpoint(Attend(), x, use_reentrant=True)


def test_train_is_checked_at_once():
    with pytest.raises(ArgumentError, match=r"train=True.*grouping='position'"):
        patch_sdpa(sol={"grouping": "content", "keep": 0.2}, train=True)
    with pytest.raises(ArgumentError, match="train"):
        patch_sdpa(train="yes")


@pytest.mark.parametrize("wrap", ["none", "reentrant", "by hooks"])
@pytest.mark.parametrize("least", [0, 100], ids=["fixed", "chosen at each call"])
def test_an_exported_program_is_trained_with_the_ops_that_it_holds(wrap, least):
    module, x = Attend(), randn(1, 320, 16, dtype=torch.float32)
    with replaced("eager", module, train=True):
        expected = gradients(module, module, CHECKPOINTS["none"], x)
    program = export(module, (x,), dynamic_shapes=[{1: Dim("tokens", min=2)} if least else None])
    program = replace_sdpa(program, **LOSSY, sol_min_tokens=least)
    assert ("rocmattn._sdpa" in str(program.graph)) == bool(least)
    served()
    assert_close(gradients(module, program.module(), CHECKPOINTS[wrap], x), expected)
    assert ops_run() == runs_and_a_backward("sol", wrap)
    if least and wrap == "none":
        out = torch.compile(program.module(), backend="aot_eager")(x.requires_grad_())
        with pytest.raises(RuntimeError, match="_sdpa is for inference only"):
            out.sum().backward()
