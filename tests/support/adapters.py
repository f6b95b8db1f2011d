"""Helpers for testing the sageattention adapter and the adapters' guards."""

import contextlib
from dataclasses import dataclass

import pytest
import torch

from support import DEVICE, Backend, assert_close
from support.stand_ins import install_sageattention, real_package, replace_guard_kernels
from torchattn_ops.adapters.guards import Options
from torchattn_ops.adapters.guards import torch as plain
from torchattn_ops.core.target import target_of
from torchattn_ops.testing import assume_target

USUAL = Options(tokens_first=True, is_causal=False, smooth_k=True, with_lse=False)
on_package = Backend("sageattention")


@dataclass
class Package:
    version: int
    precision: str

    def check(self, *args, **kwargs):
        return on_package.check("sage", *args, precision=self.precision, **kwargs)


def version_of(module):
    return 2 if hasattr(module, "sageattn_qk_int8_pv_fp16_triton") else 1


@pytest.fixture(params=["stand-in 1", "stand-in 2", "real"])
def sageattention_package(request, monkeypatch):
    """Each stand-in for sageattention, and the real package if it is installed."""
    if DEVICE.type == "cpu":  # ops/test_guards.py has the kernels in the interpreter
        replace_guard_kernels(monkeypatch)
    with contextlib.ExitStack() as stack:
        if request.param != "real":
            stack.enter_context(assume_target("sm89"))
            module = install_sageattention(monkeypatch, int(request.param[-1]))
        elif target_of(DEVICE).vendor == "nvidia":
            module = real_package("sageattention")
        else:
            pytest.skip("needs an NVIDIA GPU")
        version = version_of(module)
        yield Package(version, "int8_fp8" if version == 2 and target_of(DEVICE).fp8 else "int8")


def assert_same(actual, expected):
    """Compare up to the last bit, which the interpreter rounds the other way in a tie.

    A mean can be a tie too, and then shifts its whole channel. One in a hundred may.
    """
    assert actual.stride() == expected.stride()
    atol = 1e-5 if actual.dtype == torch.float32 else 0  # there a mean keeps its last bits
    channels = torch.isclose(actual, expected, torch.finfo(actual.dtype).eps, atol).all(2)
    assert (~channels).sum() <= channels.numel() // 100


def check_against_definition(q, k, v, options):
    """Compare the guards' kernels with their definition in plain torch."""
    from torchattn_ops.adapters.guards.plan import KernelGuards  # it imports Triton

    actual = KernelGuards(target_of(DEVICE)).condition(q, k, v, options)
    expected = plain.condition(q, k, v, options)
    for ours, theirs in zip(actual[:3], expected[:3], strict=True):
        assert_same(ours, theirs)
    assert_same(
        torch.empty_like(expected.maps).copy_(actual.maps[:, :, :2, : q.shape[3]]), expected.maps
    )
    if options.with_lse:
        assert_close(actual.logit_shift, expected.logit_shift)
