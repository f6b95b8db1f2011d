"""`torchattn-ops run` gives a program and its children the stand-ins, and counts their calls."""

import os
import re
import signal
import sys

import pytest
import torch
from support import DEVICE, run_python

from torchattn_ops.cli import main

PROGRAM = """
import multiprocessing, os, sys
import sibling

assert "torch" not in sys.modules  # also in the child

def child():
    import sol_attn
    import flash_mla, torch
    print("child", sol_attn.__torchattn_ops_stand_in__)
    q = torch.ones(1, 1, 512)
    flash_mla.flash_mla_sparse_fwd(q, q, torch.zeros(1, 1, 1).int(), 1.0)

if __name__ == "__main__":
    assert os.path.samefile(sys.path[0], os.path.dirname(__file__))
    import torch
    from sageattention import sageattn
    sageattn(*torch.randn(3, 1, 1, 8, 8))
    print(sys.argv[1:], sibling.VALUE, flush=True)
    if "--spawn" in sys.argv:
        process = multiprocessing.get_context("spawn").Process(target=child)
        process.start()
        process.join()
    sys.exit(3)
"""


@pytest.mark.slow
@pytest.mark.parametrize("as_module", [False, True])
def test_run_command(tmp_path, monkeypatch, as_module):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "sibling.py").write_text("VALUE = 7")
    if as_module:
        monkeypatch.chdir(tmp_path)
    program = ["-m", "program"] if as_module else [tmp_path / "program.py"]
    arguments = ["-m", "--help", "--", "a b"] + ([] if as_module else ["--spawn"])
    done = run_python("-m", "torchattn_ops", "run", "--counts", *program, *arguments, check=False)
    assert done.returncode == 3, done.stderr
    assert done.stdout.splitlines() == [f"{arguments} 7"] + ([] if as_module else ["child True"])
    in_child = "" if as_module else ", sparse_dsv4_with_lse on torch: 1 (1 in a child process)"
    assert re.findall("torchattn-ops calls: (.*)", done.stderr) == [f"sage on torch: 1{in_child}"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a pidfd")
def test_counts_are_printed_once_whatever_the_program_does_with_its_files(tmp_path):
    (tmp_path / "main.py").write_text("import os, time; os.closerange(3, 256); time.sleep(0.3)")
    done = run_python("-m", "torchattn_ops", "run", "--counts", tmp_path / "main.py")
    assert done.stderr.count("torchattn-ops calls: none") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs a pidfd")
def test_a_killed_program_gets_its_counts_on_a_python_built_as_condas_is(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; vars(os).pop('pidfd_open', None)")
    (tmp_path / "main.py").write_text(
        "import os, signal; print(hasattr(os, 'pidfd_open'), flush=True)\n"
        "signal.raise_signal(signal.SIGTERM)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    done = run_python("-m", "torchattn_ops", "run", "--counts", tmp_path / "main.py", check=False)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "False\n"), done.stderr
    assert done.stderr.count("torchattn-ops calls: none") == 1


ALLOCATOR = """
import os, sys
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
import sageattention, torch
print(os.path.dirname(sageattention.__path__[0]), sys.flags.dont_write_bytecode)
if torch.cuda.is_available():
    sageattention.sageattn(*torch.randn(3, 1, 2, 300, 64, device="cuda").half())
    print(torch.cuda.get_allocator_backend())
"""


@pytest.mark.slow
def test_a_program_sets_torch_up_as_comfyui_does(tmp_path):
    (tmp_path / "main.py").write_text(ALLOCATOR)
    done = run_python("-B", "-um", "torchattn_ops", "run", "--counts", tmp_path / "main.py")
    folder, is_without_bytecode, *allocator = done.stdout.split()
    assert not os.path.exists(folder) and is_without_bytecode == "1"
    if torch.version.cuda and DEVICE.type == "cuda":
        assert allocator == ["cudaMallocAsync"] and "sage on triton: 1" in done.stderr


def test_run_as_a_function_gives_the_programs_status(tmp_path):
    (tmp_path / "main.py").write_text("import sys; sys.exit(4 + ('torch' in sys.modules))")
    assert main(["run", str(tmp_path / "main.py")]) == 4


@pytest.mark.parametrize(
    ("program", "message"),
    [([], "name a script"), (["nowhere.py"], "'nowhere.py'"), (["-m", "no.where"], "'no.where'")],
)
def test_run_command_names_a_missing_program(monkeypatch, capsys, program, message):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["run", *program]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("is_installed", [False, True])
def test_aiter_under_the_run_command(tmp_path, is_installed):
    if is_installed:
        (tmp_path / "aiter.py").write_text("rms_norm = 1")
    (tmp_path / "main.py").write_text(
        "import aiter, torch\n"
        "for name in ('gfx1201_sage_attention', 'gfx1201_sol_attention'):\n"
        "    getattr(aiter, name)(*torch.randn(3, 1, 200, 2, 128).bfloat16())\n"
        "print(hasattr(aiter, 'rms_norm'))"
    )
    done = run_python("-m", "torchattn_ops", "run", "--counts", tmp_path / "main.py")
    assert done.stdout == f"{is_installed}\n"
    assert "sage on torch: 1, sol on torch: 1" in done.stderr
