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
    in_pieces: tuple[int, int] = (0, 0)  # further calls of Sol and Sage, for a mask by query


def noise(*shape):
    return randn(*shape, dtype=torch.float32)


def times(*values):
    return torch.tensor(values, device=DEVICE)


def padding(*lengths, width=TEXT):
    return torch.arange(width, device=DEVICE) < times(*lengths)[:, None]


def make(name, **config):
    model = getattr(diffusers, name)(**config)
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.any():  # a gate of zero would hide the attention
            torch.nn.init.normal_(weight, std=0.1)
    return model.to(DEVICE).eval()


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


H3 = HEADS | {
    "hidden_size": 32, "num_layers": 2, "num_refiner_layers": 1, "ffn_dim": 32, "text_dim": 16,
    "freq_dim": 16, "time_embed_hidden_dim": 16, "time_embed_dim": 16, "rope_freq_dim": 2,
}  # fmt: skip


def h3_model():
    return make("MiniMaxH3Transformer3DModel", **H3)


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


def chrono_edit():
    return Tiny(make("ChronoEditTransformer3DModel", **WAN), usual(4, 5, 16, 16))


def skyreels():
    return Tiny(make("SkyReelsV2Transformer3DModel", **WAN), usual(4, 5, 16, 16))


def skyreels_block_causal():
    """Three blocks of two frames, each of 140 tokens, with a time for each frame."""
    model = make("SkyReelsV2Transformer3DModel", **WAN, num_frame_per_block=2)
    more = {
        "timestep": times(*[[3e2, 3e2, 4e2, 4e2, 5e2, 5e2]] * 2),
        "enable_diffusion_forcing": True,
    }
    return Tiny(model, usual(4, 6, 14, 20) | more, grid=None, in_pieces=(4, 0))


def any_flow():
    frames = {"timestep": times(*[[5e2] * 5] * 2), "r_timestep": times(*[[1e2] * 5] * 2)}
    return Tiny(make("AnyFlowTransformer3DModel", **WAN), usual(5, 4, 16, 16) | frames)


def helios():
    config = {name: value for name, value in WAN.items() if name != "rope_max_seq_len"}
    history = {
        "latents_history_short": noise(2, 4, 1, 16, 16),
        "indices_latents_history_short": times([2], [2]),
        "latents_history_mid": noise(2, 4, 2, 16, 16),
        "indices_latents_history_mid": times([0, 1], [0, 1]),
    }
    model = make("HeliosTransformer3DModel", **config, rope_dim=ROPE)
    return Tiny(model, usual(4, 5, 16, 16) | history)


def wan_animate():
    model = make(
        "WanAnimateTransformer3DModel", **WAN | {"in_channels": 12}, latent_channels=4,
        image_dim=None, motion_encoder_channel_sizes={"4": 8, "8": 8}, motion_encoder_size=8,
        motion_style_dim=8, motion_dim=4, motion_encoder_dim=8, face_encoder_hidden_dim=8,
        face_encoder_num_heads=2, inject_face_latents_blocks=2,
    )  # fmt: skip
    more = {
        "pose_hidden_states": noise(2, 4, 4, 16, 16),
        "face_pixel_values": noise(2, 3, 13, 8, 8),
    }
    return Tiny(model, usual(12, 5, 16, 16) | more)


LATENT = HEADS | {"in_channels": 4, "out_channels": 4, "num_layers": 2}
PADDED = {"encoder_attention_mask": padding(TEXT, 9)}


def cosmos():
    model = make(
        "CosmosTransformer3DModel", **LATENT, text_embed_dim=16, adaln_lora_dim=4,
        max_size=(8, 32, 32), concat_padding_mask=False,
    )  # fmt: skip
    return Tiny(model, usual(4, 5, 16, 16) | {"attention_mask": padding(TEXT, 9)})


CAPTIONED = LATENT | {"cross_attention_dim": 32, "caption_channels": 16}


def allegro():
    return Tiny(make("AllegroTransformer3DModel", **CAPTIONED), usual(4, 5, 16, 16) | PADDED)


def pixart():
    model = make("PixArtTransformer2DModel", **CAPTIONED, sample_size=32)
    return Tiny(model, usual(4, 32, 40) | PADDED, grid=IMAGE)


