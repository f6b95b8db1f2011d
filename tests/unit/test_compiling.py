"""A plan's kernels compile side by side, and a compilation that takes long says so."""

import logging
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
from support import run_python

pytest.importorskip("triton")
from torchattn_ops.core import launch

CPU = torch.device("cpu")


class Launch:
    def __init__(self, name, load):
        self.kernel, self.launchers = SimpleNamespace(name=name, jitted=None), {}
        self.load = lambda tensors, scalars: load()


@pytest.fixture(autouse=True)
def no_driver(monkeypatch):
    monkeypatch.setattr(launch.compat, "stream_and_hooks", lambda device: (0, False))
    monkeypatch.setattr(launch.os, "cpu_count", lambda: 2)


def load_together(*launches):
    launch.load_together({(each, None): ((), {}) for each in launches}, "sol", CPU)


def test_kernels_compile_side_by_side_and_quick_ones_in_silence(caplog):
    both = threading.Barrier(2, timeout=60)
    launches = [Launch(name, both.wait) for name in ("first", "second")]
    load_together(*launches)
    assert {each.launchers[None] for each in launches} == {0, 1} and not caplog.messages


def test_a_long_compilation_says_what_it_is_doing_before_it_ends(monkeypatch, caplog):
    said, handler = threading.Event(), logging.Handler()
    handler.emit = lambda record: said.set()
    monkeypatch.setattr(launch.logger, "handlers", [handler])
    monkeypatch.setattr(launch, "QUIET_SECONDS", 0)
    slow = Launch("slow_kernel", lambda: said.wait(60))
    load_together(slow)
    begun, ended = caplog.messages
    assert slow.launchers[None] and "for sol (slow_kernel)" in begun and "compiled in" in ended


def test_a_failure_in_a_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        load_together(Launch("sound", lambda: 1), Launch("faulty", lambda: 1 / 0))


def test_the_program_s_warning_filters_survive_the_compiler():
    before = list(warnings.filters)
    load_together(Launch("kernel", lambda: warnings.simplefilter("ignore", EncodingWarning) or 1))
    assert warnings.filters == before


AFTER_MAIN = """
import threading, torch, types
def serve():
    threading.main_thread().join()
    from torchattn_ops.core import launch
    launch.compat.stream_and_hooks = lambda device: (0, False)
    one = type("Launch", (), {"launchers": {}, "load": lambda *args: "loaded"})()
    one.kernel = types.SimpleNamespace(name="kernel", jitted=None)
    launch.load_together({(one, None): ((), ())}, "sage", torch.device("cpu"))
    print(one.launchers)
import torchattn_ops
threading.Thread(target=serve).start()
"""


def test_a_thread_may_compile_after_the_main_one_has_returned():
    assert "loaded" in run_python("-c", AFTER_MAIN).stdout
