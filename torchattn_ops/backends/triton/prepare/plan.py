"""The host side of preparing K and V.

A call is served in passes over its KV heads, so that its scratch memory stays bounded.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ....calls import SOL_BLOCK
from ..arithmetic import cdiv, even_parts
from ..device.calibration import CALIBRATION_ROWS
from ..device.rows import Strides
from ..formats import value_dtype
from ..launch import Launch
from ..limits import limits
from ..problem import Problem
from ..tiles import measure_warps
from .quantise import quantise_kernel
from .statistics import CHUNK, PARTIAL_ROWS, SLICE, calibrate_kernel, measure_kernel


def head_passes(problem: Problem, extra_bytes: int) -> list[range]:
    """Split the batch's KV heads, given what each needs beside its quantised K and V."""
    form, slots = problem.form, problem.slots
    queries, keys, group = problem.queries, problem.keys, problem.group
    need = extra_bytes + 1
    if form.quantised:
        row = form.pad + form.pad_v * value_dtype(problem.target, problem.precision).itemsize + 4
        need += slots(keys, form.tile) * form.tile * row
        need += (
            slots(keys, CHUNK.value)
            * (PARTIAL_ROWS.value + CALIBRATION_ROWS.value)
            * form.width
            * 4
        )
    heads = problem.batch * problem.kv_heads
    inputs = heads * (group * queries * form.dim + keys * (form.dim + form.dim_v))
    budget = max(inputs * problem.dtype.itemsize * 0.48, limits.least_scratch_bytes)
    budget = min(budget, limits.most_scratch_bytes)
    programs = max(group * slots(queries, 32), 3 * slots(keys, 64), 32 * problem.sequences)
    return even_parts(heads, max(1, min(int(budget // need), limits.programs // programs)))


class BlockMeans(NamedTuple):
    """Each is fp32 [heads of the pass, blocks, padded channels], flattened."""

    q: Tensor
    k: Tensor
    v: Tensor


class Operands(NamedTuple):
    """What an attention kernel reads in place of k and v. At "full", they are the caller's."""

    k: Tensor
    v: Tensor
    tile_scales: Tensor | None = None  # K's, unless there is a mask
    key_scales: Tensor | None = None  # K's, if there is a mask or a diagonal
    calibration: Tensor | None = None
    means: BlockMeans | None = None


class Preparation:
    """The launches that measure and quantise one pass of KV heads.

    With `block_means`, they also take Sol's means, and quantise them as tiles after the keys'.
    """

    def __init__(
        self,
        problem: Problem,
        heads: range,
        *,
        causal: bool = False,
        masked: bool = False,
        smooth_k: bool = True,
        block_means: bool = False,
    ) -> None:
        target, form, count = problem.target, problem.form, len(heads)
        chunks, tiles = (problem.slots(problem.keys, size) for size in (CHUNK.value, form.tile))
        blocks = cdiv(problem.keys, SOL_BLOCK)
        mean_tiles = cdiv(blocks, form.tile) if block_means else 0
        stored = count * (tiles + mean_tiles)
        second_copy = stored if causal and not masked else 0
        # The pass's attention kernel takes these too.
        self.scalars = scalars = {
            **problem.scalars,
            "first_head": heads.start,
            "chunks": chunks,
            "blocks": blocks,
            "tiles": tiles,
            "first_tile": 0,
            "head_tiles": tiles + mean_tiles,
            "second_copy": second_copy,
            "smooth_k": int(smooth_k),
            "CAUSAL": causal,
        }
        self._quantised = form.quantised
        pads = (problem.group * form.pad, form.pad, form.pad_v) if block_means else ()
        self._mean_sizes = [count * blocks * pad for pad in pads]
        if form.quantised or block_means:
            warps = measure_warps(target, width=form.width, block_means=block_means)
            self._measure = Launch(
                measure_kernel, target, scalars, programs=3 * count * chunks, warps=warps
            )
        if not form.quantised:
            return

        channels = count * problem.sequences * form.width
        self._partials_size = count * chunks * PARTIAL_ROWS.value * form.width
        self._calibration_size = channels * CALIBRATION_ROWS.value
        self._k_shape = ((stored + second_copy) * form.tile, form.pad)
        self._v_shape = (stored * form.pad_v, form.tile)
        self._v_dtype = value_dtype(target, problem.precision)
        self._tile_scales_size = None if masked else stored
        self._key_scales_size = stored * form.tile if causal or masked else None
        self._calibrate = Launch(
            calibrate_kernel, target, scalars, programs=channels // SLICE.value, warps=4
        )
        warps = 4 if form.width * form.tile <= 64 * 128 and target.vendor != "amd" else 8
        self._quantise = Launch(
            quantise_kernel, target, scalars, programs=count * tiles, warps=warps
        )
        if block_means:  # as a batch of single heads, whose keys are the means
            of_means = {
                **scalars,
                "k_strides": Strides(batch=blocks * form.pad, head=0, token=form.pad, channel=1),
                "v_strides": Strides(
                    batch=blocks * form.pad_v, head=0, token=form.pad_v, channel=1
                ),
                "first_head": 0,
                "kv_heads": 1,
                "keys": blocks,
                "tiles": mean_tiles,
                "first_tile": tiles,
            }
            self._quantise_means = Launch(
                quantise_kernel, target, of_means, programs=count * mean_tiles, warps=warps
            )

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        live: Tensor | None = None,
        cu_q: Tensor | None = None,
        cu_k: Tensor | None = None,
    ) -> Operands:
        flat = partials = means = None
        if self._mean_sizes:
            flat = q.new_empty(sum(self._mean_sizes), dtype=torch.float32)
        if self._quantised:
            partials = q.new_empty(self._partials_size, dtype=torch.float32)
        if flat is not None or partials is not None:
            self._measure(
                q=q, k=k, v=v, live=live, cu_q=cu_q, cu_k=cu_k, partials=partials, means=flat
            )
        if flat is not None:
            means = BlockMeans(*flat.split_with_sizes(self._mean_sizes))
        if partials is None:
            return Operands(k, v, means=means)

        calibration = partials.new_empty(self._calibration_size)
        self._calibrate(partials=partials, cu_q=cu_q, cu_k=cu_k, calibration=calibration)
        del partials
        tile_scales, key_scales = (
            None if size is None else calibration.new_empty(size)
            for size in (self._tile_scales_size, self._key_scales_size)
        )
        k_out = q.new_empty(self._k_shape, dtype=torch.int8)
        v_out = q.new_empty(self._v_shape, dtype=self._v_dtype)
        written = {
            "calibration": calibration,
            "k_out": k_out,
            "v_out": v_out,
            "tile_scales": tile_scales,
            "key_scales": key_scales,
        }
        self._quantise(k=k, v=v, live=live, cu_q=cu_q, cu_k=cu_k, **written)
        if means is not None:
            self._quantise_means(k=means.k, v=means.v, live=None, cu_q=None, cu_k=None, **written)
        return Operands(k_out, v_out, tile_scales, key_scales, calibration, means)
