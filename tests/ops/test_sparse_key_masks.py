"""Masks over keys, in `sol` and `block_sparse`, and the calls that reach them from SDPA."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_close, every_precision, key_mask, qkv, randn
from support.hosts import ops_run

import torchattn_ops
from torchattn_ops import patch_sdpa, reference

KEYS = 330
TOKEN = torch.arange(KEYS)
# Full blocks, a hidden one, and some partial ones; the two samples differ.
VISIBLE = torch.stack([(TOKEN // 64 != 2) & (TOKEN % 200 < 190), TOKEN < 100])
FORMS = {
    "tau": {"tau": 0.3},
    "exact variance": {"tau": 0.3, "thresh_type": "exact", "neighbours": False},
    "keep": {"keep": 0.3, "neighbours": False},
    "content": {"keep": 0.3, "grouping": "content"},
}


def blocky(batch):
    """Block means far from zero, so that a wrong weight of a summary shows."""
    offsets = randn(batch, 6, 1, 32).repeat_interleave(64, 1)[:, :KEYS]
    return [x / 2 + offsets / 2 + 0.5 for x in qkv(batch, KEYS, 1, 32)]


# How blocks are chosen does not depend on the precision.
some_of_each = pytest.mark.parametrize(
    ("form", "precision"),
    [
        ("tau", "full"),
        ("exact variance", "int8"),
        ("keep", "int8_fp8"),
        ("keep", "int8_int8"),
        ("content", "full"),
        ("content", "int8_fp8"),
    ],
)


@some_of_each
def test_what_hidden_keys_hold_changes_no_bit(backend, precision, form):
    (q, k, v), mask = blocky(2), key_mask(VISIBLE)
    q = q[:, :128]
    out = backend.check("sol", q, k, v, mask, precision=precision, **FORMS[form])
    hidden = ~mask[:, 0, 0]
    k[hidden], v[hidden] = math.nan, 1e30
    k[:, 1::2][hidden[:, 1::2]], v[:, 1::2][hidden[:, 1::2]] = 1e4, math.nan
    assert torch.equal(backend("sol", q, k, v, mask, precision=precision, **FORMS[form]), out)


@some_of_each
def test_a_bias_weighs_keys_and_their_means(backend, precision, form):
    bias = key_mask(torch.randn(KEYS) * 2 * (TOKEN >= 64) + 3 * (TOKEN // 64 == 3))
    bias = bias.clamp_max(0) - key_mask(TOKEN // 64 % 3 == 2) * 1.5  # full blocks differ too
    backend.check("sol", *blocky(1), bias, precision=precision, **FORMS[form])


@pytest.mark.parametrize("low", [-math.inf, -1e4, torch.finfo(torch.bfloat16).min, -65504])
def test_additive_masks_hide_as_a_boolean_one_does(backend, low):
    (q, k, v), mask = blocky(1), key_mask(VISIBLE[0])
    k[~mask[:, 0, 0]] = math.nan
    additive = torch.full_like(mask, 500, dtype=torch.bfloat16).masked_fill(~mask, low)
    assert torch.equal(backend("sol", q, k, v, additive), backend("sol", q, k, v, mask))


def test_padding_is_as_if_it_were_not_there(backend):
    q, k, v = blocky(1)
    out = backend(
        "sol", q, k, v, key_mask(TOKEN < 192), tau=0.3, neighbours=False, precision="full"
    )
    short = reference.sol(*(x[:, :192] for x in (q, k, v)), tau=0.3, neighbours=False)
    assert_close(out[:, :192], short)


@some_of_each
def test_one_visible_key_and_none(backend, precision, form):
    q, k, v = blocky(2)
    mask = key_mask(torch.stack([TOKEN == 200, TOKEN < 0]))
    out = backend("sol", q[:, :9], k, v, mask, precision=precision, **FORMS[form])
    assert torch.equal(out[0], v[0, 200].expand_as(out[0])) and not out[1].any()


@every_precision
@pytest.mark.parametrize("summaries", [False, True])
def test_block_sparse_takes_the_mask(backend, precision, summaries):
    q, k, v = blocky(2)
    mask = key_mask(torch.randn(2, KEYS).masked_fill(~VISIBLE, -math.inf))
    k[~VISIBLE] = v[~VISIBLE] = math.nan
    indices = torch.rand(2, 1, 6, 3, device=DEVICE).topk(2).indices
    options = {"summaries": summaries, "block_size": (64, 128), "tensor_layout": "NHD"}
    backend.check("block_sparse", q, k, v, indices, None, mask, precision=precision, **options)


class Attention(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask)


OPTIONS = {"keep": 0.3, "grouping": "content", "sink_tokens": 250}
PADDING = key_mask(VISIBLE)
MASKS = {
    "4-D": (PADDING, "sol"),
    "2-D": (PADDING[0, 0], "sol"),
    "expanded": (PADDING.expand(2, 3, 100, KEYS), "sol"),
    "for each query": (PADDING.expand(2, 1, 100, KEYS).contiguous(), "sage"),
    "for each head": (PADDING.expand(2, 3, 1, KEYS).contiguous(), "sol"),
}


@pytest.mark.slow
@pytest.mark.parametrize("how", ["eager", "compiled", "backend", "exported"])
def test_a_key_padding_mask_reaches_sol_from_sdpa(how):
    inputs = randn(2, 3, 100, 16), randn(2, 3, KEYS, 16), randn(2, 3, KEYS, 16)
    settings = {"min_tokens": 0, "sol": OPTIONS}
    for name, (mask, op) in MASKS.items():
        torch.compiler.reset()
        torchattn_ops.reset_call_counts()
        if how == "exported":
            op = "sage" if name == "expanded" else op  # it could be given a dense one later
            program = torch.export.export(Attention(), (*inputs, mask))
            out = torchattn_ops.replace_sdpa(program, **settings).module()(*inputs, mask)
        elif how == "backend":
            out = torch.compile(Attention(), backend="rocmattn", options=settings)(*inputs, mask)
        else:
            model = Attention()
            if how == "compiled":
                model = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
            with patch_sdpa(**settings):
                out = model(*inputs, mask)
        assert ops_run() == {op: 1}, name
        if op == "sol":
            own = PADDING[:1] if name == "2-D" else PADDING
            assert torch.equal(out, torchattn_ops.sol(*inputs, own, tensor_layout="HND", **OPTIONS))


@pytest.mark.parametrize("through", ["sdpa", "schedule"])
def test_each_head_gets_its_own_row_of_a_mask(through):
    (q, k, v), mask = qkv(2, KEYS, 3, 16), randn(2, 3, 1, KEYS) > 0
    if through == "schedule":
        out = torchattn_ops.SolAttention(strict=True, precision="full")(q, k, v, mask)
    else:
        with patch_sdpa(min_tokens=0, sol=True, precision="full"):
            out = Attention()(*(x.transpose(1, 2) for x in (q, k, v)), mask).transpose(1, 2)
    assert ops_run() == {"sol": 1} and out.is_contiguous()
    for head in ([0], [1], [2]):
        own = [x[:, :, head] for x in (q, k, v)]
        assert_close(out[:, :, head], reference.sol(*own, mask[:, head]))


def test_multihead_attentions_padding_reaches_sol():
    layer = torch.nn.MultiheadAttention(32, 2, batch_first=True).to(DEVICE).eval()
    x = randn(2, KEYS, 32, dtype=torch.float32)
    options = {"key_padding_mask": ~PADDING[:, 0, 0], "need_weights": False}
    with torch.no_grad():
        exact, _ = layer(x, x, x, **options)
        with patch_sdpa(min_tokens=0, sol={"keep": 1}, precision="full"):
            assert_close(layer(x, x, x, **options)[0], exact)
    assert ops_run() == {"sol": 1}


def test_the_log_says_why_sol_is_not_used(caplog):
    q = randn(1, 2, 70, 16)
    with caplog.at_level("INFO", "torchattn_ops"), patch_sdpa(min_tokens=0, sol=True):
        Attention()(q[:, :, :1], q, q, None)
        Attention()(q, q, q, randn(70, 70))
    assert ops_run() == {"sage": 2}
    assert "as in decoding" in caplog.text and "not over keys alone" in caplog.text


@pytest.mark.filterwarnings("ignore::torchattn_ops.FallbackWarning")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("through", ["sdpa", "schedule"])
def test_an_export_does_not_trust_the_strides_of_its_example_mask(through, strict):
    schedule = torchattn_ops.SolAttention()

    class Model(torch.nn.Module):
        def forward(self, q, mask):
            if through == "schedule":
                return schedule(q, q, q, mask, tensor_layout="HND")
            return F.scaled_dot_product_attention(q, q, q, mask)

    q, mask = randn(1, 2, 70, 16), randn(1, 1, 70, 70) > 0
    with torchattn_ops.patch_sdpa(min_tokens=0, sol=True):
        program = torch.export.export(Model(), (q, mask[:, :, :1].expand_as(mask)), strict=strict)
    assert torch.equal(program.module()(q, mask), torchattn_ops.sage(q, q, q, mask))


def test_one_decision_serves_new_lengths_and_still_checks_them():
    def ran(queries, keys, mask_keys=None):
        torchattn_ops.reset_call_counts()
        mask = torch.ones(1, 1, 1, mask_keys or keys, dtype=torch.bool, device=DEVICE)
        Attention()(randn(1, 2, queries, 16), *[randn(1, 2, keys, 16)] * 2, mask)
        return [*ops_run()]

    with patch_sdpa(10, sol={"sink_tokens": 30}, sol_min_tokens=20):
        for op, lengths in (
            (["sol"], [(64, 90), (30, 30)]),
            (["sage"], [(63, 90), (19, 19), (29, 29), (91, 90), (70, 90, 1)]),
            ([], [(9, 90)]),
        ):
            assert [ran(*each) for each in lengths] == [op] * len(lengths)
        with pytest.raises(RuntimeError) as error:
            ran(40, 50, 49)
        assert not isinstance(error.value, torchattn_ops.ArgumentError)  # torch's own
