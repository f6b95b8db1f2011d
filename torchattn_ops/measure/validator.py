"""Compare outputs with the ops' float64 definitions, in memory that is linear in the length."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchattn_ops import ops, reference
from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.core.target import target_of
from torchattn_ops.measure import indexer
from torchattn_ops.measure.cases import DSV4_WINDOW, Case, Inputs, gathered
from torchattn_ops.ops.dense.reference import softmax

_SAMPLED_QUERIES, _SAMPLED_ON_A_CACHE = 256, 16
_DIFFERENTIATED_HEADS, _DIFFERENTIATED_LOGITS = 2, 2**24
# Of a 16-bit gradient, and of its worst row. bf16's own rounding takes about half of each.
GRADIENT_TOLERANCE, _GRADIENT_ROW_TOLERANCE = 0.006, 0.03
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


def gradient_fault(pairs: Iterable[tuple[Tensor, Tensor]]) -> str | None:
    """Say which gradient misses its tolerances, given each one with its definition."""
    for name, pair in zip(("q", "k", "v", "attn_sink"), pairs, strict=False):
        # The sink's is a sum of terms that cancel, each with the output's rounding.
        whole = _GRADIENT_ROW_TOLERANCE if name == "attn_sink" else GRADIENT_TOLERANCE
        for what, error, limit in (
            ("error", reference.relative_error(*pair), whole),
            ("worst row's error", reference.row_error(*pair), _GRADIENT_ROW_TOLERANCE),
        ):
            if error > limit:
                return f"{name}'s gradient: {what} {error:.4f}, limit {limit:g}"
    return None


def with_exact_summaries(k: Tensor, v: Tensor, token_dim: int) -> tuple[Tensor, Tensor]:
    """Repeat one key in each block, so that Sol gives one result whichever blocks it selects."""
    block = torch.arange(k.shape[token_dim], device=k.device) // SOL_BLOCK
    # The offset leaves room for a backend that rounds V to FP8 before and after pooling it.
    return k.index_select(token_dim, block), v + 0.05


def _evenly_spaced(count: int, most: int) -> Tensor:
    """Up to `most` indices below `count`, with the first and the last among them."""
    return torch.linspace(0, count - 1, min(count, most), dtype=torch.float64).round().long()


def _dense_rows(
    case: Case, mask: Tensor | None, q: Tensor, k: Tensor, v: Tensor, rows: Tensor
) -> Tensor:
    """Compute `reference.sage` for some rows of one head, whose q, k and v are [T, D]."""
    if mask is not None and case.query_mask:
        mask = mask[:, :, rows]
    if case.causal or case.window is not None:
        behind = rows[:, None] - torch.arange(len(k), device=rows.device)
        reach = math.inf if case.window is None else case.window
        in_sight = (behind >= (0 if case.causal else -reach)) & (behind <= reach)
        mask = in_sight if mask is None else in_sight & mask
    one_head = q[None, None, rows], k[None, None], v[None, None]
    return reference.sage(*one_head, mask, scale=case.scale, softcap=case.softcap)[0, 0]


def _listed_rows(
    case: Case,
    mask: Tensor | None,
    lists: Tensor,
    summaries: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rows: Tensor,
) -> Tensor:
    """`_dense_rows` for `reference.block_sparse`. `lists` has each query block's key blocks."""
    assert case.sparsity
    side = case.sparsity.block_size
    visible = rows.new_ones(len(k), dtype=torch.bool) if mask is None else mask.flatten()
    listed = lists[rows // side]
    q = q[rows].double() * (q.shape[1] ** -0.5 if case.scale is None else case.scale)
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
    return softmax(torch.cat([keys, means], 1)) @ torch.cat([v, vc])


class Validator:
    """Checks the outputs of the cases that share some inputs, on a sample of their queries.

    With `whole`, which is for small cases, every query of Sage and Sol is compared. Gradients
    are compared in every row of two heads.
    """

    def __init__(self, inputs: Inputs, most_heads: int = 2**31, whole: bool = False) -> None:
        self._inputs, self._most_heads, self.whole = inputs, most_heads, whole
        self._expected: dict[Case, list[Tensor]] = {}

    def has_definition(self, case: Case) -> bool:
        """False for Sol by content on a sample, whose definition takes quadratic memory."""
        return self.whole or not case.sparsity or case.sparsity.grouping != "content"

    def error(self, case: Case, out: Any) -> float:
        """The relative L2 error against the definition of `case`; of gradients, the largest.

        For the indexer it is the share of the best columns that were not chosen.
        """
        if case.is_indexer:
            rows = _evenly_spaced(len(out), _SAMPLED_ON_A_CACHE).to(out.device)
            return indexer.missed_share(self._inputs, out, rows)
        return max(reference.relative_error(*pair) for pair in self._pairs(case, out))

    def fault(self, case: Case, out: Any, precision: str) -> str | None:
        """Say how `out` misses the tolerances of its precision. None if it keeps them."""
        if case.op == "sol" and case.sparsity and not self.whole:
            error, limit = self.error(case, out), reference.TOLERANCE[precision] + _SOL_ALLOWANCE
            return None if error <= limit else f"error {error:.4f}, limit {limit:g}"
        if case.backward:
            return gradient_fault(self._pairs(case, out))
        return fault(*self._pairs(case, out)[0], precision)

    def _pairs(self, case: Case, out: Any) -> list[tuple[Tensor, Tensor]]:
        """The sample of the output or of each gradient, and the same sample of the definition."""
        results = out if case.backward else (out,)
        for x, like, name in zip(results, self._inputs, "qkv", strict=False):
            if x.shape != like.shape:
                raise ValueError(f"the output has shape {tuple(x.shape)}, which is not {name}'s")
        queries = case.sizes[1]
        most = queries if self.whole else _SAMPLED_QUERIES
        rows = _evenly_spaced(queries, _SAMPLED_ON_A_CACHE if case.reads_a_cache else most)
        rows = rows.to(results[0].device)
        if case not in self._expected:
            self._expected[case] = (
                self._gradients(case) if case.backward else [self._define(case, rows)]
            )
        samples = (self._sample(case, x, slice(None) if case.backward else rows) for x in results)
        return list(zip(samples, self._expected[case], strict=True))

    def _heads(self, case: Case, x: Tensor) -> list[tuple[int, Tensor]]:
        """The sampled heads of all of the batch: each one's number in H, and its view [T, D]."""
        heads = [each for item in x for each in enumerate(item.unbind(int(not case.heads_first)))]
        most = min(self._most_heads, _DIFFERENTIATED_HEADS) if case.backward else self._most_heads
        return [heads[at] for at in _evenly_spaced(len(heads), most).tolist()]

    def _sample(self, case: Case, x: Tensor, rows: Tensor | slice) -> Tensor:
        if case.reads_a_cache:
            return x.flatten(0, 1)[rows]
        return torch.stack([head[rows] for _, head in self._heads(case, x)])

    def _define(self, case: Case, rows: Tensor) -> Tensor:
        if case.is_dsv4:
            q, window_pool, cmp_pool, sink, slots = self._inputs
            q, slots = (x.flatten(0, 1)[None, rows] for x in (q, slots))
            return reference.sparse_dsv4(q, window_pool, cmp_pool, sink, slots, DSV4_WINDOW)[0]
        if case.is_paged:
            (q, k, v), (_, keys, queries, *_) = gathered(case, self._inputs), case.shape
            exact = []
            for b, at in (divmod(row, queries) for row in rows.tolist()):
                seen = b, None, slice(keys - queries + at + 1)
                one = q[b, None, at, None], k[seen], v[seen]
                exact.append(reference.sage(*one, tensor_layout="NHD")[0, 0])
            return torch.stack(exact)
        if case.sparsity and self.whole:
            args, options = case.arguments(self._inputs)
            return self._sample(case, definition(case.op, args, options, rows.device), rows)
        return torch.stack([attend(*qkv, rows) for attend, qkv in self._each_head(case)])

    def _gradients(self, case: Case) -> list[Tensor]:
        """Differentiate the definition, a few rows at a time. A key's gradient needs them all."""
        found, grad_outs = [], self._heads(case, case.grad_out(self._inputs[0]))
        for (attend, qkv), (_, grad_out) in zip(self._each_head(case), grad_outs, strict=True):
            leaves = [x.double().requires_grad_() for x in qkv]
            every_row = torch.arange(len(grad_out), device=grad_out.device)
            with torch.enable_grad():
                for rows in every_row.split(max(1, _DIFFERENTIATED_LOGITS // case.sizes[2])):
                    attend(*leaves, rows).backward(grad_out[rows].double())
            found.append([x.grad for x in leaves])
        return [torch.stack(heads) for heads in zip(*found, strict=True)]

    def _each_head(self, case: Case) -> Iterator[tuple[Callable[..., Tensor], Inputs]]:
        """Yield each sampled head's definition, a function of q, k, v and rows, and its q, k, v."""
        sparsity, mask = case.sparsity, case.mask(self._inputs[0].device)
        is_given = case.op == "block_sparse"
        given = sparsity.block_indices(self._inputs[0])[0] if sparsity and is_given else None
        heads = zip(*(self._heads(case, x) for x in self._inputs), strict=True)
        for (number, q), (_, k), (_, v) in heads:
            if sparsity is None:
                yield functools.partial(_dense_rows, case, mask), (q, k, v)
                continue
            options = sparsity.options()
            summaries = options.pop("summaries", not is_given)
            if given is None:  # Sol's blocks are those that the `torch` backend selects
                one_head = q[None, :, None], k[None, :, None], mask
                blocks = ops.sol_blocks(*one_head, **options, scale=case.scale, backend="torch")
            lists = blocks.indices[0, 0] if given is None else given[number]
            yield functools.partial(_listed_rows, case, mask, lists, summaries), (q, k, v)
