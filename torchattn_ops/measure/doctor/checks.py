"""The self-test: a small call of every op, compared with its float64 definition."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops import ops, reference
from torchattn_ops.core.errors import Broken
from torchattn_ops.core.routing import Route
from torchattn_ops.measure import indexer
from torchattn_ops.measure.validator import (
    GRADIENT_TOLERANCE,
    definition,
    fault,
    gradient_fault,
    resolved_precision,
    with_exact_summaries,
)
from torchattn_ops.ops.dsv4.pages import ROW_BYTES, slot_count
from torchattn_ops.ops.dsv4.torch_rows import write_rows
from torchattn_ops.ops.sparse.patterns import to_block_indices

Arguments = tuple[Any, ...]
ROUTE = "route"  # in place of a backend: ask where `auto` goes
_MOST_REPEATS, _REPEAT_SECONDS = 999, 1.0  # of each check on a GPU, whichever comes first


class Outcome(NamedTuple):
    status: str  # "ok", "FAILED", "refused" or "broken"; for a route, "ok" or "FAILED"
    detail: str


@dataclass(frozen=True)
class Check:
    """One call of the self-test. It is made on every backend."""

    op: str
    title: str
    make: Callable[[], Arguments]  # on the CPU
    options: dict[str, Any] = field(default_factory=dict)
    precision: str = "auto"
    depends_on_selection: bool = False  # the result follows which blocks Sol selects
    backward: bool = False  # it checks the gradients, in place of the result


def _normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape).to(dtype)


def _qkv(*shape: int) -> Callable[[], Arguments]:
    return lambda: tuple(_normal(*shape) for _ in range(3))


def _grouped() -> Arguments:
    return tuple(_normal(2, heads, 256, 64, dtype=torch.float16) for heads in (4, 2, 2))


def _masked() -> Arguments:
    return *_qkv(1, 2, 200, 64)(), torch.rand(200, 200) < 0.7


def _with_sink() -> Arguments:
    q, k, v = _qkv(1, 2, 333, 128)()
    return q[:, :, :200], k, v, None, torch.randn(2) + 3


def _key_masked() -> Arguments:
    """Make a mask with a hidden key among visible ones, and with padding at either end."""
    key = torch.arange(700)
    visible = torch.stack([(key < 500) & (key != 300), key >= 200])
    q, k, v = _qkv(2, 2, 700, 128)()
    return q[:, :, :200], k, v, visible[:, None, None]


def _packed() -> Arguments:
    bounds = torch.tensor([0, 70, 71, 300], dtype=torch.int32)
    return *_qkv(300, 2, 64)(), bounds, bounds, 229, 229


def _uniform_blocks() -> Arguments:
    q, k, v = _qkv(1, 1100, 2, 128)()
    return q, *with_exact_summaries(k, v, token_dim=1)


def _padded() -> Arguments:
    q, k, v = _qkv(2, 700, 2, 128)()
    lengths = torch.tensor([700, 500])[:, None, None, None]
    return q[:, :400], k, v, torch.arange(700) < lengths


def _listed() -> Arguments:
    return *_qkv(1, 2, 700, 128)(), torch.rand(1, 2, 11, 11).topk(5).indices


def _cached(queries: int, page_size: int) -> Callable[[], Arguments]:
    def make() -> Arguments:
        pages = 3 * 768 // page_size
        caches = _normal(pages, page_size, 2, 128), _normal(pages, page_size, 2, 128)
        lengths, table = torch.tensor([700, 333, 150]), torch.randperm(pages).view(3, -1)
        return _normal(3, queries, 8, 128), *caches, lengths.int(), table.int()

    return make


def _rows_for_cache() -> Arguments:
    _, cache, _, lengths, table = _cached(1, 16)()
    return cache, _normal(3, 40, 2, 128), lengths, table


def _dsv4(batch: int, queries: int) -> Callable[[], Arguments]:
    def make() -> Arguments:
        slots = torch.randint(-20, 700, (batch, queries, 640), dtype=torch.int32).clamp_min(-1)
        counts = torch.randint(300, 513, (batch, queries), dtype=torch.int32)
        pools = _normal(700, 512), _normal(700, 512)
        return _normal(batch, queries, 64, 512), *pools, torch.randn(64), slots, 128, None, counts

    return make


def _rows_for_pages(row_bytes: int = ROW_BYTES) -> Arguments:
    pages = torch.zeros(44, 16, row_bytes, dtype=torch.uint8)
    return pages, _normal(700, 512), torch.randperm(720)[:700] - 8


def _dsv4_on_pages() -> Arguments:
    (q, _, _, *rest), (pages, rows, slots) = _dsv4(5, 1)(), _rows_for_pages()
    write_rows(pages, rows, slots, "ocp")
    return q, pages, pages, *rest


def _dsv4_on_v41_rows() -> Arguments:
    """Make V4.1's two kinds of rows, with a ragged list for the compressed ones."""
    (q, _, _, sink, slots, *_), pools = _dsv4(5, 1)(), []
    for pages, rows, at in map(_rows_for_pages, (528, 288)):
        write_rows(pages, rows, at, "ocp")
        pools.append(pages)
    ragged = slots[..., 128:].flatten(), None, None, torch.tensor([0, 500, 500, 533, 1000, 1400])
    return q, *pools, sink, slots[..., :128], 128, None, None, *ragged


