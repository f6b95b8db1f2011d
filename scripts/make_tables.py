"""Write the tables of README.md and the pages in docs/ from docs/measurements.json.

    torchattn-ops bench --ops sage --record docs/measurements.json
    python scripts/make_tables.py           # rewrite them
    python scripts/make_tables.py --check   # exit with 1 if they are out of date
    python scripts/make_tables.py --plot    # also redraw performance.png from a recorded --sweep

Each function in BLOCKS fills the space between `<!--its_name-->` and `<!--end-->`. A ratio is only
ever read from the file, where it stays with its run: times from two runs are never divided.
"""

import argparse
import json
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = ("docs/*.md", "README.md")
FORMAT, ARCH, TRITON = 1, "sm90", "3.6."  # the pages show the runs on this chip and release
CARRIED = "†"  # follows a figure that the benchmark did not record
SAGE_SHAPES = (
    "12,32760,128",
    "5,75600,128",
    "24,16384,128 causal",
    "30,17776,64",
    "8,16384,256",
    "24,4096,128",
)
VIDEO = "12,32760,128"
SOURCES = {  # the files of `bench --activations`, and a value of `--inputs`
    "smollm2.pt": "SmolLM2",
    "vjepa2.pt": "V-JEPA 2",
    "pythia.pt": "Pythia's worst heads",
    "sharp": "random, q and k times 3",
}
MODELS = {  # those of examples/model_step.py
    "sdxl": "SDXL, 1024 px",
    **{f"flux-{pixels}": f"Flux, {pixels} px" for pixels in (512, 1024, 2048)},
    "z-image": "Z-Image, 1024 px",
    "qwen-image": "Qwen-Image, 1328 px",
    "wan": "Wan 2.1 1.3B, 480p",
    "h3": "MiniMax-H3, 1344 x 768",
    "hunyuan": "HunyuanVideo, 960 x 544",
}
QUANTISED = ("`auto`", "ours"), ("`int8`", "ours int8")
BLOCKS: dict[str, Callable[["Data"], str]] = {}


class Data:
    """The rows that the pages may show, by their case and contender."""

    def __init__(self, path: Path) -> None:
        whole = json.loads(path.read_bytes())
        if whole["format"] != FORMAT:
            sys.exit(f"{path} has format {whole['format']}, and this script reads {FORMAT}")
        self.runs = {
            name: run
            for name, run in whole["runs"].items()
            if run["environment"]["arch"] == ARCH
            and run["environment"]["triton"].startswith(TRITON)
        }
        self.rows = {(x["case"], x["contender"]): x for x in whole["rows"] if x["run"] in self.runs}
        self.carried_over: set[bool] = set()  # for each figure that was read

    def __call__(
        self, case: str, figure: str = "speedup", who: str = "ours", unit: float = 1
    ) -> str:
        """Format one figure, or return "" if it is absent. A dot in `figure` descends a level."""
        value = row = self.rows.get((case, who), {})
        for name in figure.split("."):
            value = value.get(name, {})
        if value == {}:
            return ""
        is_carried = "carried_over" in self.runs[row["run"]]
        self.carried_over.add(is_carried)
        value *= unit
        if is_carried:  # with no more digits than it was published with
            return f"{value:g}{CARRIED}"
        digits = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2
        return f"{value:.{3 if 'error' in figure else digits}f}"


def block(function: Callable[[Data], str]) -> Callable[[Data], str]:
    BLOCKS[function.__name__] = function
    return function


def table(header: str, rows: Iterable[Iterable[str]]) -> str:
    """Lay out a Markdown table. A row that has no figure is left out."""
    body = [" | ".join(row) for row in map(list, rows) if any(row[1:])]
    rule = "|---" * (header.count(" | ") + 1) + "|"
    return "\n".join([f"| {header} |", rule, *(f"| {line} |" for line in body)])


@block
def environments(data: Data) -> str:
    recorded = [run["environment"] for run in data.runs.values() if "carried_over" not in run]
    names = sorted({"{device}, torch {torch}, Triton {triton}".format_map(x) for x in recorded})
    carried = "Release 0.2.0's figures are from an H100 80GB HBM3, torch 2.11 and Triton 3.6."
    return f"Recorded on: {'; '.join(names)}. {carried}" if names else carried


@block
def sage(data: Data) -> str:
    contenders = "ours", "ours int8", "ours int8_int8", "ours full"
    return table(
        "H,T,D | `auto`, ms | `auto` | `int8` | `int8_int8` | `full`",
        (
            [
                shape,
                data(f"sage {shape}", "ms"),
                *(data(f"sage {shape}", who=x) for x in contenders),
            ]
            for shape in SAGE_SHAPES
        ),
    )


