"""One step of MiniMax-H3's or HunyuanVideo's transformer in diffusers, with SDPA, Sage and Sol.

These attend to text and video jointly. The weights are random, so this shows times and routes, and
makes no video. `--size real` has the real width, with fewer layers, and wants a GPU.
"""

import argparse
import contextlib
import statistics
import time
from typing import Any

import diffusers
import torch

import torchattn_ops
from torchattn_ops.integrations import enable_diffusers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=("h3", "hunyuan"))
parser.add_argument("--size", choices=("tiny", "real"), default="tiny")
parser.add_argument("--layers", type=int, default=3)
parser.add_argument("--turns", type=int, default=5)
parser.add_argument("--probe", action="store_true", help="measure each layer's attention too")
args = parser.parse_args()
is_real = args.size == "real"
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
torch.manual_seed(0)
torch.set_grad_enabled(False)


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=dtype)


def h3() -> tuple[Any, dict[str, Any]]:
    """Build the model and its inputs for 5 seconds at 1344 x 768, with a keyframe."""
    from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3PrepareLayoutStep

    small = {"num_attention_heads": 2, "hidden_size": 64, "ffn_dim": 64, "time_embed_dim": 64}
    with torch.device(device):
        model = diffusers.MiniMaxH3Transformer3DModel(
            num_layers=args.layers, **({} if is_real else small)
        )
    latents = (37, 48, 84) if is_real else (5, 16, 16)
    layout = MiniMaxH3PrepareLayoutStep.build_packed_sequence(
        torch.ones(300), *latents, 207, (1, 2, 2), 2, 2, 0, ("first",)
    )
    names = "position_ids", "token_tags", "video_indices", "audio_indices", "text_indices"
    inputs = {name: part.to(device) for name, part in zip(names, layout, strict=False)}
    return model, inputs | {
        "hidden_states": noise(1, len(inputs["video_indices"]), 96),
        "audio_hidden_states": noise(1, 414, 32),
        "encoder_hidden_states": noise(1, 300, 5120),
        "timestep": torch.tensor([0.5], device=device),
        "timestep_indices": torch.zeros_like(inputs["token_tags"]),
    }


def hunyuan() -> tuple[Any, dict[str, Any]]:
    """Build the model and its inputs for 5 seconds at 960 x 544, with 60 of 256 text tokens."""
    with torch.device(device):
        model = diffusers.HunyuanVideoTransformer3DModel(
            num_attention_heads=24 if is_real else 2, num_layers=args.layers // 3,
            num_single_layers=args.layers - args.layers // 3, guidance_embeds=False,
        )  # fmt: skip
    return model, {
        "hidden_states": noise(1, 16, *((33, 68, 120) if is_real else (5, 16, 16))),
        "encoder_hidden_states": noise(1, 256, 4096),
        "encoder_attention_mask": (torch.arange(256, device=device) < 60)[None],
        "pooled_projections": noise(1, 768),
        "timestep": torch.tensor([500.0], device=device),
    }


model, inputs = h3() if args.model == "h3" else hunyuan()
torch.nn.Module.to(model.eval(), dtype)  # diffusers' own `to` warns of what a checkpoint needs
SETTINGS: dict[str, Any] = {
    "SDPA": None,
    "Sage": False,
    "Sol, tau 1.0": True,
    "Sol, keep 0.2 by content": {"keep": 0.2, "grouping": "content"},
}
times: dict[str, list[float]] = {name: [] for name in SETTINGS}
routes = {}
for _ in range(1 + args.turns):  # alternate the methods, as a GPU slows when it heats
    for name, sol in SETTINGS.items():
        torchattn_ops.reset_call_counts()
        with contextlib.nullcontext() if sol is None else enable_diffusers(model, sol) as handle:
            start = time.perf_counter()
            is_finite = bool(model(**inputs).sample.isfinite().all())  # waits for the device
            times[name].append((time.perf_counter() - start) * 1e3)
        assert is_finite
        routes[name] = dict(torchattn_ops.call_counts())

print(f"{type(model).__name__}, {args.layers} layers, {device}")
print(f"{'attention':25} {'ms a step':>10} {'speed-up':>9}  calls")
ms = {name: statistics.median(each[1:]) for name, each in times.items()}  # the first compiles
for name in SETTINGS:
    print(f"{name:25} {ms[name]:10.1f} {ms['SDPA'] / ms[name]:9.2f}  {routes[name]}")
print(handle)
if args.probe:
    with torchattn_ops.probe() as found:
        model(**inputs)
    print(found, found.recommend(), sep="\n")
