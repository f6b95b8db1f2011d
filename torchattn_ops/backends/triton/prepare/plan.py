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
from ..formats import Format, value_dtype
from ..launch import Launch
from ..limits import limits
from ..problem import Problem, Variant
from ..tiles import measure_warps
from .quantise import quantise_kernel
from .statistics import CHUNK, PARTIAL_ROWS, SLICE, calibrate_kernel, measure_kernel

_CHUNK, _PARTIAL_ROWS, _CALIBRATION_ROWS = CHUNK.value, PARTIAL_ROWS.value, CALIBRATION_ROWS.value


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


class PrepareKernels:
    """The launches that measure and quantise K and V, for one variant.

    With `block_means`, they also take Sol's means, and quantise them as tiles after the keys'.
    """

    def __init__(self, variant: Variant, form: Format, *, block_means: bool) -> None:
        self.variant, self.form, self.block_means = variant, form, block_means
        self.v_dtype = value_dtype(variant.target, variant.precision)
        target, constants = variant.target, {"FORM": form, "CAUSAL": variant.causal}
        warps = measure_warps(target, width=form.width, block_means=block_means)
        self.measure = Launch(measure_kernel, target, constants, warps=warps)
        self.calibrate = Launch(calibrate_kernel, target, constants, warps=4)
        warps = 4 if form.width * form.tile <= 64 * 128 and target.vendor != "amd" else 8
        self.quantise = Launch(quantise_kernel, target, constants, warps=warps)
        self.quantise_means = Launch(quantise_kernel, target, constants, warps=warps)

    def head_passes(self, problem: Problem, extra_bytes: int) -> list[range]:
        """Split the batch's KV heads, given what each needs beside its quantised K and V."""
        form, slots = self.form, problem.slots
        queries, keys, group = problem.queries, problem.keys, problem.group
        need = extra_bytes + 1
        if form.quantised:
            row = form.pad + form.pad_v * self.v_dtype.itemsize + 4
            need += slots(keys, form.tile) * form.tile * row
            need += slots(keys, _CHUNK) * (_PARTIAL_ROWS + _CALIBRATION_ROWS) * form.width * 4
        heads = problem.batch * problem.kv_heads
        inputs = heads * (group * queries * form.dim + keys * (form.dim + form.dim_v))
        budget = max(inputs * self.variant.dtype.itemsize * 0.48, limits.least_scratch_bytes)
        budget = min(budget, limits.most_scratch_bytes)
        programs = max(group * slots(queries, 32), 3 * slots(keys, 64), 32 * problem.sequences)
        return even_parts(heads, max(1, min(int(budget // need), limits.programs // programs)))


class Preparation:
    """Those launches for one pass of one problem."""

    def __init__(
        self, kernels: PrepareKernels, problem: Problem, heads: range, *, smooth_k: bool = True
    ) -> None:
        form, count = kernels.form, len(heads)
        causal, masked = kernels.variant.causal, kernels.variant.masked
        chunks, tiles = problem.slots(problem.keys, _CHUNK), problem.slots(problem.keys, form.tile)
        blocks = cdiv(problem.keys, SOL_BLOCK)
        mean_tiles = cdiv(blocks, form.tile) if kernels.block_means else 0
        stored = count * (tiles + mean_tiles)
        second_copy = stored if causal and not masked else 0
        # The pass's other kernels take these too.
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
        }
        self._quantised, self._mean_sizes = form.quantised, []
        if kernels.block_means:
            of_k = count * blocks * form.pad
            self._mean_sizes = [problem.group * of_k, of_k, count * blocks * form.pad_v]
        self._measure = kernels.measure.bind(scalars, programs=3 * count * chunks)
        if not form.quantised:
            return

        channels = count * problem.sequences * form.width
        self._partials_size = count * chunks * _PARTIAL_ROWS * form.width
        self._calibration_size = channels * _CALIBRATION_ROWS
        self._k_shape = ((stored + second_copy) * form.tile, form.pad)
        self._v_shape, self._v_dtype = (stored * form.pad_v, form.tile), kernels.v_dtype
        self._tile_scales_size = 0 if masked else stored
        self._key_scales_size = stored * form.tile if causal or masked else 0
        self._calibrate = kernels.calibrate.bind(scalars, programs=channels // SLICE.value)
        self._quantise = kernels.quantise.bind(scalars, programs=count * tiles)
        if kernels.block_means:  # as a batch of single heads, whose keys are the means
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
            self._quantise_means = kernels.quantise_means.bind(
                of_means, programs=count * mean_tiles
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
        tile_scales = key_scales = None
        if self._tile_scales_size:
            tile_scales = calibration.new_empty(self._tile_scales_size)
        if self._key_scales_size:
            key_scales = calibration.new_empty(self._key_scales_size)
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
