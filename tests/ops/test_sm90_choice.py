"""When Hopper gets the portable kernels: the sm90 kernels' refusals, and their self-check."""

import pytest
import torch
from support import DEVICE, dsv4_inputs, qkv, randn
from support.sm90 import dsv4_on_pages, nothing_remembered, spoil  # noqa: F401 (a fixture)

import torchattn_ops
from torchattn_ops import explain
from torchattn_ops.core import sm90_check
from torchattn_ops.core.backends import SM90
from torchattn_ops.core.registry import specs
from torchattn_ops.core.target import target_of
from torchattn_ops.ops.dense.spec import SageCall
from torchattn_ops.testing import override_limits

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("error::torchattn_ops.FallbackWarning")

FAULTS = {
    "a few per cent": lambda out: out.mul_(1.03),
    "the last rows": lambda out: out[:, -3:].zero_(),
    "one NaN": lambda out: out[0, 0, 0, 0].fill_(torch.nan),
}


def has_passed(call, target):
    return sm90_check._key(call, target) in sm90_check._passed


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_notices_a_fault(triton_backend, monkeypatch, fault):
    if DEVICE.type == "cuda" and target_of(DEVICE).family != "hopper":
        pytest.skip("needs a Hopper GPU, or none")
    monkeypatch.setattr("torchattn_ops.common.qkv.SAMPLE_TOKENS", 130)
    call, target = specs["sage"].prepare(*qkv(1, 1, 5, 32)), target_of(DEVICE)
    with monkeypatch.context() as faulty, pytest.raises(RuntimeError, match="untested"):
        spoil(faulty, FAULTS[fault])
        sm90_check.compare(call, target)
    assert not has_passed(call, target)
    spoil(monkeypatch, lambda out: None)
    sm90_check.compare(call, target)
    assert has_passed(call, target)
    assert not has_passed(specs["sage"].prepare(*qkv(1, 1, 5, 64)), target)


@pytest.mark.parametrize(("newest", "trials"), [((3, 0), 1), ((99, 0), 0)])
def test_only_an_untested_release_is_checked(monkeypatch, newest, trials):
    tried = []
    monkeypatch.setattr(sm90_check, "compare", lambda call, target: tried.append(call))
    monkeypatch.setattr(SageCall, "kernel_plan", lambda call, target, sm90: None)
    call = specs["sage"].prepare(*(x.to("meta") for x in qkv(1, 1, 5, 64)))
    with override_limits(newest_tested_triton=newest):
        SM90.plan(call, target_of(DEVICE))
    assert len(tried) == trials


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda q: ("sage", (q, q, q, randn(8, 8)), {}), "attn_mask"),
        (lambda q: ("sol", (q, q, q), {"precision": "full"}), "not 'full'"),
        (lambda q: ("sol", qkv(1, 8, 1, 256), {}), "at most 128"),
        (lambda q: ("sage", (q, q, q, randn(8)), {"precision": "full"}), "no attn_mask"),
        (lambda q: ("sage", qkv(1, 1, 8, 20), {"precision": "full"}), "aligned"),
        (lambda q: ("sage", (q, q, q), {"precision": "int8_int8", "is_causal": True}), "is_causal"),
        (lambda q: ("sparse_dsv4", dsv4_inputs(b=9), {}), "512 contiguous"),
        (lambda q: ("sparse_dsv4", dsv4_inputs(b=1, d=512), {}), "few queries"),
        (lambda q: ("sparse_dsv4", dsv4_on_pages(padding=8), {}), "aligned"),
        (lambda q: ("sparse_dsv4", dsv4_on_pages(), {"fp8_format": "fnuz"}), "'ocp'"),
    ],
)
def test_why_a_call_on_hopper_gets_the_portable_kernels(change, reason):
    op, args, options = change(randn(1, 2, 8, 64))
    with torchattn_ops.testing.assume_target("sm90"):
        route = explain(op, *args, **options)
    assert (route.backend, route.refused, route.kernels) == ("triton", {}, "portable")
    assert reason in route.why_portable
