"""One call of each op, as a module, with inputs of any length."""

import torch

from support import DEVICE, bounds, dsv4_inputs, fp8_pages, randn
from support.indexer import fp8_key_pages, indexer_inputs, page_table

TRAINABLE = ["sage", "sage_with_lse", "sage_varlen", "sol", "block_sparse", "sage_varlen_with_lse"]
OPS = [
    "sage",
    "sage_with_lse",
    "sage_varlen",
    "sol",
    "sparse_dsv4",
    "block_sparse",
    "sol_blocks",
    "sparse_dsv4_with_lse",
    "sage_varlen_with_lse",
    "paged_attention",
    "paged_attention_with_lse",
    "dsv4_indexer",
    "dsv4_indexer_scores",
]


def sample(op, length=70):
    """The tensors for `Attention(op)`. Q is transposed, and K and V are not."""
    if op == "sparse_dsv4":
        return tuple(dsv4_inputs(b=2, m=length, h=4, d=96, n_window=5, topk=12)[:5])
    if op == "sparse_dsv4_with_lse":
        q, window, _, _, slots, _ = dsv4_inputs(b=2, m=length, h=2, d=512, topk=12)
        lists = slots[..., :5].contiguous(), slots[..., 5:].contiguous()
        return q, fp8_pages(window, page_size=4), *lists, slots[..., 0] // 8
    if op.startswith("dsv4_indexer"):  # the one with the scores has the engines' pages
        q, keys, weights, starts, ends = indexer_inputs(m=length, n=length)
        if op == "dsv4_indexer":
            return q, keys, weights, starts, ends
        pages = fp8_key_pages(randn(3, 8, 32).to(torch.float8_e4m3fn), randn(3, 8).float())
        return q, pages, weights, ends * 0 + 24, page_table(length, 3)
    if op.startswith("paged"):  # the one with the LSE has packed queries and a block table
        caches = (randn(2, 2, length, 96).transpose(1, 2) for _ in "kv")
        lengths = torch.randint(5, length, (2,), device=DEVICE)
        if op == "paged_attention":
            return randn(2, 4, 3, 96).transpose(1, 2), *caches, lengths
        table = torch.randint(2, (2, 2), device=DEVICE)
        return randn(length, 4, 96), *caches, lengths, table, randn(4), bounds(0, 1, length)
    if op.startswith("sage_varlen"):
        packing = (bounds(0, 9, length) for _ in range(2))
        return (*(randn(length, 2, 96) for _ in range(3)), *packing)
    q = randn(2, length, 4, 96).transpose(1, 2)
    tensors = (q, randn(2, 2, length, 96), randn(2, 2, length, 96))
    keys = torch.rand(2, 1, 1, length, device=DEVICE) > 0.2
    if op == "sol_blocks":
        return *tensors[:2], keys
    if op == "block_sparse":  # its queries stay as many, because its lists have a row for each 128
        indices = torch.randint(-1, 3, (1, 4, 1, 3), device=DEVICE)
        return q[:, :, :9].clone(), *tensors[1:], indices, indices[..., 0] + 1, keys
    mask = torch.rand(length, length, device=DEVICE) > 0.2
    return (*tensors, mask) if op == "sage_with_lse" else tensors


def dynamic_shapes(op, dim):
    """Where the length appears in `sample(op)`."""
    return {
        "sparse_dsv4": ({1: dim}, None, None, None, {1: dim}),
        "sparse_dsv4_with_lse": ({1: dim}, None, {1: dim}, {1: dim}, {1: dim}),
        "sage_varlen": ({0: dim}, {0: dim}, {0: dim}, None, None),
        "sage_varlen_with_lse": ({0: dim}, {0: dim}, {0: dim}, None, None),
        "paged_attention": (None, {1: dim}, {1: dim}, None),
        "paged_attention_with_lse": ({0: dim}, {1: dim}, {1: dim}, *[None] * 4),
        "dsv4_indexer": ({0: dim},) * 5,
        "dsv4_indexer_scores": ({0: dim}, None, {0: dim}, {0: dim}, {0: dim}),
        "sol_blocks": ({2: dim}, {2: dim}, {3: dim}),
        "block_sparse": (None, {2: dim}, {2: dim}, None, None, {3: dim}),
        "sage_with_lse": ({2: dim}, {2: dim}, {2: dim}, {0: dim, 1: dim}),
    }.get(op, ({2: dim}, {2: dim}, {2: dim}))


def arguments(op, tensors):
    """The op's positional and keyword arguments."""
    if op == "sparse_dsv4":
        return (*tensors, 5), {}
    if op == "sparse_dsv4_with_lse":
        q, pages, in_window, in_cmp, counts = tensors
        return (q, pages, pages, None, in_window, 5, None, None, in_cmp, counts), {}
    if op == "dsv4_indexer":
        return tensors, {"topk": 12}
    if op == "dsv4_indexer_scores":
        return (*tensors[:3], None, tensors[3], None, tensors[4]), {}
    if op.startswith("sage_varlen"):
        return (*tensors, tensors[0].shape[0], tensors[1].shape[0]), {"is_causal": True}
    if op.startswith("paged"):
        return tensors, {"window": [50, 0]}
    options = {
        "sol": {"sink_tokens": 3},
        "sol_blocks": {"keep": 0.3, "grouping": "content"},
        "block_sparse": {"block_size": [128, 64], "summaries": True},
    }
    return tensors, {"tensor_layout": "HND", **options.get(op, {})}


class Attention(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, tensors):
        args, kwargs = arguments(self.op, tensors)
        return getattr(torch.ops.rocmattn, self.op)(*args, **kwargs)
