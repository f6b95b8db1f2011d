"""The software and hardware that a report was made on."""

from __future__ import annotations

import importlib.metadata
import platform

import torch

from torchattn_ops import __version__
from torchattn_ops.cli.baseline import amd_variable
from torchattn_ops.cli.devices import describe_gpus
from torchattn_ops.core.target import runtime_version, target_of

# ROCm and Windows builds of Triton are distributed under other names.
_DISTRIBUTIONS = {
    "triton": ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton", "triton-windows"),
    "aiter": ("amd-aiter",),
}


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
        **describe_gpus(device),
        **amd_variable(device),
    }
