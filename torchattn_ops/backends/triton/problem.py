"""A call of Sage or Sol as its kernels see it: what they are compiled for, and the lengths."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...calls import SageCall, SolCall, output_strides
from ...target import Target
from .arithmetic import cdiv
from .autotune import is_autotuning
from .device.rows import Strides
from .launch import assumptions

_NO_MASK = Strides(batch=0, head=0, token=0, channel=0)


class Variant(NamedTuple):
    """All that a call's kernels are built from. It has no length, so every length shares them."""

    op: str
    target: Target
    sm90: bool
    autotune: bool
    dtype: torch.dtype
    precision: str
    dim: int
    dim_v: int
    wide: bool  # see Format
    assumptions: Hashable
    causal: bool = False
    masked: bool = False
    key_mask: bool = False  # all queries share one row of the mask, or there is none
    exact_variance: bool = False


def _heads_first(values: Sequence[int], layout: str, batch: int) -> Strides:
    """Sizes or strides as (batch, head, token, channel). Packed sequences get `batch`."""
    a, b, c, d = (batch, *values) if layout == "THD" else values
    return Strides(a, b, c, d) if layout == "HND" else Strides(a, c, b, d)


class Problem:
    """A call's sizes and strides. It holds no tensor."""

    def __init__(
        self,
        call: SageCall | SolCall,
        sequences: int | None = None,
        mask_strides: Strides | None = None,
    ) -> None:
        layout, shape, strides = call.layout, call.q.shape, call.q.stride()
        self.batch, self.heads, self.queries, self.dim = _heads_first(shape, layout, 1)
        _, self.kv_heads, self.keys, self.dim_v = _heads_first(call.v.shape, layout, 1)
        self.group = self.heads // self.kv_heads
        self.packed, self.sequences = sequences is not None, sequences or 1
        self.out_shape = (*tuple(shape)[:-1], self.dim_v)
        self.out_strides = output_strides(shape, strides, self.dim_v)
        self._strides = {
            "q_strides": _heads_first(strides, layout, 0),
            "k_strides": _heads_first(call.k.stride(), layout, 0),
            "v_strides": _heads_first(call.v.stride(), layout, 0),
            "out_strides": _heads_first(self.out_strides, layout, 0),
            "mask_strides": mask_strides or _NO_MASK,
        }
        self.scalars: dict[str, Any] = {
            **self._strides,
            "scale": call.scale,
            "kv_heads": self.kv_heads,
            "group": self.group,
            "sequences": self.sequences,
            "queries": self.queries,
            "keys": self.keys,
            "size_class": 0,
        }

    def variant(
        self, call: SageCall | SolCall, target: Target, sm90: bool, **flags: bool
    ) -> Variant:
        strides = self._strides.values()
        return Variant(
            op=call.op,
            target=target,
            sm90=sm90,
            autotune=is_autotuning(),
            dtype=call.q.dtype,
            precision=call.precision_on(target),
            dim=self.dim,
            dim_v=self.dim_v,
            wide=any(each.token >= 2**20 or each.channel >= 2**20 for each in strides),
            assumptions=assumptions(call.tensors(), strides),
            **flags,
        )

    def slots(self, tokens: int, size: int) -> int:
        """Tiles of `size` tokens, with room for ragged ends where sequences are packed."""
        return tokens // size + self.sequences if self.packed else cdiv(tokens, size)

    def new_output(self, q: Tensor) -> Tensor:
        return q.new_empty_strided(self.out_shape, self.out_strides)
