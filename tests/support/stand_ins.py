"""Mocks of aiter and sageattention, with their signatures, demands and known faults."""

import ast
import importlib
import inspect
import sys
import types

import pytest
import torch

import torchattn_ops
from support import ROOT
from torchattn_ops import reference
from torchattn_ops.adapters import guarded
from torchattn_ops.adapters.guards import torch as plain_guards
from torchattn_ops.core.backends import PORTABLE, SM90, TORCH
from torchattn_ops.sdpa import speed
from torchattn_ops.testing import assume_target

FOR_SM90 = "sageattn_qk_int8_pv_fp8_cuda_sm90"


def stub_signatures(package, function):
    """The signatures that csrc_stubs gives a function, one for each overload."""
    signatures = []
    for node in ast.parse((ROOT / "csrc_stubs" / f"{package}.pyi").read_text()).body:
        if isinstance(node, ast.FunctionDef) and node.name == function:
            defaults = [ast.literal_eval(value) for value in node.args.defaults]
            defaults[:0] = [inspect.Parameter.empty] * (len(node.args.args) - len(defaults))
            parameters = [
                inspect.Parameter(arg.arg, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)
                for arg, default in zip(node.args.args, defaults, strict=True)
            ]
            signatures.append(inspect.Signature(parameters))
    return signatures


def assert_matches_stub(function, signature):
    real = list(inspect.signature(function).parameters.values())[: len(signature.parameters)]
    assert [p.replace(annotation=p.empty) for p in real] == list(signature.parameters.values())


def _provide(module, name, signature, body):
    def function(*args, **kwargs):
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        module.calls.append(bound.arguments)
        return body(**bound.arguments)

    function.__signature__ = signature
    setattr(module, name, function)


def _install(monkeypatch, name):
    module = types.ModuleType(name)
    module.calls = []
    monkeypatch.setitem(sys.modules, name, module)
    return module


def _int8(x):
    """One scale for each 32 rows, so that an outlier channel takes the others' precision."""
    blocks = []
    for block in x.float().split(32, 2):
        step = block.abs().amax((2, 3), keepdim=True) / 127
        blocks.append((block / step).nan_to_num(0.0).round() * step.nan_to_num(0.0))
    return torch.cat(blocks, 2)


def _quantised_attention(q, k, v, scale, is_causal, fp8):
    group = q.shape[1] // k.shape[1]
    k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    logits = _int8(q) @ _int8(k).mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if is_causal:
        logits += torch.full_like(logits, -torch.inf).triu(1)
    weights = (logits - logits.amax(3, keepdim=True)).exp()
    if fp8:  # a channel of zeros becomes NaN, and small weights become zero
        step = v.float().abs().amax(2, keepdim=True) / 448
        rounded = [x.to(torch.float8_e4m3fn).float() for x in (weights * 448, v / step)]
        total = rounded[0] @ rounded[1] * (step / 448)
    else:  # fp16 overflows
        total = (weights @ v.half().float()).half()
    return (total / weights.sum(3, keepdim=True)).to(q.dtype), logits.logsumexp(3)


def install_aiter(monkeypatch, early=False):
    """An `early` build has no Sol, and its Sage has no softmax_scale."""

    def demand(*tensors):
        for x in tensors:
            assert x.dtype == torch.bfloat16 and x.is_contiguous() and not x.requires_grad
            assert x.ndim == 4 and x.shape[3] == 128 and x.shape == tensors[0].shape

    def sage(query, key, value, softmax_scale=None):
        demand(query, key, value)
        heads_first = (x.transpose(1, 2) for x in (query, key, value))
        out, _ = _quantised_attention(*heads_first, softmax_scale, False, fp8=True)
        return out.transpose(1, 2).contiguous()

    def sol(query, key, value, softmax_scale, **options):
        demand(query, key, value)
        return reference.sol(query, key, value, scale=softmax_scale, **options).to(query.dtype)

    module = _install(monkeypatch, "aiter")
    [signature] = stub_signatures("aiter", "gfx1201_sage_attention")
    if early:
        signature = signature.replace(parameters=list(signature.parameters.values())[:3])
    else:
        _provide(
            module, "gfx1201_sol_attention", *stub_signatures("aiter", "gfx1201_sol_attention"), sol
        )
    _provide(module, "gfx1201_sage_attention", signature, sage)
    return module


