"""Gradients on a GPU: beside torch's fused kernels, at large sizes, and in a graph."""

import math

import pytest
import torch
from support import DEVICE, bounds, key_mask, needs_gpu, qkv, randn
from support.gradients import assert_gradients_close, check, exact, gradients, on_backend
from support.inputs import block_lists
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchattn_ops
from torchattn_ops import reference
from torchattn_ops.reference import relative_error, row_error
from torchattn_ops.sdpa import native_sdpa

pytestmark = needs_gpu
FULL, LOWER = {"precision": "full"}, {"align": "lower_right"}
QUERIES, KEYS = 1001, 1303


def fused(q, k, v, mask, is_causal=False):
    """torch's flash kernel, or with a mask its efficient one, which takes no grouped heads."""
    if mask is not None:
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        return native_sdpa(q, k, v, mask, is_causal=is_causal, enable_gqa=mask is None)


def as_mask(op, args, options):
    """Which keys each query of a dense call sees: those whose weight is not zero."""
    q, k, _, *others = args
    eye = torch.eye(k.shape[-2], device=DEVICE).expand(*k.shape[:-1], -1)
    return getattr(reference, op)(q * 0, k, eye, *others, **options) > 0


def assert_within_twice(ours, theirs, expected, theirs_expected=None):
    for at, name in enumerate("qkv"):
        for error in (relative_error, row_error):
            limit = 2 * error(theirs[at], (theirs_expected or expected)[at])
            assert math.isfinite(limit) and error(ours[at], expected[at]) <= limit, (name, error)


def grouped(dim, dtype):
    shapes = (4, QUERIES), (2, KEYS), (2, KEYS)
    return [randn(2, *shape, dim, dtype=dtype) for shape in shapes]


def empty_rows():
    mask = randn(QUERIES, KEYS) > 0
    mask[::7] = False
    return mask


CALLS = {
    "plain": lambda: ("sage", [], {}),
    "causal": lambda: ("sage", [], {"is_causal": True}),
    "padded": lambda: ("sage", [key_mask(torch.arange(KEYS) < torch.tensor([[700], [KEYS]]))], {}),
    "empty rows": lambda: ("sage", [empty_rows()], {}),
    "window": lambda: ("sage", [], {"window": (200, 30)}),
    "prefix": lambda: ("sage", [], {"is_causal": True, **LOWER}),
    "blocks": lambda: ("block_sparse", [block_lists(2, 4, 16, 5, blocks=21)], {}),
}
sizes = pytest.mark.parametrize(("dim", "dtype"), [(128, torch.bfloat16), (64, torch.float16)])


@sizes
@pytest.mark.parametrize("call", CALLS)
def test_the_error_is_within_twice_that_of_torchs_kernel(triton_backend, call, dim, dtype):
    (op, others, options), tensors = CALLS[call](), grouped(dim, dtype)
    args = *tensors, *others
    ours, grads = on_backend(triton_backend, op, args, {**FULL, **options})
    mask = None if call == "plain" else as_mask(op, args, options)
    theirs, _ = gradients(fused, (*tensors, mask), {}, grads)
    assert_within_twice(ours, theirs, exact(op, args, options, grads))


@sizes
@pytest.mark.parametrize("option", ["softcap", "attn_sink", "packed"])
def test_what_torch_lacks_is_within_twice_its_error_on_the_plain_call(
    triton_backend, option, dim, dtype
):
    tensors = [x[:1, :, :QUERIES] for x in grouped(dim, dtype)]
    causal = {"is_causal": True}
    theirs, grads = gradients(fused, (*tensors, None), causal)
    theirs_expected = exact("sage", tensors, causal, grads)
    op, args, options = "sage", tensors, {**causal, "softcap": 20.0}
    if option == "attn_sink":
        args, options = (*tensors, None, randn(4).float()), causal
    elif option == "packed":
        ends = bounds(0, 333, 400, QUERIES)
        *packed, grad = (x[0].transpose(0, 1) for x in (*tensors, *grads))
        op, args, options, grads = "sage_varlen", (*packed, ends, ends, 999, 999), causal, [grad]
    ours, _ = on_backend(triton_backend, op, args, {**FULL, **options}, grads)
    assert_within_twice(ours, theirs, exact(op, args, options, grads), theirs_expected)


@pytest.mark.parametrize("op", ["sage", "sol"])
def test_each_run_gives_the_same_bits(backend, op):
    args, options = grouped(128, torch.bfloat16), {**FULL, "tensor_layout": "HND"}
    first, grads = on_backend(backend, op, args, options)
    for _ in range(10):
        assert all(map(torch.equal, first, on_backend(backend, op, args, options, grads)[0]))


def test_more_blocks_than_one_tile_of_means(triton_backend):
    check(triton_backend, "sol", *qkv(1, 9000, 1, 128), keep=0.1)


def test_more_samples_than_a_grid_dimension_holds(triton_backend):
    args = qkv(65_536, 1, 16, 64)
    actual, grads = on_backend(triton_backend, "sage", args, FULL)
    expected = exact("sage", [x[-9:] for x in args], {}, [grads[0][-9:]])
    assert_gradients_close([x[-9:] for x in actual], expected)


@pytest.mark.parametrize("op", ["sage", "sol"])
def test_a_fused_tensor_past_32_bits_and_little_scratch(triton_backend, op):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    *args, grad = torch.randn(1, 76_000, 4, 56, 128, dtype=torch.bfloat16, device=DEVICE).unbind(2)
    options = {**FULL, "tensor_layout": "NHD"}
    options.update({"window": (300, 300)} if op == "sage" else {"keep": 0.01})
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    actual, _ = on_backend(triton_backend, op, args, options, [grad])
    assert torch.cuda.max_memory_allocated() - before < 5.2 * grad.nbytes  # four are results
    *last, grad = (x[:, :, -1:].contiguous() for x in (*args, grad))
    expected, _ = on_backend(triton_backend, op, last, options, [grad])
    assert_gradients_close([x[:, :, -1:] for x in actual], expected)


@pytest.mark.parametrize("op", ["sage", "sol"])
def test_a_graph_replays_the_backward_on_a_side_stream(op):
    q, k, v = (x.requires_grad_() for x in qkv(1, 2, 1100, 64))
    grad, stream, graph = randn(1, 2, 1100, 64), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def step():
        out = getattr(torchattn_ops, op)(q, k, v, tensor_layout="HND", backend="triton")
        return torch.autograd.grad(out, (q, k, v), grad)

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    grad *= 2
    graph.replay()
    assert all(torch.equal(a, 2 * b) for a, b in zip(captured, expected, strict=True))
    assert torchattn_ops.call_counts()[f"{op}_backward", "triton"] == 2
