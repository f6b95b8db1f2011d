"""The rows of ComfyUI's models, on the calls that each makes in test_comfyui_server.py.

MiniMax-H3's calls, and those of KJNodes' low-VRAM node, follow their source.
"""

from types import SimpleNamespace

import pytest
import torch
from support import qkv
from torch import nn

from torchattn_ops import SolAttention
from torchattn_ops.integrations.comfyui.model_call import ModelCall
from torchattn_ops.integrations.comfyui.models import Model
from torchattn_ops.integrations.comfyui.override import OVERRIDE, Patch

pytestmark = pytest.mark.usefixtures("quiet_inference")
PICTURE = {"x": torch.empty(1, 4, 31, 40), "context": torch.empty(1, 70, 8)}  # 320 patches


def model(name, **lists):
    """A model of this class, with lists of blocks of these lengths."""
    block = SimpleNamespace(attn=SimpleNamespace(heads=6))
    members = {key: [block] * size for key, size in lists.items()}
    return Model(type(name, (), members | {"patch_size": 2})())


def follow(known, inputs, calls):
    """Return the layer and the text of each call, given as its tokens and its options."""
    call, found = ModelCall(known, inputs), []
    for tokens, options in calls:
        layer = call.layer_of(options, tokens, 6)
        found.append(None if layer is None else (layer, call.text_of(options, tokens)))
    return found


HIDREAM = model("HiDreamImageTransformer2DModel", double_stream_blocks=1, single_stream_blocks=2)
AURA = model("MMDiT", double_layers=1, single_layers=2)
H3 = model("MiniMaxH3Model", blocks=3)
SEGMENTS = [(0, 40, "text"), (40, 128, "audio"), (128, 640, "video")]
H3_INPUTS = {
    "context": torch.empty(1, 40, 8),
    "minimax_payload": {"layout": SimpleNamespace(seq_len=640, segments=SEGMENTS)},
}
# The model, its further inputs, the lengths of the calls before its blocks and in them, its text.
ROWS = {
    "SD3": (model("MMDiT", joint_blocks=3), {}, [], 390, (0, 70)),
    "AuraFlow": (AURA, {}, [], 398, (0, 78)),
    "Cosmos": (model("GeneralDIT", blocks=3), {}, [], 320, None),
    "Cosmos Predict2": (model("MiniTrainDIT", blocks=3), {}, [], 320, None),
    "HiDream": (HIDREAM, {}, [], 408, (320, 408)),
    "HiDream E1": (HIDREAM, {"image_cond": PICTURE["x"]}, [], 728, (640, 728)),
    "Hunyuan3D": (model("Hunyuan3Dv2", double_blocks=1, single_blocks=2), {}, [], 390, (0, 70)),
    "OmniGen2": (
        model("OmniGen2Transformer2DModel", layers=3),
        {"ref_latents": [torch.empty(1, 4, 40, 40)]}, [70, 320, 400], 790, (0, 70),
    ),
    "MiniMax-H3": (H3, H3_INPUTS, [40, 40], 640, (0, 128)),
}  # fmt: skip


@pytest.mark.parametrize("name", ROWS)
def test_a_row_counts_only_the_main_stream_and_finds_its_text(name):
    known, inputs, before, tokens, text = ROWS[name]
    assert known.is_known and known.num_layers == 3
    found = follow(known, PICTURE | inputs, [(each, {}) for each in before + [tokens] * 3])
    assert found == [None] * len(before) + [(layer, text) for layer in range(3)]


def test_a_row_needs_the_class_and_its_blocks():
    assert not model("MMDiT", blocks=3).is_known and not model("Other", joint_blocks=3).is_known
    assert Model(type("Anima", (type("MiniTrainDIT", (), {"blocks": [0]}),), {})()).is_known


def test_kandinskys_text_blocks_are_not_layers():
    known = model("Kandinsky5", text_transformer_blocks=2, visual_transformer_blocks=3)
    calls = [(90, {}), (320, {"block_index": 0, "block_type": "double"})]
    assert known.num_layers == 3 and follow(known, PICTURE, calls) == [None, (0, None)]


def test_cross_attention_to_a_prompt_as_long_as_the_picture_is_not_a_layer():
    inputs = PICTURE | {"context": torch.empty(1, 320, 8)}
    assert follow(model("MiniTrainDIT", blocks=3), inputs, [(320, {})] * 2) == [None, None]


def test_a_unets_layers_are_its_longest_self_attentions():
    def parts(*shapes):
        found = nn.ModuleList(nn.Module() for _ in shapes)
        for part, (width, depth) in zip(found, shapes, strict=True):
            block = SimpleNamespace(disable_self_attn=width == 32)
            part.in_channels, part.transformer_blocks = width, [block] * depth
        return found

    unet = type("UNetModel", (nn.Module,), {})()
    unet.input_blocks, unet.output_blocks = parts((32, 1), (64, 2), (128, 9)), parts((64, 1))
    calls = [
        (n, {"block": 0, "block_index": i}) for n, i in ((320, 0), (320, 1), (80, 0), (320, 0))
    ]
    assert Model(unet).num_layers == 3
    assert follow(Model(unet), PICTURE, calls) == [(0, None), (1, None), None, (2, None)]


def test_a_skipped_single_block_keeps_its_number():
    call = ModelCall(AURA, PICTURE)
    options = call.with_numbered_blocks({"patches_replace": {"dit": {("single_block", 0): dict}}})
    assert call.layer_of(options, 398, 6) == 0
    options["patches_replace"]["dit"]["single_block", 0]()
    assert call.layer_of(options, 398, 6) == 2


def sample(inputs, head_groups, options, **setting):
    """Run H3's blocks once, with each block's heads in these groups."""
    patch = Patch(model=H3, setting=SolAttention(backend="torch", **setting))

    def blocks(x, t, concat, prompt, control, options, **_):
        for heads in head_groups * 3:
            tensors = qkv(1, 640, heads * 16)
            options[OVERRIDE](pytest.fail, *tensors, heads, transformer_options=options)

    given = dict(inputs, c_crossattn=inputs["context"], transformer_options=options)
    patch.around_run(patch.around_model, blocks, 0, 0, **given)


@pytest.mark.parametrize("groups", [[6], [2, 2, 1, 1]])
def test_the_calls_for_groups_of_heads_are_one_block(sol_calls, caplog, groups):
    sample(H3_INPUTS, groups, {"minimax_head_chunks": 4}, keep={0: 0.25, 1: 0.5}, dense_layers=[-1])
    assert [call.keep for call in sol_calls] == [0.25] * len(groups) + [0.5] * len(groups)
    assert {call.sink_tokens for call in sol_calls} == {128} and "not kept" not in caplog.text


@pytest.mark.parametrize("layout", [None, SimpleNamespace(seq_len=700, segments=SEGMENTS)])
@pytest.mark.parametrize("exact_text", [True, False])
def test_text_that_is_not_found_is_logged(sol_calls, caplog, layout, exact_text):
    sample(H3_INPUTS | {"minimax_payload": {"layout": layout}}, [6], {}, exact_text=exact_text)
    assert [call.sink_tokens for call in sol_calls] == [0] * 3
    assert ("could not find the text in 3 sparse calls" in caplog.text) == exact_text
