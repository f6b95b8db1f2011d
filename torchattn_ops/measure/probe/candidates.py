"""Measure the error and the time of each candidate setting on one of a program's calls."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.core._compat.torch import native_sdpa
from torchattn_ops.core.registry import specs
from torchattn_ops.core.target import target_of
from torchattn_ops.core.watch import Seen
from torchattn_ops.measure.timer import Clock, time_ms
from torchattn_ops.ops import sage, sol_blocks
from torchattn_ops.ops.sparse import from_sdpa
from torchattn_ops.schedule import SolAttention

_SHARE_HEADS = 4  # the block lists of all heads can take gigabytes
_SHORT_MS = 5.0


class Candidate(NamedTuple):
    """A setting that `probe` tries on each call that it measures."""

    kind: str  # "sdpa", "sage", or Sol by "position" or by "content"
    value: Any = None  # for the last three: a precision, a tau and a keep

    def __str__(self) -> str:
        if self.kind in ("sdpa", "sage"):
            return self.value or "SDPA"
        return f"{'tau' if self.kind == 'position' else 'keep'} {self.value:g}"


SDPA = Candidate("sdpa")


class Figures(NamedTuple):
    error: float  # relative L2, over the sampled queries of all heads
    share: float  # the share of the key blocks that are exact
    ms: float


def _exact(seen: Seen, rows: Tensor) -> Tensor:
    """Compute exact attention for the queries `rows`, a head at a time.

    It is in fp32, as this runs within the user's program, whose GPU may be slow in float64.
    """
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


def _output_and_ms(run: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, float]:
    outputs: list[Tensor] = []
    ms = time_ms(lambda: outputs.append(run()), 1, device, Clock.WALL)
    return outputs.pop(), ms


def _sdpa(seen: Seen) -> Tensor:
    return native_sdpa(
        seen.q,
        seen.k,
        seen.v,
        seen.mask,
        is_causal=seen.is_causal,
        scale=seen.scale,
        enable_gqa=seen.q.shape[1] != seen.k.shape[1],
    )


def _exact_share(seen: Seen, options: dict[str, Any]) -> float:
    every = math.ceil(seen.k.shape[1] / _SHARE_HEADS)
    q = seen.q.unflatten(1, (seen.k.shape[1], -1))[:, ::every].flatten(1, 2)
    mask = None if seen.mask is None else from_sdpa.as_key_mask(seen.mask, True)[:, :1]
    first, end = seen.text or (0, 0)
    blocks = sol_blocks(
        q,
        seen.k[:, ::every],
        mask,
        scale=seen.scale,
        tensor_layout="HND",
        sink_start=first,
        sink_tokens=end - first,
        exact_sink_queries=True,
        **options,
    )
    return blocks.counts.float().mean().item() / blocks.indices.shape[3]


def dense_precision(seen: Seen, precision: str) -> str:
    """Resolve the precision in which a setting's dense calls would run."""
    call: Any = specs["sage"].prepare(seen.q, seen.k, seen.v, precision=precision)
    return call.precision_on(target_of(seen.q.device))


class Measurer:
    """Tries SDPA, Sage at each precision and the `sparse` candidates, on sampled `queries`."""

    def __init__(self, sparse: list[Candidate], queries: int, precision: str) -> None:
        self._sparse, self._queries, self._precision = sparse, queries, precision
        self._generator = torch.Generator().manual_seed(0)  # the program's is left alone
        self._warm: set[Hashable] = set()

    def _candidates(self, seen: Seen) -> list[Candidate]:
        target = target_of(seen.q.device)
        precisions = ["full", "int8", "int8_int8"]
        precisions += ["int8_fp8"] * bool(target.fp8 or not target.vendor)
        obstacle = SolAttention().obstacle(
            seen.q, seen.k, 2, seen.mask, seen.is_causal, None, None, seen.text
        )
        sparse = [] if obstacle else self._sparse
        return [SDPA, *(Candidate("sage", precision) for precision in precisions), *sparse]

    def _call(self, candidate: Candidate, seen: Seen) -> tuple[Callable[[], Tensor], float]:
        """Bind the candidate's call. Also returns its share of exact blocks."""
        if candidate == SDPA:
            return functools.partial(_sdpa, seen), 1.0
        tensors, scale = seen[:4], seen.scale
        if candidate.kind == "sage":
            options = {"is_causal": seen.is_causal, "scale": scale, "precision": candidate.value}
            return functools.partial(sage, *tensors, **options), 1.0
        options = {"tau" if candidate.kind == "position" else "keep": candidate.value}
        options["grouping"] = candidate.kind
        attention = SolAttention(**options, precision=self._precision)
        run = functools.partial(
            attention, *tensors, scale=scale, tensor_layout="HND", text=seen.text
        )
        return run, _exact_share(seen, options)

    def measure(self, seen: Seen) -> dict[Candidate, Figures]:
        """Try each candidate that fits in memory on a valid call in [B, H, T, D]."""
        device, found = seen.q.device, {}
        rows = torch.randperm(seen.q.shape[2], generator=self._generator, device="cpu")
        rows = rows[: self._queries].to(device)
        exact = _exact(seen, rows)
        for candidate in self._candidates(seen):
            try:
                run, share = self._call(candidate, seen)
                out, ms = _output_and_ms(run, device)
                difference = (out[:, :, rows].float() - exact).norm()
                del out
                kind = candidate, seen.q.shape, seen.q.dtype, seen.mask is None
                if device.type != "cpu" and (kind not in self._warm or ms < _SHORT_MS):
                    ms = time_ms(run, 1, device, Clock.WALL)  # the first may have compiled
                    ms = time_ms(run, 5, device, Clock.WALL) if ms < _SHORT_MS else ms
                self._warm.add(kind)
            except torch.OutOfMemoryError:
                continue
            error = (difference / exact.norm().clamp_min(1e-30)).item()
            found[candidate] = Figures(math.inf if math.isnan(error) else error, share, ms)
        return found
