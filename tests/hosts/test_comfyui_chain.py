"""Our ComfyUI nodes beside other attention. Containers and preferences follow ComfyUI's source."""

import copy
import gc
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
from support import assert_close, qkv
from support.hosts import ops_run
from torch import nn

from torchattn_ops import SolAttention, reference
from torchattn_ops.integrations.comfyui.models import Model
from torchattn_ops.integrations.comfyui.override import OVERRIDE, Patch

pytestmark = pytest.mark.usefixtures("quiet_inference")
HEADS_FIRST = {"skip_reshape": True, "skip_output_reshape": True}


def ours(method="sol", model=None, **fields):
    setting = SolAttention(method=method, backend="torch", precision="full")
    return Patch(model=Model(model), setting=setting, **fields)


def options_in_a_step(*nodes):
    """Apply nodes to a model's options, and then our wrappers of `apply_model`."""
    options, patches = {}, [each for each in nodes if isinstance(each, Patch)]
    for node in nodes:
        (node.put_on_top if node in patches else node)(options)
    for patch in patches:
        options = patch.around_model(lambda *args: args[-1], 0, 0, transformer_options=options)
    return options


def attend(options, tokens):
    tensors = qkv(1, tokens, 32)
    return options[OVERRIDE](lambda *_, **__: "comfyui", *tensors, 2, transformer_options=options)


def other_sparse(chains):
    def node(options):
        previous = options.get(OVERRIDE) if chains else None

        def override(func, q, *args, **given):
            if q.shape[1] >= 200:
                return "sparse"
            return previous(func, q, *args, **given) if previous else func(q, *args, **given)

        options[OVERRIDE] = override

    return node


@pytest.mark.parametrize("chains", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_our_dense_node_gets_only_what_another_node_declines(order, chains, caplog):
    dense = ours("sage", min_tokens=100)
    options = options_in_a_step(*[dense, other_sparse(chains)][::order])
    assert dense.around_run(attend, options, 200) == "sparse" and not ops_run()
    assert "sage was asked for but never ran: taken by another attention node (1)" in caplog.text
    assert attend(options, 100).shape == (1, 100, 32) and attend(options, 99) == "comfyui"
    assert ops_run() == {"sage": 1} and dense.tally.calls.total() == 3


@pytest.mark.parametrize("order", [1, -1])
def test_our_dense_node_gets_only_what_our_sparse_one_declines(order):
    options = options_in_a_step(*[ours("sage"), ours(min_tokens=200)][::order])
    attend(options, 200), attend(options, 200), attend(options, 100)
    assert ops_run() == {"sol": 2, "sage": 1}
    assert copy.deepcopy(options[OVERRIDE]) is options[OVERRIDE]


def test_a_compiled_model_is_not_compiled_again_for_each_step():
    graphs, patch, tensors = [], ours(min_tokens=200), qkv(1, 100, 32)

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def block(q, k, v, options):
        return options[OVERRIDE](lambda q, *_, **__: q, q + 1, k, v, 2) * 2

    counts = []
    for _ in range(3):
        assert torch.equal(block(*tensors, options_in_a_step(patch)), (tensors[0] + 1) * 2)
        counts.append(len(graphs))
    assert counts == [2] * 3 and patch.tally.calls.total() == 3


class Container:
    def __init__(self, tensor):
        self.tensor = tensor

    def peek(self):
        return self.tensor

    def take(self):
        tensor, self.tensor = self.tensor, None
        return tensor


def frees(name):
    """An attention that returns its name, if taking q, k and v from their containers frees them."""

    def attention(q, k, v, heads, **given):
        taken = [weakref.ref(each.take()) for each in (q, k, v)]
        return name if all(each() is None for each in taken) else "not freed"

    return attention


def in_containers(options, tokens):
    containers = (Container(x.clone()) for x in qkv(1, tokens, 32))
    return options[OVERRIDE].container_function(*containers, 2, transformer_options=options)


@pytest.fixture
def default(monkeypatch):
    attention = frees("default")
    attention.container_function = None
    module = SimpleNamespace(optimized_attention=attention)
    monkeypatch.setitem(sys.modules, "comfy.ldm.modules.attention", module)
    return attention


def test_a_declined_call_keeps_its_containers_where_they_can_be_used(default):
    nodes = ours(min_tokens=200), ours("sage", min_tokens=100)
    assert not hasattr(options_in_a_step(*nodes)[OVERRIDE], "container_function")
    default.container_function = default
    options = options_in_a_step(*nodes)
    assert in_containers(options, 99) == "default" and not ops_run()
    tensors = qkv(1, 2, 100, 16)
    containers = [Container(x) for x in tensors]
    out = options[OVERRIDE].container_function(*containers, 2, **HEADS_FIRST)
    assert_close(out, reference.sage(*tensors))
    assert ops_run() == {"sage": 1} and all(each.tensor is None for each in containers)


def test_another_nodes_container_function_gets_what_our_sparse_node_declines(default):
    default.container_function = default
    sparse, dense = ours(min_tokens=200), ours("sage")

    def other(options):
        options[OVERRIDE] = SimpleNamespace(container_function=frees("other"))

    assert in_containers(options_in_a_step(other, sparse), 100) == "other"
    for nodes in ((other, dense), (other_sparse(False), sparse)):
        assert not hasattr(options_in_a_step(*nodes)[OVERRIDE], "container_function")


class Attention(nn.Module):
    def __init__(self, preferred, inner=None):
        super().__init__()
        self.comfy_attention, self.inner = SimpleNamespace(function=preferred), inner

    def forward(self, options):
        return (self.inner(options) if self.inner else []) + [in_containers(options, 100)]


def test_a_declined_call_gets_the_attention_that_the_checkpoint_names_for_its_module(default):
    model = Attention(None, Attention(None, Attention(None)))
    patch = ours(model=model, min_tokens=200)
    assert not hasattr(options_in_a_step(patch)[OVERRIDE], "container_function")
    model.inner.comfy_attention.function = frees("named")
    options = options_in_a_step(patch)
    assert model(options) == ["default", "named", "default"]
    model.inner.inner = None
    with pytest.raises(KeyError):  # as when the user cancels a run
        model.inner({})
    assert in_containers(options, 100) == "default"
    del patch, options
    gc.collect()
    assert not any(each._forward_pre_hooks or each._forward_hooks for each in model.modules())
