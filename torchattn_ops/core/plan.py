"""A plan: the kernel launches of one call, as data that can be replayed on other tensors.

An op's `plan.py` builds it once for a signature, from `Buffer`s that stand for tensors. Running it
allocates one workspace and the outputs, fills each launch's slots with addresses, and launches.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.core._compat import triton as compat
from torchattn_ops.core.launch import Launch, Launcher, Values, load_together
from torchattn_ops.core.spec import Result
from torchattn_ops.core.target import Target, has_several_gpus

_ALIGNMENT = 256  # bytes, of each buffer in the workspace


class Buffer(NamedTuple):
    """A place in one of a run's tensors: an input, the workspace or an output."""

    base: int  # which of those tensors
    dtype: torch.dtype
    offset: int = 0  # in bytes
    shape: tuple[int, ...] | None = None  # None for the whole tensor as it is
    strides: tuple[int, ...] | None = None  # None if it is contiguous

    def split(self, *sizes: int) -> list[Buffer]:
        """Cut a flat buffer into consecutive ones with so many elements each."""
        parts, offset = [], self.offset
        for size in sizes:
            parts.append(Buffer(self.base, self.dtype, offset, (size,)))
            offset += size * self.dtype.itemsize
        return parts

    def tensor(self, tensors: Sequence[Tensor]) -> Tensor:
        """This buffer as a view of a run's tensors."""
        whole = tensors[self.base]
        whole = whole if whole.dtype == self.dtype else whole.view(self.dtype)
        if self.shape is None:
            return whole
        first = whole.storage_offset() + self.offset // self.dtype.itemsize
        return whole.as_strided(self.shape, self.layout()[1], first)

    def layout(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and the strides of a buffer that has its own."""
        shape = self.shape
        assert shape is not None
        return shape, self.strides or tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))


class _KernelStep:
    """One launch, with every argument ready but for the addresses."""

    __slots__ = ("arguments", "buffers", "descriptors", "launch", "programs", "scalars", "slots")

    def __init__(self, launch: Launch, programs: int, scalars: Values, named: Values) -> None:
        kernel = launch.kernel
        self.launch, self.programs, self.scalars = launch, programs, scalars
        self.buffers: tuple[Buffer | None, ...] = kernel.tensors(named)
        self.arguments = [*self.buffers, *kernel.scalars(scalars), *launch.constants]
        pointers = self.buffers[: kernel.pointer_count]
        self.slots = [(at, x.base, x.offset) for at, x in enumerate(pointers) if x is not None]
        self.descriptors = [
            (at, x.base, x.offset, describe(x.dtype, *x.layout()))
            for at, describe in launch.describers
            if (x := self.buffers[at]) is not None
        ]

    def views(self, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        return [x and x.tensor(tensors) for x in self.buffers]


class _TorchStep(NamedTuple):
    function: Callable[..., object]
    arguments: tuple[Any, ...]

    def run(self, tensors: Sequence[Tensor]) -> None:
        self.function(*[x.tensor(tensors) if type(x) is Buffer else x for x in self.arguments])


class Plan:
    """Build it with `scratch`, `output`, `launch` and `call`; then call it with tensors.

    It serves any tensors that have the shapes, strides, dtypes and alignment of `examples`, and
    keeps none of them. It returns its outputs in the order in which they were declared.
    """

    def __init__(self, op: str, examples: Sequence[Tensor], target: Target) -> None:
        self.inputs = [Buffer(base, tensor.dtype) for base, tensor in enumerate(examples)]
        self.steps: list[_KernelStep | _TorchStep] = []
        self.workspace_bytes = self._used_bytes = 0
        self._outputs: list[tuple[Sequence[int], Sequence[int], torch.dtype]] = []
        self._op, self._device, self._is_amd = op, examples[0].device, target.vendor == "amd"
        self._may_switch_device = self._device.type == "cuda" and has_several_gpus()
        self._is_direct = not target.assumed and not compat.interpreting()
        self._launchers: dict[Hashable, list[Launcher | None]] = {}  # one for each step

    def scratch(self, dtype: torch.dtype, *shape: int) -> Buffer:
        """Reserve uninitialised memory in the workspace, until the enclosing `scope` ends."""
        offset = self._used_bytes
        self._used_bytes += -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        self.workspace_bytes = max(self.workspace_bytes, self._used_bytes)
        return Buffer(len(self.inputs), dtype, offset, shape)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Later steps may reuse the scratch memory that is reserved inside this block."""
        before = self._used_bytes
        yield
        self._used_bytes = before

    def output(
        self, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...] | None = None
    ) -> Buffer:
        """Declare the next output, which each run allocates."""
        self._outputs.append((*Buffer(0, dtype, 0, shape, strides).layout(), dtype))
        return Buffer(len(self.inputs) + len(self._outputs), dtype)

    def launch(
        self, launch: Launch, programs: int, scalars: Values, /, **buffers: Buffer | None
    ) -> None:
        """Add a kernel launch. The kernel takes the scalars and buffers that it has names for."""
        self.steps.append(_KernelStep(launch, programs, scalars, buffers))

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """Add a step in torch. `function` gets a tensor for each buffer, and writes in place."""
        self.steps.append(_TorchStep(function, arguments))

    def __call__(self, *inputs: Tensor) -> Result:
        if self._may_switch_device and torch.cuda.current_device() != self._device.index:
            with torch.cuda.device(self._device):  # Triton launches on the current device
                return self(*inputs)
        like = inputs[0]
        workspace = like
        if self.workspace_bytes:
            workspace = like.new_empty(self.workspace_bytes, dtype=torch.uint8)
        outputs = [like.new_empty_strided(a, b, dtype=dtype) for a, b, dtype in self._outputs]
        tensors = [*inputs, workspace, *outputs]
        if self._is_direct:
            self.replay(tensors)
        else:
            self.run_through_triton(tensors)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def replay(self, tensors: list[Tensor]) -> None:
        """Launch the compiled kernels directly, so that Triton inspects no argument."""
        small = None
        if self._is_amd:  # Triton compiles 32-bit buffer addressing for storages under 2 GiB
            small = tuple([x.untyped_storage().nbytes() < 2**31 for x in tensors])
        launchers = self._launchers.get(small) or self._find_launchers(tensors, small)
        addresses = [x.data_ptr() for x in tensors]
        stream = compat.current_stream(self._device.index)
        step: Any
        for step, launcher in zip(self.steps, launchers, strict=False):
            if launcher is None:
                step.run(tensors)
                continue
            arguments = step.arguments.copy()
            for at, base, offset in step.slots:
                arguments[at] = addresses[base] + offset
            for at, base, offset, descriptor_at in step.descriptors:
                arguments[at] = descriptor_at(addresses[base] + offset)
            launcher(step.programs, stream, arguments)

    def run_through_triton(self, tensors: list[Tensor]) -> None:
        """Launch in Triton's usual way, which its interpreter needs."""
        for step in self.steps:
            if isinstance(step, _TorchStep):
                step.run(tensors)
            else:
                step.launch.through_triton(step.programs, step.views(tensors), step.scalars)

    def _find_launchers(
        self, tensors: list[Tensor], small: tuple[bool, ...] | None
    ) -> list[Launcher | None]:
        """Look up each step's compiled kernel, and first compile those that are missing."""
        keys, missing = [], {}
        for step in self.steps:
            key = None
            if isinstance(step, _KernelStep):
                key = step.launch, small and tuple([small[base] for _, base, _ in step.slots])
                if key[1] not in step.launch.launchers:
                    missing[key] = step.views(tensors), step.scalars
            keys.append(key)
        if missing:
            load_together(missing, self._op, self._device)
        found = self._launchers[small] = [key and key[0].launchers[key[1]] for key in keys]
        return found
