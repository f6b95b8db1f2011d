"""Decide whether an op can stand in for one SDPA call, and call it so."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import BackendError
from ..ops.checks import FLOAT_DTYPES, MAX_TOKENS
from .policy import Policy
from .speed import sage_backend, why_slower
from .tracing import cannot_guard, certainly, holds, log_native

# Subclasses that stand for an ordinary tensor. They are named because some are slow to import.
_ORDINARY = ("Tensor", "Parameter", "FakeTensor", "FunctionalTensor", "AsyncCollectiveTensor")
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
TRANSFORMED = "it is inside forward-mode differentiation or a torch.func transform"
TRAINING = "an input requires grad, and the ops have no backward; use torch.no_grad() to infer"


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


def is_ordinary(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and type(tensor).__name__ in _ORDINARY


def is_dtensor(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"


def _holds_whole_heads(tensor: Any) -> bool:
    """Whether this is a [B, H, T, D] DTensor that no rank must exchange to attend to."""
    return (
        is_dtensor(tensor)
        and tensor.ndim == 4
        and all(p.is_replicate() or p.is_shard(0) or p.is_shard(1) for p in tensor.placements)
    )


def _ranks_sharing(q: Any) -> int:
    """Among how many ranks the work is split."""
    placements = q.placements if is_dtensor(q) else ()
    return math.prod([q.device_mesh.size(i) for i, p in enumerate(placements) if p.is_shard()])


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if device.type in _AUTOCAST_DEVICES and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def kind_refusal(call: SdpaCall) -> str | None:
    """Why the arguments are not ordinary tensors and numbers, if they are not."""
    sharded = all(_holds_whole_heads(tensor) for tensor in call.tensors())
    for tensor in call.tensors():
        if not isinstance(tensor, Tensor):
            return "query, key, value or attn_mask is not a tensor"
        if tensor.is_nested:
            return "an input is a nested tensor"
        if not sharded and not is_ordinary(tensor):
            return f"an input is a {type(tensor).__name__}, which has its own attention"
        if tensor.layout != torch.strided:
            return "an input is not a dense tensor"
        if tensor.device != call.query.device:
            return "the inputs are on different devices"
    if not isinstance(call.is_causal, bool) or not isinstance(call.enable_gqa, bool):
        return "is_causal or enable_gqa is not a bool"
    if not isinstance(call.dropout_p, (int, float)) or call.dropout_p != 0:
        return "dropout_p is not 0, and the ops have no dropout"
    if call.scale is not None and (
        not isinstance(call.scale, (int, float, torch.SymFloat))
        or certainly(call.scale != call.scale)
        or certainly(abs(call.scale) > 3e38)
    ):
        return "scale is not a finite number"
    return None


def _dtype_refusal(call: SdpaCall, autocast: torch.dtype | None) -> str | None:
    dtype = call.query.dtype
    for tensor in (call.query, call.key, call.value):
        if tensor.dtype not in FLOAT_DTYPES:
            return f"the ops take float16, bfloat16 and float32, not {tensor.dtype}"
        if autocast is None and tensor.dtype != dtype:
            return "query, key and value differ in dtype"
    additive = (torch.float32, dtype) if autocast is None else FLOAT_DTYPES
    if call.attn_mask is not None and call.attn_mask.dtype not in (torch.bool, *additive):
        return f"attn_mask is {call.attn_mask.dtype} but query is {dtype}"
    return None


def _leading(tensor: Tensor, rank: int) -> list[int]:
    """The sizes before the last two, padded with ones to those of a tensor of this rank."""
    return [1] * (rank - tensor.ndim) + list(tensor.shape[:-2])


def _broadcast(sizes: list[int]) -> int | None:
    common = sizes[0]
    for size in sizes[1:]:
        if holds(common == 1):
            common = size
        elif not (holds(size == 1) or holds(size == common)):
            return None
    return common


def _layout(call: SdpaCall) -> tuple[list[int], int, int] | None:
    """The batch sizes, query heads and KV heads after broadcasting; None if they do not fit."""
    q, k, v = call.query, call.key, call.value
    if min(q.ndim, k.ndim, v.ndim) < (3 if call.enable_gqa else 2):
        return None
    if not (holds(q.shape[-1] == k.shape[-1]) and holds(k.shape[-2] == v.shape[-2])):
        return None
    given = max(q.ndim, k.ndim, v.ndim)
    rank = max(given, 4)
    qs, ks, vs = _leading(q, rank), _leading(k, rank), _leading(v, rank)
    batch = []
    for dim in range(rank - 3):
        size = _broadcast([qs[dim], ks[dim], vs[dim]])
        if size is None:
            return None
        batch.append(size)
    kv_heads = _broadcast([ks[-1], vs[-1]])
    if kv_heads is None:
        return None
    if call.enable_gqa:
        heads = qs[-1] if holds(qs[-1] % kv_heads == 0) else None
    else:
        heads = _broadcast([qs[-1], kv_heads])
    if heads is None:
        return None
    mask = call.attn_mask
    if mask is not None:
        if not 2 <= mask.ndim <= max(q.ndim, k.ndim):
            return None
        # SDPA adds the mask to q @ k.mT in place, so only q and k give it room.
        room = [ks[dim] if holds(qs[dim] == 1) else qs[dim] for dim in range(rank - 2)]
        room += [q.shape[-2], k.shape[-2]]
        for dim in range(-mask.ndim, 0):
            if not (holds(mask.shape[dim] == 1) or holds(mask.shape[dim] == room[dim])):
                return None
    return batch, heads, kv_heads


def _size_refusal(call: SdpaCall) -> str | None:
    for tensor in (call.query, call.key, call.value):
        if certainly(tensor.numel() == 0):
            return "an input is empty"
        if tensor.ndim >= 2 and certainly(tensor.shape[-2] > MAX_TOKENS):
            return f"the ops take at most {MAX_TOKENS} tokens"
    if call.is_causal and call.attn_mask is not None:
        return "attn_mask and is_causal are both given, which only some of torch's kernels allow"
    return None


def refuse(policy: Policy, reason: str) -> None:
    """Account for a call that no op can serve."""
    if policy.strict:
        raise BackendError(
            f"this scaled_dot_product_attention call cannot be replaced: {reason}. "
            "With strict=False it is left to torch."
        )
    log_native(reason)


def choose_op(policy: Policy, call: SdpaCall, autocast: torch.dtype | None) -> str | None:
    """The op for a call that passed `kind_refusal`. None, with the reason logged, for torch."""
    reason = _dtype_refusal(call, autocast) or _size_refusal(call)
    layout = _layout(call) if reason is None else None
    if layout is None:
        refuse(
            policy, reason or "the shapes of query, key, value and attn_mask do not fit together"
        )
        return None
    q, masked = call.query, call.attn_mask is not None
    queries, keys = q.shape[-2], call.key.shape[-2]
    heads = math.prod(layout[0]) * layout[1] // _ranks_sharing(q)
    sizes = (heads, queries, keys, q.shape[-1], call.value.shape[-1])
    ops = ["sage"]
    if policy.sol is not None and not masked and not call.is_causal:
        # Lengths that merely agree in an exported example are not self-attention.
        same = certainly if cannot_guard() else holds
        if same(queries == keys) and holds(queries >= policy.sol_min_tokens):
            ops = ["sol", "sage"]
    dtype = q.dtype if autocast is None else autocast
    for op in ops:
        reason = why_slower(op, policy, q.device, dtype, sizes, call.is_causal, masked)
        if reason is None:
            return op
    log_native(str(reason))
    return None


def _as_4d(tensor: Tensor, batch: list[int], heads: int | None) -> Tensor:
    """Broadcast to [B, H, T, D]. With `heads=None`, for a mask, the op does what it can of that."""
    if heads is None and tensor.ndim <= 4 and len(batch) == 1:
        return tensor
    *own, own_heads = _leading(tensor, len(batch) + 3)
    if heads is None and all(holds(size == 1) for size in own):
        batch = own
    wanted = [*batch, own_heads if heads is None else heads]
    if tensor.ndim != len(wanted) + 2 or any(
        certainly(tensor.shape[dim] == 1) and not certainly(size == 1)
        for dim, size in enumerate(wanted)
    ):
        tensor = tensor.expand(*wanted, -1, -1)
    return tensor if tensor.ndim == 4 else tensor.flatten(0, -4)


def run_op(op: str, policy: Policy, call: SdpaCall) -> Tensor:
    """Serve a call with the op that `choose_op` gave."""
    layout = _layout(call)
    assert layout is not None
    batch, heads, kv_heads = layout
    q = _as_4d(call.query, batch, heads)
    k, v = _as_4d(call.key, batch, kv_heads), _as_4d(call.value, batch, kv_heads)
    if op == "sol":
        out = torch.ops.rocmattn.sol.default(
            q, k, v, scale=call.scale, tensor_layout="HND", precision=policy.precision,
            backend=policy.backend, **dict(policy.sol or ()),
        )  # fmt: skip
    else:
        mask = None if call.attn_mask is None else _as_4d(call.attn_mask, batch, None)
        out = torch.ops.rocmattn.sage.default(
            q, k, v, mask, is_causal=call.is_causal, scale=call.scale, smooth_k=policy.smooth_k,
            precision=policy.precision, backend=sage_backend(policy, q.device),
        )  # fmt: skip
    # torch's fused kernels follow q's order in memory. What they cannot take comes out contiguous.
    fused = q is call.query and k is call.key and v is call.value and holds(q.stride(-1) == 1)
    if fused and (q.device.type != "cpu" or holds(q.shape[-1] == v.shape[-1])):
        return out
    out = out.contiguous()
    rank = max(call.query.ndim, call.key.ndim, call.value.ndim)
    if rank == 4:
        return out
    return out.view([*batch, *out.shape[1:]][-rank:])
