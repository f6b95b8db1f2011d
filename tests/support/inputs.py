"""Inputs with a particular structure, which the tests of the ops share with those in gpu/."""

import math

import torch
import torch.nn.functional as F

from support import DEVICE, dsv4_inputs, qkv, randn


def structured(tokens, dim=32, rank=3, heads=1):
    """Tokens near a few dimensions, in no order, with values that follow the keys."""
    latent = randn(1, tokens, heads, rank, dtype=torch.float32)
    shared = randn(rank, dim, dtype=torch.float32) / 3
    maps = shared, shared, randn(rank, dim, dtype=torch.float32)
    return [(latent @ each + randn(1, tokens, heads, dim) / 10).bfloat16() for each in maps]


def direction(dim):
    return F.normalize(randn(dim, dtype=torch.float32), dim=0)


def offset(q, k, size=100):
    """Add one offset to all queries. The keys vary so little along it that many of them count."""
    u = direction(q.shape[-1])
    q += size * u
    k -= 0.9 * (k.float() @ u)[..., None] * u


def inputs_for(op):
    """The op's tensors for a batch of at least two samples, larger on a GPU."""
    if op == "sparse_dsv4":
        return dsv4_inputs(b=20, d=512) if DEVICE.type == "cuda" else dsv4_inputs()
    tokens = 3000 if DEVICE.type == "cuda" else 200
    return qkv(2, 1, tokens, 128) if op == "sage" else qkv(2, tokens, 1, 128)


def block_lists(*shape, blocks):
    """Random block lists: each row has distinct blocks, unsorted."""
    return torch.rand(*shape[:-1], blocks, device=DEVICE).topk(shape[-1]).indices


def varied(count):
    """Rows whose groups of channels differ in size, so that a wrong scale shows."""
    sizes = 2.0 ** torch.randint(-3, 2, (count, 8, 1), device=DEVICE)
    return (randn(count, 8, 64) * sizes).flatten(1).bfloat16()


def uneven(*shape, dtype=torch.bfloat16):
    """Each channel of each head has its own size, its own offset and a drift along the tokens."""
    size, offset, drift = torch.randn(3, *shape[:2], 1, shape[3])
    ramp = torch.linspace(-1, 1, shape[2])[:, None]
    return ((torch.randn(shape) + 3 * offset + 2 * drift * ramp) * 4**size).to(DEVICE, dtype)


def amid_nan(tokens, dim):
    buffer = torch.full(
        (1, 1, tokens + 200, dim + 16), math.nan, dtype=torch.bfloat16, device=DEVICE
    )
    return buffer[:, :, 3 : 3 + tokens, 8 : 8 + dim].copy_(randn(1, 1, tokens, dim))


def spread(values, dim, stride):
    """A copy with a huge stride. The gaps are never touched, so a CPU never commits them."""
    strides = list(values.stride())
    strides[dim] = stride
    size = 1 + sum((n - 1) * step for n, step in zip(values.shape, strides, strict=True))
    storage = torch.UntypedStorage(size * values.itemsize, device=DEVICE)
    return values.new_empty(0).set_(storage, 0, values.shape, strides).copy_(values)
