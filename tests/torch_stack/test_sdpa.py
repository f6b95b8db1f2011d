import contextlib
import functools
import logging
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_close, randn, run_python
from support.stand_ins import install_sageattention, replace_triton, run_in_torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import torchattn_ops
from torchattn_ops import ArgumentError, BackendError, patch_sdpa
from torchattn_ops.core.backends import SM90
from torchattn_ops.sdpa import native_sdpa, speed
from torchattn_ops.sdpa.call import SdpaCall
from torchattn_ops.sdpa.choice import choose_op
from torchattn_ops.sdpa.policy import make_policy
from torchattn_ops.sdpa.refusal import CallContext
from torchattn_ops.testing import assume_target

# What is tested here is the translation, so the ops' error is kept too small to hide a fault.
every_call = functools.partial(patch_sdpa, 0, precision="full", backend="torch")


@pytest.fixture(autouse=True)
def clean(caplog):
    torch._dynamo.reset()
    caplog.set_level(logging.INFO, "torchattn_ops")
    before = F.multi_head_attention_forward, torch.compiler.config.cache_key_tag
    yield
    assert F.scaled_dot_product_attention is native_sdpa
    assert (F.multi_head_attention_forward, torch.compiler.config.cache_key_tag) == before
    assert torch.backends.mha.get_fastpath_enabled() is True


def ran():
    """How often each op has run since the last look."""
    counts = {}
    for (op, _), count in torchattn_ops.call_counts().items():
        counts[op] = counts.get(op, 0) + count
    torchattn_ops.reset_call_counts()
    return counts


def attend(*args, **kwargs):
    return F.scaled_dot_product_attention(*args, **kwargs)


def floats(*shape):
    return randn(*shape, dtype=torch.float32)


def qkv(*shape):
    return floats(*shape), floats(*shape), floats(*shape)


def reasons(caplog):
    return [message for message in caplog.messages if "left to torch" in message]


SERVED = {
    "2-D": ((9, 16), (7, 16), (7, 16), None, {}),
    "3-D": ((3, 9, 16), (3, 7, 16), (3, 7, 8), (3, 1, 7), {}),
    "4-D": ((2, 3, 9, 16), (2, 3, 7, 16), (2, 3, 7, 16), (9, 7), {"scale": 0.5}),
    "5-D": ((2, 3, 4, 9, 16), (2, 1, 4, 7, 16), (2, 1, 4, 7, 16), (2, 1, 1, 9, 7), {}),
    "causal": ((2, 3, 5, 16), (2, 3, 9, 16), (2, 3, 9, 16), None, {"is_causal": True}),
    "grouped": ((2, 6, 9, 16), (2, 2, 7, 16), (2, 2, 7, 16), (6, 9, 7), {"enable_gqa": True}),
    "shared keys": ((2, 3, 9, 16), (7, 16), (1, 1, 7, 16), None, {}),
    "shared queries": ((1, 1, 9, 16), (2, 3, 7, 16), (2, 3, 7, 16), (2, 1, 1, 7), {}),
}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("case", SERVED)
def test_every_form_of_call_gives_torchs_result(case, compiled):
    *shapes, mask_shape, options = SERVED[case]
    q, k, v = (floats(*shape) for shape in shapes)
    mask = None if mask_shape is None else floats(*mask_shape)
    function = attend
    if compiled:
        function = torch.compile(attend, backend="eager", fullgraph=True, dynamic=True)
    with every_call(strict=True):
        out = function(query=q, key=k, value=v, attn_mask=mask, **options)
    assert ran() == {"sage": 1}
    assert_close(out, expected := native_sdpa(q, k, v, mask, **options))
    assert out.stride() == expected.stride()


