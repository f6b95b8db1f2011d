"""A `Case` describes one call of an op, and makes the inputs for it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.measure import indexer
from torchattn_ops.measure.activations import Activations
from torchattn_ops.ops.dsv4.pages import ROW_BYTES
from torchattn_ops.ops.dsv4.torch_rows import write_rows

DSV4_HEADS, DSV4_DIM, DSV4_WINDOW, DSV4_COMPRESSED = 64, 512, 128, 512
DSV4_ARGUMENTS = (DSV4_WINDOW, DSV4_DIM**-0.5)  # those that follow the tensors
DSV4_POOLS = ("floating", "fp8", "v41")
_V41_ROW_BYTES = 528, 288  # of the window's pool, and of the compressed one
PAGED_DEFAULTS = 1, 32, 8, 128  # Tq, H, KV heads and D
_POOL_ROWS, _PAGE_SIZE = 16384, 64
INPUT_KINDS = ("normal", "clustered", "sharp")
_SHARPNESS = 3  # "sharp" multiplies q and k by it
PADDING_PLACES = ("end", "middle")

Shape = tuple[int, ...]
Inputs = tuple[Tensor, ...]


def _seeded(device: torch.device, seed: int = 0) -> torch.Generator | None:
    return None if device.type == "meta" else torch.Generator(device).manual_seed(seed)


class Sparsity(NamedTuple):
    """How a call of sol or of block_sparse chooses its blocks."""

    tau: float | None = None
    keep: float | None = None  # for block_sparse, the share that is listed, at random
    grouping: str = "position"
    block_size: int = SOL_BLOCK  # only block_sparse has another
    sla: bool = False  # Sol without neighbours and summaries

    def options(self) -> dict[str, Any]:
        """The keyword arguments for `sol`. `sol_blocks` takes them all but `summaries`."""
        choice = {"tau": self.tau} if self.keep is None else {"keep": self.keep}
        sla = {"neighbours": False, "summaries": False} if self.sla else {}
        return {**choice, "grouping": self.grouping, **sla}

    def block_indices(self, q: Tensor) -> Tensor:
        """Draw block_sparse's random indices for q [B, T, H, D], the same in every run."""
        assert self.keep is not None
        blocks = math.ceil(q.shape[1] / self.block_size)
        order = torch.rand(
            1, q.shape[2], blocks, blocks, generator=_seeded(q.device), device=q.device
        )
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


