"""The ways to replace a module's SDPA, for tests that try each."""

import contextlib

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager
from torch.fx import symbolic_trace

import torchattn_ops
from support.hosts import ops_run
from torchattn_ops import patch_sdpa, replace_sdpa

LOSSY = {"min_tokens": 0, "sol": {"tau": 3.0}, "backend": "torch"}  # any use of it shows


@pytest.fixture(autouse=True)
def quick_backend(monkeypatch):
    """Inductor's tracing, without its code generation."""
    monkeypatch.setattr(
        "torch._inductor.compile", lambda graph, inputs, _: aot_eager(graph, inputs)
    )
    torch.compiler.reset()


def served():
    count = ops_run().total()
    torchattn_ops.reset_call_counts()
    return count


@contextlib.contextmanager
def replaced(way, module, **options):
    options = LOSSY | options
    if way == "backend":
        yield torch.compile(module, backend="rocmattn", options=options, fullgraph=True)
    elif way == "symbolic_trace":
        yield replace_sdpa(symbolic_trace(module), **options)
    else:
        with patch_sdpa(**options):
            backend = "inductor" if way == "inductor" else "aot_eager"
            yield module if way == "eager" else torch.compile(module, backend=backend)
