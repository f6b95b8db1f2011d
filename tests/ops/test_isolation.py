"""A result depends on its own sample alone: not on its neighbours, the thread or the stream."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE, bounds, dsv4_inputs, every_precision, needs_gpu, qkv

import torchattn_ops

OPS = ["sage", "sol", "sparse_dsv4"]


def inputs_for(op):
    if op == "sparse_dsv4":
        return dsv4_inputs(b=20, d=512) if DEVICE.type == "cuda" else dsv4_inputs()
    tokens = 3000 if DEVICE.type == "cuda" else 200
    return qkv(2, 1, tokens, 128) if op == "sage" else qkv(2, tokens, 1, 128)


@every_precision
@pytest.mark.parametrize("op", ["sage", "sol"])
def test_samples_are_independent(backend, precision, op):
    inputs = inputs_for(op)
    before = backend(op, *inputs, precision=precision)
    for x in inputs:
        x[0] = math.nan
    after = backend(op, *inputs, precision=precision)
    assert after[0].isnan().all()
    assert torch.equal(after[1], before[1])


@pytest.mark.parametrize("op", ["sage", "sol"])
def test_a_sample_has_the_same_bits_alone(triton_backend, op):
    inputs = inputs_for(op)
    assert torch.equal(
        triton_backend(op, *(x[1:] for x in inputs)), triton_backend(op, *inputs)[1:]
    )


@every_precision
def test_packed_sequences_are_independent(backend, precision):
    inputs, cu = qkv(200, 1, 64), bounds(0, 33, 130, 200)
    before = backend("sage_varlen", *inputs, cu, cu, 97, 97, precision=precision)
    for x in inputs:
        x[:33] = x[130:] = math.nan
    after = backend("sage_varlen", *inputs, cu, cu, 97, 97, precision=precision)
    assert after[:33].isnan().all()
    assert torch.equal(after[33:130], before[33:130])


def test_dsv4_queries_are_independent(backend):
    inputs = inputs_for("sparse_dsv4")
    inputs[4][inputs[4] == 7] = 8
    inputs[4][0, 0, 0] = 7
    before = backend("sparse_dsv4", *inputs)
    inputs[1][7] = math.nan
    after = backend("sparse_dsv4", *inputs)
    assert after[0].isnan().all()
    assert torch.equal(after[1:], before[1:])


@pytest.mark.parametrize("op", OPS)
def test_threads_and_streams_give_the_same_bits(backend, op):
    inputs, repeats = inputs_for(op), 25 if DEVICE.type == "cuda" else 1
    expected = backend(op, *inputs).cpu()

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream() if DEVICE.type == "cuda" else None):
            call = getattr(torchattn_ops, op)
            return [call(*inputs, backend=backend.name).cpu() for _ in range(repeats)]

    with ThreadPoolExecutor(3) as pool:
        results = [out for outs in pool.map(work, range(3)) for out in outs]
    assert all(torch.equal(out, expected) for out in results)
    assert torchattn_ops.call_counts() == {(op, backend.name): 1 + 3 * repeats}


@needs_gpu
@pytest.mark.parametrize("op", OPS)
def test_launches_follow_the_current_stream(triton_backend, op):
    q, *rest = inputs_for(op)
    expected, late = triton_backend(op, q, *rest), torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a launch on another stream would overtake the copy
        assert torch.equal(triton_backend(op, late.copy_(q), *rest), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("op", OPS)
def test_tensors_on_another_device(triton_backend, op):
    inputs = inputs_for(op)
    out = triton_backend(op, *(x.to("cuda:1") if torch.is_tensor(x) else x for x in inputs))
    assert out.device.index == 1 and torch.cuda.current_device() == 0
    assert out.isfinite().all() and torch.allclose(
        out.cpu(), triton_backend(op, *inputs).cpu(), atol=0.05
    )


def test_a_neighbour_s_selection_changes_no_bit():
    inputs = qkv(2, 1500, 1, 64, dtype=torch.float32)
    before = torchattn_ops.sol(*inputs, backend="torch")
    inputs[0][1] = inputs[0][1].flip(0)
    assert torch.equal(torchattn_ops.sol(*inputs, backend="torch")[0], before[0])
    assert torchattn_ops.call_counts() == {("sol", "torch"): 2}
