"""The order in which a model's attention nodes are offered a call."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchattn_ops.integrations.comfyui.preferences import preferred
from torchattn_ops.integrations.tally import NATIVE

if TYPE_CHECKING:
    from torchattn_ops.integrations.comfyui.override import Patch

Attention = Callable[..., Tensor]  # takes q, k, v, heads and ComfyUI's other arguments
Override = Callable[..., Tensor]  # takes the `Attention` for what it declines, and then the same

TAKEN = "taken by another attention node"


class _Nesting(threading.local):
    is_inside = False  # an override that gets a declined call may call an older chain of ours


_nesting = _Nesting()


def _comfyuis_attention() -> Any:
    return getattr(sys.modules.get("comfy.ldm.modules.attention"), "optimized_attention", None)


class Chain:
    """An override that offers a call to our sparse node, another author's, and then our dense one.

    Nothing tells whether the other node is sparse, so our dense one gets only what that declines.
    """

    def __init__(self, sparse: Patch | None, other: Override | None, dense: Patch | None) -> None:
        self.sparse, self.other, self.dense = sparse, other, dense
        # With this attribute, ComfyUI passes q, k and v in containers whose taker can free them,
        # but does not say which function the model called. So it is set only where it gains.
        if self._passes_containers_on():
            self.container_function = self._with_containers

    @classmethod
    def joined(cls, override: Override | None, patch: Patch) -> Chain:
        """Add a node to a model's override. It replaces an earlier one of ours of its own kind."""
        old = override if isinstance(override, Chain) else cls(None, override, None)
        if patch.is_dense:
            return cls(old.sparse, old.other, patch)
        return cls(patch, old.other, old.dense)

    def __deepcopy__(self, memo: Any) -> Chain:
        return self  # some nodes copy the options deeply, which must not copy the model

    def _passes_containers_on(self) -> bool:
        if self.other is not None:  # its `container_function` could not fall back on our dense node
            return self.dense is None and hasattr(self.other, "container_function")
        if any(patch and patch.preferences.are_followed for patch in (self.sparse, self.dense)):
            return True
        return getattr(_comfyuis_attention(), "container_function", None) is not None

    @torch.compiler.disable
    def __call__(self, func: Attention, *args: Any, **keywords: Any) -> Tensor:
        return self._attend(self.other, func, args, keywords)

    @torch.compiler.disable
    def _with_containers(self, *args: Any, **keywords: Any) -> Tensor:
        others = getattr(self.other, "container_function", None)
        return self._attend(None, others or preferred() or _comfyuis_attention(), args, keywords)

    def _attend(self, other: Override | None, last: Attention, args: Any, keywords: Any) -> Tensor:
        sparse, dense = (None, None) if _nesting.is_inside else (self.sparse, self.dense)
        attend = last
        if dense is not None:
            attend = functools.update_wrapper(functools.partial(dense.attend, last), last)
        if other is not None:
            attend = functools.partial(other, attend)
        if sparse is not None:
            attend = functools.partial(sparse.attend, attend)
        was_inside, _nesting.is_inside = _nesting.is_inside, True
        offered = dense.tally.calls.total() if dense else 0
        try:
            result = attend(*args, **keywords)
        finally:
            _nesting.is_inside = was_inside
        if dense is not None and dense.tally.calls.total() == offered:
            dense.tally.add(NATIVE, TAKEN)
        return result
