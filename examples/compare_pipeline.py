"""A diffusers pipeline with and without enable_diffusers, from one seed, side by side.

It runs the plain model, Sage, `sol=True` and your settings, and saves their pictures or frames in
columns, with their PSNR and times. A sparse run can give another picture that is just as good, and
then its PSNR is low, so look before you judge.
"""

import argparse
import contextlib
import json
import math
import textwrap
import time
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import Image, ImageDraw

import torchattn_ops
from torchattn_ops.integrations import enable_diffusers

LEAST_WIDTH, FONT_SIZE, GAP = 192, 14, 4  # in pixels

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers, or a folder")
parser.add_argument("--prompt")
parser.add_argument("--image", help="a file, for a pipeline that starts from a picture")
parser.add_argument("--steps", type=int)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--call", default="{}", help='more for the pipeline, as {"height": 480}')
parser.add_argument("--sol", action="append", default=[], help="a keep, JSON or a file; repeatable")
parser.add_argument("--min-tokens", type=int, help="0 takes even the calls that would not gain")
parser.add_argument("--pipeline", default="DiffusionPipeline", help="the class that loads it")
parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"))
parser.add_argument("--offload", action="store_true", help="keep idle models off the GPU")
parser.add_argument("--runs", type=int, default=2, help="of each; all but the last warm up")
parser.add_argument("--rows", type=int, default=4, help="the most pictures or frames to show")
parser.add_argument("--picture", type=Path, default=Path("comparison.png"))
args = parser.parse_args()

# A run can take many minutes, so find mistakes first.
if min(args.runs, args.rows) < 1:
    parser.error("--runs and --rows must be 1 or more")
if not args.picture.parent.is_dir() or args.picture.suffix.lower() != ".png":
    parser.error(f"--picture must be a .png file in a folder that exists, got {args.picture}")
if not hasattr(diffusers, args.pipeline):
    parser.error(f"--pipeline must be a class of diffusers, got {args.pipeline}")
try:
    options = {"output_type": "np", **json.loads(args.call)}
except (ValueError, TypeError):
    parser.error(f'--call must be a JSON object such as {{"height": 480}}, got {args.call}')
settings: dict[str, Any] = {"plain": None, "Sage": False, "sol=True": True}
for text in args.sol:
    try:
        is_keep = text.replace(".", "", 1).isdigit()
        setting = torchattn_ops.SolAttention.from_config({"keep": text} if is_keep else text)
        settings[f"sol={text}"] = float(text) if is_keep else setting
    except (torchattn_ops.ArgumentError, OSError) as error:
        parser.error(f"--sol must be a keep such as 0.2, a JSON setting or its file: {error}")

has_gpu = torch.cuda.is_available()
dtype = getattr(torch, args.dtype or ("bfloat16" if has_gpu else "float32"))
pipe = getattr(diffusers, args.pipeline).from_pretrained(args.model, torch_dtype=dtype)
if has_gpu and args.offload:
    pipe.enable_model_cpu_offload()
elif has_gpu:
    pipe.to("cuda")
image = args.image and diffusers.utils.load_image(args.image)
given = {"prompt": args.prompt, "image": image, "num_inference_steps": args.steps}
options.update({name: value for name, value in given.items() if value is not None})


def generate() -> tuple[np.ndarray, float]:
    """Run the pipeline: its pictures or frames as [n, height, width, channels], and the seconds."""
    torch.manual_seed(args.seed)  # for a pipeline that draws some noise without its generator
    start = time.perf_counter()
    output = pipe(generator=torch.Generator().manual_seed(args.seed), **options)[0]
    pictures = np.asarray(output, dtype=np.float32)  # on the CPU, so the GPU has finished
    return pictures.reshape(-1, *pictures.shape[-3:]), time.perf_counter() - start


def psnr(pictures: np.ndarray, exact: np.ndarray) -> float:
    error = np.square(pictures - exact).mean(dtype=np.float64)
    return -10 * math.log10(error) if error else math.inf


def side_by_side(columns: dict[str, np.ndarray]) -> Image.Image:
    """Lay out labelled columns of pictures at their own size, or enlarged if they are tiny."""
    count, height, width, _ = next(iter(columns.values())).shape
    zoom = math.ceil(LEAST_WIDTH / width)
    across, down = width * zoom + GAP, height * zoom + GAP
    wrap = textwrap.TextWrapper(int(across / (0.58 * FONT_SIZE))).wrap
    labels = [[part for line in label.splitlines() for part in wrap(line)] for label in columns]
    top = max(map(len, labels)) * (FONT_SIZE + GAP) + 2 * GAP
    sheet = Image.new("RGB", (len(columns) * across, top + count * down), "white")
    for column, (lines, pictures) in enumerate(zip(labels, columns.values(), strict=True)):
        corner = column * across + GAP, GAP
        ImageDraw.Draw(sheet).text(corner, "\n".join(lines), "black", font_size=FONT_SIZE)
        for row, picture in enumerate(diffusers.utils.numpy_to_pil(pictures.clip(0, 1))):
            large = picture.resize((width * zoom, height * zoom), Image.Resampling.NEAREST)
            sheet.paste(large, (column * across, top + row * down))
    return sheet


print(f"{type(pipe).__name__}, {dtype}, {torch.cuda.get_device_name() if has_gpu else 'CPU'}")
print("PSNR is against the first plain run. Times are of the last run, with encoders and decoders.")
exact, plain_seconds, columns = None, None, {}
for name, sol in settings.items():
    for _ in range(args.runs):
        torchattn_ops.reset_call_counts()
        handle = None if sol is None else enable_diffusers(pipe, sol, min_tokens=args.min_tokens)
        with handle or contextlib.nullcontext():
            pictures, seconds = generate()
        exact = pictures if exact is None else exact
    plain_seconds = plain_seconds or seconds
    figures = f"{psnr(pictures, exact):.1f} dB, {seconds:.2f} s, {plain_seconds / seconds:.2f}x"
    print(f"\n{name}: {figures}  {dict(torchattn_ops.call_counts())}")
    if handle is not None:
        print(handle)
    shown = np.linspace(0, len(pictures) - 1, min(args.rows, len(pictures))).round().astype(int)
    columns[f"{figures}\n{name}"] = pictures[shown]
    side_by_side(columns).save(args.picture)  # now, in case a later run fails
print(f"\nSaved {args.picture}")
