"""The kernels compile for GPUs that are not here, and the AMD code has the shape that we claim."""

import json
import os
from functools import partial

import pytest
import torch
from support import ROOT, run_python

from torchattn_ops.cli import main
from torchattn_ops.core.target import parse_target
from torchattn_ops.measure.compile.cases import cases_for
from torchattn_ops.measure.compile.command import compile_cases

pytestmark = pytest.mark.machine_code
triton = pytest.importorskip("triton")
IS_3_5, IS_3_6 = (triton.__version__.startswith(release) for release in ("3.5.", "3.6."))
IS_FOR_WINDOWS = triton.__version__.startswith(("3.7.", "3.8."))
MAIN_KERNELS = ("sage_", "sol_", "dsv4_", "paged_", "indexer_score")

# A sample. `torchattn-ops compile --arch all` compiles every case for every target.
SAMPLE = {
    "gfx1201": [
        "sage-int8*-d128-plain", "sage-int8*-d128-causal", "sage-full-d64-boolmask",
        "sage-int8-d64-varlen", "sol-int8*-d128-plain", "dsv4-prefill-largecmp",
        "dsv4-decode-plain", "sol-int8_fp8-d128-contentmask", "block-int8_fp8-d128-plain",
        "sage-int8_fp8-d128-short", "paged-prefill-d128-pages16-all-large",
        "indexer-decode-fp8-pages-shuffled-large",
    ],
    "gfx1101": [
        "sage-int8-d128-causal", "sol-int8-d128-content", "sol-int8_int8-d128-keepmask",
        "dsv4-prefill-large", "paged-decode-d256-pages256-large", "indexer-prefill-fp8-pages",
    ],
    "gfx942": ["sage-int8_fp8-d128-plain", "sol-int8_fp8-d64-keepmask", "dsv4-decode-largewindow"],
    "sm89": ["sage-int8_fp8-d256-plain", "dsv4-prefill-plain", "dsv4-prefill-ocp"],
    "sm90": [
        "sage-int8_fp8-d128-causal", "sage-int8_fp8-d64-varlen", "sage-int8_fp8-d128-lse",
        "sage-int8-d128-keymask", "sage-full-d96-plain", "sage-int8_int8-d128-plain",
        "sol-int8_fp8-d128-contentmask", "block-int8_fp8-d128-plain", "dsv4-prefill-plain",
        "dsv4-prefill-v41-ragged-large",
    ],
}  # fmt: skip
if not IS_3_6:  # CI has time for only these with other releases
    SAMPLE = {
        "gfx1201": [
            "sage-int8-d128-plain", "sage-int8_int8-d128-causal", "sol-int8_fp8-d128-contentmask",
            "dsv4-decode-plain", "paged-decode-d128-pages16-large",
            "indexer-prefill-mxfp4-pages-h32",
        ],
        "gfx1101": ["sage-int8-d128-causal"],
        "sm90": [
            "sage-int8_fp8-d128-causal", "sage-int8-d128-keymask", "block-int8_fp8-d128-plain",
            "dsv4-prefill-plain",
        ],
    }  # fmt: skip


@pytest.mark.parametrize("arch", SAMPLE)
def test_kernels_compile(arch):
    command = ["-m", "torchattn_ops", "compile", "--json", "--jobs", "1", "--arch", arch]
    outcomes = json.loads(run_python(*command, "--case", *SAMPLE[arch]).stdout)
    assert len(outcomes) >= len(SAMPLE[arch])
    target = parse_target(arch)
    for outcome in outcomes:
        case, kernels = outcome["case"], outcome["kernels"]
        (main_kernel,) = (kernel for kernel in kernels if kernel["name"].startswith(MAIN_KERNELS))
        assert ("hopper" in main_kernel["name"]) == (arch == "sm90" and not IS_3_5), case
        loop = main_kernel["code"]["loops"][0]
        assert loop["matrix"] > 0, case
        assert all(kernel["shared_memory"] <= target.shared_memory for kernel in kernels), case
        if target.vendor == "amd":
            assert all(kernel["stages"] == 1 for kernel in kernels), case
            assert IS_3_5 or not any(kernel["code"]["spills"] for kernel in kernels), case
        if arch == "gfx1201" and IS_3_6 and "int8" in case and "d128" in case:
            most = 5.5 if "int8_int8" in case else 4  # each tile's product is added apart
            assert loop["vector"] <= most * loop["matrix"] and loop["lds"] <= loop["matrix"], case


