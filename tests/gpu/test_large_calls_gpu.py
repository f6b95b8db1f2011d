"""Calls that are too large for Triton's interpreter: long sequences, and grids past 65,535."""

import pytest
import torch
from support import (
    DEVICE,
    assert_close,
    dsv4_inputs,
    every_precision,
    fp8_pages,
    key_mask,
    needs_gpu,
    qkv,
    randn,
)
from support.caches import paged_inputs
from support.inputs import block_lists, structured
from support.op_checks import check_every_op

import torchattn_ops
from torchattn_ops import reference
from torchattn_ops.reference import relative_error

pytestmark = needs_gpu
both_ops = pytest.mark.parametrize("op", ["sage", "sol"])


@pytest.mark.parametrize(("dim", "keep"), [(128, 0.1), (128, 0.2), (256, 0.2)])
def test_a_long_call_by_content_is_as_good_as_the_torch_backends(triton_backend, dim, keep):
    inputs, options = structured(17_000, dim, rank=5), {"grouping": "content", "keep": keep}
    inputs[0] /= 4
    triton_backend.check("sol", *inputs, precision="int8_fp8", **options)
    exact = reference.sage(*inputs, tensor_layout="NHD")
    ours, plain = (
        relative_error(torchattn_ops.sol(*inputs, precision="full", backend=name, **options), exact)
        for name in ("triton", "torch")
    )
    assert ours < 1.2 * plain


@every_precision
def test_long_lists_of_every_length_with_blocks_of_unlike_size(backend, precision):
    q, k, v = randn(1, 1, 64 * 40, 128), *qkv(1, 1, 20_000, 128)[1:]
    k *= 0.3 + torch.rand(313, 1, device=DEVICE).repeat_interleave(64, 0)[:20_000] * 0.7
    counts = torch.tensor([*range(38), 257, 300], device=DEVICE).view(1, 1, 40)
    indices = block_lists(1, 1, 40, 300, blocks=313)
    out = backend.check("block_sparse", q, k, v, indices, counts, precision=precision)
    expected = reference.block_sparse(q[:, :, -128:], k, v, indices[:, :, -2:], counts[..., -2:])
    assert_close(out[:, :, -128:], expected, precision)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_many_dsv4_queries_of_every_length(triton_backend, fp8, dtype):
    """Hopper's persistent kernel starts each query at whatever pipeline stage the last one left."""
    q, *pools, sink, slots, _ = dsv4_inputs(b=3, m=150, h=70, d=512, topk=400, dtype=dtype)
    pools = [fp8_pages(pool, page_size=2) if fp8 else pool for pool in pools]
    slots[1].clamp_(0, 39)  # full tiles
    counts = torch.randint(-99, 300, (2, 3, 150), device=DEVICE)
    args = q, *pools, sink, slots[..., :130], 130, None, counts[0], slots[..., 130:], counts[1]
    out, lse = triton_backend("sparse_dsv4_with_lse", *args)
    expected, expected_lse = reference.sparse_dsv4_with_lse(*args)
    assert ((out - expected).norm(dim=3) <= 0.01 * expected.norm(dim=3)).all()
    torch.testing.assert_close(lse, expected_lse.float(), rtol=1e-5, atol=1e-5)
    assert all(torch.equal(triton_backend("sparse_dsv4", *args), out) for _ in range(20))


@pytest.mark.parametrize("precision", ["int8", "int8_int8", "int8_fp8"])
def test_the_portable_kernels_where_hopper_has_its_own(triton_backend, monkeypatch, precision):
    monkeypatch.setenv("TORCHATTN_OPS_PORTABLE", "1")
    check_every_op(triton_backend, precision)


@both_ops
def test_a_fused_tensor_past_32_bits(triton_backend, op):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    fused = torch.randn(1, 100_000, 3, 56, 128, dtype=torch.bfloat16, device=DEVICE).unbind(2)
    out = triton_backend(op, *fused, tensor_layout="NHD")
    last = triton_backend(op, *(x[:, :, -1:].contiguous() for x in fused), tensor_layout="NHD")
    assert torch.equal(out[:, :, -1:], last)


@both_ops
def test_more_samples_than_a_grid_dimension_holds(backend, op):
    backend.check(op, *qkv(65_536, 1, 4, 64), precision="int8", tensor_layout="HND")


@pytest.mark.parametrize("shape", [(65_536, 1), (1, 65_536)])
def test_more_dsv4_queries_than_a_grid_dimension_holds(backend, shape):
    q, window, cmp, sink, slots, n_window = dsv4_inputs(*shape, h=2, n_window=2, topk=4)
    out = backend("sparse_dsv4", q, window, cmp, sink, slots, n_window)
    expected = reference.sparse_dsv4(q[-9:, -9:], window, cmp, sink, slots[-9:, -9:], n_window)
    assert_close(out[-9:, -9:], expected)


@every_precision
def test_a_long_masked_call_with_keep(backend, precision):
    mask = key_mask(torch.arange(16_500, device=DEVICE) % 5000 < 4700)
    q, k, v = qkv(1, 16_500, 1, 128)
    backend.check("sol", q[:, :5000], k, v, mask, keep=0.1, precision=precision)


@every_precision
@pytest.mark.parametrize("thresh_type", ["diag", "exact"])
def test_more_blocks_than_one_tile_of_means(backend, precision, thresh_type):
    backend.check("sol", *qkv(1, 16_500, 1, 128), thresh_type=thresh_type, precision=precision)


@pytest.mark.parametrize("page_size", [None, 16, 256])
@pytest.mark.parametrize(("queries", "dim"), [(1, 64), (1, 128), (9, 128), (700, 128), (70, 256)])
def test_long_caches(backend, page_size, queries, dim):
    inputs = paged_inputs([20_001, 700, 4097], queries, (8, 2), dim, page_size=page_size)
    out = backend.check("paged_attention", *inputs)
    assert all(torch.equal(backend("paged_attention", *inputs), out) for _ in range(5))


@pytest.mark.parametrize("page_size", [16, 256])
def test_pages_past_32_bits_and_more_sequences_than_a_grid_dimension_holds(
    triton_backend, page_size
):
    if torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("needs 6 GiB of free GPU memory")
    pages, count = 2**31 // (page_size * 64) + 70_000 // page_size, 66_000
    cache = torch.empty(pages, page_size, 1, 64, dtype=torch.bfloat16, device=DEVICE)
    rows, table = randn(1, 2 * page_size, 1, 64), torch.tensor([[pages - 1, 0]], device=DEVICE)
    lengths = torch.zeros(count, dtype=torch.int32, device=DEVICE)
    triton_backend("append_to_cache", cache, rows, lengths[:1], table)
    q, lengths = randn(count, 1, 2, 64), lengths + 2 * page_size
    out = triton_backend("paged_attention", q, cache, cache, lengths, table.expand(count, -1))
    assert_close(out[-1:], reference.sage(q[-1:], rows, rows, tensor_layout="NHD"))
