"""Plan and launch sol: prepare, select, attend."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from ....calls import SOL_BLOCK, SolCall
from ....imports import load
from ....target import Target
from ..arithmetic import cdiv, even_parts
from ..limits import limits
from ..prepare.plan import Preparation, head_passes
from ..problem import Problem
from .portable import sol_kernel
from .selection import Selection, list_width


class _Pass:
    """The launches for some KV heads."""

    def __init__(
        self, call: SolCall, problem: Problem, heads: range, parts: Sequence[range], sm90: bool
    ) -> None:
        self._problem = problem
        self._prepare = Preparation(problem, heads, block_means=True)
        self._select = Selection(call, problem, self._prepare.scalars, len(heads), parts)

        def attend(part: range) -> Callable[..., None]:
            def programs(rows: int) -> int:
                return len(heads) * problem.group * len(part) * (SOL_BLOCK // rows)

            scalars = {**self._prepare.scalars, "first_row": part.start, "row_count": len(part)}
            if sm90:
                kernel = load("backends.triton.sparse.sm90").sol_hopper_kernel
                return problem.sm90_launch(kernel, scalars, programs)
            return problem.portable_launch(sol_kernel, scalars, programs)

        self._attend = [attend(part) for part in parts]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None) -> Tensor:
        operands = self._prepare(q, k, v)
        means = operands.means
        assert means is not None
        moments = self._select.moments(means)
        if out is None:  # allocated while the GPU is already busy
            out = self._problem.new_output(q)
        k_means = v_means = means_centre = None
        if not self._problem.form.quantised:  # centred, or 16 bits would not hold K's means
            means_centre = moments.centre
            heads, channels = means_centre.shape
            k_means = (means.k.view(heads, -1, channels) - means_centre[:, None]).to(q.dtype)
            v_means = means.v.to(q.dtype)
        for blocks, attend in zip(self._select.lists(means, moments), self._attend, strict=True):
            attend(
                q=q, k=operands.k, v=operands.v, tile_scales=operands.tile_scales,
                calibration=operands.calibration, k_means=k_means, v_means=v_means,
                means_centre=means_centre, indices=blocks.indices, whole_counts=blocks.whole_counts,
                counts=blocks.counts, summary_bias=blocks.summary_bias, out=out,
            )  # fmt: skip
        return out


class Plan:
    """The launches for calls of one signature."""

    def __init__(self, call: SolCall, target: Target, sm90: bool) -> None:
        problem = Problem(call, target, sm90=sm90, shared_queries=SOL_BLOCK)
        blocks, width = cdiv(problem.keys, SOL_BLOCK), list_width(problem.keys)
        parts = even_parts(blocks, limits.list_rows)
        means_bytes = (blocks * (problem.group + 2) * 4 + width * 3) * problem.form.width
        list_bytes = problem.group * len(parts[0]) * width * 8
        passes = head_passes(problem, means_bytes + list_bytes)
        self._passes = [_Pass(call, problem, heads, parts, sm90) for heads in passes]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = None
        for run in self._passes:
            out = run(q, k, v, out)
        assert out is not None
        return out
