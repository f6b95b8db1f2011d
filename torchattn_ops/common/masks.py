"""What the backends need to know about an attention mask."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from torchattn_ops.common.visibility import ALL_KEYS, CAUSAL, Band, Visibility

# An additive mask this far below a row's highest entry hides a key. fp16's lowest value counts.
_HIDING_GAP = 6e4
_NO_WEIGHT = 745.0  # a key mask hides a key from this far below: exp gives zero, even in float64
# Added to a logit in fp32, an entry below _ABSORBS leaves nothing of it. A key mask that is so low
# throughout becomes ABSORBING, so that, as in SDPA, all its highest keys weigh alike. It is a
# power of two, so that its products are exact, whether or not the compiler fuses them.
_ABSORBS, ABSORBING = -1e8, -(2.0**100)


def compact_mask(mask: Tensor) -> Tensor:
    """A 4-D view of the mask in which every broadcast dimension has size 1."""
    mask = mask[(None,) * (4 - mask.ndim)]
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]


def masks_every_tile(mask: Tensor | None) -> bool:
    """Whether there is a mask whose rows may differ. A mask over keys alone is nearly free."""
    return mask is not None and mask.ndim > 1 and mask.shape[-2] > 1 and mask.stride(-2) != 0


def _row_chunks(mask: Tensor, visibility: Visibility) -> Iterator[Tensor]:
    """Yield the mask combined with `visibility`, in chunks, so that no broadcast is expanded."""
    batch, heads, queries, keys = mask.shape
    if visibility == ALL_KEYS or queries == 1 or (visibility == CAUSAL and keys == 1):
        yield mask
        return
    columns, band = torch.arange(keys, device=mask.device), visibility.band(queries, keys)
    step = max(1, (2**20 if mask.is_cpu else 2**23) // (batch * heads * keys))
    for first in range(0, queries, step):
        chunk = mask[:, :, first : first + step]
        rows = torch.arange(first, first + chunk.shape[2], device=mask.device)
        hidden = False if mask.dtype == torch.bool else -torch.inf
        yield chunk.masked_fill(band.hidden(rows, columns), hidden)


def _maxima_in_band(row: Tensor, queries: int, band: Band) -> Tensor:
    """For each query, the highest entry that it sees of a mask's one row, [..., keys]."""
    lowest, highest = int(max(band.lowest, -queries)), int(min(band.highest, band.keys))
    maxima = F.pad(row, (-lowest, queries + highest - band.keys), value=-torch.inf)
    covered = 1  # each entry is the maximum of so many
    while (step := min(covered, highest - lowest + 1 - covered)) > 0:
        maxima, covered = torch.maximum(maxima[..., :-step], maxima[..., step:]), covered + step
    return maxima


def _lowest(row_maxima: Tensor) -> Tensor:
    """The lowest maximum among the rows that see a key at all."""
    return row_maxima.nan_to_num(torch.inf, torch.inf, torch.inf).amin(2, keepdim=True)


def _maxima(mask: Tensor, queries: int, keys: int, visibility: Visibility) -> tuple[Tensor, Tensor]:
    """Return an additive mask's column maxima, and a bound on the row maxima that they meet."""
    if mask.shape[2] == 1 and visibility == CAUSAL:  # a query that sees a key sees all before it
        return mask[:, :, 0], mask.cummax(3).values[:, :, 0]
    if mask.shape[2] == 1 and visibility != ALL_KEYS:
        row = mask[:, :, 0].expand(-1, -1, keys)
        return row, _lowest(_maxima_in_band(row, queries, visibility.band(queries, keys)))
    return functools.reduce(
        lambda a, b: (torch.maximum(a[0], b[0]), torch.minimum(a[1], b[1])),
        ((x.amax(2), _lowest(x.amax(3))) for x in _row_chunks(mask, visibility)),
    )


def live_keys(
    mask: Tensor, batch: int, kv_heads: int, queries: int, keys: int, visibility: Visibility
) -> Tensor:
    """Find the keys that some query may see, as a boolean [batch, kv_heads, keys].

    The other keys are padding, whose contents must not reach the quantisation scales.
    """
    mask = compact_mask(mask)
    if mask.shape[2] > 1 and visibility not in (ALL_KEYS, CAUSAL):
        mask = mask.expand(-1, -1, queries, keys)
    if mask.dtype == torch.bool:
        live = functools.reduce(torch.logical_or, (x.any(2) for x in _row_chunks(mask, visibility)))
    else:
        column_max, lowest_row_max = _maxima(mask, queries, keys, visibility)
        live = ~(column_max.float() < lowest_row_max.float() - _HIDING_GAP) & (
            column_max != -torch.inf
        )
    if live.shape[1] > kv_heads:
        live = live.unflatten(1, (kv_heads, -1)).any(2)
    return live.expand(batch, kv_heads, keys)


def key_bias(mask: Tensor, batch: int) -> Tensor:
    """A sparse op's mask as fp32 [batch, keys]: 0 for the heaviest key, -inf for a hidden one."""
    mask = mask.view(mask.shape[0], mask.shape[3]).expand(batch, -1)
    if mask.dtype == torch.bool:
        return mask.to(torch.float32, memory_format=torch.contiguous_format).log_()
    mask = mask.float()
    highest = mask.amax(1, keepdim=True)
    bias = mask - highest
    is_hidden = (bias < -_NO_WEIGHT) | (mask == -torch.inf)
    bias.masked_fill_(highest < _ABSORBS, ABSORBING)
    return bias.masked_fill_(is_hidden, -torch.inf).contiguous()
