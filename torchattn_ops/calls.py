"""Checked calls, as the ops hand them to routing and to the backends."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ._compat.shapes import holds
from .target import Target

SOL_BLOCK = 64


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


@dataclass(slots=True)
class SolCall(_QKVCall):
    """A call of sol. The sink is the token range [sink_start, sink_start + sink_tokens)."""

    kernels: ClassVar[str] = "sparse"
    precision_on_cpu: ClassVar[str] = "full"

    tau: float
    thresh_type: str
    sink_start: int
    sink_tokens: int
    exact_sink_queries: bool

    def sink_blocks(self) -> tuple[int, int]:
        """The half-open range of blocks that overlap the sink."""
        if self.sink_tokens == 0:
            return 0, 0
        return self.sink_start // SOL_BLOCK, -(-(self.sink_start + self.sink_tokens) // SOL_BLOCK)


@dataclass(slots=True)
class Dsv4Call:
    """A call of sparse_dsv4."""

    kernels: ClassVar[str] = "dsv4"

    op: str
    q: Tensor
    window_pool: Tensor
    cmp_pool: Tensor
    attn_sink: Tensor
    topk_idxs: Tensor
    n_window: int
    scale: float
    cmp_counts: Tensor | None

    def tensors(self) -> tuple[Tensor, ...]:
        counts = () if self.cmp_counts is None else (self.cmp_counts,)
        return self.q, self.window_pool, self.cmp_pool, self.attn_sink, self.topk_idxs, *counts

    def new_output(self) -> Tensor:
        return output_like(self.q, self.q.shape[-1])

    def is_empty(self) -> bool:
        return self.q.numel() == 0 or self.topk_idxs.numel() == 0

    def kind(self) -> Hashable:
        return self.q.dtype, self.q.shape[-2:]


Call = SageCall | SolCall | Dsv4Call
Result = Tensor | tuple[Tensor, Tensor]
# A function of `call.tensors()` that serves every call which differs only in their values.
Plan = Callable[..., Result]


def new_result(call: Call) -> Result:
    """The call's outputs, uninitialised."""
    if isinstance(call, SageCall) and call.with_lse:
        return call.new_output(), call.new_lse()
    return call.new_output()


def empty_result(call: Call) -> Result:
    """The result of a call without queries or without keys."""
    result = new_result(call)
    if isinstance(result, tuple):
        return result[0].zero_(), result[1].fill_(-torch.inf)
    return result.zero_()
