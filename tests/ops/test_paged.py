"""`paged_attention` and `append_to_cache`."""

import pytest
import torch
from support import DEVICE, assert_close, bounds, randn
from support.caches import paged_inputs
from support.plans import kernels_in, plan_of

import torchattn_ops
from torchattn_ops import ArgumentError, reference
from torchattn_ops.core.target import target_of
from torchattn_ops.testing import override_limits


@pytest.fixture(params=["split", "whole"])
def splitting(request):
    """Calls this small split their keys, unless there is no scratch memory for it."""
    with override_limits(**({"least_scratch_bytes": 0} if request.param == "whole" else {})):
        yield request.param


def check_with_lse(backend, *args, **options):
    out, lse = backend("paged_attention_with_lse", *args, **options)
    expected, its_lse = reference.paged_attention_with_lse(*args, **options)
    assert_close(out, expected)
    torch.testing.assert_close(lse.double(), its_lse, atol=1e-3, rtol=1e-4)
    assert not out[its_lse == -torch.inf].any()


def test_few_tasks_split_their_keys(triton_backend, splitting):
    inputs = paged_inputs([200])
    triton_backend.check("paged_attention", *inputs)
    kernels = kernels_in(plan_of("paged_attention", *inputs))
    assert ("merge_kernel" in kernels) == (splitting == "split")


@pytest.mark.parametrize("page_size", [None, 1, 24, 128])
def test_decoding(backend, splitting, page_size):
    inputs = paged_inputs([131, 0, 1], page_size=page_size)
    check_with_lse(backend, *inputs, randn(4, dtype=torch.float32))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": False, "scale": -0.2},
        {"window": (70, -1), "softcap": 0.5},
        {"window": (0, 3), "is_causal": False},
    ],
)
def test_prefill_on_a_prefix(backend, splitting, options):
    """The second sequence has fewer keys than queries, and left padding hides some of the first."""
    inputs = paged_inputs([190, 30], queries=45, heads=(3, 1), page_size=16)
    check_with_lse(backend, *inputs, None, None, bounds(33, -2), **options)


@pytest.mark.parametrize(
    ("heads", "dim", "dim_v", "dtype"),
    [
        ((2, 2), 40, 96, torch.float16),
        ((150, 1), 32, 32, torch.bfloat16),
        ((7, 1), 256, 256, torch.float32),
        ((20, 1), 512, 512, torch.bfloat16),
    ],
)
def test_shapes_and_strides(backend, heads, dim, dim_v, dtype):
    """The caches lie as transformers has them, and q has its heads before its tokens too."""
    inputs = paged_inputs([37], 2, heads, dim, dim_v, dtype=dtype)
    inputs[:3] = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs[:3])
    out = backend.check("paged_attention", *inputs)
    assert out.transpose(1, 2).is_contiguous()


def test_packed_queries(backend, splitting):
    """Prefill, a sequence without queries and decoding, between rows that belong to none."""
    _, *cache = paged_inputs([90, 7, 66, 3], heads=(4, 1), page_size=8)
    check_with_lse(backend, randn(48, 4, 64), *cache, randn(4), bounds(2, 42, 42, 43, 46))


