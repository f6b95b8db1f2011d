"""The ops sol and sol_blocks."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.shapes import certainly
from ..calls import SolBlocksCall, SolCall
from ..errors import ArgumentError
from ..scalars import plain
from .checks import check_choice, check_finite, check_key_mask, check_qkv, checked_scale
from .library import define_op
from .spec import OpSpec, Splits, batch_and_heads

THRESH_TYPES = ("diag", "exact")
KV_SPLITS = (1, 2, 4)
GROUPINGS = ("position", "content")


class Blocks(NamedTuple):
    """What `sol_blocks` returns. Block i holds the tokens `order[..., 64 * i : 64 * (i + 1)]`."""

    indices: Tensor  # int32 [B, H, query blocks, key blocks]: the exact ones, rising, and then -1
    counts: Tensor  # int32 [B, H, query blocks]
    query_order: Tensor | None  # int64 [B, H, Tq]; None by position
    key_order: Tensor | None  # int64 [B, KV heads, Tk]


def _prepare(
    op: str,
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
) -> SolCall:
    check_choice("tensor_layout", tensor_layout, ("HND", "NHD"))
    check_choice("thresh_type", thresh_type, THRESH_TYPES)
    check_choice("kv_splits", kv_splits, KV_SPLITS)
    check_choice("grouping", grouping, GROUPINGS)
    check_finite("tau", tau)
    if isinstance(keep, (int, float)) and not 0 < keep <= 1:
        raise ArgumentError(
            f"keep is the share of key blocks that are exact, above 0 and at most 1, got {keep}"
        )
    check_qkv(q, k, v, tensor_layout, precision, backend)
    token = 2 if tensor_layout == "HND" else 1
    queries, keys = q.shape[token], k.shape[token]
    if certainly(queries > keys):
        raise ArgumentError(
            f"sol is self-attention, so q must be no longer than k; got {queries} and {keys} "
            f"tokens with tensor_layout={tensor_layout!r}. Use sage otherwise."
        )
    if attn_mask is not None:
        check_key_mask(attn_mask, q, keys)
    start = keys - sink_tokens if sink_start is None else sink_start
    if certainly((sink_tokens < 0) | (start < 0) | (start + sink_tokens > keys)):
        raise ArgumentError(
            f"sink_start={sink_start} and sink_tokens={sink_tokens} must give a range inside "
            f"the sequence of {keys} tokens"
        )
    scale, by_content = checked_scale("scale", scale, q.shape[-1]), grouping == "content"
    return (SolCall if op == "sol" else SolBlocksCall)(
        op, q, k, v, layout=tensor_layout, scale=scale, precision=precision, tau=tau,
        thresh_type=thresh_type, sink_start=start, sink_tokens=sink_tokens,
        exact_sink_queries=exact_sink_queries, mask=attn_mask, keep=keep, by_content=by_content,
        neighbours=neighbours and not by_content, summaries=summaries,
    )  # fmt: skip


def _prepare_blocks(q: Tensor, k: Tensor, attn_mask: Tensor | None = None, **kw: Any) -> SolCall:
    return _prepare("sol_blocks", q, k, k, attn_mask, precision="full", summaries=False, **kw)


def _blocks_splits(name: str, tensor: Tensor, layout: str) -> Splits:
    """A single KV head is not replicated: its order depends on all its query heads."""
    if name in Blocks._fields:
        return batch_and_heads(name, tensor, "HND")
    heads = {"heads": 1 if layout == "HND" else 2} if name == "k" else {}
    return batch_and_heads(name, tensor, layout) | heads


SOL = define_op(
    OpSpec(
        name="sol",
        arguments="Tensor q, Tensor k, Tensor v, Tensor? attn_mask=None, *, float? scale=None, "
        'float tau=1.0, str thresh_type="diag", int kv_splits=1, SymInt sink_tokens=0, '
        'SymInt? sink_start=None, bool exact_sink_queries=False, str tensor_layout="NHD", '
        'str precision="auto", str backend="auto", float? keep=None, str grouping="position", '
        "bool neighbours=True, bool summaries=True",
        prepare=functools.partial(_prepare, "sol"),
        splits=batch_and_heads,
        default_layout="NHD",
        packages=("aiter",),
    )
)
define_op(
    OpSpec(
        name="sol_blocks",
        arguments="Tensor q, Tensor k, Tensor? attn_mask=None, *, float? scale=None, "
        'float tau=1.0, str thresh_type="diag", SymInt sink_tokens=0, SymInt? sink_start=None, '
        'bool exact_sink_queries=False, str tensor_layout="NHD", str backend="auto", '
        'float? keep=None, str grouping="position", bool neighbours=True',
        results=Blocks._fields,
        prepare=_prepare_blocks,
        splits=_blocks_splits,
        default_layout="NHD",
        packages=("aiter",),
    )
)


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
    """
    return torch.ops.rocmattn.sol.default(
        q, k, v, attn_mask, scale=plain(scale), tau=plain(tau), thresh_type=thresh_type,
        kv_splits=kv_splits, sink_tokens=sink_tokens, sink_start=sink_start,
        exact_sink_queries=exact_sink_queries, tensor_layout=tensor_layout, precision=precision,
        backend=backend, keep=plain(keep), grouping=grouping, neighbours=neighbours,
        summaries=summaries,
    )  # fmt: skip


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
) -> Blocks:
    """The key blocks that `sol` makes exact with these arguments, as `block_sparse` takes them."""
    indices, counts, query_order, key_order = torch.ops.rocmattn.sol_blocks.default(
        q, k, attn_mask, scale=plain(scale), tau=plain(tau), thresh_type=thresh_type,
        sink_tokens=sink_tokens, sink_start=sink_start, exact_sink_queries=exact_sink_queries,
        tensor_layout=tensor_layout, backend=backend, keep=plain(keep), grouping=grouping,
        neighbours=neighbours,
    )  # fmt: skip
    if grouping == "position":
        return Blocks(indices, counts, None, None)
    return Blocks(indices, counts, query_order, key_order)
