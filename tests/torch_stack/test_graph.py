import contextlib
import io
import operator

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ROOT, assert_close, randn, run_python
from torch.export import Dim, ExportedProgram, export
from torch.fx import GraphModule, symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

import torchattn_ops
from torchattn_ops import ArgumentError, BackendError, call_counts, replace_sdpa
from torchattn_ops.graph import compile_backend
from torchattn_ops.sdpa.policy import policy_as_json, policy_from_json

EXACT = {"min_tokens": 0, "precision": "full", "backend": "torch"}
SAGE, SOL = ("sage", "torch"), ("sol", "torch")


@pytest.fixture(autouse=True)
def inference():
    torch._dynamo.reset()
    with torch.no_grad():
        yield


def floats(*shape):
    return randn(*shape, dtype=torch.float32)


class Block(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.qkv, self.options = torch.nn.Linear(32, 96, device=DEVICE), options

    def forward(self, x):
        qkv = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        out = F.scaled_dot_product_attention(qkv[0], key=qkv[1], value=qkv[2], **self.options)
        return out.transpose(1, 2).flatten(2)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def two_blocks():
    return torch.nn.Sequential(Block(), Block(is_causal=True, scale=0.3))


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def dynamic_program(model):
    shapes = [{0: Dim("batch"), 1: Dim("tokens")}]
    return export(model, (floats(2, 20, 32),), dynamic_shapes=shapes)


TRACERS = {
    "export": dynamic_program,
    "loaded": lambda model: saved_and_loaded(dynamic_program(model)),
    "export module": lambda model: dynamic_program(model).module(),
    "strict export": lambda model: export(model, (floats(3, 9, 32),), strict=True),
    "symbolic_trace": symbolic_trace,
    "make_fx": lambda model: make_fx(model)(floats(3, 9, 32)),
    "make_fx pre_dispatch": lambda model: make_fx(model, pre_dispatch=True)(floats(3, 9, 32)),
}


def callable_of(graph):
    return graph.module() if isinstance(graph, ExportedProgram) else graph


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_copy_of_the_same_kind_runs_the_ops(tracer):
    model, x = two_blocks(), floats(3, 9, 32)
    original = TRACERS[tracer](model)
    replaced = replace_sdpa(original, strict=True, sol={"tau": 0.5}, **EXACT)
    assert isinstance(
        replaced, GraphModule if isinstance(original, GraphModule) else ExportedProgram
    )
    expected = callable_of(original)(x)
    assert call_counts() == {}
    assert_close(callable_of(replaced)(x), expected)
    assert call_counts() == {SOL: 1, SAGE: 1}
    weights = zip(original.parameters(), replaced.parameters(), strict=True)
    assert all(old.data_ptr() == new.data_ptr() for old, new in weights)


def test_a_program_stays_dynamic_and_can_be_saved_and_decomposed():
    model = two_blocks()
    with torch.enable_grad():
        original = dynamic_program(model)
    program = replace_sdpa(original, **{**EXACT, "min_tokens": 16})
    assert program.range_constraints == original.range_constraints
    assert [node.target for node in program.graph.nodes].count(torch.ops.rocmattn.sage.default) == 2
    x = floats(5, 7, 32)
    for form in (saved_and_loaded(program), program.run_decompositions()):
        assert_close(form.module()(x), model(x))
    assert call_counts() == {SAGE: 4}


def test_broadcasting_follows_dynamic_sizes():
    class Attend(torch.nn.Module):  # torch 2.9 cannot run an export's guards on `*args`
        def forward(self, q, k, mask):
            return F.scaled_dot_product_attention(q, k, k, mask, enable_gqa=True)

    def inputs(batch, tokens):
        return floats(batch, 3, 4, tokens, 16), floats(2, 6, 16), floats(batch, 1, 1, tokens, 6)

    sizes = {0: Dim("batch"), 3: Dim("tokens")}
    original = export(Attend(), inputs(2, 5), dynamic_shapes=(sizes, None, sizes), strict=False)
    program = saved_and_loaded(replace_sdpa(original, strict=True, **EXACT))
    args = inputs(4, 9)
    assert_close(program.module()(*args), Attend()(*args))
    assert call_counts() == {SAGE: 1}


def test_the_result_has_the_strides_that_the_graph_recorded():
    def attend(q, k):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(q.transpose(1, 2), k, k).view(-1)

    args = floats(2, 9, 3, 16), floats(2, 3, 9, 16)
    graph = replace_sdpa(make_fx(attend, pre_dispatch=True)(*args), **EXACT)
    assert_close(graph(*args), attend(*args))
    assert call_counts() == {SAGE: 1}


def test_calls_inside_higher_order_ops_are_replaced():
    def attend(q, k):
        out = torch.cond(
            q.sum() > 0,
            lambda q: F.scaled_dot_product_attention(q, q, q).contiguous(),
            lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True).contiguous(),
            (q,),
        )
        with torch.autocast(DEVICE.type, torch.float16):
            return F.scaled_dot_product_attention(out, k, k)

    q, k = floats(1, 2, 9, 16), floats(1, 2, 9, 16).half()
    original = export(Calls(attend), (q, k))
    program = replace_sdpa(original, strict=True, **EXACT)
    for x in (q, -q):
        out = program.module()(x, k)
        assert out.dtype == torch.float16
        assert_close(out, original.module()(x, k))
    assert call_counts() == {SAGE: 4}


