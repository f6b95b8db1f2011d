"""What we know of each diffusers model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from torchattn_ops.core.checks import check_choice
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.diffusers import tokens

Text = Callable[[Any, tokens.Arguments], tuple[int, int | None] | None]
GridOf = Callable[[Any, tokens.Arguments], tokens.Grid]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """A row of the table. `register_diffusers_model` describes the public fields."""

    layers: tuple[str, ...] = ("transformer_blocks",)
    attention: tuple[str, ...] = ("attn",)
    text: str | Text | None = None
    grid: GridOf | None = tokens.latent_grid
    time: str = "falling"
    timestep: str | None = None
    without_text: tuple[str, ...] = ()  # those of `attention` that see the image alone
    has_square_mask: bool = False  # it hides padding as keys and as queries, in [B, 1, T, T]
    has_levels: bool = False  # deeper layers halve the grid


_TWO_LISTS = ("transformer_blocks", "single_transformer_blocks")
_FLUX = Model(layers=_TWO_LISTS, text="first", grid=tokens.flux_grid)
_LTX = Model(attention=("attn1",), grid=tokens.ltx_grid)
_UNET_LAYERS = tuple(
    f"{part}.attentions.*.transformer_blocks"
    for part in ("down_blocks.*", "mid_block", "up_blocks.*")
)

MODELS: dict[str, Model] = {
    "CogVideoXTransformer3DModel": Model(
        attention=("attn1",), text="first", grid=tokens.cogvideox_grid
    ),
    "Flux2Transformer2DModel": _FLUX,
    "FluxTransformer2DModel": _FLUX,
    "HunyuanVideo15Transformer3DModel": Model(text="last", has_square_mask=True),
    "HunyuanVideoTransformer3DModel": Model(layers=_TWO_LISTS, text="last"),
    "LTX2VideoTransformer3DModel": _LTX,
    "LTXVideoTransformer3DModel": _LTX,
    "MiniMaxH3Transformer3DModel": Model(text=tokens.h3_text, grid=tokens.h3_grid, time="rising"),
    "MochiTransformer3DModel": Model(attention=("attn1",), text="last"),
    "QwenImageTransformer2DModel": Model(text="first", grid=tokens.qwen_grid),
    "SD3Transformer2DModel": Model(
        attention=("attn", "attn2"), text="last", without_text=("attn2",)
    ),
    "UNet2DConditionModel": Model(
        layers=_UNET_LAYERS, attention=("attn1",), grid=tokens.unet_grid, has_levels=True
    ),
    "WanTransformer3DModel": Model(layers=("blocks",), attention=("attn1",)),
    "WanVACETransformer3DModel": Model(layers=("blocks", "vace_blocks"), attention=("attn1",)),
    "ZImageTransformer2DModel": Model(
        layers=("layers",),
        attention=("attention",),
        text=tokens.z_image_text,
        grid=tokens.z_image_grid,
        time="rising",
    ),
}
registered: dict[str, Model] = {}  # by users; these come first


def row_of(model: nn.Module) -> Model | None:
    """A subclass takes its nearest base's row."""
    rows = MODELS | registered
    return next(
        (rows[base.__name__] for base in type(model).__mro__ if base.__name__ in rows), None
    )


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
) -> None:
    """Describe a model to `enable_diffusers` and `probe`, before they are called.

    Args:
        model: its class, an instance, or the class's name.
        layers: the names of its lists of main blocks, in the order of their numbers.
        attention: the names of the main stream's attention within a block. Both take wildcards.
        text: None if that attention sees no text; "first" or "last" if `encoder_hidden_states`
            is joined on at that end; or a function that gives (first token, end or None).
        grid: a function that gives the tokens' (frames, height, width), for `reorder="morton3d"`.
            Both functions take the model's config and the arguments of its `forward`, by name.
        time: whether its timestep is "falling" or "rising" during a run.
        timestep: that argument's name, if it is not `timestep`, `timesteps` or `t`.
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
    registered[model if isinstance(model, str) else model.__name__] = Model(
        layers=_names("layers", layers), attention=_names("attention", attention), text=text,
        grid=grid, time=time, timestep=timestep,
    )  # fmt: skip
