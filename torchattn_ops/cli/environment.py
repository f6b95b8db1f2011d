"""The software and hardware that a report was made on."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform

import torch

from .. import __version__
from ..target import runtime_version, target_of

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


def _parse_device(text: str) -> torch.device:
    kind, _, index = text.partition(":")
    if text == "cpu":
        return torch.device(text)
    if kind != "cuda" or not (index or "0").isdecimal():
        raise argparse.ArgumentTypeError(f"expected cpu, cuda or cuda:N, got {text!r}")
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise argparse.ArgumentTypeError(f"there is no {text}; torch sees {count} GPUs")
    return torch.device(kind, int(index or 0))


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        type=_parse_device,
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="cpu, cuda or cuda:N; AMD GPUs are cuda too (default: %(default)s)",
    )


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
    }
