"""A DeepSeek-V4 decode loop over FP8 pages, in one CUDA graph where there is a GPU.

Each step writes its latent into a ring of the latest 128, and every fourth step appends one
compressed row. All shapes are fixed; the ops read the slots and live lengths on the device. Random
queries and latents stand for the model, a mean for its compressor, and their first channels for the
indexer's projections.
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
parser.add_argument("--dim", type=int, default=512, help="any other than 512 has bf16 pages")
parser.add_argument("--topk", type=int, default=512, help="the compressed rows that a query reads")
parser.add_argument("--page-size", type=int, default=64)
args = parser.parse_args()
if min(vars(args).values()) < 1:
    parser.error("every size must be at least 1")

WINDOW, RATIO, INDEXER_DIM = 128, 4, min(args.dim, 64)
torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
capacity = max(args.steps // RATIO + 1, args.topk)


class Cache:
    """A pool of pages, assigned to the requests in any order, as in an inference engine."""

    def __init__(self, rows: int) -> None:
        each = -(-rows // args.page_size)
        row, dtype = (584, torch.uint8) if args.dim == 512 else (args.dim, torch.bfloat16)
        self.pages = torch.zeros(args.batch * each, args.page_size, row, dtype=dtype)
        self.table = torch.randperm(args.batch * each).view(args.batch, each)

    def slots(self, rows: Tensor) -> Tensor:
        """Turn each request's row numbers [batch or 1, n] into the pool's slots, [batch, 1, n]."""
        page = self.table.gather(1, (rows // args.page_size).expand(args.batch, -1))
        return (page * args.page_size + rows % args.page_size)[:, None].int()

    def write(self, row: Tensor, values: Tensor) -> None:
        slots = self.slots(row[None])[:, 0]
        if self.pages.dtype == torch.uint8:
            torchattn_ops.write_fp8_pages(self.pages, values, slots)
        else:
            self.pages.flatten(0, 1)[slots] = values


window, compressed = Cache(WINDOW), Cache(capacity)
ring = window.slots(torch.arange(WINDOW)[None])
latest = torch.zeros(args.batch, RATIO, args.dim, dtype=torch.bfloat16)
indexer_keys = torch.zeros(args.batch, capacity, INDEXER_DIM, dtype=torch.bfloat16)
indexer_table = torch.arange(args.batch)[:, None]  # a request's keys are one page
sink, indexer_weights = torch.randn(args.heads), torch.rand(args.batch, args.heads)

# A graph reads its inputs from these tensors, so the loop refills them in place.
q = torch.zeros(args.batch, 1, args.heads, args.dim, dtype=torch.bfloat16)
latent = torch.zeros(args.batch, 1, args.dim, dtype=torch.bfloat16)
position = torch.zeros(1, dtype=torch.int32)


def decode() -> tuple[Tensor, dict]:
    """Cache the latent at `position` and attend. Returns the output and the op's arguments."""
    at = position.long()
    window.write(at % WINDOW, latent)
    mean = latest.index_copy_(1, at % RATIO, latent).mean(1, keepdim=True)
    compressed.write(at // RATIO, mean)  # it is live from the group's last write on
    indexer_keys.index_copy_(1, at // RATIO, mean[..., :INDEXER_DIM])

    finished = ((position + 1) // RATIO).expand(args.batch)
    scored = q[:, 0, :, :INDEXER_DIM], indexer_keys, indexer_weights, None, finished
    chosen = torchattn_ops.dsv4_indexer(*scored, block_table=indexer_table, topk=args.topk)
    call = {
        "q": q,
        "attn_sink": sink,
        "window_pool": window.pages,
        "topk_idxs": ring,
        "n_window": WINDOW,
        "window_counts": (position + 1).clamp_max(WINDOW).expand(args.batch, 1),
        "cmp_pool": compressed.pages,
        "cmp_idxs": compressed.slots(chosen.long().clamp_min(0)),  # the -1s are past the count
        "cmp_counts": finished.clamp_max(args.topk)[:, None],
    }
    return torchattn_ops.sparse_dsv4(**call), call


out, call = decode()  # builds the kernels before the capture
graph = torch.cuda.CUDAGraph() if q.is_cuda else None
if graph is not None:
    with torch.cuda.graph(graph):
        out, call = decode()
print(f"pages {list(window.pages.shape)} and {list(compressed.pages.shape)}, {window.pages.dtype}")
print("one CUDA graph, replayed" if graph else "no GPU, so no CUDA graph")

# What the caches would hold without FP8, to show what it costs.
plain_window, plain_compressed = (
    torch.zeros(*cache.pages.shape[:2], args.dim, dtype=torch.bfloat16).flatten(0, 1)
    for cache in (window, compressed)
)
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
    plain_window[ring[:, 0, step % WINDOW]] = latent[:, 0]
    plain_compressed[compressed.slots(torch.tensor([[step // RATIO]])).flatten()] = latest.mean(1)
    if step % max(1, args.steps // 6) == 0 or step == args.steps - 1:
        error, against_bf16 = (
            reference.relative_error(out, reference.sparse_dsv4(**call | pools))
            for pools in ({}, {"window_pool": plain_window, "cmp_pool": plain_compressed})
        )
        worst = max(worst, error)
        rows = [int(call[name][0]) for name in ("window_counts", "cmp_counts")]
        print(
            f"step {step:5}: {rows[0]:3} window + {rows[1]:3} compressed rows, error against "
            f"float64 {error:.4f}, and {against_bf16:.4f} with bf16 caches"
        )
print(f"worst error {worst:.4f}, {seconds / args.steps * 1e6:.0f} us a step with the cache update")
print(f"calls {dict(torchattn_ops.call_counts())}")