def test_lengths_that_only_happen_to_agree_are_not_self_attention():
    module = Calls(lambda q, k: F.scaled_dot_product_attention(q, k, k))
    shapes = [({2: Dim("queries")}, {2: Dim("keys")})]
    original = export(module, (floats(1, 2, 9, 16), floats(1, 2, 9, 16)), dynamic_shapes=shapes)
    args = floats(1, 2, 5, 16), floats(1, 2, 7, 16)
    assert_close(replace_sdpa(original, sol=True, **EXACT).module()(*args), module(*args))
    assert call_counts() == {SAGE: 1}


class Attend(torch.nn.Module):
    def forward(self, q):
        return F.scaled_dot_product_attention(q, q, q)


@pytest.mark.parametrize("example", [100, 400, 600])
@pytest.mark.parametrize("under_a_patch", [False, True])
@pytest.mark.parametrize(
    "threshold",
    [{"sol": True, "sol_min_tokens": 500}, {"sol": {"sink_start": 400, "sink_tokens": 100}}],
)
def test_a_program_keeps_its_thresholds(example, under_a_patch, threshold):
    def inputs(tokens):
        return floats(1, tokens, 2, 16).transpose(1, 2)

    options = {**EXACT, "min_tokens": 200, **threshold}
    with torchattn_ops.patch_sdpa(**options) if under_a_patch else contextlib.nullcontext():
        program = export(Attend(), (inputs(example),), dynamic_shapes=[{2: Dim("t")}], strict=False)
    program = saved_and_loaded(program if under_a_patch else replace_sdpa(program, **options))
    for tokens, counts in ((199, {}), (499, {SAGE: 1}), (500, {SOL: 1})):
        with torchattn_ops.patch_sdpa(**options):
            expected = Attend()(q := inputs(tokens))
        torchattn_ops.reset_call_counts()
        out = program.module()(q)
        assert call_counts() == counts
        assert_close(out, expected)
        assert out.stride() == expected.stride()


def test_a_short_example_does_not_forgo_the_gain():
    program = export(Attend(), (floats(1, 2, 9, 16),), dynamic_shapes=[{2: Dim("tokens")}])
    program, q = replace_sdpa(program, **{**EXACT, "min_tokens": 16}), floats(1, 2, 15, 16)
    with torch.enable_grad():
        program.module()(floats(1, 2, 16, 16).requires_grad_())
        q.requires_grad_()
        assert_close(*(torch.autograd.grad(f(q).sum(), q)[0] for f in (program.module(), Attend())))
    assert call_counts() == {SAGE: 1}
    replace_sdpa(program, **EXACT).module()(q)
    assert call_counts() == {SAGE: 2}


