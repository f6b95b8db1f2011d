"""Sol by content: order the tokens so that blocks are alike, and correct their summaries.

1. Features. Two keys are alike if queries give them like logits, and the other way round. Each
   side's second moments come from 256 tokens at golden-ratio places, which align with no video
   grid; tokens over about eight times the median size are left out. A pivoted Cholesky factor of
   the other side's moments turns each token into 16 features.
2. Halving. The tokens are split at the median along their widest direction, again and again, down
   to 64. Each of the 16 features is a first guess at that direction. A round divides the tokens at
   their mean along each guess, and takes the gap between the two groups as the next one. After four
   rounds the widest gap wins. That suits a split at the median better than the principal axis does.
   The sink's blocks go first and are not split. Hidden keys go last.
3. Summaries. Let s be the standard deviation of a typical query's logits within a block. Its keys
   outweigh as many copies of their mean, so the summary's logit gains s^2 / (2 + s^2 / 8). The
   weight within a block also leans towards the keys that are like the query. One slope for each KV
   head, pooled over its blocks, moves the summaries' values that way, by at most their spread.
4. Scores (`_ByContent`, in __init__.py). A block's score is its summary's logit plus 2 log s,
   because a tight block is served well by its summary. From keep=0.15 on, the logit gives way to
   the norm of the block's shares in the 64 queries' softmaxes, which repays its cost there.

The Triton kernels find medians from bins and directions from 256 tokens, in two rounds if a part is
short, so their orders differ from these. ../reference.py has steps 3 and 4 in float64.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchattn_ops.common.qkv import SOL_BLOCK, count_blocks
from torchattn_ops.core.arithmetic import cdiv
from torchattn_ops.ops.sparse.blocks import (
    FEATURES,
    GOLDEN,
    LEAST_SPREAD,
    MOST_LIFT,
    MOST_SPREAD,
    OUTLIER_BITS,
    ROUNDS,
    SAMPLE,
    rotation,
)
from torchattn_ops.ops.sparse.spec import SolCall
from torchattn_ops.ops.sparse.torch.attend import Tokens, in_blocks


class Grouped(NamedTuple):
    tokens: Tokens  # in the two orders below
    query_order: Tensor
    key_order: Tensor
    q_power: Tensor  # [B, KV heads, D]: each channel's mean square in Q


def group_by_content(call: SolCall, tokens: Tokens) -> Grouped:
    """Sort one pass's queries and keys so that each 64 consecutive ones are alike."""
    q, k, v, bias = tokens
    live = tokens.live()
    q_mean, q_covariance = _moments(q.unflatten(1, (k.shape[1], -1)), None)
    k_mean, k_covariance = _moments(k[:, :, None], live)
    q_square = q_covariance + q_mean.mT * q_mean
    # Two keys are alike if queries give them like logits, and the other way round.
    q_features = (tokens.by_kv_head(q) - q_mean) @ _basis(k_covariance, q_covariance)
    k_features = (k - k_mean) @ _basis(q_square, k_covariance)
    query_order = _order(q_features.view(*q.shape[:3], -1), None, call.query_sink())
    key_order = _order(k_features, live, call.key_sink())
    in_order = Tokens(
        q=q.take_along_dim(query_order[..., None], 2),
        k=k.take_along_dim(key_order[..., None], 2),
        v=v.take_along_dim(key_order[..., None], 2),
        bias=None if bias is None else bias.gather(2, key_order),
    )
    return Grouped(in_order, query_order, key_order, q_square.diagonal(0, 2, 3))


def _moments(x: Tensor, live: Tensor | None) -> tuple[Tensor, Tensor]:
    """The mean [B, KV heads, 1, D] and covariance of a sample of [B, KV heads, group, T, D]."""
    index = torch.arange(SAMPLE, device=x.device)
    token = index * GOLDEN % 2**32 * x.shape[3] // 2**32
    x = x[:, :, index % x.shape[2], token].nan_to_num(0.0, 0.0, 0.0)
    size = x.abs().amax(3, keepdim=True)
    binade = size.frexp().exponent.float().where(size > 0, torch.nan)  # hidden keys are zero
    counted = ~(binade > _median(binade) + OUTLIER_BITS)
    counted = counted if live is None else counted & live[:, :, token]
    count = counted.sum(2, keepdim=True).clamp_min(1)
    mean = (x * counted).sum(2, keepdim=True) / count
    x = (x - mean) * counted
    return mean, x.mT @ x / count


def _median(x: Tensor) -> Tensor:
    """The lower median along dimension 2, ignoring NaN. torch's is not deterministic on a GPU."""
    middle = (x.isfinite().sum(2, keepdim=True) - 1).clamp_min(0) // 2
    return x.sort(2).values.gather(2, middle)


