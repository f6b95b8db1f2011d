"""Inputs on which a short cut of the quantiser could spoil a few rows, with no warning."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Backend, key_mask, qkv, randn
from support.stand_ins import install_sageattention, replace_guard_kernels

from torchattn_ops import count_promotions, reference
from torchattn_ops.testing import assume_target

HND = {"tensor_layout": "HND"}
HEAD_LIMIT, ROW_LIMIT = {"int8": 0.04, "int8_fp8": 0.055}, 0.15
default_precision = pytest.mark.parametrize("precision", HEAD_LIMIT)
OPS = {"sage": {}, "sol": {"keep": 1.0, **HND}}


def assert_right(out, expected, precision):
    assert reference.relative_error(out, expected) <= HEAD_LIMIT[precision]
    assert reference.row_error(out, expected) <= ROW_LIMIT


def with_a_sink(keys, at, size=1.5, value=0.0, offset=0.0):
    """Every query gives nearly all its weight to one key."""
    q, k, v = randn(1, 1, 64, 128), randn(1, 1, keys, 128), randn(1, 1, keys, 128) + offset
    q += 0.7 - q.mean(-1, True)
    k[:, :, at], v[:, :, at] = size, value
    return q, k, v


def with_a_large_key(keys, factor):
    """The queries ignore it, and attend to the rest of its tile."""
    q, k, v = 0.7 * randn(1, 1, 64, 128).float() + 1.3, *qkv(1, 1, keys, 128)[:2]
    large = k[0, 0, 257].float() - k[0, 0, 257].float().mean()
    k[:, :, 258:320] += 0.8
    k[:, :, 257] = large * factor
    unit = F.normalize(large, dim=0)
    return (q - (q @ unit)[..., None] * unit).bfloat16(), k, v


def with_large_queries():
    q, k, v = randn(1, 1, 256, 128), *qkv(1, 1, 320, 128)[:2]
    q[:, :, ::128] *= 14
    return q, k, v


def with_one_channel():
    """Rotated, it gives 16 entries of one size."""
    q, k, v = randn(1, 1, 64, 128) * 0, randn(1, 1, 1024, 128) * 0, randn(1, 1, 1024, 128)
    q[..., 0], k[..., 0] = 11, torch.rand(1024) * 80 - 40
    return q, k, v


def with_a_large_channel_of_values(keys, first):
    """A row's error is then that of one number, which no other channel evens out."""
    q, k, v = randn(1, 1, 2048, 64), *qkv(1, 1, keys, 64)[:2]
    v[:, :, first:, 2] *= 100
    return q, k, v


HAZARDS = {
    "a sink that the sample misses": lambda: with_a_sink(2048, 129, offset=5),
    "the same with a small value": lambda: with_a_sink(2048, 129, value=-1, offset=5),
    "small weights beside a sink": lambda: with_a_sink(77, 0, 1.4),
    "smaller weights beside a later sink": lambda: with_a_sink(300, 200, 2.0),
    "a large key": lambda: with_a_large_key(2048, 12),
    "one channel": with_one_channel,
    "large queries": with_large_queries,
}


@default_precision
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("hazard", HAZARDS)
def test_each_hazard(backend, hazard, op, precision):
    inputs = HAZARDS[hazard]()
    out = backend(op, *inputs, precision=precision, **OPS[op])
    assert_right(out, reference.sage(*inputs), precision)


AROUND_A_PACKAGE = {**HAZARDS, "a large channel": lambda: with_a_large_channel_of_values(640, 0)}


@pytest.mark.parametrize("guards", ["kernels", "plain"])
@pytest.mark.parametrize("hazard", AROUND_A_PACKAGE)
def test_each_hazard_around_a_package(monkeypatch, hazard, guards):
    if guards == "plain":
        replace_guard_kernels(monkeypatch)
    else:
        pytest.importorskip("triton")
    inputs = AROUND_A_PACKAGE[hazard]()
    install_sageattention(monkeypatch, 2)
    with assume_target("sm89"):
        out = Backend("sageattention")("sage", *inputs)
    assert_right(out, reference.sage(*inputs), "int8_fp8")


@pytest.mark.parametrize(("keys", "first"), [(256, 0), (600, 300)])
def test_a_large_channel_of_values(backend, keys, first):
    inputs = with_a_large_channel_of_values(keys, first)
    assert_right(
        backend("sage", *inputs, precision="int8_fp8"), reference.sage(*inputs), "int8_fp8"
    )


def test_one_large_value_is_no_large_channel(triton_backend):
    q, k, v = randn(1, 1, 64, 32), *qkv(1, 1, 600, 32)[:2]
    v[:, :, 300, 2] = 100
    assert triton_backend.promotions("sage", q, k, v, precision="int8_fp8").promoted == 0


