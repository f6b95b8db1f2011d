"""Ulysses attention: each rank holds some of the tokens, and attends with some of the heads.

DTensor inputs need nothing from here: pass them to the ops themselves.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from .calls import output_like
from .errors import ArgumentError
from .ops.checks import FLOAT_DTYPES, check_choice, check_qkv
from .ops.library import preparers, register_kernels
from .ops.parallel import refuse_context_parallel
from .sdpa.translate import is_dtensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

__all__ = ["ulysses_sage", "ulysses_sol"]

# Between each layout and [T, B, H, D], in which the ranks' pieces join without a copy.
_TO_TOKENS_FIRST = {"HND": (2, 0, 1, 3), "NHD": (1, 0, 2, 3)}
_FROM_TOKENS_FIRST = {"HND": (1, 2, 0, 3), "NHD": (1, 0, 2, 3)}


def _checked_layout(op: str, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> str:
    layout = options.get("tensor_layout", "NHD" if op == "sol" else "HND")
    check_choice("tensor_layout", layout, tuple(_TO_TOKENS_FIRST))
    check_qkv(q, k, v, layout, options.get("precision", "auto"), options.get("backend", "auto"))
    return layout


def _lengths(q: Tensor, k: Tensor, v: Tensor, group: Any) -> tuple[list[int], list[int]]:
    """Every rank's numbers of queries and of keys. All their other sizes must agree."""
    mine = [len(q), len(k), *q.shape[1:], k.shape[2], v.shape[3], FLOAT_DTYPES.index(q.dtype)]
    sent = torch.tensor(mine, device=q.device)
    received = [torch.empty_like(sent) for _ in range(dist.get_world_size(group))]
    dist.all_gather(received, sent, group=group)
    rows = torch.stack(received).tolist()
    if any(row[2:] != mine[2:] for row in rows):
        seen = [(*row[2:-1], FLOAT_DTYPES[row[-1]]) for row in rows]
        raise ArgumentError(
            "q, k and v may differ between ranks only in their number of tokens; the ranks have "
            f"(batch, heads, head dimension, KV heads, v's head dimension, dtype) = {seen}"
        )
    return [row[0] for row in rows], [row[1] for row in rows]


