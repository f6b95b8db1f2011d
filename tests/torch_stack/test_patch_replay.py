"""A repeated eager call replays the op's plan, unless something could see or change the op."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_close, qkv, randn
from support.hosts import ops_run
from support.stand_ins import replace_triton, run_in_torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torchattn_ops
from torchattn_ops import BackendError, FallbackWarning, call_counts, patch_sdpa
from torchattn_ops.core import cache, registry, watch
from torchattn_ops.sdpa import eager, native_sdpa
from torchattn_ops.testing import assume_target


def attend(*args, **kwargs):
    return F.scaled_dot_product_attention(*args, **kwargs)


def spy_on(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


@pytest.fixture
def dispatched(monkeypatch):
    """The calls that have reached an op's kernel through torch's dispatcher."""
    return spy_on(monkeypatch, registry, "serve")


@pytest.fixture
def inputs():
    """q, k and v of a call that has been made before, under a patch that is still in force."""
    with patch_sdpa(0, precision="full"):
        attend(*qkv(1, 2, 9, 16))
        yield qkv(1, 2, 9, 16)


CALLS = {
    "plain": (4, None, {}),
    "causal": (4, None, {"is_causal": True, "scale": 0.3}),
    "grouped": (2, None, {"enable_gqa": True}),
    "masked": (4, (1, 1, 70), {}),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("case", CALLS)
def test_a_repeat_looks_up_one_signature_and_skips_the_dispatcher(monkeypatch, case, mode):
    kv_heads, mask_shape, options = CALLS[case]

    def new_inputs():
        mask = mask_shape and randn(*mask_shape)
        return randn(1, 4, 70, 16), *qkv(1, kv_heads, 70, 16)[:2], mask

    with mode(), patch_sdpa(0):
        attend(*new_inputs(), **options)
        args = new_inputs()
        expected = torchattn_ops.sage(
            *args, **{x: options[x] for x in options.keys() - {"enable_gqa"}}
        )
        looked_up = spy_on(monkeypatch, cache, "find")
        assert torch.equal(attend(*args, **options), expected)
    assert len(looked_up) == 1 and ops_run() == {"sage": 3}


def test_sol_is_replayed_with_its_options(dispatched):
    inputs = qkv(1, 2, 300, 16)
    with patch_sdpa(0, sol={"tau": 2, "sink_tokens": 64}):
        outs = [attend(*inputs) for _ in range(2)]
    assert not dispatched
    expected = torchattn_ops.sol(*inputs, tau=2, sink_tokens=64, tensor_layout="HND")
    assert all(torch.equal(out, expected) for out in outs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_is_replayed_as_the_op_applies_it(dispatched, dtype):
    args = *qkv(1, 2, 9, 16, dtype=dtype), randn(9, 9, dtype=torch.float32)
    with patch_sdpa(0):
        assert attend(*args).dtype == dtype
        with torch.autocast(DEVICE.type, torch.bfloat16):
            outs = [attend(*args) for _ in range(2)]
            assert torch.is_autocast_enabled(DEVICE.type) and not dispatched
            expected = torchattn_ops.sage(*args)
    for out in outs:
        torch.testing.assert_close(out, expected, rtol=0, atol=0)


class PassingOn(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def watching():
    watch.watchers.append(lambda seen: None)
    yield
    watch.watchers.clear()


OBSERVERS = {
    "dispatch mode": PassingOn,
    "function mode": lambda: torch.device(DEVICE),
    "profiler": lambda: torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]),
    "watcher": watching,
}


@pytest.mark.parametrize("observer", OBSERVERS)
def test_an_observer_gets_a_call_of_the_op(inputs, dispatched, observer):
    with OBSERVERS[observer]():
        out = attend(*inputs)
    assert len(dispatched) == 1
    assert torch.equal(out, attend(*inputs)) and len(dispatched) == 1


def test_a_trace_of_real_tensors_records_the_op(inputs):
    assert "rocmattn.sage" in make_fx(lambda *args: attend(*args))(*inputs).code


def test_a_lazily_negated_view_is_resolved(inputs, dispatched):
    q, k, v = inputs
    assert torch.equal(attend(q, k, v._neg_view()), attend(q, k, -v))
    assert len(dispatched) == 1


def test_meta_tensors_reach_no_plan(inputs):
    for _ in range(2):
        assert attend(*(x.to("meta") for x in inputs)).is_meta
    assert ops_run() == {"sage": 1}


def test_training_is_never_replayed(inputs):
    q, k, v = inputs
    expected, q = native_sdpa(q, k, v), q.requires_grad_()
    for out in (attend(q, k, v), checkpoint(attend, q, k, v, use_reentrant=True)):
        assert out.requires_grad and torch.equal(out, expected)
    assert ops_run() == {"sage": 1}


def test_strict_raises_for_a_call_that_was_left_before():
    q = randn(1, 1, 2048, 64)
    with patch_sdpa(strict=True), assume_target("cpu"):
        attend(q, q, q)
        with (
            pytest.raises(BackendError, match="forward-mode"),
            torch.autograd.forward_ad.dual_level(),
        ):
            attend(q, q, q)


def test_the_strides_follow_sdpa_kernel(inputs):
    q = randn(1, 9, 2, 16).transpose(1, 2)
    for context in (contextlib.nullcontext, lambda: sdpa_kernel(SDPBackend.MATH)) * 2:
        with context():
            assert attend(q, q, q).stride()[1:] == native_sdpa(q, q, q).stride()[1:]


def test_a_plan_that_breaks_is_routed_again(monkeypatch):
    outcomes = iter([False, False])

    def run(call, target):
        if next(outcomes, True):
            raise RuntimeError("a fault")
        return run_in_torch(call, target)

    replace_triton(monkeypatch, run=run)
    inputs = qkv(1, 2, 9, 16)
    with (
        assume_target("gfx90a"),
        patch_sdpa(0, precision="full"),
        pytest.warns(FallbackWarning, match="a fault"),
    ):
        outs = [attend(*inputs) for _ in range(5)]
    for out in outs:
        assert_close(out, native_sdpa(*inputs))
    assert call_counts() == {("sage", "triton"): 2, ("sage", "torch"): 3}


@pytest.mark.parametrize("options", [{}, {"min_tokens": 100}, {"strict": True}], ids=str)
def test_short_calls_of_growing_length_look_nothing_up(monkeypatch, options):
    signatures = spy_on(monkeypatch, eager, "signature_of")
    with patch_sdpa(**options):
        for keys in range(1, 5):
            q, k = randn(1, 2, 1, 16), randn(1, 2, keys, 16)
            assert torch.equal(attend(q, k, k), native_sdpa(q, k, k))
    assert not signatures


def test_a_training_call_does_not_decide_the_strides_of_later_inference():
    """torch runs another kernel, with other strides, for a mask that needs a gradient."""
    q, k, v = (x.float().transpose(1, 2) for x in qkv(1, 128, 2, 32))
    bias = randn(1, 2, 128, 128).float()
    with patch_sdpa(min_tokens=1):
        attend(q, k, v, bias.clone().requires_grad_())
        with torch.no_grad():
            assert attend(q, k, v, bias).stride() == native_sdpa(q, k, v, bias).stride()
    assert ops_run() == {"sage": 1}
