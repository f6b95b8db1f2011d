"""Run vLLM's ROCm attention layers on the CPU, and print counts and errors as JSON.

Usage: vllm_layers.py arch model:length ..., in vLLM's Python and under `torchattn-ops run`.
Two requests have the same tokens. The first gets its last one by decoding, the second in a prefill.
"""

import contextlib
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import radeon
import torch

ARCH, *MODELS = sys.argv[1:]
radeon.pretend(ARCH)
os.environ["HIP_VISIBLE_DEVICES"] = ""  # or vLLM turns Triton off, for want of a driver
torch.cuda.Event = mock.Mock
on_cpu = torch.library.Library("aten", "IMPL")
on_cpu.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")

import vllm.platforms
from vllm.platforms.rocm import RocmPlatform


class Platform(RocmPlatform):
    device_type, dispatch_key = "cpu", "CPU"
    is_pin_memory_available = classmethod(lambda cls: False)
    get_device_total_memory = classmethod(lambda cls, device_id=0: 32 << 30)
    get_device_name = classmethod(lambda cls, device_id=0: ARCH)


vllm.platforms._current_platform = platform = Platform()

from vllm import ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.models.deepseek_v4.common.ops import quantize_and_insert_k_cache
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.ops import rocm_aiter_mla_sparse as kernels
from vllm.v1.worker.workspace import init_workspace_manager

LONGEST, TOPK, HIDDEN = 256, 8, 128
SHARED = {
    "hidden_size": HIDDEN, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 512,
    "qk_rope_head_dim": 64, "q_lora_rank": 128, "o_lora_rank": 64, "o_groups": 2,
    "sliding_window": 128, "index_topk": TOPK, "index_n_heads": 4, "index_head_dim": 128,
    "rms_norm_eps": 1e-6, "max_position_embeddings": LONGEST, "num_hidden_layers": 3,
    "vocab_size": 128, "rope_theta": 10000.0, "compress_rope_theta": 160000.0,
    "n_routed_experts": 8, "num_experts_per_tok": 2, "dtype": "bfloat16",
}  # fmt: skip
CONFIGS = {
    "deepseek_v4": {"architectures": ["DeepseekV4ForCausalLM"], "compress_ratios": [0, 4, 128]},
    "deepseek_v41": {
        "architectures": ["DeepseekV41ForCausalLM"], "compress_ratios": [0, 2, 2],
        "kv_source_layer_ids": [1], "index_source_layer_ids": [1, 2],
        "candidate_source_layer_id": 1, "candidate_topk_blocks": 4, "candidate_block_size": 4,
    },
}  # fmt: skip


def rotate(x, positions, table):
    cos, sin = table[positions].float().view(len(x), *[1] * (x.dim() - 2), 2, 32).unbind(-2)
    pairs = torch.view_as_complex(x[..., 448:].float().unflatten(-1, (32, 2)).contiguous())
    turned = torch.view_as_real(pairs * torch.complex(cos, sin)).flatten(-2)
    return torch.cat([x[..., :448], turned.to(x.dtype)], -1)


def insert(q, kv, cache, slots, positions, table, heads, eps, page_size, *options):
    """In place of a compiled op: apply RoPE, and write the window with vLLM's Triton writer."""
    rows = rotate(kv, positions, table)
    quantize_and_insert_k_cache(rows, cache, slots, page_size, use_fnuz=platform.is_fp8_fnuz())
    return rotate(torch.nn.functional.rms_norm(q, [512], eps=eps), positions, table)


def top_k(scores, starts, ends, out, *sizes):
    """In place of a compiled op: each row's best columns, counted from its start."""
    out.fill_(-1)
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        best = scores[row, start:end].topk(min(TOPK, end - start)).indices
        out[row, : len(best)] = best


def top_k_decode(scores, tokens, lengths, out, *sizes):
    top_k(scores, torch.zeros_like(lengths.flatten()), lengths.flatten(), out)


torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert = insert
torch.ops._C.top_k_per_row_prefill, torch.ops._C.top_k_per_row_decode = top_k, top_k_decode


