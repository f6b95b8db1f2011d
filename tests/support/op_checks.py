"""Checks of several calls, which the tests of the ops share with those in gpu/."""

import math

import torch

import torchattn_ops
from support import DEVICE, assert_close, dsv4_inputs, fp8_pages, qkv, randn
from support.inputs import varied
from support.rows import unpacked
from torchattn_ops import reference

ON_GPU = DEVICE.type == "cuda"
LENGTH = 1111 if ON_GPU else 200


def check_every_op(backend, precision, masks_sol=True):
    """Compare each op's main forms with float64."""
    q, k, v = qkv(1, 1, LENGTH, 128)
    for options in ({}, {"is_causal": True}, {"attn_mask": randn(LENGTH, LENGTH) > 0}):
        backend.check("sage", q, k, v, precision=precision, **options)
    backend.check("sol", q, k, v, precision=precision, tensor_layout="HND")
    options = {"tensor_layout": "HND", "keep": 0.3, "grouping": "content"}
    if masks_sol and (ON_GPU or precision == "int8"):
        backend.check("sol", q, k, v, randn(1, 1, 1, LENGTH) > -1, precision=precision, **options)
    indices = torch.randint(-1, 4, (1, 1, -(-LENGTH // 64), 5), device=DEVICE)
    backend.check("block_sparse", q, k, v, indices, precision=precision)
    if precision == "full":
        for b in (1, 400 if ON_GPU else 5):
            backend.check("sparse_dsv4", *dsv4_inputs(b=b, h=64, d=512))


class Step(torch.nn.Module):
    def __init__(self, backend="auto"):
        super().__init__()
        self.backend = backend

    def forward(self, q, pages, row, position):
        torchattn_ops.write_fp8_pages(pages, row, position, backend=self.backend)
        slots = torch.arange(8, device=q.device).expand(len(q), 1, 8)
        counts = (position + 1).expand(len(q), 1)
        return torchattn_ops.sparse_dsv4(
            q, pages, pages, None, slots, 8, window_counts=counts, backend=self.backend
        )


def decode(prepare):
    """Check three DSV4 decode steps, run by the function that `prepare` makes from the inputs."""
    rows, pages = varied(4), fp8_pages(torch.full((8, 512), math.nan), page_size=2, padding=16)
    q, row, position = randn(3, 1, 4, 512), rows[:1].clone(), torch.zeros(1, device=DEVICE).int()
    step = prepare(q, pages, row, position)
    for at in range(3):
        row.copy_(rows[at]), position.fill_(at)
        out, stored = step(q, pages, row, position), fp8_pages(rows, page_size=2)
        slots = torch.arange(at + 1, device=DEVICE).expand(3, 1, -1)
        assert_close(out, reference.sparse_dsv4(q, stored, stored, None, slots, 0))
    assert torch.equal(unpacked(pages)[:3], unpacked(stored)[:3])
