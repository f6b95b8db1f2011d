"""Each loop of Sage's and Sol's Gluon kernels, on calls that are small enough to interpret."""

import pytest
import torch
from support import DEVICE, assert_close, bounds, key_mask, qkv, randn

from torchattn_ops import reference

KEYS = 700  # enough to reuse every pipeline stage, and ends in a partial tile
quantised = pytest.mark.parametrize("precision", ["int8", "int8_fp8"])


def inputs(dim, queries=70, keys=KEYS):
    return randn(1, 1, queries, dim), randn(1, 1, keys, dim), randn(1, 1, keys, dim)


def unpromoted(backend, *args, **options):
    """Check a call, and that none of it was promoted, which another loop would serve."""
    counted = backend.promotions(*args, **options)
    assert counted.promoted == counted.partly_promoted == 0


@pytest.mark.parametrize(
    ("precision", "dim"),
    [(precision, dim) for precision in ("full", "int8", "int8_fp8") for dim in (64, 128, 256)]
    + [("int8_int8", 64), ("int8_int8", 128)],
)
def test_a_partial_last_tile(hopper_backend, precision, dim):
    unpromoted(hopper_backend, "sage", *inputs(dim), precision=precision)


@pytest.mark.parametrize("precision", ["full", "int8", "int8_fp8"])
@pytest.mark.parametrize("keys", [1, 128, 256])
def test_fewer_tiles_than_stages(hopper_backend, precision, keys):
    unpromoted(hopper_backend, "sage", *inputs(128, keys=keys), precision=precision)


@pytest.mark.parametrize(
    ("precision", "dim"),
    [("full", 128), ("int8", 64), ("int8", 256), ("int8_fp8", 64), ("int8_fp8", 128)],
)
def test_a_diagonal_and_its_lse(hopper_backend, precision, dim):
    q, k, v = inputs(dim, queries=200, keys=300)
    expected, lse = reference.sage_with_lse(q, k, v, is_causal=True)
    k[:, :, 200:], v[:, :, 200:] = torch.nan, torch.nan
    got = hopper_backend("sage_with_lse", q, k, v, is_causal=True, precision=precision)
    assert_close(got[0], expected, precision)
    assert (got[1] - lse).abs().mean() < 0.01


@quantised
@pytest.mark.parametrize("dim", [64, 128])
def test_full_partial_and_hidden_key_mask_blocks(hopper_backend, precision, dim):
    bias = torch.zeros(KEYS, device=DEVICE)
    bias[100:390], bias[520:540] = -torch.inf, 2.0
    unpromoted(hopper_backend, "sage", *inputs(dim), bias, precision=precision)


@quantised
def test_rows_that_see_no_key_are_zero(hopper_backend, precision):
    visible = torch.arange(200, device=DEVICE) >= 30
    out = hopper_backend.check(
        "sage", *inputs(128, keys=200), visible, is_causal=True, precision=precision
    )
    assert not out[:, :, :30].any()


def test_a_large_key_past_the_first_load_of_entries_is_promoted(hopper_backend):
    q, k, v = inputs(16, queries=2, keys=16_500)
    k[:, :, -9] = 300
    assert hopper_backend.promotions("sage", q, k, v, precision="int8_fp8").partly_promoted == 2


@quantised
def test_packed_sequences(hopper_backend, precision):
    cu_seqlens = bounds(0, 99, 99, 300)
    args = *qkv(300, 1, 128), cu_seqlens, cu_seqlens, 201, 201
    unpromoted(hopper_backend, "sage_varlen", *args, precision=precision)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(("bias", "share"), [(0, 0), (-30, 0), (60, 0), (-200, 1), (90, 1)])
def test_logits_beyond_a_fixed_reference_are_promoted(hopper_backend, dim, bias, share):
    mask = torch.full([200], bias, dtype=torch.float32, device=DEVICE)
    counted = hopper_backend.promotions("sage", *inputs(dim, keys=200), mask, precision="int8")
    assert counted.share == share


@pytest.mark.parametrize(
    ("dim", "rows", "promoted"),
    [(128, slice(0, 64), 128), (128, slice(192, 256), 128), (64, slice(64, 128), 64)],
)
def test_warpgroups_that_share_a_pipeline_are_promoted_together(
    hopper_backend, dim, rows, promoted
):
    q, k, v = inputs(dim, queries=256, keys=300)
    q[:, :, rows] *= 30
    counted = hopper_backend.promotions("sage", q, k, v, precision="int8_fp8")
    assert counted.promoted == promoted


@pytest.mark.parametrize(
    ("precision", "dim", "is_causal"),
    [(precision, dim, True) for precision in ("int8", "int8_fp8") for dim in (64, 128, 256)]
    + [("int8_int8", 128, False)],
)
def test_a_program_starts_again_at_full(hopper_backend, precision, dim, is_causal):
    q, k, v = inputs(dim, queries=384, keys=400)
    q[:, :, 256:] *= 30
    counted = hopper_backend.promotions("sage", q, k, v, is_causal=is_causal, precision=precision)
    assert counted.promoted == 128


def test_keys_that_tma_cannot_read_are_promoted_by_the_portable_kernel(hopper_backend):
    q, k, v = inputs(64, keys=300)
    k = k.mT.contiguous().mT
    assert hopper_backend.promotions("sage", q * 30, k, v, precision="int8").share == 1


@quantised
@pytest.mark.parametrize(("keep", "masked"), [(0.3, False), (0.4, False), (0.4, True)])
def test_sol_visits_exact_blocks_and_summaries(hopper_backend, precision, keep, masked):
    q, k, v = inputs(128)
    means = randn(1, 1, 11, 128).repeat_interleave(64, 2)[:, :, :KEYS]
    mask = [key_mask(torch.arange(KEYS) % 300 > 90)] if masked else []
    options = {"keep": keep, "precision": precision, "tensor_layout": "HND"}
    unpromoted(hopper_backend, "sol", q, k, v + means, *mask, **options)


def test_a_list_that_ends_on_a_full_pair(hopper_backend):
    blocks = torch.tensor([[[[0, 1, 3, 4]]]], device=DEVICE)
    args = *inputs(128, queries=64, keys=320), blocks
    unpromoted(hopper_backend, "block_sparse", *args, precision="int8_fp8")


@quantised
def test_a_promoted_block_of_queries_leaves_early(hopper_backend, precision):
    q, k, v = inputs(64, queries=128, keys=300)
    q[:, :, 64:] *= 30
    blocks = torch.tensor([[[[0, 2, 4], [1, 3, 4]]]], device=DEVICE)
    counted = hopper_backend.promotions("block_sparse", q, k, v, blocks, precision=precision)
    assert counted.promoted == 64