def random_call(rng):
    """Arguments that mostly fit together, and sometimes just fail to."""

    def tensor(shape, least_rank):
        shape = [rng.choices([size, 1, size + 1], [30, 5, 1])[0] for size in shape]
        return floats(*shape[-rng.choice([len(shape)] * 4 + [rng.randint(least_rank, 6)]) :])

    batch = rng.choice([[], [2], [2], [3, 2]])
    grouped = rng.random() < 0.3
    kv_heads = 2 if grouped or rng.random() < 0.05 else 4
    q = tensor([*batch, 4, 5, 8], 2)
    k, v = tensor([*batch, kv_heads, 6, 8], 2), tensor([*batch, kv_heads, 6, 8], 2)
    mask = tensor([*batch, 4, 5, 6], 1) if rng.random() < 0.5 else None
    if mask is not None and rng.random() < 0.5:
        mask = mask > -1
    return (q, k, v, mask, 0.0, rng.random() < 0.2), {"enable_gqa": grouped}


@pytest.mark.skipif(DEVICE.type != "cpu", reason="torch's GPU kernels trust some bad shapes")
def test_random_shapes_give_torchs_result_or_its_error():
    rng, errors = random.Random(0), 0
    for _ in range(1500):
        args, options = random_call(rng)
        if args[1].shape[-2] != args[2].shape[-2]:  # torch's fused kernel reads out of bounds
            continue
        try:
            expected = native_sdpa(*args, **options)
        except (RuntimeError, IndexError) as error:
            errors += 1
            with every_call(), pytest.raises(type(error)) as ours:
                attend(*args, **options)
            assert str(ours.value) == str(error)
            continue
        with every_call():
            torch.testing.assert_close(attend(*args, **options), expected, atol=1e-4, rtol=1e-4)
    assert errors > 200
    assert ran()["sage"] > 400


def test_the_default_precision_and_backend_keep_the_layout_of_q():
    q, k, v = (randn(1, 200, 2, 64).transpose(1, 2) for _ in range(3))
    with patch_sdpa(min_tokens=0):
        out = attend(q, k, v)
    assert ran() == {"sage": 1}
    assert_close(out, native_sdpa(q, k, v), "int8" if DEVICE.type == "cpu" else "int8_fp8")
    assert out.transpose(1, 2).is_contiguous()


def test_autocast_accepts_mixed_inputs():
    q, k, v = floats(1, 2, 9, 16), randn(1, 2, 9, 16, dtype=torch.float16), randn(1, 2, 9, 16)
    mask = floats(9, 9)
    with torch.autocast(DEVICE.type, torch.bfloat16), every_call(strict=True):
        out = attend(q, k, v, mask)
    assert ran() == {"sage": 1}
    assert out.dtype == torch.bfloat16
    assert_close(out, native_sdpa(*(x.bfloat16().float() for x in (q, k, v, mask))))


def jagged():
    rows = [randn(5, 2, 16), randn(9, 2, 16)]
    return torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)


UNSERVED = {
    "dropout": lambda: (*qkv(1, 2, 9, 16), None, 0.5),
    "requires grad": lambda: (*qkv(1, 2, 9, 16), floats(9, 9).requires_grad_()),
    "float64": lambda: [x.double() for x in qkv(1, 2, 9, 16)],
    "nested": lambda: [jagged()] * 3,
    "empty": lambda: (floats(1, 2, 9, 16), floats(1, 2, 0, 16), floats(1, 2, 0, 16)),
}


@pytest.mark.parametrize("reason", UNSERVED)
def test_what_no_op_can_serve_goes_to_torch_or_raises_when_strict(reason, caplog):
    args = UNSERVED[reason]()
    torch.manual_seed(1)
    expected = native_sdpa(*args)
    with every_call():
        attend(*args)
        torch.manual_seed(1)
        out = attend(*args)
    assert all(map(torch.equal, out.unbind(), expected.unbind()))
    assert out.requires_grad == expected.requires_grad
    assert [reason in message for message in reasons(caplog)] == [True]
    with patch_sdpa(strict=True), pytest.raises(BackendError, match=reason):
        attend(*args)
    assert ran() == {}


def test_a_causal_bias_that_means_is_causal_is_served():
    q, k, v = floats(1, 2, 3, 16), floats(1, 2, 9, 16), floats(1, 2, 9, 16)
    with every_call(strict=True):
        out = attend(q, k, v, causal_upper_left(3, 9))
    assert ran() == {"sage": 1}
    assert_close(out, native_sdpa(q, k, v, is_causal=True))


