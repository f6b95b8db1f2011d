import importlib
import importlib.metadata
import inspect
import os
import re
import signal
import sys
import types

import pytest
import torch
from support import DEVICE, assert_close, randn, run_python
from support.hosts import ops_run

import torchattn_ops
from torchattn_ops import ArgumentError, FallbackWarning, reference
from torchattn_ops.integrations import install_stand_ins

# What SageAttention 2.2 takes by position, after q, k and v.
POSITIONAL = {
    "sageattn": "tensor_layout is_causal sm_scale return_lse",
    "sageattn_qk_int8_pv_fp16_triton": "tensor_layout quantization_backend is_causal attn_mask "
    "sm_scale smooth_k return_lse",
    "sageattn_qk_int8_pv_fp16_cuda": "tensor_layout is_causal qk_quant_gran sm_scale "
    "pv_accum_dtype smooth_k smooth_v return_lse",
    "sageattn_qk_int8_pv_fp8_cuda": "tensor_layout is_causal qk_quant_gran sm_scale "
    "pv_accum_dtype smooth_k smooth_v return_lse",
    "sageattn_qk_int8_pv_fp8_cuda_sm90": "tensor_layout is_causal qk_quant_gran sm_scale "
    "pv_accum_dtype smooth_k return_lse",
    "sageattn_qk_int8_pv_gfx12_native": "tensor_layout is_causal qk_quant_gran sm_scale "
    "pv_accum_dtype value_dtype smooth_k smooth_v return_lse",
}


@pytest.fixture
def sageattention():
    with install_stand_ins():
        yield importlib.import_module("sageattention")


@pytest.fixture
def qkv():
    """[B, T, H, D] views of tensors that are not contiguous in that order."""
    return [randn(2, 3, 200, 64).transpose(1, 2) for _ in range(3)]