@pytest.mark.parametrize("page_size", [None, 4, 64])
def test_what_is_out_of_sight_may_be_nan(backend, page_size):
    q, k, v, lengths, table = paged_inputs([150], queries=3, page_size=page_size)
    at = torch.arange(140, device=DEVICE)
    place = (0, at) if table is None else (table[0, at // page_size], at % page_size)
    expected = reference.paged_attention(q, k, v, lengths, table, window=(7, 0))
    k[place] = v[place] = torch.nan
    assert_close(backend("paged_attention", q, k, v, lengths, table, window=(7, 0)), expected)
    backend.check("paged_attention", q, k, v, lengths, table, None, None, bounds(140))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("page_size", [5, 64])
def test_pages_and_lengths_out_of_range(backend, dtype, page_size):
    top, bottom = torch.iinfo(dtype).max, torch.iinfo(dtype).min
    wild = [top, bottom, top // 2 + 4, -1, 3, 1]  # in int64, the third is 3 in its low 32 bits
    q, k, v = randn(6, 1, 2, 32), randn(3, page_size, 1, 32), randn(3, page_size, 1, 32)
    table = torch.tensor([[2, page, 0] for page in wild], dtype=dtype, device=DEVICE)
    some, full = bounds(*wild, dtype=dtype), bounds(*[3 * page_size] * 6, dtype=dtype)
    check_with_lse(backend, q, k, v, full, table)
    check_with_lse(backend, q, k, v, some, table)
    check_with_lse(backend, q, k, v, full, table, None, None, some)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("page_size", "window"), [(64, None), (64, (195, 0)), (8, None)])
def test_full_tiles_between_partial_ones(triton_backend, splitting, page_size, window, dtype):
    """A page among the full tiles does not exist, and page 0, which stands in for it, is NaN."""
    q, k, v, lengths, table = paged_inputs([400], 17, (4, 1), 32, None, page_size, dtype)
    k, v = (torch.cat([x[:1] * torch.nan, x]) for x in (k, v))
    table = table + 1
    table[0, 256 // page_size] = -1
    check_with_lse(triton_backend, q, k, v, lengths, table, None, None, bounds(70), window=window)


def test_wild_bounds_of_packed_queries_stay_within_the_tensors(triton_backend):
    _, *cache = paged_inputs([9] * 4, page_size=4)
    q, wild = randn(6, 4, 64), bounds(3, -7, 2, 4, 2**31 - 1)
    expected = reference.paged_attention(q, *cache, None, bounds(3, 3, 3, 4, 6))
    assert_close(triton_backend("paged_attention", q, *cache, None, wild), expected)


def test_a_long_sequence_among_short_ones_takes_all_the_splits(triton_backend):
    """The scratch memory has room for three splits, and the sequence would want more."""
    count = target_of(DEVICE).compute_units * 2
    inputs = paged_inputs([400] + [2] * (count - 1), heads=(1, 1), dim=32)
    with override_limits(split_keys=64, programs=100, least_scratch_bytes=3 * count * 35 * 4):
        out = triton_backend.check("paged_attention", *inputs)
    assert_close(out[0], reference.paged_attention(*inputs)[0])  # far smaller than the other rows


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_extreme_values(backend, splitting, dtype):
    q, k, v, lengths, _ = paged_inputs([100], heads=(1, 1), dim=16, dtype=dtype)
    q[..., 0], k[:, :100, :, 0], v[:, :100] = 60_000, 60_000, 8192
    assert (backend("paged_attention", q, k, v, lengths) == 8192).all()
    for sink, expected in ((-torch.inf, 8192), (1e4, 0)):
        sink = torch.full((1,), sink, device=DEVICE)
        assert (backend("paged_attention", q * 0, k, v, lengths, None, sink) == expected).all()


@pytest.mark.parametrize("shape", [(0, 1, 4), (2, 0, 4), (2, 1, 0)])
def test_empty_calls(shape):
    count, queries, capacity = shape
    cache, lengths = randn(count, capacity, 1, 8), bounds(*[3] * count)
    q = randn(count, queries, 2, 8)
    out, lse = torchattn_ops.paged_attention_with_lse(q, cache, cache, lengths)
    assert out.shape == q.shape and not out.any() and (lse == -torch.inf).all()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("is_paged", [False, True])
def test_appending_skips_what_has_no_place(backend, is_paged, dtype):
    top, bottom = torch.iinfo(dtype).max, torch.iinfo(dtype).min
    lengths = [1, 4, -2, top, bottom, 0]
    whole = randn(8, 3, 2, 2, 600) if is_paged else randn(6, 6, 2, 2, 600)
    cache, rows, expected = whole[:, :, 1], randn(6, 2, 3, 600).transpose(1, 2), whole.clone()
    pages = [[7, 0], [1, 2], [3, 1], [4, 4], [4, 4], [8, 4]] if is_paged else None
    for b, length in enumerate(lengths):
        for t, at in enumerate(range(length, length + 3)):
            if 0 <= at < 6 and (not is_paged or pages[b][at // 3] < 8):
                expected[(*((pages[b][at // 3], at % 3) if is_paged else (b, at)), 1)] = rows[b, t]
    table = pages and torch.tensor(pages, dtype=dtype, device=DEVICE)
    backend("append_to_cache", cache, rows, bounds(*lengths, dtype=dtype), table)
    assert torch.equal(whole, expected)
    backend("append_to_cache", cache, rows, bounds(*[6] * 6, dtype=dtype), table)
    assert torch.equal(whole, expected)


def test_bad_arguments_are_named():
    q, k, v, lengths, table = paged_inputs([5, 9], page_size=4)
    given = {"q": q, "k_cache": k, "v_cache": v, "cache_lengths": lengths, "block_table": table}
    for message, change in {
        "q must be 4-D": {"q": q[0]},
        "beside cu_seqlens_q": {"cu_seqlens_q": bounds(0, 1, 2)},
        "k_cache must have dtype torch.bfloat16": {"k_cache": k.half()},
        "differ only in their last": {"v_cache": v[1:]},
        "same head dimension": {"q": q[..., :32]},
        "must divide the heads": {"q": q[:, :, :3]},
        "cache_lengths must have dtype": {"cache_lengths": lengths.float()},
        r"cache_lengths must be \[B\] for the B = 2": {"cache_lengths": lengths[:1]},
        r"block_table must be \[B, n\]": {"block_table": table[:1]},
        "pass block_table": {"block_table": None},
        "cache_starts must be": {"cache_starts": lengths[:1]},
        "attn_sink must have one logit": {"attn_sink": randn(2)},
        "window must be": {"window": (-2, 0)},
        "softcap must be": {"softcap": 0.0},
    }.items():
        with pytest.raises(ArgumentError, match=message):
            torchattn_ops.paged_attention(**given | change)
    rows = randn(2, 1, 2, 64)
    for message, (cache, new) in {
        "the cache's dtype": (k, rows.half()),
        "rows must end in": (k, rows[:, :, :1]),
        "would change another": (k[:1].expand_as(k), rows),
    }.items():
        with pytest.raises(ArgumentError, match=message):
            torchattn_ops.append_to_cache(cache, new, lengths, table)
    assert not torchattn_ops.call_counts()
