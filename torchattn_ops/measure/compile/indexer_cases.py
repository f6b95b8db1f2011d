"""The indexer's calls that `torchattn-ops compile` compiles."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial

import torch

from torchattn_ops import ops
from torchattn_ops.core.target import target_of

_KEYS, _PAGE_SIZE = 2**15, 64  # enough for two levels of selection
_EVERY_PHASE = ("pages", "fp8-pages", "fp8-pages-shuffled-large", "mxfp4-pages-h32")
_PREFILL = ("plain", "fp16", "fp32", "fp8", "fp8keys", "mxfp4-d64", "d256-h128", "top2048")


def _indexer(phase: str, form: str) -> object:
    words = form.split("-")

    def size(prefix: str, default: int) -> int:
        return next((int(x[len(prefix) :]) for x in words if x.startswith(prefix)), default)

    queries, heads, dim = 4 if phase == "decode" else 256, size("h", 64), size("d", 128)
    fp8 = target_of(torch.device("cpu")).fp8 or torch.float8_e4m3fn
    dtypes = {"fp16": torch.float16, "fp32": torch.float32, "fp8": fp8}
    q = torch.empty(queries, heads, dim, dtype=dtypes.get(words[0], torch.bfloat16))
    dtype, row = fp8 if "fp8keys" in words else q.dtype, dim
    if "mxfp4" in words or form.startswith("fp8-pages"):
        dtype, row = torch.uint8, dim // 2 + dim // 32 if "mxfp4" in words else dim + 4
    storage = torch.empty(2**31 if "large" in words else _KEYS * row, dtype=dtype)  # not touched
    keys, table = storage[: _KEYS * row].view(_KEYS, row), None
    if "pages" in words:
        keys = keys.view(-1, _PAGE_SIZE, row)
        table = torch.empty(4, len(keys), dtype=torch.int32)
    ends = torch.empty(queries, dtype=torch.int32)
    return ops.dsv4_indexer(
        q,
        keys,
        torch.empty(queries, heads),
        ends,
        ends,
        torch.empty(_KEYS) if dtype == fp8 else None,
        table,
        topk=size("top", 512),
        backend="triton",
        fp8_format="fnuz" if fp8 == torch.float8_e4m3fnuz else "ocp",
        shuffled="shuffled" in words,
    )


def indexer_cases() -> dict[str, Callable[[], object]]:
    """The calls by name, such as "indexer-decode-fp8-pages"."""
    pairs = [*itertools.product(("decode", "prefill"), _EVERY_PHASE)]
    pairs += [("prefill", form) for form in _PREFILL]
    return {f"indexer-{phase}-{form}": partial(_indexer, phase, form) for phase, form in pairs}
