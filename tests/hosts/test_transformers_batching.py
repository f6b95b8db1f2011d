"""transformers' continuous batching."""

import gc

import pytest
import torch
from support import DEVICE, assert_close, needs_gpu
from support.hosts import ops_run
from support.tiny_transformers import build, tiny, transformers

from torchattn_ops import ArgumentError, call_counts
from torchattn_ops.integrations import register_transformers
from torchattn_ops.integrations.transformers import batching

pytest.importorskip("transformers", minversion="5.24")

LATENT = {
    "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16,
    "v_head_dim": 16, "num_key_value_heads": 4, "first_k_dense_replace": 2,
}  # fmt: skip
OTHERS = {"deepseek_v3": LATENT, "diffllama": {"num_key_value_heads": 2}}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)  # a manager calls it, and it is slow
    with register_transformers(precision="full") as handle, torch.no_grad():
        yield handle


@pytest.fixture
def steps(monkeypatch):
    """For each call of the op, how it finds its keys, and how many queries each request has."""
    seen, op = [], batching.paged_attention

    def paged_attention(q, *, k_cache, block_table, cu_seqlens_q, **others):
        way = "packed" if block_table is None else "slots" if k_cache.shape[1] == 1 else "pages"
        seen.append((way, [1] * len(q) if cu_seqlens_q is None else cu_seqlens_q.diff().tolist()))
        return op(q, k_cache, block_table=block_table, cu_seqlens_q=cu_seqlens_q, **others)

    monkeypatch.setattr(batching, "paged_attention", paged_attention)
    return seen


def model_of(kind, name="rocmattn"):
    return build(kind, implementation=name, **OTHERS[kind]) if kind in OTHERS else tiny(kind, name)


def settings(**options):
    sizes = {"page_size": 4, "num_blocks": 64, "max_batch_tokens": 12}
    options = {**sizes, "use_cuda_graph": False, **options}
    return {
        "generation_config": transformers.GenerationConfig(max_new_tokens=5, eos_token_id=-1),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(
            return_logprobs=True, **options
        ),
    }


def prompts(*lengths):
    return [torch.randint(3, 50, (length,)).tolist() for length in lengths]


def assert_as_eager(results, kind, count):
    eager = model_of(kind, "eager")
    assert len(results) == count
    for result in results:
        ids = torch.tensor([result.prompt_ids + result.generated_tokens], device=DEVICE)
        best = eager(ids).logits[0, len(result.prompt_ids) - 1 : -1].log_softmax(-1).max(-1)
        assert len(best.indices) == 5 and result.generated_tokens == best.indices.tolist()
        assert_close(torch.tensor(result.logprobs, device=DEVICE), best.values)


@pytest.mark.parametrize(
    ("kind", "ways"),
    [
        ("llama", {"packed", "slots", "pages"}),
        ("mistral", {"packed", "slots"}),
        ("gemma2", {"packed", "slots"}),
        ("gpt_oss", {"packed", "slots"}),
        ("deepseek_v3", {"packed"}),
        ("diffllama", {"packed"}),
    ],
)
def test_prompts_in_chunks_among_decoding(caplog, steps, kind, ways):
    if kind == "deepseek_v3":
        pytest.importorskip("transformers", minversion="5.27")
    model = model_of(kind)
    with caplog.at_level("INFO", "torchattn_ops"):
        results = model.generate_batch(prompts(3, 29, 1, 9), **settings())
    assert_as_eager(results.values(), kind, 4)
    assert ops_run()["paged_attention"] == len(steps) and {way for way, _ in steps} == ways
    assert ops_run()["append_to_cache"] == 2 * sum(way == "pages" for way, _ in steps)
    assert any(1 in queries and max(queries) > 1 for _, queries in steps)
    assert ("copies" in caplog.text) == (kind != "llama")
    if kind not in OTHERS:
        assert not any(way == "packed" and max(queries) == 1 for way, queries in steps)


def test_a_manager_shares_a_prefix_and_outgrows_its_block_table(steps):
    model, (prefix, *ends), results = model_of("llama"), prompts(8, 2, 3), []
    with model.continuous_batching_context_manager(**settings(max_blocks_per_request=3)) as manager:
        for end in ends:
            steps.clear()
            manager.add_request(prefix + end, max_new_tokens=5)
            results.append(manager.get_result(timeout=120))
        assert manager.batch_processor.inputs_and_outputs.attention_mask is None
    assert steps[::2] == [("slots", [3]), ("pages", [1])] + [("slots", [1])] * 3
    assert_as_eager(results, "llama", 2)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_steps_padded_as_for_a_graph(monkeypatch, steps, kind):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    model, options = model_of(kind), settings(default_compile_level=1, max_batch_tokens=16)
    assert_as_eager(model.generate_batch(prompts(3, 19, 1, 9), **options).values(), kind, 4)
    assert any(0 in queries for _, queries in steps)


@pytest.mark.parametrize(
    ("backend", "asked", "expected"),
    [("auto", None, True), ("auto", False, False), ("torch", None, False)],
)
def test_graphs_are_the_default_on_our_kernels(monkeypatch, recwarn, backend, asked, expected):
    setup = transformers.generation.continuous_batching.initialization
    monkeypatch.setattr(setup, "get_accelerator_graph_name", lambda: "cuda")
    monkeypatch.setattr(batching, "has_kernel", lambda *facts: facts[-1] == "auto")
    model, options = model_of("llama"), settings()
    monkeypatch.setattr(type(model), "device", torch.device("cuda"))
    options["continuous_batching_config"].use_cuda_graph = asked
    with register_transformers(backend=backend):
        chosen = model.init_continuous_batching(**options).continuous_batching_config
    assert chosen.use_cuda_graph == (expected, expected) and chosen.use_async_batching == expected
    assert any("torch backend" in str(w.message) for w in recwarn) == (backend == "torch")


@needs_gpu
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_steps_are_replayed_as_graphs(monkeypatch, kind):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    options = settings(use_cuda_graph=None, max_batch_tokens=16)
    results = model_of(kind).generate_batch(prompts(3, 29, 1, 9), **options)
    assert_as_eager(results.values(), kind, 4)
    assert replays and {backend for _, backend in call_counts()} == {"triton"}


def test_other_implementations_are_left_alone_and_undo_restores_the_classes(registered):
    results = model_of("llama", "sdpa").generate_batch(prompts(3, 15), **settings())
    assert_as_eager(results.values(), "llama", 2)
    assert not ops_run()
    model = model_of("llama")
    registered.undo()
    with pytest.raises(ValueError, match="not supported for continuous batching"):
        model.init_continuous_batching(**settings())


def test_a_model_that_changes_its_cached_keys_unexpectedly_is_refused(monkeypatch):
    monkeypatch.setattr("torchattn_ops.core._compat.continuous_batching._CHANGING_KEYS", ())
    with model_of("diffllama").continuous_batching_context_manager(**settings()) as manager:
        manager.add_request([3, 4], max_new_tokens=2)
        assert "changes its keys or values" in manager.get_result(timeout=120).error


def test_an_older_release_is_refused(monkeypatch, registered):
    registered.undo()
    monkeypatch.setattr("transformers.__version__", "5.17.0")
    with register_transformers(), pytest.raises(ArgumentError, match=r"transformers>=5\.24"):
        model_of("llama").generate_batch(prompts(3), **settings())
