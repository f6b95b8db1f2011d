"""Kernels that were compiled side by side are found in Triton's disk cache by the next process."""

import pytest
from support import run_python

pytestmark = pytest.mark.machine_code
pytest.importorskip("triton")

# Threads take the kernels in a given order. It prints each one's key, and compiles nothing.
KEYS = """
import collections, os, sys, torch, torchattn_ops
from torchattn_ops.core import launch, target

gfx1201, keys = target.parse_target("gfx1201"), {}
target._detect, os.cpu_count = lambda device: gfx1201, lambda: 1
launch.deque = lambda wanted: collections.deque([*wanted][:: int(sys.argv[1])])
launch.compat.stream_and_hooks = lambda device: (0, False)

def load(self, tensors, scalars):
    keys[self.kernel.name] = self.kernel.jitted.cache_key
    return [launch.compat.Entry(lambda *arguments: None)]

launch.Launch.load = load
q = torch.empty(1, 1000, 1, 32, dtype=torch.bfloat16)
torchattn_ops.sol(q, q, q, backend="triton")
print(sorted(keys.items()))
"""


def test_a_kernel_s_key_does_not_depend_on_which_thread_is_first():
    forwards, backwards = (
        run_python("-c", KEYS, order, env={"TRITON_INTERPRET": None}).stdout for order in (1, -1)
    )
    assert "sol_kernel" in forwards and forwards == backwards
