"""Fine-tune a pretrained language model with LoRA, on SDPA and then on Sage, from the same seed.

Prints how far Sage's loss ever is from SDPA's, at the same step.
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchattn_ops
from torchattn_ops.integrations import register_transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
parser.add_argument("--text", type=Path, help="a text file; the default is Python's manual")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--tokens", type=int, default=1024, help="in each sequence")
parser.add_argument("--rank", type=int, default=8)
parser.add_argument("--learning-rate", type=float, default=2e-4)
parser.add_argument("--precision", nargs="+", default=["full", "int8"], help="of Sage's forward")
parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="default: bfloat16 on a GPU")
parser.add_argument("--eager", action="store_true", help="also show the gap of eager attention")
parser.add_argument("--save", type=Path, help="a folder for the last run's adapter")
args = parser.parse_args()
if min(args.steps, args.batch, args.tokens - 1) < 1:
    parser.error("--steps and --batch must be at least 1, and --tokens at least 2")

device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = args.dtype or ("bfloat16" if device == "cuda" else "float32")
text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n".join(topics.values())
ids = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids
if ids.shape[1] < args.tokens:
    parser.error(f"--text has {ids.shape[1]} tokens, fewer than --tokens {args.tokens}")
passages = ids[0].unfold(0, args.tokens, 1).to(device)


def fine_tune(name: str, attention: str) -> Tensor:
    """Train a new adapter, and return the loss of each step."""
    base = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=dtype, attn_implementation=attention
    )
    torch.manual_seed(0)
    lora = LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear")
    model = get_peft_model(base, lora).to(device).train()
    adapter = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(adapter, lr=args.learning_rate)

    torchattn_ops.reset_call_counts()
    start, losses = time.perf_counter(), []
    for chosen in torch.randint(len(passages), (args.steps, args.batch)):
        batch = passages[chosen]
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(adapter, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())

    curve = torch.tensor(losses)
    tenths = " ".join(f"{part.mean():.3f}" for part in curve.chunk(10))
    print(f"{name} loss: {tenths} ({time.perf_counter() - start:.0f} s)")
    if args.save:
        model.save_pretrained(args.save)
    return curve


def compare(name: str, attention: str) -> None:
    gaps = (fine_tune(name, attention) / exact - 1).abs()
    calls = dict(torchattn_ops.call_counts())
    print(f"{name} gap: largest {gaps.max():.3%}, mean {gaps.mean():.3%}, calls {calls}")


print(f"{args.model}, {args.steps} steps of {args.batch} x {args.tokens} tokens, {device}, {dtype}")
exact = fine_tune("SDPA", "sdpa")
if args.eager:  # how far rounding alone takes two exact runs apart
    compare("eager", "eager")
for precision in args.precision:
    # Without train=True training is exact, and stays with torch where that has a fused kernel.
    with register_transformers(precision=precision, train=True, min_tokens=0):
        compare(f"Sage {precision}", "rocmattn")
