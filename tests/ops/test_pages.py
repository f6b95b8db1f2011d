"""Paged pools, floating and FP8, and the op that writes FP8 pages."""

import math

import pytest
import torch
from support import DEVICE, dsv4_inputs, fp8_pages, randn
from support.inputs import varied
from support.op_checks import Step, decode
from support.rows import unpacked

import torchattn_ops
from torchattn_ops import ArgumentError, reference
from torchattn_ops.ops.dsv4.pages import FP8_FORMATS
from torchattn_ops.reference import relative_error
from torchattn_ops.testing import override_limits

every_format = pytest.mark.parametrize("fp8_format", FP8_FORMATS)
SM90_BATCH = 5 if DEVICE.type == "cuda" else 2  # on Hopper, fewer go to the portable kernel


def test_the_reference_reads_a_page_that_is_spelt_out():
    page = torch.zeros(2 * 584, dtype=torch.uint8, device=DEVICE)
    page[576 + 65] = 0xBC  # row 1, channel 65: -1.5 in OCP
    page[2 * 576 + 8 + 1] = 130  # its scale, 8
    page[576 + 448 + 3] = 0x40  # the high byte of channel 449: 2.0
    expected = torch.zeros(2, 512, dtype=torch.float64, device=DEVICE)
    expected[1, 65], expected[1, 449] = -12, 2
    assert torch.equal(unpacked(page.view(1, 2, 584)), expected)
    expected[1, 65] = -6
    assert torch.equal(unpacked(page.view(1, 2, 584), "fnuz"), expected)


@pytest.mark.parametrize("fp8_format", [*FP8_FORMATS, "fnuz,ocp"])
@pytest.mark.parametrize("splits", [1, 32])
def test_attention_on_fp8_pages(backend, fp8_format, splits):
    inputs = dsv4_inputs(b=SM90_BATCH, h=20, d=512, n_window=70, topk=150)
    inputs[1] = fp8_pages(varied(40), page_size=8, fp8_format=fp8_format.split(",")[0])
    inputs[2] = fp8_pages(varied(51), page_size=3, padding=40, fp8_format=fp8_format.split(",")[-1])
    with override_limits(dsv4_splits=splits):
        backend.check("sparse_dsv4", *inputs, fp8_format=fp8_format)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("fp8", [1, 2])
def test_one_pool_is_fp8_and_the_other_floating(backend, dtype, fp8):
    inputs = dsv4_inputs(b=SM90_BATCH, d=512, topk=40, dtype=dtype)
    inputs[fp8] = fp8_pages(varied(40), page_size=4)
    backend.check("sparse_dsv4", *inputs)


@pytest.mark.parametrize(("padding", "offset"), [(0, 0), (1, 0), (8, 1), (2, 6)])
def test_fp8_pages_at_any_address(backend, padding, offset):
    inputs = dsv4_inputs(b=SM90_BATCH, d=512, topk=40)
    inputs[1] = inputs[2] = fp8_pages(varied(45), page_size=5, padding=padding, offset=offset)
    backend.check("sparse_dsv4", *inputs)


@pytest.mark.parametrize("d", [40, 512])
def test_floating_pages(backend, d):
    inputs = dsv4_inputs(b=SM90_BATCH, d=d)
    inputs[1], inputs[2] = randn(5, 11, d)[:, 2:10], randn(7, 7, d).transpose(0, 1)
    backend.check("sparse_dsv4", *inputs)
    inputs[1], inputs[2] = randn(5, 8, d), randn(50, 2, d)[:, :1]
    backend.check("sparse_dsv4", *inputs)


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
@pytest.mark.parametrize("fp8", [False, True])
def test_pages_without_rows(backend, shape, fp8):
    inputs = dsv4_inputs(b=SM90_BATCH, d=512, topk=40)
    inputs[1] = randn(*shape, 584).to(torch.uint8) if fp8 else randn(*shape, 512)
    backend.check("sparse_dsv4", *inputs)