@pytest.mark.parametrize("min_tokens", [0, None])
def test_a_bottom_right_causal_bias_gets_its_own_dispatch(min_tokens, caplog):
    args = floats(1, 2, 3, 16), floats(1, 2, 9, 16), floats(1, 2, 9, 16), causal_lower_right(3, 9)
    expected = native_sdpa(*args)
    with patch_sdpa(min_tokens, precision="full"):
        assert_close(attend(*args), expected)
        assert_close(torchattn_ops.scaled_dot_product_attention(*args), expected)
    assert "CausalBias" in reasons(caplog)[0]
    with patch_sdpa(strict=True), pytest.raises(BackendError, match="CausalBias"):
        attend(*args)


def test_a_bottom_right_causal_bias_compiles():
    q, k, v = floats(1, 2, 3, 16), floats(1, 2, 9, 16), floats(1, 2, 9, 16)
    bias = causal_lower_right(3, 9)
    with every_call():
        out = torch.compile(attend, backend="aot_eager", fullgraph=True)(q, k, v, bias)
    assert ran() == {"sage": 1}
    assert_close(out, native_sdpa(q, k, v, bias))


@sdpa_kernel(SDPBackend.MATH)  # the only kernel with forward-mode derivatives
def test_derivatives_are_torchs():
    q, k, v = qkv(2, 9, 16)

    def derivatives():
        function = functools.partial(attend, key=k, value=v)
        return torch.func.grad(lambda q: function(q).sum())(q), torch.func.jvp(function, (q,), (k,))

    expected = derivatives()
    with every_call():
        torch.testing.assert_close(derivatives(), expected, atol=0, rtol=0)
        assert ran() == {}
        with torch.no_grad():
            attend(q.requires_grad_(), k, v)
    assert ran() == {"sage": 1}


@pytest.mark.parametrize("strict", [False, True])
def test_min_tokens_counts_queries_and_keys(strict, caplog):
    short, long = floats(1, 2, 31, 16), floats(1, 2, 32, 16)
    with patch_sdpa(32, strict):
        for q, k in ((short, long), (long, short)):
            assert torch.equal(attend(q, k, k, scale=0.3), native_sdpa(q, k, k, scale=0.3))
        assert ran() == {}
        attend(long, long, long)
    assert ran() == {"sage": 1}
    assert ["too short" in message for message in reasons(caplog)] == [True]


def test_nothing_is_replaced_on_a_cpu_by_default():
    q = torch.randn(1, 1, 2048, 64)
    with patch_sdpa(sol=True):
        assert torch.equal(attend(q, q, q), native_sdpa(q, q, q))
    assert torch.equal(torchattn_ops.scaled_dot_product_attention(q, q, q), native_sdpa(q, q, q))
    assert ran() == {}


@pytest.fixture
def small_gains(monkeypatch):
    """A GPU whose thresholds are small, and whose Triton backend is the torch one."""
    gain = speed.Gain(queries=32, keys=16, work=4 * 32 * 16 * 64, head_dims=(64, 256))
    monkeypatch.setitem(speed.GAINS, "cdna", {"dense": gain})
    replace_triton(monkeypatch)
    with assume_target("gfx90a"):
        yield


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_default_follows_the_targets_thresholds(small_gains, compiled):
    function = attend
    if compiled:
        function = torch.compile(attend, backend="eager", fullgraph=True, dynamic=True)

    def replaced(heads=4, queries=32, keys=16, dim=64, dtype=torch.bfloat16, **options):
        q, k = randn(1, heads, queries, dim, dtype=dtype), randn(1, heads, keys, dim, dtype=dtype)
        with patch_sdpa():
            function(q, k, k, **options)
        return ran() == {"sage": 1}

    assert replaced()
    assert not replaced(queries=31, heads=8)
    assert not replaced(keys=15, heads=8)
    assert not replaced(heads=3)
    assert not replaced(dim=72)
    assert replaced(heads=4, dim=256) and not replaced(heads=3, dim=256)
    assert not replaced(dtype=torch.float32)
    assert not replaced(is_causal=True)
    assert not replaced(attn_mask=randn(32, 16))


