"""A call of Sage or Sol as its kernels see it, and how they are launched for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ...calls import SageCall, SolCall, output_strides
from ...imports import load
from ...target import Target
from . import tunable
from .arithmetic import cdiv, padded
from .autotune import tiled_launch
from .device.rows import Strides
from .formats import format_for
from .launch import Kernel, Launch, Scalars
from .tiles import attention_tiles, sm90_attention_tiles


def _heads_first(values: Sequence[int], layout: str, batch: int) -> tuple[int, int, int, int]:
    """Sizes or strides as (batch, head, token, channel). Packed sequences get `batch`."""
    a, b, c, d = (batch, *values) if layout == "THD" else values
    return (a, b, c, d) if layout == "HND" else (a, c, b, d)


class Problem:
    """Sizes, strides, tiles and the format of the operands. It holds no tensor."""

    def __init__(
        self,
        call: SageCall | SolCall,
        target: Target,
        *,
        sm90: bool,
        shared_queries: int,
        sequences: int | None = None,
        mask_strides: Strides | None = None,
    ) -> None:
        """`shared_queries` is the most queries that attend to the same keys."""
        q, layout = call.q, call.layout
        self.target, self.dtype, self.precision = target, q.dtype, call.precision_on(target)
        shape, strides = q.shape, q.stride()
        self.batch, self.heads, self.queries, dim = _heads_first(shape, layout, batch=1)
        _, self.kv_heads, self.keys, dim_v = _heads_first(call.v.shape, layout, batch=1)
        self.group = self.heads // self.kv_heads
        self.packed, self.sequences = sequences is not None, sequences or 1
        self.out_shape, self.out_strides = (
            (*shape[:-1], dim_v),
            output_strides(shape, strides, dim_v),
        )
        of_q, of_k, of_v, of_out = (
            Strides(*_heads_first(each, layout, batch=0))
            for each in (strides, call.k.stride(), call.v.stride(), self.out_strides)
        )
        of_mask = mask_strides or Strides(batch=0, head=0, token=0, channel=0)

        width = padded(max(dim, dim_v))
        if sm90:
            self.tiles = [sm90_attention_tiles(width=width, keys=shared_queries)]
        else:
            choices = attention_tiles(
                target, self.precision, self.dtype,
                width=width, masked=mask_strides is not None, rows=shared_queries,
            )  # fmt: skip
            self.tiles = tunable(choices)
        self.form = format_for(
            target, self.precision, dim=dim, dim_v=dim_v,
            tile=max(64, *[tiles.keys for tiles in self.tiles]),
            largest_stride=max(
                of_q.token, of_k.token, of_v.token, of_out.token, of_mask.token,
                of_q.channel, of_k.channel, of_v.channel, of_out.channel, of_mask.channel,
            ),
        )  # fmt: skip
        self.scalars: dict[str, Any] = {
            "q_strides": of_q,
            "k_strides": of_k,
            "v_strides": of_v,
            "out_strides": of_out,
            "mask_strides": of_mask,
            "scale": call.scale,
            "kv_heads": self.kv_heads,
            "group": self.group,
            "sequences": self.sequences,
            "queries": self.queries,
            "keys": self.keys,
            "FORM": self.form,
        }

    def slots(self, tokens: int, size: int) -> int:
        """Tiles of `size` tokens, with room for ragged ends where sequences are packed."""
        return tokens // size + self.sequences if self.packed else cdiv(tokens, size)

    def new_output(self, q: Tensor) -> Tensor:
        return q.new_empty_strided(self.out_shape, self.out_strides)

    def portable_launch(
        self, kernel: Kernel, scalars: Scalars, programs: Callable[[int], int]
    ) -> Callable[..., None]:
        """`programs` gives the size of the grid for a number of queries in each."""
        sizes = (self.queries, self.keys)
        return tiled_launch(
            kernel, self.target, scalars, self.tiles, programs=programs, sizes=sizes
        )

    def sm90_launch(
        self, kernel: Kernel, scalars: Scalars, programs: Callable[[int], int]
    ) -> Callable[..., None]:
        """`portable_launch` for a Gluon kernel, which takes k and v through descriptors."""
        (tiles,), form = self.tiles, self.form
        describe = load("_compat.gluon").tile_descriptor
        launch = Launch(
            kernel, self.target, {**scalars, "STAGES": tiles.stages},
            programs=programs(tiles.rows), warps=tiles.warps, registers=tiles.registers,
        )  # fmt: skip

        def with_descriptors(*, k: Tensor, v: Tensor, **others: Tensor | None) -> None:
            launch(k=describe(k, form.tile), v=describe(v, form.pad_v), **others)

        return with_descriptors
