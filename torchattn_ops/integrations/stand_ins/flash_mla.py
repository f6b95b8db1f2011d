"""The sparse functions of FlashMLA for DeepSeek-V4 and V4.1, with its signatures and vLLM's `out`.

Each is one call of the op on views of its arguments. The op plans each call itself, so the
scheduler's metadata is accepted and has no effect.
"""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchattn_ops.core._compat.tracing import run_while_tracing
from torchattn_ops.core.checks import INDEX_DTYPES
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.target import target_of
from torchattn_ops.ops.dsv4.pages import DIM, FP8_FORMATS, ROW_BYTES, ROW_FORMATS, check_fp8_pages

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]
__torchattn_ops_stand_in__ = True

_FORMATS = {form.dtype: name for name, form in FP8_FORMATS.items()}
_OFF_IF_FALSE = ("enable_batch_invariant", "indexer_topk", "use_legacy")  # of FlashMLA's forks
_BYTES = (torch.uint8, torch.int8)
_PAGES = (
    "[pages, page_size, 1, bytes] of uint8, int8 or float8_e4m3: 584 bytes for 448 e4m3 and 64 "
    "bf16 values, 528 for e4m3 values alone, or 288 for e2m1 values"
)


def _not_served(what: str) -> ArgumentError:
    """Make the error for a call that FlashMLA may accept but the op cannot."""
    return ArgumentError(
        f"the flash_mla stand-in serves DeepSeek-V4's sparse attention only, not {what}. "
        "Install FlashMLA, which then gets such calls, or set "
        "TORCHATTN_OPS_NO_STAND_IN=flash_mla if the program can do without the package"
    )


@dataclass
class FlashMLASchedMeta:
    """FlashMLA's scheduler metadata, with the same fields. The stand-in never fills them."""

    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


@run_while_tracing
def _has_fnuz(device: torch.device) -> bool:
    return target_of(device).fp8 == torch.float8_e4m3fnuz


@functools.cache
def _hides_a_package(stand_in: ModuleType | None) -> bool:
    from torchattn_ops.integrations.stand_ins import packages  # which imports this module

    return packages.find_real("flash_mla") is not None


@run_while_tracing
def _is_installed() -> bool:
    """Whether there is a real FlashMLA, even one that could not be imported."""
    package = sys.modules.get("flash_mla")
    is_real = package is not None and not hasattr(package, "__torchattn_ops_stand_in__")
    return is_real or _hides_a_package(package)


def _check_call(q: Tensor, layout: str, value_channels: int, others: dict[str, Any]) -> None:
    for name, value in others.items():
        if value is not None and (name not in _OFF_IF_FALSE or value):
            raise _not_served(f"the argument {name}")
    if q.dim() != layout.count(",") + 1:
        raise ArgumentError(f"q must be {layout}, got shape {tuple(q.shape)}")
    if q.shape[-1] != DIM or value_channels != DIM:
        raise _not_served(
            f"keys of {q.shape[-1]} channels with values of {value_channels}: both must have "
            f"{DIM}, so DeepSeek-V3.2's 576 channels in 656 bytes are left out"
        )


def _check_shape(name: str, tensor: Tensor | None, layout: str, *sizes: int | None) -> None:
    """Check an optional tensor's shape against `sizes`, in which None matches any size."""
    if tensor is not None and (
        tensor.dim() != len(sizes)
        or any(size is not None and size != tensor.shape[i] for i, size in enumerate(sizes))
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in sizes)
        raise ArgumentError(f"{name} must be {layout} = [{wanted}], got {list(tensor.shape)}")


def _check_integers(name: str, tensor: Tensor | None, layout: str, *sizes: int | None) -> None:
    if tensor is not None and not (isinstance(tensor, Tensor) and tensor.dtype in INDEX_DTYPES):
        got = getattr(tensor, "dtype", type(tensor).__name__)
        raise ArgumentError(f"{name} must be a tensor of int32 or int64, {layout}, got {got}")
    _check_shape(name, tensor, layout, *sizes)


def _pages(
    name: str, cache: Tensor, is_fp8: bool, is_current: bool, q: Tensor
) -> tuple[Tensor, str]:
    """Return the cache as a pool of the op, and its FP8 format. One-byte dtypes mean FP8 pages.

    V4.1's rows are read as the release of 2026-09-30 has them. Earlier ones, and SGLang's fork,
    keep a page's scales apart, in as many bytes. So a program that has a FlashMLA of its own must
    say that the layout `is_current`.
    """
    is_fp8 = is_fp8 or cache.dtype.itemsize == 1
    dtypes = (*_BYTES, *_FORMATS) if is_fp8 else (q.dtype,)
    rows = [(1, width) for width in (ROW_FORMATS if is_fp8 else [DIM])]
    if cache.dtype not in dtypes or tuple(cache.shape[2:]) not in rows:
        raise ArgumentError(
            f"{name} is {list(cache.shape)} of {cache.dtype}. An FP8 cache must be {_PAGES}. "
            f"Another must be [pages, page_size, 1, {DIM}] of q's dtype, with is_fp8_kvcache=False"
        )
    if not is_fp8:
        return cache.squeeze(2), "ocp"
    if cache.shape[3] != ROW_BYTES and not is_current and _is_installed():
        raise ArgumentError(
            f"{name} has V4.1's rows, whose layout depends on the installed FlashMLA's release. "
            "If each row's scales follow its values, as they do since 2026-09-30, uninstall it; or "
            "call torchattn_ops.sparse_dsv4, whose argument `interleaved` names the layout"
        )
    has_e4m3_values = ROW_FORMATS[cache.shape[3]].bits == 8  # e4m3 scales are always OCP
    if has_e4m3_values and cache.dtype in _BYTES and _has_fnuz(cache.device):
        raise ArgumentError(
            f"{name} is plain bytes, and on this chip caches are written in both FP8 formats; say "
            "which with .view(torch.float8_e4m3fnuz) or .view(torch.float8_e4m3fn)"
        )
    pages = cache.squeeze(2).view(torch.uint8)
    fp8_format = _FORMATS.get(cache.dtype, "ocp")
    check_fp8_pages(name, pages, fp8_format, interleaved=True)
    return pages, fp8_format


