"""Plan the launches that measure, calibrate and quantise K and V.

A call is served in *passes*, each of which prepares and attends to some of its KV heads, so that
its scratch memory stays bounded.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchattn_ops.common.formats import Format, value_dtype
from torchattn_ops.common.problem import Problem, Variant
from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.common.quantise.calibration import CALIBRATION_ROWS, FEWEST_KEYS
from torchattn_ops.common.quantise.rounding import FUSED_CHUNKS, quantise_kernel
from torchattn_ops.common.quantise.statistics import (
    CHUNK,
    PARTIAL_ROWS,
    SAMPLED_CHUNK,
    calibrate_kernel,
    measure_kernel,
)
from torchattn_ops.common.tiles import calibrated_channels, measure_tiles, quantise_tiles
from torchattn_ops.core.arithmetic import cdiv, even_parts
from torchattn_ops.core.launch import Launch, Values
from torchattn_ops.core.limits import limits
from torchattn_ops.core.plan import Buffer, Plan

_CHUNK, _PARTIAL_ROWS, _CALIBRATION_ROWS = CHUNK.value, PARTIAL_ROWS.value, CALIBRATION_ROWS.value
_fused_kernel = quantise_kernel.renamed("calibrate_and_quantise_kernel")


class BlockMeans(NamedTuple):
    """The sparse ops' block means: each is fp32 [heads of the pass, blocks, block_d], flattened."""

    q: Buffer
    k: Buffer
    v: Buffer


class Operands(NamedTuple):
    """What an attention kernel reads in place of k and v. At "full", they are the caller's."""

    k: Buffer
    v: Buffer | None
    tile_entries: Buffer | None = None  # each tile's scale and noise; see device/promotion.py
    calibration: Buffer | None = None
    means: BlockMeans | None = None
    value_scales: Buffer | None = None  # V's scale for each key; see `Format.scaled_values`
    sums: Buffer | None = None  # where it leaves each row's maximum and sum, for promoted tiles


