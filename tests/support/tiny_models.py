"""A tiny, random copy of each diffusers model in the table, with a call of it."""

from typing import Any, NamedTuple

import diffusers
import torch

from support import DEVICE, randn

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
ROPE = (4, 6, 6)
TEXT = 70  # tokens, so that they fill more than a block
GRID = (5, 8, 8)
IMAGE = (1, 16, 20)


class Tiny(NamedTuple):
    model: torch.nn.Module
    arguments: dict[str, Any]
    prompts: tuple[str, ...] = ()  # the arguments whose tokens join the main stream
    grid: tuple[int, ...] | None = GRID
    sparse: int = 2  # attention calls in the main stream
    dense: int = 0  # other self-attention calls
    layers: int = 2


def noise(*shape):
    return randn(*shape, dtype=torch.float32)


def times(*values):
    return torch.tensor(values, device=DEVICE)


def padding(*lengths, width=TEXT):
    return torch.arange(width, device=DEVICE) < times(*lengths)[:, None]


def make(name, **config):
    return getattr(diffusers, name)(**config).to(DEVICE).eval()


def usual(*shape, text=TEXT):
    states, prompt = noise(2, *shape), noise(2, text, 16)
    return {"hidden_states": states, "encoder_hidden_states": prompt, "timestep": times(5e2, 5e2)}


def positions(*sizes):
    return torch.cartesian_prod(*map(torch.arange, sizes)).float().to(DEVICE)


PROMPT = ("encoder_hidden_states",)
WAN = HEADS | {
    "in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16, "ffn_dim": 32,
    "num_layers": 2, "rope_max_seq_len": 32,
}  # fmt: skip


def wan():
    return Tiny(make("WanTransformer3DModel", **WAN), usual(4, 5, 16, 16, text=320))


def wan_2_2():
    """A time for each token, which is 0 in the given first frame."""
    model, arguments, *_ = wan()
    return Tiny(model, arguments | {"timestep": ~padding(64, 64, width=320) * 500.0})


def vace():
    model = make("WanVACETransformer3DModel", **WAN, vace_layers=[0], vace_in_channels=4)
    arguments = usual(4, 5, 16, 16) | {"control_hidden_states": noise(2, 4, 5, 16, 16)}
    return Tiny(model, arguments, sparse=3, layers=3)


LTX = HEADS | {
    "in_channels": 4, "out_channels": 4, "cross_attention_dim": 32, "num_layers": 2,
    "caption_channels": 16,
}  # fmt: skip
LTX_CALL = {"num_frames": 5, "height": 8, "width": 8}


def ltx():
    arguments = usual(320, 4) | LTX_CALL | {"encoder_attention_mask": padding(TEXT, 9)}
    return Tiny(make("LTXVideoTransformer3DModel", **LTX), arguments)


def ltx_2():
    model = make(
        "LTX2VideoTransformer3DModel", **LTX, audio_in_channels=4, audio_out_channels=4,
        audio_num_attention_heads=2, audio_attention_head_dim=8, audio_cross_attention_dim=16,
    )  # fmt: skip
    audio = {
        "audio_hidden_states": noise(2, 251, 4), "audio_num_frames": 251,
        "audio_encoder_hidden_states": noise(2, TEXT, 16),
    }  # fmt: skip
    return Tiny(model, usual(320, 4) | LTX_CALL | audio, dense=2)


def sdxl():
    model = make(
        "UNet2DConditionModel", sample_size=64, block_out_channels=(32, 32), layers_per_block=1,
        cross_attention_dim=16, attention_head_dim=2, transformer_layers_per_block=(1, 2),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"), use_linear_projection=True,
    )  # fmt: skip
    arguments = usual(4, 31, 40)
    arguments["sample"] = arguments.pop("hidden_states")
    return Tiny(model, arguments, grid=IMAGE, sparse=8, layers=8)


def h3_model():
    return make(
        "MiniMaxH3Transformer3DModel", **HEADS, hidden_size=32, num_layers=2, num_refiner_layers=1,
        ffn_dim=32, text_dim=16, freq_dim=16, time_embed_hidden_dim=16, time_embed_dim=16,
        rope_freq_dim=2,
    )  # fmt: skip


def minimax_h3(keyframes=()):
    from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3PrepareLayoutStep

    layout = MiniMaxH3PrepareLayoutStep.build_packed_sequence(
        torch.ones(TEXT), 5, 16, 16, 40, (1, 2, 2), 2, 2, 0, keyframes
    )
    names = "position_ids", "token_tags", "video_indices", "audio_indices", "text_indices"
    arguments = {name: value.to(DEVICE) for name, value in zip(names, layout, strict=False)}
    arguments |= usual(len(layout[2]), 96) | {
        "audio_hidden_states": noise(2, 80, 32),
        "timestep": times(0.5),
        "timestep_indices": arguments["token_tags"] * 0,
    }
    return Tiny(h3_model(), arguments, (*PROMPT, "audio_hidden_states"), dense=1)


def minimax_h3_keyframe():
    return minimax_h3(("first",))


HUNYUAN = HEADS | {
    "in_channels": 4, "out_channels": 4, "num_refiner_layers": 1, "text_embed_dim": 16,
    "rope_axes_dim": ROPE,
}  # fmt: skip


def hunyuan_video():
    model = make(
        "HunyuanVideoTransformer3DModel", **HUNYUAN, num_layers=1, num_single_layers=1,
        pooled_projection_dim=8, guidance_embeds=False,
    )  # fmt: skip
    more = {"encoder_attention_mask": padding(TEXT, 9), "pooled_projections": noise(2, 8)}
    return Tiny(model, usual(4, 5, 16, 16) | more, PROMPT, dense=1)