def _check_out(out: Tensor | None, q: Tensor) -> None:
    if out is not None and (out.shape, out.dtype, out.device) != (q.shape, q.dtype, q.device):
        raise ArgumentError(
            f"out must be like q, {list(q.shape)} of {q.dtype} on {q.device}, got "
            f"{list(out.shape)} of {out.dtype} on {out.device}"
        )


def _for_each_query(lengths: Tensor | None, q: Tensor) -> Tensor | None:
    return None if lengths is None else lengths.unsqueeze(1).expand(-1, q.shape[1])


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Sparse decode over one or two paged caches.

    Returns:
        The output, like q [b, s_q, h, 512], and the natural log-sum-exp without attn_sink, as
        fp32 [b, h, s_q]. A query with no live index has zeros and +inf.
    """
    if not isinstance(indices, Tensor):
        raise _not_served("dense decode, which is a call without indices")
    _check_call(q, "[b, s_q, h, d]", head_dim_v, kwargs)
    if causal:
        raise ArgumentError("causal must be False with indices; give a hidden key the index -1")
    if (extra_k_cache is None) != (extra_indices_in_kvcache is None) or (
        extra_k_cache is None and extra_topk_length is not None
    ):
        raise ArgumentError(
            "pass extra_k_cache and extra_indices_in_kvcache together, and extra_topk_length "
            "only with them"
        )
    b, s_q = q.shape[:2]
    _check_integers("indices", indices, "[b, s_q, topk]", b, s_q, None)
    _check_integers(
        "extra_indices_in_kvcache", extra_indices_in_kvcache, "[b, s_q, topk]", b, s_q, None
    )
    _check_integers("topk_length", topk_length, "[b]", b)
    _check_integers("extra_topk_length", extra_topk_length, "[b]", b)
    _check_out(out, q)
    is_current = kwargs.get("use_legacy") is not None  # `_check_call` has refused True
    pool, fp8_format = _pages("k_cache", k_cache, is_fp8_kvcache, is_current, q)
    extra_pool = pool
    if extra_k_cache is not None:
        extra_pool, extra_format = _pages(
            "extra_k_cache", extra_k_cache, is_fp8_kvcache, is_current, q
        )
        if extra_format != fp8_format:
            fp8_format = f"{fp8_format},{extra_format}"
    lists = (indices, indices.shape[2], softmax_scale)
    extra = (_for_each_query(extra_topk_length, q), extra_indices_in_kvcache)
    counts = _for_each_query(topk_length, q)
    result, lse, _ = torch.ops.rocmattn._flash_mla.default(
        q, pool, extra_pool, attn_sink, *lists, *extra, counts, fp8_format=fp8_format
    )
    return result.contiguous() if out is None else out.copy_(result), lse.transpose(1, 2)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse prefill over the rows of `kv`.

    Returns:
        The output, like q [s_q, h, 512], then the largest logit and the natural log-sum-exp,
        both fp32 [s_q, h] and without attn_sink. A query with no live index has zeros, -inf, +inf.
    """
    _check_call(q, "[s_q, h, d]", d_v, kwargs)
    _check_shape("kv", kv, "[s_kv, 1, d]", None, 1, DIM)
    if kv.dtype != q.dtype:
        raise ArgumentError(f"kv must have q's dtype {q.dtype}, got {kv.dtype}")
    _check_integers("indices", indices, "[s_q, 1, topk]", q.shape[0], 1, None)
    _check_integers("topk_length", topk_length, "[s_q]", q.shape[0])
    _check_out(out, q)
    pool, counts = kv.squeeze(1), None if topk_length is None else topk_length.unsqueeze(0)
    slots, topk = indices.transpose(0, 1), indices.shape[2]
    result, lse, largest = torch.ops.rocmattn._flash_mla.default(
        q.unsqueeze(0), pool, pool, attn_sink, slots, topk, sm_scale, None, None, counts
    )
    return result[0].contiguous() if out is None else out.copy_(result[0]), largest[0], lse[0]


def flash_attn_varlen_func(*args: Any, **kwargs: Any) -> NoReturn:
    raise _not_served("flash_attn_varlen_func")


def flash_attn_varlen_qkvpacked_func(*args: Any, **kwargs: Any) -> NoReturn:
    raise _not_served("flash_attn_varlen_qkvpacked_func")


def flash_attn_varlen_kvpacked_func(*args: Any, **kwargs: Any) -> NoReturn:
    raise _not_served("flash_attn_varlen_kvpacked_func")
