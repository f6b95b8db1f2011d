"""Block-Sparse-Attention's `block_sparse_attn` package 0.0.2.

Sequences are packed as [total, H, D], and blocks are 128 x 128. `head_mask_type [H]` makes a head
dense (0), gives it the next mask of `base_blockmask` (1) or the nth (n), or makes it a streaming
head (negative), which sees the first and the last blocks as `streaming_info [2 * H]` counts them.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.core.checks import FLOAT_DTYPES, INDEX_DTYPES, check_tensor, plain
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.stand_ins.precision import precision_for, run_op
from torchattn_ops.integrations.stand_ins.sparse.shared import block_lists, lacking, map_shape
from torchattn_ops.ops import block_sparse, sage_varlen

__all__ = ["block_sparse_attn_func", "block_streaming_attn_func", "token_streaming_attn_func"]

_SIDE = 128


class _Padding(NamedTuple):
    """Moves packed rows to a batch [B, longest, H, D] and back, with no wait for the device."""

    batch: int
    longest: int
    places: Tensor | None  # of each row in the batch, or its end; None if no row has to move

    def pad(self, x: Tensor) -> Tensor:
        if self.places is not None:
            rows = x.new_zeros(self.batch * self.longest + 1, *x.shape[1:])
            x = rows.index_copy_(0, self.places, x)[:-1]
        return x.unflatten(0, (self.batch, self.longest))

    def pack(self, x: Tensor) -> Tensor:
        x = x.flatten(0, 1)
        if self.places is None:
            return x.contiguous()
        is_outside = self.places == x.shape[0]
        rows = x.index_select(0, self.places.masked_fill(is_outside, 0))
        return rows.masked_fill_(is_outside[:, None, None], 0)


def _padding(bounds: Tensor, total: int, longest: int) -> _Padding:
    batch = bounds.shape[0] - 1
    if batch == 1 and total == longest:
        return _Padding(batch, longest, None)
    rows = torch.arange(total, device=bounds.device)
    sequence = torch.searchsorted(bounds.long().contiguous(), rows, right=True) - 1
    position = rows - bounds[sequence]
    is_inside = (sequence >= 0) & (sequence < batch) & (position < longest)
    return _Padding(
        batch, longest, (sequence * longest + position).where(is_inside, batch * longest)
    )


def _mask_numbers(head_mask_type: Tensor, masks: int, streaming_info: Tensor | None) -> list[int]:
    """Read `head_mask_type`, which waits for the device, and count its ones from 1."""
    kinds, ones = head_mask_type.tolist(), itertools.count(1)
    if kinds.count(1) != masks or max(kinds) > masks:
        raise ArgumentError(
            f"base_blockmask must have one mask for each 1 in head_mask_type, and any that a "
            f"higher number names; it has {masks} for {kinds}"
        )
    if min(kinds) < 0 and (streaming_info is None or streaming_info.shape != (2 * len(kinds),)):
        raise ArgumentError(
            "a negative head_mask_type needs streaming_info: two counts of blocks for each head"
        )
    return [next(ones) if kind == 1 else kind for kind in kinds]


def _map_of_heads(
    numbers: list[int],
    masks: Tensor | None,
    streaming_info: Tensor | None,
    lengths: Tensor,
    shape: tuple[int, int],
) -> Tensor:
    """Make the block map of heads that differ in kind. `lengths` are the keys'."""
    block, heads = torch.arange(shape[1], device=lengths.device), []
    for head, number in enumerate(numbers):
        if number > 0 and masks is not None:
            visible = masks[:, number - 1].bool()
        elif number < 0 and streaming_info is not None:
            first, last = streaming_info[2 * head], streaming_info[2 * head + 1]
            end = (lengths[:, None, None] + _SIDE - 1) // _SIDE
            visible = (block < first) | (block >= end - last)
        else:
            visible = block >= 0
        heads.append(visible.expand(lengths.shape[0], *shape))
    return torch.stack(heads, 1)


