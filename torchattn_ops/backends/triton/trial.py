"""Check the Gluon kernels against the portable ones, once for each kind of call.

The inputs are our own: the caller's could be zeros or NaN, and then would prove nothing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...calls import (
    AttentionCall,
    BlockSparseCall,
    Dsv4Call,
    SageCall,
    WritePagesCall,
    count_blocks,
)
from ...pages import DIM, ROW_BYTES, is_fp8
from ...reference import relative_error
from ...target import Target
from .. import triton
from ..torch.pages import write_fp8_pages
from .dsv4.layout import describe_pool

LIMIT = 0.01  # the two should differ by rounding alone
_BYTES_ERROR = 0.019  # what the rounding of device/sm90_bytes.py adds on these samples
_TOKENS = 845  # more tiles than the ring has stages, and a ragged one

_Draw = Callable[..., Tensor]
_passed: set[Hashable] = set()


def _key(call: AttentionCall, target: Target) -> Hashable:
    facts: list[Hashable] = [tensor.dtype for tensor in call.tensors()]
    if isinstance(call, Dsv4Call):
        forms = [describe_pool(pool, "ocp")[0] for pool in (call.window_pool, call.cmp_pool)]
        facts += *forms, *call.named_tensors(), call.statistics
    return target, call.op, call.kind(), call.scale < 0, *facts


def has_passed(call: AttentionCall, target: Target) -> bool:
    return _key(call, target) in _passed


def _dsv4_sample(call: Dsv4Call, queries: int, normal: _Draw, integers: _Draw) -> Dsv4Call:
    def pool(like: Tensor) -> Tensor:
        rows = normal(20, 12, DIM)[:, :10]
        if not is_fp8(like):
            return rows if describe_pool(like, "ocp")[0].paged else rows.flatten(0, 1)
        pages, slots = like.new_empty(20, 10, ROW_BYTES), torch.arange(200, device=like.device)
        write_fp8_pages(WritePagesCall("", pages, rows, slots, "ocp"))
        return pages

    heads = call.q.shape[2]
    drawn = {
        "q": normal(1, queries, heads, DIM),
        "window_pool": pool(call.window_pool),
        "cmp_pool": pool(call.cmp_pool),
        "attn_sink": normal(heads),
        "topk_idxs": integers(-9, 210, 1, queries, 300 if call.cmp_idxs is None else 70),
        "cmp_idxs": integers(-9, 210, 1, queries, 230),
        "cmp_counts": integers(99, 231, 1, queries),
        "window_counts": integers(0, 71, 1, queries),
    }
    given: dict[str, Any] = {
        name: drawn[name].to(tensor.dtype) for name, tensor in call.named_tensors().items()
    }
    return dataclasses.replace(call, **given, n_window=70)


def _samples(call: AttentionCall, target: Target) -> Iterator[AttentionCall]:
    """Small calls of the same kind. They leave the program's random numbers alone."""
    device = call.q.device
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=call.q.dtype)

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, device=device)

    dim = call.q.shape[-1]
    scale = -(dim**-0.5) if call.scale < 0 else dim**-0.5
    if isinstance(call, Dsv4Call):
        for queries in (3, 2 * target.compute_units + 1):  # with the columns split, and without
            yield _dsv4_sample(dataclasses.replace(call, scale=scale), queries, normal, integers)
        return
    dim_v = call.v.shape[-1]
    q, k, v = normal(1, _TOKENS, 2, dim), normal(1, _TOKENS, 1, dim), normal(1, _TOKENS, 1, dim_v)
    sample = dataclasses.replace(call, q=q, k=k, v=v, layout="NHD", scale=scale)
    if sample.mask is not None:  # whole blocks, then weighted ones
        visible = (normal(1, 1, 1, _TOKENS) > 0).index_fill_(3, torch.arange(200).to(device), True)
        sample = dataclasses.replace(sample, mask=visible)
    if isinstance(sample, BlockSparseCall):
        rows, blocks = (count_blocks(_TOKENS, side) for side in sample.block_size)
        yield dataclasses.replace(sample, indices=integers(-1, blocks, 1, 2, rows, 8), counts=None)
    elif not isinstance(sample, SageCall):
        yield dataclasses.replace(sample, tau=0.0, sink_start=0, sink_tokens=0)
    elif sample.cu_seqlens is None:
        yield sample
    else:
        cu_q, cu_k = (given.new_tensor([0, 300, _TOKENS]) for given in sample.cu_seqlens)
        yield dataclasses.replace(
            sample, q=q[0], k=k[0], v=v[0], layout="THD", cu_seqlens=(cu_q, cu_k)
        )


def _outputs(sample: AttentionCall, target: Target, sm90: bool) -> tuple[Tensor, ...]:
    result = triton.plan(sample, target, sm90=sm90)(*sample.tensors())
    return result if isinstance(result, tuple) else (result,)


def _differences(sample: AttentionCall, target: Target) -> list[float]:
    tried, trusted = (_outputs(sample, target, sm90) for sm90 in (True, False))
    if isinstance(sample, Dsv4Call) or sample.precision_on(target) == "full":
        return list(map(relative_error, tried, trusted))
    # The two round differently, so what counts is the error that the one has beyond the other.
    exact = _outputs(dataclasses.replace(sample, precision="full"), target, sm90=False)[0]
    errors = relative_error(tried[0], exact), relative_error(trusted[0], exact)
    allowed = _BYTES_ERROR if sample.precision_on(target) == "int8_fp8" else 0.0
    difference = max(errors[0] ** 2 - errors[1] ** 2 - allowed**2, 0.0) ** 0.5
    return [difference, *map(relative_error, tried[1:], trusted[1:])]


def compare(call: AttentionCall, target: Target) -> None:
    """Raise unless both kernels agree on calls like this one. It waits for the device."""
    for sample in _samples(call, target):
        for difference in _differences(sample, target):
            if not difference <= LIMIT:
                raise RuntimeError(
                    f"on this untested Triton release, their result is {difference:.2g} "
                    f"(relative L2) from the portable kernel's, and the limit is {LIMIT}"
                )
    _passed.add(_key(call, target))
