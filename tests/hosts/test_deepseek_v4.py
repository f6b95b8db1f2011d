"""transformers' DeepSeek-V4, against its own eager attention."""

import pytest
import torch
from support import DEVICE
from support.hosts import ops_run
from torch.utils._python_dispatch import TorchDispatchMode

import torchattn_ops
from torchattn_ops import ArgumentError, FallbackWarning
from torchattn_ops.integrations import register_transformers
from torchattn_ops.integrations.transformers import deepseek

transformers = pytest.importorskip("transformers", minversion="5.9")

LAYERS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
TINY = {
    "vocab_size": 50, "hidden_size": 32, "moe_intermediate_size": 16, "num_hidden_layers": 3,
    "num_attention_heads": 4, "head_dim": 32, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 16,
    "n_routed_experts": 4, "num_experts_per_tok": 2, "mlp_layer_types": ["moe"] * 3,
    "index_n_heads": 16, "index_head_dim": 16, "index_topk": 3, "hc_mult": 2,
    "hc_sinkhorn_iters": 2, "sliding_window": 6, "layer_types": LAYERS,
    "compress_rates": {LAYERS[1]: 4, LAYERS[2]: 8}, "initializer_range": 0.2, "pad_token_id": 0,
    "eos_token_id": None,
}  # fmt: skip
IS_REWRITTEN = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 26)
needs_rewrite = pytest.mark.skipif(not IS_REWRITTEN, reason="the model cannot before 5.26")

pytestmark = pytest.mark.usefixtures("quiet_inference")


@pytest.fixture(autouse=True)
def registered():
    with register_transformers() as handle:
        yield handle


def build(**options):
    config = transformers.AutoConfig.for_model("deepseek_v4", **TINY | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="rocmattn")
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", "position_bias")):  # they start at zero
            parameter.normal_()
    return model.to(DEVICE).eval()


def batch(padding="none", length=27):
    mask = torch.ones(2, length, dtype=torch.int64, device=DEVICE)
    mask[1, {"none": slice(0), "left": slice(9), "right": slice(18, None)}[padding]] = 0
    return {"input_ids": torch.randint(3, 50, (2, length), device=DEVICE), "attention_mask": mask}


def both(model, run):
    """What `run` gives with our attention, and with eager attention, which must not use the op."""
    model.set_attn_implementation("rocmattn")
    ours, counts = run(), ops_run()
    model.set_attn_implementation("eager")
    eager = run()
    assert ops_run() == counts
    return ours, eager


def calls(steps, backend=None):
    """The counts after that many steps: of `ops_run`, or with a backend, of `call_counts`."""
    counts = {"sparse_dsv4": 3 * steps, "dsv4_indexer": steps}
    return {(op, backend.name): count for op, count in counts.items()} if backend else counts


def assert_same(ours, eager):
    torch.testing.assert_close(ours, eager, rtol=0, atol=1e-4)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_logits(backend, padding):
    model, inputs = build(), batch(padding)
    with register_transformers(backend=backend.name):
        assert_same(*both(model, lambda: model(**inputs).logits))
    assert torchattn_ops.call_counts() == calls(1, backend)


def assert_same_generation(model, inputs, **options):
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ours, eager = both(model, lambda: model.generate(**inputs, **options))
    assert torch.equal(ours.sequences, eager.sequences)
    assert_same(torch.stack(ours.logits), torch.stack(eager.logits))


def test_generation(backend):
    with register_transformers(backend=backend.name):
        assert_same_generation(build(), batch("left", 21), max_new_tokens=6)
    assert torchattn_ops.call_counts() == calls(6, backend)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"use_cache": False},
        pytest.param(
            {"cache_implementation": "static", "disable_compile": True}, marks=needs_rewrite
        ),
    ],
    ids=["greedy", "beams", "no cache", "static"],
)
def test_generation_from_before_the_first_compressed_row(options):
    inputs = batch(length=3)
    inputs["attention_mask"][1, 0] = 0
    assert_same_generation(build(), inputs, max_new_tokens=15, **options)
    assert ops_run() == calls(15)


@pytest.mark.parametrize("padding", ["none", "left"])
def test_a_cache_is_continued_with_several_tokens(padding):
    model, (ids, mask) = build(), batch(padding).values()

    def run():
        cache, logits = transformers.DynamicCache(config=model.config), []
        for start, end in [(0, 2), (2, 13), (13, 14), (14, 27)]:
            out = model(ids[:, start:end], mask[:, :end], None, cache, use_cache=True)
            logits.append(out[0])
        return torch.cat(logits, 1)

    assert_same(*both(model, run))
    assert ops_run() == calls(4)


