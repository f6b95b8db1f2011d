"""When a private name of torch, Triton or a host goes, there is an error or a slower route."""

import re

import pytest
from support import ROOT, run_python

PRIVATE = re.compile(
    r"torch\._[A-Za-z]|\._schema|\._current_level|\.node\.hint|\b_orig_mod|environ\._data"
    r"|\._global_mapping|\._supports_sdpa|\._op_dispatcher|triton\.(knobs|runtime|experimental)"
)


def test_only_compat_has_private_names():
    package = ROOT / "torchattn_ops"
    found = [
        f"{path.relative_to(package)}: {line.strip()}"
        for path in package.rglob("*.py")
        if path.parent.name != "_compat"
        for line in path.read_text().splitlines()
        if PRIVATE.search(re.sub(r'"torch\._dynamo"', "", line))  # only asks if it is imported
    ]
    assert not found


def without(name, script):
    """Run a script that imports the package while a name is gone. torch itself still needs it."""
    owner, _, attribute = name.rpartition(".")
    prelude = f"""
import os, sysconfig, torch, torch.nn.functional as F
from torch.autograd import forward_ad
owner = {owner}
kept = getattr(owner, {attribute!r})
delattr(owner, {attribute!r})
try:
    import torchattn_ops
finally:
    setattr(owner, {attribute!r}, kept)
q = torch.randn(1, 2, 9, 16)
"""
    return run_python("-c", prelude + script, check=False)


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("torch._C._after_autograd_keyset", ""),
        (
            "torch._C._are_functorch_transforms_active",
            "with torchattn_ops.patch_sdpa(0): F.scaled_dot_product_attention(q, q, q)",
        ),
    ],
)
def test_a_name_that_is_needed_gives_a_clear_error(name, script):
    error = without(name, script).stderr.splitlines()[-1]
    assert f"torchattn-ops needs {name}" in error and "Upgrade torchattn-ops" in error


SAME_RESULTS = """
from torch.nn.attention import SDPBackend, sdpa_kernel
os.environ["TORCHATTN_OPS_BACKEND"] = "triton"
assert torchattn_ops.explain("sage", q, q, q).backend is None
del os.environ["TORCHATTN_OPS_BACKEND"]
exact = F.scaled_dot_product_attention(q, q, q)
with torchattn_ops.patch_sdpa(0, precision="full"):
    torch.testing.assert_close(F.scaled_dot_product_attention(q, q, q), exact)
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
        dual = forward_ad.make_dual(q, q)
        out = F.scaled_dot_product_attention(dual, q, q)
        assert forward_ad.unpack_dual(out).tangent is not None
        print(dict(torchattn_ops.call_counts()))
        torchattn_ops.sage(dual, q, q)
"""


@pytest.mark.parametrize(
    "name", ["forward_ad._current_level", "torch.DispatchKeySet.raw_repr", "os.environ.encodekey"]
)
def test_a_name_that_only_saves_time_changes_no_result(name):
    done = without(name, SAME_RESULTS)
    assert done.stdout.strip() == "{('sage', 'torch'): 1}", done.stderr
    assert "has no derivative" in done.stderr
