"""Each `check_*` function runs on every rank of one group of gloo processes, on loopback."""

import contextlib
import functools
import inspect
import re
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import DEVICE, LOOPBACK, ROOT, assert_close, run_python
from support.indexer import indexer_inputs, page_table
from support.ranks import assert_passed, run_rank, run_ranks
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torchattn_ops
from torchattn_ops import ArgumentError, BackendError
from torchattn_ops.distributed.ulysses import _assign_heads

if not dist.is_available():
    pytest.skip("this build of torch has no torch.distributed", allow_module_level=True)

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

# Without quantisation, whose rounding would hide small faults, the results agree to 1e-5.
sage, sage_with_lse, sage_varlen, sage_varlen_with_lse, sol, ulysses_sage, ulysses_sol = (
    functools.partial(function, precision="full")
    for function in (
        torchattn_ops.sage,
        torchattn_ops.sage_with_lse,
        torchattn_ops.sage_varlen,
        torchattn_ops.sage_varlen_with_lse,
        torchattn_ops.sol,
        torchattn_ops.distributed.ulysses_sage,
        torchattn_ops.distributed.ulysses_sol,
    )
)


def same(out, expected):
    torch.testing.assert_close(out, expected, atol=1e-5, rtol=1e-5)


def counted(op, function, *args, **kwargs):
    torchattn_ops.reset_call_counts()
    result = function(*args, **kwargs)
    assert [name for name, _ in torchattn_ops.call_counts().elements()] == [op]
    return result


def qkv(batch=2, heads=4, kv_heads=4, tokens=150, layout="HND", device="cpu"):
    tensors = [torch.randn(batch, n, tokens, 16).to(device) for n in (heads, kv_heads, kv_heads)]
    return tensors if layout == "HND" else [x.transpose(1, 2).contiguous() for x in tensors]


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def spread(tensors, mesh, *placements):
    return [distribute_tensor(x, mesh, placements, src_data_rank=None) for x in tensors]


def mine(x, dim, first=None):
    """Return this rank's tokens. With two ranks, `first` is how many rank 0 gets."""
    return x.tensor_split(dist.get_world_size() if first is None else [first], dim)[dist.get_rank()]


def check_dtensor_batch_and_head_shards_need_no_communication():
    from torch.distributed.tensor.debug import CommDebugMode

    mesh = line()
    for op, layout, dim in ((sage, "HND", 1), (sage, "NHD", 2), (sol, "NHD", 0), (sol, "HND", 1)):
        inputs = qkv(batch=3, kv_heads=2, layout=layout)
        with CommDebugMode() as communication:
            out = counted(
                op.func.__name__, op, *spread(inputs, mesh, Shard(dim)), tensor_layout=layout
            )
        assert (communication.get_total_counts(), out.placements) == (0, (Shard(dim),))
        same(out.full_tensor(), op(*inputs, tensor_layout=layout))


def check_dtensor_any_placement_gives_the_whole_result():
    mesh = line()
    for heads, kv_heads in ((4, 4), (3, 3), (6, 3), (4, 1), (1, 1)):
        inputs = qkv(batch=1, heads=heads, kv_heads=kv_heads, tokens=151)
        expected = sage(*inputs, is_causal=True)
        for placement in (Replicate(), *map(Shard, range(4))):
            with torch.inference_mode():
                out = counted("sage", sage, *spread(inputs, mesh, placement), is_causal=True)
                assert out.placements == (placement,)
                same(out.full_tensor(), expected)
    halves = [DTensor.from_local(x / 2, mesh, [Partial()]) for x in qkv()]
    same(sage(*halves).full_tensor(), sage(*(x.full_tensor() for x in halves)))


def check_dtensor_masks_and_lse():
    mesh, inputs = line(), qkv(layout="NHD")
    for shape in ((150, 150), (4, 1, 150), (2, 1, 1, 150)):
        mask = torch.randn(shape)
        expected = sage_with_lse(*inputs, mask, tensor_layout="NHD")
        for dim in range(3):
            sharded = spread(inputs, mesh, Shard(dim)) + spread([mask], mesh, Replicate())
            results = counted("sage_with_lse", sage_with_lse, *sharded, tensor_layout="NHD")
            same(tuple(x.full_tensor() for x in results), expected)


