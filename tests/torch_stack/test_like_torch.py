"""Seeded comparisons of every way to replace SDPA with torch's own: results and errors."""

import contextlib
import os
import random

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, randn
from support.random_calls import NUMBERS, draw
from support.replacing import quick_backend, replaced, served  # noqa: F401 (a fixture)
from torch.export import Dim, export
from torch.fx import symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchattn_ops import patch_sdpa, replace_sdpa
from torchattn_ops.integrations import enable_diffusers
from torchattn_ops.integrations.stand_ins.sageattention import sageattn
from torchattn_ops.reference import ROW_TOLERANCE, TOLERANCE, fault, relative_error, row_error

# What is tested is the translation, so the ops' error is kept too small to hide a fault.
EXACT = {"min_tokens": 0, "precision": "full", "backend": "torch"}
# On a GPU, torch's own kernels crash on some misfits, and take a second to build for each shape.
MISFITS, CALLS = (0.1, 600) if DEVICE.type == "cpu" else (0, 80)
MORE = int(os.environ.get("MORE_CASES", "1"))  # a factor, for a longer search


def outcome(function, tensors):
    try:
        return function(*tensors)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        return error


def assert_alike(actual, expected, case, is_eager=True):
    if isinstance(expected, Exception) or isinstance(actual, Exception):
        assert (type(actual), str(actual)) == (type(expected), str(expected)), case
        return

    def facts(x):
        strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
        return x.shape, x.dtype, x.device, x.requires_grad, strides

    assert not is_eager or actual._base is None, case
    assert facts(actual) == facts(expected), case
    assert relative_error(actual, expected) <= 2 * TOLERANCE["full"], case  # each has its own
    assert row_error(actual, expected) <= 2 * ROW_TOLERANCE["full"], case


MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


def test_eager_calls():
    rng, refused = random.Random(0), 0
    for _ in range(CALLS * MORE):
        case, autocast = draw(rng, misfits=MISFITS), rng.random() < 0.15
        with rng.choice(MODES)(), case.kernels(), torch.autocast(DEVICE.type, enabled=autocast):
            expected = outcome(case.module(), case.tensors)
            if isinstance(expected, Exception) and not MISFITS:
                continue  # a layout that torch's kernel cannot read, and that the ops can
            with patch_sdpa(**EXACT):
                assert_alike(outcome(case.module(), case.tensors), expected, case)
        refused += isinstance(expected, Exception)
        assert autocast or served() == (not isinstance(expected, Exception)), case
        served()
    assert refused >= MISFITS * CALLS / 3


def compiled(module, tensors, dynamic, ours):
    torch.compiler.reset()
    function = torch.compile(module, backend="aot_eager", dynamic=dynamic)

    def run(*args):
        with patch_sdpa(**EXACT) if ours else contextlib.nullcontext():
            return function(*args)

    return run


def by_the_backend(module, tensors, dynamic, ours):
    torch.compiler.reset()
    backend = {"backend": "rocmattn", "options": EXACT} if ours else {"backend": "aot_eager"}
    return torch.compile(module, dynamic=dynamic, **backend)


def program(module, tensors, dynamic):
    shapes = [dict.fromkeys(range(x.ndim), Dim.AUTO) for x in tensors] if dynamic else None
    return export(module, tensors, dynamic_shapes=shapes, strict=False)


def exported(module, tensors, dynamic, ours):
    found = program(module, tensors, dynamic)
    return (replace_sdpa(found, **EXACT) if ours else found).module()


def exported_under_a_patch(module, tensors, dynamic, ours):
    with patch_sdpa(**EXACT) if ours else contextlib.nullcontext():
        return program(module, tensors, dynamic).module()


def traced_with_shapes(module, tensors, dynamic, ours):
    graph = symbolic_trace(module)
    FakeTensorProp(graph).propagate(*tensors)
    return replace_sdpa(graph, **EXACT) if ours else graph


def by_make_fx(module, tensors, dynamic, ours):
    mode = "symbolic" if dynamic else "real"
    graph = make_fx(module, pre_dispatch=True, tracing_mode=mode)(*tensors)
    return replace_sdpa(graph, **EXACT) if ours else graph


