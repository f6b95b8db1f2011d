"""The plugins in vLLM and SGLang themselves, on the CPU. docs/engines.md says what is stubbed.

VLLM_PYTHON and SGLANG_PYTHON each name a Python that has the engine and this package installed.
"""

import json
import os
import subprocess

import pytest
from support import ROOT

pytestmark = pytest.mark.slow
SCRIPTS = ROOT / "tests/support/engines"
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
TOLERANCE = 0.01  # relative L2; the engines' references round to bf16 on the way
LOADER = """
import os, sys, torch, {module} as loader
loader.{load}()
print("torchattn_ops_engines" in sys.modules, "torchattn_ops" in sys.modules)

from torchattn_ops.core._compat.{engine} import MENTIONED
MENTIONED["{module}"] = ["a_name_that_went"]
os.environ["TORCHATTN_OPS_ENGINES"], torch.version.hip, loader.{flag} = "1", "7.2.0", False
loader.{load}()
"""
LOADERS = {
    "vllm": {"module": "vllm.plugins", "load": "load_general_plugins", "flag": "plugins_loaded"},
    "sglang": {"module": "sglang.srt.plugins", "load": "load_plugins", "flag": "_plugins_loaded"},
}


def in_engine(engine, *arguments, **variables):
    if not (python := os.environ.get(name := f"{engine.upper()}_PYTHON")):
        pytest.skip(f"needs {name}")
    ours = ("TORCHATTN_OPS_ENGINES", "TRITON_INTERPRET", name)
    inherited = {key: value for key, value in os.environ.items() if key not in ours}
    environment = {**inherited, **OFFLINE, **variables}
    command = [python, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, cwd=ROOT)


def calls_of(engine, script, *arguments, **variables):
    """Check a script's errors under `run`. Return each case's calls of attention and of scores."""
    command = "-m", "torchattn_ops", "run", SCRIPTS / script, *arguments
    done = in_engine(engine, *command, **variables)
    assert done.returncode == 0 and "FallbackWarning" not in done.stderr, done.stderr[-3000:]
    results = json.loads(done.stdout.splitlines()[-1])
    for case, result in results.items():
        for name, errors in result["errors"].items():
            assert errors and all(error < TOLERANCE for error in errors), (case, name, errors)
    ops = "sparse_dsv4 on torch", "dsv4_indexer_scores on torch"
    return [tuple(result["counts"].get(op, 0) for op in ops) for result in results.values()]


@pytest.mark.parametrize("engine", LOADERS)
def test_the_loader_finds_the_plugin_which_waits_to_be_asked_and_its_error_gets_out(engine):
    done = in_engine(engine, "-c", LOADER.format(engine=engine, **LOADERS[engine]))
    assert done.stdout.splitlines()[-1] == "True False", done.stderr[-3000:]
    assert done.returncode == 1
    last = done.stderr.strip().splitlines()[-1]
    assert f"UnknownRelease: torchattn-ops knows {engine} 0." in last and "a_name_that_went" in last


@pytest.mark.parametrize(
    "arguments, calls",
    [
        (("gfx1201", "deepseek_v4:132", "deepseek_v41:28"), [(9, 5), (9, 10)]),
        (("gfx942", "deepseek_v4:44"), [(9, 5)]),
    ],
    ids=["radeon", "fnuz"],
)
def test_vllms_layers(arguments, calls):
    assert calls_of("vllm", "vllm_layers.py", *arguments) == calls


@pytest.mark.parametrize(
    "arguments, with_aiter, calls",
    [
        (("gfx1201", "decode:4:v4", "extend:4:v4", "extend:128:v4"), "0", [(1, 1), (1, 1), (1, 0)]),
        (("gfx942", "decode:4:v4"), "0", [(1, 1)]),
        (("gfx950", "decode:4:v41", "extend:4:v41_new"), "1", [(1, 1), (1, 1)]),
    ],
    ids=["radeon", "fnuz", "v41 rows and shuffled pages"],
)
def test_sglangs_backend(arguments, with_aiter, calls):
    assert calls_of("sglang", "sglang_backend.py", *arguments, SGLANG_USE_AITER=with_aiter) == calls
