"""Draw performance.png from a sweep.

torchattn-ops bench --sweep --no-peers --json sweep.json
python docs/plot_performance.py sweep.json
"""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Row = dict[str, Any]


def label(row: Row) -> str:
    if row["role"] != "ours":
        return row["name"]
    precision = "" if row["precision"] == "auto" else f", {row['precision']}"
    return f"ours ({row['backend']}{precision})"


def sparsity(row: Row) -> str:
    parts = [f"{name} {row[name]:g}" for name in ("tau", "keep") if row.get(name) is not None]
    parts += ["by content"] * (row.get("grouping") == "content")
    if row["op"] == "block_sparse":
        parts.append(f"in blocks of {row.get('block_size', 64)}")
    if row.get("padding"):
        parts.append(f"{row['padding']} keys hidden ({row.get('padding_at', 'end')})")
    return " ".join(parts)


def title(row: Row) -> str:
    heads, _, dim = row["shape"]
    batch = f", B = {row['batch']}" if row.get("batch", 1) > 1 else ""
    return f"{row['op'].title()}{batch}, H = {heads}, D = {dim}" + ", causal" * row["causal"]


def draw_curves(
    axes: Axes, rows: list[Row], x: Callable[[Row], float], variant: Callable[[Row], str]
) -> None:
    """One colour for each kernel and one line style for each variant."""
    curves = defaultdict(list)
    for row in rows:
        curves[label(row), variant(row)].append(row)
    kernels, variants = (list(dict.fromkeys(key[i] for key in curves)) for i in (0, 1))
    for (kernel, kind), points in curves.items():
        axes.plot(
            [x(row) for row in points],
            [row["speedup"] for row in points],
            marker="o",
            markersize=3.5,
            color=f"C{kernels.index(kernel)}",
            linestyle=("-", "--", ":", "-.")[variants.index(kind) % 4],
            linewidth=2.2 if points[0]["role"] == "ours" else 1.2,
            label=f"{kernel}, {kind}" if kind else kernel,
        )
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set_ylabel("speed relative to SDPA")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    axes.legend(fontsize=8)


def draw_lengths(axes: Axes, rows: list[Row]) -> None:
    draw_curves(
        axes,
        rows,
        lambda row: row["shape"][1],
        sparsity,
    )
    lengths = sorted({row["shape"][1] for row in rows})
    axes.set_xscale("log", base=2)
    axes.set_xticks(lengths, [f"{n // 1024}K" if n % 1024 == 0 else str(n) for n in lengths])
    axes.set_xlabel("tokens")
    axes.set_title(title(rows[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Plot a sweep of `torchattn-ops bench`.")
    parser.add_argument("sweep", type=Path, help="the file from `bench --sweep --json FILE`")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("performance.png"))
    args = parser.parse_args()
    report = json.loads(args.sweep.read_text())
    panels = defaultdict(list)
    for row in report["results"]:
        if row["sweep"] == "length" and row["speedup"] and row["role"] != "baseline":
            panels[title(row)].append(row)
    if not panels:
        parser.error(f"{args.sweep} holds no sweep; make it with `bench --sweep --json FILE`")
    figure = Figure(figsize=(4.8 * len(panels), 4.2), layout="constrained")
    for place, rows in enumerate(panels.values(), 1):
        draw_lengths(figure.add_subplot(1, len(panels), place), rows)
    figure.suptitle("{device}; torch {torch}; {dtype}".format_map(report["environment"]))
    figure.savefig(args.output, dpi=110)


if __name__ == "__main__":
    main()
