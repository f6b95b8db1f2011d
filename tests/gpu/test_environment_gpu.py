"""A GPU on which Triton is installed but cannot work."""

from support import needs_gpu, run_python

SCRIPT = """
import torch, torchattn_ops
from torchattn_ops import reference, sage
q = torch.randn(1, 2, 70, 64, device="cuda")
for _ in range(2):
    assert reference.relative_error(sage(q, q, q), reference.sage(q, q, q)) < 0.045
assert torchattn_ops.call_counts() == {("sage", "torch"): 2}
print(torchattn_ops.explain("sage", q, q, q).refused["triton"])
"""


@needs_gpu
def test_triton_without_a_c_compiler(tmp_path):
    env = {"CC": str(tmp_path / "absent"), "TRITON_CACHE_DIR": str(tmp_path)}
    done = run_python("-c", SCRIPT, env=env)
    assert "absent" in done.stdout
    assert done.stderr.count("FallbackWarning:") == 1
