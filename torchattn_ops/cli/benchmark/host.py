"""What a call costs the host: repeated, at a length not seen before, and through `patch_sdpa`."""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Callable
from statistics import median

import torch
import torch.nn.functional as F

from torchattn_ops import ops
from torchattn_ops.cli.benchmark.cases import DSV4_DIM, DSV4_HEADS, DSV4_WINDOW
from torchattn_ops.sdpa import patch_sdpa

Attend = Callable[[], object]
_WARM_UP, _MEASURED = range(272, 289), range(300, 620)  # the first has every remainder by 16
_TURN = 20  # lengths


@dataclasses.dataclass(frozen=True)
class HostRow:
    """Median microseconds from the start of a call until it returns, with the device idle."""

    call: str
    repeated_us: float
    new_length_us: float


def _microseconds(attend: Attend, device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    attend()
    return (time.perf_counter() - start) * 1e6


def host_rows(device: torch.device, dtype: torch.dtype) -> list[HostRow]:
    """The calls are small, so the host is what they wait for. They take turns: its speed drifts."""

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=dtype)

    def sage(length: int) -> Attend:
        q = normal(1, 2, length, 128)
        return lambda: ops.sage(q, q, q)

    def sol(length: int) -> Attend:
        q = normal(1, length, 2, 128)
        return lambda: ops.sol(q, q, q)

    def sparse_dsv4(length: int) -> Attend:
        q, pool, sink = normal(1, 8, DSV4_HEADS, DSV4_DIM), normal(1, DSV4_DIM), normal(DSV4_HEADS)
        slots = torch.zeros(1, 8, length, dtype=torch.int32, device=device)
        return lambda: ops.sparse_dsv4(q, pool, pool, sink, slots, DSV4_WINDOW)

    def patched(length: int) -> Attend:
        q = normal(1, 3, length, 128)  # other heads than `sage` had, so the op has not seen it
        return lambda: F.scaled_dot_product_attention(q, q, q)

    makers = {
        "sage": sage,
        "sol": sol,
        "sparse_dsv4": sparse_dsv4,
        "sage, through patch_sdpa": patched,
    }
    new: dict[str, list[float]] = {name: [] for name in makers}
    repeated: dict[str, list[float]] = {name: [] for name in makers}
    with patch_sdpa(min_tokens=0):
        for length, make in itertools.product(_WARM_UP, makers.values()):
            make(length)()
        for start in range(0, len(_MEASURED), _TURN):
            for name, make in makers.items():
                for attend in [make(length) for length in _MEASURED[start : start + _TURN]]:
                    new[name].append(_microseconds(attend, device))
                    repeated[name].append(_microseconds(attend, device))
    return [HostRow(name, median(repeated[name]), median(new[name])) for name in makers]
