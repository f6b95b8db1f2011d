"""Helpers that several test files share."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import torchattn_ops
from torchattn_ops import reference
from torchattn_ops.core.target import target_of
from torchattn_ops.ops.dsv4.torch_rows import write_rows
from torchattn_ops.reference import TOLERANCE

ROOT = Path(__file__).parents[2]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PRECISIONS = list(TOLERANCE)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

every_precision = pytest.mark.parametrize("precision", PRECISIONS)
needs_gpu = pytest.mark.skipif(DEVICE.type == "cpu", reason="needs a GPU")


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape).to(DEVICE, dtype)


def qkv(*shape, dtype=torch.bfloat16):
    return [randn(*shape, dtype=dtype) for _ in range(3)]


def dsv4_inputs(b=2, m=1, h=8, d=64, n_window=20, topk=70, dtype=torch.bfloat16):
    """sparse_dsv4's positional arguments, with some slots out of range on either side."""
    slots = torch.randint(-5, 55, (b, m, topk), dtype=torch.int32).to(DEVICE)
    pools = [randn(rows, d, dtype=dtype) for rows in (40, 50)]
    return [randn(b, m, h, d, dtype=dtype), *pools, randn(h, dtype=torch.float32), slots, n_window]


def fp8_pages(rows, page_size, padding=0, offset=0, fp8_format="ocp"):
    """The rows in FP8 pages, `padding` bytes apart and `offset` bytes into their storage."""
    count, size = len(rows) // page_size, page_size * 584
    storage = torch.full([offset + count * (size + padding)], 255, dtype=torch.uint8, device=DEVICE)
    pages = storage[offset:].view(count, -1)[:, :size].unflatten(1, (page_size, 584))
    slots = torch.arange(len(rows), device=DEVICE)
    write_rows(pages, rows.to(DEVICE), slots, fp8_format)  # uncounted
    return pages


def key_mask(visible):
    """[B, Tk] or [Tk], as the sparse ops take it."""
    return visible.to(DEVICE).view(-1, 1, 1, visible.shape[-1])


def bounds(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def assert_close(actual, expected, precision="full"):
    assert actual.shape == expected.shape
    fault = reference.fault(actual, expected, precision)
    assert fault is None, fault


def run_python(*args, env=None, check=True):
    """Run Python in a new process that imports this checkout. `None` in `env` unsets a name."""
    path = os.pathsep.join(
        filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
    )
    merged = {**os.environ, "PYTHONPATH": path, **(env or {})}
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        env={name: value for name, value in merged.items() if value is not None},
        capture_output=True,
        text=True,
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


class Backend:
    """Calls ops on one backend, and asserts that it was that backend which ran."""

    def __init__(self, name, kernels=None):
        self.name, self.kernels = name, kernels

    def __call__(self, op, *args, **kwargs):
        no_fp8 = self.name == "triton" and target_of(DEVICE).fp8 is None
        if no_fp8 and kwargs.get("precision") == "int8_fp8":
            pytest.skip("this GPU has no FP8")
        if self.kernels:
            route = torchattn_ops.explain(op, *args, backend=self.name, **kwargs)
            assert route.kernels == self.kernels
        before = torchattn_ops.call_counts()
        with warnings.catch_warnings():  # or a portable kernel could stand in for a Gluon one
            warnings.simplefilter("error", torchattn_ops.FallbackWarning)
            result = getattr(torchattn_ops, op)(*args, backend=self.name, **kwargs)
        assert torchattn_ops.call_counts() - before == {(op, self.name): 1}
        return result

    def check(self, op, *args, precision=None, smooth_k=None, **kwargs):
        """Run the op, compare it with float64 and return its output."""
        options = {"precision": precision, "smooth_k": smooth_k}
        out = self(op, *args, **kwargs, **{k: v for k, v in options.items() if v is not None})
        assert out.dtype == args[0].dtype
        assert_close(out, self.definition(op, *args, **kwargs), precision or "full")
        return out

    def promotions(self, op, *args, **kwargs):
        """`check` the op, and return the count of its promoted queries."""
        with torchattn_ops.count_promotions() as counted:
            self.check(op, *args, **kwargs)
        return counted

    def definition(self, op, *args, **kwargs):
        """The result in float64. By content, that is given this backend's blocks."""
        if kwargs.get("grouping") == "content":
            choosing = {name: value for name, value in kwargs.items() if name != "summaries"}
            kwargs["blocks"] = self("sol_blocks", *args[:2], *args[3:], **choosing)
        return getattr(reference, op)(*args, **kwargs)
