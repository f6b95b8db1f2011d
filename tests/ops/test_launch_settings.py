"""Each GPU family's launch settings give right results, and so does a call split into passes."""

import pytest
import torch
from support import DEVICE, dsv4_inputs, qkv, randn
from support.op_checks import ON_GPU, check_every_op

import torchattn_ops
from torchattn_ops.core.target import parse_target, target_of
from torchattn_ops.testing import assume_target, override_limits

pytest.importorskip("triton")


@pytest.mark.parametrize("precision", ["full", "int8", "int8_int8", "int8_fp8"])
@pytest.mark.parametrize("arch", ["gfx1201", "gfx1101", "gfx950", "sm89"])
def test_the_settings_of_each_family(triton_backend, arch, precision):
    here, there = target_of(DEVICE), parse_target(arch)
    if ON_GPU and here.vendor == "amd" and there.family != here.family:
        pytest.skip("an AMD GPU runs only its own family's settings")
    if ON_GPU and precision == "int8_fp8" and here.fp8 != there.fp8:
        pytest.skip("this GPU's FP8 differs")
    lacks_short_dots = ON_GPU and here.vendor == "nvidia" and there.family.startswith("rdna")
    if lacks_short_dots and precision == "int8_int8":
        pytest.skip("RDNA takes some 8-bit tiles 16 keys at a time, and NVIDIA at least 32")
    with assume_target(arch):
        masks_sol = not (lacks_short_dots and precision == "int8_fp8")
        check_every_op(triton_backend, precision, masks_sol)


@pytest.mark.parametrize(
    ("arch", "family", "fp8"),
    [
        ("gfx1209", "rdna4", torch.float8_e4m3fn),
        ("gfx1153", "rdna3", None),
        ("gfx90a:sramecc+:xnack-", "cdna", None),
        ("gfx942", "cdna", torch.float8_e4m3fnuz),
        ("gfx950", "cdna", torch.float8_e4m3fn),
        ("gfx1250", None, None),
        ("gfx1251", None, None),
        ("gfx1170", None, None),
        ("gfx906", None, None),
        ("sm86", "ampere", None),
        ("sm100", "blackwell", torch.float8_e4m3fn),
        ("sm120", "ampere", torch.float8_e4m3fn),
    ],
)
def test_a_chip_gets_its_family(arch, family, fp8):
    target = parse_target(arch)
    assert (target.family, target.fp8) == (family, fp8)


@pytest.mark.slow
def test_passes_change_no_bit(triton_backend):
    q, k, v = randn(2, 200, 4, 64), randn(2, 200, 2, 64), randn(2, 200, 2, 64)
    narrow = [x[:, :, :1, :16] for x in (q, k, v)]
    calls = [
        ("sage", (q, k, v, randn(2, 1, 1, 200) > 0), {"tensor_layout": "NHD"}),
        ("sage", (q, k, v), {"tensor_layout": "NHD", "precision": "full"}),
        ("sol", (q, k, v), {}),
        ("sol", (q[:1], k[:1], v[:1]), {"precision": "full"}),
        ("sol", (*narrow, randn(2, 1, 1, 200) > -1), {"keep": 0.3, "grouping": "content"}),
        ("sol_blocks", (q[:1, ..., :16], k[:1, ..., :16]), {"grouping": "content"}),
        ("block_sparse", (q, k, v, randn(2, 4, 4, 2).long() + 1), {"tensor_layout": "NHD"}),
        ("sparse_dsv4", dsv4_inputs(b=2, m=3, topk=30), {}),
    ]
    expected = [triton_backend(op, *args, **kwargs) for op, args, kwargs in calls]
    with override_limits(most_scratch_bytes=1, list_rows=3, programs=4):
        for (op, args, kwargs), whole in zip(calls, expected, strict=True):
            torch.testing.assert_close(triton_backend(op, *args, **kwargs), whole, rtol=0, atol=0)


def test_a_launch_keeps_its_register_cap_and_fuses(monkeypatch):
    from torchattn_ops.ops.dense.forward import sage_kernel

    launched = []

    class Jitted:
        def __getitem__(self, grid):
            return lambda *args, **options: launched.append(options)

    monkeypatch.setattr(sage_kernel, "jitted", Jitted())
    monkeypatch.setenv("TORCHATTN_OPS_PORTABLE", "1")
    with assume_target("sm90"):
        torchattn_ops.sage(*qkv(1, 1, 9, 32), precision="int8", backend="triton")
    assert [(each["maxnreg"], each["enable_fp_fusion"]) for each in launched] == [(128, True)]
