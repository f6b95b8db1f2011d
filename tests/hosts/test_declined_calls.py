"""A call that an integration does not serve gives the library's own result.

test_like_torch.py does this for the patch and for graphs, test_flash_mla.py for an installed
FlashMLA, and test_comfyui_server.py in a real ComfyUI.
"""

import contextlib
import functools

import pytest
import torch
from support import DEVICE, qkv, randn
from support.hosts import ops_run
from support.stand_ins import (
    gains_from_300_tokens,  # noqa: F401 (a fixture)
)
from torch.utils.checkpoint import checkpoint

from torchattn_ops import SolAttention, patch_sdpa
from torchattn_ops.integrations import enable_diffusers, register_transformers
from torchattn_ops.integrations.comfyui.models import Model
from torchattn_ops.integrations.comfyui.override import OVERRIDE, Patch

pytestmark = pytest.mark.filterwarnings("ignore::torchattn_ops.FallbackWarning")

SMALL = {
    "vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
    "num_attention_heads": 2, "initializer_range": 0.15, "pad_token_id": 0,
}  # fmt: skip
T5 = {"d_kv": 16, "d_ff": 32, "num_decoder_layers": 1}
MODELS = {
    "t5": T5,
    "umt5": T5,
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2},
    "bert": {},
    "gpt2": {"bos_token_id": 1, "eos_token_id": 1},
    "llama": {"num_key_value_heads": 1, "attention_dropout": 0.1},
    "mistral": {"num_key_value_heads": 1, "sliding_window": 6},
}
# Each reason to decline a call: the options, the tokens, and whether the model is training.
REASONS = {
    "min_tokens": ({"min_tokens": 1000}, 20, False),
    "too short to gain": ({}, 20, False),
    "no gain": ({}, 260, False),
    "training": ({}, 320, True),
}


@pytest.mark.usefixtures("gains_from_300_tokens")
@pytest.mark.parametrize("padding", [0, 7])
@pytest.mark.parametrize("reason", REASONS)
@pytest.mark.parametrize("kind", MODELS)
def test_transformers(kind, reason, padding):
    transformers = pytest.importorskip("transformers")
    options, tokens, is_training = REASONS[reason]
    ids = torch.randint(3, 50, (2, tokens), device=DEVICE)
    mask = torch.ones_like(ids)
    mask[1, tokens - padding :] = 0

    def run(implementation):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SMALL, **MODELS[kind])
        if not transformers.MODEL_MAPPING[type(config)]._supports_sdpa:
            pytest.skip(f"this version of transformers has no SDPA for {kind}")
        model = transformers.AutoModel.from_config(config, attn_implementation=implementation)
        decoder = {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
        with torch.set_grad_enabled(is_training):
            model = model.to(DEVICE).train(is_training)
            return model(ids, attention_mask=mask, **decoder).last_hidden_state

    with register_transformers(**options):
        torch.testing.assert_close(run("rocmattn"), run("sdpa"))
    assert not ops_run()


@pytest.mark.parametrize("min_tokens", [5, 1000])
@torch.no_grad()
def test_t5_generates_as_with_sdpa(min_tokens):
    """With 5, Sage takes the encoder and the prompt, and the steps after it are declined."""
    transformers = pytest.importorskip("transformers")
    if not transformers.T5Model._supports_sdpa:
        pytest.skip("this version of transformers has no SDPA for T5")
    ids = torch.randint(3, 50, (2, 12), device=DEVICE)

    def logits(implementation):
        torch.manual_seed(0)
        config = transformers.T5Config(**SMALL, **T5)
        model = transformers.AutoModelForSeq2SeqLM.from_config(
            config, attn_implementation=implementation
        )
        model, cache, parts = model.to(DEVICE).eval(), None, []
        for part in ids.split([6, 1, 4, 1], 1):
            out = model(ids, decoder_input_ids=part, past_key_values=cache, use_cache=True)
            cache = out.past_key_values
            parts.append(out.logits)
        return torch.cat(parts, 1)

    with register_transformers(min_tokens=min_tokens, precision="full", backend="torch"):
        torch.testing.assert_close(logits("rocmattn"), logits("sdpa"), atol=1e-4, rtol=1e-4)
    assert bool(ops_run()) == (min_tokens == 5)


def in_a_checkpoint(function, x):
    return checkpoint(function, x.clone().requires_grad_(), use_reentrant=True)


# What makes an attention module's call go back to torch, given the module and its input.
DIFFUSERS_REASONS = {
    "cross-attention": lambda attend, x: attend(x, x[:, :77].flip(2)),
    "masked cross-attention": lambda attend, x: attend(
        x, x[:, :77], -x[:, :1, :1].expand(-1, 1, 77)
    ),
    "training": lambda attend, x: torch.enable_grad()(attend)(x),
    "a checkpoint": lambda attend, x: torch.enable_grad()(in_a_checkpoint)(attend, x),
    "float64": lambda attend, x: attend.double()(x.double()),
    "vmap": lambda attend, x: torch.vmap(attend)(x[None]),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("under_a_patch", [False, True])
@pytest.mark.parametrize("reason", DIFFUSERS_REASONS)
@torch.no_grad()
def test_diffusers(reason, under_a_patch):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.Transformer2DModel(2, 16, 32, cross_attention_dim=32).to(DEVICE).eval()
    block, x = model.transformer_blocks[0], randn(2, 300, 32, dtype=torch.float32)
    attention = block.attn1
    expected = DIFFUSERS_REASONS[reason](attention, x)
    patch = patch_sdpa(1000) if under_a_patch else contextlib.nullcontext()
    with patch, enable_diffusers(model) as handle:
        assert torch.equal(DIFFUSERS_REASONS[reason](attention, x), expected)
        assert handle.calls
    assert not ops_run()


# The node's fields, the number of keys, and the call's keywords.
COMFYUI_REASONS = {
    "only probed": ({"setting": None}, 200, {}),
    "full precision": ({}, 200, {"low_precision_attention": False}),
    "cross-attention": ({}, 77, {}),
    "min_tokens": ({"min_tokens": 201}, 200, {}),
    "a dense layer": ({"serves_dense": False}, 200, {"is_causal": True}),
    "training": ({}, 200, {}),
}


@pytest.mark.parametrize("is_chained", [False, True])
@pytest.mark.parametrize("has_heads", [False, True])
@pytest.mark.parametrize("reason", COMFYUI_REASONS)
def test_comfyuis_function_gets_the_same_arguments(reason, has_heads, is_chained):
    fields, keys, keywords = COMFYUI_REASONS[reason]
    q, k, v = qkv(1, 2, 200, 16) if has_heads else qkv(1, 200, 32)
    args = q.requires_grad_(reason == "training"), k[..., :keys, :], v[..., :keys, :], 2
    options = {OVERRIDE: lambda func, *args, **given: func(*args, **given)} if is_chained else {}
    keywords = {
        "mask": randn(1, 200, keys, dtype=torch.float16), "attn_precision": torch.float32,
        "skip_reshape": has_heads, "skip_output_reshape": has_heads, "scale": 0.3,
        "transformer_options": options, **keywords,
    }  # fmt: skip
    Patch(**{"model": Model(object()), "setting": SolAttention(), **fields}).put_on_top(options)
    override = functools.partial(options[OVERRIDE], lambda *args, **given: (args, given))
    positional, named = override(*args, **keywords)
    assert list(map(id, positional)) == list(map(id, args))
    assert named.keys() == keywords.keys() and all(named[key] is keywords[key] for key in named)
    assert not ops_run()
