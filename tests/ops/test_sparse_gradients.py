"""The gradients of `block_sparse`, and of Sol by position, against float64."""

import math

import pytest
import torch
from support import DEVICE, key_mask, randn
from support.gradients import assert_gradients_close, check, exact, on_backend

from torchattn_ops.testing import override_limits

SLA = {"keep": 0.4, "neighbours": False, "summaries": False}


def inputs(queries, keys, heads=1, kv_heads=1, batch=1, dim=32, dtype=torch.bfloat16):
    """Blocks differ in their means, so that summaries matter and Sol's choice is clear."""
    shapes = (heads, queries), (kv_heads, keys), (kv_heads, keys)
    tensors = []
    for count, tokens in shapes:
        means = randn(batch, count, -(-tokens // 64), dim).repeat_interleave(64, 2)[:, :, :tokens]
        tensors.append((randn(batch, count, tokens, dim) + 0.7 * means).to(dtype))
    return tensors


def lists(queries, keys, block_size=(64, 64), heads=1, entries=3):
    """Lists with repeats and with indices out of range."""
    rows, blocks = -(-queries // block_size[0]), -(-keys // block_size[1])
    return torch.randint(-1, blocks + 1, (1, heads, rows, entries), device=DEVICE)


@pytest.mark.parametrize("summaries", [False, True])
@pytest.mark.parametrize("block_size", [(64, 64), (128, 64), (64, 128), (128, 128)], ids=str)
def test_listed_blocks(backend, block_size, summaries):
    args = *inputs(200, 300, heads=2), lists(200, 300, block_size, heads=2)
    check(backend, "block_sparse", *args, block_size=block_size, summaries=summaries)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_dtypes_and_a_negative_scale(backend, dtype):
    args = *inputs(130, 256, dim=40, dtype=dtype), lists(130, 256)
    check(backend, "block_sparse", *args, summaries=True, scale=-0.1)


def test_an_empty_list_and_an_unlisted_block_have_no_gradient(backend):
    q, k, v = inputs(192, 256)
    indices = torch.tensor([[[[0, 3], [2, 1], [3, 1]]]], device=DEVICE)
    args, grads = (q, k, v, indices, indices.new_tensor([[[2, 0, 1]]])), [randn(1, 1, 192, 32)]
    expected = exact("block_sparse", args, {}, grads)
    k[:, :, 64:192] = v[:, :, 64:192] = math.nan
    actual, _ = on_backend(backend, "block_sparse", args, {"precision": "full"}, grads)
    assert_gradients_close(actual, expected)
    assert not actual[0][:, :, 64:128].any() and not actual[1][:, :, 64:192].any()


@pytest.mark.parametrize("block_size", [(64, 64), (64, 128)], ids=str)
@pytest.mark.parametrize("summaries", [False, True])
@pytest.mark.parametrize("additive", [False, True])
def test_key_masks(backend, additive, summaries, block_size):
    q, k, v = inputs(100, 330, batch=2)
    visible = key_mask(torch.arange(330) < torch.tensor([[150], [330]]))
    mask = visible.float().log() + randn(2, 1, 1, 330) if additive else visible
    args, grads = (q, k, v, lists(100, 330, block_size), None, mask), [randn(2, 1, 100, 32)]
    options = {"summaries": summaries, "block_size": block_size}
    expected = exact("block_sparse", args, options, grads)
    k[0, :, 150:] = v[0, :, 150:] = math.nan
    actual, _ = on_backend(backend, "block_sparse", args, {"precision": "full", **options}, grads)
    assert_gradients_close(actual, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"tau": 1.0},
        {"keep": 0.2, "sink_tokens": 30, "exact_sink_queries": True},
        SLA,
        {**SLA, "block_size": (128, 64), "keep_rounding": "down"},
        {**SLA, "precision": "int8"},
    ],
    ids=str,
)
def test_sol(backend, options):
    q, k, v = (x.transpose(1, 2) for x in inputs(300, 460, heads=2))
    check(backend, "sol", q, k, v, **options)


def test_a_pass_may_end_within_a_sample(backend):
    """With so few programs in a launch, the six KV heads go in two passes."""
    q, k, v = inputs(130, 70, heads=2, kv_heads=2, batch=3)
    with override_limits(programs=3 * 50, list_rows=2):
        check(backend, "block_sparse", q, k, v, lists(130, 70))


@pytest.mark.parametrize("summaries", [False, True])
def test_a_long_call_goes_a_few_heads_and_rows_at_a_time(backend, summaries):
    with override_limits(most_scratch_bytes=1, list_rows=2):
        options = {"keep": 0.3, "summaries": summaries, "tensor_layout": "HND"}
        check(backend, "sol", *inputs(330, 330, heads=2, kv_heads=2), **options)


def test_summaries_keep_their_digits_beside_an_offset_in_k(backend):
    """Rounded to bf16 as they are, the means would put v's gradient a fifth off."""
    q, k, v = inputs(128, 512)
    args, options = (q, k + 100, v, lists(128, 512, entries=1)), {"summaries": True}
    actual, grads = on_backend(backend, "block_sparse", args, {"precision": "full", **options})
    assert_gradients_close(actual[2:], exact("block_sparse", args, options, grads)[2:])
