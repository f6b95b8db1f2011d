"""Apply a row of the table to a model: find its layers, and the tokens of each attention call."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchattn_ops.core._compat.torch import uncompiled
from torchattn_ops.core._compat.tracing import certainly, holds
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.diffusers import layouts, models, reasons

TIMESTEP_NAMES = ("timestep", "timesteps", "t")


class Parameters:
    """Names the arguments of a module's `forward`."""

    def __init__(self, module: nn.Module) -> None:
        self.names = tuple(inspect.signature(type(module).forward).parameters)[1:]

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.names, args)), **kwargs}  # noqa: B905 (for Dynamo)


class SequenceInfo(NamedTuple):
    """What a call of the model says about its tokens."""

    text_length: int | None = None
    text_start: int | None = None  # from a row's function. Dynamo would specialise on a tuple.
    text_end: int | None = None
    grid: layouts.Grid = None

    def keep_symbolic(self) -> None:
        """Mark the text's bounds as dynamic, so that a new length of prompt does not recompile."""
        if torch.compiler.is_dynamo_compiling():
            from torchattn_ops.core._compat.dynamo import keep_symbolic

            keep_symbolic(value=self.text_length)
            keep_symbolic(value=self.text_start)
            keep_symbolic(value=self.text_end)


class Inputs(NamedTuple):
    """The lengths of an attention module's `hidden_states` and `encoder_hidden_states`."""

    tokens: int = 0
    context: int | None = None
    processor: str = ""  # the name of its processor's class, if diffusers defines that


class Place(NamedTuple):
    """Where a call's text and image lie, as `SolAttention`'s arguments of the same names."""

    text: tuple[int, int] | None
    grid: layouts.Grid
    grid_start: int | None
    is_keys_only: bool = False  # none of the queries is text