def install_sageattention(monkeypatch, version):
    def sageattn(q, k, v, tensor_layout, is_causal, sm_scale, smooth_k=True, return_lse=False):
        assert version == 1 or q.dtype != torch.float32
        assert q.stride(3) == k.stride(3) == v.stride(3) == 1
        q, k, v = (x if tensor_layout == "HND" else x.transpose(1, 2) for x in (q, k, v))
        if smooth_k and version == 1:
            k -= k.mean(2, keepdim=True)
        out, lse = _quantised_attention(q, k, v, sm_scale, is_causal, fp8=version == 2)
        out = (out if tensor_layout == "HND" else out.transpose(1, 2)).contiguous()
        return (out, lse) if return_lse else out

    def for_sm90(qk_quant_gran, pv_accum_dtype, **others):
        assert pv_accum_dtype == "fp32+fp32"
        return sageattn(**others)

    module = _install(monkeypatch, "sageattention")
    _provide(
        module, "sageattn", stub_signatures("sageattention", "sageattn")[2 - version], sageattn
    )
    if version == 2:
        module.sageattn_qk_int8_pv_fp16_triton = None  # only its presence is looked at
        _provide(module, FOR_SM90, *stub_signatures("sageattention", FOR_SM90), for_sm90)
    return module


def real_package(name):
    """The installed package; skips the test if there is none."""
    module = sys.modules.get(name) or pytest.importorskip(name)
    if getattr(module, "__torchattn_ops_stand_in__", False):
        pytest.skip(f"{name} is our own stand-in")
    return module


def put_on_path(monkeypatch, folder, name, source):
    """Make `import name` run `source`, until the test ends."""
    (folder / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setitem(sys.modules, name, None)  # so that the entry is restored afterwards
    del sys.modules[name]
    importlib.invalidate_caches()


def replace_guard_kernels(monkeypatch):
    """Let the adapters take the guards' definition, which is far quicker than the interpreter."""
    monkeypatch.setattr(
        guarded.GuardedPlan, "_guard", lambda self, step, *args: getattr(plain_guards, step)(*args)
    )


def run_in_torch(call, target):
    return call.run_in_torch(target)


def replace_triton(monkeypatch, run=run_in_torch, refusal=TORCH.refusal, sm90=None):
    """Let the Triton backend serve CPU tensors at once, whether or not Triton is installed.

    Its plans are cached as real ones are. With `sm90`, that function stands for the Gluon kernels.
    """

    def planner(function):
        def plan(call, target):
            call_with = call.with_other_tensors()
            plans.append(lambda *tensors: function(call_with(*tensors), target))
            return plans[-1]

        return plan

    def sm90_refusal(*args):
        return refusal(*args) or (None if sm90 else "this test has none")

    plans = []
    replace_guard_kernels(monkeypatch)
    monkeypatch.setattr(PORTABLE, "refusal", refusal)
    monkeypatch.setattr(PORTABLE, "plan", planner(run))
    monkeypatch.setattr(SM90, "refusal", sm90_refusal)
    monkeypatch.setattr(SM90, "plan", planner(sm90))
    return plans


def assert_refused(backend, reason, op, *args, **kwargs):
    """By name the call raises with the reason, and `auto` passes the backend over."""
    with pytest.raises(torchattn_ops.BackendError, match=reason):
        getattr(torchattn_ops, op)(*args, **kwargs, backend=backend)
    assert torchattn_ops.explain(op, *args, **kwargs).backend != backend
    assert not torchattn_ops.call_counts()


@pytest.fixture
def gains_from_300_tokens(monkeypatch):
    gain = speed.Gain(queries=300, keys=300, work=0, head_dims=(16,))
    monkeypatch.setitem(speed.GAINS, "cdna", {"fp32": gain})
    monkeypatch.setattr("torchattn_ops.sdpa.speed.has_fused_kernel", lambda *_: True)
    replace_triton(monkeypatch)
    with assume_target("gfx90a"):
        yield
