"""The ops behind `distributed.ulysses_sage` and `ulysses_sol`.

The exchange is inside an op, so a compiled graph need not know the other ranks' lengths. The
backward exchanges q, k and v again, so that the forward keeps only this rank's tokens.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist  # `import torch` has loaded this much of it
from torch import Tensor

from torchattn_ops.common.qkv import check_qkv
from torchattn_ops.core import gradients
from torchattn_ops.core._compat.torch import process_group
from torchattn_ops.core.arithmetic import cdiv
from torchattn_ops.core.checks import FLOAT_DTYPES, check_choice
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.registry import refuse_context_parallel, register_kernels, specs
from torchattn_ops.core.spec import OpSpec
from torchattn_ops.core.strides import output_like
from torchattn_ops.ops.dense.op import SAGE
from torchattn_ops.ops.sparse.op import SOL

# Between each layout and [T, B, H, D], in which the ranks' pieces join without a copy.
_TO_TOKENS_FIRST = {"HND": (2, 0, 1, 3), "NHD": (1, 0, 2, 3)}
_FROM_TOKENS_FIRST = {"HND": (1, 2, 0, 3), "NHD": (1, 0, 2, 3)}


def _checked_layout(spec: OpSpec, args: Sequence[Any], options: dict[str, Any]) -> str:
    layout, (q, k, v) = spec.layout(options), args[:3]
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
    bounds = [cdiv(rank * kv_heads * cuts, ranks) for rank in range(ranks + 1)]
    pairs = list(itertools.pairwise(bounds))
    size = group // cuts
    return (
        [slice(a * size, b * size) for a, b in pairs],
        [slice(a // cuts, cdiv(b, cuts) if b > a else a // cuts) for a, b in pairs],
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
    """Run the second all-to-all: [T, B, this rank's heads, D] -> this rank's tokens in `out`.

    A head that several ranks have gets the sum of theirs.
    """
    sizes = [out[:, :, part].numel() for part in heads]
    received = x.new_empty(sum(sizes))
    leaving = [length * math.prod(x.shape[1:]) for length in lengths]
    dist.all_to_all_single(received, x.contiguous().view(-1), sizes, leaving, group=group)
    is_shared = sum(sizes) > out.numel()
    total = torch.zeros_like(out, dtype=torch.float32) if is_shared else out
    for part, piece in zip(heads, received.split(sizes), strict=True):
        place = total[:, :, part]
        (place.add_ if is_shared else place.copy_)(piece.view(place.shape))
    if is_shared:
        out.copy_(total)


class _Side(NamedTuple):
    """How the ranks exchange the tensors that are shaped as q is, or those shaped as k is."""

    heads: list[slice]  # each rank's, after the exchange
    lengths: list[int]  # each rank's, before it
    layout: str
    group: Any

    def mine(self) -> slice:
        return self.heads[dist.get_rank(self.group)]

    def gather(self, x: Tensor) -> Tensor:
        x = x.permute(_TO_TOKENS_FIRST[self.layout])
        whole = _gather_tokens(x, self.heads, self.lengths, self.group)
        return whole.permute(_FROM_TOKENS_FIRST[self.layout])

    def scatter(self, x: Tensor, out: Tensor) -> None:
        there = _TO_TOKENS_FIRST[self.layout]
        _scatter_tokens(x.permute(there), out.permute(there), self.heads, self.lengths, self.group)


def _group(spec: OpSpec, name: str) -> Any:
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
    return process_group(name) if name else None


def _agree(
    spec: OpSpec, group_name: str, args: Sequence[Any], kw: dict[str, Any]
) -> tuple[_Side, _Side] | None:
    """Check the whole call, and plan the exchanges of queries and of keys. None if it is empty.

    After an exchange, a rank that raised alone would hang the rest.
    """
    group = _group(spec, group_name)
    layout = _checked_layout(spec, args, kw)
    q, k, v = (x.permute(_TO_TOKENS_FIRST[layout]) for x in args[:3])
    queries, keys = _lengths(q, k, v, group)
    whole = (
        x.new_empty(()).expand(sum(lengths), *x.shape[1:]).permute(_FROM_TOKENS_FIRST[layout])
        for x, lengths in ((q, queries), (k, keys), (v, keys))
    )
    if spec.prepare(*whole, *args[3:], **kw).is_empty():
        return None
    heads, kv_heads = _assign_heads(q.shape[2], k.shape[2], len(queries))
    return _Side(heads, queries, layout, group), _Side(kv_heads, keys, layout, group)


def _own_heads(spec: OpSpec, of_q: _Side, of_k: _Side, args: Sequence[Any]) -> list[Tensor | None]:
    """Return the op's positional arguments for this rank's heads, over all the tokens."""
    own: list[Tensor | None] = [of_q.gather(args[0]), of_k.gather(args[1]), of_k.gather(args[2])]
    for name, x in zip(spec.tensor_names[3:], args[3:], strict=False):
        if name == "attn_sink" and x is not None:
            x = x[of_q.mine()]
        elif x is not None and x.ndim > 2 and x.shape[-3] > 1:
            x = x[..., of_q.mine(), :, :]
        own.append(x)
    return own


def _new_output(spec: OpSpec, group_name: str, *args: Any, **kw: Any) -> Tensor:
    _checked_layout(spec, args, kw)
    return output_like(args[0], args[2].shape[-1])


def _forward(spec: OpSpec, group_name: str, *args: Any, **kw: Any) -> Tensor:
    """Exchange tokens for heads, run the op, and exchange the result back."""
    refuse_context_parallel(spec)
    sides, out = _agree(spec, group_name, args, kw), output_like(args[0], args[2].shape[-1])
    if sides is None:
        return out.zero_()
    op = getattr(torch.ops.rocmattn, spec.name).default
    sides[0].scatter(op(*_own_heads(spec, *sides, args), **kw), out)
    return out


def _new_gradients(spec: OpSpec, *given: Any, **kw: Any) -> tuple[Tensor, ...]:
    """Allocate the results of `_backward`, given its arguments."""
    named = dict(zip(spec.tensor_names, given[len(gradients.LEADING) + 1 :], strict=False))
    grads = [output_like(named[name], named[name].shape[-1]) for name in "qkv"]
    if "attn_sink" in spec.parameters:
        sink = named.get("attn_sink")
        grads.append(grads[0].new_empty(0) if sink is None else sink.new_empty(sink.shape))
    return tuple(grads)


def _backward(spec: OpSpec, *given: Any, **kw: Any) -> tuple[Tensor, ...]:
    """Exchange as the forward did, run the op's backward, and exchange the gradients back.

    The sink's gradient is zero but for this rank's heads, so the ranks' gradients add up to the
    whole, as those of any other replicated parameter do.
    """
    grad_out, _, out, group_name, *args = given
    sides, grads = _agree(spec, group_name, args, kw), _new_gradients(spec, *given)
    if sides is None:
        return tuple(grad.zero_() for grad in grads)
    of_q, of_k = sides
    leading = of_q.gather(grad_out), None, None if out is None else of_q.gather(out)
    op = getattr(torch.ops.rocmattn, f"_{spec.name}_backward").default
    own = op(*leading, *_own_heads(spec, of_q, of_k, args), **kw)
    for side, ours, grad in zip((of_q, of_k, of_k), own, grads, strict=False):
        side.scatter(ours, grad)
    if grads[3:]:
        grads[3].zero_()[of_q.mine()] = own[3]
    return grads


def _define(spec: OpSpec) -> None:
    """Define `_ulysses_<op>` and its backward. Each has a group's name before q."""
    forward = dataclasses.replace(
        spec, autocast=lambda args, dtype: [None, *spec.autocast(args[1:], dtype)]
    )
    for like, real, fake in (
        (forward, _forward, _new_output),
        (specs[f"_{spec.name}_backward"], _backward, _new_gradients),
    ):
        register_kernels(
            like,
            functools.partial(real, spec),
            functools.partial(fake, spec),
            name=f"_ulysses_{like.name.removeprefix('_')}",
            arguments=like.arguments.replace("Tensor q,", "str group, Tensor q,"),
            tags=(torch.Tag.cudagraph_unsafe,),  # it reads the ranks' lengths on the host
            has_backward=like is forward,
        )


_define(SAGE)
_define(SOL)
