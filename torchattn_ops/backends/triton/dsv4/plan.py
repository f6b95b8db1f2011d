"""Plan and launch sparse_dsv4."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....cache import built
from ....calls import Dsv4Call, Result, output_strides
from ....imports import load
from ....pages import slot_count
from ....target import Target
from ....tuning import profile_for
from ..arithmetic import cdiv, even_parts, padded, power_of_two
from ..autotune import TiledLaunch, is_autotuning
from ..launch import Launch, Values, assumptions
from ..limits import limits
from ..offers import dsv4_offer
from ..tiles import Tiles
from .layout import PoolForm, describe_pool
from .merge import merge_kernel
from .portable import dsv4_kernel
from .program import Shape
from .tiles import dsv4_piece, dsv4_shares

_SLAB = 512  # the most output channels in one task
_SM90_TILES = Tiles(rows=64, keys=64, warps=4, registers=128)  # it starts 12 more warps itself
_PARAMETERS = {  # the kernels' name for each of the op's tensors
    "q": "q",
    "window_pool": "window",
    "cmp_pool": "cmp",
    "attn_sink": "sink",
    "topk_idxs": "window_slots",
    "cmp_counts": "cmp_counts",
    "cmp_idxs": "cmp_slots",
    "window_counts": "window_counts",
}
_OPTIONAL = dict.fromkeys(("sink", "cmp_counts", "window_counts", "units", "states", "lse", "peak"))


class _Variant(NamedTuple):
    """All that a call's kernels are built from. It has no length, so every length shares them."""

    target: Target
    sm90: bool
    choices: tuple[Tiles, ...]
    dtype: torch.dtype
    dim: int
    window: PoolForm
    cmp: PoolForm
    wide: bool  # see Shape
    negative: bool
    most_splits: int  # a power of two
    given: tuple[str, ...]  # the tensors that go in, and the statistics that come out
    assumptions: Hashable


