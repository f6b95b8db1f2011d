"""Check the Gluon kernels against the portable ones, once for each kind of call.

The inputs are our own: the caller's could be zeros or NaN, and then would prove nothing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor

from ...calls import BlockSparseCall, Call, Dsv4Call, SageCall, count_blocks
from ...reference import relative_error
from ...target import Target
from .. import triton
from .arithmetic import padded
from .tiles import sm90_takes_pairs

LIMIT = 0.01  # the two should differ by rounding alone
_PAIRS_ERROR = 0.013  # what the rounding of device/sm90_pairs.py adds on these samples
_TOKENS = 845  # more tiles than the ring has stages, and a ragged one

_passed: set[Hashable] = set()


def _key(call: Call, target: Target) -> Hashable:
    dtypes = [tensor.dtype for tensor in call.tensors()]
    return target, call.op, call.kind(), call.scale < 0, *dtypes


def has_passed(call: Call, target: Target) -> bool:
    return _key(call, target) in _passed


def _samples(call: Call, target: Target) -> Iterator[Call]:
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
        heads, counts = call.q.shape[2], call.cmp_counts
        for queries in (3, target.compute_units):  # with the columns split, and without
            yield dataclasses.replace(
                call, q=normal(1, queries, heads, dim), window_pool=normal(90, dim),
                cmp_pool=normal(200, dim), attn_sink=normal(heads).to(call.attn_sink.dtype),
                topk_idxs=integers(-9, 210, 1, queries, 300).to(call.topk_idxs.dtype), n_window=70,
                cmp_counts=None if counts is None else integers(99, 231, 1, queries).to(counts),
                scale=scale,
            )  # fmt: skip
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


def _outputs(sample: Call, target: Target, sm90: bool) -> tuple[Tensor, ...]:
    result = triton.plan(sample, target, sm90=sm90)(*sample.tensors())
    return result if isinstance(result, tuple) else (result,)


def _differences(sample: Call, target: Target) -> list[float]:
    tried, trusted = (_outputs(sample, target, sm90) for sm90 in (True, False))
    if isinstance(sample, Dsv4Call | SageCall) or not sm90_takes_pairs(
        sample.precision_on(target),
        width=padded(max(sample.q.shape[-1], sample.v.shape[-1])),
        rows=64,
        summaries=sample.summaries,
    ):
        return list(map(relative_error, tried, trusted))
    # The two round their weights differently, so it is their errors that must agree.
    (exact,) = _outputs(dataclasses.replace(sample, precision="full"), target, sm90=False)
    errors = relative_error(tried[0], exact), relative_error(trusted[0], exact)
    return [abs(errors[0] ** 2 - errors[1] ** 2 - _PAIRS_ERROR**2) ** 0.5]


def compare(call: Call, target: Target) -> None:
    """Raise unless both kernels agree on calls like this one. It waits for the device."""
    for sample in _samples(call, target):
        for difference in _differences(sample, target):
            if not difference <= LIMIT:
                raise RuntimeError(
                    f"on this untested Triton release, their result is {difference:.2g} "
                    f"(relative L2) from the portable kernel's, and the limit is {LIMIT}"
                )
    _passed.add(_key(call, target))
