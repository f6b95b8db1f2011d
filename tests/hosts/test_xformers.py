"""The xformers stand-in gives what that package documents, for each layout and each bias."""

import importlib
import math

import pytest
import torch
from support import DEVICE, assert_close, randn
from support.hosts import ops_run

from torchattn_ops import ArgumentError
from torchattn_ops.integrations import install_stand_ins

F32 = torch.float32
QUERIES, KEYS, PADDING = [3, 1, 5], [7, 2, 6], 8


@pytest.fixture
def xops(monkeypatch):
    monkeypatch.setenv("TORCHATTN_OPS_BACKEND", "torch")
    with install_stand_ins(also=["xformers"]):
        yield importlib.import_module("xformers.ops")


def exact(q, k, v, bias=0, scale=None):
    """Attention in float64 on any of xformers' layouts."""
    q, k, v = (x.double().movedim(1, -2) for x in (q, k, v))
    logits = q @ k.mT * (scale or q.shape[-1] ** -0.5) + bias
    return (logits.softmax(-1) @ v).movedim(-2, 1)


def assert_same_with_gradients(out, expected, inputs):
    assert out.is_contiguous()
    torch.testing.assert_close(out, expected.float())
    weights = torch.randn_like(out)
    found, wanted = (torch.autograd.grad((x * weights).sum(), inputs) for x in (out, expected))
    torch.testing.assert_close(found, wanted)


def inputs(batch, queries, keys, heads=(2,), grad=False):
    sizes = ((queries, 16), (keys, 16), (keys, 8))
    return [randn(batch, n, *heads, dim, dtype=F32).requires_grad_(grad) for n, dim in sizes]


def additive(sees, queries=QUERIES, keys=KEYS, padding=None):
    """`sees(i, j, Mk - Mq)` says whether a sequence's query i sees its key j."""
    blocks = [
        [[j < n and bool(sees(i, j, n - m)) for j in range(padding or n)] for i in range(m)]
        for m, n in zip(queries, keys, strict=True)
    ]
    return torch.block_diag(*map(torch.tensor, blocks)).float().log().to(DEVICE)


def packed(biases):
    return biases.BlockDiagonalMask.from_seqlens(QUERIES, KEYS)


@pytest.mark.parametrize("heads", [(), (2,), (2, 3)])
def test_each_layout_with_a_tensor_bias(xops, heads):
    tensors, bias = inputs(2, 5, 7, heads, grad=True), randn(2, *heads, 5, 8, dtype=F32)[..., :7]
    op = xops.MemoryEfficientAttentionFlashAttentionOp
    out = xops.memory_efficient_attention(*tensors, bias, 0.0, 0.4, op=op)
    assert_same_with_gradients(out, exact(*tensors, bias, 0.4), tensors)
    causal, triangle = xops.LowerTriangularMask().add_bias(bias), torch.ones_like(bias).tril().log()
    out = xops.memory_efficient_attention(*tensors, causal)
    assert_same_with_gradients(out, exact(*tensors, bias + triangle), tensors)
    assert torch.equal(causal.to(DEVICE).materialize(bias.shape, device=DEVICE), bias + triangle)
    assert ops_run() == {"sage": 2, "sage_backward": 2}


@pytest.mark.parametrize("heads", [(3,), (2, 3)])
def test_expanded_heads_are_read_once_or_get_their_own_gradients(xops, heads, monkeypatch):
    q, k, v = inputs(2, 5, 7, heads)
    k, v = (x[..., :1, :].expand_as(x).requires_grad_() for x in (k, v))
    assert_same_with_gradients(xops.memory_efficient_attention(q, k, v), exact(q, k, v), (k, v))
    ours = importlib.import_module(xops.memory_efficient_attention.__module__)
    sage, seen = ours.sage, []
    monkeypatch.setattr(ours, "sage", lambda *a, **kw: seen.append(a[1]) or sage(*a, **kw))
    out = xops.memory_efficient_attention_forward(q, k, v, op=xops.fmha.cutlass.FwOp)
    torch.testing.assert_close(out, exact(q, k, v).float())
    assert seen[0].shape[2] == math.prod(heads) // 3 and seen[0].data_ptr() == k.data_ptr()


