"""The kinds of call that are tuned, and their inputs."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.core.registry import specs
from torchattn_ops.core.spec import Call
from torchattn_ops.ops.dsv4.pages import ROW_BYTES
from torchattn_ops.ops.dsv4.torch import write_rows
from torchattn_ops.sdpa.speed import KEY_MASKED, QUERY_MASKED

DSV4_HEADS, DSV4_COLUMNS, _DSV4_WINDOW = 64, 640, 128
_POOL_ROWS, _PAGE_SIZE = 16384, 64
_MOST_DECODED = 128  # queries; more are one sequence's prefill
_AITER_GROUP = 8 * SOL_BLOCK  # queries whose selections aiter's Sol unites
_OPS = {"sol": "sol", "content": "sol", "rows": "sparse_dsv4", "fp8": "sparse_dsv4"}


class Size(NamedTuple):
    heads: int
    queries: int
    keys: int  # for DSV4, the columns of one query


class Case(NamedTuple):
    kind: str  # one of those in `sdpa.speed.GAINS`; or for DSV4 its pools, "rows" or "fp8"
    dim: int

    @property
    def op(self) -> str:
        return _OPS.get(self.kind, "sage")

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.kind == "fp32" else torch.bfloat16

    @property
    def mask(self) -> str | None:
        return self.kind if self.kind in (KEY_MASKED, QUERY_MASKED) else None

    @property
    def sol(self) -> dict[str, Any]:
        return {"grouping": "content"} if self.kind == "content" else {}

    def options(self) -> dict[str, Any]:
        """The op's keywords."""
        if self.op == "sol":
            return {"tensor_layout": "HND", **self.sol}
        return {"is_causal": True} if self.kind == "causal" else {}

    def work(self, size: Size) -> int:
        return size.heads * size.queries * size.keys * self.dim

    def is_replayed(self, size: Size) -> bool:
        """Engines decode in CUDA graphs; an eager call would time only the host."""
        return self.op == "sparse_dsv4" and size.queries <= _MOST_DECODED

    def inputs(self, size: Size, device: torch.device) -> list[Any]:
        """The op's positional arguments."""
        torch.manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=self.dtype, device=device)

        heads, queries, keys = size
        if self.op != "sparse_dsv4":
            qkv = [normal(1, heads, tokens, self.dim) for tokens in (queries, keys, keys)]
            if self.mask is None:
                return qkv
            if self.mask == KEY_MASKED:  # it hides few, because the kernels pass over hidden keys
                return [*qkv, (torch.arange(keys, device=device) < keys * 0.99).view(1, 1, 1, -1)]
            mask = torch.empty(1, 1, queries, keys, dtype=torch.bool, device=device)
            return [*qkv, mask.bernoulli_(0.9)]
        pools = [normal(_POOL_ROWS, self.dim) for _ in range(2)]
        if self.kind == "fp8":
            pools = [_as_pages(rows) for rows in pools]
        leading = (queries, 1) if self.is_replayed(size) else (1, queries)
        slots = torch.randint(_POOL_ROWS, (*leading, keys), dtype=torch.int32, device=device)
        window = min(_DSV4_WINDOW, keys // 2)
        return [normal(*leading, heads, self.dim), *pools, normal(heads).float(), slots, window]

    def call(self, size: Size, precision: str = "auto") -> Call:
        """The checked call, on tensors without memory."""
        options = self.options() | ({} if precision == "auto" else {"precision": precision})
        return specs[self.op].prepare(*self.inputs(size, torch.device("meta")), **options)


def _as_pages(rows: Tensor) -> Tensor:
    pages = rows.new_zeros(len(rows) // _PAGE_SIZE, _PAGE_SIZE, ROW_BYTES, dtype=torch.uint8)
    if not rows.is_meta:
        slots = torch.arange(len(rows), device=rows.device)
        write_rows(pages, rows, slots, "ocp")
    return pages


def with_shared_selection(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Inputs on which aiter's Sol attends to about as many blocks as ours, and not to more."""
    token = torch.arange(q.shape[2], device=q.device)
    return [q[:, :, token // _AITER_GROUP * _AITER_GROUP + token % SOL_BLOCK], k, v]


def with_exact_summaries(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Each block repeats one key, so that Sol gives one result whichever blocks it selects."""
    token = torch.arange(k.shape[2], device=k.device)
    return [q, k[:, :, token // SOL_BLOCK], v + 0.05]  # the offset is as in `doctor`
