"""The name `F.scaled_dot_product_attention`, which some calls need to be torch's own for a moment.

A subclass or a mode may recognise SDPA by `func is F.scaled_dot_product_attention`, and would take
a patched one for another function. Other threads get exact attention for that moment.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch.nn.functional as F
from torch import Tensor

from torchattn_ops.core._compat.torch import native_sdpa
from torchattn_ops.core.locks import in_forked_child, new_lock

Sdpa = Callable[..., Tensor]

lock = new_lock()  # never held during a call of SDPA
_hiding: list[int] = []  # a thread for each such call
_hidden: list[Sdpa] = []  # what the name will be afterwards


def bound() -> Sdpa:
    function = F.scaled_dot_product_attention
    return _hidden[0] if _hidden and function is native_sdpa else function


def bind(function: Sdpa) -> None:
    """The caller holds the lock."""
    if _hiding:
        _hidden[:], function = [function], native_sdpa
    else:
        _hidden.clear()
    F.scaled_dot_product_attention = function


@contextlib.contextmanager
def showing_torchs() -> Iterator[None]:
    with lock:
        _hiding.append(thread := threading.get_ident())
        bind(bound())
    try:
        yield
    finally:
        with lock:
            _hiding.remove(thread)
            bind(bound())


def _forget_other_threads() -> None:
    _hiding[:] = [thread for thread in _hiding if thread == threading.get_ident()]
    bind(bound())


in_forked_child(_forget_other_threads)