def check_dtensor_varlen_and_dsv4():
    mesh, packed, bounds = line(), torch.randn(3, 50, 4, 16).unbind(), torch.tensor([0, 20, 50])
    for dim in (0, 1):
        sharded = spread(packed, mesh, Shard(dim)) + spread([bounds] * 2, mesh, Replicate())
        out = counted("sage_varlen", sage_varlen, *sharded, 30, 30)
        same(out.full_tensor(), sage_varlen(*packed, bounds, bounds, 30, 30))
        lse = counted("sage_varlen_with_lse", sage_varlen_with_lse, *sharded, 30, 30)[1]
        assert lse.placements == (Shard(1 - dim),)
        same(lse.full_tensor(), sage_varlen_with_lse(*packed, bounds, bounds, 30, 30)[1])
    q, pool, sink = torch.randn(2, 3, 4, 16), torch.randn(20, 16), torch.randn(4)
    rest, counts = (pool, pool, sink, torch.randint(20, (2, 3, 8))), torch.randint(5, (2, 3))
    expected = torchattn_ops.sparse_dsv4(q, *rest, 4, None, counts)
    for dim in range(4):
        *sharded, live = spread([q], mesh, Shard(dim)) + spread([*rest, counts], mesh, Shard(0))
        out = counted("sparse_dsv4", torchattn_ops.sparse_dsv4, *sharded, 4, None, live)
        same(out.full_tensor(), expected)


def check_dtensor_fp8_pages():
    mesh, pages = line(), torch.zeros(3, 4, 584, dtype=torch.uint8)
    rows, slots, q = torch.randn(8, 512), torch.randperm(12)[:8], torch.randn(2, 3, 4, 512)
    (whole,), written = spread([pages.clone()], mesh, Replicate()), (rows, slots)
    torchattn_ops.write_fp8_pages(whole, *spread(written, mesh, Shard(0)))
    torchattn_ops.write_fp8_pages(pages, *written)
    assert torch.equal(whole.to_local(), pages)
    with pytest.raises(ArgumentError, match="pages must be replicated"):
        torchattn_ops.write_fp8_pages(*spread([pages, *written], mesh, Shard(0)))
    lists = torch.randint(12, (2, 3, 5)), torch.randint(12, (2, 3, 6))
    attend = functools.partial(torchattn_ops.sparse_dsv4_with_lse, attn_sink=None, n_window=5)
    expected = attend(q, pages, pages, topk_idxs=lists[0], cmp_idxs=lists[1])
    for dim in range(3):
        (sharded,), (one, other) = spread([q], mesh, Shard(dim)), spread(lists, mesh, Shard(0))
        results = attend(sharded, whole, whole, topk_idxs=one, cmp_idxs=other)
        same(tuple(x.full_tensor() for x in results), expected)


def check_dtensor_ragged_lists():
    mesh, q, pool = line(), torch.randn(3, 3, 4, 512), torch.zeros(3, 4, 288, dtype=torch.uint8)
    (whole,), written = spread([pool.clone()], mesh, Replicate()), (q[0, 0], torch.arange(4) * 3)
    torchattn_ops.write_fp8_pages(whole, *spread(written, mesh, Shard(0)), interleaved=False)
    torchattn_ops.write_fp8_pages(pool, *written, interleaved=False)
    lists = torch.randint(12, (3, 3, 5)), torch.randint(12, (40,)), torch.arange(10) ** 2 // 2

    def attend(q, pool, window, cmp, indptr):
        ragged = {"cmp_idxs": cmp, "cmp_indptr": indptr, "interleaved": False}
        return torchattn_ops.sparse_dsv4_with_lse(q, pool, pool, None, window, 5, **ragged)

    for dim in range(3):
        results = attend(*spread([q], mesh, Shard(dim)), whole, *spread(lists, mesh, Shard(0)))
        assert results[0].placements == (Shard(dim),)
        same(tuple(x.full_tensor() for x in results), attend(q, pool, *lists))


