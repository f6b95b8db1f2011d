"""`torchattn-ops bench`: time each op beside PyTorch's own way and the installed peers."""

from __future__ import annotations

import argparse
import itertools
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from torchattn_ops.cli.arguments import (
    Attention,
    above_zero,
    add_device_option,
    attention,
    count,
    finite,
    output,
    positive,
    share,
    sizes,
)
from torchattn_ops.core.checks import BACKEND_CHOICES, PRECISIONS
from torchattn_ops.measure import activations, indexer
from torchattn_ops.measure.bench import command, peers, record
from torchattn_ops.measure.bench.command import (
    DEFAULT_LISTED,
    DEFAULT_TAUS,
    DEFAULTS,
    SWEEP_INPUTS,
    SWEEP_TAUS,
    Defaults,
    Group,
)
from torchattn_ops.measure.bench.measurement import Settings
from torchattn_ops.measure.cases import (
    DSV4_COMPRESSED,
    DSV4_HEADS,
    DSV4_POOLS,
    INPUT_KINDS,
    PADDING_PLACES,
    PAGED_DEFAULTS,
    Case,
    Padding,
    Shape,
    Sparsity,
)
from torchattn_ops.ops.sparse.spec import BLOCK_SIDES, GROUPINGS

_ON_A_CACHE = {  # each op's flags, of which the first gives its shapes
    "paged_attention": ("paged_shape", "page_size"),
    "sparse_dsv4": ("dsv4_shape", "dsv4_pools"),
    "dsv4_indexer": ("indexer_shape", "indexer_keys"),
}
_OPS = ("sage", "sol", *_ON_A_CACHE)
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def configure(parser: argparse.ArgumentParser) -> None:
    def several(flag: str, help: str, **options: Any) -> None:
        parser.add_argument(flag, nargs="+", action="extend", help=help, **options)

    several(
        "--ops",
        "the ops to time (default: those that have shapes)",
        choices=(*_OPS, "block_sparse"),
    )
    several(
        "--shape",
        "shapes for sage, sol and block_sparse; a causal one is for sage alone",
        type=attention,
        metavar="[B,]H,T,D[,causal]",
    )
    several(
        "--dsv4-shape",
        f"shapes for sparse_dsv4; by default {DSV4_HEADS} heads and {DSV4_COMPRESSED} compressed "
        "columns",
        type=sizes("b,m", "b,m,h,columns"),
        metavar="b,m[,h,columns]",
    )
    several(
        "--dsv4-pools", "floating (default), V4's FP8 pages, or V4.1's rows", choices=DSV4_POOLS
    )
    several(
        "--indexer-shape",
        f"shapes for dsv4_indexer: the last m tokens of B sequences; h defaults to {indexer.HEADS}",
        type=sizes("B,m,keys", "B,m,keys,h"),
        metavar="B,m,keys[,h]",
    )
    several("--indexer-keys", "default: floating", choices=indexer.KEY_KINDS)
    several(
        "--paged-shape",
        f"shapes for paged_attention; Tq,H,KV,D default to {','.join(map(str, PAGED_DEFAULTS))}",
        type=sizes("B,keys", "B,keys,Tq", "B,keys,Tq,H,KV,D"),
        metavar="B,keys[,Tq[,H,KV,D]]",
    )
    several("--page-size", "of paged_attention's cache (default: 0, no pages)", type=count)
    several("--tau", f"Sol's thresholds (default: {DEFAULT_TAUS})", type=finite)
    several(
        "--keep",
        f"exact shares, for sol and block_sparse (its default: {DEFAULT_LISTED})",
        type=share,
    )
    several("--grouping", "of Sol's blocks (default: position)", choices=GROUPINGS)
    several("--block-size", "block_sparse's (default: 64)", type=int, choices=BLOCK_SIDES)
    several("--padding", "keys that a mask hides; sage is also timed with none", type=count)
    several("--padding-at", "where those keys are (default: end)", choices=PADDING_PLACES)
    several("--window", "keys that sage sees each side of a query; also timed without", type=count)
    several("--softcap", "caps of sage's logits; also timed without", type=above_zero)
    several("--precision", "default: auto, or with --backward full", choices=PRECISIONS)
    several("--backend", "default: auto, and triton if auto is a package", choices=BACKEND_CHOICES)
    several(
        "--activations",
        "time on these files' q, k and v, beside random ones; see capture_activations",
        metavar="FILE",
    )
    several(
        "--lengths",
        "the token counts of --sweep, or those to repeat --activations to (default: "
        f"{DEFAULTS['cuda'].captured_length} on a GPU, the file's own on a CPU)",
        type=sizes("T"),
        metavar="T",
    )
    several(
        "--peers",
        "default: those installed, but flex only for block_sparse on a GPU, and sdpa_flash "
        "only with --backward",
        choices=peers.CHOICES,
    )
    add = parser.add_argument
    add("--causal", action="store_true", help="make every sage call causal")
    add("--backward", action="store_true", help="time the forward and the backward together")
    add("--sla", action="store_true", help="make sol SLA: --keep, without neighbours and summaries")
    add("--dtype", choices=_DTYPES, help="default: bf16 on a GPU, fp32 on a CPU")
    add(
        "--inputs",
        choices=INPUT_KINDS,
        help="random normal (default), in related runs, or normal with q and k times 3",
    )
    add("--heads", type=positive, metavar="N", help="repeat the heads of --activations to N")
    add_device_option(parser)
    add("--no-peers", action="store_true", help="leave out other installed kernels")
    add("--sweep", action="store_true", help="vary the length, and Sol's tau, around each shape")
    add("--host", action="store_true", help="time the host instead, and eager calls in a row")
    add("--budget-ms", type=finite, default=100.0, help="for each contender (default: 100)")
    add(
        "--json",
        nargs="?",
        const="-",
        type=output,
        metavar="FILE",
        help="write JSON to FILE; without FILE, print it instead of the tables",
    )
    add("--record", type=output, metavar="FILE", help="merge the rows into a file of measurements")


