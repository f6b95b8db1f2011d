"""V4.1's pools and ragged lists, for the tests of `sparse_dsv4`."""

import math

import torch

from support import DEVICE, randn
from torchattn_ops.ops.dsv4.torch_rows import write_rows
from torchattn_ops.reference import pool_rows


def varied_rows(count):
    """Rows in which every 16 channels have their own size, so that a wrong scale shows."""
    sizes = 2.0 ** torch.randint(-3, 2, (count, 32, 1), device=DEVICE)
    return (randn(count, 32, 16) * sizes).flatten(1).bfloat16()


def packed(rows, *shape, padding=0, offset=0, fp8_format="ocp", interleaved=True):
    """The rows in a pool of shape [-1, *shape], whose pages or rows are `padding` bytes apart."""
    size = math.prod(shape)
    count = len(rows) * shape[-1] // size
    storage = torch.full([offset + count * (size + padding)], 255, dtype=torch.uint8, device=DEVICE)
    pool = storage[offset:].view(count, -1)[:, :size].unflatten(1, shape)
    write_rows(pool, rows, torch.arange(len(rows), device=DEVICE), fp8_format, interleaved)
    return pool


def unpacked(pool, fp8_format="ocp", interleaved=True):
    slots = torch.arange(math.prod(pool.shape[:-1]), device=DEVICE)
    return pool_rows(pool, slots, fp8_format, interleaved)


def ragged(lengths, dtype=torch.int32):
    """Slots, some out of range on either side, and their offsets. Neither starts at the edge."""
    indptr = torch.tensor([3, *lengths]).cumsum(0)
    slots = torch.randint(-5, 55, (int(indptr[-1]) + 5,))
    return slots.to(DEVICE, dtype), indptr.to(DEVICE, dtype)
