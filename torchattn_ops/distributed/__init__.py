"""Ulysses attention: each rank holds some of the tokens, and attends with some of the heads.

DTensor inputs need nothing from here: pass them to the ops themselves.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.distributed import ulysses  # noqa: F401 (it registers the ops)
from torchattn_ops.sdpa.call import is_dtensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

__all__ = ["ulysses_sage", "ulysses_sol"]


def _group_name(group: Any, *tensors: Tensor | None) -> str:
    if any(is_dtensor(tensor) for tensor in tensors):
        raise ArgumentError("a DTensor knows how it is sharded; pass it to sage or sol itself")
    if group is None:
        return ""
    if type(group).__name__ == "DeviceMesh":
        if group.ndim != 1:
            raise ArgumentError("group must be one dimension of the mesh, such as mesh['sp']")
        group = group.get_group()
    if isinstance(group, (int, str)):  # new_group gives an int to ranks that are not members
        raise ArgumentError(f"group must be a process group that this rank is in, got {group!r}")
    return group.group_name


def ulysses_sage(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    attn_sink: Tensor | None = None,
    *,
    group: ProcessGroup | DeviceMesh | None = None,
    **options: Any,
) -> Tensor:
    """`sage` over a sequence that is split among ranks. Every rank of the group must call it.

    Args:
        q, k, v: this rank's consecutive tokens, rank 0 holding the first. Their number may differ
            between ranks.
        attn_mask: the mask of the whole sequence, the same on every rank.
        attn_sink: all heads' logits, the same on every rank. The ranks' gradients for it add up
            to the whole gradient.
        group: a process group or a one-dimensional device mesh; the default is all ranks.
        options: the keywords of `sage`. `is_causal`, `window` and `align` refer to the whole
            sequence.

    Returns:
        This rank's rows of the result. If one rank runs its backward, every rank must.
    """
    name = _group_name(group, q, k, v, attn_mask, attn_sink)
    return torch.ops.rocmattn._ulysses_sage.default(name, q, k, v, attn_mask, attn_sink, **options)


def ulysses_sol(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    group: ProcessGroup | DeviceMesh | None = None,
    **options: Any,
) -> Tensor:
    """`sol` over a sequence that is split among ranks, with the arguments of `ulysses_sage`.

    It has no `attn_sink`. The mask, the blocks and the sink refer to the whole sequence.
    """
    name = _group_name(group, q, k, v, attn_mask)
    return torch.ops.rocmattn._ulysses_sol.default(name, q, k, v, attn_mask, **options)
