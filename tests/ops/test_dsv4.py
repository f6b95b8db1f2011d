"""`sparse_dsv4` on floating pools, in decode and prefill. test_pages.py has the paged pools."""

import pytest
import torch
from support import DEVICE, assert_close, dsv4_inputs, randn
from support.plans import kernels_in, plan_of

import torchattn_ops
from torchattn_ops import reference
from torchattn_ops.testing import override_limits


@pytest.fixture(params=["decode", "prefill"])
def m(request):
    """The number of queries. Decode splits a query's columns among programs; prefill does not."""
    if request.param == "decode":
        yield 1
        return
    # Enough queries to fill a GPU would take the interpreter minutes.
    with override_limits(dsv4_splits=1):
        yield 140 if DEVICE.type == "cuda" else 3


def test_decode_alone_splits_and_merges(triton_backend, m):
    inputs = dsv4_inputs(b=1, m=m)
    triton_backend.check("sparse_dsv4", *inputs)
    assert ("merge_kernel" in kernels_in(plan_of("sparse_dsv4", *inputs))) == (m == 1)


def test_the_real_shape(backend, m):
    inputs = dsv4_inputs(b=1, m=m, h=64, d=512, n_window=128, topk=640 if m != 3 else 170)
    backend.check("sparse_dsv4", *inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("b", [1, 5, 20])
def test_dtypes_and_batches(backend, dtype, b):
    backend.check("sparse_dsv4", *dsv4_inputs(b=b, topk=50, dtype=dtype), -0.2)


@pytest.mark.parametrize(
    ("h", "d", "n_window", "topk"),
    [(8, 64, 0, 1), (24, 512, 70, 70), (128, 40, 0, 192), (3, 576, 1, 33), (8, 32, 128, 1152)],
)
def test_shapes(backend, m, h, d, n_window, topk):
    inputs = dsv4_inputs(1, m, h, d, n_window, topk)
    inputs[4][..., 0] = 3
    backend.check("sparse_dsv4", *inputs)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("d", [64, 512])
def test_counts_and_slots_out_of_range(backend, dtype, d):
    limits = torch.iinfo(dtype)
    counts = [0, 1, 33, 50, 51, -3, -99, limits.max, limits.min]
    counts *= 1 if DEVICE.type == "cpu" else 3
    inputs = dsv4_inputs(b=len(counts), d=d)
    inputs[4] = inputs[4].to(dtype)
    wild = [limits.max, limits.min, limits.max // 2 + 4]  # the last is 3 in its low 32 bits
    inputs[4][..., 0:3] = inputs[4][..., 20:23] = torch.tensor(wild, dtype=dtype)
    counts = torch.tensor(counts, dtype=dtype, device=DEVICE)[:, None]
    backend.check("sparse_dsv4", *inputs, None, counts)


@pytest.mark.parametrize("d", [64, 512])
def test_dead_columns_read_nothing(backend, m, d):
    q, window, cmp, sink, slots, _ = dsv4_inputs(b=1, m=m, d=d, topk=65)
    window[0] = cmp[0] = torch.nan
    cmp[1] = 1
    slots.fill_(-1)
    nothing = backend("sparse_dsv4", q, window, cmp, sink, slots, 20)
    assert torch.equal(nothing, torch.zeros_like(q))
    slots[..., 64] = 1
    half = backend("sparse_dsv4", q * 0, window, cmp, sink * 0, slots, 20)
    assert torch.equal(half, torch.full_like(q, 0.5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_extreme_sinks(backend, m, dtype):
    inputs = dsv4_inputs(b=2, m=m, h=4, d=512, dtype=dtype)
    inputs[3] = torch.tensor([-torch.inf, 100, -1e30, 12], device=DEVICE)
    inputs[4][1] = -1
    backend.check("sparse_dsv4", *inputs)
    inputs[3].fill_(torch.inf)
    assert not backend("sparse_dsv4", *inputs).any()


def test_huge_logits_and_values(backend, m):
    q, window, cmp, *rest = dsv4_inputs(b=1, m=m, d=512)
    backend.check("sparse_dsv4", q * 1e5, window * 1e5, cmp * 1e5, *rest)


@pytest.mark.parametrize("rise", [1.0, 3.0, 30.0, -30.0])
def test_logits_that_move_from_tile_to_tile(backend, m, rise):
    q, pool = randn(3, m, 2, 512) / 8, randn(320, 512)
    q[..., 0], pool[:, 0] = 1, torch.arange(320, device=DEVICE) // 64 * rise
    slots = torch.arange(320, device=DEVICE).expand(3, m, -1)
    check_statistics(backend, q, pool, pool, None, slots, 64, 1.0)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_values_outside_the_range_of_fp16(backend, m, size):
    q, window, cmp, *rest = dsv4_inputs(b=3, m=m, h=2, d=512)
    backend.check("sparse_dsv4", q / size, window * size, cmp * size, *rest)


def test_one_tensor_as_both_pools(backend):
    q, window, _, *rest = dsv4_inputs()
    backend.check("sparse_dsv4", q, window, window, *rest)


@pytest.mark.parametrize("empty", [1, 2])
def test_an_empty_pool(backend, empty):
    inputs = dsv4_inputs()
    inputs[empty] = inputs[empty].new_empty(0, 64)
    backend.check("sparse_dsv4", *inputs)


def test_strided_and_unaligned_arguments(backend, m):
    slots = torch.randint(40, (m, 140, 2), device=DEVICE).permute(2, 0, 1)[..., ::2]
    counts = torch.tensor(30, device=DEVICE).expand(2, m)
    q = randn(8, m, 2, 513).permute(2, 1, 0, 3)[..., 1:]
    pools = randn(512, 40).T, randn(80, 520)[::2, 3:515]
    out = backend.check("sparse_dsv4", q, *pools, randn(16)[::2], slots, 20, None, counts)
    assert out.permute(2, 1, 0, 3).is_contiguous()


def check_statistics(backend, *args, **kwargs):
    out, lse = backend("sparse_dsv4_with_lse", *args, **kwargs)
    expected, expected_lse = reference.sparse_dsv4_with_lse(*args, **kwargs)
    assert_close(out, expected)
    torch.testing.assert_close(lse, expected_lse.float(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sink", [None, 6.0, torch.inf])
def test_the_lse_leaves_out_the_sink(backend, m, dtype, sink):
    inputs = dsv4_inputs(b=3, m=m, h=3, d=512, dtype=dtype)
    inputs[4][1] = -1
    _, expected = reference.sparse_dsv4_with_lse(*inputs)
    inputs[3] = sink and inputs[3].fill_(sink)
    _, lse = backend("sparse_dsv4_with_lse", *inputs)
    torch.testing.assert_close(lse, expected.float(), rtol=1e-5, atol=1e-5)
    assert lse[1].isneginf().all() and lse.is_contiguous()
    if sink != torch.inf:
        check_statistics(backend, *inputs)


@pytest.mark.parametrize("topk", [0, 70])
def test_the_statistics_as_flash_mla_has_them(backend, m, topk):
    inputs = dsv4_inputs(b=3, m=m, h=3, d=512, n_window=0, topk=topk)
    q, _, pool, _, slots, _ = inputs
    slots.clamp_(0, 49)[1] = -1
    out, lse, row_max = torch.ops.rocmattn._flash_mla(*inputs, -0.1, backend=backend.name)
    assert torchattn_ops.call_counts() == {("sparse_dsv4_with_lse", backend.name): 1}
    assert_close(out, reference.sparse_dsv4(*inputs, -0.1))
    logits = (q.double() @ pool[slots].double().mT * -0.1).float()
    logits = torch.nn.functional.pad(logits, (0, 1), value=-torch.inf)
    logits[1] = -torch.inf
    torch.testing.assert_close(row_max, logits.amax(3), rtol=1e-5, atol=1e-5)
    expected = logits.logsumexp(3).nan_to_num(neginf=torch.inf)
    torch.testing.assert_close(lse, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("d", [64, 512])
@pytest.mark.parametrize("apart", [False, True])
def test_a_list_and_a_count_for_each_pool(backend, m, d, apart):
    limits = torch.iinfo(torch.int32)
    counts = [(70, 80), (0, 65), (64, 0), (3, -2), (69, -4), (limits.min, limits.max), (99, 1)]
    q, *pools, sink, slots, _ = dsv4_inputs(b=len(counts), m=m, h=2, d=d, topk=150)
    in_window, in_cmp = slots.new_tensor(counts).T[..., None].expand(-1, -1, m)
    slots, cmp_slots = (slots[..., :70].long(), slots[..., 70:]) if apart else (slots, None)
    check_statistics(backend, q, *pools, sink, slots, 70, None, in_cmp, cmp_slots, in_window)


def test_all_columns_in_cmp_idxs(backend):
    q, *pools, sink, slots, _ = dsv4_inputs(b=3, d=512)
    backend.check("sparse_dsv4", q, *pools, sink, slots[..., :0], 0, cmp_idxs=slots)
