"""V4.1's rows of 528 and 288 bytes, in `sparse_dsv4` and in `write_fp8_pages`."""

import math

import pytest
import torch
from support import DEVICE, assert_close, dsv4_inputs, randn
from support.rows import packed, unpacked, varied_rows

import torchattn_ops
from torchattn_ops import ArgumentError, reference
from torchattn_ops.testing import override_limits

BATCH = 5 if DEVICE.type == "cuda" else 2  # on Hopper, fewer go to the portable kernel
every_format = pytest.mark.parametrize(
    ("width", "fp8_format"), [(528, "ocp"), (528, "fnuz"), (288, "ocp")]
)


def zero_bytes(*shape):
    return torch.zeros(shape, dtype=torch.uint8, device=DEVICE)


def first(count):
    return torch.arange(count, device=DEVICE)


@pytest.mark.parametrize(
    ("width", "interleaved", "value_at", "value", "scale_at", "scale"),
    [
        (528, True, 528 + 65, 0xBC, 528 + 512 + 2, 130),  # -1.5, times 2^3
        (528, False, 512 + 65, 0xBC, 1024 + 16 + 2, 130),
        (288, True, 288 + 32, 0xD0, 288 + 256 + 4, 0x48),  # -3 in the high half, times 4
        (288, False, 256 + 32, 0xD0, 512 + 32 + 4, 0x48),
    ],
)
def test_the_reference_reads_a_page_that_is_spelt_out(
    width, interleaved, value_at, value, scale_at, scale
):
    page, expected = zero_bytes(2 * width), zero_bytes(2, 512).double()
    page[value_at], page[scale_at], expected[1, 65] = value, scale, -12
    assert torch.equal(unpacked(page.view(1, 2, width), "ocp", interleaved), expected)


@pytest.mark.parametrize(
    ("window", "cmp", "interleaved", "dtype", "splits"),
    [
        ((528,), (288,), True, torch.bfloat16, 32),
        ((8, 528), (3, 288), True, torch.float16, 1),
        ((8, 528), (3, 288), False, torch.bfloat16, 1),
        ((8, 528), (3, 528), False, torch.float16, 32),
        ((288,), (6, 584), True, torch.bfloat16, 1),
        ((8, 584), (528,), True, torch.float32, 1),
    ],
)
def test_attention_on_each_pair_of_pools(backend, window, cmp, interleaved, dtype, splits):
    inputs = dsv4_inputs(b=BATCH, h=20, d=512, n_window=70, topk=140, dtype=dtype)
    inputs[1] = packed(varied_rows(40), *window, interleaved=interleaved)
    inputs[2] = packed(varied_rows(54), *cmp, padding=32, interleaved=interleaved)
    with override_limits(dsv4_splits=splits):
        backend.check("sparse_dsv4", *inputs, interleaved=interleaved)


def test_an_fnuz_window_and_a_floating_one(backend):
    inputs = dsv4_inputs(b=BATCH, d=512, topk=40)
    inputs[2] = packed(varied_rows(50), 288)
    backend.check("sparse_dsv4", *inputs)
    inputs[1] = packed(varied_rows(40), 528, fp8_format="fnuz")
    backend.check("sparse_dsv4", *inputs, fp8_format="fnuz,ocp")


@pytest.mark.parametrize(("padding", "offset"), [(1, 0), (8, 4)])
def test_rows_at_any_address(backend, padding, offset):
    inputs = dsv4_inputs(b=BATCH, d=512, topk=40)
    inputs[1] = packed(varied_rows(40), 528, padding=padding, offset=offset)
    inputs[2] = packed(varied_rows(50), 5, 288, padding=padding, offset=offset)
    backend.check("sparse_dsv4", *inputs)


