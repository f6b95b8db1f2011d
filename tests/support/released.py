"""What a release promises: its documented names and flags, and the programs that it exported.

Run as a script once for each release, on the oldest torch supported, it writes them to data/.
"""

import argparse
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

import torch

import torchattn_ops
from support.op_samples import OPS, Attention, dynamic_shapes, sample
from torchattn_ops.distributed import ulysses_sage, ulysses_sol

DATA = Path(__file__).parents[1] / "data"
# What the docs and examples show, as paths within the package. Every other name may move.
DOCUMENTED = """
    ArgumentError BackendError FallbackWarning
    block_sparse sage sage_varlen sage_with_lse sol sol_blocks sparse_dsv4 sparse_dsv4_with_lse
    paged_attention paged_attention_with_lse append_to_cache sage_varlen_with_lse
    dsv4_indexer dsv4_indexer_scores to_block_indices write_fp8_pages Blocks
    call_counts capture_activations count_promotions reset_call_counts explain probe
    Route.kernels Route.profile Route.tiles Route.why_portable
    patch_sdpa replace_sdpa scaled_dot_product_attention sdpa.native_sdpa
    SolAttention SolAttention.__call__ SolAttention.from_config SolAttention.is_dense
    schedule.morton.morton_order distributed.ulysses_sage distributed.ulysses_sol
    integrations.enable_diffusers integrations.register_diffusers_model
    integrations.install_stand_ins integrations.register_transformers integrations.Handle.undo
    integrations.DiffusersHandle.calls integrations.DiffusersHandle.follow
    integrations.DiffusersHandle.reset
    reference.fault reference.relative_error reference.sparse_dsv4 testing.assume_target
""".split()  # noqa: SIM905


def _parameters(value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters
    ]


def names():
    """Map each documented name to its parameters."""
    return {
        f".{name}": _parameters(pkgutil.resolve_name(f"torchattn_ops.{name}"))
        for name in DOCUMENTED
    }


def flags():
    """Map each command's flags to their choices."""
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
    """Calls the private ops, which an exported program can hold although its author names none."""

    def __init__(self):
        super().__init__()
        self.attention = torchattn_ops.SolAttention(dense_steps=1)

    def forward(self, q, timestep, state):
        step = torch.ops.rocmattn._count_step(timestep, state)
        return ulysses_sage(q, q, q), ulysses_sol(q, q, q), self.attention(q, q, q, step=step)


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
    docs = "".join(page.read_text() for page in DATA.parents[1].glob("docs/*.md"))
    shown = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", docs))
    interface = names() | {key: value for key, value in flags().items() if key.split()[1] in shown}
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in interface.items()]
    (DATA / f"interface-{version}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    save()
