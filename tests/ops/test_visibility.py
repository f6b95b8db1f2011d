"""`window`, `align`, `softcap` and `attn_sink` of the dense ops, against float64."""

import math

import pytest
import torch
from support import DEVICE, assert_close, bounds, every_precision, key_mask, qkv, randn

import torchattn_ops
from torchattn_ops import ArgumentError, reference
from torchattn_ops.common.masks import live_keys
from torchattn_ops.common.visibility import Visibility
from torchattn_ops.ops.dense.op import SAGE

LOWER = {"align": "lower_right"}
# Queries, keys and options.
VIEWS = {
    "causal window": (440, 440, {"window": (70, 0)}),
    "wide window": (300, 700, {"window": (250, 330)}),
    "left only": (300, 440, {"window": (5, -1)}),
    "own key": (200, 200, {"window": (0, 0)}),
    "prefix": (300, 440, {"is_causal": True, **LOWER}),
    "prefix window": (200, 840, {"is_causal": True, "window": (400, 7), **LOWER}),
    "first rows empty": (340, 140, {"window": (-1, 3), **LOWER}),
    "last rows empty": (440, 128, {"window": (20, 20)}),
    "one query": (1, 300, {"is_causal": True, "window": (127, 0), **LOWER}),
}
every_view = pytest.mark.parametrize(("queries", "keys", "options"), VIEWS.values(), ids=VIEWS)


def inputs(queries, keys, dim=32):
    return randn(1, 1, queries, dim), randn(1, 1, keys, dim), randn(1, 1, keys, dim)


def check_with_lse(backend, *args, precision, **options):
    out, lse = backend("sage_with_lse", *args, precision=precision, **options)
    expected, expected_lse = reference.sage_with_lse(*args, **options)
    assert_close(out, expected, precision)
    assert not out[expected_lse == -math.inf].any()
    limit = 1e-3 if precision == "full" else 0.15
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=limit)


@every_view
def test_the_definition_is_attention_under_a_mask(queries, keys, options):
    q, k, v = inputs(queries, keys)
    left, right = options.get("window", (-1, -1))
    position = torch.arange(queries)[:, None] + (keys - queries) * ("align" in options)
    ahead = torch.arange(keys) - position
    mask = ((ahead >= -left) | (left == -1)) & ((ahead <= right) | (right == -1))
    mask &= (ahead <= 0) | ("is_causal" not in options)
    assert torch.equal(reference.sage(q, k, v, **options), reference.sage(q, k, v, mask.to(DEVICE)))


@pytest.mark.parametrize("visibility", [Visibility(70, 0), Visibility(0, 9, True), Visibility(5)])
def test_the_range_and_the_mask_agree(visibility):
    band = visibility.band(440, 300)
    mask = ~band.hidden(torch.arange(440), torch.arange(300))
    for rows in (slice(0, 1), slice(64, 192), slice(439, 440)):
        assert [*range(300)][band.key_range(rows)] == [*mask[rows].any(0).nonzero()]


@every_view
@pytest.mark.parametrize("run", [3, 200])
def test_one_row_of_a_mask_hides_no_key_that_all_its_rows_would_not(queries, keys, options, run):
    """A query that sees nothing but very low entries gives those its weight."""
    row = torch.zeros(1, 1, 1, keys)
    row[..., 60 : 60 + run] = torch.finfo(torch.float32).min
    visibility = SAGE.prepare(*inputs(queries, keys), **options).visibility
    one, every = (
        live_keys(x, 1, 1, queries, keys, visibility) for x in (row, row.repeat(1, 1, queries, 1))
    )
    seen = ~visibility.band(queries, keys).hidden(torch.arange(queries), torch.arange(keys)).all(0)
    assert torch.equal(one & seen, every & seen)


@pytest.mark.parametrize("precision", ["full", "int8", "int8_fp8"])
@every_view
def test_a_query_attends_to_the_keys_in_its_window(backend, queries, keys, options, precision):
    check_with_lse(backend, *inputs(queries, keys), precision=precision, **options)


