"""LightX2V's configs for SLA, and their options on the way to the op."""

import io
import json

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, randn
from support.hosts import ops_run

import torchattn_ops
from torchattn_ops import ArgumentError, FallbackWarning, SolAttention, reference
from torchattn_ops.sdpa.policy import make_policy, policy_as_json, policy_from_json

DYNAMIC = "dynamic_sparse_attn"
TURBO = {"sparsity_ratio": 0.6, "operator": "sage2"}
OPTIONS = {"keep": 0.4, "keep_rounding": "down", "block_size": (128, 64), "neighbours": False}


def whole(kind, section, key="self_attn_1_type"):
    return {"infer_steps": 4, key: kind, f"{kind}_setting": section, "vae_attn_type": "sage_attn2"}


def general(operator, generator="sla_mask_generator", **setting):
    section = {"sparse_mask_generator": generator, "sparse_operator": operator}
    return whole("general_sparse_attn", {**section, "sparse_setting": setting})


@pytest.mark.parametrize(
    ("config", "ratio", "block_size"),
    [
        (whole(DYNAMIC, TURBO, "attn_type"), 0.6, (128, 64)),
        (whole(DYNAMIC, {"sparsity_ratio": "0.9", "operator": "fa4"}), 0.9, (128, 128)),
        ({"self_attn_1_type": DYNAMIC, "attn_type": "flash_attn3"}, 0.8, (64, 64)),
        ({f"{DYNAMIC}_setting": {"sparsity_ratio": 0.85}}, 0.85, (64, 64)),
        (TURBO, 0.6, (128, 64)),
        (whole("sla_attn", {"sparsity_ratio": 0}), 0, (128, 128)),
        (general("spas_sage2_operator", sparsity_ratio=0.7), 0.7, (128, 64)),
        (general("magi_operator") | {f"{DYNAMIC}_setting": TURBO}, 0.8, (128, 128)),
        (whole("spas_sage_attn2", {"sparse_mode": "sla_mode"}), 0.8, (128, 64)),
        (whole("spas_sage_attn3", {"per_block_mean": False}), 0.8, (128, 128)),
    ],
)
def test_each_form_of_config(config, ratio, block_size):
    attention = SolAttention.from_config(json.dumps(config))
    assert attention == SolAttention(
        method="sla", keep=1 - ratio, keep_rounding="down", block_size=block_size, exact_text=False
    )
    assert SolAttention.from_config(json.dumps(attention.to_config())) == attention


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (whole(DYNAMIC, {"sparsity_ratio": 85}), "sparsity_ratio must be a share.*got 85"),
        (whole(DYNAMIC, {"sparsity_ratio": 1}), "sparsity_ratio must be"),
        (whole(DYNAMIC, {"sparsity": 0.9}), "unknown key 'sparsity'.*sparsity_ratio"),
        (whole(DYNAMIC, {"operator": "new"}), "operator must be one of.*sage2"),
        (whole(DYNAMIC, 0.85), "dynamic_sparse_attn_setting must be a dict"),
        (whole("spas_sage_attn2", {"sparse_mode": "sparge_mode"}), "sparse_mode must be"),
        (general("magi_operator", "svg_mask_generator"), "sparse_mask_generator must be"),
        (general("magi_operator", topk=0.1), "unknown key 'topk'"),
        ({"attn_type": "flash_attn3", f"{DYNAMIC}_setting": TURBO}, "'flash_attn3', which is not"),
        ({f"{DYNAMIC}_setting": {}, "sla_attn_setting": {}}, "choose one with attn_type"),
        ('{"sparsity_ratio": 0.8, "sparsity_ratio": 0.9}', "sparsity_ratio is given twice"),
        ({"block_size": [128, 64], "keep": 0.2}, "needs method='sla'"),
        ({"block_size": [64, 128], "method": "sla", "grouping": "content"}, "grouping='position'"),
    ],
)
def test_what_cannot_be_read_is_named(config, message):
    with pytest.raises(ArgumentError, match=message):
        SolAttention.from_config(config)


def test_keywords_override_the_config():
    attention = SolAttention.from_config(
        whole(DYNAMIC, TURBO), block_size=(64, 128), dense_steps=0.5
    )
    assert (attention.block_size, attention.num_steps, attention.keep) == ((64, 128), 4, 0.4)


def test_a_section_for_sol_prevails_with_a_warning():
    with pytest.warns(FallbackWarning, match="remove that to use SLA"):
        attention = SolAttention.from_config(
            whole(DYNAMIC, TURBO) | {"sol_attn_setting": {"tau": 2}}
        )
    assert attention == SolAttention(tau=2)


class Scheduled(torch.nn.Module):
    attention = SolAttention.from_config(TURBO, dense_steps=1, precision="full")

    def forward(self, packed, step):
        return self.attention(*packed.unbind(2), step=1 if step is None else step, text=(0, 10))


class Plain(torch.nn.Module):
    def forward(self, packed):
        return F.scaled_dot_product_attention(*packed.transpose(1, 3).unbind(2)).transpose(1, 2)


def traced(how, model, *more):
    torch.compiler.reset()
    if how == "compiled":
        return torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    if how == "exported":
        shapes = [{1: torch.export.Dim("tokens", min=16)}] + [None] * len(more)
        program = torch.export.export(
            model, (randn(1, 300, 3, 2, 16), *more), dynamic_shapes=shapes
        )
        torch.export.save(program, file := io.BytesIO())
        return torch.export.load(file).module()
    return model


def check(function, *more):
    for tokens in (420, 570):
        packed = randn(1, tokens, 3, 2, 16)
        expected = reference.sol(*packed.unbind(2), summaries=False, **OPTIONS)
        assert_close(function(packed, *more), expected)
    assert ops_run() == {"sol": 2}


@pytest.mark.parametrize("step", [None, torch.tensor(1)], ids=["int", "tensor"])
@pytest.mark.parametrize("how", ["eager", "compiled", "exported"])
def test_the_schedule_passes_the_options_on(how, step):
    check(traced(how, Scheduled(), step), step)


@pytest.mark.parametrize("how", ["eager", "compiled", "exported"])
def test_the_patch_passes_the_options_on(how):
    with torchattn_ops.patch_sdpa(0, precision="full", sol={**OPTIONS, "summaries": False}):
        check(traced(how, Plain()))


def test_a_stored_policy_keeps_its_block_size():
    policy = make_policy(sol={**OPTIONS, "summaries": False})
    assert {policy_from_json(policy_as_json(policy))} == {policy}
