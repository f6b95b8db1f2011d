"""Distil pretrained DINOv2 to SLA: teach a sparse copy to give the dense model's features.

Prints the sparse model's error on photographs that it has not trained on, before and after.
"""

import argparse
import copy
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from skimage import color, data, io, util
from torch import Tensor
from transformers import AutoModel

import torchattn_ops

SAMPLES = (
    "astronaut", "chelsea", "camera", "coffee", "rocket", "coins", "immunohistochemistry", "brick",
    "hubble_deep_field", "retina", "grass", "clock", "page", "gravel", "cell", "moon",
)  # fmt: skip

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="facebook/dinov2-small", help="or a folder")
parser.add_argument("--images", type=Path, nargs="+", help="the default is scikit-image's samples")
parser.add_argument("--held-out", type=int, default=3, help="this many, the first, only measure")
parser.add_argument("--size", type=int, default=896, help="the side in pixels, a multiple of 14")
parser.add_argument("--keep", type=float, default=0.15, help="the share of the key blocks")
parser.add_argument("--precision", default="full", help="of the sparse forward")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--learning-rate", type=float, default=5e-6)
parser.add_argument("--save", type=Path, help="a folder for the distilled model")
args = parser.parse_args()
if args.size < 28 or args.size % 14:
    parser.error(f"--size must be a multiple of 14, at least 28, got {args.size}")
if not 0 < args.held_out < len(args.images or SAMPLES):
    parser.error("--held-out must be at least 1, and leave one of --images to train on")
if min(args.steps, args.batch) < 1:
    parser.error("--steps and --batch must be at least 1")

device = "cuda" if torch.cuda.is_available() else "cpu"
mixed_precision = torch.autocast(device, torch.bfloat16, enabled=device == "cuda")
sla = {"keep": args.keep, "neighbours": False, "summaries": False}


def load(source: Path | str) -> Tensor:
    """Read a file or a sample as [1, 3, height, width], normalised as DINOv2 expects."""
    image = io.imread(source) if isinstance(source, Path) else getattr(data, source)()
    image = util.img_as_float32(color.gray2rgb(image) if image.ndim == 2 else image[..., :3])
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    return ((torch.tensor(image) - mean) / std).permute(2, 0, 1)[None].to(device)


def resized(image: Tensor) -> Tensor:
    return F.interpolate(image, (args.size, args.size), mode="bicubic", antialias=True)


def augmented(image: Tensor) -> Tensor:
    """Take a random square, perhaps mirrored, with the colours in a random order."""
    side = int(min(image.shape[2:]) * (0.5 + torch.rand(()) / 2))
    top, left = (int(torch.randint(size - side + 1, ())) for size in image.shape[2:])
    square = image[:, torch.randperm(3), top : top + side, left : left + side]
    return resized(square.flip(3) if torch.rand(()) < 0.5 else square)


def both_features(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sparse student's tokens and the dense teacher's."""
    with mixed_precision:
        with torch.no_grad():
            dense = teacher(pixels).last_hidden_state
        # train=True lets the sparsity apply where gradients are needed too.
        options = {"precision": args.precision, "min_tokens": 0, "strict": True}
        with torchattn_ops.patch_sdpa(sol=sla, train=True, **options):
            return student(pixels).last_hidden_state.float(), dense.float()


@torch.no_grad()
def report(name: str) -> None:
    pairs = [both_features(resized(image)) for image in held_out]
    errors = torch.stack([(sparse - dense).norm() / dense.norm() for sparse, dense in pairs])
    cosine = torch.stack([F.cosine_similarity(*pair, dim=2).mean() for pair in pairs]).mean()
    each = " ".join(f"{error:.4f}" for error in errors)
    print(f"{name}: held-out L2 error {errors.mean():.4f}, cosine {cosine:.4f}; by image {each}")


torch.manual_seed(0)
images = [load(source) for source in args.images or SAMPLES]
held_out, training = images[: args.held_out], images[args.held_out :]
teacher = AutoModel.from_pretrained(args.model, dtype=torch.float32, attn_implementation="sdpa")
student = copy.deepcopy(teacher.to(device).eval())
optimiser = torch.optim.AdamW(student.parameters(), lr=args.learning_rate, weight_decay=0)
warm_up = max(1, args.steps // 10)
schedule = torch.optim.lr_scheduler.LambdaLR(
    optimiser, lambda step: min((step + 1) / warm_up, 1) * (1 - step / args.steps)
)

print(f"{args.model}, {(args.size // 14) ** 2 + 1} tokens, keep {args.keep:g}, {device}")
report("before")
torchattn_ops.reset_call_counts()
start = time.perf_counter()
for step, chosen in enumerate(torch.randint(len(training), (args.steps, args.batch)), 1):
    loss = F.mse_loss(*both_features(torch.cat([augmented(training[i]) for i in chosen])))
    loss.backward()
    torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
    optimiser.step()
    optimiser.zero_grad()
    schedule.step()
    if step % warm_up == 0:
        print(f"  step {step}: loss {loss.item():.4f}")
print(f"trained: {time.perf_counter() - start:.0f} s, calls {dict(torchattn_ops.call_counts())}")
report("after")
if args.save:
    student.save_pretrained(args.save)
