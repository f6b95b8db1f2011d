"""Inputs whose logits INT8 would blur, and the promotion of their queries to precision "full"."""

import dataclasses

import pytest
import torch
from support import DEVICE, Backend, assert_close, bounds, key_mask, needs_gpu, qkv, randn
from support.inputs import direction, offset
from support.stand_ins import install_aiter, install_sageattention, replace_guard_kernels

import torchattn_ops
from torchattn_ops import ArgumentError, count_promotions, reference
from torchattn_ops.adapters import guarded
from torchattn_ops.core.target import parse_target, target_of
from torchattn_ops.reference import relative_error
from torchattn_ops.testing import assume_target, override_limits

HND = {"tensor_layout": "HND"}
LIMIT = {"int8": 0.03, "int8_int8": 0.03, "int8_fp8": 0.055}
quantised = pytest.mark.parametrize("precision", LIMIT)


def large_keys(q, k, size=300):
    """Make every 64th key large, in a direction that no query attends to."""
    u = direction(q.shape[-1])
    q -= 3 * u
    k[..., ::64, :] = size * u


def rotated_biases(q, k, size=6):
    """As in Qwen2: heavy-tailed biases on q and k, which a rotary embedding then turns."""
    half = q.shape[-1] // 2
    turns = torch.arange(q.shape[-2])[:, None] * 1e-6 ** (torch.arange(half) / half)
    for x in (q, k):
        biased = torch.complex(*(x.float().cpu() + size * torch.randn(2 * half) ** 3).chunk(2, -1))
        turned = biased * torch.polar(torch.ones(()), turns)
        x.copy_(torch.cat([turned.real, turned.imag], -1))


def an_offset_in_a_few_rows(q, k):
    """Give two rows an offset and zero the rest, so that a sample of rows can miss them."""
    offset(q, k)
    q[..., 3:, :] = q[..., :1, :] = 0


HAZARDS = [offset, large_keys, rotated_biases, an_offset_in_a_few_rows]


def inputs(hazard, *shape, dtype=torch.bfloat16, **options):
    q, k, v = qkv(*shape, dtype=dtype)
    hazard(q, k, **options)
    return q, k, v


def error_of(backend, op, *args, precision, **options):
    """The op's relative error, or a third of its worst row's (as in `ROW_TOLERANCE`) if larger."""
    out = backend(op, *args, precision=precision, **options)
    expected = backend.definition(op, *args, **options)
    return max(relative_error(out, expected), reference.row_error(out, expected) / 3)


@quantised
@pytest.mark.parametrize("hazard", HAZARDS)
@pytest.mark.parametrize("op", ["sage", "sol"])
def test_each_hazard(backend, op, hazard, precision):
    tensors = inputs(hazard, 1, 1, 384, 128)
    with count_promotions() as counted:
        assert error_of(backend, op, *tensors, precision=precision, **HND) < LIMIT[precision]
    assert counted.promoted > 0


@pytest.mark.parametrize("hazard", [offset, large_keys])
@pytest.mark.parametrize("size", [4, 12, 24, 48, 96])
def test_no_hazard_is_too_small_to_promote_but_too_large_for_int8(backend, hazard, size):
    tensors = inputs(hazard, 1, 1, 256, 64, size=size)
    assert error_of(backend, "sage", *tensors, precision="int8") < LIMIT["int8"]


