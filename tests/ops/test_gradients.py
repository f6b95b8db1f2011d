"""The dense ops' gradients, against float64."""

import math

import pytest
import torch
from support import DEVICE, bounds, key_mask, qkv, randn
from support.gradients import assert_gradients_close, check, exact, on_backend

import torchattn_ops
from torchattn_ops.testing import override_limits

FULL, LOWER = {"precision": "full"}, {"align": "lower_right"}


def inputs(queries, keys, heads=1, kv_heads=1, dim=32, dim_v=None, batch=1, dtype=torch.bfloat16):
    shapes = (heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, dim_v or dim)
    return [randn(batch, *shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("queries", "keys", "is_causal"), [(201, 270, False), (270, 270, True), (70, 150, True)]
)
def test_ragged_lengths(backend, queries, keys, is_causal, dtype):
    check(backend, "sage", *inputs(queries, keys, dtype=dtype), is_causal=is_causal)


@pytest.mark.parametrize(("dim", "dim_v"), [(40, 40), (64, 24), (96, 128), (128, 128), (160, 256)])
def test_head_dimensions(backend, dim, dim_v):
    check(backend, "sage", *inputs(70, 90, dim=dim, dim_v=dim_v), scale=-(dim**-0.5))


@pytest.mark.parametrize("programs", [1, 2**22])
@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 2), (3, 1)])
def test_grouped_heads_in_any_layout(backend, heads, kv_heads, programs):
    q, k, v = inputs(70, 90, heads, kv_heads, batch=2)
    q, k, v = (
        q.transpose(1, 2).contiguous(),
        k.transpose(1, 2),
        v.mT.contiguous().permute(0, 3, 1, 2),
    )
    with override_limits(programs=programs):
        grads = check(backend, "sage", q, k, v, tensor_layout="NHD", is_causal=True)
    assert [x.dim_order() for x in grads[:2]] == [q.dim_order(), k.dim_order()] or kv_heads == 1


@pytest.mark.parametrize("options", [{}, {"window": (700, 60), **LOWER}], ids=str)
def test_few_keys_under_many_queries(backend, options):
    """Several programs then share the queries of each tile of keys."""
    check(backend, "sage", *inputs(1100, 40, heads=2), **options)


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (440, 440, {"window": (70, 0)}),
        (300, 500, {"window": (250, 170)}),
        (200, 240, {"window": (5, -1)}),
        (200, 340, {"is_causal": True, **LOWER}),
        (100, 540, {"is_causal": True, "window": (300, 7), **LOWER}),
        (340, 140, {"window": (-1, 3), **LOWER}),
        (340, 128, {"window": (20, 20)}),
        (1, 300, {"is_causal": True, "window": (127, 0), **LOWER}),
        (150, 200, {"softcap": 1.5, "scale": -0.3}),
        (150, 200, {"softcap": 30.0, "is_causal": True}),
    ],
    ids=str,
)
def test_windows_and_caps(backend, queries, keys, options):
    check(backend, "sage", *inputs(queries, keys), **options)


@pytest.mark.parametrize(
    ("kind", "softcap"), [("bool", None), ("-inf", None), ("bias", 3.0), ("lowest", None)]
)
@pytest.mark.parametrize("shape", [(2, 1, 1, 150), (1, 2, 90, 150), (90, 1)], ids=str)
def test_masks(backend, shape, kind, softcap):
    """Some rows see nothing or, under the lowest value, every key alike."""
    visible = randn(*shape) > -0.5
    if shape[-1] > 1:
        visible[..., :70] = False
    if shape[-2] > 1:
        visible[..., 5, :] = False
    mask = {
        "bool": visible,
        "-inf": visible.float().log(),
        "bias": randn(*shape),
        "lowest": (~visible).float() * torch.finfo(torch.float32).min,
    }[kind]
    check(backend, "sage", *inputs(90, 150, heads=2, batch=2), mask, softcap=softcap)


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "window": (60, 0)}], ids=str)
def test_padding_may_hold_nan_and_gets_no_gradient(backend, options):
    (q, k, v), mask = inputs(150, 150), key_mask(torch.arange(150) >= 70)
    grads = [randn(1, 1, 150, 32)]
    expected = exact("sage", (q, k, v, mask), options, grads)
    k[:, :, :70] = v[:, :, :70] = math.nan
    actual, _ = on_backend(backend, "sage", (q, k, v, mask), {**FULL, **options}, grads)
    assert_gradients_close(actual, expected)
    assert not actual[1][:, :, :70].any() and not actual[2][:, :, :70].any()


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"window": (40, 3), "softcap": 2.0, **LOWER}], ids=str
)
def test_packed_sequences(backend, options):
    """Among them are empty ones, and rows that belong to none."""
    q, k, v = randn(330, 2, 32), randn(400, 1, 32), randn(400, 1, 32)
    of_q, of_k = bounds(4, 20, 20, 180, 250, 320), bounds(3, 150, 200, 210, 210, 390)
    check(backend, "sage_varlen", q, k, v, of_q, of_k, 160, 190, randn(2).float(), **options)


