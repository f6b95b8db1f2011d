import importlib
import importlib.metadata
import sys

import pytest
import torch
from support import DEVICE, assert_close, randn, run_python
from support.hosts import ops_run
from support.rows import packed, unpacked, varied_rows
from torch.utils._python_dispatch import TorchDispatchMode

import torchattn_ops
from torchattn_ops import ArgumentError, FallbackWarning
from torchattn_ops.integrations import install_stand_ins
from torchattn_ops.integrations.stand_ins import packages

DTYPES = {"ocp": torch.float8_e4m3fn, "fnuz": torch.float8_e4m3fnuz}


@pytest.fixture
def flash_mla(monkeypatch):
    """The stand-in, as it is where FlashMLA is not installed."""
    monkeypatch.setattr(packages, "find_real", lambda name: None)
    with install_stand_ins():
        yield importlib.import_module("flash_mla")


def cache(pages, page_size, fp8_format="ocp"):
    """Random bytes in FlashMLA's layout, with pages padded apart, and the rows that they mean."""
    values = torch.randn(pages, page_size, 7, 64).to(DTYPES[fp8_format])
    rope = torch.randn(pages, page_size, 64).bfloat16()
    scales = torch.randint(125, 129, (pages, page_size, 8), dtype=torch.uint8)
    data = torch.cat([values.view(torch.uint8).flatten(2), rope.view(torch.uint8)], 2)
    padding = torch.zeros(pages, -page_size * 584 % 576, dtype=torch.uint8)
    stored = torch.cat([data.flatten(1), scales.flatten(1), padding], 1).to(DEVICE)
    scaled = values.double() * 2 ** (scales[..., :7, None].double() - 127)
    rows = torch.cat([scaled.flatten(2), rope.double()], 2).flatten(0, 1).to(DEVICE)
    return stored[:, : page_size * 584].view(pages, page_size, 1, 584), rows


def integers(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.int32).to(DEVICE)


def lengths(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def definition(q, scale, sink, *lists):
    """Output, largest logit and LSE. A list is (rows, indices [b, s_q, n], lengths [b])."""
    keys, live = [], []
    for rows, indices, length in lists:
        in_length = torch.arange(indices.shape[2], device=DEVICE) < length[:, None, None]
        live.append((indices >= 0) & (indices < len(rows)) & in_length)
        keys.append(rows.double()[indices.clamp(0, len(rows) - 1)])
    keys, live = torch.cat(keys, 2), torch.cat(live, 2)
    logits = (q.double() @ keys.mT * scale).masked_fill(~live[:, :, None], -torch.inf)
    lse = logits.logsumexp(3)
    out = (logits - lse.logaddexp(sink.double())[..., None]).exp() @ keys
    return out, logits.amax(3), lse.masked_fill(lse == -torch.inf, torch.inf)


def assert_same_logits(actual, expected):
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-3)


def decode_call(fp8_format="ocp"):
    """SGLang's keywords, and the definition's result. The last request has no live index."""
    (window, rows), (extra, extra_rows) = cache(3, 16, fp8_format), cache(9, 2, fp8_format)
    call = {
        "q": randn(3, 2, 6, 512), "k_cache": window, "head_dim_v": 512, "block_table": None,
        "cache_seqlens": None, "tile_scheduler_metadata": None, "softmax_scale": 0.06,
        "is_fp8_kvcache": True, "indices": integers(-3, 48, 3, 2, 20),
        "topk_length": lengths(20, 7, 0), "attn_sink": randn(6, dtype=torch.float32) + 3,
        "extra_k_cache": extra, "extra_indices_in_kvcache": integers(-3, 18, 3, 2, 12),
        "extra_topk_length": lengths(5, 12, 0),
    }  # fmt: skip
    out, _, lse = definition(
        call["q"], 0.06, call["attn_sink"], (rows, call["indices"], call["topk_length"]),
        (extra_rows, call["extra_indices_in_kvcache"], call["extra_topk_length"]),
    )  # fmt: skip
    return call, out, lse.transpose(1, 2)


def v41_call():
    """`decode_call` with a window of 528 bytes and an extra cache of 288, and its output."""
    call, lists = decode_call()[0], []
    for name, indices, length, shape in [
        ("k_cache", "indices", "topk_length", (16, 528)),
        ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length", (2, 288)),
    ]:
        pages = packed(varied_rows(48), *shape)
        call[name] = pages[:, :, None]
        lists.append((unpacked(pages), call[indices], call[length]))
    return call, definition(call["q"], 0.06, call["attn_sink"], *lists)[0]


