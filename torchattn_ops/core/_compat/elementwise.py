"""Device functions that Triton lacks: three AMD instructions, and a map over long packs."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from torchattn_ops.core._compat.triton import release


def _intrinsic(name: str, *types: tl.dtype) -> Callable[..., tl.tensor]:
    """Wrap an LLVM intrinsic that returns int32.

    Unlike with inline assembly, LLVM knows its hazards.
    """

    @tl.core.extern
    def call(*args: Any, _semantic: Any = None) -> tl.tensor:
        signatures = {types: (f"llvm.amdgcn.{name}", tl.int32)}
        return tl.core.extern_elementwise("", "", [*args], signatures, True, _semantic=_semantic)

    return call


# Converts two floats to FP8, into the low or the high half of a word.
cvt_pk_fp8_f32 = _intrinsic("cvt.pk.fp8.f32", tl.float32, tl.float32, tl.int32, tl.int1)
# Each byte of the third word chooses one of the second's bytes (0 to 3) or of the first's (4 to 7).
perm = _intrinsic("perm", tl.int32, tl.int32, tl.int32)
readfirstlane = _intrinsic("readfirstlane.i32", tl.int32)


class _PassingOneTuple:
    """A proxy for the code generator, which before Triton 3.8 cannot call a function of `*args`."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def call_JitFunction(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return self._generator.call_JitFunction(function, [tl.tuple(args)], kwargs)


def map_packs(function: Any) -> Callable[..., tuple[tl.tensor, ...]]:
    """Return `tl.map_elementwise` for a function that takes a pack's scalars as one tuple."""

    @triton.jit
    def spread(*scalars: tl.tensor) -> tl.tuple:
        return function(scalars)

    @tl.core.builtin
    def mapped(*tensors: Any, pack: int, _semantic: Any = None, _generator: Any = None) -> Any:
        is_old = release() < (3, 8)
        return tl.map_elementwise(
            function if is_old else spread,
            *tensors,
            pack=int(pack),
            _semantic=_semantic,
            _generator=_PassingOneTuple(_generator) if is_old else _generator,
        )

    return mapped
