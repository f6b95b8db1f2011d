"""`dsv4_indexer` and `dsv4_indexer_scores`."""

import math

import pytest
import torch
from support import DEVICE, bounds, needs_gpu, randn
from support.indexer import FP8, fp8_key_pages, indexer_inputs, mxfp4_keys, page_table
from support.plans import kernels_in, plan_of

import torchattn_ops
from torchattn_ops import ArgumentError, reference
from torchattn_ops.testing import assume_target, override_limits

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def check(backend, *args, topk=9, **options):
    """The scores are float64's to fp32's precision, and the choice is exactly their best."""
    scores = backend("dsv4_indexer_scores", *args, **options)
    exact = reference.dsv4_indexer_scores(*args, **options)
    # Hopper's FP8 dot keeps about 13 bits of its sums.
    is_fp8_dot = DEVICE.type == "cuda" and args[0].itemsize == args[1].itemsize == 1
    tolerance = (1e-3 if is_fp8_dot else 1e-5) * float(exact.nan_to_num(0, 0, 0).abs().max())
    torch.testing.assert_close(scores.double(), exact, rtol=0, atol=tolerance, equal_nan=True)
    chosen = backend("dsv4_indexer", *args, topk=topk, **options)
    assert torch.equal(chosen, reference.best_columns(scores, topk))


def with_scores(scores):
    """Inputs for which each row has these scores, over all its columns."""
    m, n = scores.shape
    ones = torch.ones(m, 1, 1, device=DEVICE)
    assert (scores == scores[:1]).logical_or(scores.isnan()).all()
    return [ones, ones.new_ones(n, 1), ones[:, 0], None, bounds(*[n] * m), scores[0].to(DEVICE)]


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, *FP8.values()], ids=str)
@pytest.mark.parametrize("keys_dtype", [None, FP32, FP8["ocp"]], ids=str)
def test_dtypes(backend, dtype, keys_dtype):
    inputs = indexer_inputs(n=70, dtype=dtype, keys_dtype=keys_dtype)
    check(backend, *inputs, randn(70, dtype=FP32))


@pytest.mark.parametrize(
    ("m", "h", "d"), [(1, 64, 128), (5, 64, 128), (7, 3, 20), (40, 5, 48), (2, 128, 256), (3, 1, 1)]
)
def test_shapes(backend, m, h, d):
    q, keys, weights, starts, ends = indexer_inputs(m=m, n=90, h=h, d=d)
    check(backend, q, keys, weights, starts, ends + 9)


def test_fp16_beside_bf16_is_exact_and_says_that_it_is_slow(triton_backend):
    inputs = indexer_inputs(dtype=FP16, keys_dtype=BF16)
    with pytest.warns(torchattn_ops.FallbackWarning, match="multiplies in fp32"):
        torchattn_ops.dsv4_indexer(*inputs, topk=3, backend="triton")
    check(triton_backend, *inputs)


def test_any_strides(backend):
    inputs = [*indexer_inputs(), randn(150)]
    inputs[3:5] = (x.long() for x in inputs[3:5])
    spread = [torch.stack([x, x * 0], -1)[..., 0] for x in inputs]
    spread[0] = inputs[0].transpose(0, 1).contiguous().transpose(0, 1)
    check(backend, *spread)


@pytest.mark.parametrize("page_size", [1, 24, 64])
@pytest.mark.parametrize("sequences", [6, 2])
def test_paged_keys(backend, sequences, page_size):
    q, keys, *others = indexer_inputs(n=192)
    pages = 192 // page_size
    paged = keys.view(page_size, pages, -1).transpose(0, 1)
    check(backend, q, paged, *others, randn(pages, page_size), page_table(sequences, pages))


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("fp8_format", FP8)
def test_the_engines_fp8_pages(backend, fp8_format, shuffled):
    q, keys, *others = indexer_inputs(n=160, dtype=FP8[fp8_format])
    values, scales, table = keys.view(5, 32, 32), randn(5, 32, dtype=FP32), page_table(3, 5)
    pages = fp8_key_pages(values, scales, shuffled)
    pages = torch.stack([pages * 0, pages], 1)[:, 1]  # as one layer's part of a cache
    options = {"fp8_format": fp8_format, "shuffled": shuffled}
    check(backend, q, pages, *others, None, table, **options)
    assert torch.equal(
        backend("dsv4_indexer_scores", q, pages, *others, None, table, **options),
        backend("dsv4_indexer_scores", q, values, *others, scales, table),
    )


@pytest.mark.parametrize(("d", "dtype"), [(128, BF16), (96, BF16), (64, FP32), (32, FP8["ocp"])])
@pytest.mark.parametrize("paged", [False, True])
def test_mxfp4_keys(backend, paged, d, dtype):
    q, _, *others = indexer_inputs(n=80, d=d, dtype=dtype)
    keys = mxfp4_keys(80, d)
    keys[70, -1] = 255  # a NaN scale
    table = page_table(2, 5) if paged else None
    check(backend, q, keys.view(5, 16, -1) if paged else keys, *others, None, table)


