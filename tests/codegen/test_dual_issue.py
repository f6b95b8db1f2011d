"""No kernel of ours reaches an RDNA3 chip with a dual-issue pair that can read a stale value."""

import json

import pytest
from support import ROOT, run_python

pytestmark = pytest.mark.machine_code
pytest.importorskip("triton")


def loaded(arch, **env):
    """For each code object: its kernel's name, the exposed pairs, and the waits that it gained."""
    script, env = ROOT / "tests/support/loaded_code.py", {"TRITON_INTERPRET": None, **env}
    *ours, foreign = json.loads(run_python(script, arch, env=env).stdout)
    assert foreign[0] == "somebody_elses_kernel" and foreign[2] == 0
    assert all(exposed == waits for _, exposed, waits in ours), ours
    if not any(exposed for _, exposed, _ in ours):
        pytest.skip("this Triton's LLVM forms no such pair")
    assert foreign[1] > 0
    return ours


def test_the_driver_gets_the_waits_also_from_the_disk_cache():
    assert loaded("gfx1151") == loaded("gfx1151")
