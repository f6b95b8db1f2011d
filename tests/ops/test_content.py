"""Sol with grouping="content": its orders, its choice of blocks and its summaries."""

import math

import pytest
import torch
from support import DEVICE, assert_close, key_mask, qkv, randn
from support.inputs import structured

import torchattn_ops
from torchattn_ops import reference
from torchattn_ops.reference import relative_error

BY_ROWS = {"grouping": "content", "keep": 0.3}
NHD = {"tensor_layout": "NHD"}
# So many keys that several programs share the first halving.
LONG = 70_000 if DEVICE.type == "cuda" else 4300


def is_permutation(order):
    return bool((order.sort().values == torch.arange(order.shape[-1], device=DEVICE)).all())


@pytest.mark.parametrize(
    ("precision", "choice"),
    [
        ("full", {"keep": 0.3}),
        ("full", {"keep": 0.1}),
        ("int8", {"tau": 0.5}),
        ("int8_int8", {"keep": 0.3}),
        ("int8_fp8", {"keep": 0.3}),
    ],
    ids=str,
)
def test_matches_the_definition(backend, precision, choice):
    q, k, v = structured(401)
    backend.check("sol", q[:, :200], k, v, grouping="content", precision=precision, **choice)


def test_grouped_heads(backend):
    q, k, v = randn(1, 4, 70, 24), randn(1, 2, 200, 24), randn(1, 2, 200, 40)
    backend.check("sol", q, k, v, tensor_layout="HND", scale=-0.2, precision="full", **BY_ROWS)


def test_without_summaries(backend):
    backend.check("sol", *qkv(1, 200, 1, 32), summaries=False, precision="full", **BY_ROWS)


@pytest.mark.parametrize("keep", [0.25, 0.125])
def test_its_error_is_far_below_that_by_position(backend, keep):
    inputs = structured(1024)
    exact, options = reference.sage(*inputs, **NHD), {"keep": keep, "precision": "full"}
    by_content = relative_error(backend("sol", *inputs, grouping="content", **options), exact)
    assert by_content < relative_error(reference.sol(*inputs, keep=keep), exact) / 3


@pytest.mark.parametrize("keep", [0.25, 0.125])
def test_like_tokens_are_found_and_the_right_blocks_chosen(backend, keep):
    """Each query belongs to one of eight subjects, and attends to that subject's keys."""
    subjects, of_q, of_k = randn(8, 32), *(torch.randperm(512).to(DEVICE) % 8 for _ in range(2))
    q, k = (subjects[of][None, :, None] + randn(1, 512, 1, 32) / 100 for of in (of_q, of_k))
    blocks = backend("sol_blocks", q, k, keep=keep, grouping="content")
    of_q, of_k = of_q[blocks.query_order].view(8, 64), of_k[blocks.key_order].view(8, 64)
    assert (of_q == of_q[:, :1]).all() and (of_k == of_k[:, :1]).all()
    assert (blocks.counts == 8 * keep).all()
    listed = of_k[:, 0][blocks.indices[0, 0, :, : int(8 * keep)]]
    assert (listed == of_q[:, :1]).any(1).all()


def test_a_loose_blocks_summary_outweighs_its_mean(backend):
    q, k, v = qkv(1, 384, 1, 16)
    backend.check("sol", q[:, :64] * 1.5, k, v, grouping="content", keep=0.1, precision="full")


def test_tokens_are_split_along_their_widest_direction(backend):
    side = (torch.randperm(128) % 2).to(DEVICE)
    k = randn(1, 128, 1, 16) + (side[:, None, None] * 2 - 1) * randn(16).sign() * 0.75
    order = backend("sol_blocks", randn(1, 128, 1, 16), k, **BY_ROWS).key_order
    assert abs(side[order[0, 0, :64]].sum() - 32) >= 30


