"""The Gluon kernels serve Hopper, and the portable kernels do whenever they cannot."""

import contextlib

import pytest
import torch
from support import DEVICE, assert_close, bounds, dsv4_inputs, fp8_pages, qkv, randn, run_python

import torchattn_ops
from torchattn_ops import FallbackWarning, explain, reference
from torchattn_ops.core import routing, sm90_check
from torchattn_ops.core.backends import SM90
from torchattn_ops.core.registry import specs
from torchattn_ops.core.target import target_of
from torchattn_ops.ops.dense.spec import SageCall
from torchattn_ops.testing import override_limits

triton = pytest.importorskip("triton")
on_hopper = pytest.mark.skipif(target_of(DEVICE).family != "hopper", reason="needs a Hopper GPU")
pytestmark = pytest.mark.filterwarnings("error::torchattn_ops.FallbackWarning")


def dsv4_on_pages(**options):
    q, window, cmp, *rest = dsv4_inputs(b=9, h=64, d=512, topk=300)
    return [q, *(fp8_pages(pool, page_size=2, **options) for pool in (window, cmp)), *rest]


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
}
every_call = pytest.mark.parametrize("call", CALLS)


@pytest.fixture(autouse=True)
def nothing_remembered():
    yield
    routing.failures.clear()
    sm90_check._passed.clear()


@pytest.fixture
def untested_release():
    with override_limits(newest_tested_triton=(3, 0)):
        yield


@contextlib.contextmanager
def attention_kernels():
    """The names of those that are launched in the block."""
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
    """Make the call and check its result. Tell, for each attention kernel, which set it is of."""
    with attention_kernels() as names:
        out = getattr(torchattn_ops, op)(*args, **options)
    options = dict(options)
    precision = options.pop("precision", "full" if op == "sparse_dsv4" else "int8_fp8")
    expected = getattr(reference, op)(*args, **options)
    if isinstance(out, tuple):
        out, expected = out[0], expected[0]
    assert_close(out, expected, precision)
    return ["sm90" if "hopper" in name else "portable" for name in names]


def spoil(monkeypatch, change):
    """Have `change` alter the output of the Gluon kernels."""

    def spoiling(kernel_plan):
        def plan(call, target, sm90):
            launches = kernel_plan(call, target, sm90 and call.q.is_cuda)

            def spoilt(*tensors):
                result = launches(*tensors)
                change(result[0] if isinstance(result, tuple) else result)
                return result

            return spoilt if sm90 else launches

        return plan

    for call in {spec.call for spec in specs.values()}:
        monkeypatch.setattr(call, "kernel_plan", spoiling(call.kernel_plan))


@on_hopper
@every_call
def test_explain_names_the_kernels_that_run(monkeypatch, call):
    op, args, options = CALLS[call]()
    for variable, kernels in (("", "sm90"), ("1", "portable"), ("0", "sm90")):
        monkeypatch.setenv("TORCHATTN_OPS_PORTABLE", variable)
        assert explain(op, *args, **options).kernels == kernels
        assert kernels_that_serve(op, args, options) == [kernels]


@on_hopper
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


@on_hopper
@pytest.mark.parametrize("call", ["sage", "sol", "block_sparse", "dsv4"])
def test_a_wrong_result_on_an_untested_release_never_gets_out(monkeypatch, untested_release, call):
    spoil(monkeypatch, lambda out: out.mul_(1.03))
    op, args, options = CALLS[call]()
    with pytest.warns(FallbackWarning, match="from the portable kernel's"):
        assert kernels_that_serve(op, args, options)[-1] == "portable"
    assert kernels_that_serve(op, args, options) == ["portable"]
    assert "untested" in explain(op, *args, **options).why_portable


@on_hopper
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


@on_hopper
@pytest.mark.parametrize("precision", ["int8_fp8", "int8", "full"])
@pytest.mark.parametrize("dims", [(32, 32), (64, 128), (128, 64), (160, 256)])
@pytest.mark.parametrize("causal", [False, True])
def test_a_ring_turns_many_times_over_a_ragged_end(triton_backend, precision, dims, causal):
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


def has_passed(call, target):
    return sm90_check._key(call, target) in sm90_check._passed