def hunyuan_video_1_5():
    model = make(
        "HunyuanVideo15Transformer3DModel", **HUNYUAN, num_layers=2, text_embed_2_dim=8,
        image_embed_dim=8,
    )  # fmt: skip
    more = {
        "encoder_attention_mask": padding(TEXT, 9), "encoder_hidden_states_2": noise(2, 6, 8),
        "encoder_attention_mask_2": padding(6, 2, width=6), "image_embeds": noise(2, 5, 8),
    }  # fmt: skip
    prompts = (*PROMPT, "encoder_hidden_states_2", "image_embeds")
    return Tiny(model, usual(4, 5, 8, 8) | more, prompts, dense=1)


def qwen_image():
    model = make(
        "QwenImageTransformer2DModel", **HEADS, in_channels=16, out_channels=4, num_layers=2,
        joint_attention_dim=16, axes_dims_rope=ROPE,
    )  # fmt: skip
    more = {"encoder_hidden_states_mask": padding(TEXT, 9), "img_shapes": [[IMAGE]] * 2}
    return Tiny(model, usual(320, 16) | more, PROMPT, IMAGE)


FLUX = HEADS | {
    "in_channels": 4,
    "num_layers": 1,
    "num_single_layers": 1,
    "joint_attention_dim": 16,
}


def flux():
    model = make("FluxTransformer2DModel", **FLUX, pooled_projection_dim=8, axes_dims_rope=ROPE)
    more = {
        "pooled_projections": noise(2, 8), "img_ids": positions(*IMAGE),
        "txt_ids": noise(TEXT, 3) * 0,
    }  # fmt: skip
    return Tiny(model, usual(320, 4) | more, PROMPT, IMAGE)


def flux_2():
    """With a reference image after the one that is generated."""
    model = make("Flux2Transformer2DModel", **FLUX, axes_dims_rope=(4,) * 4, guidance_embeds=False)
    ids = torch.cat([positions(*IMAGE, 1), positions(1, 3, 30, 1) + times(10, 0, 0, 0)])
    more = {"img_ids": ids[None], "txt_ids": positions(1, 1, 1, TEXT), "timestep": times(0.5, 0.5)}
    return Tiny(model, usual(410, 4) | more, PROMPT, IMAGE)


def cogvideox():
    model = make(
        "CogVideoXTransformer3DModel", **HEADS, in_channels=4, out_channels=4, time_embed_dim=8,
        text_embed_dim=16, num_layers=2, sample_width=16, sample_height=16, sample_frames=17,
        max_text_seq_length=TEXT,
    )  # fmt: skip
    return Tiny(model, usual(5, 4, 16, 16), PROMPT)


def mochi():
    """It attends to each sample alone, without the padding."""
    model = make(
        "MochiTransformer3DModel", **HEADS, num_layers=2,
        pooled_projection_dim=16, in_channels=4, text_embed_dim=16, time_embed_dim=8,
    )  # fmt: skip
    torch.nn.init.zeros_(model.time_embed.pooler.to_out.weight)  # or the prompt moves every key
    arguments = usual(4, 5, 16, 16) | {"encoder_attention_mask": padding(TEXT, 9)}
    return Tiny(model, arguments, PROMPT, sparse=4)


def sd3():
    """Its first block also attends within the image, as in SD 3.5."""
    model = make(
        "SD3Transformer2DModel", **HEADS, sample_size=32, in_channels=4, out_channels=4,
        num_layers=2, joint_attention_dim=16, caption_projection_dim=32, pooled_projection_dim=8,
        dual_attention_layers=(0,),
    )  # fmt: skip
    arguments = usual(4, 32, 40) | {"pooled_projections": noise(2, 8)}
    return Tiny(model, arguments, PROMPT, IMAGE, sparse=3)


def z_image():
    model = make(
        "ZImageTransformer2DModel", in_channels=4, dim=32, n_layers=2, n_refiner_layers=1,
        n_heads=2, n_kv_heads=2, cap_feat_dim=16, axes_dims=ROPE, axes_lens=[256, 32, 32],
    )  # fmt: skip
    arguments = {
        "x": [noise(4, 1, 32, 40), noise(4, 1, 32, 40)], "t": times(0.5, 0.5),
        "cap_feats": [noise(TEXT, 16), noise(9, 16)],
    }  # fmt: skip
    return Tiny(model, arguments, ("cap_feats",), IMAGE, dense=2)


def z_image_of_two_sizes():
    tiny = z_image()
    tiny.arguments["x"][1] = noise(4, 1, 30, 38)
    return tiny._replace(grid=None)


def z_image_omni():
    tiny = z_image()
    tiny.arguments.update(
        x=[[noise(4, 1, 8, 8), image] for image in tiny.arguments["x"]],
        cap_feats=[[noise(40, 16), text] for text in tiny.arguments["cap_feats"]],
        image_noise_mask=[[0, 1]] * 2,
        siglip_feats=[None] * 2,
    )
    return tiny._replace(grid=None)


EVERY = [
    wan, wan_2_2, vace, ltx, ltx_2, sdxl, minimax_h3, minimax_h3_keyframe, hunyuan_video,
    hunyuan_video_1_5, qwen_image, flux, flux_2, cogvideox, mochi, sd3, z_image,
    z_image_of_two_sizes, z_image_omni,
]  # fmt: skip


def run(tiny, **changes):
    """The model's outputs, as one vector."""
    outputs = tiny.model(**tiny.arguments | changes, return_dict=False)
    return torch.cat([each.flatten() for each in torch.utils._pytree.tree_leaves(outputs)])
