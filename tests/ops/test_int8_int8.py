"""What INT8 weights and values could get wrong, beyond the hard inputs of every precision."""

import math

import pytest
import torch
from support import DEVICE, assert_close, key_mask, qkv, randn

from torchattn_ops import reference
from torchattn_ops.common.tiles import attention_tiles
from torchattn_ops.core.target import parse_target, target_of
from torchattn_ops.measure.compile.cases import ARCHITECTURES
from torchattn_ops.testing import assume_target

INT8 = {"precision": "int8_int8"}


@pytest.fixture(autouse=True)
def never_promoting(monkeypatch):
    monkeypatch.setenv("TORCHATTN_OPS_PROMOTE_ABOVE", "inf")


@pytest.fixture(params=["rdna", "nvidia"])
def kernels(request, triton_backend, monkeypatch):
    """Interpret RDNA's and NVIDIA's forms of the kernel; on a GPU, run each set of kernels."""
    monkeypatch.setenv("TORCHATTN_OPS_PORTABLE", str(int(request.param == "rdna")))
    if target_of(DEVICE).assumed:
        with assume_target("gfx1101" if request.param == "rdna" else "sm80"):
            yield triton_backend
    else:
        yield triton_backend


@pytest.mark.parametrize("dim", [64, 128])
def test_the_error_holds_for_many_keys(backend, dim):
    """The error grows with the keys, since each channel's largest value does."""
    keys = 2048 if backend.name == "triton" and DEVICE.type == "cpu" else 100_000
    backend.check("sage", randn(1, 1, 128, dim), *qkv(1, 1, keys, dim)[:2], **INT8)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_no_tile_has_more_than_64_keys(arch):
    """With 128 keys the error is 0.021, which is over the tolerance."""
    kind = parse_target(arch), "int8_int8", torch.bfloat16
    for width in (64, 128, 256):
        for masked, rows in ((False, 64), (False, 128), (True, 128)):
            choices = attention_tiles(*kind, width=width, masked=masked, rows=rows)
            assert all(tiles.keys <= 64 and not tiles.lazy for tiles in choices)


@pytest.mark.parametrize("keys", [1024, 1025])
def test_summaries_keep_their_precision(backend, keys):
    """A block's mean is an eighth of a value; that of a last block of one key is a whole one."""
    q, (k, v, _) = randn(1, 1, 64, 64), qkv(1, 1, keys, 64)
    first = torch.zeros(1, 1, 1, 1, dtype=torch.int32, device=DEVICE)
    backend.check("block_sparse", q, k, v, first, summaries=True, **INT8)


@pytest.mark.parametrize("size", [3, 10, 30, 100, 1000])
def test_the_top_weight_never_wraps(kernels, size):
    """The softmax's shift is rounded, and a weight of 128 would be negative."""
    _, k, v = qkv(1, 1, 128, 64)
    out = kernels("sage", k * size, k * size, v.sign(), **INT8)
    assert (out - v.sign()).abs().max() <= 2**-7


def beside_a_sink(keys=128):
    """Key 0 has no value, and 260 times the weight of each other one, which so rounds to 0."""
    q, k = (torch.zeros(1, 1, keys, 64, dtype=torch.bfloat16, device=DEVICE) for _ in range(2))
    q[..., 0], k[:, :, 0, 0] = 8, math.log(260)
    v = randn(1, 1, keys, 64)
    v[:, :, 0] = 0
    return q, k, v


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_log_sum_exp_counts_weights_that_round_to_nothing(backend, is_causal):
    inputs, options = beside_a_sink(), {"is_causal": is_causal, "smooth_k": False}
    out, lse = backend("sage_with_lse", *inputs, **options, **INT8)
    _, expected = reference.sage_with_lse(*inputs, is_causal=is_causal)
    torch.testing.assert_close(lse.double(), expected, atol=0.01, rtol=0)
    assert torch.equal(out, backend("sage", *inputs, **options, **INT8))


def test_a_causal_sink_leaves_the_other_keys_their_weights(backend):
    backend.check("sage", *beside_a_sink(), is_causal=True, smooth_k=False, **INT8)


def test_the_row_sum_adds_up_the_rounded_weights(backend):
    """The channel crosses zero, so it is not centred. Its one negative value has no weight."""
    q, k, v = beside_a_sink()
    k[:, :, -1, 0] = -8
    v.fill_(1)[:, :, -1] = -1
    assert (backend("sage", q, k, v, smooth_k=False, **INT8) == 1).all()


@pytest.mark.parametrize("how", ["causal", "mask", "listed"])
def test_each_key_has_a_scale_of_its_own_values(kernels, how):
    q, k, v = qkv(1, 2, 150, 64)
    v *= (2.0 ** (torch.arange(150, device=DEVICE) % 11))[:, None].to(v)
    if how == "listed":
        indices = torch.tensor([2, 0], device=DEVICE).expand(1, 1, 3, 2)
        kernels.check("block_sparse", q, k, v, indices, **INT8)
    else:
        mask = key_mask(torch.arange(150) % 11 < 3) if how == "mask" else None
        kernels.check("sage", q, k, v, mask, is_causal=how == "causal", **INT8)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("place", [0, 1, 2], ids=["q", "k", "v"])
def test_a_nan_reaches_its_rows_through_full_tiles(kernels, place, is_causal):
    tensors = qkv(1, 1, 128, 64)
    tensors[place][0, 0, 3, 5] = math.nan
    out = kernels("sage", *tensors, is_causal=is_causal, **INT8)
    assert out[0, 0, 3, 5].isnan() and (place == 0 or out[0, 0, 3:, 5].isnan().all())
    if place == 2:
        expected = reference.sage(*tensors, is_causal=is_causal)
        assert_close(out[..., 6:], expected[..., 6:], "int8_int8")
