"""Patches to packages that stay importable beside the stand-ins.

aiter gains its two gfx1201 functions if it lacks them, FreeToken's DeepSeek-V4 kernels are
replaced, FlashMLA loses only the calls that the op can serve, and FastVideo accepts VSA on ROCm.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor

from torchattn_ops.adapters.optional import ORIGINALS
from torchattn_ops.core._compat import freetoken as in_freetoken
from torchattn_ops.core._compat.names import require
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.reports import warn_once
from torchattn_ops.integrations.handle import Handle
from torchattn_ops.integrations.stand_ins import flash_mla, freetoken
from torchattn_ops.ops import sage, sol

FASTVIDEO_ON_ROCM = "fastvideo.platforms.rocm"
_VSA_BACKENDS = {
    "VIDEO_SPARSE_ATTN": "video_sparse_attn.VideoSparseAttentionBackend",
    "VIDEO_SPARSE_ATTN_H3": "video_sparse_attn_h3.MiniMaxH3VSABackend",
}
_replacements: list[tuple[str, Handle]] = []  # each with the name of its module


def _replace(
    module: ModuleType, functions: Mapping[str, Callable[..., Any]], of_class: type | None = None
) -> None:
    """Set functions in a module, and record the originals there. A second call does nothing.

    With `of_class`, they are set as methods of that class of the module.
    """
    names = vars(module)
    if ORIGINALS in names:
        return
    handle = Handle()
    originals = {} if of_class else {name: names.get(name) for name in functions}
    handle.set_item(names, ORIGINALS, originals)
    for name, function in functions.items():
        handle.set_attribute(of_class or module, name, function)
    _replacements.append((module.__name__, handle))


def undo_point(modules: Collection[str]) -> Callable[[], None]:
    """Return a function that undoes the patches made after this call to these modules' packages."""
    earlier, packages = list(_replacements), {name.partition(".")[0] for name in modules}

    def undo() -> None:
        for entry in _replacements[::-1]:
            if entry not in earlier and entry[0].partition(".")[0] in packages:
                _replacements.remove(entry)
                entry[1].undo()

    return undo


def _refuse_fusion(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            raise ArgumentError(
                f"the aiter stand-in cannot honour {name}; apply the norm and the rotary "
                "embedding to query and key before the call"
            )


def gfx1201_sage_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    softmax_scale: float | None = None,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    cosine: Tensor | None = None,
    sine: Tensor | None = None,
    eps: float = 1e-6,
    backend: str = "asm",
) -> Tensor:
    """Run `sage` on [B, T, H, D], with aiter's signature. aiter's `backend` has no effect."""
    _refuse_fusion(query_weight=query_weight, key_weight=key_weight, cosine=cosine, sine=sine)
    return sage(query, key, value, scale=softmax_scale, tensor_layout="NHD").contiguous()


def gfx1201_sol_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tau: float = 1.0,
    sink_tokens: int = 0,
    sink_start: int | None = None,
    softmax_scale: float | None = None,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    cosine: Tensor | None = None,
    sine: Tensor | None = None,
    eps: float = 1e-6,
    backend: str = "asm",
) -> Tensor:
    """Run `sol` on [B, T, H, D], with aiter's signature. aiter's `backend` has no effect."""
    _refuse_fusion(query_weight=query_weight, key_weight=key_weight, cosine=cosine, sine=sine)
    sink: dict[str, Any] = {"sink_tokens": sink_tokens, "sink_start": sink_start}
    return sol(query, key, value, scale=softmax_scale, tau=tau, **sink).contiguous()


def _missing_from_aiter(name: str) -> Any:
    raise AttributeError(
        f"aiter is not installed, and its stand-in has no {name!r}. Install ROCm/aiter, or set "
        "TORCHATTN_OPS_NO_STAND_IN=aiter if the program can do without it"
    )


def patch_aiter() -> None:
    """Give the imported aiter the gfx1201 functions that it lacks."""
    module = sys.modules["aiter"]
    ours = (gfx1201_sage_attention, gfx1201_sol_attention)
    lacking: dict[str, Any] = {f.__name__: f for f in ours if not hasattr(module, f.__name__)}
    if hasattr(module, "__torchattn_ops_stand_in__"):
        lacking["__getattr__"] = _missing_from_aiter
    _replace(module, lacking)


def _replace_in_freetoken(
    module: str, functions: Collection[Callable[..., Any]], of_class: type | None = None
) -> None:
    """Replace functions in an imported module or its class, where each call looks them up."""
    for function in functions:
        in_freetoken.check_signature(of_class or sys.modules[module], function)
    _replace(sys.modules[module], {f.__name__: f for f in functions}, of_class)


def patch_freetoken_v4_attention() -> None:
    _replace_in_freetoken(in_freetoken.V4_KERNEL, [freetoken.sparse_attn_paged])


def patch_freetoken_v41_attention() -> None:
    _replace_in_freetoken(in_freetoken.V41_KERNEL, [freetoken.sparse_attn_packed])


def patch_freetoken_v4_indexer() -> None:
    backend = require(*in_freetoken.V4_BACKEND, to=in_freetoken.PURPOSE)
    _replace_in_freetoken(backend.__module__, freetoken.V4_INDEXER, backend)


def patch_freetoken_v41_indexer() -> None:
    backend = require(*in_freetoken.V41_BACKEND, to=in_freetoken.PURPOSE)
    _replace_in_freetoken(backend.__module__, freetoken.v41_indexer(backend), backend)


def _ours_or(real: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that tries `ours`, and passes the calls that it refuses on to `real`."""

    @functools.wraps(real)
    def either(*args: Any, **kwargs: Any) -> Any:
        try:
            return ours(*args, **kwargs)
        except (ArgumentError, TypeError) as error:  # another release may take more than we do
            reason = error.args[0].partition(". ")[0]
        warn_once(f"{ours.__name__} goes to the installed flash_mla, and not the op: {reason}")
        return real(*args, **kwargs)

    return either


def patch_flash_mla() -> None:
    """Send the imported FlashMLA's DeepSeek-V4 calls to the op, unless it is the stand-in."""
    package = sys.modules["flash_mla"]
    if hasattr(package, "__torchattn_ops_stand_in__"):
        return
    functions = (flash_mla.flash_mla_with_kvcache, flash_mla.flash_mla_sparse_fwd)
    for module in filter(None, [package, sys.modules.get("flash_mla.flash_mla_interface")]):
        real = {ours: vars(module).get(ours.__name__) for ours in functions}
        _replace(module, {f.__name__: _ours_or(other, f) for f, other in real.items() if other})


def patch_fastvideo() -> None:
    """Let FastVideo's ROCm platform choose the VSA backends, which it knows only for CUDA."""
    module = sys.modules[FASTVIDEO_ON_ROCM]
    real: Any = module.RocmPlatform

    class RocmPlatform(real):
        @classmethod
        def get_attn_backend_cls(cls, selected_backend: Any, *args: Any, **kwargs: Any) -> str:
            if backend := _VSA_BACKENDS.get(getattr(selected_backend, "name", "")):
                return f"fastvideo.attention.backends.{backend}"
            return super().get_attn_backend_cls(selected_backend, *args, **kwargs)

    _replace(module, {"RocmPlatform": RocmPlatform})
