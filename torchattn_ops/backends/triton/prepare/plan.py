"""The host side of preparing K and V.

A call is served in passes over its KV heads, so that its scratch memory stays bounded.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....calls import SOL_BLOCK
from ..arithmetic import cdiv, even_parts
from ..device.calibration import CALIBRATION_ROWS
from ..formats import Format, value_dtype
from ..launch import Launch, Values
from ..limits import limits
from ..problem import Problem, Variant
from ..tiles import calibrated_channels, measure_warps, quantise_tiles
from .quantise import quantise_kernel
from .sample import FEWEST_KEYS
from .statistics import CHUNK, PARTIAL_ROWS, SAMPLED_CHUNK, calibrate_kernel, measure_kernel

_CHUNK, _PARTIAL_ROWS, _CALIBRATION_ROWS = CHUNK.value, PARTIAL_ROWS.value, CALIBRATION_ROWS.value


class BlockMeans(NamedTuple):
    """Each is fp32 [heads of the pass, blocks, padded channels], flattened."""

    q: Tensor
    k: Tensor
    v: Tensor


class Operands(NamedTuple):
    """What an attention kernel reads in place of k and v. At "full", they are the caller's."""

    k: Tensor
    v: Tensor | None
    tile_scales: Tensor | None = None  # K's; if every tile is masked, only what they would be
    key_scales: Tensor | None = None  # K's, if there is a mask or a diagonal
    calibration: Tensor | None = None
    means: BlockMeans | None = None
    value_scales: Tensor | None = None  # for each key; see `Format.scaled_values`


