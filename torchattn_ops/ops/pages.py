"""The op write_fp8_pages, and the check of FP8 pages."""

from __future__ import annotations

import torch
from torch import Tensor

from .._compat.shapes import certainly
from ..calls import WritePagesCall
from ..errors import ArgumentError
from ..pages import DESCRIPTION, DIM, FP8_FORMATS, ROW_BYTES
from .checks import BACKEND_CHOICES, FLOAT_DTYPES, INDEX_DTYPES, check_choice, check_tensor
from .library import define_op
from .spec import OpSpec


def check_fp8_pages(name: str, pages: Tensor) -> None:
    problem = None
    if pages.dtype != torch.uint8:
        fix = "; pass its .view(torch.uint8), taken outside any compiled function"
        problem = f"has dtype {pages.dtype}{fix * (pages.dtype.itemsize == 1)}"
    elif pages.ndim != 3 or certainly(pages.shape[2] != ROW_BYTES):
        problem = f"has shape {tuple(pages.shape)}"
    elif certainly(pages.numel() > 0) and certainly(
        (pages.stride(2) != 1) | ((pages.stride(1) != ROW_BYTES) & (pages.shape[1] > 1))
    ):
        problem = f"has strides {pages.stride()}; only that between pages is free"
    if problem:
        raise ArgumentError(f"{name} {problem}. {DESCRIPTION}.")


def _prepare(
    pages: Tensor, rows: Tensor, slots: Tensor, *, fp8_format: str = "ocp", backend: str = "auto"
) -> WritePagesCall:
    check_choice("backend", backend, BACKEND_CHOICES)
    check_choice("fp8_format", fp8_format, tuple(FP8_FORMATS))
    check_fp8_pages("pages", pages)
    if certainly((pages.shape[0] > 1) & (pages.stride(0) < pages.shape[1] * ROW_BYTES)):
        raise ArgumentError(
            f"pages overlap, so a write to one would change another: their stride is "
            f"{pages.stride(0)}, and must be at least page_size * {ROW_BYTES}"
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
    return WritePagesCall("write_fp8_pages", pages, rows, slots, fp8_format)


define_op(
    OpSpec(
        name="write_fp8_pages",
        arguments='Tensor(a!) pages, Tensor rows, Tensor slots, *, str fp8_format="ocp", '
        'str backend="auto"',
        results=(),
        prepare=_prepare,
        splits=lambda name, tensor, layout: {},
        autocast=lambda args, dtype: [None] * len(args),
        attends_over_tokens=False,
    )
)


def write_fp8_pages(
    pages: Tensor, rows: Tensor, slots: Tensor, *, fp8_format: str = "ocp", backend: str = "auto"
) -> None:
    """Quantise rows into the FP8 pages that `sparse_dsv4` reads, in place.

    Args:
        pages: uint8 [pages, page_size, 584].
        rows: [..., 512].
        slots: [...], each `page * page_size + row`. One that is negative or past the end is
            skipped. The others must be distinct.
        fp8_format: "ocp" or "fnuz".
        backend: as for `sage`.
    """
    torch.ops.rocmattn.write_fp8_pages.default(
        pages, rows, slots, fp8_format=fp8_format, backend=backend
    )
