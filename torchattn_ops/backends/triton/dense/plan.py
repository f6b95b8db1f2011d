"""Plan and launch sage, sage_with_lse and sage_varlen."""

from __future__ import annotations

import torch
from torch import Tensor

from ....cache import built
from ....calls import Result, SageCall
from ....imports import load
from ....target import Target
from ...masks import live_keys
from ..attention import attention_launch
from ..device.rows import Strides
from ..launch import Bound
from ..prepare.plan import Preparation, PrepareKernels
from ..problem import Problem, Variant
from .portable import sage_kernel


def _mask_strides(mask: Tensor) -> Strides:
    """Zero in each dimension that broadcasts."""
    given = [0 if size == 1 else n for size, n in zip(mask.shape, mask.stride(), strict=True)]
    return Strides(*[0] * (4 - len(given)), *given)


class _Kernels:
    """The launches for one variant."""

    def __init__(self, variant: Variant) -> None:
        kernel = (
            load("backends.triton.dense.sm90").sage_hopper_kernel if variant.sm90 else sage_kernel
        )
        constants = {"CAUSAL": variant.causal, "KEY_MASK": variant.key_mask}
        self.attend, form = attention_launch(variant, kernel, constants, shared_queries=128)
        self.prepare = PrepareKernels(variant, form, block_means=False)


class Plan:
    """Those launches, bound to the sizes of calls of one signature."""

    def __init__(self, call: SageCall, target: Target, sm90: bool) -> None:
        self._masked, self._causal = call.mask is not None, call.is_causal
        self._with_lse = call.with_lse
        sequences = None if call.cu_seqlens is None else call.cu_seqlens[0].shape[0] - 1
        mask_strides = None if call.mask is None else _mask_strides(call.mask)
        self._problem = problem = Problem(call, sequences, mask_strides)
        variant = problem.variant(
            call, target, sm90, causal=self._causal, masked=self._masked,
            key_mask=mask_strides is None or mask_strides.token == 0,
        )  # fmt: skip
        kernels = built(_Kernels, variant)

        def plan_pass(heads: range) -> tuple[Preparation, Bound]:
            def programs(rows: int) -> int:
                return len(heads) * problem.group * problem.slots(problem.queries, rows)

            prepare = Preparation(kernels.prepare, problem, heads, smooth_k=call.smooth_k)
            sizes = (problem.queries, problem.keys)
            return prepare, kernels.attend.bind(prepare.scalars, programs, sizes)

        form, second_copy_bytes = kernels.prepare.form, 0
        if self._causal and form.quantised:
            second_copy_bytes = problem.slots(problem.keys, form.tile) * form.tile * form.pad
        self._passes = [*map(plan_pass, kernels.prepare.head_passes(problem, second_copy_bytes))]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Result:
        problem = self._problem
        mask = live = cu_q = cu_k = out = lse = None
        if self._masked:
            (mask,) = others
            live = live_keys(mask, problem.batch, problem.kv_heads, problem.keys, self._causal)
            live = live.contiguous().view(torch.uint8)
            mask = mask.view(torch.uint8) if mask.dtype == torch.bool else mask
        elif problem.packed:  # the kernels search the bounds, so they must never decrease
            cu_q, cu_k = (bounds.cummax(0).values for bounds in others)
        for prepare, attend in self._passes:
            operands = prepare(q, k, v, live=live, cu_q=cu_q, cu_k=cu_k)
            if out is None:  # allocated while the GPU is already busy
                out = problem.new_output(q)
                if problem.packed:  # some rows may belong to no sequence
                    out.zero_()
                if self._with_lse:
                    shape = (problem.batch, problem.heads, problem.queries)
                    lse = q.new_empty(shape, dtype=torch.float32)
            attend(
                q=q, k=operands.k, v=operands.v, tile_scales=operands.tile_scales,
                key_scales=operands.key_scales, calibration=operands.calibration,
                mask=mask, live=live, cu_q=cu_q, cu_k=cu_k, out=out, lse=lse,
            )  # fmt: skip
            del operands  # the next pass takes its memory
        assert out is not None
        return out if lse is None else (out, lse)
