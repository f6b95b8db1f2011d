"""The adapters on a GPU: their guards' kernels, sageattention's streams, and the real aiter."""

import inspect

import pytest
import torch
from support import DEVICE, Backend, assert_close, needs_gpu, qkv, randn
from support.adapters import USUAL, check_against_definition, on_package, sageattention_package
from support.inputs import uneven
from support.package_cases import CASES
from support.stand_ins import assert_matches_stub, real_package, stub_signatures

import torchattn_ops
from torchattn_ops import reference
from torchattn_ops.core.target import target_of

pytest.importorskip("triton")
pytestmark = [needs_gpu, pytest.mark.filterwarnings("error::torchattn_ops.FallbackWarning")]
package = sageattention_package


@pytest.mark.parametrize("tokens", [16_385, 200_001])
def test_the_guards_measure_a_long_head_in_longer_chunks(tokens):
    q, k, v = (uneven(1, 1, tokens, 64) for _ in range(3))
    check_against_definition(q, k, v, USUAL)


def test_the_guards_cached_launches_suit_each_calls_tensors():
    for tokens, first, last in [(100, 0, 64), (333, 0, 64), (333, 1, 65), (333, 0, 64)]:
        for width, with_lse in [(80, False), (67, False), (80, True)]:
            inputs = (uneven(2, 2, tokens, width)[..., first:last] for _ in range(3))
            check_against_definition(*inputs, USUAL._replace(with_lse=with_lse))


def test_a_batch_past_the_grid_limit(package):
    q, k, v = randn(65536, 1, 1, 64), randn(65536, 1, 64, 64), randn(65536, 1, 64, 64)
    out = on_package("sage", q, k, v)
    assert_close(out[-64:], reference.sage(q[-64:], k[-64:], v[-64:]), package.precision)


def test_a_side_stream_gives_the_same_bits(package):
    q, k, v = qkv(1, 4, 1024, 128)
    expected = package.check(q, k, v)
    late = torch.zeros_like(v)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)  # a launch that ignores this stream would overtake the copy
        out = on_package("sage", q, k, late.copy_(v)).clone()
        assert torch.cuda.current_stream() == side
    side.synchronize()
    assert torch.equal(out, expected)


def test_nothing_waits_for_the_device(package):
    inputs = qkv(1, 2, 256, 64)
    expected = package.check(*inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = on_package("sage", *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(out, expected)


def test_graph_capture(package):
    q, k, v = qkv(1, 2, 256, 64)
    package.check(q, k, v)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        route = torchattn_ops.explain("sage", q, k, v, backend="sageattention")
        out = on_package("sage", q, k, v) if package.version == 1 else v.clone()
    if package.version == 2:
        assert "capture" in route.refused["sageattention"]
    v.fill_(2)
    graph.replay()
    assert (out == 2).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_current_device_is_kept(package):
    package.check(*(x.to("cuda:1") for x in qkv(1, 2, 256, 64)))
    assert torch.cuda.current_device() == 0


def real_aiter_function(name):
    if target_of(DEVICE).arch != "gfx1201":
        pytest.skip("needs a gfx1201")
    return getattr(real_package("aiter"), name, None) or pytest.skip(f"this aiter has no {name}")


@pytest.mark.parametrize("name", ["gfx1201_sage_attention", "gfx1201_sol_attention"])
def test_real_aiter_signatures(name):
    function = real_aiter_function(name)
    if "softmax_scale" not in inspect.signature(function).parameters:
        pytest.skip("an early build")
    assert_matches_stub(function, *stub_signatures("aiter", name))


@pytest.mark.parametrize("case", CASES)
def test_real_aiter_sage(case):
    real_aiter_function("gfx1201_sage_attention")
    inputs = [randn(1, 2, 333, 128) for _ in range(3)]
    case(*inputs)
    Backend("aiter").check("sage", *inputs, precision="int8_fp8")


def test_real_aiter_sol_with_a_sink_over_everything_is_dense():
    real_aiter_function("gfx1201_sol_attention")
    inputs = [randn(1, 1100, 2, 128) for _ in range(3)]
    Backend("aiter").check("sol", *inputs, sink_tokens=1100, precision="int8_fp8")
