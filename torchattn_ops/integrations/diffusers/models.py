"""The table of diffusers models: their layers, their text and their time."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import nn

from torchattn_ops.core.checks import check_choice
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.diffusers import layouts
from torchattn_ops.integrations.diffusers.layouts import GridOf, Text

KEYS_ONLY = "keys only"  # as `text`: it is the keys that precede the queries' own


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """A row of the table. `register_diffusers_model` describes the public fields."""

    layers: tuple[str, ...] = ("transformer_blocks",)
    attention: tuple[str, ...] = ("attn",)
    text: str | Text | None = None
    grid: GridOf | None = layouts.latent_grid
    time: str = "falling"
    timestep: str | None = None
    without_text: tuple[str, ...] = ()  # the main stream's attention to the image alone, by name
    pads_square: str | None = None  # a processor that hides padded keys and queries: [B, 1, T, T]
    has_levels: bool = False  # deeper layers halve the grid
    has_history: bool = False  # earlier frames or reference images precede the grid


_TWO_LISTS = ("transformer_blocks", "single_transformer_blocks")
_ATTN1 = ("attn1",)
_NO_TEXT = Model(attention=_ATTN1)
_TEXT_FIRST = Model(attention=_ATTN1, text="first")
_COGVIDEOX = Model(attention=_ATTN1, text="first", grid=layouts.frames_first_grid)
_FLUX = Model(layers=_TWO_LISTS, text="first", grid=layouts.flux_grid)
_HUNYUAN = Model(layers=_TWO_LISTS, text="last")
_JOY = Model(layers=("double_blocks",), text="last", grid=None)
_LTX = Model(attention=_ATTN1, grid=layouts.ltx_grid)
_WAN = Model(layers=("blocks",), attention=_ATTN1)
_UNET_LAYERS = tuple(
    f"{part}.attentions.*.transformer_blocks"
    for part in ("down_blocks.*", "mid_block", "up_blocks.*")
)

MODELS: dict[str, Model] = {
    "AllegroTransformer3DModel": _NO_TEXT,
    "AnyFlowTransformer3DModel": dataclasses.replace(_WAN, grid=layouts.frames_first_grid),
    "AuraFlowTransformer2DModel": Model(
        layers=("joint_transformer_blocks", "single_transformer_blocks"),
        text=layouts.aura_flow_text,
    ),
    "BriaFibo2Transformer2DModel": Model(
        layers=("layers",), attention=("attention",), text=layouts.after_the_latents
    ),
    "BriaFiboTransformer2DModel": _FLUX,
    "BriaTransformer2DModel": _FLUX,
    "ChromaTransformer2DModel": _FLUX,
    "ChronoEditTransformer3DModel": _WAN,
    "CogVideoXTransformer3DModel": _COGVIDEOX,
    "CogView3PlusTransformer2DModel": _TEXT_FIRST,
    "CogView4Transformer2DModel": _TEXT_FIRST,
    "ConsisIDTransformer3DModel": _COGVIDEOX,
    "CosmosTransformer3DModel": _NO_TEXT,
    "DiTTransformer2DModel": _NO_TEXT,
    "EasyAnimateTransformer3DModel": _TEXT_FIRST,
    "ErnieImageTransformer2DModel": Model(
        layers=("layers",), attention=("self_attention",), text=layouts.after_the_latents
    ),
    "Flux2Transformer2DModel": _FLUX,
    "Flux3Transformer2DModel": dataclasses.replace(
        _FLUX,
        layers=("mode_blocks.image", "single_transformer_blocks"),
        without_text=("mode_blocks.*",),
    ),
    "FluxTransformer2DModel": _FLUX,
    "GlmImageTransformer2DModel": _TEXT_FIRST,
    "HeliosTransformer3DModel": dataclasses.replace(_WAN, has_history=True),
    "HiDreamImageTransformer2DModel": Model(
        layers=("double_stream_blocks", "single_stream_blocks"),
        attention=_ATTN1,
        text=layouts.hidream_text,
        grid=layouts.hidream_grid,
    ),
    "HunyuanDiT2DModel": _WAN,
    "HunyuanImageTransformer2DModel": _HUNYUAN,
    "HunyuanVideo15Transformer3DModel": Model(
        text="last", pads_square="HunyuanVideo15AttnProcessor2_0"
    ),
    "HunyuanVideoFramepackTransformer3DModel": dataclasses.replace(_HUNYUAN, has_history=True),
    "HunyuanVideoTransformer3DModel": _HUNYUAN,
    "JoyImageEditPlusTransformer3DModel": _JOY,
    "JoyImageEditTransformer3DModel": _JOY,
    "Kandinsky5Transformer3DModel": Model(
        layers=("visual_transformer_blocks",),
        attention=("self_attention",),
        grid=layouts.channels_last_grid,
    ),
    "Kandinsky6Transformer3DModel": Model(
        layers=("visual_transformer_blocks",),
        attention=("video_dec_block.self_attention",),
        grid=layouts.channels_last_grid,
    ),
    "Krea2Transformer2DModel": Model(text="first", grid=layouts.last_image_grid),
    "LTX2VideoTransformer3DModel": _LTX,
    "LTXVideoTransformer3DModel": _LTX,
    "LatteTransformer3DModel": Model(attention=_ATTN1, grid=None),
    "LongCatImageTransformer2DModel": _FLUX,
    "Lumina2Transformer2DModel": Model(
        layers=("layers",), text=layouts.before_the_latents, grid=layouts.lumina_grid, time="rising"
    ),
    "LuminaNextDiT2DModel": Model(layers=("layers",), attention=_ATTN1, time="rising"),
    "MiniMaxH3ImageTransformer2DModel": Model(
        text="first", grid=layouts.last_image_grid, time="rising", has_history=True
    ),
    "MiniMaxH3Transformer3DModel": Model(text=layouts.h3_text, grid=layouts.h3_grid, time="rising"),
    "MochiTransformer3DModel": Model(attention=_ATTN1, text="last"),
    "MotifVideoTransformer3DModel": _HUNYUAN,
    "OvisImageTransformer2DModel": _FLUX,
    "PAN2Transformer3DModel": Model(text="last"),
    "PRXTransformer2DModel": Model(
        layers=("blocks",), attention=("attention",), text=KEYS_ONLY, grid=None
    ),
    "PixArtTransformer2DModel": _NO_TEXT,
    "QwenImage21Transformer2DModel": Model(text=KEYS_ONLY, grid=None),
    "QwenImageTransformer2DModel": Model(text="first", grid=layouts.qwen_grid),
    "SD3Transformer2DModel": Model(
        attention=("attn", "attn2"), text="last", without_text=("attn2",)
    ),
    "SkyReelsV2Transformer3DModel": _WAN,
    "UNet2DConditionModel": Model(
        layers=_UNET_LAYERS, attention=_ATTN1, grid=layouts.unet_grid, has_levels=True
    ),
    "WanAnimateTransformer3DModel": _WAN,
    "WanTransformer3DModel": _WAN,
    "WanVACETransformer3DModel": Model(layers=("blocks", "vace_blocks"), attention=_ATTN1),
    "ZImageTransformer2DModel": Model(
        layers=("layers",),
        attention=("attention",),
        text=layouts.z_image_text,
        grid=layouts.z_image_grid,
        time="rising",
    ),
}
# Rows from `register_diffusers_model`, by class or by its name. They win over `MODELS`.
registered: dict[type | str, Model] = {}


def name_in_diffusers(kind: type) -> str:
    """Return the name of a class that diffusers defines, or "" for any other, however named."""
    return kind.__name__ if kind.__module__.startswith("diffusers.") else ""


def row_of(model: nn.Module) -> Model | None:
    """Find the row of the model's class or of its nearest base class; None if there is none."""
    for base in type(model).__mro__:
        row = registered.get(base) or registered.get(base.__name__)
        if row := row or MODELS.get(name_in_diffusers(base)):
            return row
    return None


