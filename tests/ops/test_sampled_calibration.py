"""A long sequence is calibrated from a sample, and what the sample misses changes no result."""

import pytest
import torch
from support import DEVICE, assert_close, qkv, randn

import torchattn_ops
from torchattn_ops import reference

KEYS = 2100
SAMPLED, MISSED = 1024, 1025  # a key that is in the sample, and one that is not
sampling_precision = pytest.mark.parametrize("precision", ["int8", "int8_fp8"])


def inputs(queries=64):
    return randn(1, 1, queries, 32), randn(1, 1, KEYS, 32), randn(1, 1, KEYS, 32)


@sampling_precision
@pytest.mark.parametrize(
    ("key", "value", "partly"),
    [
        (MISSED, 30, 0),
        (MISSED, -300, 64),
        (SAMPLED, -300, 0),
        (SAMPLED, 1e6, 64),
        (KEYS - 1, 300, 0),
    ],
)
def test_a_value_past_the_room_promotes_its_tile(triton_backend, precision, key, value, partly):
    q, k, v = inputs()
    v[..., key, 3] = value
    counted = triton_backend.promotions("sage", q, k, v, precision=precision)
    assert (counted.promoted, counted.partly_promoted) == (0, partly)


@sampling_precision
def test_values_are_checked_whatever_the_limit(triton_backend, monkeypatch, precision):
    monkeypatch.setenv("TORCHATTN_OPS_PROMOTE_ABOVE", "inf")
    q, k, v = inputs()
    v[..., MISSED, 3] = 1e4
    assert triton_backend.promotions("sage", q, k, v, precision=precision).partly_promoted == 64


@sampling_precision
def test_a_missed_nan_reaches_its_channel(triton_backend, precision):
    q, k, v = inputs()
    v[..., MISSED, 3] = torch.nan
    out = triton_backend("sage", q, k, v, precision=precision)
    assert torch.equal(out.isnan(), (torch.arange(32, device=DEVICE) == 3).expand_as(out))


@pytest.mark.parametrize("period", [2, 4, 16])
def test_the_sample_sees_each_phase_of_a_period(triton_backend, period):
    q, k, v = inputs()
    q[..., 0] = 0
    k[..., 1::period, 0], v[..., 1::period, 5] = 200, 200
    assert triton_backend.promotions("sage", q, k, v, precision="int8").share == 0


def test_sol_takes_the_mean_of_every_block_of_queries(triton_backend):
    """Q is measured in shorter chunks than sampled keys, so it can have more of them."""
    triton_backend.check("sol", *inputs(queries=840), precision="int8", tensor_layout="HND")


def test_a_few_visible_keys_are_all_measured(triton_backend):
    visible = torch.zeros(KEYS, dtype=torch.bool, device=DEVICE)
    visible[MISSED : MISSED + 3] = True
    assert triton_backend.promotions("sage", *inputs(), visible, precision="int8").share == 0


def test_a_sampled_outlier_leaves_fp8_its_range_for_the_other_values(triton_backend):
    q, k, v = qkv(1, 1, 2048, 32)
    v[..., SAMPLED, :] = 3000
    with torchattn_ops.count_promotions() as counted:
        out = triton_backend("sage", q, k, v, is_causal=True, precision="int8_fp8")
    assert counted.promoted == 0
    expected = reference.sage(q, k, v, is_causal=True)
    assert_close(out[..., :SAMPLED, :], expected[..., :SAMPLED, :], "int8_fp8")


@sampling_precision
@pytest.mark.parametrize(("value", "partly"), [(0, 0), (300, 64)])
def test_sol_takes_its_means_from_every_key(triton_backend, precision, value, partly):
    q, k, v = (x.transpose(1, 2) for x in inputs())
    v[:, MISSED, :, 3] = value
    counted = triton_backend.promotions("sol", q, k, v, precision=precision)
    assert (counted.promoted, counted.partly_promoted) == (0, partly)


@sampling_precision
def test_unlisted_blocks_set_no_scale(triton_backend, precision):
    """The last chunk is short and hidden, and what lies past it is the next head's."""
    q, (_, k, v) = randn(1, 2, 64, 32), qkv(1, 2, KEYS, 32)
    v[:, :, :64] = 1e7
    listed = torch.arange(1, 9, dtype=torch.int32, device=DEVICE).view(1, 1, 1, -1)
    counted = triton_backend.promotions("block_sparse", q, k, v, listed, precision=precision)
    assert counted.share == 0


def test_a_scale_that_is_a_power_of_two_keeps_its_room(hopper_backend):
    q, k, v = inputs()
    v[..., SAMPLED, 3], v[..., MISSED, 3] = 1000, 1900
    assert hopper_backend.promotions("sage", q, k, v, precision="int8").share == 0
