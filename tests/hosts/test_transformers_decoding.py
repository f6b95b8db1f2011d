"""`generate` in transformers, and which of its calls run on `paged_attention`."""

import contextlib

import pytest
import torch
from support import assert_close, randn
from support.hosts import note_masks, ops_run
from support.tiny_transformers import batch, tiny, transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchattn_ops import reference
from torchattn_ops.integrations import register_transformers
from torchattn_ops.testing import assume_target

EXACT = {"precision": "full", "backend": "torch"}


@pytest.fixture(autouse=True)
def registered():
    with register_transformers(**EXACT, min_tokens=10**6), torch.no_grad():
        yield


def generate(model, inputs, cache="dynamic", **options):
    return model.generate(
        **inputs, max_new_tokens=4, do_sample=False, cache_implementation=cache,
        disable_compile=True, output_logits=True, return_dict_in_generate=True, **options,
    )  # fmt: skip


def assert_as_eager(out, kind, inputs):
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 4), value=1)
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    expected = tiny(kind, "eager")(out.sequences, mask, positions).logits[:, 19:-1]
    assert_close(torch.stack(out.logits, 1), expected)


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("kind", "route"),
    [(kind, route) for kind in ("llama", "mistral") for route in ("sage", "fused", "math")]
    + [(kind, route) for kind in ("gemma2", "gpt_oss") for route in ("sage", "beyond")],
)
def test_generation_after_a_prompt_in_chunks(monkeypatch, kind, route, cache, padding):
    inputs, model = batch(padding), tiny(kind)
    seen = note_masks(monkeypatch) if route == "sage" else []
    if route == "fused":  # a GPU has none for grouped heads in fp32
        monkeypatch.setattr(
            "torchattn_ops.integrations.transformers.choice.has_fused_kernel", lambda *_: True
        )
    with (
        register_transformers(**EXACT, min_tokens=0 if route == "sage" else 10**6),
        sdpa_kernel(SDPBackend.MATH) if route == "math" else contextlib.nullcontext(),
    ):
        out = generate(model, inputs, cache, prefill_chunk_size=8)
    # The first chunk has as many queries as keys, except in a static cache without a window.
    on_cache = 10 + (cache == "static") * {"llama": 2, "mistral": 0}.get(kind, 1)
    expected = {
        "sage": {"sage": 12},
        "fused": {},
        "math": {"paged_attention": on_cache},
        "beyond": {"paged_attention": on_cache, "sage": 12 - on_cache},
    }
    assert ops_run() == expected[route] and "query" not in seen
    assert_as_eager(out, kind, inputs)


def test_under_autocast_the_keys_are_fp32():
    inputs, logits = batch("left"), []
    for name in ("rocmattn", "sdpa"):
        model, cache = tiny("llama", name), transformers.DynamicCache()
        with torch.autocast(model.device.type, torch.float16), sdpa_kernel(SDPBackend.MATH):
            for first, end in ((0, 19), (19, 20)):
                ids, mask = inputs["input_ids"][:, first:end], inputs["attention_mask"][:, :end]
                out = model(ids, mask, past_key_values=cache)
        logits.append(out.logits)
    assert cache.layers[0].keys.dtype == torch.float32
    assert_close(*logits)
    assert ops_run() == {"paged_attention": 2}


def test_by_default_the_cache_is_read_in_place(monkeypatch):
    inputs, model, caches = batch("left"), tiny("llama"), set()
    op = torch.ops.rocmattn.paged_attention.default

    def paged_attention(q, k, v, *others, **options):
        caches.update((x.data_ptr(), x.shape[2]) for x in (k, v))
        return op(q, k, v, *others, **options)

    monkeypatch.setattr(torch.ops.rocmattn.paged_attention, "default", paged_attention)
    with register_transformers(**EXACT), sdpa_kernel(SDPBackend.MATH):
        out = generate(model, inputs, "static")
    layers = (out.get("cache") or out.past_key_values).layers
    assert caches == {(x.data_ptr(), 2) for layer in layers for x in (layer.keys, layer.values)}
    assert ops_run() == {"paged_attention": 8}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("hidden", [slice(3, 5), slice(14, 16)])
