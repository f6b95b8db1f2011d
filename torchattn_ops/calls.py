"""Checked calls, as the ops hand them to routing and to the backends."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ._compat.shapes import holds
from .target import Target

SOL_BLOCK = 64
# By content, letting each query score the blocks costs what 2% more exact blocks do, and takes 15%
# off the error. Those blocks would take off as much below this share.
_LEAST_KEEP_FOR_ROWS = 0.15


def _memory_order(sizes: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The dimensions, outermost first. Of two with one stride, that of size 1 is the inner."""

    def is_outside(a: int, b: int) -> bool:
        tied = holds(sizes[b] == 1) and not holds(sizes[a] == 1) and holds(strides[a] == strides[b])
        return tied or holds(strides[a] > strides[b])

    # A broadcast dimension has no place in memory, so it keeps its logical place.
    places = [dim for dim, stride in enumerate(strides) if not holds(stride == 0)]
    ordered: list[int] = []
    for dim in places:
        at = 0
        while at < len(ordered) and not is_outside(dim, ordered[at]):
            at += 1
        ordered.insert(at, dim)
    return [ordered.pop(0) if dim in places else dim for dim in range(len(strides))]


def output_strides(like: Sequence[int], strides: Sequence[int], channels: int) -> tuple[int, ...]:
    """Dense strides in the memory order of a tensor, with its last size set to `channels`."""
    if len(like) == 4 and type(sum(like) + sum(strides) + channels) is int:  # the usual orders
        (_, first, second, _), (a, b, c, d) = like, strides
        if first and second and channels:
            if a > b > c > d > 0:
                return first * second * channels, second * channels, channels, 1
            if a > c > b > d > 0:
                return first * second * channels, channels, first * channels, 1
    shape = (*like[:-1], channels)
    result, stride = [0] * len(shape), 1
    for dim in reversed(_memory_order(like, strides)):
        result[dim] = stride
        stride = stride * torch.sym_max(shape[dim], 1)
    return tuple(result)


def output_like(q: Tensor, channels: int) -> Tensor:
    """An uninitialised output with q's dtype and order of dimensions in memory."""
    strides = output_strides(q.shape, q.stride(), channels)
    return q.new_empty_strided((*q.shape[:-1], channels), strides)


@dataclass(slots=True)
class _QKVCall:
    precision_on_cpu: ClassVar[str]  # what "auto" means without matrix units

    op: str
    q: Tensor
    k: Tensor
    v: Tensor
    layout: str  # "HND", "NHD", or "THD" for packed sequences
    scale: float
    precision: str  # as the caller gave it; see `precision_on`

    @property
    def device(self) -> torch.device:
        return self.q.device

    def tensors(self) -> tuple[Tensor, ...]:
        """The tensor arguments that were given, in the schema's order."""
        return self.q, self.k, self.v

    def heads_first(self, tensor: Tensor) -> Tensor:
        """View a tensor that is in the call's layout as [B, H, T, D]."""
        if self.layout == "HND":
            return tensor
        return (tensor if self.layout == "NHD" else tensor[None]).transpose(1, 2)

    def precision_on(self, target: Target) -> str:
        if self.precision != "auto":
            return self.precision
        if target.family is None:
            return self.precision_on_cpu
        return "int8" if target.fp8 is None else "int8_fp8"

    def new_output(self) -> Tensor:
        return output_like(self.q, self.v.shape[-1])

    def is_empty(self) -> bool:
        return self.q.numel() == 0 or self.v.numel() == 0

    def kind(self) -> Hashable:
        """Calls of one kind are expected to fail alike, so a failure is remembered under it."""
        return self.q.dtype, self.q.shape[-1], self.v.shape[-1], self.precision


@dataclass(slots=True)
class SageCall(_QKVCall):
    """A call of sage, sage_with_lse or sage_varlen."""

    kernels: ClassVar[str] = "dense"  # the folder of its Triton kernels
    precision_on_cpu: ClassVar[str] = "int8"

    is_causal: bool
    smooth_k: bool
    mask: Tensor | None = None  # broadcasts to [B, H, Tq, Tk]
    cu_seqlens: tuple[Tensor, Tensor] | None = None  # of q and of k, for layout "THD"
    with_lse: bool = False

    def tensors(self) -> tuple[Tensor, ...]:
        extra = self.cu_seqlens or (() if self.mask is None else (self.mask,))
        return self.q, self.k, self.v, *extra

    def is_empty(self) -> bool:
        no_sequences = self.cu_seqlens is not None and len(self.cu_seqlens[0]) == 1
        return no_sequences or _QKVCall.is_empty(self)

    def new_lse(self) -> Tensor:
        batch, first, second, _ = self.q.shape
        shape = (batch, first, second) if self.layout == "HND" else (batch, second, first)
        return self.q.new_empty(shape, dtype=torch.float32)

    def kind(self) -> Hashable:
        return _QKVCall.kind(self), self.is_causal, self.mask is None