@pytest.mark.slow
@default_precision
def test_a_large_key_costs_its_tile_at_any_length(backend, precision):
    q, k, v = with_a_large_key(33_024 if DEVICE.type == "cpu" else 131_072, 20)
    inputs = q, k.roll(-384, 2), v  # beyond the tiles whose entries one load takes
    with count_promotions() as counted:
        assert_right(
            backend("sage", *inputs, precision=precision), reference.sage(*inputs), precision
        )
    assert (counted.promoted, counted.partly_promoted) == (0, 64)


def hiding_from(first, how):
    """Options under which the queries before `first` see no key from there on."""
    late = torch.arange(256, device=DEVICE) >= first
    lowest, causal = torch.finfo(torch.bfloat16).min, torch.ones(256, 256, device=DEVICE).tril() > 0
    return {
        "causal": {"is_causal": True},
        "key mask": {"attn_mask": late * -1e4},
        "documents": {"attn_mask": late[:, None] == late},
        # The last row is masked throughout, and so sees every key.
        "padding": {"attn_mask": (~causal | late).index_fill(0, late.nonzero()[-1], True) * lowest},
    }[how]


@default_precision
@pytest.mark.parametrize("how", ["causal", "key mask", "documents", "padding"])
@pytest.mark.parametrize(
    ("first", "channels", "factor"), [(128, 64, 1e5), (250, 64, 1e30), (100, 4, 1e6)]
)
def test_values_that_a_row_does_not_see(backend, first, channels, factor, how, precision):
    q, k, v = qkv(1, 1, 256, 64)
    v[:, :, first:, :channels] *= factor
    options = hiding_from(first, how)
    out, expected = (
        backend("sage", q, k, v, precision=precision, **options),
        reference.sage(q, k, v, **options),
    )
    assert_right(out[:, :, :first], expected[:, :, :first], precision)
    assert_right(out[:, :, first:], expected[:, :, first:], precision)


@pytest.mark.parametrize("keys", [40, 200])
@pytest.mark.parametrize("size", [1e12, 3e38])
def test_keys_that_a_row_does_not_see(backend, size, keys):
    """They are too many to be left out of K's centre."""
    q, k, v = qkv(1, 1, keys, 64)
    expected = reference.sage(*(x[:, :, :-8] for x in (q, k, v)), is_causal=True)
    k[:, :, -8:] = size
    out = backend("sage", q, k, v, is_causal=True, precision="int8")
    assert_right(out[:, :, :-8], expected, "int8")


def test_values_that_a_packages_row_does_not_see(monkeypatch):
    q, k, v = qkv(1, 1, 256, 64)
    v[:, :, 128:] *= 1e5
    install_sageattention(monkeypatch, 2)
    with assume_target("sm89"):
        out = Backend("sageattention")("sage", q, k, v, is_causal=True)
    assert_right(out[:, :, :128], reference.sage(q, k, v, is_causal=True)[:, :, :128], "int8_fp8")


@default_precision
def test_values_in_blocks_that_only_other_queries_list(backend, precision):
    q, k, v = qkv(1, 1, 256, 64)
    v[:, :, 128:] *= 1e6
    own = torch.arange(4, device=DEVICE).view(1, 1, 4, 1)
    out = backend("block_sparse", q, k, v, own, precision=precision)
    assert_right(out[:, :, :128], reference.block_sparse(q, k, v, own)[:, :, :128], precision)


@pytest.mark.parametrize("precision", ["full", *HEAD_LIMIT])
@pytest.mark.parametrize(("low", "keep"), [(-1e5, 1.0), (torch.finfo().min, 1.0), (-1e9, 0.2)])
def test_a_very_low_constant_mask(backend, low, keep, precision):
    q, k, v = qkv(1, 1, 300, 64)
    mask = key_mask(torch.full([300], low))
    out = backend("sol", q, k, v, mask, keep=keep, precision=precision, **HND)
    expected = F.scaled_dot_product_attention(*(x.float().cpu() for x in (q, k, v, mask)))
    assert reference.fault(out.cpu(), expected, precision) is None
    assert_right(out, reference.sol(q, k, v, mask, keep=keep, **HND), "int8_fp8")


def with_outliers():
    """A large key, and in another tile a value past the range. Both matter to many rows."""
    q, k, v = randn(1, 1, 130, 32), *qkv(1, 1, 1100, 32)[:2]
    k[:, :, 70] *= 8
    k[:, :, -3] *= 2
    v[:, :, -3] *= 3000
    return q, k + 3, v


