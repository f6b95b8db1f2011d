"""Sol in diffusers models whose masks differ by query, or whose text is keys alone."""

from unittest.mock import MagicMock

import pytest
import torch
from support import DEVICE
from support.hosts import ops_run

pytest.importorskip("diffusers")

import diffusers
from support import tiny_models
from support.tiny_models import TEXT, noise, padding, run

import torchattn_ops
from torchattn_ops import ArgumentError, FallbackWarning
from torchattn_ops.integrations import enable_diffusers, register_diffusers_model
from torchattn_ops.integrations.diffusers import models, pieces
from torchattn_ops.reference import relative_error

pytestmark = pytest.mark.usefixtures("quiet_inference")

EXACT = {"keep": 1, "precision": "full"}
BY_CONTENT = {"grouping": "content", "keep": 0.2}
CLOSE = 1e-4 if torch.device(DEVICE).type == "cpu" else 1e-3
sparse_settings = pytest.mark.parametrize("setting", [{"keep": 0.2}, BY_CONTENT], ids=str)


@sparse_settings
def test_skyreels_frames_never_see_a_later_block(setting, sol_calls):
    model, arguments, *_ = tiny_models.skyreels_block_causal()
    other = arguments["hidden_states"].clone()
    other[:, :, 4:] = 9 * noise(2, 4, 2, 14, 20)
    with enable_diffusers(model, setting):
        out = model(**arguments).sample
        changed = model(**arguments | {"hidden_states": other}).sample
    assert torch.equal(out[:, :, :4], changed[:, :, :4]) and not torch.equal(out, changed)
    calls = [(call.q.shape[1], call.k.shape[1], call.mask) for call in sol_calls[:3]]
    assert calls == [(140, 140, None), (140, 280, None), (140, 420, None)]


@sparse_settings
@pytest.mark.parametrize("name", ["chroma_with_a_boolean_mask", "qwen_image_2_1", "prx"])
def test_hidden_padding_does_not_reach_the_image(name, setting):
    model, arguments, *_ = getattr(tiny_models, name)()
    other = arguments["encoder_hidden_states"].clone()
    other[1, 40:] = 9 * noise(30, 16)
    with enable_diffusers(model, setting | {"precision": "full"}):
        out = model(**arguments).sample[:, -320:]
        changed = model(**arguments | {"encoder_hidden_states": other}).sample[:, -320:]
    assert relative_error(changed, out) < CLOSE and ops_run()["sol"] == 4


@sparse_settings
def test_chromas_text_queries_are_exact_with_their_own_rows(setting):
    tiny, texts = tiny_models.chroma(), []
    first = tiny.model.transformer_blocks[0].attn
    first.register_forward_hook(lambda *call: texts.append(call[2][1]))
    exact = run(tiny)
    with enable_diffusers(tiny.model, setting | {"precision": "full"}):
        assert relative_error(run(tiny), exact) > CLOSE
    assert relative_error(texts[1], texts[0]) < CLOSE


TOKEN = torch.arange(TEXT + 320, device=DEVICE)
PART = TOKEN // 130
SAME = PART[:, None] == PART


def with_mask(mask):
    return {"joint_attention_kwargs": {"attention_mask": mask.expand(2, 1, -1, -1)}}


def one_changed(mask):
    masks = mask.repeat(2, 1, 1, 1)
    masks[1, 0, 300, 261:] = False
    return masks


# Each mask, and the queries and keys of the calls that Sol then gets in a layer.
MASKS = {
    "regions": (lambda: SAME, [(130, 260), (130, 390)]),
    "regions by -inf": (lambda: SAME.float().log(), [(130, 260), (130, 390)]),
    "a bias": (lambda: SAME * 3.0, [(130, 390), (130, 390)]),
    "the future": (lambda: PART[:, None] <= PART, [(130, 390), (130, 390)]),
    "no key": (lambda: SAME & (PART != 1), [(130, 260), (130, 390)]),
    "one row of one sample": (lambda: one_changed(SAME), [(130, 260), (89, 390)]),
}


