"""The adapters' guards as kernels, held to their definition in plain torch."""

import warnings

import pytest
import torch
from support import DEVICE, Backend, assert_close, qkv, randn
from support.adapters import USUAL, assert_same, check_against_definition
from support.inputs import uneven
from support.package_cases import CASES
from support.stand_ins import install_aiter, install_sageattention, replace_guard_kernels

import torchattn_ops
from torchattn_ops import FallbackWarning, reference
from torchattn_ops.adapters import guarded
from torchattn_ops.adapters.guards import torch as plain
from torchattn_ops.core.target import parse_target, target_of
from torchattn_ops.measure.compile.cases import cases_for
from torchattn_ops.measure.compile.command import compile_cases
from torchattn_ops.testing import assume_target

pytest.importorskip("triton")
from torchattn_ops.adapters.guards.plan import KernelGuards

on_aiter = Backend("aiter")  # it fails on the warning that the plain guards give


@pytest.fixture
def aiter(monkeypatch):
    with assume_target("gfx1201"):
        yield install_aiter(monkeypatch)


@pytest.mark.parametrize("case", CASES)
def test_hard_inputs(aiter, case):
    inputs = qkv(1, 1, 128, 128)
    case(*inputs)
    before = [x.clone() for x in inputs]
    on_aiter.check("sage", *inputs, precision="int8_fp8")
    assert all(map(torch.equal, inputs, before))
    expected = plain.condition(*inputs, USUAL._replace(may_rotate=True))
    for name, copy in zip(("query", "key", "value"), expected[:3], strict=True):
        assert_same(aiter.calls[0][name].transpose(1, 2), copy)


@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "queries", "keys", "dim", "dtype", "options"),
    [
        (1, 4, 2, 260, 300, 40, torch.bfloat16, USUAL._replace(with_lse=True)),
        (2, 1, 1, 3, 5, 64, torch.float16, USUAL._replace(tokens_first=False)),
        (1, 1, 1, 130, 130, 96, torch.float32, USUAL._replace(is_causal=True, smooth_k=False)),
        (1, 1, 1, 1, 1, 16, torch.bfloat16, USUAL),
    ],
)
def test_shapes_and_options(batch, heads, kv_heads, queries, keys, dim, dtype, options):
    q = uneven(batch, heads, queries, dim, dtype=dtype)
    k, v = (uneven(batch, kv_heads, keys, dim, dtype=dtype) for _ in range(2))
    v[:, :, -1, ::3], v[:, :, -1, 1::3] = 3e4, -3e4  # they drag the mean past either quartile
    buffer = k.new_full((batch, dim + 1, keys + 1, kv_heads), torch.nan)
    k = buffer[:, 1:, :keys].transpose(1, 3).copy_(k)
    check_against_definition(q, k, v, options)


def test_offsets_past_32_bits():
    rows = torch.empty(2**31 + 48, dtype=torch.bfloat16, device=DEVICE)
    q, k, v, out = (rows.as_strided((1, 1, 3, 12), (0, 0, 2**30, 1), 12 * i) for i in range(4))
    for x in (q, k, v):
        x.copy_(uneven(1, 1, 3, 12))
    copies = KernelGuards(target_of(DEVICE)).condition(q, k, v, USUAL)
    expected = KernelGuards(target_of(DEVICE)).condition(q.clone(), k.clone(), v.clone(), USUAL)
    assert all(map(torch.equal, copies[:3], expected[:3]))
    KernelGuards(target_of(DEVICE)).restore(copies.v, copies.maps, out)
    assert_close(out, v)


def test_what_is_not_finite_shows_and_stays_in_its_head(aiter):
    q, k, v = qkv(1, 3, 40, 128)
    clean = on_aiter("sage", q, k, v)
    k[0, 0, 5, 3], v[0, 1, 6, 4], v[0, 1, 7, 9] = torch.nan, torch.nan, torch.inf
    out = on_aiter("sage", q, k, v)
    expected = torch.zeros_like(out, dtype=torch.bool)
    expected[0, 0] = expected[0, 1, :, 4] = expected[0, 1, :, 9] = True
    assert torch.equal(~out.isfinite(), expected)
    assert torch.equal(out[:, 2:], clean[:, 2:])