def as_on_gpu(function):
    """Wrap one of vLLM's functions that asserts where its tensors are."""
    return mock.patch.multiple(torch.Tensor, is_cpu=False, is_cuda=True)(function)


def make_config(model, folder):
    Path(folder, "config.json").write_text(
        json.dumps({"model_type": model, **SHARED, **CONFIGS[model]})
    )
    arguments = EngineArgs(  # this loads the plugins
        model=folder, skip_tokenizer_init=True, enforce_eager=True, max_model_len=LONGEST,
        max_num_batched_tokens=2 * LONGEST, max_num_seqs=2, block_size=256, kv_cache_dtype="fp8",
        kernel_config={"enable_jit_warmup": False},
    )  # fmt: skip
    (name,) = CONFIGS[model]["architectures"]  # vLLM would import it in a process with no "GPU"
    package = importlib.import_module(f"vllm.models.{model}")
    ModelRegistry.register_model(name, getattr(package, name))
    return arguments.create_engine_config()


def make_layers(module, config, model):
    kind = next(x for name, x in vars(module).items() if name.endswith("ROCMAiterMLAAttention"))
    buffers = {"topk_indices_buffer": torch.zeros(2 * LONGEST, TOPK, dtype=torch.int32)}
    if model == "deepseek_v41":
        buffers["candidate_block_buffer"] = torch.zeros(2 * LONGEST, 4, dtype=torch.int32)
    with set_default_torch_dtype(torch.bfloat16):
        layers = [kind(config, prefix=f"model.layers.{i}.attn", **buffers) for i in range(3)]
    for layer in layers:
        for name, weight in layer.named_parameters():
            spread = weight.shape[-1] ** -0.5 if weight.dim() > 1 else 1.0
            weight.normal_(0, spread) if "norm" not in name else weight.fill_(1)
        layer.attn_sink += 3  # so that it matters beside 128 rows
    return layers


