"""What is known of ComfyUI's diffusion models: their blocks, and where their text lies."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Options = Mapping[str, Any]  # `transformer_options`
Inputs = Mapping[str, Any]  # `apply_model`'s arguments: x, context and the model's other conditions
TokenRange = tuple[int, int]  # (first, end)

_DOUBLE_AND_SINGLE = "double_blocks single_blocks"
_USUAL_BLOCKS = f"{_DOUBLE_AND_SINGLE} blocks transformer_blocks joint_blocks layers"


def _prompt_tokens(inputs: Inputs) -> int:
    parts = (inputs.get(name) for name in ("context", "txt_byt5", "clip_fea"))
    return sum(part.shape[1] for part in parts if part is not None)


def _patches(model: Any, *side_by_side: Any) -> int:
    *frames, height, _ = side_by_side[0].shape[2:]
    width, patch = sum(x.shape[-1] for x in side_by_side if x is not None), model.patch_size
    return math.prod(frames) * math.ceil(height / patch) * math.ceil(width / patch)


def _prompt_first(model: Any, inputs: Inputs, tokens: int) -> TokenRange:
    return 0, _prompt_tokens(inputs) + getattr(model, "register_length", 0)


def _all_before_the_image(model: Any, inputs: Inputs, tokens: int) -> TokenRange:
    return 0, tokens - _patches(model, inputs["x"])


def _all_after_the_image(model: Any, inputs: Inputs, tokens: int) -> TokenRange:
    return _patches(model, inputs["x"], inputs.get("image_cond")), tokens


def before_the_video(layout: Any) -> TokenRange:
    return 0, min(first for first, _, kind in layout.segments if kind == "video")


def _as_in_the_payload(model: Any, inputs: Inputs, tokens: int) -> TokenRange | None:
    """Read MiniMax-H3's layout. The model makes another if this one is for another length."""
    layout = (inputs.get("minimax_payload") or {}).get("layout")
    return before_the_video(layout) if layout is not None and layout.seq_len == tokens else None


def _prompt_and_all_images(model: Any, inputs: Inputs) -> int:
    images = inputs["x"], *(inputs.get("ref_latents") or ())
    return _prompt_tokens(inputs) + sum(_patches(model, image) for image in images)


def _at_the_finest_level(unet: Any) -> int:
    """Count a UNet's longest self-attentions. It widens as it shrinks, so they are narrowest."""
    widths = [
        part.in_channels
        for part in unet.modules()
        for block in getattr(part, "transformer_blocks", ())
        if not block.disable_self_attn
    ]
    return widths.count(min(widths, default=0))


class Row(NamedTuple):
    """One kind of model. A model has this row if it has both the class and the lists of blocks."""

    class_name: str  # of the model's class, or of one of its bases
    blocks: str  # the attributes that hold the main stream's blocks, in the order in which they run
    # Finds the text, if attention is joint.
    text: Callable[[Any, Inputs, int], TokenRange | None] | None = None
    numbers_its_blocks: bool = False  # it sets `block_index`, so a call without one is a refiner's
    length: Callable[[Any, Inputs], int] | None = None  # the main stream's, to tell a refiner's by
    layers: Callable[[Any], int] | None = None  # counts them, if the lists hold other blocks too


MODELS = {
    "AuraFlow": Row("MMDiT", "double_layers single_layers", _all_before_the_image),
    "Chroma": Row("Chroma", _DOUBLE_AND_SINGLE, _prompt_first, numbers_its_blocks=True),
    "Cosmos": Row("GeneralDIT", "blocks"),
    "Cosmos Predict2 and Anima": Row("MiniTrainDIT", "blocks"),
    "Flux": Row("Flux", _DOUBLE_AND_SINGLE, _prompt_first, numbers_its_blocks=True),
    "HiDream": Row(
        "HiDreamImageTransformer2DModel",
        "double_stream_blocks single_stream_blocks",
        _all_after_the_image,
    ),
    "Hunyuan3D 2": Row("Hunyuan3Dv2", _DOUBLE_AND_SINGLE, _prompt_first),
    "HunyuanVideo": Row("HunyuanVideo", _DOUBLE_AND_SINGLE, _prompt_first, numbers_its_blocks=True),
    "Kandinsky 5": Row("Kandinsky5", "visual_transformer_blocks", numbers_its_blocks=True),
    "LTX": Row("LTXVModel", "transformer_blocks"),
    "Lumina and Z-Image": Row("NextDiT", "layers", _all_before_the_image, numbers_its_blocks=True),
    "MiniMax-H3": Row("MiniMaxH3Model", "blocks", _as_in_the_payload),
    "Mochi": Row("AsymmDiTJoint", "blocks", _all_after_the_image),
    "OmniGen2": Row(
        "OmniGen2Transformer2DModel", "layers", _prompt_first, length=_prompt_and_all_images
    ),
    "Qwen-Image": Row(
        "QwenImageTransformer2DModel", "transformer_blocks", _prompt_first, numbers_its_blocks=True
    ),
    "SD and SDXL": Row("UNetModel", "input_blocks output_blocks", layers=_at_the_finest_level),
    "SD3": Row("MMDiT", "joint_blocks", _prompt_first),
    "Wan": Row("WanModel", "blocks", numbers_its_blocks=True),
}


def _row_of(module: Any) -> Row | None:
    rows = (
        row
        for base in type(module).__mro__
        for row in MODELS.values()
        if row.class_name == base.__name__ and all(hasattr(module, x) for x in row.blocks.split())
    )
    return next(rows, None)


class Model:
    """A diffusion model, with its row of `MODELS` and its number of blocks."""

    def __init__(self, diffusion_model: Any) -> None:
        self.module, self.name = diffusion_model, type(diffusion_model).__name__
        row = _row_of(diffusion_model)
        self.is_known, self.row = row is not None, row or Row(self.name, _USUAL_BLOCKS)
        sizes = {x: len(getattr(diffusion_model, x, None) or ()) for x in self.row.blocks.split()}
        layers = self.row.layers(diffusion_model) if self.row.layers else sum(sizes.values())
        self.num_layers = layers or None
        self.double_blocks = sum(size for name, size in sizes.items() if name.startswith("double"))
