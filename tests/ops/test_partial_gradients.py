"""Attention to one block of keys at a time, as rings do it with flash_attn's private functions."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_close, bounds, qkv, randn
from support.gradients import assert_gradients_close, exact

import torchattn_ops
from torchattn_ops import ArgumentError, reference
from torchattn_ops.integrations.stand_ins.flash_attn import private

LOWER = {"align": "lower_right"}
NHD = {"tensor_layout": "NHD"}


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {}),
        (torch.float16, {"scale": -0.3}),
        (torch.float32, {"softcap": 2.0}),
    ],
    ids=str,
)
def test_the_terms_of_two_blocks_of_keys_make_the_whole_gradient(backend, dtype, options):
    """Row 0 sees no key at all, row 1 none of the first block, and row 2 none of the second."""
    q, k, v = randn(1, 2, 70, 32, dtype=dtype), *qkv(1, 1, 100, 32, dtype=dtype)[:2]
    mask = randn(70, 100).float()
    mask[0] = mask[1, :30] = mask[2, 30:] = -math.inf
    out, lse = reference.sage_with_lse(q, k, v, mask, **options)
    grads = [randn(*out.shape, dtype=dtype), randn(*lse.shape).float()]
    terms = [
        torch.ops.rocmattn._sage_with_lse_backward(
            *grads, out.to(dtype), q, k[:, :, keys], v[:, :, keys], mask[:, keys], None,
            lse.float(), backend=backend.name, **options,
        )[:3]
        for keys in (slice(30), slice(30, 100))
    ]  # fmt: skip
    assert torchattn_ops.call_counts() == {("sage_with_lse_backward", backend.name): 2}
    of_q, of_k, of_v = zip(*terms, strict=True)
    actual = sum(of_q), torch.cat(of_k, 2), torch.cat(of_v, 2)
    assert_gradients_close(actual, exact("sage_with_lse", (q, k, v, mask), options, grads))


def test_an_lse_that_is_infinite_too_low_or_nan(backend):
    """Such a row's keys get no weight, all of it, and NaN."""
    q, k, v = qkv(1, 3, 9, 16)
    (out, lse), grad = reference.sage_with_lse(q, k, v), randn(1, 3, 9, 16)
    lse += torch.tensor([math.inf, -200, math.nan], device=DEVICE)[:, None]
    actual = torch.ops.rocmattn._sage_with_lse_backward(
        grad, None, out.to(q.dtype), q, k, v, None, None, lse.float(), backend=backend.name
    )[:3]
    assert not any(x[:, 0].any() for x in actual) and all(x[:, 2].isnan().all() for x in actual)
    expected = exact("sage", (q, k, v), {}, [grad])
    assert_gradients_close([x[:, 1] for x in actual], [x[:, 1] for x in expected])


def test_a_given_lse_needs_the_output_and_no_sink():
    q, lse = randn(1, 2, 9, 16), randn(1, 2, 9).float()
    for out, sink, given, message in (
        (None, None, lse, "lse needs out"),
        (q, randn(2), lse, "no attn_sink"),
        (q, None, lse[..., 1:], "lse must have shape"),
    ):
        with pytest.raises(ArgumentError, match=message):
            torch.ops.rocmattn._sage_with_lse_backward(q, None, out, q, q, q, None, sink, given)


def forward(q, k, v, packing=(), *, causal=False, softcap=0.0, **more):
    function = private._flash_attn_varlen_forward if packing else private._flash_attn_forward
    return function(q, k, v, *packing, 0.0, 0.2, causal, -1, -1, softcap, None, False, **more)


def backward(grad, q, k, v, out, lse, into, packing=(), *, causal=False, softcap=0.0):
    function = private._flash_attn_varlen_backward if packing else private._flash_attn_backward
    function(
        grad, q, k, v, out, lse, *into, *packing, 0.0, 0.2, causal, -1, -1, softcap, None, True
    )


def ring_of_two(q, k, v, grad):
    """Causal attention in which the first queries see none of the last 20 keys."""
    blocks = (slice(-20), False), (slice(-20, None), True)
    (out, lse, *_), (more, more_lse, *_) = (
        forward(q, k[:, keys], v[:, keys], causal=causal, softcap=3.0) for keys, causal in blocks
    )
    share = (more_lse - lse).sigmoid().mT[..., None]
    out, lse = torch.lerp(out.float(), more.float(), share), lse - F.logsigmoid(lse - more_lse)
    out, of_q = out.to(q.dtype), q.new_empty(2, *q.shape)
    of_k, of_v = torch.empty_like(k), torch.empty_like(v)
    for step, (keys, causal) in enumerate(blocks):
        into = of_q[step], of_k[:, keys], of_v[:, keys]
        backward(grad, q, k[:, keys], v[:, keys], out, lse, into, causal=causal, softcap=3.0)
    return out, of_q[0] + of_q[1], of_k, of_v


