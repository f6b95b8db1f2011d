"""Make torch answer as on an AMD GPU, while every tensor stays on the CPU."""

import importlib
import os
import runpy
import types
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"

import exact_interpreter
import torch
import torch._dynamo  # it asks about the GPU once, and is to get the true answer


def pretend(arch):
    runpy.run_path(str(Path(__file__).parents[1] / "quick_interpreter.py"))["install"]()
    exact_interpreter.install()
    properties = types.SimpleNamespace(
        gcnArchName=arch, name=arch, major=int(arch[3:-2]), minor=int(arch[-2]),
        multi_processor_count=2, total_memory=32 << 30, warp_size=32,
    )  # fmt: skip
    torch.version.hip = "7.2.0"
    torch.cuda.get_device_properties = lambda device=None: properties
    torch.cuda.get_device_capability = lambda device=None: (properties.major, properties.minor)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.accelerator.empty_cache = lambda: None


def error(actual, expected):
    """The largest relative L2 error of any token."""
    actual, expected = actual.flatten(1).double(), expected.flatten(1).double()
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


def outcome(errors):
    """The ops' calls since the last reset, and the errors."""
    calls = importlib.import_module("torchattn_ops").call_counts()
    return {"counts": {" on ".join(key): count for key, count in calls.items()}, "errors": errors}


def score_error(actual, expected, is_live):
    """The relative L2 error of the scores that the engine reads."""
    return error(actual[is_live][None], expected[is_live][None])