@pytest.mark.parametrize(
    ("precision", "dim"), [("full", 64), ("int8", 64), ("int8_fp8", 64), ("int8_fp8", 128)]
)
@every_view
def test_hopper_takes_the_window(hopper_backend, queries, keys, options, precision, dim):
    check_with_lse(hopper_backend, *inputs(queries, keys, dim), precision=precision, **options)


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("view", ["causal window", "prefix", "first rows empty"])
def test_padding_beside_a_window_may_hold_nan(backend, view, additive):
    queries, keys, options = VIEWS[view]
    (q, k, v), mask = inputs(queries, keys), key_mask(torch.arange(keys) >= 75)
    mask = mask.float().log() if additive else mask
    expected = reference.sage(q, k, v, mask, **options)
    k[:, :, :75] = v[:, :, :75] = math.nan
    assert_close(backend("sage", q, k, v, mask, precision="int8", **options), expected, "int8")


def test_tiles_outside_the_window_are_not_read(triton_backend):
    (q, k, v), options = inputs(100, 900), {"window": (100, 0), **LOWER}
    expected = reference.sage(q, k, v, **options)
    v[:, :, :640] = math.nan
    assert_close(triton_backend("sage", q, k, v, precision="full", **options), expected)


@pytest.mark.parametrize("precision", ["full", "int8_fp8"])
@pytest.mark.parametrize("options", [{"is_causal": True}, {"window": (40, 3), "softcap": 2.0}])
def test_each_packed_sequence_has_its_own_alignment(backend, options, precision):
    q, k, v = randn(330, 2, 32), randn(400, 1, 32), randn(400, 1, 32)
    of_q, of_k = bounds(0, 20, 20, 180, 250, 320), bounds(0, 150, 200, 210, 210, 400)
    args = q, k, v, of_q, of_k, 160, 190, randn(2, dtype=torch.float32)
    backend.check("sage_varlen", *args, precision=precision, **options, **LOWER)


@pytest.mark.parametrize("precision", ["full", "int8", "int8_fp8"])
@pytest.mark.parametrize("softcap", [1.5, 30.0, 1e9])
def test_a_cap_sees_the_keys_as_they_were_before_centring(backend, softcap, precision):
    q, k, v = inputs(150, 300)
    bias = randn(150, 300)  # added after the cap
    check_with_lse(backend, q, k + 3, v, bias, precision=precision, softcap=softcap, scale=-0.17)


@pytest.mark.parametrize("options", [{"softcap": 20.0}, {"window": (900, 100), **LOWER}], ids=str)
def test_a_promoted_tile_joins_its_row(triton_backend, options):
    q, k, v = inputs(70, 1400)
    k += 2
    k[:, :, [100, 1000]] *= 15
    with torchattn_ops.count_promotions() as counted:
        check_with_lse(triton_backend, q, k, v, precision="int8", **options)
    assert counted.partly_promoted == 70


@every_precision
def test_a_sink_takes_its_share_of_values_that_have_an_offset(backend, precision):
    q, k, v = randn(2, 100, 4, 32), randn(2, 130, 2, 32), randn(2, 130, 2, 32) + 5
    sink = torch.tensor([4.0, -math.inf, 0.5, 6.0], device=DEVICE)
    options = {"tensor_layout": "NHD", "precision": precision, "is_causal": True}
    out = backend.check("sage", q, k, v, None, sink, **options)
    with_sink, lse = backend("sage_with_lse", q, k, v, None, sink, **options)
    assert torch.equal(with_sink, out)
    assert torch.equal(lse, backend("sage_with_lse", q, k, v, **options)[1])


@pytest.mark.parametrize("sink", [-math.inf, 0.0, 100.0, math.inf])
def test_a_row_without_keys_is_zero_beside_any_sink(backend, sink):
    sinks = torch.tensor([sink], device=DEVICE)
    out = backend("sage", *inputs(200, 10), None, sinks, is_causal=True, **LOWER)
    assert out.isfinite().all() and not out[:, :, :190].any()


def test_autocast_leaves_the_sink_its_digits():
    q, k, v = qkv(1, 1, 20, 16)
    sink = torch.tensor([20.06], device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = torchattn_ops.sage(q.float(), k, v, None, sink)
    assert torch.equal(out, torchattn_ops.sage(q, k, v, None, sink))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("window", (3,)),
        ("window", (-2, 0)),
        ("align", "bottom_right"),
        ("softcap", 0.0),
        ("softcap", math.nan),
        ("attn_sink", torch.zeros(3, device=DEVICE)),
        ("attn_sink", torch.zeros(1, 2, device=DEVICE)),
    ],
    ids=str,
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(ArgumentError, match=f"{name} must"):
        torchattn_ops.sage(*qkv(1, 2, 8, 16), **{name: value})
    assert not torchattn_ops.call_counts()