@pytest.mark.parametrize("name", MASKS)
def test_any_mask_with_long_runs_of_equal_rows(name, sol_calls, monkeypatch):
    monkeypatch.setattr(pieces, "_MOST_COMPARED", 2 * 390 * 13)  # a run ends where a chunk does
    tiny, (mask, sizes) = tiny_models.flux(), MASKS[name]
    exact = run(tiny, **with_mask(mask()))
    with enable_diffusers(tiny.model, EXACT) as handle:
        assert relative_error(run(tiny, **with_mask(mask())), exact) < CLOSE
    assert [(call.q.shape[1], call.k.shape[1]) for call in sol_calls] == 2 * sizes
    assert handle.calls == {("sol", ""): 2}


@pytest.mark.parametrize("text", [(0, 70), (330, 390)])
def test_a_piece_finds_its_text_and_its_own_keys_last(text, sol_calls, monkeypatch):
    monkeypatch.setattr(models, "registered", {})
    tiny = tiny_models.flux()
    register_diffusers_model(tiny.model, text=lambda *_: text)
    with enable_diffusers(tiny.model, EXACT):
        run(tiny)
        run(tiny, **with_mask(SAME * 3.0))
    whole, middle = sol_calls[0], sol_calls[-2]
    sink = middle.k[:, middle.sink_start :][:, : middle.sink_tokens]
    assert torch.equal(sink, whole.k[:, slice(*text)]) and not middle.exact_sink_queries
    assert torch.equal(middle.k[:, -130:], whole.k[:, 130:260])


def test_a_mask_without_such_runs_is_dense_and_says_so(monkeypatch):
    tiny, window = tiny_models.flux(), (TOKEN[:, None] - TOKEN).abs() < 99
    monkeypatch.setattr(pieces, "_MOST_PIECES", 1)
    for mask in (window, SAME):
        exact = run(tiny, **with_mask(mask))
        with enable_diffusers(tiny.model, {"strict": True}):
            with pytest.raises(ArgumentError, match="not over keys alone"):
                run(tiny, **with_mask(mask))
            run(tiny)
        with pytest.warns(FallbackWarning, match="keys alone"), enable_diffusers(tiny.model, EXACT):
            assert relative_error(run(tiny, **with_mask(mask)), exact) < CLOSE
    assert ops_run() == {"sol": 4, "sage": 4}


def test_one_graph_reads_each_masks_own_values():
    tiny = tiny_models.flux()
    masks = [SAME, PART[:, None] >= PART, (TOKEN[:, None] - TOKEN).abs() < 99]
    expected = [run(tiny, **with_mask(mask)) for mask in masks]
    tiny.model.compile_repeated_blocks(backend="eager", fullgraph=True)
    with enable_diffusers(tiny.model, EXACT), pytest.warns(FallbackWarning, match="keys alone"):
        for mask, exact in zip(masks, expected, strict=True):
            assert relative_error(run(tiny, **with_mask(mask)), exact) < CLOSE
    assert ops_run()["sol"] == 8


def test_hunyuan_video_1_5_trusts_only_its_own_processors_mask(monkeypatch):
    from diffusers.models.transformers import transformer_hunyuan_video15 as module

    class HunyuanVideo15AttnProcessor2_0(module.HunyuanVideo15AttnProcessor2_0):
        pass

    def by_halves(q, k, v, attn_mask, **options):
        half = torch.arange(q.shape[1], device=DEVICE) < 160
        return dispatch(q, k, v, attn_mask=attn_mask & (half[:, None] == half), **options)

    tiny, dispatch = tiny_models.hunyuan_video_1_5(), module.dispatch_attention_fn
    monkeypatch.setattr(module, "dispatch_attention_fn", by_halves)
    for block in tiny.model.transformer_blocks:
        block.attn.set_processor(HunyuanVideo15AttnProcessor2_0())
    exact = run(tiny)
    with enable_diffusers(tiny.model, EXACT):
        assert relative_error(run(tiny), exact) < CLOSE
    assert ops_run()["sol"] == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("chroma", "compile"),
        ("skyreels_block_causal", "compile"),
        ("qwen_image_2_1_edit", "compile_repeated_blocks"),
    ],
)
def test_compiled_pieces_are_the_eager_ones(name, how):
    tiny, setting = getattr(tiny_models, name)(), BY_CONTENT | {"dense_steps": 1}
    steps = [{"timestep": tiny.arguments["timestep"] * factor} for factor in (1.0, 0.5)]
    with enable_diffusers(tiny.model, setting):
        expected, calls = [run(tiny, **step) for step in steps], ops_run()
    torchattn_ops.reset_call_counts()
    getattr(tiny.model, how)(backend="aot_eager", fullgraph=True)
    with enable_diffusers(tiny.model, setting) as handle:
        for step, wanted in zip(steps, expected, strict=True):
            assert relative_error(run(tiny, **step), wanted) < 1e-5
    assert ops_run() == calls and "compiled  sol" in str(handle)


