"""A step of training in tiny diffusers models, against plain torch and across checkpoints."""

import copy
import functools
import threading

import pytest
import torch
from support import DEVICE
from support.hosts import ops_run
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

pytest.importorskip("diffusers")

from support import tiny_models
from support.tiny_models import positions, run, times

import torchattn_ops
from torchattn_ops import ArgumentError, FallbackWarning
from torchattn_ops.integrations import enable_diffusers, gain
from torchattn_ops.reference import relative_error

pytestmark = pytest.mark.filterwarnings("error::torchattn_ops.FallbackWarning")

SLA = {"method": "sla", "keep": 0.4, "precision": "full", "backend": "torch"}
CLOSE = 1e-4 if DEVICE.type == "cpu" else 1e-3
models = pytest.mark.parametrize("name", ["wan", "flux"])
checkpoints = pytest.mark.parametrize("reentrant", [False, True], ids=["by hooks", "reentrant"])


def training(name):
    tiny = getattr(tiny_models, name)()
    tiny.model.train()
    return tiny


def use_checkpoints(tiny, reentrant):
    function = functools.partial(checkpoint, use_reentrant=True) if reentrant else None
    tiny.model.enable_gradient_checkpointing(function)


def loss_of(tiny, **changes):
    return run(tiny, **changes).square().mean()


def step(tiny, loss=loss_of, backward=torch.Tensor.backward):
    """The attention weights' gradients as one vector, and the ops that ran."""
    tiny.model.zero_grad()
    torchattn_ops.reset_call_counts()
    backward(loss(tiny))
    weights = [x for name, x in tiny.model.named_parameters() if "attn" in name]
    return torch.cat([x.grad.flatten() for x in weights if x.grad is not None]), ops_run()


@models
@checkpoints
def test_by_default_training_is_exact_whatever_inference_did_before(name, reentrant):
    use_checkpoints(tiny := training(name), reentrant)
    expected, _ = step(tiny)
    calls = 4 if name == "wan" else 2  # with its cross-attention
    with enable_diffusers(tiny.model, sol=True, min_tokens=0) as handle:
        with torch.no_grad():
            run(tiny, timestep=times(9e2, 9e2)), run(tiny)
        assert ops_run()["sol"] == 2
        fused, counts = step(tiny)
        assert relative_error(fused, expected) < CLOSE and not counts
        with sdpa_kernel(SDPBackend.MATH):
            unfused, counts = step(tiny)
    assert relative_error(unfused, expected) < CLOSE
    assert counts == {"sage": 2 * calls, "sage_backward": calls}
    assert handle.calls["host", gain.TRAINING] == 4


@models
@checkpoints
def test_with_train_sla_is_trained_at_every_timestep(name, reentrant):
    tiny = training(name)
    dense, _ = step(tiny)
    with enable_diffusers(tiny.model, SLA | {"keep": 1}, train=True):
        assert relative_error(step(tiny)[0], dense) < CLOSE
    with enable_diffusers(tiny.model, SLA | {"dense_steps": 0.5}, train=True):  # of no known run
        expected, counts = step(tiny)
        assert counts == {"sol": 2, "sol_backward": 2}
        use_checkpoints(tiny, reentrant)
        actual, counts = step(tiny)
    assert counts == {"sol": 4, "sol_backward": 2}
    assert relative_error(actual, expected) < CLOSE < 0.01 < relative_error(actual, dense)


def test_with_train_dense_layers_hold_and_inference_keeps_its_dense_steps():
    tiny = training("wan")
    with enable_diffusers(tiny.model, SLA | {"dense_steps": 1, "dense_layers": [0]}, train=True):
        with torch.no_grad():
            run(tiny)
        assert ops_run() == {"sage": 2}
        assert step(tiny)[1] == {"sage": 1, "sage_backward": 1, "sol": 1, "sol_backward": 1}


def in_another_thread(loss):
    thread = threading.Thread(target=loss.backward)
    thread.start()
    thread.join()


