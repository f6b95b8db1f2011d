"""What was written for, or saved by, an earlier release still works."""

import json

import pytest
import torch
from support import LOOPBACK, released, run_python
from support.op_samples import OPS
from support.released import DATA

import torchattn_ops


def of_each_release(pattern):
    paths = sorted(DATA.glob(pattern))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


SCHEMAS = """
import torch, torchattn_ops
for name in sorted(torch._C._dispatch_get_all_op_names()):
    if name.startswith("rocmattn::"):
        print(getattr(torch.ops.rocmattn, name.split("::")[1]).default._schema)
"""


@pytest.mark.slow
def test_the_import_registers_every_op_with_its_pinned_schema():
    """A schema may gain optional arguments, or let a tensor be None; no more."""
    assert run_python("-c", SCHEMAS).stdout == (DATA / "schemas.txt").read_text()


@of_each_release("interface-*.json")
def test_documented_names_and_flags_keep_their_signatures(path):
    now = released.names() | released.flags()
    for name, promised in json.loads(path.read_text()).items():
        assert [each for each in now[name] if each in promised] == promised, name
        if " " not in name:  # a function may only gain optional parameters that displace none
            positional = sum("POSITIONAL" in kind for _, kind, _ in promised)
            for at, gained in enumerate(now[name]):
                trailing = gained[1] == "KEYWORD_ONLY" or at >= positional
                assert gained in promised or (trailing and gained[2] is not None), name


def test_the_comfyui_node_file_of_0_2_0_still_loads():
    names = {}
    exec("from torchattn_ops.integrations.comfyui import *", names)  # all that the file does
    assert set(names["NODE_CLASS_MAPPINGS"]) == {"TorchAttnOps", "TorchAttnOpsProbe"}
    assert set(names["NODE_DISPLAY_NAME_MAPPINGS"]) == set(names["NODE_CLASS_MAPPINGS"])


@of_each_release("ops-*.pt2")
def test_a_released_program_still_loads(path):
    program = torch.export.load(path).module()
    ops = [op for op in OPS if f"rocmattn.{op}." in program.code]
    tensors = released.every_op_inputs(133, ops)
    out = program(tensors)
    assert len(ops) >= 5 and torchattn_ops.call_counts() == {(op, "torch"): 1 for op in ops}
    torch.testing.assert_close(out, released.EveryOp(ops)(tensors), rtol=0, atol=0)


PRIVATE_OPS = """
import sys, torch, torchattn_ops
program = torch.export.load(sys.argv[1]).module()
store = torch.distributed.HashStore()
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
q, state = torch.randn(1, 70, 2, 16), torch.tensor([torch.nan, 0, -1], dtype=torch.float64)
sage, sol = torchattn_ops.sage, torchattn_ops.sol
for timestep, scheduled in ((9.0, sage(q, q, q, tensor_layout="NHD")), (8.0, sol(q, q, q))):
    outputs = program(q, torch.tensor(timestep), state)
    assert all(map(torch.equal, outputs, (sage(q, q, q), sol(q, q, q), scheduled)))
"""


@pytest.mark.slow
@of_each_release("private-ops-*.pt2")
def test_the_import_alone_loads_a_program_with_private_ops(path):
    run_python("-c", PRIVATE_OPS, path, env=LOOPBACK)