def test_the_probe_sees_a_call_whole():
    tiny = tiny_models.cogview_4_padded()
    with enable_diffusers(tiny.model, EXACT), torchattn_ops.probe(min_tokens=0) as found:
        run(tiny)
    assert found._main().visits == {0: 1, 1: 1}


def chroma_pipeline():
    tiny = tiny_models.chroma()
    parts = {"text_encoder": None, "tokenizer": None, "vae": None, "transformer": tiny.model}
    arguments = {"height": 256, "width": 320, "latents": noise(1, 320, 4)}
    for prefix, length in (("", 30), ("negative_", 9)):
        arguments[f"{prefix}prompt_embeds"] = noise(1, TEXT, 16)
        arguments[f"{prefix}prompt_attention_mask"] = padding(length).float()
    return diffusers.ChromaPipeline, parts, arguments, 2 * 2


def qwen_pipeline():
    """After the first step, its text's keys come from a cache."""
    tiny = tiny_models.qwen_image_2_1()
    parts = {"text_encoder": None, "vae": None, "transformer": tiny.model}
    parts["processor"] = MagicMock()  # its tokenizer, which is idle as the prompt comes embedded
    arguments = {
        "height": 256, "width": 320, "latents": noise(1, 320, 4),
        "prompt_embeds": noise(1, TEXT, 16), "prompt_embeds_mask": padding(30),
    }  # fmt: skip
    return diffusers.QwenImage21Pipeline, parts, arguments, 2


def skyreels_pipeline():
    tiny = tiny_models.skyreels()
    parts = {"text_encoder": None, "tokenizer": None, "vae": None, "transformer": tiny.model}
    parts["scheduler"] = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True
    )
    arguments = {
        "height": 128, "width": 160, "num_frames": 13, "base_num_frames": 13, "guidance_scale": 1.0,
        "causal_block_size": 2, "prompt_embeds": noise(1, TEXT, 16),
        "prompt": None,
    }  # fmt: skip
    return diffusers.SkyReelsV2DiffusionForcingPipeline, parts, arguments, 2 * 2


@pytest.mark.parametrize("make", [chroma_pipeline, qwen_pipeline, skyreels_pipeline])
def test_the_pipelines_own_masks_get_sol(make, sol_calls):
    kind, parts, arguments, per_step = make()
    pipe = kind(**{"scheduler": diffusers.FlowMatchEulerDiscreteScheduler()} | parts)
    pipe.set_progress_bar_config(disable=True)

    def generate():
        given = arguments | {"generator": torch.Generator().manual_seed(0)}
        return pipe(**given, num_inference_steps=3, output_type="latent", return_dict=False)[0]

    exact = generate()
    with enable_diffusers(pipe, EXACT | {"dense_steps": 1}):
        assert (error := relative_error(generate(), exact)) < CLOSE
    with enable_diffusers(pipe, BY_CONTENT | {"dense_steps": 1}):
        assert relative_error(generate(), exact) > 10 * error
    assert len(sol_calls) == 2 * 2 * per_step
    assert {call.sink_tokens for call in sol_calls} == {0 if make is skyreels_pipeline else TEXT}
