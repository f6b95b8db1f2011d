"""The ops sol, sol_blocks and block_sparse. Each function's signature is its op's schema."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.common.qkv import batch_and_heads
from torchattn_ops.core.checks import plain
from torchattn_ops.core.registry import define_op, non_default_options
from torchattn_ops.core.spec import OpSpec, Splits
from torchattn_ops.ops.sparse.spec import (
    BlockSparseBackwardCall,
    BlockSparseCall,
    SolBackwardCall,
    SolBlocksCall,
    SolCall,
)


class Blocks(NamedTuple):
    """What `sol_blocks` returns. By content, block i holds `order[..., 64 * i : 64 * (i + 1)]`."""

    indices: Tensor  # int32 [B, H, query blocks, key blocks]: the exact ones, rising, and then -1
    counts: Tensor  # int32 [B, H, query blocks]
    query_order: Tensor | None  # int64 [B, H, Tq]; None by position
    key_order: Tensor | None  # int64 [B, KV heads, Tk]


def sol(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    scale: float | None = None,
    tau: float = 1.0,
    thresh_type: str = "diag",
    kv_splits: int = 1,
    sink_tokens: int = 0,
    sink_start: int | None = None,
    exact_sink_queries: bool = False,
    tensor_layout: str = "NHD",
    precision: str = "auto",
    backend: str = "auto",
    keep: float | None = None,
    grouping: str = "position",
    neighbours: bool = True,
    summaries: bool = True,
    block_size: Sequence[int] = (64, 64),
    keep_rounding: str = "up",
) -> Tensor:
    """Sol-Attn: lossy, block-sparse, non-causal self-attention.

    Each block of 64 queries attends exactly to the key blocks that score highest for it and
    to its neighbours. Every other block is replaced by its mean key and mean value.

    Args:
        q, k, v: fp16, bf16 or fp32. The heads of k and v must divide q's. With fewer queries
            than keys, the queries stand at the last keys' positions.
        attn_mask: over keys alone, [B or 1, 1, 1, Tk]; boolean (True is visible) or additive.
        scale: multiplies the logits; the default is `D ** -0.5`.
        tau: a block is exact when it scores this many standard deviations above the mean.
        thresh_type: "diag" estimates that deviation channel by channel; "exact" computes it.
        kv_splits: 1, 2 or 4. A scheduling hint; the result does not depend on it.
        sink_tokens, sink_start: keys that are exact for every query. Without `sink_start`
            they are the last `sink_tokens`.
        exact_sink_queries: queries in the sink's blocks attend to every key exactly.
        tensor_layout: "NHD" for [B, T, H, D], "HND" for [B, H, T, D].
        precision, backend: as for `sage`.
        keep: in place of `tau`, the share of the key blocks that each query block takes.
        grouping: "position" makes blocks of 64 neighbours. "content" makes them of like tokens,
            which loses far less on real models.
        neighbours: by position, a query block's own and adjoining key blocks are exact too.
        summaries: False drops the other blocks. With `keep` and no neighbours, that is SLA.
        block_size: for SLA by position, the queries and the keys in a block; each is 64 or 128.
        keep_rounding: "up" or "down", to a whole number of blocks. Other SLA kernels round down.
    """
    options = non_default_options(
        "sol",
        scale=plain(scale),
        tau=plain(tau),
        thresh_type=thresh_type,
        kv_splits=kv_splits,
        sink_tokens=sink_tokens,
        sink_start=sink_start,
        exact_sink_queries=exact_sink_queries,
        tensor_layout=tensor_layout,
        precision=precision,
        backend=backend,
        keep=plain(keep),
        grouping=grouping,
        neighbours=neighbours,
        summaries=summaries,
        block_size=block_size,
        keep_rounding=keep_rounding,
    )
    return torch.ops.rocmattn.sol.default(q, k, v, attn_mask, **options)


def sol_blocks(
    q: Tensor,
    k: Tensor,
    attn_mask: Tensor | None = None,
    *,
    scale: float | None = None,
    tau: float = 1.0,
    thresh_type: str = "diag",
    sink_tokens: int = 0,
    sink_start: int | None = None,
    exact_sink_queries: bool = False,
    tensor_layout: str = "NHD",
    backend: str = "auto",
    keep: float | None = None,
    grouping: str = "position",
    neighbours: bool = True,
    block_size: Sequence[int] = (64, 64),
    keep_rounding: str = "up",
) -> Blocks:
    """The key blocks that `sol` makes exact with these arguments, as `block_sparse` takes them."""
    options = non_default_options(
        "sol_blocks",
        scale=plain(scale),
        tau=plain(tau),
        thresh_type=thresh_type,
        sink_tokens=sink_tokens,
        sink_start=sink_start,
        exact_sink_queries=exact_sink_queries,
        tensor_layout=tensor_layout,
        backend=backend,
        keep=plain(keep),
        grouping=grouping,
        neighbours=neighbours,
        block_size=block_size,
        keep_rounding=keep_rounding,
    )
    indices, counts, query_order, key_order = torch.ops.rocmattn.sol_blocks.default(
        q, k, attn_mask, **options
    )
    if grouping == "position":
        return Blocks(indices, counts, None, None)
    return Blocks(indices, counts, query_order, key_order)


def block_sparse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    block_counts: Tensor | None = None,
    attn_mask: Tensor | None = None,
    *,
    block_size: Sequence[int] = (64, 64),
    summaries: bool = False,
    scale: float | None = None,
    tensor_layout: str = "HND",
    precision: str = "auto",
    backend: str = "auto",
) -> Tensor:
    """Attention in which each block of queries sees the key blocks that are listed for it.

    Args:
        q, k, v: as for `sage`.
        block_indices: int32 or int64 [B or 1, H or 1, query blocks, n], in any order. An index out
            of range is skipped. `sol_blocks` and `to_block_indices` make them.
        block_counts: [B or 1, H or 1, query blocks]: the length of each row. None means all n.
        attn_mask: over keys alone, as for `sol`.
        block_size: the queries and the keys in a block; each is 64 or 128.
        summaries: each unlisted block counts as one key, its mean, as in `sol`.
        scale, tensor_layout, precision, backend: as for `sage`.

    Returns:
        A tensor with q's dtype and order in memory. A row that sees no key is zero.
    """
    args = q, k, v, block_indices, block_counts, attn_mask
    options = non_default_options(
        "block_sparse",
        block_size=block_size,
        summaries=summaries,
        scale=plain(scale),
        tensor_layout=tensor_layout,
        precision=precision,
        backend=backend,
    )
    return torch.ops.rocmattn.block_sparse.default(*args, **options)


def _sol_blocks_splits(name: str, tensor: Tensor, layout: str) -> Splits:
    """A single KV head is not replicated: its order depends on all its query heads."""
    if name in Blocks._fields:
        return batch_and_heads(name, tensor, "HND")
    heads = {"heads": 1 if layout == "HND" else 2} if name == "k" else {}
    return batch_and_heads(name, tensor, layout) | heads


def _by_content(options: Mapping[str, Any]) -> str | None:
    return "sol with grouping='content'" if options.get("grouping") == "content" else None


def _block_sparse_splits(name: str, tensor: Tensor, layout: str) -> Splits:
    return batch_and_heads(name, tensor, "HND" if name.startswith("block_") else layout)


SOL = define_op(
    OpSpec(
        name="sol",
        function=sol,
        call=SolCall,
        backward_call=SolBackwardCall,
        without_backward=_by_content,
        schema_types={"kv_splits": "int", "block_size": "int[2]"},
        splits=batch_and_heads,
        packages=("aiter",),
        stands_for_sdpa=True,
    )
)
define_op(
    OpSpec(
        name="sol_blocks",
        function=sol_blocks,
        call=SolBlocksCall,
        results=Blocks._fields,
        schema_types={"block_size": "int[2]"},
        fixed={"v": None, "precision": "full", "summaries": False, "kv_splits": 1},
        splits=_sol_blocks_splits,
        packages=("aiter",),
    )
)
define_op(
    OpSpec(
        name="block_sparse",
        function=block_sparse,
        call=BlockSparseCall,
        backward_call=BlockSparseBackwardCall,
        schema_types={"block_size": "int[2]"},
        splits=_block_sparse_splits,
        packages=("aiter",),
    )
)
