"""Which layer a ComfyUI attention call is in, and where its text lies."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Options = Mapping[str, Any]  # `transformer_options`
Inputs = Mapping[str, Any]  # of `apply_model`: x, context and the model's other conditions
Span = tuple[int, int]

_BLOCK_LISTS = (
    "double_blocks", "single_blocks", "blocks", "transformer_blocks", "joint_blocks", "layers",
)  # fmt: skip


def _prompt_first(model: Any, inputs: Inputs, tokens: int) -> Span:
    parts = (inputs.get(name) for name in ("context", "txt_byt5", "clip_fea"))
    length = sum(part.shape[1] for part in parts if part is not None)
    return 0, length + getattr(model, "register_length", 0)


def _image_tokens(model: Any, inputs: Inputs) -> int:
    *frames, height, width = inputs["x"].shape[2:]
    patch = model.patch_size
    return math.prod(frames) * math.ceil(height / patch) * math.ceil(width / patch)


def _all_before_the_image(model: Any, inputs: Inputs, tokens: int) -> Span:
    return 0, tokens - _image_tokens(model, inputs)


def _all_after_the_image(model: Any, inputs: Inputs, tokens: int) -> Span:
    return _image_tokens(model, inputs), tokens


class Row(NamedTuple):
    text: Callable[[Any, Inputs, int], Span] | None = None
    numbers_its_blocks: bool = True  # so that a call without `block_index` is a refiner's


# By the name of the diffusion model's class, or of a base.
BLOCK_M = {
    "AsymmDiTJoint": Row(_all_after_the_image, numbers_its_blocks=False),  # Mochi
    "Chroma": Row(_prompt_first),
    "Flux": Row(_prompt_first),
    "HunyuanVideo": Row(_prompt_first),
    "LTXVModel": Row(numbers_its_blocks=False),
    "MMDiT": Row(_prompt_first, numbers_its_blocks=False),  # SD3
    "MiniMaxH3Model": Row(numbers_its_blocks=False),  # it gives its layout in the options
    "NextDiT": Row(_all_before_the_image),  # Lumina and Z-Image
    "QwenImageTransformer2DModel": Row(_prompt_first),
    "WanModel": Row(),
}


class Model:
    def __init__(self, diffusion_model: Any) -> None:
        self.module, self.name = diffusion_model, type(diffusion_model).__name__
        names = [
            base.__name__ for base in type(diffusion_model).__mro__ if base.__name__ in BLOCK_M
        ]
        self.is_known = bool(names)
        self.row = BLOCK_M[names[0]] if names else Row(numbers_its_blocks=False)
        sizes = {name: len(getattr(diffusion_model, name, None) or ()) for name in _BLOCK_LISTS}
        self.num_layers, self.double_blocks = sum(sizes.values()) or None, sizes["double_blocks"]


class ModelCall:
    """One call of the diffusion model. Without `inputs`, only the options tell of the text."""

    def __init__(self, model: Model, inputs: Inputs | None = None) -> None:
        self._model, self._inputs = model, inputs
        self._longest = self._next = 0
        self._is_told = False

    def following(self, options: Options) -> dict[str, Any]:
        """A copy, in which replaced blocks tell us their number: they may skip their attention."""
        patches = options.get("patches_replace") or {}
        if self._model.row.numbers_its_blocks or self._model.double_blocks or "dit" not in patches:
            return dict(options)
        blocks = {
            key: functools.partial(self._as_block, key[1], patch)
            if isinstance(key, tuple) and key[0] == "double_block"
            else patch
            for key, patch in patches["dit"].items()
        }
        return {**options, "patches_replace": {**patches, "dit": blocks}}

    def _as_block(self, number: int, patch: Callable[..., Any], *args: Any) -> Any:
        self._next, self._is_told = number, True
        result = patch(*args)
        self._next = number + 1
        return result

    def layer_of(self, options: Options, tokens: int) -> int | None:
        """Of a self-attention call. The main stream is the longest; None for any other."""
        layout, index = options.get("minimax_h3_layout"), options.get("block_index")
        if "block" in options:  # a UNet's index starts again in each of its parts
            index = None
        if tokens < (self._longest if layout is None else layout.seq_len):
            return None
        if index is None and self._model.row.numbers_its_blocks and self._inputs is not None:
            return None
        counted = self._next if tokens == self._longest or self._is_told else 0
        self._longest, self._next = tokens, counted + 1
        if index is None:
            return counted
        return index + (self._model.double_blocks if options.get("block_type") == "single" else 0)

    def text_of(self, options: Options, tokens: int) -> Span | None:
        row, span = self._model.row, None
        if (layout := options.get("minimax_h3_layout")) is not None:
            span = 0, min(first for first, _, kind in layout.segments if kind == "video")
        elif "img_slice" in options:
            span = 0, options["img_slice"][0]
        elif row.text is not None and self._inputs is not None:
            span = row.text(self._model.module, self._inputs, tokens)
        return span if span is not None and 0 <= span[0] < span[1] <= tokens else None
