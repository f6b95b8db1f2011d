"""Gluon for sm90, under one set of names, because its own names move between Triton releases."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from torchattn_ops.core._compat.names import require

__all__ = [
    "async_copy",
    "async_load",
    "barrier",
    "descriptor_at",
    "gl",
    "gluon",
    "hopper",
    "mbarrier",
    "tile_descriptor",
    "tma_load",
]

_PURPOSE = "build the sm90 kernels"
barrier = require(gl, "barrier", "thread_barrier", to=_PURPOSE)  # renamed in 3.7
tma_load = require(tma, "async_load", "async_copy_global_to_shared", to=_PURPOSE)  # renamed in 3.8
async_load = require(async_copy, "async_load", "async_copy_global_to_shared", to=_PURPOSE)


@functools.cache
def _descriptor_fields(dtype: torch.dtype, tile: tuple[int, ...]) -> dict[str, Any]:
    shape, example = list(tile), torch.empty(tile, dtype=dtype, device="meta")
    layout = gl.NVMMASharedLayout.get_default_for(
        shape, gl.int8 if dtype.itemsize == 1 else gl.float16
    )
    fields = vars(TensorDescriptor(example, shape, example.stride(), shape, layout))
    if not {"base", "shape", "strides"} <= fields.keys():
        raise RuntimeError("this release's TensorDescriptor lacks its base, shape or strides")
    return fields


def _descriptor(fields: dict[str, Any], **own: Any) -> Any:
    """Build a descriptor without its constructor, whose checks take longer than a launch.

    `_descriptor_fields` runs those checks once for each tile shape.
    """
    descriptor = object.__new__(TensorDescriptor)
    vars(descriptor).update(fields, **own)
    return descriptor


def tile_descriptor(tensor: Tensor, tile: tuple[int, ...]) -> Any:
    """Return a TMA descriptor for `tma_load`. The tensor and its rows must be 16-byte aligned."""
    fields = _descriptor_fields(tensor.dtype, tile)
    return _descriptor(fields, base=tensor, shape=tensor.shape, strides=tensor.stride())


class _Address(NamedTuple):
    """A stand-in for a descriptor's tensor, with all that Triton's launcher reads of it."""

    value: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.value


def descriptor_at(
    address: int,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    tile: tuple[int, ...],
) -> Any:
    """Return `tile_descriptor` for a direct launch, which has an address and no tensor."""
    fields = _descriptor_fields(dtype, tile)
    return _descriptor(fields, base=_Address(address, dtype), shape=shape, strides=strides)
