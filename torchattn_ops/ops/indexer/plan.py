"""Plan the indexer's launches: for each run of queries, the scores and the levels of selection."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from torchattn_ops.common.tiles import Tiles
from torchattn_ops.core._compat.triton import interpreting
from torchattn_ops.core.arithmetic import alignment, cdiv, even_parts, power_of_two
from torchattn_ops.core.cache import built
from torchattn_ops.core.launch import Launch, assumptions, tiled_launch
from torchattn_ops.core.limits import limits
from torchattn_ops.core.plan import Buffer, Plan
from torchattn_ops.core.reports import warn_once
from torchattn_ops.core.strides import strides_of
from torchattn_ops.core.target import Target
from torchattn_ops.ops.indexer.keys import FP8_DTYPES
from torchattn_ops.ops.indexer.load import Form
from torchattn_ops.ops.indexer.score import indexer_score_kernel
from torchattn_ops.ops.indexer.select import ROW_ALIGNMENT, indexer_select_kernel
from torchattn_ops.ops.indexer.spec import IndexerCall
from torchattn_ops.ops.indexer.tiles import Chunk, score_channels, score_tiles, select_chunk

_ENCODINGS = {torch.uint8: "mxfp4", **{dtype: name for name, dtype in FP8_DTYPES.items()}}
_IN_TRITON = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e4m3fnuz: tl.float8e4b8,
}
_PROGRAMS_PER_UNIT = 8  # several waves, so that sequences of unequal lengths even out


class _ScoreVariant(NamedTuple):
    """All that `indexer_score_kernel` is compiled from."""

    target: Target
    q: Form
    keys: Form
    heads: int
    page_size: int | None  # None without a block table
    dtype: torch.dtype  # of the dot's operands
    tiles: Tiles
    given: tuple[str, ...]  # the names of the tensors
    assumptions: Hashable


class _SelectVariant(NamedTuple):
    """All that `indexer_select_kernel` is compiled from."""

    target: Target
    chunk: Chunk
    is_first_level: bool  # then its `columns_ptr` is None
    assumptions: Hashable


def _score_launch(variant: _ScoreVariant) -> Launch:
    constants = {
        "Q": variant.q,
        "KEYS": variant.keys,
        "DTYPE": _IN_TRITON[variant.dtype],
        "PAGE_SIZE": variant.page_size,
        "HEADS": variant.heads,
        "BLOCK_H": power_of_two(variant.heads),
    }
    return tiled_launch(indexer_score_kernel, variant.target, constants, variant.tiles)


def _select_launch(variant: _SelectVariant) -> Launch:
    size, most_kept, warps = variant.chunk
    return Launch(
        indexer_select_kernel, variant.target, {"CHUNK": size, "MOST_KEPT": most_kept}, warps=warps
    )


def _dot_dtype(q: torch.dtype, keys: torch.dtype, target: Target) -> torch.dtype:
    """The fastest dtype of the GPU's dots that holds both q and the keys exactly."""
    if q == keys == target.fp8 and not interpreting():  # the interpreter reads FP8's NaN as 480
        return q
    needed = {torch.bfloat16 if x == torch.uint8 else x for x in (q, keys)} - {*FP8_DTYPES.values()}
    if needed == {torch.float16, torch.bfloat16}:
        warn_once(
            "the indexer multiplies in fp32, which is slow, because neither fp16 nor bf16 holds "
            "both q and these keys; cast q to the keys' dtype, or for MXFP4 to bf16"
        )
    return torch.float32 if len(needed) > 1 else needed.pop() if needed else torch.float16


def _form(
    tensor: Tensor, strides: tuple[int, ...], dim: int, dtype: torch.dtype, shuffled: bool
) -> Form:
    """Describe q or the keys, for dots in `dtype`."""
    encoding = None if tensor.dtype == dtype else _ENCODINGS.get(tensor.dtype)
    is_aligned = (
        strides[2] == 1 and math.gcd(alignment(tensor), *strides[:2], tensor.shape[2], 4) == 4
    )
    return Form(dim, score_channels(dtype, dim), encoding, bool(encoding) and is_aligned, shuffled)


def _within(given: Buffer, whole: Tensor, view: Tensor) -> Buffer:
    """Describe a view of an input as a buffer."""
    offset = view.storage_offset() * view.itemsize - whole.storage_offset() * whole.itemsize
    return Buffer(given.base, view.dtype, int(offset), tuple(view.shape), view.stride())