def _indexer(queries: int, kind: str) -> Callable[[], Arguments]:
    def make() -> Arguments:
        inputs = indexer.make_inputs(
            (2, queries, 700, 64), kind, torch.bfloat16, torch.device("cpu")
        )
        return (*indexer.arguments(inputs)[0],)

    return make


def _indexer_with_ties() -> Arguments:
    """Make small integers, whose scores are exact and often equal, in more than one chunk."""
    q, keys, weights = (
        torch.randint(-2, 3, shape).bfloat16() for shape in ((3, 64, 128), (5000, 128), (3, 64))
    )
    return q, keys, weights, torch.tensor([0, 70, 4900]), torch.tensor([5000, 3000, 5000])


_SAGE, _SOL = _qkv(1, 2, 333, 128), _qkv(1, 1100, 2, 128)
_BANDED = {"window": (100, 20), "align": "lower_right", "softcap": 2.0}
_SLA = {"keep": 0.3, "neighbours": False, "summaries": False}
CHECKS = (
    Check("sage", "fastest precision", _SAGE),
    Check("sage", "int8", _SAGE, precision="int8"),
    Check("sage", "int8_int8", _SAGE, precision="int8_int8"),
    Check("sage", "full", _SAGE, precision="full"),
    Check("sage", "causal, grouped, fp16", _grouped, {"is_causal": True}),
    Check("sage", "key mask", _key_masked),
    Check("sage", "window, cap, sink", _with_sink, _BANDED),
    Check("sage_with_lse", "unmasked", _SAGE),
    Check("sage_with_lse", "masked", _masked),
    Check("sage_varlen", "three sequences", _packed),
    Check("sol", "uniform blocks", _uniform_blocks, {"tau": 2.0}),
    Check("sol", "fastest precision", _SOL, {"sink_tokens": 70}, depends_on_selection=True),
    Check("sol", "int8_int8", _SOL, precision="int8_int8", depends_on_selection=True),
    Check("sol", "full", _SOL, precision="full", depends_on_selection=True),
    Check("sol", "key mask, keep", _padded, {"keep": 0.3}),
    Check("sol", "by content", _SOL, {"keep": 0.3, "grouping": "content"}),
    Check("sol_blocks", "keep", lambda: _SOL()[:2], {"keep": 0.3}, precision="full"),
    Check("block_sparse", "fastest precision", _listed),
    Check("paged_attention", "decode", _cached(1, 256), precision="full"),
    Check("paged_attention", "prefill, short pages", _cached(100, 16), precision="full"),
    Check("append_to_cache", "40 tokens", _rows_for_cache, precision="full"),
    Check("sparse_dsv4", "decode", _dsv4(2, 1), precision="full"),
    Check("sparse_dsv4", "prefill", _dsv4(1, 160), precision="full"),
    Check("sparse_dsv4_with_lse", "FP8 pages", _dsv4_on_pages, precision="full"),
    Check("sparse_dsv4", "V4.1's rows, ragged", _dsv4_on_v41_rows, precision="full"),
    Check("write_fp8_pages", "700 rows", _rows_for_pages, precision="full"),
    Check("write_fp8_pages", "FP4 rows", lambda: _rows_for_pages(288), precision="full"),
    Check("dsv4_indexer", "ties", _indexer_with_ties, {"topk": 512}, "full"),
    Check("dsv4_indexer_scores", "decode, FP8 pages", _indexer(1, "fp8"), precision="full"),
    Check("dsv4_indexer_scores", "prefill, MXFP4", _indexer(5, "mxfp4"), precision="full"),
    Check("sage", "gradients", _SAGE, precision="full", backward=True),
    Check("sage", "gradients, causal, fp16", _grouped, {"is_causal": True}, "full", backward=True),
    Check("sage", "gradients, window, sink", _with_sink, _BANDED, backward=True),
    Check("sol", "gradients, SLA", _SOL, _SLA, "full", backward=True),
    Check("block_sparse", "gradients", _listed, {"summaries": True}, "full", backward=True),
)


