import dataclasses
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_close, randn, run_python
from support.hosts import ops_run
from torch._dynamo.testing import CompileCounterWithBackend

import torchattn_ops
from torchattn_ops import ArgumentError, FallbackWarning, reference
from torchattn_ops.schedule import SolAttention
from torchattn_ops.schedule.morton import morton_order
from torchattn_ops.schedule.steps import StepCounter

GRID = (5, 7, 9)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def qkv():
    return [randn(1, 315, 2, 32) for _ in range(3)]


def direct(q, k, v, **options):
    """The dense and the sparse result, from the ops themselves and left out of the counts."""
    results = (
        torchattn_ops.sage(q, k, v, tensor_layout="NHD"),
        torchattn_ops.sol(q, k, v, **options),
    )
    assert not torch.equal(*results)
    torchattn_ops.reset_call_counts()
    return results


def sorted_sol(q, k, v, **options):
    order, inverse = morton_order(GRID, DEVICE)
    return torchattn_ops.sol(q[:, order], k[:, order], v[:, order], **options)[:, inverse]


def test_a_whole_run_makes_the_scheduled_calls_bit_for_bit():
    q, k, v = (randn(1, 192, 1, 16) for _ in range(3))
    dense, sparse = direct(q, k, v, tau=1.5)
    attention = SolAttention.from_config({"tau": 1.5, "dense_steps": 6, "dense_layers": [0]})
    for step, layer in itertools.product(range(29), range(50)):
        expected = dense if step < 6 or layer == 0 else sparse
        assert torch.equal(attention(q, k, v, step=step, layer=layer), expected)
    assert ops_run() == {"sol": 1127, "sage": 323}


def test_every_option_reaches_the_op(qkv):
    options = {
        "tau": 0.3, "thresh_type": "exact", "kv_splits": 2, "sink_tokens": 3, "sink_start": 70,
        "exact_sink_queries": True, "precision": "int8",
    }  # fmt: skip
    out = SolAttention(**options, backend="torch")(*qkv, scale=0.3)
    assert torchattn_ops.call_counts() == {("sol", "torch"): 1}
    assert torch.equal(out, torchattn_ops.sol(*qkv, scale=0.3, backend="torch", **options))


@pytest.mark.parametrize("step", [0, 1])
@pytest.mark.parametrize("dense_backend", ["sage_attn2", "torch_sdpa"])
def test_layouts_agree(qkv, step, dense_backend):
    attention = SolAttention(dense_steps=1, reorder="morton3d", dense_backend=dense_backend)
    expected = attention(*qkv, step=step, grid=GRID)
    assert torch.equal(attention(*(x[0] for x in qkv), step=step, grid=GRID), expected[0])
    heads_first = (x.transpose(1, 2) for x in qkv)
    out = attention(*heads_first, step=step, grid=GRID, tensor_layout="HND")
    assert_close(out.transpose(1, 2), expected)


@pytest.mark.parametrize("name", ["torch_sdpa", "flash_attn3"])
def test_exact_dense_backends_stay_exact_inside_patch_sdpa(name):
    q, k, v = randn(1, 100, 4, 32), randn(1, 100, 2, 32), randn(1, 100, 2, 32)
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    expected = F.scaled_dot_product_attention(*heads_first, scale=0.1, enable_gqa=True)
    with torchattn_ops.patch_sdpa(min_tokens=0):
        out = SolAttention(dense_steps=1, dense_backend=name)(q, k, v, step=0, scale=0.1)
    assert torch.equal(out, expected.transpose(1, 2))
    assert not ops_run()


@pytest.mark.parametrize("grid", [(1, 1, 1), (2, 2, 2), GRID, (21, 3, 52), (1, 1, 1030)])
def test_morton_order_interleaves_the_bits(grid):
    def code(point):
        return "".join(map("".join, zip(*(f"{x:011b}" for x in point), strict=True)))

    points = list(itertools.product(*map(range, grid)))
    order, inverse = morton_order(grid)
    assert [points[i] for i in order] == sorted(points, key=code)
    assert order[inverse].tolist() == list(range(len(points)))


def test_morton_reorder_sorts_and_restores_the_tokens(qkv):
    attention = SolAttention(reorder="morton3d")
    with torch.inference_mode():
        out = attention(*qkv, grid=GRID)
    assert torch.equal(out, sorted_sol(*qkv))
    assert torch.equal(attention(*(x.requires_grad_() for x in qkv), grid=torch.tensor(GRID)), out)


