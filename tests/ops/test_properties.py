"""Seeded random calls against float64. TORCHATTN_OPS_EXAMPLES sets how many each test makes."""

import os

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support import DEVICE, PRECISIONS, bounds, randn

from torchattn_ops import reference
from torchattn_ops.core.strides import output_strides
from torchattn_ops.core.target import target_of
from torchattn_ops.reference import TOLERANCE

quick = settings(
    max_examples=int(os.environ.get("TORCHATTN_OPS_EXAMPLES", "8")),
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # shrinking would compile a kernel for each attempt
    suppress_health_check=list(HealthCheck),
)
DTYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
DIMS = st.sampled_from([16, 40, 64, 128])
SCALES = st.sampled_from([None, 0.02, -0.08])
LENGTHS = st.integers(1, 1500 if DEVICE.type == "cuda" else 200)


def seed(draw):
    torch.manual_seed(draw(st.integers(0, 2**32)))


def laid_out(draw, values):
    """The same values in a buffer of NaN, in another order in memory and perhaps with gaps."""
    outer = draw(st.permutations(range(values.ndim - 1)))
    last = draw(st.sampled_from([values.ndim - 1] * 5 + [0]))
    order = [*outer[:last], values.ndim - 1, *outer[last:]]
    gap = draw(st.sampled_from([0, 0, 16, 3]))
    *sizes, inner = (values.shape[dim] for dim in order)
    buffer = values.new_full((*sizes, inner + gap), torch.nan)[..., gap:]
    return buffer.permute([order.index(dim) for dim in range(values.ndim)]).copy_(values)


def draw_qkv(draw, batch, queries, keys):
    """[B, H, T, D] tensors whose ranges vary while the logits stay moderate."""
    dtype, dim, kv_heads = draw(DTYPES), draw(DIMS), draw(st.integers(1, 2))
    heads, dim_v = kv_heads * draw(st.integers(1, 2)), draw(st.just(dim) | DIMS)
    powers = st.integers(-6, 6) if dtype == torch.float16 else st.integers(-30, 30)
    tilt, size, offset = 2.0 ** draw(powers), 2.0 ** draw(powers), draw(st.sampled_from([0, 5]))
    q = randn(batch, heads, queries, dim, dtype=dtype) * tilt
    k = (randn(batch, kv_heads, keys, dim, dtype=dtype) + offset) / tilt
    v = (randn(batch, kv_heads, keys, dim_v, dtype=dtype) + offset) * size
    return [laid_out(draw, x) for x in (q, k, v)]


def draw_precision(draw, backend):
    no_fp8 = backend.name == "triton" and target_of(DEVICE).fp8 is None
    return draw(st.sampled_from([x for x in PRECISIONS if not (no_fp8 and x == "int8_fp8")]))


def check(backend, op, *args, precision=None, **kwargs):
    before = [x.clone() for x in args[:3]]
    out = backend(op, *args, **kwargs, **({"precision": precision} if precision else {}))
    assert all(map(torch.equal, args[:3], before))
    expected = getattr(reference, op)(*args, **kwargs)
    assert (out.shape, out.dtype) == (expected.shape, args[0].dtype)
    # The limits hold for averages over many rows. With few, one row's luck counts.
    luck = 1 + 2 / expected[..., 0].count_nonzero().clamp_min(1).item() ** 0.5
    assert reference.relative_error(out, expected) <= TOLERANCE[precision or "full"] * luck
    assert reference.row_error(out, expected) <= reference.ROW_TOLERANCE[precision or "full"]


@quick
@given(st.data())
def test_sage(backend, data):
    draw = data.draw
    seed(draw)
    tensors = draw_qkv(draw, draw(st.integers(1, 2)), draw(LENGTHS), draw(LENGTHS))
    full = (*tensors[0].shape[:3], tensors[1].shape[2])
    mask, kind = None, draw(st.sampled_from([None, None, "bool", "additive"]))
    if kind:
        mask = randn(*(size if draw(st.booleans()) else 1 for size in full), dtype=torch.float32)
        mask = mask > -0.5 if kind == "bool" else mask.masked_fill(mask < -0.5, -torch.inf)
    layout = draw(st.sampled_from(["HND", "NHD"]))
    tensors = [x if layout == "HND" else x.transpose(1, 2) for x in tensors]
    options = {"is_causal": draw(st.booleans()), "scale": draw(SCALES), "tensor_layout": layout}
    check(backend, "sage", *tensors, mask, **options, precision=draw_precision(draw, backend))


