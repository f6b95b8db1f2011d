"""Steps in diffusers' pipelines, a run's warnings, and use with caches, offloading and LoRA."""

import copy
import io
import itertools
import pickle

import pytest
import torch
from support import DEVICE, run_python
from support.hosts import ops_run

pytest.importorskip("diffusers")

import diffusers
from support import tiny_models
from support.tiny_models import noise, run

import torchattn_ops
from torchattn_ops import ArgumentError, FallbackWarning
from torchattn_ops.integrations import enable_diffusers
from torchattn_ops.integrations.diffusers import models

pytestmark = pytest.mark.usefixtures("quiet_inference")


def sparse_model_calls(model):
    """A list that gains, for each call of the model, whether Sol ran in it."""
    found, before = [], []
    model.register_forward_pre_hook(lambda *_: before.append(ops_run()["sol"]))
    model.register_forward_hook(lambda *_: found.append(int(ops_run()["sol"] > before[-1])))
    return found


def h3_pipeline(keyframe):
    from diffusers.modular_pipelines.minimax_h3 import modular_blocks_minimax_h3 as blocks

    steps = blocks.MiniMaxH3FL2VACoreDenoiseStep if keyframe else blocks.MiniMaxH3CoreDenoiseStep
    pipe = steps().init_pipeline()
    pipe.update_components(
        transformer=tiny_models.h3_model(),
        scheduler=diffusers.MiniMaxH3Scheduler(shift=12.0),
        audio_scheduler=diffusers.MiniMaxH3Scheduler(shift=3.0),
    )
    pipe.set_progress_bar_config(disable=True)
    inputs = {
        "prompt_embeds": noise(1, 30, 16), "text_token_tags": torch.ones(30, dtype=torch.long),
        "height": 64, "width": 128, "num_frames": 124, "num_inference_steps": 6,
    }  # fmt: skip
    if keyframe:
        inputs |= {"keyframe_anchors": ("first",), "condition_latents": [noise(1, 24, 1, 4, 8)]}
    return pipe, lambda: pipe(**inputs, generator=torch.manual_seed(1), output="latents")


@pytest.mark.parametrize("target", ["pipeline", "model"])
@pytest.mark.parametrize("keyframe", [False, True])
def test_minimax_h3_under_its_own_blocks(keyframe, target):
    pipe, generate = h3_pipeline(keyframe)
    sparse = sparse_model_calls(pipe.transformer)
    setting = {"dense_steps": 2, "dense_layers": [0]}
    with enable_diffusers(pipe if target == "pipeline" else pipe.transformer, setting):
        assert torch.equal(generate(), generate())
    assert sparse == 2 * [0, 0, 1, 1, 1]  # its grid of 6 points has 5 steps
    assert ops_run() == {"sol": 2 * 3, "sage": 2 * (7 + 5)}


def test_a_modular_pipeline_knows_the_length_of_its_run():
    pipe, generate = h3_pipeline(keyframe=True)
    sparse = sparse_model_calls(pipe.transformer)
    with enable_diffusers(pipe, {"dense_steps": 0.3, "dense_last_steps": 1}):
        generate()
        assert "_ProgressBarMethod" not in repr([*map(vars, pipe.blocks.sub_blocks.values())])
    assert sparse == [0, 0, 1, 1, 0]


def unet_pipeline(scheduler, kind="StableDiffusionPipeline"):
    vae = diffusers.AutoencoderKL(block_out_channels=(32,)).to(DEVICE)
    pipe = getattr(diffusers, kind)(
        vae=vae, text_encoder=None, tokenizer=None, unet=tiny_models.sdxl().model,
        scheduler=getattr(diffusers, f"{scheduler}Scheduler")(steps_offset=1), safety_checker=None,
        feature_extractor=None, requires_safety_checker=False,
    )  # fmt: skip
    pipe.set_progress_bar_config(disable=True)
    inputs = {
        "prompt_embeds": noise(1, 7, 16), "negative_prompt_embeds": noise(1, 7, 16),
        "output_type": "latent", "num_inference_steps": 5,
    }  # fmt: skip
    inputs |= {"image": noise(1, 4, 8, 8)} if "Img" in kind else {"height": 8, "width": 8}
    return pipe, lambda **more: pipe(**inputs | more)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        ("DDIM", "00110"),
        ("PNDM", "00000000000110"),  # its first steps take many calls
        ("HeunDiscrete", "000011110"),
        ("KDPM2AncestralDiscrete", "000011110"),  # its timesteps fall and rise
    ],
)
def test_steps_are_the_pipelines_own(scheduler, expected):
    pipe, generate = unet_pipeline(scheduler)
    sparse = sparse_model_calls(pipe.unet)
    with enable_diffusers(pipe, {"dense_steps": "40%", "dense_last_steps": 1}):
        generate(), generate()
    assert "".join(map(str, sparse)) == 2 * expected


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("scheduler", ["DDIM", "EulerDiscrete"])
def test_an_interrupted_run_and_then_one_from_a_picture(scheduler):
    pipe, generate = unet_pipeline(scheduler, "StableDiffusionImg2ImgPipeline")
    sparse = sparse_model_calls(pipe.unet)

    def interrupt(*_):
        raise KeyboardInterrupt

    with enable_diffusers(pipe, {"dense_steps": 1, "dense_last_steps": 1}):
        with pytest.raises(KeyboardInterrupt):
            generate(strength=1.0, callback_on_step_end=interrupt)
        generate(strength=0.8)
    assert sparse == [0, 0, 1, 1, 0]


