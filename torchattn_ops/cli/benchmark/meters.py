"""Measure one call's time and memory."""

from __future__ import annotations

import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from ..._compat.triton import launch_hooks

_LEAST_SAMPLES = 3


def _wall_ms(call: Callable[[], object], device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    call()
    wait()
    return (time.perf_counter() - start) * 1e3


@functools.cache
def timer_name(device: torch.device) -> str:
    """`do_bench` on a GPU where Triton works, else the wall clock."""
    if device.type != "cuda":
        return "wall clock"
    try:
        from triton.testing import do_bench

        do_bench(lambda: None, warmup=1, rep=1)
    except Exception:  # no Triton, or no C compiler for its driver; the report names the timer
        return "wall clock"
    return "triton.testing.do_bench"


def median_ms(call: Callable[[], object], device: torch.device, budget_ms: float) -> float:
    """The median time of a call that has run before, from about `budget_ms` of repeats."""
    once = _wall_ms(call, device)
    if timer_name(device) == "wall clock":
        more = max(_LEAST_SAMPLES, int(budget_ms / once)) - 1
        return statistics.median([once, *(_wall_ms(call, device) for _ in range(more))])
    from triton.testing import do_bench

    repeat_ms = max(budget_ms, (_LEAST_SAMPLES + 0.5) * once)
    return do_bench(call, warmup=budget_ms / 4, rep=repeat_ms, return_mode="median")


def host_us(call: Callable[[], object], repeats: int) -> float:
    """The median time from an eager call's start to its first Triton launch, with a warm host."""
    hooks = launch_hooks()
    launches: list[float] = []
    waits = []

    def note(_: object) -> None:
        launches.append(time.perf_counter())

    hooks.add(note)
    try:
        for _ in range(repeats):
            launches.clear()
            start = time.perf_counter()
            call()
            waits.append(launches[0] - start)
    finally:
        hooks.remove(note)
    torch.cuda.synchronize()
    return statistics.median(waits) * 1e6


def captured(call: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
    """The replay of `call` as a CUDA graph, and the output that a replay wrote."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()  # libraries set up their workspace for a stream on first use
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    # The outer context restores the stream even when a failed capture cannot be ended.
    with torch.cuda.stream(side), torch.cuda.graph(graph, stream=side):
        out = call()
    out.fill_(torch.nan)  # a launch that escaped the capture must not look right
    graph.replay()
    return graph.replay, out


def extra_bytes(call: Callable[[], Tensor], device: torch.device) -> int:
    """The most memory that the call takes from torch's allocator, beyond its output."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        out = call()
        peak = torch.cuda.max_memory_allocated(device) - before
    else:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            out = call()
        assert profile.kineto_results is not None
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        peak = max(itertools.accumulate((event.nbytes() for event in events), initial=0))
    return max(0, peak - out.nbytes)