@block
def fa3(data: Data) -> str:
    pairs = ("ours", "fa3 FP8"), ("ours int8", "fa3"), ("ours full", "fa3")
    return table(
        "H,T,D | `auto` over FP8 | `int8` over bf16 | `full` over bf16",
        (
            [shape, *(data(f"sage {shape}", f"our_speed.{ours}", peer) for ours, peer in pairs)]
            for shape in SAGE_SHAPES
        ),
    )


@block
def errors(data: Data) -> str:
    names = {
        "ours": "`auto`",
        "ours int8": "`int8`",
        "fa3 FP8": "FA3 FP8",
        "sageattention": "SageAttention 2",
        "fa3": "FA3 bf16",
        "comfy_kitchen": "comfy-kitchen",
    }
    figures = ("over SDPA", "speedup"), ("error", "error")
    rows = ([label, *(data(f"sage {VIDEO}", x, who) for who in names)] for label, x in figures)
    return table(" | ".join([VIDEO, *names.values()]), rows)


@block
def padding(data: Data) -> str:
    case = "sage 2,24,16384,128 padding=440,end"
    return (
        f"At 2,24,16384,128 with the last 440 keys hidden, Sage is {data(case)} times as fast as "
        f"masked SDPA, and keeps {data(case, 'over_unmasked')} of its unmasked speed."
    )


@block
def sol(data: Data) -> str:
    calls = [f"{shape} tau={tau}" for shape in (VIDEO, "14,109000,128") for tau in (1, 1.5)]
    contenders = "ours", "comfy_kitchen", "ComfyUI-sol-attn"
    return table(
        "H,T,D | ours | comfy-kitchen | ComfyUI-sol-attn",
        ([call, *(data(f"sol {call}", who=x) for x in contenders)] for call in calls),
    )


@block
def sweep(data: Data) -> str:
    if any("sweep=length" in case for case, _ in data.rows):
        return "`make_tables.py --plot` draws this from a recorded `bench --sweep`."
    return "This run of release 0.2.0's `bench --sweep` was 10 to 14% below its tables."


@block
def keep(data: Data) -> str:
    keeps, rows = ("0.03", "0.1", "0.2", "0.5"), []
    for label, suffix in (("position", ""), ("content", " content")):
        rows.append([f"{label}, ms", *(data(f"sol {VIDEO} keep={x}{suffix}", "ms") for x in keeps)])
        rows.append(["its error", *(data(f"vjepa2 keep={x}{suffix}", "error") for x in keeps)])
    return table(" | ".join(["`keep`", *keeps]), rows)


def _listed(side: int, note: str = "") -> str:
    return f"block_sparse 12,32768,128{note} keep=0.15 block={side}"


@block
def block_sparse(data: Data) -> str:
    rows = ([str(n), data(_listed(n)), data(_listed(n), who="FlexAttention")] for n in (64, 128))
    return table("block size | ours | FlexAttention", rows)


@block
def training(data: Data) -> str:
    calls = {
        "`sage`, 12,32768,128": "sage 12,32768,128 backward",
        "`sage`, 30,9000,64": "sage 30,9000,64 backward",
        "`sage`, 12,32768,128 causal": "sage 12,32768,128 causal backward",
        "SLA, 15% of blocks": "sol 12,32768,128 backward keep=0.15 sla",
        **{
            f"`block_sparse`, 15% of blocks of {side}": _listed(side, " backward")
            for side in (64, 128)
        },
    }
    rows = (
        [
            label,
            *(data(case, figure, "ours full") for figure in ("ms", "speedup")),
            *(data(case, "our_speed.ours full", x) for x in ("SDPA flash", "FlexAttention")),
            data(case, "extra_bytes", "ours full", 2**-20),
        ]
        for label, case in calls.items()
    )
    over = "over SDPA | over its flash kernel | over FlexAttention"
    return table(f"forward and backward | ms | {over} | extra MiB", rows)


@block
def window(data: Data) -> str:
    case = "sage 12,32768,128 causal window=4096"
    calls = {
        "forward, `auto`": (case, "ours"),
        "forward, `full`": (case, "ours full"),
        "forward and backward, `full`": (f"{case} backward", "ours full"),
    }
    rows = (
        [label, *(data(name, figure, who) for figure in ("ms", "over_unmasked"))]
        for label, (name, who) in calls.items()
    )
    return table("a window of 4,096 at 12,32768,128 | ms | times as fast as causal", rows)