@every_format
def test_every_byte_and_scale_is_read_exactly(backend, fp8_format):
    """With one column and q = 0, the output is the row itself."""
    scales = [11, 60, 120, 127, 128, 135, 143, 200, 245]
    pages = torch.zeros(len(scales), 1, 584, dtype=torch.uint8, device=DEVICE)
    nan = {"ocp": [0x7F, 0xFF], "fnuz": [0x80]}[fp8_format]
    pages[:, 0, :448] = torch.tensor([n % 256 * (n % 256 not in nan) for n in range(448)])
    pages[:, 0, 448:576] = randn(64).view(torch.uint8)
    pages[:, 0, 576:] = torch.tensor(scales)[:, None]
    pages[:, 0, 583] = 255  # unused
    pages = torch.nn.functional.pad(pages, (0, 8))[..., :584]
    q, slots = randn(len(scales), 1, 2, 512) * 0, torch.arange(len(scales), device=DEVICE)
    args = q, pages, pages, None, slots.view(-1, 1, 1), 1
    out = backend("sparse_dsv4", *args, fp8_format=fp8_format)
    assert torch.equal(out[:, 0, 1].double(), unpacked(pages, fp8_format))
    for at, byte in enumerate(nan):
        pages[at, 0, 70 + at] = byte
    out = backend("sparse_dsv4", *args, fp8_format=fp8_format)
    assert out.isnan().all((1, 2, 3)).tolist() == [at < len(nan) for at in range(len(scales))]


def test_dead_columns_read_nothing_of_fp8_pages(backend):
    q, _, _, sink, slots, n_window = dsv4_inputs(b=SM90_BATCH, d=512)
    pages = torch.full((4, 4, 584), 255, dtype=torch.uint8, device=DEVICE)
    backend("write_fp8_pages", pages, randn(512), slots.new_tensor(6))
    slots = torch.where(slots % 3 == 0, 6, torch.where(slots < 16, -1, slots))
    slots[..., -1] = 5
    counts = slots.new_full(q.shape[:2], slots.shape[2] - n_window - 1)
    backend.check("sparse_dsv4", q, pages, pages, sink, slots, n_window, None, counts)


def test_fp8_pages_past_4_gib(backend):
    storage = torch.empty(0, dtype=torch.uint8, device=DEVICE)
    storage.untyped_storage().resize_(2**32 + 2 * 584)  # which leaves it untouched
    pages = storage.as_strided((3, 2, 584), (2**31, 584, 1))
    rows, inputs = varied(6), dsv4_inputs(b=SM90_BATCH, d=512, topk=30)
    backend("write_fp8_pages", pages, rows, torch.arange(6, device=DEVICE))
    assert torch.equal(pages, fp8_pages(rows, page_size=2))
    backend.check("sparse_dsv4", inputs[0], pages, pages, inputs[3], inputs[4] % 7, 20)


@every_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_writer_rounds_to_nearest_under_the_least_scale(backend, fp8_format, dtype):
    form, rows = FP8_FORMATS[fp8_format], randn(6, 512, dtype=torch.float32)
    rows[1] *= 2.0 ** torch.randint(-22, 1, (512,), device=DEVICE)  # subnormal values
    rows[2, :256] = torch.arange(-128, 128) / 128 * form.largest  # ties
    rows[3, :192] = torch.tensor([form.largest, form.largest + 2, 0]).repeat_interleave(64)
    rows[4:] *= torch.tensor([[1e-3], [1e3]], device=DEVICE) ** (1 if dtype == torch.half else 9)
    rows = rows.to(dtype)
    pages = torch.zeros(2, 3, 584, dtype=torch.uint8, device=DEVICE)
    backend("write_fp8_pages", pages, rows, torch.arange(6, device=DEVICE), fp8_format=fp8_format)
    read = unpacked(pages, fp8_format)
    assert torch.equal(read[:, :448], reference.fp8_rows(rows, fp8_format)[:, :448])
    assert (read[:, 448:] - rows[:, 448:].double()).abs().le(rows[:, 448:].abs() / 256).all()
    assert relative_error(read[0], rows[0]) < 0.03


