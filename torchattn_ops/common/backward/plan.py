"""Plan the backward's launches. An op's own plan adds its masks, bounds or block lists."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.common.backward.grad_kv import grad_kv_kernel
from torchattn_ops.common.backward.grad_q import grad_q_kernel
from torchattn_ops.common.backward.program import MOST_VISITED, STATISTICS, Form
from torchattn_ops.common.backward.spec import Backward
from torchattn_ops.common.backward.tiles import BackwardOffers
from torchattn_ops.common.backward.torch import LEAST_LOG2_SHARE, sink_share
from torchattn_ops.common.problem import Problem, Variant
from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.core.arithmetic import alignment, cdiv, even_parts, padded
from torchattn_ops.core.cache import built
from torchattn_ops.core.counts import uncounted
from torchattn_ops.core.dispatch import serve
from torchattn_ops.core.launch import Launch, Values, assumptions, tiled_launch
from torchattn_ops.core.limits import limits
from torchattn_ops.core.plan import Buffer, Plan
from torchattn_ops.core.registry import specs
from torchattn_ops.core.strides import output_strides

_SPLIT_QUERIES = 512  # the fewest that are worth a program of their own
_ABSENT = dict.fromkeys(
    ("grad_lse", "given_lse", "sink", "sink_terms", "mask", "live", "cu_q", "cu_k", "indices",
     "counts", "weighted_counts", "summary_bias", "k_means", "v_means", "means_centre", "shares",
     "grad_k_means", "grad_v_means")
)  # fmt: skip
_means_kernel = grad_kv_kernel.renamed("grad_means_kernel")


class _Variant(NamedTuple):
    """All that the backward kernels are compiled from."""

    forward: Variant
    offers: BackwardOffers
    negative: bool
    additive: bool
    key_mask: bool
    token_strides: tuple[int, int] | None
    optional: tuple[str, ...]  # the optional tensors that are given


class _Kernels:
    """The kernels of one variant, which calls of every length share."""

    def __init__(self, key: _Variant) -> None:
        variant, target = key.forward, key.forward.target
        block_d, block_dv = padded(variant.dim), padded(variant.dim_v)
        offers = key.offers
        self.form = Form(
            dim=variant.dim,
            dim_v=variant.dim_v,
            block_d=block_d,
            block_dv=block_dv,
            use_int64=variant.use_int64,
            rdna=target.family in ("rdna3", "rdna4"),
            negative=key.negative,
            additive=key.additive,
            key_mask=key.key_mask,
            chunk=offers.chunk,
            q_in_registers=offers.q_in_registers,
            token_strides=key.token_strides,
        )
        self.q_tiles, self.kv_tiles = (x.tiles(variant.profile) for x in offers[:2])
        constants = {"FMT": self.form, "VISIBILITY": variant.visibility}
        constants["SEEN_BY"] = variant.visibility.transposed()
        self.grad_q = tiled_launch(grad_q_kernel, target, constants, self.q_tiles)

        def launches(kernel: Any, in_parts: bool) -> list[tuple[Launch, Values]]:
            """Each launch, with the gradient that it leaves out."""
            given = {**constants, "IN_PARTS": in_parts}
            left_out = [{"grad_v": None}, {"grad_k": None}] if offers.apart else [{}]
            return [(tiled_launch(kernel, target, given, self.kv_tiles), x) for x in left_out]

        self.whole, self.in_parts = (launches(grad_kv_kernel, x) for x in (False, True))
        self.means = launches(_means_kernel, True)


def _forward_at_full(call: Backward) -> Callable[..., None]:
    """Return a step that takes the forward's tensors and then its results, and fills those."""
    spec = specs[call.op.removesuffix("_backward")]
    arguments: dict[str, Any] = {name: getattr(call, name) for name in spec.parameters}
    names = [name for name in spec.tensor_names if arguments[name] is not None]
    arguments.update(dict.fromkeys(names))
    positional = [x.name for x in spec.parameters.values() if x.kind is not x.KEYWORD_ONLY]

    def step(*tensors: Tensor) -> None:
        options = {**arguments, **dict(zip(names, tensors, strict=False))}
        with uncounted():
            found = serve(spec, tuple(map(options.pop, positional)), options)
        found = found if isinstance(found, tuple) else (found,)
        for result, value in zip(tensors[len(names) :], found, strict=False):
            result.copy_(value)

    return step


