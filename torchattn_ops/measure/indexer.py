"""The indexer's inputs for the benchmark and the self-test, its baseline, and its error."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from torchattn_ops import reference
from torchattn_ops.core.arithmetic import cdiv
from torchattn_ops.core.registry import specs
from torchattn_ops.core.target import target_of
from torchattn_ops.ops.indexer.keys import MXFP4_GROUP
from torchattn_ops.ops.indexer.spec import IndexerCall
from torchattn_ops.ops.indexer.torch import sequence_keys

HEADS, DIM, TOPK, PAGE_SIZE = 64, 128, 512, 64
KEY_KINDS = ("floating", "fp8", "mxfp4")
RATIO = 4  # tokens for each key
_BASELINE_SCORES = 2**28  # at a time, before the heads are summed

Inputs = tuple[Tensor, ...]  # q, keys, weights, starts, ends, block_table


def make_inputs(
    shape: tuple[int, ...],
    kind: str,
    dtype: torch.dtype,
    device: torch.device,
    generator: torch.Generator | None = None,
) -> Inputs:
    """Make a call of `shape` (B, m, keys, h): the last m tokens of B sequences, in shuffled pages.

    FP8 keys come with FP8 queries, in the GPU's own format if it has one.
    """
    batch, queries, keys, heads = shape
    pages = batch * cdiv(keys, PAGE_SIZE)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    def random_bytes(low: int, high: int, width: int) -> Tensor:
        shape = pages, PAGE_SIZE, width
        return torch.randint(
            low, high, shape, generator=generator, device=device, dtype=torch.uint8
        )

    q, pool = normal(batch * queries, heads, DIM), normal(pages, PAGE_SIZE, DIM)
    if kind == "fp8":
        fp8 = target_of(device).fp8 or torch.float8_e4m3fn
        parts = pool.to(fp8).flatten(1), normal(pages, PAGE_SIZE).float().abs() / 8 + 1
        q, pool = (
            q.to(fp8),
            torch.cat([x.view(torch.uint8) for x in parts], 1).view(pages, PAGE_SIZE, -1),
        )
    if kind == "mxfp4":
        pool = torch.cat(
            [random_bytes(0, 256, DIM // 2), random_bytes(125, 127, DIM // MXFP4_GROUP)], 2
        )
    behind = torch.arange(queries - 1, -1, -1, dtype=torch.int32, device=device) // RATIO
    ends = (keys - behind).repeat(batch)
    table = torch.randperm(pages, generator=generator, device=device).int().view(batch, -1)
    return q, pool, normal(batch * queries, heads), torch.zeros_like(ends), ends, table


def arguments(inputs: Inputs) -> tuple[list[Tensor | None], dict[str, str]]:
    """The arguments that both of the indexer's ops take."""
    is_fnuz = inputs[0].dtype == torch.float8_e4m3fnuz
    return [*inputs[:5], None, inputs[5]], {"fp8_format": "fnuz"} if is_fnuz else {}


def gathered_keys(inputs: Inputs, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the keys as [B, n, d] in `dtype`, and their scales as [B, n or 1]."""
    args, options = arguments(inputs)
    call = specs["dsv4_indexer_scores"].prepare(*args, **options)
    assert isinstance(call, IndexerCall)
    keys, scales, _ = zip(*(sequence_keys(call, b) for b in range(len(inputs[5]))), strict=True)
    return torch.stack(keys).to(dtype), torch.stack(scales)


def bind_baseline(inputs: Inputs, dtype: torch.dtype) -> Callable[[], Tensor]:
    """Choose as one would in plain PyTorch, from keys that are already gathered and decoded."""
    keys, scales = gathered_keys(inputs, dtype)
    batch, count, _ = keys.shape
    q, _, weights, _, ends = (x.unflatten(0, (batch, -1)) for x in inputs[:5])
    column = torch.arange(count, device=q.device)
    step = max(1, _BASELINE_SCORES // (batch * count * q.shape[2]))

    def choose(q: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        by_head = torch.einsum("bmhd,bnd->bmhn", q, keys).relu_()
        scores = (weights[:, :, None] @ by_head)[:, :, 0] * scales[:, None]
        best = scores.masked_fill_(column >= ends[..., None], -torch.inf).topk(min(TOPK, count))
        return best.indices.masked_fill_(best.values == -torch.inf, -1)

    pieces = [x.split(step, 1) for x in (q.to(dtype), weights, ends)]
    return lambda: torch.cat(list(map(choose, *pieces)), 1).flatten(0, 1)


def missed_share(inputs: Inputs, chosen: Tensor, rows: Tensor) -> float:
    """The share of these queries' exact best columns that `chosen` lacks."""
    q, keys, weights, starts, ends, table = inputs
    sample = (
        q[rows],
        keys,
        weights[rows],
        starts[rows],
        ends[rows],
        table[rows * len(table) // len(q)],
    )
    args, options = arguments(sample)
    exact = reference.dsv4_indexer(*args, topk=TOPK, **options)
    is_missed = (exact[:, :, None] != chosen[rows, None]).all(2) & (exact >= 0)
    return float(is_missed.sum() / (exact >= 0).sum().clamp_min(1))
