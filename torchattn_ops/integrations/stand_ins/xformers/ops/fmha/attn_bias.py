"""xformers' biases. Each holds the ops' `is_causal`, `window` and `align`, and its sequences."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torchattn_ops.common.visibility import Visibility
from torchattn_ops.core.checks import plain
from torchattn_ops.core.errors import ArgumentError

Device = torch.device | str
_B = TypeVar("_B", bound="AttentionBias")
_P = TypeVar("_P", bound="_Packed")
_D = TypeVar("_D", bound="BlockDiagonalMask")
_K = TypeVar("_K", bound="BlockDiagonalPaddedKeysMask")


def _counts(name: str, values: Iterable[int]) -> list[int]:
    listed = values.tolist() if isinstance(values, Tensor) else [plain(n) for n in values]
    if not listed or min(listed) < 0:
        raise ArgumentError(f"{name} must list at least one length, and none below 0; got {listed}")
    return listed


def _upload(values: list[int], device: Device | None) -> Tensor:
    """Copy integers to the device, by default the current GPU, without waiting for it."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    on_host = torch.tensor(values, dtype=torch.int32, device="cpu")
    if torch.device(device).type == "cuda" and not is_compiling():
        on_host = on_host.pin_memory()
    return on_host.to(device, non_blocking=True)


