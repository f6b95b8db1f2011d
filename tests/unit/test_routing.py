"""Which backend serves a call, and what happens when one is absent, refuses or fails."""

import logging
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_close, run_python
from support.stand_ins import (
    install_aiter,
    install_sageattention,
    put_on_path,
    replace_guard_kernels,
    replace_triton,
    run_in_torch,
)

import torchattn_ops
from torchattn_ops import ArgumentError, BackendError, FallbackWarning, call_counts, reference
from torchattn_ops.testing import assume_target

pytestmark = pytest.mark.filterwarnings("error::torchattn_ops.FallbackWarning")
X = torch.randn(1, 2, 8, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
SLOTS = torch.zeros(1, 2, 4, dtype=torch.int32)
ARGUMENTS = {
    "sage": (X, X, X),
    "sol": (X, X, X),
    "sparse_dsv4": (X, X[0, 0], X[0, 1], torch.zeros(8), SLOTS, 2),
}
PACKAGES = pytest.mark.parametrize(
    ("name", "arch"), [("aiter", "gfx1201"), ("sageattention", "sm89")]
)


@pytest.fixture(autouse=True)
def no_packages(monkeypatch):
    for name in ("aiter", "sageattention"):
        monkeypatch.setitem(sys.modules, name, None)


def sage(**options):
    return torchattn_ops.sage(X, X, X, **options)


def raising(error):
    def function(*args, **kwargs):
        function.count += 1
        raise error

    function.count = 0
    return function


def install(monkeypatch, name, function=None):
    replace_guard_kernels(monkeypatch)
    if name == "aiter":
        module, attribute = install_aiter(monkeypatch), "gfx1201_sage_attention"
    else:
        module, attribute = install_sageattention(monkeypatch, 2), "sageattn"
    if function:
        setattr(module, attribute, function)


def warnings_from(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(w.message) for w in caught if w.category is FallbackWarning]


@pytest.mark.parametrize(
    ("arch", "expected"),
    [
        ("gfx1201", ["aiter", "aiter", "triton"]),
        ("gfx1200", ["triton"] * 3),
        ("gfx1151", ["triton"] * 3),
        ("gfx942:sramecc+:xnack-", ["triton"] * 3),
        ("sm80", ["sageattention", "triton", "triton"]),
        ("sm90", ["triton"] * 3),
        ("sm100", ["triton"] * 3),
        ("sm75", ["torch"] * 3),
        ("gfx1030", ["torch"] * 3),
        ("cpu", ["torch"] * 3),
    ],
)
def test_the_order_of_backends_on_each_target(monkeypatch, arch, expected):
    pytest.importorskip("triton")
    install_aiter(monkeypatch)
    install_sageattention(monkeypatch, 2)
    with assume_target(arch):
        routes = [torchattn_ops.explain(op, *args) for op, args in ARGUMENTS.items()]
    assert [route.backend for route in routes] == expected
    assert {route.arch for route in routes} == {arch.split(":")[0]}
    assert not call_counts()


@PACKAGES
def test_an_absent_package_is_sought_once_and_seen_when_it_arrives(monkeypatch, name, arch):
    class Absent:
        searches = 0

        def find_spec(self, wanted, *args):
            if wanted == name:
                self.searches += 1
                raise ModuleNotFoundError(name=name)

    finder = Absent()
    monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
    monkeypatch.delitem(sys.modules, name)
    replace_triton(monkeypatch)
    with assume_target(arch):
        sage(), sage()
        assert torchattn_ops.explain("sage", X, X, X).refused == {name: f"{name} is not installed"}
        assert finder.searches == 1
        install(monkeypatch, name)
        sage()
    assert call_counts() == {("sage", "triton"): 2, ("sage", name): 1}


@PACKAGES
@pytest.mark.parametrize(
    "source", ["raise RuntimeError('a_cause')", "import a_cause", "raise SystemExit('a_cause')"]
)
def test_a_failed_import_warns_once_and_raises_by_name(monkeypatch, tmp_path, name, arch, source):
    put_on_path(monkeypatch, tmp_path, name, source)
    replace_triton(monkeypatch)
    with assume_target(arch):
        with pytest.raises(BackendError, match="a_cause"):
            sage(backend=name)
        [message] = warnings_from(lambda: (sage(), sage(), sage(precision="int8")))
        assert name in message and "a_cause" in message
        install(monkeypatch, name)
        sage()
    assert call_counts() == {("sage", "triton"): 3, ("sage", name): 1}


@PACKAGES
def test_a_failed_build_warns_once_and_raises_by_name(monkeypatch, name, arch):
    kernel = raising(AssertionError("no kernel image"))
    install(monkeypatch, name, kernel)
    replace_triton(monkeypatch)
    with assume_target(arch):
        [message] = warnings_from(lambda: (sage(), sage(), sage(precision="int8_fp8")))
        assert "no kernel image" in message
        assert kernel.count == 2  # once for each kind of call
        assert_close(sage(), reference.sage(X, X, X), "int8_fp8")
        assert "no kernel image" in torchattn_ops.explain("sage", X, X, X).refused[name]
        with pytest.raises(BackendError, match="no kernel image"):
            sage(backend=name)
    assert call_counts() == {("sage", "triton"): 4}


def wrapped_out_of_memory():
    error = RuntimeError("the kernel failed")
    error.__cause__ = torch.OutOfMemoryError()
    return error


@pytest.mark.parametrize("backend", ["auto", "aiter"])
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("HIP"),
        MemoryError(),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("hipErrorOutOfMemory"),
        RuntimeError("an illegal memory access was encountered"),
        wrapped_out_of_memory(),
        ArgumentError("bad input"),
    ],
    ids=repr,
)
def test_faults_of_the_device_or_the_caller_are_not_swallowed(monkeypatch, error, backend):
    install(monkeypatch, "aiter", raising(error))
    with assume_target("gfx1201"):
        with pytest.raises(type(error)) as raised:
            sage(backend=backend)
        assert raised.value is error
        install(monkeypatch, "aiter")
        sage()
    assert call_counts() == {("sage", "aiter"): 1}


