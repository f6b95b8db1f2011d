"""Orders in which each 64 consecutive tokens are alike. docs/sparse.md describes the method."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchattn_ops.common.qkv import SOL_BLOCK, count_blocks
from torchattn_ops.ops.sparse.blocks import (
    FEATURES,
    GOLDEN,
    OUTLIER_BITS,
    PLAIN_ROUNDS,
    SAMPLE,
    SIGN_ROUNDS,
    rotation,
)
from torchattn_ops.ops.sparse.spec import SolCall
from torchattn_ops.ops.sparse.torch.tokens import Tokens


class Grouped(NamedTuple):
    tokens: Tokens  # sorted
    query_order: Tensor
    key_order: Tensor
    q_power: Tensor  # [B, KV heads, D]: each channel's mean square in Q


def by_content(call: SolCall, tokens: Tokens) -> Grouped:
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
    """The lower one along dimension 2, NaN aside. torch's own is not deterministic on a GPU."""
    middle = (x.isfinite().sum(2, keepdim=True) - 1).clamp_min(0) // 2
    return x.sort(2).values.gather(2, middle)


def _basis(metric: Tensor, covariance: Tensor) -> Tensor:
    """[..., D, FEATURES] whose product with its transpose is near `metric`, where tokens differ.

    These are the first columns of a pivoted Cholesky factor.
    """
    basis = metric.new_zeros(*metric.shape[:-1], FEATURES)
    whole = left = metric.diagonal(0, -2, -1)
    for column in range(min(FEATURES, metric.shape[-1])):
        left = left.where(left > 1e-5 * whole, 0)
        pivot = (left * covariance.diagonal(0, -2, -1)).argmax(-1)[..., None, None]
        row = metric.take_along_dim(pivot, -2) - basis.take_along_dim(pivot, -2) @ basis.mT
        size = left.take_along_dim(pivot[..., 0], -1)
        basis[..., column] = (row[..., 0, :] * size.rsqrt()).where(size > 0, 0)
        left = left - basis[..., column].square()
    return basis


def _order(features: Tensor, live: Tensor | None, sink: tuple[int, int]) -> Tensor:
    """Halve all but the sink's blocks, again and again, until each part is one block."""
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
        places = start + torch.arange(-(-blocks // 2**level) * SOL_BLOCK, device=device)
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
    """[..., n, FEATURES] -> [..., n]: where each lies along the direction that parts them best."""
    weight = counted[..., None].float()
    x = (x - (x * weight).sum(-2, keepdim=True) / weight.sum(-2, keepdim=True)) * weight
    along = torch.arange(x.shape[-2], device=x.device, dtype=x.dtype)[:, None]
    for trip in range(PLAIN_ROUNDS + SIGN_ROUNDS):
        direction = x.mT @ (along if trip < PLAIN_ROUNDS else along.sign())
        along = x @ (direction / direction.abs().amax(-2, keepdim=True))
    return along[..., 0].nan_to_num(0.0)
