"""Which classes the table of diffusers models knows, and what it says of the others."""

import inspect
import re

import pytest
import torch
from support.hosts import ops_run

pytest.importorskip("diffusers")

import diffusers
from support import tiny_models
from support.tiny_models import LATENT, TEXT, Tiny, make, run, usual

from torchattn_ops import ArgumentError, FallbackWarning
from torchattn_ops.integrations import enable_diffusers, register_diffusers_model
from torchattn_ops.integrations.diffusers import models, reasons

pytestmark = pytest.mark.usefixtures("quiet_inference")

SOL = {"tau": 1.0}
REASONS = reasons.BYPASSES | reasons.WITHOUT_ROW


@pytest.fixture(autouse=True)
def nothing_registered(monkeypatch):
    monkeypatch.setattr(models, "registered", {})


def test_every_transformer_has_a_row_or_a_reason():
    classes = [getattr(diffusers.models, name) for name in dir(diffusers.models)]
    names = {
        kind.__name__
        for kind in classes
        if isinstance(kind, type) and kind.__module__.startswith("diffusers.models.transformers.")
    }
    assert "WanTransformer3DModel" in names and not models.MODELS.keys() & REASONS.keys()
    lacking = sorted(names - models.MODELS.keys() - REASONS.keys())
    assert not lacking, f"neither a row nor a reason: {', '.join(lacking)}"


# For the settings without which a class cannot be built.
NEEDED = {
    "in_channels": 32,
    "cross_attention_dim": 32,
    "rope_scaling": {"short_factor": [1.0], "long_factor": [1.0]},
}


@pytest.mark.parametrize("name", REASONS)
def test_the_user_is_told_the_reason(name):
    kind, config = getattr(diffusers.models, name), {}
    for key, parameter in inspect.signature(kind.__init__).parameters.items():
        if parameter.default is None and key in NEEDED:
            config[key] = NEEDED[key]
        elif key in ("num_layers", "num_visual_blocks"):
            config[key] = 1
    with torch.device("meta"):
        model = kind(**config)
    with pytest.raises((FallbackWarning, ArgumentError), match=re.escape(REASONS[name])):
        enable_diffusers(model, SOL).undo()


def test_sana_video_blames_its_linear_attention():
    model = make(
        "SanaVideoTransformer3DModel", **LATENT, num_cross_attention_heads=2, caption_channels=16,
        cross_attention_head_dim=16, cross_attention_dim=32, rope_max_seq_len=32,
    )  # fmt: skip
    tiny = Tiny(model, usual(4, 2, 8, 8))
    exact = run(tiny)
    with pytest.warns(FallbackWarning) as caught, enable_diffusers(model) as handle:
        assert torch.equal(run(tiny), exact)
    assert ["is linear" in str(each.message) for each in caught] == [True]
    assert "is linear" in str(handle) and "backend" not in str(handle)


def test_kandinskys_own_sparse_attention_keeps_its_backend():
    model = tiny_models.kandinsky_5(attention_type="nabla").model
    model.set_attention_backend("flex")
    try:
        with enable_diffusers(model):
            processor = model.visual_transformer_blocks[0].self_attention.processor
            assert processor._attention_backend == "flex"
    finally:
        model.set_attention_backend("native")  # it is also diffusers' default from now on


def copy_of_flux():
    """A tiny Flux of a class that has diffusers' code, but is not diffusers'."""
    tiny = tiny_models.flux()
    kind = type(tiny.model)
    members = {**vars(kind), "__module__": "vendored"}
    tiny.model.__class__ = type(kind.__name__, kind.__bases__, members)
    return tiny


def sinks(tiny, sol_calls):
    sol_calls.clear()
    with enable_diffusers(tiny.model, SOL):
        run(tiny)
    return {call.sink_tokens for call in sol_calls}


def test_a_foreign_class_is_not_taken_for_its_namesake(sol_calls):
    tiny = copy_of_flux()
    with pytest.warns(FallbackWarning, match="from vendored .* like='FluxTransformer2DModel'"):
        assert sinks(tiny, sol_calls) == {0}
    register_diffusers_model(tiny.model, like="FluxTransformer2DModel")
    assert sinks(tiny, sol_calls) == {TEXT} and ops_run() == {"sol": 4}


def test_a_subclass_has_its_bases_row_whatever_its_name(sol_calls):
    tiny = tiny_models.flux()
    tiny.model.__class__ = type("WanTransformer3DModel", (type(tiny.model),), {})
    assert sinks(tiny, sol_calls) == {TEXT}


def test_a_class_is_registered_alone_and_a_name_for_all_so_named(sol_calls):
    copy, real = copy_of_flux(), tiny_models.flux()
    register_diffusers_model(copy.model, text=lambda *_: (0, 5))
    assert (sinks(copy, sol_calls), sinks(real, sol_calls)) == ({5}, {TEXT})
    register_diffusers_model("FluxTransformer2DModel", text=lambda *_: (-9, -2))
    assert (sinks(copy, sol_calls), sinks(real, sol_calls)) == ({7}, {7})
    assert sol_calls[0].sink_start == TEXT + 320 - 9


def test_a_bad_like_is_named():
    with pytest.raises(ArgumentError, match=r"^like must be one of .*WanTransformer3DModel"):
        register_diffusers_model("Mine", like="Wan")
    with pytest.raises(ArgumentError, match=r"^like must come alone"):
        register_diffusers_model("Mine", like="WanTransformer3DModel", text="first")
    assert not models.registered
