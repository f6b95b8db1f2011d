import inspect

import pytest
import torch
from support import DEVICE, assert_close, randn
from support.hosts import ops_run
from support.stand_ins import gains_from_300_tokens  # noqa: F401 (a fixture)
from support.tiny_transformers import batch, build, transformers

from torchattn_ops import ArgumentError, BackendError, reference
from torchattn_ops.integrations import register_transformers
from torchattn_ops.reference import relative_error


@pytest.fixture(autouse=True)
def registered():
    with register_transformers(precision="full", min_tokens=0) as handle, torch.no_grad():
        yield handle


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"num_key_value_heads": 2}),
        ("mistral", {"num_key_value_heads": 1, "sliding_window": 6}),
        ("gpt2", {"bos_token_id": 1}),
        ("bert", {}),
    ],
)
def test_models_agree_with_eager_attention(kind, options, padding):
    inputs = batch(padding)
    ours, eager = (
        build(kind, "AutoModel", name, **options)(**inputs).last_hidden_state
        for name in ("rocmattn", "eager")
    )
    assert ops_run() == {"sage": 2}
    real = inputs["attention_mask"].bool()
    assert ours.isfinite().all()
    assert_close(ours[real], eager[real])


def test_several_queries_after_a_cache():
    ids, model = batch("none")["input_ids"], build("llama")
    cache = model(ids[:, :12]).past_key_values
    assert_close(model(ids[:, 12:], past_key_values=cache).logits, model(ids).logits[:, 12:])
    assert ops_run() == {"sage": 6}


def test_position_bias_and_cross_attention():
    if not transformers.T5Model._supports_sdpa:
        pytest.skip("this version of transformers has no SDPA for T5")
    inputs = batch("right") | {"decoder_input_ids": torch.randint(3, 50, (2, 9), device=DEVICE)}
    ours, eager = (
        build("t5", "AutoModel", name, num_decoder_layers=2)(**inputs).last_hidden_state
        for name in ("rocmattn", "eager")
    )
    assert ops_run() == {"sage": 6}
    assert_close(ours, eager)


def test_the_last_queries_alone_stay_causal():
    q, k, v = (randn(1, 2, 20, 16) for _ in range(3))
    out, _ = transformers.AttentionInterface()["rocmattn"](None, q[:, :, -3:], k, v, None)
    assert_close(out.transpose(1, 2), reference.sage(q, k, v, is_causal=True)[:, :, -3:])


@pytest.mark.parametrize("padding", [0, 7])
@pytest.mark.parametrize(
    ("options", "tokens", "calls"),
    [({}, 320, 2), ({}, 280, 0), ({"min_tokens": 0}, 320, 6), ({"min_tokens": 2}, 20, 2)],
)
@pytest.mark.usefixtures("gains_from_300_tokens")
def test_on_a_gpu_decoding_is_left_to_torch(padding, options, tokens, calls):
    ids = torch.randint(3, 50, (2, tokens), device=DEVICE)
    mask = torch.ones_like(ids)
    mask[1, :padding] = 0

    def logits(model):
        out = model.generate(
            ids, attention_mask=mask, max_new_tokens=3, do_sample=False, output_logits=True,
            return_dict_in_generate=True, suppress_tokens=list(range(49)),
        )  # fmt: skip
        return torch.stack(out.logits)

    with register_transformers(**options):
        ours = logits(build("llama", num_key_value_heads=2))
    assert ops_run() == ({"sage": calls} if calls else {})
    expected = logits(build("llama", implementation="sdpa", num_key_value_heads=2))
    assert relative_error(ours, expected) < 0.05 if calls else torch.equal(ours, expected)


@pytest.mark.slow
@pytest.mark.usefixtures("gains_from_300_tokens")
def test_on_a_gpu_the_default_compiles_and_trains():
    ids, gradients = torch.randint(3, 50, (1, 320), device=DEVICE), []
    with register_transformers():
        compiled = torch.compile(build("llama"), backend="aot_eager", fullgraph=True)
        for tokens in (320, 20):
            compiled(ids[:, :tokens])
            assert ops_run() == {"sage": 2}
        for name in ("rocmattn", "sdpa"):
            model = build("llama", implementation=name, attention_dropout=0.1).train()
            with torch.enable_grad():
                model(ids, labels=ids).loss.backward()
            gradients.append(model.model.embed_tokens.weight.grad)
    torch.testing.assert_close(*gradients)
    assert ops_run() == {"sage": 2}


@pytest.mark.skipif(DEVICE.type != "cpu", reason="this is about a CPU")
def test_on_a_cpu_the_default_serves_every_call():
    with register_transformers():
        build("llama")(**batch("none"))
    assert ops_run() == {"sage": 2}


def test_a_named_backend_reaches_the_op():
    with (
        register_transformers(backend="aiter", min_tokens=0),
        pytest.raises(BackendError, match="aiter"),
    ):
        build("llama")(**batch("none"))


def test_registrations_nest_and_undo(registered):
    inputs, model = batch("none"), build("llama")
    full = model(**inputs).logits
    with register_transformers(precision="int8", min_tokens=0):
        assert 0 < relative_error(model(**inputs).logits, full) < 0.05
    assert torch.equal(model(**inputs).logits, full)
    registered.undo()
    assert "rocmattn" not in transformers.AttentionMaskInterface()
    assert inspect.isfunction(transformers.masking_utils.sliding_window_causal_mask_function)
    with pytest.raises(ValueError, match="not supported"):
        build("llama")


@pytest.mark.parametrize("kind", ["bloom", "mpt"])
def test_a_model_with_its_own_attention_is_refused(kind):
    with pytest.raises(ArgumentError, match="cannot use attn_implementation"):
        build(kind)


def test_what_sage_cannot_compute_is_refused():
    attention, x = transformers.AttentionInterface()["rocmattn"], randn(1, 2, 20, 16)
    for name in ("write_index", "block_indices", "indices"):
        with pytest.raises(ArgumentError, match=name):
            attention(None, x, x, x, None, **{name: 1})
    with pytest.raises(ArgumentError, match="precision"):
        register_transformers(precision="int4")
    assert not ops_run()
