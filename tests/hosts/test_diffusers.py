import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, randn
from support.hosts import ops_run
from torch._dynamo.testing import CompileCounterWithBackend

import torchattn_ops
from torchattn_ops import ArgumentError, BackendError, FallbackWarning
from torchattn_ops.integrations import enable_diffusers
from torchattn_ops.integrations.diffusers import models
from torchattn_ops.reference import relative_error
from torchattn_ops.schedule import SolAttention
from torchattn_ops.sdpa import native_sdpa

diffusers = pytest.importorskip("diffusers")

SCHEDULE = {"tau": 1.0, "dense_steps": 2, "dense_layers": [0]}
GRID = (5, 8, 8)
TIMESTEPS = (999, 750, 500, 250)


pytestmark = pytest.mark.usefixtures("quiet_inference")


def make_wan():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=32, in_channels=4, out_channels=4, text_dim=16,
        freq_dim=16, ffn_dim=32, num_layers=3, rope_max_seq_len=32,
    )  # fmt: skip
    return model.to(DEVICE).eval()


@pytest.fixture
def wan():
    return make_wan()


def noise(*shape):
    return randn(*shape, dtype=torch.float32)


@pytest.fixture
def inputs():
    # The text is as long as the video, so that lengths alone do not tell cross-attention apart.
    return noise(1, 4, 5, 16, 16), noise(1, 320, 16)


def forward(model, inputs, timestep=999):
    return model(inputs[0], torch.tensor([timestep], device=DEVICE), inputs[1]).sample


def by_hand(monkeypatch, model, inputs, attention):
    """Each step's output, with Wan's own dispatch replaced and the steps and layers spelt out."""
    with monkeypatch.context() as patch:
        module = diffusers.models.transformers.transformer_wan
        dispatch = module.dispatch_attention_fn
        calls = iter(range(10**6))

        def attend(q, k, v, **kwargs):
            position, is_cross = divmod(next(calls), 2)
            step, layer = divmod(position, 3)
            if is_cross:
                return dispatch(q, k, v, **kwargs)
            return attention(q, k, v, step=step, layer=layer, grid=GRID)

        patch.setattr(module, "dispatch_attention_fn", attend)
        outputs = [forward(model, inputs, timestep) for timestep in TIMESTEPS]
    torchattn_ops.reset_call_counts()
    return outputs


def is_plain(model):
    attention, names = model.blocks[0].attn1, {"__call__", "__getstate__", "_rocmattn_site"}
    changed = names & {*vars(type(attention)), *vars(attention), *vars(model)}
    return not changed and not model._forward_pre_hooks


def test_sage_serves_self_attention_until_the_undo(wan, inputs):
    exact = forward(wan, inputs)
    with enable_diffusers(wan) as handle:
        assert 0 < relative_error(forward(wan, inputs), exact) < 0.005
        assert ops_run() == {"sage": 3}
    handle.undo()
    assert torch.equal(forward(wan, inputs), exact)
    assert ops_run() == {"sage": 3}
    assert is_plain(wan)


@pytest.mark.parametrize("reorder", ["none", "morton3d"])
def test_steps_are_followed_through_guidance_and_repeated_runs(monkeypatch, wan, inputs, reorder):
    attention = SolAttention(**SCHEDULE, reorder=reorder)
    expected = by_hand(monkeypatch, wan, inputs, attention)
    with enable_diffusers(wan, attention) as handle:
        assert handle.layers == ["blocks.0", "blocks.1", "blocks.2"]
        for _run in range(2):
            for step, timestep in enumerate(TIMESTEPS):
                for _branch in range(2):
                    assert torch.equal(forward(wan, inputs, timestep), expected[step])
                    assert handle.step == step
    assert ops_run() == {"sol": 4 * 4, "sage": 4 * 8}


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wrapped", "in place", "each block", "before enabling"])
def test_wan_compiles_with_fullgraph_under_the_schedule(monkeypatch, wan, inputs, how):
    attention = SolAttention(**SCHEDULE, reorder="morton3d")
    expected = by_hand(monkeypatch, wan, inputs, attention)
    exact = forward(wan, inputs)
    counter = CompileCounterWithBackend("aot_eager" if how == "wrapped" else "eager")
    options = {"backend": counter, "fullgraph": True}
    if how == "in place":
        wan.compile(**options)
    elif how == "each block":
        wan.compile_repeated_blocks(**options)
    else:
        wan = torch.compile(wan, **options)
    if how == "before enabling":
        assert torch.equal(forward(wan, inputs), exact)
        counter.frame_count = 0
    with enable_diffusers(wan, attention):
        for step, timestep in 2 * list(enumerate(TIMESTEPS)):
            assert torch.equal(forward(wan, inputs, timestep), expected[step])
    # A dense and a scheduled block; or the model and, in some versions of torch, its hook.
    assert 1 <= counter.frame_count <= 2
    assert ops_run() == {"sol": 2 * 4, "sage": 2 * 8}
    if how == "before enabling":
        assert torch.equal(forward(wan, inputs), exact)


