"""The ComfyUI nodes without ComfyUI. test_comfyui_server.py runs them in a real one."""

import json
import runpy
import types

import pytest
import torch
from support import DEVICE, assert_close, qkv
from support.hosts import note_masks, ops_run
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchattn_ops import ArgumentError, SolAttention, reference
from torchattn_ops.cli import main
from torchattn_ops.integrations.comfyui import NODE_CLASS_MAPPINGS
from torchattn_ops.integrations.comfyui.install import NAME
from torchattn_ops.integrations.comfyui.models import Model
from torchattn_ops.integrations.comfyui.override import OVERRIDE, Patch
from torchattn_ops.sdpa import native_sdpa

pytestmark = pytest.mark.usefixtures("quiet_inference")


@pytest.mark.parametrize("given", [".", "ComfyUI", "ComfyUI/custom_nodes"])
def test_install_and_remove(tmp_path, given):
    (tmp_path / "ComfyUI" / "custom_nodes").mkdir(parents=True)
    target, folder = tmp_path / "ComfyUI" / "custom_nodes" / NAME, str(tmp_path / given)
    assert main(["comfyui", "install", folder]) == main(["comfyui", "install", folder]) == 0
    assert runpy.run_path(target / "__init__.py")["NODE_CLASS_MAPPINGS"] is NODE_CLASS_MAPPINGS
    assert main(["comfyui", "remove", folder]) == main(["comfyui", "remove", folder]) == 0
    assert not target.exists()


def test_other_files_are_left_alone(tmp_path, capsys):
    assert main(["comfyui", "install", str(tmp_path)]) == 2
    assert "has no custom_nodes" in capsys.readouterr().err
    target = tmp_path / "custom_nodes" / NAME
    target.mkdir(parents=True)
    (target / "mine.json").write_text("{}")
    main(["comfyui", "install", str(tmp_path)]), main(["comfyui", "remove", str(tmp_path)])
    assert [each.name for each in target.iterdir()] == ["mine.json"]
    (target / "__init__.py").write_text("theirs")
    for action in ("install", "remove"):
        assert main(["comfyui", action, str(tmp_path)]) == 2
    assert (target / "__init__.py").read_text() == "theirs"


def test_the_example_gives_each_control_a_value_and_each_has_a_tooltip(tmp_path):
    (tmp_path / "custom_nodes").mkdir()
    main(["comfyui", "install", str(tmp_path)])
    (path,) = tmp_path.rglob("*.json")
    (node,) = (each for each in json.loads(path.read_text())["nodes"] if "Attn" in each["type"])
    inputs = NODE_CLASS_MAPPINGS[node["type"]].INPUT_TYPES()
    _, *controls = (inputs["required"] | inputs["optional"]).values()
    for (kind, options), value in zip(controls, node["widgets_values"], strict=True):
        assert options["tooltip"] and (isinstance(kind, str) or value in kind)
        assert isinstance(value, str) == isinstance(options["default"], str)


class Patcher:
    """The part of ComfyUI's ModelPatcher that the node uses."""

    def __init__(self):
        self.model_options, self.wrappers = {}, {}

    def get_model_object(self, name):
        return types.SimpleNamespace(blocks=[0, 1, 2], percent_to_sigma=lambda share: 1 - share)

    def clone(self):
        return Patcher()

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.pop(kind, None)

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers[kind] = wrapper


def test_a_control_that_a_workflow_lacks_has_its_default():
    def patch(**controls):
        (model,) = NODE_CLASS_MAPPINGS["TorchAttnOps"]().patch(Patcher(), **controls)
        return model.wrappers["apply_model"].__self__

    default = patch()
    assert default.setting == SolAttention(tau=1.3, keep=0.2, grouping="content")
    assert (default.min_tokens, default.percents, default.serves_dense) == (None, (0.2, 1.0), True)
    saved = patch(method="sol by position", keep_percent=15.0, min_tokens=12288)
    assert (saved.setting, saved.min_tokens) == (SolAttention(tau=1.3), 12288)
    turbo = patch(method="sla for turbo LoRAs").setting
    assert (turbo.method, turbo.block_size, turbo.keep_rounding) == ("sla", (128, 64), "down")
    chosen = patch(keep_percent=15.0, dense_blocks="-1", dense_attention="comfyui")
    assert chosen.setting == SolAttention(tau=1.3, keep=0.15, grouping="content", dense_layers=[-1])
    assert not chosen.serves_dense
    with pytest.raises(ArgumentError, match="dense_blocks has layer -4"):
        patch(dense_blocks="-4")


def attend(patch, *args, **keywords):
    options = keywords.setdefault("transformer_options", {})
    patch.put_on_top(options)
    return options[OVERRIDE](lambda *_, **given: given, *args, **keywords)


