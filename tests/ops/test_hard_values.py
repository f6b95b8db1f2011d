"""Values that break quantised attention kernels, each with its right result."""

import math
import os

import pytest
import torch
from support import DEVICE, assert_close, bounds, every_precision, qkv, randn

from torchattn_ops import reference

pytestmark = every_precision
both_ops = pytest.mark.parametrize("op", ["sage", "sol"])
HND = {"tensor_layout": "HND"}


@pytest.fixture(autouse=True, params=["promoting", "never promoting"])
def promotion(request, precision, monkeypatch):
    """The quantised loops must be right on their own, too."""
    if request.param == "never promoting":
        if precision == "full":
            pytest.skip("nothing is promoted at this precision")
        monkeypatch.setenv("TORCHATTN_OPS_PROMOTE_ABOVE", "inf")
    elif (
        precision == "int8_int8"
        and DEVICE.type == "cpu"
        and "with_promotion" not in request.fixturenames
    ):
        pytest.skip("it promotes the queries that int8 does, and the interpreter is slow")


@pytest.fixture
def with_promotion(promotion, monkeypatch):
    """For inputs on which a tile's one scale is too coarse, which only promotion mends."""
    if "TORCHATTN_OPS_PROMOTE_ABOVE" in os.environ:
        pytest.skip("needs promotion")


def inputs(op="sage", dtype=torch.bfloat16):
    """Sol needs enough blocks to replace some by their means."""
    return qkv(1, 1, 128 if op == "sage" else 260, 64, dtype=dtype)


def assert_everywhere(out, value):
    assert (out.double() - value).abs().max() <= abs(value) * 2**-7


@both_ops
@pytest.mark.parametrize(("value", "dtype"), [(131072, torch.bfloat16), (-60000, torch.float16)])
def test_large_constant_values(backend, precision, op, value, dtype):
    q, k, v = inputs(op, dtype)
    assert_everywhere(backend(op, q, k, v.fill_(value), precision=precision, **HND), value)


@both_ops
@pytest.mark.parametrize("factor", [1e5, 1e30, 1e-20])
def test_values_of_any_size(backend, precision, op, factor):
    q, k, v = inputs(op)
    backend.check(op, q, k, v * factor, precision=precision, **HND)


@both_ops
@pytest.mark.parametrize("factor", [2.0**40, 2.0**-40])
def test_queries_and_keys_of_any_size(backend, precision, op, factor):
    q, k, v = inputs(op)
    backend.check(op, q * factor, k / factor, v, precision=precision, **HND)


@both_ops
def test_value_channels_keep_their_own_scale(backend, precision, op):
    q, k, v = inputs(op)
    v[..., 0], v[..., 1] = 0, v[..., 1] * 1e8
    out = backend(op, q, k, v, precision=precision, **HND)
    assert not out[..., 0].any()
    assert_close(out[..., 2:], getattr(reference, op)(q, k, v, **HND)[..., 2:], precision)


@both_ops
@pytest.mark.parametrize("flat", ["zero queries", "zero keys", "equal keys"])
def test_flat_logits_give_the_mean(backend, precision, op, flat):
    q, k, v = inputs(op)
    q = q * (flat != "zero queries")
    k = {"zero keys": k * 0, "equal keys": k[:, :, :1].expand_as(k)}.get(flat, k)
    out = backend(op, q, k, v, precision=precision, **HND)
    assert_close(out, v.double().mean(2, keepdim=True).expand_as(v), precision)


@both_ops
def test_padding_takes_no_weight(backend, precision, op):
    ones = torch.ones(1, 1, 65, 64, dtype=torch.bfloat16, device=DEVICE)
    assert_everywhere(backend(op, ones, -ones, ones, precision=precision, **HND), 1)
    backend.check(op, ones, -ones, randn(1, 1, 65, 64), precision=precision, **HND)


@both_ops
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_logits(backend, precision, op, sign):
    q, k, v = qkv(1, 1, 200, 16)
    q[..., 0], k[..., 0] = 133120, sign * 133120
    options = {"smooth_k": False} if op == "sage" else HND
    assert_everywhere(backend(op, q, k, v.fill_(1), precision=precision, **options), 1)


@pytest.mark.parametrize("is_causal", [False, True])
def test_huge_logits_pick_the_right_key(backend, precision, is_causal):
    _, k, v = inputs()
    out = backend("sage", k * 1e6, k * 1e6, v, is_causal=is_causal, precision=precision)
    assert_close(out, v, precision)


