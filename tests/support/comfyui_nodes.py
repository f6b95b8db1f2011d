"""Nodes that test_comfyui_server.py adds to a real ComfyUI: tiny models, and a recorder."""

import json

import comfy.model_patcher
import comfy.supported_models as supported
import torch
from comfy.ldm.modules.attention import attention_pytorch

import torchattn_ops
from torchattn_ops.schedule import attention

TEXT = 70
JOINT = {
    "in_channels": 16, "out_channels": 16, "vec_in_dim": 8, "context_in_dim": 16, "hidden_size": 64,
    "mlp_ratio": 1.0, "num_heads": 2, "depth": 1, "depth_single_blocks": 2, "axes_dim": [8, 12, 12],
    "theta": 256, "qkv_bias": True, "guidance_embed": False,
}  # fmt: skip
UNET = {
    "image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 32, "context_dim": 16,
    "use_spatial_transformer": True, "legacy": False, "transformer_depth_middle": 1,
    "num_heads": 2, "num_head_channels": -1,
}  # fmt: skip
COSMOS = {
    "max_img_h": 64, "max_img_w": 64, "max_frames": 8, "in_channels": 16, "out_channels": 16,
    "patch_spatial": 2, "patch_temporal": 1, "model_channels": 48, "num_blocks": 3, "num_heads": 2,
    "crossattn_emb_channels": 16, "pos_emb_cls": "rope3d", "use_adaln_lora": True,
    "adaln_lora_dim": 8,
}  # fmt: skip
HIDREAM = {
    "patch_size": 2, "in_channels": 16, "num_layers": 1, "num_single_layers": 2,
    "attention_head_dim": 32, "num_attention_heads": 2, "caption_channels": [16, 16],
    "text_emb_dim": 8, "axes_dims_rope": [8, 12, 12], "llama_layers": [0, 1, 1],
}  # fmt: skip
PICTURE, VIDEO = (1, 16, 32, 40), (1, 16, 5, 16, 16)
# ComfyUI's description, config and latents' shape. Each has 3 layers and about 320 tokens.
MODELS = {
    "wan": (supported.WAN21_T2V, {
        "model_type": "t2v", "dim": 80, "num_heads": 2, "ffn_dim": 32, "num_layers": 3,
        "text_dim": 16,
    }, VIDEO),
    "flux": (supported.FluxSchnell, JOINT | {"patch_size": 2, "txt_ids_dims": []}, PICTURE),
    "hunyuan": (supported.HunyuanVideo, JOINT | {
        "patch_size": [1, 2, 2], "byt5": True, "meanflow": False, "vision_in_dim": None,
        "use_cond_type_embedding": False, "meanflow_sum": False,
    }, VIDEO),
    "qwen": (supported.QwenImage, {
        "num_layers": 3, "attention_head_dim": 32, "num_attention_heads": 2,
        "joint_attention_dim": 16, "axes_dims_rope": (8, 12, 12),
    }, (1, 16, 1, 32, 40)),
    "ltx": (supported.LTXV, {
        "num_layers": 3, "attention_head_dim": 24, "num_attention_heads": 2,
        "cross_attention_dim": 48, "caption_channels": 16,
    }, (1, 128, 5, 8, 8)),
    "z_image": (supported.ZImage, {
        "in_channels": 16, "dim": 256, "n_layers": 3, "n_refiner_layers": 1, "n_heads": 8,
        "n_kv_heads": 4, "cap_feat_dim": 16, "axes_dims": [8, 12, 12], "qk_norm": True,
        "z_image_modulation": True, "pad_tokens_multiple": 32, "ffn_dim_multiplier": 1,
    }, PICTURE),
    "sd3": (supported.SD3, {
        "depth": 3, "in_channels": 16, "patch_size": 2, "input_size": None, "adm_in_channels": 8,
        "pos_embed_max_size": 32, "num_patches": 1024, "x_block_self_attn_layers": [0],
        "context_embedder_config": {
            "target": "torch.nn.Linear", "params": {"in_features": 16, "out_features": 192},
        },
    }, PICTURE),
    "sd15": (supported.SD15, UNET | {
        "channel_mult": [1, 2], "num_res_blocks": [1, 1], "transformer_depth": [1, 2],
        "transformer_depth_output": [1, 1, 2, 2],
    }, (1, 4, 16, 20)),
    "sdxl": (supported.SDXL, UNET | {
        "channel_mult": [1, 2, 4], "num_res_blocks": [1, 1, 1], "transformer_depth": [0, 1, 2],
        "transformer_depth_output": [0, 0, 1, 1, 2, 2], "num_classes": "sequential",
        "adm_in_channels": 8 + 6 * 256,
    }, (1, 4, 32, 40)),
    "cosmos": (supported.CosmosT2V, COSMOS | {
        "block_x_format": "THWBD", "extra_per_block_abs_pos_emb": True,
        "extra_per_block_abs_pos_emb_type": "learnable",
    }, VIDEO),
    "predict2": (supported.CosmosT2IPredict2, COSMOS, VIDEO),
    "anima": (supported.Anima, COSMOS | {"crossattn_emb_channels": 1024}, (1, 16, 1, 32, 40)),
    "kandinsky": (supported.Kandinsky5, {
        "in_text_dim": 16, "in_text_dim2": 8, "time_dim": 16, "model_dim": 64, "ff_dim": 32,
        "num_visual_blocks": 3, "axes_dims": (8, 12, 12),
    }, VIDEO),
    "hidream": (supported.HiDream, HIDREAM, PICTURE),
    "hidream_edit": (supported.HiDream, HIDREAM, (1, 16, 32, 20)),
    "aura": (supported.AuraFlow, {
        "dim": 64, "n_layers": 3, "n_double_layers": 1, "n_heads": 2, "global_conddim": 64,
        "cond_seq_dim": 16,
    }, (1, 4, 32, 40)),
    "omnigen": (supported.Omnigen2, {
        "hidden_size": 64, "num_layers": 3, "num_refiner_layers": 1, "num_attention_heads": 2,
        "num_kv_heads": 1, "axes_dim_rope": (8, 12, 12), "text_feat_dim": 16,
    }, (1, 16, 15, 16)),
    "hunyuan3d": (supported.Hunyuan3Dv2, {
        "context_in_dim": 16, "hidden_size": 64, "num_heads": 2, "depth": 1,
        "depth_single_blocks": 2,
    }, (1, 64, 320)),
}  # fmt: skip

