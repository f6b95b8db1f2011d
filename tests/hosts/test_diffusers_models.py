"""Each row of the table of diffusers models, against the model itself."""

from collections import Counter

import pytest
import torch
from support.hosts import note_masks, ops_run
from torch.utils._pytree import tree_map

pytest.importorskip("diffusers")

from support import tiny_models
from support.tiny_models import EVERY, run

from torchattn_ops import ArgumentError, FallbackWarning
from torchattn_ops.integrations import enable_diffusers, register_diffusers_model
from torchattn_ops.integrations.diffusers import models
from torchattn_ops.reference import relative_error
from torchattn_ops.schedule import attention, morton

pytestmark = pytest.mark.usefixtures("quiet_inference")
every_model = pytest.mark.parametrize("make", EVERY, ids=lambda make: make.__name__)


def test_every_row_has_a_tiny_model():
    assert {type(make().model).__name__ for make in EVERY} == set(models.MODELS)


def assert_text_is_the_sink(tiny, sol_calls, spare=0):
    """In the first layer, only the keys of the text change with the prompt."""
    run(tiny)
    calls = sol_calls[:]
    run(tiny, **{name: tree_map(torch.randn_like, tiny.arguments[name]) for name in tiny.prompts})
    if not tiny.prompts:
        assert not any(call.sink_tokens for call in calls)
        return
    joint = next(index for index, call in enumerate(calls) if call.sink_tokens)  # 1 in Flux 3
    first, changed = calls[joint], sol_calls[len(calls) + joint]
    assert all(torch.equal(calls[at].k, sol_calls[len(calls) + at].k) for at in range(joint))
    text = (first.k != changed.k).any(3).any(2).any(0).nonzero()[:, 0].tolist()
    sink = range(first.sink_start, first.sink_start + first.sink_tokens)
    assert set(text) <= set(sink) and len(sink) <= len(text) + spare
    image = first.k.shape[1] - len(sink)
    for call in calls[joint:]:  # as many image tokens in every layer, and the text at the same end
        assert call.exact_sink_queries or not call.sink_tokens or call.q.shape[1] == image
        assert call.k.shape[1] - call.sink_tokens == image
        assert not call.sink_tokens or call.sink_start == first.sink_start


# Tokens in the sink that are no text: padding, a keyframe, registers and a reference image.
SPARE = {
    "z_image": 26, "z_image_of_two_sizes": 58, "z_image_omni": 50, "minimax_h3_keyframe": 64,
    "aura_flow": 8, "qwen_image_2_1_edit": 80,
}  # fmt: skip
RISING = ("minimax", "z_", "lumina")


@every_model
def test_sol_takes_the_main_stream_and_keeps_its_text_exact(make, sol_calls):
    tiny = make()
    with enable_diffusers(tiny.model, {"tau": 1.0}) as handle:
        assert run(tiny).isfinite().all()
        sparse, dense = tiny.in_pieces
        assert ops_run() == +Counter(sol=tiny.sparse + sparse, sage=tiny.dense + dense)
        assert handle.calls["sol", ""] == tiny.sparse
        assert handle.calls["sage", "not the main stream"] == tiny.dense
        assert len(handle.layers) == tiny.layers
        sol_calls.clear()
        assert_text_is_the_sink(tiny, sol_calls, SPARE.get(make.__name__, 0))


@pytest.mark.parametrize(
    "name", ["hunyuan_video", "hunyuan_video_1_5", "qwen_image", "z_image_of_two_sizes"]
)
def test_the_main_streams_padding_reaches_sage_as_a_key_mask(name, monkeypatch):
    tiny, seen = getattr(tiny_models, name)(), note_masks(monkeypatch)
    with enable_diffusers(tiny.model):
        run(tiny)
    assert seen[-tiny.sparse :] == ["key"] * tiny.sparse


