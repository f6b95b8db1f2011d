"""A call of Sage or Sol as its kernels see it: what they are compiled for, and the lengths."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.common import promotion
from torchattn_ops.common.formats import format_for
from torchattn_ops.common.qkv import QKVCall
from torchattn_ops.common.tiles import attention_offer, sm90_dense_tiles, sm90_sparse_tiles
from torchattn_ops.common.visibility import ALL_KEYS, Visibility
from torchattn_ops.core.arithmetic import padded
from torchattn_ops.core.counts import promotion_counters
from torchattn_ops.core.launch import Kernel, Values, assumptions, tiled_launch
from torchattn_ops.core.plan import Buffer, Plan
from torchattn_ops.core.strides import output_strides
from torchattn_ops.core.target import Target
from torchattn_ops.core.tuning.profile import Profile
from torchattn_ops.core.tuning.store import profile_for

# Sizes or strides in a layout's order, to the order of `Strides`.
_HEADS_FIRST: dict[str, Any] = {
    "HND": tuple,
    "NHD": operator.itemgetter(0, 2, 1, 3),
    "THD": lambda values: (0, values[1], values[0], values[2]),
}
_TOKEN, _CHANNEL = operator.itemgetter(2), operator.itemgetter(3)
_NO_MASK = (0, 0, 0, 0)


def broadcast_strides(tensor: Tensor) -> tuple[int, ...]:
    """Four, with zero in each dimension that broadcasts."""
    strides = [0] * (4 - tensor.ndim)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        strides.append(0 if size == 1 else stride)
    return tuple(strides)


def _are_aligned(q: Tensor, of_q: Any, of_out: Any, dim: int, dim_v: int) -> bool:
    has_runs = _CHANNEL(of_q) == _CHANNEL(of_out) == 1 and q.data_ptr() % 16 == 0
    return has_runs and math.gcd(*of_q[:3], *of_out[:3], dim, dim_v) % 4 == 0


class Pattern(NamedTuple):
    """How a sparse op's blocks come about."""

    rule: str  # "diag" or "exact" for a threshold, "keep", or "given" by the caller
    masked: bool
    summaries: bool
    by_content: bool = False
    by_rows: bool = False  # see SolCall.scores_by_rows
    block_size: tuple[int, int] = (64, 64)


class Variant(NamedTuple):
    """All that a call's kernels are built from. It has no length, so every length shares them."""

    op: str
    target: Target
    sm90: bool
    profile: Profile | None
    dtype: torch.dtype
    precision: str
    promotes: bool  # its kernel has marks: it sets them, or at "full" attends only to those set
    dim: int
    dim_v: int
    visibility: Visibility
    masked: bool  # of Sage
    key_mask: bool  # there is a mask, and all queries share one row of it
    pattern: Pattern | None
    wide: bool  # see Format for these two
    aligned: bool
    assumptions: Hashable

    @property
    def masks_every_tile(self) -> bool:
        return self.masked and not self.key_mask

    @property
    def is_for_promoted(self) -> bool:
        return self.promotes and self.precision == "full"

    def for_promoted(self) -> Variant:
        """The variant of the second launch, which attends unquantised for the promoted queries."""
        profile = profile_for(self.target)
        return self._replace(precision="full", promotes=True, sm90=False, profile=profile)


