"""The ComfyUI nodes and their controls. ComfyUI itself is imported only when a node runs."""

from __future__ import annotations

import functools
import hashlib
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torchattn_ops.core.checks import PRECISIONS, check_choice
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.reports import logger
from torchattn_ops.integrations.comfyui.models import Model
from torchattn_ops.integrations.comfyui.override import KEY, Patch
from torchattn_ops.measure.probe import probe
from torchattn_ops.schedule import SolAttention
from torchattn_ops.schedule.config import RECOMMENDED

CATEGORY = "model/patch"
BY_POSITION, BY_CONTENT = "sol by position", "sol by content"
TURBO = "sla for turbo LoRAs"
METHODS = (BY_CONTENT, BY_POSITION, "sla", TURBO, "sage")
_TURBO_BLOCKS: dict[str, Any] = {"block_size": (128, 64), "keep_rounding": "down"}
DENSE_CHOICES = ("sage", "comfyui")

# The values of ComfyUI's `WrappersMP`.
_AROUND_RUN, _AROUND_MODEL = "outer_sample", "apply_model"


def _control(kind: str, default: Any, tooltip: str, **limits: float) -> Any:
    return kind, {"default": default, **limits, "tooltip": tooltip}


def _number(default: float, limits: tuple[float, float, float], tooltip: str) -> Any:
    """Describe a numeric control. `limits` are its minimum, maximum and step."""
    kind = "INT" if isinstance(default, int) else "FLOAT"
    return _control(kind, default, tooltip, min=limits[0], max=limits[1], step=limits[2])


def _choice(choices: tuple[str, ...], tooltip: str) -> Any:
    return list(choices), {"default": choices[0], "tooltip": tooltip}


def _setting_path(name: str) -> Path:
    import folder_paths

    given = Path(name.strip().strip('"')).expanduser()  # Windows copies a path in quotes
    folders = folder_paths.get_output_directory(), folder_paths.get_input_directory()
    for path in (Path(folder) / given for folder in folders):
        if path.is_file():
            return path
    raise ArgumentError(
        f"setting_file {name!r} is not in ComfyUI's output or input folder; give its full path, "
        "or leave it empty"
    )


def _wrap(patcher: Any, kind: str, key: str, wrapper: Callable[..., Any]) -> None:
    """Add a wrapper to the model, replacing the one that an earlier node of ours has added."""
    patcher.remove_wrappers_with_key(kind, key)
    patcher.add_wrapper_with_key(kind, key, wrapper)


def _install(patcher: Any, patch: Patch) -> None:
    patch.put_on_top(patcher.model_options.setdefault("transformer_options", {}))
    _wrap(patcher, _AROUND_RUN, patch.key, patch.around_run)
    _wrap(patcher, _AROUND_MODEL, patch.key, patch.around_model)


