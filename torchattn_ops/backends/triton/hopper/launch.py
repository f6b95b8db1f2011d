"""Launch the sm90 kernels with the arguments of their portable counterparts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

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


def hopper_launch(
    portable: Any, target: Target, programs: int, tiles: Tiles, **bound: Any
) -> Callable[..., None]:
    kernel = _KERNELS[portable.__name__]
    bound |= {"KEYS": tiles.keys, "STAGES": tiles.stages}
    bound = {name: bound[name] for name in kernel.arg_names if name in bound}
    launch = Launch(kernel, target, programs, tiles.warps, registers=tiles.registers, **bound)
    if kernel is dsv4_hopper_kernel:
        return launch
    form: Format = bound["F"]
    k_tile, v_tile = [form.tile, form.pad], [form.pad_v, form.tile]
    k_layout = gl.NVMMASharedLayout.get_default_for(k_tile, gl.int8)
    v_layout = gl.NVMMASharedLayout.get_default_for(v_tile, gl.float8e4nv)

    def with_descriptors(q: Tensor, k: Tensor, v: Tensor, *others: Tensor | None) -> None:
        k_desc = TensorDescriptor.from_tensor(k, k_tile, k_layout)
        launch(q, k_desc, TensorDescriptor.from_tensor(v, v_tile, v_layout), *others)

    return with_descriptors
