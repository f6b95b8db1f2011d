"""Which stand-ins a program gets, how tools find them, and when they quantise."""

import importlib
import importlib.metadata
import importlib.util
import os
import sys
import types

import pytest
import torch
from support import randn, run_python
from support.stand_ins import gains_from_300_tokens  # noqa: F401 (a fixture)
from torch.utils.checkpoint import checkpoint

from torchattn_ops import ArgumentError
from torchattn_ops.cli import main
from torchattn_ops.integrations import install_stand_ins
from torchattn_ops.integrations.stand_ins.precision import precision_for
from torchattn_ops.integrations.stand_ins.table import TABLE


def is_given(name):
    spec = importlib.util.find_spec(name)
    return spec is not None and "stand-in" in spec.origin


def test_every_row_is_found_as_a_real_package_is():
    with install_stand_ins(also=list(TABLE)):
        providers = importlib.metadata.packages_distributions()
        for row in (row for row in TABLE.values() if row.if_installed == "hidden"):
            assert is_given(row.name)
            for name in row.distributions:
                assert name in providers[row.name]
                assert importlib.metadata.version(name) == row.version
            assert importlib.import_module(row.name).__version__ == row.version
        assert is_given("xformers.ops.fmha.attn_bias")
        assert importlib.util.find_spec("xformers.profiler") is None
        assert "flash_attn_interface" not in providers
        with pytest.raises(ImportError, match=r"SwiGLU.*stand-in"):
            from xformers.ops import SwiGLU  # noqa: F401
        with pytest.raises(AttributeError, match=r"stand-in for xformers\.ops has no 'SwiGLU'"):
            sys.modules["xformers"].ops.SwiGLU()


def test_calls_add_up_and_may_be_undone_in_any_order(monkeypatch):
    before = list(sys.path), dict(os.environ)
    with install_stand_ins():
        assert not is_given("xformers")
    monkeypatch.setitem(sys.modules, "xformers", real := types.ModuleType("xformers"))
    first, second = install_stand_ins(also=["xformers"]), install_stand_ins(also=("xformers",))
    plain = install_stand_ins()
    first.undo()
    assert is_given("xformers.ops")
    second.undo()
    assert sys.modules["xformers"] is real and "xformers.ops" not in sys.modules
    assert is_given("sol_attn")
    plain.undo()
    assert (sys.path, dict(os.environ)) == before


def test_the_variable_wins_over_a_name(monkeypatch):
    monkeypatch.setenv("TORCHATTN_OPS_NO_STAND_IN", "xformers")
    with install_stand_ins(also=["xformers"]):
        assert not is_given("xformers")


def test_wrong_arguments(capsys):
    for message, arguments in {
        "must be a list of names": {"also": "xformers"},
        "xformers.*got 'flash_attn_interface'": {"also": ["flash_attn_interface"]},
        "quantise must be": {"also": ["xformers"], "quantise": "no"},
        "given by name": {"quantise": True},
    }.items():
        with pytest.raises(ArgumentError, match=message):
            install_stand_ins(**arguments)
    assert main(["run", "--also", "xformers,nothing", __file__]) == 2
    assert "got 'nothing'" in capsys.readouterr().err


@pytest.mark.usefixtures("gains_from_300_tokens")
@pytest.mark.parametrize("compiles", [False, True])
def test_only_long_inference_is_quantised_and_only_if_asked(compiles):
    def ask(x, **options):
        return x + 1, precision_for(x, x, x, **options)

    ask = torch.compile(ask, backend="eager", fullgraph=True) if compiles else ask
    x = randn(1, 300, 2, 16, dtype=torch.float32)
    with install_stand_ins(also=["xformers"], quantise=True), install_stand_ins():
        assert ask(x)[1] == ask(x[0], longest=(300, 300))[1] == "auto"
        assert ask(x[:, 1:])[1] == ask(x[0], longest=(150, 150))[1] == "full"
        assert ask(x, window=(99, 99))[1] == ask(x.clone().requires_grad_())[1] == "full"
        with install_stand_ins(also=["xformers"]):
            assert ask(x)[1] == "full"
        assert ask(x)[1] == "auto"
    assert ask(x)[1] == "full"


@pytest.mark.usefixtures("gains_from_300_tokens")
def test_both_runs_of_a_checkpoint_are_exact():
    x = randn(1, 300, 2, 16, dtype=torch.float32).requires_grad_()
    with install_stand_ins(also=["xformers"]):
        attend = sys.modules["xformers.ops"].memory_efficient_attention
        exact = attend(x, x, x)
    with install_stand_ins(also=["xformers"], quantise=True):
        assert torch.equal(checkpoint(attend, x, x, x, use_reentrant=True), exact)
        with torch.no_grad():
            assert not torch.equal(attend(x, x, x), exact)


CHILD = """
import torch
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn
from torchattn_ops.integrations.stand_ins import precision
with attention_backend("xformers"):
    dispatch_attention_fn(*torch.randn(3, 1, 8, 2, 8), is_causal=True)
print(precision.quantises)
"""


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("diffusers") is None, reason="needs diffusers")
def test_diffusers_in_a_child_gets_xformers_and_the_precision(tmp_path):
    (tmp_path / "main.py").write_text(
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {CHILD!r}], check=True)"
    )
    options = "--counts", "--also", "xformers", "--quantise"
    done = run_python("-m", "torchattn_ops", "run", *options, tmp_path / "main.py")
    assert done.stdout == "True\n" and "sage on torch: 1 (1 in a child process)" in done.stderr
