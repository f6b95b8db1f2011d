"""Run Sage's and Sol's Gluon kernels on the CPU, in Triton's interpreter, which has no Gluon.

It checks their arithmetic and their barrier protocol. A TMA copy lands, and a wgmma reads its
operands, only when it is waited for, so a missing wait, a stage that is refilled too soon and a
deadlock all fail. A warpgroup runs as one, layouts are ignored, and wgmmas sum in fp32: a race
between its warps, a compiler fault and the FP8 tensor cores' narrow sums show only on a GPU.
"""

import contextlib
import sys

import pytest

import torchattn_ops


def install():
    """Replace Gluon by the interpreted one. Call this before the kernels are imported."""
    try:
        from . import language
    except ImportError:  # no Triton
        return
    sys.modules["torchattn_ops.core._compat.gluon"] = language


@contextlib.contextmanager
def as_hopper():
    """Make calls take the routes, and store the formats, that they would on an H100."""
    from triton.runtime.interpreter import InterpreterBuilder

    from torchattn_ops.common import formats
    from torchattn_ops.core import backends
    from torchattn_ops.ops.dsv4.spec import Dsv4Call

    from . import numbers

    with pytest.MonkeyPatch.context() as patch, torchattn_ops.testing.assume_target("sm90"):
        for module in (formats, backends):
            patch.setattr(module, "interpreting", lambda: False)
        patch.setattr(Dsv4Call, "sm90_refusal", lambda *_: "its kernel cannot be interpreted")
        for name in ("create_fp_to_fp", "create_fp_trunc", "create_fp_ext"):
            patch.setattr(InterpreterBuilder, name, staticmethod(numbers.convert))
        patch.setattr(InterpreterBuilder, "create_fma", staticmethod(numbers.fma))
        patch.setattr(InterpreterBuilder, "create_dot", staticmethod(numbers.dot))
        yield
