"""Helpers for the tests of the schedule, the integrations and the examples."""

import types
import warnings
from collections import Counter

import pytest
import torch

import torchattn_ops
from torchattn_ops.common.masks import masks_every_tile
from torchattn_ops.core import cache
from torchattn_ops.core.backends import TORCH
from torchattn_ops.sdpa import native_sdpa


def ops_run():
    """How often each op has run, on whichever backend this machine routes it to."""
    counts = Counter()
    for (op, _), count in torchattn_ops.call_counts().items():
        counts[op] += count
    return counts


def note_masks(monkeypatch):
    """For each masked call that reaches a backend, whether its mask is by "key" or by "query"."""
    seen = []

    def plan(call, target):
        call_with = call.with_other_tensors()

        def run(*tensors):
            call = call_with(*tensors)
            if call.attn_mask is not None:
                seen.append("query" if masks_every_tile(call.attn_mask) else "key")
            return call.run_in_torch(target)

        return run

    monkeypatch.setenv("TORCHATTN_OPS_BACKEND", "torch")
    monkeypatch.setattr(TORCH, "plan", plan)
    cache.forget()
    return seen


@pytest.fixture
def sol_calls(monkeypatch):
    """The queries, keys and options of each call that a schedule makes of `sol`."""
    calls = []

    def sol(q, k, v, mask, **options):
        calls.append(types.SimpleNamespace(q=q, k=k, mask=mask, **options))
        return torchattn_ops.sol(q, k, v, mask, **options)

    monkeypatch.setattr("torchattn_ops.schedule.attention.sol", sol)
    return calls


@pytest.fixture
def quiet_inference():
    """Any warning of ours fails the test, and so does an SDPA that is left replaced."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", torchattn_ops.FallbackWarning)
        yield
    assert torch.nn.functional.scaled_dot_product_attention is native_sdpa


def fetch(model, weights="model.safetensors"):
    pytest.importorskip("transformers")
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(model, allow_patterns=["*.json", "*.txt", weights])
    except OSError as error:
        pytest.skip(f"cannot fetch {model}: {error}")