def block_sparse_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    head_mask_type: Tensor,
    streaming_info: Tensor | None,
    base_blockmask: Tensor | None,
    max_seqlen_q_: int,
    max_seqlen_k_: int,
    p_dropout: float,
    deterministic: bool = False,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    exact_streaming: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """`block_sparse` by `base_blockmask` [B, masks, query blocks, key blocks], or `sage_varlen`.

    A mask for every head implies that `head_mask_type` is all 1, so then it is not read. Only a
    call whose heads are all dense may be causal. The gradients are always deterministic.
    """
    if plain(p_dropout) != 0:
        raise ArgumentError("the block_sparse_attn stand-in has no dropout; pass p_dropout=0")
    if return_attn_probs:
        raise ArgumentError(
            "the block_sparse_attn stand-in cannot honour return_attn_probs; omit it"
        )
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, "[total, H, D]", 3, FLOAT_DTYPES, q)
    for name, x in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        check_tensor(name, x, "[B + 1]", 1, INDEX_DTYPES, q)
    batch, heads = cu_seqlens_q.shape[0] - 1, q.shape[1]
    if cu_seqlens_k.shape[0] != batch + 1 or head_mask_type.shape != (heads,):
        raise ArgumentError(
            f"cu_seqlens_k must have {batch + 1} entries, as cu_seqlens_q has, and head_mask_type "
            f"{heads}, one for each head; got {len(cu_seqlens_k)} and {head_mask_type.numel()}"
        )
    longest = plain(max_seqlen_q_), plain(max_seqlen_k_)
    shape, block_map = map_shape(*longest, (_SIDE, _SIDE)), base_blockmask
    if block_map is not None and (block_map.shape[0], *block_map.shape[2:]) != (batch, *shape):
        raise ArgumentError(
            f"base_blockmask must be [{batch}, masks, {shape[0]}, {shape[1]}], in blocks of "
            f"{_SIDE} up to max_seqlen_q_ and max_seqlen_k_, got shape {tuple(block_map.shape)}"
        )
    options: dict[str, Any] = {"scale": softmax_scale}
    options["precision"] = precision_for(q, k, v, is_causal=bool(is_causal), longest=longest)
    masks, lengths = 0 if block_map is None else block_map.shape[1], cu_seqlens_k.diff()
    if block_map is None or masks != heads:
        numbers = _mask_numbers(head_mask_type, masks, streaming_info)
        if not any(numbers):
            options.update(is_causal=bool(is_causal), align="lower_right")
            out = run_op(sage_varlen, q, k, v, cu_seqlens_q, cu_seqlens_k, *longest, **options)
            return out.contiguous()
        block_map = _map_of_heads(numbers, block_map, streaming_info, lengths, shape)
    if is_causal or exact_streaming:
        raise ArgumentError(
            "the block_sparse_attn stand-in attends to whole blocks, so it honours is_causal and "
            "exact_streaming only if head_mask_type is all 0; use dense attention, or FlexAttention"
        )
    queries = _padding(cu_seqlens_q, q.shape[0], longest[0])
    keys = _padding(cu_seqlens_k, k.shape[0], longest[1])
    live = torch.arange(longest[1], device=q.device) < lengths[:, None, None, None]
    lists = block_lists("base_blockmask", block_map, shape)
    options.update(block_size=(_SIDE, _SIDE), tensor_layout="NHD")
    out = run_op(block_sparse, queries.pad(q), keys.pad(k), keys.pad(v), *lists, live, **options)
    return queries.pack(out)


def block_streaming_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    head_mask_type: Tensor,
    streaming_info: Tensor | None,
    max_seqlen_q_: int,
    max_seqlen_k_: int,
    p_dropout: float,
    deterministic: bool = False,
    softmax_scale: float | None = None,
    is_causal: bool = True,
    return_attn_probs: bool = False,
) -> Tensor:
    """`block_sparse_attn_func` without masks."""
    args = q, k, v, cu_seqlens_q, cu_seqlens_k, head_mask_type, streaming_info, None
    options: dict[str, Any] = {"softmax_scale": softmax_scale, "is_causal": is_causal}
    options.update(deterministic=deterministic, return_attn_probs=return_attn_probs)
    return block_sparse_attn_func(*args, max_seqlen_q_, max_seqlen_k_, p_dropout, **options)


token_streaming_attn_func = lacking(
    "token_streaming_attn_func", "causal attention to a sink and a window", "use FlexAttention"
)
