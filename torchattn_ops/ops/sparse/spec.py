"""A call of sol, sol_blocks or block_sparse: its checks, its result, and what can serve it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from torchattn_ops.common.backward.spec import Backward
from torchattn_ops.common.qkv import SAMPLE_TOKENS, SOL_BLOCK, QKVCall, check_qkv, count_blocks
from torchattn_ops.common.tiles import Offer, attention_offer
from torchattn_ops.core._compat.tracing import certainly
from torchattn_ops.core.arithmetic import padded
from torchattn_ops.core.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    MAX_TOKENS,
    check_choice,
    check_finite,
    check_tensor,
    checked_scale,
)
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.spec import Call, Result
from torchattn_ops.core.target import Target

if TYPE_CHECKING:
    from torchattn_ops.core.plan import Plan
    from torchattn_ops.core.sm90_check import Random

THRESH_TYPES = ("diag", "exact")
KV_SPLITS = (1, 2, 4)
GROUPINGS = ("position", "content")
KEEP_ROUNDINGS = ("up", "down")
BLOCK_SIDES = (64, 128)
# By content, letting each query score the blocks costs what 2% more exact blocks do, and takes 15%
# off the error. Those blocks would take off as much below this share.
_LEAST_KEEP_FOR_ROWS = 0.15


def _check_key_mask(mask: Tensor, q: Tensor, keys: int) -> None:
    shape = mask.shape
    if mask.ndim != 4 or certainly(
        ((shape[0] != 1) & (shape[0] != q.shape[0]))
        | (shape[1] != 1)
        | (shape[2] != 1)
        | (shape[3] != keys)
    ):
        raise ArgumentError(
            f"attn_mask must be over keys alone, [B or 1, 1, 1, Tk] = {(q.shape[0], 1, 1, keys)}, "
            f"got shape {tuple(shape)}. Use sage for a mask that differs between heads or queries."
        )
    check_tensor("attn_mask", mask, "", 4, (torch.bool, *FLOAT_DTYPES), q)


def _check_rows(name: str, tensor: Tensor, rank: int, rows: tuple[int, ...], q: Tensor) -> None:
    form = "[B or 1, H or 1, query blocks" + (", n]" if rank == 4 else "]")
    check_tensor(name, tensor, form, rank, INDEX_DTYPES, q)
    batch, heads, blocks = tensor.shape[:3]
    misfit = ((batch != 1) & (batch != rows[0])) | ((heads != 1) & (heads != rows[1]))
    if certainly(misfit | (blocks != rows[2])):
        raise ArgumentError(
            f"{name} must be {form}, with (B, H, query blocks) = {rows}, got shape "
            f"{tuple(tensor.shape)}; check block_size and tensor_layout"
        )


@dataclass(kw_only=True)
class SparseCall(QKVCall):
    """What Sol and block_sparse share. A mask is over keys alone: [B or 1, 1, 1, Tk]."""

    precision_on_cpu: ClassVar[str] = "full"

    summaries: bool
    block_size: Sequence[int]  # of queries and of keys

    @property
    def by_content(self) -> bool:
        return False

    @property
    def has_large_blocks(self) -> bool:
        return max(self.block_size) > SOL_BLOCK

    def check(self) -> None:
        self.block_size = tuple(self.block_size)
        if len(self.block_size) != 2 or any(side not in BLOCK_SIDES for side in self.block_size):
            raise ArgumentError(
                f"block_size must be (queries, keys), each 64 or 128, got {self.block_size}"
            )
        check_choice("tensor_layout", self.tensor_layout, ("HND", "NHD"))
        check_qkv(self.q, self.k, self.v, self.tensor_layout, self.precision, self.backend)
        if self.attn_mask is not None:
            _check_key_mask(self.attn_mask, self.q, self.lengths()[1])
        self.scale = checked_scale("scale", self.scale, self.q.shape[-1])

    def kind(self) -> Hashable:
        return super().kind(), self.summaries

    def sm90_refusal(self, target: Target) -> str | None:
        if (precision := self.precision_on(target)) not in ("int8", "int8_fp8"):
            return f"the sparse ones compute only 'int8' and 'int8_fp8', not {precision!r}"
        if self.head_dim() > 128:
            return "the sparse ones take a head dimension of at most 128"
        return None

    def tile_offer(self, target: Target) -> Offer | None:
        precision, width = self.precision_on(target), padded(self.head_dim())
        return attention_offer("sparse", target, precision, self.q.dtype, width=width)


@dataclass(kw_only=True)
class SolCall(SparseCall):
    """A call of sol. Its sink is the keys that are exact for every query, such as the text's."""

    tau: float
    thresh_type: str
    kv_splits: int
    sink_tokens: int
    sink_start: int  # `check` replaces None with the default
    exact_sink_queries: bool
    keep: float | None
    keep_rounding: str
    grouping: str
    neighbours: bool  # `check` turns it off by content

    @property
    def by_content(self) -> bool:
        return self.grouping == "content"

    def check(self) -> None:
        check_choice("thresh_type", self.thresh_type, THRESH_TYPES)
        check_choice("kv_splits", self.kv_splits, KV_SPLITS)
        check_choice("grouping", self.grouping, GROUPINGS)
        check_choice("keep_rounding", self.keep_rounding, KEEP_ROUNDINGS)
        check_finite("tau", self.tau)
        if isinstance(self.keep, (int, float)) and not 0 < self.keep <= 1:
            raise ArgumentError(
                "keep is the share of key blocks that are exact, above 0 and at most 1, "
                f"got {self.keep}"
            )
        super().check()
        if self.has_large_blocks and (
            self.keep is None or self.by_content or self.neighbours or self.summaries
        ):
            raise ArgumentError(
                f"block_size={self.block_size} is only for SLA: pass keep, neighbours=False and, "
                "to sol, summaries=False, with grouping='position'. Or leave block_size out."
            )
        queries, keys = self.lengths()
        if certainly(queries > keys):
            raise ArgumentError(
                f"sol is self-attention, so q must be no longer than k; got {queries} and {keys} "
                f"tokens with tensor_layout={self.tensor_layout!r}. Use sage otherwise."
            )
        start = keys - self.sink_tokens if self.sink_start is None else self.sink_start
        if certainly((self.sink_tokens < 0) | (start < 0) | (start + self.sink_tokens > keys)):
            raise ArgumentError(
                f"sink_start={self.sink_start} and sink_tokens={self.sink_tokens} must give a "
                f"range inside the sequence of {keys} tokens"
            )
        self.sink_start, self.neighbours = start, self.neighbours and not self.by_content

    def kept_blocks(self) -> int:
        """`keep * key blocks`, rounded.

        Upwards, a margin allows for products such as 0.07 * 100 > 7. Downwards there is none, as in
        the kernels that SLA's models are trained with: (1 - 0.8) * 10 gives them 1 block.
        """
        assert self.keep is not None
        blocks = self.keep * count_blocks(self.lengths()[1], self.block_size[1])
        return max(1, math.ceil(blocks - 1e-9) if self.keep_rounding == "up" else int(blocks))

    def scores_by_rows(self) -> bool:
        """Whether each query scores the key blocks, rather than the mean of its query block."""
        return self.by_content and self.keep is not None and self.keep >= _LEAST_KEEP_FOR_ROWS

    def key_sink(self) -> tuple[int, int]:
        """The half-open range of the keys that are exact for every query."""
        return self.sink_start, self.sink_start + self.sink_tokens

    def query_sink(self) -> tuple[int, int]:
        """The half-open range of the queries that attend exactly to every key.

        With fewer queries than keys, the queries stand at the last keys' positions.
        """
        queries, keys = self.lengths()
        first, end = (max(at - (keys - queries), 0) for at in self.key_sink())
        return (first, end) if self.exact_sink_queries else (0, 0)

    def _blocks_of(self, sink: tuple[int, int], side: int) -> tuple[int, int]:
        """The blocks of `side` tokens that hold a sink, as a half-open range of blocks of 64.

        By content, the sink comes first.
        """
        first, end = sink
        if self.by_content or first == end:
            return 0, count_blocks(end - first)
        parts = side // SOL_BLOCK
        return first // side * parts, count_blocks(end, side) * parts

    def sink_blocks(self) -> tuple[int, int]:
        return self._blocks_of(self.key_sink(), self.block_size[1])

    def sink_rows(self) -> tuple[int, int]:
        return self._blocks_of(self.query_sink(), self.block_size[0])

    def kind(self) -> Hashable:
        return super().kind(), self.keep is None, self.by_content

    def run_in_torch(self, target: Target) -> Result:
        from torchattn_ops.ops.sparse.torch import sol

        return sol(self, self.precision_on(target))

    def kernel_plan(self, target: Target, sm90: bool) -> Plan:
        from torchattn_ops.ops.sparse.plan import plan_sol

        return plan_sol(self, target, sm90)

    def promoted_plan(self, target: Target, *tensors: Tensor) -> Plan:
        """Plan the unquantised launch that follows another package's kernel."""
        from torchattn_ops.ops.sparse.plan import plan_promoted_sol

        return plan_promoted_sol(self, target, *tensors)

    def samples(self, target: Target, random: Random) -> Iterator[SolCall]:
        yield dataclasses.replace(self._sample(random), tau=0.0, sink_start=0, sink_tokens=0)

    def tuning_key(self, target: Target) -> tuple[str, int] | None:
        return self._tuning_key("sol", " content" * self.by_content, target)


