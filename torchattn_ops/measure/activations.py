"""Capture what a model passes to attention, and read it back for `bench --activations`.

The file is a dict: `format`, the tensors `q`, `k` and `v` [B, H, T, D], `is_causal` and `scale`.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import random
import tempfile
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.core.checks import plain
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.target import is_capturing
from torchattn_ops.sdpa.call import SdpaCall, attend_in_4d, broadcast, is_ordinary
from torchattn_ops.sdpa.patch import Binding

FORMAT = 1
_REMAKE = "make one with torchattn_ops.capture_activations, or torch.save a dict of q, k and v"


class _Kind(NamedTuple):
    """What the heads of one file have in common."""

    tokens: int
    dim: int
    is_causal: bool
    scale: float

    def __str__(self) -> str:
        causal = ", causal" * self.is_causal
        return f"{self.tokens} tokens, D = {self.dim}, scale {self.scale:.3g}{causal}"


def _is_causal(mask: Tensor | None, is_causal: bool, tokens: int) -> bool | None:
    """Whether the first sample's call is causal. None if its mask does anything else."""
    if mask is None:
        return is_causal
    mask = mask[0] if mask.ndim == 4 else mask
    if mask.is_floating_point():
        if not ((mask == 0) | (mask <= -1e4)).all():
            return None
        mask = mask == 0
    if mask.all():
        return is_causal
    return True if (mask == mask.new_ones(tokens, tokens).tril()).all() else None


class _Recorder:
    """Keeps a head from each of at most `heads` calls of a kind, drawn evenly from all of them."""

    def __init__(self, heads: int) -> None:
        self._heads, self._random, self._lock = heads, random.Random(0), threading.Lock()
        self._calls: Counter[_Kind] = Counter()
        self._work: Counter[_Kind] = Counter()
        self._left_out: Counter[str] = Counter()  # by what the calls have
        self._kept: dict[_Kind, dict[int, list[Tensor]]] = defaultdict(dict)  # by call number

    def see(self, call: SdpaCall) -> None:
        if not all(is_ordinary(x) and not (x.is_nested or x.is_meta) for x in call.tensors()):
            return
        if not is_capturing(call.query.device) and (sizes := broadcast(call)):
            with self._lock, torch.no_grad():
                attend_in_4d(call, sizes, functools.partial(self._take, call))

    def _take(
        self, call: SdpaCall, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        tokens, dim = q.shape[2:]
        if not q.numel() or tokens != k.shape[2]:
            self._left_out["no queries, or another number of keys"] += 1
        elif dim != v.shape[3]:
            self._left_out["another head dimension in v"] += 1
        elif (is_causal := _is_causal(mask, bool(call.is_causal), tokens)) is None:
            self._left_out["padding or a bias"] += 1
        else:
            scale = dim**-0.5 if call.scale is None else float(plain(call.scale))
            self._keep(_Kind(tokens, dim, is_causal, scale), q, k, v)
        return q[:, :, :0]  # nothing reads it

    def _keep(self, kind: _Kind, q: Tensor, k: Tensor, v: Tensor) -> None:
        number, kept = self._calls[kind], self._kept[kind]
        self._calls[kind] += 1
        self._work[kind] += q.numel() * kind.tokens
        if number >= self._heads:  # reservoir sampling
            if (place := self._random.randrange(number + 1)) >= self._heads:
                return
            del kept[list(kept)[place]]
        head, dtype = number % q.shape[1], q.dtype if q.dtype == torch.float16 else torch.bfloat16
        kept[number] = [
            x[0, head * x.shape[1] // q.shape[1]].to("cpu", dtype, copy=True) for x in (q, k, v)
        ]

    def contents(self) -> dict[str, Any]:
        """The file for the kind of call that had the most work."""
        if self._left_out and not self._calls:
            found = "; ".join(f"{count} with {what}" for what, count in self._left_out.items())
            raise RuntimeError(
                f"capture_activations saved nothing: it could use none of its calls ({found}). "
                "Run self-attention on one unpadded sample, or torch.save a dict of q, k and v"
            )
        if not self._calls:
            raise RuntimeError(
                "capture_activations saved nothing: it saw no call of "
                "F.scaled_dot_product_attention. In transformers, pass "
                'attn_implementation="sdpa". It cannot see a name that was imported before the '
                "block, nn.MultiheadAttention's fast path, or calls of torchattn_ops's own ops"
            )
        kind = max(self._work, key=self._work.__getitem__)
        if others := self._calls.total() - self._calls[kind]:
            warnings.warn(
                f"capture_activations saves the calls with {kind}, and leaves out {others} others",
                stacklevel=4,
            )
        q, k, v = (torch.stack(x)[None] for x in zip(*self._kept[kind].values(), strict=True))
        options = {"is_causal": kind.is_causal, "scale": kind.scale}
        return {"format": FORMAT, "q": q, "k": k, "v": v, **options}


@contextlib.contextmanager
def capture_activations(path: str | os.PathLike[str], heads: int = 24) -> Iterator[None]:
    """Save q, k and v of the block's SDPA self-attention calls, for `bench --activations`.

    A call gives one head of its first sample, in 16 bits, and the next call gives the next head.
    Calls whose mask is not just causal are left out. If calls differ in length, D, causality or
    scale, those with the most work are saved. Compiled code runs eagerly meanwhile.

    Args:
        path: the file, which is written when the block ends without an error. It may replace an
            earlier capture, but nothing else.
        heads: the most that it holds. With more calls than this, they are drawn from all of them.
    """
    if type(heads) is not int or heads < 1:
        raise ArgumentError(f"heads must be an int, 1 or more, got {heads!r}")
    path = Path(path).absolute()
    if path.is_dir() or not path.parent.is_dir():
        raise ArgumentError(f"path must be a file in a folder that exists, got {str(path)!r}")
    if path.exists() and path.stat().st_size and not _is_capture(path):
        raise ArgumentError(f"path {str(path)!r} exists and is no capture; name another file")
    recorder = _Recorder(heads)
    with contextlib.ExitStack() as stack:
        draft = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=path.parent)), "draft.pt")
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # a graph shows no calls
        stack.callback(Binding(interceptor=recorder.see).undo)
        yield
        torch.save(recorder.contents(), draft)
        draft.replace(path)