def test_the_default_needs_a_gpu_kernel(small_gains, monkeypatch, caplog):
    def without_triton(*args):
        raise ImportError("No module named 'triton'")

    replace_triton(monkeypatch, refusal=without_triton)
    q = randn(1, 4, 32, 64)
    with patch_sdpa(), pytest.warns(torchattn_ops.FallbackWarning):
        assert torch.equal(attend(q, q, q), native_sdpa(q, q, q))
    assert ran() == {}
    assert "no GPU kernel" in reasons(caplog)[0]


class Attention(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, q, k, v):
        return attend(q, k, v, **self.options)


def node_for(arch, tokens, dtype=torch.bfloat16, policy=None, **options):
    """The node that a rewritten graph has for a call of 24 heads, which is never run."""
    inputs = tuple(torch.empty(1, 24, tokens, 128, dtype=dtype, device="meta") for _ in range(3))
    program = torch.export.export(Attention(**options), inputs)
    with assume_target(arch):
        program = torchattn_ops.replace_sdpa(program, **(policy or {}))
    (node,) = (node for node in program.graph.nodes if node.op == "call_function")
    return node


def op_for(*args, **kwargs):
    return str(node_for(*args, **kwargs).target).split(".")[1]


TORCH = "scaled_dot_product_attention"


def test_sm100_keeps_torchs_dense_kernels(monkeypatch):
    replace_triton(monkeypatch)
    for arch, dense in (("sm100", TORCH), ("sm103", TORCH), ("sm120", "sage")):
        assert op_for(arch, 65536) == op_for(arch, 65536, is_causal=True) == dense
        assert op_for(arch, 65536, policy={"sol": True}) == "sol"
    assert op_for("sm100", 65536, policy={"min_tokens": 0}) == "sage"


def test_hoppers_thresholds_are_those_of_the_kernels_that_would_run(monkeypatch):
    replace_triton(monkeypatch, sm90=run_in_torch)
    assert op_for("sm90", 32760) == op_for("sm90", 32760, is_causal=True) == "sage"
    replace_triton(monkeypatch, sm90=None)
    assert op_for("sm90", 1024) == op_for("sm90", 32760, is_causal=True) == TORCH
    assert op_for("sm90", 32760) == "sage"


WAN = (1, 12, 32760)  # batch, heads and tokens


def gains(arch, shape=WAN, dim=128, rows=None, precision="auto", **options):
    """Whether the default replaces a call, whose mask has so many rows. It is never run."""
    q = torch.empty(*shape, dim, dtype=torch.bfloat16, device="meta")
    mask = rows and q.new_empty(1, 1, rows, shape[2], dtype=torch.bool)
    policy, call = make_policy(precision=precision), SdpaCall(q, q, q, mask, **options)
    with assume_target(arch):
        return choose_op(policy, call, CallContext(fused=True)).op is not None


@pytest.fixture
def gluon(monkeypatch):
    """Stands for both sets of kernels; the sm90 ones refuse the calls that the real ones do."""
    replace_triton(monkeypatch, sm90=run_in_torch)
    monkeypatch.setattr(SM90, "refusal", lambda call, target, _: call.sm90_refusal(target))
    monkeypatch.setitem(sys.modules, "sageattention", None)


@pytest.mark.parametrize(
    "call",
    [
        {}, {"rows": 1}, {"dim": 256}, {"precision": "int8"}, {"precision": "int8_int8"},
        {"precision": "int8", "rows": 1}, {"precision": "int8", "dim": 256},
        {"precision": "int8", "is_causal": True},
    ],
    ids=str,
)  # fmt: skip
def test_hopper_gains_on_long_calls_that_the_sm90_kernels_serve(gluon, call):
    assert gains("sm90", **call)
    assert not gains("sm90", (1, 12, 1024), **call)


