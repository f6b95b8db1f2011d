"""Which blocks Sol chooses by position."""

import math

import pytest
import torch
from support import assert_close, every_precision, key_mask, qkv, randn

from torchattn_ops import reference, to_block_indices


def chosen(backend, *args, **options):
    blocks = backend("sol_blocks", *args, **options)
    assert blocks.query_order is blocks.key_order is None
    expected = to_block_indices(reference.sol_blocks(*args, **options))
    torch.testing.assert_close(tuple(blocks[:2]), expected, rtol=0, atol=0)
    return blocks


@pytest.mark.parametrize("queries", [700, 128, 70])
@pytest.mark.parametrize(
    "options",
    [
        {"tau": 0.5},
        {"keep": 0.3, "scale": -0.1},
        {"tau": 9.0, "sink_tokens": 3, "sink_start": 634, "exact_sink_queries": True},
        {"tau": 0.0, "thresh_type": "exact", "neighbours": False},
    ],
    ids=str,
)
def test_the_choice_matches_the_definition(backend, queries, options):
    chosen(backend, randn(1, queries, 2, 32), randn(1, 700, 1, 32), **options)


@every_precision
def test_fewer_queries_are_the_last_ones(backend, precision):
    q, k, v = qkv(1, 448, 1, 64)
    out = backend("sol", q[:, -128:], k, v, precision=precision)
    assert_close(out, reference.sol(q, k, v)[:, -128:], precision)


@pytest.mark.parametrize(("keep", "count"), [(1e-9, 1), (0.07, 7), (0.071, 8), (1.0, 100)])
def test_keep_rounds_up_to_a_count(backend, keep, count):
    blocks = chosen(
        backend, randn(1, 70, 1, 16), randn(1, 6400, 1, 16), keep=keep, neighbours=False
    )
    assert (blocks.counts == count).all()


def test_more_blocks_than_one_iteration_takes_with_ties_and_hidden_blocks(backend):
    k = randn(1, 5, 1, 16).repeat_interleave(64, 1).repeat(1, 60, 1, 1)  # 300 blocks, 5 distinct
    mask = key_mask(torch.arange(k.shape[1]) // 64 % 7 != 3)
    blocks = backend("sol_blocks", randn(1, 64, 1, 16), k, mask, keep=0.33, neighbours=False)
    listed = blocks.indices[0, 0, 0, :99]
    assert blocks.counts == 99 and (listed % 7 != 3).all() and (listed.diff() > 0).all()
    assert sorted((listed % 5).bincount(minlength=5).tolist())[:3] == [0, 0, 0]


@pytest.mark.parametrize("factor", [0.0, 1e-30, 1e30])
def test_keep_takes_its_count_whatever_the_scores(backend, factor):
    q, k, _ = qkv(1, 450, 1, 16, dtype=torch.float32)
    assert (backend("sol_blocks", q * factor, k, keep=0.3, neighbours=False).counts == 3).all()


def test_a_nan_query_makes_every_block_exact_for_its_block(backend):
    q, k, _ = qkv(1, 320, 1, 16)
    q[0, 70] = math.nan
    counts = backend("sol_blocks", q, k, keep=0.2, neighbours=False).counts
    assert counts.flatten().tolist() == [1, 5, 1, 1, 1]


@every_precision
@pytest.mark.parametrize("summaries", [True, False])
def test_block_sparse_over_sol_blocks_is_sol(backend, precision, summaries):
    q, k, v = qkv(1, 401, 1, 64)
    options = {"summaries": summaries, "precision": precision, "tensor_layout": "NHD"}
    blocks = backend("sol_blocks", q, k, keep=0.4, neighbours=summaries)
    out = backend("sol", q, k, v, keep=0.4, neighbours=summaries, **options)
    listed = backend("block_sparse", q, k, v, *blocks[:2], **options)
    if summaries:
        assert torch.equal(out, listed)
    for result in (out, listed):
        options.pop("precision", None)
        assert_close(result, reference.block_sparse(q, k, v, *blocks[:2], **options), precision)


@pytest.mark.parametrize("grouping", ["position", "content"])
def test_no_queries(backend, grouping):
    blocks = backend("sol_blocks", randn(1, 0, 2, 16), randn(1, 70, 1, 16), grouping=grouping)
    assert blocks.indices.shape == (1, 2, 0, 2)
    assert grouping == "position" or blocks.key_order.flatten().tolist() == list(range(70))