def prefill_call():
    return {
        "q": randn(4, 6, 512), "kv": randn(30, 1, 512), "indices": integers(-3, 35, 4, 1, 20),
        "sm_scale": 0.06, "attn_sink": randn(6, dtype=torch.float32) + 3,
        "topk_length": lengths(20, 3, 11, 0),
    }  # fmt: skip


@pytest.mark.parametrize("fp8_format", DTYPES)
def test_decode(flash_mla, backend, monkeypatch, fp8_format):
    monkeypatch.setenv("TORCHATTN_OPS_BACKEND", backend.name)
    call, expected, expected_lse = decode_call(fp8_format)
    call["tile_scheduler_metadata"], call["num_splits"] = flash_mla.get_mla_metadata()
    for name in ("k_cache", "extra_k_cache"):
        call[name] = call[name].view(DTYPES[fp8_format])
    out, lse = flash_mla.flash_mla_with_kvcache(**call)
    assert torchattn_ops.call_counts() == {("sparse_dsv4_with_lse", backend.name): 1}
    assert_close(out, expected)
    assert_same_logits(lse, expected_lse)
    assert not out[2].any() and lse[2].isposinf().all()


def test_decode_on_v41_rows(flash_mla, backend, monkeypatch):
    monkeypatch.setenv("TORCHATTN_OPS_BACKEND", backend.name)
    call, expected = v41_call()
    assert_close(flash_mla.flash_mla_with_kvcache(**call)[0], expected)
    assert torchattn_ops.call_counts() == {("sparse_dsv4_with_lse", backend.name): 1}
    with pytest.raises(ArgumentError, match="use_legacy"):
        flash_mla.flash_mla_with_kvcache(**call, use_legacy=True)


def test_prefill(flash_mla, backend, monkeypatch):
    monkeypatch.setenv("TORCHATTN_OPS_BACKEND", backend.name)
    call = prefill_call()
    out, largest, lse = flash_mla.flash_mla_sparse_fwd(**call)
    assert torchattn_ops.call_counts() == {("sparse_dsv4_with_lse", backend.name): 1}
    listed = call["kv"][:, 0], call["indices"], call["topk_length"]
    expected = definition(call["q"][:, None], 0.06, call["attn_sink"], listed)
    assert_close(out, expected[0][:, 0])
    assert_same_logits(largest, expected[1][:, 0])
    assert_same_logits(lse, expected[2][:, 0])
    assert not out[3].any() and largest[3].isneginf().all() and lse[3].isposinf().all()


@pytest.mark.parametrize("is_fp8", [True, False])
def test_one_cache_with_every_default(flash_mla, is_fp8):
    (pages, rows), q, indices = cache(3, 16), randn(2, 1, 3, 512), integers(-3, 48, 2, 1, 20)
    if not is_fp8:
        pages = rows.bfloat16().view(3, 16, 1, 512)
    out, _ = flash_mla.flash_mla_with_kvcache(
        q, pages, None, None, 512, flash_mla.FlashMLASchedMeta(), indices=indices
    )
    no_sink = torch.tensor(-torch.inf, device=DEVICE)
    assert_close(out, definition(q, 512**-0.5, no_sink, (rows, indices, lengths(20, 20)))[0])


def test_plain_bytes_are_ocp_unless_the_chip_leaves_a_doubt(flash_mla, monkeypatch):
    monkeypatch.setenv("TORCHATTN_OPS_BACKEND", "torch")
    call, expected, _ = decode_call()
    with torchattn_ops.testing.assume_target("gfx950"):
        assert_close(flash_mla.flash_mla_with_kvcache(**call)[0], expected)
    with torchattn_ops.testing.assume_target("gfx942"), pytest.raises(ArgumentError, match="view"):
        flash_mla.flash_mla_with_kvcache(**call)


def test_each_cache_has_its_own_format(flash_mla):
    (window, window_rows), (extra, extra_rows) = cache(3, 16, "fnuz"), cache(3, 16, "ocp")
    q, indices = randn(2, 1, 3, 512), integers(-3, 48, 2, 1, 20)
    out, _ = flash_mla.flash_mla_with_kvcache(
        q, window.view(DTYPES["fnuz"]), None, None, 512, None, is_fp8_kvcache=True, indices=indices,
        extra_k_cache=extra.view(DTYPES["ocp"]), extra_indices_in_kvcache=indices,
    )  # fmt: skip
    lists = [(rows, indices, lengths(20, 20)) for rows in (window_rows, extra_rows)]
    assert_close(out, definition(q, 512**-0.5, q.new_full([3], -torch.inf), *lists)[0])


