"""Plan and launch sparse_dsv4."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ...calls import Dsv4Call, output_strides
from ...target import Target
from .autotune import autotuning, tiled_launch
from .dsv4_kernel import dsv4_kernel, merge_kernel
from .launch import MAX_PROGRAMS, Launch
from .settings import dsv4_piece, dsv4_tiles, padded

_MAX_SPLITS = 32
Sizes = tuple[int, ...]


class Shape(NamedTuple):
    """What the kernels are compiled for."""

    dim: int
    pad: int  # output channels in one program
    piece: int  # channels in one dot of Q with the gathered rows
    wide: bool  # offsets within one query need 64 bits
    negative: bool  # the sign of the scale


class _Plan:
    """The launches for calls of one signature."""

    def __init__(
        self,
        target: Target,
        dtypes: tuple[torch.dtype, ...],
        q_shape: Sizes,
        strides: tuple[Sizes, ...],
        pool_rows: tuple[int, int],
        topk: int,
        n_window: int,
        scale: float,
        aligned: bool,
        autotune: bool,
    ) -> None:
        batch, length, heads, dim = q_shape
        queries, dtype = batch * length, dtypes[0]
        pad = min(padded(dim), 512)
        wide = heads * strides[0][2] + dim * strides[0][3] >= 2**29
        shape = Shape(dim, pad, dsv4_piece(target, dtype, pad), wide, scale < 0)
        aligned &= all(s[-1] == 1 and all(n % 16 == 0 for n in s[:-1]) for s in strides[:3])
        choices = dsv4_tiles(target, dtype, heads, queries, aligned and dim == 512)
        choices = choices if autotune else choices[:1]
        slabs = cdiv(dim, pad)

        # Decode has too few queries to fill the GPU, so it also splits their columns.
        programs = queries * cdiv(heads, choices[0].rows) * slabs
        tiles = cdiv(n_window, choices[0].keys) + cdiv(topk - n_window, choices[0].keys)
        splits = max(1, min(target.compute_units // programs, tiles, _MAX_SPLITS))
        splits = cdiv(tiles, cdiv(tiles, splits))
        out_strides = output_strides(q_shape, strides[0], dim)
        self._output = (q_shape, out_strides)
        written = (*out_strides, 0)
        self._merge = None
        if splits > 1:
            self._parts, self._lse = queries * heads * splits * dim, queries * heads * splits * 2
            row = splits * dim
            written = (length * heads * row, heads * row, row, 1, dim)
            self._merge = Launch(
                merge_kernel, target, queries * heads * slabs, max(1, next_power_of_2(splits) // 8),
                out_strides=out_strides, length=length, heads=heads, splits=splits,
                S=shape, SPLITS=max(4, next_power_of_2(splits)),
            )  # fmt: skip

        bound: dict[str, Any] = {
            "q_strides": strides[0], "window_strides": (0, 0, *strides[1]),
            "cmp_strides": (0, 0, *strides[2]),
            "sink_stride": strides[3][0], "slot_strides": strides[4],
            "count_strides": (*strides, (0, 0))[5],
            "out_strides": written, "scale": scale, "length": length, "heads": heads,
            "topk": topk, "n_window": n_window, "window_rows": pool_rows[0],
            "cmp_rows": pool_rows[1], "splits": splits, "S": shape,
        }  # fmt: skip
        step = max(1, MAX_PROGRAMS // (cdiv(heads, 16) * slabs * splits))

        def launch(first: int) -> Callable[..., None]:
            count = min(step, queries - first) * splits * slabs
            return tiled_launch(
                dsv4_kernel, target, choices, lambda rows: count * cdiv(heads, rows),
                (queries, heads, topk), first_query=first, **bound,
            )  # fmt: skip

        self._attend = [launch(first) for first in range(0, queries, step)]

    def __call__(
        self,
        q: Tensor,
        window: Tensor,
        cmp: Tensor,
        sink: Tensor,
        slots: Tensor,
        counts: Tensor | None = None,
    ) -> Tensor:
        if self._merge is None:
            written, lse = q.new_empty_strided(*self._output), None
        else:
            written, lse = q.new_empty(self._parts), q.new_empty(self._lse, dtype=torch.float32)
        for attend in self._attend:
            attend(q, window, cmp, sink, slots, counts, written, lse)
        if self._merge is None:
            return written
        out = q.new_empty_strided(*self._output)
        self._merge(written, lse, out)
        return out


_plan = functools.lru_cache(maxsize=256)(_Plan)


def plan(call: Dsv4Call, target: Target) -> _Plan:
    tensors = call.tensors()
    q, window, cmp = tensors[:3]
    return _plan(
        target, tuple(x.dtype for x in tensors), q.shape, tuple(x.stride() for x in tensors),
        (window.shape[0], cmp.shape[0]), call.topk_idxs.shape[2], call.n_window, call.scale,
        (q.data_ptr() | window.data_ptr() | cmp.data_ptr()) % 16 == 0, autotuning(),
    )  # fmt: skip