@every_model
def test_masks_and_orders_leave_the_model_as_it_is(make, sol_calls, monkeypatch):
    tiny, grids = make(), set()

    def order_for(like, grid, *others):
        grids.add(tuple(grid))
        return morton.morton_order_for(like, grid, *others)

    monkeypatch.setattr(attention, "morton_order_for", order_for)
    exact = run(tiny)
    setting = {"keep": 1, "precision": "full", "reorder": "morton3d" if tiny.grid else "none"}
    with enable_diffusers(tiny.model, setting):
        assert relative_error(run(tiny), exact) < (1e-4 if exact.is_cpu else 1e-3)
        assert len(sol_calls) == tiny.sparse + tiny.in_pieces[0] and grids == {tiny.grid} - {None}
        sol_calls.clear()
        assert_text_is_the_sink(tiny, sol_calls, SPARE.get(make.__name__, 0))


# The number of tokens that follow the grid.
AFTER_GRID = {
    "flux": 0, "minimax_h3_keyframe": 0, "helios": 0, "minimax_h3_image": 0, "lumina_2": 0,
    "aura_flow": 0, "framepack": 75, "ernie": 70, "hidream": 150,
}  # fmt: skip


@pytest.mark.parametrize("name", AFTER_GRID)
def test_the_first_block_of_sorted_tokens_is_a_cube(name, sol_calls):
    tiny = getattr(tiny_models, name)()
    for reorder in ("none", "morton3d"):
        with enable_diffusers(tiny.model, {"reorder": reorder}):
            run(tiny)
    plain, cubes = sol_calls[0].k[0, -320 - AFTER_GRID[name] :][:320], sol_calls[2].k[0, :64]
    frames, side = (4, 4) if tiny.grid[0] > 1 else (1, 8)
    cube = plain.unflatten(0, tiny.grid)[:frames, :side, :side].flatten(0, 2)
    assert torch.equal(cubes.sort(0).values, cube.sort(0).values)


@every_model
def test_the_direction_of_time_with_grouping_by_content(make):
    tiny = make()
    (name,) = {"t", "timestep", "timesteps"} & set(tiny.arguments)
    early, late = (0.2, 1.0) if make.__name__.startswith(RISING) else (1.0, 0.2)
    setting = {"grouping": "content", "keep": 0.2, "dense_steps": 1}
    with enable_diffusers(tiny.model, setting) as handle:
        for step, factor in [(0, early), (1, late), (0, early)]:
            assert run(tiny, **{name: tiny.arguments[name] * factor}).isfinite().all()
            assert handle.step == step
        handle.runs.end(is_complete=False)
    assert handle.calls["sage", "dense_steps"] == 2 * tiny.sparse
    assert ops_run()["sol"] == tiny.sparse + tiny.in_pieces[0]


@pytest.mark.parametrize("setting", [{}, {"dense_steps": 1}], ids=str)
@pytest.mark.parametrize("make", [tiny_models.qwen_image, tiny_models.minimax_h3_keyframe])
def test_text_stays_exact_in_a_compiled_model(make, setting):
    needs_flag = torch.__version__ < "2.10" and make is tiny_models.minimax_h3_keyframe
    flags = torch._dynamo.config.patch({"capture_scalar_outputs": True} if needs_flag else {})
    tiny = make()
    later = {"timestep": tiny.arguments["timestep"] * (1.5 if tiny.dense else 0.5)}
    with enable_diffusers(tiny.model, setting):
        expected = [run(tiny), run(tiny, **later)]
    tiny = tiny._replace(model=torch.compile(tiny.model, backend="aot_eager", fullgraph=True))
    with flags, enable_diffusers(tiny.model, setting) as handle:
        for out, wanted in zip([run(tiny), run(tiny, **later)], expected, strict=True):
            assert relative_error(out, wanted) < 1e-5
    assert "compiled  sol" in str(handle)


