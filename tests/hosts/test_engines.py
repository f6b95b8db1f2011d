"""The plugins' switch, release check and fallback. No engine is needed: a tiny one is written."""

import importlib
import inspect
import sys
import textwrap

import pytest
import torch
from support import DEVICE, assert_close, fp8_pages, randn, run_python

import torchattn_ops_engines
from torchattn_ops import FallbackWarning, call_counts, reference
from torchattn_ops.core import imports
from torchattn_ops.core._compat import vllm as vllm_names
from torchattn_ops.integrations.engines import sglang, vllm
from torchattn_ops.integrations.engines.release import UnknownRelease, is_served
from torchattn_ops.integrations.stand_ins.startup import AbsentAiter

PLUGINS = {"vllm": vllm, "sglang": sglang}
each_engine = pytest.mark.parametrize("name", PLUGINS)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Give a function that writes a package with the names that a plugin expects, on ROCm."""

    def write(name, version=None, edit=("", "")):
        engine = PLUGINS[name].ENGINE
        for module in {*engine.replaced, *engine.mentioned}:
            lines = [f"# {' '.join(engine.mentioned.get(module, ()))}"]
            for function, ours in engine.replaced.get(module, {}).items():
                parameters = inspect.signature(ours).parameters.values()
                names = ["**" * (x.kind is x.VAR_KEYWORD) + x.name for x in parameters]
                lines.append(f"def {function}({', '.join(names)}): return 'own'")
            file = tmp_path.joinpath(*module.split(".")).with_suffix(".py")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("\n".join(lines).replace(*edit))
        (tmp_path / name / "__init__.py").touch()
        (metadata := tmp_path / f"{name}-0.dist-info").mkdir()
        version = version or engine.releases[-1]
        (metadata / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)
        return engine

    def of_engines():
        return [module for module in sys.modules if module.partition(".")[0] in PLUGINS]

    for module in of_engines():
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.setattr(torch.version, "hip", "7.2.0")
    monkeypatch.setattr(imports, "_waiting", dict(imports._waiting))
    monkeypatch.setenv("TORCHATTN_OPS_ENGINES", "1")
    yield write
    for module in of_engines():
        del sys.modules[module]


@pytest.mark.parametrize("value", [None, "0"])
def test_unasked_the_entry_points_import_nothing(value):
    script = """
    import sys, torchattn_ops_engines as plugins
    plugins.vllm(), plugins.sglang()
    print([name for name in sys.modules if name.startswith("torch")])
    """
    done = run_python("-c", textwrap.dedent(script), env={"TORCHATTN_OPS_ENGINES": value})
    assert done.stdout.strip() == "['torchattn_ops_engines']"


@pytest.mark.parametrize("value, seen", [(None, "1"), ("0", "0")])
def test_run_turns_the_plugins_on_in_workers_unless_told_not_to(tmp_path, value, seen):
    (tmp_path / "main.py").write_text(
        "import subprocess, sys\n"
        "subprocess.run([sys.executable, '-c', "
        "'import os; print(os.environ[\"TORCHATTN_OPS_ENGINES\"])'])"
    )
    command = "-m", "torchattn_ops", "run", tmp_path / "main.py"
    assert run_python(*command, env={"TORCHATTN_OPS_ENGINES": value}).stdout.strip() == seen


@each_engine
def test_a_known_release_is_served_and_not_yet_imported(install, recwarn, name):
    install(name, PLUGINS[name].ENGINE.releases[0] + "+rocm720")
    getattr(torchattn_ops_engines, name)()
    assert any(module.startswith(name) for module in imports._waiting)
    assert name not in sys.modules and not recwarn


@each_engine
def test_on_nvidia_even_a_changed_release_is_left_alone(install, monkeypatch, recwarn, name):
    monkeypatch.setattr(torch.version, "hip", None)
    assert not is_served(install(name, "9.0.0", edit=("def ", "def new_")))
    assert not recwarn


@pytest.mark.parametrize(
    "name, edit, complaint",
    [
        ("vllm", ("def rocm_fp8_mqa", "def new"), "has no function rocm_fp8_mqa_logits"),
        ("vllm", ("output_mxfp8)", "output_mxfp8, cap)"), r"decode takes .*output_mxfp8, cap\)"),
        ("vllm", (", cu_seqlen_ke", ""), r"takes \(q, kv, weights, cu_seqlen_ks\)"),
        ("vllm", ("is_rdna_aiter_enabled", ""), "does not use is_rdna_aiter_enabled"),
        ("sglang", ("seq_lens, page_table", "page_table, seq_lens"), "weight, page_table"),
    ],
)
def test_a_changed_release_raises_past_a_loader_that_catches_errors(install, name, edit, complaint):
    engine = install(name, "9.0.0", edit)
    with pytest.raises(UnknownRelease, match=complaint) as raised:
        getattr(torchattn_ops_engines, name)()
    assert not isinstance(raised.value, Exception)
    for part in (*engine.releases, "9.0.0", "TORCHATTN_OPS_ENGINES=0"):
        assert part in str(raised.value)


def test_a_release_may_lack_the_last_optional_parameters(install):
    assert is_served(install("vllm", edit=(", cache_layout, dcp_world_size", "")))


def test_a_later_release_with_the_same_functions_is_served_with_a_warning(install):
    with pytest.warns(FallbackWarning, match=r"1\.0\.1\. sglang 1\.1\.0 has the same functions"):
        assert is_served(install("sglang", "1.1.0"))


def test_sglang_keeps_its_attention_for_deterministic_inference(install):
    install("sglang")
    torchattn_ops_engines.sglang()
    module = importlib.import_module(sglang.sglang.ATTENTION)
    module.hip_attn_kv_splits = lambda: 4
    with pytest.warns(FallbackWarning, match="deterministic inference"):
        assert module.flash_mla_with_kvcache_entrypoint("aiter_sparse") == "own"
        assert module.hip_attention_needs_head_pad() == "own"


def test_sglang_0_5_12_still_runs_for_the_flash_mla_stand_in(install):
    with pytest.warns(FallbackWarning, match=r"0\.5\.12 is too old .* keeps its own kernels"):
        assert not is_served(install("sglang", "0.5.12", edit=("def ", "def old_")))


def test_an_earlier_import_by_name_is_replaced_and_a_refused_call_warns_once(install, tmp_path):
    install("sglang")
    name = "flash_mla_with_kvcache_entrypoint"
    (tmp_path / "sglang/user.py").write_text(f"from {sglang.sglang.ATTENTION} import {name}")
    user = importlib.import_module("sglang.user")
    torchattn_ops_engines.sglang()
    known = dict.fromkeys(("q", "k_cache", "head_dim_v", "softmax_scale", "indices"))
    with pytest.warns(FallbackWarning, match="own kernel.* the argument q_rope_freqs") as caught:
        results = [getattr(user, name)("triton", **known, q_rope_freqs=()) for _ in range(2)]
    assert results == ["own", "own"] and len(caught) == 1


@pytest.mark.parametrize(
    "loaded, is_found",
    [([], True), (["vllm"], False), (["sglang"], False), (["vllm", "lightx2v"], True)],
)
def test_an_engine_is_not_shown_the_empty_aiter(install, monkeypatch, loaded, is_found):
    with monkeypatch.context() as patch:
        for name in loaded:
            patch.setitem(sys.modules, name, sys)
        assert (AbsentAiter.find_spec("aiter") is not None) == is_found


def test_vllms_prefill_goes_in_parts_and_drops_the_sinks_padding(monkeypatch):
    monkeypatch.setattr(vllm, "QUERIES_AT_ONCE", 3)
    q, rows, sink = randn(7, 2, 64), randn(30, 64), randn(8, dtype=torch.float32)
    slots, lengths = torch.randint(-1, 30, (7, 9)).to(DEVICE), torch.arange(1, 8).to(DEVICE)
    out = torch.empty_like(q)
    vllm.prefill(q, rows[:, None], slots, lengths, 0.1, 64, 32, 32, sink, out)
    arguments = q[None], rows, rows, sink[:2], slots[None], 9, 0.1
    assert_close(out, reference.sparse_dsv4(*arguments, window_counts=lengths[None])[0])
    assert call_counts().total() == 3


def test_vllms_decode_takes_dense_lists_and_leaves_the_rope_and_mxfp8_to_vllm(monkeypatch):
    monkeypatch.setattr(vllm_names, "fp8_format", lambda: "ocp")
    q, sink = randn(3, 2, 512), randn(8, dtype=torch.float32)
    window, compressed = (fp8_pages(randn(32, 512), 8) for _ in range(2))
    slots = torch.randint(-1, 32, (2, 3, 1, 9)).to(DEVICE)
    lengths, out = torch.randint(1, 9, (2, 3)).to(DEVICE), torch.empty_like(q)
    lists = slots[0], lengths[0], slots[1], lengths[1], None, None, None, None
    arguments = q, compressed, window, False, *lists, sink, 0.1, 512, 448, 64
    assert vllm.decode(*arguments, out, inv_rope_positions=torch.arange(3)) == 0
    extra = lengths[0, :, None], slots[0], lengths[1, :, None]
    expected = reference.sparse_dsv4(
        q[:, None], window, compressed, sink[:2], slots[1], 9, 0.1, *extra
    )
    assert_close(out, expected[:, 0])
    with pytest.raises(ValueError, match="no MXFP8 output"):
        vllm.decode(*arguments, None, output_mxfp8=(out, out))


def test_refused_flat_pages_do_not_reach_vllms_function_that_misreads_them(monkeypatch):
    monkeypatch.setattr(vllm_names, "fp8_format", lambda: "ocp")
    pages, ones = torch.zeros(1, 16, 1, 7, dtype=torch.uint8), torch.ones(1, 1, dtype=torch.int32)
    arguments = torch.ones(1, 1, 2, 128), pages, torch.ones(1, 2), ones, ones, None, 16
    with pytest.raises(RuntimeError, match="not tried") as raised:
        vllm.paged_scores(*arguments, cache_layout="NORMAL")
    assert type(raised.value) is RuntimeError