DENSE = {
    "causal": (lambda b: b.LowerTriangularMask(), lambda i, j, d: j <= i),
    "to the end": (lambda b: b.LowerTriangularFromBottomRightMask(), lambda i, j, d: j <= i + d),
    "local": (
        lambda b: b.LowerTriangularFromBottomRightMask().make_local_attention(3),
        lambda i, j, d: i + d - 3 < j <= i + d,
    ),
    "two sides": (
        lambda b: b.LocalAttentionFromBottomRightMask(window_left=2, window_right=1),
        lambda i, j, d: i + d - 2 <= j <= i + d + 1,
    ),
}
PACKED = {
    "all": (packed, lambda i, j, d: True),
    "causal": (lambda b: packed(b).make_causal(), DENSE["causal"][1]),
    "to the end": (lambda b: packed(b).make_causal_from_bottomright(), DENSE["to the end"][1]),
    "local": (lambda b: packed(b).make_local_attention(2), lambda i, j, d: i - 2 < j <= i),
    "local, to the end": (
        lambda b: packed(b).make_local_attention_from_bottomright(3),
        DENSE["local"][1],
    ),
}
PADDED = {
    "BlockDiagonalPaddedKeysMask": ((), PACKED["all"][1]),
    "BlockDiagonalCausalWithOffsetPaddedKeysMask": ((), DENSE["to the end"][1]),
    "BlockDiagonalCausalLocalAttentionPaddedKeysMask": ((3,), DENSE["local"][1]),
    "BlockDiagonalLocalAttentionPaddedKeysMask": ((2, 1), DENSE["two sides"][1]),
}


def assert_serves(xops, bias, wanted, tensors):
    assert torch.equal(bias.materialize((2, *wanted.shape), device=DEVICE)[1], wanted)
    out = xops.memory_efficient_attention(*tensors, bias.to(DEVICE), scale=0.3)
    assert_same_with_gradients(out, exact(*tensors, wanted, 0.3), tensors)


@pytest.mark.parametrize("name", DENSE)
def test_each_bias_by_position(xops, name):
    make, sees = DENSE[name]
    tensors = inputs(2, 5, 9, grad=True)
    assert_serves(xops, make(xops.fmha.attn_bias), additive(sees, [5], [9]), tensors)
    assert ops_run() == {"sage": 1, "sage_backward": 1}


@pytest.mark.parametrize("name", PACKED)
def test_each_block_diagonal_bias(xops, name):
    make, sees = PACKED[name]
    tensors = inputs(1, sum(QUERIES), sum(KEYS), grad=True)
    assert_serves(xops, make(xops.fmha.attn_bias), additive(sees), tensors)
    assert ops_run() == {"sage_varlen": 1, "sage_varlen_backward": 1}


@pytest.mark.parametrize("name", PADDED)
def test_each_bias_over_a_cache_reads_its_lengths_on_the_device(xops, name):
    (window, sees), kind = PADDED[name], getattr(xops.fmha.attn_bias, name)
    make = kind.from_seqlens_local if window else kind.from_seqlens
    bias, tensors = make(QUERIES, PADDING, KEYS, *window), inputs(1, sum(QUERIES), 3 * PADDING)
    tensors[2] = torch.randn_like(tensors[1])
    wanted = additive(sees, padding=PADDING)
    assert torch.equal(bias.materialize(wanted.shape, device=DEVICE), wanted)
    bias.k_seqinfo.seqlen.add_(1)
    wanted = additive(sees, keys=[n + 1 for n in KEYS], padding=PADDING)
    out = xops.memory_efficient_attention(*tensors, bias, scale=0.3)
    torch.testing.assert_close(out, exact(*tensors, wanted, 0.3).float())
    assert ops_run() == {"paged_attention": 1}


def test_batches_are_packed_and_split_again(xops):
    mask, batches = xops.fmha.BlockDiagonalMask, [inputs(2, 3, 4), inputs(1, 5, 2)]
    q, k, v = zip(*batches, strict=True)
    bias, *packs = mask.from_tensor_lists_qkv(q, k, v)
    outs = bias.split_queries(xops.memory_efficient_attention(*packs, bias))
    torch.testing.assert_close(outs, [exact(*batch).float() for batch in batches])
    torch.testing.assert_close(bias.make_causal().split_kv(packs[1]), list(k))
    with pytest.raises(ArgumentError, match="split_queries or split_kv"):
        bias.split(packs[0])
    bias, pack = mask.from_tensor_list(q)
    torch.testing.assert_close(bias.split(pack), list(q))
    assert mask.from_seqlens(torch.tensor([3, 3, 5])).q_seqinfo.seqstart_py == [0, 3, 6, 11]


