"""Launch a kernel by the names of its parameters, with little work on the host."""

from __future__ import annotations

import copy
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from torch import Tensor

from ..._compat import triton as compat
from ..._compat.toolchain import explain_build_failure
from ...imports import load
from ...locks import new_lock
from ...target import Target
from .dual_issue import Interlocked
from .limits import triton_is_tested

compile_lock = new_lock()  # neither Triton's caches nor its interpreter expect threads

Values = Mapping[str, Any]  # by the names of parameters; a kernel takes those that it has


def _picker(names: list[str]) -> Callable[[Values], tuple[Any, ...]]:
    if len(names) > 1:
        return operator.itemgetter(*names)
    return lambda values: (values[names[0]],) if names else ()


class Kernel:
    """A kernel whose parameters say by their names what they are. They come in this order:

    - `x_ptr` and then `x_desc`: a tensor, given as `x=` to each launch. A pointer may be None.
    - `x_stride`, `x_strides`, and sizes: given to each launch in one mapping, in which strides are
      plain tuples. No size is compiled into the kernel, so a new length costs no compilation.
    - CONSTANTS: the same for every length.
    """

    def __init__(self, jit: Callable[..., Any], function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters
        names = list(parameters)
        pointers = [name.removesuffix("_ptr") for name in names if name.endswith("_ptr")]
        self.described = [name.removesuffix("_desc") for name in names if name.endswith("_desc")]
        self.constant_names = [name for name in names if name.isupper()]
        tensors = [f"{x}_ptr" for x in pointers] + [f"{x}_desc" for x in self.described]
        scalars = [name for name in names if name not in (*tensors, *self.constant_names)]
        if names != [*tensors, *scalars, *self.constant_names]:
            raise TypeError(f"the parameters of {function.__name__} are out of order")
        sizes = [name for name in scalars if not name.endswith(("_stride", "_strides"))]
        self._jit = functools.partial(jit, function, do_not_specialize=sizes)
        self.jitted = self._jit()
        self.is_chained = "await_earlier_launch" in function.__code__.co_names  # device/chain.py
        self.pointers, self.scalars = _picker(pointers), _picker(scalars)
        self._types = [parameters[name].annotation for name in scalars]

    def renamed(self, name: str) -> Kernel:
        """The same source under a name of its own in profiles and in `torchattn-ops compile`."""
        other = copy.copy(self)
        other.jitted = self._jit(repr=lambda _: name)
        return other

    def launchable(self, target: Target) -> Any:
        """`jitted`, as it must be launched on the target."""
        has_hazard = target.family == "rdna3" and not compat.interpreting()
        return Interlocked(self.jitted) if has_hazard else self.jitted

    def named_scalars(self, scalars: Values) -> list[Any]:
        """`scalars`, with each tuple as the named one that the kernel's signature asks for."""
        pairs = zip(self._types, self.scalars(scalars), strict=True)
        return [named(*value) if isinstance(value, tuple) else value for named, value in pairs]


def kernel(jit: Callable[..., Any]) -> Callable[[Callable[..., None]], Kernel]:
    """Decorates a kernel, given `triton.jit` or `gluon.jit`."""
    return functools.partial(Kernel, jit)


def assumptions(tensors: Iterable[Tensor], strides: Iterable[Any]) -> Hashable:
    """What Triton compiles into a kernel about a call's tensors and strides.

    Scratch tensors follow from them. For a release that is untested, no two calls are alike.
    """
    if not triton_is_tested():
        return object()
    of_tensors = [(tensor.dtype, tensor.data_ptr() % 16 == 0) for tensor in tensors]
    return *of_tensors, *map(compat.stride_class, strides)


class Launch:
    """A kernel with its constants, for calls of any length whose `assumptions` are the same.

    Triton inspects every argument of every launch to find the compiled kernel. Here that is done
    once, and then the compiled kernel is launched directly.
    """

    def __init__(
        self,
        kernel: Kernel,
        target: Target,
        constants: Values,
        *,
        warps: int,
        stages: int = 1,
        registers: int | None = None,
        described: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        """`described` has, for each `x_desc`, the shape of one bulk copy from `x`."""
        self._kernel, self._target, self._amd = kernel, target, target.vendor == "amd"
        self._constants = [constants[name] for name in kernel.constant_names]
        self._options = {"num_warps": warps, "num_stages": stages, **compat.COMPILE_OPTIONS}
        if kernel.is_chained and target.family == "hopper":
            self._options["launch_pdl"] = True
        if registers:
            self._options["maxnreg"] = registers
        self._described = [(name, (described or {})[name]) for name in kernel.described]
        self._describe = load("_compat.gluon").tile_descriptor if self._described else None
        self._is_direct = not target.assumed and not compat.interpreting()
        self._launchers: dict[Hashable, Callable[..., None]] = {}

    def __call__(self, programs: int, scalars: Values, /, **named: Any) -> None:
        self.run(programs, scalars, named)

    def run(self, programs: int, scalars: Values, named: Values) -> None:
        kernel = self._kernel
        tensors, described = kernel.pointers(named), []
        if self._describe:
            described = [self._describe(named[x], tile) for x, tile in self._described]
        small = None
        if self._amd:  # storages under 2 GiB get 32-bit buffer addressing
            small = tuple([t is None or t.untyped_storage().nbytes() < 2**31 for t in tensors])
        if launcher := self._launchers.get(small):
            addresses = [t if t is None else t.data_ptr() for t in tensors]
            launcher(programs, *addresses, *described, *kernel.scalars(scalars), *self._constants)
            return
        arguments = (*tensors, *described, *kernel.named_scalars(scalars), *self._constants)
        try:
            with compile_lock:
                launch = kernel.launchable(self._target)[programs, 1, 1]
                compiled = launch(*arguments, **self._options)
        except Exception as error:
            explain_build_failure(error)
            raise
        if not self._is_direct:
            return
        device = next(tensor for tensor in tensors if tensor is not None).get_device()
        if launcher := compat.direct_launcher(compiled, device, triton_is_tested()):
            self._launchers[small] = launcher
