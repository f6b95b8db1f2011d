"""Errors against float64, on a sample of the queries so that any length fits in memory."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torchattn_ops import ops, reference
from torchattn_ops.cli.benchmark.cases import DSV4_WINDOW, Case, Sparsity, Variant

SAMPLED_QUERIES = 256
_SAMPLED_DSV4_QUERIES = 16


def _listed_rows(
    q: Tensor, k: Tensor, v: Tensor, listed: Tensor, visible: Tensor, side: int, summaries: bool
) -> Tensor:
    """`reference.block_sparse` for some rows of one head, [T, D], in memory linear in T.

    `listed` has those rows' key blocks, or -1.
    """
    q, k, v = q.double() * q.shape[1] ** -0.5, k.double()[visible], v.double()[visible]
    block = visible.nonzero()[:, 0] // side
    lengths = block.bincount(minlength=math.ceil(len(visible) / side)).double()
    kc, vc = (
        x.new_zeros(len(lengths), x.shape[1]).index_add_(0, block, x)
        / lengths.clamp_min(1)[:, None]
        for x in (k, v)
    )
    exact = visible.new_zeros(len(q), len(lengths) + 1).scatter_(1, listed.long() + 1, True)[:, 1:]
    keys = (q @ k.T).masked_fill(~exact[:, block], -math.inf)
    means = (q @ kc.T + lengths.log()).masked_fill(exact | (not summaries), -math.inf)
    return torch.cat([keys, means], 1).softmax(1).nan_to_num() @ torch.cat([v, vc])


class Accuracy:
    """Judges outputs for one case's inputs."""

    def __init__(self, case: Case, inputs: tuple[Tensor, ...]) -> None:
        self._case, self._inputs = case, inputs
        self._expected: dict[Variant, Tensor] = {}
        if case.op == "sparse_dsv4":
            queries, limit = math.prod(case.shape[:2]), _SAMPLED_DSV4_QUERIES
        else:
            queries, limit = case.shape[1], SAMPLED_QUERIES
        spaced = torch.linspace(0, queries - 1, min(queries, limit), dtype=torch.float64)
        self._rows = spaced.round().long().to(inputs[0].device)

    def error(self, out: Tensor, variant: Variant, dense: bool = False) -> float:
        """Relative L2 error against the op's definition, or against `dense` attention."""
        is_dsv4 = self._case.op == "sparse_dsv4"
        if dense:
            variant = variant._replace(sparsity=None)
        if variant not in self._expected:
            self._expected[variant] = self._dsv4() if is_dsv4 else self._attention(variant)
        if out.shape != self._inputs[0].shape:
            raise ValueError(f"the output has shape {tuple(out.shape)}, which is not q's")
        if is_dsv4:
            sampled = out.flatten(0, 1)[self._rows]
        else:
            sampled = torch.stack([head[self._rows] for head in self._heads(out)])
        return reference.relative_error(sampled, self._expected[variant])

    def _heads(self, x: Tensor) -> list[Tensor]:
        """B * H views, each [T, D]."""
        return [head for item in x for head in item.unbind(0 if self._case.op == "sage" else 1)]

    def _dsv4(self) -> Tensor:
        q, window_pool, cmp_pool, sink, slots = self._inputs
        q, slots = (x.flatten(0, 1)[None, self._rows] for x in (q, slots))
        return reference.sparse_dsv4(q, window_pool, cmp_pool, sink, slots, DSV4_WINDOW)[0]

    def _listed(self, sparsity: Sparsity, mask: Tensor | None) -> Tensor:
        """[B * H, the sampled rows, n]. Sol's blocks are the `torch` backend's."""
        q, k, _ = self._inputs
        if self._case.op == "block_sparse":
            indices = sparsity.block_indices(q).expand(len(q), -1, -1, -1)
        else:
            indices = ops.sol_blocks(q, k, mask, **sparsity.options(), backend="torch").indices
        return indices[:, :, self._rows // sparsity.block_size].flatten(0, 1)

    def _attention(self, variant: Variant) -> Tensor:
        heads = zip(*map(self._heads, self._inputs), strict=True)
        rows, keys = self._rows, self._case.shape[1]
        sparsity, mask = variant.sparsity, variant.padding.mask(keys, rows.device)
        if sparsity:
            visible = rows.new_ones(keys, dtype=torch.bool) if mask is None else mask.flatten()
            side, summaries = sparsity.block_size, self._case.op == "sol"
            parts = [
                _listed_rows(q[rows], k, v, listed, visible, side, summaries)
                for (q, k, v), listed in zip(heads, self._listed(sparsity, mask), strict=True)
            ]
            return torch.stack(parts)
        if self._case.causal:
            earlier = rows[:, None] >= torch.arange(keys, device=rows.device)
            mask = earlier if mask is None else earlier & mask
        parts = [
            reference.sage(q[None, None, rows], k[None, None], v[None, None], mask)[0, 0]
            for q, k, v in heads
        ]
        return torch.stack(parts)
