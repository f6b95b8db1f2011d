"""Shapes, strides and indices that break other attention kernels."""

import math
import warnings

import pytest
import torch
from support import DEVICE, assert_close, bounds, dsv4_inputs, every_precision, qkv, randn
from support.inputs import amid_nan, spread
from torch.utils._python_dispatch import TorchDispatchMode

import torchattn_ops
from torchattn_ops import reference
from torchattn_ops.common.masks import live_keys
from torchattn_ops.common.visibility import CAUSAL
from torchattn_ops.sdpa import native_sdpa

both_ops = pytest.mark.parametrize("op", ["sage", "sol"])
HND = {"tensor_layout": "HND"}


@every_precision
@both_ops
@pytest.mark.parametrize("tokens", [1, 5, 9, 12, 129])
def test_nothing_past_the_end_is_read(backend, precision, op, tokens):
    backend.check(op, *(amid_nan(tokens, 64) for _ in range(3)), precision=precision, **HND)


@every_precision
def test_ragged_cross_attention(backend, precision):
    backend.check(
        "sage", amid_nan(1001, 40), amid_nan(503, 40), amid_nan(503, 40), precision=precision
    )


@every_precision
@both_ops
@pytest.mark.parametrize("dim", [1, 72, 96, 160, 256])
def test_head_dimensions(backend, precision, op, dim):
    q, k, v = qkv(1, 1, 200, dim)
    backend.check(op, q, k, v if dim > 1 else randn(1, 1, 200, 32), precision=precision, **HND)


@both_ops
def test_larger_head_dimensions_go_to_torch_with_one_warning(triton_backend, op):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dim in (384, 512):
            inputs = qkv(1, 1, 200, dim)
            out = getattr(torchattn_ops, op)(*inputs, precision="int8", **HND)
            assert_close(out, getattr(reference, op)(*inputs, **HND), "int8")
    assert torchattn_ops.call_counts() == {(op, "torch"): 2}
    assert sum(w.category is torchattn_ops.FallbackWarning for w in caught) <= 1


@both_ops
@pytest.mark.parametrize("shape", [(0, 2, 5, 64), (1, 0, 5, 64), (1, 2, 0, 64)])
def test_empty_inputs(backend, op, shape):
    assert backend(op, *qkv(*shape), **HND).shape == shape


def test_no_keys(backend):
    q, k = randn(1, 2, 5, 64), randn(1, 2, 0, 64)
    out, lse = backend("sage_with_lse", q, k, k)
    assert out.shape == q.shape and not out.any() and (lse == -math.inf).all()
    assert not backend("sage_varlen", *qkv(5, 2, 64), bounds(0), bounds(0), 0, 0).any()
    assert not backend("sparse_dsv4", *dsv4_inputs(n_window=0, topk=0)).any()


@every_precision
@both_ops
def test_inputs_are_not_written(backend, precision, op):
    x = randn(1, 1, 128, 64, dtype=torch.float32) + 10
    before = x.clone()
    backend(op, x, x, x, precision=precision, **HND)
    assert torch.equal(x, before) and x._version == 0


@every_precision
@both_ops
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_offsets_past_32_bits(backend, precision, op, dim):
    x = randn(*(3 if at == dim else 1 for at in range(3)), 64)
    x = x if dim == 2 else torch.cat([x, x.flip(3)], 2)
    far = spread(x, dim, 2**30)
    options = {"precision": precision, **HND}
    assert torch.equal(backend(op, far, far, far, **options), backend(op, x, x, x, **options))


def test_mask_offsets_past_32_bits(backend):
    mask = randn(3, 3) > 0
    backend.check("sage", *qkv(1, 1, 3, 64), spread(mask, 0, 2**30), precision="int8")


@pytest.mark.parametrize(("b", "d"), [(1, 64), (20, 512)])
def test_pool_offsets_past_32_bits(backend, b, d):
    q, window, _, sink, slots, _ = dsv4_inputs(b=b, d=d, topk=30)
    pool = spread(window[:3], 0, 2**30)
    backend.check("sparse_dsv4", q, pool, pool, sink, slots % 3, 20)


BAD_BOUNDS = [(0, 70, 10**6), (-(10**6), 70, 100), (90, 10, 100), (2**31 - 1, -(2**31), 2**31 - 1)]


@every_precision
@pytest.mark.parametrize("values", BAD_BOUNDS)
def test_bad_cu_seqlens_stay_inside_the_tensors(triton_backend, precision, values):
    q, k, v = (amid_nan(100, 64)[0].transpose(0, 1) for _ in range(3))
    cu = bounds(*values)
    out = triton_backend("sage_varlen", q, k, v, cu, cu, 100, 100, precision=precision)
    assert out.isfinite().all()


@pytest.mark.parametrize("values", BAD_BOUNDS)
def test_bad_cu_seqlens_raise_where_the_host_reads_them(values):
    good, bad = bounds(0, 50, 100), bounds(*values)
    with pytest.raises(torchattn_ops.ArgumentError, match="cu_seqlens_k must never decrease"):
        torchattn_ops.sage_varlen(*qkv(100, 1, 64), good, bad, 100, 100, backend="torch")


def test_cu_seqlens_padded_with_zeros(triton_backend):
    inputs, padded, cu = qkv(300, 1, 64), bounds(0, 300, 0, 0, 0), bounds(0, 300)
    out = triton_backend("sage_varlen", *inputs, padded, padded, 300, 300)
    assert torch.equal(out, triton_backend("sage_varlen", *inputs, cu, cu, 300, 300))


class Largest(TorchDispatchMode):
    """Records the size in bytes of the largest storage that any torch op returns."""

    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor):
            self.bytes = max(self.bytes, out.untyped_storage().nbytes())
        return out


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_an_overlapping_mask_is_never_materialised(dtype):
    tokens = 6000
    values = torch.randn(2 * tokens, device=DEVICE)
    values[:3000] = -math.inf
    values = values > -1 if dtype == torch.bool else values
    mask = values.as_strided((tokens, tokens), (1, 1))
    with Largest() as largest:
        live = live_keys(mask, 1, 1, tokens, tokens, CAUSAL)
    assert largest.bytes < tokens**2 * dtype.itemsize // 4
    visible = mask if dtype == torch.bool else mask > -math.inf
    assert torch.equal(live[0, 0], visible.tril().any(0))


def test_autocast_does_not_materialise_an_overlapping_mask():
    q, mask = randn(1, 1, 300, 16), torch.randn(601, device=DEVICE)[1:].unfold(0, 300, 1)[:300]
    with torch.autocast(DEVICE.type, torch.bfloat16), Largest() as largest:
        out = torchattn_ops.sage(q, q, q, mask, precision="full")
    assert largest.bytes < mask.numel()
    assert_close(out, reference.sage(q, q, q, mask))


def test_two_batch_dimensions_do_not_materialise_an_overlapping_mask():
    q, mask = randn(2, 3, 1, 300, 16), randn(2, 1, 1, 599).unfold(3, 300, 1)
    with Largest() as largest, torchattn_ops.patch_sdpa(0, precision="full"):
        out = torch.nn.functional.scaled_dot_product_attention(q, q, q, mask)
    assert largest.bytes < 300 * 300 * mask.itemsize
    assert_close(out, native_sdpa(q.double(), q.double(), q.double(), mask.double()))
