"""Make Triton's interpreter right in bf16 and FP8, for other projects' kernels.

It holds those as integers, rounds to them wrongly, and multiplies bf16's bits. Our own kernels
avoid all that, so only the engines' tests install this.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

NARROW = {
    "bf16": (torch.bfloat16, np.int16),
    "fp8e4nv": (torch.float8_e4m3fn, np.uint8),
    "fp8e4b8": (torch.float8_e4m3fnuz, np.uint8),
}


def widen(x):
    if x.dtype.scalar.name not in NARROW:
        return x
    dtype, bits = NARROW[x.dtype.scalar.name]
    values = torch.from_numpy(np.array(x.data).view(bits)).view(dtype)
    return TensorHandle(values.float().numpy(), tl.float32)


def convert(x, to):
    values, storage = widen(x).data, interpreter._get_np_dtype(to.scalar)
    if to.scalar.name not in NARROW:
        return TensorHandle(values.astype(storage), to.scalar)
    dtype, _ = NARROW[to.scalar.name]
    rounded = torch.from_numpy(np.array(values, dtype=np.float32)).to(dtype)
    bits = rounded.view(torch.int16 if dtype.itemsize == 2 else torch.uint8)
    return TensorHandle(bits.numpy().view(storage), to.scalar)


def install():
    binary, dot = InterpreterBuilder.binary_op, InterpreterBuilder.create_dot

    def binary_op(self, a, b, op):
        result = binary(self, widen(a), widen(b), op)
        is_rounded = a.dtype.scalar.name in NARROW and result.data.dtype != bool
        return convert(result, a.dtype) if is_rounded else result

    InterpreterBuilder.binary_op = binary_op
    InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)
    InterpreterBuilder.cast_impl = lambda self, x, to: convert(x, to)
    InterpreterBuilder.create_fp_to_fp = lambda self, x, to, rounding: convert(x, to)
    tl.float8e4b8.to_ir = lambda builder: tl.float8e4b8
    InterpreterBuilder.get_bf16 = lambda self, x: convert(self.get_fp32(x), tl.bfloat16)
