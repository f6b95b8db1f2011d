"""Plan and launch sol: prepare, select, attend."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ....cache import built
from ....calls import SOL_BLOCK, SolCall
from ....imports import load
from ....target import Target
from ..arithmetic import cdiv, even_parts
from ..attention import attention_launch
from ..launch import Bound, Values
from ..limits import limits
from ..prepare.plan import Preparation, PrepareKernels
from ..problem import Problem, Variant
from .portable import sol_kernel
from .selection import Selection, SelectKernels, list_width, rule_scalars


class _Kernels:
    """The launches for one variant."""

    def __init__(self, variant: Variant) -> None:
        kernel = (
            load("backends.triton.sparse.sm90").sol_hopper_kernel if variant.sm90 else sol_kernel
        )
        self.attend, form = attention_launch(variant, kernel, {}, shared_queries=SOL_BLOCK)
        self.prepare = PrepareKernels(variant, form, block_means=True)
        self.select = SelectKernels(variant, form.pad)


class _Pass:
    """Those launches for some KV heads of one problem."""

    def __init__(
        self, kernels: _Kernels, problem: Problem, heads: range, parts: Sequence[range]
    ) -> None:
        self._problem, self._quantised = problem, kernels.prepare.form.quantised
        self._prepare = Preparation(kernels.prepare, problem, heads)
        of_parts = [
            {**self._prepare.scalars, "first_row": part.start, "row_count": len(part)}
            for part in parts
        ]
        self._select = Selection(kernels.select, problem, len(heads), of_parts)

        def attend(scalars: Values) -> Bound:
            queries = len(heads) * problem.group * scalars["row_count"] * SOL_BLOCK
            return kernels.attend.bind(scalars, lambda rows: queries // rows, (problem.keys,))

        self._attend = [*map(attend, of_parts)]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None) -> Tensor:
        operands = self._prepare(q, k, v)
        means = operands.means
        assert means is not None
        moments = self._select.moments(means)
        if out is None:  # allocated while the GPU is already busy
            out = self._problem.new_output(q)
        k_means = v_means = means_centre = None
        if not self._quantised:  # centred, or 16 bits would not hold K's means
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
    """The passes for calls of one signature."""

    def __init__(self, call: SolCall, target: Target, sm90: bool) -> None:
        problem = Problem(call)
        problem.scalars.update(rule_scalars(call))
        variant = problem.variant(call, target, sm90, exact_variance=call.thresh_type == "exact")
        kernels = built(_Kernels, variant)
        blocks, width = cdiv(problem.keys, SOL_BLOCK), list_width(problem.keys)
        parts = even_parts(blocks, limits.list_rows)
        means_bytes = (blocks * (problem.group + 2) * 4 + width * 3) * kernels.prepare.form.width
        list_bytes = problem.group * len(parts[0]) * width * 8
        passes = kernels.prepare.head_passes(problem, means_bytes + list_bytes)
        self._passes = [_Pass(kernels, problem, heads, parts) for heads in passes]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = None
        for run in self._passes:
            out = run(q, k, v, out)
        assert out is not None
        return out
