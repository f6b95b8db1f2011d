"""Why some of diffusers' transformers have no row in the table of models."""

from __future__ import annotations

from torch import nn

from torchattn_ops.integrations.diffusers import models

_LINEAR = "its self-attention is linear, with no softmax for Sage or Sol to replace"
_FLEX = "its self-attention has a sparse pattern of its own, which runs on flex attention"
_AUDIO = "it makes audio, and Sol is meant for the tokens of an image or a video"
_PART = "it is a part of a UNet, not a denoiser; enable the UNet"
_PACKED = "only the values in its inputs say which of its packed tokens are text"

# Their self-attention is not SDPA, so neither Sage nor Sol can take it.
BYPASSES = {
    "AnyFlowFARTransformer3DModel": _FLEX,
    "Kandinsky6SRTransformer3DModel": _FLEX,
    "SanaTransformer2DModel": _LINEAR,
    "SanaVideoTransformer3DModel": _LINEAR,
    "SanaWMTransformer3DModel": "most of its self-attention is linear, with no softmax to replace",
    "WanAnimate2Transformer3DModel": _FLEX,
}
WITHOUT_ROW = {
    "AceStepTransformer1DModel": _AUDIO,
    "Cosmos3OmniTransformer": "it packs text, video, sound and actions, and attends to them apart",
    "DreamLiteTransformer2DModel": _PART,
    "DualTransformer2DModel": _PART,
    "Ideogram46Transformer2DModel": _PACKED,
    "Ideogram4Transformer2DModel": _PACKED,
    "KandinskyS2VTransformer3DModel": "its stream holds reference and memory frames, untested here",
    "LongCatAudioDiTTransformer": _AUDIO,
    "MiniMaxMusic3RVQDepthDecoder": _AUDIO,
    "MiniMaxMusic3Transformer1DModel": _AUDIO,
    "NucleusMoEImageTransformer2DModel": "its text is keys alone, which follow the image's own",
    "OmniGenTransformer2DModel": _PACKED,
    "PriorTransformer": "it attends causally to the few tokens of a prompt",
    "RFD4ProteinaTransformer": "it makes proteins, and Sol is meant for images and videos",
    "SanaWMLTX2RefinerTransformer3DModel": "it attends chunk by chunk, to keys that it has cached",
    "StableAudio3DiTModel": _AUDIO,
    "StableAudioDiTModel": _AUDIO,
    "T5FilmDecoder": _AUDIO,
    "Transformer2DModel": "it is a part of a UNet, or the old name of DiT's and PixArt's classes",
    "TransformerTemporalModel": _PART,
}


def _look_up(table: dict[str, str], model: nn.Module) -> str | None:
    names = map(models.name_in_diffusers, type(model).__mro__)
    return next((table[name] for name in names if name in table), None)


def bypass_of(model: nn.Module) -> str | None:
    """Say why a model's self-attention does not reach SDPA, if it is known not to."""
    if getattr(getattr(model, "config", None), "attention_type", None) == "nabla":  # Kandinsky 5
        return _FLEX
    return _look_up(BYPASSES, model)


def why_no_row(model: nn.Module) -> str | None:
    """Say why a model that is not in the table has no row, if that is known."""
    for base in type(model).__mro__:
        if base.__name__ in models.MODELS and not models.name_in_diffusers(base):
            return (
                f"this {base.__name__} comes from {base.__module__} and not from diffusers "
                f"(if it is a copy, register it with like={base.__name__!r})"
            )
    return _look_up(BYPASSES | WITHOUT_ROW, model)