class _SeqLenInfo:
    """Where each sequence of a pack lies, on the host (`_py`) and on the device.

    With `padding`, sequences begin that many rows apart, and `seqlen` holds their lengths.
    """

    seqlen: Tensor

    def __init__(self, lengths: list[int], device: Device | None, padding: int = 0) -> None:
        self.seqlen_py, self.padding = lengths, padding
        self.min_seqlen, self.max_seqlen = min(lengths), max(lengths)
        self.seqstart_py = [0, *itertools.accumulate([padding or length for length in lengths])]
        self.seqstart = _upload(self.seqstart_py, device)
        if padding:
            self.seqlen = _upload(lengths, device)

    def to(self, device: Device) -> _SeqLenInfo:
        moved = copy.copy(self)
        moved.seqstart = self.seqstart.to(device)
        if self.padding:
            moved.seqlen = self.seqlen.to(device)
        return moved

    def intervals(self) -> Iterator[tuple[int, int]]:
        for start, length in zip(self.seqstart_py, self.seqlen_py, strict=False):
            yield start, start + length

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Cut a pack [1, total, ...] into batches of these sizes, by default all 1."""
        if x.shape[0] != 1 or x.shape[1] != self.seqstart_py[-1]:
            raise ArgumentError(
                f"only a [1, {self.seqstart_py[-1]}, ...] can be split, got {tuple(x.shape)}"
            )
        batches, first = [], 0
        for size in batch_sizes or [1] * len(self.seqlen_py):
            rows = x[0, self.seqstart_py[first] : self.seqstart_py[first + size]]
            batches.append(rows.unflatten(0, (size, rows.shape[0] // max(size, 1))))
            first += size
        return batches


class AttentionBias:
    """Which keys each query sees."""

    is_causal = False
    window: tuple[int, int] | None = None
    align = "upper_left"

    def _limit(self, window_size: int) -> None:
        """Let a query see only this many keys, which end at its own position."""
        if window_size <= 0:
            raise ArgumentError(f"window_size must be at least 1, got {window_size}")
        self._window_size, self.window = window_size, (window_size - 1, 0)

    def _limit_sides(self, window_left: int, window_right: int) -> None:
        self.window_left, self.window_right = self.window = window_left, window_right
        if min(self.window) < 0:
            raise ArgumentError(f"window_left and window_right must be 0 or more: {self.window}")

    def _blocks(self, queries: int, keys: int) -> Iterable[tuple[tuple[int, int], tuple[int, int]]]:
        """For each sequence, the intervals of its queries and of its keys."""
        return [((0, queries), (0, keys))]

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        """The bias as an additive tensor of this shape, [..., Mq, Mk]."""
        left, right = self.window or (None, 0 if self.is_causal else None)
        visibility = Visibility(left, right, self.align == "lower_right")
        bias = torch.full(shape[-2:], -math.inf, dtype=dtype, device=device)
        for rows, columns in self._blocks(*shape[-2:]):
            block = bias[slice(*rows), slice(*columns)]
            indices = [torch.arange(size, device=device) for size in block.shape]
            block.masked_fill_(~visibility.band(*block.shape).hidden(*indices), 0)
        return bias.expand(*shape).contiguous()

    def to(self: _B, device: Device) -> _B:
        return self


class LowerTriangularMask(AttentionBias):
    """Query i sees the keys up to i."""

    is_causal = True

    def add_bias(self, bias: Tensor) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        return super().materialize(shape, dtype, device) + self._bias

    def to(self, device: Device) -> LowerTriangularMaskWithTensorBias:
        return self.add_bias(self._bias.to(device))


class LowerTriangularFromBottomRightMask(AttentionBias):
    """Causal, with the last query at the last key."""

    is_causal, align = True, "lower_right"

    def make_local_attention(self, window_size: int) -> LowerTriangularFromBottomRightMask:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    def __init__(self, _window_size: int) -> None:
        self._limit(_window_size)


class LocalAttentionFromBottomRightMask(AttentionBias):
    """A window on both sides of each query, with the last query at the last key."""

    align = "lower_right"

    def __init__(self, window_left: int, window_right: int) -> None:
        self._limit_sides(window_left, window_right)


class _Packed(AttentionBias):
    """Sequences that lie behind one another in a batch of 1, and do not see one another."""

    def __init__(self, q_seqinfo: _SeqLenInfo, k_seqinfo: _SeqLenInfo) -> None:
        counts = len(q_seqinfo.seqlen_py), len(k_seqinfo.seqlen_py)
        if counts[0] != counts[1]:
            raise ArgumentError(f"q_seqlen and kv_seqlen must be equally long, got {counts}")
        self.q_seqinfo, self.k_seqinfo = q_seqinfo, k_seqinfo

    def _blocks(self, queries: int, keys: int) -> Iterable[tuple[tuple[int, int], tuple[int, int]]]:
        totals = self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1]
        if (queries, keys) != totals:
            raise ArgumentError(f"shape must end in {totals}, got {(queries, keys)}")
        return zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True)

    def sequences_on(self, device: torch.device) -> tuple[_SeqLenInfo, _SeqLenInfo]:
        """The queries' and the keys' sequences. If they must move to the device, they stay."""
        queries, keys = self.q_seqinfo, self.k_seqinfo
        if queries.seqstart.device != device or keys.seqstart.device != device:
            self.q_seqinfo, self.k_seqinfo = queries, keys = queries.to(device), keys.to(device)
        return queries, keys

    def to(self: _P, device: Device) -> _P:
        moved = copy.copy(self)
        moved.q_seqinfo, moved.k_seqinfo = self.q_seqinfo.to(device), self.k_seqinfo.to(device)
        return moved


def _lengths(batches: Sequence[Tensor]) -> list[int]:
    return [x.shape[1] for x in batches for _ in range(x.shape[0])]


def _pack(batches: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten(0, 1) for x in batches]).unsqueeze(0)


class BlockDiagonalMask(_Packed):
    """Each query sees the keys of its own sequence."""

    _is_local = False

    def __init__(
        self,
        q_seqinfo: _SeqLenInfo,
        k_seqinfo: _SeqLenInfo,
        _batch_sizes: Sequence[int] | None = None,
        _window_size: int | None = None,
    ) -> None:
        super().__init__(q_seqinfo, k_seqinfo)
        self._batch_sizes = _batch_sizes
        if self._is_local:
            self._limit(_window_size or 0)

    @classmethod
    def from_seqlens(
        cls: type[_D],
        q_seqlen: Iterable[int],
        kv_seqlen: Iterable[int] | None = None,
        *,
        device: Device | None = None,
    ) -> _D:
        queries = _SeqLenInfo(_counts("q_seqlen", q_seqlen), device)
        lengths = queries.seqlen_py if kv_seqlen is None else _counts("kv_seqlen", kv_seqlen)
        return cls(
            queries, queries if lengths == queries.seqlen_py else _SeqLenInfo(lengths, device)
        )

    @classmethod
    def from_tensor_list(cls: type[_D], tensors: Sequence[Tensor]) -> tuple[_D, Tensor]:
        """Pack batches [B, M, ...] of different lengths. `split` takes them apart again."""
        bias = cls.from_seqlens(_lengths(tensors), device=tensors[0].device)
        bias._batch_sizes = [x.shape[0] for x in tensors]
        return bias, _pack(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls: type[_D],
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple[_D, Tensor, Tensor, Tensor | None]:
        sizes = [x.shape[0] for x in tensors_q]
        values = tensors_k if tensors_v is None else tensors_v
        if sizes != [x.shape[0] for x in tensors_k] or _lengths(values) != _lengths(tensors_k):
            raise ArgumentError(
                "tensors_k must have the batch sizes of tensors_q, and the lengths of tensors_v"
            )
        bias = cls.from_seqlens(_lengths(tensors_q), _lengths(tensors_k), device=values[0].device)
        bias._batch_sizes = sizes
        return (
            bias,
            _pack(tensors_q),
            _pack(tensors_k),
            None if tensors_v is None else _pack(values),
        )

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def split(self, tensor: Tensor) -> list[Tensor]:
        if self.q_seqinfo.seqlen_py != self.k_seqinfo.seqlen_py:
            raise ArgumentError("queries and keys differ in length; use split_queries or split_kv")
        return self.split_queries(tensor)

    def _as(self, kind: type[_D], window_size: int | None = None) -> _D:
        return kind(self.q_seqinfo, self.k_seqinfo, self._batch_sizes, window_size)

    def make_causal(self) -> BlockDiagonalMask:
        return self._as(BlockDiagonalCausalMask)

    def make_causal_from_bottomright(self) -> BlockDiagonalMask:
        return self._as(BlockDiagonalCausalFromBottomRightMask)

    def make_local_attention(self, window_size: int) -> BlockDiagonalMask:
        return self._as(BlockDiagonalCausalLocalAttentionMask, window_size)

    def make_local_attention_from_bottomright(self, window_size: int) -> BlockDiagonalMask:
        return self._as(BlockDiagonalCausalLocalAttentionFromBottomRightMask, window_size)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    is_causal = True


class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    _is_local = True


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    is_causal, align = True, "lower_right"


class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    _is_local = True


class BlockDiagonalPaddedKeysMask(_Packed):
    """Packed queries over a KV cache, which has `kv_padding` rows for each sequence.

    The lengths are read from `k_seqinfo.seqlen` on the device, so a program may advance them there.
    """

    align = "lower_right"

    @classmethod
    def from_seqlens(
        cls: type[_K],
        q_seqlen: Iterable[int],
        kv_padding: int,
        kv_seqlen: Iterable[int],
        causal_diagonal: Any = None,  # xformers has no use for it either
        *,
        device: Device | None = None,
    ) -> _K:
        lengths = _counts("kv_seqlen", kv_seqlen)
        if max(*lengths, 1) > kv_padding:
            raise ArgumentError(f"kv_padding {kv_padding} has no room for kv_seqlen {lengths}")
        queries = _SeqLenInfo(_counts("q_seqlen", q_seqlen), device)
        return cls(queries, _SeqLenInfo(lengths, device, kv_padding))

    def make_local_attention(
        self, window_left: int, window_right: int
    ) -> BlockDiagonalPaddedKeysMask:
        sequences = self.q_seqinfo, self.k_seqinfo
        return BlockDiagonalLocalAttentionPaddedKeysMask(*sequences, window_left, window_right)


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    is_causal = True


class BlockDiagonalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    def __init__(
        self, q_seqinfo: _SeqLenInfo, k_seqinfo: _SeqLenInfo, window_left: int, window_right: int
    ) -> None:
        super().__init__(q_seqinfo, k_seqinfo)
        self._limit_sides(window_left, window_right)

    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: Iterable[int],
        kv_padding: int,
        kv_seqlen: Iterable[int],
        window_left: int,
        window_right: int,
    ) -> BlockDiagonalPaddedKeysMask:
        whole = BlockDiagonalPaddedKeysMask.from_seqlens(q_seqlen, kv_padding, kv_seqlen)
        return whole.make_local_attention(window_left, window_right)


class BlockDiagonalCausalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    is_causal = True

    def __init__(self, q_seqinfo: _SeqLenInfo, k_seqinfo: _SeqLenInfo, _window_size: int) -> None:
        super().__init__(q_seqinfo, k_seqinfo)
        self._limit(_window_size)

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Iterable[int], kv_padding: int, kv_seqlen: Iterable[int], window_size: int
    ) -> BlockDiagonalPaddedKeysMask:
        whole = BlockDiagonalPaddedKeysMask.from_seqlens(q_seqlen, kv_padding, kv_seqlen)
        return cls(whole.q_seqinfo, whole.k_seqinfo, window_size)


# A program's own subclass may mean anything, so it is refused, as it is by xformers' kernels.
SERVED = tuple(kind for name, kind in dict(vars()).items() if "Mask" in name)
__all__ = ["AttentionBias", *(kind.__name__ for kind in SERVED)]
