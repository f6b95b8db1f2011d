"""What a release promises: its names with their signatures, its flags, and programs saved by it.

Run as a script once for each release, on the oldest torch supported, it writes them to data/.
"""

import argparse
import importlib
import inspect
import json
import pickle
from pathlib import Path

import torch
import torch.nn.functional as F

import torchattn_ops
import torchattn_ops.integrations
from support.op_samples import OPS, Attention, dynamic_shapes, sample
from torchattn_ops.distributed import ulysses_sage, ulysses_sol

DATA = Path(__file__).parents[1] / "data"
MODULES = {
    "": None,  # None: all of its __all__
    ".distributed": None,
    ".integrations": None,
    ".sdpa": None,
    ".graph": ["BACKEND_NAME", "compile_backend", "replace_sdpa"],
    ".schedule": ["SolAttention"],
    ".testing": ["assume_target"],
    ".reference": [*OPS, "TOLERANCE", "relative_error"],
}


def _parameters(value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters
    ]


def names():
    """Each public name, method and property, with its parameters."""
    found = {}
    for path, listed in MODULES.items():
        module = importlib.import_module(f"torchattn_ops{path}")
        for name in listed or module.__all__:
            value = getattr(module, name)
            found[f"{path}.{name}"] = _parameters(value)
            for member in dir(value) if inspect.isclass(value) else ():
                if not member.startswith("_") or member == "__call__":
                    found[f"{path}.{name}.{member}"] = _parameters(getattr(value, member))
    return found


def flags():
    """Each command's options, with their choices."""
    found = {}
    for command in ("bench", "compile", "doctor", "run"):
        parser = argparse.ArgumentParser()
        importlib.import_module(f"torchattn_ops.cli.{command}").configure(parser)
        for action in parser._actions:
            found |= {f"{command} {o}": sorted(action.choices or ()) for o in action.option_strings}
    return found


class EveryOp(torch.nn.Module):
    def __init__(self, ops=OPS):
        super().__init__()
        self.parts = torch.nn.ModuleList(map(Attention, ops))

    def forward(self, inputs):
        return [part(tensors) for part, tensors in zip(self.parts, inputs, strict=True)]


def every_op_inputs(length, ops=OPS):
    return [tuple(x.cpu() for x in sample(op, length)) for op in ops]


class PrivateOps(torch.nn.Module):
    """The ops that a program holds without its author having named them."""

    def __init__(self):
        super().__init__()
        self.attention = torchattn_ops.SolAttention(dense_steps=1)

    def forward(self, q, timestep, state):
        step = torch.ops.rocmattn._count_step(timestep, state)
        return ulysses_sage(q, q, q), ulysses_sol(q, q, q), self.attention(q, q, q, step=step)


def _sdpa(q):
    return F.scaled_dot_product_attention(q, q, q, is_causal=True)


def _save(program, name):
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds local paths
    torch.export.save(program, DATA / f"{name}-{torchattn_ops.__version__}.pt2")


def save():
    version = torchattn_ops.__version__
    length = torch.export.Dim("length", min=65)  # so that sol_blocks has more than one block
    shapes = [dynamic_shapes(op, length) for op in OPS]
    _save(torch.export.export(EveryOp(), (every_op_inputs(70),), dynamic_shapes=(shapes,)), "ops")
    inputs = torch.zeros(1, 70, 2, 16), torch.zeros(()), torch.zeros(3, dtype=torch.float64)
    _save(torch.export.export(PrivateOps(), inputs), "private-ops")
    traced = torchattn_ops.replace_sdpa(torch.fx.symbolic_trace(_sdpa), 4, precision="full")
    objects = traced, torchattn_ops.SolAttention(tau=1.5, dense_layers="0-1")
    (DATA / f"objects-{version}.pickle").write_bytes(pickle.dumps(objects))
    lines = [
        f"{json.dumps(key)}: {json.dumps(value)}" for key, value in (names() | flags()).items()
    ]
    (DATA / f"interface-{version}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    save()
