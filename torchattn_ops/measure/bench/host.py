"""`bench --host`: what a call costs the host, and what that leaves of its speed over SDPA."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from statistics import median

import torch

from torchattn_ops.core import cache
from torchattn_ops.measure.cases import (
    DSV4_DIM,
    DSV4_HEADS,
    DSV4_WINDOW,
    Case,
    Sparsity,
    make_inputs,
)
from torchattn_ops.measure.contenders import OURS, PATCHED, Attend, Contender, baseline
from torchattn_ops.measure.timer import Clock, speed_over, take_turns, time_ms

_WARM_UP, _MEASURED = range(272, 289), range(300, 620)  # the first has every remainder by 16
_TURN = 20  # lengths
_WALL_SHAPES = ((1, 2, 256, 128), (2, 10, 4096, 64), (1, 24, 4608, 128))  # a CPU gets the first
_SOL = Sparsity(tau=1.0)
_DIRECT, _PATCHED = Contender("ours", OURS), Contender("through patch_sdpa", PATCHED)


@dataclasses.dataclass(frozen=True)
class HostRow:
    """Median microseconds from the start of a small call until it returns, with the device idle."""

    call: str
    repeated_us: float
    new_length_us: float


@dataclasses.dataclass(frozen=True)
class WallRow:
    """Wall time of one call among many in a row. The three ways of calling take turns."""

    op: str
    shape: tuple[int, ...]  # B, H, T, D
    sdpa_us: float
    us: float
    patched_us: float
    speedup: float | None  # of the direct call, over SDPA
    patch_adds_us: float  # the median of the rounds' differences; about 0 if the GPU is the slower


def host_rows(device: torch.device, dtype: torch.dtype) -> list[HostRow]:
    """Time small calls, which wait only for the host. They take turns, as its speed drifts."""
    calls = {
        "sage": (_DIRECT, Case("sage", (2, 0, 128), dtype=dtype)),
        "sol": (_DIRECT, Case("sol", (2, 0, 128), dtype=dtype, sparsity=_SOL)),
        "sparse_dsv4": (_DIRECT, Case("sparse_dsv4", (1, 8), dtype=dtype)),
        # Other heads than "sage" has, so that the op has not seen these lengths.
        "sage, through patch_sdpa": (_PATCHED, Case("sage", (3, 0, 128), dtype=dtype)),
    }

    def bind(contender: Contender, case: Case, length: int) -> Attend:
        if not case.is_dsv4:
            case = dataclasses.replace(case, shape=(case.shape[0], length, case.shape[2]))
            return contender.bind(case, make_inputs(case, device))
        case = dataclasses.replace(case, shape=(*case.shape, DSV4_HEADS, length - DSV4_WINDOW))
        q = torch.randn(*case.shape[:3], DSV4_DIM, device=device, dtype=dtype)
        pool, sink = q[0, 0, :1].clone(), q[0, 0, :, 0].clone()  # `make_inputs` has large pools
        slots = torch.zeros(*case.shape[:2], length, dtype=torch.int32, device=device)
        return contender.bind(case, (q, pool, pool, sink, slots))

    cache.forget()  # or the lengths of an earlier run would not be new
    for contender, case in calls.values():
        with contender.in_force(case):
            for length in _WARM_UP:
                bind(contender, case, length)()
    new: dict[str, list[float]] = {name: [] for name in calls}
    repeated: dict[str, list[float]] = {name: [] for name in calls}
    for start, name in itertools.product(range(0, len(_MEASURED), _TURN), calls):
        contender, case = calls[name]
        with contender.in_force(case):
            for attend in [bind(contender, case, n) for n in _MEASURED[start : start + _TURN]]:
                new[name].append(time_ms(attend, 1, device, Clock.HOST) * 1e3)
                repeated[name].append(time_ms(attend, 1, device, Clock.HOST) * 1e3)
    return [HostRow(name, median(repeated[name]), median(new[name])) for name in calls]


def _wall_row(case: Case, device: torch.device, budget_ms: float) -> WallRow:
    inputs, contenders = make_inputs(case, device), (baseline(case), _DIRECT, _PATCHED)
    bound = {contender: contender.bind(case, inputs) for contender in contenders}

    def turn(contender: Contender, calls: int) -> float:
        with contender.in_force(case):
            bound[contender]()  # the first call compiles, and a new patch decides anew
            return time_ms(bound[contender], calls, device, Clock.WALL)

    times = take_turns(contenders, turn, budget_ms)
    sdpa, direct, patched = ([ms * 1e3 for ms in times[each]] for each in contenders)
    return WallRow(
        op=case.op,
        shape=(case.batch, *case.shape),
        sdpa_us=median(sdpa),
        us=median(direct),
        patched_us=median(patched),
        speedup=speed_over(direct, sdpa),
        patch_adds_us=median(a - b for a, b in zip(patched, direct, strict=True)),
    )


def wall_rows(device: torch.device, dtype: torch.dtype, budget_ms: float) -> Iterator[WallRow]:
    """Time Sage and Sol as a model calls them: eagerly, in a row, and in SDPA's layout."""
    for op, sparsity in (("sage", None), ("sol", _SOL)):
        for batch, *shape in _WALL_SHAPES if device.type == "cuda" else _WALL_SHAPES[:1]:
            case = Case(
                op, tuple(shape), batch=batch, dtype=dtype, sparsity=sparsity, sdpa_layout=True
            )
            yield _wall_row(case, device, budget_ms)