def test_what_hoppers_portable_kernels_serve_gains_less(gluon, monkeypatch):
    assert not gains("sm90", rows=WAN[2])
    assert not gains("sm90", precision="int8_int8", dim=256)
    assert not gains("sm90", precision="full", rows=1)
    replace_triton(monkeypatch, sm90=None)
    assert gains("sm90") and gains("sm90", rows=1)
    assert not gains("sm90", precision="int8") and not gains("sm90", dim=256)


@pytest.mark.parametrize("arch", ["sm80", "sm100", "gfx1201", "gfx1100", "gfx942"])
def test_a_key_mask_has_the_estimates_of_no_mask(gluon, arch):
    for tokens in (1024, 2048, 4096, 16384):
        assert gains(arch, (1, 24, tokens), rows=1) == gains(arch, (1, 24, tokens))
    assert gains(arch, rows=1) == (arch not in ("sm100", "gfx1100"))
    assert gains(arch, rows=WAN[2]) == (arch == "gfx1201")


def test_a_slower_precision_needs_a_longer_call(gluon, monkeypatch):
    gain = speed.Gain(queries=100, keys=100, work=0, int8=2, int8_int8=None)
    monkeypatch.setitem(speed.GAINS, "cdna", {"dense": gain})
    assert gains("gfx942", (1, 1, 100), precision="int8_fp8")
    assert not gains("gfx942", (1, 1, 199), precision="int8")
    assert gains("gfx942", (1, 1, 200), precision="int8")
    assert gains("gfx90a", (1, 1, 100), precision="int8")  # it has no faster one
    assert not gains("gfx942", precision="int8_int8")


@pytest.mark.parametrize("precision", ["int8", "int8_int8"])
def test_rdna3_gains_from_sparsity_alone(gluon, precision):
    assert op_for("gfx1100", 16384, policy={"sol": True, "precision": precision}) == "sol"
    assert op_for("gfx1100", 16384, policy={"precision": precision}) == TORCH


MASKS = {  # each with whether it is over keys alone
    "one row": (lambda queries, keys: randn(1, 1, 1, keys), True),
    "2-D": (lambda queries, keys: randn(1, keys) > -1, True),
    "one for each head": (lambda queries, keys: randn(4, 1, keys), True),
    "expanded": (lambda queries, keys: randn(1, keys).expand(queries, -1), True),
    "a row for each query": (lambda queries, keys: randn(queries, keys), False),
    "one column": (lambda queries, keys: randn(queries, 1), False),
}


@pytest.mark.parametrize("how", ["eager", "patch", "backend"])
def test_the_kinds_of_mask_are_told_apart_at_every_length(small_gains, monkeypatch, how):
    monkeypatch.setattr("torchattn_ops.sdpa.speed.has_fused_kernel", lambda *_: True)
    function = attend
    if how != "eager":
        backend = "eager" if how == "patch" else "rocmattn"
        function = torch.compile(attend, backend=backend, fullgraph=True, dynamic=True)
    for name in ("expanded", "a row for each query") if how == "backend" else MASKS:
        if name == "one column" and DEVICE.type == "cuda":
            continue  # torch 2.11's own kernel fails on it, with a misaligned address
        make, is_over_keys = MASKS[name]
        for queries, keys in ((40, 50), (47, 71), (90, 33)):
            q, k, mask = randn(1, 4, queries, 64), randn(1, 4, keys, 64), make(queries, keys)
            with (
                contextlib.nullcontext() if how == "backend" else patch_sdpa(),
                torch.compiler.set_stance("default" if queries == 40 else "fail_on_recompile"),
            ):
                out = function(q, k, k, mask)
            assert ran() == ({"sage": 1} if is_over_keys else {}), name
            assert_close(out, native_sdpa(q, k, k, mask), "int8")


