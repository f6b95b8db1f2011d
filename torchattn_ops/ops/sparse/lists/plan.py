"""Plan the launches that make a `BlockList`: from Sol's scores, or from the caller's lists."""

from __future__ import annotations

from typing import NamedTuple

import torch

from torchattn_ops.common.formats import Format
from torchattn_ops.common.problem import Variant
from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.common.quantise.plan import BlockMeans
from torchattn_ops.core.arithmetic import cdiv
from torchattn_ops.core.launch import Launch, Values
from torchattn_ops.core.plan import Buffer, Plan
from torchattn_ops.ops.sparse.lists.given import convert_kernel, seen_kernel
from torchattn_ops.ops.sparse.lists.score import SCORE_TILE, SLICE, moments_kernel, score_kernel
from torchattn_ops.ops.sparse.lists.select import select_kernel
from torchattn_ops.ops.sparse.lists.transpose import list_marked_kernel, mark_kernel
from torchattn_ops.ops.sparse.program import BlockList


class Moments(NamedTuple):
    """The mean and variance of K's block means: fp32 [KV heads of the pass, block_d]."""

    centre: Buffer
    variance: Buffer
    # The means in q's dtype, for precision "full". K's are centred, or 16 bits would not hold them.
    plain_k: Buffer | None
    plain_v: Buffer | None


def list_width(keys: int) -> int:
    """Return the length of a list's row for `keys` keys; the host's `program.list_width`."""
    return cdiv(keys, SOL_BLOCK * SOL_BLOCK) * SOL_BLOCK


def list_rows(scalars: Values) -> int:
    """Count a list's rows: `row_count` query blocks for each query head of the pass."""
    return scalars["head_count"] * scalars["group"] * scalars["row_count"]


def new_list(plan: Plan, scalars: Values, summary_bias: Buffer | None) -> BlockList:
    rows = list_rows(scalars)
    indices = plan.scratch(torch.int32, rows * list_width(scalars["keys"]))
    counts, weighted_counts = plan.scratch(torch.int32, rows), plan.scratch(torch.int32, rows)
    return BlockList(indices, counts, weighted_counts, summary_bias)


def new_scores(plan: Plan, scalars: Values) -> Buffer:
    return plan.scratch(torch.float32, list_rows(scalars) * list_width(scalars["keys"]))


class Selection:
    """The launches that make block lists, for one variant. Each method adds one to a plan."""

    def __init__(self, variant: Variant, form: Format) -> None:
        assert variant.pattern is not None
        target, pattern, self._block_d = variant.target, variant.pattern, form.block_d
        attends = variant.op != "sol_blocks"
        self._plain_dtype = variant.dtype if pattern.summaries and attends else None
        warps, chunk = (8, 16) if target.vendor == "amd" else (4, 32)
        constants = {
            "BLOCK_D": form.block_d,
            "BLOCK_DV": form.block_dv,
            "CHUNK": chunk,
            "RULE": pattern.rule,
            "BY_ROWS": pattern.by_rows,
            "SUMMARIES": pattern.summaries,
            "MASKED": pattern.masked,
            "DOWN": pattern.block_size[0] // SOL_BLOCK,
            "ACROSS": pattern.block_size[1] // SOL_BLOCK,
        }
        self._take_moments = Launch(moments_kernel, target, constants, warps=4)
        self._score = Launch(score_kernel, target, constants, warps=warps)
        self._select = Launch(select_kernel, target, constants, warps=1)
        self._mark_seen = Launch(seen_kernel, target, constants, warps=1)
        self._convert = Launch(convert_kernel, target, constants, warps=1)
        self._mark = Launch(mark_kernel, target, constants, warps=1)
        self._list_marked = Launch(list_marked_kernel, target, constants, warps=1)

    def moments(
        self, plan: Plan, scalars: Values, means: BlockMeans, kinds: Buffer | None
    ) -> Moments:
        channels = scalars["head_count"] * self._block_d
        plain_k = plain_v = None
        if dtype := self._plain_dtype:
            plain_k, plain_v = (plan.scratch(dtype, *x.layout()[0]) for x in (means.k, means.v))
        centre, variance = (plan.scratch(torch.float32, channels) for _ in range(2))
        moments = Moments(centre, variance, plain_k, plain_v)
        given = {"k_means": means.k, "v_means": means.v, "kinds": kinds, **moments._asdict()}
        plan.launch(self._take_moments, channels // SLICE.value, scalars, given)
        return moments

    def score(
        self, plan: Plan, scalars: Values, means: BlockMeans, moments: Moments, scores: Buffer
    ) -> None:
        heads, tile = scalars["head_count"] * scalars["group"], SCORE_TILE.value
        programs = heads * cdiv(scalars["row_count"], tile) * list_width(scalars["keys"]) // tile
        given = {"q_means": means.q, "k_means": means.k, "centre": moments.centre}
        plan.launch(self._score, programs, scalars, {**given, "scores": scores})

    def select(self, plan: Plan, scalars: Values, into: BlockList, **given: Buffer | None) -> None:
        plan.launch(self._select, list_rows(scalars), scalars, {**given, **into._asdict()})

    def seen(self, plan: Plan, scalars: Values, **given: Buffer | None) -> Buffer:
        """Return for each key block of the pass whether any of the caller's rows lists it."""
        heads = scalars["head_count"]
        seen = plan.scratch(torch.int32, heads * scalars["blocks"])
        plan.call(torch.Tensor.zero_, seen)
        programs = heads * scalars["group"] * scalars["given_rows"]
        plan.launch(self._mark_seen, programs, scalars, {**given, "seen": seen})
        return seen

    def convert(self, plan: Plan, scalars: Values, into: BlockList, **given: Buffer | None) -> None:
        rows = list_rows(scalars)
        listed = plan.scratch(torch.int8, rows * list_width(scalars["keys"]))
        plan.call(torch.Tensor.zero_, listed)
        plan.launch(self._convert, rows, scalars, {**given, "listed": listed, **into._asdict()})

    def transpose(self, plan: Plan, scalars: Values, listed: BlockList) -> BlockList:
        """Return a list with a row for each query head and key block, of its query blocks."""
        swapped = {**scalars, "row_count": scalars["blocks"], "keys": scalars["query_count"]}
        into, rows = new_list(plan, swapped, None), list_rows(swapped)
        marks = plan.scratch(torch.int8, rows * scalars["row_count"])
        plan.call(torch.Tensor.zero_, marks)
        plan.launch(self._mark, list_rows(scalars), scalars, {**listed._asdict(), "marks": marks})
        plan.launch(self._list_marked, rows, scalars, {**into._asdict(), "marks": marks})
        return into