def test_the_indexers_bisection_is_a_reducible_loop(tmp_path):
    """Its `while` depends on a sum across waves; see "Compiler faults" in docs/amd-kernels.md."""
    command = ["-m", "torchattn_ops", "compile", "--jobs", "1", "--arch", "gfx1201", "gfx942"]
    run_python(*command, "--case", "indexer-decode-pages", env={"TRITON_CACHE_DIR": str(tmp_path)})
    sources = [path.read_text() for path in tmp_path.glob("*/indexer_select_kernel.amdgcn")]
    assert len(sources) == 4 and not any("irr.guard" in source for source in sources)


@pytest.mark.skipif(IS_3_5, reason="its loops are longer, as docs/amd-kernels.md says")
@pytest.mark.parametrize(
    ("arch", "case", "most"),
    [
        ("gfx1201", "sage-int8_fp8-d128-plain", 3.2),
        ("gfx1201", "sage-int8_fp8-d128-keymask", 3.2),
        ("gfx1201", "sol-int8_fp8-d128-plain", 3.2),
        ("gfx1100", "sage-int8-d128-plain", 4.8),
        ("gfx1100", "sage-int8-d128-causal", 6.0),
        ("gfx1100", "sage-int8-d128-varlen", 6.0),
        ("gfx1100", "sol-int8-d128-plain", 4.5),
    ],
)
def test_default_kernels_have_short_loops_and_no_spills(arch, case, most):
    """`most` is the vector instructions for each matrix one."""
    [outcome] = compile_cases(arch, {case: cases_for(parse_target(arch))[case]})
    assert outcome.error is None, outcome
    assert not [kernel for kernel in outcome.kernels if kernel.code.spills]
    (kernel,) = (kernel for kernel in outcome.kernels if kernel.name.startswith(MAIN_KERNELS))
    loop = kernel.code.loops[0]
    assert loop.vector <= most * loop.matrix, kernel
    assert kernel.useful == loop.matrix and loop.barriers > 0, kernel
    assert kernel.waves >= (4 if IS_FOR_WINDOWS and "varlen" in case else 5), kernel
    is_lazy = arch == "gfx1100" and not (IS_FOR_WINDOWS and case.startswith("sage"))
    assert (loop.skippable > 0) == is_lazy, kernel  # only a lazy loop has a branch


@pytest.mark.parametrize(
    ("arch", "forms"),
    [
        ("gfx1201", ["plain", "h16", "fnuz-large", "v41-ragged-large"]),
        ("gfx1100", ["large", "ocp", "v41"]),
    ],
)
def test_dsv4_wastes_nothing_on_radeon(arch, forms):
    """No matrix instruction is repeated, few barriers are waited at, and nothing spills."""
    from torchattn_ops.ops.dsv4.tiles import dsv4_tiles

    target = parse_target(arch)
    cases = {form: cases_for(target)[f"dsv4-prefill-{form}"] for form in forms}
    for outcome in compile_cases(arch, cases):
        assert outcome.error is None, outcome
        (kernel,) = outcome.kernels
        tiles, *_ = dsv4_tiles(
            target, torch.bfloat16, dim=512, heads=16 if outcome.case == "h16" else 64,
            few_queries=False, standard=False, fp8=outcome.case.startswith(("ocp", "fnuz", "v41")),
        )  # fmt: skip
        # Two dots, by instructions of 16 x 16 x 16, in the loop of each pool.
        needed = 2 * tiles.rows * tiles.keys * 512 // 16**3
        assert [loop.matrix * kernel.warps for loop in kernel.code.loops] == [needed] * 2, outcome
        assert all(0 < loop.barriers * 64 / tiles.keys <= 28 for loop in kernel.code.loops), outcome
        assert kernel.code.spills == 0, outcome


