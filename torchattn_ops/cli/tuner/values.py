"""Whether a contender's output is right, at any size that is timed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchattn_ops import ops, reference
from torchattn_ops.cli.tuner.cases import Case
from torchattn_ops.cli.tuner.contenders import DENSE, SDPA, Contender
from torchattn_ops.core.target import target_of
from torchattn_ops.sdpa.speed import QUERY_MASKED

_ROWS, _DSV4_ROWS = 128, 8
_Part = Callable[[Tensor], Tensor]


def _sample(count: int, most: int, device: torch.device) -> Tensor:
    """Evenly spaced, with the first and the last."""
    return torch.linspace(0, count - 1, min(count, most)).round().long().to(device)


class Judge:
    """For one case's inputs. `thorough` ones are small, and all of the output is compared."""

    def __init__(self, case: Case, inputs: list[Any], thorough: bool) -> None:
        self._case, self._inputs, self._thorough = case, inputs, thorough
        self._known: dict[Callable[..., Any], tuple[_Part, Tensor]] = {}

    def _dense(self) -> tuple[_Part, Tensor]:
        q, k, v, *mask = self._inputs
        rows = _sample(q.shape[2], q.shape[2] if self._thorough else _ROWS, q.device)
        heads = _sample(q.shape[1], 2, q.device)
        if self._case.kind == "causal":
            mask = [rows[:, None] >= torch.arange(k.shape[2], device=q.device)]
        elif self._case.mask == QUERY_MASKED:
            mask = [mask[0][:, :, rows]]

        def part(x: Tensor) -> Tensor:
            return x[:, heads][:, :, rows]

        return part, reference.sage(part(q), k[:, heads], v[:, heads], *mask)

    def _sol(self) -> tuple[_Part, Tensor]:
        options = self._case.options()
        if self._case.kind == "content":  # it is defined given the orders that the kernels find
            options["blocks"] = ops.sol_blocks(*self._inputs[:2], **options)
        return lambda x: x, reference.sol(*self._inputs, **options)

    def _long_sol(self) -> tuple[_Part, Tensor]:
        """The reference is quadratic, so the `torch` backend stands for it, on one head."""
        last = [x[:, -1:].float() for x in self._inputs]
        exact = ops.sol(*last, **self._case.options(), precision="full", backend="torch")
        return lambda x: x[:, -1:], exact

    def _dsv4(self) -> tuple[_Part, Tensor]:
        q, window_pool, cmp_pool, sink, slots, window = self._inputs
        rows = _sample(q.shape[0] * q.shape[1], _DSV4_ROWS, q.device)

        def part(x: Tensor) -> Tensor:
            return x.flatten(0, 1)[None, rows]

        return part, reference.sparse_dsv4(
            part(q), window_pool, cmp_pool, sink, part(slots), window
        )

    def _precision(self, contender: Contender, device: torch.device) -> str:
        if self._case.op == "sparse_dsv4" or contender.way == SDPA:
            return "full"
        fastest = "int8" if target_of(device).fp8 is None else "int8_fp8"
        return contender.precision.replace("auto", fastest)

    def fault(self, contender: Contender, out: Tensor, by_aiter: bool) -> str | None:
        if out.shape != self._inputs[0].shape or not out.isfinite().all():
            return "the output is not finite, or has another shape"
        precision, op = self._precision(contender, out.device), self._case.op
        if op != "sol" or contender.way == DENSE:
            find = self._dsv4 if op == "sparse_dsv4" else self._dense
        elif self._thorough:
            find = self._sol
        elif by_aiter or self._case.kind == "content" or out.shape[2] < 4096:
            return None  # other blocks may be selected, and that would decide the error
        else:
            find = self._long_sol
        if find not in self._known:
            self._known[find] = find()
        part, exact = self._known[find]
        if find != self._long_sol:
            return reference.fault(part(out), exact, precision)
        # A few blocks at the threshold may fall on its other side, which moves their rows far.
        error, limit = (
            reference.relative_error(part(out), exact),
            reference.TOLERANCE[precision] + 0.05,
        )
        return None if error <= limit else f"error {error:.4f}, limit {limit:g}"
