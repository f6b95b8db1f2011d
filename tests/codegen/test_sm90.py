"""If the sm90 kernels fail to compile on some Triton release, the portable kernels serve."""

import pytest
from support import run_python

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.machine_code


RENAMED = """
import torch, torchattn_ops
from triton.experimental.gluon import language
from torchattn_ops.measure.compile.driver import compiling_for

for name in {"barrier", "thread_barrier"} & set(vars(language)):
    delattr(language, name)
q = torch.zeros(1, 9, 64, 512, dtype=torch.bfloat16)
args = (q, q[0, 0], q[0, 0], torch.zeros(64), torch.zeros(1, 9, 8, dtype=torch.int32), 8)
with compiling_for("sm90") as kernels:
    for backend in ("auto", "auto", "triton"):
        torchattn_ops.sparse_dsv4(*args, backend=backend)
    route = torchattn_ops.explain("sparse_dsv4", *args)
assert torchattn_ops.call_counts() == {("sparse_dsv4", "triton"): 3}
print(*(kernel.name for kernel in kernels), route.kernels, route.why_portable)
"""


@pytest.mark.skipif(triton.__version__.startswith("3.5."), reason="its Gluon is not used")
def test_a_gluon_name_that_has_gone_leaves_the_portable_kernel():
    done = run_python("-c", RENAMED, env={"TRITON_INTERPRET": None})
    assert done.stdout.startswith("dsv4_kernel portable") and "language.barrier" in done.stdout
    assert done.stderr.count("The slower portable kernels serve instead") == 1