def test_a_graph_that_checks_no_sizes_keeps_its_broadcasting_and_its_thresholds():
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k)

    graph = make_fx(attend, pre_dispatch=True)(floats(1, 2, 70, 16), floats(4, 2, 70, 16))
    args = floats(1, 2, 60, 16), floats(1, 2, 60, 16)
    for options in ({}, {"sol": True, "sol_min_tokens": 64}):
        assert_close(replace_sdpa(graph, **EXACT, **options)(*args), attend(*args))
    assert call_counts() == {SAGE: 2}


def test_the_op_that_keeps_thresholds():
    policy = (ROOT / "tests" / "data" / "policy-1.json").read_text().strip()
    op, q = torch.ops.rocmattn._sdpa.default, floats(1, 70, 4, 16).transpose(1, 2)
    assert policy_as_json(policy_from_json(policy)) == policy
    for tokens in (9, 20, 70):
        args = q[:, :, :tokens], q[:, :2, :tokens], q[:, :2, :tokens]
        torch.library.opcheck(op, args, {"policy": policy})
    assert set(call_counts()) == {SAGE, SOL}
    with pytest.raises(ArgumentError, match="upgrade torchattn-ops"):
        op(q, q, q, policy=policy.replace('"format": 1', '"format": 2'))


def test_recorded_sizes_do_not_bind_a_traced_graph():
    graph = symbolic_trace(Attend())
    FakeTensorProp(graph).propagate(floats(4, 6, 8))
    assert_close(replace_sdpa(graph, **EXACT)(q := floats(1, 6, 8)), graph(q))
    assert call_counts() == {SAGE: 1}


def test_inductor_copes_with_a_size_that_is_fixed_later_and_with_changes_in_place():
    linear = torch.nn.Linear(16, 3, device=DEVICE)

    def function(x):
        q = x * 2
        out = F.scaled_dot_product_attention(q, q, q)
        return linear(out.unsqueeze_(0)), q.transpose_(0, 1)

    compiled = torch.compile(function, backend="rocmattn", options=EXACT, dynamic=True)
    x = floats(3, 9, 16)
    torch.testing.assert_close(compiled(x), function(x), atol=1e-4, rtol=1e-4)
    assert call_counts() == {SAGE: 1}


def test_calls_that_cannot_be_served_or_would_not_gain_stay():
    x = floats(2, 20, 32)
    dropout, plain = export(Block(dropout_p=0.5), (x,)), export(Block(), (x,))
    for program in (replace_sdpa(dropout, 0), replace_sdpa(plain), replace_sdpa(plain, 21)):
        assert "aten.scaled_dot_product_attention" in program.graph_module.code
    with pytest.raises(BackendError, match="dropout"):
        replace_sdpa(dropout, strict=True)


def test_a_kernel_whose_lse_is_used_stays():
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    graph = make_fx(lambda q: kernel(q, q, q)[1])(torch.randn(1, 2, 9, 16))
    assert any(node.target is operator.getitem for node in graph.graph.nodes)
    with pytest.raises(BackendError, match="log-sum-exp"):
        replace_sdpa(graph, 0, strict=True)


def test_misuse_is_explained():
    program = export(Block().cpu(), (floats(2, 20, 32).cpu(),))  # a GPU's fused op would remain
    with pytest.warns(UserWarning, match="before run_decompositions"):
        replace_sdpa(program.run_decompositions(), 0)
    with pytest.raises(ArgumentError, match="export it first"):
        replace_sdpa(Block())
    with pytest.raises(ArgumentError, match="unknown option 'tau'"):
        replace_sdpa(program, tau=1.5)
    with pytest.raises(RuntimeError, match="unknown option 'min_token'"):
        torch.compile(Block(), backend="rocmattn", options={"min_token": 0})(floats(2, 20, 32))