class _Scoring:
    """The launches of `indexer_score_kernel` for a call, whose scores have `score_stride`."""

    def __init__(self, plan: Plan, call: IndexerCall, target: Target, score_stride: int) -> None:
        tensors, (values, scales) = call.named_tensors(), call.split_keys()
        given = dict(zip(tensors, plan.inputs, strict=True))
        (queries, heads, dim), table = call.q.shape, call.block_table
        dtype, length = _dot_dtype(call.q.dtype, values.dtype, target), queries // call.sequences()
        first = int(table is None)  # flat keys are one page, whose stride must not be compiled in
        strides: dict[str, Any] = {
            "q_strides": call.q.stride(),
            "key_strides": (0,) * first + values.stride()[first:],
            "weight_strides": call.weights.stride(),
            "start_stride": strides_of(1, call.starts)[0],
            "end_stride": call.ends.stride(0),
            "scale_strides": (0,) * first + strides_of(2, scales)[first:],
            "table_strides": strides_of(2, table),
            "score_stride": score_stride,
        }
        q = _form(call.q, call.q.stride(), dim, dtype, shuffled=False)
        keys = _form(values, strides["key_strides"], dim, dtype, call.shuffled)
        tiles = score_tiles(
            target, dtype, heads=heads, one_query=length == 1, is_encoded=bool(keys.encoding)
        )
        self.buffers = {name: given.get(name) for name in ("q", "weights", "starts", "ends")}
        self.buffers |= {
            "keys": _within(given["keys"], call.keys, values),
            "scales": given.get("key_scales"),
            "table": given.get("block_table"),
        }
        if scales is not None and call.key_scales is None:
            self.buffers["scales"] = _within(given["keys"], call.keys, scales)
        for name, to_decode in (("q", q.encoding), ("keys", keys.encoding)):
            if to_decode and (buffer := self.buffers[name]):
                self.buffers[name] = buffer._replace(dtype=torch.uint8)
        views = [x for x in (*tensors.values(), values, scales) if x is not None]
        assumed = assumptions(views, strides.values()), len(values) >= 2**31
        page_size = None if table is None else values.shape[1]
        variant = _ScoreVariant(
            target, q, keys, heads, page_size, dtype, tiles, tuple(tensors), assumed
        )
        self._plan, self._launch, self._length = plan, built(_score_launch, variant), length
        self.scalars = {**strides, "length": length, "width": call.width(), "pages": len(values)}
        self.tile_queries = tiles.rows // power_of_two(heads)
        self._sequence_tiles = cdiv(length, self.tile_queries)
        self.tiles = call.sequences() * self._sequence_tiles
        self._programs = _PROGRAMS_PER_UNIT * target.compute_units
        self._key_tiles = cdiv(call.width(), tiles.keys)

    def first_query(self, tile: int) -> int:
        sequence, within = divmod(tile, self._sequence_tiles)
        return sequence * self._length + within * self.tile_queries

    def add(self, tiles: range, scores: Buffer, first_query: int) -> None:
        """Score some tiles of queries into `scores`, whose first row is `first_query`'s."""
        splits = min(cdiv(self._programs, len(tiles)), self._key_tiles)
        scalars = {"last_tile": tiles[-1], "first_query": first_query, "splits": splits}
        buffers = self.buffers | {"scores": scores}
        self._plan.launch(self._launch, len(tiles) * splits, self.scalars | scalars, buffers)


def _plan_scores(plan: Plan, call: IndexerCall, target: Target) -> None:
    columns = call.capacity() if call.columns is None else call.columns
    scores = plan.output(torch.float32, (len(call.q), columns))
    if call.fill:
        plan.call(Tensor.fill_, scores, -math.inf)
    scoring = _Scoring(plan, call, target, columns)
    for tiles in even_parts(scoring.tiles, limits.programs):
        scoring.add(tiles, scores, 0)


def _plan_indices(plan: Plan, call: IndexerCall, target: Target, topk: int) -> None:
    chunk = select_chunk(target, topk, call.width())
    widths = [call.width()]  # the candidates of each level
    while widths[-1] > chunk.size:
        widths.append(cdiv(widths[-1], chunk.size) * topk)
    units = [cdiv(width, ROW_ALIGNMENT) for width in (*widths, 0)]
    scoring = _Scoring(plan, call, target, units[0] * ROW_ALIGNMENT)
    most_rows = min(limits.indexer_scores // (units[0] * ROW_ALIGNMENT), limits.programs)
    parts = even_parts(scoring.tiles, max(most_rows // scoring.tile_queries, 1))
    rows = min(len(parts[0]) * scoring.tile_queries, len(call.q))

    out = plan.output(torch.int32, (len(call.q), topk))
    scores = plan.scratch(torch.float32, rows * units[0] * ROW_ALIGNMENT)
    levels: list[list[Buffer | None]] = [[scores._replace(dtype=torch.int32), None]]
    for size in units[1:]:  # the last level keeps nothing, but shares the others' kernel
        kept = rows * size * ROW_ALIGNMENT or 1
        levels.append([plan.scratch(torch.int32, kept) for _ in ("scores", "columns")])
    bounds = [x for x in (call.starts, call.ends) if x is not None]
    assumed = assumptions(bounds, [x.stride(0) for x in bounds])
    for tiles in parts:
        first, end = scoring.first_query(tiles.start), scoring.first_query(tiles.stop)
        scoring.add(tiles, scores, first)
        for level, width in enumerate(widths):
            launch = built(_select_launch, _SelectVariant(target, chunk, level == 0, assumed))
            chunks = cdiv(width, chunk.size)
            scalars = {
                "row_units": units[level],
                "kept_units": units[level + 1],
                "first_query": first,
                "chunks": chunks,
                "level": level,
                "topk": topk,
            }
            names = "scores", "columns", "kept_scores", "kept_columns", "out"
            buffers = dict(zip(names, (*levels[level], *levels[level + 1], out), strict=True))
            programs = (end - first) * chunks
            plan.launch(launch, programs, scoring.scalars | scalars, scoring.buffers | buffers)


def plan_indexer(call: IndexerCall, target: Target) -> Plan:
    plan = Plan(call.op, call.tensors(), target)
    if call.topk is None:
        _plan_scores(plan, call, target)
    else:
        _plan_indices(plan, call, target, call.topk)
    return plan
