"""Which calls `enable_diffusers` and the ComfyUI node take, and what `sol=True` means."""

import copy
import gc
import types
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_close, qkv
from support.hosts import ops_run
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import torchattn_ops
from torchattn_ops import ArgumentError, FallbackWarning, SolAttention
from torchattn_ops.core.target import target_of
from torchattn_ops.integrations import enable_diffusers, gain
from torchattn_ops.integrations.comfyui.models import Model
from torchattn_ops.integrations.comfyui.override import OVERRIDE, Patch
from torchattn_ops.integrations.diffusers import modules
from torchattn_ops.reference import relative_error
from torchattn_ops.sdpa import speed

diffusers = pytest.importorskip("diffusers")
from support import tiny_models  # noqa: E402

pytestmark = pytest.mark.usefixtures("quiet_inference")
SHORT = "the call is too short to gain; min_tokens=0 replaces every call"


@pytest.fixture
def gpu(triton_backend, monkeypatch):
    """A GPU, real or assumed. Call it with the tokens from which each kind of call gains there."""

    def gains_from(**tokens):
        rows = {kind: speed.Gain(n, n, 0, head_dims=(16,)) for kind, n in tokens.items()}
        monkeypatch.setitem(speed.GAINS, target_of(DEVICE).family, rows)

    monkeypatch.setattr(gain, "_is_on_cpu", lambda call: False)
    return gains_from


def steps(tiny, *times):
    """The last output of a run with these timesteps."""
    for time in times:
        out = tiny.model(**tiny.arguments | {"timestep": tiny_models.times(time, time)})[0]
    return out


@pytest.mark.parametrize("sol", [False, True, {"tau": 1}])
def test_a_call_that_would_not_gain_is_left_alone_and_reported(gpu, sol):
    gpu(fp32=321, sol=321, content=321)
    tiny = tiny_models.wan()
    plain = steps(tiny, 500.0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", FallbackWarning)
        with enable_diffusers(tiny.model, sol) as handle:
            assert torch.equal(steps(tiny, 900.0, 500.0), plain)
    assert not ops_run() and handle.calls == {("host", SHORT): 4}
    assert [SHORT in str(each.message) for each in caught] == [True] * bool(sol)


def test_a_call_that_is_left_alone_is_decided_once(gpu, monkeypatch):
    gpu(fp32=321)
    asked, rule = [], gain.expected_gain
    monkeypatch.setattr(gain, "expected_gain", lambda *args: asked.append(1) or rule(*args))
    tiny = tiny_models.wan()
    with enable_diffusers(tiny.model):
        steps(tiny, 900.0)
        count = len(asked)
        steps(tiny, 500.0)
        assert len(asked) == count > 0 and not ops_run()
        with sdpa_kernel(SDPBackend.MATH):  # but not across torch's choice of a kernel
            steps(tiny, 400.0)
    assert ops_run() == {"sage": 4}


def test_a_model_that_gains_nothing_is_not_asked_again_until_its_inputs_change(gpu, monkeypatch):
    gpu(fp32=321)
    asked = []
    monkeypatch.setattr(modules, "outline", lambda *args: asked.append(1) or gain.outline(*args))
    tiny = tiny_models.wan()
    with enable_diffusers(tiny.model) as handle:
        steps(tiny, 900.0, 800.0, 700.0)
        assert len(asked) == 4 and handle.calls == {("host", SHORT): 6}
        tiny.arguments["hidden_states"] = tiny_models.noise(2, 4, 6, 16, 16)
        steps(tiny, 600.0, 500.0)
    assert ops_run() == {"sage": 4}


def test_a_step_that_a_cache_cuts_short_does_not_hide_the_calls_that_gain(gpu):
    gpu(fp32=320)
    tiny = tiny_models.hunyuan_video()  # its text refiner's attention is short
    lists = tiny.model.transformer_blocks, tiny.model.single_transformer_blocks
    with enable_diffusers(tiny.model):
        tiny.model.transformer_blocks = tiny.model.single_transformer_blocks = torch.nn.ModuleList()
        steps(tiny, 900.0)
        tiny.model.transformer_blocks, tiny.model.single_transformer_blocks = lists
        steps(tiny, 800.0)
    assert ops_run() == {"sage": tiny.sparse}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("thresholds", "ops"),
    [
        ({"fp32": 320, "sol": 320}, {"sage": 2, "sol": 2}),
        ({"fp32": 320, "sol": 321}, {"sage": 4}),
        ({"fp32": 321, "sol": 320}, {"sol": 2}),
    ],
)
def test_dense_and_sparse_steps_each_follow_their_own_gain(gpu, thresholds, ops, compiled):
    gpu(**thresholds)
    tiny = tiny_models.wan()
    plain = steps(tiny, 500.0)
    if compiled:
        tiny.model.compile(backend="eager", fullgraph=True)
    warnings.filterwarnings("ignore", "Sol was asked for")
    with enable_diffusers(tiny.model, {"keep": 1, "dense_steps": 1}):
        assert relative_error(steps(tiny, 900.0, 500.0), plain) < 0.02
    assert ops_run() == ops


