"""Sage on ordinary inputs, against float64: shapes, masks, the LSE and packed sequences."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_close, bounds, every_precision, qkv, randn

import torchattn_ops
from torchattn_ops import reference
from torchattn_ops.reference import relative_error


@every_precision
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(150, 333), (200, 70)])
def test_grouped_heads_and_unequal_lengths(backend, precision, is_causal, queries, keys):
    q, k, v = randn(1, 4, queries, 128), randn(1, 2, keys, 128), randn(1, 2, keys, 128)
    backend.check("sage", q, k, v, is_causal=is_causal, precision=precision)


@every_precision
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_dtypes(backend, precision, dtype):
    backend.check("sage", *qkv(1, 2, 130, 64, dtype=dtype), precision=precision)


@every_precision
@pytest.mark.parametrize(("dim", "dim_v"), [(128, 64), (24, 100)])
def test_value_width_differs(backend, precision, dim, dim_v):
    q, k, v = randn(1, 2, 70, dim), randn(1, 2, 70, dim), randn(1, 2, 70, dim_v)
    backend.check("sage", q, k, v, precision=precision)


@every_precision
@pytest.mark.parametrize("shape", [(90, 150), (2, 1, 1, 150), (1, 2, 90, 1), (2, 2, 90, 150)])
@pytest.mark.parametrize("additive", [False, True])
def test_masks_broadcast(backend, precision, shape, additive):
    q, k, v = randn(2, 2, 90, 64), randn(2, 1, 150, 64), randn(2, 1, 150, 64)
    mask = randn(*shape) if additive else randn(*shape) > -0.5
    backend.check("sage", q, k, v, mask, precision=precision)


@every_precision
def test_mask_and_causal_combine(backend, precision):
    mask = randn(140, 140) > -0.5
    backend.check("sage", *qkv(1, 1, 140, 64), mask, is_causal=True, precision=precision)


@every_precision
@pytest.mark.parametrize("scale", [0.05, -0.1, 0.0])
def test_scale(backend, precision, scale):
    backend.check("sage", *qkv(1, 1, 70, 64), scale=scale, precision=precision)


@every_precision
def test_fused_views_keep_their_order_in_memory(backend, precision):
    q, k, v = randn(2, 70, 3, 2, 64).unbind(2)
    out = backend.check("sage", q, k, v, tensor_layout="NHD", precision=precision)
    assert out.is_contiguous()
    swapped = backend("sage", *(x.transpose(1, 2) for x in (q, k, v)), precision=precision)
    assert swapped.transpose(1, 2).is_contiguous()
    assert_close(swapped.transpose(1, 2), out)


@every_precision
@pytest.mark.parametrize("is_causal", [False, True])
def test_log_sum_exp(backend, precision, is_causal):
    q, k, v = qkv(2, 70, 2, 64)
    arguments = {"is_causal": is_causal, "tensor_layout": "NHD", "scale": -0.1}
    out, lse = backend("sage_with_lse", q, k + 3, v, precision=precision, **arguments)
    expected, expected_lse = reference.sage_with_lse(q, k + 3, v, **arguments)
    assert_close(out, expected, precision)
    assert (lse.dtype, lse.shape, lse.is_contiguous()) == (torch.float32, (2, 2, 70), True)
    torch.testing.assert_close(lse.double(), expected_lse, atol=0.03, rtol=0)


@every_precision
@pytest.mark.parametrize("is_causal", [False, True])
def test_varlen(backend, precision, is_causal):
    """With empty sequences on either side, and rows that belong to no sequence."""
    q, k, v = randn(230, 2, 64), randn(420, 1, 64), randn(420, 1, 64)
    cu_q, cu_k = bounds(2, 3, 3, 150, 160, 225), bounds(0, 70, 75, 100, 100, 410, dtype=torch.int64)
    backend.check(
        "sage_varlen", q, k, v, cu_q, cu_k, 147, 310, is_causal=is_causal, precision=precision
    )


@pytest.mark.parametrize("precision", ["full", "int8"])
def test_varlen_lse(backend, precision):
    """It is -inf in a sequence without keys, before the first key, and outside every sequence."""
    cu_q, cu_k = bounds(2, 9, 9, 80, 90), bounds(0, 70, 75, 100, 100)
    args = randn(95, 2, 32), randn(100, 1, 32), randn(100, 1, 32), cu_q, cu_k, 71, 70, randn(2)
    options = {"is_causal": True, "align": "lower_right"}
    out, lse = backend("sage_varlen_with_lse", *args, precision=precision, **options)
    expected = reference.sage_varlen_with_lse(*args, **options)
    assert_close(out, expected[0], precision)
    limit = 1e-4 if precision == "full" else 0.05
    torch.testing.assert_close(lse, expected[1].float(), atol=limit, rtol=0)


def test_varlen_does_not_trust_max_seqlen(backend):
    cu = bounds(0, 200)
    backend.check("sage_varlen", *qkv(200, 1, 64), cu, cu, 1, 1, precision="int8")


def test_precisions_really_quantise(backend):
    q, k, v = qkv(1, 1, 384, 64, dtype=torch.float32)
    exact = reference.sage(q, k, v)
    full, int8, int8_int8, fp8 = (
        relative_error(backend("sage", q, k, v, precision=precision), exact)
        for precision in ("full", "int8", "int8_int8", "int8_fp8")
    )
    assert full < 1e-5 and 0.003 < int8 < 0.015 < fp8 and 1.2 * int8 < int8_int8 < 0.02


def test_smoothing_removes_a_shared_offset(backend, monkeypatch):
    q, k, v = qkv(1, 1, 128, 64, dtype=torch.float32)
    for smooth_k in (True, False):  # without it, only promotion keeps the result right
        counted = backend.promotions("sage", q, k + 50, v, precision="int8", smooth_k=smooth_k)
        assert counted.share == (not smooth_k)
    monkeypatch.setenv("TORCHATTN_OPS_PROMOTE_ABOVE", "inf")
    # Not at "int8", where Hopper's kernel promotes such large logits whatever the limit.
    rough = backend("sage", q, k + 50, v, precision="int8_int8", smooth_k=False)
    assert relative_error(rough, reference.sage(q, k, v)) > 0.03


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_reference_is_sdpa(is_causal):
    q, k, v = (randn(2, heads, n, 8, dtype=torch.float64) for heads, n in ((4, 5), (2, 9), (2, 9)))
    mask = None if is_causal else torch.rand(5, 9, device=DEVICE) > 0.3
    expected = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=True)
    torch.testing.assert_close(reference.sage(q, k, v, mask, is_causal=is_causal), expected)


@pytest.mark.parametrize("wrong", [0.0, 0.8], ids=["zeroed", "scaled"])
def test_assert_close_notices_one_wrong_row(wrong):
    q, k, v = qkv(1, 2, 300, 64)
    expected = reference.sage(q, k, v, is_causal=True)
    out = torchattn_ops.sage(q, k, v, is_causal=True, precision="int8_fp8", backend="torch")
    assert_close(out, expected, "int8_fp8")
    out[0, 0, -1] *= wrong
    assert relative_error(out, expected) < reference.TOLERANCE["int8_fp8"]
    with pytest.raises(AssertionError):
        assert_close(out, expected, "int8_fp8")
