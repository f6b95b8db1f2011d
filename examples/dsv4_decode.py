"""A DeepSeek-V4 decode loop over a growing cache, in one CUDA graph where there is a GPU.

Each step writes its latent into a ring of the latest 128, and every fourth step appends one
compressed row. All shapes are fixed; the op reads the live length on the device. Random
queries and latents, a mean and a dot product stand for the model, its compressor and its indexer.
"""

import argparse
import time

import torch
from torch import Tensor

import torchattn_ops
from torchattn_ops import reference

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--batch", type=int, default=2)
parser.add_argument("--heads", type=int, default=64)
parser.add_argument("--dim", type=int, default=512)
parser.add_argument("--topk", type=int, default=512, help="the compressed rows that a query reads")
args = parser.parse_args()
if min(vars(args).values()) < 1:
    parser.error("every size must be at least 1")

WINDOW, RATIO = 128, 4
torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
capacity = max(args.steps // RATIO + 1, args.topk)
window = torch.zeros(args.batch, WINDOW, args.dim, dtype=torch.bfloat16)
compressed = torch.zeros(args.batch, capacity, args.dim, dtype=torch.bfloat16)
sink = torch.randn(args.heads)
request = torch.arange(args.batch)[:, None]

# A graph reads its inputs from these tensors, so the loop refills them in place.
q = torch.zeros(args.batch, 1, args.heads, args.dim, dtype=torch.bfloat16)
latent = torch.zeros(args.batch, 1, args.dim, dtype=torch.bfloat16)
position = torch.zeros(1, dtype=torch.int64)


def decode() -> tuple[Tensor, tuple]:
    """Cache the latent at `position` and attend. Returns the output and the op's arguments."""
    window.index_copy_(1, position % WINDOW, latent)
    latest = window[:, (position - torch.arange(RATIO)) % WINDOW]
    compressed.index_copy_(1, position // RATIO, latest.mean(1, keepdim=True))
    finished = (position + 1) // RATIO

    ring = torch.arange(WINDOW)
    window_slots = torch.where(ring <= position, request * WINDOW + ring, -1)
    scores = (q.mean(2) @ compressed.mT)[:, 0]
    scores = scores.masked_fill(torch.arange(capacity) >= finished, -torch.inf)
    best_slots = request * capacity + scores.topk(args.topk).indices  # the live ones come first
    slots = torch.cat([window_slots, best_slots], 1)[:, None].int()
    counts = finished.clamp_max(args.topk).expand(args.batch, 1).int()
    call = (q, window.flatten(0, 1), compressed.flatten(0, 1), sink, slots, WINDOW, None, counts)
    return torch.ops.rocmattn.sparse_dsv4(*call), call


out, call = decode()  # builds the kernels, which a capture must not do
graph = torch.cuda.CUDAGraph() if q.is_cuda else None
if graph is not None:
    with torch.cuda.graph(graph):
        out, call = decode()
print("one CUDA graph, replayed" if graph else "no GPU, so no CUDA graph")

seconds, worst = 0.0, 0.0
for step in range(args.steps):
    q.normal_(), latent.normal_(), position.fill_(step)
    start = time.perf_counter()
    if graph is not None:
        graph.replay()
        torch.cuda.synchronize()
    else:
        out, call = decode()
    seconds += time.perf_counter() - start
    if step % max(1, args.steps // 6) == 0 or step == args.steps - 1:
        error = reference.relative_error(out, reference.sparse_dsv4(*call))
        worst = max(worst, error)
        live = f"{min(step + 1, WINDOW):3} window + {int(call[-1][0]):3} compressed rows"
        print(f"step {step:5}: {live}, error against float64 {error:.4f}")
print(f"worst error {worst:.4f}, {seconds / args.steps * 1e6:.0f} us a step with the cache update")
print(f"calls {dict(torchattn_ops.call_counts())}")
