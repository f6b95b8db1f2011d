"""A compiled write to a cache goes where an eager one does, or raises before it writes."""

import pytest
import torch
from support import DEVICE, randn

from torchattn_ops import append_to_cache, write_fp8_pages

pytestmark = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
COMPILERS = ["aot_eager", "inductor"]
LAYERS = 6


def cache(layer_dim):
    """As [layers, pages, page_size, 584]. With `layer_dim` 1, the layers are interleaved."""
    shape = [3, 4, 584]
    shape.insert(layer_dim, LAYERS)
    return torch.zeros(shape, dtype=torch.uint8, device=DEVICE).movedim(layer_dim, 0)


def rows_and_slots():
    return randn(3, 512), torch.tensor([1, 5, 10], device=DEVICE)


def to_one(pages, rows, slots):
    write_fp8_pages(pages, rows, slots)


def to_both(first, second, rows, slots):
    write_fp8_pages(first, rows, slots)
    write_fp8_pages(second, -rows, slots)


def to_one_then_read(written, read, rows, slots):
    write_fp8_pages(written, rows, slots)
    return read.sum()


def to_views_taken_inside(layers, rows, slots):
    to_both(layers[1], layers[0], rows, slots)


# The function, the cache's layer dimension, and the arguments of the call for a layer.
RIGHT = {
    "a layer": (to_one, 0, lambda cache, at: [cache[at]]),
    "an interleaved layer": (to_one, 1, lambda cache, at: [cache[at]]),
    "two layers": (to_both, 0, lambda cache, at: [cache[at], cache[at + 1]]),
    "the buffer": (to_views_taken_inside, 1, lambda cache, at: [cache]),
    "some layers": (to_views_taken_inside, 0, lambda cache, at: [cache[at : at + 2]]),
    "some interleaved": (to_views_taken_inside, 1, lambda cache, at: [cache[at : at + 2]]),
}
REFUSED = {
    "two interleaved": (to_both, 1, lambda cache, at: [cache[at], cache[at + 1]]),
    "one of them read": (to_one_then_read, 1, lambda cache, at: [cache[at], cache[at + 1]]),
    "with the buffer": (to_one_then_read, 0, lambda cache, at: [cache[at], cache]),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("case", RIGHT)
def test_each_call_writes_to_its_own_layer(case, compiler, dynamic):
    function, layer_dim, arguments = RIGHT[case]
    compiled = torch.compile(function, backend=compiler, dynamic=dynamic, fullgraph=True)
    actual, expected = cache(layer_dim), cache(layer_dim)
    for layer in (0, 2, 4):
        others = rows_and_slots()
        compiled(*arguments(actual, layer), *others), function(*arguments(expected, layer), *others)
        assert expected.any() and torch.equal(actual, expected)


@pytest.mark.parametrize("inference", [False, True])
def test_a_layer_may_be_chosen_by_number(inference, dynamic):
    def write(layers, at, rows, slots):
        write_fp8_pages(layers[at], rows, slots)

    compiled = torch.compile(write, dynamic=dynamic, fullgraph=True)
    with torch.inference_mode(inference):
        actual, expected = cache(1), cache(1)
        for at in (0, 2, 3):
            others = rows_and_slots()
            compiled(actual, at, *others), write(expected, at, *others)
            assert expected[at].any() and torch.equal(actual, expected)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("case", REFUSED)
def test_views_that_torch_would_merge_are_refused(case, compiler, dynamic):
    function, layer_dim, arguments = REFUSED[case]
    compiled, pages = torch.compile(function, backend=compiler, dynamic=dynamic), cache(layer_dim)
    fails_by_itself = dynamic and torch.__version__ < "2.10"  # before it reaches the op
    with pytest.raises(RuntimeError, match="proxy" if fails_by_itself else "pass the whole buffer"):
        compiled(*arguments(pages, 2), *rows_and_slots())
    assert not pages.any()


def test_so_are_such_views_that_a_module_holds(dynamic):
    class Layer(torch.nn.Module):
        def __init__(self, first, second):
            super().__init__()
            self.register_buffer("first", first)
            self.second = second

        def forward(self, rows, slots):
            to_both(self.first, self.second, rows, slots)

    pages = cache(1)
    with pytest.raises(RuntimeError, match="pass the whole buffer"):
        torch.compile(Layer(*pages[:2]), backend="aot_eager", dynamic=dynamic)(*rows_and_slots())
    assert not pages.any()


def test_a_functional_export_follows_its_argument(dynamic):
    class Write(torch.nn.Module):
        def forward(self, layers, rows, slots):
            to_views_taken_inside(layers, rows, slots)

    actual, expected, others = cache(0), cache(0), rows_and_slots()
    tokens = {0: torch.export.Dim.AUTO}
    shapes = (None, tokens, tokens) if dynamic else None
    program = torch.export.export(Write(), (cache(0)[:2], *others), dynamic_shapes=shapes)
    program.run_decompositions().module()(actual[3:5], *others), Write()(expected[3:5], *others)
    assert expected.any() and torch.equal(actual, expected)


def test_appending_follows_the_same_rules(dynamic):
    def append(k_cache, v_cache, rows, lengths):
        append_to_cache(k_cache, rows, lengths), append_to_cache(v_cache[:, 1:], -rows, lengths)

    compiled = torch.compile(append, backend="aot_eager", dynamic=dynamic, fullgraph=True)
    actual, expected = (torch.zeros(6, 2, 5, 2, 8, device=DEVICE).bfloat16() for _ in range(2))
    others = randn(2, 3, 2, 8), torch.tensor([1, 0], device=DEVICE)
    for layer in (0, 4):
        compiled(*actual[layer : layer + 2], *others), append(*expected[layer : layer + 2], *others)
        assert expected[layer].any() and torch.equal(actual, expected)
    interleaved = actual.new_zeros(2, 5, 2, 2, 8)
    with pytest.raises(RuntimeError, match="pass the whole buffer"):
        compiled(*interleaved.unbind(2), *others)
    assert not interleaved.any()
