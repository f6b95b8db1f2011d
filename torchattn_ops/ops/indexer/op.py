"""The ops dsv4_indexer and dsv4_indexer_scores. Each function's signature is its op's schema."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.core.registry import define_op, non_default_options
from torchattn_ops.core.spec import OpSpec, Splits, cast_nothing
from torchattn_ops.ops.indexer.spec import IndexerCall


def dsv4_indexer(
    q: Tensor,
    keys: Tensor,
    weights: Tensor,
    starts: Tensor | None,
    ends: Tensor,
    key_scales: Tensor | None = None,
    block_table: Tensor | None = None,
    *,
    topk: int,
    backend: str = "auto",
    fp8_format: str = "ocp",
    shuffled: bool = False,
) -> Tensor:
    """Choose each query's best keys, as DeepSeek-V4's indexer does, in bounded memory.

    Column j scores `key_scales[j] * sum_h weights[i, h] * relu(q[i, h] . keys[j])` for query i.

    Args:
        q: [m, h, d], floating or FP8.
        keys: [n, d], or with `block_table` [pages, page_size, d], in any of q's dtypes. As uint8,
            the last dimension is a row's bytes: d + 4 for pages of FP8 values with fp32 scales, or
            d / 2 + d / 32 for MXFP4.
        weights: [m, h].
        starts, ends: [m], each query's range of columns, read on the device. None starts at 0.
        key_scales: one for each key, [n] or [pages, page_size]. uint8 keys have their own.
        block_table: [B, n], the pages of B sequences, which have m / B consecutive queries each.
            Column j is row `j % page_size` of the sequence's page `j // page_size`. The columns of
            a page that is out of range are skipped.
        topk: how many columns to choose.
        backend: as for `sage`.
        fp8_format: of the values in uint8 pages, "ocp" or "fnuz".
        shuffled: those values lie in tiles of 16 keys by 16 channels, as aiter keeps them.

    Returns:
        int32 [m, topk]: the chosen columns in ascending order, and then -1. Of equal scores the
        earlier wins. A NaN counts as the highest score, and -inf is never chosen.
    """
    options = non_default_options(
        "dsv4_indexer", backend=backend, fp8_format=fp8_format, shuffled=shuffled
    )
    return torch.ops.rocmattn.dsv4_indexer.default(
        q, keys, weights, starts, ends, key_scales, block_table, topk=topk, **options
    )


def dsv4_indexer_scores(
    q: Tensor,
    keys: Tensor,
    weights: Tensor,
    starts: Tensor | None,
    ends: Tensor,
    key_scales: Tensor | None = None,
    block_table: Tensor | None = None,
    *,
    columns: int | None = None,
    fill: bool = True,
    backend: str = "auto",
    fp8_format: str = "ocp",
    shuffled: bool = False,
) -> Tensor:
    """The scores that `dsv4_indexer` ranks, as fp32 [m, columns], with -inf outside each range.

    `columns` is by default all that the keys or the table have. With `fill=False`, what lies
    outside a range is undefined, and so the time follows the ranges and not `columns`.
    """
    options = non_default_options(
        "dsv4_indexer_scores",
        columns=columns,
        fill=fill,
        backend=backend,
        fp8_format=fp8_format,
        shuffled=shuffled,
    )
    return torch.ops.rocmattn.dsv4_indexer_scores.default(
        q, keys, weights, starts, ends, key_scales, block_table, **options
    )


def _layout(arguments: Mapping[str, Any]) -> str:
    """Queries that share a row of the table are "grouped": a shard might end inside a group."""
    table = arguments.get("block_table")
    return "single" if table is None or len(table) == len(arguments["q"]) else "grouped"


def _splits(name: str, tensor: Tensor, layout: str) -> Splits:
    return {} if layout == "grouped" or name in ("keys", "key_scales") else {"batch": 0}


_INDEXER = define_op(
    OpSpec(
        name="dsv4_indexer",
        function=dsv4_indexer,
        call=IndexerCall,
        results=("indices",),
        fixed={"columns": None, "fill": False},
        splits=_splits,
        layout_of=_layout,
        autocast=cast_nothing,  # a cast would change the choice
        attends_over_tokens=False,
    )
)
define_op(
    dataclasses.replace(
        _INDEXER,
        name="dsv4_indexer_scores",
        function=dsv4_indexer_scores,
        results=("scores",),
        fixed={"topk": None},
    )
)
