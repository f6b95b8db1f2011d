"""Video Sparse Attention (VSA), with the signatures of the `fastvideo_kernel` package 0.3.5.

Tokens come in cubes of 64, 128 or 256 rows. A cube's live tokens are its first, and zeros pad it.
Padded keys are hidden; padded queries attend as live ones do.

That package's block-sparse functions return a second result for their own backward, whose form
depends on the GPU. Here it is None.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchattn_ops.common.qkv import check_qkv
from torchattn_ops.core.checks import plain
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.stand_ins.precision import precision_for, run_op
from torchattn_ops.integrations.stand_ins.sparse.shared import block_lists, lacking, map_shape
from torchattn_ops.ops import block_sparse, sage
from torchattn_ops.ops.sparse.patterns import to_block_indices

__all__ = [
    "block_sparse_attn",
    "block_sparse_attn_128",
    "block_sparse_attn_128_bshd",
    "block_sparse_attn_256",
    "block_sparse_attn_256_bshd",
    "block_sparse_attn_from_indices",
    "map_to_index",
    "moba_attn_varlen",
    "process_moba_input",
    "process_moba_output",
    "sliding_tile_attention",
    "video_sparse_attn",
    "video_sparse_attn_bshd",
]

_CUBES = (64, 128, 256)
_FIX = "choose another attention backend"
sliding_tile_attention = lacking("sliding_tile_attention", "sliding tile attention", _FIX)
moba_attn_varlen = lacking("moba_attn_varlen", "VMoBA", _FIX)
process_moba_input = lacking("process_moba_input", "part of VMoBA", _FIX)
process_moba_output = lacking("process_moba_output", "part of VMoBA", _FIX)


def _check_sizes(name: str, sizes: Tensor, x: Tensor, cube: int) -> None:
    if sizes.numel() * cube != x.shape[2]:
        raise ArgumentError(
            f"{name} must have one count for each cube of {cube} tokens, got {sizes.numel()} for "
            f"{x.shape[2]} tokens; pad the tokens to whole cubes, and check the layout"
        )


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    counts: Tensor | None,
    sizes: Tensor,
    cube: int,
) -> Tensor:
    """Attend to the live keys of the listed cubes. The result has q's order in memory."""
    live = (torch.arange(cube, device=sizes.device) < sizes.reshape(-1, 1)).view(1, 1, 1, -1)
    if cube == 256:  # two blocks of 128 each way; a negative index stays negative
        indices = torch.stack([2 * indices, 2 * indices + 1], 4).flatten(3).repeat_interleave(2, 2)
        counts = None if counts is None else 2 * counts.repeat_interleave(2, 2)
    side, precision = min(cube, 128), precision_for(q, k, v, live, tensor_layout="HND")
    return run_op(
        block_sparse, q, k, v, indices, counts, live, block_size=(side, side), precision=precision
    )


def _attend_by_map(
    q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, sizes: Tensor, cube: int
) -> Tensor:
    check_qkv(q, k, v, "HND", "full", "auto")
    _check_sizes("variable_block_sizes", sizes, k, cube)
    lists = block_lists("block_map", block_map, map_shape(q.shape[2], k.shape[2], (cube, cube)))
    return _attend(q, k, v, *lists, sizes, cube)


def _heads_first(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Transpose from [B, T, H, D]. The backward gets copies: FastVideo reuses these buffers."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return q.contiguous(), k.contiguous(), v.contiguous()
    return q, k, v


def _means(x: Tensor, sizes: Tensor, cube: int) -> Tensor:
    """Each cube's mean. The sum takes in the padding, so that gets a gradient, as in FastVideo."""
    sums = x.unflatten(2, (-1, cube)).sum(3, dtype=torch.float32)
    return (sums / sizes.reshape(-1, 1)).to(x.dtype)


def _video_sparse(
    qkv: tuple[Tensor, Tensor, Tensor],
    k_sizes: Tensor,
    q_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int],
    gate: Tensor | None,
) -> Tensor:
    q, k, v = qkv
    cube, topk = (
        block_size**3 if isinstance(block_size, int) else math.prod(block_size),
        plain(topk),
    )
    if cube not in _CUBES:
        raise ArgumentError(
            "block_size must be the sides of a cube of 64, 128 or 256 tokens, such as (4, 4, 4), "
            f"got {block_size}"
        )
    if topk < 0:
        raise ArgumentError(f"topk is a number of cubes, so it cannot be negative, got {topk}")
    check_qkv(q, k, v, "HND", "full", "auto")
    if k.shape[1] != q.shape[1]:
        raise ArgumentError(f"k must have q's {q.shape[1]} heads, got {k.shape[1]}; repeat them")
    _check_sizes("variable_block_sizes", k_sizes, k, cube)
    _check_sizes("q_variable_block_sizes", q_sizes, q, cube)
    q_means, k_means = _means(q, q_sizes, cube), _means(k, k_sizes, cube)
    coarse = run_op(sage, q_means, k_means, _means(v, k_sizes, cube), precision="full").unsqueeze(3)
    # The scores are rounded as FastVideo rounds them. That makes ties, which the earlier cube wins.
    scores = q_means.detach() @ k_means.detach().mT / q.shape[3] ** 0.5
    best = scores.argsort(dim=3, descending=True, stable=True)[..., :topk].int()
    fine = _attend(q, k, v, best, None, k_sizes, cube)
    cubes = fine.unflatten(2, (-1, cube))
    if gate is None:
        return (cubes + coarse).flatten(2, 3)
    return torch.addcmul(cubes, coarse, gate.expand_as(fine).unflatten(2, (-1, cube))).flatten(2, 3)