class BackwardPlan:
    """Builds the plan of a backward call. Creating it adds the steps that all passes need."""

    def __init__(self, call: Backward, problem: Problem) -> None:
        self.problem, self.plan = problem, Plan(call.op, call.tensors(), problem.variant.target)
        self.named = named = dict(zip(call.named_tensors(), self.plan.inputs, strict=True))
        self.buffers: dict[str, Any] = {**_ABSENT, **{name: named[name] for name in "qkv"}}
        strides: dict[str, Any] = {}
        for name, x in zip(("grad_q", "grad_k", "grad_v"), (call.q, call.k, call.v), strict=True):
            strides[name] = output_strides(x.shape, x.stride(), x.shape[-1])
            self.buffers[name] = self.plan.output(x.dtype, x.shape, strides[name])
            if problem.packed:  # some rows may belong to no sequence
                self.plan.call(Tensor.zero_, self.buffers[name])
        strides.update(grad_out=self._add_grad_out(call.grad_out), out=self._add_out(call))
        self._add_lse_and_sink()

        strides = {f"{name}_strides": problem.heads_first(x) for name, x in strides.items()}
        problem.scalars.update(strides, first_query=0, query_count=problem.queries)
        all_strides = *strides.values(), problem.scalars["mask_strides"]
        variant = problem.variant._replace(
            use_int64=problem.variant.use_int64
            or max(max(x[2:]) for x in strides.values()) >= 2**20,
            assumptions=(problem.variant.assumptions, assumptions((), all_strides)),
        )
        mask, is_sparse = call.attn_mask, variant.pattern is not None
        # A sparse op's mask reaches the kernels as a bias.
        is_additive = mask is not None and (is_sparse or mask.dtype != torch.bool)
        is_key_mask = problem.scalars["mask_strides"][2] == 0
        offers, token_strides = call.tile_offers(variant.target), None
        of_q, of_grad = problem.scalars["q_strides"], strides["grad_out_strides"]
        if offers.fixes_strides and of_q[3] == 1:  # otherwise a token stride may follow the length
            token_strides = of_q[2], of_grad[2]
        traits = call.scale < 0, is_additive, is_key_mask, token_strides, tuple(named)
        key = _Variant(variant, offers, *traits)
        self._kernels = built(_Kernels, key)
        self.widths = self._kernels.form.block_d, self._kernels.form.block_dv

    def _add_grad_out(self, given: Tensor) -> Sequence[int]:
        """Provide the output's gradient, and return its strides."""
        self.buffers["grad_out"] = self.named["grad_out"]
        if given.stride(-1) == 1 and alignment(given) == 16:
            return given.stride()
        # The kernels would be slow to read any other, such as the expanded gradient of a sum.
        self.buffers["grad_out"] = copy = self.plan.scratch(given.dtype, *given.shape)
        self.plan.call(Tensor.copy_, copy, self.named["grad_out"])
        return copy.layout()[1]

    def _add_out(self, call: Backward) -> Sequence[int]:
        """Provide the output at "full", and return its strides. Its LSE is seldom needed."""
        named = self.named
        needs_lse = "grad_lse" in named and "attn_sink" in named
        if call.out is not None and not needs_lse:
            self.buffers["out"] = named["out"]
            return call.out.stride()
        results = {"out": self.plan.scratch(call.q.dtype, *self.problem.out_shape)}
        if needs_lse:
            results["lse"] = self._one_for_each_query()
        self.buffers.update(results)
        tensors = [x for name, x in named.items() if name not in ("grad_out", "grad_lse", "out")]
        self.plan.call(_forward_at_full(call), *tensors, *results.values())
        return results["out"].layout()[1]

    def _one_for_each_query(self) -> Buffer:
        problem = self.problem
        return self.plan.scratch(torch.float32, problem.batch, problem.heads, problem.queries)

    def _add_lse_and_sink(self) -> None:
        plan, buffers, sink = self.plan, self.buffers, self.named.get("attn_sink")
        if sink:
            buffers["sink"] = plan.scratch(torch.float32, self.problem.heads)
            buffers["sink_terms"] = self._one_for_each_query()
            plan.call(Tensor.copy_, buffers["sink"], sink)
            if self.problem.packed:
                plan.call(Tensor.zero_, buffers["sink_terms"])
        if grad_lse := self.named.get("grad_lse"):
            buffers["grad_lse"] = self._one_for_each_query()
            plan.call(Tensor.copy_, buffers["grad_lse"], grad_lse)
            if sink:
                plan.call(_over_sink_share, buffers["grad_lse"], buffers["lse"], sink)
        if lse := self.named.get("lse"):
            buffers["given_lse"] = self._one_for_each_query()
            plan.call(Tensor.copy_, buffers["given_lse"], lse)

    def add_grad_sink(self) -> None:
        """End the plan of an op that has `attn_sink`, with its gradient."""
        if sink := self.named.get("attn_sink"):
            grad = self.plan.output(sink.dtype, (self.problem.heads,))
            self.plan.call(_sum_sink_terms, grad, self.buffers["sink_terms"])
        else:
            self.plan.output(self.problem.variant.dtype, (0,))

    def passes(self) -> Iterator[Values]:
        """Yield the scalars of each pass of a dense call. Only a grid's size limits one."""
        problem = self.problem
        programs = problem.group * problem.slots(max(problem.queries, problem.keys), 16)
        for heads in even_parts(problem.batch * problem.kv_heads, limits.programs // programs or 1):
            yield {**problem.scalars, "first_head": heads.start, "head_count": len(heads)}

    def add_grad_q(self, scalars: Values, **given: Buffer | None) -> Buffer:
        """Add the launch for q's gradient. Returns the statistics that the later launches read."""
        heads, queries = scalars["head_count"] * scalars["group"], scalars["query_count"]
        length = cdiv(queries, SOL_BLOCK) * SOL_BLOCK + MOST_VISITED.value
        statistics = self.plan.scratch(torch.float32, heads, STATISTICS.value, length)
        slots = self.problem.slots(queries, self._kernels.q_tiles.rows)
        buffers = {**self.buffers, **given, "statistics": statistics}
        self.plan.launch(self._kernels.grad_q, heads * slots, {**scalars, "slots": slots}, buffers)
        return statistics

    def _grid(self, scalars: Values) -> dict[str, Any]:
        """Add `slots` and `splits`. Too few tiles of keys to fill the GPU share out the queries."""
        slots = self.problem.slots(scalars["keys"], self._kernels.kv_tiles.rows)
        wanted = 2 * self.problem.variant.target.compute_units // (scalars["head_count"] * slots)
        most = scalars["query_count"] // (scalars["sequences"] * _SPLIT_QUERIES)
        return {**scalars, "slots": slots, "splits": max(min(wanted, most), 1)}

    def _launch_kv(
        self, launches: list[tuple[Launch, Values]], grid: Values, given: Values
    ) -> None:
        programs = grid["splits"] * grid["head_count"] * grid["slots"]
        for launch, left_out in launches:
            self.plan.launch(launch, programs, grid, {**self.buffers, **given, **left_out})

    def _parts(
        self, launches: list[tuple[Launch, Values]], grid: Values, given: Values
    ) -> list[Buffer]:
        shape = grid["splits"], grid["head_count"], grid["keys"]
        parts = [self.plan.scratch(torch.float32, *shape, width) for width in self.widths]
        if self.problem.packed:
            for part in parts:
                self.plan.call(Tensor.zero_, part)
        self._launch_kv(launches, grid, {**given, "grad_k": parts[0], "grad_v": parts[1]})
        return parts

    def add_grad_means(self, scalars: Values, **given: Buffer | None) -> list[Buffer]:
        """Add the launch for the block means. Returns `grad_kv_kernel`'s parts for k and for v."""
        grid = self._grid({**scalars, "keys": cdiv(scalars["keys"], SOL_BLOCK)})
        return self._parts(self._kernels.means, grid, {**given, "mask": None, "live": None})

    def add_grad_kv(
        self, scalars: Values, totals: Sequence[Buffer] = (), **given: Buffer | None
    ) -> None:
        """Add the launch for k and v. It writes their gradients, or adds to `totals` if given."""
        grid = self._grid(scalars)
        if grid["splits"] == 1 and not totals:
            self._launch_kv(self._kernels.whole, grid, given)
            return
        parts = self._parts(self._kernels.in_parts, grid, given)
        for total, part in zip(totals, parts, strict=False):
            self.plan.call(_add_parts, total, part)
        if not totals:
            self.store(scalars, parts)

    def store(self, scalars: Values, parts: Sequence[Buffer]) -> None:
        """Add up the parts [n, heads of the pass, keys, width] into the gradients of k and v."""
        problem, variant = self.problem, self.problem.variant
        for name, dim, part in zip(
            ("grad_k", "grad_v"), (variant.dim, variant.dim_v), parts, strict=True
        ):
            shape = problem.batch, problem.kv_heads, problem.keys, dim
            grad = self.buffers[name]._replace(shape=shape, strides=scalars[f"{name}_strides"])
            self.plan.call(_store_parts, grad, part, scalars["first_head"])


def _over_sink_share(grad_lse: Tensor, lse: Tensor, sink: Tensor) -> None:
    grad_lse /= sink_share(lse, sink[:, None]).clamp_min_(2.0**LEAST_LOG2_SHARE)


def _sum_sink_terms(grad: Tensor, terms: Tensor) -> None:
    grad.copy_(terms.sum((0, 2)))


def _add_parts(total: Tensor, parts: Tensor) -> None:
    total += parts if len(parts) == 1 else parts.sum(0)


def _store_parts(grad: Tensor, parts: Tensor, first_head: int) -> None:
    total = (parts[0] if len(parts) == 1 else parts.sum(0))[..., : grad.shape[3]]
    if len(total) == grad.shape[0] * grad.shape[1]:
        grad.copy_(total.view(*grad.shape[:2], *total.shape[1:]))
        return
    heads, end = grad.shape[1], first_head + len(total)
    for sample in range(first_head // heads, cdiv(end, heads)):
        first, last = max(first_head, sample * heads), min(end, (sample + 1) * heads)
        own = total[first - first_head : last - first_head]
        grad[sample, first - sample * heads : last - sample * heads] = own
