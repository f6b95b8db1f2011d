"""The installs that Radeon owners have: AMD's torch, and Windows with pieces missing."""

import ast
import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement
from support import ROOT, run_python

from torchattn_ops.core._compat import oldest, toolchain


def test_no_requirement_can_be_unmet_by_an_installed_torch_or_triton():
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    lists = project["build-system"]["requires"], project["project"]["dependencies"]
    lists += tuple(project["project"]["optional-dependencies"].values())
    found = [Requirement(text) for texts in lists for text in texts]
    bounds = {(r.name, str(r.specifier)) for r in found if r.name.startswith(("torch", "triton"))}
    assert bounds == {(name, "") for name in ("torch", "torchattn-ops", "triton", "triton-windows")}


@pytest.mark.parametrize(
    "version", ["2.9.1+rocm7.2.1.lw.gitff65f5bc", "2.10.0a0+rocm7.10.0a20251015", "3.0.0.dev1"]
)
def test_amds_versions_are_accepted(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert oldest.check_torch() is None


def test_an_old_torch_is_named_before_anything_of_it_is_used(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.8.0a0+gitfc14c65'")
    done = run_python("-c", "import torchattn_ops", env={"PYTHONPATH": str(tmp_path)}, check=False)
    error = done.stderr.splitlines()[-1]
    assert error.startswith("ImportError: torchattn-ops needs torch 2.9 or later, and 2.8.0a0+git")


WITHOUT_DISTRIBUTED = """
import sys

class BuiltWithoutIt:
    def find_spec(self, name, path, target=None):
        for entry in ("_c10d_init", "_rpc_init", "_dist_autograd_init"):
            getattr(sys.modules.get("torch._C"), "__dict__", {}).pop(entry, None)

sys.meta_path.insert(0, BuiltWithoutIt())
import pytest, torch, torch.nn.functional as F
import torchattn_ops, torchattn_ops.cli.bench, torchattn_ops.cli.doctor
from torchattn_ops import distributed, integrations
assert not torch.distributed.is_available()
q = torch.randn(1, 2, 70, 32)
exact = F.scaled_dot_product_attention(q, q, q)
attend = lambda q: F.scaled_dot_product_attention(q, q, q)
with torchattn_ops.patch_sdpa(0, precision="full"):
    for function in (attend, torch.compile(attend, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(function(q), exact)
assert torchattn_ops.call_counts() == {("sage", "torch"): 2}
with pytest.raises(RuntimeError, match="built without torch.distributed"):
    distributed.ulysses_sage(q, q, q)
"""


def test_a_torch_without_distributed_as_amd_builds_it_for_windows():
    run_python("-c", WITHOUT_DISTRIBUTED)


@pytest.fixture(params=["3.7", "3.8"])
def windows(request, monkeypatch, tmp_path):
    """A complete install, whose files are in `tmp_path`, as that triton-windows would find it."""
    for name in ("clang-cl.exe", "Python.h", "python3.lib", "vcruntime.h", "stdlib.h"):
        (tmp_path / name).touch()

    def compiler(language):
        if language != "c" or not (tmp_path / "clang-cl.exe").exists():
            raise RuntimeError("Failed to find C compiler.")
        return str(tmp_path / "clang-cl.exe")

    build = {
        "3.7": SimpleNamespace(get_cc=lambda: compiler("c")),
        "3.8": SimpleNamespace(_find_compiler=compiler),
    }[request.param]
    search = SimpleNamespace(
        find_msvc_winsdk=lambda: (None, [str(tmp_path)], []),
        find_python=lambda: [str(path.parent) for path in tmp_path.glob("*.lib")],
    )
    monkeypatch.setitem(sys.modules, "triton.runtime.build", build)
    monkeypatch.setitem(sys.modules, "triton.windows_utils", search)
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    monkeypatch.setattr(toolchain, "_on_windows", lambda: True)
    monkeypatch.delenv("CC", raising=False)


@pytest.mark.parametrize(
    ("name", "piece", "remedy"),
    [
        ("Python.h", "Python.h is not in", "`include` and `libs`"),
        ("python3.lib", "import library is missing", "the folder `libs`"),
        ("clang-cl.exe", "no C compiler", "Visual Studio Build Tools"),
        ("vcruntime.h", "headers of MSVC", "Visual Studio Build Tools"),
        ("stdlib.h", "headers of the Windows SDK", "Visual Studio Build Tools"),
    ],
)
def test_a_missing_piece_on_windows(windows, tmp_path, name, piece, remedy):
    assert toolchain.missing_pieces() == []
    (tmp_path / name).unlink()
    (said,) = toolchain.missing_pieces()
    assert piece in said and remedy in said


def test_windows_is_told_of_its_own_triton(windows):
    assert "pip install -U triton-windows" in toolchain.how_to_get_triton()


def test_no_isinstance_takes_a_union_which_torch_2_9_cannot_trace():
    found = [
        f"{path.name}: {ast.unparse(node)}"
        for path in (ROOT / "torchattn_ops").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance"
        if isinstance(node.args[1], ast.BinOp)
    ]
    assert not found
