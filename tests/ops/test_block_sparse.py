"""`block_sparse` on given lists of blocks, and `to_block_indices`, which makes them."""

import math

import pytest
import torch
from support import DEVICE, assert_close, every_precision, qkv, randn
from support.inputs import block_lists
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from torchattn_ops import ArgumentError, reference, to_block_indices

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


@every_precision
@pytest.mark.parametrize("summaries", [False, True])
@pytest.mark.parametrize("size", [(64, 64), (128, 128)])
def test_matches_the_definition(backend, precision, summaries, size):
    offsets = randn(1, 1, 7, 40).repeat_interleave(64, 2)[:, :, :401]  # so that the means matter
    q, k, v = (
        randn(1, 2, 150, 40),
        (randn(1, 1, 401, 40) + offsets) / 2,
        randn(1, 1, 401, 40) + offsets,
    )
    rows, blocks = -(-150 // size[0]), -(-401 // size[1])
    indices, counts = (
        block_lists(1, 2, rows, 4, blocks=blocks),
        block_lists(1, 2, rows, blocks=3).int() + 1,
    )
    options = {"block_size": size, "summaries": summaries, "precision": precision}
    backend.check("block_sparse", q, k, v, indices, counts, **options)


def test_lists_broadcast_and_have_any_strides(backend):
    q, k, v = randn(2, 300, 2, 32), randn(2, 200, 2, 32), randn(2, 200, 2, 32)
    options = {"tensor_layout": "NHD", "block_size": (128, 64), "precision": "full"}
    indices = block_lists(2, 1, 3, 4, blocks=4).int().mT.contiguous().mT[..., ::2]
    backend.check("block_sparse", q, k, v, indices, block_lists(1, 2, 3, blocks=3), **options)


@every_precision
def test_no_index_or_count_leaves_the_tensors(backend, precision):
    q, k, v = (
        x[:, :, 64:264].copy_(randn(1, 1, 200, 32)) for x in randn(3, 1, 1, 400, 32).fill_(math.nan)
    )
    wild = [-1, 4, 2**31, 2**32 + 1, -(2**63), 2**63 - 1, 2**26]
    indices = torch.tensor([[*wild, 3], [*wild, 4], [0] * 8, [2, 1, 2, *wild[:5]]], device=DEVICE)
    counts = torch.tensor([[[2**40, 8, -(2**32) + 5, 99]]], device=DEVICE)
    out = backend.check("block_sparse", q, k, v, indices[None, None], counts, precision=precision)
    assert not out[:, :, 64:192].any()


@pytest.mark.parametrize("summaries", [False, True])
def test_empty_lists(backend, summaries):
    indices = torch.zeros(1, 1, 2, 0, dtype=torch.int32, device=DEVICE)
    q, k, v = qkv(1, 1, 100, 32)
    out = backend.check("block_sparse", q, k, v + 1, indices, summaries=summaries, precision="full")
    assert out.any() == summaries


@every_precision
def test_blocks_that_a_row_does_not_list_set_no_scale(backend, precision):
    q, k, v = qkv(1, 1, 192, 64)
    expected = reference.sage(q[:, :, :64], k[:, :, :64], v[:, :, :64])
    k[:, :, 64:128], v[:, :, 64:128] = 1e4, 1e4  # another row lists these
    k[:, :, 128:] = v[:, :, 128:] = math.nan  # and no row these
    indices = torch.tensor([0, 1, 1], device=DEVICE).view(1, 1, 3, 1)
    out = backend("block_sparse", q, k, v, indices, precision=precision)
    assert_close(out[:, :, :64], expected, precision)


@pytest.mark.parametrize("size", [64, 128])
def test_matches_flex_attention_on_its_block_mask(backend, size):
    pattern = torch.rand(2, 5, 5, device=DEVICE) < 0.5

    def mask_mod(b, h, row, key):
        return pattern[h, row // size, key // size]

    mask = create_block_mask(mask_mod, None, 2, 200, 300, device=DEVICE, BLOCK_SIZE=size)
    q, k, v = (randn(1, 2, tokens, 32, dtype=torch.float32) for tokens in (200, 300, 300))
    options = {"block_size": mask.BLOCK_SIZE, "precision": "full"}
    out = backend("block_sparse", q, k, v, *to_block_indices(mask), **options)
    torch.testing.assert_close(out, flex_attention(q, k, v, block_mask=mask), atol=1e-5, rtol=1e-4)


def test_a_mask_mod_is_given_scalars():
    place = torch.stack([torch.arange(500) // 128, torch.arange(500) % 16], 1).to(DEVICE)

    def convert(mask_mod):
        return to_block_indices(create_block_mask(mask_mod, None, None, 500, 500, DEVICE))

    indices, _ = convert(lambda b, h, i, j: place[i][0] == place[j][0])
    assert indices[0, 0].tolist() == [[row, -1, -1, -1] for row in range(4)]
    with pytest.raises(ArgumentError, match="hides part of the block"):
        convert(lambda b, h, i, j: (place[i] - place[j]).abs().max() <= 3)


def test_a_map_and_a_block_mask_of_lists_convert():
    pattern = torch.tensor([[False, True, True], [False] * 3, [True, False, False]])
    indices, counts = to_block_indices(pattern)
    assert indices.tolist() == [[[[1, 2, -1], [-1, -1, -1], [0, -1, -1]]]]
    assert counts.tolist() == [[[2, 0, 1]]]
    again = to_block_indices(BlockMask.from_kv_blocks(counts, indices.clamp_min(0)))
    torch.testing.assert_close(again, (indices, counts))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 256, 256, "cpu"), "hides part"),
        (
            lambda: create_block_mask(lambda b, h, q, k: q >= 0, 1, 1, 64, 64, "cpu", 32),
            "64 or 128",
        ),
        (lambda: torch.ones(2, 2), "pass .bool"),
        (lambda: [[True]], "got list"),
    ],
)
def test_a_bad_pattern_is_refused(make, message):
    with pytest.raises(ArgumentError, match=message):
        to_block_indices(make())


def all_blocks(backend, q, k, v):
    """Attend to every block. At this width and precision, the sm90 kernel takes them in pairs."""
    indices = torch.arange(-(-k.shape[2] // 64), device=DEVICE).expand(
        1, 1, -(-q.shape[2] // 64), -1
    )
    return backend("block_sparse", q, k, v, indices, precision="int8_fp8")


def test_pairs_of_blocks_with_huge_logits(backend):
    _, k, v = qkv(1, 1, 256, 128)
    assert_close(all_blocks(backend, k * 1e6, k * 1e6, v), v, "int8_fp8")


@pytest.mark.parametrize("logit", [-3, 0, 3, 6])
def test_one_key_has_its_share_beside_pairs_of_blocks(backend, logit):
    q, k, v = (x.zero_() for x in qkv(1, 1, 320, 128))  # the fifth block comes alone
    q[..., 0], k[:, :, 300, 0], v[:, :, 300, 0], v[:, :, :256, 1] = 128**0.5, logit, 1, 1
    out, expected = all_blocks(backend, q, k, v), reference.sage(q, k, v)
    assert_close(out[..., :2], expected[..., :2], "int8_fp8")


@pytest.mark.parametrize("place", [0, 1, 2], ids=["q", "k", "v"])
def test_pairs_of_blocks_hide_no_nan(backend, place):
    tensors = qkv(1, 1, 128, 128)
    tensors[place][0, 0, 3, 5] = math.nan
    assert all_blocks(backend, *tensors)[reference.sage(*tensors).isnan()].isnan().all()