@every_format
def test_the_writer_keeps_a_bad_value_to_itself(backend, fp8_format):
    rows, pages = randn(1, 512), torch.zeros(1, 1, 584, dtype=torch.uint8, device=DEVICE)
    rows[0, [3, 70, 140, 500]] = rows.new_tensor([math.nan, math.inf, -math.inf, math.nan])
    backend("write_fp8_pages", pages, rows, pages.new_zeros(1).int(), fp8_format=fp8_format)
    read = unpacked(pages, fp8_format)
    assert torch.equal(read.isnan(), ~rows.isfinite())
    assert relative_error(read.nan_to_num(0), rows.nan_to_num(0, 0, 0)) < 0.03


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("live", [[], [0], [8, 4]])
def test_the_writer_changes_the_bytes_of_live_slots_alone(backend, dtype, live):
    limits = torch.iinfo(dtype)
    slots = [-1, 9, limits.max, *live, limits.min, limits.max // 2 + 4, 10, 11, -3][:8]
    slots = torch.tensor(slots, dtype=dtype, device=DEVICE).view(2, 4)
    rows = randn(512, 4, 2).permute(2, 1, 0).requires_grad_()
    storage = torch.randint(256, (5, 3 * 584 + 7), dtype=torch.uint8, device=DEVICE)
    expected, pages = storage.clone(), storage[1:4, : 3 * 584].unflatten(1, (3, 584))
    backend("write_fp8_pages", pages, rows, slots)
    for at, slot in enumerate(live):
        alone = fp8_pages(rows.flatten(0, 1)[3 + at][None], page_size=1).flatten()
        page, row = expected[1 + slot // 3], slot % 3
        page[row * 576 :][:576], page[3 * 576 + row * 8 :][:8] = alone[:576], alone[576:]
    assert torch.equal(storage, expected)


def test_the_writer_in_several_launches(triton_backend):
    rows, pages = varied(6), torch.zeros(3, 2, 584, dtype=torch.uint8, device=DEVICE)
    with override_limits(programs=4):
        triton_backend("write_fp8_pages", pages, rows, torch.arange(6, device=DEVICE))
    assert torch.equal(pages, fp8_pages(rows, page_size=2))


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_decode_step_compiles(compiler):
    decode(lambda *inputs: torch.compile(Step(), fullgraph=True, backend=compiler, dynamic=True))
    assert sorted(torchattn_ops.call_counts().values()) == [3, 3]


def test_a_decode_step_exports():
    decode(lambda *inputs: torch.export.export(Step(), inputs).run_decompositions().module())


def test_the_writer_passes_opcheck():
    pages = fp8_pages(varied(8), page_size=2)
    args = pages, varied(3), torch.tensor([5, -1, 0], device=DEVICE)
    torch.library.opcheck(torch.ops.rocmattn.write_fp8_pages, args)


def bytes_of(*shape, dtype=torch.uint8):
    return torch.zeros(*shape, device=DEVICE).to(dtype)


@pytest.mark.parametrize(
    ("pages", "message"),
    [
        (lambda: bytes_of(2, 4, 656), r"has shape \(2, 4, 656\)"),
        (lambda: bytes_of(8, 584), r"has shape \(8, 584\)"),
        (lambda: bytes_of(2, 4, 592)[..., :584], "only that between pages is free"),
        (lambda: bytes_of(2, 4, 584, dtype=torch.float8_e4m3fn), r"\.view\(torch.uint8\)"),
        (lambda: bytes_of(2, 4, 584, dtype=torch.bfloat16), ""),
    ],
)
def test_wrong_pages_get_the_format_described(pages, message):
    q, _, pool, *rest = dsv4_inputs(d=512)
    with pytest.raises(ArgumentError, match=f"window_pool .*{message}.*448 e4m3 values"):
        torchattn_ops.sparse_dsv4(q, pages(), pool, *rest)
    with pytest.raises(ArgumentError, match=f"pages .*{message}.*448 e4m3 values"):
        torchattn_ops.write_fp8_pages(pages(), randn(1, 512), bytes_of(1).int())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"rows": randn(3, 576)}, r"rows must have 512 channels .* \(3, 512\)"),
        (lambda: {"rows": randn(2, 512)}, r"rows must have 512 channels .* \(3, 512\)"),
        (lambda: {"slots": bytes_of(3).float()}, "slots must have dtype"),
        (lambda: {"slots": bytes_of(3).int().to("meta")}, "slots is on device meta"),
        (lambda: {"pages": bytes_of(1, 4, 584).expand(2, 4, 584)}, "pages overlap"),
        (lambda: {"fp8_format": "e5m2"}, "fp8_format must be one of"),
    ],
)
def test_the_writer_checks_its_arguments(change, message):
    given = {"pages": bytes_of(2, 4, 584), "rows": randn(3, 512), "slots": bytes_of(3).int()}
    with pytest.raises(ArgumentError, match=message):
        torchattn_ops.write_fp8_pages(**given | change())
