"""Opt-in tuning of the tile sizes, through Triton's autotuner and its disk cache."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import triton

from ..._compat import triton as compat
from ...target import Target, is_capturing
from .launch import Kernel, Launch, Scalars, compile_lock
from .tiles import Tiles

_TUNED = ("ROWS", "KEYS")


def _size_class(sizes: Sequence[int]) -> int:
    """Sizes share a class when each lies between the same two powers of four."""
    return functools.reduce(lambda code, size: code * 16 + (size.bit_length() + 1) // 2, sizes, 0)


def _config(tiles: Tiles) -> Any:
    return triton.Config(
        {"ROWS": tiles.rows, "KEYS": tiles.keys},
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        maxnreg=tiles.registers,
    )


@functools.cache
def _tuner(kernel: Kernel, arch: str, choices: tuple[Tiles, ...]) -> Any:
    def without_spills(configs: list[Any], args: dict[str, Any], **_: Any) -> list[Any]:
        def fits(config: Any) -> bool:
            options = config.all_kwargs() | compat.COMPILE_OPTIONS
            try:
                return compat.spills(kernel.jitted.warmup(**args, **options, grid=(1,))) == 0
            except triton.OutOfResources:
                return False

        # The default stays whatever it spills: under a register cap, a few spills can pay.
        return configs[:1] + [config for config in configs[1:] if fits(config)]

    return triton.autotune(
        [_config(tiles) for tiles in choices],
        key=["size_class", *(name for name in kernel.constant_names if name not in _TUNED)],
        prune_configs_by={"early_config_prune": without_spills},
        cache_results=True,
    )(kernel.jitted)


def tiled_launch(
    kernel: Kernel,
    target: Target,
    scalars: Scalars,
    choices: Sequence[Tiles],
    *,
    programs: Callable[[int], int],
    sizes: Sequence[int],
) -> Callable[..., None]:
    """Launch a kernel that ends in ROWS and KEYS, with the only choice or with the fastest.

    `programs` gives the size of the grid for a value of ROWS. A choice is tuned for `sizes`.
    """

    def launch(tiles: Tiles) -> Launch:
        return Launch(
            kernel, target, {**scalars, "size_class": 0, "ROWS": tiles.rows, "KEYS": tiles.keys},
            programs=programs(tiles.rows), warps=tiles.warps, stages=tiles.stages,
            registers=tiles.registers,
        )  # fmt: skip

    if len(choices) == 1:
        return launch(choices[0])
    tuner = _tuner(kernel, target.arch, tuple(choices))
    fastest: Launch | None = None

    def tuned(**named: Any) -> None:
        nonlocal fastest
        if fastest is not None:
            return fastest(**named)
        tensors = kernel.tensors(named)
        if is_capturing(tensors[0]):
            return launch(choices[0])(**named)
        known = {**scalars, "size_class": _size_class(sizes)}
        fixed = [known[name] for name in kernel.scalar_names if name not in _TUNED]
        with compile_lock:
            run = tuner[lambda meta: (programs(meta["ROWS"]),)]
            run(*tensors, *fixed, **compat.COMPILE_OPTIONS)
            best = tuner.best_config
        fastest = launch(next(tiles for tiles in choices if _config(tiles) == best))

    return tuned