def _names(argument: str, value: Any) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else value
    if not (isinstance(names, Sequence) and names and all(isinstance(n, str) for n in names)):
        raise ArgumentError(f"{argument} must be a module's name or a list of them, got {value!r}")
    return tuple(names)


def register_diffusers_model(
    model: type | nn.Module | str,
    *,
    layers: str | Sequence[str] = "transformer_blocks",
    attention: str | Sequence[str] = "*",
    text: str | Text | None = None,
    grid: GridOf | None = None,
    time: str = "falling",
    timestep: str | None = None,
    like: str | None = None,
) -> None:
    """Describe a model to `enable_diffusers` and `probe`, before they are called.

    Args:
        model: its class or an instance; or a name, which stands for every class so named.
            Subclasses share the description.
        layers: the names of its lists of main blocks, in the order of their numbers.
        attention: the names of the main stream's attention within a block. Both take wildcards.
        text: None if that attention sees no text; "first" or "last" if `encoder_hidden_states`
            is joined on at that end; or a function that gives (first token, end or None), in which
            a negative number counts from the last token, as in a slice.
        grid: a function that gives the tokens' (frames, height, width), for `reorder="morton3d"`.
            Both functions take the model's config and the arguments of its `forward`, by name.
        time: whether its timestep is "falling" or "rising" during a run.
        timestep: that argument's name, if it is not `timestep`, `timesteps` or `t`.
        like: in place of all those, the name of the class in diffusers that it is a copy of.
    """
    if isinstance(model, nn.Module):
        model = type(model)
    if not isinstance(model, (type, str)):
        raise ArgumentError(f"model must be a class, an instance or a class's name, got {model!r}")
    if not callable(text) and text not in (None, "first", "last"):
        raise ArgumentError(f"text must be None, 'first', 'last' or a function, got {text!r}")
    if grid is not None and not callable(grid):
        raise ArgumentError(f"grid must be None or a function of (config, arguments), got {grid!r}")
    check_choice("time", time, ("falling", "rising"))
    row = Model(
        layers=_names("layers", layers),
        attention=_names("attention", attention),
        text=text,
        grid=grid,
        time=time,
        timestep=timestep,
    )
    if like is not None:
        if not isinstance(like, str) or like not in MODELS:
            raise ArgumentError(f"like must be one of {', '.join(MODELS)}; got {like!r}")
        if row != Model(attention=("*",), grid=None):
            raise ArgumentError("like must come alone; leave it out, or else the other keywords")
        row = dataclasses.replace(MODELS[like])
    for kind in [each for each in registered if isinstance(each, type) and each.__name__ == model]:
        del registered[kind]
    registered[model] = row
