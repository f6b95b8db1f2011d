"""The indexer at the model's sizes, which are too large for Triton's interpreter."""

import pytest
import torch
from support import DEVICE, bounds, needs_gpu, randn

from torchattn_ops import reference
from torchattn_ops.measure import indexer, timer

pytestmark = needs_gpu


@pytest.mark.parametrize("kind", indexer.KEY_KINDS)
@pytest.mark.parametrize("shape", [(1, 3000, 20_000, 64), (3, 1, 300_000, 32), (5, 3, 1500, 64)])
@pytest.mark.parametrize("topk", [512, 2048])
def test_long_rows(triton_backend, shape, kind, topk):
    inputs = indexer.make_inputs(shape, kind, torch.bfloat16, DEVICE)
    args, options = indexer.arguments(inputs)
    chosen = triton_backend("dsv4_indexer", *args, topk=topk, **options)
    scores = triton_backend("dsv4_indexer_scores", *args, **options)
    rows = torch.linspace(0, len(chosen) - 1, 3, device=DEVICE).long()
    assert torch.equal(chosen[rows], reference.best_columns(scores[rows], topk))
    assert indexer.missed_share(inputs, chosen, rows) <= 0.002
    assert torch.equal(triton_backend("dsv4_indexer", *args, topk=topk, **options), chosen)


def test_a_long_prompt_takes_little_memory(triton_backend):
    inputs = indexer.make_inputs((1, 65_536, 16_384, 64), "floating", torch.bfloat16, DEVICE)
    args, _ = indexer.arguments(inputs)
    chosen, extra = timer.with_extra_bytes(
        lambda: triton_backend("dsv4_indexer", *args, topk=indexer.TOPK), DEVICE
    )
    assert extra < 192 * 2**20
    assert (
        indexer.missed_share(inputs, chosen, bounds(0, 2047, 2048, 40_001, 65_535).long()) <= 0.002
    )


def test_offsets_past_32_bits(triton_backend):
    if torch.cuda.mem_get_info()[0] < 14 * 2**30:
        pytest.skip("needs 14 GiB of free GPU memory")
    pool = torch.empty(2**18 + 9, 64, 128, dtype=torch.bfloat16, device=DEVICE)
    pool[-2:] = keys = randn(2, 64, 128)
    q, weights, ends = randn(3, 64, 128), randn(3, 64), bounds(128, 100, 77)
    args = q, pool, weights, None, ends, None, bounds(len(pool) - 2, len(pool) - 1)[None]
    scores = triton_backend("dsv4_indexer_scores", *args, columns=2**30)[:, :128]
    exact = reference.dsv4_indexer_scores(q, keys.flatten(0, 1), weights, None, ends)
    torch.testing.assert_close(scores.double(), exact, rtol=0, atol=1e-3)