def latte():
    """Its second list of blocks attends across the frames."""
    model = make(
        "LatteTransformer3DModel", **CAPTIONED, sample_size=32, patch_size=2, video_length=2,
        norm_type="ada_norm_single",
    )  # fmt: skip
    return Tiny(model, usual(4, 2, 32, 32), grid=None, dense=2)


def dit():
    arguments = usual(4, 32, 32) | {"class_labels": times(1, 2)}
    del arguments["encoder_hidden_states"]
    return Tiny(make("DiTTransformer2DModel", **LATENT), arguments, grid=(1, 16, 16))


def hunyuan_dit():
    model = make(
        "HunyuanDiT2DModel", **HEADS, in_channels=4, patch_size=2, hidden_size=32, num_layers=2,
        cross_attention_dim=16, cross_attention_dim_t5=8, pooled_projection_dim=8, text_len=TEXT,
        text_len_t5=TEXT, use_style_cond_and_image_meta_size=False,
    )  # fmt: skip
    more = {
        "encoder_hidden_states_t5": noise(2, TEXT, 8), "text_embedding_mask": padding(TEXT, 9),
        "text_embedding_mask_t5": padding(TEXT, 9),
    }  # fmt: skip
    return Tiny(model, usual(4, 32, 40) | more, grid=IMAGE)


KANDINSKY = {
    "in_visual_dim": 4, "out_visual_dim": 4, "in_text_dim": 16, "in_text_dim2": 8, "time_dim": 16,
    "model_dim": 32, "ff_dim": 32, "num_text_blocks": 1, "num_visual_blocks": 2, "axes_dims": ROPE,
    "visual_cond": False,
}  # fmt: skip


def kandinsky_5(**config):
    more = {
        "pooled_projections": noise(2, 8), "text_rope_pos": torch.arange(TEXT, device=DEVICE),
        "visual_rope_pos": [torch.arange(size, device=DEVICE) for size in GRID],
    }  # fmt: skip
    model = make("Kandinsky5Transformer3DModel", **KANDINSKY, **config)
    return Tiny(model, usual(5, 16, 16, 4) | more, dense=1)


def kandinsky_6():
    more = PADDED | {"pooled_projections": noise(2, 8), "audio_hidden_states": noise(2, 130, 20)}
    model = make("Kandinsky6Transformer3DModel", **KANDINSKY)
    return Tiny(model, usual(5, 16, 16, 4) | more, dense=4)


LUMINA = {"in_channels": 4, "num_layers": 2, "num_attention_heads": 2, "multiple_of": 8}


def lumina_2(lengths=(TEXT - 3, TEXT - 3)):
    """It drops the padding, so that each sample's image follows its own text."""
    model = make(
        "Lumina2Transformer2DModel", **LUMINA, hidden_size=32, num_refiner_layers=1, num_kv_heads=1,
        axes_dim_rope=ROPE, cap_feat_dim=16,
    )  # fmt: skip
    arguments = usual(4, 32, 40) | {"encoder_attention_mask": padding(*lengths)}
    return Tiny(model, arguments, PROMPT, IMAGE, dense=2)


def lumina_2_of_two_lengths():
    return lumina_2((9, TEXT))._replace(grid=None)


def lumina_next():
    from diffusers.models.embeddings import get_2d_rotary_pos_embed_lumina

    model = make(
        "LuminaNextDiT2DModel", **LUMINA, hidden_size=32, num_kv_heads=2, cross_attention_dim=16
    )
    rope = get_2d_rotary_pos_embed_lumina(16, 32, 32).to(DEVICE)
    more = {
        "encoder_mask": padding(TEXT, 9),
        "image_rotary_emb": rope,
        "cross_attention_kwargs": {},
    }
    return Tiny(model, usual(4, 32, 40) | more, grid=IMAGE)


def like_flux(name, more=(), **config):
    ids = {"img_ids": positions(*IMAGE), "txt_ids": noise(TEXT, 3) * 0, "timestep": times(0.5, 0.5)}
    model = make(name, **FLUX, axes_dims_rope=ROPE, **config)
    return Tiny(model, usual(320, 4) | ids | dict(more), PROMPT, IMAGE)


def longcat_image():
    return like_flux("LongCatImageTransformer2DModel")


def ovis_image():
    return like_flux("OvisImageTransformer2DModel", out_channels=4)


def bria():
    return like_flux("BriaTransformer2DModel")


