"""Which layer a ComfyUI attention call is in, and where its text lies."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torchattn_ops.integrations.comfyui.models import (
    Inputs,
    Model,
    Options,
    TokenRange,
    before_the_video,
)


class ModelCall:
    """Follows the attention calls within one call of the diffusion model.

    Without the model's `inputs`, the text is found only if `transformer_options` says where it is.
    """

    def __init__(self, model: Model, inputs: Inputs | None = None) -> None:
        self._model, self._inputs = model, inputs
        self._longest = self._next = self._heads = 0
        self._has_block_number = False
        context = (inputs or {}).get("context")
        self._prompt_tokens = None if context is None else context.shape[1]
        if inputs is not None and model.row.length is not None:
            self._longest = model.row.length(model.module, inputs)

    def with_numbered_blocks(self, options: Options) -> dict[str, Any]:
        """Copy the options, wrapping each block that another node has replaced to note its number.

        Such a block may skip its attention, which would upset a count of the attention calls.
        """
        patches = options.get("patches_replace") or {}
        if self._model.row.numbers_its_blocks or "dit" not in patches:
            return dict(options)
        firsts = {"double_block": 0}
        if self._model.double_blocks:
            firsts["single_block"] = self._model.double_blocks
        blocks = {
            key: functools.partial(self._as_block, firsts[key[0]] + key[1], patch)
            if isinstance(key, tuple) and key[0] in firsts
            else patch
            for key, patch in patches["dit"].items()
        }
        return {**options, "patches_replace": {**patches, "dit": blocks}}

    def _as_block(self, number: int, patch: Callable[..., Any], *args: Any) -> Any:
        self._next, self._has_block_number = number, True
        result = patch(*args)
        self._next = number + 1
        return result

    def layer_of(self, options: Options, tokens: int, heads: int) -> int | None:
        """Return a self-attention call's layer, or None if it is not in the main stream.

        The main stream is the longest sequence so far.
        """
        layout, index = options.get("minimax_h3_layout"), options.get("block_index")
        if "block" in options:  # a UNet's index starts again in each of its parts
            index = None
        if tokens < (self._longest if layout is None else layout.seq_len):
            return None
        if tokens == self._prompt_tokens:  # the text alone, or cross-attention that looks square
            return None
        if index is None and self._model.row.numbers_its_blocks and self._inputs is not None:
            return None
        counted = self._next if tokens == self._longest or self._has_block_number else 0
        self._longest, self._next = tokens, counted + self._ends_a_block(options, heads)
        if index is None:
            return counted
        return index + (self._model.double_blocks if options.get("block_type") == "single" else 0)

    def _ends_a_block(self, options: Options, heads: int) -> bool:
        """KJNodes' low-VRAM node for MiniMax-H3 shares a block's heads out over several calls."""
        if "minimax_head_chunks" not in options:
            return True
        self._heads += heads
        return self._heads % self._model.module.blocks[0].attn.heads == 0

    def text_of(self, options: Options, tokens: int) -> TokenRange | None:
        """Return the range of the text and audio tokens in a call of the main stream, if known."""
        row, text = self._model.row, None
        if (layout := options.get("minimax_h3_layout")) is not None:
            text = before_the_video(layout)
        elif "img_slice" in options:
            text = 0, options["img_slice"][0]
        elif row.text is not None and self._inputs is not None:
            text = row.text(self._model.module, self._inputs, tokens)
        return text if text is not None and 0 <= text[0] < text[1] <= tokens else None