MASK = torch.where(torch.arange(1100) % 7 == 3, -torch.inf, torch.linspace(-2, 0, 1100))
INDICES = torch.tensor([17, 5, 1, 9], device=DEVICE).expand(1, 1, 3, 4)
CALLS = {
    "plain": ("sage", (), {}),
    "key mask": ("sage", (key_mask(MASK),), {"scale": -0.15}),
    "query mask": ("sage", (MASK.to(DEVICE).repeat(130, 1),), {}),
    "sol": ("sol", (), {"keep": 0.3, **HND}),
    "masked sol": ("sol", (key_mask(MASK),), {"keep": 0.3, **HND}),
    "by content": ("sol", (), {"keep": 0.3, "grouping": "content", **HND}),
    "listed": ("block_sparse", (INDICES,), {}),
    "listed with summaries": ("block_sparse", (INDICES[..., 1:3],), {"summaries": True}),
}


@pytest.mark.parametrize("precision", HEAD_LIMIT)
@pytest.mark.parametrize("call", CALLS)
def test_outliers_cost_only_their_tiles(triton_backend, call, precision):
    op, args, options = CALLS[call]
    counted = triton_backend.promotions(op, *with_outliers(), *args, precision=precision, **options)
    assert (counted.promoted, counted.partly_promoted) == (0, 130)


@pytest.mark.parametrize("precision", ["int8", "int8_int8", "int8_fp8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_promoted_tile_is_weighed_against_the_others(triton_backend, dtype, precision):
    """Its values are far from the others', so a wrong row sum shows in the output."""
    q, k, v = (x.to(dtype) for x in (randn(1, 2, 70, 128) / 4, *qkv(1, 1, 256, 128)[:2]))
    v[:, :, 128:] += 1
    v[:, :, :128] -= 1
    k[:, :, 130], q[..., 0] = F.one_hot(torch.tensor(0), 128) * 400, 0
    v[:, :, 140] = 0
    with count_promotions() as counted:
        out = triton_backend("sage", q, k + 2, v, precision=precision)
        _, lse = triton_backend("sage_with_lse", q, k + 2, v, precision=precision)
    assert (counted.promoted, counted.partly_promoted) == (0, 280)
    expected, expected_lse = reference.sage_with_lse(q, k + 2, v)
    assert (out - expected).mean(-1).abs().max() < 0.02
    torch.testing.assert_close(lse, expected_lse.float(), atol=0.01, rtol=0)


@default_precision
def test_promoted_tiles_in_causal_packed_sequences(triton_backend, precision):
    q, k, v = qkv(500, 2, 128)
    k[200] *= 12
    cu = torch.tensor([0, 70, 490], device=DEVICE)
    args = q, k, v, cu, cu, 420, 420
    counted = triton_backend.promotions("sage_varlen", *args, is_causal=True, precision=precision)
    assert counted.promoted == 0 and 2 * 290 <= counted.partly_promoted <= 2 * 292


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_causal_queries_start_again_at_full_on_hopper(hopper_backend, dim):
    """The new start can have narrower tiles, and then several lie on the diagonal."""
    q, k, v = qkv(1, 1, 260, dim)
    counted = hopper_backend.promotions(
        "sage", q * 3, k * 3, v, is_causal=True, precision="int8_fp8"
    )
    assert counted.promoted == 260


@pytest.mark.parametrize(("at", "expected"), [(0, 64), (300, 0)])
def test_the_first_tile_has_a_lower_limit(backend, at, expected):
    q, k, v = randn(1, 1, 64, 64), *qkv(1, 1, 1024, 64)[:2]
    k[:, :, at : at + 12] *= 2.5
    assert backend.promotions("sage", q, k, v, precision="int8").partly_promoted == expected


def test_one_noisy_query_is_not_averaged_away(backend):
    q, k, v = randn(1, 1, 64, 64), *qkv(1, 1, 256, 64)[:2]
    q[:, :, 9] *= 8
    assert backend.promotions("sage", q, k, v, precision="int8").promoted == 64


def test_promoted_summaries_are_corrected_too(triton_backend):
    """By content, the correction grows with the summaries' share, and with how v follows k."""
    q, k = randn(1, 1, 128, 32), randn(1, 1, 1100, 32)
    v = k.clone()
    v[:, :, -3], k[:, :, -3], q[..., 0] = 1e5, -30 * F.one_hot(torch.tensor(0), 32), 3
    options = {"keep": 0.2, "grouping": "content", "precision": "int8_fp8", **HND}
    assert triton_backend.promotions("sol", q, k, v, **options).partly_promoted == 128


def test_a_large_channel_of_values_before_padding(triton_backend):
    """The chunks of padding do not count as chunks in which no channel dominates."""
    q, k, v = with_a_large_channel_of_values(600, 0)
    mask = key_mask(torch.arange(600) < 200)
    counted = triton_backend.promotions("sage", q[:, :, :64], k, v, mask, precision="int8_fp8")
    assert counted.promoted == 64
