"""Helpers for the tests of the schedule, the integrations and the examples."""

from collections import Counter

import torchattn_ops


def ops_run():
    """How often each op has run, on whichever backend this machine routes it to."""
    counts = Counter()
    for (op, _), count in torchattn_ops.call_counts().items():
        counts[op] += count
    return counts