@block
def paged(data: Data) -> str:
    rows = []
    for shape in ("1,32768,1", "16,8192,1", "100,1800,1", "1,16384,2048"):
        cases = [f"paged_attention {shape},32,8,128{x}" for x in ("", " page=256", " page=16")]
        cells = (f"{data(x, 'ms', unit=1e3)} ({data(x, 'our_speed.ours', 'fa3')})" for x in cases)
        rows.append([shape, *(data(cases[0], "ms", x, 1e3) for x in ("SDPA", "fa3")), *cells])
    columns = "SDPA | FA3 | ours (speed over FA3) | in pages of 256 | of 16"
    return table(f"B,keys,Tq | {columns}", rows)


@block
def dsv4(data: Data) -> str:
    rows = []
    for shape in ("1,4096", "128,1", "32,1", "1,1"):
        cases = f"sparse_dsv4 {shape},64,512", f"sparse_dsv4 {shape},64,512 fp8"
        times = [data(case, "ms", unit=1e3) for case in cases]
        rows.append([shape, *times, data(cases[shape != "1,4096"], "our_speed.ours", "flash_mla")])
    return table("b,m | bf16 rows | FP8 pages | speed over FlashMLA", rows)


@block
def v41_rows(data: Data) -> str:
    rows = []
    for shape in ("1,4096", "128,1", "32,1", "8,1", "1,1"):
        case = f"sparse_dsv4 {shape},64,512 v41"
        times = [data(case, "ms", who, 1e3) for who in ("freetoken", "ours")]
        rows.append([shape, *times, data(case, "our_speed.ours", "freetoken")])
    return table("b,m | FreeToken | ours | speed", rows)


@block
def indexer(data: Data) -> str:
    def cell(case: str) -> str:
        return f"{data(case, 'ms', unit=1e3)} ({data(case, 'our_speed.ours', 'freetoken')})"

    rows = []
    for shape in ("1,8192,2048", "1,8192,16384", "1,1,1024", "1,1,262144", "32,1,16384"):
        v4, v41 = f"dsv4_indexer {shape},64", f"dsv4_indexer {shape},32 mxfp4"
        in_torch, in_fp8 = data(v4, "ms", "torch top-k", 1e3), data(f"{v4} fp8", "ms", unit=1e3)
        rows.append([shape, in_torch, cell(v4), in_fp8, cell(v41)])
    return table(
        "B,m,keys | PyTorch | V4, bf16 (speed over FreeToken) | V4, FP8 | V4.1, MXFP4", rows
    )


@block
def models(data: Data) -> str:
    def cell(case: str, who: str) -> str:
        op = data.rows.get((case, who), {}).get("op")
        note = {"sdpa": " (left alone)", "sage": " (Sage)" * (who != "Sage")}.get(op, "")
        return data(case, who=who) + note

    cases = {label: f"eager step {name}" for name, label in MODELS.items()}
    rows = (
        [label, data(case, "ms", "plain"), *(cell(case, x) for x in ("Sage", "sol=True", "sol={}"))]
        for label, case in cases.items()
    )
    return table("model | plain, ms | Sage | `sol=True` | `sol={}`", rows)


@block
def kitchen(data: Data) -> str:
    keeps, rows = ("0.05", "0.1", "0.2"), []
    for label, suffix in (("position", ""), ("content", " content")):
        cases = [f"sol {VIDEO} keep={x}{suffix}" for x in keeps]
        rows.append([f"by {label}", *(data(x, "our_speed.ours", "comfy_kitchen") for x in cases)])
    return table(" | ".join(["`keep`", *keeps]), rows)


@block
def model_gain(data: Data) -> str:
    sage, sol = (data("step Wan 2.1 1.3B", who=x) for x in ("Sage", "Sol"))
    return (
        f"One compiled step of Wan 2.1 1.3B is {sage} times as fast with the "
        f"default quantised attention (Sage), and {sol} times with the lossy sparse one (Sol)."
    )


def _beside_random(data: Data, source: str) -> list[tuple[str, str]]:
    """The shape and name of each Sage case on these inputs. With none, a blank one stands in."""
    names = dict.fromkeys(case for case, _ in data.rows)
    found = (re.fullmatch(rf"sage ([\d,]+(?: causal)?) {re.escape(source)}", x) for x in names)
    return [(x[1], x[0]) for x in found if x] or [("", "")]