def check_dtensor_caches_stay_where_they_are():
    from torch.distributed.tensor.debug import CommDebugMode

    def step(q, cache, rows, lengths, table=None):
        torchattn_ops.append_to_cache(cache, rows, lengths, table)
        return torchattn_ops.paged_attention_with_lse(q, cache, cache, lengths + 3, table)

    mesh, whole, batch, heads = line(), Replicate(), Shard(0), Shard(2)
    for placements in ([batch] * 4, [heads] * 3 + [whole] * 2, [batch, whole, whole, batch, batch]):
        q, cache, rows = (
            torch.randn(4, 3, 4, 16),
            torch.randn(4, 9, 2, 16),
            torch.randn(4, 3, 2, 16),
        )
        inputs = q, cache, rows, torch.tensor([0, 6, 2, 5]), torch.randperm(4)[:, None]
        sharded = [
            spread([x.clone()], mesh, at)[0] for x, at in zip(inputs, placements, strict=False)
        ]
        with CommDebugMode() as communication:
            results = step(*sharded)
        # Each replica of a paged cache needs all the lengths and the whole table.
        assert communication.get_total_counts() == (2 if placements[1] == whole else 0)
        same(tuple(x.full_tensor() for x in results), step(*inputs[: len(placements)]))
        assert torch.equal(sharded[1].full_tensor(), cache)
    with pytest.raises(ArgumentError, match="cache must be replicated or sharded by its heads"):
        step(*spread(inputs, mesh, batch))


def check_dtensor_indexer():
    mesh, (q, keys, *by_query) = (
        line(),
        (x.cpu() for x in indexer_inputs(m=6, n=96, dtype=torch.float32)),
    )
    # With three sequences, a shard of the queries would end inside one.
    for table in (None, page_table(6, 3).cpu(), page_table(3, 3).cpu()):
        inputs = [q, keys if table is None else keys.view(3, 32, -1), *by_query, None, table]
        for dim in (0, 1):
            sharded = [
                None if x is None else spread([x], mesh, Shard(dim % x.ndim))[0] for x in inputs
            ]
            chosen = counted("dsv4_indexer", torchattn_ops.dsv4_indexer, *sharded, topk=7)
            assert torch.equal(chosen.full_tensor(), torchattn_ops.dsv4_indexer(*inputs, topk=7))
            scores = torchattn_ops.dsv4_indexer_scores(*sharded).full_tensor()
            torch.testing.assert_close(scores, torchattn_ops.dsv4_indexer_scores(*inputs))


def check_dtensor_sparse_ops():
    mesh, mask = line(), torch.rand(2, 1, 1, 300) > 0.2
    options = {"keep": 0.4, "grouping": "content", "tensor_layout": "HND"}
    for kv_heads, dim in ((2, 0), (2, 1), (2, 2), (1, 1)):
        q, k, v = inputs = qkv(kv_heads=kv_heads, tokens=300)
        *sharded, whole_mask = spread(inputs, mesh, Shard(dim)) + spread([mask], mesh, Replicate())
        expected = torchattn_ops.sol_blocks(q, k, mask, **options)
        blocks = counted(
            "sol_blocks", torchattn_ops.sol_blocks, *sharded[:2], whole_mask, **options
        )
        same([x.full_tensor() for x in blocks], list(expected))
        out = counted("block_sparse", torchattn_ops.block_sparse, *sharded, *blocks[:2], whole_mask)
        same(out.full_tensor(), torchattn_ops.block_sparse(q, k, v, *expected[:2], mask))


def check_ulysses_sol_with_a_mask_by_content():
    q, k, v = qkv(kv_heads=2, tokens=500, layout="NHD", device=DEVICE)
    inputs, mask = (q[:, :301], k, v), (torch.rand(2, 1, 1, 500) > 0.2).to(DEVICE)
    options = {"keep": 0.3, "grouping": "content", "sink_tokens": 9}
    out = counted("sol", ulysses_sol, *(mine(x, 1) for x in inputs), mask, **options)
    same(out, mine(sol(*inputs, mask, **options), 1))