@pytest.mark.parametrize("how", ["eager", "autocast", "compiled"])
def test_a_ring_of_the_private_functions(how):
    q, grad = (randn(2, 30, 4, 16, dtype=torch.float16) for _ in range(2))
    k, v = qkv(2, 50, 2, 16, dtype=torch.float16)[:2]
    ring = ring_of_two
    if how == "compiled":
        ring = torch.compile(ring, fullgraph=True, backend="aot_eager")
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=how == "autocast"):
        out, *grads = ring(q, k, v, grad)
    ran = [op for op, _ in torchattn_ops.call_counts().elements()]
    assert ran == ["sage_with_lse"] * 2 + ["sage_with_lse_backward"] * 2
    mask = torch.ones(30, 50, dtype=torch.bool, device=DEVICE).tril(20)
    mask[:, :30], options = True, {"scale": 0.2, "softcap": 3.0, **NHD}
    assert reference.relative_error(out, reference.sage(q, k, v, mask, **options)) < 1e-3
    assert_gradients_close(grads, exact("sage", (q, k, v, mask), options, [grad]))


def test_packed_sequences_under_an_lse_over_further_keys(backend, monkeypatch):
    """A sink stands for the further keys. Some rows see no key here, or are in no sequence."""
    monkeypatch.setenv("TORCHATTN_OPS_BACKEND", backend.name)
    q, grad, (k, v, _), sink = randn(95, 2, 32), randn(95, 2, 32), qkv(100, 1, 32), randn(2).float()
    packing = bounds(2, 9, 80, 90), bounds(0, 70, 100, 100), 71, 70
    args, options = (q, k, v, *packing, sink), {"is_causal": True, "scale": 0.2, **LOWER}
    out, lse = reference.sage_varlen_with_lse(*args, **options)
    own_lse = forward(q, k, v, packing, causal=True)[1]
    torch.testing.assert_close(own_lse, lse.float(), atol=1e-4, rtol=0)
    into, lse = [torch.full_like(x, math.nan) for x in (q, k, v)], own_lse.logaddexp(sink[:, None])
    backward(grad, q, k, v, out.to(q.dtype), lse, into, packing, causal=True)
    ops = "sage_varlen_with_lse", "sage_varlen_with_lse_backward"
    assert torchattn_ops.call_counts() == {(op, backend.name): 1 for op in ops}
    assert_gradients_close(into, exact("sage_varlen", args, options, [grad]))


@pytest.mark.parametrize("given", ["seqused_k", "leftpad_k", "block_table"])
def test_packed_queries_on_keys_that_are_cut_or_paged(given):
    q, (k, v, _) = randn(12, 2, 32), qkv(64, 1, 32)
    of_q, of_k, caches = bounds(0, 5, 12), bounds(0, 32, 64), (k, v)
    value, used, kept = {
        "seqused_k": (bounds(20, 9), (20, 9), [*range(20), *range(32, 41)]),
        "leftpad_k": (bounds(3, 28), (29, 4), [*range(3, 32), *range(60, 64)]),
        "block_table": (bounds(2, 3, 0, 1).view(2, 2), (32, 32), [*range(32, 64), *range(32)]),
    }[given]
    if given == "block_table":
        caches = k.view(4, 16, 1, 32), v.view(4, 16, 1, 32)
    out, lse, *_ = forward(q, *caches, (of_q, of_k, 7, 32), causal=True, **{given: value})
    assert [op for op, _ in torchattn_ops.call_counts()] == ["paged_attention_with_lse"]
    packing = of_q, bounds(0, used[0], sum(used)), 7, 32
    expected = reference.sage_varlen_with_lse(
        q, k[kept], v[kept], *packing, is_causal=True, scale=0.2, **LOWER
    )
    assert_close(out, expected[0])
    torch.testing.assert_close(lse, expected[1].float(), atol=1e-4, rtol=0)


def test_what_the_private_functions_refuse():
    q, lse, packing = randn(1, 9, 2, 16), randn(1, 2, 9).float(), (*[bounds(0, 4, 9)] * 2, 5, 5)
    for message, call in {
        "return_softmax": lambda: private._flash_attn_forward(
            q, q, q, 0.0, 1.0, False, -1, -1, 0.0, None, True
        ),
        "seqused_k must have one": lambda: forward(*[q[0]] * 3, packing, seqused_k=bounds(3)),
        "only fp16 and bf16": lambda: backward(*[q.float()] * 5, lse, [None] * 3),
        "dk must have shape": lambda: backward(*[q] * 5, lse, [None, q.repeat(2, 1, 1, 1), None]),
        "dv must have dtype": lambda: backward(*[q] * 5, lse, [None, None, q.half()]),
    }.items():
        with pytest.raises(ArgumentError, match=message):
            call()
    assert not torchattn_ops.call_counts()
