"""diffusers' denoisers with random weights, and their inputs. model_step.py imports this.

Each function takes the size. "real" has the checkpoint's width and tokens, with fewer layers except
in SDXL. It returns the model, and its inputs at a noise level that falls from 1 to 0.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import torch
from torch import Tensor

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
Built = tuple[Any, Callable[[Tensor], dict[str, Any]]]


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def build(name: str, is_real: bool, tiny: dict[str, Any], **config: Any) -> Any:
    with torch.device(DEVICE):
        model = getattr(diffusers, name)(**config | ({} if is_real else tiny))
    # diffusers' own `to` warns that a checkpoint may need some layers in fp32.
    return torch.nn.Module.to(model.eval(), DTYPE)


def sdxl(is_real: bool) -> Built:
    """1024 px, with guidance in one batch."""
    tiny = {"block_out_channels": (32, 32, 32), "transformer_layers_per_block": 1}
    model = build(
        "UNet2DConditionModel", is_real, tiny | {"attention_head_dim": 1},
        block_out_channels=(320, 640, 1280), transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20), cross_attention_dim=2048, use_linear_projection=True,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    )  # fmt: skip
    side = 128 if is_real else 32
    inputs = {"sample": noise(2, 4, side, side), "encoder_hidden_states": noise(2, 77, 2048)}
    return model, lambda level: inputs | {"timestep": 1000 * level}


def flux(is_real: bool, pixels: int) -> Built:
    tiny = {"num_attention_heads": 1, "num_layers": 1, "num_single_layers": 2}
    model = build("FluxTransformer2DModel", is_real, tiny, num_layers=3, num_single_layers=6)
    side = torch.arange(pixels // 16 if is_real else 16, device=DEVICE)
    inputs = {
        "hidden_states": noise(1, len(side) ** 2, 64),
        "encoder_hidden_states": noise(1, 512, 4096),
        "pooled_projections": noise(1, 768),
        "img_ids": torch.cartesian_prod(side[:1], side, side),
        "txt_ids": side.new_zeros(512, 3),
    }
    return model, lambda level: inputs | {"timestep": level}


def z_image(is_real: bool) -> Built:
    """1024 px."""
    tiny = {"dim": 128, "n_heads": 1, "n_kv_heads": 1, "n_layers": 3}
    model = build("ZImageTransformer2DModel", is_real, tiny, n_layers=10)
    side = 128 if is_real else 32
    inputs = {"x": [noise(16, 1, side, side)], "cap_feats": [noise(100, 2560)]}
    return model, lambda level: inputs | {"t": 1 - level}


def qwen_image(is_real: bool) -> Built:
    """1328 px."""
    tiny = {"num_attention_heads": 1, "num_layers": 3}
    model = build("QwenImageTransformer2DModel", is_real, tiny, num_layers=8)
    side = 83 if is_real else 16
    inputs = {
        "hidden_states": noise(1, side**2, 64),
        "encoder_hidden_states": noise(1, 64, 3584),
        "img_shapes": [[(1, side, side)]],
    }
    return model, lambda level: inputs | {"timestep": level}


def wan(is_real: bool) -> Built:
    """Wan 2.1 1.3B, for 5 seconds at 480p."""
    tiny = {"num_attention_heads": 1, "ffn_dim": 64, "num_layers": 3}
    config = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 4}
    model = build("WanTransformer3DModel", is_real, tiny, **config)
    latents = noise(1, 16, *((21, 60, 104) if is_real else (5, 16, 16)))
    inputs = {"hidden_states": latents, "encoder_hidden_states": noise(1, 512, 4096)}
    return model, lambda level: inputs | {"timestep": 1000 * level}


def h3(is_real: bool) -> Built:
    """MiniMax-H3, for 5 seconds at 1344 x 768, with a keyframe."""
    from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3PrepareLayoutStep

    tiny = {"num_attention_heads": 2, "hidden_size": 64, "ffn_dim": 64, "time_embed_dim": 64}
    model = build("MiniMaxH3Transformer3DModel", is_real, tiny, num_layers=3)
    latents = (37, 48, 84) if is_real else (5, 16, 16)
    layout = MiniMaxH3PrepareLayoutStep.build_packed_sequence(
        torch.ones(300), *latents, 207, (1, 2, 2), 2, 2, 0, ("first",)
    )
    names = "position_ids", "token_tags", "video_indices", "audio_indices", "text_indices"
    inputs = {name: part.to(DEVICE) for name, part in zip(names, layout, strict=False)}
    inputs |= {
        "hidden_states": noise(1, len(inputs["video_indices"]), 96),
        "audio_hidden_states": noise(1, 414, 32),
        "encoder_hidden_states": noise(1, 300, 5120),
        "timestep_indices": torch.zeros_like(inputs["token_tags"]),
    }
    return model, lambda level: inputs | {"timestep": 1 - level}


def hunyuan(is_real: bool) -> Built:
    """HunyuanVideo, for 5 seconds at 960 x 544, with 60 of 256 text tokens."""
    config = {"num_layers": 1, "num_single_layers": 2, "guidance_embeds": False}
    model = build("HunyuanVideoTransformer3DModel", is_real, {"num_attention_heads": 2}, **config)
    inputs = {
        "hidden_states": noise(1, 16, *((33, 68, 120) if is_real else (5, 16, 16))),
        "encoder_hidden_states": noise(1, 256, 4096),
        "encoder_attention_mask": (torch.arange(256, device=DEVICE) < 60)[None],
        "pooled_projections": noise(1, 768),
    }
    return model, lambda level: inputs | {"timestep": 1000 * level}


MODELS: dict[str, Callable[[bool], Built]] = {
    "sdxl": sdxl,
    **{f"flux-{pixels}": partial(flux, pixels=pixels) for pixels in (512, 1024, 2048)},
    "z-image": z_image,
    "qwen-image": qwen_image,
    "wan": wan,
    "h3": h3,
    "hunyuan": hunyuan,
}