class Cache:
    """One of a layer's caches, with its pages in a random order, and vLLM's metadata builder."""

    def __init__(self, name, owner, spec, config):
        self.page_size, pages = spec.block_size, LONGEST // spec.block_size
        self.table = 1 + torch.randperm(2 * pages, dtype=torch.int32).view(2, pages)
        storage = torch.zeros(2 * pages + 1, spec.page_size_bytes, dtype=torch.uint8)
        shape = 1, spec.num_states, spec.state_content_size_bytes // spec.dtype.itemsize
        owner.bind_kv_cache(storage.view(spec.dtype)[:, : shape[1] * shape[2]].unflatten(1, shape))
        kind = owner.get_attn_backend().get_builder_cls()
        width = {"block_table_width": pages} if kind.requires_block_table_width else {}
        self.builder = kind(spec, [name], config, torch.device("cpu"), **width)

    def metadata(self, spans):
        positions = [torch.arange(*span) for span in spans]
        slots = [
            pages[at // self.page_size] * self.page_size + at % self.page_size
            for pages, at in zip(self.table, positions, strict=True)
        ]
        starts = torch.tensor([0, *map(len, positions)]).cumsum(0).int()
        lengths = torch.tensor([end for _, end in spans], dtype=torch.int32)
        common = CommonAttentionMetadata(
            query_start_loc=starts, query_start_loc_cpu=starts, seq_lens=lengths, num_reqs=2,
            seq_lens_cpu_upper_bound=lengths, num_actual_tokens=int(starts[-1]),
            max_query_len=max(map(len, positions)), max_seq_len=int(lengths.max()),
            block_table_tensor=self.table, slot_mapping=torch.cat(slots),
            positions=torch.cat(positions),
        )  # fmt: skip
        return self.builder.build(0, common)


def spec_of(owner, config):
    if not hasattr(owner, "get_kv_cache_config"):  # before 0.35
        return owner.get_kv_cache_spec(config)
    return getattr(owner.get_kv_cache_config(config), "spec", None)


def make_caches(config):
    owners = config.compilation_config.static_forward_context
    specs = {name: spec_of(owner, config) for name, owner in owners.items()}
    return {name: Cache(name, owners[name], spec, config) for name, spec in specs.items() if spec}


@contextlib.contextmanager
def own_attention(module):
    """Give the layer vLLM's Triton kernels back. A Radeon's cannot apply the inverse RoPE."""

    def decode(**arguments):
        return real_decode(**arguments | {"inv_rope_positions": None})

    real_decode = as_on_gpu(module.rocm_sparse_attn_decode.__wrapped__)
    prefill = as_on_gpu(module.rocm_sparse_attn_prefill.__wrapped__)
    with mock.patch.multiple(
        module, rocm_sparse_attn_decode=decode, rocm_sparse_attn_prefill=prefill
    ):
        yield


@contextlib.contextmanager
def checked_scores(errors, shuffled):
    """Compare each of the indexer's calls with vLLM's torch reference."""
    flat, paged = kernels.rocm_fp8_mqa_logits, kernels.rocm_fp8_paged_mqa_logits

    def note(name, actual, expected):
        errors.setdefault(name, []).append(radeon.score_error(actual, expected, expected > -1e30))
        return actual

    def check_flat(*arguments):
        return note("prefill scores", flat(*arguments), kernels.fp8_mqa_logits_torch(*arguments))

    def check_paged(q, pages, *rest, **options):
        arguments = q, pages.contiguous(), *rest[:3], options["max_model_len"], shuffled
        expected = kernels.fp8_paged_mqa_logits_torch(*arguments)
        return note("decode scores", paged(q, pages, *rest, **options), expected)

    def check_drafts(q, pages, weights, lengths, *rest, **options):
        """Also score 3 tokens of a request, with a length for each, and with only the last's."""
        drafts = torch.randn(1, 3, *q.shape[2:]).to(q.dtype), pages, torch.randn(3, q.shape[2])
        for ends in (lengths.flatten(), lengths.view(1, 1) - torch.tensor([1, 1, 0])):
            check_paged(*drafts, ends, *rest, **options)
        return check_paged(q, pages, weights, lengths, *rest, **options)

    with mock.patch.multiple(
        kernels, rocm_fp8_mqa_logits=check_flat, rocm_fp8_paged_mqa_logits=check_drafts
    ):
        yield


def run(model, length, config):
    import torchattn_ops

    module = importlib.import_module(f"vllm.models.{model}.amd.rocm")
    layers, caches = make_layers(module, config, model), make_caches(config)
    tokens, errors = torch.randn(length, HIDDEN).bfloat16(), {}

    def step(*spans):
        positions = torch.cat([torch.arange(*span) for span in spans])
        metadata = {name: cache.metadata(spans) for name, cache in caches.items()}
        with set_forward_context(metadata, config):
            return torch.stack([layer(positions, tokens[positions]) for layer in layers])

    torchattn_ops.reset_call_counts()
    last = (length - 1, length), (length - 4, length)
    with checked_scores(errors, shuffled=model == "deepseek_v41"):
        step((0, length - 1), (0, length - 4))
        ours = step(*last)
    outcome = radeon.outcome(errors)
    with own_attention(module):
        errors["layers"] = list(map(radeon.error, ours, step(*last)))
    errors["decode against prefill"] = [radeon.error(out[:1], out[-1:]) for out in ours]
    return outcome


def main():
    results = {}
    for model, length in (argument.split(":") for argument in MODELS):
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            config = make_config(model, folder)
            with set_current_vllm_config(config):
                results[model] = run(model, int(length), config)
    print(json.dumps(results))


alone = mock.Mock(world_size=1, rank_in_group=0, rank=0)
parallel_state._TP = parallel_state._PP = parallel_state._DCP = parallel_state._PCP = alone
for name in ("_select_candidate_blocks", "_apply_candidate_mask"):
    setattr(sparse_attn_indexer, name, as_on_gpu(getattr(sparse_attn_indexer, name)))
init_workspace_manager(torch.device("cpu"))
main()
