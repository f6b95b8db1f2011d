"""Seeded calls of SDPA in every form that torch takes, and some that it refuses."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from support import DEVICE

NUMBERS = [float, float, np.float64, np.float32, torch.tensor]
AFTERWARDS = {
    "nothing": lambda out: out,
    "in place": lambda out: out.unsqueeze_(0),
    "fixes D": lambda out: F.linear(out, out.new_ones(16).diag()),
}


class Case(NamedTuple):
    tensors: tuple[torch.Tensor, ...]  # q, k, v and perhaps a mask
    options: dict[str, Any]
    afterwards: str
    only_math: bool

    def module(self):
        options, afterwards = self.options, AFTERWARDS[self.afterwards]

        class Attend(torch.nn.Module):
            def forward(self, q, k, v):
                return afterwards(F.scaled_dot_product_attention(q, k, v, **options))

        class Masked(torch.nn.Module):
            def forward(self, q, k, v, mask):
                return afterwards(F.scaled_dot_product_attention(q, k, v, mask, **options))

        return Attend() if len(self.tensors) == 3 else Masked()

    def kernels(self):
        return sdpa_kernel(SDPBackend.MATH) if self.only_math else contextlib.nullcontext()

    def __repr__(self):
        tensors = [(tuple(x.shape), x.stride(), x.dtype) for x in self.tensors]
        return f"{tensors} {self.options} then {self.afterwards}, only_math={self.only_math}"


def _laid_out(rng, shape, dtype):
    way = rng.choice(["dense", "dense", "tokens first", "tokens first", "fused", "any", "expanded"])
    order = list(range(len(shape)))
    if way == "any":
        rng.shuffle(order)
    elif way in ("tokens first", "fused") and len(shape) > 2:
        order[-3], order[-2] = order[-2], order[-3]
    stored = [shape[dim] for dim in order]
    stored[-1] *= 3 if way == "fused" else 1
    if way == "expanded" and len(shape) > 2:
        stored[rng.randrange(len(shape) - 2)] = 1
    x = torch.randn(stored).to(DEVICE, dtype)[..., : shape[order[-1]]]
    return x.permute([order.index(dim) for dim in range(len(shape))]).expand(shape)


def draw(rng, *, misfits=0.1, numbers=NUMBERS, scale=1):
    """A share `misfits` is spoilt in one argument. A seed gives one form at any `scale`."""
    leading = rng.choice([[], [4], [3, 4], [3, 4], [3, 4], [1, 4], [2, 3, 4]])
    queries = rng.choice([8, 24]) * scale
    keys = rng.choice([queries, 40 * scale])
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16])
    options, kv_leading = {}, list(leading)
    if leading and rng.random() < 0.25:
        kv_leading[-1], options["enable_gqa"] = 2, True
    elif leading and rng.random() < 0.2:
        kv_leading[rng.randrange(len(leading))] = 1
    afterwards = rng.choice(list(AFTERWARDS))
    dim_v = 16 if afterwards == "fixes D" else rng.choice([16, 16, 16, 32])
    shapes = [*leading, queries, 16], [*kv_leading, keys, 16], [*kv_leading, keys, dim_v]
    tensors = [_laid_out(rng, shape, dtype) for shape in shapes]
    if rng.random() < 0.4:
        shape = [rng.choice([size, 1]) for size in (*leading, queries)]
        mask = torch.randn(*shape[rng.randrange(len(shape)) :], keys).to(DEVICE, dtype)
        tensors.append(mask if rng.random() < 0.5 else (mask > 0).index_fill_(-1, _first(), True))
    elif rng.random() < 0.3:
        options["is_causal"] = True
    if rng.random() < 0.6:
        options["scale"] = rng.choice(numbers)(0.125)
    if rng.random() < 0.2:
        options["dropout_p"] = rng.choice(numbers)(0.0)
    if rng.random() < misfits:
        fault = rng.choice(["dtype", "dim", "mask", "scale", "flag"])
        if fault == "dtype":
            tensors[1] = tensors[1].half()
        elif fault == "dim":
            tensors[1] = tensors[1][..., :8]
        elif fault == "mask":
            tensors[3:] = [torch.ones(queries, keys, dtype=torch.int32, device=DEVICE)]
        elif fault == "scale":
            options["scale"] = rng.choice(["0.1", torch.ones(2), np.ones(1), 1j])
        else:
            options["is_causal"] = rng.choice([1, np.True_, torch.tensor(True)])
    return Case(tuple(tensors), options, afterwards, rng.random() < 0.2)


def _first():
    return torch.zeros(1, dtype=torch.int64, device=DEVICE)
