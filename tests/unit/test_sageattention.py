"""The sageattention adapter, against mocks and whichever real version is installed."""

import sys

import pytest
import torch
from support import DEVICE, assert_close, qkv, randn
from support.adapters import Package, on_package, sageattention_package, version_of
from support.package_cases import CASES
from support.stand_ins import (
    FOR_SM90,
    assert_matches_stub,
    assert_refused,
    install_sageattention,
    put_on_path,
    real_package,
    replace_triton,
    stub_signatures,
)

import torchattn_ops
from torchattn_ops import reference
from torchattn_ops.adapters import guarded
from torchattn_ops.testing import assume_target

pytestmark = pytest.mark.filterwarnings("error::torchattn_ops.FallbackWarning")
package = sageattention_package


@pytest.fixture
def install(monkeypatch):
    replace_triton(monkeypatch)
    with assume_target("sm89"):
        yield lambda version: install_sageattention(monkeypatch, version)


def test_real_signature():
    module = real_package("sageattention")
    stubs = stub_signatures("sageattention", "sageattn")
    assert_matches_stub(module.sageattn, stubs[2 - version_of(module)])
    if hasattr(module, FOR_SM90):
        assert_matches_stub(getattr(module, FOR_SM90), *stub_signatures("sageattention", FOR_SM90))


def test_on_hopper_k_is_centred_only_once(install):
    module, (q, k, v) = install(2), qkv(1, 2, 128, 64)
    with assume_target("sm90"):
        results = on_package("sage_with_lse", q, k + 20, v, is_causal=True, scale=0.1)
    expected = reference.sage_with_lse(q, k + 20, v, is_causal=True, scale=0.1)
    for ours, exact in zip(results, expected, strict=True):
        assert_close(ours, exact, "int8_fp8")
    assert [call["smooth_k"] for call in module.calls] == [False]


def test_auto_takes_version_2_only(package):
    route = torchattn_ops.explain("sage", *qkv(1, 2, 128, 64))
    if route.arch == "sm90":  # the real package, on a GPU where ours come first
        assert route.backend == "triton"
    elif package.version == 2:
        assert route.backend == "sageattention"
    else:
        assert "only by name" in route.refused["sageattention"]


def test_auto_gives_it_a_causal_call_only_without_triton(install, monkeypatch):
    pytest.importorskip("triton")
    install(2)
    route = torchattn_ops.explain("sage", *qkv(1, 2, 128, 64), is_causal=True)
    assert route.backend == "triton" and "attention sink" in route.refused["sageattention"]
    monkeypatch.setattr("torchattn_ops.adapters.sageattention.unavailable", lambda: "no Triton")
    route = torchattn_ops.explain("sage", *qkv(1, 2, 128, 64), is_causal=True)
    assert route.backend == "sageattention"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("dim", "is_causal"), [(64, True), (96, False), (128, False)])
def test_grouped_heads_and_scale(package, dtype, dim, is_causal):
    q, k, v = qkv(2, 4, 256, dim, dtype=dtype)
    package.check(q, k[:, :2], v[:, :2], is_causal=is_causal, scale=0.08)


@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_views_are_read_but_never_written(package, layout):
    fused = torch.full((2, 300, 3, 2, 129), torch.nan, dtype=torch.bfloat16, device=DEVICE)
    fused[:, :256, ..., 1:] = randn(2, 256, 3, 2, 128)
    fused[:, :, 1] += 10
    before = fused.view(torch.int16).clone()
    views = fused[:, :256, ..., 1:].unbind(2)
    inputs = [x if layout == "NHD" else x.transpose(1, 2) for x in views]
    out = package.check(*inputs, tensor_layout=layout)
    assert (out if layout == "NHD" else out.transpose(1, 2)).is_contiguous()
    assert torch.equal(fused.view(torch.int16), before)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (9, 12), (100, 65), (1001, 503), (77, 192)])
def test_ragged_lengths(package, queries, keys):
    inputs = randn(1, 2, queries, 64), randn(1, 2, keys, 64), randn(1, 2, keys, 64)
    if package.version == 1 and keys % 64:
        assert_refused("sageattention", "multiple of 64", "sage", *inputs)
    else:
        package.check(*inputs)


@pytest.mark.parametrize("case", CASES)
def test_hard_inputs(package, case):
    inputs = qkv(1, 2, 256, 128)
    case(*inputs)
    package.check(*inputs)


def test_fp16_at_the_edge_of_its_range(package):
    q, k, v = qkv(1, 2, 256, 64, dtype=torch.float16)
    k[..., 0], v = 6e4, v.clamp(-3, 3) * 2e4
    package.check(q, k, v)


def test_huge_values_do_not_reach_earlier_queries(package):
    q, k, v = qkv(1, 2, 128, 64)
    v[:, :, 70:] = 1e3
    out = on_package("sage", q, k, v, is_causal=True)
    expected = reference.sage(q, k, v, is_causal=True)
    assert_close(out[:, :, :70], expected[:, :, :70], package.precision)


def test_small_weights_still_count(package):
    q = torch.zeros(1, 1, 4, 64, dtype=torch.bfloat16, device=DEVICE)
    k, v = q.new_zeros(1, 1, 200_000, 64), q.new_ones(1, 1, 200_000, 64)
    q[..., 0], k[:, :, 0, 0], v[:, :, 0] = 8, 14, 0
    package.check(q, k, v)


