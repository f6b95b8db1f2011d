"""Time a call, let several calls take turns, and measure a call's memory."""

from __future__ import annotations

import enum
import functools
import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchattn_ops.core._compat.triton import launch_hooks

_Key = TypeVar("_Key", bound=Hashable)
_FLUSH_BYTES = 2**28  # more than any GPU's last cache
LEAST_ROUNDS, MOST_ROUNDS = 3, 9


class Clock(enum.Enum):
    """What a call's time covers. On a CPU all three are the wall time."""

    DEVICE = "from GPU events around each call, which starts with a flushed cache; the median"
    WALL = "calls in a row, so that the host counts only when it is the slower; the mean"
    HOST = "until the call returns, with the device idle at its start; the median"


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _wall_ms(call: Callable[[], object], calls: int, device: torch.device, wait: bool) -> float:
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    if wait:
        _synchronize(device)
    return (time.perf_counter() - start) * 1e3 / calls


def _flusher(device: torch.device) -> Callable[[], object]:
    return torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=device).zero_


def _event_ms(call: Callable[[], object], calls: int, device: torch.device) -> list[float]:
    """Time each call as `triton.testing.do_bench` does, without its warm-up and estimate."""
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


def time_ms(call: Callable[[], object], calls: int, device: torch.device, clock: Clock) -> float:
    """Make `calls` calls, and return the milliseconds that one takes. There is no warm-up."""
    if clock is Clock.WALL:
        return _wall_ms(call, calls, device, wait=True)
    if clock is Clock.DEVICE and device.type == "cuda":
        times = _event_ms(call, calls, device)
    else:
        times = [_wall_ms(call, 1, device, wait=False) for _ in range(calls)]
    return statistics.median(times[1:] or times)  # the first follows another contender's


@functools.cache
def flush_ms(device: torch.device) -> float:
    """The time that `Clock.DEVICE` spends between two calls, on flushing the cache."""
    return time_ms(_flusher(device), 4, device, Clock.DEVICE) if device.type == "cuda" else 0.0


def take_turns(
    keys: Sequence[_Key],
    turn: Callable[[_Key, int], float | None],
    budget_ms: float,
    pause_ms: float = 0.0,
    most_rounds: int = MOST_ROUNDS,
) -> dict[_Key, list[float]]:
    """Time calls in rounds, so that a card's heat and a host's load fall on all of them alike.

    `turn(key, calls)` makes that many calls, `pause_ms` apart, and returns the time of one, or None
    to drop the key. Each key gets about `budget_ms`, but at least one call in each round.
    Returns each key's milliseconds for a call, in each round.
    """
    once = {key: ms + pause_ms for key in keys if (ms := turn(key, 1))}
    affordable = int(budget_ms / max(once.values(), default=1))
    rounds = min(max(affordable, LEAST_ROUNDS), most_rounds)
    times: dict[_Key, list[float]] = {key: [] for key in once}
    order = random.Random(0)  # a rotation would give each key the same predecessor every time
    for _ in range(rounds):
        for key in order.sample(list(times), len(times)):
            if ms := turn(key, max(1, int(budget_ms / rounds / once[key]))):
                times[key].append(ms)
            else:
                del times[key]
    return times


def speed_over(own: Sequence[float], other: Sequence[float]) -> float | None:
    """How many times faster `own` is: the median of the rounds' ratios. None if one is empty."""
    if not own or not other:
        return None
    return statistics.median(theirs / ours for ours, theirs in zip(own, other, strict=True))


def first_launch_us(call: Callable[[], object], repeats: int) -> float:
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
    """Capture `call` in a CUDA graph. Returns its replay, and the output that a replay wrote."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()  # libraries set up their workspace for a stream on first use
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    # The outer context restores the stream even when a failed capture cannot be ended.
    with torch.cuda.stream(side), torch.cuda.graph(graph, stream=side):
        out = call()
    # A launch that escaped the capture must not look right.
    out.fill_(torch.nan if out.is_floating_point() else -1)
    graph.replay()
    return graph.replay, out


def with_extra_bytes(call: Callable[[], Any], device: torch.device) -> tuple[Any, int]:
    """Return the call's results, and its peak memory beyond those in torch's allocator."""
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
    return out, max(0, peak - sum(x.nbytes for x in (out if isinstance(out, tuple) else (out,))))