def count_blocks(tokens: int, size: int = SOL_BLOCK) -> int:
    return (tokens + size - 1) // size


@dataclass(slots=True)
class SolCall(_QKVCall):
    """A call of sol. The sink is the keys [sink_start, sink_start + sink_tokens)."""

    kernels: ClassVar[str] = "sparse"
    precision_on_cpu: ClassVar[str] = "full"

    tau: float
    thresh_type: str
    sink_start: int
    sink_tokens: int
    exact_sink_queries: bool
    mask: Tensor | None = None  # [B or 1, 1, 1, Tk]
    keep: float | None = None
    by_content: bool = False
    neighbours: bool = True  # never by content
    summaries: bool = True

    def tensors(self) -> tuple[Tensor, ...]:
        return (self.q, self.k, self.v) + (() if self.mask is None else (self.mask,))

    def lengths(self) -> tuple[int, int]:
        """The numbers of queries and of keys."""
        token = 2 if self.layout == "HND" else 1
        return self.q.shape[token], self.k.shape[token]

    def kept_blocks(self) -> int:
        """`ceil(keep * n)`. The margin is for products such as 0.07 * 100, which exceeds 7."""
        assert self.keep is not None
        return max(1, math.ceil(self.keep * count_blocks(self.lengths()[1]) - 1e-9))

    def scores_by_rows(self) -> bool:
        """Whether blocks are scored by each query, rather than by its block's mean."""
        return self.by_content and self.keep is not None and self.keep >= _LEAST_KEEP_FOR_ROWS

    def key_sink(self) -> tuple[int, int]:
        """The half-open range of the keys that are exact for every query."""
        return self.sink_start, self.sink_start + self.sink_tokens

    def query_sink(self) -> tuple[int, int]:
        """That of the queries for which every key is. They stand at the last keys' positions."""
        queries, keys = self.lengths()
        first, end = (max(at - (keys - queries), 0) for at in self.key_sink())
        return (first, end) if self.exact_sink_queries else (0, 0)

    def blocks_of(self, tokens: tuple[int, int]) -> tuple[int, int]:
        """The half-open range of the blocks that hold a sink. By content, it has been put first."""
        first, end = tokens
        if self.by_content or first == end:
            return 0, count_blocks(end - first)
        return first // SOL_BLOCK, count_blocks(end)

    def sink_blocks(self) -> tuple[int, int]:
        return self.blocks_of(self.key_sink())

    def kind(self) -> Hashable:
        choice = self.keep is None, self.by_content, self.summaries
        return _QKVCall.kind(self), self.mask is None, choice


