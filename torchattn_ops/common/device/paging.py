"""Address and load the rows of a paged cache. A row's *slot* is `page * page_size + row`."""

import triton
import triton.language as tl


@triton.jit
def page_and_row(slot: tl.tensor, page_size: tl.tensor, use_int64: tl.constexpr) -> tl.tuple:
    """Return `divmod(slot, page_size)`, unsigned because that divides faster."""
    unsigned: tl.constexpr = tl.uint64 if use_int64 else tl.uint32
    slot, page_size = tl.cast(slot, unsigned), tl.cast(page_size, unsigned)
    page = slot // page_size
    return page, slot - page * page_size


@triton.jit
def load_channels(
    ptr: tl.tensor,
    channel_stride: tl.tensor,
    offsets: tl.tensor,
    live: tl.tensor,
    channels: tl.tensor,
    dim: tl.constexpr,
) -> tl.tensor:
    """Load [rows, channels] from the rows' offsets, with zeros past `dim` and where not `live`."""
    channel, wanted = channels[None, :], live[:, None]
    size: tl.constexpr = tl.constexpr(dim)
    if size % channels.shape[0] != 0 or size & (size - 1) != 0:  # a chunk may pass the end
        wanted &= channel < dim
    start = ptr + offsets[:, None]
    return tl.load(start + channel.to(tl.int64) * channel_stride, wanted, 0.0)