@both_ops
@pytest.mark.parametrize("loud", [0, 1], ids=["in q", "in k"])
def test_an_outlier_channel(backend, precision, op, loud):
    tensors = qkv(1, 1, 320, 128)
    tensors[loud][..., 0::2, 0], tensors[loud][..., 1::2, 0] = 200, -200
    tensors[1 - loud][..., 0] = 0
    backend.check(op, *tensors, precision=precision, **HND)


@both_ops
def test_an_outlier_query_row(backend, precision, op):
    q, k, v = inputs(op)
    q[:, :, 0] *= 1e4
    out = backend(op, q, k, v, precision=precision, **HND)
    assert_close(out[:, :, 1:], getattr(reference, op)(q, k, v, **HND)[:, :, 1:], precision)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("logit", "place"), [(14, 0), (14, -1), (18, 0)])
def test_many_small_weights_add_up(backend, precision, dtype, logit, place):
    keys = 2000 if backend.name == "triton" and DEVICE.type == "cpu" else 200_000
    q, k = (torch.zeros(1, 1, n, 64, dtype=dtype, device=DEVICE) for n in (2, keys))
    v = torch.ones_like(k)
    q[..., 0], k[:, :, place, 0], v[:, :, place] = 8, logit, 0
    out = backend("sage", q, k, v, precision=precision)
    # The few small weights in the large one's own tile may vanish.
    expected = (keys - 1) / (keys - 1 + math.exp(logit))
    assert abs(out.double() / expected - 1).max() <= 0.005 + 128 / keys


def hiding(visible, kind):
    """A mask of the given kind that shows what `visible` does."""
    if kind == "bool":
        return visible
    dtype = torch.float16 if kind == "fp16 min" else torch.bfloat16
    low = -math.inf if kind == "-inf" else torch.finfo(dtype).min
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, low)


every_mask = pytest.mark.parametrize("kind", ["bool", "-inf", "bf16 min", "fp16 min"])
COLUMNS = torch.arange(128, device=DEVICE)


@every_mask
@pytest.mark.parametrize("shape", [(128, 128), (1, 1, 1, 128)])
def test_hidden_keys_set_no_scale(backend, precision, kind, shape):
    q, k, v = inputs()
    expected = reference.sage(q, k[:, :, :70], v[:, :, :70])
    k[:, :, 70:], v[:, :, 70:] = (1e3, 1e4) if kind == "fp16 min" else (1e4, 1e30)
    mask = hiding((COLUMNS < 70).expand(shape).contiguous(), kind)
    assert_close(backend("sage", q, k, v, mask, precision=precision), expected, precision)


@every_mask
def test_hidden_keys_may_hold_nan(backend, precision, kind):
    q, k, v = inputs()
    expected = reference.sage(q, k[:, :, 70:], v[:, :, 70:])
    k[:, :, :70] = v[:, :, :70] = math.nan  # the whole first tile
    out = backend("sage", q, k, v, hiding(COLUMNS >= 70, kind), precision=precision)
    assert_close(out, expected, precision)


@pytest.mark.parametrize("how", ["causal", "mask"])
def test_keys_that_only_other_queries_see_set_no_scale(backend, precision, how, with_promotion):
    q, k, v = inputs()
    k[:, :, 70:] = v[:, :, 70:] = 1e4
    own_side = (COLUMNS < 70)[:, None] == (COLUMNS < 70)
    options = {"is_causal": True} if how == "causal" else {"attn_mask": own_side}
    out = backend("sage", q, k, v, precision=precision, **options)
    assert_close(out[:, :, :70], reference.sage(q, k, v, **options)[:, :, :70], precision)


@every_mask
@pytest.mark.parametrize("shape", [(128, 128), (1, 1, 1, 128)])
def test_one_visible_key(backend, precision, kind, shape):
    q, k, v = inputs()
    out = backend("sage", q, k, v, hiding((COLUMNS == 0).expand(shape), kind), precision=precision)
    assert torch.equal(out, v[:, :, :1].expand_as(out))


@pytest.mark.parametrize("kind", ["bool", "-inf", "bf16 min"])
def test_a_row_with_nothing_visible(backend, precision, kind):
    """As in SDPA, the lowest finite value everywhere gives the mean of v rather than zero."""
    q, k, v = inputs()
    mask = hiding((COLUMNS != 5)[:, None] & (COLUMNS < 100), kind)
    out, lse = backend("sage_with_lse", q, k, v + 5, mask, precision=precision)
    expected = reference.sage(q, k, v + 5, mask)
    assert_close(out, expected, precision)
    assert_close(out[:, :, 5], expected[:, :, 5], precision)
    if kind != "bf16 min":
        assert not out[:, :, 5].any() and lse[0, 0, 5] == -math.inf


