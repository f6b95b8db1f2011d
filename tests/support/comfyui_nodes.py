"""Nodes that test_comfyui_server.py adds to a real ComfyUI: tiny models, and a recorder."""

import json

import comfy.model_patcher
import comfy.supported_models as supported
import torch

import torchattn_ops
from torchattn_ops.schedule import attention

TEXT = 70
JOINT = {
    "in_channels": 16, "out_channels": 16, "vec_in_dim": 8, "context_in_dim": 16, "hidden_size": 64,
    "mlp_ratio": 1.0, "num_heads": 2, "depth": 1, "depth_single_blocks": 2, "axes_dim": [8, 12, 12],
    "theta": 256, "qkv_bias": True, "guidance_embed": False,
}  # fmt: skip
PICTURE, VIDEO = (1, 16, 32, 40), (1, 16, 5, 16, 16)
# ComfyUI's description, its config, and the latents' shape. Each has 3 layers and 320 tokens.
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
    if kind in ("hunyuan", "qwen", "ltx"):
        more["attention_mask"] = (torch.arange(TEXT) < 50)[None].long()
    generator.manual_seed(seed)
    if kind == "hunyuan":
        more["conditioning_byt5small"] = torch.randn(1, 9, 1472, generator=generator)
    prompts = [[[torch.randn(1, TEXT, 16, generator=generator), more]] for _ in range(2)]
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


first_keys = [None]


@node({"samples": ("LATENT",)}, OUTPUT_NODE=True)
def record(samples):
    """Report the calls since this node last ran, and which of Sol's first keys have changed."""
    keys, changed = sol_calls[0][0] if sol_calls else None, []
    if keys is not None and first_keys[0] is not None and keys.shape == first_keys[0].shape:
        changed = (keys != first_keys[0]).any(2).any(0).nonzero()[:, 0].tolist()
    found = {
        "ops": {op: count for (op, _), count in torchattn_ops.call_counts().items()},
        "sol": [options | {"masked": masked} for _, masked, options in sol_calls],
        "changed": changed,
        "others": len(other_calls),
        "values": samples["samples"].flatten()[::7].tolist(),
    }
    first_keys[0] = keys
    torchattn_ops.reset_call_counts()
    sol_calls.clear()
    other_calls.clear()
    return {"ui": {"found": [json.dumps(found)]}}


NODE_CLASS_MAPPINGS = {"tiny": tiny, "overwrite": overwrite, "record": record}
