"""yunchang's and diffusers' sequence parallelism on the stand-ins, as gloo ranks on the CPU.

A check asserts only after its last exchange: a rank that left early would hang the others.
"""

import copy
import importlib.util
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import assert_close, qkv, randn
from support.gradients import assert_gradients_close, exact
from support.hosts import ops_run
from support.ranks import assert_passed, run_rank, run_ranks

import torchattn_ops
from torchattn_ops import reference
from torchattn_ops.integrations import install_stand_ins

NHD = {"tensor_layout": "NHD"}


def blocks(count):
    return Counter(sage_with_lse=count, sage_with_lse_backward=count)


def split(kind, ulysses, ring):
    """Make yunchang's groups. Returns a function that picks this rank's tokens."""
    import yunchang

    rank, ranks = dist.get_rank(), ulysses * ring
    yunchang.set_seq_parallel_pg(ulysses, ring, rank, dist.get_world_size())
    return lambda x: yunchang.EXTRACT_FUNC_DICT[kind](x, rank % ranks, ranks, rd=ring, ud=ulysses)


def attend(layer, mine, is_causal):
    """Return the ops that ran, this rank's output and gradients, and one process's in float64."""
    q, k, v, grad = (randn(2, 96, heads, 32, dtype=torch.float16) for heads in (8, 4, 4, 8))
    own = [mine(x).requires_grad_() for x in (q, k, v)]
    torchattn_ops.reset_call_counts()
    out = layer(*own, causal=is_causal)
    grads = torch.autograd.grad(out, own, mine(grad))
    options = {"is_causal": is_causal, **NHD}
    whole = reference.sage(q, k, v, **options), *exact("sage", (q, k, v), options, [grad])
    return ops_run(), (out, *grads), [mine(x) for x in whole]


def assert_same(counts, ran, actual, expected, kind=None):
    assert ran == counts
    assert_close(actual[0], expected[0])
    # yunchang's basic ring rounds dq to bf16, whatever the inputs are.
    grads = [x.bfloat16() for x in actual[1:]] if kind == "basic" else actual[1:]
    assert_gradients_close(grads, expected[1:])


def check_yunchang_rings():
    """A ring of four, two rings of two, and a ring of two across Ulysses groups of two."""
    import yunchang

    cases = []
    for ulysses, ring in ((1, 4), (1, 2), (2, 2)):
        place = dist.get_rank() // ulysses % ring
        for kind, is_causal, steps in (
            ("basic", False, ring),
            ("basic", True, place + 1),
            ("zigzag", True, ring),
            ("strip", True, ring),
        ):
            mine = split(kind, ulysses, ring)
            layer = yunchang.LongContextAttention(ring_impl_type=kind)
            cases.append((blocks(steps), *attend(layer, mine, is_causal), kind))
    for case in cases:
        assert_same(*case)


def check_yunchang_ulysses():
    import yunchang

    mine = split("basic", dist.get_world_size(), 1)
    assert_same(Counter(sage=1, sage_backward=1), *attend(yunchang.UlyssesAttention(), mine, True))


def check_yunchang_sage_modes():
    import yunchang
    from yunchang.kernels import AttnType

    mine, (q, k, v) = split("basic", 2, 2), qkv(1, 256, 2, 64)
    k += 3  # the merge needs LSEs that allow for each block's centring of K
    expected = mine(reference.sage(q, k, v, is_causal=True, **NHD))
    modes = [mode for mode in AttnType if mode.name.startswith("SAGE")]
    torchattn_ops.reset_call_counts()
    layers = [yunchang.LongContextAttention(attn_type=mode) for mode in modes]
    for out in [layer(*map(mine, (q, k, v)), causal=True) for layer in layers]:
        assert_close(out, expected, "int8_fp8" if q.is_cuda else "int8")
    assert ops_run() == {"sage_with_lse": 5 * (dist.get_rank() // 2 + 1)}


def check_diffusers_wan():
    from diffusers import ContextParallelConfig
    from support.tiny_models import WAN, make, usual

    def train(model):
        """Return the output, and the gradients of the first attention's projections."""
        dtype, layer = model.dtype, model.blocks[0].attn1
        (out,) = model(**{name: x.to(dtype) for name, x in arguments.items()}, return_dict=False)
        weights = [x.weight for x in (layer.to_q, layer.to_k, layer.to_v)]
        return out, torch.stack(torch.autograd.grad(out, weights, grad.to(dtype))).float()

    model, arguments = make("WanTransformer3DModel", **WAN), usual(4, 3, 8, 8, text=12)
    grad = randn(2, 4, 3, 8, 8)
    expected = train(model)
    cases = []
    for way, steps in (("ring_degree", 2), ("ulysses_degree", 1)):
        sharded = copy.deepcopy(model).half()
        sharded.set_attention_backend("flash")
        with mock.patch("torch.accelerator.device_count", lambda: 1):  # diffusers divides by it
            sharded.enable_parallelism(config=ContextParallelConfig(**{way: 2}))
        torchattn_ops.reset_call_counts()
        out, grads = train(sharded)
        dist.all_reduce(grads)
        cases.append((steps, ops_run(), out, grads))
    for steps, ran, out, grads in cases:
        assert ran == blocks(2 * steps) + Counter(sage=2, sage_backward=2)  # and the text's
        errors = [*map(reference.relative_error, (out, *grads), (expected[0], *expected[1]))]
        assert errors[0] < 0.002 and max(errors) < 0.005, errors


@pytest.mark.slow
@pytest.mark.parametrize(("host", "ranks"), [("yunchang", 4), ("diffusers", 2)])
def test_the_ranks_equal_one_process(tmp_path, host, ranks):
    if not (dist.is_available() and importlib.util.find_spec(host)):
        pytest.skip(f"needs {host} and torch.distributed")
    names = [name for name in globals() if name.startswith(f"check_{host}")]
    no_gpu = {"CUDA_VISIBLE_DEVICES": "-1"}  # gloo cannot send a GPU's tensors to one rank
    results = run_ranks(__file__, tmp_path, ranks, names, no_gpu)
    for name in names:
        assert_passed(results, name)


if __name__ == "__main__":
    install_stand_ins(also=["flash_attn"])
    run_rank(globals(), *sys.argv[1:])
