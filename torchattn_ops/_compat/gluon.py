"""Gluon for sm90, under one set of names for every release. It is experimental, and they move."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .names import require

__all__ = [
    "async_copy",
    "async_load",
    "barrier",
    "bulk_load",
    "gl",
    "gluon",
    "hopper",
    "mbarrier",
    "tile_descriptor",
]

_PURPOSE = "build the sm90 kernels"
barrier = require(gl, "barrier", "thread_barrier", to=_PURPOSE)  # renamed in 3.7
bulk_load = require(tma, "async_load", "async_copy_global_to_shared", to=_PURPOSE)  # and in 3.8
async_load = require(async_copy, "async_load", "async_copy_global_to_shared", to=_PURPOSE)


@functools.cache
def _descriptor_fields(dtype: torch.dtype, rows: int, columns: int) -> dict[str, Any]:
    tile = [rows, columns]
    layout = gl.NVMMASharedLayout.get_default_for(
        tile, gl.int8 if dtype.itemsize == 1 else gl.float16
    )
    example = torch.empty(tile, dtype=dtype, device="meta")
    fields = vars(TensorDescriptor(example, tile, [columns, 1], tile, layout))
    if fields.pop("base", None) is not example or fields.pop("shape", None) != tile:
        raise RuntimeError("this release's TensorDescriptor has other fields than base and shape")
    return fields


def tile_descriptor(matrix: Tensor, rows: int) -> Any:
    """Describes a contiguous matrix to `bulk_load`, which then copies `rows` at a time.

    The constructor's checks take longer than a launch, so they run once for each shape of tile.
    """
    shape = list(matrix.shape)
    descriptor = object.__new__(TensorDescriptor)
    fields = _descriptor_fields(matrix.dtype, rows, shape[1])
    vars(descriptor).update(fields, base=matrix, shape=shape)
    return descriptor