def test_only_the_heads_that_need_it_are_mapped_back():
    q, k, v = qkv(1, 3, 32, 24)
    v = torch.cat([v, -v], 2)
    v[:, 1, :, 23] += 3
    v[:, 2, :, 0] *= 1e3
    maps = KernelGuards(target_of(DEVICE)).condition(q, k.repeat(1, 1, 2, 1), v, USUAL).maps
    values = randn(1, 6, 70, 24)
    values[..., 5] = -0.0  # any map, even one that changes nothing, would drop its sign
    expected = torch.empty_like(values)
    plain.restore(values, maps, expected)
    KernelGuards(target_of(DEVICE)).restore(values, maps, values)
    assert_same(values, expected)
    assert values[0, :, :, 5].signbit().all(1).tolist() == [True] * 2 + [False] * 4


def test_passes_with_an_lse(monkeypatch):
    module = install_sageattention(monkeypatch, 2)
    monkeypatch.setattr(guarded, "_ONE_PASS_ELEMENTS", 0)
    monkeypatch.setattr(guarded, "_PASS_ELEMENTS", 1)
    inputs = randn(1, 70, 4, 64), randn(1, 50, 2, 64) + 10, randn(1, 50, 2, 64) + 1
    with assume_target("sm89"):
        out, lse = Backend("sageattention")("sage_with_lse", *inputs, tensor_layout="NHD")
    expected, expected_lse = reference.sage_with_lse(*inputs, tensor_layout="NHD")
    assert_close(out, expected, "int8_fp8")
    torch.testing.assert_close(lse, expected_lse.float(), atol=0.02, rtol=0)
    assert len(module.calls) == 2


@pytest.mark.parametrize(("batch", "is_kept"), [(1, True), (2, False)])
def test_the_packages_output_is_kept_if_its_strides_fit(aiter, monkeypatch, batch, is_kept):
    """aiter's output is the start of a padded tensor."""
    replace_guard_kernels(monkeypatch)
    attend, padded = aiter.gfx1201_sage_attention, randn(batch, 64, 2, 128)
    aiter.gfx1201_sage_attention = lambda q, k, v: padded[:, :50].copy_(attend(q, k, v))
    q, k, v = (x.transpose(1, 2).requires_grad_() for x in qkv(batch, 50, 2, 128))
    out = on_aiter.check("sage", q, k, v + 2, precision="int8_fp8")
    assert out.stride() == q.stride()
    assert (out.data_ptr() == padded.data_ptr()) == is_kept
    out.mul_(2)  # autograd would refuse this on a view


def raising(error):
    def function(*args, **kwargs):
        raise error

    return function


@pytest.mark.parametrize(
    ("name", "replacement", "reason"),
    [
        ("core._compat.triton.unavailable", lambda: "Triton is not installed", "is not installed"),
        ("core._compat.triton.unavailable", raising(ImportError("no libtriton")), "no libtriton"),
        ("core.launch.Launch.through_triton", raising(RuntimeError("no C compiler")), "compiler"),
        ("adapters.guards.plan.KernelGuards.restore", raising(KeyError("late")), "late"),
    ],
)
def test_without_the_kernels_the_package_still_serves(
    aiter, monkeypatch, name, replacement, reason
):
    monkeypatch.setattr(f"torchattn_ops.{name}", replacement)
    q, k, v = qkv(1, 1, 40, 128)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outs = [torchattn_ops.sage(q, k, v + 2) for _ in range(2)]
    [message] = [str(each.message) for each in caught if each.category is FallbackWarning]
    assert "slower plain torch on gfx1201" in message and reason in message
    assert torchattn_ops.call_counts() == {("sage", "aiter"): 2}
    for out in outs:
        assert_close(out, reference.sage(q, k, v + 2), "int8_fp8")


def test_running_out_of_memory_is_no_failure_of_the_kernels(aiter, monkeypatch):
    monkeypatch.setattr(KernelGuards, "condition", raising(torch.OutOfMemoryError("full")))
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            on_aiter("sage", *qkv(1, 1, 8, 128))


@pytest.mark.slow
def test_the_kernels_compile_for_gfx1201_without_spills():
    name = "guards-d128-plain"
    [outcome] = compile_cases("gfx1201", {name: cases_for(parse_target("gfx1201"))[name]})
    assert outcome.error is None and len(outcome.kernels) == 5, outcome
    assert all(kernel.stages == 1 and kernel.code.spills == 0 for kernel in outcome.kernels)
