"""The replacement of FreeToken's kernel, in a package with its module paths and its import."""

import importlib
import signal
import sys

import pytest
import torch
from support import DEVICE, assert_close, dsv4_inputs, run_python
from support.hosts import ops_run

import torchattn_ops
from torchattn_ops import reference
from torchattn_ops.adapters import optional
from torchattn_ops.core.target import target_of
from torchattn_ops.integrations import install_stand_ins

KERNEL = "freetoken.kernel.triton.dsv4.sparse_attn"
SOURCE = """
def sparse_attn_paged(
    q, window_pool, cmp_pool, attn_sink, topk_idxs, n_window, softmax_scale, cmp_counts=None
):
    return "theirs"
"""
BACKEND = f"""
def attend(*args, **kwargs):
    from {KERNEL} import sparse_attn_paged
    return sparse_attn_paged(*args, **kwargs)
"""


@pytest.fixture
def kernel_file(tmp_path, monkeypatch):
    file = tmp_path.joinpath(*KERNEL.split(".")).with_suffix(".py")
    file.parent.mkdir(parents=True)
    file.write_text(SOURCE)
    (tmp_path / "freetoken" / "__init__.py").write_text(BACKEND)
    monkeypatch.syspath_prepend(tmp_path)
    yield file
    for name in [name for name in sys.modules if name.partition(".")[0] == "freetoken"]:
        del sys.modules[name]


@pytest.mark.parametrize("is_imported", [False, True])
def test_the_kernel_is_ours_until_the_undo(kernel_file, backend, monkeypatch, is_imported):
    monkeypatch.setenv("TORCHATTN_OPS_BACKEND", backend.name)
    attend, args = importlib.import_module("freetoken").attend, [*dsv4_inputs(), 0.2]
    counts = torch.tensor([[3], [40]], dtype=torch.int32, device=DEVICE)
    if is_imported:
        assert attend(*args) == "theirs"
    with install_stand_ins():
        assert_close(attend(*args, cmp_counts=counts), reference.sparse_dsv4(*args, counts))
        peer = optional.load(KERNEL, target_of(DEVICE))  # as `bench` gets it
        assert peer.sparse_attn_paged(*args) == "theirs"
    assert attend(*args) == "theirs"
    assert torchattn_ops.call_counts() == {("sparse_dsv4", backend.name): 1}


def test_the_kernel_stays_after_an_undo_or_if_asked(kernel_file, monkeypatch):
    install_stand_ins().undo()
    monkeypatch.setenv("TORCHATTN_OPS_NO_STAND_IN", "freetoken")
    with install_stand_ins():
        assert importlib.import_module("freetoken").attend(*dsv4_inputs(), 0.2) == "theirs"
    assert not ops_run()


def test_a_kernel_with_other_parameters_is_not_replaced_blindly(kernel_file):
    kernel_file.write_text(SOURCE.replace("=None", "=None, softcap=0"))
    with install_stand_ins():
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"softcap.*NO_STAND_IN=freetoken"):
                importlib.import_module(KERNEL)
    importlib.import_module(KERNEL)
    path = list(sys.path)
    with pytest.raises(RuntimeError, match="softcap"):
        install_stand_ins()
    assert sys.path == path


# As FreeToken's server does, it terminates its worker, and then dies of SIGTERM itself.
SERVER = """
import multiprocessing, signal, sys, time

assert "torch" not in sys.modules and sys.customised
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

def worker(pipe):
    import freetoken, torch
    q, pool, slots = torch.ones(1, 1, 2, 8), torch.ones(4, 8), torch.zeros(1, 1, 2).int()
    for _ in range(3):
        out = freetoken.attend(q, pool, pool, torch.zeros(2), slots, 1, 0.2)
    pipe.send(type(out).__name__)
    time.sleep(600)

if __name__ == "__main__":
    if "install" in sys.argv:
        from torchattn_ops.integrations import install_stand_ins
        install_stand_ins()
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=worker, args=[theirs])
    process.start()
    theirs.close()
    print(ours.recv(), flush=True)
    process.terminate()
    process.join()
    if "install" not in sys.argv:
        signal.raise_signal(signal.SIGTERM)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a pidfd")
@pytest.mark.parametrize("way", ["run", "install"])
def test_a_spawned_worker(kernel_file, tmp_path, monkeypatch, way):
    (tmp_path / "server.py").write_text(SERVER)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customised = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    command = ["-m", "torchattn_ops", "run", "--counts"] if way == "run" else []
    done = run_python(*command, tmp_path / "server.py", way, check=False)
    assert done.stdout == "Tensor\n", done.stderr
    if way == "run":
        assert done.returncode == -signal.SIGTERM
        assert "calls: sparse_dsv4 on torch: 3 (3 in a child process)" in done.stderr