def test_the_direction_is_not_that_of_one_feature(backend):
    """Two groups differ a little in every channel, so that no single channel tells them apart."""
    side = (torch.randperm(256) % 2).to(DEVICE)
    k = randn(1, 256, 1, 16) + (side[:, None, None] * 2 - 1) * randn(16).sign() * 0.5
    order = backend("sol_blocks", randn(1, 256, 1, 16), k, **BY_ROWS).key_order
    assert abs(side[order[0, 0, :128]].sum() - 64) >= 56


@pytest.mark.parametrize("hidden", [0.0, 0.2])
def test_a_long_order_is_split_at_its_median(backend, hidden):
    """The keys lie on a line, behind a sink of one block."""
    place, live = randn(LONG, dtype=torch.float32), (torch.rand(LONG) >= hidden).to(DEVICE)
    k = (place[:, None] * randn(16) + 3).bfloat16()[None, :, None]
    options = {"sink_tokens": 64, "sink_start": 0, "grouping": "content"}
    mask = key_mask(live) if hidden else None
    order = backend("sol_blocks", randn(1, 64, 1, 16), k, mask, **options).key_order.flatten()
    assert is_permutation(order) and order[:64].tolist() == [*range(64)]
    order, half = order[64:], (LONG - 1) // 128 * 64
    assert live[order[: live[64:].sum() // 64 * 64]].all()
    ends = (place[64:].mul(sign).where(live[64:], math.inf).argsort()[:half] for sign in (1, -1))
    assert max(torch.isin(order[:half], end + 64).sum() for end in ends) >= 0.985 * half


def test_blocks_are_ranked_by_their_shares_in_each_querys_softmax(backend):
    """Every subject's keys spread alike, so nothing else tells the blocks apart."""
    subjects, spread = randn(8, 1, 16, dtype=torch.float32), randn(64, 16) / 100
    q = subjects[:3].sum(0).repeat(64, 1) / 8  # many that lean a little to three subjects
    q[:9] = subjects[5:, 0].repeat(3, 1) * 3  # and a few that attend to one of three others
    k = (subjects + spread).view(1, 512, 1, 16)
    blocks = backend("sol_blocks", q[None, :, None], k, **BY_ROWS)
    chosen = blocks.key_order[0, 0, 64 * blocks.indices[0, 0, 0, :3].long()] // 64
    logits = q @ subjects[:, 0].T / 4
    assert {*chosen.tolist()} == {*logits.softmax(1).norm(dim=0).topk(3).indices.tolist()}
    assert {*chosen.tolist()} != {*logits.mean(0).topk(3).indices.tolist()}


@pytest.mark.parametrize(
    ("tokens", "fill"),
    [(1, None), (65, None), (321, 0.0), (321, math.nan), (2100, None), (LONG, 0.0)],
)
def test_the_orders_are_permutations_whatever_the_input(backend, tokens, fill):
    q, k, _ = qkv(1, tokens, 1, 16)
    if fill is not None:
        q[:, ::2], k[:] = math.inf, fill
    blocks = backend("sol_blocks", q[:, :300], k, grouping="content")
    assert is_permutation(blocks.query_order) and is_permutation(blocks.key_order)


@pytest.mark.parametrize("start", [100, None])
def test_sinks_stay_exact(backend, start):
    q, k, v = qkv(1, 401, 1, 32)
    options = {"sink_tokens": 70, "sink_start": start, "exact_sink_queries": True, "tau": 9.0}
    sink = torch.arange(70, device=DEVICE) + (331 if start is None else start)
    blocks = backend("sol_blocks", q, k, grouping="content", **options)
    assert is_permutation(blocks.key_order) and torch.isin(sink, blocks.key_order[..., :128]).all()
    assert blocks.counts.flatten().tolist() == [7, 7, 2, 2, 2, 2, 2]
    out = backend.check("sol", q, k, v, grouping="content", precision="full", **options)
    assert_close(out[:, sink], reference.sage(q[:, sink], k, v, **NHD))


def test_hidden_keys_go_last(backend):
    mask = key_mask(torch.rand(448) < 0.55)
    order = backend("sol_blocks", *qkv(1, 448, 1, 32)[:2], mask, **BY_ROWS).key_order
    assert mask.flatten()[order.flatten()[: mask.sum() // 64 * 64]].all()


@pytest.mark.parametrize("fill", [1e4, math.nan])
def test_wild_queries_spoil_no_others(backend, fill):
    q, k, v = structured(512)
    options = {"grouping": "content", "keep": 0.25, "precision": "full"}
    exact = reference.sage(q, k, v, **NHD)[:, 64:]
    usual = relative_error(backend("sol", q, k, v, **options)[:, 64:], exact)
    q[:, :64] *= fill
    assert relative_error(backend("sol", q, k, v, **options)[:, 64:], exact) < 2 * usual


def _scaled(q, k, v):
    return q * 2.0**40, k / 2.0**40, v * 1e30


def _loud_channels(q, k, v):
    q[..., 0], k[:, ::2, :, 0], v[..., 0], v[..., 1] = 0, 200, 0, v[..., 1] * 1e8
    return q, k + 50, v


def _largest_fp16(q, k, v):
    return q.half(), k.half(), (v > -1).half() * 65504


HARD = {
    "any size": _scaled,
    "tiny values": lambda q, k, v: (q, k, v * 1e-20),
    "loud channels": _loud_channels,
    "zero queries": lambda q, k, v: (q * 0, k, v),
    "equal keys": lambda q, k, v: (q, k[:, :1].expand_as(k), v),
    "largest fp16": _largest_fp16,
    "huge logits": lambda q, k, v: (q * 1e6, k * 1e6, torch.ones_like(v)),
}


@pytest.mark.parametrize("case", HARD)
def test_hard_values(backend, case):
    q, k, v = HARD[case](*qkv(1, 200, 1, 32))
    expected = backend.definition("sol", q[:, :70], k, v, **BY_ROWS)
    # Beside a loud channel, a row is one number, and the other channels would go unchecked.
    sizes = v.double().abs().amax(1, keepdim=True).clamp_min(1e-300)
    for precision in ("full", "int8_int8", "int8_fp8"):
        out = backend("sol", q[:, :70], k, v, precision=precision, **BY_ROWS)
        assert relative_error(out, expected) <= reference.TOLERANCE[precision]
        assert_close(out / sizes, expected / sizes, precision)


@pytest.mark.parametrize("place", [1, 2], ids=["k", "v"])
def test_a_nan_that_is_seen_is_never_lost(backend, place):
    tensors = qkv(1, 200, 1, 32)
    tensors[place][0, 3, 0, 5] = math.nan
    assert backend("sol", *tensors, **BY_ROWS)[..., 5].isnan().all()


@pytest.mark.parametrize("dim", [96, 192])
def test_nothing_is_read_past_the_head_dimension(backend, dim):
    wide = [randn(1, tokens, 1, 256) for tokens in (64, 192, 192)]
    options = {"grouping": "content", "keep": 0.3, "precision": "full"}
    out = backend.check("sol", *(x[..., :dim] for x in wide), **options)
    for x in wide:
        x[:, ::2, :, dim:], x[:, 1::2, :, dim:] = 3e38, math.nan
    assert torch.equal(backend("sol", *(x[..., :dim] for x in wide), **options), out)


@pytest.mark.slow
def test_offsets_past_32_bits(backend):
    storage = torch.empty(2**31 + 96, dtype=torch.bfloat16, device=DEVICE)
    views = [storage.as_strided((1, 3, 1, 32), (0, 2**30, 0, 1), 32 * i) for i in range(3)]
    inputs = [view.copy_(randn(1, 3, 1, 32)) for view in views]
    backend.check("sol", *inputs, precision="full", **BY_ROWS)


def test_compiled_and_eager_calls_give_the_same_bits():
    inputs = (*structured(401), key_mask(torch.arange(401) < 380))

    def attend(*inputs):
        return torchattn_ops.sol(*inputs, **BY_ROWS)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), attend(*inputs))