@dataclass(kw_only=True)
class SolBlocksCall(SolCall):
    """A call of sol_blocks, which stops where Sol has chosen its blocks. It attends to nothing."""

    def __post_init__(self) -> None:
        self.v = self.k  # it has no values, and the shared code needs a shape

    def result_shapes(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each field of `Blocks`. By position, the orders are empty."""
        (batch, heads, queries, _), (_, kv_heads, keys, _) = (
            self.heads_first(x).shape for x in (self.q, self.k)
        )
        rows = batch, heads, count_blocks(queries, self.block_size[0])
        return [
            ((*rows, count_blocks(keys, self.block_size[1])), torch.int32),
            (rows, torch.int32),
            ((batch, heads, queries if self.by_content else 0), torch.int64),
            ((batch, kv_heads, keys if self.by_content else 0), torch.int64),
        ]

    def new_result(self) -> tuple[Tensor, ...]:
        return tuple(self.q.new_empty(shape, dtype=dtype) for shape, dtype in self.result_shapes())

    def empty_result(self) -> Result:
        *empty, key_order = self.new_result()  # with any query, the call would have a key too
        return *empty, key_order.copy_(torch.arange(key_order.shape[2]))

    def run_in_torch(self, target: Target) -> Result:
        from torchattn_ops.ops.sparse.torch import sol_blocks

        return sol_blocks(self)

    def kernel_plan(self, target: Target, sm90: bool) -> Plan:
        from torchattn_ops.ops.sparse.plan import plan_sol_blocks

        return plan_sol_blocks(self, target)

    sm90_refusal, tuning_key, tile_offer = Call.sm90_refusal, Call.tuning_key, Call.tile_offer


@dataclass(kw_only=True)
class BlockSparseCall(SparseCall):
    block_indices: Tensor  # [B or 1, H or 1, query blocks, n]
    block_counts: Tensor | None

    def check(self) -> None:
        super().check()
        q, head = self.q, 1 if self.tensor_layout == "HND" else 2
        rows = q.shape[0], q.shape[head], count_blocks(self.lengths()[0], self.block_size[0])
        _check_rows("block_indices", self.block_indices, 4, rows, q)
        if certainly(self.block_indices.shape[3] > MAX_TOKENS):
            raise ArgumentError(f"a row of block_indices may have at most {MAX_TOKENS} entries")
        if self.block_counts is not None:
            _check_rows("block_counts", self.block_counts, 3, rows, q)

    def run_in_torch(self, target: Target) -> Result:
        from torchattn_ops.ops.sparse.torch import block_sparse

        return block_sparse(self, self.precision_on(target))

    def kernel_plan(self, target: Target, sm90: bool) -> Plan:
        from torchattn_ops.ops.sparse.plan import plan_block_sparse

        return plan_block_sparse(self, target, sm90)

    def samples(self, target: Target, random: Random) -> Iterator[BlockSparseCall]:
        sample = self._sample(random)
        rows, blocks = (count_blocks(SAMPLE_TOKENS, side) for side in self.block_size)
        indices = random.integers(-1, blocks, 1, 2, rows, 8)
        yield dataclasses.replace(sample, block_indices=indices, block_counts=None)


@dataclass(kw_only=True)
class SolBackwardCall(Backward, SolCall):
    """The backward of Sol by position. It chooses the blocks again, as the forward did."""

    def check(self) -> None:
        check_choice("grouping", self.grouping, ("position",))
        super().check()

    def run_in_torch(self, target: Target) -> Result:
        from torchattn_ops.ops.sparse.torch import sol_backward

        return sol_backward(self)

    def kernel_plan(self, target: Target, sm90: bool) -> Plan:
        from torchattn_ops.ops.sparse.plan import sol_problem
        from torchattn_ops.ops.sparse.plan_backward import plan_backward

        return plan_backward(self, sol_problem(self, target, sm90))


@dataclass(kw_only=True)
class BlockSparseBackwardCall(Backward, BlockSparseCall):
    def run_in_torch(self, target: Target) -> Result:
        from torchattn_ops.ops.sparse.torch import block_sparse_backward

        return block_sparse_backward(self)

    def kernel_plan(self, target: Target, sm90: bool) -> Plan:
        from torchattn_ops.ops.sparse.plan import given_problem
        from torchattn_ops.ops.sparse.plan_backward import plan_backward

        return plan_backward(self, given_problem(self, target, sm90))
