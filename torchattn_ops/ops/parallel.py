"""Notice torch's `context_parallel`, in which a plain tensor holds only one rank's tokens."""

from __future__ import annotations

import sys
from collections.abc import Callable

from torch import Tensor

# torch has no public way to ask. Until this module is imported, the answer is no.
CONTEXT_PARALLEL = "torch.distributed.tensor.experimental._context_parallel._attention"


def context_parallel_sdpa() -> Callable[..., Tensor] | None:
    """The ring attention that `context_parallel` has put in SDPA's place, while it is active."""
    if CONTEXT_PARALLEL not in sys.modules:
        return None
    for wrapper in getattr(sys.modules[CONTEXT_PARALLEL], "_replaced_functions", ()):
        return wrapper
    return None


def refuse_context_parallel(op: str) -> None:
    if op != "sparse_dsv4" and context_parallel_sdpa() is not None:
        raise RuntimeError(
            f"rocmattn::{op} was called inside context_parallel, where it would attend to this "
            "rank's keys only. Call scaled_dot_product_attention here, or leave context_parallel "
            "and use torchattn_ops.distributed.ulysses_sage or ulysses_sol."
        )
