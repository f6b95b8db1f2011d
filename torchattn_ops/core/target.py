"""Which GPU a tensor is on, and what that GPU can do."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True, eq=False)
class Target:
    """A device as routing and launch settings see it.

    Targets compare by identity: there is one for each device, and one for each
    `assume_target` block, so nothing cached for an assumed target outlives its block.
    """

    arch: str  # "gfx1201", "sm90", or the device type
    vendor: str | None = None  # "amd" or "nvidia"
    family: str | None = None  # picks the launch settings; None without usable matrix units
    fp8: torch.dtype | None = None  # the FP8 format of the matrix units
    shared_memory: int = 0  # bytes that one program may use
    compute_units: int = 1
    assumed: bool = False  # made by `assume_target`, not detected


# By major version. The rest count as Ampere, including sm12x, which has Ampere's kind of MMA.
_NVIDIA_FAMILIES = {9: "hopper", 10: "blackwell", 11: "blackwell"}
_NVIDIA_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}  # the others have 99


def _amd(arch: str) -> Target:
    def chip(family: str, fp8: torch.dtype | None, compute_units: int) -> Target:
        return Target(
            arch, "amd", family, fp8, shared_memory=64 * 1024, compute_units=compute_units
        )

    # Only the last digit may vary within a family: gfx1250 and gfx1170 have other instructions.
    if re.fullmatch(r"gfx120\w", arch):
        return chip("rdna4", torch.float8_e4m3fn, 32)
    if re.fullmatch(r"gfx11[05]\w", arch):
        return chip("rdna3", None, 32)
    if arch in ("gfx908", "gfx90a"):
        return chip("cdna", None, 104)
    if re.fullmatch(r"gfx94\w", arch):
        return chip("cdna", torch.float8_e4m3fnuz, 304)
    if re.fullmatch(r"gfx9[5-9]\w", arch):
        return chip("cdna", torch.float8_e4m3fn, 256)
    return Target(arch, "amd")


def why_no_family(target: Target) -> str:
    """Why the kernels do not serve a GPU whose `family` is None."""
    if match := re.fullmatch(r"gfx1([12])\w\w", target.arch):
        namesake = {"1": "RDNA3 (gfx110x, gfx115x)", "2": "RDNA4 (gfx120x)"}[match[1]]
        return (
            f"{target.arch} is not {namesake}, despite its name, and the kernels have no settings "
            "for its matrix units"
        )
    return f"{target.arch} has no matrix units that the kernels are known to be able to use"


def _nvidia(capability: int) -> Target:
    arch = f"sm{capability}"
    if capability < 80:
        return Target(arch, "nvidia")
    return Target(
        arch,
        "nvidia",
        family=_NVIDIA_FAMILIES.get(capability // 10, "ampere"),
        fp8=torch.float8_e4m3fn if capability >= 89 else None,
        shared_memory=_NVIDIA_SHARED_KIB.get(capability, 99) * 1024,
        compute_units=132,
    )


def parse_target(arch: str) -> Target:
    """Describe an architecture given by name: "gfx1201", "gfx942:xnack-", "sm90" or "cpu"."""
    name = arch.split(":")[0]
    if name.startswith("gfx"):
        return _amd(name)
    if match := re.fullmatch(r"sm_?(\d{2,3})a?", name):
        return _nvidia(int(match[1]))
    if name == "cpu":
        return Target(name)
    raise ValueError(f"arch must look like 'gfx1201', 'sm90' or 'cpu', got {arch!r}")


@functools.cache
def _detect(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target(device.type)
    properties = torch.cuda.get_device_properties(device)
    # ROCm reports a compute capability that looks like NVIDIA's, so only the name is reliable.
    if torch.version.hip:
        target = _amd(properties.gcnArchName.split(":")[0])
    else:
        target = _nvidia(10 * properties.major + properties.minor)
    return replace(target, compute_units=properties.multi_processor_count)


assumed_targets: list[Target] = []  # the stack behind testing.assume_target


def target_of(device: torch.device) -> Target:
    """The target that calls on `device` are routed and tuned for."""
    return assumed_targets[-1] if assumed_targets else _detect(device)


@functools.cache
def has_several_gpus() -> bool:
    """Whether torch sees more than one GPU.

    The answer is cached, and can change until CUDA starts. So call this only once a tensor is on a
    GPU.
    """
    return torch.cuda.device_count() > 1


def is_capturing(device: torch.device) -> bool:
    """Whether work on the device is being recorded in a CUDA graph."""
    if device.type != "cuda":
        return False
    if not has_several_gpus():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def runtime_version() -> str:
    """The GPU runtime that torch was built for."""
    if torch.version.hip:
        return f"ROCm {torch.version.hip}"
    return f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPU only"