def test_no_bias_when_the_mean_of_v_is_finer_than_its_steps(package):
    package.check(randn(1, 1, 32, 64), *qkv(1, 1, 65536, 64)[1:])


@pytest.mark.parametrize("poisoned", [1, 2], ids=["k", "v"])
def test_a_nan_shows_and_stays_in_its_sample(package, poisoned):
    inputs = qkv(2, 2, 128, 64)
    clean = package.check(*inputs)
    inputs[poisoned][0, 0, 5, 3] = torch.nan
    out = on_package("sage", *inputs)
    assert out[0, 0, :, 3].isnan().all()
    assert torch.equal(out[1], clean[1]) and torch.equal(out[0, 1], clean[0, 1])


def test_lse_includes_the_shift_of_k(package):
    q, k, v = qkv(2, 200, 4, 64)
    inputs = q, k[:, :, :2] + 10, v[:, :, :2]
    if package.version == 1:
        assert_refused("sageattention", "no LSE", "sage_with_lse", *inputs, tensor_layout="NHD")
        return
    out, lse = on_package("sage_with_lse", *inputs, tensor_layout="NHD")
    expected, expected_lse = reference.sage_with_lse(*inputs, tensor_layout="NHD")
    assert_close(out, expected, package.precision)
    torch.testing.assert_close(lse, expected_lse.float(), atol=0.02, rtol=0)


@pytest.mark.parametrize(("heads_in_a_pass", "passes"), [(2, 9), (10, 2)])
def test_a_large_call_goes_in_passes(install, monkeypatch, heads_in_a_pass, passes):
    module = install(2)
    monkeypatch.setattr(guarded, "_ONE_PASS_ELEMENTS", 0)
    monkeypatch.setattr(guarded, "_PASS_ELEMENTS", heads_in_a_pass * 2 * 128 * 64)
    q, k, v = qkv(3, 10, 100, 64)
    inputs = q, k[:, :5] + 2, v[:, :5]
    results = on_package("sage_with_lse", *inputs)
    for actual, expected in zip(results, reference.sage_with_lse(*inputs), strict=True):
        assert_close(actual, expected, "int8_fp8")
    assert len(module.calls) == passes


@pytest.mark.parametrize("version", [1, 2])
def test_both_versions_refuse(install, version):
    install(version)
    q, k, v = qkv(1, 2, 128, 64)
    bounds = torch.tensor([0, 2], device=DEVICE)
    long = q[:, :1, :1].expand(1, 1, 2**23, 64)
    for reason, op, args, options in [
        ("attn_mask", "sage", (q, k, v, q[0, 0, :, :1] > 0), {}),
        ("one length", "sage", (q[:, :, :1], k, v), {"is_causal": True}),
        ("head dimension", "sage", (q, k, v[..., :32]), {}),
        ("head dimension", "sage", qkv(1, 2, 128, 160), {}),
        ("precision", "sage", (q, k, v), {"precision": "full"}),
        ("precision", "sage", (q, k, v), {"precision": "int8_int8"}),
        ("precision", "sage", (q, k, v), {"precision": "int8_fp8" if version == 1 else "int8"}),
        ("32-bit", "sage", (long, long, long), {}),
        ("affect one another", "sage_varlen", (q[0], k[0], v[0], bounds, bounds, 2, 2), {}),
        ("not sol", "sol", (q, k, v), {}),
    ]:
        assert_refused("sageattention", reason, op, *args, **options)


def test_version_2_refuses(install):
    install(2)
    inputs = qkv(1, 2, 192, 64)
    assert_refused("sageattention", "float32", "sage", *(x.float() for x in inputs))
    assert_refused("sageattention", "smooth_k", "sage", *inputs, smooth_k=False)
    for scale in (-0.1, 0.0):
        assert_refused("sageattention", "scale", "sage", *inputs, scale=scale)
    for arch, reason in [("sm100", "no kernel"), ("sm75", "sm80"), ("sm86", "out of bounds")]:
        with assume_target(arch):
            assert_refused("sageattention", reason, "sage", *inputs, is_causal=True)


def test_version_1_refuses(install):
    install(1)
    inputs = qkv(1, 2, 192, 64)
    assert_refused("sageattention", "out of bounds", "sage", *inputs, is_causal=True)
    assert_refused("sageattention", "64, 96 or 128", "sage", *qkv(1, 2, 128, 80))
    for arch, reason in [("gfx1201", "NVIDIA"), ("sm120", "do not work")]:
        with assume_target(arch):
            assert_refused("sageattention", reason, "sage", *inputs)


def test_version_1_serves_fp32_without_smoothing(install):
    module = install(1)
    q, k, v = qkv(1, 2, 128, 64, dtype=torch.float32)
    Package(1, "int8").check(q, k + 0.5, v, smooth_k=False)
    assert module.calls[0]["k"].mean(2).square().mean().sqrt() > 0.25  # rotated, not centred


def test_our_own_stand_in_is_never_taken_for_the_package(install, monkeypatch, tmp_path):
    def backend():
        return torchattn_ops.explain("sage", *qkv(1, 2, 128, 64)).backend

    source = "sageattn = sageattn_qk_int8_pv_fp16_triton = print"
    put_on_path(monkeypatch, tmp_path, "sageattention", source)
    for _ in range(2):  # before the real one has been seen, and after
        install(2).__torchattn_ops_stand_in__ = True
        assert backend() == "triton"
        del sys.modules["sageattention"]
        assert backend() == "sageattention"