def video_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int] = 64,
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    """Attention to each cube's `topk` best cubes, plus a gate times that between their means.

    q, k, v and the gate, `compress_attn_weight`, are [B, H, T, D]. The sizes count the live tokens
    of each cube of keys and of queries. `block_size` is a cube's three sides, or their one length;
    so the default, which is that package's, is of no use.
    """
    sizes = variable_block_sizes, q_variable_block_sizes
    return _video_sparse((q, k, v), *sizes, topk, block_size, compress_attn_weight).contiguous()


def video_sparse_attn_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int] = 64,
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    """`video_sparse_attn` on [B, T, H, D]."""
    sizes = variable_block_sizes, q_variable_block_sizes
    gate = None if compress_attn_weight is None else compress_attn_weight.transpose(-3, -2)
    out = _video_sparse(_heads_first(q, k, v), *sizes, topk, block_size, gate)
    return out.transpose(1, 2).contiguous()


def map_to_index(block_map: Tensor) -> tuple[Tensor, Tensor]:
    """The lists that `block_sparse_attn_from_indices` takes."""
    return to_block_indices(block_map.bool())


def block_sparse_attn_from_indices(
    q: Tensor, k: Tensor, v: Tensor, q2k_idx: Tensor, q2k_num: Tensor, variable_block_sizes: Tensor
) -> tuple[Tensor, None]:
    """`block_sparse` on [B, H, T, D], in cubes of 64."""
    check_qkv(q, k, v, "HND", "full", "auto")
    _check_sizes("variable_block_sizes", variable_block_sizes, k, 64)
    return _attend(q, k, v, q2k_idx, q2k_num, variable_block_sizes, 64).contiguous(), None


def block_sparse_attn(
    q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, variable_block_sizes: Tensor
) -> tuple[Tensor, None]:
    """Attention on [B, H, T, D] by a map [B, H, query cubes, key cubes], in cubes of 64."""
    return _attend_by_map(q, k, v, block_map, variable_block_sizes, 64).contiguous(), None


def block_sparse_attn_128(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logical_block_map_128: Tensor,
    logical_variable_block_sizes_128: Tensor,
) -> tuple[Tensor, None]:
    """`block_sparse_attn` in cubes of 128."""
    out = _attend_by_map(q, k, v, logical_block_map_128, logical_variable_block_sizes_128, 128)
    return out.contiguous(), None


def block_sparse_attn_256(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logical_block_map_256: Tensor,
    logical_variable_block_sizes_256: Tensor,
) -> tuple[Tensor, None]:
    """`block_sparse_attn` in cubes of 256."""
    out = _attend_by_map(q, k, v, logical_block_map_256, logical_variable_block_sizes_256, 256)
    return out.contiguous(), None


def block_sparse_attn_128_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logical_block_map_128: Tensor,
    logical_variable_block_sizes_128: Tensor,
) -> tuple[Tensor, None]:
    """`block_sparse_attn_128` on [B, T, H, D]."""
    cubes = logical_block_map_128, logical_variable_block_sizes_128
    return _attend_by_map(*_heads_first(q, k, v), *cubes, 128).transpose(1, 2).contiguous(), None


def block_sparse_attn_256_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logical_block_map_256: Tensor,
    logical_variable_block_sizes_256: Tensor,
) -> tuple[Tensor, None]:
    """`block_sparse_attn_256` on [B, T, H, D]."""
    cubes = logical_block_map_256, logical_variable_block_sizes_256
    return _attend_by_map(*_heads_first(q, k, v), *cubes, 256).transpose(1, 2).contiguous(), None