@dataclass(frozen=True)
class Case:
    """One call of sage, sol, block_sparse, paged_attention, sparse_dsv4 or dsv4_indexer."""

    op: str
    # (H, T, D); for sparse_dsv4, (b, m) or (b, m, heads, compressed columns); for paged_attention,
    # (B, keys, Tq, H, KV heads, D); for dsv4_indexer, (B, m, keys, h)
    shape: Shape
    causal: bool = False
    # One of INPUT_KINDS, "captured", or a quantised kind of DSV4_POOLS or of `indexer.KEY_KINDS`.
    inputs: str = "normal"
    sweep: str | None = None  # the quantity that this case's sweep varies
    batch: int = 1  # not for the ops whose shape has it
    dtype: torch.dtype = torch.bfloat16
    sparsity: Sparsity | None = None  # None is dense attention, whatever the op
    padding: Padding = Padding()  # noqa: RUF009 (a tuple)
    query_mask: bool = False  # a random mask with a row for each query, in place of padding
    other_keys: int | None = None  # the number of keys, if it is not T
    sdpa_layout: bool = False  # [B, H, T, D] for Sol too; Sage always has that layout
    activations: Activations | None = None  # the source of "captured" inputs
    window: int | None = None  # for sage: the keys that a query sees on each side of its own
    softcap: float | None = None  # for sage
    backward: bool = False  # the call goes on to the gradients of q, k and v, and returns those
    page_size: int = 0  # for paged_attention; 0 is a cache without a block table

    @property
    def scale(self) -> float | None:
        return self.activations.scale if self.activations else None

    @property
    def is_beside_random(self) -> bool:
        """Whether the benchmark also times the call on random inputs, and counts promotions."""
        return self.inputs in ("captured", "sharp")

    @property
    def is_dsv4(self) -> bool:
        return self.op == "sparse_dsv4"

    @property
    def is_paged(self) -> bool:
        return self.op == "paged_attention"

    @property
    def is_indexer(self) -> bool:
        return self.op == "dsv4_indexer"

    @property
    def reads_a_cache(self) -> bool:
        """Whether the op is one of those for serving: unquantised, and with no backward."""
        return self.is_dsv4 or self.is_paged or self.is_indexer

    @property
    def is_decode(self) -> bool:
        """Whether engines would replay it in a CUDA graph. An eager call times only the host."""
        return self.reads_a_cache and self.shape[1 + self.is_paged] <= 2

    @property
    def heads_first(self) -> bool:
        return self.op == "sage" or self.sdpa_layout

    @property
    def dsv4_sizes(self) -> Shape:
        """The sizes b and m, the heads, and the compressed pool's columns."""
        return (*self.shape, DSV4_HEADS, DSV4_COMPRESSED)[:4]

    @property
    def sizes(self) -> Shape:
        """The heads, queries, keys and head dimension. DSV4's keys are one query's columns."""
        if self.is_dsv4:
            b, m, heads, compressed = self.dsv4_sizes
            return heads, b * m, DSV4_WINDOW + compressed, DSV4_DIM
        if self.is_paged:
            batch, keys, queries, heads, _, dim = self.shape
            return heads, batch * queries, keys, dim
        if self.is_indexer:
            batch, queries, keys, heads = self.shape
            return heads, batch * queries, keys, indexer.DIM
        heads, tokens, dim = self.shape
        return heads, tokens, self.other_keys or tokens, dim

    @property
    def work(self) -> int:
        """B * H * Tq * Tk * D, the unit of a tuning profile."""
        return self.batch * math.prod(self.sizes)

    @property
    def operations(self) -> float:
        """Multiplications and additions in two products, or with the backward in seven.

        A sparse call counts as dense.
        """
        if self.is_indexer:  # one product, over the keys that the middle query sees
            return 2.0 * self.work * (1 - self.shape[1] / indexer.RATIO / 2 / self.shape[2])
        beyond_window = 0 if self.window is None else max(0, 1 - self.window / self.shape[1]) ** 2
        products = 7 if self.backward else 2
        return (1.0 if self.causal else 2.0) * products * self.work * (1 - beyond_window)

    @property
    def least_bytes(self) -> int:
        """A lower bound on the memory of the inputs and the output."""
        heads, queries, keys, dim = self.sizes
        others = queries * keys if self.is_dsv4 else 2 * heads * keys * dim
        if self.is_paged:
            others = 2 * self.shape[0] * keys * self.shape[4] * dim
        if self.is_indexer:
            others = self.shape[0] * keys * dim
        copies = self.batch * (1 + self.is_beside_random) * (1 + self.backward)
        return copies * (2 * heads * queries * dim + others) * self.dtype.itemsize

    def on_random(self) -> Case:
        """The same call on random normal inputs, with the default scale, which suits them."""
        return replace(self, inputs="normal", activations=None)

    def dense(self) -> Case:
        """The same call with exact attention to every key that its mask shows."""
        return replace(self, sparsity=None)

    def like_sdpa(self) -> Case:
        """The same call without the options that SDPA lacks."""
        return replace(self, window=None, softcap=None)

    def unmasked(self) -> Case:
        return replace(self.like_sdpa(), padding=Padding())

    def grad_out(self, q: Tensor) -> Tensor:
        """Draw the output's gradient, the same every time."""
        return q.new_empty(q.shape).normal_(generator=_seeded(q.device, seed=1))

    def mask(self, device: torch.device) -> Tensor | None:
        """Make the boolean mask, [1, 1, 1 or Tq, Tk], the same every time."""
        _, queries, keys, _ = self.sizes
        if not self.query_mask:
            return self.padding.mask(keys, device)
        mask = torch.empty(1, 1, queries, keys, dtype=torch.bool, device=device)
        return mask.bernoulli_(0.9, generator=_seeded(device))

    def arguments(
        self, inputs: Inputs, precision: str | None = None
    ) -> tuple[list[Any], dict[str, Any]]:
        """The op's positional and keyword arguments. Defaults are left out, as a user would."""
        if self.is_dsv4:
            return [*inputs, *DSV4_ARGUMENTS], {}
        if self.is_indexer:
            args, of_keys = indexer.arguments(inputs)
            return args, {"topk": indexer.TOPK, **of_keys}
        options: dict[str, Any] = {"is_causal": True} if self.causal else {}
        if (mask := self.mask(inputs[0].device)) is not None:
            options["attn_mask"] = mask
        if self.scale is not None:
            options["scale"] = self.scale
        if self.window is not None:
            options["window"] = self.window, self.window
        if self.softcap is not None:
            options["softcap"] = self.softcap
        if precision not in (None, "auto"):
            options["precision"] = precision
        if self.sparsity is None:
            return [*inputs], options
        if self.op == "sol":
            layout = {"tensor_layout": "HND"} if self.heads_first else {}
            return [*inputs], options | layout | self.sparsity.options()
        options |= {"block_size": (self.sparsity.block_size,) * 2, "tensor_layout": "NHD"}
        return [*inputs, self.sparsity.block_indices(inputs[0])], options

    def __str__(self) -> str:
        source = self.activations.name if self.activations else self.inputs
        notes = ["causal"] * self.causal + [source] * (self.inputs != "normal")
        options = {"window": self.window, "softcap": self.softcap}
        notes += [f"{name}={x:g}" for name, x in options.items() if x is not None]
        notes += [f"page={self.page_size}"] * bool(self.page_size)
        notes += ["backward"] * self.backward
        sizes = (self.batch,) * (self.batch > 1) + self.shape
        return " ".join([",".join(map(str, sizes)), *notes])