class Problem:
    """A call's sizes and strides, and its variant. It holds no tensor."""

    def __init__(
        self,
        call: QKVCall,
        target: Target,
        sm90: bool,
        *,
        sequences: int | None = None,
        mask_strides: tuple[int, ...] | None = None,
        visibility: Visibility = ALL_KEYS,
        pattern: Pattern | None = None,
        more_strides: tuple[tuple[int, ...], ...] = (),
    ) -> None:
        q, heads_first = call.q, _HEADS_FIRST[call.tensor_layout]
        shape, strides = tuple(q.shape), q.stride()
        batch, self.heads, self.queries, dim = heads_first(shape)
        _, self.kv_heads, self.keys, dim_v = heads_first(call.v.shape)
        self.batch, self.group = batch or 1, self.heads // self.kv_heads
        self.packed, self.sequences = sequences is not None, sequences or 1
        self.out_shape = (*shape[:-1], dim_v)
        self.out_strides = output_strides(shape, strides, dim_v)
        every = (
            of_q := heads_first(strides),
            of_k := heads_first(call.k.stride()),
            of_v := heads_first(call.v.stride()),
            of_out := heads_first(self.out_strides),
            of_mask := mask_strides or _NO_MASK,
        )
        precision = call.precision_on(target)
        limit = promotion.limit_for(precision)
        self.scalars: dict[str, Any] = {
            "q_strides": of_q,
            "k_strides": of_k,
            "v_strides": of_v,
            "out_strides": of_out,
            "mask_strides": of_mask,
            "scale": call.scale,
            "promote_above": limit,
            "kv_heads": self.kv_heads,
            "group": self.group,
            "sequences": self.sequences,
            "queries": self.queries,
            "keys": self.keys,
            "programs": 0,
        }
        self.variant = Variant(
            op=call.op,
            target=target,
            sm90=sm90,
            profile=None if sm90 else profile_for(target),
            dtype=q.dtype,
            precision=precision,
            promotes=limit < math.inf,
            dim=dim,
            dim_v=dim_v,
            visibility=visibility,
            masked=mask_strides is not None,
            key_mask=bool(mask_strides) and _TOKEN(of_mask) == 0 and visibility.left is None,
            pattern=pattern,
            wide=max(map(_TOKEN, every)) >= 2**20 or max(map(_CHANNEL, every)) >= 2**20,
            aligned=sm90 and _are_aligned(q, of_q, of_out, dim, dim_v),
            assumptions=assumptions(call.tensors(), every + more_strides),
        )

    def slots(self, tokens: int, size: int) -> int:
        """Tiles of `size` tokens, with room for ragged ends where sequences are packed."""
        return tokens // size + self.sequences if self.packed else -(-tokens // size)

    def for_tma(self, x: Buffer, strides: str, dim: int) -> Buffer:
        """View k or v as [B, H, T, D], up to the last key that a query sees, for TMA copies.

        Those need an aligned stride even where the size is 1.
        """
        keys = self.variant.visibility.key_end(self.queries, self.keys)
        shape, given = (self.batch, self.kv_heads, keys), self.scalars[strides][:3]
        aligned = [8 if size == 1 else stride for size, stride in zip(shape, given, strict=True)]
        return x._replace(shape=(*shape, dim), strides=(*aligned, 1))

    def add_output(self, plan: Plan) -> Buffer:
        return plan.output(self.variant.dtype, self.out_shape, self.out_strides)

    def add_marks(self, plan: Plan) -> Buffer | None:
        """Reserve the flags that say which queries are promoted; see device/promotion.py."""
        if not self.variant.promotes:
            return None
        size = promotion.FIRST_MARK + self.batch * self.heads * self.queries
        marks = plan.scratch(torch.int8, size)
        if promotion_counters:  # a packed row may be in no sequence
            plan.call(Tensor.zero_, marks)
        return marks


def count_marks(plan: Plan, marks: Buffer | None) -> None:
    """End a plan with the step that `count_promotions` needs, if that is in use."""
    if marks and promotion_counters:
        plan.call(promotion.record, marks, promotion.FIRST_MARK)


class Attention:
    """The attention kernel of a variant of Sage or Sol, with its tiles and its operands' format."""

    def __init__(self, variant: Variant, kernel: Kernel) -> None:
        target, width = variant.target, padded(max(variant.dim, variant.dim_v))
        has_edges = variant.visibility != ALL_KEYS
        if variant.sm90 and variant.pattern:
            tiles = sm90_sparse_tiles(width)
        elif variant.sm90:
            tiles = sm90_dense_tiles(variant.precision, width=width)
        else:
            tiles = attention_offer(
                "sparse" if variant.pattern else "sage",
                target,
                variant.precision,
                variant.dtype,
                width=width,
                causal=has_edges,
                masked=variant.masks_every_tile,
                packed=variant.op == "sage_varlen",
            ).tiles(variant.profile)
        skips_blocks = variant.pattern is not None and not variant.pattern.summaries
        self.form = form = format_for(
            target,
            variant.precision,
            variant.dtype,
            dim=variant.dim,
            dim_v=variant.dim_v,
            tile=max(64, tiles.keys),
            wide=variant.wide,
            aligned=variant.aligned,
            partial=has_edges or variant.masked or skips_blocks,
            may_fix_reference=variant.sm90 and variant.promotes and not variant.pattern,
        )
        tma_tiles: dict[str, tuple[int, ...]]
        if form.quantised:
            tma_tiles = {"k": (form.tile, form.pad), "v": (form.pad_v, form.tile)}
        else:
            tma_tiles = {"k": (1, 1, form.tile, form.pad), "v": (1, 1, form.tile, form.pad_v)}
        # See device/promotion.py. As many programs as fill the GPU once or twice.
        is_striding = variant.is_for_promoted and target.vendor == "nvidia"
        self._most_programs = target.compute_units * 16 // tiles.warps if is_striding else None
        constants = {"FORM": form, "VISIBILITY": variant.visibility, "STRIDING": is_striding}
        self.block_m = tiles.rows
        self._launch = tiled_launch(kernel, target, constants, tiles, tma_tiles)

    def add_to(self, plan: Plan, programs: int, scalars: Values, **buffers: Buffer | None) -> None:
        """Add its launch, which has one program for each `block_m` queries of each head."""
        if self._most_programs:
            scalars = {**scalars, "programs": programs}
            programs = min(programs, self._most_programs)
        plan.launch(self._launch, programs, scalars, **buffers)
