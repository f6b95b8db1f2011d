"""What a program could notice of `patch_sdpa` beside its results."""

import os
import pickle
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, qkv, run_python
from support.hosts import ops_run
from torch.overrides import TorchFunctionMode

import torchattn_ops
from torchattn_ops import patch_sdpa
from torchattn_ops.sdpa import native_sdpa


def test_the_function_pickles_as_torchs_and_after_the_patch_too():
    with patch_sdpa(0):
        kept = F.scaled_dot_product_attention
        saved = pickle.dumps((kept, F.multi_head_attention_forward))
        assert pickle.loads(saved)[0] is kept and kept.__doc__ == native_sdpa.__doc__
    assert b"torchattn_ops" not in saved
    assert pickle.loads(saved) == (native_sdpa, F.multi_head_attention_forward)
    assert pickle.loads(pickle.dumps(kept)) is kept


class Watching(TorchFunctionMode):
    def __init__(self, inside=lambda: None):
        super().__init__()
        self.inside, self.seen = inside, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.scaled_dot_product_attention is native_sdpa:
            self.seen += 1
            self.inside()
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("min_tokens", [0, 100, None])
def test_a_mode_sees_the_call(min_tokens):
    inputs = qkv(1, 1, 9, 16)
    with patch_sdpa(min_tokens), Watching() as mode:
        F.scaled_dot_product_attention(*inputs)
    assert mode.seen == 1


@pytest.mark.parametrize("defined", ["before", "inside"])
def test_a_mode_may_keep_the_function_and_supply_its_own_arguments(defined):
    def define():
        table = {F.scaled_dot_product_attention: {"scale": 1.0}}

        class Unscaled(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                return func(*args, **(kwargs or {}), **table.get(func, {}))

        return Unscaled()

    inputs, earlier = qkv(1, 1, 9, 16), define()
    with patch_sdpa(), earlier if defined == "before" else define():
        out = F.scaled_dot_product_attention(*inputs)
    assert torch.equal(out, native_sdpa(*inputs, scale=1.0))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_multihead_attention_can_be_scripted():
    module, x = torch.nn.MultiheadAttention(32, 2), torch.randn(9, 2, 32)
    with patch_sdpa(0):
        out, _ = torch.jit.script(module)(x, x, x, need_weights=False)
    torch.testing.assert_close(out, module(x, x, x)[0])


def test_other_threads_may_patch_and_unpatch_while_a_mode_has_the_call():
    inputs, patches = qkv(1, 1, 9, 16), [patch_sdpa(100)]

    def in_another_thread():
        thread = threading.Thread(target=lambda: patches.append(patch_sdpa(0)) or patches[0].undo())
        thread.start()
        thread.join(20)
        assert not thread.is_alive()

    with Watching(in_another_thread):
        F.scaled_dot_product_attention(*inputs)
    with patches[1]:
        F.scaled_dot_product_attention(*inputs)
    assert ops_run() == {"sage": 1} and F.scaled_dot_product_attention is native_sdpa


FORK = """
import os, signal, threading, torch, torch.nn.functional as F, torchattn_ops
from torchattn_ops.core import counts, reports
from torchattn_ops.sdpa import slot
torch.set_num_threads(1)
q, inside, done = torch.randn(1, 1, 9, 16), threading.Event(), threading.Event()

class Waiting(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.scaled_dot_product_attention:
            with counts._lock, reports._lock, slot.lock:
                inside.set()
                done.wait()
        return func(*args, **(kwargs or {}))

def other():
    with Waiting():
        F.scaled_dot_product_attention(q, q, q)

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
def test_a_child_that_is_forked_while_another_thread_is_inside():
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
