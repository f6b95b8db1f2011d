"""Errors against float64, on a sample of the queries so that any length fits in memory."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ... import reference
from ...calls import SOL_BLOCK
from .cases import DSV4_WINDOW, Case

SAMPLED_QUERIES = 256
_SAMPLED_DSV4_QUERIES = 16


def _sol_rows(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, tau: float) -> Tensor:
    """`reference.sol` for some rows of one head, [T, D], in memory linear in T."""
    q, k, v = q.double() * q.shape[1] ** -0.5, k.double(), v.double()
    block = torch.arange(len(q), device=q.device) // SOL_BLOCK
    lengths = block.bincount().double()
    qc, kc, vc = (
        x.new_zeros(len(lengths), x.shape[1]).index_add_(0, block, x) / lengths[:, None]
        for x in (q, k, v)
    )
    probe = qc[block[rows]] * math.log2(math.e)
    spread = (probe.square() @ kc.var(0, correction=0) + 1e-6).sqrt()
    near = (block[rows, None] - block[::SOL_BLOCK]).abs() <= 1
    exact = near | (probe @ (kc - kc.mean(0)).T > tau * spread[:, None])
    keys = (q[rows] @ k.T).masked_fill(~exact[:, block], -math.inf)
    summaries = (q[rows] @ kc.T + lengths.log()).masked_fill(exact, -math.inf)
    return torch.cat([keys, summaries], 1).softmax(1) @ torch.cat([v, vc])


class Accuracy:
    """Judges outputs for one case's inputs."""

    def __init__(self, case: Case, inputs: tuple[Tensor, ...]) -> None:
        self._case, self._inputs = case, inputs
        self._expected: dict[float | None, Tensor] = {}
        queries = len(self._queries_first(inputs[0]))
        limit = _SAMPLED_DSV4_QUERIES if case.op == "sparse_dsv4" else SAMPLED_QUERIES
        spaced = torch.linspace(0, queries - 1, min(queries, limit), dtype=torch.float64)
        self._rows = spaced.round().long().to(inputs[0].device)

    def error(self, out: Tensor, tau: float | None = None) -> float:
        """Relative L2 error against exact attention, or against Sol's definition at `tau`."""
        if tau not in self._expected:
            is_dsv4 = self._case.op == "sparse_dsv4"
            self._expected[tau] = self._dsv4() if is_dsv4 else self._attention(tau)
        if out.shape != self._inputs[0].shape:
            raise ValueError(f"the output has shape {tuple(out.shape)}, which is not q's")
        return reference.relative_error(self._queries_first(out)[self._rows], self._expected[tau])

    def _queries_first(self, x: Tensor) -> Tensor:
        return (x.transpose(1, 2) if self._case.op == "sage" else x).flatten(0, 1)

    def _dsv4(self) -> Tensor:
        q, window_pool, cmp_pool, sink, slots = self._inputs
        q, slots = (x.flatten(0, 1)[None, self._rows] for x in (q, slots))
        return reference.sparse_dsv4(q, window_pool, cmp_pool, sink, slots, DSV4_WINDOW)[0]

    def _attention(self, tau: float | None) -> Tensor:
        heads = zip(*(self._queries_first(x).unbind(1) for x in self._inputs), strict=True)
        rows = self._rows
        if tau is not None:
            return torch.stack([_sol_rows(q, k, v, rows, tau) for q, k, v in heads], 1)
        mask = None
        if self._case.causal:
            mask = rows[:, None] >= torch.arange(self._case.shape[1], device=rows.device)
        parts = [
            reference.sage(q[None, None, rows], k[None, None], v[None, None], mask)[0, 0]
            for q, k, v in heads
        ]
        return torch.stack(parts, 1)