class _Kernels:
    """The launches for one variant."""

    def __init__(self, variant: _Variant) -> None:
        target, splits, pad = variant.target, variant.most_splits, min(padded(variant.dim), _SLAB)
        shape = Shape(
            dim=variant.dim,
            pad=pad,
            slabs=cdiv(variant.dim, pad),
            piece=dsv4_piece(target, variant.dtype, pad),
            wide=variant.wide,
            negative=variant.negative,
        )
        kernel = dsv4_kernel
        if variant.sm90:
            kernel = load("backends.triton.dsv4.sm90.kernel").dsv4_hopper_kernel
        constants = {
            "SHAPE": shape,
            "SHARES": dsv4_shares(target, variant.dtype, variant.dim),
            "WINDOW": variant.window,
            "CMP": variant.cmp,
            "SPLITS": max(4, splits),
        }
        tuned_for = "queries", "heads", "columns"
        self.attend = TiledLaunch(kernel, target, constants, variant.choices, tuned_for)
        self.merge = Launch(merge_kernel, target, constants, warps=max(1, splits // 4))


def _portable_tiles(call: Dsv4Call, target: Target) -> tuple[Tiles, ...]:
    return dsv4_offer(call, target).in_order(profile_for(target), is_autotuning())


def _tasks(scalars: Values, rows: int) -> int:
    head_tiles = cdiv(scalars["heads"], rows)
    return scalars["query_count"] * scalars["splits"] * scalars["slabs"] * head_tiles


def _resident_programs(scalars: Values, rows: int) -> int:
    """The sm90 kernel has a program for each multiprocessor, which takes task after task."""
    return min(_tasks(scalars, rows), scalars["compute_units"])


def _count_splits(call: Dsv4Call, target: Target, tiles: Tiles) -> int:
    """Decode has too few queries to fill the GPU, so it also splits their columns."""
    batch, length, heads, dim = call.q.shape
    tasks = batch * length * cdiv(heads, tiles.rows) * cdiv(dim, _SLAB)
    trips = cdiv(call.n_window, tiles.keys) + cdiv(call.columns() - call.n_window, tiles.keys)
    splits = min(target.compute_units // tasks, trips, limits.dsv4_splits) or 1
    return cdiv(trips, cdiv(trips, splits))


def _strides(tensor: Tensor | None) -> tuple[int, ...]:
    return (0, 0) if tensor is None else tensor.stride()


class Plan:
    """Those launches, and the scalars that calls of one signature give them."""

    def __init__(self, call: Dsv4Call, target: Target, sm90: bool) -> None:
        batch, length, heads, dim = self._shape = tuple(call.q.shape)
        _, _, head_stride, channel_stride = q_strides = call.q.stride()
        queries, slabs = batch * length, cdiv(dim, _SLAB)
        choices = (_SM90_TILES,) if sm90 else _portable_tiles(call, target)
        self._splits = splits = _count_splits(call, target, choices[0])
        self._rows, self._slabs, self._statistics = queries * heads, slabs, call.statistics
        self._sm90, self._programs = sm90, _resident_programs if sm90 else _tasks
        tensors = call.named_tensors()
        self._names = [_PARAMETERS[name] for name in tensors]

        self._out_strides = sum_strides = output_strides(self._shape, q_strides, dim)
        if splits > 1:  # the attention kernel writes parts in place of the output
            row = splits * dim
            sum_strides = (length * heads * row, heads * row, row, 1)
        window, window_strides = describe_pool(call.window_pool, call.window_format)
        cmp, cmp_strides = describe_pool(call.cmp_pool, call.cmp_format)
        cmp_slots, first_cmp = call.cmp_columns()
        strides: dict[str, Any] = {
            "q_strides": q_strides,
            "window_strides": window_strides,
            "cmp_strides": cmp_strides,
            "sink_stride": _strides(call.attn_sink)[0],
            "window_slot_strides": call.topk_idxs.stride(),
            "cmp_slot_strides": cmp_slots.stride(),
            "window_count_strides": _strides(call.window_counts),
            "cmp_count_strides": _strides(call.cmp_counts),
            "sum_strides": sum_strides,
            "split_stride": dim if splits > 1 else 0,
            "out_strides": self._out_strides,
        }
        sizes = {
            "heads": heads,
            "window_size": slot_count(call.window_pool),
            "cmp_size": slot_count(call.cmp_pool),
            "window_page_size": max(call.window_pool.shape[1], 1) if window.paged else 1,
            "cmp_page_size": max(call.cmp_pool.shape[1], 1) if cmp.paged else 1,
        }
        in_64_bits = tuple([size >= 2**31 for size in sizes.values()])
        variant = _Variant(
            target=target,
            sm90=sm90,
            choices=choices,
            dtype=call.q.dtype,
            dim=dim,
            window=window,
            cmp=cmp,
            wide=heads * head_stride + dim * channel_stride >= 2**29,
            negative=call.scale < 0,
            most_splits=power_of_two(splits),
            given=(*tensors, *call.statistics),
            assumptions=(assumptions(tensors.values(), strides.values()), in_64_bits),
        )
        self._kernels = built(_Kernels, variant)
        most = limits.programs // (cdiv(heads, 16) * slabs * splits)
        self._parts = [
            {
                **strides,
                **sizes,
                "scale": call.scale,
                "queries": queries,
                "first_query": part.start,
                "query_count": len(part),
                "length": length,
                "slabs": slabs,
                "splits": splits,
                "columns": call.columns(),
                "n_window": call.n_window,
                "n_cmp": cmp_slots.shape[2] - first_cmp,
                "first_cmp": first_cmp,
                "compute_units": target.compute_units,
                "size_class": 0,
            }
            for part in even_parts(queries, most or 1)
        ]

    def __call__(self, q: Tensor, *others: Tensor) -> Result:
        named: dict[str, Any] = _OPTIONAL | dict(zip(self._names, (q, *others), strict=True))
        named.setdefault("cmp_slots", named["window_slots"])
        for name in self._statistics:
            named[name] = q.new_empty(self._shape[:3], dtype=torch.float32)
        named["sums"] = named["out"] = out = q.new_empty_strided(self._shape, self._out_strides)
        if self._splits > 1:  # see merge_kernel
            parts, dtype = self._rows * self._splits, torch.half if self._sm90 else torch.float32
            named["sums"] = q.new_empty(parts * self._shape[3], dtype=dtype)
            if self._sm90:
                named["units"] = q.new_empty(parts * 2, dtype=torch.float32)
            named["states"] = q.new_empty(parts * 3, dtype=torch.float32)
        for scalars in self._parts:
            self._kernels.attend(self._programs, scalars, **named)
        if self._splits > 1:
            self._kernels.merge.run(self._rows * self._slabs, scalars, named)
        return (out, *[named[name] for name in self._statistics]) if self._statistics else out
