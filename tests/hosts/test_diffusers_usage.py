"""Models that are compiled, wrapped, adapted, shared by threads, or called in unusual ways."""

import threading
import warnings

import pytest
import torch
from support import DEVICE
from support.hosts import ops_run
from torch._dynamo.testing import CompileCounter

pytest.importorskip("diffusers")

from support import tiny_models
from support.tiny_models import noise, run

import torchattn_ops
from torchattn_ops import FallbackWarning
from torchattn_ops.integrations import enable_diffusers
from torchattn_ops.reference import relative_error

pytestmark = pytest.mark.usefixtures("quiet_inference")


def flux_prompt(length):
    ids = torch.zeros(length, 3, device=DEVICE)
    return {"encoder_hidden_states": noise(2, length, 16), "txt_ids": ids}


def h3_prompt(length):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny_models, "TEXT", length)
        return tiny_models.minimax_h3().arguments | {"encoder_hidden_states": noise(2, length, 16)}


@pytest.mark.parametrize(
    ("make", "prompt", "how"),
    [
        (tiny_models.flux, flux_prompt, "compile"),
        (tiny_models.minimax_h3, h3_prompt, "compile_repeated_blocks"),
    ],
)
def test_a_new_length_of_prompt_needs_no_new_graph(make, prompt, how):
    tiny, counter, graphs = make(), CompileCounter(), []
    prompts = [prompt(length) for length in (20, 35, 50, 90)]
    with enable_diffusers(tiny.model, sol={}):
        expected = [run(tiny, **each) for each in prompts]
        getattr(tiny.model, how)(backend=counter, fullgraph=True)
        for each, wanted in zip(prompts, expected, strict=True):
            assert torch.equal(run(tiny, **each), wanted)
            graphs.append(counter.frame_count)
    assert graphs[1] == graphs[3] and ops_run()["sol"] == 2 * 4 * tiny.sparse


def test_each_setting_of_a_layer_gets_its_own_allowance_of_graphs():
    tiny = tiny_models.wan()
    tiny.model.compile_repeated_blocks(backend="eager", fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        with enable_diffusers(tiny.model, {"keep": {"0": 0.5, "1": 0.2}}):
            run(tiny)
        assert torch._dynamo.config.recompile_limit == 1
    assert ops_run() == {"sol": 2}


def test_threads_have_their_own_text():
    tiny, other = tiny_models.flux(), threading.Thread(target=lambda: outs.append(short()))
    long, short = (
        torch.no_grad()(lambda given=flux_prompt(n): run(tiny, **given))  # noqa: B008
        for n in (200, 8)
    )

    def interleave(*_):
        if other.ident is None:
            other.start(), other.join()

    with enable_diffusers(tiny.model, sol={}):
        expected, outs = [short(), long()], []
        tiny.model.single_transformer_blocks[0].register_forward_pre_hook(interleave)
        outs.append(long())
    assert len(outs) == 2 and all(map(torch.equal, outs, expected))


class Wrapper(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, *args, **kwargs):
        return self.block(*args, **kwargs)


@pytest.mark.parametrize("wrap", [Wrapper, lambda block: torch.compile(block, backend="eager")])
def test_blocks_that_were_wrapped_before(wrap):
    tiny = tiny_models.wan()
    tiny.model.blocks = torch.nn.ModuleList(map(wrap, tiny.model.blocks))
    with enable_diffusers(tiny.model, sol={}):
        run(tiny)
    assert ops_run() == {"sol": 2}


def test_a_model_under_pefts_wrapper(sol_calls):
    peft, tiny = pytest.importorskip("peft"), tiny_models.flux()
    model = peft.get_peft_model(tiny.model, peft.LoraConfig(r=2, target_modules=["to_q"]))
    with enable_diffusers(model, sol={}):
        run(tiny._replace(model=model))
    assert [call.sink_tokens for call in sol_calls] == [tiny_models.TEXT] * 2


def test_a_direct_forward_is_dense_if_the_text_is_needed():
    tiny = tiny_models.flux()
    with enable_diffusers(tiny.model, sol={}):
        run(tiny)
        with pytest.warns(FallbackWarning, match="call the model, not its forward"):
            tiny.model.forward(**tiny.arguments | flux_prompt(9))
    assert ops_run() == {"sol": 2, "sage": 2}
    with enable_diffusers(tiny.model, {"exact_text": False}):
        tiny.model.forward(**tiny.arguments)
    assert ops_run() == {"sol": 4, "sage": 2}


def flux_adapter():
    from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor

    processor = FluxIPAdapterAttnProcessor(32, 16, num_tokens=(16,))
    return tiny_models.flux(), processor, {"ip_hidden_states": [noise(2, 16, 16)]}


def sd3_adapter():
    from diffusers.models.attention_processor import SD3IPAdapterJointAttnProcessor2_0

    processor = SD3IPAdapterJointAttnProcessor2_0(32, 16, 16, timesteps_emb_dim=8)
    return tiny_models.sd3(), processor, {"ip_hidden_states": noise(2, 64, 16), "temb": noise(2, 8)}


@pytest.mark.parametrize("make", [flux_adapter, sd3_adapter])
def test_an_ip_adapter_is_cross_attention(make):
    tiny, processor, picture = make()
    tiny.model.transformer_blocks[0].attn.set_processor(processor.to(DEVICE))
    with enable_diffusers(tiny.model, {"strict": True}) as handle:
        run(tiny, joint_attention_kwargs=picture)
    assert handle.calls == {("sol", ""): tiny.sparse, ("host", "cross-attention"): 1}


WITH_US = {
    "enable_diffusers": lambda model: enable_diffusers(model, {"keep": 1, "precision": "full"}),
    "patch_sdpa": lambda _: torchattn_ops.patch_sdpa(),
    "patch_sdpa at any length": lambda _: torchattn_ops.patch_sdpa(min_tokens=0, precision="full"),
    "probe": lambda _: torchattn_ops.probe(taus=[], keeps=[], progress=False),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("way", WITH_US)
def test_perturbed_attention_guidance_keeps_its_effect(way, is_compiled):
    from diffusers.hooks import LayerSkipConfig, apply_layer_skip

    tiny = tiny_models.sdxl()
    plain = run(tiny)
    skip = LayerSkipConfig(
        [0], "mid_block.attentions.0.transformer_blocks", skip_attention=False,
        skip_attention_scores=True, skip_ff=False,
    )  # fmt: skip
    apply_layer_skip(tiny.model, skip)
    expected = run(tiny)
    if is_compiled:
        torch.compiler.reset()
        tiny.model.compile_repeated_blocks(backend="eager", fullgraph=True)
    warnings.filterwarnings("ignore", ".*as perturbed attention guidance does")
    with WITH_US[way](tiny.model):
        assert relative_error(run(tiny), expected) < relative_error(plain, expected) / 20
    assert bool(ops_run()) == (way in ("enable_diffusers", "patch_sdpa at any length"))
