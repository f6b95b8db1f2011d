"""The stand-in for flash_attn computes what flash-attention defines."""

import importlib
import inspect
import math

import pytest
import torch
from support import DEVICE, ROOT, bounds, randn, run_python
from support.hosts import ops_run

from torchattn_ops import ArgumentError
from torchattn_ops.integrations import install_stand_ins

OPTIONS = (
    "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic "
    "return_attn_probs"
)
SEQUENCES = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
PARAMETERS = {
    "func": f"q k v {OPTIONS}",
    "kvpacked_func": f"q kv {OPTIONS}",
    "qkvpacked_func": f"qkv {OPTIONS}",
    "varlen_func": f"q k v {SEQUENCES} {OPTIONS} block_table",
    "varlen_kvpacked_func": f"q kv {SEQUENCES} {OPTIONS}",
    "varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {OPTIONS}",
    "with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx "
    "cache_leftpad block_table softmax_scale causal window_size softcap rotary_interleaved "
    "alibi_slopes num_splits return_softmax_lse",
}
EVERY_OPTION = {"softmax_scale": 0.4, "causal": True, "window_size": (5, 9), "softcap": 2.0}


@pytest.fixture(scope="module")
def installed():
    with install_stand_ins(also=["flash_attn"]):
        yield importlib.import_module("flash_attn")


@pytest.fixture
def fa(installed, monkeypatch):
    monkeypatch.setenv("TORCHATTN_OPS_BACKEND", "torch")
    return installed


def normal(*shape):
    return randn(*shape, dtype=torch.float32)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4, check_dtype=False)


