"""The GPUs that torch sees, and the one that a command uses unless it is told."""

from __future__ import annotations

import argparse
import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from torchattn_ops.core.target import Target, target_of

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
    """In torch's order, in which ROCm can put a processor's graphics before the card."""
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
    """A discrete GPU if there is one, and one that the kernels serve if there is a choice."""
    gpus = list_gpus()
    return max(gpus, key=_merit).device if gpus else torch.device("cpu")


def describe_gpus(chosen: torch.device) -> dict[str, str]:
    """A line for each GPU, under the name that `--device` takes."""
    return {
        str(gpu.device): f"{gpu}{' (used here)' * (gpu.device == chosen)}" for gpu in list_gpus()
    }


def made_current(device: torch.device) -> torch.cuda.device:
    """A context in which timers, streams and Triton use this device, and not torch's first."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def _parse_device(text: str) -> torch.device:
    if text == "auto":
        return default_device()
    if text == "cpu":
        return torch.device(text)
    kind, _, index = text.partition(":")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise argparse.ArgumentTypeError(f"expected auto, cpu, cuda or cuda:N, got {text!r}")
    if int(index or 0) >= (count := len(list_gpus())):
        raise argparse.ArgumentTypeError(f"there is no {text}; torch sees {count} GPUs")
    return torch.device(kind, int(index)) if index else default_device()


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        type=_parse_device,
        default="auto",
        help="cpu, cuda or cuda:N; AMD GPUs are cuda too (default: a discrete GPU if there is one)",
    )


def memory_of(device: torch.device) -> int | None:
    """In bytes; None where the system cannot be asked."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