def check_dtensor_compiled():
    def function(q, k, v):
        return sol(sage(q, k, v, tensor_layout="NHD"), k, v, tau=0.5).flatten(2)

    mesh, inputs = line(), qkv(kv_heads=2, tokens=400, layout="NHD")
    for dim, backend in ((2, "inductor"), (1, "aot_eager")):
        q, k, v = spread(inputs, mesh, Shard(dim))
        torchattn_ops.reset_call_counts()
        out = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(q, k, v)
        assert torchattn_ops.call_counts() == {("sage", "torch"): 1, ("sol", "torch"): 1}
        same(out.full_tensor(), function(*inputs))
    q, k, v = spread(inputs, mesh, Shard(0))
    by_content = functools.partial(torchattn_ops.sol, grouping="content")
    for form in (by_content, torch.compile(by_content, backend="aot_eager", dynamic=False)):
        out = form(q.requires_grad_(), k, v)
        with pytest.raises(RuntimeError, match="inference only"):
            out.sum().backward()


def gradients(function, tensors, grad):
    """The gradients of all the floating-point tensors, given that of the result."""
    tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    return torch.autograd.grad(function(*tensors), [x for x in tensors if x.requires_grad], grad)


def trained(op, *args):
    torchattn_ops.reset_call_counts()
    result = gradients(*args)
    assert {name for name, _ in torchattn_ops.call_counts()} == {op, f"{op}_backward"}
    return result


def with_options(attend):
    """A function of q, k, v and a sink, which uses every option of sage."""
    options = {"window": (40, 9), "align": "lower_right", "softcap": 2.0}
    return lambda q, k, v, sink: attend(q, k, v, None, sink, **options)


def same_gradients(op, function, inputs, sharded, *placements, whole=None):
    """Compare DTensors' gradients with one process's. The result's is placed as given."""
    grad = torch.randn_like((whole or function)(*inputs))
    actual = trained(op, function, sharded, *spread([grad], sharded[0].device_mesh, *placements))
    same([x.full_tensor() for x in actual], gradients(whole or function, inputs, grad))
    return actual


def check_dtensor_gradients_need_no_communication():
    from torch.distributed.tensor.debug import CommDebugMode

    mesh, (q, k, v), sink = line(), qkv(kv_heads=1), torch.randn(4)
    for dim, kv in ((0, Shard(0)), (1, Replicate())):
        sharded = spread([q], mesh, Shard(dim)) + spread([k, v], mesh, kv)
        sharded += spread([sink], mesh, Replicate() if dim == 0 else Shard(0))
        with CommDebugMode() as communication:
            grads = trained("sage", with_options(sage), sharded, sharded[0])
        assert communication.get_total_counts() == 0
        assert [grad.placements for grad in grads] == [
            (Partial(),) if x.placements == (Replicate(),) else x.placements for x in sharded
        ]


def check_dtensor_gradients_for_any_placement():
    mesh, attend = line(), with_options(sage)
    for batch, heads, kv_heads in ((1, 4, 2), (1, 3, 3), (3, 6, 3), (1, 4, 1), (1, 1, 1)):
        q, k, v = qkv(batch, heads, kv_heads, tokens=71)
        inputs = q[:, :, :51], k, v, torch.randn(heads)
        for placement in (Replicate(), *map(Shard, range(4))):
            sharded = spread(inputs[:3], mesh, placement) + spread(inputs[3:], mesh, Replicate())
            grads = same_gradients("sage", attend, inputs, sharded, Shard(2))
            assert [x.placements for x in grads[:3]] == [(placement,)] * 3
            assert not grads[3].placements[0].is_shard()

    def from_terms(*halves):
        return sage(*(DTensor.from_local(x, mesh, [Partial()]) for x in halves)).full_tensor()

    inputs = qkv(kv_heads=1)
    grads = trained("sage", from_terms, [x / 2 for x in inputs], inputs[0])
    same(grads, gradients(sage, inputs, inputs[0]))


