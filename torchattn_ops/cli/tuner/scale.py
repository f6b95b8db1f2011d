"""The sizes of the timed calls, to suit the GPU's speed and memory."""

from __future__ import annotations

from typing import NamedTuple

from torchattn_ops.cli.tuner.cases import DSV4_COLUMNS, DSV4_HEADS, Case, Size
from torchattn_ops.core.tuning.profile import FEWEST_TOKENS

_SECONDS_OF_A_CALL = 0.004  # enough to hide the host's time
_SECONDS_OF_THE_LONGEST = 0.04


class Scale(NamedTuple):
    work: float  # of a timed call, if its lengths allow
    elements: int  # the most in one tensor
    most_tokens: int
    fewest_tokens: int = FEWEST_TOKENS
    checked_tokens: int = 1100  # it ends inside a tile
    dsv4_columns: int = DSV4_COLUMNS
    turn: float = 0.01  # seconds

    def full(self, case: Case, queries: int, keys: int) -> Size:
        """With heads enough to fill the GPU."""
        work = self.work / (8 if case.kind == "fp32" else 1)  # SDPA is that much slower
        wanted = max(2, round(work / (queries * keys * case.dim)))
        fitting = max(1, self.elements // (max(queries, keys) * case.dim))
        return Size(min(wanted, fitting), queries, keys)

    def checked(self) -> Size:
        return Size(2, self.checked_tokens, self.checked_tokens)

    def dsv4(self, queries: int) -> Size:
        fitting = max(1, self.elements // (DSV4_HEADS * 512))
        return Size(DSV4_HEADS, min(queries, fitting), self.dsv4_columns)


def scale_for(work_per_second: float, free_bytes: int) -> Scale:
    """A race holds about ten tensors of q's size, in fp32 at most: a third of what is free."""
    tokens = 32768
    while tokens > 4096 and 2 * tokens**2 * 128 > work_per_second * _SECONDS_OF_THE_LONGEST:
        tokens //= 2
    return Scale(work_per_second * _SECONDS_OF_A_CALL, min(2**26, free_bytes // 128), tokens)
