"""`bench --record`: merge a run into a file of measurements, such as docs/measurements.json.

The file has `format`, `runs` and `rows`. A run has its `command`, `environment` and `method`, and
`carried_over` if the benchmark did not write it. A row has its `run`, a `case`, a `contender` and
figures. Every ratio in a row was measured within that row's run, so readers never divide.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torchattn_ops.core.tuning.store import write_atomically
from torchattn_ops.measure.bench.host import HostRow, WallRow
from torchattn_ops.measure.bench.measurement import Row
from torchattn_ops.measure.cases import Case
from torchattn_ops.measure.contenders import OURS, PEER

FORMAT = 1
Json = dict[str, Any]
_FIGURES = ("ms", "speedup", "over_unmasked", "tops", "error", "dense_error", "extra_bytes")
_BESIDE_RANDOM = ("over_random", "random_speedup", "promoted")


def _dtype_note(dtype: torch.dtype) -> str:
    return "" if dtype == torch.bfloat16 else " " + str(dtype).removeprefix("torch.")


def _case_name(case: Case) -> str:
    """Name a case, as in "sage 24,16384,128 causal" or "sol 12,32760,128 keep=0.2 content"."""
    words = [case.op, str(case)]
    if case.is_dsv4:
        words[1:] = [
            ",".join(map(str, case.dsv4_sizes)),
            *[case.inputs] * (case.inputs != "normal"),
        ]
    if case.sparsity:
        tau, keep, grouping, side, sla = case.sparsity
        words.append(f"tau={tau:g}" if keep is None else f"keep={keep:g}")
        words += ["content"] * (grouping == "content") + ["sla"] * sla
        words += [f"block={side}"] * (case.op == "block_sparse")
    words += [f"padding={case.padding.keys},{case.padding.at}"] * bool(case.padding.keys)
    words += [f"sweep={case.sweep}"] * bool(case.sweep)
    return " ".join(words) + _dtype_note(case.dtype)


def _contender_name(row: Row) -> str:
    """Name a contender without its version, as in "ours", "ours int8 portable" or "fa3 FP8"."""
    if row.role == OURS:
        words = "ours", row.precision, row.backend, "portable" * row.portable
        return " ".join(word for word in words if word and word not in ("auto", "triton"))
    name = re.sub(r" \d\S*", "", row.name)
    return re.sub(r"^(fa3_fwd|flash_attn_3)", "fa3", name)


def from_rows(rows: Sequence[Row]) -> Iterator[Json]:
    """Convert the rows that were timed.

    A peer's row also gets our times and our speed over it, which then outlive a run without it.
    """
    for row in rows:
        if row.ms is None:
            continue
        found: Json = {"case": _case_name(row.case), "contender": _contender_name(row)}
        found |= {name: getattr(row, name) for name in (*_FIGURES, *_BESIDE_RANDOM, "sdpa_kernel")}
        if row.role == PEER:
            ours = {
                _contender_name(x): x
                for x in rows
                if x.case == row.case and row.name in x.over_peers
            }
            found["package"] = row.name
            found["our_ms"] = {name: x.ms for name, x in ours.items()}
            found["our_speed"] = {name: x.over_peers[row.name] for name, x in ours.items()}
        yield found


def from_host(
    rows: Sequence[HostRow], wall: Sequence[WallRow], dtype: torch.dtype
) -> Iterator[Json]:
    for each in (*rows, *wall):
        figures = dict(vars(each))
        if isinstance(each, HostRow):
            case = f"host {figures.pop('call')}"
        else:
            case = f"wall {figures.pop('op')} {','.join(map(str, figures.pop('shape')))}"
        yield {"case": case + _dtype_note(dtype), "contender": "ours", **figures}


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(x) for name, x in value.items() if x is not None}
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _key(row: Json, runs: Mapping[str, Json]) -> tuple[str, ...]:
    """A row replaces one of the same case, contender, architecture and Triton release."""
    environment = runs[row["run"]]["environment"]
    release = ".".join(environment["triton"].split(".")[:2])
    return row["case"], row["contender"], environment["arch"], release


def read(path: Path) -> Json:
    """Read the file, or start an empty one. Raises ValueError for any other kind of file."""
    if not path.exists() or not path.stat().st_size:
        return {"format": FORMAT, "runs": {}, "rows": []}
    try:
        whole = json.loads(path.read_bytes())
        if whole["format"] != FORMAT:
            raise ValueError(f"its format is {whole['format']}, not {FORMAT}")
        for row in whole["rows"]:
            _key(row, whole["runs"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a file of measurements ({error}); name another") from None
    return whole


def merge(path: Path, run: Json, rows: Sequence[Json]) -> None:
    """Add a run's rows to the file. A run is forgotten once all its rows have been replaced."""
    whole = read(path)
    name = hashlib.sha256(json.dumps([run, rows]).encode()).hexdigest()[:8]
    runs = whole["runs"] | {name: run}
    new = [_rounded(row | {"run": name}) for row in rows]
    kept = {_key(row, runs): row for row in (*whole["rows"], *new)}.values()
    used = {row["run"] for row in kept}
    # One line for each run and row, so that a diff shows what a run changed.
    run_lines = ",\n".join(f'  "{x}": {json.dumps(runs[x])}' for x in runs if x in used)
    row_lines = ",\n".join(f"  {json.dumps(row)}" for row in kept)
    parts = f' "format": {FORMAT}', f' "runs": {{\n{run_lines}\n }}', f' "rows": [\n{row_lines}\n ]'
    write_atomically(path, "{\n" + ",\n".join(parts) + "\n}\n")
