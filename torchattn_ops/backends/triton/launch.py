"""Launch a kernel with little work on the host."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any

import triton
from torch import Tensor

from ...target import Target
from .settings import INTERPRETED

MAX_PROGRAMS = 2**22  # HIP counts a grid's threads in 32 bits

compile_lock = threading.RLock()  # neither Triton's caches nor its interpreter expect threads


class Launch:
    """A kernel with its grid and every argument but the leading tensors bound.

    Triton inspects each argument on each call to find the compiled kernel. With the scalars
    fixed, only the tensors' addresses are left to inspect. The caller keeps their dtypes fixed.
    """

    def __init__(
        self,
        kernel: Any,
        target: Target,
        programs: int,
        warps: int,
        stages: int = 1,
        registers: int | None = None,
        **bound: Any,
    ) -> None:
        self._kernel, self._grid = kernel, (programs, 1, 1)
        self._bound = tuple(bound[name] for name in kernel.arg_names[-len(bound) :])
        self._options = {"num_warps": warps, "num_stages": stages}
        if registers:
            self._options["maxnreg"] = registers
        self._amd = target.vendor == "amd"
        self._direct = not target.assumed and not INTERPRETED
        self._stream: Callable[[int], int]
        self._compiled: dict[Hashable, Callable[..., None]] = {}

    def __call__(self, *tensors: Any) -> None:
        """The first argument is a tensor; the others may also be None or tensor descriptors."""
        addresses, key = [], []
        for tensor in tensors:
            if tensor is not None and isinstance(tensor, Tensor):
                tensor = tensor.data_ptr()
                key.append(tensor & 15)
            addresses.append(tensor)
        if self._amd:  # storages under 2 GiB get 32-bit buffer addressing
            key += [t.untyped_storage().nbytes() < 2**31 for t in tensors if t is not None]
        if compiled := self._compiled.get(tuple(key)):
            compiled(*addresses, *self._bound, stream=self._stream(tensors[0].get_device()))
            return
        with compile_lock:
            kernel = self._kernel[self._grid](*tensors, *self._bound, **self._options)
        if self._direct and kernel is not None:
            self._stream = triton.runtime.driver.active.get_current_stream
            self._compiled[tuple(key)] = kernel[self._grid]
