"""Launch the sm90 kernels with the arguments of their portable counterparts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ....target import Target
from ..launch import Launch
from ..settings import Format, Tiles
from .attention import sage_hopper_kernel, sol_hopper_kernel
from .dsv4 import dsv4_hopper_kernel

_KERNELS = {
    "sage_kernel": sage_hopper_kernel,
    "sol_kernel": sol_hopper_kernel,
    "dsv4_kernel": dsv4_hopper_kernel,
}


@functools.lru_cache(maxsize=256)
def _descriptor(address: int, dtype: torch.dtype, shape: torch.Size, rows: int) -> Any:
    """Tiles of a contiguous 8-bit matrix. The cache must not keep the tensor alive."""
    base, tile = SimpleNamespace(data_ptr=lambda: address, dtype=dtype), [rows, shape[1]]
    layout = gl.NVMMASharedLayout.get_default_for(tile, gl.int8)
    return TensorDescriptor(base, list(shape), [shape[1], 1], tile, layout)


def hopper_launch(
    portable: Any, target: Target, programs: int, tiles: Tiles, **bound: Any
) -> Callable[..., None]:
    kernel = _KERNELS[portable.__name__]
    bound |= {"STAGES": tiles.stages}
    bound = {name: bound[name] for name in kernel.arg_names if name in bound}
    launch = Launch(kernel, target, programs, tiles.warps, registers=tiles.registers, **bound)
    if kernel is dsv4_hopper_kernel:
        return launch
    form: Format = bound["F"]

    def with_descriptors(q: Tensor, k: Tensor, v: Tensor, *others: Tensor | None) -> None:
        k_desc = _descriptor(k.data_ptr(), k.dtype, k.shape, form.tile)
        launch(q, k_desc, _descriptor(v.data_ptr(), v.dtype, v.shape, form.pad_v), *others)

    return with_descriptors
