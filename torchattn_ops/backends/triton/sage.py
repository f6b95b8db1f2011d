"""Plan and launch sage, sage_with_lse and sage_varlen."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...calls import Result, SageCall
from ...target import Target
from ..masks import compact_mask, live_keys
from .autotune import autotuning, tiled_launch
from .operands import Geometry, Preparation, Problem, head_passes
from .sage_kernel import sage_kernel
from .settings import attention_tiles, format_for, padded


class _Options(NamedTuple):
    scale: float
    causal: bool
    smooth_k: bool
    with_lse: bool
    mask: tuple[torch.dtype, tuple[int, ...]] | None  # its dtype and strides
    packing: tuple[int, torch.dtype, torch.dtype] | None  # the sequences, and cu_seqlens' dtypes
    autotune: bool


class _Plan:
    """The launches for calls of one signature."""

    def __init__(self, problem: Problem, options: _Options) -> None:
        target, masked = problem.target, options.mask is not None
        g = Geometry(problem, options.packing[0] if options.packing else None)
        self._g, self._options = g, options
        width = padded(max(g.dim, g.dim_v))
        choices = attention_tiles(target, problem.precision, problem.dtype, width, masked, 128)
        choices = choices if options.autotune else choices[:1]
        tile = max(64, *(choice.keys for choice in choices))
        mask_strides = options.mask[1] if options.mask else (0, 0, 0, 0)
        strides = (*g.tile_strides, *mask_strides[2:])
        form = format_for(target, problem.precision, g.dim, g.dim_v, tile, strides)

        def plan_pass(heads: range) -> tuple[Preparation, Callable[..., None]]:
            prepare = Preparation(
                problem, g, form, heads,
                causal=options.causal, masked=masked, smooth_k=options.smooth_k,
            )  # fmt: skip
            attend = tiled_launch(
                sage_kernel, target, choices,
                lambda rows: len(heads) * g.group * g.slots(g.queries, rows), (g.queries, g.keys),
                q_strides=g.q_strides, k_strides=g.k_strides, v_strides=g.v_strides,
                mask_strides=mask_strides, out_strides=g.out_strides, scale=options.scale,
                first_head=heads.start, kv_heads=g.kv_heads, group=g.group, sequences=g.sequences,
                queries=g.queries, keys=g.keys, all_tiles=prepare.all_tiles,
                second_copy=prepare.second_copy, F=form, CAUSAL=options.causal,
                KEY_MASK=mask_strides[2] == 0,
            )  # fmt: skip
            return prepare, attend

        second_copy = g.slots(g.keys, tile) * tile * form.pad * (options.causal and form.quantised)
        self._passes = [plan_pass(heads) for heads in head_passes(problem, g, form, second_copy)]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Result:
        g, options = self._g, self._options
        mask = live = cu_q = cu_k = out = lse = None
        if options.mask:
            mask = others[0].view(torch.uint8) if others[0].dtype == torch.bool else others[0]
            live = live_keys(others[0], g.batch, g.kv_heads, g.keys, options.causal)
            live = live.contiguous().view(torch.uint8)
        elif options.packing:  # the kernels search the bounds, so they must never decrease
            cu_q, cu_k = others[0].cummax(0).values, others[1].cummax(0).values
        for prepare, attend in self._passes:
            operands, _ = prepare(q, k, v, live, cu_q, cu_k)
            if out is None:  # allocated while the GPU is already busy
                out = q.new_empty_strided(*g.output)
                if options.packing:  # some rows may belong to no sequence
                    out.zero_()
                if options.with_lse:
                    lse = q.new_empty((g.batch, g.heads, g.queries), dtype=torch.float32)
            attend(q, *operands, mask, live, cu_q, cu_k, out, lse)
            del operands  # the next pass takes its memory
        assert out is not None
        return out if lse is None else (out, lse)


_plan = functools.lru_cache(maxsize=256)(_Plan)


def plan(call: SageCall, target: Target) -> _Plan:
    mask = packing = None
    if call.mask is not None:
        compact = compact_mask(call.mask)
        strides = (
            step * (size > 1) for size, step in zip(compact.shape, compact.stride(), strict=True)
        )
        mask = (compact.dtype, tuple(strides))
    if call.cu_seqlens is not None:
        cu_q, cu_k = call.cu_seqlens
        packing = (cu_q.shape[0] - 1, cu_q.dtype, cu_k.dtype)
    options = _Options(
        call.scale, call.is_causal, call.smooth_k, call.with_lse, mask, packing, autotuning()
    )
    return _plan(Problem.of(call, target), options)
