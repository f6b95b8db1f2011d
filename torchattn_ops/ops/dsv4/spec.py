"""A call of sparse_dsv4 or write_fp8_pages: its checks, its result, and what can serve it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchattn_ops.common.options import check_sink
from torchattn_ops.common.tiles import Offer
from torchattn_ops.core._compat.tracing import certainly
from torchattn_ops.core.arithmetic import cdiv, power_of_two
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
from torchattn_ops.ops.dsv4.pages import (
    DESCRIPTION,
    DIM,
    FP8_FORMATS,
    ROW_FORMATS,
    PoolForm,
    check_fp8_pages,
    describe_pool,
    is_aligned,
    is_fp8,
)
from torchattn_ops.ops.dsv4.tiles import dsv4_has_few_queries, dsv4_tiles

if TYPE_CHECKING:
    from torchattn_ops.core.plan import Plan
    from torchattn_ops.core.sm90_check import Random

_FORMATS = (*FP8_FORMATS, "fnuz,ocp", "ocp,fnuz")  # of both pools, or of each
_MOST_RAGGED = 2**29  # so that the kernels count both lists' columns in 32 bits


def _check_pool(name: str, pool: Tensor, q: Tensor, fp8_format: str, interleaved: bool) -> None:
    d = q.shape[3]
    if pool.dtype.itemsize == 1:
        check_fp8_pages(name, pool, fp8_format, interleaved)
        check_tensor(name, pool, "", pool.ndim, (torch.uint8,), q)
        if certainly(d != DIM):
            raise ArgumentError(f"q must have d = {DIM} to read {name}, got {d}. {DESCRIPTION}.")
        return
    if pool.ndim not in (2, 3):
        raise ArgumentError(
            f"{name} must be [rows, d] or [pages, page_size, d], got shape {tuple(pool.shape)}"
        )
    if certainly(pool.shape[-1] != d):
        has_bytes = any(certainly(pool.shape[-1] == width) for width in ROW_FORMATS)
        hint = f". {DESCRIPTION}." * has_bytes
        raise ArgumentError(f"{name} must have q's d = {d}, got shape {tuple(pool.shape)}{hint}")
    check_tensor(name, pool, "", pool.ndim, (q.dtype,), q)


def _check_by_query(name: str, tensor: Tensor | None, form: str, rank: int, q: Tensor) -> None:
    if tensor is None:
        return
    check_tensor(name, tensor, form, rank, INDEX_DTYPES, q)
    b, m = q.shape[:2]
    if certainly((tensor.shape[0] != b) | (tensor.shape[1] != m)):
        raise ArgumentError(
            f"{name} must start with q's [b, m] = {(b, m)}, got shape {tuple(tensor.shape)}"
        )
    if rank == 3 and certainly((b * m > MAX_TOKENS) | (tensor.shape[2] > MAX_TOKENS)):
        raise ArgumentError(
            f"{name} is limited to at most {MAX_TOKENS} queries and as many columns, "
            f"got shape {tuple(tensor.shape)}; split the call"
        )


def _check_list(
    pool: str,
    name: str,
    slots: Tensor | None,
    counts: Tensor | None,
    indptr: Tensor | None,
    q: Tensor,
) -> None:
    """Check the slots of the pool "window" or "cmp", with their counts or offsets."""
    if indptr is None:
        _check_by_query(name, slots, f"[b, m, columns], or 1-D with {pool}_indptr", 3, q)
        _check_by_query(f"{pool}_counts", counts, "[b, m]", 2, q)
        return
    if slots is None:
        raise ArgumentError(f"{pool}_indptr has offsets into {name}, so pass that too")
    if counts is not None:
        raise ArgumentError(f"{pool}_indptr already counts the columns, so leave {pool}_counts out")
    check_tensor(name, slots, f"as {pool}_indptr is given", 1, INDEX_DTYPES, q)
    check_tensor(f"{pool}_indptr", indptr, "[b * m + 1]", 1, INDEX_DTYPES, q)
    queries = q.shape[0] * q.shape[1]
    if certainly(indptr.shape[0] != queries + 1):
        raise ArgumentError(
            f"{pool}_indptr must have b * m + 1 = {queries + 1} offsets, got {indptr.shape[0]}"
        )
    if certainly((queries > MAX_TOKENS) | (slots.shape[0] > _MOST_RAGGED)):
        raise ArgumentError(
            f"a ragged {name} is limited to {MAX_TOKENS} queries and {_MOST_RAGGED} slots, "
            f"got {queries} and {slots.shape[0]}; split the call"
        )


@dataclass(kw_only=True)
class Dsv4Call(Call):
    """A call of sparse_dsv4, sparse_dsv4_with_lse, or the form with FlashMLA's results."""

    q: Tensor
    window_pool: Tensor
    cmp_pool: Tensor
    attn_sink: Tensor | None
    topk_idxs: Tensor
    n_window: int
    softmax_scale: float  # `check` replaces None with the default
    cmp_counts: Tensor | None
    cmp_idxs: Tensor | None
    window_counts: Tensor | None
    window_indptr: Tensor | None
    cmp_indptr: Tensor | None
    fp8_format: str
    interleaved: bool

    @property
    def window_format(self) -> str:
        return self.fp8_format.split(",")[0]

    @property
    def cmp_format(self) -> str:
        return self.fp8_format.split(",")[-1]

    @property
    def statistics(self) -> tuple[str, ...]:
        """The results after the output: none, "lse", or as FlashMLA has them, "lse" and "peak".

        "peak" is a row's highest logit. Beside it, the LSE of a query without columns is +inf.
        """
        return self.spec.results[1:]

    def check(self) -> None:
        q = self.q
        check_choice("backend", self.backend, BACKEND_CHOICES)
        check_choice("fp8_format", self.fp8_format, _FORMATS)
        check_tensor("q", q, "[b, m, h, d]", 4, FLOAT_DTYPES, q)
        _, _, h, d = q.shape
        _check_pool("window_pool", self.window_pool, q, self.window_format, self.interleaved)
        _check_pool("cmp_pool", self.cmp_pool, q, self.cmp_format, self.interleaved)
        check_sink(self.attn_sink, q, h)
        _check_list(
            "window", "topk_idxs", self.topk_idxs, self.window_counts, self.window_indptr, q
        )
        _check_list("cmp", "cmp_idxs", self.cmp_idxs, self.cmp_counts, self.cmp_indptr, q)
        topk, n_window = self.topk_idxs.shape[-1], self.n_window
        if certainly((n_window < 0) | (n_window > topk)):
            raise ArgumentError(
                f"n_window must be between 0 and the {topk} columns of topk_idxs, got {n_window}"
            )
        for name in ("cmp_idxs", "window_indptr"):
            if getattr(self, name) is not None and certainly(n_window != topk):
                raise ArgumentError(
                    f"with {name}, all {topk} columns of topk_idxs are the window's, so n_window "
                    f"must be {topk}, got {n_window}"
                )
        if self.window_indptr is not None and self.cmp_idxs is None and self.cmp_counts is not None:
            raise ArgumentError("with window_indptr, cmp_counts needs the cmp_idxs that it counts")
        self.softmax_scale = checked_scale("softmax_scale", self.softmax_scale, d)

    def cmp_columns(self) -> tuple[Tensor, int]:
        """The tensor that has the slots of `cmp_pool`, and the column at which they start."""
        return (self.topk_idxs, self.n_window) if self.cmp_idxs is None else (self.cmp_idxs, 0)

    def widths(self) -> tuple[int, int]:
        """The slots that a query has in each pool; in a ragged list, the mean, rounded up."""
        slots, first = self.cmp_columns()
        queries = max(math.prod(self.q.shape[:2]), 1)
        return (
            cdiv(self.n_window, 1 if self.window_indptr is None else queries),
            cdiv(slots.shape[-1] - first, 1 if self.cmp_indptr is None else queries),
        )

    def columns(self) -> int:
        return sum(self.widths())

    def forms(self) -> tuple[PoolForm, PoolForm]:
        window, _ = describe_pool(self.window_pool, self.window_format, self.interleaved)
        cmp, _ = describe_pool(self.cmp_pool, self.cmp_format, self.interleaved)
        return window, cmp

    def has_fp8_pool(self) -> bool:
        return is_fp8(self.window_pool) or is_fp8(self.cmp_pool)

    def has_standard_rows(self) -> bool:
        """Whether q and the pools have 512 contiguous, aligned channels."""
        tensors = (self.q, self.window_pool, self.cmp_pool)
        return self.q.shape[3] == DIM and all(map(is_aligned, tensors))

    def new_output(self) -> Tensor:
        return output_like(self.q, self.q.shape[-1])

    def new_statistics(self) -> dict[str, Tensor]:
        shape = self.q.shape[:3]
        return {name: self.q.new_empty(shape, dtype=torch.float32) for name in self.statistics}

    def new_result(self) -> Result:
        out = self.new_output()
        return (out, *self.new_statistics().values()) if self.statistics else out

    def is_empty(self) -> bool:
        return self.q.numel() == 0 or self.columns() == 0

    def empty_lse(self) -> float:
        """The LSE of a query that has no live column."""
        return math.inf if "peak" in self.statistics else -math.inf

    def empty_result(self) -> Result:
        out, statistics = self.new_output().zero_(), self.new_statistics()
        for name, tensor in statistics.items():
            tensor.fill_(self.empty_lse() if name == "lse" else -math.inf)
        return (out, *statistics.values()) if statistics else out

    def kind(self) -> Hashable:
        ragged = self.window_indptr is not None, self.cmp_indptr is not None
        return self.q.dtype, self.q.shape[-2:], *self.forms(), ragged, self.softmax_scale < 0

    def run_in_torch(self, target: Target) -> Result:
        from torchattn_ops.ops.dsv4.torch import sparse_dsv4

        return sparse_dsv4(self)

    def kernel_plan(self, target: Target, sm90: bool) -> Plan:
        from torchattn_ops.ops.dsv4.plan import plan_dsv4

        return plan_dsv4(self, target, sm90)

    def sm90_refusal(self, target: Target) -> str | None:
        if self.q.dtype == torch.float32 or not self.has_standard_rows():
            return "they need 16-bit q, and 512 contiguous channels at strides aligned to 16"
        if is_fp8(self.window_pool) != is_fp8(self.cmp_pool):
            return "they need both pools to be quantised, or neither"
        if self.has_fp8_pool() and self.fp8_format != "ocp":
            return "they read FP8 pages only in the format 'ocp'"
        if dsv4_has_few_queries(target, math.prod(self.q.shape[:2])):
            return "so few queries are faster on the portable kernel"
        return None

    def samples(self, target: Target, random: Random) -> Iterator[Dsv4Call]:
        from torchattn_ops.ops.dsv4.torch_rows import write_rows

        def pool(like: Tensor) -> Tensor:
            rows = random.normal(20, 12, DIM)[:, :10]
            if not is_fp8(like):
                return rows if describe_pool(like)[0].paged else rows.flatten(0, 1)
            pages = like.new_empty(20, 12, like.shape[-1])[:, :10]
            pages = (
                pages if describe_pool(like, "ocp", self.interleaved)[0].paged else pages.clone()
            )
            write_rows(pages, rows, torch.arange(200, device=like.device), "ocp", self.interleaved)
            return pages

        heads, integers = self.q.shape[2], random.integers
        scale = math.copysign(DIM**-0.5, self.softmax_scale)
        for queries in (3, 2 * target.compute_units + 1):  # with the columns split, and without
            drawn = {
                "q": random.normal(1, queries, heads, DIM),
                "window_pool": pool(self.window_pool),
                "cmp_pool": pool(self.cmp_pool),
                "attn_sink": random.normal(heads),
                "topk_idxs": integers(-9, 210, 1, queries, 300 if self.cmp_idxs is None else 70),
                "cmp_idxs": integers(-9, 210, 1, queries, 230),
                "cmp_counts": integers(99, 231, 1, queries),
                "window_counts": integers(0, 71, 1, queries),
            }
            for name, indptr in (("topk_idxs", "window_indptr"), ("cmp_idxs", "cmp_indptr")):
                if getattr(self, indptr) is not None:
                    drawn[name] = drawn[name].flatten()
                    drawn[indptr] = integers(0, len(drawn[name]), queries + 1).sort().values
            n_window = 70 if self.window_indptr is None else len(drawn["topk_idxs"])
            given: dict[str, Any] = {
                name: drawn[name].to(tensor.dtype) for name, tensor in self.named_tensors().items()
            }
            yield dataclasses.replace(self, **given, n_window=n_window, softmax_scale=scale)

    def tuning_key(self, target: Target) -> tuple[str, int]:
        name = f"sparse_dsv4 d{self.q.shape[-1]}" + " fp8" * self.has_fp8_pool()
        return name, self.q.numel() * self.columns()

    def tile_offer(self, target: Target) -> Offer:
        batch, length, heads, dim = self.q.shape
        dtype, queries, fp8 = self.q.dtype, batch * length, self.has_fp8_pool()
        standard = target.family == "hopper" and self.has_standard_rows()
        few = dsv4_has_few_queries(target, queries)
        choices = dsv4_tiles(
            target, dtype, dim=dim, heads=heads, few_queries=few, standard=standard, fp8=fp8
        )
        phase = "few" if few else "decode" if queries <= target.compute_units else "prefill"
        kind = f"sparse_dsv4 d{dim} h{min(power_of_two(heads), 64)} {phase}"
        kind += " fp32" * (dtype == torch.float32) + " fp8" * fp8
        return Offer(kind + " strided" * (target.family == "hopper" and not standard), choices)


