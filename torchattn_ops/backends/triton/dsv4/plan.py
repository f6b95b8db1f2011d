"""Plan and launch sparse_dsv4."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....cache import built
from ....calls import Dsv4Call, output_strides
from ....imports import load
from ....target import Target
from ..arithmetic import cdiv, even_parts, padded, power_of_two
from ..autotune import TiledLaunch, is_autotuning
from ..launch import Launch, Values, assumptions
from ..limits import limits
from ..tiles import SM90_DSV4, Tiles, dsv4_has_few_queries, dsv4_piece, dsv4_tiles
from .layout import has_standard_rows
from .merge import merge_kernel
from .portable import dsv4_kernel
from .program import Shape

_SLAB = 512  # the most output channels in one program


class _Variant(NamedTuple):
    """All that a call's kernels are built from. It has no length, so every length shares them."""

    target: Target
    sm90: bool
    choices: tuple[Tiles, ...]
    dtype: torch.dtype
    dim: int
    wide: bool  # see Shape
    negative: bool
    most_splits: int  # a power of two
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
        kernel = (
            load("backends.triton.dsv4.sm90").dsv4_hopper_kernel if variant.sm90 else dsv4_kernel
        )
        constants, tuned_for = (
            {"SHAPE": shape, "SPLITS": max(4, splits)},
            ("queries", "heads", "topk"),
        )
        self.attend = TiledLaunch(kernel, target, constants, variant.choices, tuned_for)
        self.merge = Launch(merge_kernel, target, constants, warps=max(1, splits // 8))


def _portable_tiles(call: Dsv4Call, target: Target) -> tuple[Tiles, ...]:
    batch, length, heads, _ = call.q.shape
    standard = target.family == "hopper" and has_standard_rows(call)
    few = dsv4_has_few_queries(target, batch * length)
    choices = dsv4_tiles(target, call.q.dtype, heads=heads, few_queries=few, standard=standard)
    return choices if is_autotuning() else choices[:1]


def _programs(scalars: Values, rows: int) -> int:
    return (
        scalars["query_count"] * scalars["splits"] * scalars["slabs"] * cdiv(scalars["heads"], rows)
    )


class Plan:
    """Those launches, and the scalars that calls of one signature give them."""

    def __init__(self, call: Dsv4Call, target: Target, sm90: bool) -> None:
        n_window, topk, counts = call.n_window, call.topk_idxs.shape[2], call.cmp_counts
        batch, length, heads, dim = self._shape = tuple(call.q.shape)
        _, _, head_stride, channel_stride = q_strides = call.q.stride()
        queries, slabs = batch * length, cdiv(dim, _SLAB)
        choices = (SM90_DSV4,) if sm90 else _portable_tiles(call, target)

        # Decode has too few queries to fill the GPU, so it also splits their columns.
        unsplit = queries * cdiv(heads, choices[0].rows) * slabs
        tiles = cdiv(n_window, choices[0].keys) + cdiv(topk - n_window, choices[0].keys)
        splits = min(target.compute_units // unsplit, tiles, limits.dsv4_splits) or 1
        splits = cdiv(tiles, cdiv(tiles, splits))
        self._rows, self._splits, self._slabs = queries * heads, splits, slabs

        self._out_strides = written = output_strides(self._shape, q_strides, dim)
        if splits > 1:  # the attention kernel writes parts in place of the output
            row = splits * dim
            written = (length * heads * row, heads * row, row, 1)
        strides: dict[str, Any] = {
            "q_strides": q_strides,
            "window_strides": call.window_pool.stride(),
            "cmp_strides": call.cmp_pool.stride(),
            "sink_stride": call.attn_sink.stride(0),
            "slot_strides": call.topk_idxs.stride(),
            "count_strides": (0, 0) if counts is None else counts.stride(),
            "out_strides": written,
            "split_stride": dim if splits > 1 else 0,
            "merged_strides": self._out_strides,
        }
        window_rows, cmp_rows = call.window_pool.shape[0], call.cmp_pool.shape[0]
        in_64_bits = window_rows >= 2**31, cmp_rows >= 2**31, heads >= 2**31
        variant = _Variant(
            target=target,
            sm90=sm90,
            choices=choices,
            dtype=call.q.dtype,
            dim=dim,
            wide=heads * head_stride + dim * channel_stride >= 2**29,
            negative=call.scale < 0,
            most_splits=power_of_two(splits),
            assumptions=(assumptions(call.tensors(), strides.values()), in_64_bits),
        )
        self._kernels = built(_Kernels, variant)
        most = limits.programs // (cdiv(heads, 16) * slabs * splits)
        self._parts = [
            {
                **strides,
                "scale": call.scale,
                "queries": queries,
                "first_query": part.start,
                "query_count": len(part),
                "length": length,
                "heads": heads,
                "slabs": slabs,
                "topk": topk,
                "n_window": n_window,
                "window_rows": window_rows,
                "cmp_rows": cmp_rows,
                "splits": splits,
                "size_class": 0,
            }
            for part in even_parts(queries, most or 1)
        ]

    def __call__(
        self,
        q: Tensor,
        window: Tensor,
        cmp: Tensor,
        sink: Tensor,
        slots: Tensor,
        counts: Tensor | None = None,
    ) -> Tensor:
        if self._splits == 1:
            written, weights = q.new_empty_strided(self._shape, self._out_strides), None
        else:
            written = q.new_empty(self._rows * self._splits * self._shape[3])
            weights = q.new_empty(self._rows * self._splits * 2, dtype=torch.float32)
        for scalars in self._parts:
            self._kernels.attend(
                _programs, scalars, q=q, window=window, cmp=cmp, sink=sink, slots=slots,
                counts=counts, out=written, weights=weights,
            )  # fmt: skip
        if weights is None:
            return written
        out = q.new_empty_strided(self._shape, self._out_strides)
        self._kernels.merge(
            self._rows * self._slabs, scalars, parts=written, weights=weights, out=out
        )
        return out
