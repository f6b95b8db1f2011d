"""The ops under torch.compile, export, FX and autocast. test_backward.py has their gradients."""

import io

import pytest
import torch
from support import DEVICE, qkv, run_python
from support.op_samples import OPS, Attention, arguments, dynamic_shapes, sample
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import torchattn_ops

EXACTLY = {"rtol": 0, "atol": 0, "check_stride": True}
every_op = pytest.mark.parametrize("op", OPS)


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setenv("TORCHATTN_OPS_BACKEND", "triton" if DEVICE.type == "cuda" else "torch")


def first(result):
    return result[0] if isinstance(result, tuple) else result


def in_graph(module):
    return [str(node.target) for node in module.graph.nodes if "rocmattn" in str(node.target)]


@every_op
def test_opcheck(backend, op):
    args, kwargs = arguments(op, sample(op, 10))
    torch.library.opcheck(getattr(torch.ops.rocmattn, op), args, kwargs | {"backend": backend.name})
    assert set(torchattn_ops.call_counts()) == {(op, backend.name)}


@every_op
def test_one_inductor_graph_serves_every_length(op):
    model, counter = Attention(op), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for length in (70, 128 if op == "sol_blocks" else 64, 129, 200):  # torch specialises on 1 block
        inputs = sample(op, length)
        assert_close(compiled(inputs), model(inputs), **EXACTLY)
    assert counter.frame_count == 1


@every_op
def test_export_save_and_load(op):
    model, file = Attention(op), io.BytesIO()
    length = torch.export.Dim("length", min=65 if op == "sol_blocks" else None)
    shapes = (dynamic_shapes(op, length),)
    program = torch.export.export(model, (sample(op),), dynamic_shapes=shapes)
    torch.export.save(program.run_decompositions(), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    assert in_graph(loaded) == [f"rocmattn.{op}.default"]
    inputs = sample(op, 133)
    assert_close(loaded.module()(inputs), model(inputs), **EXACTLY)


@every_op
@pytest.mark.parametrize("tracer", ["symbolic_trace", "real", "fake", "symbolic"])
def test_fx(op, tracer):
    inputs = sample(op)

    def call(tensors):
        args, kwargs = arguments(op, [tensors[i] for i in range(len(inputs))])
        return getattr(torchattn_ops, op)(*args, **kwargs)

    if tracer == "symbolic_trace":
        traced = torch.fx.symbolic_trace(call)
    else:
        traced = make_fx(call, tracing_mode=tracer)(inputs)
    assert in_graph(traced) == [f"rocmattn.{op}.default"]
    assert_close(traced(inputs), call(inputs), **EXACTLY)


@every_op
def test_meta(op):
    inputs = sample(op)
    real, meta = first(Attention(op)(inputs)), first(Attention(op)([x.to("meta") for x in inputs]))
    assert meta.is_meta
    assert (meta.shape, meta.stride(), meta.dtype) == (real.shape, real.stride(), real.dtype)


@pytest.mark.parametrize("op", ["sparse_dsv4", "sparse_dsv4_with_lse"])
@pytest.mark.parametrize("compiled", [False, True])
def test_backward_raises(op, compiled):
    inputs = sample(op)
    expected = first(Attention(op)(inputs))
    inputs[1 if inputs[1].is_floating_point() else 0].requires_grad_()
    model = torch.compile(Attention(op), fullgraph=True) if compiled else Attention(op)
    out = first(model(inputs))
    assert out.requires_grad and torch.equal(out, expected)
    with pytest.raises(RuntimeError, match=f"{op} is for inference only"):
        out.sum().backward()


@every_op
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(op, compiled, dtype):
    q, *rest = sample(op)
    model = Attention(op)
    if op.startswith("dsv4_indexer"):  # nothing is cast
        expected = model((q.float(), *rest))
    elif op == "sparse_dsv4" or op.startswith("paged"):  # a cache is not cast
        exact = model((q, *rest))
        expected = (exact[0].to(dtype), exact[1]) if op.endswith("lse") else exact.to(dtype)
    else:
        expected = model([x.to(dtype) if x.is_floating_point() else x for x in (q, *rest)])
    model = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    with torch.autocast(DEVICE.type, dtype):
        assert_close(model((q.float(), *rest)), expected, **EXACTLY)


@every_op
def test_forward_mode_raises(op):
    q, *rest = sample(op)
    with pytest.raises(RuntimeError, match=f"{op} has no forward-mode derivative"):
        torch.func.jvp(lambda q: Attention(op)((q, *rest)), (q,), (torch.ones_like(q),))


@pytest.mark.parametrize("op", ["sage", "sol"])
@pytest.mark.parametrize(("layout", "token"), [("HND", 2), ("NHD", 1)])
def test_a_length_that_depends_on_data(op, layout, token):
    def attend(x, keep):
        kept = x.index_select(token, keep.nonzero()[:, 0])
        return getattr(torchattn_ops, op)(kept, kept, kept, tensor_layout=layout)

    x = qkv(2, 6, 6, 64)[0]
    keep = torch.arange(6, device=DEVICE) % 2 == 0
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        out = torch.compile(attend, fullgraph=True, backend="aot_eager")(x, keep)
    assert_close(out, attend(x, keep), **EXACTLY)


@every_op
def test_inference_mode(op):
    inputs = sample(op)
    with torch.inference_mode():
        out = Attention(op)(inputs)
    assert_close(out, Attention(op)(inputs), **EXACTLY)


@pytest.mark.slow
def test_fullgraph_as_the_first_call_on_a_path_that_warns():
    script = """
import torch, torchattn_ops
q = torch.randn(1, 1, 8, 384)
with torchattn_ops.testing.assume_target("gfx1201"):
    out = torch.compile(torchattn_ops.sage, fullgraph=True, backend="aot_eager")(q, q, q)
    assert torch.equal(out, torchattn_ops.sage(q, q, q))
"""
    done = run_python("-c", script, env={"TORCHATTN_OPS_BACKEND": None})
    assert done.stderr.count("FallbackWarning:") == 1
