"""On Hopper the sm90 kernels serve, and on an untested Triton release they are checked first."""

import contextlib

import pytest
import torch
from support import DEVICE, assert_close, bounds, dsv4_inputs, qkv, randn
from support.sm90 import (  # noqa: F401 (a fixture)
    dsv4_on_pages,
    dsv4_on_v41_rows,
    nothing_remembered,
    spoil,
)

import torchattn_ops
from torchattn_ops import FallbackWarning, explain, reference
from torchattn_ops.core.target import target_of
from torchattn_ops.testing import override_limits

triton = pytest.importorskip("triton")
pytestmark = [
    pytest.mark.skipif(target_of(DEVICE).family != "hopper", reason="needs a Hopper GPU"),
    pytest.mark.filterwarnings("error::torchattn_ops.FallbackWarning"),
]

CALLS = {
    "sage": lambda: ("sage", qkv(1, 2, 700, 128), {}),
    "causal": lambda: ("sage", qkv(1, 2, 700, 64), {"is_causal": True}),
    "int8": lambda: ("sage", qkv(1, 2, 700, 128), {"precision": "int8", "is_causal": True}),
    "lse": lambda: ("sage_with_lse", qkv(1, 2, 700, 96), {}),
    "varlen": lambda: ("sage_varlen", [*qkv(700, 2, 64), *[bounds(0, 99, 700)] * 2, 601, 601], {}),
    "key mask": lambda: ("sage", [*qkv(1, 2, 700, 128), randn(1, 1, 1, 700) > -2.7], {}),
    "wide": lambda: ("sage", qkv(1, 2, 700, 256), {"is_causal": True}),
    "full": lambda: ("sage", qkv(1, 2, 700, 80), {"precision": "full"}),
    "int8_int8": lambda: ("sage", qkv(1, 2, 700, 128), {"precision": "int8_int8"}),
    "sol": lambda: ("sol", qkv(1, 1500, 2, 128), {}),
    "masked sol": lambda: (
        "sol",
        [*qkv(1, 1500, 2, 128), randn(1, 1, 1, 1500) > -2],
        {"keep": 0.3},
    ),
    "block_sparse": lambda: (
        "block_sparse",
        [*qkv(1, 2, 700, 128), randn(1, 2, 11, 11).topk(5)[1]],
        {},
    ),
    "sla": lambda: ("sol", qkv(1, 900, 2, 96), {"keep": 0.4, "summaries": False}),
    "narrow blocks": lambda: (
        "block_sparse",
        [*qkv(1, 2, 700, 64), randn(1, 2, 11, 11).topk(5)[1]],
        {},
    ),
    "dsv4": lambda: ("sparse_dsv4", dsv4_inputs(b=9, h=64, d=512, topk=300), {}),
    "dsv4 on pages": lambda: ("sparse_dsv4", dsv4_on_pages(), {}),
    "dsv4 on V4.1's rows, ragged": lambda: ("sparse_dsv4", dsv4_on_v41_rows(), {}),
}
every_call = pytest.mark.parametrize("call", CALLS)


@pytest.fixture
def untested_release():
    with override_limits(newest_tested_triton=(3, 0)):
        yield


@contextlib.contextmanager
def attention_kernels():
    """Collect the names of the attention kernels that are launched in the block."""
    names = []

    def note(launch):
        if launch.get()["name"].startswith(("sage_", "sol_", "dsv4_")):
            names.append(launch.get()["name"])

    triton.knobs.runtime.launch_enter_hook.add(note)
    try:
        yield names
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(note)


def kernels_that_serve(op, args, options):
    """Make and check the call; return "sm90" or "portable" for each attention kernel run."""
    with attention_kernels() as names:
        out = getattr(torchattn_ops, op)(*args, **options)
    options = dict(options)
    precision = options.pop("precision", "full" if op == "sparse_dsv4" else "int8_fp8")
    expected = getattr(reference, op)(*args, **options)
    if isinstance(out, tuple):
        out, expected = out[0], expected[0]
    assert_close(out, expected, precision)
    return ["sm90" if "hopper" in name else "portable" for name in names]


@every_call
def test_explain_names_the_kernels_that_run(monkeypatch, call):
    op, args, options = CALLS[call]()
    for variable, kernels in (("", "sm90"), ("1", "portable"), ("0", "sm90")):
        monkeypatch.setenv("TORCHATTN_OPS_PORTABLE", variable)
        assert explain(op, *args, **options).kernels == kernels
        assert kernels_that_serve(op, args, options) == [kernels]


@every_call
def test_an_untested_release_is_checked_once(untested_release, call):
    op, args, options = CALLS[call]()
    before = torch.cuda.get_rng_state()
    *checks, served = kernels_that_serve(op, args, options)
    assert (set(checks), served) == ({"sm90", "portable"}, "sm90")
    assert torch.equal(torch.cuda.get_rng_state(), before)
    args[0] = args[0].transpose(0, 1).contiguous().transpose(0, 1)  # another signature
    assert kernels_that_serve(op, args, options) == ["sm90"]
    assert torchattn_ops.call_counts() == {(op, "triton"): 2}


@pytest.mark.parametrize("call", ["sage", "sol", "block_sparse", "dsv4"])
def test_a_wrong_result_on_an_untested_release_never_gets_out(monkeypatch, untested_release, call):
    spoil(monkeypatch, lambda out: out.mul_(1.03))
    op, args, options = CALLS[call]()
    with pytest.warns(FallbackWarning, match="from the portable kernel's"):
        assert kernels_that_serve(op, args, options)[-1] == "portable"
    assert kernels_that_serve(op, args, options) == ["portable"]
    assert "untested" in explain(op, *args, **options).why_portable


def test_a_capture_gets_no_unchecked_kernel(untested_release):
    op, args, options = CALLS["sage"]()
    with pytest.MonkeyPatch.context() as warm_up:
        warm_up.setenv("TORCHATTN_OPS_PORTABLE", "1")
        torchattn_ops.sage(*args)
    graph = torch.cuda.CUDAGraph()
    with pytest.warns(FallbackWarning, match="before capturing"), torch.cuda.graph(graph):
        out = torchattn_ops.sage(*args)
    graph.replay()
    assert_close(out, reference.sage(*args), "int8_fp8")
    assert kernels_that_serve(op, args, options)[-1] == "sm90"


@pytest.mark.parametrize("precision", ["int8_fp8", "int8", "full"])
@pytest.mark.parametrize("dims", [(32, 32), (64, 128), (128, 64), (160, 256)])
@pytest.mark.parametrize("causal", [False, True])
def test_the_pipeline_wraps_many_times_before_a_partial_tile(
    triton_backend, precision, dims, causal
):
    q, k, v = randn(2, 1411, 4, dims[0]), randn(2, 1530, 2, dims[0]), randn(2, 1530, 2, dims[1])
    options = {"is_causal": causal, "tensor_layout": "NHD", "scale": -(dims[0] ** -0.5)}
    expected, lse = reference.sage_with_lse(q, k, v, **options)
    if causal:
        k[:, 1411:], v[:, 1411:] = torch.nan, torch.nan
    with attention_kernels() as names:
        got = triton_backend("sage_with_lse", q, k, v, **options, precision=precision)
    assert names == ["sage_hopper_kernel"]
    assert_close(got[0], expected, precision)
    assert (got[1] - lse).abs().mean() < 0.01
