"""The host side of preparing K and V, for Sage and Sol.

A call is served in passes over its KV heads, so that its scratch memory stays bounded.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from ...calls import SOL_BLOCK, SageCall, SolCall, output_strides
from ...target import Target
from .launch import MAX_PROGRAMS, Launch
from .quantise import quantise_kernel
from .settings import Format, measure_warps, value_dtype
from .statistics import CHUNK, PARTIAL_ROWS, SCALE_ROWS, SLICE, measure_kernel, scales_kernel

Sizes = tuple[int, ...]
_MIN_SCRATCH, _MAX_SCRATCH = 3 * 2**26, 2**30  # bytes; between them, under half of q, k and v


class Problem(NamedTuple):
    """Everything about a call's q, k and v that its launches depend on, but their addresses."""

    target: Target
    device: torch.device
    dtype: torch.dtype
    precision: str
    layout: str
    shapes: tuple[Sizes, Sizes, Sizes]
    strides: tuple[Sizes, Sizes, Sizes]

    @staticmethod
    def of(call: SageCall | SolCall, target: Target) -> Problem:
        q, k, v = call.q, call.k, call.v
        return Problem(
            target, q.device, q.dtype, call.precision_on(target), call.layout,
            (q.shape, k.shape, v.shape), (q.stride(), k.stride(), v.stride()),
        )  # fmt: skip


class Geometry:
    """A problem's sizes, and its strides in the order (batch, head, token, channel)."""

    def __init__(self, problem: Problem, sequences: int | None = None) -> None:
        def heads_first(values: Sizes, missing: int) -> Sizes:
            a, b, c, d = (missing, *values)[-4:]
            return (a, b, c, d) if problem.layout == "HND" else (a, c, b, d)

        q, k, v = (heads_first(shape, 1) for shape in problem.shapes)
        self.batch, self.heads, self.queries, self.dim = q
        _, self.kv_heads, self.keys, self.dim_v = v
        self.group = self.heads // k[1]
        self.packed, self.sequences = sequences is not None, sequences or 1
        self.q_strides, self.k_strides, self.v_strides = (
            heads_first(strides, 0) for strides in problem.strides
        )
        out_strides = output_strides(problem.shapes[0], problem.strides[0], self.dim_v)
        self.output = ((*problem.shapes[0][:-1], self.dim_v), out_strides)  # in the call's layout
        self.out_strides = heads_first(out_strides, 0)
        every = (self.q_strides, self.k_strides, self.v_strides, self.out_strides)
        self.tile_strides = [stride for strides in every for stride in strides[2:]]

    def slots(self, tokens: int, size: int) -> int:
        """Tiles of `size` tokens, with room for ragged ends where sequences are packed."""
        return tokens // size + self.sequences if self.packed else cdiv(tokens, size)