@pytest.mark.parametrize("has_sink", [False, True])
def test_the_lse_of_packed_sequences(backend, has_sink):
    q, k, v = randn(95, 2, 32), randn(100, 1, 32), randn(100, 1, 32)
    packing = bounds(2, 9, 80, 90), bounds(0, 70, 100, 100), 71, 70
    sink = randn(2).float() if has_sink else None
    check(backend, "sage_varlen_with_lse", q, k, v, *packing, sink, is_causal=True, **LOWER)


@pytest.mark.parametrize("op", ["sage", "sage_with_lse"])
@pytest.mark.parametrize("sinks", [None, [1.0, 4.0], [-math.inf, 2.0], [3.0, 30.0]], ids=str)
def test_the_sink_and_the_lse(backend, op, sinks):
    sink = sinks and torch.tensor(sinks, device=DEVICE)
    check(backend, op, *inputs(150, 130, heads=2, batch=2), None, sink, is_causal=True, **LOWER)


def test_the_lse_alone(backend):
    q, k, v = (x.requires_grad_() for x in inputs(70, 90))
    actual = torch.autograd.grad(backend("sage_with_lse", q, k, v, **FULL)[1].sum(), (q, k, v))
    grads = [torch.zeros_like(q), torch.ones_like(q[..., 0])]
    assert_gradients_close(actual, exact("sage_with_lse", (q, k, v), {}, grads))


@pytest.mark.parametrize("precision", ["auto", "int8", "int8_int8"])
def test_a_quantised_forward_has_the_exact_gradient(backend, precision):
    """With such an offset in K, a gradient taken from the quantised output would be far off."""
    q, k, v = inputs(100, 140)
    args = q, k + 20, v, None, randn(1).float()
    actual, grads = on_backend(backend, "sage", args, {"precision": precision})
    assert all(map(torch.equal, actual, on_backend(backend, "sage", args, FULL, grads)[0]))


@pytest.mark.parametrize("precision", ["full", "auto"])
def test_the_forward_ignores_grad_mode_and_keeps_no_more_than_its_tensors(backend, precision):
    q, k, v = inputs(100, 140)
    expected, kept = backend("sage", q, k, v, precision=precision), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape), lambda x: x):
        out = backend("sage", q.requires_grad_(), k, v, precision=precision)
    assert torch.equal(out, expected)
    assert kept == [out.shape] * (precision == "full") + [q.shape, k.shape, v.shape]


@pytest.mark.parametrize("shape", [(0, 2, 5, 16), (1, 2, 0, 16)])
def test_empty_inputs(shape):
    q, k, v = (x.requires_grad_() for x in qkv(*shape))
    torchattn_ops.sage(q, k, v).sum().backward()
    assert q.grad.shape == k.grad.shape == v.grad.shape == shape


def test_what_has_no_gradient_says_so():
    q, k, v = (x.requires_grad_() for x in qkv(1, 1, 70, 16))
    with pytest.raises(RuntimeError, match="sage with an attn_mask that requires grad"):
        torchattn_ops.sage(q, k, v, randn(70, 70).requires_grad_()).sum().backward()
    with pytest.raises(RuntimeError, match="sol with grouping='content'"):
        torchattn_ops.sol(q, k, v, grouping="content", tensor_layout="HND").sum().backward()
    (first,) = torch.autograd.grad(torchattn_ops.sage(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        first.sum().backward()


def test_explain_tells_where_the_backward_runs(backend):
    q, k, v = qkv(1, 1, 70, 16)
    assert torchattn_ops.explain("sage", q, k, v, backend=backend.name).backward.backend == (
        backend.name
    )
    assert torchattn_ops.explain("sol", q, k, v, grouping="content").backward is None
