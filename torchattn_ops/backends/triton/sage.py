"""Plan and launch sage, sage_with_lse and sage_varlen."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...calls import Result, SageCall, empty_result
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


@functools.lru_cache(maxsize=256)
def _plan(problem: Problem, options: _Options) -> list[tuple[Preparation, Callable[..., None]]]:
    target, masked = problem.target, options.mask is not None
    g = Geometry(problem, options.packing[0] if options.packing else None)
    width = padded(max(g.dim, g.dim_v))
    choices = attention_tiles(target, problem.precision, problem.dtype, width, masked, 128)
    choices = choices if options.autotune else choices[:1]
    tile = max(64, *(choice.keys for choice in choices))
    # Where a query sees only some keys, those it cannot see must not coarsen the others.
    key_steps = (masked or options.causal) and problem.precision != "full"
    mask_strides = options.mask[1] if options.mask else (0, 0, 0, 0)
    strides = (*g.tile_strides, *mask_strides[2:])
    form = format_for(target, problem.precision, g.dim, g.dim_v, tile, key_steps, strides)

    def plan_pass(heads: range) -> tuple[Preparation, Callable[..., None]]:
        prepare = Preparation(
            problem, g, form, heads, causal=options.causal, smooth_k=options.smooth_k
        )
        attend = tiled_launch(
            sage_kernel, target, choices,
            lambda rows: len(heads) * g.group * g.slots(g.queries, rows), (g.queries, g.keys),
            q_strides=g.q_strides, k_strides=g.k_strides, v_strides=g.v_strides,
            mask_strides=mask_strides, out_strides=g.out_strides, scale=options.scale,
            first_head=heads.start, kv_heads=g.kv_heads, group=g.group, sequences=g.sequences,
            queries=g.queries, keys=g.keys, all_tiles=prepare.all_tiles,
            F=form, CAUSAL=options.causal, KEY_MASK=mask_strides[2] == 0,
        )  # fmt: skip
        return prepare, attend

    return [plan_pass(heads) for heads in head_passes(problem, g, form)]


def _mask_operands(call: SageCall, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The mask as [B, H, Tq, Tk], and which keys of each KV head some query sees."""
    batch, kv_heads, keys, _ = call.heads_first(call.k).shape
    live = live_keys(mask, batch, kv_heads, keys).contiguous().view(torch.uint8)
    mask = compact_mask(mask.view(torch.uint8) if mask.dtype == torch.bool else mask)
    strides = [0 if size == 1 else step for size, step in zip(mask.shape, mask.stride(), strict=True)]
    return mask.as_strided(mask.shape, strides), live


def run(call: SageCall, target: Target) -> Result:
    mask = live = cu_q = cu_k = packing = None
    if call.mask is not None:
        mask, live = _mask_operands(call, call.mask)
    if call.cu_seqlens is not None:
        cu_q, cu_k = call.cu_seqlens[0].contiguous(), call.cu_seqlens[1].contiguous()
        packing = (cu_q.shape[0] - 1, cu_q.dtype, cu_k.dtype)
        if packing[0] == 0:
            return empty_result(call)
    options = _Options(
        call.scale, call.is_causal, call.smooth_k, call.with_lse,
        None if mask is None else (mask.dtype, mask.stride()), packing, autotuning(),
    )  # fmt: skip
    out = lse = None
    for prepare, attend in _plan(Problem.of(call, target), options):
        operands, _ = prepare(call.q, call.k, call.v, live, cu_q, cu_k)
        if out is None:  # allocated while the GPU is already busy
            out = call.new_output().zero_() if packing else call.new_output()
            lse = call.new_lse() if call.with_lse else None
        attend(call.q, *operands, mask, live, cu_q, cu_k, out, lse)
        del operands  # the next pass takes its memory
    assert out is not None
    return out if lse is None else (out, lse)