def test_the_backend_guards_on_min_tokens():
    model, options = Block(), {**EXACT, "min_tokens": 16, "epilogue_fusion": False}
    compiled = torch.compile(
        model, backend="rocmattn", options=options, fullgraph=True, dynamic=True
    )
    for tokens, total in ((20, 1), (9, 1)):
        x = floats(2, tokens, 32)
        assert_close(compiled(x), model(x))
        assert call_counts() == {SAGE: total}
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(floats(2, 40, 32))
    assert call_counts() == {SAGE: 2}


def test_the_backend_leaves_multihead_attention_to_the_patch(inductor_options, caplog):
    module, x = torch.nn.MultiheadAttention(32, 2).to(DEVICE).eval(), floats(9, 2, 32)

    def function(x, need_weights=False):
        return module(x, x, x, need_weights=need_weights)[0]

    compiled = torch.compile(function, backend="rocmattn", options=EXACT, fullgraph=True)
    with caplog.at_level("INFO", "torchattn_ops"):
        compiled(x, need_weights=True)  # it makes no SDPA call
        assert "left to torch" not in caplog.text
        expected = function(x)
        assert torch.equal(compiled(x), expected)
    assert "left to torch: nn.MultiheadAttention is one node" in caplog.text
    with torchattn_ops.patch_sdpa(**EXACT):
        assert_close(compiled(x), expected)
    assert call_counts() == {SAGE: 1}


@pytest.fixture
def inductor_options(monkeypatch):
    """What each compilation would have asked of Inductor. The rewritten graph runs as it is."""
    asked = []

    def record(graph, inputs, options):
        asked.append(options)
        return graph.forward

    monkeypatch.setattr("torch._inductor.compile", record)
    return asked


def test_the_backend_passes_modes_on(inductor_options):
    model, x = Block(), floats(2, 9, 32)
    torch.compile(model, backend=compile_backend, mode="reduce-overhead")(x)
    assert call_counts() == {}
    options = {**EXACT, "mode": "reduce-overhead", "max_autotune": True}
    torch.compile(model, backend="rocmattn", options=options)(x)
    assert call_counts() == {SAGE: 1}
    graphs = {"triton.cudagraphs": True}
    assert inductor_options == [graphs, {**graphs, "max_autotune": True}]


def test_the_backend_serves_a_direct_call_of_one_of_torchs_kernels(inductor_options):
    def function(q):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, q, q)[0]

    compiled = torch.compile(function, backend="rocmattn", options=EXACT, fullgraph=True)
    assert_close(compiled(q := torch.randn(1, 2, 9, 16)), function(q))
    with torch.enable_grad():
        compiled(q.requires_grad_()).sum().backward()
    assert call_counts() == {SAGE: 1}


def test_the_backend_leaves_training_to_torchs_fused_kernel(inductor_options):
    model, x = Block(), floats(2, 9, 32)
    compiled = torch.compile(model, backend="rocmattn", options=EXACT, fullgraph=True)
    with torch.enable_grad():
        grads = [torch.autograd.grad(f(x).sum(), model.qkv.weight)[0] for f in (compiled, model)]
    assert_close(*grads)
    assert call_counts() == {}
    compiled(x)
    assert call_counts() == {SAGE: 1}


@pytest.mark.slow
def test_the_backend_is_found_without_its_entry_point():
    script = """
import importlib.metadata, torch, torchattn_ops
importlib.metadata.entry_points = lambda **kwargs: importlib.metadata.EntryPoints()
print("rocmattn" in torch.compiler.list_backends())
"""
    assert run_python("-c", script).stdout.strip() == "True"


@pytest.mark.slow
def test_the_export_example():
    printed = run_python(ROOT / "examples" / "export_and_load.py").stdout
    assert "rocmattn.sage.default" in printed
    assert printed.count("sage ran on") == 2