def exact(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    """The output [Tq, H, D] and the LSE [H, Tq] of one sequence."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = torch.einsum("qhd,khd->hqk", q.double(), k) * (softmax_scale or q.shape[2] ** -0.5)
    logits = softcap * torch.tanh(logits / softcap) if softcap > 0 else logits
    left, right = (side if 0 <= side < len(k) else math.inf for side in map(int, window_size))
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    is_hidden = ((ahead < -left) | (ahead > (0 if causal else right))).to(DEVICE)
    weights = logits.exp() * ~is_hidden
    total = weights.sum(-1)
    out = torch.einsum("hqk,khd->qhd", weights / total.clamp_min(1e-100)[..., None], v)
    return out, total.log().masked_fill(total == 0, math.inf)


def exact_for_each(join, *sequences, **options):
    outs, lses = zip(
        *(exact(*each, **options) for each in zip(*sequences, strict=True)), strict=True
    )
    return join(outs), join(lses, 0 if join is torch.stack else 1)


def rotated(x, angles, interleaved):
    """x [..., T, H, D] turned by angles [..., T, pairs], as complex numbers."""
    pairs = torch.arange(angles.shape[-1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = torch.complex(x[..., real], x[..., imaginary]) * torch.exp(1j * angles.unsqueeze(-2))
    x = x.clone()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def test_the_functions_have_flash_attentions_parameters(fa):
    for name, parameters in PARAMETERS.items():
        function = getattr(fa, f"flash_attn_{name}")
        assert list(inspect.signature(function).parameters) == parameters.split()
        assert getattr(fa.flash_attn_interface, f"flash_attn_{name}") is function


@pytest.mark.parametrize("form", [name for name in PARAMETERS if name.endswith("func")])
def test_each_form_has_the_exact_output_lse_and_gradients(fa, form):
    is_square, is_varlen = "qkv" in form, "varlen" in form
    tokens, lengths = ((30,), [11, 19]) if is_varlen else ((2, 15), None)
    qkv, kv = normal(*tokens, 3, 4, 16), normal(*tokens[:-1], tokens[-1] - 7, 2, 2, 16)
    leaves = [x.requires_grad_() for x in ([qkv] if is_square else [qkv, kv])]
    q, k, v = qkv.unbind(-3) if is_square else (qkv.select(-3, 0), *kv.unbind(-3))
    args = [qkv] if is_square else [q, kv] if "kv" in form else [q, k, v]
    each = q, k, v
    if is_varlen:
        of_k = lengths if is_square else [16, 7]
        each = q.split(lengths), k.split(of_k), v.split(of_k)
        of_q = bounds(0, 11, 30)
        args += [of_q, 19] if is_square else [of_q, bounds(0, 16, 23), 19, bounds(16)[0]]

    out, lse, _ = getattr(fa, f"flash_attn_{form}")(*args, **EVERY_OPTION, return_attn_probs=True)
    expected = exact_for_each(torch.cat if is_varlen else torch.stack, *each, **EVERY_OPTION)
    assert_equal((out, lse), expected)
    assert lse.is_contiguous() and (is_square or lse.isposinf().any())
    grad = torch.randn_like(out)
    assert_equal(*(torch.autograd.grad(x, leaves, grad, True) for x in (out, expected[0])))
    op = "sage_varlen_with_lse" if is_varlen else "sage_with_lse"
    assert ops_run() == {op: 1, f"{op}_backward": 1}


@pytest.mark.parametrize(
    "window", [torch.tensor([2, 1]), [-5, 3], (3, -2), (-1, 9), (-1, 10), (0, 0)], ids=str
)
def test_a_side_that_is_negative_or_past_the_keys_is_no_limit(fa, window):
    q, k, v = normal(1, 30, 2, 16), normal(1, 10, 2, 16), normal(1, 10, 2, 16)
    out = fa.flash_attn_func(q, k, v, window_size=window)
    assert_equal(out[0], exact(q[0], k[0], v[0], window_size=window)[0])
    assert ops_run() == {"sage": 1}


def test_decoding_splits_the_keys_unless_it_needs_gradients(fa):
    q, k, v = normal(2, 2, 4, 16), normal(2, 20, 2, 16), normal(2, 20, 2, 16)
    options = {**EVERY_OPTION, "return_attn_probs": True}
    expected = exact_for_each(torch.stack, q, k, v, **EVERY_OPTION)
    assert_equal(fa.flash_attn_func(q, k, v, **options)[:2], expected)
    pack = [x.flatten(0, 1) for x in (q, k, v)]
    each = pack[0].split([1, 3]), *(x.split([37, 3]) for x in pack[1:])
    result = fa.flash_attn_varlen_func(
        *pack, bounds(0, 1, 4), bounds(0, 37, 40), 3, 37, causal=True
    )
    assert_equal(result, exact_for_each(torch.cat, *each, causal=True)[0])
    assert ops_run() == {"paged_attention_with_lse": 1, "paged_attention": 1}
    fa.flash_attn_func(q.requires_grad_(), k, v).sum().backward()
    assert ops_run()["sage_backward"] == 1


def test_packed_queries_attend_over_pages(fa):
    q, k, v = normal(23, 4, 16), normal(6, 8, 2, 16), normal(6, 8, 2, 16)
    table, lengths = bounds([4, 1, 2], [0, 5, -1]), [21, 13]
    out, lse, _ = fa.flash_attn_varlen_func(
        q, k, v, bounds(0, 10, 23), bounds(0, 21, 34), 13, 21, **EVERY_OPTION,
        return_attn_probs=True, block_table=table,
    )  # fmt: skip
    k, v = ([x[table[b]].flatten(0, 1)[: lengths[b]] for b in range(2)] for x in (k, v))
    assert_equal((out, lse), exact_for_each(torch.cat, q.split([10, 13]), k, v, **EVERY_OPTION))
    assert ops_run() == {"paged_attention_with_lse": 1}


def cache_call():
    angles = normal(24, 6)
    return angles, {
        "q": normal(2, 3, 4, 16), "k": normal(2, 3, 2, 16), "v": normal(2, 3, 2, 16),
        "k_cache": normal(6, 12, 2, 16), "v_cache": normal(6, 12, 2, 16),
        "rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "cache_seqlens": bounds(9, 4),
    }  # fmt: skip


@pytest.mark.parametrize(
    ("given", "options"),
    [
        ({"cache_seqlens": 5}, {}),
        ({"cache_batch_idx": bounds(5, 2), "cache_leftpad": bounds(3, 0)}, {"causal": True}),
        ({"block_table": bounds([4, 1], [0, 5]), "cache_seqlens": bounds(11, 21)}, EVERY_OPTION),
        ({"rotary_interleaved": False}, {"window_size": (4, 1)}),
    ],
)
def test_new_tokens_are_rotated_appended_and_attended_to(fa, given, options):
    angles, call = cache_call()
    call |= given
    caches = {name: call[f"{name}_cache"].clone() for name in "kv"}
    pages = given.get("block_table", given.get("cache_batch_idx", bounds(0, 1)).view(2, 1))
    each, interleaved = [], given.get("rotary_interleaved", True)
    for b, length in enumerate(torch.as_tensor(call["cache_seqlens"]).expand(2).tolist()):
        own = angles[length : length + 3]
        q = rotated(call["q"][b], own if options else own[:1], interleaved)
        slots = (pages[b, :, None] * 12 + torch.arange(12, device=DEVICE)).flatten()[: length + 3]
        caches["k"].flatten(0, 1)[slots[length:]] = rotated(call["k"][b], own, interleaved)
        caches["v"].flatten(0, 1)[slots[length:]] = call["v"][b]
        seen = slots[given.get("cache_leftpad", (0, 0))[b] :]
        each.append((q, *(cache.flatten(0, 1)[seen] for cache in caches.values())))

    result = fa.flash_attn_with_kvcache(**call, **options, return_softmax_lse=True)
    assert_equal(result, exact_for_each(torch.stack, *zip(*each, strict=True), **options))
    assert_equal((call["k_cache"], call["v_cache"]), tuple(caches.values()))
    assert ops_run() == {"append_to_cache": 2, "paged_attention_with_lse": 1}


def test_without_lengths_the_whole_cache_counts(fa):
    q, k, v = normal(2, 1, 4, 16), normal(2, 9, 2, 16), normal(2, 9, 2, 16)
    assert_equal(fa.flash_attn_with_kvcache(q, k, v), exact_for_each(torch.stack, q, k, v)[0])
    assert ops_run() == {"paged_attention": 1}


def test_a_call_that_raises_has_written_nothing(fa):
    _, call = cache_call()
    before = call["k_cache"].clone(), call["v_cache"].clone()
    for words, change in [
        ("both k and v", {"v": None}),
        ("both k and v", {"k": None, "v": None}),
        ("v must have dtype", {"v": call["v"].half()}),
        ("v has 2", {"v": call["v"][:, :2]}),
        ("KV heads", {"v": call["v"][:, :, :1]}),
        ("memory of its own", {"v_cache": call["v_cache"][:1].expand(6, -1, -1, -1)}),
        ("divide the heads", {"q": call["q"][:, :, :3]}),
        ("cache_seqlens", {"cache_seqlens": None}),
        ("cache_seqlens", {"cache_seqlens": 10}),
        ("cache_seqlens", {"cache_seqlens": bounds(1)}),
        ("cache_leftpad", {"cache_leftpad": normal(2)}),
        ("cache_batch_idx", {"cache_batch_idx": bounds(0, 1), "block_table": bounds([0], [1])}),
        ("block_table", {"block_table": bounds([0])}),
        ("rotary_sin", {"rotary_sin": None}),
        ("cover 12", {"rotary_cos": normal(11, 6), "rotary_sin": normal(11, 6)}),
        ("pairs", {"rotary_cos": normal(12, 9), "rotary_sin": normal(12, 9)}),
        ("scale", {"softmax_scale": math.nan}),
        ("softmax_scale", {"softmax_scale": "0.1"}),
        ("softcap", {"softcap": math.inf}),
        ("window_size", {"window_size": 4}),
        ("ALiBi", {"alibi_slopes": normal(4)}),
    ]:
        with pytest.raises(ArgumentError, match=words):
            fa.flash_attn_with_kvcache(**call | change)
        assert torch.equal(call["k_cache"], before[0]) and torch.equal(call["v_cache"], before[1])


def test_lengths_out_of_range_stay_inside_the_caches_and_the_rotary_tables(fa):
    _, call = cache_call()
    before = call["k_cache"].clone()
    out = fa.flash_attn_with_kvcache(**call | {"cache_seqlens": bounds(10**9, -1000)}, causal=True)
    assert out.isfinite().all() and not out[1].any() and torch.equal(call["k_cache"], before)


@pytest.mark.parametrize("queries", [1, 12], ids=["decoding", "prefill"])
def test_a_wrong_shape_is_named_as_the_caller_knows_it(fa, queries):
    q, kv = normal(2, queries, 4, 16), normal(3, 12, 2, 16)
    with pytest.raises(ArgumentError, match="q, k and v must have the same batch size"):
        fa.flash_attn_func(q, kv, kv)
    sequences = bounds(0, queries), bounds(0, 12), queries, 12
    with pytest.raises(ArgumentError, match="k and v must have the same number of heads"):
        fa.flash_attn_varlen_func(q[0], kv[0], kv[0, :, :1], *sequences)


def test_what_the_ops_lack_raises(fa):
    qkv = normal(1, 12, 3, 2, 16)
    with pytest.raises(ArgumentError, match="no dropout"):
        fa.flash_attn_qkvpacked_func(qkv, 0.1)
    with pytest.raises(ArgumentError, match="no ALiBi"):
        fa.flash_attn_qkvpacked_func(qkv, alibi_slopes=normal(2))
    with pytest.raises(ArgumentError, match=r"qkv must be \[B, T, 3, H, D\]"):
        fa.flash_attn_qkvpacked_func(qkv.transpose(2, 3))
    out, _, x = fa.flash_attn_qkvpacked_func(qkv, return_attn_probs=True)
    for use in "x.shape", "x[0]", "x >= 0", "2 * x", "out * x", "torch.cat([x])", "list(x)":
        with pytest.raises((ArgumentError, AttributeError), match="no attention probabilities"):
            eval(use, {"x": x, "out": out, "torch": torch})


def test_autocast_leaves_a_16_bit_call_its_dtype(fa):
    q, k, v = (randn(1, 12, 2, 16, dtype=torch.float16) for _ in range(3))
    for function in (fa.flash_attn_func, fa.flash_attn_with_kvcache):
        expected = function(q, k, v)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            torch.testing.assert_close(function(q, k, v), expected, atol=0, rtol=0)


def test_one_graph_holds_every_route(fa):
    def program(call, cu_seqlens, longest):
        q, k, v = call["q"], call["k_cache"][:2], call["v_cache"][:2]
        pack = [x.flatten(0, 1) for x in (k, k, v)]
        return (
            fa.flash_attn_with_kvcache(**call, **EVERY_OPTION),
            fa.flash_attn_func(q, k, v, causal=True),
            *fa.flash_attn_func(k, k, v, **EVERY_OPTION, return_attn_probs=True)[:2],
            fa.flash_attn_varlen_func(*pack, cu_seqlens, cu_seqlens, longest, longest),
            fa.layers.rotary.apply_rotary_emb(
                q, call["rotary_cos"], call["rotary_sin"], True, True
            ),
            call,
        )

    _, call = cache_call()
    copy, pack = {name: x.clone() for name, x in call.items()}, (bounds(0, 9, 24), bounds(15)[0])
    compiled = torch.compile(program, fullgraph=True, backend="aot_eager")
    assert_equal(compiled(call, *pack), program(copy, *pack))
    assert (ops_run()["append_to_cache"], ops_run()["paged_attention"]) == (4, 4)


def test_padding_is_removed_and_put_back(fa):
    x, padding = normal(2, 4, 3).requires_grad_(), fa.bert_padding
    mask, unused = bounds([0, 1, 1, 0], [1, 1, 1, 0]), bounds([0, 0, 0, 1], [0, 0, 0, 0])
    rows, indices, cu_seqlens, longest, used = padding.unpad_input(x, mask)
    assert (cu_seqlens.tolist(), cu_seqlens.dtype, longest) == ([0, 2, 5], torch.int32, 3)
    padded = padding.pad_input(rows, indices, 2, 4)
    assert_equal(padded, x * mask[..., None])
    assert_equal(torch.autograd.grad(padded, x, x)[0], padded)
    _, _, cu_seqlens, _, used = padding.unpad_input(x, mask, unused)
    assert (cu_seqlens.tolist(), used.tolist()) == ([0, 3, 6], [2, 3])
    lengths = bounds([1, 2, 0, 0], [2, 0, 0, 0])
    _, indices, cu_seqlens, longest = padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), cu_seqlens.tolist(), longest) == ([0, 1, 2, 4, 5], [0, 1, 3, 5], 2)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_follows_offsets_and_packing(fa, interleaved):
    x, angles, offsets = normal(2, 5, 3, 16), normal(9, 6), bounds(4, 1)
    rotary, tables = fa.layers.rotary, (angles.cos(), angles.sin(), interleaved)
    expected = rotated(x, torch.stack([angles[4:], angles[1:6]]), interleaved)
    assert_equal(rotary.apply_rotary_emb(x, *tables, seqlen_offsets=offsets), expected)
    assert_equal(rotary.apply_rotary_emb(x, *tables, seqlen_offsets=4)[0], expected[0])
    pack = x.flatten(0, 1).clone()
    rotary.apply_rotary_emb(pack, *tables, True, offsets, bounds(0, 5, 8), 5)
    assert_equal(pack, torch.cat([expected[0], expected[1, :3], x[1, 3:]]))
    undone = fa.ops.triton.rotary.apply_rotary(
        expected, *tables[:2], offsets, interleaved=interleaved, conjugate=True
    )
    assert_equal(undone, x)


def test_the_rotary_layer_writes_in_place_and_has_gradients(fa):
    layer = fa.layers.rotary.RotaryEmbedding(8, base=100, scale_base=4, device=DEVICE)
    positions, fractions = torch.arange(2, 7.0)[:, None], torch.arange(4) / 4
    angles = (positions / 100**fractions).to(DEVICE)
    decay = (((fractions + 0.4) / 1.4) ** ((positions - 3) / 4)).to(DEVICE)
    gain = torch.cat([decay, decay, torch.ones_like(decay)], 1)[:, None]
    x, grad = normal(2, 5, 3, 2, 12).requires_grad_(), normal(2, 5, 3, 2, 12)
    q, k, v = x.unbind(2)
    q, k = rotated(q, angles, False) * gain, rotated(k, angles, False) / gain
    expected = torch.stack([q, k, v], 2)
    expected = expected, *torch.autograd.grad(expected, x, grad)
    with torch.inference_mode():  # the tables that it makes here must serve training
        layer(x.clone(), seqlen_offset=2)

    def apart(qkv):
        q, kv = qkv.split([1, 2], 2)
        return torch.cat([y.view(2, 5, -1, 2, 12) for y in layer(q[:, :, 0], kv, 2)], 2)

    for call in (
        lambda qkv: layer(qkv, seqlen_offset=2),
        lambda qkv: layer(qkv.flatten(2, 3), None, bounds(2, 2), 7, 2).view(qkv.shape),
        apart,
    ):
        out = call(qkv := x.clone())
        assert_equal((out, *torch.autograd.grad(out, x, grad)), expected)
        assert_equal(qkv, out)


def test_a_programs_own_function_may_rotate_results_of_unbind_in_place(fa):
    class Rotate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return fa.ops.triton.rotary.apply_rotary(x, angles.cos(), angles.sin(), inplace=True)

        @staticmethod
        def backward(ctx, grad):
            return rotated(grad, -angles, False)

    x, angles = normal(1, 5, 2, 3, 8).requires_grad_(), normal(5, 4)
    out = sum(Rotate.apply(part) for part in x.clone().unbind(2))
    expected = rotated(x.sum(2), angles, False)
    assert_equal(*((y, *torch.autograd.grad(y.sum(), x)) for y in (out, expected)))


@pytest.mark.slow
def test_transformers_and_diffusers_accept_it():
    pytest.importorskip("transformers")
    pytest.importorskip("diffusers")
    program = ROOT / "tests" / "support" / "flash_attn_hosts.py"
    script = "import runpy, sys; from torchattn_ops.integrations import install_stand_ins; "
    script += "install_stand_ins(also=['flash_attn']); runpy.run_path(sys.argv[1])"
    backend = {"TORCHATTN_OPS_BACKEND": "torch" if DEVICE.type == "cpu" else None}
    assert run_python("-c", script, program, env=backend).stdout.count("matches") == 6
