"""Inputs of the indexer, with keys in each of its formats."""

import torch

from support import DEVICE

FP8 = {"ocp": torch.float8_e4m3fn, "fnuz": torch.float8_e4m3fnuz}


def indexer_inputs(m=6, n=150, h=4, d=32, dtype=torch.bfloat16, keys_dtype=None):
    """[q, keys, weights, starts, ends], with ranges of every length."""
    q, keys = torch.randn(m, h, d).to(dtype), torch.randn(n, d).to(keys_dtype or dtype)
    starts, ends = torch.randint(n // 3 + 1, (m,)), torch.linspace(0, n, m).flip(0).int()
    return [x.to(DEVICE) for x in (q, keys, torch.randn(m, h), starts.int(), ends)]


def page_table(sequences, pages):
    """A table in which each sequence has all the pages, in an order of its own."""
    return torch.rand(sequences, pages).argsort().int().to(DEVICE)


def fp8_key_pages(values, scales, shuffled=False):
    """Pack FP8 `values` [pages, page_size, d] and fp32 `scales` as the engines do."""
    pages, size, dim = values.shape
    values = values.view(torch.uint8)
    if shuffled:
        values = values.view(pages, size // 16, 16, dim // 16, 16).transpose(2, 3)
    return torch.cat([values.flatten(1), scales.view(torch.uint8)], 1).view(pages, size, dim + 4)


def mxfp4_keys(*shape):
    """Random MXFP4 rows for keys of this shape."""
    *outer, dim = shape
    parts = torch.randint(256, (*outer, dim // 2)), torch.randint(123, 129, (*outer, dim // 32))
    return torch.cat(parts, -1).to(DEVICE, torch.uint8)
