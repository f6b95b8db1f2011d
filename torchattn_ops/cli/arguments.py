"""Parse the values of the commands' options."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from torchattn_ops.measure.cases import Shape
from torchattn_ops.measure.environment import default_device, list_gpus


def sizes(*forms: str) -> Callable[[str], Shape]:
    """Make a parser of comma-separated sizes, as many as one of the `forms` has."""

    def parse(text: str) -> Shape:
        parts = [part.strip() for part in text.split(",")]
        fits = any(len(parts) == len(form.split(",")) for form in forms)
        if not fits or not all(p.isdecimal() and int(p) for p in parts):
            form = " or ".join(forms)
            raise argparse.ArgumentTypeError(f"expected {form} as positive integers, got {text!r}")
        return tuple(map(int, parts))

    return parse


class Attention(NamedTuple):
    shape: Shape  # (H, T, D)
    batch: int = 1
    causal: bool = False


def attention(text: str) -> Attention:
    numbers = text.removesuffix(",causal")
    try:
        *batch, heads, tokens, dim = sizes("H,T,D", "B,H,T,D")(numbers)
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(
            f"expected H,T,D or B,H,T,D as positive integers, and perhaps ',causal', got {text!r}"
        ) from None
    return Attention((heads, tokens, dim), batch[0] if batch else 1, numbers != text)


def finite(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise argparse.ArgumentTypeError(f"expected a finite number, got {text!r}")


def above_zero(text: str) -> float:
    if (number := finite(text)) > 0:
        return number
    raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")


def share(text: str) -> float:
    if 0 < (number := finite(text)) <= 1:
        return number
    raise argparse.ArgumentTypeError(f"expected a share above 0 and at most 1, got {text!r}")


def count(text: str) -> int:
    if text.isdecimal():
        return int(text)
    raise argparse.ArgumentTypeError(f"expected a whole number of keys, got {text!r}")


def output(text: str) -> str:
    """Accept "-", or a file that can be written, so that no run is wasted."""
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"expected a file in a folder that exists, got {text!r}")
    try:
        if text != "-" and not Path(text).exists():
            tempfile.TemporaryFile(dir=Path(text).parent).close()
        elif text != "-" and not os.access(text, os.W_OK):
            raise PermissionError
    except OSError:
        raise argparse.ArgumentTypeError(f"cannot write {text!r}; name another file") from None
    return text


def positive(text: str) -> int:
    if text.isdecimal() and int(text):
        return int(text)
    raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")


def _parse_device(text: str) -> torch.device:
    if text == "auto":
        return default_device()
    if text == "cpu":
        return torch.device(text)
    kind, _, index = text.partition(":")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise argparse.ArgumentTypeError(f"expected auto, cpu, cuda or cuda:N, got {text!r}")
    if int(index or 0) >= (count := len(list_gpus())):
        raise argparse.ArgumentTypeError(f"there is no {text}; torch sees {count} GPUs")
    return torch.device(kind, int(index)) if index else default_device()


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        type=_parse_device,
        default="auto",
        help="cpu, cuda or cuda:N; AMD GPUs are cuda too (default: a discrete GPU if there is one)",
    )


def add_timeout_option(parser: argparse.ArgumentParser, default: int, step: str) -> None:
    parser.add_argument(
        "--timeout",
        type=positive,
        default=default,
        metavar="SECONDS",
        help=f"for one {step}, with its compilation (default: %(default)s)",
    )