@dataclass(frozen=True, eq=False)
class Activations:
    """A file's contents, with a key and a value head for each query head."""

    name: str
    qkv: tuple[Tensor, ...]  # [B, H, T, D]
    is_causal: bool
    scale: float | None  # None for the default

    def repeated(self, heads: int, tokens: int, device: torch.device) -> Iterator[Tensor]:
        """Yield q, k and v, whose heads and tokens are repeated in order, or cut, to this many."""
        for x in self.qkv:
            head = torch.arange(heads, device=device) % x.shape[1]
            token = torch.arange(tokens, device=device) % x.shape[2]
            yield x.to(device)[:, head[:, None], token]


def _read(path: Path) -> dict[str, Any]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise ValueError(f"cannot be opened ({error.strerror}); check the path") from None
    try:
        with file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the protocol of a foreign pickle
            whole = torch.load(file, map_location="cpu", weights_only=True)
    except Exception:  # the unpickler raises whatever the bytes lead it to
        raise ValueError(f"is cut short, or is not a torch file of tensors; {_REMAKE}") from None
    if not isinstance(whole, dict):
        raise ValueError(f"holds a {type(whole).__name__}, not a dict; {_REMAKE}")
    if type(version := whole.get("format", FORMAT)) is not int or version < FORMAT:
        raise ValueError(f"has the unknown format {version!r}; {_REMAKE}")
    if version > FORMAT:
        raise ValueError(
            f"has format {version}, and this release reads {FORMAT}; upgrade torchattn-ops"
        )
    return whole


def _is_capture(path: Path) -> bool:
    try:
        return _read(path).keys() >= set("qkv")
    except ValueError:
        return False


def load(path: Path, dtype: torch.dtype) -> Activations:
    """Read a file. A ValueError says what is wrong, in words that follow the file's name."""
    whole = _read(path)
    for name in "qkv":
        x: Any = whole.get(name)
        if not is_ordinary(x) or x.is_nested or x.is_meta or x.layout != torch.strided:
            raise ValueError(f"has no dense tensor {name!r}; {_REMAKE}")
        if not x.is_floating_point():
            raise ValueError(f"has {name} in {x.dtype}; save it as floating point")
    q, k, v = (whole[name].detach().to(dtype) for name in "qkv")
    if not (
        q.ndim == 4
        and k.shape == v.shape
        and (q.shape[:1], q.shape[2:]) == (k.shape[:1], k.shape[2:])
        and q.numel() * k.numel()
        and q.shape[1] % k.shape[1] == 0
    ):
        raise ValueError(
            f"has q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}; save them all as "
            "[B, H, T, D], not empty, where the H of k and v may be a divisor of q's"
        )
    if q.shape[1] > q.shape[2] and "format" not in whole:
        raise ValueError(
            f"has more heads than tokens in q {list(q.shape)}; transpose [B, T, H, D] to "
            "[B, H, T, D], or capture a longer input"
        )
    if not all(x.isfinite().all() for x in (q, k, v)):
        raise ValueError(
            f"has values that are not finite in {dtype}; try --dtype, or capture again"
        )
    is_causal, scale = plain(whole.get("is_causal", False)), plain(whole.get("scale"))
    if not isinstance(is_causal, int):
        raise ValueError(f"has is_causal={is_causal!r}; save True or False")
    if scale is not None and not (type(scale) in (int, float) and math.isfinite(scale)):
        raise ValueError(f"has scale={scale!r}; save a finite number, or None")
    is_default = scale is None or math.isclose(scale, q.shape[3] ** -0.5, rel_tol=1e-6)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return Activations(path.name, (q, k, v), bool(is_causal), None if is_default else float(scale))
