"""Count where an integration's attention calls went, and why."""

from __future__ import annotations

import uuid
import weakref
from collections import Counter

import torch

from torchattn_ops.core._compat.tracing import run_while_tracing
from torchattn_ops.core.reports import table

NATIVE = "host"  # the route of a call that is left to the library's own attention
SPARSE_ROUTES = ("sol", "sla")
NOT_MAIN = "not the main stream"
DENSE_LAYER = "a dense layer"

_tallies: weakref.WeakValueDictionary[str, Tally] = weakref.WeakValueDictionary()


def joined(*reasons: str) -> str:
    """Join the reasons for a call's route, without empty or repeated ones."""
    return "; ".join(dict.fromkeys([reason for reason in reasons if reason]))


@run_while_tracing
def _note_compiled(tally: str, route: str, reason: str) -> None:
    _tallies[tally].compiled[route, reason] = None


class Tally:
    """Counts calls by (route, reason). Compiled calls are only listed: counting would slow them."""

    def __init__(self) -> None:
        self.calls: Counter[tuple[str, str]] = Counter()
        self.compiled: dict[tuple[str, str], None] = {}
        self._name = uuid.uuid4().hex
        _tallies[self._name] = self

    def add(self, route: str, reason: str = "") -> None:
        if torch.compiler.is_compiling():
            _note_compiled(self._name, route, reason)
        else:
            self.calls[route, reason] += 1

    def __str__(self) -> str:
        rows = [(str(count), *key) for key, count in self.calls.most_common()]
        rows += [("compiled", *key) for key in self.compiled]
        rows.sort(key=lambda row: (row[1] not in SPARSE_ROUTES, row[1] == NATIVE))
        return table([("calls", "route", "why"), *rows], "><<") if rows else "no attention calls"


def has_sparse(calls: Counter[tuple[str, str]] | dict[tuple[str, str], None]) -> bool:
    return any(route in SPARSE_ROUTES for route, _ in calls)


def reasons(calls: Counter[tuple[str, str]]) -> str:
    """Format the calls' reasons and counts as one line."""
    return "; ".join(f"{reason} ({count})" for (_, reason), count in calls.most_common())