class AttentionNode:
    DESCRIPTION = (
        "Faster attention on AMD and NVIDIA GPUs: quantised (Sage) or sparse (Sol, SLA). After "
        "each run, the log says which calls were sparse, which stayed dense, and why."
    )
    CATEGORY, FUNCTION, RETURN_TYPES = CATEGORY, "patch", ("MODEL",)
    OUTPUT_TOOLTIPS = ("The model with this attention.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        required = {
            "model": ("MODEL", {"tooltip": "The diffusion model, after any LoRA."}),
            "method": _choice(
                METHODS,
                "sol by content: recommended; it uses keep_percent. sol by position: up to 1.6 "
                "times as fast at the same sparsity, with about three times the error; it uses "
                "tau. sla: only for LoRAs that were distilled with it; it uses keep_percent. The "
                "turbo LoRAs' choice is for 128 queries at a time. sage: dense, 1 to 4% off, and "
                "the smallest gain.",
            ),
            "tau": _number(
                1.3,
                (0.0, 4.0, 0.05),
                "For sol by position. Higher is faster and loses more: about 16% of the blocks are "
                "exact at 1.0, 10% at 1.3 and 7% at 1.5.",
            ),
            "keep_percent": _number(
                100 * RECOMMENDED["keep"],
                (0.5, 100.0, 0.5),
                "For sol by content and sla: the share of the blocks that is exact. Time grows "
                "with it, and error falls. SLA's turbo LoRAs expect 15.",
            ),
            "start_percent": _number(
                RECOMMENDED["dense_steps"],
                (0.0, 1.0, 0.01),
                "Attention is dense before this point of the noise schedule, while the layout is "
                "settled. Those steps gain little. Use 0 with an SLA LoRA.",
            ),
            "end_percent": _number(
                1.0,
                (0.0, 1.0, 0.01),
                "Attention is dense again after this point, at the cost of those steps' gain.",
            ),
            "min_tokens": _number(
                -1,
                (-1, 2**20, 1),
                "-1 leaves to ComfyUI the calls that would not be faster on this GPU. Otherwise "
                "shorter calls are left to it. A 1024 x 1024 picture has about 4,096 tokens, and 5 "
                "seconds of 480p Wan video 32,760.",
            ),
            "dense_blocks": _control(
                "STRING",
                "",
                "Blocks that are always dense, such as 0-1,38,-1, where -1 is the last. "
                "Single blocks are numbered after the double ones. Each gives up its gain.",
            ),
        }
        optional = {
            "exact_text": _control(
                "BOOLEAN",
                True,
                "Keep text and audio tokens exact in models that attend to them "
                "jointly. It costs as much as dense attention for those tokens.",
            ),
            "dense_attention": _choice(
                DENSE_CHOICES,
                "What the dense steps and blocks of a sparse method run on. sage: faster, and 1 to "
                "4% off. comfyui: another attention node, or else ComfyUI's own attention.",
            ),
            "precision": _choice(
                PRECISIONS,
                "auto: the fastest that the GPU has. int8_fp8: about 4% off. int8_int8: about 2% "
                "off, and needs no FP8. int8: about 1% off, and slower than int8_fp8. full: not "
                "quantised, and the slowest.",
            ),
            "setting_file": _control(
                "STRING",
                "",
                "A Sol setting, such as the probe node writes: a full path, or a name "
                "in the output or input folder. It replaces method, tau, keep_percent, "
                "dense_blocks, exact_text and precision.",
            ),
        }
        return {"required": required, "optional": optional}

    @classmethod
    def IS_CHANGED(cls, setting_file: str | None = "", **_: Any) -> str:
        """Hash the setting file, so that ComfyUI runs the node again when the file changes."""
        if not (setting_file and setting_file.strip()):
            return ""
        try:
            return hashlib.sha256(_setting_path(setting_file).read_bytes()).hexdigest()
        except (ArgumentError, OSError):  # `patch` says what is wrong
            return ""

    def patch(self, model: Any, **given: Any) -> tuple[Any]:
        """Return a clone of the model with this attention. A missing control has its default."""
        inputs = self.INPUT_TYPES()
        declared = inputs["required"] | inputs["optional"]
        defaults = {name: options.get("default") for name, (_, options) in declared.items()}
        controls = SimpleNamespace(**defaults | given)
        check_choice("method", controls.method, METHODS)
        check_choice("dense_attention", controls.dense_attention, DENSE_CHOICES)
        start, end = controls.start_percent, controls.end_percent
        if start > end:
            raise ArgumentError(f"start_percent={start} is after end_percent={end}; swap them")
        known = Model(model.get_model_object("diffusion_model"))
        setting = _setting_of(controls, known)
        patch = Patch(
            model=known,
            setting=setting,
            min_tokens=None if controls.min_tokens < 0 else controls.min_tokens,
            percents=(start, end),
            serves_dense=controls.dense_attention == "sage" or setting.method == "sage",
        )
        patch.find_sigmas(model.get_model_object("model_sampling"))
        model = model.clone()
        _install(model, patch)
        return (model,)