def patch_with(**setting):
    model = types.SimpleNamespace(double_blocks=[0, 1], single_blocks=[2, 3])
    return Patch(model=Model(model), setting=SolAttention(**setting))


@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize("skip_reshape", [False, True])
def test_layouts_masks_scale_and_grouped_heads(skip_reshape, skip_output_reshape):
    q, (k, v, _) = qkv(2, 4, 200, 40)[0], qkv(2, 2, 200, 40)
    mask = torch.zeros(2, 1, 200, device=DEVICE, dtype=torch.float16)
    mask[1, :, 150:] = torch.finfo(mask.dtype).min
    expected = reference.sage(q, k, v, mask[:, None], scale=0.3)
    given = (x if skip_reshape else x.transpose(1, 2).flatten(2) for x in (q, k, v))
    out = attend(
        patch_with(keep=1, precision="full"), *given, 4, mask, skip_reshape=skip_reshape,
        skip_output_reshape=skip_output_reshape, scale=0.3,
    )  # fmt: skip
    assert_close(out, expected if skip_output_reshape else expected.transpose(1, 2).flatten(2))
    assert ops_run() == {"sol": 1}


@pytest.mark.parametrize("rows", [1, 200])
def test_padding_reaches_sage_as_a_key_mask(monkeypatch, rows):
    seen, (q, k, v) = note_masks(monkeypatch), qkv(2, 2, 200, 32)
    mask = torch.zeros(2, 1, 200, device=DEVICE, dtype=torch.float16)
    mask[1, :, 150:] = torch.finfo(mask.dtype).min
    out = attend(
        patch_with(dense_layers=[0], precision="full"), q, k, v, 2, mask.expand(-1, rows, -1),
        skip_reshape=True, skip_output_reshape=True,
        transformer_options={"block_index": 0, "block_type": "double"},
    )  # fmt: skip
    assert seen == ["key"] and ops_run() == {"sage": 1}
    assert_close(out, reference.sage(q, k, v, mask[:, None]))


def test_what_is_declined_goes_on_with_its_arguments():
    patch, (q, k, v) = patch_with(), qkv(1, 200, 32)
    given = attend(patch, q, k, v, 2, low_precision_attention=False, scale=0.3)
    assert given["scale"] == 0.3 and given["low_precision_attention"] is False
    with torch.enable_grad():
        attend(patch, q.requires_grad_(), k, v, 2)
    assert not ops_run() and "full precision" in str(patch.tally) and "training" in str(patch.tally)


def test_training_is_exact_and_ours_where_torch_has_no_fused_kernel():
    patch, (q, k, v) = patch_with(), qkv(1, 2, 200, 16, dtype=torch.float32)
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        q.requires_grad_()
        out = attend(patch, q, k, v, 2, skip_reshape=True, skip_output_reshape=True)
        grads = [torch.autograd.grad(x.square().sum(), q) for x in (out, native_sdpa(q, k, v))]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)
    assert ops_run() == {"sage": 1, "sage_backward": 1}


def test_the_options_give_the_block_and_the_text(sol_calls):
    patch, tensors = patch_with(dense_layers=[-2]), qkv(1, 300, 32)
    segments = [(0, 20, "text"), (20, 90, "audio"), (90, 300, "video")]
    layout = {"minimax_h3_layout": types.SimpleNamespace(seq_len=300, segments=segments)}
    for options in (
        {"block_index": 0, "block_type": "single"},
        {"block_index": 1, "block_type": "single", "img_slice": [33, 300]},
        {"block_index": 0, "block_type": "double"} | layout,
    ):
        attend(patch, *tensors, 2, transformer_options=options)
    attend(patch, *qkv(1, 20, 32), 2, transformer_options=layout)  # H3's text refiner
    assert [(call.sink_start, call.sink_tokens) for call in sol_calls] == [(0, 33), (0, 90)]
    assert ops_run() == {"sol": 2, "sage": 2}


def test_an_outer_wrapper_may_pass_the_options_by_name():
    options = {"sigmas": torch.ones(1)}
    *_, given = patch_with().around_model(lambda *args: args, 0, 0, transformer_options=options)
    assert OVERRIDE in given and OVERRIDE not in options and given["sigmas"] is options["sigmas"]


def test_a_dense_block_that_an_unknown_model_lacks_is_logged(caplog):
    patch = Patch(model=Model(object()), setting=SolAttention(dense_layers=[50]))
    patch.around_run(lambda: attend(patch, *qkv(1, 200, 32), 2))
    assert "dense_blocks has 50, but the blocks are numbered 0 to 0" in caplog.text
