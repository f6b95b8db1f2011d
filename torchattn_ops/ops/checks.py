"""Argument checks that several ops share.

They run in the fake kernel and in the real one. A condition on a symbolic size that cannot be
decided while tracing adds no guard: the real kernel raises the same error when the graph runs.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._compat.shapes import certainly
from ..dispatch import BACKENDS
from ..errors import ArgumentError

MAX_TOKENS = 2**24
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)
PRECISIONS = ("auto", "full", "int8", "int8_int8", "int8_fp8")
BACKEND_CHOICES = ("auto", *BACKENDS)

# For each layout: how it is written, its rank, and its head and token dimensions.
_LAYOUTS = {
    "HND": ("[B, H, T, D]", 4, 1, 2),
    "NHD": ("[B, T, H, D]", 4, 2, 1),
    "THD": ("[total, H, D]", 3, 1, 0),
}


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ArgumentError(f"{name} must be one of {choices}, got {value!r}")


def check_finite(name: str, value: float) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ArgumentError(f"{name} must be a finite number, got {value}")


def check_tensor(
    name: str, tensor: Tensor, form: str, rank: int, dtypes: tuple[torch.dtype, ...], q: Tensor
) -> None:
    """Check a tensor's rank and dtype, and that it is on q's device."""
    if tensor.ndim != rank:
        raise ArgumentError(f"{name} must be {rank}-D, {form}, got shape {tuple(tensor.shape)}")
    if tensor.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes)) + (", as q has" if dtypes == (q.dtype,) else "")
        raise ArgumentError(f"{name} must have dtype {wanted}, got {tensor.dtype}; cast it")
    if tensor is not q and tensor.device != q.device:
        raise ArgumentError(
            f"{name} is on device {tensor.device} but q is on {q.device}; move them to one device"
        )


def checked_scale(name: str, scale: float | None, head_dim: int) -> float:
    if certainly(head_dim == 0):
        raise ArgumentError("the head dimension of q must be at least 1, got 0")
    if scale is None:
        return head_dim**-0.5 if isinstance(head_dim, int) else 1.0  # a fake kernel needs none
    check_finite(name, scale)
    return scale


def check_qkv(q: Tensor, k: Tensor, v: Tensor, layout: str, precision: str, backend: str) -> None:
    check_choice("precision", precision, PRECISIONS)
    check_choice("backend", backend, BACKEND_CHOICES)
    form, rank, head, token = _LAYOUTS[layout]
    check_tensor("q", q, form, rank, FLOAT_DTYPES, q)
    check_tensor("k", k, form, rank, (q.dtype,), q)
    check_tensor("v", v, form, rank, (q.dtype,), q)
    qs, ks, vs = q.shape, k.shape, v.shape
    problem = None
    if rank == 4 and certainly((qs[0] != ks[0]) | (qs[0] != vs[0])):
        problem = "q, k and v must have the same batch size"
    elif certainly(qs[-1] != ks[-1]):
        problem = "q and k must have the same head dimension"
    elif certainly((ks[head] != vs[head]) | (ks[token] != vs[token])):
        problem = "k and v must have the same number of heads and the same length in tokens"
    elif (
        certainly(qs[head] != 0)
        if certainly(ks[head] == 0)
        else certainly(qs[head] % ks[head] != 0)
    ):
        problem = "the heads of k and v must divide the heads of q"
    elif certainly((qs[token] > MAX_TOKENS) | (ks[token] > MAX_TOKENS)):
        problem = f"q and k are limited to at most {MAX_TOKENS} tokens; split the sequence"
    if problem:
        hint = f"tensor_layout={layout!r}, " if rank == 4 else ""
        raise ArgumentError(
            f"{problem}; got q {tuple(qs)}, k {tuple(ks)}, v {tuple(vs)}, read as {hint}{form}"
        )


def check_key_mask(mask: Tensor, q: Tensor, keys: int) -> None:
    """The mask of a sparse op."""
    shape = mask.shape
    if mask.ndim != 4 or certainly(
        ((shape[0] != 1) & (shape[0] != q.shape[0]))
        | (shape[1] != 1)
        | (shape[2] != 1)
        | (shape[3] != keys)
    ):
        raise ArgumentError(
            f"attn_mask must be over keys alone, [B or 1, 1, 1, Tk] = {(q.shape[0], 1, 1, keys)}, "
            f"got shape {tuple(shape)}. Use sage for a mask that differs between heads or queries."
        )
    check_tensor("attn_mask", mask, "", 4, (torch.bool, *FLOAT_DTYPES), q)
