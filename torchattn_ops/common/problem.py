"""The host's view of a Sage or Sol call: what its kernels are compiled for, and its sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.common import promotion
from torchattn_ops.common.qkv import QKVCall
from torchattn_ops.common.visibility import ALL_KEYS, Visibility
from torchattn_ops.core.arithmetic import cdiv
from torchattn_ops.core.counts import promotion_counters
from torchattn_ops.core.launch import assumptions
from torchattn_ops.core.plan import Buffer, Plan
from torchattn_ops.core.strides import output_strides
from torchattn_ops.core.target import Target
from torchattn_ops.core.tuning.profile import Profile
from torchattn_ops.core.tuning.store import profile_for

# For each tensor layout, a function that puts sizes or strides in [B, H, T, D] order.
_HEADS_FIRST: dict[str, Any] = {
    "HND": tuple,
    "NHD": operator.itemgetter(0, 2, 1, 3),
    "THD": lambda values: (0, values[1], values[0], values[2]),
}
_TOKEN, _CHANNEL = operator.itemgetter(2), operator.itemgetter(3)
_NO_MASK = (0, 0, 0, 0)


def broadcast_strides(tensor: Tensor) -> tuple[int, ...]:
    """Return four strides, with zero in each dimension that broadcasts."""
    strides = [0] * (4 - tensor.ndim)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        strides.append(0 if size == 1 else stride)
    return tuple(strides)


def _are_aligned(q: Tensor, q_strides: Any, out_strides: Any, dim: int, dim_v: int) -> bool:
    """Return whether q and the output can be accessed in aligned runs of 8 channels."""
    has_runs = _CHANNEL(q_strides) == _CHANNEL(out_strides) == 1 and q.data_ptr() % 16 == 0
    return has_runs and math.gcd(*q_strides[:3], *out_strides[:3], dim, dim_v) % 8 == 0


class Pattern(NamedTuple):
    """How a sparse op chooses its key blocks."""

    rule: str  # "diag" or "exact" for a threshold, "keep", or "given" by the caller
    masked: bool  # there is a key mask
    summaries: bool  # a block that is not chosen is represented by its mean key and value
    by_content: bool = False  # tokens are first reordered, so that a block holds similar ones
    by_rows: bool = False  # each query scores the blocks, not only its block's mean
    block_size: tuple[int, int] = (64, 64)


class Variant(NamedTuple):
    """All that a call's kernels are compiled from. It has no length, so all lengths share them."""

    op: str
    target: Target
    sm90: bool
    profile: Profile | None
    dtype: torch.dtype
    precision: str
    promoted: Literal["tiles", "queries"] | None  # what a later launch at "full" attends for
    dim: int
    dim_v: int
    visibility: Visibility  # as it is compiled
    capped: bool  # there is a softcap
    masked: bool  # Sage has a mask; for a sparse op see `pattern`
    key_mask: bool  # the mask has one row, which all queries share
    pattern: Pattern | None
    use_int64: bool  # see `Format` for this and `aligned`
    aligned: bool
    assumptions: Hashable
    restarts: bool = False  # the Gluon kernel itself attends at "full" for promoted queries

    @property
    def masks_every_tile(self) -> bool:
        return self.masked and not self.key_mask

    def for_promoted(self, what: Literal["tiles", "queries"]) -> Variant:
        """Return the variant of a later launch; see device/promotion.py."""
        profile = profile_for(self.target)
        return self._replace(precision="full", promoted=what, sm90=False, profile=profile)


class Problem:
    """A call's sizes and strides, its kernels' scalar arguments, and its variant; no tensors."""

    def __init__(
        self,
        call: QKVCall,
        target: Target,
        sm90: bool,
        *,
        sequences: int | None = None,
        mask_strides: tuple[int, ...] | None = None,
        key_mask: bool = False,
        visibility: Visibility = ALL_KEYS,
        softcap: float | None = None,
        pattern: Pattern | None = None,
        more_strides: tuple[tuple[int, ...], ...] = (),
    ) -> None:
        q, heads_first = call.q, _HEADS_FIRST[call.tensor_layout]
        self.heads_first = heads_first
        shape, strides = tuple(q.shape), q.stride()
        batch, self.heads, self.queries, dim = heads_first(shape)
        _, self.kv_heads, self.keys, dim_v = heads_first(call.v.shape)
        self.batch, self.group = batch or 1, self.heads // self.kv_heads
        self.packed, self.sequences = sequences is not None, sequences or 1
        self.out_shape = (*shape[:-1], dim_v)
        self.out_strides = output_strides(shape, strides, dim_v)
        all_strides = (
            q_strides := heads_first(strides),
            k_strides := heads_first(call.k.stride()),
            v_strides := heads_first(call.v.stride()),
            out_strides := heads_first(self.out_strides),
            mask_or_zeros := mask_strides or _NO_MASK,
        )
        precision = call.precision_on(target)
        self.scalars: dict[str, Any] = {
            "q_strides": q_strides,
            "k_strides": k_strides,
            "v_strides": v_strides,
            "out_strides": out_strides,
            "mask_strides": mask_or_zeros,
            "scale": call.scale,
            "left": visibility.left or None,
            "right": visibility.right or None,
            "softcap": softcap,
            "promote_above": promotion.limit_for(precision),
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
            promoted=None,
            dim=dim,
            dim_v=dim_v,
            visibility=visibility.compiled(),
            capped=softcap is not None,
            masked=mask_strides is not None,
            key_mask=key_mask,
            pattern=pattern,
            use_int64=max(*map(_TOKEN, all_strides), *map(_CHANNEL, all_strides)) >= 2**20,
            aligned=sm90 and _are_aligned(q, q_strides, out_strides, dim, dim_v),
            assumptions=assumptions(call.tensors(), all_strides + more_strides),
        )

    def slots(self, tokens: int, size: int) -> int:
        """Count the tiles of `size` tokens, with a spare one for each packed sequence."""
        return tokens // size + self.sequences if self.packed else cdiv(tokens, size)

    def for_tma(self, x: Buffer, strides: str, dim: int) -> Buffer:
        """View k or v as [B, H, T, D] for a TMA descriptor, up to the last key that a query sees.

        TMA needs an aligned stride even where the size is 1.
        """
        keys = self.variant.visibility.key_end(self.queries, self.keys)
        shape, given = (self.batch, self.kv_heads, keys), self.scalars[strides][:3]
        aligned = [8 if size == 1 else stride for size, stride in zip(shape, given, strict=True)]
        return x._replace(shape=(*shape, dim), strides=(*aligned, 1))

    def add_output(self, plan: Plan) -> Buffer:
        return plan.output(self.variant.dtype, self.out_shape, self.out_strides)

    def add_flags(self, plan: Plan) -> Buffer | None:
        """Reserve the flags that say what each query promotes; see device/promotion.py."""
        if self.variant.precision == "full":
            return None
        size = promotion.FIRST_FLAG + self.batch * self.heads * self.queries
        flags = plan.scratch(torch.int32, size)
        if promotion_counters:  # a packed row may be in no sequence, so no kernel writes its flag
            plan.call(Tensor.zero_, flags)
        return flags


def count_flags(plan: Plan, flags: Buffer | None) -> None:
    """End a plan with the step that `count_promotions` needs, if that is in use."""
    if flags and promotion_counters:
        plan.call(promotion.record, flags, promotion.FIRST_FLAG)