sol_calls, other_calls = [], []


def watched_sol(q, k, v, mask, **options):
    sol_calls.append((k[0].clone(), mask is not None, options))
    return torchattn_ops.sol(q, k, v, mask, **options)


attention.sol = watched_sol


def node(inputs, outputs=(), **attributes):
    def define(function):
        members = {
            "INPUT_TYPES": classmethod(lambda _: {"required": inputs}), "RETURN_TYPES": outputs,
            "FUNCTION": "run", "CATEGORY": "tests", "run": staticmethod(function),
        }  # fmt: skip
        return type(function.__name__, (), members | attributes)

    return define


@node({"kind": ("STRING",), "seed": ("INT",)}, ("MODEL", "CONDITIONING", "CONDITIONING", "LATENT"))
def tiny(kind, seed):
    """Build a tiny model with a prompt and latents. `seed` changes only the prompt."""
    description, config, shape = MODELS[kind]
    description = description(description.unet_config | config)
    description.unet_config = {**description.unet_config, **config}
    description.set_inference_dtype(torch.float32, None)
    model, generator = description.get_model({}), torch.Generator().manual_seed(0)
    for values in model.diffusion_model.state_dict().values():
        values.copy_(torch.randn(values.shape, generator=generator) * 0.1)
    more = {"pooled_output": torch.ones(1, 8)}
    if kind in ("hunyuan", "qwen", "ltx", "cosmos", "kandinsky"):
        more["attention_mask"] = (torch.arange(TEXT) < 50)[None].long()
    generator.manual_seed(seed)
    if kind == "hunyuan":
        more["conditioning_byt5small"] = torch.randn(1, 9, 1472, generator=generator)
    if kind.startswith("hidream"):
        more["conditioning_llama3"] = torch.randn(1, 2, 9, 16, generator=generator)
    if kind == "hidream_edit":
        more["concat_latent_image"] = torch.ones(shape)
    if kind == "anima":  # its adapter pads the text to 512 tokens
        more["t5xxl_ids"], more["t5xxl_weights"] = torch.arange(TEXT), torch.ones(TEXT)
    if kind == "omnigen":  # the reference alone is longer than the text and the picture
        more["attention_mask"] = torch.ones(1, TEXT).long()
        more["reference_latents"] = [torch.ones(1, 16, 32, 32)]
    width = config.get("crossattn_emb_channels", 16)
    prompts = [[[torch.randn(1, TEXT, width, generator=generator), more]] for _ in range(2)]
    cpu = torch.device("cpu")
    return (
        comfy.model_patcher.ModelPatcher(model, cpu, cpu),
        *prompts,
        {"samples": torch.zeros(shape)},
    )


@node({"model": ("MODEL",)}, ("MODEL",))
def overwrite(model):
    """Sets the override without regard to an earlier one, as some nodes do."""

    def override(func, *args, **kwargs):
        other_calls.append(1)
        return func(*args, **kwargs)

    model = model.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = override
    return (model,)


@node({"model": ("MODEL",), "chains": ("BOOLEAN",)}, ("MODEL",))
def other_sparse(model, chains):
    """Takes self-attention after the first block, as another author's sparse node would."""
    model = model.clone()
    options = model.model_options["transformer_options"]
    previous = options.get("optimized_attention_override") if chains else None

    def override(func, q, k, *args, **kwargs):
        if q.shape == k.shape and kwargs["transformer_options"]["block_index"]:
            other_calls.append(1)
            return attention_pytorch(q, k, *args, **kwargs)
        return previous(func, q, k, *args, **kwargs) if previous else func(q, k, *args, **kwargs)

    options["optimized_attention_override"] = override
    return (model,)


first_keys = [None]


@node({"samples": ("LATENT",)}, OUTPUT_NODE=True)
def record(samples):
    """Report the calls since this node last ran, and which of Sol's first keys have changed."""
    keys, changed = sol_calls[0][0] if sol_calls else None, []
    if keys is not None and first_keys[0] is not None and keys.shape == first_keys[0].shape:
        changed = (keys != first_keys[0]).any(2).any(0).nonzero()[:, 0].tolist()
    found = {
        "ops": {op: count for (op, _), count in torchattn_ops.call_counts().items()},
        "sol": [
            options | {"masked": masked, "tokens": k.shape[1]} for k, masked, options in sol_calls
        ],
        "changed": changed,
        "others": len(other_calls),
        "values": samples["samples"].flatten()[::7].tolist(),
    }
    first_keys[0] = keys
    torchattn_ops.reset_call_counts()
    sol_calls.clear()
    other_calls.clear()
    return {"ui": {"found": [json.dumps(found)]}}


NODE_CLASS_MAPPINGS = {each.__name__: each for each in (tiny, overwrite, other_sparse, record)}
