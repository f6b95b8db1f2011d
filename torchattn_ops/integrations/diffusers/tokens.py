"""Where a model's text and grid lie, from its config and the arguments of its `forward`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

Arguments = Mapping[str, Any]
Grid = tuple[int, ...] | None
_Z_IMAGE_MULTIPLE = 32  # it pads each caption and each image to this


def _in_patches(sizes: Any, patch: Any) -> Grid:
    return tuple([size // side for size, side in zip(sizes, patch)])  # noqa: B905 (for Dynamo)


def latent_grid(config: Any, arguments: Arguments) -> Grid:
    """Of latents that are [B, C, frames, height, width], or [B, C, height, width]."""
    patch, sizes = config.patch_size, (1, *arguments["hidden_states"].shape[2:])[-3:]
    if isinstance(patch, int):
        patch = (getattr(config, "patch_size_t", None) or 1, patch, patch)
    return _in_patches(sizes, patch)


def cogvideox_grid(config: Any, arguments: Arguments) -> Grid:
    _, frames, _, *sides = arguments["hidden_states"].shape
    return _in_patches((frames, *sides), (config.patch_size_t or 1, *[config.patch_size] * 2))


def unet_grid(config: Any, arguments: Arguments) -> Grid:
    return (1, *arguments["sample"].shape[2:])


def ltx_grid(config: Any, arguments: Arguments) -> Grid:
    sizes = [arguments.get(name) for name in ("num_frames", "height", "width")]
    patch = (config.patch_size_t, config.patch_size, config.patch_size)
    return None if None in sizes else _in_patches(sizes, patch)


def qwen_grid(config: Any, arguments: Arguments) -> Grid:
    """Of the image that is generated; those that it edits follow."""
    shape = arguments["img_shapes"]
    while isinstance(shape[0], (list, tuple)):
        shape = shape[0]
    return tuple(shape)


def _grid_of(positions: Tensor) -> Grid:
    """Of each token's (frame, row, column). It waits for the device."""
    rows, columns = (len(positions[:, axis].unique()) for axis in (1, 2))
    frames, rest = divmod(len(positions), rows * columns)
    return None if rest else (frames, rows, columns)


def flux_grid(config: Any, arguments: Arguments) -> Grid:
    """Of the image that is generated. Reference images follow it, with other frame numbers."""
    ids = arguments["img_ids"]
    ids = ids[0] if ids.ndim == 3 else ids
    return _grid_of(ids[ids[:, 0] == ids[0, 0]])


def h3_text(config: Any, arguments: Arguments) -> tuple[int, int]:
    """Text comes first and audio last before the video, with keyframes and references between."""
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
    """A range that holds every sample's text. In omni mode a sample is a list of parts."""
    if isinstance(arguments["x"][0], list):
        lengths = [[len(part) for part in parts] for parts in arguments["cap_feats"]]
        return 0, max(sum(map(_z_image_padded, parts)) for parts in lengths)
    return min([_z_image_padded(math.prod(grid)) for grid in _z_image_grids(arguments)]), None


def z_image_grid(config: Any, arguments: Arguments) -> Grid:
    if isinstance(arguments["x"][0], list):
        return None
    first, *others = _z_image_grids(arguments)
    return first if all(other == first for other in others) else None