def test_out_is_filled_as_vllm_expects(flash_mla):
    from flash_mla.flash_mla_interface import flash_mla_sparse_fwd, flash_mla_with_kvcache

    for function, call in [
        (flash_mla_with_kvcache, decode_call()[0] | {"enable_batch_invariant": False}),
        (flash_mla_sparse_fwd, prefill_call()),
    ]:
        out = torch.empty_like(call["q"])
        assert function(**call, out=out)[0] is out
        assert torch.equal(out, function(**call)[0])


def test_only_views_surround_the_op(flash_mla):
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view:
                others.append(str(op))
            return op(*args, **(kwargs or {}))

    others, decode, prefill = [], decode_call()[0], prefill_call()
    with Record():
        flash_mla.flash_mla_with_kvcache(**decode)
        flash_mla.flash_mla_sparse_fwd(**prefill)
    assert others == ["rocmattn._flash_mla.default"] * 2


@pytest.mark.parametrize("make_call", [decode_call, v41_call])
def test_fullgraph(flash_mla, make_call):
    call, expected, *_ = make_call()
    compiled = torch.compile(flash_mla.flash_mla_with_kvcache, backend="aot_eager", fullgraph=True)
    assert_close(compiled(**call)[0], expected)
    assert ops_run() == {"sparse_dsv4_with_lse": 1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": None}, "not dense decode"),
        ({"q": torch.zeros(3, 2, 6, 576)}, "576 channels in 656 bytes"),
        ({"descale_k": torch.ones(1)}, "not the argument descale_k"),
        ({"enable_batch_invariant": True}, "not the argument enable_batch_invariant"),
        ({"k_cache": torch.zeros(3, 16, 1, 656, dtype=torch.uint8)}, "k_cache is .* 448 e4m3"),
        ({"extra_k_cache": torch.zeros(3, 16, 1, 584)}, "extra_k_cache is .* 448 e4m3"),
        ({"k_cache": torch.zeros(3, 16, 1, 512).bfloat16()}, "is_fp8_kvcache=False"),
        ({"causal": True}, "causal must be False"),
        ({"extra_k_cache": None}, "together"),
        ({"topk_length": torch.zeros(3, 2).int()}, r"topk_length must be \[b\] = \[3\]"),
        ({"topk_length": 3}, "topk_length must be a tensor of int32"),
        ({"indices": torch.zeros(3, 20).int()}, r"indices must be \[b, s_q, topk\]"),
        ({"out": torch.zeros(3, 2, 1, 512)}, "out must be like q"),
    ],
)
def test_decode_says_what_it_cannot_serve(flash_mla, change, message):
    with torchattn_ops.testing.assume_target("sm90"), pytest.raises(ArgumentError, match=message):
        flash_mla.flash_mla_with_kvcache(**decode_call()[0] | change)
    assert not ops_run()


def test_options_of_flash_mlas_forks_are_accepted_when_off(flash_mla):
    prefill, call = flash_mla.flash_mla_sparse_fwd, prefill_call()
    assert torch.equal(prefill(**call, indexer_topk=0, use_legacy=False)[0], prefill(**call)[0])
    with pytest.raises(ArgumentError, match="indexer_topk"):
        prefill(**call, indexer_topk=512)


