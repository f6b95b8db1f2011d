"""Find which model and layer an attention call belongs to, from the modules that are running."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from typing import Any, NamedTuple

from torch import nn

from torchattn_ops.core._compat.torch import uncompiled
from torchattn_ops.core.watch import Seen
from torchattn_ops.integrations.diffusers import models
from torchattn_ops.integrations.diffusers.structure import Parameters, Structure, inputs_of
from torchattn_ops.integrations.handle import Handle

BARE = "calls outside any module"


@dataclasses.dataclass
class _ModuleCall:
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    calls: int = 0  # attention calls that the module itself has made


class _Stack(threading.local):
    def __init__(self) -> None:
        self.running: list[_ModuleCall] = []


class Located(NamedTuple):
    model: str
    layer: int
    seen: Seen  # with its text, and the mask that our integration would use
    num_layers: int = 0  # if known


def _is_of_diffusers(module: nn.Module) -> bool:
    names = [base.__name__ for base in type(module).__mro__]
    return "ModelMixin" in names or models.row_of(module) is not None


class Locator:
    """Numbers layers as our integrations do, and those of other models in their order of use."""

    def __init__(self, num_layers: int | None) -> None:
        self._num_layers, self._stack, self._bare_calls = num_layers, _Stack(), 0
        self._numbers: dict[str, dict[tuple[str, int], int]] = {}
        self._names: weakref.WeakKeyDictionary[nn.Module, dict[int, str]]
        self._names = weakref.WeakKeyDictionary()
        self._first_blocks: dict[tuple[int, int], str] = {}  # by heads and head size
        self._structures: dict[nn.Module, Structure] = {}

    def start(self, handle: Handle) -> None:
        """Follow which modules are running, by wrapping `nn.Module.__call__` until `handle` ends.

        torch's global hooks would not do: they get no keyword arguments, nor run after Ctrl-C.
        """
        call, stack = nn.Module.__call__, self._stack

        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            stack.running.append(_ModuleCall(module, args, kwargs))
            try:
                return call(module, *args, **kwargs)
            finally:
                stack.running.pop()

        handle.set_attribute(nn.Module, "__call__", __call__)
        handle.on_undo(self._structures.clear)

    def locate(self, seen: Seen) -> Located | None:
        """Find the model and layer of a call in [B, H, T, D]. None outside a main stream."""
        running = self._stack.running
        name = type(uncompiled(running[0].module)).__name__ if running else BARE
        if not seen.is_main:
            return None
        if seen.layer is not None:
            return Located(name, int(seen.layer), seen)
        for module_call in running:
            if _is_of_diffusers(uncompiled(module_call.module)):
                return self._in_diffusers(module_call, seen)
        if seen.q.shape[2] != seen.k.shape[2]:
            return None
        if not running:
            number, self._bare_calls = self._bare_calls, self._bare_calls + 1
            return Located(name, number % self._num_layers if self._num_layers else number, seen)
        root, inner = uncompiled(running[0].module), running[-1]
        if root not in self._names:
            self._names[root] = {id(each): path for path, each in root.named_modules()}
        path = self._names[root].get(id(uncompiled(inner.module)), "")
        if not any(part.isdigit() for part in path.split(".")):
            # With no list of blocks, the root is itself a block, in a loop of the user's.
            name = self._first_blocks.setdefault((seen.q.shape[1], seen.q.shape[3]), name)
            path = f"{id(root)}.{path}"
        numbers = self._numbers.setdefault(name, {})
        number = numbers.setdefault((path, inner.calls), len(numbers))
        inner.calls += 1
        return Located(name, number, seen)

    def _in_diffusers(self, outer: _ModuleCall, seen: Seen) -> Located | None:
        model, queries, keys = uncompiled(outer.module), seen.q.shape[2], seen.k.shape[2]
        if model not in self._structures:
            self._structures[model] = Structure(model)
        structure = self._structures[model]
        inner = next((each for each in self._stack.running if each.module in structure.main), None)
        if inner is None:
            return None
        inputs = inputs_of(inner.module, Parameters(inner.module).bind(inner.args, inner.kwargs))
        layer, sees_text = structure.main[inner.module]
        is_cross = structure.is_cross(inputs, sees_text, queries, keys)
        if is_cross or structure.is_prefix(inputs, keys):
            return None
        sequence = structure.sequence(structure.parameters.bind(outer.args, outer.kwargs), False)
        text = structure.place(sequence, inputs, sees_text, queries, keys).text
        seen = seen._replace(mask=structure.key_mask(inputs, seen.mask), text=text)
        return Located(structure.name, layer, seen, len(structure.layers))
