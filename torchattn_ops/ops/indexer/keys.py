"""How the indexer's keys lie in memory. The packed formats are the serving engines' caches."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchattn_ops.core._compat.tracing import certainly
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.ops.dsv4.pages import FP8_FORMATS

FP8_DTYPES = {name: form.dtype for name, form in FP8_FORMATS.items()}
MXFP4_GROUP = 32  # channels that share a scale
SHUFFLE = 16  # the side of a shuffled tile
_SCALE_BYTES = 4

_FORMATS = (
    "uint8 keys are FP8 pages, [pages, page_size, d + 4] with a block_table, in which a page's "
    "e4m3 values are followed by an fp32 scale for each key; or MXFP4 rows of d / 2 + d / 32 "
    "bytes, in which a key's e2m1 values are followed by a power-of-two scale for each 32"
)


class Keys(NamedTuple):
    """Views of the caller's keys. Flat keys are one page."""

    values: Tensor  # [pages, page_size, d]; for MXFP4, uint8 rows that have their scales too
    scales: Tensor | None  # [pages, page_size]


def _is_fp8_pages(keys: Tensor, dim: int) -> bool:
    return keys.dtype == torch.uint8 and keys.shape[-1] > dim


def split_keys(keys: Tensor, scales: Tensor | None, dim: int, fp8_format: str) -> Keys:
    """Return checked keys as `Keys`. Nothing is copied."""
    if keys.ndim == 2:
        return Keys(keys[None], None if scales is None else scales[None])
    if not _is_fp8_pages(keys, dim):
        return Keys(keys, scales)
    flat, end = keys.flatten(1), keys.shape[1] * dim
    values = flat[:, :end].unflatten(1, (-1, dim)).view(FP8_DTYPES[fp8_format])
    return Keys(values, flat[:, end:].view(torch.float32))


def check_packed_keys(keys: Tensor, dim: int, shuffled: bool) -> None:
    """Raise an ArgumentError that describes the formats, unless uint8 `keys` have one."""
    width, problem = keys.shape[-1], None
    is_fp8 = keys.ndim == 3 and not certainly(width != dim + _SCALE_BYTES)
    is_mxfp4 = not certainly((dim % MXFP4_GROUP != 0) | (width != dim // 2 + dim // MXFP4_GROUP))
    if not (is_fp8 or is_mxfp4):
        problem = f"has shape {tuple(keys.shape)}, and q has d = {dim}"
    elif certainly((keys.numel() > 0) & (keys.stride(-1) != 1)):
        problem = f"has strides {keys.stride()}, so a row's bytes are not contiguous"
    elif is_fp8 and certainly(
        (keys.numel() > 0)
        & (
            ((keys.stride(1) != width) & (keys.shape[1] > 1))
            | (keys.stride(0) % _SCALE_BYTES != 0)
            | (keys.storage_offset() % _SCALE_BYTES != 0)
            | (dim % _SCALE_BYTES != 0)
        )
    ):
        problem = (
            f"has strides {keys.stride()} and offset {keys.storage_offset()}; a page's bytes must "
            "be contiguous, and its scales must start at a multiple of 4"
        )
    elif shuffled and (
        not is_fp8 or certainly((keys.shape[1] % SHUFFLE != 0) | (dim % SHUFFLE != 0))
    ):
        problem = (
            f"has shape {tuple(keys.shape)}, but shuffled=True needs FP8 pages whose page_size "
            f"and d are multiples of {SHUFFLE}"
        )
    if problem:
        raise ArgumentError(f"keys {problem}. {_FORMATS}.")
