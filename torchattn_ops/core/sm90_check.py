"""On an untested Triton release, check the sm90 kernels against the portable ones before use.

Gluon is experimental, so on a later release the same source may mean something else. Each kind of
call is checked once, on inputs of our own: the caller's could be zeros or NaN, and prove nothing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

import torch
from torch import Tensor

from torchattn_ops.core.accuracy import relative_error
from torchattn_ops.core.limits import triton_is_tested
from torchattn_ops.core.spec import Call
from torchattn_ops.core.target import Target

LIMIT = 0.01  # the two should differ by rounding alone
_FP8_WEIGHT_ERROR = 0.019  # what the rounding in common/device/sm90_8bit.py adds on the samples

_passed: set[Hashable] = set()


class Random:
    """Seeded tensors on a tensor's device. They leave the program's own random numbers alone."""

    def __init__(self, like: Tensor) -> None:
        self._generator, self._like = torch.Generator(like.device).manual_seed(0), like

    def normal(self, *shape: int) -> Tensor:
        return self._like.new_empty(shape).normal_(generator=self._generator)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator, device=self._like.device)


def _key(call: Call, target: Target) -> Hashable:
    dtypes = [(name, tensor.dtype) for name, tensor in call.named_tensors().items()]
    return target, call.spec, call.kind(), *dtypes


def is_needed(call: Call, target: Target) -> bool:
    if triton_is_tested() or call.device.type == "cpu":  # there the kernels are only compiled
        return False
    return _key(call, target) not in _passed


def _outputs(sample: Call, target: Target, sm90: bool) -> tuple[Tensor, ...]:
    result = sample.kernel_plan(target, sm90)(*sample.tensors())
    return result if isinstance(result, tuple) else (result,)


def _differences(sample: Call, target: Target) -> list[float]:
    tried, trusted = (_outputs(sample, target, sm90) for sm90 in (True, False))
    precision = sample.precision_on(target)
    if precision == "full":
        return list(map(relative_error, tried, trusted))
    # The two round differently, so what counts is the error that the one has beyond the other.
    unquantised = dataclasses.replace(sample, precision="full")  # type: ignore[call-arg]
    exact = _outputs(unquantised, target, sm90=False)[0]
    errors = relative_error(tried[0], exact), relative_error(trusted[0], exact)
    allowed = _FP8_WEIGHT_ERROR if precision == "int8_fp8" else 0.0
    difference = max(errors[0] ** 2 - errors[1] ** 2 - allowed**2, 0.0) ** 0.5
    return [difference, *map(relative_error, tried[1:], trusted[1:])]


def compare(call: Call, target: Target) -> None:
    """Raise unless both kernels agree on calls like this one. It waits for the device."""
    for sample in call.samples(target, Random(call.tensors()[0])):
        for difference in _differences(sample, target):
            if not difference <= LIMIT:
                raise RuntimeError(
                    f"on this untested Triton release, their result is {difference:.2g} "
                    f"(relative L2) from the portable kernel's, and the limit is {LIMIT}"
                )
    _passed.add(_key(call, target))
