"""Pretrained DINOv2 on a photograph, compiled, with exact attention, Sage and Sol side by side.

Prints each one's error and time, and draws the features and the blocks that Sol chose.
"""

import argparse
import time
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from skimage import data, io
from torch import Tensor
from transformers import AutoModel

import torchattn_ops
from torchattn_ops.reference import relative_error

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="facebook/dinov2-small")
parser.add_argument("--image", help="an RGB photograph; the default is scikit-image's astronaut")
parser.add_argument("--size", type=int, default=784, help="the side in pixels, a multiple of 14")
parser.add_argument("--tau", type=float, nargs="+", default=[0.0, 1.0])
parser.add_argument("--precision", nargs="+", default=["int8", "int8_fp8"], help="for Sage")
parser.add_argument("--compile", default="inductor", help="torch.compile's backend, or 'off'")
parser.add_argument("--picture", default="dinov2.png")
args = parser.parse_args()
if args.size < 28 or args.size % 14:
    parser.error(f"--size must be a multiple of 14, at least 28, got {args.size}")

torch.set_grad_enabled(False)
device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
model = AutoModel.from_pretrained(args.model, attn_implementation="sdpa").to(device, dtype).eval()
photo = io.imread(args.image)[..., :3] if args.image else data.astronaut()
pixels = torch.tensor(photo).permute(2, 0, 1)[None] / 255
pixels = F.interpolate(pixels, (args.size, args.size), mode="bicubic", antialias=True)
mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
pixels = ((pixels - mean) / std).to(device, dtype)
if args.compile != "off":
    # Traced whole on torch 2.10, the model would pass a mask for each query, which Sol cannot take.
    for layer in model.encoder.layer:
        layer.compile(backend=args.compile, fullgraph=True)


def measure() -> tuple[Tensor, float]:
    """Return the output tokens and the seconds they took, after a first call that compiles."""
    model(pixels).last_hidden_state.cpu()
    torchattn_ops.reset_call_counts()
    start = time.perf_counter()
    tokens = model(pixels).last_hidden_state[0].cpu()
    return tokens.float(), time.perf_counter() - start


def chosen_blocks(tau: float) -> Tensor:
    """Return Sol's exact blocks in the middle layer, as [heads, query blocks, key blocks]."""
    found: list[Tensor] = []
    attention = model.encoder.layer[len(model.encoder.layer) // 2].attention
    hooks = [
        module.register_forward_hook(lambda _module, _args, out: found.append(out))
        for name, module in attention.named_modules()
        if name.rpartition(".")[2] in ("query", "key", "q_proj", "k_proj")
    ]
    with torch.compiler.set_stance("force_eager"):  # compiled layers would skip the new hooks
        model(pixels)
    for hook in hooks:
        hook.remove()
    heads = model.config.num_attention_heads
    q, k = (x.unflatten(-1, (heads, -1)) for x in found)
    indices = torchattn_ops.sol_blocks(q, k, tau=tau, **sink).indices[0].cpu()
    return (indices[..., None] == torch.arange(indices.shape[-1])).any(2)


# The class token gathers the whole image, so Sol keeps its block exact as a key and as a query.
sink = {"sink_start": 0, "sink_tokens": 1, "exact_sink_queries": True}
variants: dict[str, dict[str, Any]] = {f"Sage {p}": {"precision": p} for p in args.precision}
variants |= {f"Sol tau {tau:g}": {"sol": {"tau": tau, **sink}} for tau in args.tau}

exact, seconds = measure()
features = {"exact": exact}
print(f"{args.model}, {len(exact)} tokens, {device}, {dtype}")
print(f"{'attention':14} {'mean cosine':>11} {'class token':>11} {'L2 error':>9} {'ms':>8}  calls")
print(f"{'exact':14} {1:11.5f} {1:11.5f} {0:9.4f} {seconds * 1e3:8.1f}")
for name, options in variants.items():
    with torchattn_ops.patch_sdpa(min_tokens=0, strict=True, **options):
        features[name], seconds = measure()
    cosine = F.cosine_similarity(features[name], exact, dim=1)
    error = relative_error(features[name], exact)
    print(
        f"{name:14} {cosine.mean():11.5f} {cosine[0]:11.5f} {error:9.4f} {seconds * 1e3:8.1f}  "
        f"{dict(torchattn_ops.call_counts())}"
    )

# The top row shows the exact features' three main components as colours, the same in each panel.
centre, side = exact[1:].mean(0), args.size // 14
components = torch.linalg.svd(exact[1:] - centre, full_matrices=False).Vh[:3].T
spread = 4 * ((exact[1:] - centre) @ components).std(0)
figure = Figure(figsize=(3 * len(features), 6.4), layout="constrained")
top, bottom = figure.subplots(2, len(features))
bottom[0].imshow(photo)
bottom[0].set_title("photograph")
for column, (name, tokens) in enumerate(features.items()):
    colours = ((tokens[1:] - centre) @ components / spread + 0.5).clamp(0, 1)
    top[column].imshow(colours.view(side, side, 3))
    top[column].set_title(name)
    if name.startswith("Sol"):
        blocks = chosen_blocks(variants[name]["sol"]["tau"]).float()
        bottom[column].imshow(blocks.mean(0), cmap="Greys", vmin=0, vmax=1)
        bottom[column].set_title(f"middle layer: {blocks.mean():.0%} of blocks exact")
    elif column:
        distance = 1 - F.cosine_similarity(tokens[1:], exact[1:], dim=1)
        bottom[column].imshow(distance.view(side, side), cmap="magma", vmin=0)
        bottom[column].set_title(f"1 - cosine, up to {distance.max():.1e}")
    top[column].axis("off")
    bottom[column].axis("off")
figure.savefig(args.picture)
print(f"wrote {args.picture}")