GRAPHS = [
    compiled,
    by_the_backend,
    exported,
    exported_under_a_patch,
    traced_with_shapes,
    by_make_fx,
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("way", GRAPHS)
@torch.no_grad()
def test_graphs(way, dynamic):
    """A dynamic graph then runs at other lengths. What torch cannot capture is passed over."""
    cases, compared = (6 if dynamic else 12) * MORE, 0  # symbolic sizes are slow to trace
    # On the other kinds of number torch.compile breaks its graph, and FX writes no valid code.
    numbers = {by_the_backend: NUMBERS[:3], traced_with_shapes: [float]}.get(way, NUMBERS[:-1])
    for index in range(cases):
        seed = f"{way.__name__} {dynamic} {index}"
        case, longer = (
            draw(random.Random(seed), misfits=0, numbers=numbers, scale=x) for x in (1, 3)
        )
        calls = [case.tensors, longer.tensors][: 1 + dynamic]
        with case.kernels():
            try:
                theirs = way(case.module(), case.tensors, dynamic, ours=False)
                expected = [theirs(*tensors) for tensors in calls]
            except Exception:
                continue
            ours = way(case.module(), case.tensors, dynamic, ours=True)
            for tensors, wanted in zip(calls, expected, strict=True):
                assert_alike(ours(*tensors), wanted, case, is_eager=False)
                assert served() == 1, case
        compared += 1
    assert compared >= cases // 2


def test_the_sageattention_stand_in():
    rng, compared = random.Random(0), 0
    for _ in range(CALLS // 2):
        case = draw(rng, misfits=0)._replace(afterwards="nothing")
        q, k, v, *mask = case.tensors
        if q.ndim == 4 and q.shape[0] == k.shape[0]:  # the package does not broadcast either
            with rng.choice(MODES)():
                out = sageattn(q, k, v, attn_mask=mask[0] if mask else None, **case.options)
            assert out.is_contiguous() and served() == 1
            assert fault(out, case.module()(*case.tensors), "int8_fp8") is None, case
            compared += 1
    assert compared > CALLS // 6


@pytest.fixture
def wan():
    pytest.importorskip("diffusers")
    from support import tiny_models

    return tiny_models.wan()


@pytest.mark.filterwarnings("ignore::torchattn_ops.FallbackWarning")
def test_calls_inside_a_diffusers_model(wan):
    rng, attention, total = random.Random(0), wan.model.blocks[0].attn1, 0
    attention.forward = lambda hidden_states, case: outcome(case.module(), case.tensors)
    with enable_diffusers(wan.model, precision="full", backend="torch"):
        for _ in range(CALLS * MORE // 2):
            case = draw(rng, misfits=MISFITS)
            with rng.choice(MODES)(), case.kernels():
                expected = outcome(case.module(), case.tensors)
                if isinstance(expected, Exception) and not MISFITS:
                    continue
                assert_alike(attention(case.tensors[0], case=case), expected, case)
            total += served()
    assert total > CALLS // 6


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).square().sum())(x),
    "vjp": lambda f, x: torch.func.vjp(f, x)[1](x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "vmap": lambda f, x: torch.func.vmap(f)(torch.stack([x, -x])),
    "vmap of grad": lambda f, x: torch.func.vmap(torch.func.grad(lambda x: f(x).sum()))(x[None]),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("way", ["eager", "compiled", "backend", "symbolic_trace"])
@sdpa_kernel(SDPBackend.MATH)  # the only kernel with forward-mode derivatives
@torch.no_grad()
def test_torch_func(way, transform):
    class Transformed(torch.nn.Module):
        def forward(self, x):
            return TRANSFORMS[transform](attend, x)

    def attend(x):
        return F.scaled_dot_product_attention(x, x * 0.5, x)

    x = randn(1, 1, 320, 16, dtype=torch.float32)
    expected = Transformed()(x)
    if way in ("eager", "symbolic_trace"):
        with replaced(way, attend) as function:
            actual = TRANSFORMS[transform](function, x)
    elif transform == "functionalize":
        pytest.skip("torch.compile cannot trace it")
    else:
        with replaced(way, Transformed()) as function:
            actual = function(x)
    assert served() == 0
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
