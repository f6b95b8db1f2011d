"""Compare outputs with the ops' float64 definitions, in memory that is linear in the length."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchattn_ops import ops, reference
from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.core.target import target_of
from torchattn_ops.measure.cases import DSV4_WINDOW, Case, Inputs

_SAMPLED_QUERIES, _SAMPLED_DSV4_QUERIES = 256, 16
# Some of Sol's blocks lie at its threshold. One that falls on the other side moves its rows far.
_SOL_ALLOWANCE = 0.05
NOT_FINITE = "the output is not finite"


def resolved_precision(precision: str | None, device: torch.device) -> str:
    """The key of `reference.TOLERANCE` that a call at this precision must keep to."""
    if precision in (None, "auto"):
        return "int8" if target_of(device).fp8 is None else "int8_fp8"
    return str(precision)


def definition(
    op: str,
    args: Sequence[Any],
    options: Mapping[str, Any],
    device: torch.device,
    backend: str = "auto",
) -> Any:
    """Compute an op's whole result in float64, which takes quadratic memory.

    Sol by content is defined given the blocks that `backend` finds on `device`.
    """
    if options.get("grouping") == "content":
        found = ops.sol_blocks(args[0].to(device), args[1].to(device), **options, backend=backend)
        options = {**options, "blocks": [x.to(args[0].device) for x in found if x is not None]}
    return getattr(reference, op)(*args, **options)


def fault(actual: Tensor, expected: Tensor, precision: str) -> str | None:
    """Say how a result misses the tolerances of its precision. None if it keeps them."""
    if not math.isfinite(reference.relative_error(actual, expected)):
        return NOT_FINITE
    return reference.fault(actual, expected, precision)


def with_exact_summaries(k: Tensor, v: Tensor, token_dim: int) -> tuple[Tensor, Tensor]:
    """Repeat one key in each block, so that Sol gives one result whichever blocks it selects."""
    block = torch.arange(k.shape[token_dim], device=k.device) // SOL_BLOCK
    # The offset leaves room for a backend that rounds V to FP8 before and after pooling it.
    return k.index_select(token_dim, block), v + 0.05


def _evenly_spaced(count: int, most: int) -> Tensor:
    """Up to `most` indices below `count`, with the first and the last among them."""
    return torch.linspace(0, count - 1, min(count, most), dtype=torch.float64).round().long()


def _listed_rows(
    q: Tensor, k: Tensor, v: Tensor, listed: Tensor, visible: Tensor, side: int, summaries: bool
) -> Tensor:
    """Compute `reference.block_sparse` for some rows of one head, in memory linear in T.

    q has been scaled, k and v are [T, D], and `listed` has those rows' key blocks, or -1.
    """
    k, v = k.double()[visible], v.double()[visible]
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


class Validator:
    """Checks the outputs of the cases that share some inputs, on a sample of their queries.

    With `whole`, which is for small cases, every query of Sage and Sol is compared.
    """

    def __init__(self, inputs: Inputs, most_heads: int = 2**31, whole: bool = False) -> None:
        self._inputs, self._most_heads, self.whole = inputs, most_heads, whole
        self._expected: dict[Case, Tensor] = {}

    def has_definition(self, case: Case) -> bool:
        """False for Sol by content on a sample, whose definition takes quadratic memory."""
        return self.whole or not case.sparsity or case.sparsity.grouping != "content"

    def error(self, case: Case, out: Tensor) -> float:
        """The relative L2 error of `out` against the definition of `case`."""
        return reference.relative_error(*self._pair(case, out))

    def fault(self, case: Case, out: Tensor, precision: str) -> str | None:
        """Say how `out` misses the tolerances of its precision. None if it keeps them."""
        if case.op != "sol" or not case.sparsity or self.whole:
            return fault(*self._pair(case, out), precision)
        error, limit = self.error(case, out), reference.TOLERANCE[precision] + _SOL_ALLOWANCE
        return None if error <= limit else f"error {error:.4f}, limit {limit:g}"

    def _pair(self, case: Case, out: Tensor) -> tuple[Tensor, Tensor]:
        """The sample of `out`, and the same sample of the definition."""
        if out.shape != self._inputs[0].shape:
            raise ValueError(f"the output has shape {tuple(out.shape)}, which is not q's")
        queries = case.sizes[1]
        most = queries if self.whole else _SAMPLED_QUERIES
        rows = _evenly_spaced(queries, _SAMPLED_DSV4_QUERIES if case.is_dsv4 else most)
        rows = rows.to(out.device)
        if case not in self._expected:
            self._expected[case] = self._define(case, rows)
        return self._sample(case, out, rows), self._expected[case]

    def _heads(self, case: Case, x: Tensor) -> list[tuple[int, Tensor]]:
        """The sampled heads of all of the batch: each one's number in H, and its view [T, D]."""
        heads = [each for item in x for each in enumerate(item.unbind(int(not case.heads_first)))]
        return [heads[at] for at in _evenly_spaced(len(heads), self._most_heads).tolist()]

    def _sample(self, case: Case, x: Tensor, rows: Tensor) -> Tensor:
        if case.is_dsv4:
            return x.flatten(0, 1)[rows]
        return torch.stack([head[rows] for _, head in self._heads(case, x)])

    def _define(self, case: Case, rows: Tensor) -> Tensor:
        if case.is_dsv4:
            q, window_pool, cmp_pool, sink, slots = self._inputs
            q, slots = (x.flatten(0, 1)[None, rows] for x in (q, slots))
            return reference.sparse_dsv4(q, window_pool, cmp_pool, sink, slots, DSV4_WINDOW)[0]
        if case.sparsity and self.whole:
            args, options = case.arguments(self._inputs)
            return self._sample(case, definition(case.op, args, options, rows.device), rows)
        mask, keys, scale = case.mask(rows.device), case.sizes[2], case.scale
        heads = zip(*(self._heads(case, x) for x in self._inputs), strict=True)
        if sparsity := case.sparsity:
            visible = rows.new_ones(keys, dtype=torch.bool) if mask is None else mask.flatten()
            side, is_sol, parts = sparsity.block_size, case.op == "sol", []
            given = None if is_sol else sparsity.block_indices(self._inputs[0])[0]
            for (number, q), (_, k), (_, v) in heads:
                if given is None:  # Sol's blocks are those that the `torch` backend selects
                    one_head = q[None, :, None], k[None, :, None], mask
                    blocks = ops.sol_blocks(
                        *one_head, **sparsity.options(), scale=scale, backend="torch"
                    )
                listed = (blocks.indices[0, 0] if given is None else given[number])[rows // side]
                scaled = q[rows].double() * (q.shape[1] ** -0.5 if scale is None else scale)
                parts.append(_listed_rows(scaled, k, v, listed, visible, side, is_sol))
            return torch.stack(parts)
        if mask is not None and case.query_mask:
            mask = mask[:, :, rows]
        if case.causal:
            earlier = rows[:, None] >= torch.arange(keys, device=rows.device)
            mask = earlier if mask is None else earlier & mask
        parts = [
            reference.sage(q[None, None, rows], k[None, None], v[None, None], mask, scale=scale)[
                0, 0
            ]
            for (_, q), (_, k), (_, v) in heads
        ]
        return torch.stack(parts)
