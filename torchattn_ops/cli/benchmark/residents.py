"""Keep the contenders ready to be called: all at once, or one at a time if memory is short."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from torchattn_ops.cli.benchmark import meters
from torchattn_ops.cli.benchmark.contenders import Attend, Contender
from torchattn_ops.core.errors import is_out_of_memory

_T = TypeVar("_T")


class Resident(NamedTuple):
    """A call that has run before, with what it keeps between calls: copies, lists and a graph."""

    attend: Attend  # it also keeps alive the tensors that the graph reads
    timed: Callable[[], object]
    replayed: Tensor | None  # the graph's output


class Residents:
    def __init__(self, graph_replay: bool) -> None:
        self._graph_replay = graph_replay
        self._present: dict[Contender, Resident] = {}
        self._is_crowded = False

    def use(self, who: Contender, job: Callable[[Resident], _T]) -> _T:
        """The job's result. It runs out of memory only if it does so with nobody else resident."""
        if self._is_crowded and who not in self._present:
            self._evict_all()
        try:
            return self._attempt(who, job)
        except Exception as error:
            if not self._present or not is_out_of_memory(error):
                raise
        self._evict_all()  # outside the handler, whose traceback holds the attempt's tensors
        result = self._attempt(who, job)
        self._is_crowded = True
        return result

    def _attempt(self, who: Contender, job: Callable[[Resident], _T]) -> _T:
        resident = self._present.pop(who, None) or self._admit(who)
        result = job(resident)
        self._present[who] = resident
        return result

    def _admit(self, who: Contender) -> Resident:
        attend = who.bind()
        attend()
        if self._graph_replay:
            return Resident(attend, *meters.captured(attend))
        return Resident(attend, attend, None)

    def _evict_all(self) -> None:
        self._present.clear()
        gc.collect()
        torch.cuda.empty_cache()