@pytest.mark.parametrize(("min_tokens", "count"), [(0, 2), (320, 2), (321, 0)])
def test_min_tokens_replaces_the_rule(gpu, min_tokens, count):
    gpu(fp32=1000 if count else 1)
    tiny = tiny_models.wan()
    with enable_diffusers(tiny.model, min_tokens=min_tokens) as handle:
        steps(tiny, 500.0)
    assert ops_run().total() == count and ("shorter than min_tokens" in repr(handle)) == (not count)


@pytest.mark.parametrize(
    "mistake",
    [{"min_tokens": -1}, {"min_tokens": 1.5}, {"sol": 0}, {"sol": 20}, {"sol": None}, {"sol": [1]}],
)
def test_a_mistake_is_named_and_changes_nothing(mistake):
    model = tiny_models.wan().model
    with pytest.raises(ArgumentError, match=f"^{next(iter(mistake))} must be"):
        enable_diffusers(model, **mistake)
    enable_diffusers(model).undo()


@pytest.mark.parametrize(
    ("method", "thresholds", "ops"),
    [
        ("sol", {"fp32": 320, "sol": 320}, {"sol": 2}),
        ("sol", {"fp32": 320, "sol": 321}, {"sage": 2}),
        ("sol", {"fp32": 321, "sol": 321}, {}),
        ("sage", {"fp32": 321, "sol": 320}, {}),
    ],
)
def test_the_comfyui_node_follows_the_same_rule(gpu, method, thresholds, ops):
    gpu(**thresholds)
    model = Model(types.SimpleNamespace(blocks=[0, 1]))
    patch, options = Patch(model=model, setting=SolAttention(method=method), min_tokens=None), {}
    patch.put_on_top(options)
    tensors = [tiny_models.noise(1, 320, 32) for _ in range(3)]
    for _ in range(2):
        out = options[OVERRIDE](lambda *_, **__: None, *tensors, 2, transformer_options=options)
        assert (out is None) == (not ops)
    assert ops_run() == ops and (ops or patch.tally.calls == {("host", SHORT): 2})


@pytest.mark.parametrize(("sol", "keep"), [(True, 0.2), (0.5, 0.5), (1, 1.0)])
@pytest.mark.parametrize(("length", "dense"), [(None, 1), (10, 2)])
def test_the_recommended_setting(sol_calls, sol, keep, length, dense):
    tiny = tiny_models.wan()
    with enable_diffusers(tiny.model, sol) as handle:
        handle.reset(length)
        steps(tiny, 900.0, 800.0, 700.0)
    assert handle.calls == {("sage", "dense_steps"): 2 * dense, ("sol", ""): 2 * (3 - dense)}
    assert {(call.grouping, call.keep) for call in sol_calls} == {("content", keep)}


def test_an_explicit_setting_takes_nothing_from_the_recommended_one(sol_calls):
    tiny = tiny_models.wan()
    with enable_diffusers(tiny.model, {}):
        steps(tiny, 900.0)
    assert [(call.grouping, call.keep, call.tau) for call in sol_calls] == [
        ("position", None, 1)
    ] * 2


def test_the_recommended_setting_serves_a_model_without_a_timestep():
    class Timeless(diffusers.WanTransformer3DModel):
        def forward(self, hidden_states, encoder_hidden_states):
            time = tiny_models.times(5e2, 5e2)
            return super().forward(hidden_states, time, encoder_hidden_states)

    model, arguments = Timeless(**tiny_models.WAN).to(DEVICE), tiny_models.wan().arguments
    with pytest.warns(FallbackWarning, match="no step is dense"):
        handle = enable_diffusers(model, True)
    with handle:
        model(arguments["hidden_states"], arguments["encoder_hidden_states"])
    assert ops_run() == {"sol": 2}


