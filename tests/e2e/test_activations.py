"""Accuracy on what pretrained language models really pass to attention."""

import functools
from pydoc_data.topics import topics

import pytest
import torch
from support import DEVICE
from support.hosts import fetch

from torchattn_ops import reference
from torchattn_ops.reference import relative_error
from torchattn_ops.sdpa.patch import Binding

MODELS = ["EleutherAI/pythia-160m", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
LIMIT = {"int8": 0.04, "int8_int8": 0.04, "int8_fp8": 0.055}
ROW_LIMIT = 0.15  # the worst row gives most of its weight to a sink, whose value is tiny
# Triton's interpreter is too slow for every layer. Without promotion, these are the worst.
INTERPRETED = dict(zip(MODELS, [8, 3, 7], strict=True))


@functools.lru_cache(maxsize=1)
def layers(name):
    """The arguments of each layer's call, from the model in fp32."""
    path = fetch(name)
    from transformers import AutoModel, AutoTokenizer

    text = AutoTokenizer.from_pretrained(path)(topics["execmodel"], return_tensors="pt")
    model = AutoModel.from_pretrained(path, dtype=torch.float32, attn_implementation="sdpa")
    calls = []
    watching = Binding(interceptor=calls.append)
    try:
        with torch.no_grad():
            model(text.input_ids[:, :512])
    finally:
        watching.undo()
    assert len(calls) == model.config.num_hidden_layers
    return calls


@pytest.mark.parametrize("precision", LIMIT)
@pytest.mark.parametrize("name", MODELS)
def test_no_head_or_row_is_far_off(backend, name, precision):
    calls = layers(name)
    if backend.name == "triton" and DEVICE.type == "cpu":
        calls = [calls[INTERPRETED[name]]]
    errors, row_errors = [], []
    for call in calls:
        inputs = [x.to(DEVICE, torch.bfloat16) for x in call[:3]]
        options = {"is_causal": True, "scale": call.scale}
        out = backend("sage", *inputs, precision=precision, **options)
        expected = reference.sage(*inputs, **options)
        for head in zip(out.unbind(1), expected.unbind(1), strict=True):
            errors.append(relative_error(*head))
            row_errors.append(reference.row_error(*head))
    print(f"{name}, {backend.name}, {precision}: the worst head is {max(errors):.3f} off")
    assert max(errors) <= LIMIT[precision] and max(row_errors) <= ROW_LIMIT