@dataclass(kw_only=True)
class WritePagesCall(Call):
    pages: Tensor
    rows: Tensor
    slots: Tensor
    fp8_format: str
    interleaved: bool

    def check(self) -> None:
        pages, rows, slots = self.pages, self.rows, self.slots
        check_choice("backend", self.backend, BACKEND_CHOICES)
        check_choice("fp8_format", self.fp8_format, tuple(FP8_FORMATS))
        check_fp8_pages("pages", pages, self.fp8_format, self.interleaved)
        page_bytes = math.prod(pages.shape[1:])
        if certainly((pages.shape[0] > 1) & (pages.stride(0) < page_bytes)):
            raise ArgumentError(
                f"pages overlap, so a write to one would change another: their stride is "
                f"{pages.stride(0)}, and must be at least their {page_bytes} bytes"
            )
        for name, tensor, dtypes in (("rows", rows, FLOAT_DTYPES), ("slots", slots, INDEX_DTYPES)):
            check_tensor(name, tensor, "", tensor.ndim, dtypes, tensor)
            if tensor.device != pages.device:
                raise ArgumentError(
                    f"{name} is on device {tensor.device} but pages is on {pages.device}; "
                    "move them to one device"
                )
        wanted = (*slots.shape, DIM)
        if rows.ndim != len(wanted) or any(
            certainly(a != b) for a, b in zip(rows.shape, wanted, strict=True)
        ):
            raise ArgumentError(
                f"rows must have {DIM} channels for each of the slots, that is shape {wanted}, "
                f"got {tuple(rows.shape)}"
            )

    def new_result(self) -> Result:
        return ()

    empty_result = new_result

    def is_empty(self) -> bool:
        return self.pages.numel() == 0 or self.slots.numel() == 0

    def kind(self) -> Hashable:
        return self.rows.dtype, describe_pool(self.pages, self.fp8_format, self.interleaved)[0]

    def run_in_torch(self, target: Target) -> Result:
        from torchattn_ops.ops.dsv4.torch_rows import write_rows

        write_rows(self.pages, self.rows, self.slots, self.fp8_format, self.interleaved)
        return ()

    def kernel_plan(self, target: Target, sm90: bool) -> Plan:
        from torchattn_ops.ops.dsv4.plan import plan_write_pages

        return plan_write_pages(self, target)
