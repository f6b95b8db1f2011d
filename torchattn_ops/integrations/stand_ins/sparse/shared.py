"""What the sparse stand-ins share: reading a block map, and functions whose method we lack."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from torchattn_ops.common.qkv import count_blocks
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.ops.sparse.patterns import to_block_indices


def map_shape(queries: int, keys: int, block_size: tuple[int, int]) -> tuple[int, int]:
    """The rows and columns of a block map."""
    return count_blocks(queries, block_size[0]), count_blocks(keys, block_size[1])


def block_lists(name: str, block_map: Tensor, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Convert a map in which any nonzero entry is visible to indices and counts.

    Its shape is checked here: from the lists, the op could not tell that columns are missing.
    """
    if not 2 <= block_map.ndim <= 4 or tuple(block_map.shape[-2:]) != shape:
        raise ArgumentError(
            f"{name} must be [B, H, query blocks, key blocks], with {shape[0]} query blocks and "
            f"{shape[1]} key blocks, got shape {tuple(block_map.shape)}"
        )
    return to_block_indices(block_map.bool())


def lacking(name: str, method: str, fix: str) -> Callable[..., NoReturn]:
    """Make a function that a program can import, and that raises if it is called."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{name} is {method}, which torchattn-ops does not have; {fix}")

    refuse.__name__ = refuse.__qualname__ = name
    return refuse