def check_dtensor_gradients_of_the_other_ops():
    mesh, inputs = line(), qkv(kv_heads=1, tokens=300, layout="NHD")
    mask, lists = torch.rand(2, 1, 1, 300) > 0.2, torch.randint(5, (1, 4, 5, 1))
    nhd = {"tensor_layout": "NHD"}
    for op, function, rest in (
        ("sage_with_lse", lambda *x: sage_with_lse(*x, **nhd)[1], [mask]),
        ("sol", functools.partial(sol, tau=0.5), [mask]),
        ("block_sparse", functools.partial(torchattn_ops.block_sparse, **nhd), [lists]),
    ):
        for dim in range(3):
            sharded = spread(inputs, mesh, Shard(dim)) + spread(rest, mesh, Replicate())
            same_gradients(op, function, inputs + rest, sharded, Replicate())

    def packed(q, k, v, bounds, sink):
        return sage_varlen(q, k, v, bounds, bounds, 280, 280, sink, window=(9, 0))

    def packed_lse(q, k, v, bounds, sink):
        return sage_varlen_with_lse(q, k, v, bounds, bounds, 280, 280, sink)[1]

    inputs, rest = [x[0] for x in inputs], [torch.tensor([0, 20, 300]), torch.randn(4)]
    for dim in range(2):
        sharded = spread(inputs, mesh, Shard(dim)) + spread(rest, mesh, Replicate())
        same_gradients("sage_varlen", packed, inputs + rest, sharded, Shard(0))
        same_gradients("sage_varlen_with_lse", packed_lse, inputs + rest, sharded, Shard(1))


def check_dtensor_backward_exchanges_only_gradients():
    from torch.distributed.tensor.debug import CommDebugMode

    inputs = [x.requires_grad_() for x in spread(qkv(), line(), Shard(2))]
    out = sage(*inputs)
    with CommDebugMode() as communication:
        out.backward(out.detach())
    assert communication.get_total_counts() == 4
    out = sage(*(x.redistribute(placements=[Shard(1)]) for x in inputs)).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(out.detach())


def check_dtensor_gradients_compiled():
    mesh, attend = line(), with_options(sage)
    inputs = [*qkv(kv_heads=1), torch.randn(4)]
    for ours, theirs, backend in (
        (Shard(1), Replicate(), "inductor"),
        (*[Shard(2)] * 2, "aot_eager"),
    ):
        sharded = spread(inputs[:1], mesh, ours) + spread(inputs[1:3], mesh, theirs)
        sharded += spread(inputs[3:], mesh, Replicate())
        compiled = torch.compile(attend, backend=backend, fullgraph=True, dynamic=False)
        same_gradients("sage", compiled, inputs, sharded, ours, whole=attend)


def check_dtensor_through_the_patch():
    mesh, inputs = line(), qkv()

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    sharded, expected = spread(inputs, mesh, Shard(1)), sage(*inputs)
    with torchattn_ops.patch_sdpa(0, precision="full"):
        for form in (attend, torch.compile(attend, backend="aot_eager", fullgraph=True)):
            same(counted("sage", form, *sharded).full_tensor(), expected)
    options = {"min_tokens": 0, "precision": "full"}
    compiled = torch.compile(attend, backend="rocmattn", options=options, fullgraph=True)
    with (
        sdpa_kernel(SDPBackend.MATH),  # torch traces its own SDPA first; no other CPU kernel shards
        mock.patch("torch._inductor.compile", lambda graph, *rest: graph.forward),
    ):
        same(counted("sage", compiled, *spread(inputs, mesh, Shard(0))).full_tensor(), expected)


def check_dtensor_errors():
    q, k, v = spread(qkv(), line(), Shard(0))
    with pytest.raises(ArgumentError, match="attn_mask is a plain tensor"):
        sage(q, k, v, torch.ones(1, 1, 1, 150))
    with pytest.raises(ArgumentError, match=r"got q \(2, 4, 150, 16\)"):
        sage(q, k[..., :8], v)
    with pytest.raises(ArgumentError, match="pass it to sage or sol itself"):
        ulysses_sage(q, k, v)


