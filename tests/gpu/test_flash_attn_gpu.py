"""The stand-in for flash_attn never waits for the GPU, and works in its graphs."""

import pytest
import torch
from support import DEVICE, assert_close, bounds, needs_gpu, randn

import torchattn_ops
from torchattn_ops.integrations.stand_ins import flash_attn

pytestmark = needs_gpu


def decode(q, k, v, k_cache, v_cache, cos, sin, lengths, table):
    return flash_attn.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, cos, sin, lengths, block_table=table, causal=True
    )


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_captured_decoding_step_follows_the_lengths(monkeypatch, is_compiled):
    new, angles = [randn(2, 1, heads, 64) for heads in (8, 2, 2)], randn(768, 32)
    caches, lengths = [randn(6, 256, 2, 64) for _ in "kv"], bounds(10, 500)
    rest = angles.cos(), angles.sin(), lengths, bounds([4, 1, 2], [0, 5, 3])
    step = torch.compile(decode, fullgraph=True) if is_compiled else decode
    step(*new, *caches, *rest)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step(*new, *caches, *rest)
    expected_counts = {("append_to_cache", "triton"): 4, ("paged_attention", "triton"): 2}
    assert torchattn_ops.call_counts() == expected_counts

    lengths.copy_(bounds(767, 256))
    copies = [cache.clone() for cache in caches]
    graph.replay()
    monkeypatch.setenv("TORCHATTN_OPS_BACKEND", "torch")
    assert_close(out, decode(*new, *copies, *rest))
    torch.testing.assert_close(caches, copies)


@pytest.mark.parametrize("queries", [1, 150])
def test_a_captured_pack_follows_its_bounds(queries):
    q, k, v = randn(2 * queries, 8, 64), randn(900, 2, 64), randn(900, 2, 64)
    sequences = bounds(0, queries, 2 * queries), bounds(0, 450, 900), queries, 700
    flash_attn.flash_attn_varlen_func(q, k, v, *sequences, causal=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flash_attn.flash_attn_varlen_func(q, k, v, *sequences, causal=True)
    op = "paged_attention" if queries == 1 else "sage_varlen"
    assert torchattn_ops.call_counts() == {(op, "triton"): 2}

    sequences[1].copy_(torch.tensor([0, 700, 900], device=DEVICE))
    graph.replay()
    options = {"is_causal": True, "align": "lower_right"}
    assert_close(out, torchattn_ops.reference.sage_varlen(q, k, v, *sequences, **options))
