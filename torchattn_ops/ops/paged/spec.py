"""A call of paged_attention or append_to_cache: its checks, its result, and what can serve it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchattn_ops.common.options import check_sink, check_softcap, checked_window
from torchattn_ops.common.sequences import MAX_SEQUENCES
from torchattn_ops.common.visibility import ALL_KEYS, Visibility
from torchattn_ops.core._compat.tracing import certainly
from torchattn_ops.core.checks import (
    BACKEND_CHOICES,
    FLOAT_DTYPES,
    INDEX_DTYPES,
    MAX_TOKENS,
    check_choice,
    check_tensor,
    checked_scale,
)
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.spec import Call, Result
from torchattn_ops.core.strides import output_like
from torchattn_ops.core.target import Target
from torchattn_ops.ops.paged.tiles import MAX_HEAD_DIM

if TYPE_CHECKING:
    from torchattn_ops.core.plan import Plan


def _differ(first: Sequence[int], second: Sequence[int]) -> bool:
    return any(certainly(a != b) for a, b in zip(first, second, strict=True))


@dataclass(kw_only=True)
class CacheCall(Call):
    """What the calls share: where each sequence's keys lie in a cache."""

    cache_lengths: Tensor
    block_table: Tensor | None

    def capacity(self, cache: Tensor) -> int:
        """The most keys that a sequence can have."""
        return cache.shape[1] * (1 if self.block_table is None else self.block_table.shape[1])

    def _check_by_sequence(self, name: str, form: str, rank: int, count: int, like: Tensor) -> None:
        if (tensor := getattr(self, name)) is None:
            return
        check_tensor(name, tensor, form, rank, INDEX_DTYPES, like)
        if certainly(tensor.shape[0] != count):
            raise ArgumentError(
                f"{name} must be {form} for the B = {count} sequences, got {list(tensor.shape)}"
            )

    def _check_cache(self, name: str, cache: Tensor, count: int, like: Tensor) -> None:
        """Check a cache of `count` sequences, whose dtype and device are those of `like`."""
        is_paged = self.block_table is not None
        form = f"[{'pages, page_size' if is_paged else 'B, capacity'}, KV heads, D]"
        check_choice("backend", self.backend, BACKEND_CHOICES)
        check_tensor(name, cache, form, 4, (like.dtype,), like)
        self._check_by_sequence("cache_lengths", "[B]", 1, count, like)
        self._check_by_sequence("block_table", "[B, n]", 2, count, like)
        if not is_paged and certainly(cache.shape[0] != count):
            raise ArgumentError(
                f"{name} must be {form} for the B = {count} sequences, got {list(cache.shape)}; "
                "if it holds pages, pass block_table"
            )
        if certainly(self.capacity(cache) > MAX_TOKENS):
            raise ArgumentError(
                f"{name} is limited to {MAX_TOKENS} keys for each sequence, got "
                f"{self.capacity(cache)}; pass a slice of it or of block_table"
            )


