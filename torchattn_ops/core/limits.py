"""The bounds within which calls are planned. `testing.override_limits` changes them."""

from __future__ import annotations

from dataclasses import dataclass

from torchattn_ops.core._compat.triton import NEWEST_TESTED, release


@dataclass(slots=True)
class Limits:
    # A pass may take half the size of q, k and v as scratch memory, clamped to this range.
    least_scratch_bytes: int = 3 * 2**26
    most_scratch_bytes: int = 2**30
    # Sol's block lists are quadratic in the length, so only this many rows exist at a time.
    list_rows: int = 512
    programs: int = 2**22  # the most in one launch; HIP counts a grid's threads in 32 bits
    fused_keys: int = 512  # up to this length, one launch calibrates and quantises
    dsv4_splits: int = 32  # the most programs that share one query's columns
    split_keys: int = 4096  # paged decoding splits a longer sequence even if the GPU is full
    indexer_scores: int = 2**25  # the most of the indexer's scores that exist at a time
    indexer_chunk: int = 4096  # the scores that one program selects from, if `topk` is small
    newest_tested_triton: tuple[int, ...] = NEWEST_TESTED  # see `triton_is_tested`


limits = Limits()


def triton_is_tested() -> bool:
    """Whether we know this Triton's internals.

    If not, the sm90 kernels are checked before use, and compiled kernels are not shared between
    lengths.
    """
    return release() <= limits.newest_tested_triton
