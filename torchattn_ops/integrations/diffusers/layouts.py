"""Where the text and the image lie in each model's sequence: the functions of the table's rows.

Each takes the model's config and the arguments of its `forward`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

Arguments = Mapping[str, Any]
Grid = tuple[int, ...] | None
Text = Callable[[Any, Arguments], tuple[int, int | None] | None]
GridOf = Callable[[Any, Arguments], Grid]
_AURA_FLOW_REGISTERS = 8  # learnt tokens that precede the text
_Z_IMAGE_MULTIPLE = 32  # Z-Image pads each caption and each image to this


def _in_patches(sizes: Any, patch: Any) -> tuple[int, ...]:
    return tuple([size // side for size, side in zip(sizes, patch)])  # noqa: B905 (for Dynamo)


def _patch(config: Any) -> tuple[int, ...]:
    patch = config.patch_size
    if isinstance(patch, int):
        return getattr(config, "patch_size_t", None) or 1, patch, patch
    return (1, *patch)[-3:]


def latent_grid(config: Any, arguments: Arguments) -> tuple[int, ...]:
    """Return the token grid of latents [B, C, frames, height, width] or [B, C, height, width]."""
    return _in_patches((1, *arguments["hidden_states"].shape[2:])[-3:], _patch(config))


def frames_first_grid(config: Any, arguments: Arguments) -> Grid:
    _, frames, _, *sides = arguments["hidden_states"].shape
    return _in_patches((frames, *sides), _patch(config))


def channels_last_grid(config: Any, arguments: Arguments) -> Grid:
    return _in_patches(arguments["hidden_states"].shape[1:4], _patch(config))


def unet_grid(config: Any, arguments: Arguments) -> Grid:
    return (1, *arguments["sample"].shape[2:])


def ltx_grid(config: Any, arguments: Arguments) -> Grid:
    sizes = [arguments.get(name) for name in ("num_frames", "height", "width")]
    return None if None in sizes else _in_patches(sizes, _patch(config))


def qwen_grid(config: Any, arguments: Arguments) -> Grid:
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


def flux_grid(config: Any, arguments: Arguments) -> Grid:
    """Return the grid of the generated image. Reference images have other frame numbers."""
    ids = arguments["img_ids"]
    ids = ids[0] if ids.ndim == 3 else ids
    return _grid_of(ids[ids[:, 0] == ids[0, 0]])


def last_image_grid(config: Any, arguments: Arguments) -> Grid:
    """Return the grid of the image that ends the sequence, after the text and any references."""
    ids = arguments["position_ids"][-arguments["hidden_states"].shape[1] :]
    return _grid_of(ids[ids[:, 0] == ids[-1, 0]])


def aura_flow_text(config: Any, arguments: Arguments) -> tuple[int, int]:
    return 0, _AURA_FLOW_REGISTERS + arguments["encoder_hidden_states"].shape[1]


def hidream_text(config: Any, arguments: Arguments) -> tuple[int, None]:
    """Return the range of T5's tokens, and of those from two of Llama's layers."""
    t5, llama = arguments["encoder_hidden_states_t5"], arguments["encoder_hidden_states_llama3"]
    return -(t5.shape[1] + 2 * llama[0].shape[1]), None


def hidream_grid(config: Any, arguments: Arguments) -> Grid:
    is_patchified = arguments["hidden_states"].ndim == 3
    return None if is_patchified else latent_grid(config, arguments)


def _latent_tokens(config: Any, arguments: Arguments) -> int:
    return math.prod(latent_grid(config, arguments))


def after_the_latents(config: Any, arguments: Arguments) -> tuple[int, None]:
    return _latent_tokens(config, arguments), None


def before_the_latents(config: Any, arguments: Arguments) -> tuple[int, int]:
    return 0, -_latent_tokens(config, arguments)


def lumina_grid(config: Any, arguments: Arguments) -> Grid:
    """Return the grid if it starts at one token in all samples: each follows its unpadded text."""
    lengths = arguments["encoder_attention_mask"].sum(1)
    return latent_grid(config, arguments) if len(lengths.unique()) == 1 else None


def h3_text(config: Any, arguments: Arguments) -> tuple[int, int]:
    """Return the range of all that precedes the video: text, keyframes, references, then audio."""
    audio = arguments["audio_indices"]
    return 0, (audio.max().item() + 1 if audio.shape[0] else arguments["text_indices"].shape[0])


def h3_grid(config: Any, arguments: Arguments) -> Grid:
    return _grid_of(arguments["position_ids"][h3_text(config, arguments)[1] :])


def _z_image_grids(arguments: Arguments) -> list[Any]:
    patch = (arguments.get("f_patch_size", 1), *[arguments.get("patch_size", 2)] * 2)
    return [_in_patches(image.shape[1:], patch) for image in arguments["x"]]


def _z_image_padded(tokens: int) -> int:
    return tokens + -tokens % _Z_IMAGE_MULTIPLE


def z_image_text(config: Any, arguments: Arguments) -> tuple[int, int | None]:
    """Return a range that holds every sample's text. In omni mode a sample is a list of parts."""
    if isinstance(arguments["x"][0], list):
        lengths = [[len(part) for part in parts] for parts in arguments["cap_feats"]]
        return 0, max(sum(map(_z_image_padded, parts)) for parts in lengths)
    return min([_z_image_padded(math.prod(grid)) for grid in _z_image_grids(arguments)]), None


def z_image_grid(config: Any, arguments: Arguments) -> Grid:
    if isinstance(arguments["x"][0], list):
        return None
    first, *others = _z_image_grids(arguments)
    return first if all(other == first for other in others) else None
