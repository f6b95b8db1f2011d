"""Helpers for the tests of the schedule, the integrations and the examples."""

import types
import warnings
from collections import Counter

import pytest
import torch

import torchattn_ops
from torchattn_ops.sdpa import native_sdpa


def ops_run():
    """How often each op has run, on whichever backend this machine routes it to."""
    counts = Counter()
    for (op, _), count in torchattn_ops.call_counts().items():
        counts[op] += count
    return counts


@pytest.fixture
def sol_calls(monkeypatch):
    """The keys and options of each call that a schedule makes of `sol`."""
    calls = []

    def sol(q, k, v, mask, **options):
        calls.append(types.SimpleNamespace(k=k, mask=mask, **options))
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


def fetch(model):
    pytest.importorskip("transformers")
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"cannot fetch {model}: {error}")
