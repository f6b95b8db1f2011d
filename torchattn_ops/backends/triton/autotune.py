"""Opt-in tuning of the tile sizes, through Triton's autotuner and its disk cache."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import triton

from ... import variables
from ..._compat import triton as compat
from ...target import Target, is_capturing
from .launch import Kernel, Launch, Values, compile_lock
from .tiles import Tiles

Programs = Callable[[Values, int], int]  # the size of the grid, from the scalars and ROWS

_TUNED = ("ROWS", "KEYS", "LAZY")


def is_autotuning() -> bool:
    return variables.is_on(variables.AUTOTUNE) and not compat.interpreting()


def _size_class(sizes: Sequence[int]) -> int:
    """Sizes share a class when each lies between the same two powers of four."""
    return functools.reduce(lambda code, size: code * 16 + (size.bit_length() + 1) // 2, sizes, 0)


def _constants_of(tiles: Tiles) -> Values:
    return {"ROWS": tiles.rows, "KEYS": tiles.keys, "STAGES": tiles.stages, "LAZY": tiles.lazy}


def _config(kernel: Kernel, tiles: Tiles) -> Any:
    return triton.Config(
        {name: _constants_of(tiles)[name] for name in _TUNED if name in kernel.constant_names},
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        maxnreg=tiles.registers,
    )


@functools.cache
def _tuner(kernel: Kernel, target: Target, choices: tuple[Tiles, ...]) -> Any:
    launchable = kernel.launchable(target)

    def without_spills(configs: list[Any], args: dict[str, Any], **_: Any) -> list[Any]:
        def fits(config: Any) -> bool:
            options = config.all_kwargs() | compat.COMPILE_OPTIONS
            try:
                return compat.spills(launchable.run(**args, **options, grid=(1,), warmup=True)) == 0
            except triton.OutOfResources:
                return False

        # The default stays whatever it spills: under a register cap, a few spills can pay.
        return configs[:1] + [config for config in configs[1:] if fits(config)]

    return triton.autotune(
        [_config(kernel, tiles) for tiles in choices],
        key=["size_class", *(name for name in kernel.constant_names if name not in _TUNED)],
        prune_configs_by={"early_config_prune": without_spills},
        cache_results=True,
    )(launchable)


class TiledLaunch:
    """A `Launch` with the only choice of tiles, or with the fastest for each class of sizes."""

    def __init__(
        self,
        kernel: Kernel,
        target: Target,
        constants: Values,
        choices: Sequence[Tiles],
        tuned_for: Sequence[str],
        described: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        """`tuned_for` names the scalars that the fastest choice depends on."""
        self._kernel, self._target, self._constants = kernel, target, constants
        self._tuned_for, self._is_striding = tuned_for, constants.get("STRIDING", False)
        self._default, self._is_tuned = choices[0], len(choices) > 1
        self._launches = {
            tiles: Launch(
                kernel, target, {**constants, **_constants_of(tiles)},
                warps=tiles.warps, stages=tiles.stages, registers=tiles.registers,
                described=described,
            )
            for tiles in choices
        }  # fmt: skip
        self._fastest: dict[int, Tiles] = {}

    def __call__(self, programs: Programs, scalars: Values, /, **named: Any) -> None:
        tiles = self._default
        if self._is_tuned:
            size_class = _size_class([scalars[name] for name in self._tuned_for])
            if size_class not in self._fastest and not is_capturing(named["q"].device):
                own = {**scalars, "size_class": size_class}
                self._fastest[size_class] = self._tune(named, own, programs)
                return
            tiles = self._fastest.get(size_class, tiles)
        count = programs(scalars, tiles.rows)
        if self._is_striding:  # as many as fill the GPU once or twice
            scalars = {**scalars, "programs": count}
            count = min(count, self._target.compute_units * 16 // tiles.warps)
        self._launches[tiles].run(count, scalars, named)

    def _tune(self, tensors: Values, scalars: Values, programs: Programs) -> Tiles:
        """Launch with the fastest tiles, and return them."""
        kernel = self._kernel
        fixed = [self._constants[name] for name in kernel.constant_names if name not in _TUNED]
        tuner = _tuner(kernel, self._target, tuple(self._launches))
        with compile_lock:
            run = tuner[lambda meta: (programs(scalars, meta["ROWS"]),)]
            run(
                *kernel.pointers(tensors),
                *kernel.named_scalars(scalars),
                *fixed,
                **compat.COMPILE_OPTIONS,
            )
            best = tuner.best_config
        return next(tiles for tiles in self._launches if _config(kernel, tiles) == best)