class Preparation:
    """The launches that measure and quantise K and V, for one variant.

    For the sparse ops it also takes the block means of Q (`q_means`) and of K and V (`kv_means`).
    With `mean_tiles` it quantises K's and V's means as further tiles, after those of the keys.
    """

    def __init__(
        self,
        variant: Variant,
        form: Format,
        *,
        q_means: bool = False,
        kv_means: bool = False,
        mean_tiles: bool = False,
    ) -> None:
        self._variant, self._form = variant, form
        self._q_means, self._kv_means, self._mean_tiles = q_means, kv_means, mean_tiles
        self._v_dtype = value_dtype(variant.target, variant.precision)
        if form.fixed_reference:
            self._v_dtype = torch.bfloat16
        pattern = variant.pattern
        weighs_means = (
            kv_means and pattern and (pattern.masked or pattern.block_size[1] > SOL_BLOCK)
        )
        has_room = form.quantised and self._v_dtype.is_floating_point
        self._samples = has_room and not weighs_means  # see calibration.py
        self._has_value_scales = form.scaled_values or (form.scaled_means and mean_tiles)
        target = variant.target
        self._slice = calibrated_channels(target)
        constants = {
            "FMT": form,
            "STOPS": variant.visibility.stops_at_last_query,
            "SINKS": pattern is None,
            "Q_MEANS": q_means,
            "SAMPLES": self._samples,
            "SLICE": self._slice,
        }
        tiles = measure_tiles(target, width=form.width, block_means=kv_means)
        self._measure = Launch(
            measure_kernel, target, constants, warps=tiles.warps, registers=tiles.registers
        )
        self._calibrate = Launch(calibrate_kernel, target, constants, warps=1)
        tiles = quantise_tiles(target, keys=form.tile, width=form.width)
        warps, registers = tiles.warps, tiles.registers
        self._quantise = Launch(
            quantise_kernel, target, constants, warps=warps, registers=registers
        )
        self._fused = Launch(_fused_kernel, target, constants, warps=warps, registers=registers)
        constants["SAMPLES"] = False
        self._quantise_means = Launch(quantise_kernel, target, constants, warps=warps)

        # Bytes of scratch allowed for each input element.
        self._share_of_element = variant.dtype.itemsize * 0.495
        self._tile_bytes = self._row_bytes = 0
        if form.quantised:
            key_bytes = form.block_d + form.block_dv * self._v_dtype.itemsize + 1
            self._tile_bytes = form.tile * (key_bytes + 4 * self._has_value_scales)
            # One row of the partial statistics or of a calibration.
            self._row_bytes = form.width * 4

    def passes(self, problem: Problem, extra_bytes: int = 0) -> list[dict[str, Any]]:
        """Return each pass's scalars.

        A KV head needs `extra_bytes` beside its quantised K and V.
        """
        form, keys, heads = self._form, problem.keys, problem.batch * problem.kv_heads
        seen = self._variant.visibility.key_end(problem.queries, keys)
        is_sampled = self._samples and seen >= FEWEST_KEYS.value
        has_few_chunks = is_sampled and not problem.packed and not self._q_means
        chunks = problem.slots(keys, SAMPLED_CHUNK.value if has_few_chunks else _CHUNK)
        tiles = problem.slots(keys, form.tile)
        blocks = cdiv(keys, SOL_BLOCK)
        head_tiles = tiles + cdiv(blocks, form.tile) if self._mean_tiles else tiles

        # The partial statistics are freed before the tiles are allocated.
        need = max(tiles * self._tile_bytes, chunks * _PARTIAL_ROWS * self._row_bytes)
        need += problem.sequences * _CALIBRATION_ROWS * self._row_bytes + extra_bytes + 1
        need += 8 * problem.group * problem.queries * form.quantised
        tokens = problem.group * problem.queries + keys
        budget = int(heads * (tokens * form.dim + keys * form.dim_v) * self._share_of_element)
        budget = min(max(budget, limits.least_scratch_bytes), limits.most_scratch_bytes)
        # An upper bound for one KV head, in any launch.
        programs = tokens // 16 + (problem.group + 32) * problem.sequences
        most = min(budget // need, limits.programs // programs)
        return [
            {
                **problem.scalars,
                "first_head": part.start,
                "head_count": len(part),
                "chunks": chunks,
                "blocks": blocks,
                "tiles": tiles,
                "first_tile": 0,
                "head_tiles": head_tiles,
            }
            for part in even_parts(heads, most or 1)
        ]

    def add_to(
        self,
        plan: Plan,
        scalars: Values,
        q: Buffer,
        k: Buffer,
        v: Buffer | None,
        *,
        live: Buffer | None = None,
        cu_q: Buffer | None = None,
        cu_k: Buffer | None = None,
        q_order: Buffer | None = None,
        k_order: Buffer | None = None,
        rel_weights: Buffer | None = None,
        sources: Buffer | None = None,
        kinds: Buffer | None = None,
        needed: Buffer | None = None,
        flags: Buffer | None = None,
        adjust_means: Callable[[BlockMeans], None] | None = None,
    ) -> Operands:
        """Add the launches for the pass that has these scalars.

        `rel_weights`, `sources` and `kinds` are fields of the sparse ops' `KeyWeights`. The block
        means of a KV head for which `needed` holds zero are left uninitialised.
        """
        form, heads = self._form, scalars["head_count"]
        channels = heads * scalars["sequences"] * form.width
        all_means = means = calibration = None
        if self._kv_means:
            blocks = heads * scalars["blocks"]
            rows = heads * scalars["group"] * cdiv(scalars["queries"], SOL_BLOCK) * self._q_means
            sizes = rows * form.block_d, blocks * form.block_d, blocks * form.block_dv
            all_means = plan.scratch(torch.float32, sum(sizes))
            means = BlockMeans(*all_means.split(*sizes))
        if form.quantised:
            calibration = plan.scratch(torch.float32, channels * _CALIBRATION_ROWS)
        elif not means:
            return Operands(k, v)
        given = {
            "q": q,
            "k": k,
            "v": v,
            "live": live,
            "cu_q": cu_q,
            "cu_k": cu_k,
            "rel_weights": rel_weights,
            "q_order": q_order,
            "k_order": k_order,
            "needed": needed,
            "means": all_means,
            "calibration": calibration,
            "promoted": flags,
        }
        is_fused = scalars["keys"] <= min(limits.fused_keys, FUSED_CHUNKS.value * _CHUNK)
        # Unless the fused kernel needs them, the partial statistics end before the tiles begin.
        with contextlib.nullcontext() if is_fused else plan.scope():
            partials = self._reserve_partials(plan, scalars) if calibration else None
            measured = {**given, "k_order": sources or k_order, "partials": partials}
            plan.launch(self._measure, 3 * heads * scalars["chunks"], scalars, measured)
        if means and adjust_means:
            assert not self._samples
            adjust_means(means)
        if not calibration:
            return Operands(k, v, means=means)
        if not is_fused:
            plan.launch(self._calibrate, channels // self._slice, scalars, measured)
        operands = self._reserve_operands(plan, scalars, calibration, means)
        given.update(self._written(operands), partials=None, promoted=None)
        if is_fused:
            fused = {**given, "partials": partials, "promoted": flags}
            plan.launch(self._fused, heads * scalars["tiles"], scalars, fused)
        else:
            plan.launch(self._quantise, heads * scalars["tiles"], scalars, given)
        if means and self._mean_tiles:
            given.update(rel_weights=None, k_order=None, k_means=None, v_means=None)
            given.update(k=means.k, v=means.v, live=kinds, value_scales=operands.value_scales)
            scalars = self._means_as_keys(scalars)
            plan.launch(self._quantise_means, heads * scalars["tiles"], scalars, given)
        return operands

    def _written(self, operands: Operands) -> dict[str, Buffer | None]:
        """Return the buffers that `quantise_kernel` writes, by its names for them."""
        # Without sampling, `measure_kernel` has written the means.
        means = operands.means if self._samples else None
        return {
            "k_out": operands.k,
            "v_out": operands.v,
            "tile_entries": operands.tile_entries,
            "value_scales": operands.value_scales if self._form.scaled_values else None,
            "k_means": means.k if means else None,
            "v_means": means.v if means else None,
        }

    def _reserve_partials(self, plan: Plan, scalars: Values) -> Buffer:
        chunks = scalars["head_count"] * scalars["chunks"]
        return plan.scratch(torch.float32, chunks * _PARTIAL_ROWS * self._form.width)

    def _reserve_operands(
        self, plan: Plan, scalars: Values, calibration: Buffer, means: BlockMeans | None
    ) -> Operands:
        form, tiles = self._form, scalars["head_count"] * scalars["head_tiles"]
        keys, rows = (
            tiles * form.tile,
            scalars["head_count"] * scalars["group"] * scalars["queries"],
        )
        return Operands(
            k=plan.scratch(torch.int8, keys, form.block_d),
            v=plan.scratch(self._v_dtype, tiles * form.block_dv, form.tile),
            tile_entries=plan.scratch(torch.int32, tiles),
            calibration=calibration,
            means=means,
            value_scales=plan.scratch(torch.float32, keys) if self._has_value_scales else None,
            sums=plan.scratch(torch.float32, rows, 2),
        )

    def _means_as_keys(self, scalars: Values) -> Values:
        """Return scalars that present the block means as K and V of a batch of single heads."""
        blocks, block_d, block_dv = scalars["blocks"], self._form.block_d, self._form.block_dv
        return {
            **scalars,
            "k_strides": (blocks * block_d, 0, block_d, 1),
            "v_strides": (blocks * block_dv, 0, block_dv, 1),
            "first_head": 0,
            "kv_heads": 1,
            "keys": blocks,
            "tiles": scalars["head_tiles"] - scalars["tiles"],
            "first_tile": scalars["tiles"],
        }