def test_an_explicit_sink_wins(sol_calls):
    tiny = tiny_models.flux()
    with enable_diffusers(tiny.model, {"sink_start": 0, "sink_tokens": 9}):
        run(tiny)
    with enable_diffusers(tiny.model, {"exact_text": False}):
        run(tiny)
    misplaced = pytest.warns(FallbackWarning, match="none of this model's text")
    with enable_diffusers(tiny.model, {"sink_tokens": 70}), misplaced:
        run(tiny)
    sinks = [(call.sink_start, call.sink_tokens, call.exact_sink_queries) for call in sol_calls]
    assert sinks[::2] == [(0, 9, False), (None, 0, False), (None, 70, False)]


def test_a_call_too_short_for_the_sink_runs_dense():
    tiny = tiny_models.ltx_2()
    with enable_diffusers(tiny.model, {"sink_tokens": 256}):  # longer than the audio
        run(tiny)
    assert ops_run() == {"sol": 2, "sage": 2}
    with (
        pytest.warns(FallbackWarning, match="too few keys for the sink") as caught,
        enable_diffusers(tiny.model, {"sink_tokens": 400}),
    ):
        run(tiny)
    assert ops_run() == {"sol": 2, "sage": 6}
    assert "no call of this run was sparse" in str(caught[-1].message)


def test_flux_2_with_cached_keys_runs_on_sage():
    from diffusers.models.transformers import transformer_flux2 as flux2

    tiny = tiny_models.flux_2()
    tiny.model.transformer_blocks[0].attn.set_processor(flux2.Flux2KVAttnProcessor())
    single = tiny.model.single_transformer_blocks[0]
    single.attn.set_processor(flux2.Flux2KVParallelSelfAttnProcessor())
    arguments = tiny.arguments | {"return_dict": False}
    _, cache = tiny.model(**arguments, kv_cache_mode="extract", num_ref_tokens=90)
    exact = run(tiny, kv_cache=cache, kv_cache_mode="cached")
    with pytest.warns(FallbackWarning, match="cached keys"), enable_diffusers(tiny.model, {}):
        assert relative_error(run(tiny, kv_cache=cache, kv_cache_mode="cached"), exact) < 0.01
    assert ops_run() == {"sage": 2}


@pytest.fixture
def unknown(monkeypatch):
    monkeypatch.setattr(models, "MODELS", {})
    monkeypatch.setattr(models, "registered", {})


def test_a_model_outside_the_table_says_what_is_assumed(unknown, sol_calls):
    tiny = tiny_models.z_image()
    with pytest.warns(FallbackWarning, match="noise_refiner and context_refiner and layers is"):
        handle = enable_diffusers(tiny.model, sol={})
    with handle:
        run(tiny)
    assert "not in the table" in str(handle)
    assert ops_run() == {"sol": 4} and not any(call.sink_tokens for call in sol_calls)


@pytest.mark.parametrize(
    ("make", "row"),
    [
        (tiny_models.flux, {"layers": "*transformer_blocks", "text": "first"}),
        (tiny_models.hunyuan_video, {"layers": ["transformer_blocks", "single_*"], "text": "last"}),
        (tiny_models.cogvideox, {"text": lambda config, _: (0, config.max_text_seq_length)}),
        (tiny_models.wan, {"layers": "blocks"}),
    ],
)
def test_a_user_adds_a_model(unknown, sol_calls, make, row):
    tiny = make()
    register_diffusers_model(tiny.model, **row)
    with enable_diffusers(tiny.model, sol={}):
        assert_text_is_the_sink(tiny, sol_calls)
    assert ops_run()["sol"] == 2 * tiny.sparse


def test_a_bad_row_is_named(unknown):
    for name, value in {"layers": 3, "text": "middle", "grid": (1, 2, 3), "time": "up"}.items():
        with pytest.raises(ArgumentError, match=f"^{name} must"):
            register_diffusers_model("Mine", **{name: value})
    tiny = tiny_models.wan()
    register_diffusers_model(type(tiny.model), layers="bocks")
    with pytest.raises(ArgumentError, match=r"'bocks'.* which has blocks\.0\.attn1"):
        enable_diffusers(tiny.model, sol={})