def joint_padding(*lengths):
    return torch.cat([padding(*lengths), padding(320, 320, width=320)], 1)


def bria_fibo():
    more = {
        "text_encoder_layers": [noise(2, TEXT, 8)] * 2,
        "joint_attention_kwargs": {"attention_mask": joint_padding(TEXT, 9)[:, None, None]},
    }
    return like_flux("BriaFiboTransformer2DModel", more, text_encoder_dim=8)


def bria_fibo_2():
    """Its stream holds the prompt as gist tokens, of which the shorter prompt has fewer."""
    model = make(
        "BriaFibo2Transformer2DModel", in_channels=4, dim=32, n_layers=2, n_refiner_layers=1,
        n_heads=2, cap_feat_dim=16, injection_layer_ids=(1,), perceiver_num_layers=1,
        min_num_gist_tokens=8, max_num_gist_tokens=TEXT, gist_step=2, gist_min_text_len=9,
        gist_max_text_len=TEXT, axes_dims=ROPE, axes_lens=(128, 32, 32),
    )  # fmt: skip
    arguments = usual(4, 32, 40) | PADDED | {"encoder_hidden_states": noise(2, 2, TEXT, 16)}
    return Tiny(model, arguments, PROMPT, IMAGE, dense=2)


def chroma(dtype=torch.float32):
    """Its pipeline's mask is of floats, so SDPA adds 1 for a pair of real tokens and hides none."""
    tiny = like_flux(
        "ChromaTransformer2DModel", {"attention_mask": joint_padding(TEXT - 3, 9).to(dtype)},
        approximator_num_channels=8, approximator_hidden_dim=8, approximator_layers=1,
    )  # fmt: skip
    return tiny._replace(grid=None, in_pieces=(0, 2))


def chroma_with_a_boolean_mask():
    return chroma(torch.bool)


def flux_3():
    """With a reference image. Its first blocks take the text and each image alone."""
    model = make("Flux3Transformer2DModel", **FLUX, cond_in_channels=4, axes_dims_rope=(4,) * 4)
    more = {
        "img_ids": positions(*IMAGE, 1), "txt_ids": positions(1, 1, 1, TEXT),
        "image_cond_hidden_states": noise(2, 90, 4), "image_cond_ids": positions(1, 3, 30, 1) + 9,
    }  # fmt: skip
    return Tiny(model, usual(320, 4) | more, PROMPT, IMAGE, dense=2)


def hidream():
    """It pads an image that is not square to its largest size."""
    model = make(
        "HiDreamImageTransformer2DModel", **HEADS, patch_size=2, in_channels=4, num_layers=1,
        num_single_layers=1, caption_channels=[16, 8], text_emb_dim=8, axes_dims_rope=ROPE,
        max_resolution=(40, 40), llama_layers=[0, 1],
    )  # fmt: skip
    prompts = {
        "encoder_hidden_states_t5": noise(2, 30, 16),
        "encoder_hidden_states_llama3": noise(2, 2, 20, 8),
    }
    more = {"timesteps": times(5e2, 5e2), "pooled_embeds": noise(2, 8)}
    arguments = {"hidden_states": noise(2, 4, 32, 40), **prompts, **more}
    return Tiny(model, arguments, tuple(prompts), IMAGE)


def framepack():
    model = make(
        "HunyuanVideoFramepackTransformer3DModel", **HUNYUAN, num_layers=1, num_single_layers=1,
        pooled_projection_dim=8, guidance_embeds=False, has_image_proj=True, image_proj_dim=8,
        has_clean_x_embedder=True,
    )  # fmt: skip
    more = PADDED | {
        "pooled_projections": noise(2, 8), "image_embeds": noise(2, 5, 8),
        "indices_latents": times(7, 8, 9, 10, 11),
        "latents_clean": noise(2, 4, 1, 16, 16), "indices_latents_clean": times(6),
        "latents_history_2x": noise(2, 4, 2, 16, 16), "indices_latents_history_2x": times(4, 5),
        "latents_history_4x": noise(2, 4, 4, 16, 16),
        "indices_latents_history_4x": times(0, 1, 2, 3),
    }  # fmt: skip
    return Tiny(model, usual(4, 5, 16, 16) | more, (*PROMPT, "image_embeds"), dense=1)