@dataclass(slots=True)
class SolBlocksCall(SolCall):
    """A call of sol_blocks. It has no values, so `v` is `k`."""

    def tensors(self) -> tuple[Tensor, ...]:
        return (self.q, self.k) + (() if self.mask is None else (self.mask,))

    def new_lists(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        q_sizes, k_sizes = (self.heads_first(x).shape[:3] for x in (self.q, self.k))
        return new_lists(self.q, q_sizes, k_sizes, self.by_content)


def new_lists(
    like: Tensor, q_sizes: Sequence[int], k_sizes: Sequence[int], with_orders: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """sol_blocks' results, uninitialised. The sizes are (batch, heads, tokens)."""
    rows = *q_sizes[:2], count_blocks(q_sizes[2])
    return (
        like.new_empty((*rows, count_blocks(k_sizes[2])), dtype=torch.int32),
        like.new_empty(rows, dtype=torch.int32),
        like.new_empty((*q_sizes[:2], q_sizes[2] if with_orders else 0), dtype=torch.int64),
        like.new_empty((*k_sizes[:2], k_sizes[2] if with_orders else 0), dtype=torch.int64),
    )


@dataclass(slots=True)
class BlockSparseCall(_QKVCall):
    """A call of block_sparse."""

    kernels: ClassVar[str] = "sparse"
    precision_on_cpu: ClassVar[str] = "full"
    by_content: ClassVar[bool] = False

    indices: Tensor  # [B or 1, H or 1, query blocks, n]
    counts: Tensor | None
    mask: Tensor | None
    block_size: tuple[int, int]
    summaries: bool

    def tensors(self) -> tuple[Tensor, ...]:
        optional = [tensor for tensor in (self.counts, self.mask) if tensor is not None]
        return self.q, self.k, self.v, self.indices, *optional

    def kind(self) -> Hashable:
        return _QKVCall.kind(self), self.mask is None, self.summaries


@dataclass(slots=True)
class Dsv4Call:
    """A call of sparse_dsv4 or sparse_dsv4_with_lse."""

    kernels: ClassVar[str] = "dsv4"

    op: str
    q: Tensor
    window_pool: Tensor
    cmp_pool: Tensor
    attn_sink: Tensor | None
    topk_idxs: Tensor
    n_window: int
    scale: float
    cmp_counts: Tensor | None
    cmp_idxs: Tensor | None
    window_counts: Tensor | None
    window_format: str  # of FP8 pages
    cmp_format: str
    # The results after the output: none, "lse", or as FlashMLA has them, "lse" and "peak". That is
    # the highest logit, and beside it the LSE of a query without columns is +inf.
    statistics: tuple[str, ...]

    @property
    def device(self) -> torch.device:
        return self.q.device

    def named_tensors(self) -> dict[str, Tensor]:
        """The tensor arguments that were given, in the schema's order."""
        given = ((name, getattr(self, name)) for name in self.__slots__)
        return {name: value for name, value in given if isinstance(value, Tensor)}

    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(self.named_tensors().values())

    def cmp_columns(self) -> tuple[Tensor, int]:
        """The tensor that has the slots of `cmp_pool`, and the column at which they start."""
        return (self.topk_idxs, self.n_window) if self.cmp_idxs is None else (self.cmp_idxs, 0)

    def columns(self) -> int:
        slots, first = self.cmp_columns()
        return self.n_window + slots.shape[2] - first

    def new_output(self) -> Tensor:
        return output_like(self.q, self.q.shape[-1])

    def new_statistics(self) -> dict[str, Tensor]:
        shape = self.q.shape[:3]
        return {name: self.q.new_empty(shape, dtype=torch.float32) for name in self.statistics}

    def empty_lse(self) -> float:
        return math.inf if "peak" in self.statistics else -math.inf

    def is_empty(self) -> bool:
        return self.q.numel() == 0 or self.columns() == 0

    def kind(self) -> Hashable:
        pools = self.window_pool.dtype, self.window_format, self.cmp_pool.dtype, self.cmp_format
        return self.q.dtype, self.q.shape[-2:], pools


@dataclass(slots=True)
class WritePagesCall:
    """A call of write_fp8_pages."""

    kernels: ClassVar[str] = "pages"

    op: str
    pages: Tensor
    rows: Tensor
    slots: Tensor
    fp8_format: str

    @property
    def device(self) -> torch.device:
        return self.pages.device

    def tensors(self) -> tuple[Tensor, ...]:
        return self.pages, self.rows, self.slots

    def is_empty(self) -> bool:
        return self.pages.numel() == 0 or self.slots.numel() == 0

    def kind(self) -> Hashable:
        return self.rows.dtype, self.fp8_format


SparseCall = SolCall | BlockSparseCall
AttentionCall = SageCall | SparseCall | Dsv4Call
Call = AttentionCall | WritePagesCall
Result = Tensor | tuple[Tensor, ...]  # a write's is empty
# A function of `call.tensors()` that serves every call which differs only in their values.
Plan = Callable[..., Result]


def new_result(call: Call) -> Result:
    """The call's outputs, uninitialised."""
    if isinstance(call, WritePagesCall):
        return ()
    if isinstance(call, Dsv4Call) and call.statistics:
        return call.new_output(), *call.new_statistics().values()
    if isinstance(call, SageCall) and call.with_lse:
        return call.new_output(), call.new_lse()
    return call.new_lists() if isinstance(call, SolBlocksCall) else call.new_output()


def empty_result(call: Call) -> Result:
    """The result of a call without queries or without keys."""
    if isinstance(call, SolBlocksCall):  # with any query, it would have a key too
        *empty, key_order = call.new_lists()
        return *empty, key_order.copy_(torch.arange(key_order.shape[2]))
    result = new_result(call)
    if isinstance(result, tuple) and result:
        out, lse, *peak = result
        lse.fill_(call.empty_lse() if isinstance(call, Dsv4Call) else -math.inf)
        return out.zero_(), lse, *(each.fill_(-math.inf) for each in peak)
    return result.zero_() if isinstance(result, Tensor) else result