def _basis(metric: Tensor, covariance: Tensor) -> Tensor:
    """The first FEATURES columns of a pivoted Cholesky factor of `metric`, [..., D, FEATURES].

    Pivots are chosen where the tokens, whose `covariance` is given, differ most.
    """
    basis = metric.new_zeros(*metric.shape[:-1], FEATURES)
    diagonal = left = metric.diagonal(0, -2, -1)
    for column in range(min(FEATURES, metric.shape[-1])):
        left = left.where(left > 1e-5 * diagonal, 0)
        pivot = (left * covariance.diagonal(0, -2, -1)).argmax(-1)[..., None, None]
        row = metric.take_along_dim(pivot, -2) - basis.take_along_dim(pivot, -2) @ basis.mT
        size = left.take_along_dim(pivot[..., 0], -1)
        basis[..., column] = (row[..., 0, :] * size.rsqrt()).where(size > 0, 0)
        left = left - basis[..., column].square()
    return basis


def _order(features: Tensor, live: Tensor | None, sink: tuple[int, int]) -> Tensor:
    """Order the tokens by halving all but the sink's blocks until each part is one block."""
    *leading, tokens, _ = features.shape
    features, device = features.nan_to_num(0.0, 0.0, 0.0).flatten(0, 1), features.device
    head = torch.arange(len(features), device=device)[:, None, None]
    # The place past the last token stands for every place that a part does not have.
    order = (torch.arange(tokens + 1, device=device) + rotation(sink, tokens)) % tokens
    order = order.repeat(len(features), 1)
    fixed = count_blocks(sink[1] - sink[0])
    blocks = count_blocks(tokens) - fixed
    for level in range(max(blocks - 1, 0).bit_length()):
        halves = torch.arange(2 ** (level + 1) + 1, device=device) * blocks // 2 ** (level + 1)
        bounds = ((fixed + halves) * SOL_BLOCK).clamp_max(tokens)[:, None]
        start, middle, end = bounds[:-1:2], bounds[1::2], bounds[2::2]
        places = start + torch.arange(cdiv(blocks, 2**level) * SOL_BLOCK, device=device)
        exists = places < end
        places = places.where(exists, tokens)
        members = order[:, places]
        counted = exists if live is None else exists & live.flatten(0, 1)[head, members, 0]
        along = _along_widest(features[head, members], counted.expand_as(members))
        rank = along.masked_fill(~counted, torch.inf).argsort(stable=True).argsort()
        moved = (rank >= middle - start).byte().argsort(stable=True)
        order[:, places] = members.gather(2, moved)
    return order[:, :tokens].unflatten(0, leading)


def _along_widest(x: Tensor, counted: Tensor) -> Tensor:
    """Project [..., n, FEATURES] onto the direction that splits them best, giving [..., n]."""
    weight = counted[..., None].float()
    x = (x - (x * weight).sum(-2, keepdim=True) / weight.sum(-2, keepdim=True)) * weight
    along = x  # a column for each trial direction, at first the features themselves
    for _ in range(ROUNDS):
        gaps = (along > 0).to(x.dtype).mT @ x / x.shape[-2]
        along = x @ gaps.mT
    widest = gaps.square().sum(-1, keepdim=True).argmax(-2, keepdim=True)
    return along.take_along_dim(widest, -1)[..., 0].nan_to_num(0.0)


class Spread:
    """The corrections that summaries and scores get from the spread within each block."""

    def __init__(self, grouped: Grouped, scale: float) -> None:
        self._tokens = tokens = grouped.tokens
        self._scale, shares = scale, tokens.shares()
        k, v = (in_blocks(x) - tokens.means(x)[..., None, :] for x in (tokens.k, tokens.v))
        power = grouped.q_power[:, :, None, None] * scale**2
        # For each block, the deviation of a usual query's logits, and that of the values.
        spreads = ((x * shares).sum((3, 4)).sqrt() for x in (k.square() * power, v.square()))
        self._logits, self._values = (x.where(x < MOST_SPREAD, 0) for x in spreads)
        counted = (self._logits > LEAST_SPREAD) & (self._values > LEAST_SPREAD)
        k, v = (
            (x / size[..., None, None]).masked_fill(~counted[..., None, None], 0).flatten(2, 3)
            for x, size in ((k * shares, self._logits), (v, self._values))
        )
        self._slope = k.mT @ v / counted.sum(2).clamp_min(1)[..., None, None]

    def lift(self) -> Tensor:
        """What to add to each summary's logit, [B, KV heads, blocks]."""
        half = self._logits.square() / 2
        return half / (1 + half / MOST_LIFT)

    def need(self) -> Tensor:
        """The log of the error that a block's summary makes for each unit of its weight."""
        return 2 * self._logits.clamp_min(LEAST_SPREAD).log()

    def tilt(self, q: Tensor, scores: Tensor) -> Tensor:
        """How far the queries [B, H, blocks, 64, D] draw their summaries' values from the means.

        `scores` are natural logs, [B, H, those blocks, key blocks]; -inf where there is no summary.
        """
        weights, of_head = scores.softmax(3).nan_to_num(0.0), self._tokens.for_each_head
        logits, values = (
            (weights @ of_head(x).clamp_min(LEAST_SPREAD).log()[..., None]).exp()[..., None]
            for x in (self._logits, self._values)
        )
        pull = q @ of_head(self._slope)[:, :, None] * (logits * self._scale)
        return pull * values * torch.rsqrt(1 + pull.square().sum(-1, keepdim=True))