FAULTS = {
    "a few per cent": lambda out: out.mul_(1.03),
    "the last rows": lambda out: out[:, -3:].zero_(),
    "one NaN": lambda out: out[0, 0, 0, 0].fill_(torch.nan),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_notices_a_fault(triton_backend, monkeypatch, fault):
    if DEVICE.type == "cuda" and target_of(DEVICE).family != "hopper":
        pytest.skip("needs a Hopper GPU, or none")
    monkeypatch.setattr("torchattn_ops.common.qkv.SAMPLE_TOKENS", 130)
    call, target = specs["sage"].prepare(*qkv(1, 1, 5, 32)), target_of(DEVICE)
    with monkeypatch.context() as faulty, pytest.raises(RuntimeError, match="untested"):
        spoil(faulty, FAULTS[fault])
        sm90_check.compare(call, target)
    assert not has_passed(call, target)
    spoil(monkeypatch, lambda out: None)
    sm90_check.compare(call, target)
    assert has_passed(call, target)
    assert not has_passed(specs["sage"].prepare(*qkv(1, 1, 5, 64)), target)


@pytest.mark.parametrize(("newest", "trials"), [((3, 0), 1), ((99, 0), 0)])
def test_only_an_untested_release_is_checked(monkeypatch, newest, trials):
    tried = []
    monkeypatch.setattr(sm90_check, "compare", lambda call, target: tried.append(call))
    monkeypatch.setattr(SageCall, "kernel_plan", lambda call, target, sm90: None)
    call = specs["sage"].prepare(*(x.to("meta") for x in qkv(1, 1, 5, 64)))
    with override_limits(newest_tested_triton=newest):
        SM90.plan(call, target_of(DEVICE))
    assert len(tried) == trials


RENAMED = """
import torch, torchattn_ops
from triton.experimental.gluon import language
from torchattn_ops.measure.compile.driver import compiling_for

for name in {"barrier", "thread_barrier"} & set(vars(language)):
    delattr(language, name)
q = torch.zeros(1, 9, 64, 512, dtype=torch.bfloat16)
args = (q, q[0, 0], q[0, 0], torch.zeros(64), torch.zeros(1, 9, 8, dtype=torch.int32), 8)
with compiling_for("sm90") as kernels:
    for backend in ("auto", "auto", "triton"):
        torchattn_ops.sparse_dsv4(*args, backend=backend)
    route = torchattn_ops.explain("sparse_dsv4", *args)
assert torchattn_ops.call_counts() == {("sparse_dsv4", "triton"): 3}
print(*(kernel.name for kernel in kernels), route.kernels, route.why_portable)
"""


@pytest.mark.skipif(triton.__version__.startswith("3.5."), reason="its Gluon is not used")
def test_a_gluon_name_that_has_gone_leaves_the_portable_kernel():
    done = run_python("-c", RENAMED, env={"TRITON_INTERPRET": None})
    assert done.stdout.startswith("dsv4_kernel portable") and "language.barrier" in done.stdout
    assert done.stderr.count("The slower portable kernels serve instead") == 1


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda q: ("sage", (q, q, q, randn(8, 8)), {}), "attn_mask"),
        (lambda q: ("sol", (q, q, q), {"precision": "full"}), "not 'full'"),
        (lambda q: ("sol", qkv(1, 8, 1, 256), {}), "at most 128"),
        (lambda q: ("sage", (q, q, q, randn(8)), {"precision": "full"}), "no attn_mask"),
        (lambda q: ("sage", qkv(1, 1, 8, 20), {"precision": "full"}), "aligned"),
        (lambda q: ("sage", (q, q, q), {"precision": "int8_int8", "is_causal": True}), "is_causal"),
        (lambda q: ("sparse_dsv4", dsv4_inputs(b=9), {}), "512 contiguous"),
        (lambda q: ("sparse_dsv4", dsv4_inputs(b=1, d=512), {}), "few queries"),
        (lambda q: ("sparse_dsv4", dsv4_on_pages(padding=8), {}), "aligned"),
        (lambda q: ("sparse_dsv4", dsv4_on_pages(), {"fp8_format": "fnuz"}), "'ocp'"),
    ],
)
def test_why_a_call_on_hopper_gets_the_portable_kernels(change, reason):
    op, args, options = change(randn(1, 2, 8, 64))
    with torchattn_ops.testing.assume_target("sm90"):
        route = explain(op, *args, **options)
    assert (route.backend, route.refused, route.kernels) == ("triton", {}, "portable")
    assert reason in route.why_portable