@pytest.mark.parametrize(("first", "count"), [(0, 70), (0, 130), (330, 125), (385, 70)])
def test_a_sink_follows_the_tokens_around_a_sorted_grid(first, count):
    q, k, v = (randn(1, 70 + 315 + 70, 2, 32) for _ in range(3))
    attention = SolAttention(
        sink_start=first, sink_tokens=count, exact_sink_queries=True, reorder="morton3d",
        tau=3, precision="full",
    )  # fmt: skip
    out, rows = (
        attention(q, k, v, grid=GRID, grid_start=70),
        slice(385, None) if first else slice(70),
    )
    assert_close(out[:, rows], reference.sage(q, k, v, tensor_layout="NHD")[:, rows])


def test_morton_reorder_helps_where_attention_is_local():
    grid = (8, 8, 32)
    points = torch.cartesian_prod(*(torch.arange(float(size)) for size in grid))
    phase = points @ torch.randn(3, 32) / 4
    q = 1.5 * torch.cat([phase.sin(), phase.cos()], 1)[None, :, None].to(DEVICE)
    exact = reference.sage(q, q, q, tensor_layout="NHD")
    plain, cubes = (
        reference.relative_error(SolAttention(reorder=name)(q, q, q, grid=grid), exact)
        for name in ("none", "morton3d")
    )
    assert cubes < plain / 2


@pytest.mark.parametrize("dynamic", [None, True, False])
@pytest.mark.parametrize("wrapped", [False, True])
def test_steps_and_layers_share_two_graphs(qkv, dynamic, wrapped):
    attention = SolAttention(tau=1.5, dense_steps=3, dense_layers="0-1,4")
    dense, sparse = direct(*qkv, tau=1.5)

    def model(q, k, v, step, layer):
        return attention(q, k, v, step=step, layer=layer)

    counter = CompileCounterWithBackend("eager")
    target = model if wrapped else attention
    compiled = torch.compile(target, backend=counter, fullgraph=True, dynamic=dynamic)
    for step, layer in itertools.product(range(6), range(7)):
        expected = dense if step < 3 or layer in (0, 1, 4) else sparse
        assert torch.equal(compiled(*qkv, step=step, layer=layer), expected)
    assert counter.frame_count == 2
    assert ops_run() == {"sage": 30, "sol": 12}
    assert torch.compiler.config.dynamic_sources == ""


class Block(torch.nn.Module):
    def __init__(self, attention, layer):
        super().__init__()
        self.attention, self.layer = attention, layer

    def forward(self, q, k, v, step):
        return self.attention(q, k, v, step=step, layer=self.layer)


@pytest.mark.parametrize("each_block", [False, True])
def test_layer_numbers_held_by_modules_share_two_graphs(qkv, each_block):
    attention = SolAttention(dense_steps=2, dense_layers=[0, 3])
    counter = CompileCounterWithBackend("aot_eager")
    blocks = [Block(attention, layer) for layer in range(5)]

    def model(*args):
        return [block(*args) for block in blocks]

    expected = [model(*qkv, step) for step in range(4)]
    if each_block:
        blocks = [torch.compile(block, backend=counter, fullgraph=True) for block in blocks]
    else:
        model = torch.compile(model, backend=counter, fullgraph=True)
    for step in range(4):
        assert all(map(torch.equal, model(*qkv, step), expected[step]))
    assert counter.frame_count == 2


def test_a_layer_that_the_model_has_already_used_still_compiles(qkv):
    attention = SolAttention(dense_steps=1, dense_layers=[0])
    dense, sparse = direct(*qkv)

    @torch.compile(backend="eager", fullgraph=True)
    def model(step):
        return [attention(*qkv, step=step + 0, layer=layer) for layer in range(2)]

    assert all(map(torch.equal, [*model(0), *model(1)], [dense, dense, dense, sparse]))


@pytest.mark.parametrize("as_step", [int, torch.tensor])
def test_inductor_with_morton_order(qkv, as_step):
    attention = SolAttention(dense_steps=2, reorder="morton3d")
    dense, sparse = direct(*qkv)[0], sorted_sol(*qkv)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(attention, backend=counter, fullgraph=True)
    for step in (0, 1, 2, 3, 0):
        out = compiled(*qkv, step=as_step(step), grid=GRID)
        assert torch.equal(out, dense if step < 2 else sparse)
    assert counter.frame_count == (2 if as_step is int else 1)


