"""Models of Hopper's shared memory and of its asynchronous units: TMA, mbarriers and wgmma."""

import math
import threading
from types import SimpleNamespace

import torch

from . import numbers
from .program import Program


class Shared:
    """A view of shared memory. An element is `valid` from when it is written until its refill."""

    def __init__(self, values, valid):
        self.values, self.valid = values, valid
        self.shape, self.dtype = list(values.shape), numbers.DTYPES[values.dtype]

    def _view(self, change):
        return Shared(change(self.values), change(self.valid))

    def index(self, at):
        assert 0 <= int(at) < self.shape[0]
        return self._view(lambda x: x[int(at)])

    def slice(self, start, length):
        return self._view(lambda x: x.narrow(0, int(start), int(length)))

    def permute(self, order):
        return self._view(lambda x: x.permute(order))

    def reshape(self, shape):
        return self._view(lambda x: x.view(shape))

    def read(self):
        assert self.valid.all(), "a dot reads shared memory that is being filled, or never was"
        return self.values


class Barriers(list):
    index = list.__getitem__


class Barrier:
    """An mbarrier. Its phase ends once all arrivals and all the expected TMA bytes are in."""

    def init(self, count):
        self.count = self.missing = count
        self.phase, self.expected, self.copies = 0, 0, []
        Program.running.barriers.append(self)

    def invalidate(self):
        assert not self.copies, "a barrier is given up before its copies have landed"

    def expect(self, size, wanted=True):
        if wanted:
            self.expected += int(size)
            self.arrive()

    def arrive(self):
        assert self.missing > 0, "a barrier is used again before its phase has ended"
        self.missing -= 1
        if not self.expected:
            self._try_to_end_phase()

    def wait(self, phase, wanted=True):
        if wanted:
            Program.running.wait_until(lambda: self.phase != int(phase) or self._try_to_end_phase())

    def _try_to_end_phase(self):
        if self.missing or self.expected != sum(tile.nbytes for _, tile in self.copies):
            return False
        for to, tile in self.copies:
            to.values.copy_(tile)
            to.valid.fill_(True)
        self.phase, self.missing, self.expected, self.copies = 1 - self.phase, self.count, 0, []
        return True


def allocate_shared_memory(dtype, shape, layout, value=None):
    shape = [int(size) for size in shape]
    if layout is Barriers:
        return Barriers(Barrier() for _ in range(shape[0]))
    if value is None:
        values = torch.empty(shape, dtype=numbers.TORCH_DTYPES[dtype])
    else:
        values = numbers.to_torch(value.handle)
    return Shared(values, torch.full(shape, value is not None))


def tile_descriptor(tensor, tile):
    steps = [tensor.data_ptr(), *(stride * tensor.itemsize for stride in tensor.stride()[:-1])]
    assert tensor.stride(-1) == 1 and all(step % 16 == 0 for step in steps) and max(tile) <= 256
    block = SimpleNamespace(shape=list(tile), nbytes=math.prod(tile) * tensor.itemsize)
    dtype = numbers.DTYPES[tensor.dtype]
    return SimpleNamespace(base=tensor, dtype=dtype, block_type=block, layout=None)


def tma_load(descriptor, at, barrier, to, wanted=True):
    if not wanted:
        return
    assert to.shape == descriptor.block_type.shape and min(map(int, at)) >= 0
    box = zip(map(int, at), to.shape, strict=True)
    found = descriptor.base[tuple(slice(start, start + size) for start, size in box)]
    tile = torch.zeros_like(to.values)
    tile[tuple(map(slice, found.shape))] = found
    to.valid.fill_(False)
    barrier.copies.append((to, tile))


def _read(operand):
    if isinstance(operand, Dot):
        return operand.result
    return operand.read() if isinstance(operand, Shared) else numbers.to_torch(operand.handle)


class Dot:
    """A wgmma in flight. Its operands must not change between its issue and the wait for it."""

    def __init__(self, a, b, acc, use_acc):
        self._operands = [(x, _read(x).clone()) for x in (a, b) if isinstance(x, Shared)]
        start = _read(acc) if use_acc else torch.zeros_like(_read(acc))
        self.result = numbers.add_product(start, _read(a), _read(b))

    def finish(self):
        for operand, before in self._operands:
            bits = [x.contiguous().view(torch.uint8) for x in (operand.read(), before)]
            assert torch.equal(*bits), "a stage is refilled while a dot reads it"


def warpgroup_mma(a, b, acc, use_acc=True, is_async=False):
    dot = Dot(a, b, acc, use_acc)
    Program.running.dots[threading.current_thread()].append(dot)
    return dot if is_async else warpgroup_mma_wait(0, [dot])


def warpgroup_mma_wait(outstanding, deps):
    Program.running.wait_until(lambda: True)
    in_flight = Program.running.dots[threading.current_thread()]
    while len(in_flight) > outstanding:
        in_flight.pop(0).finish()
    assert not set(deps) & set(in_flight), "a dot's result is used while it is in flight"
    results = [numbers.to_tensor(dot.result) for dot in deps]
    return results[0] if len(results) == 1 else results


def fence_async_shared():
    pass
