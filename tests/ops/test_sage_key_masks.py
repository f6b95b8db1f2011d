"""Sage under a mask over keys alone.

The kernels classify each key-mask block of 128 keys: a full one runs unmasked, a partial one with
the mask, and a hidden one is skipped.
"""

import pytest
import torch
from support import DEVICE, assert_close, every_precision, key_mask, qkv, randn

import torchattn_ops
from torchattn_ops import reference

KEYS = 600
HIDDEN = {
    "none": [],
    "end": [(300, KEYS)],
    "start": [(0, 270)],
    "middle": [(100, 390)],
    "one key in each block": [(key, key + 1) for key in range(5, KEYS, 128)],
    "entire blocks": [(0, 128), (256, 384), (512, KEYS)],
    "all": [(0, KEYS)],
}


def visible_without(ranges, keys=KEYS):
    visible = torch.ones(keys, dtype=torch.bool)
    for first, end in ranges:
        visible[first:end] = False
    return visible.to(DEVICE)


def check_with_nan_in_padding(backend, q, k, v, mask, visible, precision, **options):
    expected = reference.sage(q, k, v, mask, **options)
    k, v = (x.masked_fill(~visible[..., None], torch.nan) for x in (k, v))
    with torchattn_ops.count_promotions() as counted:
        out = backend("sage", q, k, v, mask, precision=precision, **options)
    assert counted.promoted == 0
    assert_close(out, expected, precision)


@every_precision
@pytest.mark.parametrize("dim", [32, 128])
def test_each_member_of_a_batch_has_its_own_padding(triton_backend, precision, dim):
    visible = torch.stack([visible_without(ranges) for ranges in HIDDEN.values()])
    q, (_, k, v) = randn(len(HIDDEN), 1, 20, dim), qkv(len(HIDDEN), 1, KEYS, dim)
    mask = key_mask(visible)
    check_with_nan_in_padding(triton_backend, q, k, v, mask, visible[:, None], precision)


@pytest.mark.parametrize("precision", ["full", "int8", "int8_fp8"])
@pytest.mark.parametrize("hidden", ["start", "middle", "entire blocks"])
def test_padding_under_a_causal_diagonal(triton_backend, precision, hidden):
    visible, inputs = visible_without(HIDDEN[hidden]), qkv(1, 1, KEYS, 96)
    check_with_nan_in_padding(triton_backend, *inputs, visible, visible, precision, is_causal=True)


@every_precision
def test_a_bias_makes_its_key_mask_block_partial(triton_backend, precision):
    visible = visible_without([(384, 520)])
    mask = torch.zeros(KEYS, device=DEVICE).masked_fill(~visible, torch.finfo(torch.float32).min)
    mask[130], mask[300:310] = 2.5, -3.0
    q, (_, k, v) = randn(1, 2, 20, 64), qkv(1, 2, KEYS, 64)
    check_with_nan_in_padding(triton_backend, q, k, v, mask, visible, precision)


@every_precision
def test_heads_that_share_keys_may_hide_different_ones(triton_backend, precision):
    masks = [visible_without(HIDDEN[name]) for name in ("end", "start", "none", "middle")]
    q, (_, k, v) = randn(1, 4, 20, 64), qkv(1, 2, KEYS, 64)
    triton_backend.check("sage", q, k, v, torch.stack(masks)[:, None], precision=precision)


def test_more_key_mask_blocks_than_are_sorted_at_once(triton_backend):
    visible = visible_without([(100, 3700), (3900, 3901), (4230, 4400)], keys=4700)
    q, (_, k, v) = randn(1, 1, 20, 32), qkv(1, 1, 4700, 32)
    check_with_nan_in_padding(triton_backend, q, k, v, visible, visible, "int8")