@pytest.fixture
def bare_pipeline(monkeypatch):
    """A tiny Wan, and a pipeline that has only that model and a progress bar."""
    tiny, pipe = tiny_models.wan(), diffusers.DiffusionPipeline()
    monkeypatch.setattr(type(pipe), "components", {"transformer": tiny.model})
    pipe.set_progress_bar_config(disable=True)
    return tiny, pipe


def test_a_bar_over_timesteps_that_are_equal_in_bf16(bare_pipeline):
    tiny, pipe = bare_pipeline
    sparse = sparse_model_calls(tiny.model)
    with enable_diffusers(pipe, {"dense_steps": 1}):
        for timestep in pipe.progress_bar(torch.tensor([1000.0, 999, 900], device=DEVICE)):
            run(tiny, timestep=timestep.bfloat16().expand(2))
    assert sparse == [0, 1, 1]


def test_a_bar_over_the_steps_of_several_tiles(bare_pipeline):
    tiny, pipe = bare_pipeline
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    sparse, setting = sparse_model_calls(tiny.model), {"dense_steps": 0.25, "dense_last_steps": 1}
    with enable_diffusers(pipe, setting), pipe.progress_bar(total=8) as bar:
        for _ in range(2):
            pipe.scheduler.set_timesteps(4, DEVICE)
            for timestep in pipe.scheduler.timesteps:
                run(tiny, timestep=timestep.expand(2)), bar.update()
    assert sparse == 2 * [0, 1, 1, 0]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_pipelines_length_wins_over_the_settings():
    pipe, generate = unet_pipeline("DDIM")
    sparse = sparse_model_calls(pipe.unet)
    with enable_diffusers(pipe, {"dense_last_steps": 1, "num_steps": 2}):
        generate()
    assert sparse == [1, 1, 1, 1, 0]


def test_a_run_longer_than_it_was_said_to_be_warns():
    tiny = tiny_models.wan()
    with enable_diffusers(tiny.model, {"dense_last_steps": 1, "num_steps": 2}) as handle:
        for timestep in (900, 700, 500, 300):
            run(tiny, timestep=tiny_models.times(timestep, timestep))
        with pytest.warns(FallbackWarning, match="run of 4 steps was taken for one of 2"):
            handle.reset()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_second_pipeline_with_the_same_model():
    (pipe, _), (other, generate) = unet_pipeline("DDIM"), unet_pipeline("DDIM")
    with enable_diffusers(pipe, {"dense_steps": 0.4}) as handle:
        with pytest.raises(ArgumentError, match=r"^pipeline must be"):
            handle.follow(other)
        other.unet = pipe.unet
        for mistake in (generate, lambda: enable_diffusers(other)):
            with pytest.raises(ArgumentError, match=r"follow\(pipeline\)"):
                mistake()
        sparse = sparse_model_calls(pipe.unet)
        handle.follow(other)
        generate()
    assert sparse == [0, 0, 1, 1, 1] and "progress_bar" not in vars(other)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_model_that_is_put_in_later_warns():
    pipe, generate = unet_pipeline("DDIM")
    with enable_diffusers(pipe):
        pipe.unet = copy.deepcopy(pipe.unet)
        with pytest.warns(FallbackWarning, match="put in after enable_diffusers"):
            generate(num_inference_steps=1)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_each_run_without_sol_says_why(is_compiled):
    pipe, generate = unet_pipeline("DDIM")
    if is_compiled:
        pipe.unet.compile_repeated_blocks(backend="eager", fullgraph=True)
    with enable_diffusers(pipe, {"dense_steps": 3}):
        for _ in range(2):
            with pytest.warns(FallbackWarning, match="was sparse: dense_steps.* had 3 steps"):
                generate(num_inference_steps=3)
            generate(num_inference_steps=4)


def test_rising_time_in_a_model_outside_the_table_warns(monkeypatch):
    monkeypatch.setattr(models, "MODELS", {})
    tiny = tiny_models.minimax_h3()
    with pytest.warns(FallbackWarning, match="not in the table"):
        handle = enable_diffusers(tiny.model, {"dense_steps": 1})
    run(tiny)
    with pytest.warns(FallbackWarning, match="direction of the model's time"):
        run(tiny, timestep=tiny.arguments["timestep"] + 0.1)
    with pytest.warns(FallbackWarning, match="no call of this run was sparse"):
        handle.undo()
    assert not tiny.model._forward_pre_hooks


