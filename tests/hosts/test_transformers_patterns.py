"""Windows, padding, caps and sinks in transformers, in inference and in training."""

import contextlib

import pytest
import torch
from support import DEVICE, assert_close, randn
from support.hosts import note_masks, ops_run
from support.stand_ins import gains_from_300_tokens  # noqa: F401 (a fixture)
from support.tiny_transformers import MODELS, batch, tiny, transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchattn_ops import ArgumentError, reference
from torchattn_ops.integrations import register_transformers
from torchattn_ops.integrations.transformers.lazy_mask import Pattern
from torchattn_ops.reference import relative_error

EVERY_CALL, NO_CALL = 0, 10**6  # values of min_tokens


@pytest.fixture(autouse=True)
def registered():
    with register_transformers(precision="full", min_tokens=0) as handle, torch.no_grad():
        yield handle


@pytest.fixture
def no_mask_is_built(monkeypatch):
    monkeypatch.delattr(Pattern, "build")
    return note_masks(monkeypatch)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("kind", MODELS)
def test_padding_is_a_key_mask_and_a_window_is_none(no_mask_is_built, kind, padding):
    inputs = batch(padding)
    out, eager = (tiny(kind, name)(**inputs).logits for name in ("rocmattn", "eager"))
    assert ops_run() == {"sage": 2}
    assert no_mask_is_built == ([] if padding == "none" else ["key"] * 2)
    real = inputs["attention_mask"].bool()
    assert_close(out[real], eager[real])


def test_a_compiled_model_builds_no_mask(no_mask_is_built):
    torch.compiler.reset()
    model, inputs = tiny("gemma2"), batch("left")
    out = torch.compile(model, backend="eager", fullgraph=True)(**inputs).logits
    assert ops_run() == {"sage": 2} and no_mask_is_built == ["key"] * 2
    assert_close(out, model(**inputs).logits)


@pytest.mark.slow
def test_compiled_layers_take_the_mask_from_eager_code(no_mask_is_built):
    torch.compiler.reset()
    model, inputs = tiny("mistral"), batch("left")
    expected = model(**inputs, use_cache=False).logits
    for layer in model.model.layers:
        layer.compile(backend="eager", fullgraph=True)
    assert_close(model(**inputs, use_cache=False).logits, expected)
    assert no_mask_is_built == ["key"] * 4


def overwritten(mask):
    mask[:, :, :, 0] = True
    return mask


@pytest.mark.parametrize("min_tokens", [EVERY_CALL, NO_CALL])
@pytest.mark.parametrize(
    "change",
    [
        overwritten,
        lambda mask: overwritten(mask.contiguous().to(mask.device)),
        lambda mask: torch.cat([mask[..., 1:], mask[..., :1]], dim=-1),
        lambda mask: torch.logical_or(mask.mT, other=mask),
        lambda mask: mask.to(torch.float32) * 3,
    ],
)
def test_a_model_may_change_its_mask(change, min_tokens):
    def hook(layer, args, kwargs):
        return args, kwargs | {"attention_mask": change(kwargs["attention_mask"])}

    inputs, logits = batch("right"), []
    for name in ("rocmattn", "sdpa"):
        model = tiny("mistral", name)
        model.model.layers[0].register_forward_pre_hook(hook, with_kwargs=True)
        with register_transformers(precision="full", min_tokens=min_tokens):
            logits.append(model(**inputs).logits[inputs["attention_mask"].bool()])
    assert_close(*logits)


@pytest.mark.parametrize("pattern", ["packed", "or", "and", "chunked"])
def test_any_other_pattern_keeps_its_mask(pattern):
    utils, x = transformers.masking_utils, randn(1, 2, 20, 16)
    create = utils.create_sliding_window_causal_mask
    options = {
        "packed": {"position_ids": torch.arange(20, device=DEVICE)[None] % 11},
        "or": {"or_mask_function": lambda b, h, q, k: k == 0},
        "and": {"and_mask_function": lambda b, h, q, k: (q - k) % 2 == 0},
    }.get(pattern, {})
    if pattern == "chunked":
        create = utils.create_chunked_causal_mask
    ours, theirs = (
        create(
            tiny("mistral", name, attention_chunk_size=6).config, x[0, :1], None, None, **options
        )
        for name in ("rocmattn", "sdpa")
    )
    out, _ = transformers.AttentionInterface()["rocmattn"](None, x, x, x, ours)
    assert_close(out.transpose(1, 2), reference.sage(x, x, x, theirs))


