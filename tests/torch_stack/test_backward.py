"""The ops' gradients under torch.compile, export, autocast and checkpointing.

Most tests ask for the bits of a plain call, which tests/ops compares with float64.
"""

import functools
import io

import pytest
import torch
from support import DEVICE, randn
from support.gradients import assert_gradients_close, exact
from support.op_samples import TRAINABLE, arguments, dynamic_shapes, sample
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torchattn_ops

EXACTLY = {"rtol": 0, "atol": 0}
BACKEND = "triton" if DEVICE.type == "cuda" else "torch"
every_op = pytest.mark.parametrize("op", TRAINABLE)


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setenv("TORCHATTN_OPS_BACKEND", BACKEND)


def inputs_of(op, length=70, dtype=torch.bfloat16):
    """`sample`, and then a sink for the ops that take one."""
    tensors = [x.to(dtype) if x.is_floating_point() else x for x in sample(op, length)]
    sink = [randn(tensors[0].shape[1], dtype=torch.float32)] * op.startswith("sage")
    return (*tensors, *sink)


def call_of(op, tensors):
    """`arguments`, with every option of the dense ops. Only sage and Sol are quantised."""
    if not op.startswith("sage"):
        args, options = arguments(op, tensors)
        return args, options | {"precision": "int8" if op == "sol" else "full"}
    args, options = arguments(op, tensors[:-1])
    options |= {"window": [40, 9], "align": "lower_right", "softcap": 2.0}
    if op == "sage":
        return (*args, None, tensors[-1]), options | {"precision": "int8"}
    return (*args, tensors[-1]), options | {"precision": "full"}


class Attention(torch.nn.Module):
    def __init__(self, op, **options):
        super().__init__()
        self.op, self.options = op, options

    def forward(self, *tensors):
        args, options = call_of(self.op, tensors)
        return getattr(torchattn_ops, self.op)(*args, **options | self.options)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def leaves(tensors):
    return tuple(x.detach().requires_grad_(x.is_floating_point()) for x in tensors)


def train(model, tensors):
    """Return the results and the gradients. Those of the results are the results themselves."""
    tensors = leaves(tensors)
    results = as_tuple(model(*tensors))
    torch.autograd.backward(results, [x.detach().nan_to_num(neginf=0) for x in results])
    return *results, *(x.grad for x in tensors if x.requires_grad)


def trained(op, model, tensors, forwards=1):
    """`train`, asserting how often our ops ran."""
    torchattn_ops.reset_call_counts()
    result = train(model, tensors)
    assert torchattn_ops.call_counts() == {(op, BACKEND): forwards, (f"{op}_backward", BACKEND): 1}
    return result


@every_op
def test_opcheck_of_an_op_that_requires_grad(op):
    torch.library.opcheck(getattr(torch.ops.rocmattn, op), *call_of(op, leaves(inputs_of(op, 10))))
    assert set(torchattn_ops.call_counts()) == {(op, BACKEND), (f"{op}_backward", BACKEND)}


@every_op
def test_a_backward_op_on_broadcast_tensors(backend, op):
    q, k, v, *rest = inputs_of(op, 10)
    if op == "block_sparse":  # with one summary alone, q's gradient would be rounding noise
        rest[:2] = torch.zeros_like(rest[0]), torch.ones_like(rest[1])
    k, v = k[:, :1].expand_as(k), v.mT.contiguous().mT
    args, options = call_of(op, (q, k, v, *rest))
    out, *lse = as_tuple(backend(op, *args, **options))
    grads = [randn(1, dtype=x.dtype).expand_as(x) for x in (out, *lse)]
    leading = *(*grads, None)[:2], out if options["precision"] == "full" else None
    backward, named = getattr(torch.ops.rocmattn, f"_{op}_backward"), {"backend": backend.name}
    torch.library.opcheck(backward, (*leading, *args), options | named)
    actual = backward(*leading, *args, **options, **named)
    assert_gradients_close(actual, exact(op, args, options, grads))