@pytest.mark.slow
def test_a_program_that_never_undoes_is_told_at_its_end():
    program = (
        "import torch; from support import tiny_models as t\n"
        "from torchattn_ops.integrations import enable_diffusers\n"
        "tiny = t.wan(); enable_diffusers(tiny.model, {'dense_layers': '0-1'})\n"
        "with torch.no_grad(): t.run(tiny)"
    )
    done = run_python("-c", program)
    assert "no call of this run was sparse: a dense layer (2)" in done.stderr


@pytest.mark.parametrize("setting", [{"dense_layers": [0, 2]}, {"keep": {"2-5": 0.5}}], ids=str)
def test_a_layer_that_the_model_lacks_warns(setting):
    with pytest.warns(FallbackWarning, match="has layer 2, but .* numbered 0 to 1"):
        enable_diffusers(tiny_models.wan().model, setting).undo()


def test_a_share_needs_the_length_of_the_run():
    tiny = tiny_models.wan()
    sparse = sparse_model_calls(tiny.model)
    with enable_diffusers(tiny.model, {"dense_steps": 0.5}) as handle:
        with pytest.raises(ArgumentError, match=r"handle.reset\(num_steps\)"):
            run(tiny)
        handle.reset(3)
        for timestep in 2 * [900, 600, 300]:
            run(tiny, timestep=tiny_models.times(timestep, timestep))
    assert sparse == 2 * [0, 0, 1]


def test_the_handle_prints_its_calls():
    tiny = tiny_models.ltx_2()
    with enable_diffusers(tiny.model, {"dense_steps": 1, "dense_layers": [-1]}) as handle:
        run(tiny), run(tiny, timestep=tiny_models.times(1, 1))
    assert str(handle).splitlines() == [
        "calls  route  why",
        "    1  sol",
        "    4  sage   not the main stream",
        "    2  sage   a dense layer",
        "    1  sage   dense_steps",
        "   16  host   cross-attention",
    ]


def cache(config):
    return lambda model: model.enable_cache(config), lambda model: model.disable_cache()


def offload(model):
    import accelerate

    accelerate.cpu_offload(model, DEVICE)


def stop_offload(model):
    import accelerate

    accelerate.hooks.remove_hook_from_submodules(model)


def lora(model):
    peft = pytest.importorskip("peft")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"]), "mine")


NOW = [0]  # the timestep that the caches see
SKIP = {"spatial_attention_block_skip_range": 2, "current_timestep_callback": lambda: NOW[0]}
FEATURES = {
    "PAB": cache(diffusers.PyramidAttentionBroadcastConfig(**SKIP)),
    "FasterCache": cache(
        diffusers.FasterCacheConfig(
            **SKIP, is_guidance_distilled=True, attention_weight_callback=lambda _: 0.5
        )
    ),
    "TaylorSeer": cache(diffusers.TaylorSeerCacheConfig(disable_cache_before_step=1)),
    "offload": (offload, stop_offload),
    "LoRA": (lora, lambda model: model.delete_adapters("mine")),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_other_features_start_and_end_in_any_order(feature):
    start, stop = FEATURES[feature]
    for first, last in itertools.product(["ours", "theirs"], repeat=2):
        tiny = tiny_models.flux()

        def sol_calls(tiny=tiny):
            torchattn_ops.reset_call_counts()
            with tiny.model.cache_context("cond"):
                return run(tiny), ops_run()["sol"]

        exact, _ = sol_calls()
        if first == "theirs":
            start(tiny.model)
        handle = enable_diffusers(tiny.model, sol={})
        if first == "ours":
            start(tiny.model)
        NOW[0] = 999
        assert sol_calls()[1] == 2
        NOW[0] = 500
        cached = min(sol_calls()[1] for _ in range(3))
        assert (cached < 2) == (feature not in ("offload", "LoRA"))
        if last == "ours":
            stop(tiny.model)
            assert sol_calls()[1] == 2
        handle.undo()
        if last == "theirs":
            stop(tiny.model)
        out, count = sol_calls()
        assert torch.equal(out, exact) and count == 0


def test_a_saved_or_copied_model_is_a_plain_one():
    tiny, file = tiny_models.flux(), io.BytesIO()
    exact = run(tiny)
    with enable_diffusers(tiny.model, {"dense_layers": [0]}):
        torch.save(tiny.model, file)
        assert b"torchattn_ops" not in file.getvalue()
        file.seek(0)
        for other in (torch.load(file, weights_only=False), copy.deepcopy(tiny.model)):
            assert torch.equal(run(tiny._replace(model=other)), exact)
            with enable_diffusers(other, sol={}):
                run(tiny._replace(model=other))
        run(tiny)
    assert ops_run() == {"sol": 5, "sage": 1}


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_saved_pipeline_is_a_plain_one():
    pipe, _ = unet_pipeline("DDIM")
    with enable_diffusers(pipe, sol={}):
        saved = pickle.dumps(pipe)
    assert b"torchattn_ops" not in saved
    assert len(pickle.loads(saved).progress_bar(total=3)) == 3