class Preparation:
    """Measures and quantises K and V, for one variant.

    For the sparse ops it also takes block means, and can quantise K's and V's as tiles after the
    keys'.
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
        has_cuts = variant.causal or variant.key_mask
        self._has_second_copy = has_cuts and not variant.masks_every_tile
        pattern = variant.pattern
        weighs_means = (
            kv_means and pattern and (pattern.masked or pattern.block_size[1] > SOL_BLOCK)
        )
        has_room = form.quantised and self._v_dtype.is_floating_point
        self._samples = variant.promotes and has_room and not weighs_means  # see sample.py
        self._has_value_scales = form.scaled_values or (form.scaled_means and mean_tiles)
        target = variant.target
        self._slice = calibrated_channels(target)
        constants = {
            "FORM": form,
            "CAUSAL": variant.causal,
            "MASKED": variant.masks_every_tile,
            "Q_MEANS": q_means,
            "SAMPLES": self._samples,
            "SLICE": self._slice,
        }
        warps = measure_warps(target, width=form.width, block_means=kv_means)
        self._measure = Launch(measure_kernel, target, constants, warps=warps)
        self._calibrate = Launch(calibrate_kernel, target, constants, warps=1)
        tiles = quantise_tiles(target, keys=form.tile, width=form.width)
        warps, registers = tiles.warps, tiles.registers
        self._quantise = Launch(
            quantise_kernel, target, constants, warps=warps, registers=registers
        )
        constants["SAMPLES"] = False
        self._quantise_means = Launch(quantise_kernel, target, constants, warps=warps)

        self._share_of_element = variant.dtype.itemsize * 0.48  # of scratch, for each input element
        self._tile_bytes = self._row_bytes = 0
        if form.quantised:
            k_bytes = form.pad * (1 + self._has_second_copy)
            key_bytes = k_bytes + form.pad_v * self._v_dtype.itemsize + 4
            self._tile_bytes = form.tile * (key_bytes + 4 * self._has_value_scales)
            self._row_bytes = form.width * 4  # of the partial results, or of a calibration

    def passes(self, problem: Problem, extra_bytes: int = 0) -> list[dict[str, Any]]:
        """Each pass's scalars, given what a KV head needs beside its quantised K and V."""
        form, keys, heads = self._form, problem.keys, problem.batch * problem.kv_heads
        seen = min(keys, problem.queries) if self._variant.causal else keys
        is_sampled = self._samples and seen >= FEWEST_KEYS.value
        has_few_chunks = is_sampled and not problem.packed and not self._q_means
        chunks = problem.slots(keys, SAMPLED_CHUNK.value if has_few_chunks else _CHUNK)
        tiles = problem.slots(keys, form.tile)
        blocks = cdiv(keys, SOL_BLOCK)
        head_tiles = tiles + cdiv(blocks, form.tile) if self._mean_tiles else tiles

        # The partial results are gone before the tiles are made.
        need = max(tiles * self._tile_bytes, chunks * _PARTIAL_ROWS * self._row_bytes)
        need += problem.sequences * _CALIBRATION_ROWS * self._row_bytes + extra_bytes + 1
        tokens = problem.group * problem.queries + keys
        budget = int(heads * (tokens * form.dim + keys * form.dim_v) * self._share_of_element)
        budget = min(max(budget, limits.least_scratch_bytes), limits.most_scratch_bytes)
        programs = tokens // 16 + (problem.group + 32) * problem.sequences  # no launch has more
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
                "second_copy": len(part) * head_tiles if self._has_second_copy else 0,
            }
            for part in even_parts(heads, most or 1)
        ]

    def __call__(
        self,
        scalars: Values,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        *,
        live: Tensor | None = None,
        cu_q: Tensor | None = None,
        cu_k: Tensor | None = None,
        q_order: Tensor | None = None,
        k_order: Tensor | None = None,
        shares: Tensor | None = None,
        sources: Tensor | None = None,
        kinds: Tensor | None = None,
        needed: Tensor | None = None,
        marks: Tensor | None = None,
        adjust_means: Callable[[BlockMeans], None] | None = None,
    ) -> Operands:
        """Prepare the pass that has these scalars. See `KeyWeights` for three of the tensors.

        The block means of a KV head for which `needed` holds zero are left uninitialised.
        """
        form, heads = self._form, scalars["head_count"]
        chunks = heads * scalars["chunks"]
        flat = partials = means = None
        which = {"live": live, "cu_q": cu_q, "cu_k": cu_k, "shares": shares, "k_order": k_order}
        if self._kv_means:
            blocks = heads * scalars["blocks"]
            rows = heads * scalars["group"] * cdiv(scalars["queries"], SOL_BLOCK) * self._q_means
            sizes = [rows * form.pad, blocks * form.pad, blocks * form.pad_v]
            flat = q.new_empty(sum(sizes), dtype=torch.float32)
        if form.quantised:
            partials = q.new_empty(chunks * _PARTIAL_ROWS * form.width, dtype=torch.float32)
        if flat is not None or partials is not None:
            self._measure(
                3 * chunks, scalars,
                q=q, k=k, v=v, **which if sources is None else which | {"k_order": sources},
                q_order=q_order, needed=needed, partials=partials, means=flat,
            )  # fmt: skip
        if flat is not None:
            means = BlockMeans(*flat.split_with_sizes(sizes))
            if adjust_means:
                assert not self._samples
                adjust_means(means)
        if partials is None:
            return Operands(k, v, means=means)

        channels = heads * scalars["sequences"] * form.width
        calibration = partials.new_empty(channels * _CALIBRATION_ROWS)
        self._calibrate(
            channels // self._slice, scalars,
            partials=partials, cu_q=cu_q, cu_k=cu_k, calibration=calibration, promoted=marks,
        )  # fmt: skip
        del partials

        tiles, masked = heads * scalars["head_tiles"], self._variant.masked
        tile_scales = calibration.new_empty(tiles)
        per_key = masked or self._variant.causal
        key_scales = calibration.new_empty(tiles * form.tile) if per_key else None
        value_scales = calibration.new_empty(tiles * form.tile) if self._has_value_scales else None
        k_rows = (tiles + scalars["second_copy"]) * form.tile
        k_out = q.new_empty((k_rows, form.pad), dtype=torch.int8)
        v_out = q.new_empty((tiles * form.pad_v, form.tile), dtype=self._v_dtype)
        written = {
            "calibration": calibration,
            "k_out": k_out,
            "v_out": v_out,
            "tile_scales": tile_scales,
            "key_scales": key_scales,
        }
        late = means if self._samples else None
        self._quantise(
            heads * scalars["tiles"], scalars,
            k=k, v=v, **which, **written, value_scales=value_scales if form.scaled_values else None,
            k_means=late and late.k, v_means=late and late.v,
        )  # fmt: skip
        if means and self._mean_tiles:
            of_means = self._means_as_keys(scalars)
            self._quantise_means(
                heads * of_means["tiles"], of_means,
                k=means.k, v=means.v, **dict.fromkeys(which) | {"live": kinds}, **written,
                value_scales=value_scales, k_means=None, v_means=None,
            )  # fmt: skip
        return Operands(k_out, v_out, tile_scales, key_scales, calibration, means, value_scales)

    def _means_as_keys(self, scalars: Values) -> Values:
        """The scalars of a batch of single heads, whose keys and values are the block means."""
        blocks, pad, pad_v = scalars["blocks"], self._form.pad, self._form.pad_v
        return {
            **scalars,
            "k_strides": (blocks * pad, 0, pad, 1),
            "v_strides": (blocks * pad_v, 0, pad_v, 1),
            "first_head": 0,
            "kv_heads": 1,
            "keys": blocks,
            "tiles": scalars["head_tiles"] - scalars["tiles"],
            "first_tile": scalars["tiles"],
        }