@pytest.mark.parametrize("layers", [LAYERS, LAYERS[:1] * 3], ids=["compressed", "window alone"])
def test_packed_sequences(layers):
    model, ids = build(layer_types=layers), batch()["input_ids"]
    positions = torch.cat([torch.arange(11), torch.arange(16)]).to(DEVICE)[None]
    assert_same(*both(model, lambda: model(ids, position_ids=positions, use_cache=False).logits))
    assert ops_run() == (calls(1) if layers is LAYERS else {"sparse_dsv4": 3})


@pytest.mark.parametrize("sequences", [1, 2])
def test_the_indexer_chooses_what_transformers_does(backend, monkeypatch, sequences):
    model, chosen = build(index_topk=5), []
    inputs = {name: x[-sequences:] for name, x in batch("left", 42).items()}

    def attend(*args, attend=deepseek.attend, **kwargs):
        if (selected := kwargs[deepseek.KEYWORD].selected) is not None:
            chosen.append(selected.sort(-1).values)
        return attend(*args, **kwargs)

    monkeypatch.setattr(deepseek, "attend", attend)
    with register_transformers(backend=backend.name):
        model(**inputs)
    assert torchattn_ops.call_counts() == calls(1, backend)
    indexer = model.model.layers[1].self_attn.compressor.indexer
    indexer.register_forward_hook(lambda *call: chosen.append(call[2].sort(-1).values.int()))
    model.set_attn_implementation("eager")
    model(**inputs)
    ours, theirs = chosen
    assert torch.equal(ours, theirs)


class Sizes(TorchDispatchMode):
    """Notes the bytes of the largest tensor that an op returns."""

    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if torch.is_tensor(result):
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("use_cache", [False, True])
def test_no_tensor_grows_with_the_square(use_cache):
    """At the greater length, even a boolean mask over 1 in 8 tokens would be the largest tensor."""
    model, largest = build(index_n_heads=2, experts_implementation="eager"), []
    for length in (1024, 8192):
        with Sizes() as sizes:
            model(batch(length=length)["input_ids"][:1], use_cache=use_cache)
        largest.append(sizes.largest)
    assert largest[1] <= 8.1 * largest[0] < 8192 * 8192 // 8
    assert ops_run() == calls(2)


@pytest.mark.parametrize("way", ["hook", "forward"])
def test_an_indexer_that_other_code_changes_is_left_to_transformers(way):
    model, inputs = build(), batch("left")
    indexer = model.model.layers[1].self_attn.compressor.indexer
    if way == "hook":
        indexer.register_forward_hook(lambda module, args, chosen: chosen[..., :1])
    elif scorer := getattr(indexer, "scorer", None):  # as expert parallelism sums sharded heads
        scorer.forward = lambda *args, forward=scorer.forward: -forward(*args)
    else:
        pytest.skip("the scorer came with 5.10")
    with pytest.warns(FallbackWarning, match="quadratic memory"):
        assert_same(*both(model, lambda: model(**inputs).logits))
    assert ops_run() == {"sparse_dsv4": 3}


def test_compiled():
    model, inputs = build(experts_implementation="batched_mm"), batch("left")
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=IS_REWRITTEN)
    ours = compiled(**inputs).logits
    model.set_attn_implementation("eager")
    assert_same(ours, model(**inputs).logits)
    assert ops_run() == calls(1)


def test_a_model_that_accelerate_hooked_before_the_registration(registered):
    hooks = pytest.importorskip("accelerate.hooks")
    model, inputs = build(), batch("left")
    registered.undo()
    for module in model.modules():
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook(DEVICE))
    with register_transformers():
        assert_same(*both(model, lambda: model(**inputs).logits))
    assert ops_run() == calls(1)


def test_undo_leaves_the_classes_as_they_were(registered):
    layer = build().model.layers[1].self_attn
    registered.undo()
    for module in layer.modules():
        assert type(module).__call__ is torch.nn.Module.__call__


def test_what_the_op_cannot_compute_is_refused():
    model, ids = build(attention_dropout=0.1), batch()["input_ids"]
    with pytest.raises(ArgumentError, match="no prepared attention_mask"):
        mask = torch.zeros(2, 1, 27, 27, device=DEVICE)
        model(ids, {"sliding_attention": mask} if IS_REWRITTEN else mask)
    with pytest.raises(ArgumentError, match="output_attentions"):
        model(ids, output_attentions=True)
    with pytest.raises(ArgumentError, match="is_causal=False"):
        model(ids, is_causal=False)
    model.config.is_causal = True
    with pytest.raises(ArgumentError, match=r"model\.eval"):
        model.train()(ids)
    assert not ops_run()


def test_a_release_whose_model_is_not_causal_is_refused(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.8.1")
    with pytest.raises(ArgumentError, match=r"transformers>=5\.9"):
        build()
