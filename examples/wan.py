"""diffusers' Wan transformer through a denoising loop, with SDPA, Sage and the Sol schedule.

By default the model is small and randomly initialised, so the run shows the mechanics and makes
no video. `--size 1.3b` has Wan 2.1's real shape and 32,760 tokens, and wants a GPU.
"""

import argparse
import contextlib
import dataclasses
import statistics
import time

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanTransformer3DModel
from torch import Tensor

import torchattn_ops
from torchattn_ops.integrations import enable_diffusers
from torchattn_ops.reference import relative_error

# Heads, layers, feed-forward width, text width, and the latents' frames, height and width.
SIZES = {
    "tiny": (1, 2, 64, 32, (5, 16, 16)),
    "small": (2, 4, 512, 64, (8, 32, 32)),
    "1.3b": (12, 30, 8960, 4096, (21, 60, 104)),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", choices=SIZES, default="small")
parser.add_argument("--checkpoint", help="such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers, or a folder")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--guidance", type=float, default=5.0, help="1 makes one call a step, not two")
parser.add_argument("--config", default='{"tau": 1.0, "dense_steps": 2, "dense_layers": [0]}')
parser.add_argument("--attention", nargs="+", choices=("sdpa", "sage", "sol"))
parser.add_argument("--compile", choices=("model", "blocks"), help="with fullgraph=True")
parser.add_argument("--compile-backend", default="inductor")
args = parser.parse_args()
schedule = torchattn_ops.SolAttention.from_config(args.config)
schedule = dataclasses.replace(schedule, num_steps=args.steps)
sparse_steps = [n for n in range(args.steps) if not schedule.why_step_is_dense(n, args.steps)]
if not sparse_steps:
    parser.error(f"--steps must exceed the {schedule.dense_steps} dense steps, or Sol never runs")

torch.manual_seed(0)
torch.set_grad_enabled(False)
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
heads, layers, ffn_dim, text_dim, video = SIZES[args.size]
if args.checkpoint:
    model = WanTransformer3DModel.from_pretrained(
        args.checkpoint, subfolder="transformer", torch_dtype=dtype
    ).to(device)
else:
    with torch.device(device):
        model = WanTransformer3DModel(
            num_attention_heads=heads, num_layers=layers, ffn_dim=ffn_dim, text_dim=text_dim
        ).eval()
    for module in model.modules():  # as from_pretrained does, keep the rest in fp32
        if isinstance(module, torch.nn.Linear | torch.nn.Conv3d | torch.nn.RMSNorm):
            module.to(dtype)
noise = torch.randn(1, model.config.in_channels, *video, device=device)
prompt, no_prompt = torch.randn(2, 1, 512, model.config.text_dim, device=device, dtype=dtype)
if args.compile:
    compile_in_place = model.compile if args.compile == "model" else model.compile_repeated_blocks
    compile_in_place(fullgraph=True, backend=args.compile_backend)


def denoise() -> tuple[Tensor, list[float]]:
    """An ordinary denoising loop: the final latents, and the seconds of each step."""
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0)
    scheduler.set_timesteps(args.steps, device=device)
    latents, seconds = noise, []
    for timestep in scheduler.timesteps:
        start = time.perf_counter()
        inputs = latents.to(dtype), timestep.expand(1)
        flow = model(*inputs, prompt).sample.float()
        if args.guidance != 1:
            flow = model(*inputs, no_prompt).sample.float().lerp(flow, args.guidance)
        latents = scheduler.step(flow, timestep, latents).prev_sample
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return latents, seconds


weights = args.checkpoint or "randomly initialised weights"
tokens = video[0] * video[1] * video[2] // 4
print(f"Wan, {weights}, a random prompt, {len(model.blocks)} layers, {tokens} tokens, {device}")
print(f"Times are the median of the {len(sparse_steps)} steps that may be sparse.")
print(f"{'attention':9} {'ms a step':>10} {'speed-up':>9} {'L2 error':>9}  calls")
first: tuple[Tensor, float] | None = None
for name in args.attention or ("sdpa", "sage", "sol"):
    torchattn_ops.reset_call_counts()
    sol = schedule if name == "sol" else False
    with contextlib.nullcontext() if name == "sdpa" else enable_diffusers(model, sol):
        latents, seconds = denoise()
    step = statistics.median(seconds[n] for n in sparse_steps)
    first = first or (latents, step)
    print(
        f"{name:9} {step * 1e3:10.1f} {first[1] / step:9.2f} "
        f"{relative_error(latents, first[0]):9.5f}  {dict(torchattn_ops.call_counts())}"
    )