@checkpoints
def test_each_second_run_sees_the_text_and_grid_of_its_own_first_run(reentrant):
    def two_calls(tiny):  # of equal lengths
        return loss_of(tiny) + loss_of(tiny, img_ids=positions(1, 20, 16))

    tiny = training("flux")
    with enable_diffusers(tiny.model, SLA | {"reorder": "morton3d"}, train=True):
        expected, _ = step(tiny, two_calls)
        use_checkpoints(tiny, reentrant)
        actual, counts = step(tiny, two_calls, in_another_thread)
        plain = copy.deepcopy(tiny.model)
    assert relative_error(actual, expected) < CLOSE and counts == {"sol": 8, "sol_backward": 4}
    for model in (tiny.model, plain):
        assert "torchattn_ops" not in repr(model._gradient_checkpointing_func)


def test_another_librarys_checkpoint_works_unless_sol_needs_the_text():
    wan, flux = training("wan"), training("flux")
    for blocks in (wan.model.blocks, flux.model.transformer_blocks):
        blocks[0] = checkpoint_wrapper(blocks[0])
    with enable_diffusers(wan.model, SLA, train=True):
        assert step(wan)[1] == {"sol": 3, "sol_backward": 2}
    with (
        pytest.warns(FallbackWarning, match="before any backward"),
        enable_diffusers(flux.model, SLA, train=True),
        pytest.raises(ArgumentError, match="enable_gradient_checkpointing"),
    ):
        step(flux)


def test_frozen_first_layers_are_exact_too():
    tiny = training("wan")
    tiny.model.requires_grad_(False).blocks[1].requires_grad_()
    with enable_diffusers(tiny.model):
        assert not step(tiny)[1]


def test_what_inference_left_to_torch_is_decided_again_in_training(monkeypatch):
    """Some of torch's kernels serve a shape only if it needs no gradient."""
    monkeypatch.setattr(gain, "has_fused_kernel", lambda call, context: not context.training)
    use_checkpoints(tiny := training("wan"), reentrant=True)
    with enable_diffusers(tiny.model, min_tokens=10**6):
        with torch.no_grad():
            run(tiny), run(tiny)
        assert not ops_run()
        assert step(tiny)[1] == {"sage": 8, "sage_backward": 4}


@pytest.mark.parametrize("sol", [True, 0.3, {"grouping": "content", "keep": 0.2}], ids=str)
def test_sol_by_content_cannot_be_trained(sol):
    with pytest.raises(ArgumentError, match=r"train=True.*content.*'sla'"):
        enable_diffusers(training("wan").model, sol, train=True)


def test_a_forgotten_no_grad_and_an_undo_before_backward_warn():
    tiny = tiny_models.wan()
    with enable_diffusers(tiny.model), pytest.warns(FallbackWarning, match="eval mode.*no_grad"):
        run(tiny)
    use_checkpoints(tiny, reentrant=True)
    warns = pytest.warns(FallbackWarning, match="before any backward")
    with warns, enable_diffusers(tiny.model, SLA, train=True):
        run(tiny)


@pytest.mark.slow
def test_a_mask_by_query_trains_in_pieces_but_not_compiled():
    use_checkpoints(tiny := training("chroma_with_a_boolean_mask"), reentrant=False)
    expected, _ = step(tiny)
    with enable_diffusers(tiny.model, SLA | {"keep": 1}, train=True):
        actual, counts = step(tiny)
        assert relative_error(actual, expected) < CLOSE and counts["sol_backward"] == 2
        tiny.model.disable_gradient_checkpointing()
        tiny.model.transformer_blocks[0].compile(backend="aot_eager")
        loss = loss_of(tiny)
        with pytest.raises(RuntimeError, match="trains only uncompiled"):
            loss.backward()


@pytest.mark.slow
@pytest.mark.parametrize(("part", "train"), [("reentrant blocks", True), ("whole", False)])
def test_compiled(part, train):
    use_checkpoints(tiny := training("flux"), reentrant="reentrant" in part)
    sol = SLA | {"dense_steps": 1} if train else False
    with enable_diffusers(tiny.model, sol, train=train), sdpa_kernel(SDPBackend.MATH):
        expected = step(tiny)
        if "blocks" in part:
            tiny.model.compile_repeated_blocks(backend="aot_eager", fullgraph=True)
        else:
            tiny.model.compile(backend="aot_eager", fullgraph=True)
        with torch._dynamo.config.patch(
            skip_fwd_side_effects_in_bwd_under_checkpoint=part == "whole"
        ):
            actual = step(tiny)
    assert relative_error(actual[0], expected[0]) < CLOSE and actual[1] == expected[1]
