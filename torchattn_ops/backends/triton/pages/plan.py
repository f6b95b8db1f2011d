"""Plan and launch write_fp8_pages."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

from ....cache import built
from ....calls import Result, WritePagesCall
from ....pages import DIM, FP8_FORMATS, slot_count
from ....target import Target
from ..arithmetic import even_parts
from ..dsv4.layout import PoolForm, describe_pool
from ..launch import Launch, assumptions
from ..limits import limits
from .write import write_pages_kernel


class _Range(NamedTuple):
    """What the kernel knows of an Fp8Format."""

    bias: int
    largest: float


class _Variant(NamedTuple):
    target: Target
    form: PoolForm
    fp8: _Range
    assumptions: Hashable


def _launch(variant: _Variant) -> Launch:
    constants = {"FORM": variant.form, "FP8": variant.fp8}
    return Launch(write_pages_kernel, variant.target, constants, warps=1)


def _flat(rows: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    return (rows, slots) if slots.ndim == 1 else (rows.reshape(-1, DIM), slots.reshape(-1))


class Plan:
    def __init__(self, call: WritePagesCall, target: Target, sm90: bool) -> None:
        rows, slots = _flat(call.rows, call.slots)
        form, page_strides = describe_pool(call.pages, call.fp8_format)
        strides: dict[str, Any] = {
            "page_strides": page_strides,
            "row_stride": rows.stride(0),
            "channel_stride": rows.stride(1),
            "slot_stride": slots.stride(0),
        }
        sizes = {"size": slot_count(call.pages), "page_size": call.pages.shape[1]}
        in_64_bits = tuple([size >= 2**31 for size in (*sizes.values(), len(slots))])
        assumed = assumptions((call.pages, rows, slots), strides.values()), in_64_bits
        fp8 = FP8_FORMATS[call.fp8_format]
        self._launch = built(
            _launch, _Variant(target, form, _Range(fp8.bias, fp8.largest), assumed)
        )
        self._parts = [
            (len(part), {**strides, **sizes, "first_row": part.start})
            for part in even_parts(len(slots), limits.programs)
        ]

    def __call__(self, pages: Tensor, rows: Tensor, slots: Tensor) -> Result:
        rows, slots = _flat(rows, slots)
        for programs, scalars in self._parts:
            self._launch(programs, scalars, pages=pages, rows=rows, slots=slots)
        return ()
