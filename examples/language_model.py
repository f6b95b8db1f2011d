"""A pretrained language model generates text through Sage, and its perplexity barely moves."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchattn_ops
from torchattn_ops.integrations import register_transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--prompt", nargs="+", default=["The capital of France is", "Gravity is"])
parser.add_argument("--new-tokens", type=int, default=24)
parser.add_argument("--text", type=Path, help="a text file; the default is from Python's manual")
parser.add_argument("--tokens", type=int, default=1024, help="how much of the text to score")
parser.add_argument("--precision", nargs="+", default=["int8", "int8_fp8"])
args = parser.parse_args()

torch.set_grad_enabled(False)
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
prompts = tokenizer(args.prompt, padding=True, return_tensors="pt").to(device)
text = args.text.read_text(encoding="utf-8-sig") if args.text else topics["execmodel"]
ids = tokenizer(text, truncation=True, max_length=args.tokens, return_tensors="pt").input_ids
ids = ids.to(device)


def report(name: str, baseline: float | None = None) -> float:
    """Print the perplexity and a greedy continuation of each prompt."""
    torchattn_ops.reset_call_counts()
    perplexity = model(ids, labels=ids).loss.exp().item()
    change = "" if baseline is None else f" ({perplexity / baseline - 1:+.3%})"
    print(f"{name}: perplexity {perplexity:.4f}{change}, calls {dict(torchattn_ops.call_counts())}")
    generated = model.generate(
        **prompts, max_new_tokens=args.new_tokens, do_sample=False,
        pad_token_id=tokenizer.pad_token_id,
    )  # fmt: skip
    for line in tokenizer.batch_decode(generated, skip_special_tokens=True):
        print(f"    {line!r}")
    return perplexity


print(f"{args.model}, {model.config.num_hidden_layers} layers, {ids.shape[1]} tokens, {device}")
model.set_attn_implementation("sdpa")
exact = report("SDPA")
for precision in args.precision:
    with register_transformers(precision=precision, min_tokens=0):
        model.set_attn_implementation("rocmattn")  # from_pretrained takes attn_implementation= too
        report(f"Sage {precision}", exact)
