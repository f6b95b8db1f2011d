"""Plan and launch sparse_dsv4."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ....calls import Dsv4Call, output_strides
from ....imports import load
from ....target import Target
from .. import tunable
from ..arithmetic import cdiv, even_parts, padded, power_of_two
from ..autotune import tiled_launch
from ..launch import Launch
from ..limits import limits
from ..tiles import SM90_DSV4, dsv4_piece, dsv4_tiles
from .layout import has_standard_rows
from .merge import merge_kernel
from .portable import dsv4_kernel
from .program import CountStrides, HeadStrides, PoolStrides, Shape, SlotStrides


class Plan:
    """The launches for calls of one signature."""

    def __init__(self, call: Dsv4Call, target: Target, sm90: bool) -> None:
        q, n_window, topk = call.q, call.n_window, call.topk_idxs.shape[2]
        batch, length, heads, dim = self._shape = q.shape
        queries, q_strides = batch * length, HeadStrides(*q.stride())
        pad = min(padded(dim), 512)
        shape = Shape(
            dim=dim,
            pad=pad,
            slabs=cdiv(dim, pad),
            piece=dsv4_piece(target, q.dtype, pad),
            wide=heads * q_strides.head + dim * q_strides.channel >= 2**29,
            negative=call.scale < 0,
        )
        choices = [SM90_DSV4]
        if not sm90:
            standard = has_standard_rows(call)
            choices = tunable(
                dsv4_tiles(target, q.dtype, heads=heads, queries=queries, standard=standard)
            )
        default = choices[0]

        # Decode has too few queries to fill the GPU, so it also splits their columns.
        unsplit = queries * cdiv(heads, default.rows) * shape.slabs
        tiles = cdiv(n_window, default.keys) + cdiv(topk - n_window, default.keys)
        splits = max(1, min(target.compute_units // unsplit, tiles, limits.dsv4_splits))
        splits = cdiv(tiles, cdiv(tiles, splits))

        self._out_strides = output_strides(self._shape, q_strides, dim)
        counts = call.cmp_counts
        scalars = {
            "q_strides": q_strides,
            "window_strides": PoolStrides(*call.window_pool.stride()),
            "cmp_strides": PoolStrides(*call.cmp_pool.stride()),
            "sink_stride": call.attn_sink.stride(0),
            "slot_strides": SlotStrides(*call.topk_idxs.stride()),
            "count_strides": CountStrides(*((0, 0) if counts is None else counts.stride())),
            "out_strides": HeadStrides(*self._out_strides),
            "split_stride": 0,
            "scale": call.scale,
            "length": length,
            "heads": heads,
            "topk": topk,
            "n_window": n_window,
            "window_rows": call.window_pool.shape[0],
            "cmp_rows": call.cmp_pool.shape[0],
            "splits": splits,
            "SHAPE": shape,
        }
        self._merge = None
        if splits > 1:  # the attention kernel writes parts in place of the output
            self._parts, row = queries * heads * splits, splits * dim
            self._merge = Launch(
                merge_kernel, target, {**scalars, "SPLITS": max(4, power_of_two(splits))},
                programs=queries * heads * shape.slabs, warps=max(1, power_of_two(splits) // 8),
            )  # fmt: skip
            of_parts = HeadStrides(
                batch=length * heads * row, query=heads * row, head=row, channel=1
            )
            scalars.update(out_strides=of_parts, split_stride=dim)

        def launch(part: range) -> Callable[..., None]:
            def programs(rows: int) -> int:
                return len(part) * splits * shape.slabs * cdiv(heads, rows)

            own = {**scalars, "first_query": part.start}
            if sm90:
                kernel = load("backends.triton.dsv4.sm90").dsv4_hopper_kernel
                return Launch(
                    kernel, target, own, programs=programs(default.rows), warps=default.warps
                )
            sizes = (queries, heads, topk)
            return tiled_launch(dsv4_kernel, target, own, choices, programs=programs, sizes=sizes)

        most = max(1, limits.programs // (cdiv(heads, 16) * shape.slabs * splits))
        self._attend = [launch(part) for part in even_parts(queries, most)]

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
