"""One call of SDPA, and how its shapes map to the ops' [B, H, T, D]."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchattn_ops.core._compat.tracing import certainly, is_fixed, overlaps
from torchattn_ops.core.checks import plain
from torchattn_ops.sdpa.tracing import decide

# Subclasses that stand for an ordinary tensor. They are named because some are slow to import.
_ORDINARY = ("Tensor", "Parameter", "FakeTensor", "FunctionalTensor", "AsyncCollectiveTensor")


class SdpaCall(NamedTuple):
    """SDPA's arguments."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def tensors(self) -> tuple[Tensor, ...]:
        qkv = (self.query, self.key, self.value)
        return qkv if self.attn_mask is None else (*qkv, self.attn_mask)


def with_plain_numbers(call: SdpaCall) -> SdpaCall:
    """Convert a scale or a dropout that is a NumPy number or a 0-D tensor to a Python number."""
    return SdpaCall(
        *call[:4], plain(call.dropout_p), call.is_causal, plain(call.scale), call.enable_gqa
    )


class Broadcast(NamedTuple):
    """A call's leading sizes after broadcasting."""

    batch: list[int]
    heads: int
    kv_heads: int
    is_needed: bool = True  # False if q, k and v are 4-D and have these sizes already


def is_ordinary(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and type(tensor).__name__ in _ORDINARY


def is_dtensor(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"


def _leading(tensor: Tensor, rank: int) -> list[int]:
    """The sizes before the last two, padded with ones to those of a tensor of this rank."""
    return [1] * (rank - tensor.ndim) + list(tensor.shape[:-2])


def _common(sizes: list[int]) -> int | None:
    """The size to which these broadcast, or None if they do not."""
    common = sizes[0]
    for size in sizes[1:]:
        if decide(common == 1):
            common = size
        elif not (decide(size == 1) or decide(size == common)):
            return None
    return common


def _is_usual(call: SdpaCall) -> bool:
    """Whether q, k and v are [B, H, T, D] with one B and H, and there is no mask."""
    q, k, v = call.query.shape, call.key.shape, call.value.shape
    if not (call.attn_mask is None and len(q) == len(k) == len(v) == 4):
        return False
    leading = (q[0] == k[0]) & (q[0] == v[0]) & (q[1] == k[1]) & (q[1] == v[1])
    return certainly(leading & (q[3] == k[3]) & (k[2] == v[2]))


def broadcast(call: SdpaCall) -> Broadcast | None:
    """Broadcast the leading sizes as SDPA does. Returns None if the shapes do not fit together."""
    q, k, v = call.query, call.key, call.value
    if _is_usual(call):
        return Broadcast([q.shape[0]], q.shape[1], q.shape[1], is_needed=False)
    if min(q.ndim, k.ndim, v.ndim) < (3 if call.enable_gqa else 2):
        return None
    if not (decide(q.shape[-1] == k.shape[-1]) and decide(k.shape[-2] == v.shape[-2])):
        return None
    given = max(q.ndim, k.ndim, v.ndim)
    rank = max(given, 4)
    qs, ks, vs = _leading(q, rank), _leading(k, rank), _leading(v, rank)
    batch = []
    for dim in range(rank - 3):
        size = _common([qs[dim], ks[dim], vs[dim]])
        if size is None:
            return None
        batch.append(size)
    kv_heads = _common([ks[-1], vs[-1]])
    if kv_heads is None:
        return None
    if call.enable_gqa:
        heads = qs[-1] if decide(qs[-1] % kv_heads == 0) else None
    else:
        heads = _common([qs[-1], kv_heads])
    if heads is None:
        return None
    mask = call.attn_mask
    if mask is not None:
        if not 2 <= mask.ndim <= max(q.ndim, k.ndim):
            return None
        # SDPA adds the mask to q @ k.mT in place, so only q and k give it room.
        room = [ks[dim] if decide(qs[dim] == 1) else qs[dim] for dim in range(rank - 2)]
        room += [q.shape[-2], k.shape[-2]]
        for dim in range(-mask.ndim, 0):
            if not (decide(mask.shape[dim] == 1) or decide(mask.shape[dim] == room[dim])):
                return None
    is_4d = q.ndim == k.ndim == v.ndim == 4
    fits = (qs[0] == ks[0]) & (qs[0] == vs[0]) & (qs[1] == heads) & (ks[1] == vs[1])
    return Broadcast(batch, heads, kv_heads, is_needed=not (is_4d and certainly(fits)))


def _as_4d(tensor: Tensor, batch: list[int], heads: int | None) -> Tensor:
    """Broadcast to [B, H, T, D]. A mask has `heads=None`, and is expanded only if it must be."""
    if heads is None and tensor.ndim <= 4 and len(batch) == 1:
        return tensor
    # `expand` gets as few sizes as possible, so that a graph of this holds for other sizes too.
    for _ in range(len(batch) + 3 - tensor.ndim):
        tensor = tensor.unsqueeze(0)
    own = list(tensor.shape[:-3])
    if heads is None and all(decide(size == 1) for size in own):
        batch = own
    wanted = [*batch, tensor.shape[-3] if heads is None else heads]
    grows = [
        certainly(tensor.shape[dim] == 1) and not certainly(size == 1)
        for dim, size in enumerate(wanted)
    ]
    if any(grows):
        tensor = tensor.expand(
            *[size if grows[dim] else -1 for dim, size in enumerate(wanted)], -1, -1
        )
    return tensor if tensor.ndim == 4 else tensor.flatten(0, -4)


def _sample(call: SdpaCall, index: int, rank: int) -> SdpaCall:
    """Slice the call at `index` of the first of its `rank` dimensions."""
    q, k, v, mask = [
        x if x.ndim < rank else x[0 if decide(x.shape[0] == 1) else index] for x in call.tensors()
    ]
    return SdpaCall(q, k, v, mask, *call[4:])


def attend_in_4d(call: SdpaCall, sizes: Broadcast, attend: Callable[..., Tensor]) -> Tensor:
    """Call `attend(q, k, v[, mask])` on 4-D tensors, and give its result SDPA's shape."""
    q, k, v, mask, batch = call.query, call.key, call.value, call.attn_mask, sizes.batch
    if not sizes.is_needed:
        return attend(q, k, v) if mask is None else attend(q, k, v, mask)
    rank = max(q.ndim, k.ndim, v.ndim)
    if mask is not None and mask.ndim > 4 and overlaps(mask) and is_fixed(batch[0]):
        # Flattening the batch's dimensions would copy the expanded mask.
        parts = [_sample(call, index, rank) for index in range(batch[0])]
        return torch.stack(
            [attend_in_4d(x, sizes._replace(batch=batch[1:]), attend) for x in parts]
        )
    q, mask = _as_4d(q, batch, sizes.heads), None if mask is None else _as_4d(mask, batch, None)
    k, v = _as_4d(k, batch, sizes.kv_heads), _as_4d(v, batch, sizes.kv_heads)
    out = attend(q, k, v) if mask is None else attend(q, k, v, mask)
    for _ in range(4 - rank):
        out = out.squeeze(0)
    return out.unflatten(0, batch) if rank > 4 else out