def _setting_of(controls: SimpleNamespace, model: Model) -> SolAttention:
    """Read the node's setting file, or else make a setting from its other controls."""
    if controls.setting_file.strip():
        return _check_layers(SolAttention.from_config(_setting_path(controls.setting_file)), model)
    try:
        setting = SolAttention(
            method=controls.method.split()[0],
            tau=controls.tau,
            keep=None if controls.method == BY_POSITION else controls.keep_percent / 100,
            grouping="content" if controls.method == BY_CONTENT else "position",
            dense_layers=controls.dense_blocks,
            exact_text=controls.exact_text,
            precision=controls.precision,
            **(_TURBO_BLOCKS if controls.method == TURBO else {}),
        )
        return _check_layers(setting, model)
    except ArgumentError as error:
        raise ArgumentError(str(error).replace("dense_layers", "dense_blocks")) from None


def _check_layers(setting: SolAttention, model: Model) -> SolAttention:
    """Return the setting, or raise now for layer numbers that would fail in the middle of a run."""
    if model.num_layers is None and any(int(layer) < 0 for layer in setting.dense_layers):
        raise ArgumentError(
            f"dense_layers has a negative number, but we do not know how many blocks {model.name} "
            "has; count from 0"
        )
    for layer in range(model.num_layers or 0):
        setting.for_layer(layer, model.num_layers)
    return setting


def _probed_run(
    max_error: float, prefix: str, executor: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Run the sampler under `probe`, and write its setting and picture to the output folder."""
    import folder_paths

    with probe() as found:
        result = executor(*args, **kwargs)
    logger.info("torchattn-ops probe: %s", found)
    stem = f"{prefix}_{time.strftime('%Y%m%d_%H%M%S')}"
    folder = Path(folder_paths.get_output_directory())
    try:  # the run's own result is worth keeping, whatever fails here
        folder.mkdir(parents=True, exist_ok=True)
        setting = found.recommend(max_error, folder / f"{stem}.json")
        logger.info("torchattn-ops probe: set setting_file to %s.json, which is %s", stem, setting)
        found.plot(folder / f"{stem}.png")
    except (RuntimeError, ImportError, OSError) as error:
        logger.warning("torchattn-ops probe: %s", error)
    return result


class ProbeNode:
    DESCRIPTION = (
        "Measures what each precision and Sol setting would lose and gain on this very run, whose "
        "result it leaves alone. It logs a table, and writes the fastest setting within max_error, "
        "and a picture, to the output folder. The run takes several times as long."
    )
    CATEGORY, FUNCTION, RETURN_TYPES = CATEGORY, "patch", ("MODEL",)
    OUTPUT_TOOLTIPS = ("The model, whose runs are now measured.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                "model": ("MODEL", {"tooltip": "The diffusion model, after any LoRA."}),
                "max_error": _number(
                    0.1,
                    (0.005, 1.0, 0.005),
                    "The relative error that any one block's attention may have. More allows a "
                    "faster setting.",
                ),
                "filename_prefix": _control(
                    "STRING",
                    "attention",
                    "Begins the names of the setting file and the picture, before the time.",
                ),
            }
        }

    def patch(self, model: Any, max_error: float, filename_prefix: str) -> tuple[Any]:
        if not filename_prefix or any(sign in filename_prefix for sign in "/\\:"):
            raise ArgumentError(f"filename_prefix must be a plain name, got {filename_prefix!r}")
        model = model.clone()
        if not model.get_wrappers(_AROUND_MODEL, KEY):
            _install(model, Patch(model=Model(model.get_model_object("diffusion_model"))))
        probed = functools.partial(_probed_run, max_error, filename_prefix)
        _wrap(model, _AROUND_RUN, f"{KEY}_probe", probed)
        return (model,)
