"""FreeToken's DeepSeek-V4 and V4.1 attention and indexers, on the ops, with its signatures.

Its indexers call one method of an attention backend to score, and another to select. Here the
first returns its arguments, and the second runs `dsv4_indexer`, so the scores never exist whole.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.core._compat import freetoken
from torchattn_ops.ops import dsv4_indexer, dsv4_indexer_scores, sparse_dsv4


def sparse_attn_paged(
    q: Tensor,
    window_pool: Tensor,
    cmp_pool: Tensor,
    attn_sink: Tensor,
    topk_idxs: Tensor,
    n_window: int,
    softmax_scale: float,
    cmp_counts: Tensor | None = None,
) -> Tensor:
    """Run V4's attention on `sparse_dsv4`, with a contiguous result."""
    return sparse_dsv4(
        q, window_pool, cmp_pool, attn_sink, topk_idxs, n_window, softmax_scale, cmp_counts
    ).contiguous()


def sparse_attn_packed(
    q: Tensor,
    window_pool: Tensor,
    win_fmt: Any,
    cmp_pool: Tensor,
    cmp_fmt: Any,
    attn_sink: Tensor,
    topk_idxs: Tensor,
    n_window: int,
    softmax_scale: float,
    cmp_counts: Tensor | None = None,
) -> Tensor:
    """Run V4.1's attention, on rows of 528 or 288 bytes."""
    for row_format in (win_fmt, cmp_fmt):
        freetoken.check_format(row_format, freetoken.ATTENTION_FORMATS)
    return sparse_attn_paged(
        q, window_pool, cmp_pool, attn_sink, topk_idxs, n_window, softmax_scale, cmp_counts
    )


class Unscored(NamedTuple):
    """An indexer's inputs, which FreeToken passes from one method to the next as its scores."""

    q: Tensor  # [b, m, h, d]
    weights: Tensor  # [b, m, h]
    keys: Tensor  # [pages, page_size, row], or [n, row] for one sequence
    block_table: Tensor | None
    columns: int

    def view(self, *shape: int) -> Unscored:
        """V4 reshapes its scores in decode. These inputs already have that shape."""
        return self

    def run(self, op: Callable[..., Tensor], ends: Tensor, **options: Any) -> Tensor:
        q, weights = self.q.flatten(0, 1), self.weights.flatten(0, 1)
        out = op(q, self.keys, weights, None, ends.flatten(), None, self.block_table, **options)
        return out.unflatten(0, self.q.shape[:2])

    def select(self, ends: Tensor, topk: int, offset: int) -> Tensor:
        """Choose as V4 does: at most `columns` for each query, counted from `offset`."""
        picks = self.run(dsv4_indexer, ends, topk=topk)[..., : self.columns]
        return torch.where(picks < 0, -1, picks + offset) if offset else picks


def _paged(pool: Tensor, locs: Tensor, ratio: int, columns: int) -> tuple[Tensor, Tensor, int]:
    """Return a pool of keys as pages, a block table for that many columns, and their number.

    Column j is row `locs[j * ratio] // ratio`. Tokens get their locs by whole pages, so a page's
    first loc stands for all. The rows after the pool's last page are scratch.
    """
    tokens = freetoken.tokens_per_page(ratio)
    size = tokens // ratio
    pages = pool[: len(pool) // size * size].unflatten(0, (-1, size))
    return pages, locs[:, : columns * ratio : tokens] // tokens, columns


def indexer_prefill_logits(self: Any, q: Tensor, keys: Tensor, weights: Tensor) -> Unscored:
    (of_the_request,) = keys  # prefill takes one request at a time
    return Unscored(q, weights, of_the_request, None, len(of_the_request))


def indexer_select_prefill(
    self: Any, scores: Unscored, *, start_pos: int, seqlen: int, ratio: int, topk: int, offset: int
) -> Tensor:
    tokens = torch.arange(start_pos + 1, start_pos + seqlen + 1, device=scores.q.device)
    return scores.select(tokens // ratio, topk, offset)


def indexer_decode_scores(
    self: Any, q: Tensor, weights: Tensor, valid: Tensor, n_stage: int, ratio: int, layer_id: int
) -> Unscored:
    pool, locs = freetoken.v4_keys(self, layer_id)
    return Unscored(q[:, None], weights[:, None], *_paged(pool, locs, ratio, n_stage))


def indexer_select_decode(
    self: Any, scores: Unscored, *, valid: Tensor, topk: int, offset: int
) -> Tensor:
    return scores.select(valid, topk, offset)


V4_INDEXER = (
    indexer_prefill_logits,
    indexer_select_prefill,
    indexer_decode_scores,
    indexer_select_decode,
)


def v41_indexer(backend: Any) -> tuple[Callable[..., Any], ...]:
    """Make the methods for V4.1's backend class. They leave some calls to its own."""
    own_logits, own_topk = freetoken.v41_methods(backend)

    def indexer_logits(
        self: Any,
        q: Tensor,
        weights: Tensor,
        source: int,
        locs: Tensor,
        ratio: int,
        live: Tensor,
        T: int | None = None,
        candidates: Tensor | None = None,
    ) -> Tensor | Unscored:
        if candidates is not None:  # a list of fixed length, where the op would score every column
            return own_logits(self, q, weights, source, locs, ratio, live, T, candidates)
        columns = locs.shape[1] // ratio if T is None else T
        pool = freetoken.v41_keys(self, source)
        inputs = Unscored(q, weights, *_paged(pool, locs, ratio, columns))
        if freetoken.builds_candidates(self, source):  # two selections read the live scores
            return inputs.run(dsv4_indexer_scores, live, columns=columns, fill=False)
        return inputs

    def select_topk(scores: Tensor | Unscored, live: Tensor, topk: int) -> Tensor:
        if isinstance(scores, Unscored):
            return scores.run(dsv4_indexer, live, topk=topk)
        return own_topk(scores, live, topk)

    return indexer_logits, staticmethod(select_topk)