def test_the_other_functions_say_what_they_cannot_serve(flash_mla):
    for change, message in [({"d_v": 448}, "values of 448"), ({"kv": randn(9, 2, 512)}, "kv must")]:
        with pytest.raises(ArgumentError, match=message):
            flash_mla.flash_mla_sparse_fwd(**prefill_call() | change)
    for form in ("", "_qkvpacked", "_kvpacked"):
        with pytest.raises(ArgumentError, match=f"not flash_attn_varlen{form}_func"):
            getattr(flash_mla, f"flash_attn_varlen{form}_func")()


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package that is laid out, and imports itself, as FlashMLA does."""
    package, metadata = tmp_path / "flash_mla", tmp_path / "flash_mla-7.dist-info"
    package.mkdir(), metadata.mkdir()
    (metadata / "METADATA").write_text("Name: flash_mla\nVersion: 7\n")
    (package / "__init__.py").write_text("from flash_mla.flash_mla_interface import *")
    (package / "cuda.py").write_text("def run(*args, **kwargs): return 'real', args, kwargs")
    (package / "flash_mla_interface.py").write_text(
        "import flash_mla.cuda as cuda\n"
        "flash_mla_with_kvcache = flash_mla_sparse_fwd = get_mla_metadata = cuda.run"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield package
    for name in [name for name in sys.modules if name.partition(".")[0] == "flash_mla"]:
        del sys.modules[name]


@pytest.mark.parametrize("is_imported", [False, True])
def test_an_installed_package_gets_the_calls_that_the_op_cannot_serve(installed, is_imported):
    if is_imported:
        importlib.import_module("flash_mla")
    call, expected, _ = decode_call()
    with install_stand_ins():
        interface = importlib.import_module("flash_mla.flash_mla_interface")
        package = sys.modules["flash_mla"]
        assert importlib.metadata.version("flash_mla") == "7"
        assert package.get_mla_metadata()[0] == "real"
        for module in (package, interface):
            assert_close(module.flash_mla_with_kvcache(**call)[0], expected)
        with pytest.warns(FallbackWarning, match="installed flash_mla.* dense decode"):
            assert package.flash_mla_with_kvcache(*"abcdef") == ("real", (*"abcdef",), {})
        with pytest.warns(FallbackWarning, match="the argument use_legacy"):
            assert package.flash_mla_sparse_fwd(**prefill_call(), use_legacy=True)[0] == "real"
        with pytest.warns(FallbackWarning, match="topk_length must be"):
            package.flash_mla_sparse_fwd(**prefill_call() | {"topk_length": lengths(1)})
        compiled = torch.compile(package.flash_mla_sparse_fwd, backend="eager", fullgraph=True)
        with pytest.warns(FallbackWarning, match="the argument other"):
            assert compiled(**prefill_call(), other=1)[0] == "real"
    assert ops_run() == {"sparse_dsv4_with_lse": 2}
    assert sys.modules["flash_mla"] is package
    assert package.flash_mla_with_kvcache is interface.flash_mla_sparse_fwd is package.cuda.run


def test_an_installed_package_keeps_v41_rows_unless_the_call_names_their_layout(installed):
    call, expected = v41_call()
    with install_stand_ins():
        decode = importlib.import_module("flash_mla").flash_mla_with_kvcache
        with pytest.warns(FallbackWarning, match="installed FlashMLA's release"):
            assert decode(**call)[0] == "real"
        assert_close(decode(**call, use_legacy=False)[0], expected)


@pytest.mark.slow
def test_a_package_beside_the_program_is_shared_too(installed):
    (program := installed.parent / "main.py").write_text(
        "import flash_mla, torch\n"
        "q, slots = torch.randn(2, 1, 512), torch.zeros(2, 1, 3).int()\n"
        "print(type(flash_mla.flash_mla_sparse_fwd(q, q, slots, 0.1)[0]).__name__)"
    )
    assert run_python("-m", "torchattn_ops", "run", program).stdout == "Tensor\n"


def test_an_installed_package_that_cannot_be_imported_is_replaced(installed):
    (installed / "cuda.py").write_text("raise ImportError('no libcudart')")
    with install_stand_ins(), pytest.warns(FallbackWarning, match="no libcudart"):
        importlib.import_module("flash_mla.flash_mla_interface").flash_mla_sparse_fwd(
            **prefill_call()
        )
        with pytest.raises(ArgumentError, match="installed FlashMLA's release"):
            sys.modules["flash_mla"].flash_mla_with_kvcache(**v41_call()[0])
    assert ops_run() == {"sparse_dsv4_with_lse": 1}
    assert "flash_mla" not in sys.modules


def test_the_stand_in_can_be_left_out(installed, monkeypatch):
    monkeypatch.setenv("TORCHATTN_OPS_NO_STAND_IN", "sol_attn,flash_mla")
    with install_stand_ins():
        assert importlib.import_module("flash_mla").flash_mla_sparse_fwd()[0] == "real"
        assert "sageattention" in sys.modules and "sol_attn" not in sys.modules
    monkeypatch.setenv("TORCHATTN_OPS_NO_STAND_IN", "flashmla")
    with pytest.raises(ArgumentError, match=r"TORCHATTN_OPS_NO_STAND_IN .* got 'flashmla'"):
        install_stand_ins()
