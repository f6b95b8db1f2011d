"""Plan and launch sol: prepare, select, attend."""

from __future__ import annotations

from torch import Tensor

from ....cache import built
from ....calls import SOL_BLOCK, SolCall
from ....imports import load
from ....target import Target
from ..arithmetic import cdiv, even_parts
from ..attention import attention_launch
from ..launch import Values
from ..limits import limits
from ..prepare.plan import Preparation
from ..problem import Problem, Variant
from .portable import sol_kernel
from .selection import Selection, list_width


class _Kernels:
    """The launches for one variant."""

    def __init__(self, variant: Variant) -> None:
        kernel = (
            load("backends.triton.sparse.sm90").sol_hopper_kernel if variant.sm90 else sol_kernel
        )
        self.attend, form = attention_launch(variant, kernel, {}, shared_queries=SOL_BLOCK)
        self.prepare = Preparation(variant, form, block_means=True)
        self.select, self.form = Selection(variant, form.pad), form


def _programs(scalars: Values, rows: int) -> int:
    return scalars["head_count"] * scalars["group"] * scalars["row_count"] * SOL_BLOCK // rows


class Plan:
    """Those launches, and the scalars that calls of one signature give them."""

    def __init__(self, call: SolCall, target: Target, sm90: bool) -> None:
        exact_variance = call.thresh_type == "exact"
        self._problem = problem = Problem(call, target, sm90, exact_variance=exact_variance)
        sink_first, sink_end = call.sink_blocks()
        problem.scalars.update(
            smooth_k=1, tau=call.tau, sink_first=sink_first, sink_end=sink_end,
            sink_queries=int(call.exact_sink_queries),
        )  # fmt: skip
        self._kernels = kernels = built(_Kernels, problem.variant)
        blocks, width = cdiv(problem.keys, SOL_BLOCK), list_width(problem.keys)
        self._parts = even_parts(blocks, limits.list_rows)  # each has a list in its turn
        means_bytes = (blocks * (problem.group + 2) * 4 + width * 3) * kernels.form.width
        list_bytes = problem.group * len(self._parts[0]) * width * 8
        self._passes = kernels.prepare.passes(problem, means_bytes + list_bytes)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = None
        for scalars in self._passes:
            out = self._run_pass(scalars, q, k, v, out)
        assert out is not None
        return out

    def _run_pass(
        self, scalars: Values, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None
    ) -> Tensor:
        kernels = self._kernels
        operands = kernels.prepare(scalars, q, k, v)
        means = operands.means
        assert means is not None
        moments = kernels.select.moments(scalars, means)
        if out is None:  # allocated while the GPU is already busy
            out = self._problem.new_output(q)
        k_means = v_means = means_centre = None
        if not kernels.form.quantised:  # centred, or 16 bits would not hold K's means
            means_centre = moments.centre
            heads, channels = means_centre.shape
            k_means = (means.k.view(heads, -1, channels) - means_centre[:, None]).to(q.dtype)
            v_means = means.v.to(q.dtype)
        for part in self._parts:
            of_part = {**scalars, "first_row": part.start, "row_count": len(part)}
            blocks = kernels.select(of_part, means, moments)
            kernels.attend(
                _programs, of_part, q=q, k=operands.k, v=operands.v,
                tile_scales=operands.tile_scales, calibration=operands.calibration,
                k_means=k_means, v_means=v_means, means_centre=means_centre,
                indices=blocks.indices, counts=blocks.counts, cut_counts=blocks.cut_counts,
                summary_bias=blocks.summary_bias, out=out,
            )  # fmt: skip
            del blocks  # the next part takes its memory
        return out
