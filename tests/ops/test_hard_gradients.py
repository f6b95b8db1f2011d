"""Inputs that break attention kernels, each with its right gradients."""

import math

import pytest
import torch
from support import DEVICE, bounds, key_mask, qkv, randn
from support.gradients import assert_gradients_close, check, exact, on_backend
from support.inputs import amid_nan, spread

from torchattn_ops.reference import relative_error

FULL = {"precision": "full"}
OPTIONS = {"sage": {}, "sol": {"tensor_layout": "HND"}}
both_ops = pytest.mark.parametrize("op", OPTIONS)


def inputs(op="sage", dtype=torch.bfloat16):
    """Sol needs enough blocks to replace some by their means."""
    return qkv(1, 1, 128 if op == "sage" else 260, 32, dtype=dtype)


def both(backend, op, *args, **options):
    options.update(OPTIONS[op])
    actual, grads = on_backend(backend, op, args, {**FULL, **options})
    return actual, exact(op, args, options, grads)


@both_ops
@pytest.mark.parametrize(("value", "dtype"), [(131072, torch.bfloat16), (8192, torch.float16)])
def test_constant_values_leave_q_and_k_no_gradient(backend, op, value, dtype):
    q, k, v = inputs(op, dtype)
    actual, expected = both(backend, op, q, k, v.fill_(value))
    assert_gradients_close(actual[2:], expected[2:])
    assert max(x.abs().max() for x in actual[:2]) < 1e-5 * value


@both_ops
@pytest.mark.parametrize("factor", [1e5, 1e-20])
def test_values_of_any_size(backend, op, factor):
    q, k, v = inputs(op)
    check(backend, op, q, k, v * factor, **OPTIONS[op])


@pytest.mark.parametrize("loss_scale", [2.0**-7, 2.0**14])
def test_fp16_under_a_loss_scale(backend, loss_scale):
    """Before they are normalised, the weights times such a gradient would overflow."""
    args, grads = (
        inputs(dtype=torch.float16),
        [randn(1, 1, 128, 32).half().clamp(-3, 3) * loss_scale],
    )
    args[0] /= 4
    actual, _ = on_backend(backend, "sage", args, FULL, grads)
    assert relative_error(actual[0], exact("sage", args, {}, grads)[0]) < 0.001


def test_an_overflow_in_fp16_is_not_hidden_from_the_loss_scaler(backend):
    args, grad = inputs(dtype=torch.float16), randn(1, 1, 128, 32).half()
    grad[0, 0, 3, 5] = math.inf
    assert not any(x.isfinite().all() for x in on_backend(backend, "sage", args, FULL, [grad])[0])


@both_ops
def test_zero_queries_and_a_channel_of_zeros(backend, op):
    q, k, v = inputs(op)
    v[..., 3] = 0
    assert_gradients_close(*both(backend, op, q * 0, k, v))


def test_a_scale_of_zero(backend):
    check(backend, "sage", *inputs(), scale=0.0, is_causal=True)


@both_ops
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (9, 9), (12, 65), (131, 203)])
def test_nothing_past_the_end_is_read(backend, op, queries, keys):
    lengths = queries, keys, keys, queries
    *args, grad = (amid_nan(n, 40) for n in lengths)
    actual, _ = on_backend(backend, op, args, {**FULL, **OPTIONS[op]}, [grad])
    expected = exact(op, args, OPTIONS[op], [grad])
    if keys == 1:  # one key has all the weight, whatever q and k are
        assert max(x.abs().max() for x in actual[:2]) < 1e-5
    assert_gradients_close(*(x[2:] if keys == 1 else x for x in (actual, expected)))


