import contextlib
import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:  # Triton reads this when a kernel is defined, so it comes before any import of it
    os.environ["TRITON_INTERPRET"] = "1"
for name in ("BACKEND", "PORTABLE", "PROMOTE_ABOVE"):
    os.environ.pop(f"TORCHATTN_OPS_{name}", None)
os.environ["TORCHATTN_OPS_PROFILES"] = "0"  # never the developer's own

from support import DEVICE, Backend, checked_memory, gluon_interpreter, quick_interpreter, tiers
from support.hosts import quiet_inference, sol_calls  # noqa: F401 (fixtures)

import torchattn_ops
from torchattn_ops.core import cache, reports
from torchattn_ops.core._compat.triton import without_gluon
from torchattn_ops.core.target import target_of

if not HAS_GPU:
    quick_interpreter.install()
    checked_memory.install()
    gluon_interpreter.install()


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")
    parser.addoption(
        "--as-hopper",
        action="store_true",
        help="without a GPU, interpret the kernels that an H100 gets, in place of gfx1201's",
    )


def pytest_configure(config):
    tiers.choose(config)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    tiers.mark_slow(items)
    for item in items:
        if {"triton_backend", "hopper_backend"} & set(item.fixturenames):
            item.add_marker(pytest.mark.kernel)


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torchattn_ops.reset_call_counts()
    cache.forget()  # a test may have replaced a backend
    reports.forget()


@pytest.fixture(autouse=True)
def every_call_is_taken(monkeypatch):
    """Tiny models gain nothing, so on a GPU the integrations are to take calls as on a CPU."""
    if HAS_GPU:
        monkeypatch.setattr("torchattn_ops.integrations.gain._is_on_cpu", lambda call: True)


@contextlib.contextmanager
def using(name, as_hopper=False):
    with contextlib.ExitStack() as stack:
        if name == "triton":
            pytest.importorskip("triton")
            if as_hopper and not HAS_GPU:
                stack.enter_context(gluon_interpreter.as_hopper())
            elif not HAS_GPU:
                stack.enter_context(torchattn_ops.testing.assume_target("gfx1201"))
        # In this mode torch fills fresh allocations with NaN, which exposes reads of stale memory.
        torch.use_deterministic_algorithms(True, warn_only=True)
        stack.callback(torch.use_deterministic_algorithms, False)
        yield Backend(name)


@pytest.fixture(params=["torch", pytest.param("triton", marks=pytest.mark.kernel)])
def backend(request):
    """Each of our backends: on the GPU if there is one, else Triton runs in its interpreter."""
    with using(request.param, request.config.getoption("as_hopper")) as chosen:
        yield chosen


@pytest.fixture
def triton_backend(request):
    with using("triton", request.config.getoption("as_hopper")) as chosen:
        yield chosen


@pytest.fixture
def hopper_backend():
    """Sage and Sol get their Gluon kernels: on a Hopper GPU, or interpreted if there is no GPU."""
    with using("triton", as_hopper=True):
        if target_of(DEVICE).family != "hopper" or without_gluon():
            pytest.skip("needs Triton 3.6 or later, and a Hopper GPU or none")
        yield Backend("triton", kernels="sm90")
