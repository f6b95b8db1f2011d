"""Plan and launch sage, sage_with_lse and sage_varlen."""

from __future__ import annotations

import torch
from torch import Tensor

from ....cache import built
from ....calls import Result, SageCall
from ....imports import load
from ....target import Target
from ... import promotion
from ...masks import live_keys, masks_every_tile
from ..arithmetic import cdiv
from ..attention import attention_launch
from ..launch import Launch, Values
from ..prepare.plan import Operands, Preparation
from ..problem import Problem, Variant, broadcast_strides
from .portable import sage_kernel
from .spans import SPAN, TABLE_ROWS, sort_spans_kernel

_promoted_kernel = sage_kernel.renamed("promoted_sage_kernel")


class _Kernels:
    """The launches for one variant."""

    def __init__(self, variant: Variant) -> None:
        kernel = _promoted_kernel if variant.is_for_promoted else sage_kernel
        if variant.sm90:
            kernel = load("backends.triton.dense.sm90.kernel").sage_hopper_kernel
        constants = {"CAUSAL": variant.causal}
        self.attend, form = attention_launch(variant, kernel, constants)
        self.prepare = Preparation(variant, form)
        self.sort_spans = Launch(sort_spans_kernel, variant.target, {}, warps=4)
        self.attend_promoted = None
        if variant.promotes and form.quantised:
            self.attend_promoted, _ = attention_launch(
                variant.for_promoted(), _promoted_kernel, constants
            )


class Plan:
    """Those launches, and the scalars that calls of one signature give them."""

    def __init__(
        self, call: SageCall, target: Target, sm90: bool, for_promoted: bool = False
    ) -> None:
        assert not (sm90 and masks_every_tile(call.mask))
        self._problem = problem = Problem(
            call,
            target,
            sm90,
            sequences=None if call.cu_seqlens is None else call.cu_seqlens[0].shape[0] - 1,
            mask_strides=None if call.mask is None else broadcast_strides(call.mask),
            causal=call.is_causal,
        )
        problem.scalars["smooth_k"] = int(call.smooth_k)
        variant = problem.variant.for_promoted() if for_promoted else problem.variant
        self._with_lse, self._kernels = call.with_lse, built(_Kernels, variant)
        self._passes = self._kernels.prepare.passes(problem)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Result:
        problem, kernels = self._problem, self._kernels
        mask = live = spans = key_bias = cu_q = cu_k = out = lse = None
        marks = problem.new_marks(q)
        if problem.variant.masked:
            (mask,) = others
            live = live_keys(
                mask, problem.batch, problem.kv_heads, problem.keys, problem.variant.causal
            )
            live = live.contiguous().view(torch.uint8)
            mask = mask.view(torch.uint8) if mask.dtype == torch.bool else mask
            if problem.variant.key_mask:
                spans, key_bias = self._sort_spans(mask, live)
        elif problem.packed:  # the kernels search the bounds, so they must never decrease
            cu_q, cu_k = (bounds.cummax(0).values for bounds in others)
        if problem.variant.sm90 and problem.variant.precision == "full":
            k, v = problem.seen_keys(k, "k_strides"), problem.seen_keys(v, "v_strides")
        for scalars in self._passes:
            operands = kernels.prepare(
                scalars, q, k, v, live=live, cu_q=cu_q, cu_k=cu_k, marks=marks
            )
            if out is None:  # allocated while the GPU is already busy
                out = problem.new_output(q)
                if problem.packed:  # some rows may belong to no sequence
                    out.zero_()
                if self._with_lse:
                    shape = (problem.batch, problem.heads, problem.queries)
                    lse = q.new_empty(shape, dtype=torch.float32)
            shared = {
                "q": q, "mask": mask, "live": live, "spans": spans, "key_bias": key_bias,
                "cu_q": cu_q, "cu_k": cu_k, "promoted": marks, "out": out, "lse": lse,
            }  # fmt: skip
            kernels.attend(self._programs, scalars, **shared, **operands._asdict())
            del operands  # the next pass takes its memory
            if kernels.attend_promoted:
                kernels.attend_promoted(
                    self._programs, scalars, **shared, **Operands(k, v)._asdict()
                )
        if marks is not None:
            promotion.record(marks, promotion.FIRST_MARK)
        assert out is not None
        return out if lse is None else (out, lse)

    def _sort_spans(self, mask: Tensor, live: Tensor) -> tuple[Tensor, Tensor | None]:
        problem, key_bias = self._problem, None
        heads = problem.batch * problem.heads
        entries = heads * cdiv(problem.keys, SPAN.value)
        spans = mask.new_empty(entries * TABLE_ROWS.value, dtype=torch.int32)
        if problem.variant.sm90:
            key_bias = mask.new_empty(entries * SPAN.value, dtype=torch.float32)
        self._kernels.sort_spans(
            heads, problem.scalars, mask=mask, live=live, spans=spans, key_bias=key_bias
        )
        return spans, key_bias

    def attend_promoted(
        self, marks: Tensor, result: Result, q: Tensor, k: Tensor, v: Tensor
    ) -> None:
        """Of a plan `for_promoted`: overwrite the marked rows of an unmasked call's result."""
        out, lse = result if isinstance(result, tuple) else (result, None)
        for scalars in self._passes:
            self._kernels.attend(
                self._programs, scalars, q=q, **Operands(k, v)._asdict(), mask=None, live=None,
                spans=None, cu_q=None, cu_k=None, promoted=marks, out=out, lse=lse,
            )  # fmt: skip

    def _programs(self, scalars: Values, rows: int) -> int:
        problem = self._problem
        return scalars["head_count"] * problem.group * problem.slots(problem.queries, rows)
