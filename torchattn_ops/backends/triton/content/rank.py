"""The kernel that scores key blocks by the share that each query would give their summaries."""

import triton
import triton.language as tl

from ..device.numbers import LOG2E, LOWEST, NEG_INF, dot, narrowed
from ..device.rows import Strides, head_rows, load_rows
from ..launch import kernel
from ..sparse.program import BLOCK, list_width, order_of


@triton.jit
def _load_means(
    centred_ptr: tl.tensor, logs_ptr: tl.tensor, columns: tl.tensor, blocks: tl.tensor,
    PAD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    at = tl.minimum(columns, blocks - 1)[:, None] * PAD + tl.arange(0, PAD)[None, :]
    return tl.load(centred_ptr + at), tl.load(logs_ptr + columns, columns < blocks, NEG_INF)


@kernel(triton.jit)
def rank_kernel(
    q_ptr: tl.tensor,
    q_order_ptr: tl.tensor,
    centred_ptr: tl.tensor,
    summary_logs_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    q_strides: Strides,
    scale: tl.tensor,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A score is log2 of the L2 norm of those shares. A program has ROWS queries."""
    together: tl.constexpr = ROWS // BLOCK
    programs, blocks = tl.cdiv(row_count, together), tl.cdiv(keys, BLOCK)
    local_head, row = tl.program_id(0) // programs, tl.program_id(0) % programs * together
    start = (local_head // group).to(tl.int64) * blocks
    centred_ptr, logs_ptr = centred_ptr + start * FORM.pad, summary_logs_ptr + start
    places = (first_row + row) * BLOCK + tl.arange(0, ROWS)
    tokens = tl.load(order_of(q_order_ptr, local_head, queries) + tl.minimum(places, queries - 1))
    matrix = head_rows(q_ptr, q_strides, first_head * group + local_head, kv_heads * group)
    q = load_rows(matrix, tokens, None, tl.arange(0, FORM.pad), FORM.dim)
    if q.dtype != tl.bfloat16:
        q = narrowed(q.to(tl.float32), tl.bfloat16)
    scale *= LOG2E

    top, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    for first in range(0, blocks, KEYS):
        means, logs = _load_means(
            centred_ptr, logs_ptr, first + tl.arange(0, KEYS), blocks, FORM.pad
        )
        logits = dot(q, means.T, None) * scale + logs[None, :]
        new_top = tl.maximum(top, tl.max(logits, 1))
        added = tl.sum(tl.exp2(tl.minimum(logits - new_top[:, None], 0.0, tl.PropagateNan.ALL)), 1)
        top, total = new_top, total * tl.exp2(top - new_top) + added
    normaliser = tl.where(places < queries, 2 * (top + tl.log2(total)), -NEG_INF)

    # Transposed, so that each thread adds up the queries that it holds.
    rows = row + tl.arange(0, together)[None, :]
    scores_ptr += (local_head * row_count + rows).to(tl.int64) * list_width(blocks)
    for first in range(0, blocks, KEYS):
        columns = first + tl.arange(0, KEYS)
        means, logs = _load_means(centred_ptr, logs_ptr, columns, blocks, FORM.pad)
        doubled = dot(means, q.T, None) * (2 * scale) + 2 * logs[:, None]
        squares = tl.exp2(tl.minimum(doubled - normaliser[None, :], 0.0, tl.PropagateNan.ALL))
        scores = tl.log2(tl.sum(squares.reshape(KEYS, together, BLOCK), 2) + 1e-37) / 2
        tl.store(
            scores_ptr + columns[:, None], scores, (columns < blocks)[:, None] & (rows < row_count)
        )
