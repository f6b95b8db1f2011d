"""Arithmetic that rounds as a GPU does, where Triton's interpreter does not."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

DTYPES = {
    torch.int8: tl.int8,
    torch.int32: tl.int32,
    torch.int64: tl.int64,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
_BITS = {torch.float8_e4m3fn: torch.uint8, torch.bfloat16: torch.uint16}  # NumPy lacks these


def to_torch(handle):
    return torch.from_numpy(np.array(handle.data, order="C")).view(
        TORCH_DTYPES[handle.dtype.scalar]
    )


def to_handle(x):
    return TensorHandle(x.view(_BITS.get(x.dtype, x.dtype)).numpy(), DTYPES[x.dtype])


def to_tensor(x):
    return tl.tensor(to_handle(x), tl.block_type(DTYPES[x.dtype], list(x.shape)))


def convert(source, to, rounding=None):
    x, dtype = to_torch(source), TORCH_DTYPES[to.scalar]
    if dtype == torch.float8_e4m3fn:
        x = x.clamp(-448, 448)
    return to_handle(x.to(dtype))


@np.errstate(all="ignore")
def fma(x, y, z):
    return TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype)


def add_product(acc, a, b):
    return (acc + a.double() @ b.double()).to(acc.dtype)


def dot(a, b, acc, *precision):
    return to_handle(add_product(to_torch(acc), to_torch(a), to_torch(b)))
