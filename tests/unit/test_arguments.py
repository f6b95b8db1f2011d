"""A bad argument raises the same error eagerly, on meta tensors and under torch.compile."""

import math
import re

import pytest
import torch

import torchattn_ops
from torchattn_ops.core.checks import MAX_TOKENS


def t(*shape, dtype=torch.float32):
    return torch.zeros((), dtype=dtype).expand(shape)


def ints(*shape):
    return t(*shape, dtype=torch.int32)


X, PACKED = t(2, 4, 8, 16), t(8, 4, 16)
LARGE_BLOCKS = {"block_size": (128, 64), "keep": 0.5, "neighbours": False}
GOOD = {
    "sage": {"q": X, "k": X, "v": X},
    "sol": {"q": X, "k": X, "v": X},
    "sol_blocks": {"q": X, "k": X},
    "block_sparse": {"q": X, "k": X, "v": X, "block_indices": ints(2, 1, 1, 3)},
    "sage_varlen": {
        "q": PACKED, "k": PACKED, "v": PACKED, "cu_seqlens_q": ints(3), "cu_seqlens_k": ints(3),
        "max_seqlen_q": 8, "max_seqlen_k": 8,
    },
    "sparse_dsv4": {
        "q": X, "window_pool": t(5, 16), "cmp_pool": t(5, 16), "attn_sink": t(8),
        "topk_idxs": ints(2, 4, 6), "n_window": 3,
    },
}  # fmt: skip
LONG = t(2, 4, MAX_TOKENS + 1, 16)
BAD = [
    ("sage", {"q": PACKED}, "q must be 4-D"),
    ("sage", {"q": X.double()}, "q must have dtype"),
    ("sage", {"v": X.half()}, "v must have dtype torch.float32, as q has"),
    ("sage", {"k": t(1, 4, 8, 16)}, "same batch size"),
    ("sage", {"k": t(2, 4, 8, 32)}, "same head dimension"),
    ("sage", {"v": t(2, 4, 9, 16)}, "k and v must have the same"),
    ("sage", {"k": t(2, 3, 8, 16), "v": t(2, 3, 8, 16)}, "must divide the heads of q"),
    ("sage", {"k": t(2, 0, 8, 16), "v": t(2, 0, 8, 16)}, "must divide the heads of q"),
    ("sage", {"q": t(2, 4, 8, 0), "k": t(2, 4, 8, 0)}, "head dimension of q must be at least 1"),
    ("sage", {"q": LONG}, f"at most {MAX_TOKENS} tokens"),
    ("sage", {"attn_mask": t(8, 9)}, "attn_mask must broadcast"),
    ("sage", {"attn_mask": ints(8, 8)}, "attn_mask must have dtype"),
    ("sage", {"scale": math.nan}, "scale must be a finite number"),
    ("sage", {"tensor_layout": "BHTD"}, "tensor_layout must be one of"),
    ("sage", {"precision": "fp4"}, "precision must be one of"),
    ("sage", {"backend": "cuda"}, "backend must be one of"),
    ("sage_varlen", {"q": X}, "q must be 3-D"),
    ("sage_varlen", {"cu_seqlens_q": t(3)}, "cu_seqlens_q must have dtype"),
    ("sage_varlen", {"cu_seqlens_k": ints(4)}, "one entry more than there are sequences"),
    ("sage_varlen", {"max_seqlen_k": -1}, "max_seqlen_k must be between"),
    ("sol", {"q": t(2, 5, 8, 16)}, "sol is self-attention"),
    ("sol", {"tau": math.inf}, "tau must be a finite number"),
    ("sol", {"thresh_type": "full"}, "thresh_type must be one of"),
    ("sol", {"kv_splits": 3}, "kv_splits must be one of"),
    ("sol", {"sink_tokens": 5}, "range inside the sequence"),
    ("sol", {"sink_tokens": -1}, "range inside the sequence"),
    ("sol", {"sink_tokens": 2, "sink_start": 3}, "range inside the sequence"),
    ("sol", {"attn_mask": t(2, 1, 4, 4)}, "attn_mask must be over keys alone"),
    ("sol", {"attn_mask": t(1, 4)}, "Use sage for a mask that differs"),
    ("sol", {"attn_mask": ints(1, 1, 1, 4)}, "attn_mask must have dtype"),
    ("sol", {"keep": 0.0}, "keep is the share"),
    ("sol", {"grouping": "cubes"}, "grouping must be one of"),
    ("sol", {"keep_rounding": "floor"}, "keep_rounding must be one of"),
    ("sol", {"block_size": (256, 64)}, "each 64 or 128"),
    ("sol", LARGE_BLOCKS, "only for SLA"),
    ("sol_blocks", {**LARGE_BLOCKS, "keep": None}, "only for SLA"),
    ("sol_blocks", {**LARGE_BLOCKS, "neighbours": True}, "only for SLA"),
    ("sol_blocks", {**LARGE_BLOCKS, "grouping": "content"}, "only for SLA"),
    ("sol_blocks", {"keep": 20.0}, "at most 1, got 20"),
    ("sol_blocks", {"attn_mask": t(1, 8, 1, 4)}, "attn_mask must be over keys alone"),
    ("block_sparse", {"block_size": (32, 64)}, "each 64 or 128"),
    ("block_sparse", {"block_indices": ints(2, 4, 2, 3)}, "check block_size and tensor_layout"),
    ("block_sparse", {"block_indices": ints(2, 2, 1, 3)}, "block_indices must be [B or 1"),
    ("block_sparse", {"block_indices": t(2, 4, 1, 3)}, "block_indices must have dtype"),
    ("block_sparse", {"block_counts": ints(2, 4)}, "block_counts must be 3-D"),
    ("block_sparse", {"attn_mask": t(3, 1, 1, 8)}, "attn_mask must be over keys alone"),
    ("sparse_dsv4", {"cmp_pool": t(5, 8)}, "cmp_pool must have q's d"),
    ("sparse_dsv4", {"window_pool": t(5, 16).half()}, "window_pool must have dtype"),
    ("sparse_dsv4", {"attn_sink": t(4)}, "attn_sink must have one logit for each"),
    ("sparse_dsv4", {"topk_idxs": t(2, 4, 6)}, "topk_idxs must have dtype"),
    ("sparse_dsv4", {"topk_idxs": ints(2, 3, 6)}, "topk_idxs must start with"),
    ("sparse_dsv4", {"cmp_counts": ints(2, 1)}, "cmp_counts must start with"),
    ("sparse_dsv4", {"n_window": 7}, "n_window must be between"),
    ("sparse_dsv4", {"softmax_scale": math.inf}, "softmax_scale must be a finite number"),
]