@pytest.mark.parametrize("name", POSITIONAL)
def test_each_function_has_the_upstream_signature_and_honours_it(sageattention, qkv, name):
    function = getattr(sageattention, name)
    parameters = inspect.signature(function).parameters
    positional = [p.name for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == ["q", "k", "v", *POSITIONAL[name].split()]
    assert "attn_mask" in parameters

    mask = torch.rand(200, 200, device=DEVICE).fill_diagonal_(1) > 0.5
    options = {"tensor_layout": "NHD", "is_causal": True, "attn_mask": mask}
    out, lse = function(*qkv, **options, sm_scale=0.1, smooth_k=False, return_lse=True)
    expected, expected_lse = reference.sage_with_lse(*qkv, **options, scale=0.1)
    precision = "int8" if "fp16" in name else "int8_fp8"
    assert_close(out, expected, precision)
    assert_close(lse, expected_lse, precision)
    assert out.is_contiguous()
    assert_close(function(*qkv), reference.sage(*qkv), precision)
    assert ops_run() == {"sage": 1, "sage_with_lse": 1}


def test_varlen(sageattention):
    q, k, v = (randn(150, 2, 64) for _ in range(3))
    bounds = torch.tensor([0, 20, 150], dtype=torch.int32, device=DEVICE)
    longest = bounds.diff().max()
    out = sageattention.sageattn_varlen(q, k, v, bounds, bounds, longest, longest, True, 0.1)
    expected = reference.sage_varlen(q, k, v, bounds, bounds, 130, 130, is_causal=True, scale=0.1)
    assert_close(out, expected, "int8")
    assert ops_run() == {"sage_varlen": 1}


def test_sol_attn(sageattention):
    from sol_attn import get_sol_attn_backend, sol_attn

    q, k, v = (randn(1, 2, 500, 64).transpose(1, 2) for _ in range(3))
    options = {"scale": 0.2, "tau": 0.5, "thresh_type": "exact", "sink_tokens": 9, "sink_start": 0}
    out = sol_attn(q, k, v, kv_splits=2, **options)
    assert torchattn_ops.call_counts() == {("sol", get_sol_attn_backend()): 1}
    assert get_sol_attn_backend("cpu") == "torch"
    assert torch.equal(out, torchattn_ops.sol(q, k, v, kv_splits=2, **options))
    assert out.is_contiguous()


def test_sdpa_keywords_are_honoured_or_refused(sageattention, qkv):
    sageattn = torch.compile(sageattention.sageattn, backend="eager", fullgraph=True)
    out = sageattn(*qkv, scale=0.05, dropout_p=0.0, pv_accum_dtype="fp32")
    assert_close(out, reference.sage(*qkv, scale=0.05), "int8_fp8")
    with pytest.raises(ArgumentError, match="dropout_p"):
        sageattention.sageattn(*qkv, dropout_p=0.1)
    with pytest.raises(ArgumentError, match="disagree"):
        sageattention.sageattn(*qkv, scale=0.1, sm_scale=0.2)
    with pytest.raises(ArgumentError, match="attn_mask by name"):
        sageattention.sageattn(*qkv, None)
    with pytest.warns(FallbackWarning, match="num_splits"):
        sageattention.sageattn(*qkv, num_splits=4, window_size=(-1, -1), softcap=0.0, causal=False)


@pytest.mark.parametrize(
    "option",
    [
        {"window_size": (4, 0)},
        {"softcap": 30.0},
        {"causal_offset": 3},
        {"bias": torch.zeros(1)},
        {"score_mod": abs},
        {"window_right": 0},
        {"attn_logit_softcapping": 30.0},
        {"q_descale": 2.0},
        {"k_lens": [5]},
        {"layout": "NHD"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_would_change_the_result_raises(sageattention, qkv, option):
    with pytest.raises(ArgumentError, match=f"{next(iter(option))} would change the result"):
        sageattention.sageattn(*qkv, **option)
    assert not ops_run()


@pytest.mark.parametrize(
    ("arch", "precision"), [("gfx1201", "auto"), ("gfx1100", "int8"), ("sm120", "int8")]
)
def test_the_function_that_lightx2v_picks_is_fast_on_rdna4(
    sageattention, monkeypatch, arch, precision
):
    asked = []
    monkeypatch.setattr(
        "torchattn_ops.integrations.stand_ins.sageattention.sage",
        lambda q, *_, **options: asked.append(options["precision"]) or q,
    )
    with torchattn_ops.testing.assume_target(arch):
        sageattention.sageattn_qk_int8_pv_fp16_triton(*[randn(1, 1, 8, 8)] * 3)
        sageattention.sageattn_qk_int8_pv_fp16_cuda(*[randn(1, 1, 8, 8)] * 3)
    assert asked == [precision, "int8"]


def test_our_backend_does_not_take_the_stand_in_for_the_real_package(sageattention, qkv):
    for name in ("sageattention", "sageattention.core", "sol_attn", "sol_attn.interface"):
        assert importlib.import_module(name).__torchattn_ops_stand_in__ is True
    with torchattn_ops.testing.assume_target("sm90"):
        route = torchattn_ops.explain("sage", *qkv, tensor_layout="NHD", backend="sageattention")
    assert route.backend is None
    assert "stand-in" in route.refused["sageattention"]


def test_the_real_package_is_hidden_only_until_the_last_undo(monkeypatch):
    real = {name: types.ModuleType(name) for name in ("sageattention", "sageattention.quant")}
    for name, module in real.items():
        monkeypatch.setitem(sys.modules, name, module)
    before = list(sys.path), os.environ.get("PYTHONPATH")
    first, second = install_stand_ins(), install_stand_ins()
    first.undo()
    folder = sys.path[0]
    assert importlib.metadata.version("sageattention") == "2.2.0"
    with pytest.raises(ImportError):
        importlib.import_module("sageattention.quant")
    second.undo()
    assert all(sys.modules[name] is module for name, module in real.items())
    assert not {"sageattention.core", "sol_attn"} & set(sys.modules)
    assert (sys.path, os.environ.get("PYTHONPATH")) == before
    assert not os.path.exists(folder)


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


def test_a_program_sets_torch_up_as_comfyui_does(tmp_path):
    (tmp_path / "main.py").write_text(ALLOCATOR)
    done = run_python("-B", "-um", "torchattn_ops", "run", "--counts", tmp_path / "main.py")
    folder, is_without_bytecode, *allocator = done.stdout.split()
    assert not os.path.exists(folder) and is_without_bytecode == "1"
    if torch.version.cuda and DEVICE.type == "cuda":
        assert allocator == ["cudaMallocAsync"] and "sage on triton: 1" in done.stderr


def test_run_as_a_function_gives_the_programs_status(tmp_path):
    from torchattn_ops.cli import main

    (tmp_path / "main.py").write_text("import sys; sys.exit(4 + ('torch' in sys.modules))")
    assert main(["run", str(tmp_path / "main.py")]) == 4


@pytest.mark.parametrize(
    ("program", "message"),
    [([], "name a script"), (["nowhere.py"], "'nowhere.py'"), (["-m", "no.where"], "'no.where'")],
)
def test_run_command_names_a_missing_program(monkeypatch, capsys, program, message):
    from torchattn_ops.cli import main

    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["run", *program]) == 2
    assert message in capsys.readouterr().err


def test_diffusers_own_sage_backend_finds_the_stand_in():
    if importlib.util.find_spec("diffusers") is None:
        pytest.skip("needs diffusers")
    run_python(
        "-c",
        "import sys, torch, torchattn_ops.integrations as hosts, torchattn_ops\n"
        "assert not {'diffusers', 'transformers', 'sageattention'} & set(sys.modules)\n"
        "hosts.install_stand_ins()\n"
        "from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn\n"
        "with attention_backend('sage'): dispatch_attention_fn(*torch.randn(3, 1, 8, 1, 8))\n"
        "assert torchattn_ops.call_counts() == {('sage', 'torch'): 1}",
    )