@block
def activations(data: Data) -> str:
    def share(case: str, who: str) -> str:
        promoted = data.rows.get((case, who), {}).get("promoted")
        return "" if promoted is None else f"{promoted:.1%}"

    rows = []
    for source, label in SOURCES.items():
        for (shape, case), (precision, who) in product(_beside_random(data, source), QUANTISED):
            figures = product(
                (who, f"{who} portable"), ("speedup", "random_speedup", "over_random")
            )
            speeds = (data(case, figure, contender) for contender, figure in figures)
            rows.append([label, shape, precision, share(case, who), *speeds])
    columns = "over SDPA | on random | kept"
    header = f"inputs | H,T,D | precision | promoted | Hopper: {columns} | portable: {columns}"
    return table(header, rows)


@block
def activations_in_short(data: Data) -> str:
    rows = []
    for source, label in SOURCES.items():
        if source != "sharp":
            _, case = _beside_random(data, source)[-1]
            figures = product(QUANTISED, ("speedup", "random_speedup"))
            rows.append([label, *(data(case, figure, who) for (_, who), figure in figures)])
    if not any(cell for row in rows for cell in row[1:]):
        return "No speeds on real activations have been recorded."
    return table("Sage, times SDPA | `auto` | on random inputs | `int8` | on random inputs", rows)


@block
def decoding(data: Data) -> str:
    case = "transformers decode 16,32,8,8192,128"
    sdpa, ours = (data(case, "us", who) for who in ("SDPA", "ours min_tokens=0"))
    return (
        f"One token at batch 16, on 8,192 keys, takes SDPA {sdpa} us and Sage {ours}. So by "
        "default, decoding goes to SDPA or to `paged_attention`."
    )


@block
def host(data: Data) -> str:
    calls = "sage", "sol", "sparse_dsv4", "sage, through patch_sdpa"
    figures = ("repeated", "repeated_us"), ("new length", "new_length_us")
    rows = ([label, *(data(f"host {call}", x) for call in calls)] for label, x in figures)
    return table("us | Sage | Sol | DSV4 | patched Sage", rows)


@block
def wall(data: Data) -> str:
    shapes = "1,2,256,128", "2,10,4096,64", "1,24,4608,128"
    rows = [[shape, data(f"wall sage {shape}"), data(f"wall sol {shape}")] for shape in shapes]
    if not (adds := data(f"wall sage {shapes[0]}", "patch_adds_us")):
        return "The wall time of calls in a row has not been recorded."
    speeds = table("B,H,T,D | Sage | Sol", rows)
    return (
        f"Speed over SDPA, by wall time of calls in a row:\n\n{speeds}\n\n"
        f"`patch_sdpa` adds {adds} us to the first of these."
    )


@block
def memory(data: Data) -> str:
    calls = {
        "sage": "",
        "sol": " tau=1",
        "sol by content": " keep=0.2 content",
        "block_sparse": " keep=0.15 block=64",
    }

    def mebibytes(name: str, shape: str) -> str:
        cases = f"{name.split()[0]} {shape}{calls[name]}", f"memory {name} {shape}"
        return next(filter(None, (data(case, "extra_bytes", unit=2**-20) for case in cases)), "")

    shapes = "14,109000,128", "56,178000,128"
    rows = ([shape, *(mebibytes(name, shape) for name in calls)] for shape in shapes)
    return table("H,T,D | Sage | Sol | Sol by content | `block_sparse`", rows)


@block
def guards(data: Data) -> str:
    long, short = (data(f"guards {x}", "time_with_guards") for x in (VIDEO, "24,4096,128"))
    return (
        "With [the guards](backends.md#what-the-adapters-guard-against), SageAttention 2.2 takes "
        f"{long} times as long at {VIDEO}, and {short} at 24,4096,128."
    )


