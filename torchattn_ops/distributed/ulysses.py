"""The ops behind `distributed.ulysses_sage` and `ulysses_sol`.

The exchange is inside an op, so a compiled graph need not know the other ranks' lengths.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import torch
import torch.distributed as dist  # `import torch` has loaded this much of it
from torch import Tensor

from torchattn_ops.common.qkv import check_qkv
from torchattn_ops.core._compat.torch import process_group
from torchattn_ops.core.checks import FLOAT_DTYPES, check_choice
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.registry import refuse_context_parallel, register_kernels
from torchattn_ops.core.spec import OpSpec
from torchattn_ops.core.strides import output_like
from torchattn_ops.ops.dense.op import SAGE
from torchattn_ops.ops.sparse.op import SOL

# Between each layout and [T, B, H, D], in which the ranks' pieces join without a copy.
_TO_TOKENS_FIRST = {"HND": (2, 0, 1, 3), "NHD": (1, 0, 2, 3)}
_FROM_TOKENS_FIRST = {"HND": (1, 2, 0, 3), "NHD": (1, 0, 2, 3)}


def _checked_layout(spec: OpSpec, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> str:
    layout = spec.layout(options)
    check_choice("tensor_layout", layout, tuple(_TO_TOKENS_FIRST))
    check_qkv(q, k, v, layout, options.get("precision", "auto"), options.get("backend", "auto"))
    return layout


def _lengths(q: Tensor, k: Tensor, v: Tensor, group: Any) -> tuple[list[int], list[int]]:
    """Gather every rank's numbers of queries and of keys, and check that other sizes agree."""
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


def _assign_heads(heads: int, kv_heads: int, ranks: int) -> tuple[list[slice], list[slice]]:
    """Return each rank's query heads, and the KV heads that those read.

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
    """Run the first all-to-all: [this rank's tokens, B, H, D] -> [T, B, this rank's heads, D]."""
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
    """Run the second all-to-all: [T, B, this rank's heads, D] -> this rank's tokens in `out`."""
    places = [out[:, :, part] for part in heads]
    sizes = [place.numel() for place in places]
    received = x.new_empty(sum(sizes))
    leaving = [length * math.prod(x.shape[1:]) for length in lengths]
    dist.all_to_all_single(received, x.contiguous().view(-1), sizes, leaving, group=group)
    for place, piece in zip(places, received.split(sizes), strict=True):
        place.copy_(piece.view(place.shape))


def _real(
    spec: OpSpec, group_name: str, q: Tensor, k: Tensor, v: Tensor, *masks: Any, **kw: Any
) -> Tensor:
    """Exchange tokens for heads, run the op, and exchange the result back."""
    refuse_context_parallel(spec)
    if not dist.is_available():
        raise RuntimeError(
            f"ulysses_{spec.name} cannot run on this torch, which was built without "
            f"torch.distributed; call {spec.name} on the whole sequence"
        )
    if not dist.is_initialized():
        raise RuntimeError(
            f"ulysses_{spec.name} needs a process group; call torch.distributed.init_process_group "
            f"first, or call {spec.name} on the whole sequence"
        )
    group = process_group(group_name) if group_name else None
    layout = _checked_layout(spec, q, k, v, kw)
    there, back = _TO_TOKENS_FIRST[layout], _FROM_TOKENS_FIRST[layout]
    out = output_like(q, v.shape[-1])
    q, k, v = (x.permute(there) for x in (q, k, v))
    queries, keys = _lengths(q, k, v, group)

    # Check the whole call here: after the exchange a rank that raised alone would hang the rest.
    lengths = ((q, queries), (k, keys), (v, keys))
    whole = (x.new_empty(()).expand(sum(n), *x.shape[1:]).permute(back) for x, n in lengths)
    if spec.prepare(*whole, *masks, **kw).is_empty():
        return out.zero_()

    heads, kv_heads = _assign_heads(q.shape[2], k.shape[2], len(queries))
    mine = heads[dist.get_rank(group)]
    masks = tuple(
        mask[..., mine, :, :] if mask is not None and mask.ndim > 2 and mask.shape[-3] > 1 else mask
        for mask in masks
    )
    q = _gather_tokens(q, heads, queries, group).permute(back)
    k, v = (_gather_tokens(x, kv_heads, keys, group).permute(back) for x in (k, v))
    result = getattr(torch.ops.rocmattn, spec.name)(q, k, v, *masks, **kw)
    _scatter_tokens(result.permute(there), out.permute(there), heads, queries, group)
    return out


def _fake(
    spec: OpSpec, group_name: str, q: Tensor, k: Tensor, v: Tensor, *masks: Any, **kw: Any
) -> Tensor:
    _checked_layout(spec, q, k, v, kw)
    return output_like(q, v.shape[-1])


for _spec in (SAGE, SOL):
    register_kernels(
        _spec,
        functools.partial(_real, _spec),
        functools.partial(_fake, _spec),
        name=f"_ulysses_{_spec.name}",
        arguments=f"str group, {_spec.arguments}",
        tags=(torch.Tag.cudagraph_unsafe,),  # it reads the ranks' lengths on the host
    )