def _group(case: Case, args: argparse.Namespace, taus: Sequence[float] = DEFAULT_TAUS) -> Group:
    """Give the case each sparsity, padding, window and cap. `taus` are the default ones."""
    every = itertools.product(args.padding or (0,), args.padding_at or ("end",))
    paddings = [Padding(keys, at) if keys else Padding() for keys, at in every]
    sparsities: Sequence[Sparsity | None]
    if case.op == "sage":
        sparsities, paddings = [None], [Padding(), *paddings]
    elif case.op == "block_sparse":
        listed = itertools.product(args.keep or (DEFAULT_LISTED,), args.block_size or (64,))
        sparsities = [Sparsity(keep=keep, block_size=side) for keep, side in listed]
    else:
        choices = [Sparsity(tau=tau) for tau in args.tau or (() if args.keep else taus)]
        choices += [Sparsity(keep=keep, sla=args.sla) for keep in args.keep or ()]
        ways = args.grouping or ("position",)
        sparsities = [choice._replace(grouping=way) for choice in choices for way in ways]
    pairs = dict.fromkeys(itertools.product(sparsities, paddings))
    case = replace(case, backward=args.backward)
    cases = [replace(case, sparsity=sparsity, padding=padding) for sparsity, padding in pairs]
    if case.op == "sage":
        options = itertools.product(args.window or (None,), args.softcap or (None,), cases)
        cases += [replace(each, window=window, softcap=cap) for window, cap, each in options]
    return list(dict.fromkeys(cases))


def _shapes(op: str, args: argparse.Namespace, defaults: Defaults) -> list[Attention]:
    if args.shape:
        return [each for each in args.shape if op == "sage" or not each.causal]
    if args.sweep:
        return [Attention(defaults.sweep_shape)]
    if op != "sage":
        return [Attention(shape) for shape in defaults.sol]
    causal = [] if args.causal else [Attention(defaults.sage_causal, causal=True)]
    return [Attention(shape) for shape in defaults.sage] + causal


def _with_defaults(paged_shape: Shape) -> Shape:
    return *paged_shape, *PAGED_DEFAULTS[len(paged_shape) - 2 :]


