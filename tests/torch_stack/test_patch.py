"""`patch_sdpa` beside other code: modes, subclasses, pickles, threads and forks."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_close, qkv, run_python
from support.hosts import ops_run
from torch.overrides import TorchFunctionMode

import torchattn_ops
from torchattn_ops import FallbackWarning, patch_sdpa
from torchattn_ops.sdpa import native_sdpa


def test_the_function_can_be_pickled_during_and_after_the_patch():
    with patch_sdpa(0):
        kept = F.scaled_dot_product_attention, F.multi_head_attention_forward
        assert pickle.loads(saved := pickle.dumps(kept)) == kept
    assert pickle.loads(saved) == (kept[0], F.multi_head_attention_forward)


class Doubling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.scaled_dot_product_attention:
            return 2 * func(*args, **(kwargs or {}), scale=1.0)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("min_tokens", [0, 100, None])
def test_a_mode_sees_the_call_once_and_may_supply_its_own_arguments(min_tokens):
    inputs = qkv(1, 1, 9, 16)
    expected = 2 * native_sdpa(*inputs, scale=1.0)
    with patch_sdpa(min_tokens, precision="full"):
        F.scaled_dot_product_attention(*inputs)  # what is remembered of it must not bypass the mode
        with Doubling(), pytest.warns(FallbackWarning, match="Doubling .* saved before the patch"):
            assert_close(F.scaled_dot_product_attention(*inputs), expected)
            assert_close(torchattn_ops.scaled_dot_product_attention(*inputs), expected)
    assert ops_run() == ({"sage": 3} if min_tokens == 0 else {})


def test_under_a_mode_someone_elses_wrapper_runs_once(monkeypatch, caplog):
    inputs = qkv(1, 1, 9, 16)
    with patch_sdpa(0), monkeypatch.context() as theirs, caplog.at_level("INFO", "torchattn_ops"):
        ours = F.scaled_dot_product_attention
        theirs.setattr(F, "scaled_dot_product_attention", lambda *args: -ours(*args))
        with Doubling():  # as without the patch, it does not recognise the wrapped function
            out = F.scaled_dot_product_attention(*inputs)
    assert torch.equal(out, -native_sdpa(*inputs))
    assert "left to torch: a TorchFunctionMode" in caplog.text


@pytest.mark.filterwarnings("error::torchattn_ops.FallbackWarning")
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("options", [{}, {"min_tokens": 0}, {"strict": True}], ids=str)
def test_diffusers_perturbed_attention_guidance(options, compiled):
    skip = pytest.importorskip("diffusers.hooks.layer_skip").AttentionScoreSkipFunctionMode

    def attend(q, k, v):
        with skip():
            perturbed = F.scaled_dot_product_attention(query=q, key=k, value=v)
            cross = F.scaled_dot_product_attention(q[:, :, :5], k, v)  # the mode passes it on
        return perturbed, cross, F.scaled_dot_product_attention(q, k, v)

    inputs = qkv(1, 2, 9, 16)
    expected = attend(*inputs)
    torch.compiler.reset()
    function = torch.compile(attend, backend="eager", fullgraph=True) if compiled else attend
    with patch_sdpa(**options, precision="full"):
        for _ in range(2):
            perturbed, *others = function(*inputs)
            assert torch.equal(perturbed, inputs[2])
            for out, wanted in zip(others, expected[1:], strict=True):
                assert_close(out, wanted)
    assert ops_run() == ({"sage": 4} if "min_tokens" in options else {})


@pytest.mark.filterwarnings("error::torchattn_ops.FallbackWarning")
def test_torchs_own_modes_leave_the_patch_in_force():
    with torch.device(DEVICE), patch_sdpa(0):
        F.scaled_dot_product_attention(*qkv(1, 2, 64, 32))
    assert ops_run() == {"sage": 1}


def test_a_subclass_is_given_torchs_function():
    class Negating(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            out = super().__torch_function__(func, types, args, kwargs)
            return -out if func is native_sdpa else out

    q, k, v = qkv(1, 2, 9, 16)
    with patch_sdpa(0), pytest.warns(FallbackWarning, match="Negating.* compare with .*native"):
        out = F.scaled_dot_product_attention(q, k.as_subclass(Negating), v)
    assert torch.equal(out, -native_sdpa(q, k, v))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_multihead_attention_can_be_scripted():
    module, x = torch.nn.MultiheadAttention(32, 2), torch.randn(9, 2, 32)
    with patch_sdpa(0):
        out, _ = torch.jit.script(module)(x, x, x, need_weights=False)
    torch.testing.assert_close(out, module(x, x, x)[0])


def test_a_patch_holds_in_every_thread_and_any_may_undo_it():
    inputs, patch = qkv(1, 1, 9, 16), patch_sdpa(0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: F.scaled_dot_product_attention(*inputs)).result()
        pool.submit(patch.undo).result()
    assert ops_run() == {"sage": 1} and F.scaled_dot_product_attention is native_sdpa


FORK = """
import os, signal, threading, torch, torch.nn.functional as F, torchattn_ops
from torchattn_ops.core import counts
from torchattn_ops.sdpa.patch import _lock
torch.set_num_threads(1)
q, inside, done = torch.randn(1, 1, 9, 16), threading.Event(), threading.Event()

def other():
    with counts._lock, _lock:
        inside.set()
        done.wait()

patch = torchattn_ops.patch_sdpa(0)
threading.Thread(target=other).start()
inside.wait()
if not os.fork():
    signal.alarm(30)
    F.scaled_dot_product_attention(q, q, q)
    patch.undo()
    os._exit(torchattn_ops.call_counts().total())
print(os.waitstatus_to_exitcode(os.wait()[1]))
done.set()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_while_another_thread_holds_the_locks():
    assert run_python("-c", FORK).stdout.strip() == "1"


@pytest.mark.parametrize("min_tokens", [0, None])
@pytest.mark.parametrize(("before", "inside"), [(True, False), (False, True)])
def test_what_a_program_sets_inside_a_patch_stays(monkeypatch, min_tokens, before, inside):
    mha, config = torch.backends.mha, torch.compiler.config
    monkeypatch.setattr(mha, "_is_fastpath_enabled", before)
    monkeypatch.setattr(F, "multi_head_attention_forward", F.multi_head_attention_forward)
    with config.patch(cache_key_tag="first "):
        with patch_sdpa(min_tokens):
            mha.set_fastpath_enabled(inside)
            config.cache_key_tag += "second"
            F.multi_head_attention_forward = print
            patch_sdpa(5).undo()
        assert config.cache_key_tag == "first second"
    assert mha.get_fastpath_enabled() is inside and F.multi_head_attention_forward is print


@pytest.mark.parametrize("number", [np.float64, np.float32, torch.tensor])
def test_options_may_be_numbers_that_are_not_pythons(number):
    inputs, options = qkv(1, 1, 200, 16), {"tensor_layout": "HND", "precision": "full"}
    expected = torchattn_ops.sol(*inputs, scale=0.25, keep=0.5, **options)
    given = {"scale": number(0.25), "keep": number(0.5)}
    assert torch.equal(torchattn_ops.sol(*inputs, **given, **options), expected)
    compiled = torch.compile(torchattn_ops.sol, backend="aot_eager")
    assert torch.equal(compiled(*inputs, **given, **options), expected)
    with patch_sdpa(np.int64(0), True, precision="full", sol={"keep": given["keep"]}):
        assert_close(F.scaled_dot_product_attention(*inputs, scale=given["scale"]), expected)
    assert ops_run() == {"sol": 4}
