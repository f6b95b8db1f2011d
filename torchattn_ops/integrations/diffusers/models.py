"""The table of diffusers models: their layers, and where the text and the image lie in a sequence.

The functions of a row take the model's config and the arguments of its `forward`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from torchattn_ops.core.checks import check_choice
from torchattn_ops.core.errors import ArgumentError

Arguments = Mapping[str, Any]
Grid = tuple[int, ...] | None
Text = Callable[[Any, Arguments], tuple[int, int | None] | None]
GridOf = Callable[[Any, Arguments], Grid]
_Z_IMAGE_MULTIPLE = 32  # Z-Image pads each caption and each image to this


def _in_patches(sizes: Any, patch: Any) -> Grid:
    return tuple([size // side for size, side in zip(sizes, patch)])  # noqa: B905 (for Dynamo)


def latent_grid(config: Any, arguments: Arguments) -> Grid:
    """Return the token grid of latents [B, C, frames, height, width] or [B, C, height, width]."""
    patch, sizes = config.patch_size, (1, *arguments["hidden_states"].shape[2:])[-3:]
    if isinstance(patch, int):
        patch = (getattr(config, "patch_size_t", None) or 1, patch, patch)
    return _in_patches(sizes, patch)


def _cogvideox_grid(config: Any, arguments: Arguments) -> Grid:
    _, frames, _, *sides = arguments["hidden_states"].shape
    return _in_patches((frames, *sides), (config.patch_size_t or 1, *[config.patch_size] * 2))


def _unet_grid(config: Any, arguments: Arguments) -> Grid:
    return (1, *arguments["sample"].shape[2:])


def _ltx_grid(config: Any, arguments: Arguments) -> Grid:
    sizes = [arguments.get(name) for name in ("num_frames", "height", "width")]
    patch = (config.patch_size_t, config.patch_size, config.patch_size)
    return None if None in sizes else _in_patches(sizes, patch)


def _qwen_grid(config: Any, arguments: Arguments) -> Grid:
    """Return the grid of the generated image. The images that Qwen edits come after it."""
    shape = arguments["img_shapes"]
    while isinstance(shape[0], (list, tuple)):
        shape = shape[0]
    return tuple(shape)


def _grid_of(positions: Tensor) -> Grid:
    """Infer a grid from each token's (frame, row, column). This synchronises with the device."""
    rows, columns = (len(positions[:, axis].unique()) for axis in (1, 2))
    frames, rest = divmod(len(positions), rows * columns)
    return None if rest else (frames, rows, columns)


def _flux_grid(config: Any, arguments: Arguments) -> Grid:
    """Return the grid of the generated image. Reference images have other frame numbers."""
    ids = arguments["img_ids"]
    ids = ids[0] if ids.ndim == 3 else ids
    return _grid_of(ids[ids[:, 0] == ids[0, 0]])


def _h3_text(config: Any, arguments: Arguments) -> tuple[int, int]:
    """Return the range of all that precedes the video: text, keyframes, references, then audio."""
    audio = arguments["audio_indices"]
    return 0, (audio.max().item() + 1 if audio.shape[0] else arguments["text_indices"].shape[0])


def _h3_grid(config: Any, arguments: Arguments) -> Grid:
    return _grid_of(arguments["position_ids"][_h3_text(config, arguments)[1] :])


def _z_image_grids(arguments: Arguments) -> list[Any]:
    patch = (arguments.get("f_patch_size", 1), *[arguments.get("patch_size", 2)] * 2)
    return [_in_patches(image.shape[1:], patch) for image in arguments["x"]]


def _z_image_padded(tokens: int) -> int:
    return tokens + -tokens % _Z_IMAGE_MULTIPLE


def _z_image_text(config: Any, arguments: Arguments) -> tuple[int, int | None]:
    """Return a range that holds every sample's text. In omni mode a sample is a list of parts."""
    if isinstance(arguments["x"][0], list):
        lengths = [[len(part) for part in parts] for parts in arguments["cap_feats"]]
        return 0, max(sum(map(_z_image_padded, parts)) for parts in lengths)
    return min([_z_image_padded(math.prod(grid)) for grid in _z_image_grids(arguments)]), None


def _z_image_grid(config: Any, arguments: Arguments) -> Grid:
    if isinstance(arguments["x"][0], list):
        return None
    first, *others = _z_image_grids(arguments)
    return first if all(other == first for other in others) else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """A row of the table. `register_diffusers_model` describes the public fields."""

    layers: tuple[str, ...] = ("transformer_blocks",)
    attention: tuple[str, ...] = ("attn",)
    text: str | Text | None = None
    grid: GridOf | None = latent_grid
    time: str = "falling"
    timestep: str | None = None
    without_text: tuple[str, ...] = ()  # the names in `attention` that attend to the image alone
    has_square_mask: bool = False  # it hides padding as keys and as queries, in [B, 1, T, T]
    has_levels: bool = False  # deeper layers halve the grid


_TWO_LISTS = ("transformer_blocks", "single_transformer_blocks")
_FLUX = Model(layers=_TWO_LISTS, text="first", grid=_flux_grid)
_LTX = Model(attention=("attn1",), grid=_ltx_grid)
_UNET_LAYERS = tuple(
    f"{part}.attentions.*.transformer_blocks"
    for part in ("down_blocks.*", "mid_block", "up_blocks.*")
)

MODELS: dict[str, Model] = {
    "CogVideoXTransformer3DModel": Model(attention=("attn1",), text="first", grid=_cogvideox_grid),
    "Flux2Transformer2DModel": _FLUX,
    "FluxTransformer2DModel": _FLUX,
    "HunyuanVideo15Transformer3DModel": Model(text="last", has_square_mask=True),
    "HunyuanVideoTransformer3DModel": Model(layers=_TWO_LISTS, text="last"),
    "LTX2VideoTransformer3DModel": _LTX,
    "LTXVideoTransformer3DModel": _LTX,
    "MiniMaxH3Transformer3DModel": Model(text=_h3_text, grid=_h3_grid, time="rising"),
    "MochiTransformer3DModel": Model(attention=("attn1",), text="last"),
    "QwenImageTransformer2DModel": Model(text="first", grid=_qwen_grid),
    "SD3Transformer2DModel": Model(
        attention=("attn", "attn2"), text="last", without_text=("attn2",)
    ),
    "UNet2DConditionModel": Model(
        layers=_UNET_LAYERS, attention=("attn1",), grid=_unet_grid, has_levels=True
    ),
    "WanTransformer3DModel": Model(layers=("blocks",), attention=("attn1",)),
    "WanVACETransformer3DModel": Model(layers=("blocks", "vace_blocks"), attention=("attn1",)),
    "ZImageTransformer2DModel": Model(
        layers=("layers",),
        attention=("attention",),
        text=_z_image_text,
        grid=_z_image_grid,
        time="rising",
    ),
}
registered: dict[str, Model] = {}  # rows from `register_diffusers_model`, which win over `MODELS`


def row_of(model: nn.Module) -> Model | None:
    """Find the row of the model's class or of its nearest base class; None if there is none."""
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
        layers=_names("layers", layers),
        attention=_names("attention", attention),
        text=text,
        grid=grid,
        time=time,
        timestep=timestep,
    )
