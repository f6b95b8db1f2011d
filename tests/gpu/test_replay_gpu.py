"""A plan's direct launches give the bits that Triton's own launches do."""

import pytest
import torch
from support import dsv4_inputs, needs_gpu, qkv, randn

pytestmark = needs_gpu

CALLS = {
    "sage": lambda: ("sage", qkv(1, 2, 256, 128), {}),
    "unquantised": lambda: ("sage", qkv(1, 2, 700, 128), {"precision": "full"}),
    "masked": lambda: ("sage", [*qkv(1, 2, 700, 128), randn(1, 1, 1, 700) > -2], {}),
    "sol": lambda: ("sol", qkv(1, 700, 2, 128), {}),
    "dsv4": lambda: ("sparse_dsv4", dsv4_inputs(b=9, h=64, d=512, topk=300), {}),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_replay_follows_its_tensors_to_new_addresses(triton_backend, monkeypatch, call):
    from torchattn_ops.core.plan import Plan

    calls, results, held = [CALLS[call]() for _ in range(3)], [], []
    for op, args, options in [*calls, calls[0]]:
        results.append(triton_backend(op, *args, **options))
        held += [randn(2**size) for size in range(12, 20)]  # they take the workspace's place
    monkeypatch.setattr(Plan, "replay", Plan.run_through_triton)
    for (op, args, options), direct in zip([*calls, calls[0]], results, strict=True):
        assert torch.equal(triton_backend(op, *args, **options), direct)