def _in_fp8_pages(rows: Tensor) -> Tensor:
    """Write the rows to pages that are padded to a multiple of 576 bytes, as engines' pages are."""
    size = _PAGE_SIZE * ROW_BYTES
    padded = rows.new_zeros(len(rows) // _PAGE_SIZE, size + -size % 576, dtype=torch.uint8)
    pages = padded[:, :size].unflatten(1, (_PAGE_SIZE, ROW_BYTES))
    if not rows.is_meta:
        write_rows(pages, rows, torch.arange(len(rows), device=rows.device), "ocp")
    return pages


def _in_v41_rows(rows: Tensor, row_bytes: int) -> Tensor:
    pool = rows.new_zeros(len(rows), row_bytes, dtype=torch.uint8)
    if not rows.is_meta:
        write_rows(pool, rows, torch.arange(len(rows), device=rows.device), "ocp")
    return pool


def gathered(case: Case, inputs: Inputs) -> Inputs:
    """Return a paged case's q, k and v as [B, T, heads, D], with the pages copied into order."""
    q, k, v, _, *table = inputs
    return q, *(x[table[0]].flatten(1, 2)[:, : case.shape[1]] if table else x for x in (k, v))


def make_inputs(case: Case, device: torch.device) -> Inputs:
    """Make the op's tensors, but for a mask. They are contiguous, and the same in every run."""
    generator = _seeded(device)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=case.dtype)

    def integers(limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=generator, device=device, dtype=torch.int32)

    if case.is_indexer:
        return indexer.make_inputs(case.shape, case.inputs, case.dtype, device, generator)
    if case.is_paged:
        batch, keys, queries, heads, kv_heads, dim = case.shape
        page_size = case.page_size or keys
        pages = batch * math.ceil(keys / page_size)
        caches = [normal(pages, page_size, kv_heads, dim) for _ in "kv"]
        lengths = torch.full((batch,), keys, dtype=torch.int32, device=device)
        table = torch.randperm(pages, generator=generator, device=device).int().view(batch, -1)
        return normal(batch, queries, heads, dim), *caches, lengths, *[table] * bool(case.page_size)
    heads, queries, keys, dim = case.sizes
    if case.is_dsv4:
        q, pools = normal(*case.shape[:2], heads, dim), normal(2, _POOL_ROWS, dim)
        stored = [_in_fp8_pages(pool) if case.inputs == "fp8" else pool for pool in pools]
        if case.inputs == "v41":
            stored = list(map(_in_v41_rows, pools, _V41_ROW_BYTES))
        return q, *stored, normal(heads).float(), integers(_POOL_ROWS, *case.shape[:2], keys)
    if case.activations:
        captured = case.activations.repeated(heads, queries, device)
        return tuple((x if case.heads_first else x.transpose(1, 2)).contiguous() for x in captured)
    qkv = [normal(case.batch, tokens, heads, dim) for tokens in (queries, keys, keys)]
    if case.inputs == "sharp":
        qkv[:2] = [x * _SHARPNESS for x in qkv[:2]]
    if case.inputs == "clustered":
        # Each run of 200 tokens is about one of 32 subjects, and attends mostly to that subject.
        subject = integers(32, keys // 200 + 1).repeat_interleave(200)[:keys]
        shared, values = normal(32, heads, dim)[subject], normal(32, heads, dim)[subject]
        qkv = [(x + part) * 0.5**0.5 for x, part in zip(qkv, (shared, shared, values), strict=True)]
    return tuple(x.transpose(1, 2).contiguous() if case.heads_first else x for x in qkv)
