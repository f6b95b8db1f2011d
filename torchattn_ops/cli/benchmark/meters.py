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

from torchattn_ops.core._compat.triton import launch_hooks

_FLUSH_BYTES = 2**28  # more than any GPU's last cache


def timer_name(device: torch.device) -> str:
    return "GPU events" if device.type == "cuda" else "wall clock"


def _wall_ms(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def _flusher(device: torch.device) -> Callable[[], object]:
    return torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=device).zero_


def _event_ms(call: Callable[[], object], calls: int, device: torch.device) -> list[float]:
    """As `triton.testing.do_bench` times them, without its own warm-up and estimate."""
    flush = _flusher(device)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]
    torch.cuda.synchronize(device)
    for start, end in events:
        flush()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize(device)
    return [start.elapsed_time(end) for start, end in events]


def turn_ms(call: Callable[[], object], calls: int, device: torch.device) -> float:
    """The median time of a call that has run before. On a GPU, each starts with a flushed cache."""
    if device.type == "cuda":
        times = _event_ms(call, calls, device)
    else:
        times = [_wall_ms(call) for _ in range(calls)]
    return statistics.median(times[1:] or times)  # the first follows another contender's


@functools.cache
def pause_ms(device: torch.device) -> float:
    """The time between two calls of a turn."""
    return turn_ms(_flusher(device), 4, device) if device.type == "cuda" else 0.0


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


def with_extra_bytes(call: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, int]:
    """The call's output, and the most memory beyond it that it takes from torch's allocator."""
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
    return out, max(0, peak - out.nbytes)