def gradients(model, inputs):
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    torch.manual_seed(1)
    with torch.enable_grad():
        model.train()(**inputs, labels=labels, use_cache=False).loss.backward()
    return {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


def assert_same_gradients(actual, expected):
    for name in expected:
        assert relative_error(actual[name], expected[name]) < 1e-4, name


@pytest.mark.parametrize("checkpoint", [None, "reentrant", "hooks"])
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("kind", ["mistral", "gemma2", "gpt_oss"])
def test_training_is_exact_by_default(kind, fused, checkpoint):
    inputs, model = batch("right"), tiny(kind)
    if checkpoint:
        model.gradient_checkpointing_enable({"use_reentrant": checkpoint == "reentrant"})
    with (
        register_transformers(precision="int8", min_tokens=0),
        contextlib.nullcontext() if fused else sdpa_kernel(SDPBackend.MATH),
    ):
        actual = gradients(model, inputs)
    calls = {"sage": 4 if checkpoint else 2, "sage_backward": 2}
    assert ops_run() == ({} if fused and kind == "mistral" else calls)
    assert_same_gradients(actual, gradients(tiny(kind, "eager"), inputs))


def test_reading_the_mask_between_the_runs_of_a_checkpoint_changes_neither():
    inputs, model, masks = batch("right"), tiny("gemma2"), []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    model.model.norm.register_forward_hook(lambda *_: masks.append(masks[0].sum()))
    with register_transformers():
        actual = gradients(model, inputs)
    assert ops_run() == {"sage": 4, "sage_backward": 2}
    assert_same_gradients(actual, gradients(tiny("gemma2", "eager"), inputs))


def test_training_the_sinks_alone_is_exact():
    inputs, models = batch("right"), [tiny("gpt_oss", name) for name in ("rocmattn", "eager")]
    for model in models:
        for name, weight in model.named_parameters():
            weight.requires_grad_(name.endswith("sinks"))
    with register_transformers(precision="int8", min_tokens=0):
        assert_same_gradients(*(gradients(model, inputs) for model in models))


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_train_applies_the_precision_in_both_runs_of_a_checkpoint(kind):
    inputs, checkpointed = batch("right"), tiny(kind)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": True})
    with register_transformers(precision="int8", min_tokens=0, train=True):
        actual = gradients(checkpointed, inputs)
        assert ops_run() == {"sage": 4, "sage_backward": 2}
        assert_same_gradients(actual, gradients(tiny(kind), inputs))
    name, exact = "model.embed_tokens.weight", gradients(tiny(kind, "eager"), inputs)
    assert 1e-3 < relative_error(actual[name], exact[name]) < 0.1


@pytest.mark.slow
def test_compiled_training_with_checkpoints(no_mask_is_built, monkeypatch):
    # transformers' layers have a side effect if the kernels package is installed.
    if not hasattr(torch._dynamo.config, flag := "skip_fwd_side_effects_in_bwd_under_checkpoint"):
        pytest.skip("this torch allows no side effect in a compiled checkpoint")
    monkeypatch.setattr(torch._dynamo.config, flag, True)
    torch.compiler.reset()
    inputs, model = batch("right"), tiny("gemma2")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()  # Dynamo cannot trace its hook
    model.compile(backend="aot_eager", fullgraph=True)
    assert_same_gradients(gradients(model, inputs), gradients(tiny("gemma2", "eager"), inputs))
    assert ops_run() == {"sage": 4, "sage_backward": 2}


def test_dropout_stays_with_torch_or_is_refused():
    inputs, dropout = batch("right"), {"attention_dropout": 0.3}
    with register_transformers(min_tokens=0, train=True):
        models = (tiny("mistral", name, **dropout) for name in ("rocmattn", "sdpa"))
        assert_same_gradients(*(gradients(model, inputs) for model in models))
        with pytest.raises(ArgumentError, match='dropout to 0, or use attn_implementation="eager"'):
            gradients(tiny("gpt_oss", **dropout), inputs)
    assert not ops_run()


@pytest.mark.usefixtures("gains_from_300_tokens")
@pytest.mark.parametrize(
    ("kind", "tokens", "padding", "calls", "is_exact"),
    [
        ("gemma2", 20, 0, 2, True),
        ("gemma2", 320, 0, 2, False),
        ("mistral", 260, 0, 0, True),
        ("mistral", 280, 0, 2, True),
        ("mistral", 320, 0, 2, False),
        ("llama", 280, 0, 0, True),
        ("llama", 280, 7, 2, True),
    ],
)
def test_on_a_gpu_sage_is_exact_where_quantising_would_not_gain(
    monkeypatch, kind, tokens, padding, calls, is_exact
):
    monkeypatch.setattr("torchattn_ops.integrations.transformers.choice.FEWEST_LOGITS", 270**2)
    ids = torch.randint(3, 50, (1, tokens), device=DEVICE)
    mask = (torch.arange(tokens, device=DEVICE) >= padding)[None]
    with register_transformers():
        out, eager = (tiny(kind, x)(ids, mask).logits[mask] for x in ("rocmattn", "eager"))
    assert ops_run()["sage"] == calls
    error = relative_error(out, eager)
    assert error < 1e-5 if is_exact else 1e-4 < error < 0.05
