"""A call of Sage or Sol as its kernels see it: what they are compiled for, and the lengths."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...calls import SageCall, SparseCall, output_strides
from ...target import Target
from ...tuning import Profile, profile_for
from .. import promotion
from .autotune import is_autotuning
from .launch import assumptions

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
    autotune: bool
    profile: Profile | None
    dtype: torch.dtype
    precision: str
    promotes: bool  # its kernel has marks: it sets them, or at "full" attends only to those set
    dim: int
    dim_v: int
    causal: bool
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
        """That of the launch for the promoted queries. Being mostly idle, it is not autotuned."""
        return self._replace(
            precision="full", promotes=True, sm90=False, autotune=False,
            profile=profile_for(self.target),
        )  # fmt: skip


class Problem:
    """A call's sizes and strides, and its variant. It holds no tensor."""

    def __init__(
        self,
        call: SageCall | SparseCall,
        target: Target,
        sm90: bool,
        *,
        sequences: int | None = None,
        mask_strides: tuple[int, ...] | None = None,
        causal: bool = False,
        pattern: Pattern | None = None,
        more_strides: tuple[tuple[int, ...], ...] = (),
    ) -> None:
        q, heads_first = call.q, _HEADS_FIRST[call.layout]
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
            "size_class": 0,
            "programs": 0,
        }
        self.variant = Variant(
            op=call.op,
            target=target,
            sm90=sm90,
            autotune=not sm90 and is_autotuning(),
            profile=None if sm90 else profile_for(target),
            dtype=q.dtype,
            precision=precision,
            promotes=limit < math.inf,
            dim=dim,
            dim_v=dim_v,
            causal=causal,
            masked=mask_strides is not None,
            key_mask=mask_strides is not None and _TOKEN(of_mask) == 0,
            pattern=pattern,
            wide=max(map(_TOKEN, every)) >= 2**20 or max(map(_CHANNEL, every)) >= 2**20,
            aligned=sm90 and _are_aligned(q, of_q, of_out, dim, dim_v),
            assumptions=assumptions(call.tensors(), every + more_strides),
        )

    def slots(self, tokens: int, size: int) -> int:
        """Tiles of `size` tokens, with room for ragged ends where sequences are packed."""
        return tokens // size + self.sequences if self.packed else -(-tokens // size)

    def seen_keys(self, x: Tensor, strides: str) -> Tensor:
        """k or v as [B, H, T, D], up to the last key that a query sees, for bulk copies.

        Those need an aligned stride even where the size is 1.
        """
        keys = min(self.keys, self.queries) if self.variant.causal else self.keys
        shape, given = (self.batch, self.kv_heads, keys), self.scalars[strides][:3]
        aligned = [8 if size == 1 else stride for size, stride in zip(shape, given, strict=True)]
        return x.as_strided((*shape, x.shape[-1]), (*aligned, 1))

    def new_marks(self, q: Tensor) -> Tensor | None:
        """See device/promotion.py."""
        if not self.variant.promotes:
            return None
        new = q.new_zeros if promotion.counters else q.new_empty  # a row may be in no sequence
        return new(promotion.FIRST_MARK + self.batch * self.heads * self.queries, dtype=torch.int8)

    def new_output(self, q: Tensor) -> Tensor:
        return q.new_empty_strided(self.out_shape, self.out_strides)
