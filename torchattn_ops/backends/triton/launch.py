"""Launch a kernel by the names of its parameters, with little work on the host."""

from __future__ import annotations

import inspect
import itertools
import operator
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torch import Tensor

from ..._compat import triton as compat
from ...target import Target
from .limits import limits

compile_lock = threading.RLock()  # neither Triton's caches nor its interpreter expect threads

Scalars = Mapping[str, Any]
Builds = dict[Hashable, Any]  # compiled kernels, by what they assume about the tensors


def _picker(names: list[str]) -> Callable[[Scalars], tuple[Any, ...]]:
    if len(names) > 1:
        return operator.itemgetter(*names)
    return lambda values: tuple(values[name] for name in names)


class Kernel:
    """A kernel whose parameters say by their names what they are.

    First come tensors, `x_ptr` or `x_desc`, which a launch is given as `x=`. The others are bound
    when the call is planned: `x_stride` and `x_strides`, CONSTANTS, and sizes. No size is
    compiled into the kernel, so a new length never costs a compilation.
    """

    def __init__(self, jit: Callable[..., Any], function: Callable[..., None]) -> None:
        names = list(inspect.signature(function).parameters)
        tensors = [name.rpartition("_")[0] for name in names if name.endswith(("_ptr", "_desc"))]
        self.scalar_names = scalars = names[len(tensors) :]
        self.constant_names = [name for name in scalars if name.isupper()]
        strides = [name for name in scalars if name.endswith("_strides")]
        single = [name for name in scalars if name.endswith("_stride")]
        sizes = [name for name in scalars if name not in (*self.constant_names, *strides, *single)]
        self.jitted = jit(function, do_not_specialize=sizes)
        self.tensors, self.scalars = _picker(tensors), _picker(scalars)
        self._constants, self._sizes = _picker(self.constant_names), _picker(sizes)
        self._strides, self._single = _picker(strides), _picker(single) if single else None
        self._builds: dict[Hashable, Builds] = {}

    def builds(self, target: Target, options: Hashable, scalars: Scalars) -> Builds:
        """Shared by all launches whose scalars Triton compiles in the same way."""
        if compat.release() > limits.newest_tested_triton or max(self._sizes(scalars)) >= 2**31:
            return {}
        strides = [*itertools.chain(*self._strides(scalars))]
        if self._single:
            strides += self._single(scalars)
        key = (target, options, self._constants(scalars), *compat.stride_classes(strides))
        return self._builds.setdefault(key, {})


def kernel(jit: Callable[..., Any]) -> Callable[[Callable[..., None]], Kernel]:
    """Decorates a kernel, given `triton.jit` or `gluon.jit`."""
    return lambda function: Kernel(jit, function)


class Launch:
    """A kernel with its grid and its scalars bound. It takes from `scalars` those that it names.

    Triton inspects every argument of every launch to find the compiled kernel. Here only the
    tensors are left to inspect, and the compiled kernel is launched directly.
    """

    __slots__ = ("_amd", "_builds", "_grid", "_kernel", "_options", "_scalars")

    def __init__(
        self,
        kernel: Kernel,
        target: Target,
        scalars: Scalars,
        *,
        programs: int,
        warps: int,
        stages: int = 1,
        registers: int | None = None,
    ) -> None:
        self._kernel, self._grid = kernel, (programs, 1, 1)
        self._scalars, self._options = kernel.scalars(scalars), (warps, stages, registers)
        self._amd = target.vendor == "amd"
        direct = not target.assumed and not compat.interpreting()
        self._builds = kernel.builds(target, self._options, scalars) if direct else None

    def __call__(self, **named: Any) -> None:
        """The kernel's first argument is a tensor. The others may be None, or descriptors."""
        tensors = self._kernel.tensors(named)
        arguments: list[Any] = []
        facts: list[Any] = []
        for tensor in tensors:
            if tensor is None or not isinstance(tensor, Tensor):
                facts.append(None)
                arguments.append(tensor)
            else:
                address = tensor.data_ptr()
                facts += tensor.dtype, not address & 15
                arguments.append(address)
        if self._amd:  # storages under 2 GiB get 32-bit buffer addressing
            facts += [t.untyped_storage().nbytes() < 2**31 for t in tensors if t is not None]
        key = tuple(facts)
        if self._builds and (build := self._builds.get(key)):
            compiled, stream_of = build
            stream = stream_of(tensors[0].get_device())
            compiled[self._grid](*arguments, *self._scalars, stream=stream)
        else:
            self._through_triton(tensors, key)

    def _through_triton(self, tensors: tuple[Any, ...], key: Hashable) -> None:
        warps, stages, registers = self._options
        options = {"num_warps": warps, "num_stages": stages, **compat.COMPILE_OPTIONS}
        if registers:
            options["maxnreg"] = registers
        with compile_lock:
            compiled = self._kernel.jitted[self._grid](*tensors, *self._scalars, **options)
        if self._builds is None or not hasattr(compiled, "__getitem__"):
            return
        if stream_of := compat.stream_getter():
            self._builds[key] = compiled, stream_of
