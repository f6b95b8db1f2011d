"""Importing the package, and running where parts of the stack are missing."""

import pytest
from support import run_python

CALLS = """
import torch, torchattn_ops
from torchattn_ops import reference
q = torch.randn(1, 2, 70, 64)
with torchattn_ops.testing.assume_target({arch!r}):
    for _ in range(2):
        error = reference.relative_error(torchattn_ops.sage(q, q, q), reference.sage(q, q, q))
        assert error < 0.045
    print(torchattn_ops.explain("sage", q, q, q).refused["triton"])
assert torchattn_ops.call_counts() == {{("sage", "torch"): 2}}
"""


def on(arch):
    return CALLS.format(arch=arch)


def test_import_only_registers_the_ops():
    script = """
import sys, torch
before = set(sys.modules)
import torchattn_ops
heavy = ("triton", "torch._dynamo", "torch.distributed", "sympy", "rich", "aiter", "sageattention")
assert not [name for name in set(sys.modules) - before if name.startswith(heavy)]
assert not torch.cuda.is_initialized()
print(torch.ops.rocmattn.sol.default)
"""
    assert run_python("-c", script).stdout.strip() == "rocmattn.sol.default"


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("import sys; sys.modules['triton'] = None" + on("gfx1201"), "Triton is not installed"),
        (on("gfx1030"), "gfx1030 has no matrix units"),
        (on("gfx1999"), "gfx1999 has no matrix units"),
        (on("gfx1250"), "gfx1250 is not RDNA4"),
        (on("sm75"), "sm75 has no matrix units"),
    ],
    ids=["no Triton", "RDNA2", "unknown chip", "a namesake", "Turing"],
)
def test_a_slower_route_says_why_once(script, reason):
    done = run_python("-c", script)
    assert reason in done.stdout
    assert done.stderr.count(reason) == 1