@pytest.mark.parametrize("mode", ["eager", "meta", "compiled", "dynamic"])
@pytest.mark.parametrize(("op", "change", "message"), BAD, ids=[f"{b[0]}: {b[2]}" for b in BAD])
def test_bad_argument(mode, op, change, message):
    arguments, call = GOOD[op] | change, getattr(torchattn_ops, op)
    if mode == "meta":
        arguments = {
            name: x.to("meta") if torch.is_tensor(x) else x for name, x in arguments.items()
        }
    elif mode != "eager":
        torch.compiler.reset()
        call = torch.compile(call, fullgraph=True, dynamic=mode == "dynamic", backend="eager")
    error = torchattn_ops.ArgumentError if mode in ("eager", "meta") else RuntimeError
    with pytest.raises(error) as caught:
        call(**arguments)
    assert message in re.sub(r"\\", "", str(caught.value))
    assert not torchattn_ops.call_counts()


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("sage", "k"),
        ("sol", "v"),
        ("block_sparse", "block_indices"),
        ("sage_varlen", "cu_seqlens_k"),
        ("sparse_dsv4", "attn_sink"),
    ],
)
def test_devices_must_match(op, name):
    with pytest.raises(torchattn_ops.ArgumentError, match=f"{name} is on device meta"):
        getattr(torchattn_ops, op)(**GOOD[op] | {name: GOOD[op][name].to("meta")})


@pytest.mark.parametrize("op", [op for op in GOOD if op != "sol_blocks"])
def test_the_unchanged_arguments_are_good(op):
    assert getattr(torchattn_ops, op)(**GOOD[op]).shape == GOOD[op]["q"].shape