def jobs(backends: list[str]) -> list[tuple[str, Check]]:
    """List each op's route, for its first check, and then every check on every backend."""
    ops_in_order = dict.fromkeys(check.op for check in CHECKS)
    routes = [(ROUTE, next(c for c in CHECKS if c.op == op)) for op in ops_in_order]
    return routes + [(backend, check) for backend in backends for check in CHECKS]


def _describe(route: Route) -> str:
    lines = [route.backend or "no backend", *map(": ".join, route.refused.items())]
    if route.kernels == "sm90" or route.why_portable:
        lines[0] += f", on the {route.kernels} kernels"
    if route.why_portable:
        lines.append(f"the sm90 kernels: {route.why_portable}")
    return "\n".join(lines)


def _pairs(
    check: Check, backend: str, on_cpu: Arguments, arguments: list[Any], actual: Any
) -> list[tuple[Tensor, Tensor]]:
    """Pair each of the op's results with its float64 definition."""
    if check.op == "write_fp8_pages":
        pages, rows, slots = on_cpu
        live = (slots >= 0) & (slots < slot_count(pages))
        exact = reference.fp8_rows(rows[live], row_bytes=pages.shape[-1])
        return [(reference.pool_rows(arguments[0].cpu(), slots), exact)]
    if check.op == "append_to_cache":
        cache, rows, lengths, table = on_cpu
        exact = cache[table].flatten(1, 2)
        exact[torch.arange(len(rows))[:, None], lengths[:, None] + torch.arange(rows.shape[1])] = (
            rows
        )
        return [(actual.cpu()[table].flatten(1, 2), exact)]
    expected = definition(check.op, on_cpu, check.options, arguments[0].device, backend)
    if check.op == "dsv4_indexer":  # one wrong column would hide in a relative error
        return [((actual.cpu() == expected).float(), torch.ones(expected.shape))]
    if check.op == "dsv4_indexer_scores":
        actual, expected = (x.masked_fill(x == -torch.inf, -1) for x in (actual, expected))
    if check.op == "sol_blocks":
        expected, actual = to_block_indices(expected), actual[:2]
    pairs = (
        zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
    )
    return [(ours.cpu(), exact) for ours, exact in pairs]


