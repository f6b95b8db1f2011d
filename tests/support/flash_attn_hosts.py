"""A program for the flash_attn stand-in: transformers and diffusers each run it, beside SDPA.

It needs a process of its own, since both decide once whether flash_attn is installed.
"""

import torch
from transformers.utils import import_utils

import torchattn_ops
from support import DEVICE, tiny_models
from support.hosts import ops_run
from support.tiny_transformers import batch, build
from torchattn_ops.core.accuracy import relative_error

if DEVICE.type == "cpu":  # transformers refuses flash attention without a GPU
    import_utils.is_torch_cuda_available = lambda: True
    assert import_utils.is_flash_attn_2_available()


def compare(title, run, flash, exact, ops):
    expected = run(exact)
    torchattn_ops.reset_call_counts()
    error = relative_error(run(flash), expected)
    assert set(ops_run()) == ops, ops_run()
    assert error < 0.01, (title, error)
    print(f"{title} matches: error {error:.1e}, {dict(torchattn_ops.call_counts())}")


def generate(model, inputs):
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options["prefix_allowed_tokens_fn"] = lambda row, ids: [len(ids)]  # the same in both runs
    return torch.stack(model.generate(**inputs, max_new_tokens=3, **options).logits)


def train(model, inputs):
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    loss = model.train()(**inputs, labels=labels).loss
    return torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))])


# Gemma 2 has grouped heads, a window in every other layer, and a softcap, which SDPA would drop.
GEMMA = {
    "num_key_value_heads": 2, "head_dim": 16, "sliding_window": 6, "attn_logit_softcapping": 1.0,
    "query_pre_attn_scalar": 9, "dtype": torch.float16,
}  # fmt: skip
models = [build("gemma2", implementation=name, **GEMMA) for name in ("flash_attention_2", "eager")]
for title, function, padding, ops in [
    ("generation", generate, "none", {"sage", "paged_attention"}),
    ("padded generation", generate, "left", {"sage_varlen", "paged_attention"}),
    ("training", train, "none", {"sage", "sage_backward"}),
    ("padded training", train, "right", {"sage_varlen", "sage_varlen_backward"}),
]:
    inputs = batch(padding)
    compare(title, lambda model: function(model, inputs), *models, ops)  # noqa: B023

wan = tiny_models.wan()


def denoise(backend):
    wan.model.set_attention_backend(backend)
    with torch.no_grad(), torch.autocast(DEVICE.type, torch.float16):
        return tiny_models.run(wan)


compare("diffusers' flash", denoise, "flash", "native", {"sage"})
compare("diffusers' flash_varlen", denoise, "flash_varlen", "native", {"sage_varlen"})