@pytest.mark.parametrize("step", [0, 1])
def test_the_op_behind_a_tensor_step_passes_opcheck(step):
    q, k, v = (randn(1, 2, 315, 32).transpose(1, 2) for _ in range(3))
    setting = '{"dense_steps": 1, "reorder": "morton3d"}'
    arguments = (q, k, v, torch.tensor(step), GRID, None, "NHD", setting)
    results = torch.library.opcheck(torch.ops.rocmattn._scheduled.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_a_tensor_step_follows_autocast_and_refuses_backward():
    q, k, v = (randn(1, 315, 2, 32, dtype=torch.float32).requires_grad_() for _ in range(3))
    attention = SolAttention(dense_steps=1)
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = compiled(q, k, v.bfloat16(), step=torch.tensor(1))
        assert torch.equal(out, torchattn_ops.sol(q, k, v))
    with pytest.raises(RuntimeError, match=r"step is a tensor.*inference only"):
        out.sum().backward()
    for step, op in enumerate(("sage", "sol")):
        compiled(q, k, v, step=step).sum().backward()
        assert ops_run()[f"{op}_backward"] == 1


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["attn_mask", "is_causal", "different lengths"])
def test_a_call_that_sol_cannot_serve_warns_once_or_raises(qkv, kind, compiled):
    q, k, v = qkv
    options = {
        "attn_mask": {"attn_mask": torch.rand(315, 315, device=DEVICE) > 0.5},
        "is_causal": {"is_causal": True},
    }.get(kind, {})
    k, v = (k, v) if options else (k[:, :100], v[:, :100])
    attention = SolAttention()
    call = torch.compile(attention, backend="eager", fullgraph=True) if compiled else attention
    with pytest.warns(FallbackWarning, match=kind):
        out = call(q, k, v, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        call(q, k, v, **options)
    assert ops_run() == {"sage": 2}
    assert_close(out, reference.sage(q, k, v, tensor_layout="NHD", **options), "int8_fp8")
    with pytest.raises(ArgumentError, match=kind):
        dataclasses.replace(attention, strict=True)(q, k, v, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": None}, "step is missing"),
        ({"layer": None}, "layer is missing"),
        ({"step": -1}, "step must be 0 or more"),
        ({"step": 0.5}, "step must be an int"),
        ({"layer": True}, "layer must be an int"),
        ({"step": torch.tensor(999.0)}, "step must be the step's number"),
        ({"grid": None}, "needs grid"),
        ({"grid": (5, 7, 8)}, "315 tokens"),
        ({"grid": (-5, -7, 9)}, "needs grid"),
        ({"tensor_layout": "BHD"}, "tensor_layout"),
        ({"k": torch.zeros(315, 2, 32)}, "must all be 4-D"),
        ({"step": 1, "v": randn(1, 400, 2, 32)}, "same length"),
    ],
)
def test_bad_calls_name_the_argument(qkv, changes, message):
    attention = SolAttention(dense_steps=1, dense_layers=[0], reorder="morton3d")
    good = dict(zip("qkv", qkv, strict=True), step=0, layer=1, grid=GRID)
    with pytest.raises(ArgumentError, match=message):
        attention(**good | changes)


@pytest.mark.slow
def test_fullgraph_works_as_the_first_compile_of_a_process():
    run_python(
        "-c",
        "import sys, torch; from torchattn_ops.schedule import SolAttention\n"
        "x = torch.randn(200, 1, 16); attention = SolAttention(dense_steps=1)\n"
        "expected = attention(x, x, x, step=1)\n"
        "assert 'torchattn_ops.core._compat.dynamo' not in sys.modules\n"
        "compiled = torch.compile(attention, backend='eager', fullgraph=True)\n"
        "assert torch.equal(compiled(x, x, x, step=1), expected)",
    )


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("as_step", [int, torch.tensor])
def test_last_steps_negative_layers_and_a_keep_for_each_range(qkv, compiled, as_step):
    mask = (torch.arange(315, device=DEVICE) < 300).expand(1, 2, 315, 315)
    keep = {"1": 0.7, "-3--2": None, "default": 0.3}
    attention = SolAttention(
        keep=keep, tau={"3": 0.2}, dense_layers=[-1], dense_last_steps=2, grouping="content"
    )
    options = [{"keep": 0.3}, {"keep": 0.7}, {"keep": 0.3}, {"tau": 0.2}, {"tau": 1.0}]
    dense = torchattn_ops.sage(*qkv, mask, tensor_layout="NHD")
    sparse = [torchattn_ops.sol(*qkv, mask[:, :1, :1], grouping="content", **o) for o in options]
    assert not torch.equal(sparse[3], sparse[4])
    call = torch.compile(attention, backend="aot_eager", fullgraph=True) if compiled else attention
    for (step, steps), layer in itertools.product([(0, 4), (2, 4), (2, 5)], range(6)):
        out = call(*qkv, mask, step=as_step(step), layer=layer, num_steps=steps, num_layers=6)
        assert torch.equal(out, dense if (step, steps) == (2, 4) or layer == 5 else sparse[layer])


