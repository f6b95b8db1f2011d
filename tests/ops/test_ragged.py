"""`sparse_dsv4` with ragged (CSR) lists of slots."""

import pytest
import torch
from support import DEVICE, assert_close, dsv4_inputs, needs_gpu, randn
from support.rows import packed, ragged, varied_rows

import torchattn_ops
from torchattn_ops import ArgumentError, reference
from torchattn_ops.testing import override_limits

LENGTHS = [70, 0, 1, 64, 0, 131], [3, 0, 0, 65, 150, 32]  # in the window, and in cmp_pool


def both_ragged(d):
    """The arguments, by name, of a call with 2 x 3 queries."""
    q, window, cmp, sink, *_ = dsv4_inputs(b=2, m=3, h=3, d=d)
    given = {"q": q, "window_pool": window, "cmp_pool": cmp, "attn_sink": sink}
    given["topk_idxs"], given["window_indptr"] = ragged(LENGTHS[0])
    given["cmp_idxs"], given["cmp_indptr"] = ragged(LENGTHS[1], torch.int64)
    return given | {"n_window": len(given["topk_idxs"])}


def check(backend, given):
    out, lse = backend("sparse_dsv4_with_lse", **given)
    expected, expected_lse = reference.sparse_dsv4_with_lse(**given)
    assert_close(out, expected)
    torch.testing.assert_close(lse, expected_lse.float(), rtol=1e-5, atol=1e-5)


def test_the_reference_agrees_with_padded_lists():
    given = both_ragged(64)
    padded = given | {"window_indptr": None, "cmp_indptr": None, "n_window": 131}
    for name, lengths in zip(("topk_idxs", "cmp_idxs"), LENGTHS, strict=True):
        lists = list(given[name][3:-5].split(lengths))
        padded[name] = torch.nn.utils.rnn.pad_sequence(lists, True, -1).unflatten(0, (2, 3))
    assert torch.equal(reference.sparse_dsv4(**given), reference.sparse_dsv4(**padded))


@pytest.mark.parametrize(
    ("window", "cmp", "d", "splits"),
    [
        ("ragged", "ragged", 512, 32),
        ("ragged", "ragged", 64, 1),
        ("dense", "ragged", 512, 1),
        ("ragged", "dense", 64, 32),
        ("ragged", "absent", 512, 1),
        ("absent", "ragged", 64, 32),
    ],
)
def test_each_list_is_ragged_dense_or_absent(backend, window, cmp, d, splits):
    given, slots = both_ragged(d), dsv4_inputs(b=2, m=3)[4]
    counts = slots[..., 0] + 10
    if window != "ragged":
        width = 70 if window == "dense" else 0
        given.update(topk_idxs=slots[..., :width], n_window=width, window_indptr=None)
        given.update(window_counts=counts)
    if cmp != "ragged":
        given.update(cmp_idxs=None, cmp_indptr=None)
    if cmp == "dense":
        given.update(cmp_idxs=slots, cmp_counts=counts)
    with override_limits(dsv4_splits=splits):
        check(backend, given)


@pytest.mark.parametrize("widths", [(584, 584), (528, 288)])
def test_ragged_lists_of_quantised_rows(backend, widths):
    given = both_ragged(512)
    for name, width in zip(("window_pool", "cmp_pool"), widths, strict=True):
        given[name] = packed(varied_rows(48), 4, width)
    for name in ("cmp_idxs", "window_indptr"):  # strided
        given[name] = given[name].repeat_interleave(2)[::2]
    check(backend, given)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("d", [64, 512])
def test_offsets_are_clamped(backend, dtype, d):
    given, limits = both_ragged(d), torch.iinfo(dtype)
    wild = limits.max // 2 + 4  # 3 in its low 32 bits
    window, cmp = [limits.min, -7, 9, 9, wild, limits.max, limits.min], [90, 99, 5, 0, 20, 0, 0]
    given["window_indptr"] = torch.tensor(window, dtype=dtype, device=DEVICE)
    given["cmp_indptr"] = torch.tensor(cmp, dtype=dtype, device=DEVICE)
    check(backend, given)
    given.update(cmp_idxs=given["cmp_idxs"][:0])
    check(backend, given)


def test_one_long_list_in_several_slices(monkeypatch):
    """The torch backend then rescales what it has for a query."""
    monkeypatch.setattr("torchattn_ops.common.chunks.budget", lambda device: 2 * 64 * 64)
    given = both_ragged(64)
    given["q"] *= 8
    out = torchattn_ops.sparse_dsv4(**given, backend="torch")
    assert_close(out, reference.sparse_dsv4(**given))


@needs_gpu
def test_the_torch_backend_gives_the_same_bits_in_a_graph():
    given = both_ragged(512) | {"backend": "torch"}
    expected = torchattn_ops.sparse_dsv4(**given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = torchattn_ops.sparse_dsv4(**given)
    for _ in range(20):
        graph.replay()
        assert torch.equal(out, expected)


def test_opcheck():
    given = both_ragged(512)
    given["cmp_pool"] = packed(varied_rows(48), 4, 288, interleaved=False)
    op = torch.ops.rocmattn.sparse_dsv4_with_lse
    torch.library.opcheck(op, (), given | {"interleaved": False})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: {"cmp_idxs": None}, "cmp_indptr has offsets into cmp_idxs"),
        (lambda given: {"cmp_indptr": None}, "cmp_idxs must be 3-D.*1-D with cmp_indptr"),
        (lambda given: {"cmp_idxs": given["cmp_idxs"][None]}, "cmp_idxs must be 1-D"),
        (lambda given: {"cmp_indptr": given["cmp_indptr"][1:]}, "must have b . m . 1 = 7 offsets"),
        (lambda given: {"window_indptr": randn(7)}, "window_indptr must have dtype"),
        (lambda given: {"n_window": 3}, "with cmp_idxs, all 274 columns"),
        (lambda given: {"window_counts": randn(2, 3).int()}, "leave window_counts out"),
        (
            lambda given: {"cmp_idxs": None, "cmp_indptr": None, "n_window": 3},
            "with window_indptr, all 274 columns",
        ),
        (
            lambda given: {"cmp_idxs": None, "cmp_indptr": None, "cmp_counts": randn(2, 3).int()},
            "cmp_counts needs the cmp_idxs",
        ),
    ],
)
def test_wrong_lists_are_refused(change, message):
    given = both_ragged(64)
    with pytest.raises(ArgumentError, match=message):
        torchattn_ops.sparse_dsv4(**given | change(given))
