"""Kernels and their compilation: a `Kernel` is the source, and a `Launch` adds its constants."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import operator
import os
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchattn_ops.core._compat import triton as compat
from torchattn_ops.core._compat.toolchain import explain_build_failure
from torchattn_ops.core.dual_issue import Interlocked
from torchattn_ops.core.imports import load
from torchattn_ops.core.limits import triton_is_tested
from torchattn_ops.core.locks import new_lock
from torchattn_ops.core.reports import logger
from torchattn_ops.core.target import Target

if TYPE_CHECKING:
    from torchattn_ops.common.tiles import Tiles

QUIET_SECONDS = 2.0  # a compilation that takes longer says so

Values = Mapping[str, Any]  # by the names of parameters; a kernel takes those that it has
Example = tuple[Sequence[Tensor | None], Sequence[Any]]  # a launch's tensors and its scalars

_lock = new_lock()  # neither Triton's interpreter nor the first use of a kernel expects threads


def _picker(names: list[str]) -> Callable[[Values], tuple[Any, ...]]:
    if len(names) > 1:
        return operator.itemgetter(*names)
    return lambda values: (values[names[0]],) if names else ()


class Kernel:
    """A kernel whose parameters say by their names what they are. They come in this order:

    - `x_ptr` and then `x_desc`: a tensor, given to `Plan.launch` under "x". A pointer may be None.
      `x_desc` is a TMA descriptor.
    - `x_stride`, `x_strides`, and sizes: given in one mapping, in which strides are plain tuples.
      No size is compiled into the kernel, so a new length costs no compilation.
    - CONSTANTS: the same for every length.
    """

    def __init__(self, jit: Callable[..., Any], pdl: bool, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters
        names = list(parameters)
        pointers = [name.removesuffix("_ptr") for name in names if name.endswith("_ptr")]
        self.descriptor_names = [
            name.removesuffix("_desc") for name in names if name.endswith("_desc")
        ]
        self.constant_names = [name for name in names if name.isupper()]
        tensors = [f"{x}_ptr" for x in pointers] + [f"{x}_desc" for x in self.descriptor_names]
        scalars = [name for name in names if name not in (*tensors, *self.constant_names)]
        if names != [*tensors, *scalars, *self.constant_names]:
            raise TypeError(f"the parameters of {function.__name__} are out of order")
        sizes = [name for name in scalars if not name.endswith(("_stride", "_strides"))]
        self._jit = functools.partial(jit, function, do_not_specialize=sizes)
        self.name, self.jitted, self.pdl = function.__name__, self._jit(), pdl
        # Each of these takes its kind of argument out of a mapping, in the signature's order.
        self.pointers, self.described = _picker(pointers), _picker(self.descriptor_names)
        self.scalars = _picker(scalars)
        self._types = [parameters[name].annotation for name in scalars]

    def renamed(self, name: str) -> Kernel:
        """The same source under a name of its own in profilers and in `torchattn-ops compile`."""
        other = copy.copy(self)
        other.name, other.jitted = name, self._jit(repr=lambda _: name)
        return other

    def named_scalars(self, scalars: Sequence[Any]) -> list[Any]:
        """The scalar arguments, with each tuple as the NamedTuple that the signature asks for."""
        pairs = zip(self._types, scalars, strict=True)
        return [named(*value) if isinstance(value, tuple) else value for named, value in pairs]


def kernel(jit: Callable[..., Any], *, pdl: bool = False) -> Callable[..., Kernel]:
    """Decorate a kernel, given `triton.jit` or `gluon.jit`.

    With `pdl`, Hopper starts it by programmatic dependent launch, while the kernel before it is
    still running. Such a kernel must begin with `pdl_wait()`.
    """
    return functools.partial(Kernel, jit, pdl)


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

    Triton inspects every argument of every launch to find the compiled kernel. Here that happens
    once, and `launchers` keeps the result: on AMD, one for each mix of small and large storages.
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
        tma_tiles: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        """`tma_tiles` has, for each `x_desc`, the shape of one TMA copy from `x`."""
        self.kernel = kernel
        self.constants = tuple(constants[name] for name in kernel.constant_names)
        self.launchers: dict[Hashable, compat.Launcher] = {}
        self._options = {"num_warps": warps, "num_stages": stages, **compat.COMPILE_OPTIONS}
        if kernel.pdl and target.family == "hopper":
            self._options["launch_pdl"] = True
        if registers:
            self._options["maxnreg"] = registers
        has_hazard = target.family == "rdna3" and not compat.interpreting()
        self._jitted = Interlocked(kernel.jitted) if has_hazard else kernel.jitted
        self.tma_tiles = [(tma_tiles or {})[name] for name in kernel.descriptor_names]

    def _arguments(self, tensors: Sequence[Tensor | None], scalars: Sequence[Any]) -> list[Any]:
        given: list[Any] = list(tensors)
        for at, tile in enumerate(self.tma_tiles, -len(self.tma_tiles)):
            given[at] = load("core._compat.gluon").tile_descriptor(given[at], tile)
        return [*given, *self.kernel.named_scalars(scalars), *self.constants]

    def through_triton(
        self, programs: int, tensors: Sequence[Tensor | None], scalars: Sequence[Any]
    ) -> None:
        """Launch as any Triton program would."""
        with _lock, _explaining_failures():
            self._jitted[programs, 1, 1](*self._arguments(tensors, scalars), **self._options)

    def load(self, tensors: Sequence[Tensor | None], scalars: Sequence[Any]) -> compat.Launcher:
        """Compile the kernel for arguments like these, and load it on the current device."""
        arguments = self._arguments(tensors, scalars)
        compiled = self._jitted.run(*arguments, grid=(1,), warmup=True, **self._options)
        return compat.direct_launcher(compiled, triton_is_tested())


def tiled_launch(
    kernel: Kernel,
    target: Target,
    constants: Values,
    tiles: Tiles,
    tma_tiles: Mapping[str, tuple[int, ...]] | None = None,
) -> Launch:
    """A `Launch` of an attention kernel, which takes its tile sizes as constants."""
    of_tiles = {"BLOCK_M": tiles.rows, "BLOCK_N": tiles.keys, "LAZY": tiles.lazy}
    return Launch(
        kernel,
        target,
        {**constants, **of_tiles, "STAGES": tiles.stages},
        warps=tiles.warps,
        stages=tiles.stages,
        registers=tiles.registers,
        tma_tiles=tma_tiles,
    )


@contextlib.contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        explain_build_failure(error)
        raise


def load_together(
    wanted: Mapping[tuple[Launch, Any], Example], op: str, device: torch.device
) -> None:
    """Compile kernels side by side, and put each in its `Launch.launchers` under its key.

    Threads are enough: MLIR, LLVM, ptxas and the C compiler all run without the GIL. They are plain
    ones, because `concurrent.futures` takes no work once the main thread has returned.
    """
    waiting, errors = deque(wanted), list[BaseException]()

    def work() -> None:
        while not errors:
            try:
                launch, key = waiting.pop()  # the attention kernels come last, and take longest
            except IndexError:
                return
            try:
                with torch.cuda.device(device.index if device.type == "cuda" else -1):
                    launch.launchers[key] = launch.load(*wanted[launch, key])
            except BaseException as error:
                errors.append(error)

    def unfinished() -> str:
        return ", ".join(sorted({x.kernel.name for x, key in wanted if key not in x.launchers}))

    threads = [threading.Thread(target=work) for _ in range(min(len(wanted), os.cpu_count() or 1))]
    started = time.monotonic()
    # Triton's compiler saves and restores the warning filters, which its threads would mix up.
    with _lock, _explaining_failures(), warnings.catch_warnings():
        compat.stream_and_hooks(device.index)  # starts Triton's driver, before threads race to
        for launch, _ in wanted:
            compat.settle_cache_key(launch.kernel.jitted)
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join(max(started + QUIET_SECONDS - time.monotonic(), 0))
            if late := not errors and unfinished():
                logger.warning(
                    "torchattn-ops: compiling Triton kernels for %s (%s). Triton caches them on "
                    "disk, so this happens once.",
                    op,
                    late,
                )
            for thread in threads:
                thread.join()
        finally:
            waiting.clear()  # after Ctrl-C, start no more
        if errors:
            raise errors[0]
    if late:
        logger.warning("torchattn-ops: compiled in %.0f s.", time.monotonic() - started)