def _of_each_kind(
    op: str, shapes: Sequence[Shape], kinds: Sequence[str] | None, dtype: torch.dtype
) -> Iterator[Group]:
    for shape, kind in itertools.product(shapes, kinds or ("floating",)):
        yield [Case(op, shape, inputs="normal" if kind == "floating" else kind, dtype=dtype)]


def _groups(op: str, args: argparse.Namespace, dtype: torch.dtype) -> Iterator[Group]:
    defaults = DEFAULTS[args.device.type]
    if op == "sparse_dsv4":
        shapes = args.dsv4_shape or defaults.sparse_dsv4
        yield from _of_each_kind(op, shapes, args.dsv4_pools, dtype)
        return
    if op == "dsv4_indexer":
        shapes = [
            (*shape, indexer.HEADS)[:4] for shape in args.indexer_shape or defaults.dsv4_indexer
        ]
        yield from _of_each_kind(op, shapes, args.indexer_keys, dtype)
        return
    if op == "paged_attention":
        shapes = args.paged_shape or defaults.paged_attention
        for shape, size in itertools.product(shapes, args.page_size or (0,)):
            yield [Case(op, _with_defaults(shape), dtype=dtype, page_size=size)]
        return
    lengths = [length for (length,) in args.lengths or ()] or defaults.sweep_lengths
    for shape, batch, causal in _shapes(op, args, defaults):
        causal = op == "sage" and (causal or args.causal)
        case = Case(op, shape, causal, args.inputs or "normal", batch=batch, dtype=dtype)
        if not args.sweep:
            yield _group(case, args)
            continue
        for length in lengths:
            yield _group(replace(case, shape=(shape[0], length, shape[2]), sweep="length"), args)
        if op == "sol":
            for kind in (args.inputs,) if args.inputs else SWEEP_INPUTS:
                yield _group(replace(case, inputs=kind, sweep="tau"), args, SWEEP_TAUS)


def _captured_groups(args: argparse.Namespace, dtype: torch.dtype) -> Iterator[Group]:
    """Read the files of --activations. Raises ValueError, with a message for the user."""
    shaping = ("shape", *itertools.chain(*_ON_A_CACHE.values()))
    for name in (*shaping, "inputs", "causal", "sweep", "host"):
        if getattr(args, name):
            raise ValueError(f"takes its calls from the files; drop --{name.replace('_', '-')}")
    for op in (ops := _chosen_ops(args)):
        if op in _ON_A_CACHE:
            raise ValueError(f"has no inputs for {op}; drop it from --ops")
    paths = list(dict.fromkeys(map(Path, args.activations)))
    if len({path.name for path in paths}) < len(paths):
        raise ValueError("names each row after its file, and two files have one name; rename one")
    for path in paths:
        try:
            found = activations.load(path, dtype)
        except ValueError as error:
            raise ValueError(f"{path} {error}") from None
        if found.is_causal and "sage" not in ops:
            raise ValueError(f"{path} is causal, and only sage has such calls; pass --ops sage")
        batch, heads, tokens, dim = found.qkv[0].shape
        lengths = args.lengths or [(DEFAULTS[args.device.type].captured_length or tokens,)]
        for op, (length,) in itertools.product(["sage"] if found.is_causal else ops, lengths):
            case = Case(op, (args.heads or heads, length, dim), found.is_causal, "captured")
            yield _group(replace(case, batch=batch, dtype=dtype, activations=found), args)


def _chosen_ops(args: argparse.Namespace) -> list[str]:
    shaped = ["sage", "sol"] * bool(args.shape or args.sweep or args.activations)
    shaped += [op for op, flags in _ON_A_CACHE.items() if any(getattr(args, x) for x in flags)]
    every = ("sage", "sol", "block_sparse") if args.backward else _OPS
    return list(dict.fromkeys(args.ops or shaped or every))


def _refuse(message: str) -> int:
    print(f"torchattn-ops bench: {message}", file=sys.stderr)
    return 2


