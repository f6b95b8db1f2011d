"""Tiny random models of transformers', and their inputs."""

import pytest
import torch

from support import DEVICE

transformers = pytest.importorskip("transformers")

# Large weights make attention sharp, so that a wrong mask changes the output a lot.
SMALL = {
    "vocab_size": 50, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "initializer_range": 0.15, "pad_token_id": 0, "eos_token_id": None,
}  # fmt: skip
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
WINDOWED = GROUPED | {"sliding_window": 6}
# With YaRN, the logits of these large weights are such that no query would be quantised.
PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
MODELS = {
    "llama": GROUPED,
    "mistral": WINDOWED,
    "gemma2": WINDOWED | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 12},
    "gpt_oss": WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2} | PLAIN_ROPE,
    "modernbert": {"local_attention": 8, "bos_token_id": 1, "cls_token_id": 1, "sep_token_id": 2},
    "bert": {},
}


def build(kind, auto="AutoModelForCausalLM", implementation="rocmattn", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL, **options)
    model = getattr(transformers, auto).from_config(config, attn_implementation=implementation)
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(weight, mean=1.0)
    return model.to(DEVICE).eval()


def tiny(kind, implementation="rocmattn", **options):
    auto = "AutoModelForMaskedLM" if "bert" in kind else "AutoModelForCausalLM"
    return build(kind, auto, implementation, **MODELS[kind], **options)


def batch(padding):
    mask = torch.ones(2, 20, dtype=torch.int64, device=DEVICE)
    mask[1, {"none": slice(0), "left": slice(7), "right": slice(13, None)}[padding]] = 0
    return {"input_ids": torch.randint(3, 50, (2, 20), device=DEVICE), "attention_mask": mask}