def test_a_triton_that_cannot_compile_warns_once(monkeypatch):
    replace_triton(monkeypatch, run=raising(RuntimeError("Failed to find C compiler")))
    with assume_target("gfx1100"):
        [message] = warnings_from(lambda: (sage(), sage(), torchattn_ops.sol(X, X, X)))
        assert "C compiler" in message
        with pytest.raises(RuntimeError, match="C compiler"):
            sage(backend="triton")
    assert call_counts() == {("sage", "torch"): 2, ("sol", "torch"): 1}


def breaking_after(calls, error):
    def run(call, target):
        run.count += 1
        if run.count > calls:
            raise error
        return run_in_torch(call, target)

    run.count = 0
    return run


def test_a_repeated_call_reuses_its_plan_and_no_other_call_does(monkeypatch):
    plans = replace_triton(monkeypatch)
    y = torch.randn(3, 1, 2, 8, 128).bfloat16()
    unaligned = torch.cat([X.new_zeros(1), X.flatten()])[1:].view(X.shape)
    others = [X[:, :, :7], X.half(), X.transpose(1, 2).contiguous().transpose(1, 2), unaligned]
    with assume_target("gfx1201"):
        torchattn_ops.sage(*y.flip(0))
        assert_close(torchattn_ops.sage(*y), reference.sage(*y), "int8_fp8")
        assert len(plans) == 1
        for x in others:
            torchattn_ops.sage(x, x, x)
        sage(scale=0.5), sage(is_causal=True), torchattn_ops.sage_with_lse(X, X, X)
        monkeypatch.setenv("TORCHATTN_OPS_PORTABLE", "1")
        sage()
    assert len(plans) == 9
    assert call_counts() == {("sage", "triton"): 9, ("sage_with_lse", "triton"): 1}


def test_a_repeated_call_falls_back_as_a_first_one_does(monkeypatch):
    replace_triton(monkeypatch, run=breaking_after(2, RuntimeError("it stopped")))
    with assume_target("gfx1201"):
        sage(), sage()
        [message] = warnings_from(lambda: (sage(), sage()))
        assert "it stopped" in message
    assert call_counts() == {("sage", "triton"): 2, ("sage", "torch"): 2}


def test_a_repeated_call_raises_what_a_first_one_does(monkeypatch):
    kernel = breaking_after(1, torch.OutOfMemoryError())
    replace_triton(monkeypatch, run=kernel)
    with assume_target("gfx1201"):
        sage()
        with pytest.raises(torch.OutOfMemoryError):
            sage()
        assert (kernel.count, torchattn_ops.explain("sage", X, X, X).backend) == (2, "triton")


def test_explain_and_a_repeated_call_agree_after_another_length_failed(monkeypatch):
    def run(call, target):
        assert call.q.shape[2] == 8
        return run_in_torch(call, target)

    replace_triton(monkeypatch, run=run)
    with assume_target("gfx1201"):
        sage()
        assert warnings_from(lambda: torchattn_ops.sage(*[X[:, :, :7]] * 3))
        assert torchattn_ops.explain("sage", X, X, X).backend == "torch"
        sage()
    assert call_counts() == {("sage", "triton"): 1, ("sage", "torch"): 2}