def test_a_bias_moves_its_bounds_to_a_device_once(xops):
    bias, tensors = packed(xops.fmha), [x.to("meta") for x in inputs(1, 9, 15)]
    xops.memory_efficient_attention(*tensors, bias)
    moved = bias.q_seqinfo.seqstart, bias.k_seqinfo.seqstart
    xops.memory_efficient_attention(*tensors, bias)
    assert moved[0] is bias.q_seqinfo.seqstart and moved[1] is bias.k_seqinfo.seqstart
    assert moved[0].is_meta and moved[1].is_meta


def test_autocast_does_not_apply_and_output_dtype_does(xops):
    tensors = inputs(1, 5, 7)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = xops.memory_efficient_attention(*tensors)
    torch.testing.assert_close(out, exact(*tensors).float())
    half = xops.memory_efficient_attention(*tensors, output_dtype=torch.float16)
    assert half.dtype == torch.float16 and torch.equal(half, out.half())


def test_a_graph_makes_biases_and_takes_them(xops):
    def both(q, k, v, bias):
        made = xops.fmha.BlockDiagonalMask.from_seqlens([q.shape[1]], [k.shape[1]]).make_causal()
        biases = (bias, made, xops.LowerTriangularMask(), None)
        return [xops.memory_efficient_attention(q, k, v, bias) for bias in biases]

    compiled = torch.compile(both, backend="aot_eager", fullgraph=True)
    for queries in (QUERIES, [4, 1, 2]):
        bias = xops.fmha.BlockDiagonalMask.from_seqlens(queries, KEYS).make_local_attention(3)
        tensors = inputs(1, sum(queries), sum(KEYS))
        torch.testing.assert_close(compiled(*tensors, bias), both(*tensors, bias))
    assert ops_run() == {"sage": 8, "sage_varlen": 8}


def test_what_cannot_be_honoured_raises(xops):
    biases, (q, k, v) = xops.fmha.attn_bias, inputs(1, 9, 15)
    own = type("Own", (xops.LowerTriangularMask,), {})
    padded = biases.BlockDiagonalPaddedKeysMask.from_seqlens
    attend = xops.memory_efficient_attention
    for message, call in {
        "no dropout, got p=0.1": lambda: attend(q, k, v, p=0.1),
        "same heads": lambda: attend(q, k[:, :, :1], v[:, :, :1]),
        "attn_bias of type Own": lambda: attend(q, k, v, own()),
        r"\[B, H, Mq, Mk\]": lambda: attend(q, k, v, q.new_zeros(2, 9, 15)),
        "torch.bool": lambda: attend(q, k, v, q.new_ones(1, 2, 9, 15).bool()),
        "key must be a batch of 1 with 15": lambda: attend(q, k[:, 1:], v, packed(biases)),
        "query must be a batch of 1": lambda: attend(*inputs(2, 9, 15), packed(biases)),
        "equally long": lambda: biases.BlockDiagonalMask.from_seqlens([1, 2], [3]),
        "none below 0": lambda: biases.BlockDiagonalMask.from_seqlens([1, -2]),
        "window_size": lambda: packed(biases).make_local_attention(0),
        "window_left": lambda: biases.LocalAttentionFromBottomRightMask(-1, 0),
        "no room": lambda: padded([1], 4, [5]),
    }.items():
        with pytest.raises(ArgumentError, match=message):
            call()
    assert not ops_run()
    with pytest.raises(RuntimeError, match="attn_mask"):
        attend(q, k, v, q.new_zeros(1, 2, 9, 15).requires_grad_()).sum().backward()


def test_the_helpers_of_dinov2(xops):
    x, source, scaling = randn(4, 2, 3), randn(2, 2, 3), randn(3, dtype=F32)
    rows, expected = torch.tensor([3, 0], device=DEVICE), x.float()
    assert torch.equal(xops.index_select_cat([x[:, 0]] * 2, [rows] * 2).view(4, 3)[2:], x[rows, 0])
    expected[rows] += 2 * scaling * source
    assert xops.scaled_index_add(x, rows, source, scaling=scaling, alpha=2.0) is x
    assert_close(x, expected)
    assert torch.equal(xops.unbind(x, 1)[1], x[:, 1])


def test_the_version_is_also_in_its_own_module(xops):
    package = importlib.import_module("xformers")
    assert package.version.__version__ == package.__version__
