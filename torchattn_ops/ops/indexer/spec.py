"""A call of dsv4_indexer or dsv4_indexer_scores: its checks, its result, and what can serve it."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchattn_ops.core._compat.tracing import certainly
from torchattn_ops.core.checks import (
    BACKEND_CHOICES,
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_choice,
    check_tensor,
)
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.spec import Call, Result
from torchattn_ops.core.target import Target
from torchattn_ops.ops.indexer.keys import FP8_DTYPES, Keys, check_packed_keys, split_keys
from torchattn_ops.ops.indexer.tiles import MAX_HEADS, MAX_TOPK

if TYPE_CHECKING:
    from torchattn_ops.core.plan import Plan

_VALUE_DTYPES = (*FLOAT_DTYPES, *FP8_DTYPES.values())
_MAX_COLUMNS = 2**30  # they are counted in int32, with room for a tile past the end


def _check_shape(name: str, tensor: Tensor, form: str, shape: tuple[int, ...]) -> None:
    if any(certainly(a != b) for a, b in zip(tensor.shape, shape, strict=True)):
        raise ArgumentError(f"{name} must be {form} = {list(shape)}, got {list(tensor.shape)}")


@dataclass(kw_only=True)
class IndexerCall(Call):
    """A call of dsv4_indexer, or with `topk` None, of dsv4_indexer_scores."""

    q: Tensor
    keys: Tensor
    weights: Tensor
    starts: Tensor | None
    ends: Tensor
    key_scales: Tensor | None
    block_table: Tensor | None
    topk: int | None
    columns: int | None
    fill: bool
    fp8_format: str
    shuffled: bool

    def check(self) -> None:
        q = self.q
        check_choice("backend", self.backend, BACKEND_CHOICES)
        check_choice("fp8_format", self.fp8_format, tuple(FP8_DTYPES))
        check_tensor("q", q, "[m, h, d]", 3, _VALUE_DTYPES, q)
        m, h, d = q.shape
        if certainly((h == 0) | (d == 0)):
            raise ArgumentError(f"q must have a head and a channel, got shape {tuple(q.shape)}")
        check_tensor("weights", self.weights, "[m, h]", 2, FLOAT_DTYPES, q)
        _check_shape("weights", self.weights, "[m, h]", (m, h))
        for name, bound in (("starts", self.starts), ("ends", self.ends)):
            if bound is not None:
                check_tensor(name, bound, "[m]", 1, INDEX_DTYPES, q)
                _check_shape(name, bound, "[m]", (m,))
        self._check_keys()
        if (table := self.block_table) is not None:
            check_tensor("block_table", table, "[B, pages]", 2, INDEX_DTYPES, q)
            sequences = table.shape[0]
            if certainly(m != 0 if certainly(sequences == 0) else m % sequences != 0):
                raise ArgumentError(
                    f"the {m} queries of q do not divide among the {sequences} sequences of "
                    "block_table; give each sequence as many, or each query a row of its own"
                )
        for name, count in (("topk", self.topk), ("columns", self.columns)):
            if count is not None and certainly(count < 0):
                raise ArgumentError(f"{name} must not be negative, got {count}")
        if certainly(self.capacity() > _MAX_COLUMNS):
            raise ArgumentError(
                f"keys gives a query {self.capacity()} columns, and the limit is {_MAX_COLUMNS}; "
                "pass fewer keys, or a narrower block_table"
            )

    def _check_keys(self) -> None:
        q, keys, scales = self.q, self.keys, self.key_scales
        form, rank = "[n, d], or with a block_table [pages, page_size, d]", 2
        if self.block_table is not None:
            form, rank = "[pages, page_size, d] beside a block_table", 3
        check_tensor("keys", keys, form, rank, (*_VALUE_DTYPES, torch.uint8), q)
        if keys.dtype == torch.uint8:
            check_packed_keys(keys, q.shape[2], self.shuffled)
            if scales is not None:
                raise ArgumentError("key_scales must be None, as uint8 keys hold their own scales")
            return
        if self.shuffled:
            raise ArgumentError(f"shuffled=True is for uint8 pages, and keys is {keys.dtype}")
        if certainly(keys.shape[-1] != q.shape[2]):
            raise ArgumentError(
                f"keys must have q's d = {q.shape[2]}, got shape {tuple(keys.shape)}; pass a "
                "cache that holds scales too as its .view(torch.uint8)"
            )
        if scales is not None:
            form = "[n]" if rank == 2 else "[pages, page_size]"
            check_tensor("key_scales", scales, form, rank - 1, FLOAT_DTYPES, q)
            _check_shape("key_scales", scales, form, tuple(keys.shape[:-1]))

    def capacity(self) -> int:
        """The columns that the keys, or a row of the table, have."""
        if self.block_table is None:
            return self.keys.shape[0]
        return self.block_table.shape[1] * self.keys.shape[1]

    def width(self) -> int:
        """The columns that are scored. A range is clamped to them."""
        return self.capacity() if self.columns is None else min(self.columns, self.capacity())

    def sequences(self) -> int:
        return 1 if self.block_table is None else len(self.block_table)

    def split_keys(self) -> Keys:
        return split_keys(self.keys, self.key_scales, self.q.shape[2], self.fp8_format)

    def new_result(self) -> Tensor:
        if self.topk is not None:
            return self.q.new_empty(self.q.shape[0], self.topk, dtype=torch.int32)
        columns = self.capacity() if self.columns is None else self.columns
        return self.q.new_empty(self.q.shape[0], columns, dtype=torch.float32)

    def is_empty(self) -> bool:
        return 0 in (len(self.q), self.keys.numel(), self.width(), self.topk)

    def empty_result(self) -> Tensor:
        return self.new_result().fill_(-math.inf if self.topk is None else -1)

    def kind(self) -> Hashable:
        return self.q.dtype, self.q.shape[1:], self.keys.dtype, self.keys.shape[-1], self.keys.ndim

    def run_in_torch(self, target: Target) -> Result:
        from torchattn_ops.ops.indexer.torch import indexer

        return indexer(self)

    def kernel_plan(self, target: Target, sm90: bool) -> Plan:
        from torchattn_ops.ops.indexer.plan import plan_indexer

        return plan_indexer(self, target)

    def portable_refusal(self, target: Target) -> str | None:
        for what, size, most in (
            ("heads", self.q.shape[1], MAX_HEADS),
            ("chosen columns", self.topk or 0, MAX_TOPK),
        ):
            if size > most:
                return f"the kernels take at most {most} {what}, and the call has {size}"
        return None

    def sm90_refusal(self, target: Target) -> str | None:
        return "the indexer has only the portable kernels"
