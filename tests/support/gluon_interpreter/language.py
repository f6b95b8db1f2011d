"""The stand-in for `torchattn_ops.core._compat.gluon`, with models of the kernels' inline PTX."""

import functools
import inspect
import threading
from types import SimpleNamespace

import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, interpreter_semantic

from . import hopper, numbers
from .hopper import Barrier, Barriers, tile_descriptor, tma_load
from .program import Exit, Program

__all__ = ["barrier", "gl", "gluon", "hopper", "mbarrier", "tile_descriptor", "tma_load"]


class _Function(InterpretedFunction):
    def __init__(self, function, **options):
        function.__globals__["_tl"] = tl  # the interpreter patches the modules that it finds there
        super().__init__(function, **options)
        self.is_launched = False

    def rewrite(self):
        function = super().rewrite()
        if not self.is_launched:
            return function

        @functools.wraps(self.fn)
        def program(**arguments):
            Program().run(function, arguments)

        program.__signature__ = inspect.signature(self.fn)
        return program

    def run(self, *args, **kwargs):
        self.is_launched = True
        return super().run(*args, **kwargs)


def _plain(x):
    return x.value if isinstance(x, tl.constexpr) else x


def _on_plain_values(function):
    return lambda *arguments: function(*map(_plain, arguments))


def _any_in_program(vote):
    program = Program.running
    program.votes[threading.current_thread()] = bool(vote)
    program.wait_until(lambda: len(program.votes) == program.partitions)
    return interpreter_semantic.to_tensor(int(any(program.votes.values())))


def _low_bytes_of_halves(x):
    halves = numbers.to_torch(x.handle).relu().half()
    return numbers.to_tensor(torch.where(halves.isnan(), -1, halves.view(torch.int16)).char())


def _exit_if(leaves):
    if leaves:
        raise Exit


_ASSEMBLY = {
    "bar.red.or": _any_in_program,
    "cvt.rn.relu.f16x2": _low_bytes_of_halves,
    "xor.b32 $0, $1, 0x7f7f7f7f": lambda x: x ^ 0x7F,
    "%ctaid.x": lambda: tl.program_id(0),
    "@p exit": _exit_if,
    "prefetch": lambda at: None,
}


def _inline_asm(text, constraints, operands, *result):
    text = _plain(text)
    if not text:
        return operands[0]
    (meaning,) = (meaning for part, meaning in _ASSEMBLY.items() if part in text)
    return meaning(*operands)


def _nothing(*args, **kwargs):
    return None


class _Language(SimpleNamespace):
    def __getattr__(self, name):
        return _nothing if name.endswith("Layout") else getattr(tl, name)


tl.block_type.layout = None
gl = _Language(
    NVMMASharedLayout=SimpleNamespace(get_default_for=_nothing),
    allocate_shared_memory=hopper.allocate_shared_memory,
    arange=lambda start, end, layout: tl.arange(start, end),
    convert_layout=lambda x, layout, assert_trivial=False: x,
    full=lambda shape, value, dtype, layout: tl.full(shape, value, dtype),
    full_like=lambda x, value: tl.full(x.shape, value, x.dtype),
    inline_asm_elementwise=_inline_asm,
    to_tensor=interpreter_semantic.to_tensor,
    warp_specialize=lambda partitions, warps, registers: Program.running.specialise(partitions),
    zeros=lambda shape, dtype, layout: tl.full(shape, 0, dtype),
)
gluon = SimpleNamespace(jit=_Function, constexpr_function=_on_plain_values)
mbarrier = SimpleNamespace(MBarrierLayout=lambda: Barriers, **vars(Barrier))
barrier = _nothing
