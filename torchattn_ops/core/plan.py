"""A plan: the kernel launches of one call, as data that can be replayed on other tensors.

An op's `plan.py` builds it once for a signature, from `Buffer`s that stand for tensors. Running it
allocates one workspace and the outputs, fills each launch's slots with addresses, and launches.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.core._compat import triton as compat
from torchattn_ops.core._compat.torch import allocator
from torchattn_ops.core.imports import load
from torchattn_ops.core.launch import Example, Launch, Values, load_together
from torchattn_ops.core.spec import Result
from torchattn_ops.core.target import Target, has_several_gpus


def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*itertools.accumulate(shape[:0:-1], operator.mul, initial=1),)[::-1]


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
        return shape, self.strides or _contiguous_strides(shape)


# A step that is ready to run: a function, its arguments, and their pointer and descriptor slots.
# A step in torch has no arguments of its own.
_Bound = tuple[Callable[..., None], list[Any] | None, Sequence[Any], Sequence[Any]]


class _KernelStep(NamedTuple):
    """One launch. Its buffers become the slots that a run fills with addresses."""

    launch: Launch
    programs: int
    pointers: tuple[Buffer | None, ...]
    described: tuple[Buffer, ...]  # those that the kernel takes as TMA descriptors
    scalars: tuple[Any, ...]

    def example(self, tensors: Sequence[Tensor]) -> Example:
        return [x and x.tensor(tensors) for x in (*self.pointers, *self.described)], self.scalars

    def bind(self, entry: compat.Entry) -> _Bound:
        """Lay out the arguments of `entry.run`, and note where the slots are."""
        launch, programs, pointers, described, scalars = self
        run, head, expand = entry
        template = [programs, 1, 1, None, *head, *pointers, *described, *scalars, *launch.constants]
        first = 4 + len(head)
        slots = [(at, x.base, x.offset) for at, x in enumerate(pointers, first) if x]
        # A descriptor may expand to several arguments, so the last is filled in first.
        tma_slots = described and [
            (first + len(pointers) + n, x.base, _describer(x, launch.tma_tiles[n], expand, n))
            for n, x in reversed([*enumerate(described)])
        ]
        return run, template, slots, tma_slots


def _describer(
    buffer: Buffer, tile: tuple[int, ...], expand: Callable[[Any, int], list[Any]], n: int
) -> Callable[[int], list[Any]]:
    """A function from the address of the buffer's tensor to its TMA descriptor's arguments."""
    gluon, layout = load("core._compat.gluon"), buffer.layout()
    last: tuple[Any, Any] = None, None  # torch's allocator mostly hands out one address again

    def describe(address: int) -> list[Any]:
        nonlocal last
        known, arguments = last
        if known != address:
            descriptor = gluon.descriptor_at(address + buffer.offset, buffer.dtype, *layout, tile)
            last = _, arguments = address, expand(descriptor, n)
        return arguments

    return describe


class _TorchStep(NamedTuple):
    function: Callable[..., object]
    arguments: tuple[Any, ...]

    def run(self, tensors: Sequence[Tensor]) -> None:
        self.function(*[x.tensor(tensors) if type(x) is Buffer else x for x in self.arguments])


class _Scope:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._used_bytes = plan, plan.used_bytes

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self._plan.used_bytes = self._used_bytes


class Plan:
    """Build it with `scratch`, `output`, `launch` and `call`; then call it with tensors.

    It serves any tensors that have the shapes, strides, dtypes and alignment of `examples`, and
    keeps none of them. It returns its outputs in the order in which they were declared.
    """

    def __init__(self, op: str, examples: Sequence[Tensor], target: Target) -> None:
        self.inputs = [Buffer(base, tensor.dtype) for base, tensor in enumerate(examples)]
        self.steps: list[_KernelStep | _TorchStep] = []
        self.workspace_bytes = self.used_bytes = 0
        self._outputs: list[tuple[Sequence[int], Sequence[int], torch.dtype]] = []
        self._op, self._device, self._is_amd = op, examples[0].device, target.vendor == "amd"
        self._may_switch_device = examples[0].is_cuda and has_several_gpus()
        self._empty = allocator(examples[0])
        self._is_direct = not target.assumed and not compat.interpreting()
        self._bound: dict[Hashable, list[_Bound]] = {}

    def scratch(self, dtype: torch.dtype, *shape: int) -> Buffer:
        """Reserve uninitialised workspace, aligned to 256 bytes, until the enclosing scope ends."""
        offset = self.used_bytes
        self.used_bytes = end = offset + (math.prod(shape) * dtype.itemsize + 255 & ~255)
        if end > self.workspace_bytes:
            self.workspace_bytes = end
        return Buffer(len(self.inputs), dtype, offset, shape)

    def scope(self) -> _Scope:
        """A `with` block whose scratch memory later steps may reuse."""
        return _Scope(self)

    def output(
        self, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...] | None = None
    ) -> Buffer:
        """Declare the next output, which each run allocates."""
        self._outputs.append((tuple(shape), strides or _contiguous_strides(shape), dtype))
        return Buffer(len(self.inputs) + len(self._outputs), dtype)

    def launch(
        self, launch: Launch, programs: int, scalars: Values, buffers: Mapping[str, Buffer | None]
    ) -> None:
        """Add a kernel launch. The kernel takes the scalars and buffers that it has names for."""
        kernel = launch.kernel
        slots = kernel.pointers(buffers), kernel.described(buffers)
        self.steps.append(_KernelStep(launch, programs, *slots, kernel.scalars(scalars)))

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """Add a step in torch. `function` gets a tensor for each buffer, and writes in place."""
        self.steps.append(_TorchStep(function, arguments))

    def __call__(self, *inputs: Tensor) -> Result:
        if self._may_switch_device and torch.cuda.current_device() != self._device.index:
            with torch.cuda.device(self._device):  # Triton launches on the current device
                return self(*inputs)
        empty, size = self._empty, self.workspace_bytes
        tensors = [*inputs, empty((size,), (1,), torch.uint8) if size else inputs[0]]
        for shape, strides, dtype in self._outputs:
            tensors.append(empty(shape, strides, dtype))
        if self._is_direct:
            self.replay(tensors)
        else:
            self.run_through_triton(tensors)
        return tensors[-1] if len(self._outputs) == 1 else tuple(tensors[len(inputs) + 1 :])

    def replay(self, tensors: list[Tensor]) -> None:
        """Launch the compiled kernels directly, so that Triton inspects no argument."""
        small = None
        if self._is_amd:  # Triton compiles 32-bit buffer addressing for storages under 2 GiB
            small = tuple([x.untyped_storage().nbytes() < 2**31 for x in tensors])
        stream, is_hooked = compat.stream_and_hooks(self._device.index)
        steps = self._bound.get((small, is_hooked)) or self._bind(tensors, small, is_hooked)
        addresses = [*map(Tensor.data_ptr, tensors)]
        for run, template, slots, tma_slots in steps:
            if template is None:
                run(tensors)
                continue
            arguments = template.copy()
            arguments[3] = stream
            for at, base, offset in slots:
                arguments[at] = addresses[base] + offset
            for at, base, describe in tma_slots:
                arguments[at : at + 1] = describe(addresses[base])
            run(*arguments)

    def run_through_triton(self, tensors: list[Tensor]) -> None:
        """Launch in Triton's usual way, which its interpreter needs."""
        for step in self.steps:
            if isinstance(step, _TorchStep):
                step.run(tensors)
            else:
                step.launch.through_triton(step.programs, *step.example(tensors))

    def _bind(
        self, tensors: list[Tensor], small: tuple[bool, ...] | None, is_hooked: bool
    ) -> list[_Bound]:
        """Give each step its compiled kernel, and first compile those that are missing."""
        bound: list[_Bound] = []
        missing = {}
        for step in self.steps:
            if isinstance(step, _TorchStep):
                bound.append((step.run, None, (), ()))
                continue
            key = small and tuple([small[x.base] for x in step.pointers if x])
            if launcher := step.launch.launchers.get(key):
                bound.append(step.bind(launcher[is_hooked]))
            else:
                missing[step.launch, key] = step.example(tensors)
        if missing:
            load_together(missing, self._op, self._device)
            return self._bind(tensors, small, is_hooked)
        self._bound[small, is_hooked] = bound
        return bound
