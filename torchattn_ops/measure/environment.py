"""The GPUs that torch sees, the one that commands use by default, and the installed software."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from torchattn_ops import __version__
from torchattn_ops.core.target import Target, runtime_version, target_of

AMD_VARIABLE = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
# ROCm and Windows builds of Triton are distributed under other names.
_DISTRIBUTIONS = {
    "triton": ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton", "triton-windows"),
    "aiter": ("amd-aiter",),
}
# The graphics of Ryzen processors. They count as integrated whatever the runtime says.
_RYZEN_GRAPHICS = re.compile(r"gfx(90[29c]|1013|103[3567]|1103|115\w)")


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    name: str
    memory: int  # bytes
    target: Target
    integrated: bool

    def __str__(self) -> str:
        kind = ", integrated" * self.integrated
        return f"{self.name}, {self.target.arch}, {self.memory / 2**30:.0f} GiB{kind}"


def list_gpus() -> list[Gpu]:
    """List the GPUs in torch's order. ROCm can put a processor's graphics before the card."""
    gpus = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        device = torch.device("cuda", index)
        properties, target = torch.cuda.get_device_properties(device), target_of(device)
        flagged = getattr(properties, "is_integrated", False)
        integrated = bool(flagged or _RYZEN_GRAPHICS.fullmatch(target.arch))
        gpus.append(Gpu(device, properties.name, properties.total_memory, target, integrated))
    return gpus


def why_no_gpu() -> str | None:
    """Why torch sees no GPU, where there is a sign that the machine has an AMD one."""
    if torch.cuda.is_available():
        return None
    if torch.version.hip:
        return "this ROCm torch sees no GPU; check the driver as docs/amd.md says"
    if Path("/dev/kfd").exists():
        return "there is an AMD GPU, but this torch is not a ROCm build; see docs/amd.md"
    return None


def _merit(gpu: Gpu) -> tuple[bool, bool, int]:
    # Under HSA_OVERRIDE_GFX_VERSION every chip has one name, so only size may tell them apart.
    # CUDA already lists its fastest GPU first.
    size = gpu.target.compute_units if gpu.target.vendor == "amd" else 0
    return not gpu.integrated, gpu.target.family is not None, size


def default_device() -> torch.device:
    """Choose a discrete GPU if there is one, and one that the kernels serve if possible."""
    gpus = list_gpus()
    return max(gpus, key=_merit).device if gpus else torch.device("cpu")


def _describe_gpus(chosen: torch.device) -> dict[str, str]:
    """A line for each GPU, under the name that `--device` takes."""
    return {
        str(gpu.device): f"{gpu}{' (used here)' * (gpu.device == chosen)}" for gpu in list_gpus()
    }


def made_current(device: torch.device) -> torch.cuda.device:
    """A context in which timers, streams and Triton use this device, and not torch's first."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def memory_of(device: torch.device) -> int | None:
    """The device's memory in bytes, or None where the system cannot be asked."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def installed_version(package: str) -> str | None:
    """The version of the distribution that provides `package`, without importing it."""
    for name in _DISTRIBUTIONS.get(package, (package,)):
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
        return version if name == package else f"{version} ({name})"
    return None


def describe_environment(device: torch.device) -> dict[str, str]:
    """The facts that head every report, by their names."""
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        hardware = f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB"
    else:
        hardware = f"{platform.machine()} CPU, threads: {torch.get_num_threads()}"
    return {
        "torchattn-ops": __version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "torch": str(torch.__version__),
        "runtime": runtime_version(),
        "triton": installed_version("triton") or "not installed",
        "device": hardware,
        "arch": target_of(device).arch,
        **_describe_gpus(device),
        **_amd_variable(device),
    }


def _amd_variable(device: torch.device) -> dict[str, str]:
    is_amd = target_of(device).vendor == "amd"
    return {AMD_VARIABLE: os.environ.get(AMD_VARIABLE, "not set")} if is_amd else {}


def math_note(environment: Mapping[str, str]) -> str:
    """Explain to the user what it means that SDPA takes its math kernel."""
    note = "torch's math kernel is slow, and its memory is quadratic in the length."
    if environment.get(AMD_VARIABLE) in (None, "1"):
        return note
    return f"{note} On many Radeons, torch has fused kernels only with {AMD_VARIABLE}=1."
