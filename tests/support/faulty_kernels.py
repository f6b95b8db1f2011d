"""The two patterns that Triton 3.6's AMD compiler fails on, each beside its cure."""

import torch
import triton
import triton.language as tl


@triton.jit
def _scaled_dots(q_ptr, k_ptr, step_ptr, v_ptr, out_ptr, keys):
    rows, channels, columns = tl.arange(0, 128), tl.arange(0, 128), tl.arange(0, 64)
    q = tl.load(q_ptr + rows[:, None] * 128 + channels[None, :])
    k_at = k_ptr + columns[None, :] * 128 + channels[:, None]
    v_at = v_ptr + columns[:, None] * 128 + channels[None, :]
    acc = tl.zeros([128, 128], tl.float32)
    for first in range(0, keys, 64):
        k = tl.load(k_at, mask=(first + columns < keys)[None, :])
        weights = tl.exp2(tl.dot(q, k).to(tl.float32) * tl.load(step_ptr))
        acc += tl.dot(weights.to(tl.float16), tl.load(v_at, mask=(first + columns < keys)[:, None]))
        k_at += 64 * 128
        v_at += 64 * 128
        step_ptr += 1
    tl.store(out_ptr + rows[:, None] * 128 + channels[None, :], acc)


@triton.jit
def _two_pools(a_ptr, b_ptr, out_ptr, split, CHOOSE: tl.constexpr):
    at = tl.arange(0, 64)
    if CHOOSE:
        values = tl.load(tl.where(at < split, a_ptr, b_ptr) + at)
    else:
        values = tl.load(a_ptr + at, at < split, 0.0) + tl.load(b_ptr + at, at >= split, 0.0)
    tl.store(out_ptr + at, values)


def pipelined_loop(stages):
    q, v = torch.empty(128, 128, dtype=torch.int8), torch.empty(128, 128, dtype=torch.float16)
    _scaled_dots[(1,)](q, q, torch.empty(2), v, v.float(), 100, num_warps=8, num_stages=stages)


def pointer_choice(choose):
    _two_pools[(1,)](torch.empty(64), torch.empty(64), torch.empty(64), 5, choose, num_stages=1)
