"""Show the benchmark's rows as tables, or as JSON."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from torchattn_ops.core._compat.sdpa import MATH
from torchattn_ops.measure.bench.host import HostRow, WallRow
from torchattn_ops.measure.bench.measurement import Row
from torchattn_ops.measure.environment import AMD_VARIABLE, math_note

_CASE_FIELDS = (
    "op",
    "shape",
    "causal",
    "inputs",
    "sweep",
    "batch",
    "window",
    "softcap",
    "backward",
    "page_size",
)
_HEADING = "{device} ({arch}); torch {torch}; Triton {triton}; {dtype}"
_NOTES = {
    "sage": "Shapes are [B,]H,T,D. 'speed' is over SDPA with the same mask, but no window or cap. "
    "'vs no mask' is over our own call without all three.",
    "sol": "Shapes are [B,]H,T,D. TOPS counts dense attention's work. "
    "Error is against Sol's definition, and 'vs dense' against exact attention.",
    "block_sparse": "Shapes are [B,]H,T,D. 'keep' of the blocks are listed, at random.",
    "paged_attention": "Shapes are B,keys,Tq,H,KV heads,D. SDPA and the peers get a cache without "
    "pages. On a GPU, decode (Tq of 1 or 2) is timed as a graph replay.",
    "sparse_dsv4": "Shapes are b,m or b,m,h,columns. "
    "On a GPU, decode (m of 1 or 2) is timed as a graph replay.",
    "dsv4_indexer": "Shapes are B,m,keys,h, and 512 keys are chosen. Error is the share of the "
    "exact choice that is missed. On a GPU, decode (m of 1 or 2) is timed as a graph replay.",
}
_BACKWARD_NOTE = (
    "'backward' is the forward and the backward together. Its error is the worst gradient's, in "
    "two heads, and its extra memory is beyond the gradients."
)
_RANDOM_NOTE = (
    "'on random' is the speed over SDPA on random inputs, and 'vs random' ours over our own there. "
    "'promoted' queries ran at precision full."
)


def as_json(environment: Mapping[str, str], rows: Sequence[Row]) -> str:
    results = []
    for row in rows:
        fields = dict(vars(row))
        case = fields.pop("case")
        source = {"activations": case.activations and case.activations.name, "scale": case.scale}
        source["sla"] = case.sparsity and case.sparsity.sla
        results.append({name: getattr(case, name) for name in _CASE_FIELDS} | source | fields)
    return json.dumps({"environment": environment, "results": results}, indent=1, allow_nan=False)


def _heading(environment: Mapping[str, str]) -> str:
    listed = [name for name in environment if name.startswith("cuda:") or name == AMD_VARIABLE]
    lines = (f"{name}: {environment[name]}" for name in listed)
    return "\n".join([_HEADING.format_map(environment), *lines])


def _label(row: Row) -> str:
    if row.role != "ours":
        return f"{row.name}: {row.sdpa_kernel}" if row.sdpa_kernel else row.name
    precision = "" if row.precision in (None, "auto") else f" {row.precision}"
    backward = f", then {row.backward_backend}" * (row.backward_backend not in (None, row.backend))
    return f"ours: {row.backend}{precision}{' portable' * row.portable}{backward}"


def _show(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def _call_options(row: Row) -> dict[str, str]:
    return {
        "tau": _show(row.tau, "{:g}"),
        "keep": _show(row.keep, "{:g}"),
        "by": "content" * (row.grouping == "content"),
        "as": "SLA" * bool(row.case.sparsity and row.case.sparsity.sla),
        "block": _show(row.block_size, "{}") * (row.case.op == "block_sparse"),
        "mask": f"{row.padding} {row.padding_at}" if row.padding else "",
    }


def _figures(row: Row) -> dict[str, str]:
    mebibytes = None if row.extra_bytes is None else row.extra_bytes / 2**20
    return {
        "ms": "n/a" if row.refused else "failed" if row.failure else _show(row.ms, "{:.4g}"),
        "speed": _show(row.speedup, "{:.2f}x"),
        "on random": _show(row.random_speedup, "{:.2f}x"),
        "vs random": _show(row.over_random, "{:.2f}x"),
        "promoted": _show(row.promoted, "{:.1%}"),
        "vs no mask": _show(row.over_unmasked, "{:.2f}x"),
        "TOPS": _show(row.tops, "{:.0f}" if (row.tops or 0) >= 100 else "{:.3g}"),
        "error": _show(row.error, "{:.2g}"),
        "vs dense": _show(row.dense_error, "{:.2g}"),
        "extra MiB": _show(mebibytes, "{:.1f}"),
        "host us": _show(row.host_us, "{:.0f}"),
    }


def _over_peers(row: Row) -> dict[str, str]:
    return {name: f"{speed:.2f}x" for name, speed in row.over_peers.items()}


def _table(title: str, rows: Sequence[Row], figures: Callable[[Row], dict[str, str]]) -> Table:
    cells = [_call_options(row) | figures(row) for row in rows]
    names = dict.fromkeys(name for line in cells for name in line)
    columns = [name for name in names if any(line.get(name) for line in cells)]
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)
    table.add_column("shape", overflow="fold")
    table.add_column("kernel", overflow="fold")
    for name in columns:
        table.add_column(name, justify="right", overflow="fold")
    previous = None
    for row, line in zip(rows, cells, strict=True):
        shape, previous = "" if str(row.case) == previous else str(row.case), str(row.case)
        style = "bold" if row.role == "ours" else None
        table.add_row(shape, _label(row), *(line.get(name, "") for name in columns), style=style)
    return table


def print_tables(environment: Mapping[str, str], rows: Sequence[Row]) -> None:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 180 if any(row.over_random for row in rows) else 140
    console.print(
        f"{_heading(environment)}\nThe whole call, by {environment['timer']}. Contenders take "
        "turns: a time is the median of the rounds, and a speed that of the rounds' ratios.\n"
        "Errors are relative L2 against float64, on a sample of queries.\n"
    )
    for op in dict.fromkeys(row.case.op for row in rows):
        of_op = [row for row in rows if row.case.op == op]
        console.print(_table(op, of_op, _figures))
        if compared := [row for row in of_op if row.over_peers]:
            console.print(_table(f"{op}: our speed over each peer's", compared, _over_peers))
        console.print(_NOTES[op] + "\n", style="dim")
    if any(row.case.backward for row in rows):
        console.print(_BACKWARD_NOTE, style="dim")
    if any(row.over_random for row in rows):
        console.print(_RANDOM_NOTE, style="dim")
    if any((row.sdpa_kernel or "").startswith(MATH) for row in rows):
        console.print(math_note(environment), style="yellow", soft_wrap=True)
    for line in dict.fromkeys(
        f"{row.case.op}, {_label(row)}: {row.failure}" for row in rows if row.failure
    ):
        console.print(line, style="yellow", soft_wrap=True)


def host_json(
    environment: Mapping[str, str], rows: Sequence[HostRow], wall: Sequence[WallRow]
) -> str:
    lists = {"results": list(map(vars, rows)), "wall": list(map(vars, wall))}
    return json.dumps({"environment": environment, **lists}, indent=1)


def _plain_table(*names: str) -> Table:
    table = Table(names[0], box=box.SIMPLE_HEAD, collapse_padding=True)
    for name in names[1:]:
        table.add_column(name, justify="right")
    return table


def print_host(
    environment: Mapping[str, str], rows: Sequence[HostRow], wall: Sequence[WallRow]
) -> None:
    console = Console(markup=False, highlight=False)
    console.print(_heading(environment))
    table = _plain_table("call", "repeated us", "new length us")
    for row in rows:
        table.add_row(row.call, f"{row.repeated_us:.0f}", f"{row.new_length_us:.0f}")
    console.print("Median time until a small call returns, with the device idle.", table)
    table = _plain_table("call", "SDPA us", "our us", "speed", "patch_sdpa adds us")
    for each in wall:
        call = f"{each.op} {','.join(map(str, each.shape))}"
        times, speed = (
            (f"{us:.0f}" for us in (each.sdpa_us, each.us)),
            _show(each.speedup, "{:.2f}x"),
        )
        table.add_row(call, *times, speed, f"{each.patch_adds_us:.1f}")
    console.print("Wall time of one call among many in a row. Shapes are B,H,T,D.", table)
