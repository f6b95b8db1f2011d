"""Inputs that the shortcuts of the RDNA loops could get wrong."""

import math

import pytest
import torch
from support import DEVICE, assert_close, qkv, randn

from torchattn_ops import reference
from torchattn_ops.core.target import target_of
from torchattn_ops.testing import assume_target

KEYS = 448


@pytest.fixture(params=["gfx1201 int8_fp8", "gfx1101 int8", "gfx1101 full"])
def sage(request, triton_backend, monkeypatch):
    """Checks Sage against float64, and gives its output and the exact one."""
    arch, precision = request.param.split()
    monkeypatch.setenv("TORCHATTN_OPS_PROMOTE_ABOVE", "inf")  # so that it is these loops that run
    here = target_of(DEVICE)

    def call(q, k, v):
        out = triton_backend("sage", q, k, v, precision=precision)
        expected = reference.sage(q, k, v)
        assert_close(out, expected, precision)
        return out.double(), expected

    with assume_target(here.arch if here.vendor == "amd" and not here.assumed else arch):
        yield call


def with_logits(logits, dtype):
    """Two queries whose logits are these, and half of these."""
    q, k = (torch.zeros(1, 1, n, 64, dtype=dtype, device=DEVICE) for n in (2, len(logits)))
    q[..., 0, 0], q[..., 1, 0], k[..., 0] = 8, 4, logits
    return q, k


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("step", [1, 2.25, 5, -2.25, -5])
def test_logits_that_creep(sage, dtype, step):
    """No single tile is far from the one before it, but together they leave fp16's range."""
    q, k = with_logits(torch.arange(KEYS) // 64 * step, dtype)
    sage(q, k, randn(1, 1, KEYS, 64, dtype=dtype))


@pytest.mark.parametrize("gap", [6, 10.5, 12, 19, 26])
def test_small_weights_keep_their_precision_at_any_depth(sage, gap):
    """The first tile has nearly all the weight and no value, so the others make the output."""
    q, k = with_logits((torch.arange(KEYS) < 64) * gap, torch.bfloat16)
    v = torch.ones_like(k)
    v[:, :, :64] = 0
    out, expected = sage(q, k, v)
    assert expected[0, 0, 0, 0].item() == pytest.approx(6 / (6 + math.exp(gap)))
    assert (out / expected - 1).abs().max() < 0.01


@pytest.mark.parametrize("size", [3, 10, 30, 100, 1000])
def test_a_key_that_takes_all_the_weight_gives_its_value(sage, size):
    """The top weight must round as row_sum has it, also where one step of a score is large."""
    _, k, v = qkv(1, 1, 128, 64)
    v = v.sign()  # FP8 holds these
    out, _ = sage(k * size, k * size, v)
    assert (out - v).abs().max() <= 2**-7