def test_a_sample_with_nothing_visible(backend, precision):
    visible = torch.tensor([False, True], device=DEVICE).view(2, 1, 1, 1)
    assert not backend.check("sage", *qkv(2, 1, 70, 64), visible, precision=precision)[0].any()


def test_causal_aligns_top_left(backend, precision):
    q, k, v = randn(1, 1, 1, 64), randn(1, 1, 16, 64), randn(1, 1, 16, 64)
    k[:, :, 1:] = v[:, :, 1:] = math.nan
    assert torch.equal(backend("sage", q, k, v, is_causal=True, precision=precision), v[:, :, :1])


def test_the_log_sum_exp_includes_the_mean_of_k(backend, precision):
    ones = torch.ones(1, 1, 128, 64, dtype=torch.bfloat16, device=DEVICE)
    _, lse = backend("sage_with_lse", ones, ones, ones, precision=precision)
    assert (lse - 12.852).abs().max() < 1e-3


def test_each_packed_sequence_has_its_own_scales(backend, precision):
    q, k, v = qkv(140, 1, 64)
    k[70:], v[70:] = k[70:] + 1e4, v[70:] * 1e10
    cu = bounds(0, 70, 140)
    out = backend("sage_varlen", q, k, v, cu, cu, 70, 70, precision=precision)
    assert_close(out[:70], reference.sage_varlen(q, k, v, cu, cu, 70, 70)[:70], precision)


@both_ops
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("place", [0, 1, 2], ids=["q", "k", "v"])
def test_non_finite_input_never_gives_a_finite_wrong_answer(backend, precision, op, value, place):
    tensors = qkv(1, 1, 70, 64)
    tensors[place][0, 0, 3, 5] = value
    out = backend(op, *tensors, precision=precision, **HND)
    expected = getattr(reference, op)(*tensors, **HND)
    finite = out.isfinite()
    assert not (finite & ~expected.isfinite()).any()
    assert_close(out.where(finite, 0), expected.where(finite, 0), precision)
    if place == 0:
        assert finite[0, 0, 4:].all()


@pytest.mark.parametrize("place", [1, 2], ids=["k", "v"])
@pytest.mark.parametrize("value", [0.1, 0.3, 0.7])
def test_a_constant_channel_whose_block_means_round(backend, precision, place, value):
    tensors = qkv(1, 1, 263, 64, dtype=torch.float32)
    tensors[1] += randn(5, 64).repeat_interleave(64, 0)[:263] / 2
    tensors[place][..., 0] = value
    out, expected = (
        backend("sol", *tensors, precision=precision, **HND),
        reference.sol(*tensors, **HND),
    )
    is_known = (precision, place, value) == ("int8_int8", 2, 0.1)
    if is_known and 0.02 < reference.relative_error(out, expected) < 0.021:
        pytest.xfail(
            "0.0208 off: in one row, a key with half the weight coarsens its tile's weights"
        )
    assert_close(out, expected, precision)


def test_block_means_with_a_large_offset(backend, precision):
    q, k, v = inputs("sol")
    backend.check("sol", q, k + 100, v, precision=precision, **HND)


def test_a_key_of_zeros_does_not_undo_the_smoothing(backend, precision, with_promotion):
    q, k, v = inputs()
    k += 30
    k[:, :, -1] = 0
    out = backend("sage", q, k, v, is_causal=True, precision=precision)
    assert_close(out[:, :, :-1], reference.sage(q, k, v, is_causal=True)[:, :, :-1], precision)


@pytest.mark.parametrize("shape", [(128,), (128, 128)])
def test_future_keys_do_not_hide_earlier_ones(backend, precision, shape):
    mask = (COLUMNS * 1000.0).expand(shape).contiguous()
    backend.check("sage", *inputs(), mask, is_causal=True, precision=precision)


def test_keys_hidden_by_mask_and_causality_together(backend, precision):
    q, k, v = inputs()
    mask = (COLUMNS < 70)[:, None].repeat(1, 128)
    expected = reference.sage(q, k, v, mask, is_causal=True)
    k[:, :, 70:] = v[:, :, 70:] = math.nan
    out = backend("sage", q, k, v, mask, is_causal=True, precision=precision)
    assert_close(out, expected, precision)


def test_the_largest_fp16_values(backend, precision):
    q, k, v = inputs(dtype=torch.float16)
    v.fill_(65504)[:, :, 0] = 0
    backend.check("sage", q, k, v, precision=precision)


def test_the_largest_mask_value(backend, precision):
    mask = (COLUMNS == 9) * torch.finfo(torch.float32).max
    backend.check("sage", *inputs(), mask, precision=precision)
