"""Which layer a ComfyUI attention call is in, and where its text lies."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Options = Mapping[str, Any]  # `transformer_options`
Inputs = Mapping[str, Any]  # `apply_model`'s arguments: x, context and the model's other conditions
TokenRange = tuple[int, int]  # (first, end)

_BLOCK_LISTS = (
    "double_blocks", "single_blocks", "blocks", "transformer_blocks", "joint_blocks", "layers",
)  # fmt: skip


def _prompt_first(model: Any, inputs: Inputs, tokens: int) -> TokenRange:
    parts = (inputs.get(name) for name in ("context", "txt_byt5", "clip_fea"))
    length = sum(part.shape[1] for part in parts if part is not None)
    return 0, length + getattr(model, "register_length", 0)


def _image_tokens(model: Any, inputs: Inputs) -> int:
    *frames, height, width = inputs["x"].shape[2:]
    patch = model.patch_size
    return math.prod(frames) * math.ceil(height / patch) * math.ceil(width / patch)


def _all_before_the_image(model: Any, inputs: Inputs, tokens: int) -> TokenRange:
    return 0, tokens - _image_tokens(model, inputs)


def _all_after_the_image(model: Any, inputs: Inputs, tokens: int) -> TokenRange:
    return _image_tokens(model, inputs), tokens


class Row(NamedTuple):
    """What is known of one kind of model. `text` finds its text tokens, if attention is joint."""

    text: Callable[[Any, Inputs, int], TokenRange] | None = None
    numbers_its_blocks: bool = True  # it sets `block_index`, so a call without one is a refiner's


# The key is the name of the diffusion model's class, or of one of its base classes.
MODELS = {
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
    """A diffusion model, with its row of `MODELS` and its number of blocks."""

    def __init__(self, diffusion_model: Any) -> None:
        self.module, self.name = diffusion_model, type(diffusion_model).__name__
        names = [base.__name__ for base in type(diffusion_model).__mro__ if base.__name__ in MODELS]
        self.is_known = bool(names)
        self.row = MODELS[names[0]] if names else Row(numbers_its_blocks=False)
        sizes = {name: len(getattr(diffusion_model, name, None) or ()) for name in _BLOCK_LISTS}
        self.num_layers, self.double_blocks = sum(sizes.values()) or None, sizes["double_blocks"]


class ModelCall:
    """Follows the attention calls within one call of the diffusion model.

    Without the model's `inputs`, the text is found only if `transformer_options` says where it is.
    """

    def __init__(self, model: Model, inputs: Inputs | None = None) -> None:
        self._model, self._inputs = model, inputs
        self._longest = self._next = 0
        self._has_block_number = False

    def with_numbered_blocks(self, options: Options) -> dict[str, Any]:
        """Copy the options, wrapping each block that another node has replaced to note its number.

        Such a block may skip its attention, which would upset a count of the attention calls.
        """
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
        self._next, self._has_block_number = number, True
        result = patch(*args)
        self._next = number + 1
        return result

    def layer_of(self, options: Options, tokens: int) -> int | None:
        """Return a self-attention call's layer, or None if it is not in the main stream.

        The main stream is the longest sequence so far.
        """
        layout, index = options.get("minimax_h3_layout"), options.get("block_index")
        if "block" in options:  # a UNet's index starts again in each of its parts
            index = None
        if tokens < (self._longest if layout is None else layout.seq_len):
            return None
        if index is None and self._model.row.numbers_its_blocks and self._inputs is not None:
            return None
        counted = self._next if tokens == self._longest or self._has_block_number else 0
        self._longest, self._next = tokens, counted + 1
        if index is None:
            return counted
        return index + (self._model.double_blocks if options.get("block_type") == "single" else 0)

    def text_of(self, options: Options, tokens: int) -> TokenRange | None:
        """Return the range of the text and audio tokens in a call of the main stream, if known."""
        row, text = self._model.row, None
        if (layout := options.get("minimax_h3_layout")) is not None:
            text = 0, min(first for first, _, kind in layout.segments if kind == "video")
        elif "img_slice" in options:
            text = 0, options["img_slice"][0]
        elif row.text is not None and self._inputs is not None:
            text = row.text(self._model.module, self._inputs, tokens)
        return text if text is not None and 0 <= text[0] < text[1] <= tokens else None
