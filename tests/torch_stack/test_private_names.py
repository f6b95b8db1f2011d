"""When a private name of torch, Triton or a host goes, there is an error or a slower route."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, run_python

from torchattn_ops import FallbackWarning, call_counts
from torchattn_ops.graph import compile_backend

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


def test_no_frame_bytecode_or_closure_is_inspected():
    inspecting = re.compile(
        r"_getframe|currentframe|inspect\.stack|\.f_(back|locals|code)\b|\.co_[a-z]|__closure__"
    )
    sources = (ROOT / "torchattn_ops").rglob("*.py")
    assert not [path.name for path in sources if inspecting.search(path.read_text())]


def without(names, script, first=""):
    """Run a script that imports the package while names are gone. torch itself still needs them."""
    prelude = f"""
import os, sysconfig, warnings, torch, torch.nn.functional as F
from torch.autograd import forward_ad
from torch._subclasses import functional_tensor
{first}
places = [(eval(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in {names.split()}]
kept = [getattr(*place) for place in places]
for place in places:
    delattr(*place)
try:
    import torchattn_ops
finally:
    for place, value in zip(places, kept):
        setattr(*place, value)
q = torch.randn(1, 2, 9, 16)
"""
    return run_python("-c", prelude + script, check=False)


OF_CHECKPOINTS = (
    "torch._C._is_fwd_grad_enabled torch._C._current_graph_task_id "
    "torch._C._autograd._top_saved_tensors_default_hooks"
)
OF_TRANSFORMS = "torch._C._are_functorch_transforms_active"
OTHERS = (
    "torch._C._nn.scaled_dot_product_attention torch._C._functorch.is_functorch_wrapped_tensor "
    "torch._fused_sdp_choice torch._C._pop_torch_function_stack forward_ad._current_level "
    "torch.overrides._get_current_function_mode_stack functional_tensor.FunctionalTensorMode"
)
OPS_ALONE = """
from torchattn_ops import reference
assert reference.relative_error(torchattn_ops.sage(q, q, q), reference.sage(q, q, q)) < 0.05
def write(pages):
    torchattn_ops.write_fp8_pages(pages, torch.ones(1, 512), torch.zeros(1).int())
write(pages := torch.zeros(1, 1, 584, dtype=torch.uint8))
print(bool(pages.any()))
torch.compile(write, backend="aot_eager")(pages)
"""


@pytest.mark.slow
def test_the_ops_need_no_private_name_and_a_compiled_write_says_what_it_lacks():
    done = without(f"{OF_CHECKPOINTS} {OF_TRANSFORMS} {OTHERS}", OPS_ALONE)
    assert done.stdout == "True\n", done.stderr
    assert "needs torch._subclasses.functional_tensor.FunctionalTensorMode" in done.stderr


PATCHED = """
exact = F.scaled_dot_product_attention(q, q, q)
with torchattn_ops.patch_sdpa(0):
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            print(torch.equal(F.scaled_dot_product_attention(q, q, q), exact))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "stays"),
    [*((name, "True False") for name in OF_CHECKPOINTS.split()), (OF_TRANSFORMS, "True True")],
)
def test_a_call_that_cannot_be_judged_stays_with_torch_and_says_why(name, stays):
    done = without(name, PATCHED)
    assert done.stdout.split() == stays.split(), done.stderr
    assert done.stderr.count(f"FallbackWarning: The installed torch has no {name}, so") == 1


def test_the_compile_backend_leaves_sdpa_alone_if_it_cannot_guard(monkeypatch):
    monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: graph.forward)
    graph = torch.fx.symbolic_trace(lambda q: F.scaled_dot_product_attention(q, q, q))
    monkeypatch.delattr("torch._dynamo.guards.install_guard")
    with pytest.warns(FallbackWarning, match="install_guard.* leaves SDPA to torch"):
        compile_backend(graph, [], options={"min_tokens": 0})(torch.randn(1, 2, 9, 16))
    assert not call_counts()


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


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "forward_ad._current_level",
        "torch.DispatchKeySet.raw_repr",
        "torch._C._dispatch_tls_local_include_set",
        "torch._C._autograd._profiler_enabled torch._C._get_sdp_priority_order",
    ],
)
def test_a_name_that_only_saves_time_changes_no_result(name):
    done = without(name, SAME_RESULTS)
    assert done.stdout.strip() == "{('sage', 'torch'): 1}", done.stderr
    assert "has no forward-mode derivative" in done.stderr


@pytest.mark.slow
def test_the_environment_is_read_without_its_private_names():
    done = without("", SAME_RESULTS, first="os.environ = dict(os.environ)")
    assert done.stdout.strip() == "{('sage', 'torch'): 1}", done.stderr
