"""The op block_sparse."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat.shapes import certainly
from ..calls import BlockSparseCall, count_blocks
from ..errors import ArgumentError
from ..scalars import plain
from .checks import (
    INDEX_DTYPES,
    MAX_TOKENS,
    check_choice,
    check_key_mask,
    check_qkv,
    check_tensor,
    checked_scale,
)
from .library import define_op
from .spec import OpSpec, Splits, batch_and_heads

BLOCK_SIDES = (64, 128)


def _check_rows(name: str, tensor: Tensor, rank: int, rows: tuple[int, ...], q: Tensor) -> None:
    form = "[B or 1, H or 1, query blocks" + (", n]" if rank == 4 else "]")
    check_tensor(name, tensor, form, rank, INDEX_DTYPES, q)
    batch, heads, blocks = tensor.shape[:3]
    misfit = ((batch != 1) & (batch != rows[0])) | ((heads != 1) & (heads != rows[1]))
    if certainly(misfit | (blocks != rows[2])):
        raise ArgumentError(
            f"{name} must be {form}, with (B, H, query blocks) = {rows}, got shape "
            f"{tuple(tensor.shape)}; check block_size and tensor_layout"
        )


def _prepare(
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
) -> BlockSparseCall:
    check_choice("tensor_layout", tensor_layout, ("HND", "NHD"))
    if len(block_size) != 2 or any(side not in BLOCK_SIDES for side in block_size):
        raise ArgumentError(
            f"block_size must be (queries, keys), each 64 or 128, got {tuple(block_size)}"
        )
    check_qkv(q, k, v, tensor_layout, precision, backend)
    head, token = (1, 2) if tensor_layout == "HND" else (2, 1)
    rows = q.shape[0], q.shape[head], count_blocks(q.shape[token], block_size[0])
    _check_rows("block_indices", block_indices, 4, rows, q)
    if certainly(block_indices.shape[3] > MAX_TOKENS):
        raise ArgumentError(f"a row of block_indices may have at most {MAX_TOKENS} entries")
    if block_counts is not None:
        _check_rows("block_counts", block_counts, 3, rows, q)
    if attn_mask is not None:
        check_key_mask(attn_mask, q, k.shape[token])
    return BlockSparseCall(
        "block_sparse", q, k, v, layout=tensor_layout, precision=precision,
        scale=checked_scale("scale", scale, q.shape[-1]), indices=block_indices,
        counts=block_counts, mask=attn_mask, block_size=(block_size[0], block_size[1]),
        summaries=summaries,
    )  # fmt: skip


def _splits(name: str, tensor: Tensor, layout: str) -> Splits:
    return batch_and_heads(name, tensor, "HND" if name.startswith("block_") else layout)


define_op(
    OpSpec(
        name="block_sparse",
        arguments="Tensor q, Tensor k, Tensor v, Tensor block_indices, Tensor? block_counts=None, "
        "Tensor? attn_mask=None, *, int[2] block_size=[64, 64], bool summaries=False, "
        'float? scale=None, str tensor_layout="HND", str precision="auto", str backend="auto"',
        prepare=_prepare,
        splits=_splits,
        packages=("aiter",),
    )
)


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
        block_counts: [B or 1, H or 1, query blocks]: how many of a row count. None means all n.
        attn_mask: over keys alone, as for `sol`.
        block_size: the queries and the keys in a block; each is 64 or 128.
        summaries: each unlisted block counts as one key, its mean, as in `sol`.
        scale, tensor_layout, precision, backend: as for `sage`.

    Returns:
        A tensor with q's dtype and order in memory. A row that sees no key is zero.
    """
    return torch.ops.rocmattn.block_sparse.default(
        q, k, v, block_indices, block_counts, attn_mask, block_size=block_size,
        summaries=summaries, scale=plain(scale), tensor_layout=tensor_layout, precision=precision,
        backend=backend,
    )  # fmt: skip