@pytest.mark.parametrize("name", ["one row", "expanded", "a row for each query"])
def test_an_export_knows_a_key_mask_by_its_shape(small_gains, monkeypatch, name):
    class Masked(torch.nn.Module):
        def forward(self, q, mask):
            return attend(q, q, q, mask)

    def inputs(tokens):
        return randn(1, 4, tokens, 64), MASKS[name][0](tokens, tokens)

    monkeypatch.setattr("torchattn_ops.sdpa.speed.has_fused_kernel", lambda *_: True)
    tokens = torch.export.Dim("tokens")
    shapes = [{2: tokens}, {3: tokens} if name == "one row" else {0: tokens, 1: tokens}]
    program = torch.export.export(Masked(), inputs(40), dynamic_shapes=shapes)
    q, mask = inputs(77)
    out = torchattn_ops.replace_sdpa(program).module()(q, mask)
    assert ran() == ({"sage": 1} if name == "one row" else {})
    assert_close(out, native_sdpa(q, q, q, mask), "int8")


@pytest.mark.parametrize("variable", ["", "auto"])
@pytest.mark.parametrize("arch", ["sm90", "sm89"])
def test_a_rewritten_graph_names_no_backend(monkeypatch, arch, variable):
    install_sageattention(monkeypatch, 2)
    replace_triton(monkeypatch, sm90=run_in_torch)
    monkeypatch.setenv("TORCHATTN_OPS_BACKEND", variable)
    node = node_for(arch, 16384)
    assert (node.target, node.kwargs) == (torch.ops.rocmattn.sage.default, {})


def test_sageattentions_guards_need_more_work_than_our_kernels(monkeypatch):
    replace_triton(monkeypatch)
    monkeypatch.setitem(sys.modules, "sageattention", None)
    assert op_for("sm89", 4096) == "sage"
    install_sageattention(monkeypatch, 2)
    assert op_for("sm89", 4096) == TORCH


def test_an_earlier_decision_holds_only_in_the_same_context():
    q, k, v = qkv(1, 2, 9, 16)
    with every_call():
        attend(q, k, v)
        attend(q.clone().requires_grad_(), k, v)
        attend(q, k, v, dropout_p=0.5)
        assert ran() == {"sage": 1}
        for options in ({"scale": 0.5}, {"scale": 0.1}, {"is_causal": True}):
            assert_close(attend(q, k, v, **options), native_sdpa(q, k, v, **options))
        with pytest.raises(TypeError):
            attend(q, k, v, is_causal=1)
        with pytest.raises(RuntimeError, match="dtype"):
            attend(q, k.bfloat16(), v)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            attend(q, k.bfloat16(), v)
    assert ran() == {"sage": 4}


def test_smooth_k_reaches_the_op():
    q, k, v = qkv(1, 2, 70, 16)
    with patch_sdpa(0, smooth_k=False, backend="torch"):
        out = attend(q, k + 9, v)
    assert torch.equal(out, torchattn_ops.sage(q, k + 9, v, smooth_k=False, backend="torch"))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_sol_takes_only_long_self_attention(compiled):
    q, k, v = qkv(1, 2, 400, 16)
    function = torch.compile(attend, backend="eager", fullgraph=True) if compiled else attend
    options = {"tau": 0.5, "sink_tokens": 64, "sink_start": 0}
    expected = torchattn_ops.sol(
        q, k, v, scale=0.2, tensor_layout="HND", precision="full", backend="torch", **options
    )
    with every_call(sol=options, sol_min_tokens=300):
        assert torch.equal(function(q, k, v, scale=0.2), expected)
        assert ran() == {"sol": 2}
        function(q, k, v, is_causal=True)
        function(q, k, v, floats(400, 400))
        function(q, k[:, :, :399], v[:, :, :399])
        function(q[:, :, :299], k[:, :, :299], v[:, :, :299])
    assert ran() == {"sage": 4}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_tokens": -1}, "min_tokens"),
        ({"min_tokens": True}, "min_tokens"),
        ({"precision": "int4"}, "precision"),
        ({"backend": "cuda"}, "backend"),
        ({"sol": 1.5}, "sol must be"),
        ({"sol": {"tua": 1}}, "tua"),
        ({"sol": {"tau": "1"}}, "tau"),
        ({"sol": {"thresh_type": "full"}}, "thresh_type"),
        ({"sol_min_tokens": 9}, "sol=True"),
    ],
)
def test_a_bad_option_is_named_at_once(options, message):
    with pytest.raises(ArgumentError, match=message):
        patch_sdpa(**options)


