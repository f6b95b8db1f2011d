"""What is measured: shapes, and the inputs made for them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.ops import write_fp8_pages
from torchattn_ops.ops.dsv4.pages import ROW_BYTES

DSV4_HEADS, DSV4_DIM, DSV4_WINDOW, DSV4_COMPRESSED = 64, 512, 128, 512
DSV4_POOL_ROWS, DSV4_PAGE_SIZE = 16384, 64
DSV4_POOLS = ("floating", "fp8")
INPUT_KINDS = ("normal", "clustered")
PADDING_PLACES = ("end", "middle")

Shape = tuple[int, ...]


class Sparsity(NamedTuple):
    """How one row of sol or of block_sparse chooses its blocks."""

    tau: float | None = None
    keep: float | None = None  # for block_sparse, the share that is listed, at random
    grouping: str = "position"
    block_size: int = SOL_BLOCK  # only block_sparse has another

    def options(self) -> dict[str, Any]:
        """Of sol and sol_blocks."""
        choice = {"tau": self.tau} if self.keep is None else {"keep": self.keep}
        return {**choice, "grouping": self.grouping}

    def block_indices(self, q: Tensor) -> Tensor:
        """For q [B, T, H, D]. They repeat from run to run."""
        assert self.keep is not None
        blocks = math.ceil(q.shape[1] / self.block_size)
        generator = torch.Generator(q.device).manual_seed(0)
        order = torch.rand(1, q.shape[2], blocks, blocks, generator=generator, device=q.device)
        return order.topk(math.ceil(self.keep * blocks)).indices.int()


class Padding(NamedTuple):
    """A run of keys that a boolean mask hides. One key always stays visible."""

    keys: int = 0
    at: str = "end"  # one of PADDING_PLACES

    def hidden(self, tokens: int) -> range:
        count = min(self.keys, tokens - 1)
        start = tokens - count if self.at == "end" else (tokens - count + 1) // 2
        return range(start, start + count)

    def mask(self, tokens: int, device: torch.device) -> Tensor | None:
        if not self.keys:
            return None
        hidden, key = self.hidden(tokens), torch.arange(tokens, device=device)
        return ((key < hidden.start) | (key >= hidden.stop)).view(1, 1, 1, -1)


class Variant(NamedTuple):
    """One of the calls that are made on a case's inputs. All of them take the same turns."""

    sparsity: Sparsity | None = None
    padding: Padding = Padding()


@dataclass(frozen=True)
class Case:
    op: str
    shape: Shape  # (H, T, D); for sparse_dsv4, (b, m) or as `dsv4_sizes`
    causal: bool = False
    variants: tuple[Variant, ...] = (Variant(),)
    inputs: str = "normal"  # one of INPUT_KINDS, or "fp8" for normal rows in FP8 pages
    sweep: str | None = None  # the quantity that this case's sweep varies
    batch: int = 1  # of all but sparse_dsv4

    def baseline_of(self, variant: Variant) -> Variant:
        """Sage stands in for SDPA with the same mask. The sparse ops face its fastest call."""
        return variant if self.op == "sage" else Variant()

    @property
    def is_decode(self) -> bool:
        return self.op == "sparse_dsv4" and self.shape[1] <= 2

    @property
    def dsv4_sizes(self) -> Shape:
        """b, m, the heads, and the compressed pool's columns."""
        return (*self.shape, DSV4_HEADS, DSV4_COMPRESSED)[:4]

    @property
    def operations(self) -> float:
        """Multiplications and additions in the two products. If sparse, as if it were dense."""
        if self.op == "sparse_dsv4":
            *q_sizes, compressed = self.dsv4_sizes
            return 4.0 * math.prod(q_sizes) * (DSV4_WINDOW + compressed) * DSV4_DIM
        heads, tokens, dim = self.shape
        return (2.0 if self.causal else 4.0) * self.batch * heads * tokens**2 * dim

    @property
    def least_elements(self) -> int:
        """Of the inputs and the output."""
        if self.op == "sparse_dsv4":
            b, m, heads, compressed = self.dsv4_sizes
            return b * m * (2 * heads * DSV4_DIM + compressed)
        return 4 * self.batch * math.prod(self.shape)

    def __str__(self) -> str:
        notes = ["causal"] * self.causal + [self.inputs] * (self.inputs != "normal")
        sizes = (self.batch,) * (self.batch > 1) + self.shape
        return " ".join([",".join(map(str, sizes)), *notes])


