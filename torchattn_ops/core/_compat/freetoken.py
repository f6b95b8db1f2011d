"""The private names of FreeToken, from 0.1.2 to 0.2.1. V4.1 came with 0.2.0."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from torchattn_ops.core._compat.names import require

V4_KERNEL = "freetoken.kernel.triton.dsv4.sparse_attn"
V41_KERNEL = "freetoken.kernel.triton.dsv41.sparse_attn"
# Each backend's module and class. V4's inherits its indexer from a mixin that GLM's has too.
V4_BACKEND = ("freetoken.attention.dsv4_sparse", "DSV4SparseAttnBackend")
V41_BACKEND = ("freetoken.attention.dsv41_sparse", "DSV41SparseAttnBackend")
ATTENTION_FORMATS = ("fp8_e8m0_b32", "fp4_e4m3_b16")
_INDEXER_FORMATS = ("fp4_e8m0_b32",)
PURPOSE = "serve FreeToken's DeepSeek-V4"


def _unknown(what: str) -> RuntimeError:
    return RuntimeError(
        f"this FreeToken's {what}. torchattn-ops knows releases 0.1.2 to 0.2.1: upgrade it, or set "
        "TORCHATTN_OPS_NO_STAND_IN=freetoken to keep FreeToken's kernels."
    )


def check_signature(owner: Any, ours: Callable[..., Any]) -> None:
    """Raise unless FreeToken's function has the parameters of ours: others may change its sense."""
    real = require(owner, ours.__name__, to=PURPOSE)
    theirs, known = (list(inspect.signature(function).parameters) for function in (real, ours))
    if theirs != known:
        raise _unknown(f"{ours.__name__} takes {theirs}, and not {known}")


def check_format(row_format: Any, known: Collection[str]) -> None:
    """Raise for a format that the ops would mistake, as they go by a row's size alone."""
    if row_format.name not in known:
        raise _unknown(f"cache has rows in {row_format.name}, and not {' or '.join(known)}")


def tokens_per_page(ratio: int) -> int:
    """Return the number of tokens that get consecutive, aligned locs: 128 in released models."""
    tokens = sys.modules["freetoken.core"].get_global_ctx().page_size
    if tokens % ratio:
        raise _unknown(f"pages of {tokens} tokens split the indexer's keys, each of {ratio}")
    return tokens


def v4_keys(backend: Any, layer: int) -> tuple[Tensor, Tensor]:
    """Return a layer's pool of indexer keys, and the locs of the batch that is being decoded."""
    return backend.compress_pool(layer, "idx"), backend.snapshot()


def v41_keys(backend: Any, source: int) -> Tensor:
    check_format(backend.pool.idx_fmt, _INDEXER_FORMATS)
    return backend.pool.idx_pool[source]


def v41_methods(backend: type) -> list[Callable[..., Any]]:
    """Return the backend's own methods that score and select."""
    return [require(backend, name, to=PURPOSE) for name in ("indexer_logits", "select_topk")]


def builds_candidates(backend: Any, source: int) -> bool:
    """Whether a layer that scores these keys also lists the candidates for later layers."""
    roles = backend.config.dsv41_args.roles
    return any(role.is_candidate_source and role.kv_source == source for role in roles)
