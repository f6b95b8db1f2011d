"""Run SGLang's ROCm attention backend on the CPU, and print counts and errors as JSON.

Usage: sglang_backend.py arch case ..., in SGLang's Python and under `torchattn-ops run`. A case is
mode:ratio:layout. The runner, the batch and the reference are those of SGLang's own test kit.
"""

import functools
import importlib.machinery
import json
import os
import sys
import types
from unittest import mock

import radeon
import torch
import transformers.utils
import triton

ARCH, *CASES = sys.argv[1:]
os.environ["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"  # or it starts a compiler
os.environ["SGLANG_OPT_USE_AITER_INDEXER"] = "1"  # as the server does on ROCm before 1.0


class Absent:
    """Finds empty shells for the compiled packages that SGLang imports on ROCm."""

    @classmethod
    def find_spec(cls, name, *where):
        if name.partition(".")[0] in ("aiter", "sgl_kernel", "torchvision"):
            return importlib.machinery.ModuleSpec(name, cls, is_package=True)

    create_module = staticmethod(lambda spec: mock.MagicMock())
    exec_module = staticmethod(lambda module: None)


transformers.utils.is_torchvision_available()  # it remembers the true answer
sys.meta_path.insert(0, Absent)
radeon.pretend(ARCH)
torch.cuda.is_available = lambda: True
triton.runtime.driver.set_active(mock.Mock())  # before 1.0 it is asked for the target
torch.Tensor.pin_memory = lambda self, *where: self

from sglang.srt.plugins import load_plugins

load_plugins()

from sglang.kernels.ops.kvcache.triton_store_cache import triton_fused_store_indexer
from sglang.srt.environ import envs
from sglang.srt.layers.attention import deepseek_v4_backend_hip_radix
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend
from sglang.srt.layers.attention.dsv4 import indexer
from sglang.srt.models.deepseek_common.amd import deepseek_v4_hip
from sglang.test.kits.attention_unittest.attention_methods import dsv4_attention as kit

import torchattn_ops

HEADS, INDEX_HEADS, COMPRESSED = 4, 4, 128
deepseek_v4_backend_hip_radix.create_paged_compressor_data = mock.Mock()  # it plans in C++


def random_rows(count):
    """Rows that FP8 holds exactly, so that the reference needs no dequantising."""
    return torch.randn(count, 512).to(torch.float8_e4m3fn).bfloat16()


def write_v41(buffer, page_size, layout, first, rows):
    """Write with SGLang's torch reference, as its V4.1 writers are C++. Return what is stored."""
    from sglang.test.kernels.deepseek_v4 import dsv41_kv_quant_reference as reference

    name = "k_cache_v41_fp4" if layout.is_fp4 else "k_cache_v41"
    padded = torch.zeros(len(buffer) * page_size, 512).bfloat16()
    padded[first : first + len(rows)] = rows
    pages = getattr(reference, f"quantize_{name}")(padded.view(-1, page_size, 512))
    stored = getattr(reference, f"dequantize_{name}")(pages, page_size).flatten(0, 1)
    if layout.is_interleaved:
        pages = reference.interleave_pages(pages, page_size, layout.data_bytes, layout.scale_bytes)
    buffer.view(torch.uint8)[:, : pages.shape[1]] = pages
    return stored[first : first + len(rows)]


def fill_caches(fixture, layout):
    pool, ratio = fixture.runner.token_to_kv_pool, fixture.case.compress_ratio
    window, extra = random_rows(fixture.case.seq_lens[0]), random_rows(COMPRESSED // ratio * 2)
    if layout == "v4":
        pool.set_swa_key_buffer_radix_fused(0, 1 + torch.arange(len(window)), window)
        pool.set_extra_key_buffer_fused(0, torch.arange(len(extra)), extra)
    else:
        window = write_v41(pool.get_swa_raw_buffer(0), 256, pool.get_swa_key_layout(), 1, window)
        place = pool.get_extra_key_buffer(0), pool.get_extra_key_page_size(0)
        extra = write_v41(*place, pool.get_extra_key_layout(0), 0, extra)
    fixture._swa_bf16_k_per_req, fixture._extra_bf16_k = [window], extra


def run_indexer(fixture, tokens):
    """Run the backend's indexer on given queries, and return the error of its scores."""
    pages = fixture.runner.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=0)
    keys, slots, flat = torch.randn(64, 128), torch.arange(64), torch.zeros_like(pages)
    triton_fused_store_indexer(keys, pages, slots, 64)
    with mock.patch.dict(  # the reference reads flat pages only
        triton_fused_store_indexer.__globals__, aiter_can_use_preshuffle_paged_mqa=lambda: False
    ):
        triton_fused_store_indexer(keys, flat, slots, 64)
    assert torch.equal(pages, flat) != envs.SGLANG_USE_AITER.get()
    q = torch.randn(tokens, INDEX_HEADS, 128).to(indexer.FP8_DTYPE)
    weights = torch.randn(tokens, INDEX_HEADS, 1)
    layer = types.SimpleNamespace(
        layer_id=0, use_fp4_indexer=False, compute_weights=mock.Mock(),
        compute_q=lambda *inputs: (q, weights),
    )  # fmt: skip
    ours, errors = indexer._aiter_fp8_paged_mqa_logits, []

    def checked(q, cache, weights, lengths, *rest):
        actual = ours(q, cache, weights, lengths, *rest)
        same = flat.view(cache.shape), weights, lengths, *rest
        is_live = torch.arange(actual.shape[1]) < lengths[:, None]
        expected = indexer.fp8_paged_mqa_logits_torch(q, *same)
        errors.append(radeon.score_error(actual, expected, is_live))
        return actual

    with mock.patch.object(indexer, "_aiter_fp8_paged_mqa_logits", checked):
        fixture.backend.forward_c4_indexer(q, q, layer, fixture.forward_batch, skip_compressor=True)
    assert (fixture.backend.forward_metadata.core_metadata.c4_sparse_page_indices >= 0).any()
    return errors


def run(mode, ratio, layout):
    tokens = 1 if mode == "decode" else 5
    case = kit.DSV4AttentionCase(
        "case", "dsv4", kit.ForwardMode[mode.upper()], HEADS, 256, (135,), (tokens,), ratio
    )
    options = {} if layout == "v4" else {"kv_layout": layout, "compressed_kv_layout": "fp4"}
    pool = functools.partial(kit.DeepSeekV4TokenToKVPool, **options)
    with mock.patch.object(kit, "DeepSeekV4TokenToKVPool", pool):
        fixture = kit.build_dsv4_attention_fixture(None, case, device="cpu")
    backend, batch, layer = fixture.backend, fixture.forward_batch, fixture.actual_module
    assert type(backend).__name__ == "DeepseekV4HipRadixBackend"
    backend.dsa_topk_backend = DSATopKBackend.TORCH
    layer.attn_sink.normal_(3, 1)
    fill_caches(fixture, layout)
    q, errors, extras = 3 * torch.randn(tokens, HEADS, 512).bfloat16(), {}, {}
    turns = torch.polar(torch.ones(256, 32), torch.randn(256, 32))
    if ARCH == "gfx950":  # there the model asks for the inverse RoPE
        extras["inv_rope"] = torch.view_as_real(turns).flatten(-2), batch.positions
    torchattn_ops.reset_call_counts()
    with kit.forward_context(kit.ForwardContext(attn_backend=backend)):
        backend.init_forward_metadata(batch)
        if ratio == 4:
            errors["scores"] = run_indexer(fixture, tokens)
        actual = backend.forward(
            q, q, q, layer.attn, batch, ratio, False, attn_sink=layer.attn_sink, **extras
        )
        core = backend.forward_metadata.core_metadata
        lists = core.c128_page_indices, core.c128_topk_lengths_clamp1
        if ratio == 4:
            lists = core.sparse_page_indices(4), core.sparse_topk_lengths(4)
        with (  # the reference is to keep the indexer's choice
            mock.patch.object(kit, "_extra_metadata_indices", return_value=lists),
            mock.patch.object(backend, "init_forward_metadata"),
            mock.patch.object(kit, "_seed_c4_if_needed"),
        ):
            expected = kit._pure_torch_dsv4_combined_reference(fixture, q).float()
    if extras:
        pairs = torch.view_as_complex(expected[..., 448:].unflatten(-1, (32, 2)))
        pairs *= turns[batch.positions, None].conj()
    errors["attention"] = [radeon.error(actual, expected)]
    return radeon.outcome(errors)


def main():
    assert deepseek_v4_hip.skip_head_pad(types.SimpleNamespace(attn_tp_size=8))
    results = {}
    for case in CASES:
        mode, ratio, layout = case.split(":")
        torch.manual_seed(0)
        with torch.no_grad(), envs.SGLANG_DSV4_KV_LAYOUT.override(layout):
            results[case] = run(mode, int(ratio), layout)
    print(json.dumps(results))


main()