def test_an_mxfp4_scale_byte_is_a_power_of_two_or_nan(backend):
    keys = torch.full((3, 17), 0x22, dtype=torch.uint8, device=DEVICE)  # every value is 1
    keys[:, 16] = bounds(127, 130, 255)
    ones = torch.ones(1, 1, 32, dtype=BF16, device=DEVICE)
    scores = backend("dsv4_indexer_scores", ones, keys, ones[..., 0], None, bounds(3))
    assert scores.nan_to_num(nan=-1).tolist() == [[32, 256, -1]]


@pytest.mark.parametrize("fp8_format", FP8)
def test_every_fp8_byte_is_decoded(backend, fp8_format):
    keys = torch.arange(256, device=DEVICE).to(torch.uint8).view(FP8[fp8_format])[:, None]
    q, weights = (torch.tensor([1.0, -1.0], device=DEVICE, dtype=BF16) for _ in "qw")
    scores = backend("dsv4_indexer_scores", q.view(1, 2, 1), keys, weights[None], None, bounds(256))
    torch.testing.assert_close(scores, keys.float().T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("topk", [1, 5, 16])
def test_levels_of_selection_and_passes_over_the_queries(backend, topk):
    inputs = indexer_inputs(m=5, n=330, h=64)
    with override_limits(indexer_chunk=32, indexer_scores=700):
        check(backend, *inputs, topk=topk)
        if backend.name == "triton":
            kernels = kernels_in(plan_of("dsv4_indexer", *inputs, topk=topk))
            assert kernels.count("indexer_score_kernel") == 3
            assert kernels.count("indexer_select_kernel") >= 6


def test_a_pass_may_end_inside_a_sequence(backend):
    q, keys, *others = indexer_inputs(m=9, n=96, h=64)
    with override_limits(indexer_scores=600):
        check(backend, q, keys.view(3, 32, -1), *others, None, page_table(3, 3))


@pytest.mark.parametrize("chunk", [32, 4096])
@pytest.mark.parametrize(
    "values",
    [
        [0.0],
        [0.0, -0.0, -1.0],
        [1.0, 2.0, 2.0, 1.0, 1.0, 1.0, 1.0] + [0.5] * 30,
        [-3e38, 3e38] + [-1e-30] * 40,
        [1.0, 1.0 + 2**-23] + [1.0 - 2**-24] * 40,
        [-math.inf] * 50 + [-5.0],
        [math.nan, -math.nan, math.inf] + [7.0] * 60,
    ],
)
def test_of_equal_scores_the_earlier_wins(backend, values, chunk):
    scores = torch.tensor(values)[torch.randint(len(values), (1, 200))]
    with override_limits(indexer_chunk=chunk):
        chosen = backend("dsv4_indexer", *with_scores(scores), topk=8)
    assert torch.equal(chosen.cpu(), reference.best_columns(scores, 8))


def test_the_choice_by_hand(backend):
    scores = torch.tensor([[5.0, 1.0, 5.0, 9.0, -math.inf, 5.0, -2.0]] * 4)
    q, keys, weights, _, _, scales = with_scores(scores)
    ranges = bounds(0, 1, 4, 6), bounds(7, 7, 6, 2)
    chosen = backend("dsv4_indexer", q, keys, weights, *ranges, scales, topk=3)
    assert chosen.tolist() == [[0, 2, 3], [2, 3, 5], [5, -1, -1], [-1, -1, -1]]


@needs_gpu  # a CPU's matrix product rounds by position, also in the interpreter
def test_equal_keys_tie_wherever_they_lie(triton_backend):
    q, keys, weights, _, _ = indexer_inputs(m=2, n=200, h=64, d=128)
    chosen = triton_backend(
        "dsv4_indexer",
        q,
        keys[:1].expand(200, -1),
        weights,
        bounds(0, 77),
        bounds(200, 200),
        topk=5,
    )
    assert chosen.tolist() == [[0, 1, 2, 3, 4], [77, 78, 79, 80, 81]]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_out_of_range_bounds_and_pages_reach_nothing(backend, dtype):
    q, keys, weights, _, _ = indexer_inputs(n=96)
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    starts = bounds(least, -1, most, 50, 95, least, dtype=dtype)
    ends = bounds(most, 97, most, 10, most - 7, least, dtype=dtype)
    check(backend, q, keys, weights, starts, ends)
    table = bounds(2, -1, 3, most, least, 0, dtype=dtype).expand(6, -1)
    check(backend, q, keys.view(3, 32, -1), weights, starts, ends, None, table, topk=70)


def test_what_lies_outside_a_range_may_be_nan(backend):
    q, keys, weights, _, _ = indexer_inputs(m=2)
    keys[:10] = keys[40:60] = keys[100:] = math.nan
    inputs = q, keys, weights, bounds(10, 60), bounds(40, 100)
    check(backend, *inputs)
    assert not backend("dsv4_indexer_scores", *inputs).isnan().any()


@pytest.mark.parametrize("columns", [0, 37, 170])
def test_columns_cut_or_pad_the_scores(backend, columns):
    inputs = indexer_inputs()
    whole = torch.nn.functional.pad(
        backend("dsv4_indexer_scores", *inputs), (0, 20), value=-math.inf
    )
    filled, unfilled = (
        torchattn_ops.dsv4_indexer_scores(*inputs, columns=columns, fill=fill, backend=backend.name)
        for fill in (True, False)
    )
    torch.testing.assert_close(filled, whole[:, :columns])
    assert torch.equal(unfilled[filled.isfinite()], filled[filled.isfinite()])


@pytest.mark.parametrize(("m", "n", "topk"), [(0, 5, 3), (2, 0, 3), (2, 5, 0)])
def test_empty_calls(m, n, topk):
    chosen = torchattn_ops.dsv4_indexer(*indexer_inputs(m=m, n=n), topk=topk)
    assert chosen.tolist() == [[-1] * topk] * m


def test_autocast_changes_nothing():
    inputs = indexer_inputs(dtype=FP32)
    with torch.autocast(DEVICE.type, BF16):
        scores, chosen = (
            torchattn_ops.dsv4_indexer_scores(*inputs),
            torchattn_ops.dsv4_indexer(*inputs, topk=5),
        )
    assert torch.equal(scores, torchattn_ops.dsv4_indexer_scores(*inputs))
    assert torch.equal(chosen, reference.best_columns(scores, 5))


def test_inputs_may_require_grad_but_the_scores_have_no_backward():
    inputs = indexer_inputs(dtype=FP32)
    inputs[0].requires_grad_()
    assert not torchattn_ops.dsv4_indexer(*inputs, topk=5).requires_grad
    with pytest.raises(RuntimeError, match="no backward"):
        torchattn_ops.dsv4_indexer_scores(*inputs).sum().backward()


@pytest.mark.parametrize(("topk", "mebibytes"), [(512, 192), (1024, 256)])
@pytest.mark.parametrize("tokens", [65536, 2**18])
def test_the_scratch_is_bounded(triton_backend, tokens, topk, mebibytes):
    q, keys, weights, _, ends = indexer_inputs(m=1, n=1, h=64, d=128)
    inputs = q.expand(tokens, -1, -1), keys.expand(tokens // 4, -1), weights.expand(tokens, -1)
    plan = plan_of("dsv4_indexer", *inputs, None, ends.expand(tokens), topk=topk)
    assert plan.workspace_bytes < mebibytes * 2**20


def test_a_call_beyond_the_kernels_says_why():
    with assume_target("gfx1201"):
        route = torchattn_ops.explain("dsv4_indexer", *indexer_inputs(), topk=5000)
    assert route.backend == "torch"
    assert "at most 4096 chosen columns" in str(route)


def _bytes(*shape):
    return torch.zeros(shape, dtype=torch.uint8, device=DEVICE)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"q": randn(6, 32)}, r"q must be 3-D"),
        (lambda: {"weights": randn(6, 5)}, r"weights must be \[m, h\] = \[6, 4\]"),
        (lambda: {"ends": bounds(1, 2)}, r"ends must be \[m\] = \[6\]"),
        (lambda: {"starts": randn(6)}, "starts must have dtype"),
        (lambda: {"keys": randn(9, 31)}, "keys must have q's d = 32"),
        (lambda: {"keys": randn(3, 3, 32)}, "keys must be 2-D.*block_table"),
        (lambda: {"block_table": page_table(2, 3)}, "keys must be 3-D"),
        (lambda: {"key_scales": randn(149)}, r"key_scales must be \[n\] = \[150\]"),
        (lambda: {"topk": -1}, "topk must not be negative"),
        (lambda: {"shuffled": True}, "shuffled=True is for uint8 pages"),
        (lambda: {"keys": _bytes(9, 36)}, r"keys has shape \(9, 36\).*with a block_table"),
        (lambda: {"keys": _bytes(9, 17), "key_scales": randn(9)}, "key_scales must be None"),
        (lambda: {"keys": randn(3, 2, 32), "block_table": page_table(4, 3)}, "do not divide"),
        (
            lambda: {"keys": _bytes(3, 4, 40)[..., :36], "block_table": page_table(2, 3)},
            "contiguous",
        ),
        (
            lambda: {"keys": _bytes(3, 8, 36), "block_table": page_table(2, 3), "shuffled": True},
            "of 16",
        ),
    ],
)
def test_bad_arguments_are_named(changes, message):
    good = dict(zip(("q", "keys", "weights", "starts", "ends"), indexer_inputs(), strict=True))
    with pytest.raises(ArgumentError, match=message):
        torchattn_ops.dsv4_indexer(**{**good, "topk": 4, **changes()})
