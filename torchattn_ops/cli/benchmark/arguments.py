"""Parse the values of bench's options."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torchattn_ops.cli.benchmark.cases import Shape


def sizes(*forms: str) -> Callable[[str], Shape]:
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


def share(text: str) -> float:
    if 0 < (number := finite(text)) <= 1:
        return number
    raise argparse.ArgumentTypeError(f"expected a share above 0 and at most 1, got {text!r}")


def count(text: str) -> int:
    if text.isdecimal():
        return int(text)
    raise argparse.ArgumentTypeError(f"expected a whole number of keys, got {text!r}")


def output(text: str) -> str:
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
