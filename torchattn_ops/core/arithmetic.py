"""Sizes on the host. Triton's own `cdiv` and `next_power_of_2` take microseconds there."""

import math

from torch import Tensor


def alignment(tensor: Tensor) -> int:
    """In bytes, up to 16. A fake tensor, which `explain` may be given, has no address."""
    is_fake = type(tensor) is not Tensor and tensor.untyped_storage().device.type == "meta"
    return 16 if is_fake else math.gcd(16, tensor.data_ptr())


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The least that is at least `count`."""
    return 1 << (count - 1).bit_length()


def padded(dim: int) -> int:
    """A head dimension, rounded up to what a dot takes."""
    return power_of_two(dim) if dim > 32 else 32


def even_parts(count: int, most: int) -> list[range]:
    """`range(count)` in the fewest parts of at most `most`, all but the last of one size."""
    if count <= most:
        return [range(count)]
    size = cdiv(count, cdiv(count, most))
    return [range(first, min(first + size, count)) for first in range(0, count, size)]