@every_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_byte_and_scale_is_read_exactly(backend, width, fp8_format, dtype):
    """With one column and q = 0, the output is the row itself."""
    nan = {"ocp": [0x7F, 0xFF], "fnuz": [0x80]}[fp8_format]
    every = first(512).to(torch.uint8)
    numbers = torch.where(torch.isin(every, every.new_tensor(nan)), 0, every)
    pool = zero_bytes(8, width)
    if width == 528:
        least, most = (11, 245) if dtype == torch.bfloat16 else (113, 134)
        scales = torch.linspace(least, most, 128).view(8, 16)
        pool[:, :512], pool[:, 512:] = numbers, scales.to(torch.uint8)
    else:
        pool[:, :256], pool[:, 256:] = every[:256] * 37, numbers[:256].view(8, 32)
    q = randn(8, 1, 2, 512, dtype=dtype) * 0
    args = q, pool, pool, None, first(8).view(8, 1, 1), 1
    out = backend("sparse_dsv4", *args, fp8_format=fp8_format)
    assert torch.equal(out[:, 0, 1].double(), unpacked(pool, fp8_format))
    for at, byte in enumerate(nan):
        pool[at, 261 + 22 * at] = byte  # of 288, a scale
    out = backend("sparse_dsv4", *args, fp8_format=fp8_format)
    assert out.isnan().all((1, 2, 3)).tolist() == [at < len(nan) for at in range(8)]


def test_dead_columns_read_nothing(backend):
    q, _, _, sink, slots, n_window = dsv4_inputs(b=BATCH, d=512, topk=40)
    pools = [zero_bytes(16, width).fill_(255) for width in (528, 288)]
    for pool in pools:
        backend("write_fp8_pages", pool, randn(512), slots.new_tensor(6))
    slots = torch.where(slots % 3 == 0, 6, torch.where(slots < 16, -1, slots)).long()
    slots[..., [1, 21]], slots[..., [2, 22]] = 2**32 + 5, -(2**63)
    backend.check("sparse_dsv4", q, *pools, sink, slots, n_window)
    backend.check("sparse_dsv4", q, pools[0][:0], pools[1][:0], sink, slots, n_window)


def test_rows_past_4_gib(backend):
    storage = zero_bytes(0)
    storage.untyped_storage().resize_(2**32 + 1024)  # which leaves it untouched
    pools = [storage.as_strided((5, n), (2**30, 1), at) for n, at in ((528, 0), (288, 528))]
    rows, (q, _, _, sink, slots, _) = varied_rows(5), dsv4_inputs(b=BATCH, d=512, topk=30)
    for pool in pools:
        backend("write_fp8_pages", pool, rows, first(5))
        assert torch.equal(pool, packed(rows, pool.shape[1]))
    backend.check("sparse_dsv4", q, *pools, sink, slots % 6, 20)


