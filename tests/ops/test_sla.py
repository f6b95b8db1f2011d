"""SLA as other kernels have it: blocks of 128 queries or keys, and a count that is rounded down."""

import math

import pytest
import torch
from support import assert_close, every_precision, key_mask, qkv, randn

from torchattn_ops import reference, to_block_indices
from torchattn_ops.testing import override_limits

every_size = pytest.mark.parametrize("size", [(128, 64), (64, 128), (128, 128)], ids=str)
SLA = {"keep": 0.4, "neighbours": False}


def chosen(backend, *args, **options):
    blocks = backend("sol_blocks", *args, **SLA | options)
    expected = to_block_indices(reference.sol_blocks(*args, **SLA | options))
    torch.testing.assert_close(tuple(blocks[:2]), expected, rtol=0, atol=0)
    return blocks


@every_size
@pytest.mark.parametrize(("queries", "keys"), [(768, 768), (710, 710), (130, 670)])
def test_the_choice_matches_the_definition(backend, size, queries, keys):
    blocks = chosen(backend, randn(2, queries, 2, 16), randn(2, keys, 1, 16), block_size=size)
    assert blocks.indices.shape[2:] == (math.ceil(queries / size[0]), math.ceil(keys / size[1]))


def test_the_mean_of_all_a_blocks_queries_chooses(backend):
    """Key block j lies along channel j. The last 8 queries are outweighed by the 64 before them."""
    q, k = randn(1, 200, 1, 16).zero_(), randn(1, 256, 1, 16).zero_()
    for block in range(4):
        k[0, 64 * block : 64 * block + 64, 0, block] = 1
    q[0, :64, 0, 0] = q[0, 64:128, 0, 1] = q[0, 128:192, 0, 3] = 3
    q[0, :128, 0, 2], q[0, 192:, 0, 0] = 2, 20
    blocks = chosen(backend, q, k, keep=0.25, block_size=(128, 64))
    assert blocks.indices[0, 0, :, 0].tolist() == [2, 3]


@pytest.mark.parametrize(("keep", "count"), [(0.01, 1), (0.29, 2), (0.2, 2), (1 - 0.8, 1), (1, 10)])
def test_keep_rounds_down_as_the_product_of_floats_does(backend, keep, count):
    q, k = randn(1, 64, 1, 16), randn(1, 600, 1, 16)
    assert chosen(backend, q, k, keep=keep, keep_rounding="down").counts == count


@every_size
def test_a_sink_takes_the_whole_blocks_that_it_touches(backend, size):
    q, k, v = qkv(1, 700, 1, 16)
    options = {"sink_start": 200, "sink_tokens": 70, "exact_sink_queries": True, "keep": 0.01}
    chosen(backend, q, k, block_size=size, **options)
    options.update(neighbours=False, summaries=False, precision="full")
    backend.check("sol", q, k, v, block_size=size, **options)


@every_size
@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_may_hide_or_weigh_either_half_of_a_block(backend, size, additive):
    q, k, v = qkv(1, 700, 1, 16)
    token = torch.arange(700)
    hidden = torch.isin(token // 64, torch.tensor([0, 3, 4, 5, 8])) | (token // 50 == 9)
    mask = key_mask(~hidden)
    if additive:
        mask = (3 * randn(1, 1, 1, 700)).masked_fill(~mask, -math.inf)
    k[:, hidden] = v[:, hidden] = math.nan
    chosen(backend, q, k, mask, block_size=size)
    backend.check("sol", q, k, v, mask, block_size=size, summaries=False, precision="full", **SLA)


def test_the_earlier_of_tied_blocks_wins_with_both_its_halves(backend):
    q, k, v = qkv(1, 600, 1, 16)
    options = {"block_size": (128, 128), **SLA}
    blocks = chosen(backend, q * 0, k, **options)
    assert (blocks.counts == 2).all() and (blocks.indices[..., 1] == 1).all()
    backend.check("sol", q * 0, k, v, summaries=False, precision="full", **options)


@every_precision
@pytest.mark.parametrize("size", [(128, 64), (128, 128)], ids=str)
def test_sol_is_block_sparse_over_sol_blocks(backend, precision, size):
    q, k, v = randn(1, 300, 2, 64), *qkv(1, 300, 1, 64)[1:]
    blocks = backend("sol_blocks", q, k, block_size=size, **SLA)
    out = backend("sol", q, k, v, block_size=size, summaries=False, precision=precision, **SLA)
    expected = reference.block_sparse(q, k, v, *blocks[:2], block_size=size, tensor_layout="NHD")
    assert_close(out, expected, precision)


def test_a_block_may_straddle_two_groups_of_rows(backend, monkeypatch):
    monkeypatch.setattr("torchattn_ops.common.chunks.budget", lambda device: 3 * 64 * 16)
    q, k, v = qkv(1, 330, 2, 16)
    options = {"block_size": (128, 128), **SLA}
    with override_limits(most_scratch_bytes=1, list_rows=3):
        chosen(backend, q, k, **options)
        backend.check("sol", q, k, v, summaries=False, precision="full", **options)


def test_more_pairs_than_one_iteration_takes(backend):
    chosen(backend, randn(1, 128, 1, 16), randn(1, 301 * 64, 1, 16), block_size=(128, 128))
