"""SpargeAttn's `spas_sage_attn` package 0.1.0: its function for a given block mask.

Its other functions choose the blocks by a method that we lack. They import, and raise if called.
"""

from __future__ import annotations

import torch
from torch import Tensor

from torchattn_ops.common.qkv import check_qkv
from torchattn_ops.core.checks import check_choice, plain
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.stand_ins.precision import precision_for, run_op
from torchattn_ops.integrations.stand_ins.sparse.shared import block_lists, lacking, map_shape
from torchattn_ops.ops import block_sparse

__all__ = [
    "SparseAttentionMeansim",
    "block_sparse_sage2_attn_cuda",
    "extract_sparse_attention_state_dict",
    "get_block_map_meansim",
    "get_block_map_meansim_fuse_quant",
    "get_cuda_arch_versions",
    "load_sparse_attention_state_dict",
    "spas_sage2_attn_meansim_cuda",
    "spas_sage2_attn_meansim_topk_cuda",
    "spas_sage_attn_meansim_cuda",
    "spas_sage_attn_meansim_topk_cuda",
]

# SpargeAttn skips the values of a tile whose weights are all below 2 ** -pvthreshd of their rows'
# largest. Its FP8 weights are zero from 2 ** -18.8 down, so from here on skipping only saves time.
_LEAST_HARMLESS_THRESHOLD = 20

_WHY = (
    "part of SpargeAttn's own choice of blocks",
    "pass a mask to block_sparse_sage2_attn_cuda, or let torchattn_ops.sol choose by its method",
)
spas_sage_attn_meansim_cuda = lacking("spas_sage_attn_meansim_cuda", *_WHY)
spas_sage_attn_meansim_topk_cuda = lacking("spas_sage_attn_meansim_topk_cuda", *_WHY)
spas_sage2_attn_meansim_cuda = lacking("spas_sage2_attn_meansim_cuda", *_WHY)
spas_sage2_attn_meansim_topk_cuda = lacking("spas_sage2_attn_meansim_topk_cuda", *_WHY)
get_block_map_meansim = lacking("get_block_map_meansim", *_WHY)
get_block_map_meansim_fuse_quant = lacking("get_block_map_meansim_fuse_quant", *_WHY)
extract_sparse_attention_state_dict = lacking("extract_sparse_attention_state_dict", *_WHY)
load_sparse_attention_state_dict = lacking("load_sparse_attention_state_dict", *_WHY)


class SparseAttentionMeansim(torch.nn.Module):
    """SpargeAttn's tuner. It is a class because programs name it in `isinstance`."""

    __init__ = lacking("SparseAttentionMeansim", *_WHY)


def get_cuda_arch_versions() -> list[str]:
    """Each GPU's capability, such as "sm90". ROCm reports one too."""
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return [f"sm{major}{minor}" for major, minor in capabilities]


def _block_size(mask: Tensor | None, queries: int, keys: int) -> tuple[int, int]:
    """Tell the block size from the mask's shape, so that it is right for whatever GPU it was made.

    Callers take 64 x 128 for a capability of 9.0, which gfx90a reports too, and else 128 x 64. The
    two shapes agree only for a single block, where they mean the same.
    """
    if mask is None:
        raise ArgumentError("mask_id is required; for dense attention, call sageattn")
    for block_size in ((128, 64), (64, 128)):
        if tuple(mask.shape[-2:]) == map_shape(queries, keys, block_size):
            return block_size
    raise ArgumentError(
        f"for {queries} queries and {keys} keys, the shape of mask_id must end in "
        f"{map_shape(queries, keys, (128, 64))} for blocks of 128 x 64, or in "
        f"{map_shape(queries, keys, (64, 128))} for 64 x 128; got {tuple(mask.shape)}"
    )


def block_sparse_sage2_attn_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask_id: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    smooth_k: bool = True,
    pvthreshd: float | Tensor = 50,
    attention_sink: bool = False,
    tensor_layout: str = "HND",
    output_dtype: torch.dtype = torch.float16,
    return_sparsity: bool = False,
) -> Tensor | tuple[Tensor, float]:
    """`block_sparse` by `mask_id`, [B, H, query blocks, key blocks].

    As in SpargeAttn, `dropout_p`, `attention_sink` and `output_dtype` have no effect, and the
    result is bf16 if q is, or else fp16, with its heads first in memory.
    """
    check_choice("tensor_layout", tensor_layout, ("HND", "NHD"))
    threshold = plain(pvthreshd)
    if isinstance(threshold, Tensor) or not threshold >= _LEAST_HARMLESS_THRESHOLD:
        raise ArgumentError(
            f"pvthreshd must be one number, at least {_LEAST_HARMLESS_THRESHOLD}: a lower one "
            "makes SpargeAttn drop small weights, which the stand-in never does. Leave it out"
        )
    dtype = torch.bfloat16 if q.dtype == torch.bfloat16 else torch.float16
    q, k, v = [(x.transpose(1, 2) if tensor_layout == "NHD" else x).to(dtype) for x in (q, k, v)]
    check_qkv(q, k, v, "HND", "full", "auto")
    block_size = _block_size(mask_id, q.shape[2], k.shape[2])
    assert mask_id is not None
    shape = map_shape(q.shape[2], k.shape[2], block_size)
    indices, counts = block_lists("mask_id", mask_id, shape)
    precision = precision_for(q, k, v, tensor_layout="HND")
    options = {"block_size": block_size, "scale": scale, "precision": precision}
    out = run_op(block_sparse, q, k, v, indices, counts, **options).contiguous()
    out = out.transpose(1, 2) if tensor_layout == "NHD" else out
    if not return_sparsity:
        return out
    # SpargeAttn measures against the blocks of a causal mask, although this call is never causal.
    return out, 1 - counts.float().mean().item() / (shape[1] // 2 + 1)