VISIBLE = torch.arange(300) % 100 < 90
INDICES = torch.tensor([4, 0, 2], device=DEVICE).expand(1, 1, 5, 3)
CALLS = {
    "causal": ("sage", (), {"is_causal": True, "scale": -0.125}),
    "masked": ("sage", (key_mask(VISIBLE),), {}),
    "masked sol": ("sol", (key_mask(VISIBLE),), {"keep": 0.4, **HND}),
    "by content": ("sol", (), {"keep": 0.4, "grouping": "content", **HND}),
    "listed": ("block_sparse", (INDICES,), {}),
    "listed with summaries": ("block_sparse", (INDICES,), {"summaries": True}),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "precision", ["int8", *(pytest.param(x, marks=needs_gpu) for x in ("int8_int8", "int8_fp8"))]
)
def test_only_the_heads_that_need_it_are_promoted(backend, call, precision):
    op, args, options = CALLS[call]
    q, k, v = randn(1, 4, 300, 64), randn(1, 2, 300, 64), randn(1, 2, 300, 64)
    offset(q[:, 2:], k[:, 1:])
    with count_promotions() as counted, override_limits(most_scratch_bytes=1, list_rows=3):
        out = backend(op, q, k, v, *args, precision=precision, **options)
    assert (counted.promoted, counted.queries) == (600, 1200)
    expected = backend.definition(op, q, k, v, *args, **options)
    assert_close(out[:, :2], expected[:, :2], precision)
    assert relative_error(out[:, :2], expected[:, :2]) > reference.TOLERANCE["full"]
    if call == "by content":  # its summaries' correction is in bf16 at every precision
        assert relative_error(out[:, 2:], expected[:, 2:]) < LIMIT[precision]
    else:
        assert_close(out[:, 2:], expected[:, 2:], "full" if precision == "int8" else precision)


@quantised
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("dim", [64, 128])
def test_the_kernels_decide_for_each_block_of_queries(triton_backend, precision, dtype, dim):
    q, k, v = qkv(1, 1, 400, dim, dtype=dtype)
    q[:, :, 192:256] *= 30
    with count_promotions() as counted:
        out, lse = triton_backend("sage_with_lse", q, k, v, precision=precision)
    assert counted.promoted in (64, 128)
    expected, expected_lse = reference.sage_with_lse(q, k, v)
    assert_close(out, expected, precision)
    assert_close(out[:, :, 192:256], expected[:, :, 192:256])
    torch.testing.assert_close(lse, expected_lse.float(), atol=0.02, rtol=0)


@pytest.mark.parametrize("op", ["sage", "sol"])
def test_on_nvidia_a_few_programs_find_every_promoted_query(triton_backend, monkeypatch, op):
    q, k, v = qkv(1, 2, 300, 64)
    offset(q[:, 1:], k[:, 1:])
    here = parse_target("sm80") if DEVICE.type == "cpu" else target_of(DEVICE)
    small = dataclasses.replace(here, compute_units=1, assumed=True)
    monkeypatch.setattr("torchattn_ops.core.target.assumed_targets", [small])
    out = triton_backend.check(op, q, k, v, precision="int8", **HND)
    assert_close(out[:, 1:], getattr(reference, op)(q, k, v, **HND)[:, 1:])


def test_each_packed_sequence_is_judged_alone(backend):
    q, k, v = qkv(300, 1, 64)
    offset(q[70:200], k[70:200])
    cu = bounds(0, 70, 200, 290)
    counted = backend.promotions("sage_varlen", q, k, v, cu, cu, 130, 130, precision="int8")
    assert counted.promoted == 130


@pytest.mark.slow
def test_a_large_key_far_into_a_long_sequence(backend):
    keys = 66_000 if backend.name == "torch" or DEVICE.type != "cpu" else 33_000
    q, k, v = randn(1, 1, 2, 16), randn(1, 1, keys, 16), randn(1, 1, keys, 16)
    k[:, :, -9] = 300
    counted = backend.promotions("sage", q, k, v, precision="int8")
    assert (counted.promoted, counted.partly_promoted) == (0, 2)


def test_the_variable_moves_the_limit(backend, monkeypatch):
    def outcome(limit, tensors):
        monkeypatch.setenv("TORCHATTN_OPS_PROMOTE_ABOVE", limit)
        with count_promotions() as counted:
            return error_of(backend, "sage", *tensors, precision="int8"), counted.share

    error, share = outcome("inf", inputs(offset, 1, 1, 128, 64))
    assert error > 0.05 and share == 0
    error, share = outcome("0.005", qkv(1, 1, 128, 64))
    assert error < reference.TOLERANCE["full"] and share == 1
    for bad in ("-1", "nan", "off"):
        with pytest.raises(ArgumentError, match="TORCHATTN_OPS_PROMOTE_ABOVE must be"):
            outcome(bad, qkv(1, 1, 8, 64))


def few_real_rows(first, step=1, padding=0.0):
    q = (padding * randn(1, 1, 1, 64)).repeat(1, 1, 512, 1)
    rows = slice(first, first + 8 * step, step)
    q[:, :, rows] = randn(1, 1, 8, 64)
    return q, rows