def check_ulysses_sage():
    for heads, kv_heads, first in ((4, 2, None), (3, 3, 40), (4, 1, 149), (1, 1, 0)):
        inputs = qkv(heads=heads, kv_heads=kv_heads, device=DEVICE)
        mask = torch.randn(heads, 1, 150).to(DEVICE)
        local = [mine(x, 2, first) for x in inputs]
        out = counted("sage", ulysses_sage, *local, mask, is_causal=True)
        same(out, mine(sage(*inputs, mask, is_causal=True), 2, first))
    q, (_, k, v) = qkv(tokens=9)[0].bfloat16(), (x.bfloat16() for x in qkv())
    local = (mine(x, 2) for x in (q, k, v[..., :8]))
    out = counted("sage", ulysses_sage, *local, group=line(), precision="int8")
    assert_close(out, mine(torchattn_ops.reference.sage(q, k, v[..., :8]), 2), "int8")


def check_ulysses_sol_eager_and_compiled():
    group = dist.new_group()

    def function(q, k, v):
        return ulysses_sol(q, k, v, group=group, tau=0.5, sink_tokens=300).flatten(2)

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for tokens in (1001, 700):
        inputs = qkv(kv_heads=2, tokens=tokens, layout="NHD", device=DEVICE)
        expected = mine(sol(*inputs, tau=0.5, sink_tokens=300), 1).flatten(2)
        for form in (function, compiled):
            same(counted("sol", form, *(mine(x, 1).clone() for x in inputs)), expected)


def same_ulysses_gradients(op, ours, whole, inputs, dim, first=None):
    """Compare the gradients with one process's. A sink's is the sum of the ranks'."""
    grad = torch.randn_like(whole(*inputs))
    local = [mine(x, dim, first).clone() for x in inputs[:3]] + inputs[3:]
    actual = trained(op, ours, local, mine(grad, dim, first))
    expected = gradients(whole, inputs, grad)
    for of_sink in actual[3:]:
        dist.all_reduce(of_sink)
    same(actual, [mine(x, dim, first) for x in expected[:3]] + list(expected[3:]))


def check_ulysses_gradients():
    for heads, kv_heads, first in ((4, 2, None), (3, 3, 40), (4, 1, 149), (3, 1, 9), (1, 1, 0)):
        q, k, v = qkv(heads=heads, kv_heads=kv_heads, device=DEVICE)
        inputs = [q[:, :, :120], k, v[..., :8], torch.randn(heads).to(DEVICE)]
        same_ulysses_gradients("sage", *map(with_options, (ulysses_sage, sage)), inputs, 2, first)
    inputs = [*qkv(kv_heads=1, device=DEVICE), (torch.rand(4, 1, 150) > 0.2).to(DEVICE)]
    quantised = (functools.partial(f, precision="int8") for f in (ulysses_sage, sage))
    same_ulysses_gradients("sage", *quantised, inputs, 2)
    with pytest.raises(RuntimeError, match="grouping='content' is for inference only"):
        gradients(functools.partial(ulysses_sol, grouping="content"), [q] * 3, q)


def check_ulysses_gradients_compiled_and_checkpointed():
    def function(attend, *inputs):
        return checkpoint(attend, *inputs, tau=0.5, sink_tokens=70, use_reentrant=False)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (501, 300):
        inputs = qkv(kv_heads=1, tokens=tokens, layout="NHD", device=DEVICE)
        ours, whole = functools.partial(compiled, ulysses_sol), functools.partial(function, sol)
        same_ulysses_gradients("sol", ours, whole, inputs, 1)
    assert counter.frame_count == 1


def check_ulysses_ops_under_opcheck_and_autocast():
    q, k, v = qkv(kv_heads=1, tokens=20, device=DEVICE)
    mask, sink = torch.randn(4, 1, 20).to(DEVICE), torch.randn(4).to(DEVICE)
    local = [mine(x, 2).clone().requires_grad_() for x in (q, k, v)]
    torch.library.opcheck(
        torch.ops.rocmattn._ulysses_sage, ("", *local, mask, sink.clone().requires_grad_())
    )
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert torch.equal(ulysses_sage(*local, mask, sink), mine(sage(q, k, v, mask, sink), 2))


def check_ulysses_errors_reach_every_rank():
    with pytest.raises(ArgumentError, match="only in their number of tokens"):
        ulysses_sage(*qkv(batch=1 + dist.get_rank()))
    with pytest.raises(ArgumentError, match=r"attn_mask must broadcast .* \(2, 4, 300, 300\)"):
        ulysses_sage(*qkv(), torch.ones(150, 150))
    with pytest.raises(ArgumentError, match="one logit for each of q's 4 heads"):
        ulysses_sage(*qkv(), attn_sink=torch.ones(2))


