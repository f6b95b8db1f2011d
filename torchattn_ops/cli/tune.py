"""`torchattn-ops tune`: measure tiles, routes and SDPA's thresholds, and save them as a profile."""

from __future__ import annotations

import argparse
import sys

from torchattn_ops.cli.arguments import add_device_option, add_timeout_option, positive
from torchattn_ops.measure.tune.command import CannotTune, tune


def configure(parser: argparse.ArgumentParser) -> None:
    add_device_option(parser)
    parser.add_argument(
        "--jobs",
        type=positive,
        help="processes that compile at a time (default: as the cores and the memory allow)",
    )
    parser.add_argument(
        "--backward", action="store_true", help="also try the backward's tiles, for training"
    )
    add_timeout_option(parser, 120, "candidate")


def run(args: argparse.Namespace) -> int:
    """Exits with 0 if it saved a profile, even if some candidates were at fault."""
    try:
        tune(args.device, args.jobs, args.timeout, args.backward)
    except CannotTune as error:
        print(f"torchattn-ops tune: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("torchattn-ops tune: interrupted; nothing is saved", file=sys.stderr)
        return 130
    return 0