def test_keys_past_the_last_causal_query_may_hold_nan(backend):
    q, k, v = randn(1, 1, 70, 32), *qkv(1, 1, 200, 32)[1:]
    grads, options = [randn(1, 1, 70, 32)], {"is_causal": True}
    expected = exact("sage", (q, k, v), options, grads)
    k[:, :, 70:] = v[:, :, 70:] = math.nan
    actual, _ = on_backend(backend, "sage", (q, k, v), {**FULL, **options}, grads)
    assert_gradients_close(actual, expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_huge_equal_logits_share_the_weight(backend, sign):
    """An LSE of 4e9 has no digits left for the number of keys."""
    q, k, v = qkv(1, 1, 128, 16)
    q, k = q * 0, k * 0
    q[..., 0], k[..., 0] = 133120, sign * 133120
    actual, expected = both(backend, "sage", q, k, v.fill_(1))
    assert_gradients_close(actual[2:], expected[2:])
    assert all(x.isfinite().all() for x in actual)


def test_an_outlier_channel_of_k(backend):
    q, k, v = inputs()
    q[..., 0], k[:, :, ::2, 0], k[:, :, 1::2, 0] = 0, 200, -200
    check(backend, "sage", q, k, v)


def test_small_weights_beside_a_sink(backend):
    keys = 200_000 if DEVICE.type == "cuda" or backend.name == "torch" else 500
    q, k, v = randn(1, 1, 4, 32) * 0.1, *qkv(1, 1, keys, 32)[1:]
    q[..., 0], k[..., 0], k[:, :, 0, 0], v[:, :, 0] = 4, 0, 20, -1
    check(backend, "sage", q, k, v + 1)


@pytest.mark.parametrize("hidden", [False, -math.inf, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize("shape", [(128, 128), (1, 1, 1, 128)], ids=str)
def test_one_visible_key_gets_the_whole_gradient(backend, shape, hidden):
    mask = torch.full(shape, hidden, device=DEVICE)
    mask[..., 0] = hidden is False
    q, k, v = inputs()
    k[:, :, 1:] = v[:, :, 1:] = 1e4
    actual, expected = both(backend, "sage", q, k, v, mask)
    assert_gradients_close(actual[2:], expected[2:])
    assert max(x.abs().max() for x in actual[:2]) < 1e-4


def test_sol_under_a_mask_that_absorbs_its_logits(backend):
    mask = key_mask(torch.full([260], torch.finfo(torch.float32).min))
    actual, expected = both(backend, "sol", *inputs("sol"), mask)
    assert_gradients_close(actual[2:], expected[2:])


@pytest.mark.parametrize("sink", [100.0, math.inf])
def test_a_sink_that_takes_all_the_weight(backend, sink):
    args = *inputs(), None, torch.tensor([sink], device=DEVICE)
    actual, _ = on_backend(backend, "sage", args, FULL)
    assert max(x.abs().max() for x in actual) < 1e-15


@both_ops
def test_one_tensor_as_q_k_and_v_is_not_written(backend, op):
    x = (inputs(op)[0] * 0.3).requires_grad_()
    before, grad = x.detach().clone(), torch.randn_like(x)
    (actual,) = torch.autograd.grad(backend(op, x, x, x, **FULL, **OPTIONS[op]), x, grad)
    assert torch.equal(x, before)
    assert_gradients_close([actual], [sum(exact(op, (x, x, x), OPTIONS[op], [grad]))])


@both_ops
@pytest.mark.parametrize("place", range(4))
def test_a_nan_reaches_the_gradients_and_no_other_head(backend, op, place):
    *args, grad = tensors = [torch.cat([x, x], 1) for x in (*inputs(op), inputs(op)[0])]
    tensors[place][0, 0, 70, 3] = math.nan
    actual, _ = on_backend(backend, op, args, {**FULL, **OPTIONS[op]}, [grad])
    assert all(x[:, 0].isnan().any() for x in actual[:2])
    assert all(x[:, 1].isfinite().all() for x in actual)


@pytest.mark.parametrize("values", [(0, 500, 20), (-7, 30, 2**31 - 1), (90, 90, 3)], ids=str)
def test_bad_cu_seqlens_stay_inside_the_tensors(triton_backend, values):
    args = *qkv(100, 1, 32), bounds(*values), bounds(*values), 100, 100
    actual, _ = on_backend(triton_backend, "sage_varlen", args, FULL)
    assert all(x.isfinite().all() for x in actual)


@both_ops
def test_offsets_past_32_bits(backend, op):
    *args, grad = (spread(randn(1, 1, 3, 32), 2, 2**30) for _ in range(4))
    actual, _ = on_backend(backend, op, args, {**FULL, **OPTIONS[op]}, [grad])
    assert_gradients_close(actual, exact(op, args, OPTIONS[op], [grad]))
