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
from ..launch import Bound, Launch, assumptions
from ..limits import limits
from ..tiles import SM90_DSV4, Tiles, dsv4_has_few_queries, dsv4_piece, dsv4_tiles
from .layout import has_standard_rows
from .merge import merge_kernel
from .portable import dsv4_kernel
from .program import CountStrides, HeadStrides, PoolStrides, Shape, SlotStrides


class _Variant(NamedTuple):
    """All that a call's kernels are built from. It has no length, so every length shares them."""

    target: Target
    sm90: bool
    shape: Shape
    choices: tuple[Tiles, ...]
    most_splits: int  # a power of two
    assumptions: Hashable


class _Kernels:
    """The launches for one variant."""

    def __init__(self, variant: _Variant) -> None:
        target, splits = variant.target, variant.most_splits
        kernel = (
            load("backends.triton.dsv4.sm90").dsv4_hopper_kernel if variant.sm90 else dsv4_kernel
        )
        constants = {"SHAPE": variant.shape, "SPLITS": max(4, splits)}
        self.attend = TiledLaunch(kernel, target, constants, variant.choices)
        self.merge = Launch(merge_kernel, target, constants, warps=max(1, splits // 8))


def _shape(call: Dsv4Call, target: Target, strides: HeadStrides) -> Shape:
    _, _, heads, dim = call.q.shape
    pad = min(padded(dim), 512)
    return Shape(
        dim=dim,
        pad=pad,
        slabs=cdiv(dim, pad),
        piece=dsv4_piece(target, call.q.dtype, pad),
        wide=heads * strides.head + dim * strides.channel >= 2**29,
        negative=call.scale < 0,
    )


def _choices(call: Dsv4Call, target: Target, sm90: bool) -> tuple[Tiles, ...]:
    if sm90:
        return (SM90_DSV4,)
    batch, length, heads, _ = call.q.shape
    standard = target.family == "hopper" and has_standard_rows(call)
    few = dsv4_has_few_queries(target, batch * length)
    choices = dsv4_tiles(target, call.q.dtype, heads=heads, few_queries=few, standard=standard)
    return choices if is_autotuning() else choices[:1]


class Plan:
    """Those launches, bound to the sizes of calls of one signature."""

    def __init__(self, call: Dsv4Call, target: Target, sm90: bool) -> None:
        n_window, topk, counts = call.n_window, call.topk_idxs.shape[2], call.cmp_counts
        batch, length, heads, dim = self._shape = call.q.shape
        queries, q_strides = batch * length, HeadStrides(*call.q.stride())
        shape, choices = _shape(call, target, q_strides), _choices(call, target, sm90)

        # Decode has too few queries to fill the GPU, so it also splits their columns.
        unsplit = queries * cdiv(heads, choices[0].rows) * shape.slabs
        tiles = cdiv(n_window, choices[0].keys) + cdiv(topk - n_window, choices[0].keys)
        splits = max(1, min(target.compute_units // unsplit, tiles, limits.dsv4_splits))
        splits = cdiv(tiles, cdiv(tiles, splits))

        self._out_strides = written = HeadStrides(*output_strides(self._shape, q_strides, dim))
        if splits > 1:  # the attention kernel writes parts in place of the output
            self._parts, row = queries * heads * splits, splits * dim
            written = HeadStrides(
                batch=length * heads * row, query=heads * row, head=row, channel=1
            )
        scalars: dict[str, Any] = {
            "q_strides": q_strides,
            "window_strides": PoolStrides(*call.window_pool.stride()),
            "cmp_strides": PoolStrides(*call.cmp_pool.stride()),
            "sink_stride": call.attn_sink.stride(0),
            "slot_strides": SlotStrides(*call.topk_idxs.stride()),
            "count_strides": CountStrides(*((0, 0) if counts is None else counts.stride())),
            "out_strides": written,
            "split_stride": dim if splits > 1 else 0,
            "merged_strides": self._out_strides,
        }
        pool_rows = call.window_pool.shape[0], call.cmp_pool.shape[0]
        # A size this large is passed in 64 bits, as a stride would be.
        large = [size >= 2**31 for size in (*pool_rows, heads)]
        assumed = assumptions(call.tensors(), scalars.values()), *large
        variant = _Variant(target, sm90, shape, choices, power_of_two(splits), assumed)
        kernels = built(_Kernels, variant)
        scalars.update(
            scale=call.scale, length=length, heads=heads, topk=topk, n_window=n_window,
            window_rows=pool_rows[0], cmp_rows=pool_rows[1], splits=splits, size_class=0,
        )  # fmt: skip

        def attend(part: range) -> Bound:
            each = len(part) * splits * shape.slabs
            return kernels.attend.bind(
                {**scalars, "first_query": part.start},
                lambda rows: each * cdiv(heads, rows),
                (queries, heads, topk),
            )

        most = max(1, limits.programs // (cdiv(heads, 16) * shape.slabs * splits))
        self._attend = [*map(attend, even_parts(queries, most))]
        merge_programs = queries * heads * shape.slabs
        self._merge = kernels.merge.bind(scalars, merge_programs) if splits > 1 else None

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
            written, weights = q.new_empty_strided(self._shape, self._out_strides), None
        else:
            written = q.new_empty(self._parts * self._shape[3])
            weights = q.new_empty(self._parts * 2, dtype=torch.float32)
        for attend in self._attend:
            attend(
                q=q, window=window, cmp=cmp, sink=sink, slots=slots, counts=counts,
                out=written, weights=weights,
            )  # fmt: skip
        if self._merge is None:
            return written
        out = q.new_empty_strided(self._shape, self._out_strides)
        self._merge(parts=written, weights=weights, out=out)
        return out