@dataclass(frozen=True)
class Defaults:
    dtype: torch.dtype
    sage: tuple[Shape, ...]
    sage_causal: Shape
    sol: tuple[Shape, ...]
    sparse_dsv4: tuple[Shape, ...]
    sweep_shape: Shape
    sweep_lengths: tuple[int, ...]


DEFAULT_TAUS = (1.0, 1.5)
DEFAULT_LISTED = 0.15
SWEEP_TAUS = (-1.0, 0.0, 0.5, 1.0, 1.5, 2.0, 2.5)
DEFAULTS = {
    "cuda": Defaults(
        dtype=torch.bfloat16,
        sage=((24, 4096, 128), (24, 16384, 128), (12, 32760, 128), (30, 17776, 64)),
        sage_causal=(24, 16384, 128),
        sol=((12, 32760, 128), (14, 109000, 128)),
        sparse_dsv4=((1, 4096), (128, 1), (32, 1), (1, 1)),
        sweep_shape=(12, 32760, 128),
        sweep_lengths=(1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072),
    ),
    "cpu": Defaults(
        dtype=torch.float32,
        sage=((4, 1024, 64),),
        sage_causal=(4, 1024, 64),
        sol=((1, 8192, 64),),
        sparse_dsv4=((1, 16), (1, 1)),
        sweep_shape=(1, 4096, 64),
        sweep_lengths=(512, 1024, 2048, 4096, 8192),
    ),
}


def _in_fp8_pages(rows: Tensor) -> Tensor:
    """They are padded to a multiple of 576 bytes, as the serving engines' are."""
    size = DSV4_PAGE_SIZE * ROW_BYTES
    padded = rows.new_zeros(len(rows) // DSV4_PAGE_SIZE, size + -size % 576, dtype=torch.uint8)
    pages = padded[:, :size].unflatten(1, (DSV4_PAGE_SIZE, ROW_BYTES))
    write_fp8_pages(pages, rows, torch.arange(len(rows), device=rows.device), backend="torch")
    return pages


def make_inputs(case: Case, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """The op's tensors, the same in each run. They are contiguous, and only Sage's are HND."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    def integers(limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=generator, device=device, dtype=torch.int32)

    if case.op == "sparse_dsv4":
        b, m, heads, compressed = case.dsv4_sizes
        q, pools = normal(b, m, heads, DSV4_DIM), normal(2, DSV4_POOL_ROWS, DSV4_DIM)
        return (
            q,
            *(_in_fp8_pages(pool) if case.inputs == "fp8" else pool for pool in pools),
            normal(heads).float(),
            integers(DSV4_POOL_ROWS, b, m, DSV4_WINDOW + compressed),
        )
    heads, tokens, dim = case.shape
    qkv = [normal(case.batch, tokens, heads, dim) for _ in range(3)]
    if case.inputs == "clustered":
        # Each run of 200 tokens is about one of 32 subjects, and attends mostly to that subject.
        subject = integers(32, tokens // 200 + 1).repeat_interleave(200)[:tokens]
        shared, values = normal(32, heads, dim)[subject], normal(32, heads, dim)[subject]
        qkv = [(x + part) * 0.5**0.5 for x, part in zip(qkv, (shared, shared, values), strict=True)]
    return tuple(x.transpose(1, 2).contiguous() if case.op == "sage" else x for x in qkv)
