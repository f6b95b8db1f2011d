"""Saved programs hold our op schemas. A schema may gain trailing optional arguments, no more."""

import pytest
import torch
from op_samples import OPS, Attention, dynamic_shapes, sample
from support import ROOT

import torchattn_ops.distributed
import torchattn_ops.integrations

DATA = ROOT / "tests" / "data"


class EveryOp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleList(map(Attention, OPS))

    def forward(self, inputs):
        return [part(tensors) for part, tensors in zip(self.parts, inputs, strict=True)]


def inputs(length):
    return [tuple(x.cpu() for x in sample(op, length)) for op in OPS]


def test_schemas_are_pinned():
    names = [
        name.split("::")[1]
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("rocmattn::")
    ]
    schemas = sorted(str(getattr(torch.ops.rocmattn, name).default._schema) for name in names)
    assert schemas == (DATA / "schemas.txt").read_text().splitlines()


@pytest.mark.parametrize("path", sorted(DATA.glob("*.pt2")), ids=lambda path: path.name)
def test_a_released_program_still_loads(path):
    program, tensors = torch.export.load(path).module(), inputs(133)
    out = program(tensors)
    assert torchattn_ops.call_counts() == {(op, "torch"): 1 for op in OPS}
    torch.testing.assert_close(out, EveryOp()(tensors), rtol=0, atol=0)


if __name__ == "__main__":  # run once for each release, on the oldest torch supported
    shapes = [dynamic_shapes(op, torch.export.Dim("length")) for op in OPS]
    exported = torch.export.export(EveryOp(), (inputs(10),), dynamic_shapes=(shapes,))
    exported.example_inputs = None
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds local paths
    torch.export.save(exported, DATA / f"ops-{torchattn_ops.__version__}.pt2")