@pytest.mark.parametrize("experts", [1, 2])
def test_a_pipeline_starts_each_run_at_step_zero(wan, inputs, experts):
    pipe = diffusers.WanPipeline(
        tokenizer=None, text_encoder=None, vae=None, transformer=wan,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        **({"transformer_2": make_wan(), "boundary_ratio": 0.6} if experts == 2 else {}),
    )  # fmt: skip
    pipe.set_progress_bar_config(disable=True)

    def run(**kwargs):
        return pipe(
            latents=inputs[0], prompt_embeds=inputs[1], negative_prompt_embeds=-inputs[1],
            height=128, width=128, num_frames=17, num_inference_steps=5, output_type="latent",
            **kwargs,
        ).frames  # fmt: skip

    with enable_diffusers(pipe, SCHEDULE) as handle:
        first = run()
        assert ops_run() == {"sol": 2 * 6, "sage": 2 * 9}
        forward(wan, inputs, 2000), forward(wan, inputs, 1500)  # a run that is cut short
        pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        with pytest.warns(FallbackWarning, match="had 2 steps"):
            assert torch.equal(run(), first)
        assert handle.step == 4
    assert "progress_bar" not in vars(pipe)


def test_joint_attention_in_flux_is_scheduled_across_both_block_lists():
    flux = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=2, num_single_layers=2, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=8, pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    ).to(DEVICE).eval()  # fmt: skip
    arguments = (noise(1, 300, 4), noise(1, 20, 8), noise(1, 8), noise(1), noise(300, 3))
    exact = flux(*arguments, noise(20, 3) * 0).sample
    setting = {"dense_layers": [2], "sink_start": 0, "sink_tokens": 320, "precision": "full"}
    with enable_diffusers(flux, setting) as handle:
        assert relative_error(flux(*arguments, noise(20, 3) * 0).sample, exact) < 0.001
    assert handle.layers[2] == "single_transformer_blocks.0"
    assert ops_run() == {"sol": 3, "sage": 1}


def test_a_unet_with_classic_processors_and_a_mask():
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32,), layers_per_block=1, cross_attention_dim=8, attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D",), up_block_types=("CrossAttnUpBlock2D",),
    ).to(DEVICE).eval()  # fmt: skip
    arguments = (noise(1, 4, 8, 8), 999, noise(1, 64, 8))
    mask = (torch.arange(64, device=DEVICE) < 20)[None].float()
    exact, masked = unet(*arguments).sample, unet(*arguments, attention_mask=mask).sample
    with enable_diffusers(unet, {"dense_steps": 1}):
        out = unet(*arguments, attention_mask=mask).sample
        assert relative_error(out, masked) < relative_error(exact, masked) / 5
        assert ops_run() == {"sage": 4}
        out = unet(arguments[0], 500, arguments[2], attention_mask=mask).sample
        assert ops_run() == {"sage": 4, "sol": 4}
    masked = unet(arguments[0], 500, arguments[2], attention_mask=mask).sample
    assert relative_error(out, masked) < relative_error(exact, masked) / 5


def test_cross_attention_without_a_flag_stays_exact(wan, inputs):
    for block in wan.blocks:
        block.attn2.is_cross_attention = False
    with enable_diffusers(wan, {}):
        forward(wan, inputs)
    assert ops_run() == {"sol": 3}


def test_other_models_threads_and_calls_are_untouched(wan, inputs):
    other, x = make_wan(), noise(1, 2, 200, 16)
    exact, results = forward(other, inputs), []

    def in_another_thread(*_):
        thread = threading.Thread(
            target=lambda: results.append(F.scaled_dot_product_attention(x, x, x))
        )
        thread.start()
        thread.join()

    def interrupt(*_):
        raise KeyboardInterrupt

    wan.blocks[0].attn1.to_q.register_forward_hook(in_another_thread)
    with enable_diffusers(wan):
        assert torch.equal(forward(other, inputs), exact)
        forward(wan, inputs)
        wan.blocks[1].attn1.to_q.register_forward_hook(interrupt)
        with pytest.raises(KeyboardInterrupt):
            wan.blocks[1].attn1(noise(1, 3, 64))
        results.append(F.scaled_dot_product_attention(query=x, key=x, value=x))
    assert [torch.equal(out, native_sdpa(x, x, x)) for out in results] == [True, True]
    assert ops_run() == {"sage": 3}