@every_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_writer_rounds_to_nearest(backend, width, fp8_format, dtype):
    rows = randn(7, 512, dtype=torch.float32)
    rows[1] *= 2.0 ** torch.randint(-22, 1, (512,), device=DEVICE)  # subnormal values
    rows[2] *= 2.0 ** (first(512) // 16 * 7 - 120)  # extreme scales
    rows[3] *= 2.0 ** (first(512) // 16 - 20)  # subnormal scales, and saturation
    rows[4] = (first(512) % 97 - 48) / 8 * 1.25  # ties of the values, and of the scales
    rows[4, ::16] = 7.5
    rows[5] = 6 * (1 + first(512) // 16 / 32)
    rows[6, :256] = 0
    rows, pool = rows.to(dtype), zero_bytes(7, width)
    backend("write_fp8_pages", pool, rows, first(7), fp8_format=fp8_format)
    assert torch.equal(unpacked(pool, fp8_format), reference.fp8_rows(rows, fp8_format, width))
    assert torch.equal(pool, packed(rows, width, fp8_format=fp8_format))


@every_format
def test_the_writer_keeps_a_bad_value_as_nan(backend, width, fp8_format):
    rows, pool = randn(1, 512), zero_bytes(1, width)
    rows[0, [3, 70, 140, 500]] = rows.new_tensor([math.nan, math.inf, -math.inf, math.nan])
    backend("write_fp8_pages", pool, rows, first(1), fp8_format=fp8_format)
    read, is_bad = unpacked(pool, fp8_format), ~rows.isfinite()
    if width == 288:
        is_bad = is_bad.view(32, 16).any(1).repeat_interleave(16)[None]
    assert torch.equal(read.isnan(), is_bad)
    expected = reference.fp8_rows(rows.nan_to_num(0, 0, 0), fp8_format, width)
    assert torch.equal(read[~is_bad], expected[~is_bad])
    assert torch.equal(pool, packed(rows, width, fp8_format=fp8_format))


@pytest.mark.parametrize("width", [528, 288])
@pytest.mark.parametrize("interleaved", [True, False])
def test_the_writer_changes_the_bytes_of_live_slots_alone(backend, width, interleaved):
    slots, rows = first(6).new_tensor([8, 4, -1, 9, 2**32 + 1, -(2**63)]), varied_rows(6)
    storage = torch.randint(256, (5, 3 * width + 7), dtype=torch.uint8, device=DEVICE)
    expected, pages = storage.clone(), storage[1:4, : 3 * width].unflatten(1, (3, width))
    backend("write_fp8_pages", pages, rows, slots, interleaved=interleaved)
    split = 512 if width == 528 else 256
    for alone, slot in zip(packed(rows[:2], width), (8, 4), strict=True):
        page, row = expected[1 + slot // 3], slot % 3
        if interleaved:
            page[row * width :][:width] = alone
        else:
            page[row * split :][:split] = alone[:split]
            page[3 * split + row * (width - split) :][: width - split] = alone[split:]
    assert torch.equal(storage, expected)


class Step(torch.nn.Module):
    """A decode step on pages that are not interleaved, with a ragged list."""

    def forward(self, q, window, cmp, row, slots, indptr):
        for pool in (window, cmp):
            torchattn_ops.write_fp8_pages(pool, row, slots[:1], interleaved=False)
        in_window = slots[:2].expand(len(q), 1, 2)
        lists = {"cmp_idxs": slots, "cmp_indptr": indptr, "interleaved": False}
        return torchattn_ops.sparse_dsv4(q, window, cmp, None, in_window, 2, **lists)


def captured(*inputs):
    Step()(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = Step()(*inputs)
    return lambda *same: graph.replay() or out


TRACERS = {
    "compile": lambda *inputs: torch.compile(
        Step(), fullgraph=True, backend="aot_eager", dynamic=True
    ),
    "export": lambda *inputs: torch.export.export(Step(), inputs).run_decompositions().module(),
    **({"graph": captured} if DEVICE.type == "cuda" else {}),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_decode_step_follows_its_inputs(tracer):
    rows, q, slots, indptr = varied_rows(8), randn(3, 1, 4, 512), first(9) % 8, first(4)
    pools = [packed(rows, 4, width, interleaved=False) for width in (528, 288)]
    inputs = q, *pools, rows[:1].clone(), slots, indptr
    step = TRACERS[tracer](*inputs)
    for offsets in ([0, 1, 1, 9], [0, 7, 8, 8]):
        indptr.copy_(indptr.new_tensor(offsets)), rows[:1].copy_(inputs[3].normal_())
        stored = [packed(rows, width) for width in (528, 288)]
        lists = slots[:2].expand(3, 1, 2), 2, None, None, slots, None, None, indptr
        assert_close(step(*inputs), reference.sparse_dsv4(q, *stored, None, *lists))


@pytest.mark.parametrize(
    ("pool", "options", "message"),
    [
        (lambda: zero_bytes(8, 528), {"interleaved": False}, r"has shape \(8, 528\)"),
        (lambda: zero_bytes(8, 1056)[:, ::2], {}, "has strides"),
        (lambda: zero_bytes(2, 4, 300)[..., :288], {}, "has strides"),
        (lambda: zero_bytes(8, 288), {"fp8_format": "fnuz"}, "always OCP"),
    ],
)
def test_wrong_pools_are_refused(pool, options, message):
    q, _, cmp, *rest = dsv4_inputs(d=512)
    with pytest.raises(ArgumentError, match=f"window_pool .*{message}"):
        torchattn_ops.sparse_dsv4(q, pool(), cmp, *rest, **options)
    with pytest.raises(ArgumentError, match=f"pages .*{message}"):
        torchattn_ops.write_fp8_pages(pool(), randn(1, 512), first(1), **options)
