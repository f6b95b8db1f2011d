"""The path that every call on a Radeon takes: Triton's HIP driver and launcher, on a stub."""

import json
import os
import shutil
import sys

import pytest
from support import ROOT, run_python

from torchattn_ops.measure.doctor.checks import CHECKS

pytest.importorskip("triton.backends.amd.driver")
pytestmark = [
    pytest.mark.machine_code,
    pytest.mark.skipif(
        sys.platform != "linux" or not shutil.which(os.environ.get("CC", "cc")),
        reason="the stub is built for Linux, with a C compiler",
    ),
]
COMPILING = {"TRITON_INTERPRET": None}


def test_direct_launches_reach_hip_as_tritons_own_do(tmp_path):
    done = run_python(ROOT / "tests/support/hip_launches.py", tmp_path, env=COMPILING)
    direct = json.loads(done.stdout)
    assert set(direct) == {check.op for check in CHECKS} and all(direct.values())


WITHOUT_A_PIECE = """
import os, sysconfig, torch, torchattn_ops
from triton.backends import backends
for name, backend in backends.items():
    backend.driver.is_active = staticmethod(lambda name=name: name == "amd")
folder, paths = os.environ["TRITON_CACHE_DIR"], sysconfig.get_paths
{}
with torchattn_ops.testing.assume_target("gfx1201"):
    for dim in (32, 64):
        q = torch.randn(1, 2, 70, dim)
        torchattn_ops.sage(q, q, q)
assert torchattn_ops.call_counts() == {{("sage", "torch"): 2}}
"""


@pytest.mark.parametrize(
    ("removal", "remedy"),
    [
        ("os.environ.pop('CC', None); os.environ['PATH'] = folder", "no C compiler; install one"),
        (
            "sysconfig.get_paths = lambda *a, **k: paths(*a, **k) | {'include': folder}",
            "; install Python's headers",
        ),
    ],
    ids=["compiler", "Python.h"],
)
def test_the_fallback_warning_names_what_the_launcher_lacks(tmp_path, removal, remedy):
    library = tmp_path / "libamdhip64.so"
    library.touch()  # the build fails before it is read
    env = {**COMPILING, "TRITON_CACHE_DIR": str(tmp_path), "TRITON_LIBHIP_PATH": str(library)}
    said = run_python("-c", WITHOUT_A_PIECE.format(removal), env=env).stderr
    (warning,) = (line for line in said.splitlines() if "FallbackWarning:" in line)
    assert remedy in warning