@dataclass(kw_only=True)
class PagedCall(CacheCall):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    attn_sink: Tensor | None
    cu_seqlens_q: Tensor | None
    cache_starts: Tensor | None
    is_causal: bool
    window: Sequence[int] | None
    softcap: float | None
    scale: float  # `check` replaces None with the default
    # `check` derives this from the arguments. Backends read it, and never those.
    visibility: Visibility = ALL_KEYS

    @property
    def with_lse(self) -> bool:
        return "lse" in self.spec.results

    def batched(self, x: Tensor) -> Tensor:
        """View q or a result with a batch dimension, which is 1 for packed queries."""
        return x if self.cu_seqlens_q is None else x[None]

    def check(self) -> None:
        q, k, v, count = self.q, self.k_cache, self.v_cache, self._checked_sequences()
        self._check_cache("k_cache", k, count, q)
        self._check_cache("v_cache", v, count, q)
        self._check_by_sequence("cache_starts", "[B]", 1, count, q)
        queries, heads, dim = q.shape[-3:]
        problem = None
        if _differ(k.shape[:3], v.shape[:3]):
            problem = "k_cache and v_cache must differ only in their last dimension"
        elif certainly(k.shape[3] != dim):
            problem = "q and k_cache must have the same head dimension"
        elif certainly(k.shape[2] == 0) or certainly(heads % k.shape[2] != 0):
            problem = "the caches' heads, in their third dimension, must divide the heads of q"
        elif certainly(queries > MAX_TOKENS):
            problem = f"q is limited to {MAX_TOKENS} tokens; split the call"
        if problem:
            raise ArgumentError(
                f"{problem}; got q {list(q.shape)}, k_cache {list(k.shape)} and v_cache "
                f"{list(v.shape)}"
            )
        check_sink(self.attn_sink, q, heads)
        check_softcap(self.softcap)
        self.scale = checked_scale("scale", self.scale, dim)
        left, right = checked_window(self.window)
        self.visibility = Visibility(left, 0 if self.is_causal else right, lower_right=True)

    def _checked_sequences(self) -> int:
        """Check q and `cu_seqlens_q`, and return the number of sequences."""
        q, bounds = self.q, self.cu_seqlens_q
        if bounds is None:
            check_tensor("q", q, "[B, Tq, H, D], unless cu_seqlens_q is given", 4, FLOAT_DTYPES, q)
            return q.shape[0]
        check_tensor("q", q, "[total, H, D], beside cu_seqlens_q", 3, FLOAT_DTYPES, q)
        check_tensor("cu_seqlens_q", bounds, "[B + 1]", 1, INDEX_DTYPES, q)
        count = bounds.shape[0] - 1
        if certainly((count < 0) | (count > MAX_SEQUENCES)):
            raise ArgumentError(
                "cu_seqlens_q must have one entry more than there are sequences (at most "
                f"{MAX_SEQUENCES}), got {count + 1} entries"
            )
        return count

    def new_results(self) -> tuple[Tensor, Tensor]:
        """The output and the LSE, uninitialised."""
        lse = self.q.new_empty(self.q.shape[:-1], dtype=torch.float32)
        return output_like(self.q, self.v_cache.shape[3]), lse

    def new_result(self) -> Result:
        return self.new_results() if self.with_lse else self.new_results()[0]

    def is_empty(self) -> bool:
        sizes = self.q.numel(), self.v_cache.numel(), len(self.cache_lengths)
        return not (all(sizes) and self.capacity(self.k_cache))

    def empty_result(self) -> Result:
        out, lse = self.new_results()
        return (out.zero_(), lse.fill_(-math.inf)) if self.with_lse else out.zero_()

    def head_dim(self) -> int:
        return max(self.k_cache.shape[3], self.v_cache.shape[3])

    def kind(self) -> Hashable:
        return self.q.dtype, self.head_dim(), self.block_table is None, self.softcap is None

    def run_in_torch(self, target: Target) -> Result:
        from torchattn_ops.ops.paged.torch import paged_attention

        return paged_attention(self)

    def kernel_plan(self, target: Target, sm90: bool) -> Plan:
        from torchattn_ops.ops.paged.plan import plan_paged

        return plan_paged(self, target)

    def portable_refusal(self, target: Target) -> str | None:
        if self.head_dim() > MAX_HEAD_DIM:
            return f"the kernel takes a head dimension of at most {MAX_HEAD_DIM}"
        return None

    def sm90_refusal(self, target: Target) -> str | None:
        return "paged attention has only the portable kernel"


def _may_overlap(cache: Tensor) -> bool:
    """Whether two elements may lie at one address, as far as the strides show it."""
    if not all(type(n) is int for n in (*cache.shape, *cache.stride())):
        return False  # the real kernel will tell
    reach = 0
    for stride, size in sorted(zip(cache.stride(), cache.shape, strict=True)):
        if size > 1 and stride <= reach:
            return cache.numel() > 0
        reach += (size - 1) * stride
    return False


@dataclass(kw_only=True)
class AppendCall(CacheCall):
    cache: Tensor
    rows: Tensor

    def check(self) -> None:
        cache, rows = self.cache, self.rows
        check_tensor("rows", rows, "[B, T, KV heads, D]", 4, FLOAT_DTYPES, rows)
        for name, tensor in self.named_tensors().items():
            if tensor.device != cache.device:
                raise ArgumentError(
                    f"{name} is on device {tensor.device} but cache is on {cache.device}; "
                    "move them to one device"
                )
        if rows.dtype != cache.dtype:
            raise ArgumentError(
                f"rows must have the cache's dtype {cache.dtype}, got {rows.dtype}; cast it"
            )
        self._check_cache("cache", cache, rows.shape[0], rows)
        if _differ(rows.shape[2:], cache.shape[2:]):
            raise ArgumentError(
                f"rows must end in the cache's [KV heads, D] = {list(cache.shape[2:])}, got "
                f"{list(rows.shape)}"
            )
        if _may_overlap(cache):
            raise ArgumentError(
                f"cache has strides {cache.stride()}, under which a write to one element would "
                "change another; give it memory of its own"
            )

    def new_result(self) -> Result:
        return ()

    empty_result = new_result

    def is_empty(self) -> bool:
        return not (self.cache.numel() and self.rows.numel() and self.capacity(self.cache))

    def kind(self) -> Hashable:
        return self.cache.dtype, self.block_table is None

    def run_in_torch(self, target: Target) -> Result:
        from torchattn_ops.ops.paged.torch import append_to_cache

        append_to_cache(self)
        return ()

    def kernel_plan(self, target: Target, sm90: bool) -> Plan:
        from torchattn_ops.ops.paged.plan import plan_append

        return plan_append(self, target)