def test_handles_end_in_any_order(wan, inputs):
    other = make_wan()
    first, second = enable_diffusers(wan), enable_diffusers(other, {})
    forward(wan, inputs)
    first.undo()
    forward(wan, inputs), forward(other, inputs)
    second.undo()
    assert ops_run() == {"sage": 3, "sol": 3}


def test_together_with_patch_sdpa(wan, inputs):
    with torchattn_ops.patch_sdpa(min_tokens=0), enable_diffusers(wan, {}):
        forward(wan, inputs)
    assert ops_run() == {"sol": 3, "sage": 3}
    with enable_diffusers(wan, {}), torchattn_ops.patch_sdpa(min_tokens=0):
        forward(wan, inputs)
    assert ops_run() == {"sol": 6, "sage": 6}


def test_another_librarys_sdpa_in_our_place_is_noticed(wan, inputs, monkeypatch):
    with enable_diffusers(wan), monkeypatch.context() as theirs:
        theirs.setattr(F, "scaled_dot_product_attention", native_sdpa)
        with pytest.warns(FallbackWarning, match="runs without torchattn_ops"):
            forward(wan, inputs)
    assert not ops_run()


@pytest.mark.parametrize("options", [{"scale": 0.9}, {"is_causal": True}], ids=str)
@pytest.mark.parametrize("sol", [False, {"tau": 0.0, "sink_tokens": 320}], ids=["sage", "sol"])
def test_a_processors_own_options_reach_the_op(monkeypatch, wan, inputs, options, sol):
    module = diffusers.models.transformers.transformer_wan
    dispatch, usual = module.dispatch_attention_fn, forward(wan, inputs)
    monkeypatch.setattr(
        module, "dispatch_attention_fn", lambda *a, **k: dispatch(*a, **k | options)
    )
    exact = forward(wan, inputs)
    with warnings.catch_warnings(), enable_diffusers(wan, sol, precision="full", backend="torch"):
        warnings.simplefilter("ignore", FallbackWarning)  # Sol runs a causal call dense
        assert relative_error(forward(wan, inputs), exact) < relative_error(usual, exact) / 100
    op = "sol" if sol and "scale" in options else "sage"
    assert torchattn_ops.call_counts() == {(op, "torch"): 3}


def test_a_named_backend_reaches_the_op(wan, inputs):
    with enable_diffusers(wan, backend="aiter"), pytest.raises(BackendError, match="aiter"):
        forward(wan, inputs)


def test_a_chosen_attention_backend_is_set_aside_and_restored(wan, inputs):
    wan.set_attention_backend("flex")
    with enable_diffusers(wan):
        assert wan.blocks[0].attn1.processor._attention_backend is None
    assert wan.blocks[0].attn1.processor._attention_backend == "flex"


def test_training_is_left_to_torch_with_a_warning(wan, inputs):
    with enable_diffusers(wan), torch.enable_grad(), pytest.warns(FallbackWarning, match="grad"):
        forward(wan, inputs).sum().backward()
    assert wan.blocks[0].attn1.to_q.weight.grad.abs().sum() > 0
    assert not ops_run()


def test_bad_arguments_change_nothing(wan, monkeypatch):
    with pytest.raises(ArgumentError, match="target must be a diffusers pipeline"):
        enable_diffusers(torch.nn.Linear(2, 2))
    with pytest.raises(ArgumentError, match="precision"):
        enable_diffusers(wan, precision="int4")
    with pytest.raises(ArgumentError, match="list of blocks"):
        enable_diffusers(wan.blocks[0], {})
    with enable_diffusers(wan), pytest.raises(ArgumentError, match="already enabled"):
        enable_diffusers(wan, {})
    monkeypatch.setattr(models, "MODELS", {})
    wan.register_to_config(patch_size=2)
    with pytest.raises(ArgumentError, match="reorder='none'"):
        enable_diffusers(wan, {"reorder": "morton3d"})
    assert is_plain(wan)


def test_the_last_steps_and_layers_are_counted_from_the_model_and_the_run(
    wan, inputs, monkeypatch, sol_calls
):
    setting = {"dense_last_steps": 1, "dense_layers": [-1], "keep": {"0": 0.5, "-2": 0.3}}
    pipeline = diffusers.DiffusionPipeline()
    monkeypatch.setattr(type(pipeline), "components", {"transformer": wan})
    pipeline.set_progress_bar_config(disable=True)
    with enable_diffusers(pipeline, sol=setting):
        for steps in (4, 2):
            with pipeline.progress_bar(total=steps):
                for timestep in TIMESTEPS[:steps]:
                    forward(wan, inputs, timestep)
    assert [call.keep for call in sol_calls] == [0.5, 0.3] * (3 + 1)
    assert ops_run() == {"sol": 8, "sage": 10}