class Unfused(TorchDispatchMode):
    """Counts the calls of torch's math kernel, which holds every logit."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten._safe_softmax.default
        return func(*args, **kwargs or {})


def controlnet_pipeline():
    transformers = pytest.importorskip("transformers")
    unet = tiny_models.sdxl().model
    text = transformers.CLIPTextConfig(
        vocab_size=8, hidden_size=16, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=1, bos_token_id=0, eos_token_id=1,
    )  # fmt: skip
    pipe = diffusers.StableDiffusionControlNetPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(32,)).eval(),
        text_encoder=transformers.CLIPTextModel(text).eval(),
        tokenizer=None,
        unet=unet,
        controlnet=diffusers.ControlNetModel.from_unet(
            unet, conditioning_embedding_out_channels=(8,)
        ).eval(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(DEVICE)


def generate(pipe):
    prompt = pipe.text_encoder(torch.arange(7, device=DEVICE)[None])[0]
    return pipe(
        prompt_embeds=prompt, image=torch.ones(1, 3, 16, 16), num_inference_steps=2,
        guidance_scale=1, generator=torch.Generator().manual_seed(0), output_type="pt",
    )[0]  # fmt: skip


@pytest.mark.parametrize("min_tokens", [None, 10**6])
def test_no_attention_of_a_pipeline_is_left_to_the_math_kernel(min_tokens):
    pipe = controlnet_pipeline()
    with sdpa_kernel(SDPBackend.MATH):
        with Unfused() as before:
            plain = generate(pipe)
        with enable_diffusers(pipe, min_tokens=min_tokens) as handle, Unfused() as after:
            out = generate(pipe)
            assert after.count == 0 and ops_run() == {"sage": before.count}
            F.scaled_dot_product_attention(*qkv(1, 1, 8, 8))  # not the pipeline's
            assert after.count == 1
    assert relative_error(out, plain) < (0.02 if min_tokens is None else 1e-4)
    parts = {why.split(";")[0] for _, why in handle.calls}
    assert parts >= {"vae", "text_encoder", "controlnet", "cross-attention"}


def test_with_a_fused_kernel_only_the_denoisers_and_controlnets_self_attention_is_taken():
    pipe = controlnet_pipeline()
    with enable_diffusers(pipe) as handle:
        generate(pipe)
    assert handle.calls == {("sage", ""): 2 * 8, ("sage", "controlnet"): 2 * 4}


def test_a_part_that_is_put_in_later_is_served_and_the_old_one_is_freed():
    pipe, other = controlnet_pipeline(), controlnet_pipeline()
    with sdpa_kernel(SDPBackend.MATH), enable_diffusers(pipe, True) as handle:
        generate(pipe)
        old = [weakref.ref(x) for x in (*pipe.vae.parameters(), *pipe.controlnet.parameters())]
        pipe.vae, pipe.controlnet = other.vae, other.controlnet
        with Unfused() as unfused:
            generate(pipe)  # and the calls between two runs are not taken for a run without Sol
        gc.collect()
        assert unfused.count == 0 and not any(each() is not None for each in old)
    assert handle.calls["sol", ""] == 2 * 8


@pytest.mark.parametrize("min_tokens", [0, 10**6])
def test_a_call_that_is_left_alone_keeps_the_users_attention_backend(min_tokens):
    tiny = tiny_models.wan()
    plain = steps(tiny, 500.0)
    for block in tiny.model.blocks:
        block.attn1.set_attention_backend("_native_math")
    with enable_diffusers(tiny.model, min_tokens=min_tokens), Unfused() as unfused:
        assert relative_error(steps(tiny, 500.0), plain) < (1e-5 if min_tokens else 0.02)
    assert (unfused.count, ops_run().total()) == ((2, 0) if min_tokens else (0, 2))


VAES = {
    "AutoencoderKLWan": {"base_dim": 8, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1},
    "AutoencoderKLHunyuanVideo15": {
        "latent_channels": 16, "block_out_channels": (16,) * 5, "layers_per_block": 1,
    },
}  # fmt: skip


@pytest.mark.parametrize("name", VAES)
def test_a_vae_whose_attention_has_no_processor(name):
    vae = getattr(diffusers, name)(**VAES[name])
    model, latents = tiny_models.wan().model, tiny_models.noise(1, 16, 1, 4, 4)
    pipe = diffusers.WanPipeline(None, None, None, None, model)
    pipe.vae = vae.to(DEVICE)
    plain = vae.decode(latents).sample
    with sdpa_kernel(SDPBackend.MATH), enable_diffusers(pipe):
        assert relative_error(vae.decode(latents).sample, plain) < 1e-4
        copy.deepcopy(vae).decode(latents)  # a plain one
    assert ops_run() == {"sage": 1}


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_pipelines_can_share_their_other_parts(first_to_end):
    one = controlnet_pipeline()
    other = type(one).from_pipe(one, unet=tiny_models.sdxl().model)
    handles = [enable_diffusers(one), enable_diffusers(other)]
    own = enable_diffusers(one.controlnet)
    generate(one)
    assert own.calls == {("sage", ""): 2 * 4}
    own.undo(), handles.pop(first_to_end).undo()
    with handles[0] as handle, sdpa_kernel(SDPBackend.MATH):
        one.vae.decode(tiny_models.noise(1, 4, 4, 4))
    assert handle.calls["sage", f"vae; {gain.UNFUSED}"] == 1
    assert not any("rocmattn" in name for each in one.vae.modules() for name in vars(each))


def test_a_settings_exact_dense_attention_has_linear_memory_too():
    q, k, v = qkv(1, 2, 100, 16, dtype=torch.float32)
    dense = SolAttention(dense_backend="torch_sdpa").dense
    with sdpa_kernel(SDPBackend.MATH):
        out = dense(q, k, v, tensor_layout="HND")
        with torch.enable_grad():
            dense(q, k, v, tensor_layout="HND")
            dense(q.double(), k.double(), v.double())  # the ops do not take this
            dense(q.requires_grad_(), k, v, tensor_layout="HND").sum().backward()
    assert ops_run() == {"sage": 3, "sage_backward": 1}
    assert_close(out, torchattn_ops.reference.sage(q.detach(), k, v), "full")
