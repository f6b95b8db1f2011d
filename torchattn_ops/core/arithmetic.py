"""Integer arithmetic on the host, where Triton's `cdiv` and `next_power_of_2` take microseconds."""

import math

from torch import Tensor


def alignment(tensor: Tensor) -> int:
    """The alignment of the tensor's address in bytes, up to 16.

    A fake tensor, which `explain` may be given, has no address and counts as aligned.
    """
    is_fake = type(tensor) is not Tensor and tensor.untyped_storage().device.type == "meta"
    return 16 if is_fake else math.gcd(16, tensor.data_ptr())


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def padded(dim: int) -> int:
    """Round a head dimension up to a size that `tl.dot` takes: a power of two, at least 32."""
    return power_of_two(dim) if dim > 32 else 32


def even_parts(count: int, most: int) -> list[range]:
    """Split `range(count)` into the fewest parts of at most `most`; only the last is shorter."""
    if count <= most:
        return [range(count)]
    size = cdiv(count, cdiv(count, most))
    return [range(first, min(first + size, count)) for first in range(0, count, size)]