def test_patches_nest_and_end_in_any_order():
    q, k, v = qkv(1, 2, 9, 16)

    def ops():
        attend(q, k, v)
        torchattn_ops.scaled_dot_product_attention(q, k, v)
        return ran()

    outer = every_call()
    kept = F.scaled_dot_product_attention
    with pytest.raises(KeyError), patch_sdpa(min_tokens=100):
        assert ops() == {}
        raise KeyError
    assert ops() == {"sage": 2}
    inner = every_call(sol=True)
    outer.undo()
    outer.undo()
    assert ops() == {"sol": 2}
    inner.undo()
    kept(q, k, v)
    assert ops() == {}


def test_someone_elses_patch_is_the_fallback_and_is_put_back(monkeypatch):
    q, k, v = qkv(1, 2, 9, 16)
    with monkeypatch.context() as theirs:
        theirs.setattr(F, "scaled_dot_product_attention", lambda *args, **kwargs: "theirs")
        with patch_sdpa():
            assert attend(q, k, v) == "theirs"
        assert attend(q, k, v) == "theirs"


def test_someone_elses_wrapper_keeps_its_place_between_two_patches(monkeypatch):
    q, k, v = qkv(1, 2, 9, 16)
    exact = native_sdpa(q, k, v)
    with monkeypatch.context() as theirs:
        with every_call():
            ours = F.scaled_dot_product_attention
            wrapper = functools.wraps(ours)(lambda *args, **kwargs: 2 * ours(*args, **kwargs))
            theirs.setattr(F, "scaled_dot_product_attention", wrapper)
            with patch_sdpa(min_tokens=100):
                assert_close(attend(q, k, v), 2 * exact)
            assert ran() == {"sage": 1}
        assert torch.equal(attend(q, k, v), 2 * exact)
        assert F.scaled_dot_product_attention is wrapper and ran() == {}
    every_call().undo()  # they have put our function back, and this takes it away


def test_a_transform_with_symbolic_sizes_is_left_to_torch():
    from torch.fx.experimental.proxy_tensor import make_fx

    (q,) = inputs = (floats(2, 9, 16),)
    gradient = torch.func.grad(lambda x: attend(x, x, x).sum())
    with every_call(), sdpa_kernel(SDPBackend.MATH):
        traced = make_fx(gradient, tracing_mode="symbolic")(*inputs)
    torch.testing.assert_close(traced(q), gradient(q))
    assert ran() == {}


def test_what_is_decided_in_a_capture_does_not_outlast_it(monkeypatch):
    gain = speed.Gain(queries=32, keys=32, work=0)
    monkeypatch.setitem(speed.GAINS, "cdna", {"dense": gain})
    capturing = [True]
    for module in ("core.dispatch", "sdpa.eager"):
        monkeypatch.setattr(f"torchattn_ops.{module}.is_capturing", lambda _: capturing[0])
    replace_triton(monkeypatch, refusal=lambda *_: "not now" if capturing[0] else None)
    q = randn(1, 1, 32, 64)
    with assume_target("gfx90a"), patch_sdpa():
        for capturing[0], ops in ((True, {}), (False, {"sage": 1})):
            attend(q, q, q)
            assert ran() == ops


def test_no_compiled_graph_outlives_its_patch():
    q, k, v = qkv(1, 2, 9, 16)
    counter = CompileCounterWithBackend("aot_eager")
    function = torch.compile(attend, backend=counter, fullgraph=True)
    states = [
        (contextlib.nullcontext, {}),
        (every_call, {"sage": 1}),
        (functools.partial(every_call, sol=True), {"sol": 1}),
        (patch_sdpa, {}),
    ]
    for state, expected in states * 2:
        with state():
            function(q, k, v)
        assert ran() == expected
    assert counter.frame_count == len(states)


