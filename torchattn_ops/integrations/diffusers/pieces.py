"""Give Sol a call whose mask differs by query, by cutting the queries into pieces.

Sol takes a mask over keys alone. Neighbouring queries whose rows of the mask are equal have such a
mask, so each long run of them is a sparse call of its own, over the keys up to the last that it
sees. The other queries are dense, with their own rows. The runs are read from the mask's values,
which waits for the device, so no mask is taken for what it is not.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.core._compat.torch import is_exporting
from torchattn_ops.core.registry import autocast_dtype
from torchattn_ops.core.target import is_capturing
from torchattn_ops.integrations.diffusers.structure import Place
from torchattn_ops.ops.sparse.from_sdpa import has_one_row
from torchattn_ops.schedule import SolAttention
from torchattn_ops.schedule.attention import refuse_backward

_MOST_COMPARED = 2**28  # elements of the mask at a time, which bounds the scratch
_MOST_PIECES = 64  # sparse ones, each of which prepares its keys anew
_schedule = functools.lru_cache(SolAttention.from_config)


class _Piece(NamedTuple):
    """The queries from `first` to `end`, which see none but the first `keys` keys."""

    first: int
    end: int
    keys: int
    is_sparse: bool
    is_masked: bool = True


def _exact_keys(schedule: SolAttention, text: Sequence[int] | None, keys: int) -> tuple[int, int]:
    if text is not None and schedule.keeps_text_exact:
        return text[0], text[1]
    first = keys - schedule.sink_tokens if schedule.sink_start is None else schedule.sink_start
    return first, first + schedule.sink_tokens


def _new_rows(mask: Tensor) -> list[int]:
    """List the queries whose row differs from the one before, in any sample."""
    if has_one_row(mask, by_strides=True):
        return []
    rows = max(1, _MOST_COMPARED // mask[:, :, 0].numel())
    pairs = zip(mask[:, :, 1:].split(rows, 2), mask[:, :, :-1].split(rows, 2), strict=True)
    differs = torch.cat([(row != before).any(3).flatten(0, 1).any(0) for row, before in pairs])
    return (differs.nonzero()[:, 0] + 1).tolist()


def _trimmed(piece: _Piece, mask: Tensor | None, own_end: int) -> _Piece:
    """Drop the hidden keys that follow a sparse piece's own, and a mask that then does nothing."""
    if mask is None or has_one_row(mask, by_strides=True):
        return piece._replace(is_masked=mask is not None)
    row = mask[:, :, piece.first].flatten(0, 1).cpu()
    is_seen, is_plain = (row, row) if row.dtype == torch.bool else (row != -math.inf, row == 0)
    keys = max([own_end, *(is_seen.any(0).nonzero()[-1:, 0] + 1).tolist()])
    return piece._replace(keys=keys, is_masked=not is_plain[:, :keys].all())


def _cut(queries: int, keys: int, mask: Tensor | None, exact: tuple[int, int]) -> list[_Piece]:
    """Cut the queries, which stand at the last keys. Returns no pieces if Sol would not gain."""
    if not 0 <= exact[0] <= exact[1] <= keys:
        return []
    skipped = keys - queries
    low, high = (max(at - skipped, 0) for at in exact)
    cuts = {0, queries, *((low, high) if low < high else ())}
    cuts.update(() if mask is None else _new_rows(mask))
    pieces: list[_Piece] = []
    for first, end in itertools.pairwise(sorted(cuts)):
        if end - first >= SOL_BLOCK and not low <= first < high:
            pieces.append(_Piece(first, end, keys, True))
        elif pieces and not pieces[-1].is_sparse:
            pieces[-1] = pieces[-1]._replace(end=end)
        else:
            pieces.append(_Piece(first, end, keys, False, mask is not None))
    if not 0 < sum(piece.is_sparse for piece in pieces) <= _MOST_PIECES:
        return []
    return [_trimmed(each, mask, skipped + each.end) if each.is_sparse else each for each in pieces]


def _attend(
    setting: str,
    exact: tuple[int, int],
    pieces: list[_Piece],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    step: Tensor,
    num_steps: int | None,
    scale: float | None,
) -> Tensor:
    outs, skipped = [], k.shape[1] - q.shape[1]
    for first, end, keys, is_sparse, is_masked in pieces:
        rows = mask if is_masked else None
        if rows is not None and rows.shape[2] > 1:
            rows = rows[:, :, first : first + 1 if is_sparse else end, :keys]
        if not is_sparse:
            outs.append(_schedule(setting).dense(q[:, first:end], k, v, rows, scale=scale))
            continue
        own_k, own_v = k[:, :keys], v[:, :keys]
        start, stop = (min(at, keys) for at in exact)
        if later := keys - skipped - end:  # Sol finds the queries' neighbours among the last keys
            own_k, own_v = own_k.roll(later, 1), own_v.roll(later, 1)
            rows = None if rows is None else rows.roll(later, 3)
        sink = {"sink_start": (start + later) % keys, "sink_tokens": stop - start}
        schedule = _schedule(setting, **sink, exact_sink_queries=False)
        options: dict[str, Any] = {"scale": scale, "step": step, "num_steps": num_steps}
        outs.append(schedule(q[:, first:end], own_k, own_v, rows, **options))
    return outs[0] if len(outs) == 1 else torch.cat(outs, 1)


# A graph cannot branch on the mask's values, so this op does. A CUDA graph would freeze its cuts.
@torch.library.custom_op(
    "rocmattn::_in_pieces", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _in_pieces(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    step: Tensor,
    num_steps: int | None,
    scale: float | None,
    setting: str,
    text: Sequence[int] | None,
) -> Tensor:
    """Run the `SolAttention` whose JSON is `setting` on [B, T, H, D], in pieces if it can."""
    schedule = _schedule(setting)
    exact = _exact_keys(schedule, text, k.shape[1])
    if pieces := _cut(q.shape[1], k.shape[1], attn_mask, exact):
        out = _attend(setting, exact, pieces, q, k, v, attn_mask, step, num_steps, scale)
    else:
        out = schedule(q, k, v, attn_mask, scale=scale, step=step, num_steps=num_steps, text=text)
    return out.contiguous()


@_in_pieces.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
    return q.new_empty(*q.shape[:-1], v.shape[-1])


refuse_backward(_in_pieces, "_in_pieces (Sol on parts of a call, which trains only uncompiled)")


def plan(
    setting: str, schedule: SolAttention, q: Tensor, k: Tensor, mask: Tensor | None, place: Place
) -> Callable[..., Tensor] | None:
    """For a call that Sol cannot serve whole, return a function that serves it in pieces, or None.

    `setting` is the schedule's JSON. The function takes q, k and v in [B, T, H, D], the mask, the
    step, the number of steps and the scale.
    """
    queries, keys = q.shape[1], k.shape[1]
    if mask is not None and not (mask.ndim == 4 and mask.shape[1] == 1 and mask.shape[3] == keys):
        return None
    is_by_query = mask is not None and not has_one_row(mask, by_strides=True)
    suits = queries <= keys if place.is_keys_only else is_by_query and queries == keys
    if not suits or schedule.reorder != "none" or is_exporting():
        return None

    def in_a_graph(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
        if (dtype := autocast_dtype(q)) is not None:
            q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        return torch.ops.rocmattn._in_pieces(q, k, v, *others, setting, place.text)

    if torch.compiler.is_compiling():
        return in_a_graph
    if is_by_query and is_capturing(q.device):
        return None
    exact = _exact_keys(schedule, place.text, keys)
    pieces = _cut(queries, keys, mask, exact)
    return functools.partial(_attend, setting, exact, pieces) if pieces else None
