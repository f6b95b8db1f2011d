"""`flash_attn.bert_padding`: pack a padded batch's tokens as [total, ...], and pad them again."""

from __future__ import annotations

import importlib
import importlib.util

import torch
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]

if importlib.util.find_spec("einops"):  # programs import its two functions from this module
    _einops = importlib.import_module("einops")
    rearrange, repeat = _einops.rearrange, _einops.repeat
    __all__ += ["rearrange", "repeat"]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Return `first_axis_dim` rows of zeros, with `values` at `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def _pack(batch: Tensor, is_kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = is_kept.flatten().nonzero()[:, 0]
    cu_seqlens = torch.cat([lengths.new_zeros(1), lengths]).cumsum(0, dtype=torch.int32)
    return index_first_axis(batch.flatten(0, 1), indices), indices, cu_seqlens, int(lengths.max())


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens of [B, T, ...] that either mask [B, T] marks.

    Returns them, their indices in B * T, `cu_seqlens`, the longest length, and how many of each
    sequence's tokens `attention_mask` marks.
    """
    used = attention_mask.sum(-1, dtype=torch.int32)
    if unused_mask is None:
        return *_pack(hidden_states, attention_mask, used), used
    is_kept = attention_mask.logical_or(unused_mask)
    return *_pack(hidden_states, is_kept, is_kept.sum(-1)), used


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Pack a batch whose rows hold several sequences, and return as `unpad_input`, less its last.

    A row of `attention_mask_in_length` [B, T] lists the lengths of its sequences, and then zeros.
    """
    lengths = attention_mask_in_length
    is_kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _pack(hidden_states, is_kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`, with zeros as padding."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.unflatten(0, (batch, seqlen))
