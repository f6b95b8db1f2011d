"""Sol by position, against its definition. test_sol_blocks.py tests its choice of blocks."""

from collections import defaultdict
from unittest import mock

import pytest
import torch
from support import DEVICE, assert_close, every_precision, qkv, randn

from torchattn_ops import reference
from torchattn_ops.reference import relative_error
from torchattn_ops.testing import assume_target


@every_precision
@pytest.mark.parametrize("tokens", [448, 401])
def test_matches_the_definition(backend, precision, tokens):
    q, k, v = qkv(1, tokens, 1, 128)
    out = backend.check("sol", q, k, v, precision=precision)
    assert relative_error(out, reference.sage(q, k, v, tensor_layout="NHD")) > 0.1  # it is sparse


@pytest.mark.parametrize(
    "options",
    [
        {"thresh_type": "exact", "tau": 0.5},
        {"tau": -0.5, "scale": -0.2},
        {"sink_tokens": 70},
        {"sink_tokens": 2, "sink_start": 63},
        {"sink_tokens": 1, "sink_start": 0, "exact_sink_queries": True, "tau": 9.0},
        {"sink_tokens": 0, "sink_start": 100, "exact_sink_queries": True},
    ],
    ids=str,
)
def test_options(backend, options):
    backend.check("sol", *qkv(1, 420, 1, 64), precision="full", **options)


@every_precision
def test_grouped_heads_in_a_batch(backend, precision):
    q, k, v = randn(2, 4, 200, 40), randn(2, 2, 200, 40), randn(2, 2, 200, 72)
    backend.check("sol", q, k, v, tensor_layout="HND", precision=precision)


@every_precision
def test_block_means_carry_weight(backend, precision):
    """On noise the means are near zero; here they matter, the short last block's too."""
    q, k, v = (
        x / 2 + randn(1, 6, 1, 64, dtype=torch.float32).repeat_interleave(64, 1)[:, :330] / 2 + 0.5
        for x in qkv(1, 330, 1, 64, dtype=torch.float32)
    )
    backend.check("sol", q, k, v, tau=9.0, precision=precision)


@pytest.mark.parametrize("kv_splits", [2, 4])
def test_kv_splits_is_only_a_hint(backend, kv_splits):
    inputs = qkv(1, 200, 1, 64)
    assert torch.equal(backend("sol", *inputs, kv_splits=kv_splits), backend("sol", *inputs))


@every_precision
@pytest.mark.parametrize("tau", [-3.0, 1.0, 50.0])
def test_weights_sum_to_one(backend, precision, tau):
    """Each value is a one among zeros. A constant would pass with any weights: V is centred."""
    q, k, _ = qkv(1, 270, 1, 64)
    v = torch.eye(64)[torch.arange(270) % 61].to(q)[None, :, None]
    total = backend("sol", q, k, v, tau=tau, precision=precision).float().sum(-1)
    assert (total - 1).abs().max() <= (0.03 if precision == "int8_fp8" else 2**-7)


@every_precision
@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        (1, {"sink_tokens": 1}),
        (317, {"sink_tokens": 317}),
        (317, {"keep": 1.0}),
        (317, {"keep": 1.0, "grouping": "content"}),
    ],
    ids=str,
)
def test_with_every_block_exact_it_is_dense(backend, precision, tokens, options):
    inputs = qkv(1, tokens, 1, 64)
    out = backend("sol", *inputs, precision=precision, **options)
    assert_close(out, reference.sage(*inputs, tensor_layout="NHD"), precision)


@pytest.mark.parametrize("tokens", [390, 440])
def test_a_partial_last_block_counts_once_whether_it_is_exact_or_not(backend, tokens):
    """Its keys outweigh all others, so that losing or doubling any of them shows."""
    q, k, v = qkv(1, tokens, 1, 32, dtype=torch.float32)
    q[..., 0], k[:, 384:, :, 0], v[:, 384:] = 2, 8, v[:, 384:] + 2
    for tau in (0.5, 50.0):
        backend.check("sol", q, k, v, tau=tau, precision="full")


def test_a_second_tile_of_means(triton_backend):
    """Only the first program runs: the interpreter would take minutes for them all."""
    if DEVICE.type == "cuda":
        pytest.skip("gpu/test_large_calls_gpu.py covers it")
    from torchattn_ops.ops.sparse.forward import sol_kernel

    q, k, v = qkv(1, 4200, 1, 32, dtype=torch.float32)
    q[..., 0], k[:, 4096:, :, 0], v[:, 4096:] = 2, 12, v[:, 4096:] + 2
    first_program = sol_kernel.jitted[1, 1, 1]
    with (
        assume_target("gfx1201"),  # whose programs have 64 queries in fp32
        mock.patch.object(sol_kernel, "jitted", defaultdict(lambda: first_program)),
    ):
        out = triton_backend("sol", q, k, v, tau=50.0, precision="full")
    assert_close(out[:, :64], reference.sol(q, k, v, tau=50.0)[:, :64])