def test_explain_follows_autocast(monkeypatch):
    install(monkeypatch, "aiter")
    replace_triton(monkeypatch)
    x = X.float()
    with assume_target("gfx1201"):
        assert torchattn_ops.explain("sage", x, x, v=x).backend == "triton"
        with torch.autocast("cpu", torch.bfloat16):
            assert torchattn_ops.explain("sage", x, x, v=x).backend == "aiter"
            torchattn_ops.sage(x, x, x)
    assert call_counts() == {("sage", "aiter"): 1}


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_the_portable_kernels_take_over_from_the_sm90_ones(monkeypatch, backend):
    install(monkeypatch, "sageattention")
    gluon = breaking_after(1, RuntimeError("no such layout"))
    replace_triton(monkeypatch, sm90=gluon)
    with assume_target("sm90"):
        assert torchattn_ops.explain("sage", X, X, X, backend=backend).kernels == "sm90"
        [message] = warnings_from(lambda: [sage(backend=backend) for _ in range(4)])
        route = torchattn_ops.explain("sage", X, X, X, backend=backend)
    assert "no such layout" in message and "portable" in message
    assert (route.backend, route.refused, route.kernels) == ("triton", {}, "portable")
    assert "no such layout" in route.why_portable
    assert call_counts() == {("sage", "triton"): 4}


def test_on_hopper_sageattention_serves_what_triton_cannot(monkeypatch):
    install(monkeypatch, "sageattention")
    broken = raising(RuntimeError("Failed to find C compiler"))
    replace_triton(monkeypatch, run=broken, sm90=broken)
    with assume_target("sm90"):
        [message] = warnings_from(lambda: (sage(), sage()))
    assert "C compiler" in message and "portable" not in message
    assert call_counts() == {("sage", "sageattention"): 2}


def test_a_slower_route_is_explained_once(monkeypatch):
    replace_triton(monkeypatch, refusal=lambda call, *_: f"D = {call.q.shape[3]} is too large")
    with assume_target("gfx1100"):
        [message] = warnings_from(lambda: (sage(), torchattn_ops.sage(*[X[..., :64]] * 3)))
    assert "gfx1100" in message and "D = 128 is too large" in message
    assert call_counts() == {("sage", "torch"): 2}


@pytest.mark.parametrize("name", ["aiter", "sageattention", "triton"])
@pytest.mark.parametrize("op", ARGUMENTS)
def test_a_named_backend_never_falls_through(op, name):
    route = torchattn_ops.explain(op, *ARGUMENTS[op], backend=name)
    assert route.backend is None
    with pytest.raises(BackendError) as raised:
        getattr(torchattn_ops, op)(*ARGUMENTS[op], backend=name)
    assert route.refused[name] in str(raised.value)
    assert not call_counts()


def test_the_environment_sets_the_default(monkeypatch):
    replace_triton(monkeypatch)
    with assume_target("gfx1201"):
        monkeypatch.setenv("TORCHATTN_OPS_BACKEND", "torch")
        sage(), sage(backend="triton")
        assert call_counts() == {("sage", "torch"): 1, ("sage", "triton"): 1}
        monkeypatch.setenv("TORCHATTN_OPS_BACKEND", "aiter")
        with pytest.raises(BackendError, match=r"not installed.*Unset TORCHATTN_OPS_BACKEND"):
            sage()
        monkeypatch.setenv("TORCHATTN_OPS_BACKEND", "cuda")
        with pytest.raises(ArgumentError, match=r"TORCHATTN_OPS_BACKEND.*'cuda'"):
            sage()
        for same_as_unset in ("", "auto", " auto "):
            monkeypatch.setenv("TORCHATTN_OPS_BACKEND", same_as_unset)
            assert torchattn_ops.explain("sage", X, X, X).backend == "triton"


def test_threads_log_each_route_once_and_lose_no_count(monkeypatch, caplog):
    replace_triton(monkeypatch)
    with assume_target("gfx1201"), caplog.at_level(logging.INFO, "torchattn_ops"):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: sage(), range(20)))
        sage(backend="torch")
    assert caplog.messages == [
        "sage runs on backend 'triton' on gfx1201; aiter: aiter is not installed",
        "sage runs on backend 'torch' on gfx1201",
    ]
    assert call_counts() == {("sage", "triton"): 20, ("sage", "torch"): 1}


@pytest.mark.slow
def test_a_gpu_without_triton_works_and_says_why_once():
    script = """
import sys, warnings, torch, torchattn_ops
sys.modules.update(triton=None, aiter=None)
warnings.simplefilter("always")
x = torch.ones(1, 2, 8, 64)
with torchattn_ops.testing.assume_target("gfx1201"):
    for op in (torchattn_ops.sage, torchattn_ops.sol, torchattn_ops.sage):
        torch.testing.assert_close(op(x, x, x), x)
assert torchattn_ops.call_counts() == {("sage", "torch"): 2, ("sol", "torch"): 1}
"""
    assert run_python("-c", script).stderr.count("Triton is not installed") == 1
