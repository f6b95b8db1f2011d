"""The backward of a softmax with a sink, in PyTorch. The ops' `torch` backends are built on it."""

from __future__ import annotations

import torch
from torch import Tensor

# The kernels take a sink to leave its row at least this share, so that they can divide by it.
LEAST_LOG2_SHARE = -60.0


def sink_share(lse: Tensor, sink: Tensor) -> Tensor:
    """The share of a row's weight that its keys keep beside `attn_sink`; finite without keys."""
    return lse.clamp_min(torch.finfo(lse.dtype).min).sub_(sink).sigmoid_()


def softmax_backward(
    logits: Tensor, grad_weights: Tensor, grad_lse: Tensor | None = None, sink: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the weights, the gradient of the logits, and each row's gradient of the sink.

    `grad_weights` is `grad_out @ v.mT`, and is overwritten. `grad_lse` and `sink` broadcast to one
    number for each row. A row that sees no key has no gradient.
    """
    is_empty = logits.amax(-1, keepdim=True) == -torch.inf
    weights, grad_sink = logits.softmax(-1).masked_fill_(is_empty, 0), None
    delta = (weights * grad_weights).sum(-1, keepdim=True)
    if sink is not None:
        share = sink_share(logits.logsumexp(-1, keepdim=True), sink)
        grad_sink = (share - 1) * share * delta
        grad_weights, delta = grad_weights.mul_(share), share * share * delta
    if grad_lse is not None:
        delta = delta - grad_lse.masked_fill(is_empty, 0)
    grad_logits = grad_weights.sub_(delta).mul_(weights)
    return weights if sink is None else weights * share, grad_logits, grad_sink


def partial_softmax_backward(
    logits: Tensor, grad_weights: Tensor, lse: Tensor, delta: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the weights and the gradient of the logits, for some of a softmax's keys.

    `lse` and `delta`, which is `grad_out . out` less the gradient of the LSE, are the whole row's.
    The keys' share of the weight is at most 1, however `lse` was rounded.
    """
    own_lse = logits.logsumexp(-1, keepdim=True)
    share = (own_lse - lse).clamp_max_(0).exp_()
    weights = logits.softmax(-1).mul_(share)
    is_empty = own_lse == -torch.inf  # such a row's `lse` and `delta` may be anything
    grad_logits = grad_weights.sub_(delta).mul_(weights)
    return weights.masked_fill_(is_empty, 0), grad_logits.masked_fill_(is_empty, 0)