def _gradients(
    op: Callable[..., Tensor], arguments: Sequence[Any], options: dict[str, Any], grad_out: Tensor
) -> tuple[Tensor, ...]:
    """Differentiate with respect to every floating-point tensor."""
    leaves = {at: x.detach().requires_grad_() for at, x in enumerate(arguments) if _is_floating(x)}
    with torch.enable_grad():
        out = op(*(leaves.get(at, x) for at, x in enumerate(arguments)), **options)
    return torch.autograd.grad(out, list(leaves.values()), grad_out.to(out))


def _is_floating(argument: object) -> bool:
    return isinstance(argument, Tensor) and argument.is_floating_point()


def _bits(result: Any) -> Tensor:
    tensors = result if isinstance(result, tuple) else (result,)
    return torch.cat([x.flatten().view(torch.uint8) for x in tensors if x is not None])


def _repeat(call: Callable[[], Any], first: Any) -> tuple[int, int]:
    """Repeat the call. Returns how often, and how many results differed from the first.

    A race in a kernel may spoil one call in hundreds, and on some cards only.
    """
    expected = _bits(first)
    deadline = time.monotonic() + (_REPEAT_SECONDS if expected.is_cuda else _REPEAT_SECONDS / 10)
    repeats = unlike = 0
    while repeats < _MOST_REPEATS and (not repeats or time.monotonic() < deadline):
        repeats, unlike = repeats + 1, unlike + (not torch.equal(_bits(call()), expected))
    return repeats, unlike


def perform(backend: str, check: Check, device: torch.device) -> Outcome:
    """Run one check on one backend, or with `ROUTE` only ask where "auto" would send it."""
    torch.manual_seed(0)
    on_cpu = check.make()
    arguments = [x.to(device, copy=True) if isinstance(x, Tensor) else x for x in on_cpu]
    options = dict(check.options, backend="auto" if backend == ROUTE else backend)
    if check.op.startswith(("sage", "block")) or check.op == "sol":
        options["precision"] = check.precision
    route = ops.explain(check.op, *arguments, **options)
    if backend == ROUTE:
        return Outcome("ok", _describe(route))
    if check.backward and route.backend and route.backward:
        route = route.backward
    if route.backend is None:
        reason = route.refused[backend]
        return Outcome("broken" if isinstance(reason, Broken) else "refused", reason)
    if backend == "aiter" and check.depends_on_selection:
        return Outcome("refused", "not comparable, as its Sol selects more blocks than ours")

    grad_out = torch.randn_like(on_cpu[0]).to(device) if check.backward else None

    def call() -> Any:
        if grad_out is not None:
            return _gradients(getattr(ops, check.op), arguments, options, grad_out)
        result = getattr(ops, check.op)(*arguments, **options)
        return arguments[0] if result is None else result  # that is what it has written to

    actual = call()
    fell_back = ops.explain(check.op, *arguments, **options).why_portable
    if isinstance(fell_back, Broken):
        return Outcome("FAILED", f"the sm90 kernels: {fell_back}")
    if grad_out is None:
        precision = resolved_precision(check.precision, device)
        pairs = _pairs(check, backend, on_cpu, arguments, actual)
        found = next(filter(None, (fault(*pair, precision) for pair in pairs)), None)
        limit = reference.TOLERANCE[precision]
    else:
        doubles = [x.double() if _is_floating(x) else x for x in on_cpu]
        exact = _gradients(getattr(reference, check.op), doubles, check.options, grad_out)
        pairs = list(zip(actual, exact, strict=True))
        found, limit = gradient_fault(pairs), GRADIENT_TOLERANCE
        pairs = pairs[:3]  # the sink's has a limit of its own
    if found:
        return Outcome("FAILED", found)
    error = max(reference.relative_error(*pair) for pair in pairs)
    repeats, unlike = _repeat(call, actual)
    if unlike:
        return Outcome("FAILED", f"{unlike} of {repeats} repeats gave other bits: there is a race")
    return Outcome("ok", f"error {error:.4f}, limit {limit}; {repeats + 1} calls alike")
