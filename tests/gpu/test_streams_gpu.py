"""The ops on side streams, on a second device and in CUDA graphs."""

import pytest
import torch
from support import assert_close, key_mask, needs_gpu, qkv
from support.inputs import inputs_for, offset, structured
from support.op_checks import Step, decode

from torchattn_ops import reference

pytestmark = needs_gpu
every_op = pytest.mark.parametrize("op", ["sage", "sol", "sparse_dsv4"])


def test_a_graph_replay_groups_its_new_inputs_without_waiting(triton_backend):
    options = {"grouping": "content", "keep": 0.3}
    static = [*structured(3000), key_mask(torch.randn(3000))]
    triton_backend("sol", *static, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = triton_backend("sol", *static, **options)
    for tensor, new in zip(static, structured(3000), strict=False):
        tensor.copy_(new)
    graph.replay()
    assert torch.equal(out, triton_backend("sol", *static, **options))


def test_a_replayed_graph_decides_anew_what_to_promote(triton_backend):
    q, k, v = qkv(1, 2, 1000, 128)
    triton_backend("sage", q, k, v, precision="int8")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = triton_backend("sage", q, k, v, precision="int8")
    offset(q, k)
    graph.replay()
    assert_close(out, reference.sage(q, k, v))


@every_op
def test_launches_follow_the_current_stream(triton_backend, op):
    q, *rest = inputs_for(op)
    expected, late = triton_backend(op, q, *rest), torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a launch on another stream would overtake the copy
        assert torch.equal(triton_backend(op, late.copy_(q), *rest), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_op
def test_tensors_on_another_device(triton_backend, op):
    inputs = inputs_for(op)
    out = triton_backend(op, *(x.to("cuda:1") if torch.is_tensor(x) else x for x in inputs))
    assert out.device.index == 1 and torch.cuda.current_device() == 0
    assert out.isfinite().all() and torch.allclose(
        out.cpu(), triton_backend(op, *inputs).cpu(), atol=0.05
    )


def test_a_decode_step_is_captured(backend):
    def captured(*inputs):
        step, graph = Step(backend.name), torch.cuda.CUDAGraph()
        step(*inputs)
        with torch.cuda.graph(graph):
            out = step(*inputs)
        return lambda *inputs: graph.replay() or out

    decode(captured)
