"""Plan and launch sol."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from ...calls import SOL_BLOCK, SolCall
from ...target import Target
from .autotune import autotuning, tiled_launch
from .launch import Launch
from .operands import Geometry, Preparation, Problem, head_passes
from .settings import Format, Tiles, attention_tiles, format_for, padded
from .sol_kernel import sol_kernel
from .sol_select import moments_kernel, score_kernel, select_kernel
from .statistics import SLICE

# The lists of exact blocks are quadratic in the length, so only this many rows exist at a time.
_MAX_LISTS = 512


class _Options(NamedTuple):
    scale: float
    tau: float
    thresh_type: str
    sink_blocks: tuple[int, int]
    exact_sink_queries: bool
    autotune: bool


def _list_shape(tokens: int) -> tuple[int, int]:
    """The rows and the width of one head's lists."""
    blocks = cdiv(tokens, SOL_BLOCK)
    return cdiv(blocks, cdiv(blocks, _MAX_LISTS)), cdiv(blocks, 64) * 64


class _Pass:
    """The launches for some KV heads."""

    def __init__(
        self,
        problem: Problem,
        options: _Options,
        g: Geometry,
        form: Format,
        choices: list[Tiles],
        heads: range,
    ) -> None:
        target, q_heads = problem.target, len(heads) * g.group
        blocks = cdiv(g.keys, SOL_BLOCK)
        rows, width = _list_shape(g.keys)
        self._lists, self._moments = (q_heads * rows, width), (len(heads), 2, form.pad)
        self._output = g.output
        self._prepare = Preparation(problem, g, form, heads, pooled=True)
        self._take_moments = Launch(
            moments_kernel, target, len(heads) * form.pad // SLICE.value, 4,
            blocks=blocks, PAD=form.pad,
        )  # fmt: skip

        def launches(first_row: int) -> tuple[Launch, Launch, Callable[..., None]]:
            count = min(rows, blocks - first_row)
            common: dict[str, Any] = {
                "scale": options.scale, "group": g.group, "tokens": g.keys,
                "first_row": first_row, "row_count": count,
            }  # fmt: skip
            programs = q_heads * cdiv(count, 64) * width // 64
            warps, piece = (8, 16) if target.vendor == "amd" else (4, 32)
            score = Launch(
                score_kernel, target, programs, warps, PAD=form.pad, PIECE=piece, **common
            )
            select = Launch(
                select_kernel, target, q_heads * count, 1, PAD=form.pad,
                tau=options.tau, sink_first=options.sink_blocks[0], sink_end=options.sink_blocks[1],
                sink_queries=int(options.exact_sink_queries),
                EXACT_VARIANCE=options.thresh_type == "exact", **common,
            )  # fmt: skip
            attend = tiled_launch(
                sol_kernel, target, choices,
                lambda rows: q_heads * count * (SOL_BLOCK // rows), (g.keys,),
                q_strides=g.q_strides, k_strides=g.k_strides, v_strides=g.v_strides,
                out_strides=g.out_strides, first_head=heads.start, kv_heads=g.kv_heads,
                all_tiles=self._prepare.all_tiles, F=form, **common,
            )  # fmt: skip
            return score, select, attend

        self._parts = [launches(first_row) for first_row in range(0, blocks, rows)]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None) -> Tensor:
        operands, (q_means, k_means, v_means) = self._prepare(q, k, v)
        moments = q.new_empty(self._moments, dtype=torch.float32)
        self._take_moments(k_means, moments)
        selection = (
            q.new_empty(self._lists, dtype=torch.int32),
            q.new_empty(self._lists[0], dtype=torch.int32),
            q.new_empty(self._lists, dtype=torch.float32),
        )
        if out is None:  # allocated while the GPU is already busy
            out = q.new_empty_strided(*self._output)
        means: tuple[Tensor | None, Tensor | None] = (None, None)
        if operands.scales is None:  # K's means are centred first, or 16 bits would not hold them
            centred = k_means.view(len(moments), -1, moments.shape[2]) - moments[:, :1]
            means = (centred.to(q.dtype), v_means.to(q.dtype))
            operands = operands._replace(scales=moments)
        for score, select, attend in self._parts:
            score(q_means, k_means, moments, selection[2])
            select(q_means, moments, *selection)
            attend(q, *operands, *means, *selection, out)
        return out


@functools.lru_cache(maxsize=256)
def _plan(problem: Problem, options: _Options) -> Callable[..., Tensor]:
    target, g = problem.target, Geometry(problem)
    width = padded(max(g.dim, g.dim_v))
    choices = attention_tiles(target, problem.precision, problem.dtype, width, False, SOL_BLOCK)
    choices = choices if options.autotune else choices[:1]
    form = format_for(target, problem.precision, g.dim, g.dim_v, SOL_BLOCK, g.tile_strides)
    rows, columns = _list_shape(g.keys)
    means = cdiv(g.keys, SOL_BLOCK) * (g.group + 2) * width * 4 + columns * width * 3
    passes = head_passes(problem, g, form, means + g.group * rows * columns * 8)
    first, *others = (_Pass(problem, options, g, form, choices, heads) for heads in passes)

    def serve(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = first(q, k, v, None)
        for other in others:
            other(q, k, v, out)
        return out

    return serve


def plan(call: SolCall, target: Target) -> Callable[..., Tensor]:
    options = _Options(
        call.scale, call.tau, call.thresh_type, call.sink_blocks(), call.exact_sink_queries,
        autotuning(),
    )  # fmt: skip
    return _plan(Problem.of(call, target), options)