@block
def headline(data: Data) -> str:
    short, long = "12 heads, 32,760 tokens", "14 heads, 109,000 tokens"
    names = {
        "fa3 FP8": "FlashAttention 3 in FP8",
        "fa3": "FlashAttention 3 in bf16, which is exact",
        "comfy_kitchen": "comfy-kitchen",
    }

    def over_sdpa(label: str, shape: str, case: str, ours: str, *peers: str) -> list[str]:
        best = max(peers, key=lambda peer: data.rows.get((case, peer), {}).get("speedup", 0))
        theirs = f"{data(case, who=best)}, {names.get(best, best)}"
        return [label, shape, f"{data(case, who=ours)} times SDPA", theirs]

    def beside_flash_mla(label: str, shape: str, case: str) -> list[str]:
        ours, theirs = (data(case, x, "flash_mla", 1e3) for x in ("our_ms.ours", "ms"))
        return [label, shape, f"{ours} us", f"{theirs} us, FlashMLA"]

    sols, listed = ("comfy_kitchen", "ComfyUI-sol-attn"), "`block_sparse`, 15% of blocks"
    rows = [
        over_sdpa("Sage", short, f"sage {VIDEO}", "ours", "fa3 FP8"),
        over_sdpa("Sage, `int8`", short, f"sage {VIDEO}", "ours int8", "fa3"),
        over_sdpa("Sol, tau 1.0", short, f"sol {VIDEO} tau=1", "ours", *sols),
        over_sdpa("Sol, tau 1.5", long, "sol 14,109000,128 tau=1.5", "ours", *sols),
        over_sdpa(listed, "12 heads, 32,768 tokens", _listed(64), "ours", "FlexAttention"),
        beside_flash_mla("DSV4 prefill, about a tie", "4,096 queries", "sparse_dsv4 1,4096,64,512"),
        beside_flash_mla(
            "DSV4 decode on FP8 pages", "128 sequences", "sparse_dsv4 128,1,64,512 fp8"
        ),
    ]
    return table("op | shape | ours | best peer measured", rows)


def rewritten(page: str, data: Data) -> str:
    """Fill in a page's blocks, and say of each which figures were carried over."""

    def fill(match: re.Match[str]) -> str:
        data.carried_over.clear()
        text = BLOCKS[match[1]](data)
        gap = "\n\n" if text.endswith("|") else " "
        if data.carried_over == {True}:
            text = text.replace(CARRIED, "") + f"{gap}(Release 0.2.0, on an H100.)"
        elif True in data.carried_over:
            text += f"{gap}({CARRIED}Release 0.2.0, on an H100.)"
        return f"<!--{match[1]}-->\n\n{text}\n\n<!--end-->"

    return re.sub(r"(?s)<!--(?!end)(\w+)-->.*?<!--end-->", fill, page)


def plot(data: Data, path: Path) -> None:
    """Draw the speed over SDPA against the length, with a panel for each op and shape."""
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for (case, contender), row in data.rows.items():
        found = re.fullmatch(r"(\w+) ([\d,]+),(\d+),(\d+)(.*) sweep=length(.*)", case)
        if found and contender != "SDPA" and "speedup" in row:
            op, heads, tokens, dim, *options = found.groups()
            curve = panels[f"{op} at {heads},T,{dim}"][contender + "".join(options)]
            curve[int(tokens)] = row["speedup"]
            environment = data.runs[row["run"]]["environment"]
    if not panels:
        sys.exit(f"there is no sweep on {ARCH}; make one with `bench --sweep --record FILE`")
    figure = Figure(figsize=(4.8 * len(panels), 4.2), layout="constrained")
    for place, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), place)
        for label, curve in curves.items():
            axes.plot(*zip(*sorted(curve.items()), strict=True), "o-", markersize=3.5, label=label)
        lengths = sorted({tokens for curve in curves.values() for tokens in curve})
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.set_xticks(lengths, [f"{n // 1024}K" if n % 1024 == 0 else str(n) for n in lengths])
        axes.set(title=title, xlabel="tokens", ylabel="speed relative to SDPA", ylim=(0, None))
        axes.grid(alpha=0.25)
        axes.legend(fontsize=8)
    figure.suptitle("{device}; torch {torch}; {dtype}".format_map(environment))
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="change nothing")
    mode.add_argument("--plot", action="store_true", help="it needs matplotlib")
    parser.add_argument("--root", type=Path, default=ROOT, help="the checkout (default: this one)")
    args = parser.parse_args(argv)
    data, stale = Data(args.root / "docs/measurements.json"), []
    for name in sorted(x.relative_to(args.root) for each in PAGES for x in args.root.glob(each)):
        page = (args.root / name).read_text(encoding="utf-8")
        if (new := rewritten(page, data)) != page:
            stale.append(name)
            if not args.check:
                (args.root / name).write_text(new, encoding="utf-8")
    if args.plot:
        plot(data, args.root / "docs/performance.png")
    for name in stale:
        print(
            f"{name} is out of date; run scripts/make_tables.py" if args.check else f"wrote {name}"
        )
    return int(args.check and bool(stale))


if __name__ == "__main__":
    sys.exit(main())
