"""`torchattn-ops doctor`: report versions and routes, and self-test every usable backend."""

from __future__ import annotations

import argparse

from torchattn_ops.cli.arguments import add_device_option, add_timeout_option
from torchattn_ops.core.backends import BACKENDS
from torchattn_ops.measure.doctor.command import doctor


def configure(parser: argparse.ArgumentParser) -> None:
    add_device_option(parser)
    parser.add_argument(
        "--backend", nargs="+", action="extend", choices=BACKENDS, help="test only these backends"
    )
    add_timeout_option(parser, 600, "check")


def run(args: argparse.Namespace) -> int:
    """Exits with 1 if a check fails, or if none could run."""
    return 0 if doctor(args.device, args.backend or BACKENDS, args.timeout) else 1