@every_op
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_graph_trains_at_every_length(op, compiler):
    model = Attention(op)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=compiler)
    for length in (70, 64, 129, 200):
        inputs = inputs_of(op, length)
        with torch.compiler.set_stance("default" if length == 70 else "fail_on_recompile"):
            assert_close(trained(op, compiled, inputs), train(model, inputs), **EXACTLY)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_compiled_function_follows_its_options(compiler):
    def attend(q, k, v, sink, **options):
        return torchattn_ops.sage(q, k, v, None, sink, **options)

    inputs = inputs_of("sage", 20)
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend=compiler)
    for scale, softcap, left in ((0.1, 2.0, 5), (0.1, 1.0, 5), (0.2, 1.0, 5), (0.2, 1.0, 9)):
        options = {"scale": scale, "softcap": softcap, "window": (left, 0)}
        actual = trained("sage", functools.partial(compiled, **options), inputs)
        assert_close(actual, train(functools.partial(attend, **options), inputs), **EXACTLY)


@every_op
def test_an_exported_program_trains(op):
    class OfATuple(Attention):  # torch 2.9 cannot load a program that takes *args
        def forward(self, tensors):
            return super().forward(*tensors)

    inputs, file = inputs_of(op), io.BytesIO()
    shapes = (*dynamic_shapes(op, torch.export.Dim("length")), None)[: len(inputs)]
    torch.export.save(torch.export.export(OfATuple(op), (inputs,), dynamic_shapes=(shapes,)), file)
    loaded, inputs = torch.export.load(io.BytesIO(file.getvalue())).module(), inputs_of(op, 133)
    actual = trained(op, lambda *tensors: loaded(tensors), inputs)
    assert_close(actual, train(Attention(op), inputs), **EXACTLY)


@every_op
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_wherever_backward_is_called(op, compiled):
    model, inputs = Attention(op), inputs_of(op, dtype=torch.float32)
    expected = train(lambda *x: model(*(y.half() for y in x[:3]), *x[3:]), inputs)
    model = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    autocast = torch.autocast(DEVICE.type, torch.float16)
    assert_close(trained(op, autocast(model), inputs), expected, **EXACTLY)
    with autocast:
        assert_close(trained(op, model, inputs), expected, **EXACTLY)


@every_op
def test_autocast_leaves_alone_the_backward_of_a_call_outside_it(op):
    model, inputs = Attention(op), inputs_of(op, dtype=torch.float32)
    expected = train(model, inputs)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        actual = trained(op, torch.autocast(DEVICE.type, enabled=False)(model), inputs)
    assert_close(actual, expected, **EXACTLY)


@every_op
@pytest.mark.parametrize(
    ("kind", "compiled"),
    [(kind, False) for kind in ("reentrant", "plain", "saving the op")]
    + [(kind, True) for kind in ("plain", "saving the op")],
)
def test_checkpoints(op, kind, compiled):
    attention, inputs, options = Attention(op), inputs_of(op), {}
    if kind == "saving the op":
        saved = [getattr(torch.ops.rocmattn, op).default]
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, saved)

    def block(q, *rest):
        return tuple(x.square() for x in as_tuple(attention(-q, *rest)))

    def model(*tensors):
        return checkpoint(block, *tensors, use_reentrant=kind == "reentrant", **options)

    model = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    actual = trained(op, model, inputs, forwards=1 if options else 2)
    assert_close(actual, train(block, inputs), **EXACTLY)


def test_a_compiled_loss_of_the_lse_alone():
    def loss(*tensors):
        return Attention("sage_with_lse")(*tensors)[1].clamp_min(0).sum()

    inputs = inputs_of("sage_with_lse")
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(trained("sage_with_lse", compiled, inputs), train(loss, inputs), **EXACTLY)


def test_a_compiled_call_refuses_only_when_its_backward_runs():
    def by_content(q, k, v, bias):
        return torchattn_ops.sol(q, k, v, tensor_layout="HND", grouping="content")

    inputs = *sample("sage"), randn(70, 70)
    for function, words in (
        (by_content, "grouping='content'"),
        (torchattn_ops.sage, "attn_mask that requires grad"),
    ):
        out = torch.compile(function, fullgraph=True, backend="aot_eager")(*leaves(inputs))
        assert torch.equal(out, function(*inputs))
        with pytest.raises(RuntimeError, match=words):
            out.sum().backward()