def check_context_parallel_is_never_attended_to_locally():
    from torch.distributed.tensor.experimental import context_parallel

    mesh, (q, k, v) = line(), qkv()
    compiled = torch.compile(lambda *inputs: sage(*inputs), backend="aot_eager", fullgraph=True)
    compiled(q, k, v)
    earlier = sage(q.detach().requires_grad_(), k, v)
    with context_parallel(mesh, buffers=[torch.zeros(8)], buffer_seq_dims=[0]):
        counted("sage_backward", earlier.backward, q)
        torchattn_ops.reset_call_counts()
        for function in (sage, compiled, sol, ulysses_sage):
            with pytest.raises(RuntimeError, match="inside context_parallel"):
                function(q, k, v)
        with torchattn_ops.patch_sdpa(0, strict=True), pytest.raises(BackendError, match="inside"):
            F.scaled_dot_product_attention(q, k, v)

    # torch's ring attention has no CPU kernel, so see that each call reaches torch still sharded.
    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is not torchattn_ops.sdpa.native_sdpa:
                return func(*args, **(kwargs or {}))
            seen.append(args[1].placements)
            return args[0]

    seen = []
    for min_tokens in (0, None):
        ring = context_parallel(mesh, buffers=[torch.zeros(8)], buffer_seq_dims=[0])
        with torchattn_ops.patch_sdpa(min_tokens), ring, Spy():
            F.scaled_dot_product_attention(q, k, v)
            torchattn_ops.scaled_dot_product_attention(q, k, v)
            with torchattn_ops.patch_sdpa(min_tokens):
                F.scaled_dot_product_attention(q, k, v)
    assert seen == [(Shard(2),)] * 6
    assert F.scaled_dot_product_attention is torchattn_ops.sdpa.native_sdpa
    assert torchattn_ops.call_counts() == {}
    same(counted("sage", compiled, q, k, v), sage(q, k, v))


@contextlib.contextmanager
def moved_module(module):
    """As if a later torch kept this module somewhere else."""
    with mock.patch.dict(sys.modules):
        del sys.modules[module.__name__]
        yield


def home_of_context_parallel():
    from torch.distributed.tensor.experimental import context_parallel

    return sys.modules[inspect.unwrap(context_parallel).__globals__["__name__"]]


def check_context_parallel_is_noticed_when_torch_renames_its_parts():
    from torch.distributed.tensor.experimental import context_parallel

    _attention = home_of_context_parallel()

    def wrapped_by_someone_else():
        wrapper = F.scaled_dot_product_attention
        return mock.patch.object(
            F, "scaled_dot_product_attention", lambda *a, **k: wrapper(*a, **k)
        )

    def without(owner, name):
        return lambda: mock.patch.object(owner, name, None)

    handlers = without(DTensor._op_dispatcher, "_custom_op_handlers")
    mode, wrappers = (
        without(_attention, "_dispatch_mode"),
        without(_attention, "_replaced_functions"),
    )
    mesh, (q, k, v) = line(), qkv()
    torchattn_ops.reset_call_counts()
    for changes in (
        [lambda: moved_module(_attention)],
        [handlers],
        [wrapped_by_someone_else],
        [wrapped_by_someone_else, lambda: moved_module(_attention), mode, wrappers],
        [wrapped_by_someone_else, handlers],
    ):
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                context_parallel(mesh, buffers=[torch.zeros(8)], buffer_seq_dims=[0])
            )
            for change in changes:
                stack.enter_context(change())
            with pytest.raises(RuntimeError, match="context_parallel"):
                sage(q, k, v)
            if len(changes) > 1:  # ring attention cannot be found either
                with pytest.raises(RuntimeError, match="context_parallel"):
                    torchattn_ops.scaled_dot_product_attention(q, k, v)
    assert torchattn_ops.call_counts() == {}
    with handlers():
        counted("sage", sage, q, k, v)