BACKWARD = {
    "gfx1201": ["sage-d64-plain", "sage-d128-causal", "block-d128-plain"],
    "gfx1101": ["sage-d64-causal", "sage-d128-plain"],
    "gfx942": ["sage-d64-plain"],
    "sm90": ["sage-d64-plain"],
}
if not IS_3_6:
    BACKWARD = {"gfx1201": ["sage-d128-plain"]}


@pytest.mark.parametrize("arch", BACKWARD)
def test_the_backward_compiles_with_no_spills_on_radeon(arch):
    target = parse_target(arch)
    cases = {name: cases_for(target)[f"backward-{name}"] for name in BACKWARD[arch]}
    for outcome in compile_cases(arch, cases):
        assert outcome.error is None, outcome
        assert not any(kernel.name.startswith(MAIN_KERNELS) for kernel in outcome.kernels)
        kernels = [kernel for kernel in outcome.kernels if kernel.name.startswith("grad_")]
        assert {kernel.name for kernel in kernels} == {"grad_q_kernel", "grad_kv_kernel"}
        for kernel in kernels:
            assert len(kernel.code.loops) > 1, kernel  # over full tiles, and over partial ones
            assert target.vendor != "amd" or kernel.stages == 1, kernel
            assert IS_3_5 or "rdna" not in target.family or not kernel.code.spills, kernel


@pytest.mark.parametrize("arch", ["sm90", "gfx1201"])
def test_a_direct_launch_is_of_the_kernel_that_triton_would_choose(arch):
    done = run_python(
        ROOT / "tests/support/direct_launches.py", arch, env={"TRITON_INTERPRET": None}
    )
    assert int(done.stdout) > 2000


def call_faulty(name, argument):
    from support import faulty_kernels  # only in the child, where the interpreter is off

    getattr(faulty_kernels, name)(argument)


@pytest.mark.skipif(not IS_3_6, reason="later releases fix these faults")
def test_the_check_catches_both_compiler_faults():
    cases = {
        "four stages": partial(call_faulty, "pipelined_loop", 4),
        "one stage": partial(call_faulty, "pipelined_loop", 1),
        "chosen pointer": partial(call_faulty, "pointer_choice", True),
        "masked loads": partial(call_faulty, "pointer_choice", False),
    }
    errors = {outcome.case: outcome.error for outcome in compile_cases("gfx1201", cases)}
    assert "operation destroyed but still has uses" in errors["four stages"]
    assert "CanonicalizePointers" in errors["chosen pointer"]
    assert errors["one stage"] is None and errors["masked loads"] is None


def test_the_check_survives_an_abort():
    aborted, after = compile_cases("gfx1201", {"aborts": os.abort, "next": os.getpid})
    assert "aborted" in aborted.error and after.error is None


def test_the_command_fails_with_a_case(monkeypatch, capsys):
    monkeypatch.setattr("torchattn_ops.cli.compile.cases_for", lambda _: {"bad": partial(int, "x")})
    assert main(["compile", "--arch", "gfx1201"]) == 1
    assert "FAILED: ValueError" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arch", "navi48"], "must look like 'gfx1201'"),
        (["--arch", "gfx1030"], "no matrix units"),
        (["--arch", "gfx1201", "--case", "flash"], "matches nothing"),
    ],
)
def test_bad_command_lines(capsys, arguments, message):
    assert main(["compile", *arguments]) == 2
    assert message in capsys.readouterr().err