def test_one_graph_serves_every_length():
    function = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    with every_call():
        for tokens in range(20, 40):
            q, k, v = qkv(2, 3, tokens, 16)
            with torch.compiler.set_stance("default" if tokens == 20 else "fail_on_recompile"):
                assert_close(function(q, k, v, scale=0.3), native_sdpa(q, k, v, scale=0.3))
    assert ran() == {"sage": 20}


@pytest.mark.parametrize(("min_tokens", "strict"), [(16, False), (0, False), (0, True)])
def test_export_keeps_the_length_dynamic(min_tokens, strict):
    tokens = {2: torch.export.Dim("tokens")}
    with patch_sdpa(min_tokens, precision="full", backend="torch"):
        program = torch.export.export(
            Attention(), qkv(1, 2, 20, 16), dynamic_shapes=[tokens] * 3, strict=strict
        )
    inputs = qkv(1, 2, 7, 16)
    assert_close(program.module()(*inputs), native_sdpa(*inputs))
    assert ran() == {"sage": 1}


def test_symbolic_trace_keeps_the_options_and_decides_at_run_time():
    with patch_sdpa(16, precision="full", backend="torch"):
        traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(Attention())))
    for tokens, expected in ((15, {}), (16, {"sage": 1})):
        inputs = qkv(2, tokens, 16)
        assert_close(traced(*inputs), native_sdpa(*inputs))
        assert ran() == expected


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_torchscript_gets_torchs_function():
    inputs = qkv(1, 2, 9, 16)

    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    with every_call():
        assert_close(torch.jit.script(function)(*inputs), native_sdpa(*inputs, is_causal=True))
    assert ran() == {}


@torch.no_grad()
def test_transformer_encoder_leaves_its_fast_path():
    layer = torch.nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2).to(DEVICE).eval()
    x, padding = floats(2, 9, 32), torch.zeros(2, 9, dtype=torch.bool, device=DEVICE)
    padding[1, 6:] = True
    with every_call(strict=True):
        out = model(x, src_key_padding_mask=padding)
    assert ran() == {"sage": 2}
    assert_close(out[~padding], model(x, src_key_padding_mask=padding)[~padding])


def in_another_thread(function, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.no_grad()(function), x).result()


@pytest.mark.parametrize("call", [lambda f, x: f(x), in_another_thread], ids=["here", "thread"])
@torch.no_grad()
def test_inductors_caches_notice_a_patch_inside_multihead_attention(call):
    module, x = torch.nn.MultiheadAttention(32, 2).to(DEVICE).eval(), floats(9, 2, 32)
    function = torch.compile(lambda x: module(x, x, x, need_weights=False)[0], fullgraph=True)
    expected = function(x)
    for min_tokens, ops in ((0, {"sage": 1}), (100, {})):
        with patch_sdpa(min_tokens, precision="full", backend="torch"):
            assert_close(call(function, x), expected)
        assert ran() == ops
    assert torch.equal(function(x), expected)
    assert ran() == {}


FIRST_CALL = """
import logging, sys, torch, torch.nn.functional as F
before = set(sys.modules)
import torchattn_ops
patch = torchattn_ops.patch_sdpa(16)
heavy = ("triton", "sympy", "torch._dynamo", "torch.distributed")
assert not [name for name in set(sys.modules) - before if name.startswith(heavy)]
logging.basicConfig(level=logging.INFO, stream=sys.stdout)

@torch.compile(backend="aot_eager", fullgraph=True)
def function(q):
    short, double = q[:, :, :8], q.double()
    return [F.scaled_dot_product_attention(x, x, x) for x in (short, double, q)]

function(torch.randn(1, 2, 32, 16))
print(dict(torchattn_ops.call_counts()))
"""


@pytest.mark.slow
def test_fullgraph_works_as_the_first_call_of_a_process():
    printed = run_python("-c", FIRST_CALL).stdout
    assert printed.count("too short") == printed.count("not torch.float64") == 1
    assert "{('sage', 'torch'): 1}" in printed