def run(args: argparse.Namespace) -> int:
    """Exits with 1 if one of our own calls failed. A peer's failure is only reported."""
    if args.lengths and not (args.sweep or args.activations):
        return _refuse("--lengths needs --sweep or --activations; or use --shape")
    if args.heads and not args.activations:
        return _refuse("--heads needs --activations; or use --shape")
    if args.padding_at and not any(args.padding or ()):
        return _refuse("--padding-at needs a number of keys; add one, such as --padding 440")
    if args.peers and args.no_peers:
        return _refuse("--peers contradicts --no-peers; pass one of them")
    if args.record == "-":
        return _refuse("--record needs a file; --json prints the rows")
    on_a_cache = [op for op in _chosen_ops(args) if op in _ON_A_CACHE]
    if args.inputs and on_a_cache == _chosen_ops(args):
        return _refuse(f"--inputs is not for {on_a_cache[0]}; drop it, or see --dsv4-pools")
    if args.backward and (args.host or on_a_cache):
        return _refuse(
            "--backward is not for --host or sparse_dsv4, nor for paged_attention or dsv4_indexer"
        )
    if any(queries > indexer.RATIO * keys for _, queries, keys, *_ in args.indexer_shape or ()):
        return _refuse(f"--indexer-shape needs m of at most {indexer.RATIO} tokens for each key")
    for _, keys, queries, heads, kv_heads, _ in map(_with_defaults, args.paged_shape or ()):
        if queries > keys or heads % kv_heads:
            return _refuse("--paged-shape needs Tq of at most keys, and KV that divides H")
    if args.backward and "content" in (args.grouping or ()):
        return _refuse("--grouping content has no backward; drop it, or --backward")
    if args.sla and (args.tau or not args.keep):
        return _refuse("--sla needs --keep and no --tau; pass, say, --keep 0.15")
    if (args.window or args.softcap) and (args.host or _chosen_ops(args) != ["sage"]):
        return _refuse("--window and --softcap are for sage alone; pass --ops sage, and no --host")
    others = (Path(x).resolve() for x in (args.record, *(args.activations or ())) if x)
    if args.json and Path(args.json).resolve() in others:
        return _refuse("--json would overwrite the file of --record or --activations; name another")
    # The file is for publishing, so local paths stay out of the command that it records.
    words = (x for x in args.argv if x != args.record and not x.startswith("--rec"))
    files = {x: Path(x).name for x in args.activations or ()}
    parts = (word.partition("=") if word.startswith("--") else ("", "", word) for word in words)
    line = shlex.join(
        ["torchattn-ops", *(flag + sign + files.get(x, x) for flag, sign, x in parts)]
    )
    outputs = command.Outputs(args.json, args.record and Path(args.record), line)
    if outputs.record:
        try:
            record.read(outputs.record)  # now, and not after minutes of timing
        except ValueError as error:
            return _refuse(f"--record: {error}")
    settings = Settings(
        device=args.device,
        precisions=args.precision or ("full" if args.backward else "auto",),
        backends=args.backend,
        peers=() if args.no_peers else args.peers,
        budget_ms=args.budget_ms,
    )
    dtype = _DTYPES.get(args.dtype, DEFAULTS[args.device.type].dtype)
    if args.activations:
        try:
            groups = list(_captured_groups(args, dtype))
        except ValueError as error:
            return _refuse(f"--activations {error}")
    elif args.host:
        command.bench_host(settings, dtype, outputs)
        return 0
    else:
        groups = [group for op in _chosen_ops(args) for group in _groups(op, args, dtype)]
    if not groups:
        return _refuse("--shape: only sage has causal calls; drop ',causal', or pass --ops sage")
    if not any(command.may_fit(group[0], args.device) for group in groups):
        first = groups[0][0]
        flag = "--" + _ON_A_CACHE.get(first.op, ("shape",))[0].replace("_", "-")
        flag = "--heads and --lengths give" if first.activations else flag
        return _refuse(f"{flag} {first} on {args.device}: {command.TOO_LARGE}")
    return 0 if command.bench(groups, settings, outputs) else 1