def check_context_parallel_modules_cannot_hand_over_reordered_tokens():
    _attention, inputs = home_of_context_parallel(), spread(qkv(), line(), Shard(2))
    with contextlib.ExitStack() as stack:
        if hasattr(_attention, "_enable_context_parallel_dispatcher"):
            _attention._enable_context_parallel_dispatcher()
            stack.callback(_attention._disable_context_parallel_dispatcher)
        else:  # torch 2.9
            stack.enter_context(_attention._enable_cp_dispatcher())
        with pytest.raises(RuntimeError, match=r"context.parallel"):
            sage(*inputs, is_causal=True)
        with mock.patch.object(_attention, "_replaced_functions", {}):  # as in a new process
            counted("sage", sage, *qkv())


def check_four_ranks():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "sp"))
    ours, whole = map(with_options, (ulysses_sage, sage))
    for kv_heads in (4, 2, 1):
        inputs, sink = qkv(heads=8, kv_heads=kv_heads), torch.randn(8)
        expected = sage(*inputs)
        same_ulysses_gradients("sage", ours, whole, [*inputs, sink], 2)
        for dims in ((0, 1), (1, 1), (0, 2), (2, 1)):
            sharded = spread(inputs, mesh, *map(Shard, dims))
            same(counted("sage", sage, *sharded).full_tensor(), expected)
            sharded += spread([sink], mesh, Replicate(), Replicate())
            same_gradients("sage", whole, [*inputs, sink], sharded, *map(Shard, dims))
        out = counted("sage", ulysses_sage, *(mine(x, 2) for x in inputs))
        same(out, mine(expected, 2))
        local = [x.to_local() for x in spread([*inputs, expected], mesh, Shard(0), Shard(2))]
        same(counted("sage", ulysses_sage, *local[:3], group=mesh["sp"]), local[3])


TWO_RANKS = [name for name in dir() if name.startswith("check_") and name != "check_four_ranks"]


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return run_ranks(__file__, tmp_path_factory.mktemp("ranks"), 2, TWO_RANKS)


@pytest.mark.parametrize("name", TWO_RANKS)
def test_two_ranks(two_ranks, name):
    assert_passed(two_ranks, name)


@pytest.mark.slow
def test_four_ranks(tmp_path):
    assert_passed(run_ranks(__file__, tmp_path, 4, ["check_four_ranks"]), "check_four_ranks")


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5, 8])
def test_each_query_head_is_assigned_once_and_with_its_kv_head(ranks):
    for kv_heads, group in torch.cartesian_prod(torch.arange(1, 9), torch.arange(1, 9)).tolist():
        heads, dealt = range(kv_heads * group), []
        for ours, read in zip(*_assign_heads(len(heads), kv_heads, ranks), strict=True):
            ours, read = heads[ours], range(kv_heads)[read]
            assert [read[i * len(read) // len(ours)] for i in range(len(ours))] == [
                head // group for head in ours
            ]
            dealt += ours
        assert dealt == list(heads)


def test_without_a_process_group_ulysses_says_so():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ulysses_sol(*qkv())


@pytest.mark.slow
def test_everything_else_works_without_torch_distributed():
    script = """
import sys, torch
torch.distributed.is_available = lambda: False
sys.modules["torch.distributed.tensor"] = None
import torchattn_ops
q = torch.randn(1, 2, 9, 16)
with torchattn_ops.patch_sdpa(0):
    torch.nn.functional.scaled_dot_product_attention(q, q, q)
print(dict(torchattn_ops.call_counts()))
torchattn_ops.distributed.ulysses_sage(q, q, q)
"""
    done = run_python("-c", script, check=False)
    assert done.stdout.strip() == "{('sage', 'torch'): 1}"
    assert "built without torch.distributed; call sage" in done.stderr


@pytest.mark.slow
def test_the_torchrun_example():
    launch = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    script = ROOT / "examples" / "two_ranks.py"
    done = run_python(
        "-m", "torch.distributed.run", *launch, "--nproc-per-node=2", script, env=LOOPBACK
    )
    differences = re.findall(r"difference from one process (\S+)", done.stdout)
    assert [float(difference) <= 1e-3 for difference in differences] == [True] * 3


if __name__ == "__main__":
    run_rank(globals(), *sys.argv[1:])
