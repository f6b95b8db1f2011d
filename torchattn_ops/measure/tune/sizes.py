"""The calls that `tune` times, at sizes that suit the GPU's speed and memory."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch

from torchattn_ops.core.registry import specs
from torchattn_ops.core.spec import Call
from torchattn_ops.core.tuning.profile import FEWEST_TOKENS
from torchattn_ops.measure.cases import DSV4_DIM, DSV4_HEADS, Case, Padding, Sparsity, make_inputs
from torchattn_ops.measure.runner import JobContext
from torchattn_ops.measure.timer import Clock, time_ms

_SECONDS_OF_A_CALL = 0.004  # enough to hide the host's time
_SECONDS_OF_THE_LONGEST = 0.04
_MOST_DECODED = 128  # DSV4's queries; more are one sequence's prefill


def case_of(kind: str, dim: int) -> Case:
    """Make a case that is yet to be `resized`. The first six kinds name rows of a profile."""
    sage = Case("sage", (1, 1, dim))
    sol = dataclasses.replace(sage, op="sol", sdpa_layout=True)
    return {
        "dense": sage,
        "causal": dataclasses.replace(sage, causal=True),
        "masked": dataclasses.replace(sage, padding=Padding(1)),
        "fp32": dataclasses.replace(sage, dtype=torch.float32),
        "sol": dataclasses.replace(sol, sparsity=Sparsity(tau=1.0)),
        "content": dataclasses.replace(sol, sparsity=Sparsity(tau=1.0, grouping="content")),
        "query-masked": dataclasses.replace(sage, query_mask=True),
        "listed": dataclasses.replace(sage, op="block_sparse", sparsity=Sparsity(keep=0.25)),
    }[kind]


def resized(case: Case, heads: int, queries: int, keys: int) -> Case:
    # A key mask hides few keys, because the kernels skip those.
    padding = Padding(max(1, keys // 100)) if case.padding.keys else case.padding
    shape, other_keys = (heads, queries, case.shape[2]), None if keys == queries else keys
    return dataclasses.replace(case, shape=shape, other_keys=other_keys, padding=padding)


def checked_call(case: Case, precision: str | None = None) -> Call:
    """Prepare the op's call on tensors without memory, to ask it for its tiles or its kind."""
    args, options = case.arguments(make_inputs(case, torch.device("meta")), precision)
    if case.backward:
        return specs[f"_{case.op}_backward"].prepare(args[0], None, None, *args, **options)
    return specs[case.op].prepare(*args, **options)


class Scale(NamedTuple):
    """How large the timed calls are on this GPU."""

    work: float  # of a timed call, if its lengths allow
    elements: int  # the most in one tensor
    most_tokens: int
    fewest_tokens: int = FEWEST_TOKENS
    checked_tokens: int = 1100  # it ends inside a tile
    budget_ms: float = 60.0  # for each contender in a measurement

    def full(self, case: Case, queries: int, keys: int) -> Case:
        """The case at these lengths, with heads enough to fill the GPU."""
        work = self.work / (8 if case.dtype == torch.float32 else 1)  # SDPA is that much slower
        wanted = max(2, round(work / (queries * keys * case.shape[2])))
        fitting = max(1, self.elements // (max(queries, keys) * case.shape[2]))
        return resized(case, min(wanted, fitting), queries, keys)

    def small(self, case: Case) -> Case:
        """The case at a size whose whole output can be checked."""
        return resized(case, 2, self.checked_tokens, self.checked_tokens)

    def dsv4(self, inputs: str, queries: int) -> Case:
        queries = min(queries, max(1, self.elements // (DSV4_HEADS * DSV4_DIM)))
        shape = (queries, 1) if queries <= _MOST_DECODED else (1, queries)
        return Case("sparse_dsv4", shape, inputs=inputs)


def survey(job: JobContext) -> tuple[float, int]:
    """A job that returns about how much work the device does in a second, and its free bytes."""
    device = job.device
    side = 4096 if device.type == "cuda" else 64
    x = torch.randn(side, side, dtype=torch.float16, device=device)
    ms = min(time_ms(lambda: x @ x, 3, device, Clock.WALL) for _ in range(3))
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 2**32
    return side**3 / 2 / ms * 1e3, free


def scale_for(work_per_second: float, free_bytes: int) -> Scale:
    """Choose the sizes. About ten fp32 tensors of q's size then take a third of what is free."""
    tokens = 32768
    while tokens > 4096 and 2 * tokens**2 * 128 > work_per_second * _SECONDS_OF_THE_LONGEST:
        tokens //= 2
    return Scale(work_per_second * _SECONDS_OF_A_CALL, min(2**26, free_bytes // 128), tokens)
