"""A result depends on its own sample alone: not on its neighbours, the thread or the stream."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE, bounds, every_precision, qkv
from support.inputs import inputs_for

import torchattn_ops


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


@pytest.mark.parametrize("op", ["sage", "sol", "sparse_dsv4"])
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


def test_another_samples_choice_of_blocks_changes_no_bit():
    inputs = qkv(2, 1500, 1, 64, dtype=torch.float32)
    before = torchattn_ops.sol(*inputs, backend="torch")
    inputs[0][1] = inputs[0][1].flip(0)
    assert torch.equal(torchattn_ops.sol(*inputs, backend="torch")[0], before[0])
    assert torchattn_ops.call_counts() == {("sol", "torch"): 2}