def test_sla_is_block_sparse_over_the_best_blocks(qkv):
    blocks = torchattn_ops.sol_blocks(*qkv[:2], keep=0.15, neighbours=False)
    expected = reference.block_sparse(*qkv, blocks.indices, tensor_layout="NHD")
    assert_close(SolAttention(method="sla", precision="full")(*qkv), expected)


def test_a_key_mask_follows_the_morton_order_and_fewer_queries_run_sol(qkv):
    mask, order = torch.rand(315, device=DEVICE) > 0.3, morton_order(GRID, DEVICE)[0]
    out = SolAttention(reorder="morton3d", strict=True)(*qkv, mask, grid=GRID)
    assert torch.equal(out, sorted_sol(*qkv, attn_mask=mask[order].view(1, 1, 1, -1)))
    chunk = qkv[0][:, -100:], *qkv[1:]
    assert torch.equal(SolAttention(strict=True)(*chunk), torchattn_ops.sol(*chunk))


@pytest.mark.parametrize(
    ("setting", "queries", "reason"),
    [
        ({"sink_tokens": 400}, 315, "sink"),
        ({"reorder": "morton3d"}, 315, "one grid"),
        ({}, 63, "decoding"),
    ],
)
def test_a_call_that_does_not_fit_the_setting_runs_dense(qkv, setting, queries, reason):
    mask = torch.ones(315, dtype=torch.bool, device=DEVICE) if setting else None
    with pytest.warns(FallbackWarning, match=reason):
        SolAttention(**setting)(qkv[0][:, :queries], *qkv[1:], mask)
    assert ops_run() == {"sage": 1}


@pytest.mark.parametrize(
    ("setting", "given", "message"),
    [
        ({"dense_layers": [-1]}, {"layer": 0}, "num_layers is missing"),
        ({"dense_last_steps": 1}, {"step": 0}, "num_steps is missing"),
        ({"dense_last_steps": 1}, {"step": 0, "num_steps": 0}, "num_steps must be 1 or more"),
        ({"dense_layers": [-5]}, {"layer": 0, "num_layers": 4}, "only 4 layers"),
        ({"keep": {"0": 0.5}}, {}, "layer is missing"),
        (
            {"tau": {"0-3": 1, "-2": 2}, "num_layers": 4},
            {"layer": 2},
            "two ranges that hold layer 2",
        ),
        ({"grouping": "content", "reorder": "morton3d"}, {}, "set reorder='none'"),
    ],
)
def test_what_a_setting_needs_is_named(qkv, setting, given, message):
    with pytest.raises(ArgumentError, match=message):
        SolAttention(**setting)(*qkv, **given)


def test_an_exact_dense_step_takes_every_mask_that_a_sparse_one_does(qkv):
    mask = torch.randn(315, device=DEVICE).half()
    out = SolAttention(dense_steps=1, dense_backend="torch_sdpa")(*qkv, mask, step=0)
    assert_close(out, reference.sage(*qkv, mask.to(out.dtype), tensor_layout="NHD"))


def test_step_counter():
    counter = StepCounter()

    def steps(*timesteps):
        return [int(counter.count(timestep)) for timestep in timesteps]

    assert steps(500, 999, 999, 900.5, 1, 999, 999, 3) == [0, 0, 0, 1, 2, 0, 0, 1]
    assert steps(torch.tensor([[0.0, 3.0]]), torch.tensor([[0.0, 2.0]])) == [1, 2]
    counter.reset()
    assert steps(0.0, 0.0, 0.25, 0.5, 0.0, 0.25) == [0, 0, 1, 2, 0, 1]