def _named_modules(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield named submodules, skipping the wrappers that torch adds to compile or shard them."""
    for name, each in module.named_modules():
        if uncompiled(each) is each:
            yield ".".join(part for part in name.split(".") if not part.startswith("_")), each


def attention_modules(module: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, each) for name, each in _named_modules(module) if hasattr(each, "processor"))


def _is_among(name: str, patterns: tuple[str, ...]) -> bool:
    """Whether an attention module's name matches a pattern, also if its block has been wrapped."""
    return any(fnmatchcase(f".{name}", f"*.{pattern}") for pattern in patterns)


def _unwrapped(model: nn.Module) -> nn.Module:
    """Find the known model inside a wrapper such as peft's, if it has all the attention modules."""
    model = uncompiled(model)
    count = len(list(attention_modules(model)))
    known = (each for each in model.modules() if models.row_of(each))
    return next((each for each in known if len(list(attention_modules(each))) == count), model)


def _is_denoiser(name: str) -> bool:
    return "transformer" in name or name == "unet"


def denoisers_of(target: Any) -> list[nn.Module]:
    """List a pipeline's transformers or UNet, or the target itself if it is a model."""
    if isinstance(target, nn.Module):
        return [_unwrapped(target)]
    parts = getattr(target, "components", {})
    found = (parts[name] for name in parts if _is_denoiser(name))
    return list(dict.fromkeys(_unwrapped(each) for each in found if isinstance(each, nn.Module)))


def other_parts(pipeline: Any) -> list[tuple[str, nn.Module]]:
    """List a pipeline's models that are not denoisers, with their names."""
    parts = getattr(pipeline, "components", {}).items()
    return [(name, x) for name, x in parts if isinstance(x, nn.Module) and not _is_denoiser(name)]


def all_attention(model: nn.Module) -> Iterator[Any]:
    """Yield `attention_modules`, and those without a processor, as in text encoders and VAEs."""
    for _, each in _named_modules(model):
        is_innermost = _is_attention(each) and sum(map(_is_attention, each.modules())) == 1
        if is_innermost or hasattr(each, "processor"):
            yield each


def _is_attention(module: nn.Module) -> bool:
    name, is_torchs = type(module).__name__, type(module).__module__.startswith("torch.")
    return ("Attention" in name or "Attn" in name) and "Processor" not in name and not is_torchs


def inputs_of(module: Any, arguments: layouts.Arguments) -> Inputs:
    processor = models.name_in_diffusers(type(module.processor))
    states, context = arguments.get("hidden_states"), arguments.get("encoder_hidden_states")
    if not isinstance(states, Tensor):
        return Inputs(0, None, processor)
    length = states.shape[2] * states.shape[3] if states.ndim == 4 else states.shape[-2]
    if context is None or context is states:
        return Inputs(length, None, processor)
    return Inputs(length, context.shape[-2] if isinstance(context, Tensor) else 0, processor)


def looks_like_cross(inputs: Inputs, queries: int, keys: int) -> bool:
    """Guess from lengths whether a call is cross-attention.

    A call with a context is joint attention if it has more queries than the module has tokens.
    """
    return queries != keys or (inputs.context is not None and queries <= inputs.tokens)


def _from_start(token: int, keys: int) -> int:
    return token + keys if holds(token < 0) else token


def _blocks(model: nn.Module, patterns: tuple[str, ...]) -> dict[str, nn.Module]:
    return {
        f"{name}.{index}": block
        for pattern in patterns
        for name, child in _named_modules(model)
        if isinstance(child, nn.ModuleList) and fnmatchcase(name, pattern)
        for index, block in enumerate(child)
        if any(attention_modules(block))
    }


def _guessed_row(model: nn.Module) -> models.Model:
    """Make a row for an unknown model, in which all self-attention in lists of blocks is main."""
    patch = getattr(getattr(model, "config", None), "patch_size", None)
    is_video = isinstance(patch, (list, tuple)) and len(patch) == 3
    has_grid = is_video and "hidden_states" in Parameters(model).names
    return models.Model(
        layers=tuple(name for name, _ in model.named_children()),
        attention=("*",),
        grid=layouts.latent_grid if has_grid else None,
    )


class Structure:
    """A model's layers, and in `main` the attention modules of its main stream."""

    def __init__(self, model: nn.Module) -> None:
        self.name, self.config = type(model).__name__, getattr(model, "config", None)
        self.parameters = Parameters(model)
        row = models.row_of(model)
        is_users = any(row is each for each in models.registered.values())
        if row is not None and not is_users and not _blocks(model, row.layers):
            row = None  # a UNet can be built of other blocks
        self.is_known, self.row = row is not None, row or _guessed_row(model)
        self.bypass = reasons.bypass_of(model)  # why its self-attention is not SDPA, if it is not
        self.why_unknown = None if self.is_known else reasons.why_no_row(model)
        blocks = _blocks(model, self.row.layers)
        self.layers = list(blocks)
        has_text = self.row.text is not None
        self.main: dict[nn.Module, tuple[int, bool]] = {  # module -> (layer, whether it sees text)
            module: (layer, has_text and not _is_among(f"{path}.{name}", self.row.without_text))
            for layer, (path, block) in enumerate(blocks.items())
            for name, module in attention_modules(block)
            if _is_among(name, self.row.attention)
        }
        if is_users and not self.main:
            found = [name for name, _ in attention_modules(model)]
            raise ArgumentError(
                f"layers={self.row.layers} and attention={self.row.attention} name no attention of "
                f"{self.name}, which has {', '.join(found[:4])}, ...; register it again"
            )
        names = TIMESTEP_NAMES if self.row.timestep is None else (self.row.timestep,)
        self.timestep = next((name for name in names if name in self.parameters.names), None)

    def sequence(self, arguments: layouts.Arguments, with_grid: bool) -> SequenceInfo:
        """Read the text's range, and the grid if asked for, from the arguments of the model."""
        row, prompt = self.row, arguments.get("encoder_hidden_states")
        text = row.text(self.config, arguments) if callable(row.text) else None
        return SequenceInfo(
            text_length=prompt.shape[1] if isinstance(prompt, Tensor) else None,
            text_start=None if text is None else text[0],
            text_end=None if text is None else text[1],
            grid=row.grid(self.config, arguments) if with_grid and row.grid else None,
        )

    def is_cross(self, inputs: Inputs, sees_text: bool, queries: int, keys: int) -> bool:
        """Whether a call from a module in `main` is cross-attention after all.

        A wildcard may have matched a cross-attention module, and an IP-Adapter adds such calls.
        """
        if self.row.text == models.KEYS_ONLY:
            return queries > keys
        if "*" in self.row.attention or (inputs.context is not None and not sees_text):
            return looks_like_cross(inputs, queries, keys)
        lacks_text = inputs.context is not None and queries <= inputs.tokens
        return queries > keys or (lacks_text and queries != keys)

    def is_prefix(self, inputs: Inputs, keys: int) -> bool:
        """Whether a call from a module in `main` serves only what precedes the generated image."""
        return self.row.text == models.KEYS_ONLY and keys < inputs.tokens

    def key_mask(self, inputs: Inputs, mask: Tensor | None) -> Tensor | None:
        """Reduce a square padding mask to its first row: the padded queries' output is not read."""
        is_square = inputs.processor == self.row.pads_square
        return mask[:, :, :1] if is_square and mask is not None and mask.ndim == 4 else mask

    def place(
        self, sequence: SequenceInfo, inputs: Inputs, sees_text: bool, queries: int, keys: int
    ) -> Place:
        """Locate the text and the grid within one attention call's keys."""
        sequence.keep_symbolic()
        if self.row.text == models.KEYS_ONLY:
            return Place((0, keys - queries), None, None, True)
        text = self._text(sequence, inputs, keys) if sees_text else None
        grid = sequence.grid
        while self.row.has_levels and grid is not None and math.prod(grid) > keys:
            grid = (grid[0], (grid[1] + 1) // 2, (grid[2] + 1) // 2)
        if not self.is_known:
            return Place(text, grid, None)
        is_first = text is not None and certainly(text[0] == 0)
        if self.row.has_history and grid is not None:
            end = keys if text is None or is_first else text[0]
            return Place(text, grid, end - math.prod(grid))
        return Place(text, grid, text[1] if text is not None and is_first else 0)

    def _text(self, sequence: SequenceInfo, inputs: Inputs, keys: int) -> tuple[int, int] | None:
        if callable(self.row.text):
            first, end = sequence.text_start, sequence.text_end
            if first is None:
                return None
            return _from_start(first, keys), keys if end is None else _from_start(end, keys)
        if self.row.text == "last" and inputs.context is not None:  # Mochi drops its padding
            return inputs.tokens, keys
        length = sequence.text_length if inputs.context is None else inputs.context
        if length is None:
            raise ArgumentError(
                f"text={self.row.text!r} needs encoder_hidden_states, which {self.name} was not "
                "given; register it with a function as text"
            )
        length = min(length, keys)
        return (0, length) if self.row.text == "first" else (keys - length, keys)