def head_passes(problem: Problem, g: Geometry, form: Format, extra_bytes: int = 0) -> list[range]:
    """Split the batch's KV heads, given what each needs beside its quantised K and V."""
    need = extra_bytes + 1
    if form.quantised:
        row = form.pad + form.pad_v * value_dtype(problem.target, problem.precision).itemsize + 4
        need += g.slots(g.keys, form.tile) * form.tile * row
        need += g.slots(g.keys, CHUNK.value) * (PARTIAL_ROWS + SCALE_ROWS).value * form.width * 4
    heads = g.batch * g.kv_heads
    inputs = g.group * g.queries * g.dim + g.keys * (g.dim + g.dim_v)
    budget = min(max(heads * inputs * problem.dtype.itemsize * 0.48, _MIN_SCRATCH), _MAX_SCRATCH)
    programs = max(g.group * g.slots(g.queries, 32), 3 * g.slots(g.keys, 64), 32 * g.sequences)
    most = max(1, min(int(budget // need), MAX_PROGRAMS // programs))
    size = cdiv(heads, cdiv(heads, most))
    return [range(first, min(first + size, heads)) for first in range(0, heads, size)]


class Operands(NamedTuple):
    """What an attention kernel reads in place of k and v. At "full", they are the caller's."""

    k: Tensor
    v: Tensor
    steps: Tensor | None = None  # K's scale for each tile
    key_steps: Tensor | None = None  # and for each key
    scales: Tensor | None = None


class Preparation:
    """The launches that measure and quantise one pass of KV heads.

    With `pooled`, they also take Sol's block means, and quantise them as tiles after the keys'.
    """

    def __init__(
        self,
        problem: Problem,
        g: Geometry,
        form: Format,
        heads: range,
        *,
        causal: bool = False,
        masked: bool = False,
        smooth_k: bool = True,
        pooled: bool = False,
    ) -> None:
        target, count = problem.target, len(heads)
        chunks, blocks = g.slots(g.keys, CHUNK.value), cdiv(g.keys, SOL_BLOCK)
        tiles, mean_tiles = g.slots(g.keys, form.tile), cdiv(blocks, form.tile) * pooled
        self.all_tiles = tiles + mean_tiles
        self._quantised, self._v_dtype = (
            form.quantised,
            value_dtype(problem.target, problem.precision),
        )
        self._partials = count * chunks * PARTIAL_ROWS.value * form.width
        self._scales = count * g.sequences * SCALE_ROWS.value * form.width
        stored = count * self.all_tiles
        self.second_copy = stored if causal and not masked else 0
        self._k_shape = ((stored + self.second_copy) * form.tile, form.pad)
        self._v_shape = (stored * form.pad_v, form.tile)
        self._steps = (0 if masked else stored, stored * form.tile if causal or masked else 0)
        pads = (g.group * form.pad, form.pad, form.pad_v)
        self._means = [count * blocks * pad for pad in pads] * pooled

        lengths = {"sequences": g.sequences, "queries": g.queries, "keys": g.keys}
        common: dict[str, Any] = {**lengths, "F": form, "CAUSAL": causal}
        source: dict[str, Any] = {
            "k_strides": g.k_strides,
            "v_strides": g.v_strides,
            "first_head": heads.start,
            "kv_heads": g.kv_heads,
        }
        self._measure = Launch(
            measure_kernel, target, 3 * count * chunks, measure_warps(target, form.width, pooled),
            q_strides=g.q_strides, group=g.group, chunks=chunks, **source, **common,
        )  # fmt: skip
        self._finish = Launch(
            scales_kernel, target, count * g.sequences * form.width // SLICE.value, 4,
            chunks=chunks, smooth_k=int(smooth_k), **common,
        )  # fmt: skip
        warps = 4 if form.width * form.tile <= 64 * 128 and target.vendor != "amd" else 8
        common |= {"all_tiles": self.all_tiles, "second_copy": self.second_copy}
        self._quantise = Launch(
            quantise_kernel, target, count * tiles, warps,
            tiles=tiles, first_tile=0, **source, **common,
        )  # fmt: skip
        self._quantise_means = Launch(
            quantise_kernel, target, count * mean_tiles, warps,
            k_strides=mean_strides(blocks, form.pad), v_strides=mean_strides(blocks, form.pad_v),
            first_head=0, kv_heads=1, tiles=mean_tiles, first_tile=tiles,
            **(common | {"keys": blocks}),
        )  # fmt: skip

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        live: Tensor | None = None,
        cu_q: Tensor | None = None,
        cu_k: Tensor | None = None,
    ) -> tuple[Operands, Sequence[Tensor]]:
        """The operands, and the flat block means of q, k and v if they were asked for."""
        pooled = q.new_empty(sum(self._means), dtype=torch.float32) if self._means else None
        partials = q.new_empty(self._partials, dtype=torch.float32) if self._quantised else None
        if pooled is not None or partials is not None:
            self._measure(q, k, v, live, cu_q, cu_k, partials, pooled)
        means = () if pooled is None else pooled.split_with_sizes(self._means)
        if partials is None:
            return Operands(k, v), means
        scales = partials.new_empty(self._scales)
        self._finish(partials, cu_q, cu_k, scales)
        del partials
        steps, key_steps = (scales.new_empty(size) if size else None for size in self._steps)
        k_stored = q.new_empty(self._k_shape, dtype=torch.int8)
        v_stored = q.new_empty(self._v_shape, dtype=self._v_dtype)
        stored = (k_stored, v_stored, steps, key_steps)
        self._quantise(k, v, live, cu_q, cu_k, scales, *stored)
        if means:
            self._quantise_means(means[1], means[2], None, None, None, scales, *stored)
        return Operands(*stored, scales), means


def mean_strides(blocks: int, pad: int) -> Sizes:
    """Strides of a pass's block means, seen as a batch of single heads."""
    return blocks * pad, 0, pad, 1
