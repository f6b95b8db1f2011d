"""Try each setting on one attention call."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.core._compat.torch import native_sdpa
from torchattn_ops.core.registry import specs
from torchattn_ops.core.target import target_of
from torchattn_ops.core.watch import Seen
from torchattn_ops.ops import sage, sol_blocks
from torchattn_ops.ops.sparse import from_sdpa
from torchattn_ops.schedule import SolAttention

_SHARE_HEADS = 4  # the block lists of all heads can take gigabytes
_SHORT_MS = 5.0


class Trial(NamedTuple):
    """A kind is "sdpa"; "sage", at a precision; "position", at a tau; or "content", at a keep."""

    kind: str
    value: Any = None

    def __str__(self) -> str:
        if self.kind in ("sdpa", "sage"):
            return self.value or "SDPA"
        return f"{'tau' if self.kind == 'position' else 'keep'} {self.value:g}"


SDPA = Trial("sdpa")


class Figures(NamedTuple):
    error: float  # relative L2, over the sampled queries of all heads
    share: float  # of the key blocks, that are exact
    ms: float


def _exact(seen: Seen, rows: Tensor) -> Tensor:
    """Those queries' attention in fp32, a head at a time."""
    q, k, v, mask = seen.q[:, :, rows], seen.k, seen.v, seen.mask
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)]
        mask = mask if mask.shape[2] == 1 else mask[:, :, rows]
        if mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=torch.float32).masked_fill_(~mask, -math.inf)
    is_later = torch.arange(k.shape[2], device=k.device) > rows[:, None] if seen.is_causal else None
    scale, heads = q.shape[3] ** -0.5 if seen.scale is None else seen.scale, []
    for head in range(q.shape[1]):
        own = head * k.shape[1] // q.shape[1]
        logits = q[:, head].float() @ k[:, own].float().mT * scale
        if mask is not None:
            logits += mask[:, head % mask.shape[1]]
        if is_later is not None:
            logits.masked_fill_(is_later, -math.inf)
        is_empty = logits.amax(2, keepdim=True).isneginf()
        heads.append(logits.softmax(2).masked_fill_(is_empty, 0) @ v[:, own].float())
    return torch.stack(heads, 1)


def _timed(run: Callable[[], Tensor], device: torch.device, repeats: int) -> tuple[Tensor, float]:
    wait = torch.accelerator.synchronize if device.type != "cpu" else lambda _: None
    wait(device)
    start = time.perf_counter()
    for _ in range(repeats - 1):
        run()
    out = run()
    wait(device)
    return out, (time.perf_counter() - start) * 1e3 / repeats


def _sdpa(seen: Seen) -> Tensor:
    return native_sdpa(
        seen.q, seen.k, seen.v, seen.mask, is_causal=seen.is_causal, scale=seen.scale,
        enable_gqa=seen.q.shape[1] != seen.k.shape[1],
    )  # fmt: skip


def _exact_share(seen: Seen, options: dict[str, Any]) -> float:
    every = math.ceil(seen.k.shape[1] / _SHARE_HEADS)
    q = seen.q.unflatten(1, (seen.k.shape[1], -1))[:, ::every].flatten(1, 2)
    mask = None if seen.mask is None else from_sdpa.as_key_mask(seen.mask, True)[:, :1]
    first, end = seen.text or (0, 0)
    blocks = sol_blocks(
        q, seen.k[:, ::every], mask, scale=seen.scale, tensor_layout="HND", sink_start=first,
        sink_tokens=end - first, exact_sink_queries=True, **options,
    )  # fmt: skip
    return blocks.counts.float().mean().item() / blocks.indices.shape[3]


def dense_precision(seen: Seen, precision: str) -> str:
    """What a setting with that precision gives its dense calls."""
    call: Any = specs["sage"].prepare(seen.q, seen.k, seen.v, precision=precision)
    return call.precision_on(target_of(seen.q.device))


class Measurer:
    def __init__(self, sparse: list[Trial], queries: int, precision: str) -> None:
        self._sparse, self._queries, self._precision = sparse, queries, precision
        self._generator = torch.Generator().manual_seed(0)  # the program's is left alone
        self._warm: set[Hashable] = set()

    def _trials(self, seen: Seen) -> list[Trial]:
        target = target_of(seen.q.device)
        precisions = ["full", "int8", "int8_int8"]
        precisions += ["int8_fp8"] * bool(target.fp8 or not target.vendor)
        obstacle = SolAttention().obstacle(
            seen.q, seen.k, 2, seen.mask, seen.is_causal, None, None, seen.text
        )
        sparse = [] if obstacle else self._sparse
        return [SDPA, *(Trial("sage", precision) for precision in precisions), *sparse]

    def _call(self, trial: Trial, seen: Seen) -> tuple[Callable[[], Tensor], float]:
        """With its exact share."""
        if trial == SDPA:
            return functools.partial(_sdpa, seen), 1.0
        tensors, scale = seen[:4], seen.scale
        if trial.kind == "sage":
            options = {"is_causal": seen.is_causal, "scale": scale, "precision": trial.value}
            return functools.partial(sage, *tensors, **options), 1.0
        options = {"tau" if trial.kind == "position" else "keep": trial.value}
        options["grouping"] = trial.kind
        attention = SolAttention(**options, precision=self._precision)
        run = functools.partial(
            attention, *tensors, scale=scale, tensor_layout="HND", text=seen.text
        )
        return run, _exact_share(seen, options)

    def measure(self, seen: Seen) -> dict[Trial, Figures]:
        """Of a valid call in [B, H, T, D]. A trial that does not fit in memory is left out."""
        device, found = seen.q.device, {}
        rows = torch.randperm(seen.q.shape[2], generator=self._generator, device="cpu")
        rows = rows[: self._queries].to(device)
        exact = _exact(seen, rows)
        for trial in self._trials(seen):
            try:
                run, share = self._call(trial, seen)
                out, ms = _timed(run, device, 1)
                difference = (out[:, :, rows].float() - exact).norm()
                del out
                kind = trial, seen.q.shape, seen.q.dtype, seen.mask is None
                if device.type != "cpu" and (kind not in self._warm or ms < _SHORT_MS):
                    ms = _timed(run, device, 1)[1]  # the first may have compiled
                    ms = _timed(run, device, 5)[1] if ms < _SHORT_MS else ms
                self._warm.add(kind)
            except torch.OutOfMemoryError:
                continue
            error = (difference / exact.norm().clamp_min(1e-30)).item()
            found[trial] = Figures(math.inf if math.isnan(error) else error, share, ms)
        return found
