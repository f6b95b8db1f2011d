"""The bounds within which calls are planned. `testing.override_limits` changes them."""

from __future__ import annotations

from dataclasses import dataclass

from torchattn_ops.core._compat.triton import NEWEST_TESTED, release


@dataclass(slots=True)
class Limits:
    # Between these two, a pass's scratch memory is under half of q, k and v.
    least_scratch_bytes: int = 3 * 2**26
    most_scratch_bytes: int = 2**30
    # Sol's block lists are quadratic in the length, so only this many rows exist at a time.
    list_rows: int = 512
    programs: int = 2**22  # in one launch; HIP counts a grid's threads in 32 bits
    fused_tokens: int = 512  # the longest call whose K and V one launch prepares
    dsv4_splits: int = 32  # of one query's columns
    newest_tested_triton: tuple[int, ...] = NEWEST_TESTED  # later ones are trusted less


limits = Limits()


def triton_is_tested() -> bool:
    return release() <= limits.newest_tested_triton