UNEVEN_QUERIES = {
    "two": lambda: (randn(1, 1, 2, 64), slice(None)),
    "three in each of 40 heads": lambda: (randn(1, 40, 3, 64), slice(None)),
    "first eight": lambda: few_real_rows(0),
    "scattered eight": lambda: few_real_rows(3, step=64),
    "eight among equal rows": lambda: few_real_rows(201, padding=1.0),
}


@pytest.mark.parametrize(
    ("queries", "loud"),
    [(name, False) for name in UNEVEN_QUERIES] + [("two", True), ("scattered eight", True)],
)
def test_rows_that_a_sample_of_q_could_miss(backend, queries, loud):
    (q, rows), (k, v, _) = UNEVEN_QUERIES[queries](), qkv(4 if loud else 1, 1, 128, 64)
    q = q.repeat(len(k), 1, 1, 1)  # so few rows need several draws of the keys
    if loud:  # only a gain that has seen these rows can even this channel out
        q[..., 5], k[..., 5] = q[..., 5] * 64, k[..., 5] / 64
    with count_promotions() as counted:
        out = backend("sage", q, k, v, precision="int8")
    assert_close(out[:, :, rows], reference.sage(q, k, v)[:, :, rows], "int8")
    assert counted.promoted == 0


@pytest.fixture(params=["kernels", "plain", "passes"])
def guards(request, monkeypatch):
    if request.param == "plain":
        replace_guard_kernels(monkeypatch)
    else:
        pytest.importorskip("triton")
    if request.param == "passes":
        monkeypatch.setattr(guarded, "_ONE_PASS_ELEMENTS", 0)
        monkeypatch.setattr(guarded, "_PASS_ELEMENTS", 1)


@pytest.mark.parametrize("op", ["sage", "sol"])
@pytest.mark.parametrize("hazard", [offset, large_keys])
def test_promotion_around_aiter(guards, monkeypatch, op, hazard):
    q, k, v = qkv(1, 2, 260, 128)
    hazard(q[:, 1:], k[:, 1:])
    with assume_target("gfx1201"), count_promotions() as counted:
        aiter = install_aiter(monkeypatch)
        out = Backend("aiter").check(op, q, k, v, precision="int8_fp8", **HND)
    assert aiter.calls and (counted.promoted, counted.queries) == (260, 520)
    assert_close(out[:, 1:], getattr(reference, op)(q, k, v, **HND)[:, 1:])


def test_huge_late_keys_cost_a_packages_earlier_rows_nothing(guards, monkeypatch):
    q, k, v = qkv(1, 1, 128, 64)
    k[:, :, 70:] = 1e4
    install_sageattention(monkeypatch, 2)
    with assume_target("sm89"):
        out = Backend("sageattention")("sage", q, k, v, is_causal=True)
    assert_close(out[:, :, :70], reference.sage(q, k, v, is_causal=True)[:, :, :70])


def test_promotion_around_sageattention(guards, monkeypatch):
    q, k, v = randn(1, 130, 4, 64), randn(1, 130, 2, 64), randn(1, 130, 2, 64)
    offset(q[:, :, :2], k[:, :, :1])
    options = {"tensor_layout": "NHD", "is_causal": True}
    install_sageattention(monkeypatch, 2)
    with assume_target("sm89"), count_promotions() as counted:
        out, lse = Backend("sageattention")("sage_with_lse", q, k, v, **options)
    expected, expected_lse = reference.sage_with_lse(q, k, v, **options)
    assert counted.share == 0.5
    assert_close(out[:, :, :2], expected[:, :, :2])
    assert_close(out, expected, "int8_fp8")
    torch.testing.assert_close(lse[:, :2], expected_lse[:, :2].float(), atol=1e-3, rtol=0)


def test_the_count_says_why():
    q, k, v = inputs(offset, 1, 1, 128, 64)
    with count_promotions() as counted:
        torchattn_ops.sage(q, k, v, precision="int8")
        torchattn_ops.sage(q, k * 0, v, precision="int8")
    torchattn_ops.sage(q, k, v, precision="int8")
    assert str(counted).startswith("128 of 256 queries (50.0%)") and "too coarse" in str(counted)
