"""The SDPA that the commands compare with: which kernel it is, and how to get a faster one."""

from __future__ import annotations

import os

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchattn_ops.core._compat.sdpa import MATH, sdpa_kernel_name
from torchattn_ops.core._compat.torch import native_sdpa
from torchattn_ops.core.target import target_of

AMD_VARIABLE = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
MOST_LOGITS = 2**27  # at a time; the math kernel holds a few fp32 copies of them


def amd_variable(device: torch.device) -> dict[str, str]:
    """Its value, on an AMD GPU, to go among the facts of a report."""
    is_amd = target_of(device).vendor == "amd"
    return {AMD_VARIABLE: os.environ.get(AMD_VARIABLE, "not set")} if is_amd else {}


def math_note(amd_value: str | None) -> str:
    """What it means that SDPA takes its math kernel. `amd_value` is None on other GPUs."""
    note = "torch's math kernel is slow, and its memory is quadratic in the length."
    if amd_value in (None, "1"):
        return note
    return f"{note} On many Radeons, torch has fused kernels only with {AMD_VARIABLE}=1."


def typical_kernels(device: torch.device) -> dict[str, str]:
    """SDPA's kernel for some kinds of call. Nothing is launched."""

    def kernel(dtype: torch.dtype, masked: bool = False, is_causal: bool = False) -> str:
        x = torch.empty(1, 2, 1024, 128, dtype=dtype, device=device)
        mask = x.new_empty(1, 1, 1, 1024) if masked else None
        return sdpa_kernel_name(x, x, x, mask, is_causal=is_causal)

    return {
        "bf16": kernel(torch.bfloat16),
        "fp16, causal": kernel(torch.float16, is_causal=True),
        "bf16, masked": kernel(torch.bfloat16, masked=True),
        "fp32": kernel(torch.float32),
    }


def needs_pieces(kernel: str, q: Tensor, k: Tensor) -> bool:
    return kernel == MATH and q.shape[:-1].numel() * k.shape[-2] > MOST_LOGITS


def math_in_pieces(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, is_causal: bool
) -> Tensor:
    """The math kernel's result, in bounded memory: for one head and some queries at a time.

    `visible` is a boolean mask over the keys alone.
    """
    out, rows = torch.empty_like(q), max(1, MOST_LOGITS // k.shape[2] // len(q))
    keys = None if visible is None else visible.view(1, -1)
    with sdpa_kernel(SDPBackend.MATH):
        for first in range(0, q.shape[2], rows):
            some, mask = slice(first, first + rows), keys
            if is_causal:
                mask = q.new_ones(q[0, 0, some].shape[0], k.shape[2], dtype=torch.bool).tril(first)
                mask = mask if keys is None else mask & keys
            for head in range(q.shape[1]):
                out[:, head, some] = native_sdpa(q[:, head, some], k[:, head], v[:, head], mask)
    return out