def _deal_heads(heads: int, kv_heads: int, ranks: int) -> tuple[list[slice], list[slice]]:
    """Each rank's query heads, and the KV heads that those read.

    Ranks get whole groups of query heads. With fewer groups than ranks, each group is cut into
    equal parts, and its KV head goes to every rank that has one of them.
    """
    group = heads // kv_heads
    cuts = max(n for n in range(1, max(ranks // kv_heads, 1) + 1) if group % n == 0)
    bounds = [-(-rank * kv_heads * cuts // ranks) for rank in range(ranks + 1)]
    pairs = list(itertools.pairwise(bounds))
    size = group // cuts
    return (
        [slice(a * size, b * size) for a, b in pairs],
        [slice(a // cuts, -(-b // cuts) if b > a else a // cuts) for a, b in pairs],
    )


def _gather_tokens(x: Tensor, heads: list[slice], lengths: list[int], group: Any) -> Tensor:
    """[this rank's tokens, B, H, D] -> [T, B, this rank's heads, D]."""
    pieces = [x[:, :, part] for part in heads]
    sizes = [piece.numel() for piece in pieces]
    sent = x.new_empty(sum(sizes))
    for piece, place in zip(pieces, sent.split(sizes), strict=True):
        place.view(piece.shape).copy_(piece)
    token = pieces[dist.get_rank(group)].shape[1:]
    result = x.new_empty(sum(lengths), *token)
    arriving = [length * math.prod(token) for length in lengths]
    dist.all_to_all_single(result.view(-1), sent, arriving, sizes, group=group)
    return result


def _scatter_tokens(
    x: Tensor, out: Tensor, heads: list[slice], lengths: list[int], group: Any
) -> None:
    """[T, B, this rank's heads, D] -> `out`, [this rank's tokens, B, H, D]."""
    places = [out[:, :, part] for part in heads]
    sizes = [place.numel() for place in places]
    received = x.new_empty(sum(sizes))
    leaving = [length * math.prod(x.shape[1:]) for length in lengths]
    dist.all_to_all_single(received, x.contiguous().view(-1), sizes, leaving, group=group)
    for place, piece in zip(places, received.split(sizes), strict=True):
        place.copy_(piece.view(place.shape))


def _real(
    op: str, group_name: str, q: Tensor, k: Tensor, v: Tensor, *masks: Any, **kw: Any
) -> Tensor:
    refuse_context_parallel(op)
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError(
            f"ulysses_{op} needs a process group; call torch.distributed.init_process_group "
            f"first, or call {op} on the whole sequence"
        )
    group = dist.distributed_c10d._resolve_process_group(group_name) if group_name else None  # type: ignore[arg-type]
    layout = _checked_layout(op, q, k, v, kw)
    there, back = _TO_TOKENS_FIRST[layout], _FROM_TOKENS_FIRST[layout]
    out = output_like(q, v.shape[-1])
    q, k, v = (x.permute(there) for x in (q, k, v))
    queries, keys = _lengths(q, k, v, group)

    # Check the whole call here: after the exchange a rank that raised alone would hang the rest.
    lengths = ((q, queries), (k, keys), (v, keys))
    whole = (x.new_empty(()).expand(sum(n), *x.shape[1:]).permute(back) for x, n in lengths)
    if preparers[op](*whole, *masks, **kw).is_empty():
        return out.zero_()

    heads, kv_heads = _deal_heads(q.shape[2], k.shape[2], len(queries))
    mine = heads[dist.get_rank(group)]
    masks = tuple(
        mask[..., mine, :, :] if mask is not None and mask.ndim > 2 and mask.shape[-3] > 1 else mask
        for mask in masks
    )
    q = _gather_tokens(q, heads, queries, group).permute(back)
    k, v = (_gather_tokens(x, kv_heads, keys, group).permute(back) for x in (k, v))
    result = getattr(torch.ops.rocmattn, op)(q, k, v, *masks, **kw)
    _scatter_tokens(result.permute(there), out.permute(there), heads, queries, group)
    return out


def _fake(
    op: str, group_name: str, q: Tensor, k: Tensor, v: Tensor, *masks: Any, **kw: Any
) -> Tensor:
    _checked_layout(op, q, k, v, kw)
    return output_like(q, v.shape[-1])


# The exchange is inside an op, so a compiled graph need not know the other ranks' lengths.
for _op in ("sage", "sol"):
    _signature = str(getattr(torch.ops.rocmattn, _op).default._schema).partition("(")[2]
    register_kernels(
        f"_ulysses_{_op}(str group, {_signature}",
        functools.partial(_real, _op),
        functools.partial(_fake, _op),
        tags=(torch.Tag.cudagraph_unsafe,),  # it reads those lengths on the host
    )


def _group_name(group: Any, *tensors: Tensor | None) -> str:
    if any(is_dtensor(tensor) for tensor in tensors):
        raise ArgumentError("a DTensor knows how it is sharded; pass it to sage or sol itself")
    if group is None:
        return ""
    if type(group).__name__ == "DeviceMesh":
        if group.ndim != 1:
            raise ArgumentError("group must be one dimension of the mesh, such as mesh['sp']")
        group = group.get_group()
    if isinstance(group, (int, str)):  # new_group gives an int to ranks that are not members
        raise ArgumentError(f"group must be a process group that this rank is in, got {group!r}")
    return group.group_name


def ulysses_sage(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    group: ProcessGroup | DeviceMesh | None = None,
    **options: Any,
) -> Tensor:
    """`sage` over a sequence that is split among ranks. Every rank of the group must call it.

    Args:
        q, k, v: this rank's consecutive tokens, rank 0 holding the first. Their number may differ
            between ranks.
        attn_mask: the mask of the whole sequence, the same on every rank.
        group: a process group or a one-dimensional device mesh; the default is all ranks.
        options: the keywords of `sage`. `is_causal` refers to the whole sequence.

    Returns:
        This rank's rows of the result.
    """
    name = _group_name(group, q, k, v, attn_mask)
    return torch.ops.rocmattn._ulysses_sage.default(name, q, k, v, attn_mask, **options)


def ulysses_sol(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: ProcessGroup | DeviceMesh | None = None,
    **options: Any,
) -> Tensor:
    """`sol` as `ulysses_sage` is `sage`. Blocks and the sink refer to the whole sequence."""
    name = _group_name(group, q, k, v)
    return torch.ops.rocmattn._ulysses_sol.default(name, q, k, v, **options)