def hunyuan_image():
    model = make(
        "HunyuanImageTransformer2DModel", **HUNYUAN | {"rope_axes_dim": (8, 8)}, num_layers=1,
        num_single_layers=1, text_embed_2_dim=8,
    )  # fmt: skip
    more = PADDED | {
        "encoder_hidden_states_2": noise(2, 6, 8),
        "encoder_attention_mask_2": padding(6, 2, width=6),
    }  # fmt: skip
    prompts = (*PROMPT, "encoder_hidden_states_2")
    return Tiny(model, usual(4, 16, 20) | more, prompts, IMAGE, dense=1)


def motif_video():
    model = make(
        "MotifVideoTransformer3DModel", **LATENT | {"num_layers": 1}, num_single_layers=1,
        text_embed_dim=16, rope_axes_dim=ROPE, enable_text_cross_attention_single=True,
    )  # fmt: skip
    return Tiny(model, usual(4, 5, 16, 16) | PADDED, PROMPT)


def pan_2():
    model = make("PAN2Transformer3DModel", **HUNYUAN, num_layers=2)
    return Tiny(model, usual(4, 5, 16, 16), PROMPT, dense=1)


JOY = {
    "in_channels": 4, "hidden_size": 32, "num_attention_heads": 2, "text_dim": 16, "num_layers": 2,
    "rope_dim_list": ROPE,
}  # fmt: skip


def joy_image():
    return Tiny(make("JoyImageEditTransformer3DModel", **JOY), usual(2, 4, 1, 20, 32), PROMPT, None)


def joy_image_plus():
    more = {"encoder_hidden_states_mask": padding(TEXT, 9), "shape_list": [[IMAGE]] * 2}
    model = make("JoyImageEditPlusTransformer3DModel", **JOY)
    return Tiny(model, usual(320, 4, 1, 2, 2) | more, PROMPT, None)


def krea_2():
    model = make(
        "Krea2Transformer2DModel", **HEADS, in_channels=4, num_layers=2, num_key_value_heads=1,
        intermediate_size=32, timestep_embed_dim=8, text_hidden_dim=16, num_text_layers=3,
        text_num_attention_heads=1, text_num_key_value_heads=1, text_intermediate_size=16,
        num_layerwise_text_blocks=1, num_refiner_text_blocks=1, axes_dims_rope=ROPE,
    )  # fmt: skip
    more = PADDED | {
        "encoder_hidden_states": noise(2, TEXT, 3, 16),
        "position_ids": torch.cat([noise(TEXT, 3) * 0, positions(*IMAGE)]),
    }
    return Tiny(model, usual(320, 4) | more, PROMPT, IMAGE, dense=2)


def ernie():
    model = make(
        "ErnieImageTransformer2DModel", hidden_size=32, num_attention_heads=2, num_layers=2,
        ffn_hidden_size=32, in_channels=4, out_channels=4, text_in_dim=16, rope_axes_dim=ROPE,
    )  # fmt: skip
    arguments = usual(4, 16, 20) | {"text_lens": times(TEXT, 9)}
    arguments["text_bth"] = arguments.pop("encoder_hidden_states")
    return Tiny(model, arguments, ("text_bth",), IMAGE)


COGVIEW = LATENT | {"text_embed_dim": 16, "time_embed_dim": 8, "condition_dim": 4}


def like_cogview(name, sizes=("original_size", "target_size", "crop_coords")):
    arguments = usual(4, 32, 40) | {size: noise(2, 2) for size in sizes}
    return Tiny(make(name, **COGVIEW), arguments, PROMPT, IMAGE)


def cogview_3():
    return like_cogview("CogView3PlusTransformer2DModel")


def cogview_4():
    return like_cogview("CogView4Transformer2DModel")


def padded_like_chroma(tiny):
    tiny.arguments["attention_mask"] = padding(TEXT, 9)
    return tiny._replace(grid=None, in_pieces=(0, 2))


def cogview_4_padded():
    return padded_like_chroma(cogview_4())


def glm_image():
    tiny = like_cogview("GlmImageTransformer2DModel", ("target_size", "crop_coords"))
    tiny.arguments.update(
        prior_token_id=padding(9, 99, width=320).long(), prior_token_drop=times(False, False)
    )
    return padded_like_chroma(tiny)