def test_a_mask_with_a_gap_is_not_taken_for_a_range(caplog, cache, hidden):
    inputs = batch("none")
    inputs["attention_mask"][1, hidden] = 0  # the later gap ends a chunk
    with caplog.at_level("INFO", "torchattn_ops"):
        out = generate(tiny("gpt_oss"), inputs, cache, prefill_chunk_size=8)
    assert "not known to be one range" in caplog.text
    assert ops_run()["sage"] >= 5 and ops_run()["paged_attention"] >= 2  # the window leaves it
    assert_as_eager(out, "gpt_oss", inputs)


def test_a_mask_that_the_model_changes_is_not_taken_for_its_range():
    def hook(layer, args, kwargs):
        kwargs["attention_mask"][..., -2] = False

    inputs, logits = batch("left"), []
    for name in ("rocmattn", "sdpa"):
        model = tiny("llama", name)
        model.model.layers[1].register_forward_pre_hook(hook, with_kwargs=True)
        with sdpa_kernel(SDPBackend.MATH):
            logits.append(torch.stack(generate(model, inputs).logits))
    assert_close(*logits)
    assert ops_run() == {"paged_attention": 3}


@pytest.mark.parametrize(("padding", "checks"), [("none", 0), ("left", 3)])
def test_the_mask_is_checked_once_in_a_step_and_only_with_padding(monkeypatch, padding, checks):
    model, inputs, calls, equal = tiny("llama"), batch(padding), [], torch.equal
    monkeypatch.setattr(torch, "equal", lambda *both: calls.append(1) or equal(*both))
    with sdpa_kernel(SDPBackend.MATH):
        generate(model, inputs)
    assert len(calls) == checks and ops_run() == {"paged_attention": 6}


def test_a_gpu_without_any_kernel_stays_with_torch_and_says_so(monkeypatch, caplog):
    monkeypatch.setenv("TORCHATTN_OPS_BACKEND", "torch")
    with (
        register_transformers(),
        assume_target("gfx1201"),
        sdpa_kernel(SDPBackend.MATH),
        caplog.at_level("INFO", "torchattn_ops"),
    ):
        generate(tiny("llama"), batch("none"))
    assert not ops_run() and "decoding has no GPU kernel" in caplog.text


def test_a_query_on_a_cache_keeps_its_gradient():
    q, (k, v) = randn(1, 2, 1, 16).requires_grad_(), randn(2, 1, 2, 9, 16)
    with torch.enable_grad():
        out, _ = transformers.AttentionInterface()["rocmattn"](None, q, k, v, None, softcap=2.0)
        expected = reference.sage(q, k, v, softcap=2.0)
        assert_close(*(torch.autograd.grad(x.sum(), q)[0] for x in (out, expected)))
    assert ops_run() == {"sage": 1, "sage_backward": 1}


@pytest.mark.slow
@pytest.mark.parametrize(("cache", "padding"), [("static", "left"), ("dynamic", "none")])
def test_compiled_decoding(cache, padding):
    torch.compiler.reset()
    model, inputs, graphs = tiny("llama"), batch(padding), []
    eager = model.forward
    compiled = torch.compile(
        eager,
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
        dynamic=cache == "dynamic",
    )

    def forward(input_ids, attention_mask=None, position_ids=None, **others):
        run = compiled if input_ids.shape[1] == 1 else eager
        mask = None if padding == "none" else attention_mask  # older releases pass one of all ones
        return run(input_ids, mask, position_ids, **others)

    model.forward = forward
    with sdpa_kernel(SDPBackend.MATH):
        out = generate(model, inputs, cache)
    assert len(graphs) == 1 and ops_run() == {"paged_attention": 8 if cache == "static" else 6}
    assert_as_eager(out, "llama", inputs)
