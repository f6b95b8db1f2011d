"""Opt-in tuning of the tile sizes, through Triton's autotuner and its disk cache."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import triton

from ...target import Target
from . import AUTOTUNE_VARIABLE
from .launch import Launch, compile_lock
from .settings import INTERPRETED, Tiles


def autotuning() -> bool:
    return os.environ.get(AUTOTUNE_VARIABLE, "0") not in ("", "0") and not INTERPRETED


def _size_class(sizes: tuple[int, ...]) -> int:
    """Sizes share a class when each lies between the same two powers of four."""
    return functools.reduce(lambda code, size: code * 16 + (size.bit_length() + 1) // 2, sizes, 0)


@functools.cache
def _tuner(kernel: Any, arch: str, choices: tuple[Tiles, ...]) -> Any:
    def without_spills(configs: list[Any], args: dict[str, Any], **_: Any) -> list[Any]:
        def fits(config: Any) -> bool:
            compiled = kernel.warmup(**args, **config.all_kwargs(), grid=(1,))
            try:
                compiled[1, 1, 1]  # loads it, which counts its spills
            except triton.OutOfResources:
                return False
            return compiled.n_spills == 0

        return [config for config in configs if fits(config)] or configs[:1]

    configs = [
        triton.Config({"ROWS": c.rows, "KEYS": c.keys}, num_warps=c.warps, num_stages=c.stages)
        for c in choices
    ]
    constants = [p.name for p in kernel.params if p.is_constexpr and p.name not in ("ROWS", "KEYS")]
    return triton.autotune(
        configs,
        key=["size_class", *constants],
        prune_configs_by={"early_config_prune": without_spills},
        cache_results=True,
    )(kernel)


def tiled_launch(
    kernel: Any,
    target: Target,
    choices: list[Tiles],
    programs: Callable[[int], int],
    sizes: tuple[int, ...],
    **bound: Any,
) -> Callable[..., None]:
    """Launch a kernel that takes ROWS and KEYS, with the only choice or with the fastest.

    `programs` gives the size of the grid for a value of ROWS.
    """
    if choices[0].gluon:
        from .hopper.launch import hopper_launch

        return hopper_launch(kernel, target, programs(choices[0].rows), choices[0], **bound)
    bound["size_class"] = _size_class(sizes)

    @functools.cache
    def launch(tiles: Tiles) -> Launch:
        return Launch(
            kernel, target, programs(tiles.rows), tiles.warps, tiles.stages, tiles.registers,
            ROWS=tiles.rows, KEYS=tiles.keys, **bound,
        )  # fmt: skip

    if len(choices) == 1:
        return launch(choices[0])
    tuner = _tuner(kernel, target.arch, tuple(choices))
    chosen: list[Tiles] = []

    def tuned(*tensors: Any) -> None:
        if chosen or (tensors[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            launch((chosen or choices)[0])(*tensors)
            return
        scalars = [bound[name] for name in kernel.arg_names[len(tensors) : -2]]
        with compile_lock:
            tuner[lambda meta: (programs(meta["ROWS"]),)](*tensors, *scalars)
            best = tuner.best_config
        tile = best.kwargs
        chosen.append(Tiles(tile["ROWS"], tile["KEYS"], best.num_warps, best.num_stages))

    return tuned