def consis_id():
    model = make(
        "ConsisIDTransformer3DModel", **LATENT, time_embed_dim=8, text_embed_dim=16,
        sample_width=16, sample_height=16, sample_frames=17, max_text_seq_length=TEXT,
    )  # fmt: skip
    return Tiny(model, usual(5, 4, 16, 16), PROMPT)


def easy_animate():
    model = make(
        "EasyAnimateTransformer3DModel", **LATENT, patch_size=2, mmdit_layers=1, time_embed_dim=8,
        text_embed_dim=16,
    )  # fmt: skip
    return Tiny(model, usual(4, 5, 16, 16), PROMPT)


def aura_flow():
    model = make(
        "AuraFlowTransformer2DModel", **HEADS, num_mmdit_layers=1, num_single_dit_layers=1,
        joint_attention_dim=16, caption_projection_dim=32,
    )  # fmt: skip
    return Tiny(model, usual(4, 32, 40), PROMPT, IMAGE)


def minimax_h3_image():
    """With a reference image, whose time stays near the end of the run."""
    from diffusers.modular_pipelines.minimax_h3_image import before_denoise

    model = make("MiniMaxH3ImageTransformer2DModel", **H3)
    layout = before_denoise.build_image_packed_sequence(
        torch.ones(TEXT, dtype=torch.long), [(6, 30)], 32, 40, (1, 2, 2), 0
    )
    names = "position_ids", "token_tags", "image_indices", "text_indices"
    arguments = {name: value.to(DEVICE) for name, value in zip(names, layout, strict=False)}
    arguments |= usual(len(layout[2]), 96) | {
        "timestep": times(0.5, 0.999),
        "timestep_indices": arguments["token_tags"] * 0,
        "pdd_step_index": 0,
    }
    return Tiny(model, arguments, PROMPT, IMAGE, dense=1)


def prx():
    model = make(
        "PRXTransformer2DModel", in_channels=4, context_in_dim=16, hidden_size=32, num_heads=2,
        depth=2, axes_dim=[8, 8],
    )  # fmt: skip
    return Tiny(model, usual(4, 32, 40) | {"attention_mask": padding(TEXT, 9)}, PROMPT, None)


def qwen_image_2_1(reference=0):
    """Its text, and any reference image within that, attend to what precedes them, call by call."""
    model = make("QwenImage21Transformer2DModel", **LATENT, context_in_dim=16, axes_dims_rope=ROPE)
    slots = torch.arange(TEXT + 80, device=DEVICE).expand(2, -1)
    more = {
        "img_shapes": [[(1, 4, reference)] * bool(reference) + [IMAGE]] * 2,
        "img_mask": (slots >= TEXT) | ((slots >= 5) & (slots < 5 + reference)),
        "encoder_hidden_states_mask": padding(TEXT, 40),
        "timestep": times(0.5, 0.5),
    }
    arguments = usual(320 + 4 * reference, 4) | more
    return Tiny(model, arguments, PROMPT, None, dense=6 if reference else 2)


def qwen_image_2_1_edit():
    return qwen_image_2_1(20)


EVERY = [
    wan, wan_2_2, vace, ltx, ltx_2, sdxl, minimax_h3, minimax_h3_keyframe, hunyuan_video,
    hunyuan_video_1_5, qwen_image, flux, flux_2, cogvideox, mochi, sd3, z_image,
    z_image_of_two_sizes, z_image_omni, chrono_edit, skyreels, skyreels_block_causal, any_flow,
    helios, wan_animate, cosmos, allegro, pixart, latte, dit, hunyuan_dit, kandinsky_5, kandinsky_6,
    lumina_2, lumina_2_of_two_lengths, lumina_next, longcat_image, ovis_image, bria, bria_fibo,
    bria_fibo_2, chroma, chroma_with_a_boolean_mask, flux_3, hidream, framepack, hunyuan_image,
    motif_video, pan_2, joy_image, joy_image_plus, krea_2, ernie, cogview_3, cogview_4,
    cogview_4_padded, glm_image, consis_id, easy_animate, aura_flow, minimax_h3_image, prx,
    qwen_image_2_1, qwen_image_2_1_edit,
]  # fmt: skip


def run(tiny, **changes):
    """The model's outputs, as one vector."""
    outputs = tiny.model(**tiny.arguments | changes, return_dict=False)
    return torch.cat([each.flatten() for each in torch.utils._pytree.tree_leaves(outputs)])
