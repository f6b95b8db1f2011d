"""A Triton driver that compiles each launch for a target and runs nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from triton.backends.compiler import GPUTarget

from torchattn_ops.core._compat.triton import active_driver, cached_file, constants_of, cuobjdump
from torchattn_ops.core.dual_issue import with_waits
from torchattn_ops.core.target import Target
from torchattn_ops.measure.compile.assembly import Code, read_amd, read_nvidia
from torchattn_ops.testing import assume_target


@dataclass
class Kernel:
    """One compiled kernel. Its fields are those of `compile --json`."""

    name: str
    warps: int
    stages: int
    shared_memory: int
    code: Code
    useful: int | None = None  # of the main loop's matrix instructions, those that attention needs
    waves: float | None = None  # on each SIMD, given the registers, the LDS and whole programs


def _useful(code: Code, constants: dict[str, Any], warps: int) -> int | None:
    """Count the main loop's matrix instructions, less those for padding, repeats and fp32."""
    if "BLOCK_N" not in constants or not code.loops or not code.loops[0].products:
        return None
    if "KEYS" in constants:  # the indexer, which has one dot
        channels = constants["KEYS"].dim
    elif "SHAPE" in constants:
        channels = 2 * constants["SHAPE"].dim / constants["SHAPE"].slabs
    elif "LAZY" in constants:
        channels = constants["FMT"].dim + constants["FMT"].dim_v
    else:
        return None
    needed, loop = constants["BLOCK_M"] * constants["BLOCK_N"] * channels, code.loops[0]
    return round(loop.matrix * needed / (loop.products * warps))


def _waves(code: Code, metadata: Any, target: Target) -> float | None:
    """Count the waves on a SIMD. Four share an LDS, on RDNA twice what a program may use."""
    if code.waves is None:
        return None
    lds = target.shared_memory * (1 if target.family == "cdna" else 2)
    programs = min(4 * code.waves // metadata.num_warps, lds // max(metadata.shared, 1))
    return programs * metadata.num_warps / 4


def _describe(source: Any, metadata: Any, target: Target) -> Kernel:
    innermost = metadata.name.startswith("grad_")  # an outer loop goes over grouped heads
    if metadata.target.backend == "hip":
        with open(cached_file(source, metadata, "amdgcn")) as file:
            assembly = file.read()
        if target.family == "rdna3":  # as it is launched
            assembly = with_waits(assembly)
        code = read_amd(assembly, innermost)
    else:
        code = read_nvidia(cuobjdump(), cached_file(source, metadata, "cubin"), innermost)
    return Kernel(
        metadata.name,
        metadata.num_warps,
        metadata.num_stages,
        metadata.shared,
        code,
        useful=_useful(code, constants_of(source), metadata.num_warps),
        waves=_waves(code, metadata, target),
    )


class _Driver:
    """Answers Triton as a GPU's driver would, and lists each kernel in place of launching it."""

    launched: list[Kernel] = []  # noqa: RUF012 (Triton keeps launchers beyond their driver)

    def __init__(self, target: Target) -> None:
        self.target, self.utils = target, self

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        kernel = _describe(source, metadata, self.target)
        return lambda *args: None if kernel in self.launched else self.launched.append(kernel)

    def get_current_target(self) -> GPUTarget:
        if self.target.vendor == "nvidia":
            return GPUTarget("cuda", int(self.target.arch[2:]), 32)
        return GPUTarget("hip", self.target.arch, 64 if self.target.family == "cdna" else 32)

    def get_current_device(self) -> str:
        return f"absent {self.target.arch}"  # Triton keeps compiled kernels apart by device

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_properties(self, device: object) -> dict[str, int]:
        return {"max_shared_mem": self.target.shared_memory}

    def load_binary(self, *args: object) -> tuple[object, object, int, int, int]:
        return self, self, 0, 0, 1024  # module, function, registers, spills, most threads

    def unload_module(self, module: object) -> None:
        """Nothing was loaded."""


@contextlib.contextmanager
def compiling_for(arch: str) -> Iterator[list[Kernel]]:
    """Compile the launches made on CPU tensors in this block, and list their kernels.

    A kernel that needs more shared memory than the target has raises, as it would there.
    """
    with assume_target(arch) as target, active_driver(_Driver(target)):
        _Driver.launched = []
        yield _Driver.launched
