"""`patch_sdpa`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torchattn_ops.sdpa.binding import Binding
from torchattn_ops.sdpa.policy import Policy, make_policy


class Patch:
    """A patch that is in force until `undo`, or until its `with` block ends."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._binding = Binding(policy=policy)

    def undo(self) -> None:
        """End this patch. Patches may end in any order, and ending one twice does nothing."""
        self._binding.undo()

    def __enter__(self) -> Patch:
        if not self._binding.active:
            raise RuntimeError("this patch has been undone; call patch_sdpa() again for a new one")
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_sdpa(
    min_tokens: int | None = None,
    strict: bool = False,
    *,
    precision: str = "auto",
    backend: str = "auto",
    smooth_k: bool = True,
    sol: bool | Mapping[str, Any] = False,
    sol_min_tokens: int = 0,
) -> Patch:
    """Send `F.scaled_dot_product_attention` to the ops, from now on and in every thread.

    Use the result in a `with` statement, or call its `undo`. The innermost patch decides.

    Args:
        min_tokens: replace calls with at least this many queries and keys. None replaces a call
            only where that is expected to be faster, or torch has no fused kernel; never on a CPU.
        strict: raise BackendError for a call that no op can serve (dropout, training, float64,
            ...) instead of leaving it to torch. A call that would merely not gain never raises.
        precision, backend, smooth_k: as for `sage`.
        sol: True, or keywords of `sol` such as `{"tau": 1.5}`, to use Sol for calls that are not
            causal, have no more queries than keys, and no mask or one over keys. Sol is lossy.
        sol_min_tokens: calls with fewer queries use Sage instead of Sol.
    """
    policy = make_policy(
        min_tokens, strict, precision=precision, backend=backend, smooth_k=smooth_k, sol=sol,
        sol_min_tokens=sol_min_tokens,
    )  # fmt: skip
    return Patch(policy)