@quick
@given(st.data())
def test_sage_varlen(backend, data):
    draw = data.draw
    seed(draw)
    totals, sequences = (draw(LENGTHS), draw(LENGTHS)), draw(st.integers(1, 3))
    cuts = [sorted(draw(st.integers(0, total)) for _ in range(sequences - 1)) for total in totals]
    packing = [bounds(0, *cut, total) for cut, total in zip(cuts, totals, strict=True)]
    tensors = [x[0].transpose(0, 1) for x in draw_qkv(draw, 1, *totals)]
    options = {"is_causal": draw(st.booleans()), "scale": draw(SCALES)}
    precision = draw_precision(draw, backend)
    check(backend, "sage_varlen", *tensors, *packing, *totals, **options, precision=precision)


@quick
@given(st.data())
def test_sol(backend, data):
    draw = data.draw
    seed(draw)
    tokens = draw(LENGTHS) + draw(st.sampled_from([0, 150]))
    sink_tokens = draw(st.just(0) | st.integers(0, min(tokens, 100)))
    check(
        backend,
        "sol",
        *draw_qkv(draw, 1, tokens, tokens),
        tensor_layout="HND",
        scale=draw(SCALES),
        tau=draw(st.sampled_from([0.1, 1.0, 3.0])),
        thresh_type=draw(st.sampled_from(["diag", "exact"])),
        sink_tokens=sink_tokens,
        sink_start=draw(st.none() | st.integers(0, tokens - sink_tokens)),
        exact_sink_queries=draw(st.booleans()),
        precision=draw_precision(draw, backend),
    )


@quick
@given(st.data())
def test_sparse_dsv4(backend, data):
    draw = data.draw
    seed(draw)
    b, m = draw(st.integers(1, 2)), draw(st.integers(1, 80 if DEVICE.type == "cuda" else 3))
    h = draw(st.integers(1, 70 if DEVICE.type == "cuda" else 18))
    d, topk = draw(st.just(512) | DIMS), draw(st.integers(1, 150))
    dtype, index = draw(DTYPES), draw(st.sampled_from([torch.int32, torch.int64]))
    shapes = ((b, m, h, d), (draw(st.integers(1, 60)), d), (draw(st.integers(1, 60)), d))
    slots = torch.randint(-5, 65, (b, m, topk), dtype=index).to(DEVICE)
    counts = torch.randint(-3, topk + 3, (b, m), dtype=index).to(DEVICE)
    tensors = [laid_out(draw, randn(*shape, dtype=dtype)) for shape in shapes]
    sink, n_window, scale = randn(h, dtype=torch.float32), draw(st.integers(0, topk)), draw(SCALES)
    counts = counts if draw(st.booleans()) else None
    check(backend, "sparse_dsv4", *tensors, sink, slots, n_window, scale, counts)


@settings(quick, max_examples=300)
@given(
    st.lists(st.integers(0, 3), min_size=4, max_size=4),
    st.sampled_from([(0, 1, 2, 3), (0, 2, 1, 3)]),
    st.data(),
)
def test_the_real_and_the_fake_kernel_lay_the_output_out_alike(sizes, order, data):
    """Plain sizes take a short cut that symbolic ones cannot."""

    class Symbolic(int):
        def __radd__(self, other):
            return Symbolic(other + int(self))

    q, channels = torch.empty(sizes).permute(order), data.draw(st.integers(0, 3))
    plain = output_strides(q.shape, q.stride(), channels)
    assert plain == output_strides(q.shape, q.stride(), Symbolic(channels))
